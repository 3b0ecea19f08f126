"""Computing only the slice of a tensor that is read, such as the one token of a classifier.

Whether a slice commutes with a call is derived from the operator's definition.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tilery.arith import is_same_size
from tilery.base import TileryError
from tilery.graph import (
    Binding,
    Builder,
    Call,
    Constant,
    Function,
    Operand,
    TensorType,
    Value,
    collect_used_values,
    expand_call,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.graph.pattern import get_scalar_value
from tilery.graph.registry import create_placeholder, find_operator
from tilery.ir import Expr, ExprLike, Prim, Var, const, find
from tilery.lower.nest.analysis import estimate_size, simplify_indices
from tilery.lower.nest.loop_nest import IterationDomain
from tilery.ops.common import replace_axis
from tilery.passes.folding import fold_call, is_random
from tilery.passes.traversal import create_function_pass, has_type
from tilery.tensor import Buffer, Load
from tilery.tensor.compute import Stage, Tensor, Trace, materialize


@dataclass(frozen=True)
class _Slice:
    """A slice of one axis: its begin, end and step, and whether those are checked or clamped."""

    axis: int
    bounds: tuple[ExprLike, ExprLike, ExprLike]
    checked: bool
    length: Expr = field(compare=False)

    def apply_to(self, builder: Builder, x: Operand) -> Operand:
        attrs = {name: [b] for name, b in zip(("begin", "end", "strides"), self.bounds)}
        operator = find_operator("strided_slice")
        call = operator.create_call(x, axes=[self.axis], assume_inbound=self.checked, **attrs)
        return fold_call(call, self.infer_type(x)) or builder.emit(call, self.infer_type(x))

    def infer_type(self, x: Operand) -> TensorType:
        full_type = get_tensor_type(x)
        return TensorType(replace_axis(full_type.shape, self.axis, self.length), full_type.dtype)


@create_function_pass
def push_down_slices(function: Function) -> Function:
    """Move each slice toward the inputs for as long as all readers of a value need the same one."""
    required: dict[Value, _Slice | None] = dict.fromkeys(collect_used_values(function.body.result))
    #: For each call that is sliced, the slice of each of its operands.
    plans: dict[Value, list[_Slice | None]] = {}

    def require_slice(root: object, window: _Slice | None) -> None:
        for value in collect_used_values(root):
            required[value] = window if required.get(value, window) == window else None

    #: Size variables that are defined after the current binding, so no slice of it can use them.
    later_sizes: set[Var] = set()
    for binding in reversed(list(function.body.iterate_bindings())):
        call, window = binding.operation, required.get(binding.value)
        if not isinstance(call, Call):
            require_slice(call, None)
            later_sizes.update(find(binding.value.type, Var))
        elif (
            window
            and later_sizes.isdisjoint(find(window.bounds, Var))
            and (plan := _plan_operand_slices(call, binding.value, window))
        ):
            plans[binding.value] = plan
            for arg, arg_slice in zip(call.args, plan):
                require_slice(arg, arg_slice)
        else:
            require_slice(call.args, _match_slice(call, binding.value))
    slices: dict[Operand | None, Operand] = {}

    def rewrite_binding(builder: Builder, binding: Binding) -> Operand | None:
        """Emit the sliced call. The full call is kept too, for dead code elimination."""
        value, call = binding.value, binding.operation
        if not isinstance(call, Call):
            return None
        if window := value in plans and required[value]:
            result_type = window.infer_type(value)
            slices[value] = _emit_sliced_call(builder, call, result_type, plans[value], slices)
        elif call.args and call.args[0] in slices:
            return builder.call("reshape", slices[call.args[0]], shape=get_tensor_type(value).shape)
        return None

    return rewrite_bindings(function, rewrite_binding) if plans else function


def _match_slice(call: Call, result: Value) -> _Slice | None:
    """Return the slice that `call` takes, if it is of one axis and drops at least half of it."""
    if call.op not in ("strided_slice", "take"):
        return None
    attrs, shape = call.attrs, get_tensor_type(call.args[0]).shape
    if call.op == "strided_slice" and len(attrs["axes"]) == 1:
        axis, steps = attrs["axes"][0] % len(shape), attrs["strides"] or (1,)
        bounds, length = (
            (*attrs["begin"], *attrs["end"], *steps),
            get_tensor_type(result).shape[axis],
        )
        window = _Slice(axis, bounds, attrs["assume_inbound"], length)
    elif call.op == "take" and attrs["axis"] is not None and attrs["mode"] == "fast":
        if (index := get_scalar_value(call.args[1])) is None:
            return None
        axis, at = attrs["axis"] % len(shape), int(index)
        bounds = (at, shape[axis] if at == -1 else at + 1, 1)
        window = _Slice(axis, bounds, True, const(1))
    else:
        return None
    return window if 0 < 2 * estimate_size(window.length) <= estimate_size(shape[axis]) else None


def _emit_sliced_call(
    builder: Builder,
    call: Call,
    result: TensorType,
    plan: list[_Slice | None],
    slices: dict[Operand | None, Operand],
) -> Operand:
    args = [
        slices.get(arg) or window.apply_to(builder, arg) if window and arg else arg
        for arg, window in zip(call.args, plan)
    ]
    shape = {"shape": result.shape} if call.op in ("reshape", "broadcast_to") else {}
    return builder.call(call.op, *args, **call.attrs | shape)


def _plan_operand_slices(call: Call, result: Value, window: _Slice) -> list[_Slice | None] | None:
    """Return the operand slices from which `call` computes `window` of its result, if any do."""
    if is_random(call) or not all(isinstance(x, Value | Constant | None) for x in call.args):
        return None
    tensors = {arg: create_placeholder(arg) for arg in call.args if arg is not None}
    with Trace() as trace:
        tensor = expand_call(call, tensors.__getitem__)
        assert isinstance(tensor, Tensor)
        materialize(tensor, last := Buffer("result", tensor.shape, tensor.dtype))
    if (axes := _map_sliced_axes(trace, last, window.axis)) is None:
        return None
    arg_axes = (axes.get(tensors[arg].buffer) if arg else None for arg in call.args)
    plan = [None if axis is None else replace(window, axis=axis) for axis in arg_axes]
    sliced_args = (arg for arg, arg_window in zip(call.args, plan) if arg_window)
    if any(isinstance(arg, Constant) and arg.quantized is not None for arg in sliced_args):
        return None
    try:  # An attribute may depend on the full extent of the axis.
        sliced = _emit_sliced_call(Builder(), call, window.infer_type(result), plan, {})
    except TileryError:
        return None
    return plan if has_type(sliced, window.infer_type(result)) else None


def _map_sliced_axes(
    trace: Trace, result: Buffer, axis: int
) -> dict[Buffer | None, int | None] | None:
    """Map each buffer to its axis that is indexed like `axis` of `result`, or to None.

    Return None if that index has any other use.
    """
    axes: dict[Buffer | None, int | None] = {result: axis}

    def trace_index(expr: Expr, var: Var | None) -> bool:
        if not isinstance(expr, Load):
            inner = expr.args if isinstance(expr, Prim) else ()
            return expr is not var and all(trace_index(arg, var) for arg in inner)
        dim = next((i for i, index in enumerate(expr.indices) if index is var), None)
        if dim is not None and not is_same_size(expr.buffer.shape[dim], result.shape[axis]):
            return False
        others = (index for i, index in enumerate(expr.indices) if i != dim)
        return axes.setdefault(expr.buffer, dim) == dim and all(trace_index(x, var) for x in others)

    for stage in reversed(trace.stages):
        if not isinstance(stage, Stage):
            return None
        dim, domain = (axes.get(stage.buffer), IterationDomain(stage.axes, stage.buffer.shape))
        var = None if dim is None else stage.axes[dim]
        if not trace_index(simplify_indices(stage.value, domain), var):
            return None
    return axes
