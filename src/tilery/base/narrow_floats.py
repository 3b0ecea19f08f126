"""The encodings of floats of at most 8 bits, by the names that ml_dtypes and PyTorch use."""

from __future__ import annotations

from typing import NamedTuple


class FloatEncoding(NamedTuple):
    """A sign bit, a biased exponent and a mantissa. An exponent field of 0 is subnormal.

    Without mantissa bits there is no sign, zero or subnormal either: every value is a power of two.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    #: The code of the largest finite value. Higher magnitudes are infinity, if any, and then NaN.
    max_code: int
    #: The code of the default NaN. If it is the sign bit alone, there is no negative zero.
    nan_code: int | None = None
    has_infinity: bool = False

    @property
    def is_signed(self) -> bool:
        return self.mantissa_bits > 0

    @property
    def bits(self) -> int:
        return self.is_signed + self.exponent_bits + self.mantissa_bits

    @property
    def finite_limits(self) -> tuple[float, float]:
        """The lowest and the highest finite value."""
        exponent, mantissa = divmod(self.max_code, 1 << self.mantissa_bits)
        highest = 2.0 ** (exponent - self.bias) * (1 + mantissa / (1 << self.mantissa_bits))
        return -highest if self.is_signed else 2.0**-self.bias, highest


NARROW_FLOATS = {
    "float8_e4m3fn": FloatEncoding(4, 3, bias=7, max_code=0x7E, nan_code=0x7F),
    "float8_e4m3fnuz": FloatEncoding(4, 3, bias=8, max_code=0x7F, nan_code=0x80),
    "float8_e5m2": FloatEncoding(5, 2, bias=15, max_code=0x7B, nan_code=0x7E, has_infinity=True),
    "float8_e5m2fnuz": FloatEncoding(5, 2, bias=16, max_code=0x7F, nan_code=0x80),
    "float8_e8m0fnu": FloatEncoding(8, 0, bias=127, max_code=0xFE, nan_code=0xFF),
    "float6_e2m3fn": FloatEncoding(2, 3, bias=1, max_code=0x1F),
    "float6_e3m2fn": FloatEncoding(3, 2, bias=3, max_code=0x1F),
    "float4_e2m1fn": FloatEncoding(2, 1, bias=1, max_code=0x7),
}
