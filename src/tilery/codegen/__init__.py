"""Code generation from tensor functions to object code, through LLVM."""
