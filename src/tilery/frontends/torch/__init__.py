"""PyTorch's exported programs and ATen graphs as graph IR."""

from tilery.frontends.torch.importer import UnsupportedError
from tilery.frontends.torch.program import Convention, Fixed, import_program, import_with_convention
from tilery.frontends.torch.registry import converter, get_converters

__all__ = [
    "Convention",
    "Fixed",
    "UnsupportedError",
    "converter",
    "get_converters",
    "import_program",
    "import_with_convention",
]
