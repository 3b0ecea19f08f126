"""Checkpoints in llama.cpp's GGUF format."""
