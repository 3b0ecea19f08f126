"""The variants of `gemm`, and the formats of their operands."""
