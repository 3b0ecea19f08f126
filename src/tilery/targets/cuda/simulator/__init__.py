"""A GPU simulator on NumPy, which runs the emitter's input kernels and reports their faults."""
