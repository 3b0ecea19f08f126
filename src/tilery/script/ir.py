"""`I`, the dialect of modules."""

from __future__ import annotations

import base64
import functools
from collections.abc import Sequence
from typing import Any

from tilery.ir import IRModule
from tilery.script.parser.metadata import Metadata, decode_array
from tilery.script.parser.module import Decorator
from tilery.script.parser.ranges import make_range as Range
from tilery.script.parser.statements import Named, set_attributes
from tilery.script.parser.values import GlobalVar

__all__ = ["GlobalVar", "Range", "constants", "ir_module", "module_attrs", "named"]

ir_module = Decorator(IRModule)
module_attrs = set_attributes


def named(name: str, annotation: Any) -> Any:
    """Annotate a parameter, or a buffer in an attribute, with a name that is no identifier."""
    return Named(str(name), annotation)


def constants(*arrays: tuple[str, Sequence[int], str]) -> Metadata:
    """Build a script's `metadata` from each array's dtype, shape and Base64 little-endian bytes."""
    decode = functools.partial(base64.b64decode, validate=True)
    return Metadata([decode_array(decode(data), dtype, shape) for dtype, shape, data in arrays])


def __dir__() -> list[str]:
    return __all__
