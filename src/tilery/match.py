"""Runtime checks of the shapes, strides, dtypes and devices of DLPack tensors."""

from tilery.runtime.matcher import SymbolicDevice, SymbolicDType, SymbolicSize, TensorMatcher

__all__ = ["SymbolicDType", "SymbolicDevice", "SymbolicSize", "TensorMatcher"]
