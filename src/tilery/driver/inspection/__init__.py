"""Explaining, profiling and checking compiled code."""
