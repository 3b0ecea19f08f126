"""Element types."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, ClassVar

from tilery.base.errors import ArgumentError, format_suggestion
from tilery.base.narrow_floats import NARROW_FLOATS

if TYPE_CHECKING:
    import numpy as np

_SCALARS = {
    "bool": ("bool", 8),
    "handle": ("handle", 64),
    "bfloat16": ("float", 16),
    **{f"float{bits}": ("float", bits) for bits in (16, 32, 64)},
    **{f"{kind}{bits}": (kind, bits) for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)},
    **{name: ("float", encoding.bits) for name, encoding in NARROW_FLOATS.items()},
}


class DType(str):
    """An interned element type that is also its own name, such as "float32" or "int8x16".

    `bits` is the storage of one lane, so a bool has 8. A "handle" is an address. The narrow types
    are the integers below 8 bits and the floats below 16. Each takes a byte, with its code in the
    low `value_bits`, as in ml_dtypes.
    """

    kind: str
    bits: int
    value_bits: int
    lanes: int
    scalar: DType
    is_float: bool
    is_integer: bool
    is_narrow: bool
    _interned: ClassVar[dict[str, DType]] = {}

    def __new__(cls, name: object) -> DType:
        """Return the interned type `name`, which may also be a NumPy or PyTorch dtype."""
        if not isinstance(name, str):
            name = getattr(name, "__name__", None) or str(name).removeprefix("torch.")
        if interned := cls._interned.get(name):
            return interned
        vector = re.fullmatch(r"(\w+)x([2-9]|[1-9][0-9]{1,3})", name)
        scalar = vector[1] if vector else name
        if scalar not in _SCALARS:
            raise ArgumentError(f"Unknown dtype {name!r}.{format_suggestion(name, _SCALARS)}")
        self = super().__new__(cls, name)
        self.kind, self.value_bits = _SCALARS[scalar]
        self.bits = max(self.value_bits, 8)
        self.is_narrow = self.value_bits < 8 or scalar in NARROW_FLOATS
        self.is_float, self.is_integer = self.kind == "float", self.kind in ("int", "uint")
        self.lanes = int(vector[2]) if vector else 1
        self.scalar = DType(scalar) if vector else self
        return cls._interned.setdefault(name, self)

    def __reduce__(self) -> tuple[type[DType], tuple[str]]:
        return DType, (str(self),)

    @property
    def itemsize(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def limits(self) -> tuple[float, float]:
        """The minimum and the maximum value, which are the identities of `max` and `min`."""
        if (encoding := NARROW_FLOATS.get(self.scalar)) and not encoding.has_infinity:
            return encoding.finite_limits
        if self.is_float:
            return float("-inf"), float("inf")
        if self.kind == "int":
            return -(1 << self.value_bits - 1), (1 << self.value_bits - 1) - 1
        return 0, 1 if self.kind == "bool" else (1 << self.value_bits) - 1

    @property
    def is_sub_byte(self) -> bool:
        return self.value_bits < 8

    @property
    def needs_ml_dtypes(self) -> bool:
        """Whether NumPy itself lacks this type."""
        return self.is_narrow or self.scalar == "bfloat16"

    @property
    def compute_dtype(self) -> DType:
        """The type in which an operation on this one is computed, before it is converted back."""
        if self.is_float and self.bits < 32:
            return FLOAT32.with_lanes(self.lanes)
        return DType(f"{self.kind}8").with_lanes(self.lanes) if self.is_narrow else self

    @property
    def exact_float_dtype(self) -> DType:
        """float32 if it holds every value of this scalar type, and otherwise float64."""
        return FLOAT32 if self.bits <= (32 if self.is_float else 16) else FLOAT64

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of one lane."""
        import numpy as np

        name: Any = "uintp" if self.kind == "handle" else str(self.scalar)
        if self.needs_ml_dtypes:
            import ml_dtypes  # Slow to import, and seldom needed.

            name = getattr(ml_dtypes, name)
        dtype: np.dtype[Any] = np.dtype(name)
        return dtype

    def with_lanes(self, lanes: int) -> DType:
        if lanes == self.lanes:
            return self
        return self.scalar if lanes == 1 else DType(f"{self.scalar}x{lanes}")


BOOL = DType("bool")
HANDLE = DType("handle")
INT32 = DType("int32")
INT64 = DType("int64")
UINT8 = DType("uint8")
FLOAT32 = DType("float32")
FLOAT64 = DType("float64")
BYTE_DTYPES = DType("int8"), UINT8
#: Adding this to a float32 below 2²² leaves the nearest integer in the low bits of the sum.
ROUNDING_BIAS = 1.5 * 2**23
