"""Kernel templates that are written on the `gemm` tile primitive."""
