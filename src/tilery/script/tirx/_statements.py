"""The statements of `T`: loops, blocks, stores and checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from tilery import tensor
from tilery.base import INT64, DType, IRError
from tilery.ir import Expr, ExprLike, Var, as_expr
from tilery.script.parser.arithmetic import to_bool
from tilery.script.parser.kernel import Let
from tilery.script.parser.macro import inline
from tilery.script.parser.module import Decorator
from tilery.script.parser.ranges import LoopSpec, as_region, make_range, parse_slice
from tilery.script.parser.statements import WithContext, normalize_attributes, set_attributes
from tilery.script.parser.tensor import Alias, TensorParser, invoke
from tilery.script.parser.untrusted import Namespace
from tilery.script.parser.values import Effect
from tilery.script.tirx._expressions import load
from tilery.tensor import Axis, Load, Stmt

__all__ = [  # noqa: RUF022
    "inline", "macro", "serial", "parallel", "vectorized", "unroll", "thread_binding", "grid",
    "sblock", "block", "init", "axis", "where", "reads", "writes", "sblock_attr", "block_attr",
    "store", "masked_store", "evaluate", "bind", "let", "Assert", "invoke", "break_loop",
    "continue_loop", "prim_func", "func_attr", "meta_var", "Range", "attr",
]  # fmt: skip

prim_func = Decorator(tensor.PrimFunc)
func_attr = set_attributes
macro = inline
let = Let()
Range = make_range


def _make_effect(run: Callable[[TensorParser], Any]) -> Any:
    return Effect(run, TensorParser, "a tensor function")


def _make_loop_options(annotations: dict[str, Any] | None, dtype: str | None) -> dict[str, Any]:
    return {"annotations": normalize_attributes(annotations or {}), "dtype": dtype and DType(dtype)}


def _define_loop(kind: str) -> Callable[..., Iterable[Var]]:
    def make_loop(
        start: ExprLike,
        stop: ExprLike | None = None,
        *,
        step: ExprLike | None = None,
        annotations: dict[str, Any] | None = None,
        dtype: str | None = None,
        unroll: bool = False,
    ) -> Iterable[Var]:
        """Return a loop from 0 to `start`, or from `start` to `stop`, as `range` does."""
        options = _make_loop_options(annotations, dtype)
        return LoopSpec.from_range(start, stop, step, kind="unroll" if unroll else kind, **options)

    return make_loop


serial, parallel, vectorized, unroll = map(
    _define_loop, ("serial", "parallel", "vectorized", "unroll")
)


def thread_binding(
    start: ExprLike,
    stop: ExprLike | str | None = None,
    thread: str | None = None,
    *,
    annotations: dict[str, Any] | None = None,
    dtype: str | None = None,
) -> Iterable[Var]:
    """Return a loop that is bound to the GPU index `thread`, such as "threadIdx.x"."""
    if isinstance(stop, str):
        stop, thread = None, stop
    if not isinstance(thread, str):
        raise IRError('T.thread_binding needs a thread, such as thread="threadIdx.x".')
    options = _make_loop_options(annotations, dtype)
    return LoopSpec.from_range(start, stop, kind="thread_binding", thread=thread, **options)


def static_range(*bounds: int) -> tuple[int, ...]:
    """Return Python integers, as `range` does. A `for` over them is unrolled while it is parsed."""
    return tuple(range(*bounds))


def grid(*extents: ExprLike) -> Iterable[tuple[Var, ...]]:
    """Return nested serial loops. With `T.grid(*shape)`, one name gets all the variables."""
    return LoopSpec(tuple(LoopSpec.from_range(x).ranges[0] for x in extents), is_grid=True)


def sblock(name: str = "") -> WithContext:
    """Open a block, the unit of scheduling, as in `with T.sblock("name"):`."""
    return WithContext(lambda parser, body: parser.parse_block(str(name), body), TensorParser)


def init() -> WithContext:
    """Open the statements that initialize a block's reduction, as in `with T.init():`."""
    return WithContext(lambda p, body: _set_once(p, "init", p.parse_body(body)), TensorParser)


def _set_once(parser: TensorParser, field: str, value: Any) -> None:
    fields = parser.get_block_fields(f"T.{field}")
    if field in fields:
        raise IRError(f"This block already has a T.{field}.")
    fields[field] = value


