"""What each value of `precision` allows the compiler to round."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.base.errors import ArgumentError, format_suggestion


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """Integer weights of `bits` bits. Each `group_size` of them along K share a scale."""

    bits: int
    group_size: int


@dataclass(frozen=True, slots=True)
class PrecisionPolicy:
    name: str
    #: Whether the operands of a GEMM may be rounded to 16 bits.
    rounds_operands: bool
    #: What constant float weights are quantized to, or None if they are not quantized.
    weight_format: WeightFormat | None
    kv_cache_dtype: str
    #: What a graph pass first quantizes the weights of matmuls to. `weight_format` gets the rest.
    block_weight_format: WeightFormat | None = None

    @property
    def quantizes_activations(self) -> bool:
        """Whether the lhs of a GEMM with quantized weights may be quantized to 8 bits by blocks."""
        return self.weight_format is not None

    @staticmethod
    def create(name: str) -> PrecisionPolicy:
        """Return the policy for the precision `name`, such as "fast"."""
        if not isinstance(name, str) or name not in _POLICIES:
            hint, known = format_suggestion(str(name), _POLICIES), ", ".join(_POLICIES)
            raise ArgumentError(f"Unknown precision {name!r}.{hint} Known: {known}.")
        return _POLICIES[name]


INT8_WEIGHTS = WeightFormat(bits=8, group_size=16)
FLOAT32_POLICY = PrecisionPolicy("float32", False, None, "float32")
_POLICIES = {
    "float32": FLOAT32_POLICY,
    "fast": PrecisionPolicy("fast", True, None, "float16"),
    "int8": PrecisionPolicy("int8", True, INT8_WEIGHTS, "float16"),
    "int4": PrecisionPolicy("int4", True, INT8_WEIGHTS, "float16", WeightFormat(4, group_size=32)),
}
