"""Tilery behind the interfaces of ONNX and PyTorch."""
