"""Writing a model as a shared library with a C header."""
