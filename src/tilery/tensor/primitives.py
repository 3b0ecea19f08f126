"""The table of tile primitives. One more entry defines a new primitive for every target."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilery.base import FLOAT32, DType, IRError, format_suggestion
from tilery.ir import Const, Expr, apply, promote_types, select
from tilery.tensor.stmt import TileCall


@dataclass(frozen=True)
class Primitive:
    """A tile primitive of `kind` "move", "elementwise", "reduce" or "gemm".

    The first operand is the destination. The first `required_count` operands are required, and only
    those in `scalars` may be scalars. `config` holds the options, in order, with their defaults.
    `rule` computes a result element from those of the sources, or is a reduce_op.
    """

    kind: str
    operands: tuple[str, ...]
    required_count: int
    scalars: tuple[str, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    rule: Any = None
    #: Whether integers are converted to floats first.
    to_float: bool = False


def _define_move(
    source: str = "src", required_count: int = 2, rule: Any = lambda x: x
) -> Primitive:
    scalars = (source,) if source == "value" else ()
    return Primitive("move", ("dst", source), required_count, scalars, rule=rule)


def _define_binary(op: str, to_float: bool = False) -> Primitive:
    names = ("dst", "src1", "src2")
    return Primitive("elementwise", names, 3, names[1:], {}, lambda a, b: apply(op, a, b), to_float)


def _define_unary(rule: Callable[[Expr], Expr]) -> Primitive:
    return Primitive("elementwise", ("dst", "src"), 1, rule=rule, to_float=True)


def _define_activation(op: str) -> Primitive:
    def apply_activation(x: Expr, bias: Expr | None = None, scale: Expr | None = None) -> Expr:
        x = x if scale is None else x * scale
        return apply(op, x if bias is None or equals_constant(bias, 0) else x + bias)

    names = ("dst", "src", "bias", "scale")
    return Primitive("elementwise", names, 1, names[2:], {}, apply_activation, to_float=True)


def _define_reduction(reduce_op: str) -> Primitive:
    return Primitive("reduce", ("dst", "src"), 2, (), {"axes": -1, "accum": False}, reduce_op)


_FMA, _SELECT = ("dst", "src", "scale", "bias"), ("dst", "true_value", "false_value", "pred")
# "prefetch" is accepted for compatibility. No built-in variant reads it.
_GEMM = {"transpose_A": False, "transpose_B": False, "alpha": 1.0, "beta": 0.0, "prefetch": 0}
_GEMM_ASYNC = {"transA": False, "transB": False, "accum": False}

PRIMITIVES: dict[str, Primitive] = {
    **dict.fromkeys(("copy", "copy_async", "permute_layout", "cast"), _define_move()),
    "fill": _define_move("value"),
    "zero": _define_move(required_count=1, rule=lambda *_: 0),
    "gemm": Primitive("gemm", ("D", "A", "B", "C"), 3, config=_GEMM),
    "gemm_async": Primitive("gemm", ("C", "A", "B"), 3, config=_GEMM_ASYNC),
    **{op: _define_binary(op) for op in ("add", "sub", "mul")},
    "fdiv": _define_binary("div", to_float=True),
    "maximum": _define_binary("max"),
    "minimum": _define_binary("min"),
    "fma": Primitive("elementwise", _FMA, 4, _FMA[2:], rule=lambda x, a, b: x * a + b),
    "select": Primitive(
        "elementwise", _SELECT, 4, _SELECT[1:], {}, lambda a, b, c: select(c, a, b)
    ),
    **{op: _define_activation(op) for op in ("sqrt", "exp", "exp2", "log2")},
    "reciprocal": _define_unary(lambda x: 1.0 / x),
    "silu": _define_unary(lambda x: x * apply("sigmoid", x)),
    "sum": _define_reduction("add"),
    "max": _define_reduction("max"),
    "min": _define_reduction("min"),
}


def find_primitive(op: str) -> Primitive:
    if op not in PRIMITIVES:
        raise IRError(f"Unknown tile primitive {op!r}.{format_suggestion(op, PRIMITIVES)}")
    return PRIMITIVES[op]


def get_gemm_options(call: TileCall) -> dict[str, Any]:
    """Return the options of a "gemm" call, or the equivalent ones of a "gemm_async" call."""
    if call.op == "gemm":
        return _GEMM | call.config
    config = _GEMM_ASYNC | call.config
    transposes = {"transpose_A": config["transA"], "transpose_B": not config["transB"]}
    return _GEMM | transposes | {"beta": float(config["accum"])}


def equals_constant(value: Any, number: int) -> bool:
    return bool((value.value if isinstance(value, Const) else value) == number)


def get_compute_dtype(types: Sequence[DType], to_float: bool = False) -> DType:
    """Return the dtype in which operands of `types` are combined. Floats have at least 32 bits."""
    widest = promote_types(types).scalar
    return FLOAT32 if (widest.bits < 32 if widest.is_float else to_float) else widest
