"""Branches, loops, regions, assertions, and scalars that are read from tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from tilery.base import BOOL
from tilery.frontends.common import get_dtype, is_tensor
from tilery.frontends.torch.registry import Context, converter
from tilery.frontends.torch.sizes import to_sympy
from tilery.graph import Loop, Operand, TupleValue, Value, get_type
from tilery.graph.builder import infer_loop_type
from tilery.ops.common import check


def _convert_subgraph(g: Context, module: GraphModule, args: Sequence[Any]) -> list[Operand]:
    """Convert a nested body. The symbols that it binds and its assertions are local to it."""
    importer = g.importer
    outer, importer.conditions = (dict(importer.sizes.bindings), importer.conditions), []
    results = importer.apply_assertions(
        [importer.as_tensor(x) for x in importer.convert_graph(module, args)]
    )
    importer.sizes.bindings, importer.conditions = outer
    return results


def _to_condition(g: Context, x: Any) -> Operand:
    return g("reshape", g.to_tensor(x, BOOL), shape=[])


@converter("higher_order::cond")
def convert_cond(
    g: Context, test: Any, then: GraphModule, otherwise: GraphModule, args: Any
) -> Any:
    def make_arm(module: GraphModule) -> Callable[[], Operand]:
        return lambda: TupleValue(tuple(_convert_subgraph(g, module, args)))

    result = g.importer.builder.emit_branch(
        _to_condition(g, test), make_arm(then), make_arm(otherwise)
    )
    return g.unpack_tuple(result)


@converter("higher_order::while_loop")
def convert_while_loop(
    g: Context, test: GraphModule, step: GraphModule, carried: Any, others: Any
) -> Any:
    check(all(map(is_tensor, carried)), "Every item of carried_inputs must be a tensor.")

    def prepend_condition(state: Sequence[Operand]) -> tuple[Operand, ...]:
        return (_to_condition(g, *_convert_subgraph(g, test, [*state, *others])), *state)

    initial, builder = prepend_condition(carried), g.importer.builder
    params = tuple(Value("state", get_type(x)) for x in initial)
    args = [*params[1:], *others]
    body = builder.build_nested(
        lambda: TupleValue(prepend_condition(_convert_subgraph(g, step, args)))
    )
    loop = Loop(initial, params, body)
    return g.unpack_tuple(builder.emit(loop, infer_loop_type(loop)))[1:]


@converter("higher_order::wrap_with_set_grad_enabled")
def convert_set_grad_enabled(g: Context, enabled: bool, module: GraphModule, *args: Any) -> Any:
    results = g.importer.convert_graph(module, args)
    return results if isinstance(g.node.meta.get("val", ()), tuple | list) else results[0]


@converter("higher_order::wrap_with_autocast")
def convert_autocast(
    g: Context, device: str, dtype: Any, enabled: bool, cache: Any, *rest: Any
) -> Any:
    check(not enabled, f"The casts of autocast(dtype={dtype}) are not in the graph.")
    return convert_set_grad_enabled(g, False, *rest)


@converter("item _local_scalar_dense")
def convert_item(g: Context, x: Operand) -> Any:
    """Return the one element of `x` as an expression of size variables."""
    if get_dtype(x).is_float:
        return g.importer.read_float(x, g.node)
    term = to_sympy(g.example)
    number = term.lhs if get_dtype(x) is BOOL else term  # A bool is traced as `number == 1`.
    g.importer.read_integer(x, number, "The result of item()")
    return g.importer.sizes[g.example]


@converter("_assert_scalar")
def convert_assert_scalar(g: Context, condition: Any, message: str) -> None:
    g.importer.add_assertion(condition, message)


@converter("_assert_async")
def convert_assert_async(g: Context, x: Operand, message: str = "An assertion failed.") -> None:
    g.importer.add_assertion(_to_condition(g, x), message)


@converter("_assert_tensor_metadata sym_constrain_range_for_size sym_constrain_range")
def convert_static_assertion(g: Context, *args: Any, **options: Any) -> None:
    """Emit nothing: types are static, and each range constraint has a separate assertion."""
