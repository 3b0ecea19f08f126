"""The signatures of a module's public functions."""

from __future__ import annotations

from collections.abc import Collection

from tilery.ir import Expr, IRModule, Prim, Var, get_constant_int, walk
from tilery.ir.sizes import get_size_function
from tilery.runtime.signature import Parameter, Signature
from tilery.tensor import Bind, Buffer, Declare, Invoke, Load, PrimFunc, Region, Store, TileCall

#: The parameters of a lowered graph function that follow its inputs.
GRAPH_EXTRA_PARAM_COUNT = 4
_INFIX = {
    "add": ("+", 1),
    "sub": ("-", 1),
    "mul": ("*", 2),
    "floordiv": ("//", 2),
    "floormod": ("%", 2),
}


def format_size(size: Expr, min_precedence: int = 0) -> str:
    """Format `size` as Python, in parentheses if it binds less tightly than `min_precedence`."""
    if not isinstance(size, Prim):
        return size.name if isinstance(size, Var) else str(get_constant_int(size))
    if size.op == "call_size":
        return f"{get_size_function(size).name}({', '.join(map(format_size, size.args[1:]))})"
    if size.op == "cast":
        return format_size(size.args[0], min_precedence)
    if size.op not in _INFIX:
        return f"{size.op}({', '.join(map(format_size, size.args))})"
    symbol, precedence = _INFIX[size.op]
    lhs, rhs = format_size(size.args[0], precedence), format_size(size.args[1], precedence + 1)
    text = f"{lhs} {symbol} {rhs}"
    return f"({text})" if precedence < min_precedence else text


def create_signature(name: str, lowered: PrimFunc, source: IRModule) -> Signature:
    """Return the signature of `lowered`. Writes are analyzed in `source`, before lowering."""
    if lowered.attrs.get("graph"):
        state = lowered.attrs.get("state_params", ())
        params = lowered.params[:-GRAPH_EXTRA_PARAM_COUNT]
        inputs = tuple(_create_parameter(param, param in state) for param in params)
        outputs = tuple(_create_parameter(output, True) for output in lowered.attrs["outputs"])
        return Signature(name, inputs, outputs, is_graph=True)
    written = _collect_writes(source, name, ())
    inputs = tuple(_create_parameter(param, param in written) for param in source[name].params)
    return Signature(name, inputs, (), is_graph=False)


def _create_parameter(param: Buffer | Var, written: bool = False) -> Parameter:
    if isinstance(param, Var):
        return Parameter(param.name, param.dtype, None)
    shape = tuple(format_size(x) if (n := get_constant_int(x)) is None else n for x in param.shape)
    return Parameter(param.name, param.dtype, shape, written)


def _collect_writes(module: IRModule, name: str, callers: Collection[str]) -> set[Buffer]:
    """Return the buffers that the function `name` may write, or whose address escapes."""
    nodes = list(walk(module[name].body))
    written: set[Buffer] = set()
    for item in nodes:
        if isinstance(item, Store):
            written.add(item.buffer)
        elif isinstance(item, TileCall):
            assert isinstance(item.operands[0], Region)
            written.update((item.operands[0].buffer, *item.workspace.values()))
        elif isinstance(item, Invoke):
            stack = (*callers, name)
            writes = None if item.callee in stack else _collect_writes(module, item.callee, stack)
            for param, arg in zip(module[item.callee].params, item.args):
                if isinstance(arg, Region) and (writes is None or param in writes):
                    written.add(arg.buffer)
        for value in _get_escaping_values(item):
            written.update(_get_addressed_buffers(value))
    for view in reversed(nodes):
        if isinstance(view, Declare) and view.buffer in written:
            written.update(_get_addressed_buffers(view.address))
    return written


def _get_escaping_values(item: object) -> tuple[object, ...]:
    """Return the values that `item` passes to code that could write through them."""
    if isinstance(item, Prim):
        return () if item.op in ("prefetch", "atomic_load") else item.args
    if isinstance(item, Bind | Store):
        return (item.value,)
    return item.args if isinstance(item, Invoke) else ()


def _get_addressed_buffers(value: object) -> list[Buffer]:
    """Return the buffer whose address is `value`, if there is one."""
    if isinstance(value, Prim) and value.op == "address_of" and isinstance(value.args[0], Load):
        return [value.args[0].buffer]
    return []
