"""The CUDA runtime: driver calls, device memory and kernel launches."""
