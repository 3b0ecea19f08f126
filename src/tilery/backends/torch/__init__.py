"""Tilery within PyTorch: the `torch.compile` backend, and kernels as custom operators."""

from tilery.backends.torch.custom import custom_op
from tilery.backends.torch.dynamo import backend

__all__ = ["backend", "custom_op"]
