"""Importers: ONNX and PyTorch programs to graph IR."""