def _define_axis(kind: str) -> Callable[..., Var]:
    def make_axis(domain: Any, value: ExprLike, dtype: str | None = None) -> Any:
        """Declare a block axis over `domain`, an extent or (start, stop), bound to `value`."""
        if not isinstance(domain, tensor.Range):
            domain = parse_slice(*(domain if isinstance(domain, tuple | list) else (0, domain)))
        bound = as_expr(value)
        return Axis(Var("", DType(dtype or bound.dtype)), kind, domain.start, domain.extent, bound)

    return make_axis


class _Axes(Namespace):
    """The variables of a block: `T.axis.spatial(extent or (start, stop), value)`, and so on."""

    def __init__(self) -> None:
        self.__name__ = "T.axis"
        self.spatial = self.S = _define_axis("spatial")
        self.reduce = self.R = _define_axis("reduce")
        self.scan, self.opaque = _define_axis("scan"), _define_axis("opaque")

    @staticmethod
    def remap(kinds: str, variables: Sequence[Var]) -> Any:
        """Declare an axis over the range of each loop variable: "S" is spatial, "R" reduce."""

        def make_axes(parser: TensorParser) -> Any:
            if len(kinds) != len(variables) or set(kinds) - {"S", "R"}:
                raise IRError(f'T.axis.remap needs an "S" or an "R" for each of {len(variables)}.')
            if not all(var in parser.ranges for var in variables):
                raise IRError("T.axis.remap takes only the variables of loops.")
            axes = [getattr(axis, k)(parser.ranges[var], var) for k, var in zip(kinds, variables)]
            return axes[0] if len(axes) == 1 else axes

        return _make_effect(make_axes)


axis = _Axes()


def where(condition: ExprLike) -> Any:
    """Run the enclosing block only where `condition` holds."""
    return _make_effect(lambda parser: _set_once(parser, "where", to_bool(condition)))


def _define_access(field: str) -> Callable[..., Any]:
    def declare_regions(*regions: Any) -> Any:
        """Record the `regions` that the enclosing block accesses. No pass relies on them."""
        is_nested = len(regions) == 1 and isinstance(regions[0], list | tuple)
        items = regions[0] if is_nested else regions
        return _make_effect(lambda parser: _set_once(parser, field, tuple(map(as_region, items))))

    return declare_regions


reads, writes = _define_access("reads"), _define_access("writes")


def sblock_attr(attrs: dict[str, Any]) -> Any:
    """Add `attrs` to the attributes of the enclosing block."""
    added = normalize_attributes(attrs)
    return _make_effect(
        lambda p: p.get_block_fields("T.sblock_attr").setdefault("attrs", {}).update(added)
    )


block, block_attr = sblock, sblock_attr


def store(element: Load, value: ExprLike, mask: ExprLike | None = None) -> Stmt:
    """Store `value` to `element`, in the lanes where `mask` is true."""
    return tensor.store(load(element, mask), value)


def masked_store(buffer: tensor.Buffer, value: ExprLike, *indices_and_mask: ExprLike) -> Stmt:
    """Store `value` to `buffer`. The last argument is the mask, as in TVM."""
    return store(buffer[indices_and_mask[:-1]], value, indices_and_mask[-1])


def evaluate(value: ExprLike) -> Stmt:
    """Evaluate `value` for its side effects."""
    return tensor.Evaluate(as_expr(value))


def bind(value: ExprLike) -> Var:
    """Return a new variable that holds `value`, even if that is a constant or a variable."""
    return cast(Var, _make_effect(lambda p: p.emit_bind(p.name_hint, as_expr(value))))


def Assert(condition: ExprLike, message: str, *details: ExprLike) -> Stmt:
    """Fail the call with `message.format(*details)` unless `condition` holds."""
    integers = tuple(as_expr(detail).astype(INT64) for detail in details)
    return tensor.Assert(to_bool(condition), str(message), integers)


def break_loop() -> Any:
    """Exit the innermost loop, as `break` does."""
    return _make_effect(lambda parser: parser.exit_loop("break"))


def continue_loop() -> Any:
    """Start the next iteration of the innermost loop, as `continue` does."""
    return _make_effect(lambda parser: parser.exit_loop("continue"))


def attr(*args: Any) -> None:
    """Accept and ignore the marker that TVM prints before some loops. Reject any other."""
    if args != ({"pragma_scope": "seq"},):
        raise IRError("T.attr is not supported: use a block's attributes or a loop's annotations.")


def meta_var(value: Any) -> Any:
    """Name `value` without binding a variable, so that it is inlined at each use."""
    return Alias(value) if isinstance(value, Expr) else value
