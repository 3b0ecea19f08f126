"""`T`, the dialect of tensor functions."""

import importlib
import typing

from tilery.script.tirx import _buffers, _expressions, _statements
from tilery.script.tirx import tile as tile
from tilery.script.tirx._buffers import *  # noqa: F403
from tilery.script.tirx._expressions import *  # noqa: F403
from tilery.script.tirx._statements import *  # noqa: F403

# Not in `_NAMES`, so that text cannot use it to make a huge program.
from tilery.script.tirx._statements import static_range as static_range

thread, warp, wg, cta = tile.thread, tile.warp, tile.wg, tile.cta
_NAMES = [*_buffers.__all__, *_expressions.__all__, *_statements.__all__]
_NAMES += ["tile", "thread", "warp", "wg", "cta", "cuda"]


def __dir__() -> list[str]:
    return _NAMES


if typing.TYPE_CHECKING:
    from tilery.script.tirx import cuda as cuda
else:  # A type checker would then accept any name.

    def __getattr__(name):
        """Return a vector type, such as `T.float32x8`, or import `T.cuda` lazily."""
        if name == "cuda":
            return importlib.import_module(f"{__name__}.cuda")
        try:
            return _expressions.dtype(name)
        except ValueError:
            raise AttributeError(f"T.{name} does not exist, or is not supported.") from None
