"""Binding the parameters of a variant's function to the operands of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

from tilery.arith import Analyzer
from tilery.base import IRError
from tilery.ir import (
    Const,
    Expr,
    Node,
    Prim,
    Var,
    escape_braces,
    get_constant_int,
    ramp,
    rewrite,
    structural_equal,
    substitute,
    walk,
)
from tilery.tensor import (
    Alloc,
    Assert,
    Axis,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    FunctionAttrs,
    Jump,
    Load,
    Packed,
    PrimFunc,
    Range,
    Region,
    Store,
    TileCall,
)
from tilery.tensor.binding import solve_sizes


def variant_function(
    call: TileCall, write: Callable[[TileCall], Body], **attrs: Unpack[FunctionAttrs]
) -> PrimFunc:
    """Return a `PrimFunc` for a variant, whose parameters match the operands of `call`.

    `write` receives the same call on those parameters, and returns the body; `defining_loops` is
    one such function. `attrs` become the function's attributes, such as `noinline=True`. A source
    that is the destination is read through the destination's parameter.
    """
    params: list[Buffer | Var] = []
    for operand in call.operands:
        if isinstance(operand, Region):
            strides = operand.buffer.get_strides()
            params.append(operand.buffer.replace(shape=operand.shape, strides=strides))
        else:
            params.append(Var("scalar", operand.dtype))
    operands: list[Region | Expr] = []
    for param, operand in zip(params, call.operands):
        if operands and structural_equal(operand, call.operands[0]):
            operands.append(operands[0])
        elif isinstance(param, Buffer):
            operands.append(param.as_region())
        else:
            operands.append(operand if isinstance(operand, Const) else param)
    return PrimFunc(tuple(params), write(call.replace(operands=tuple(operands))), attrs)


@dataclass(frozen=True)
class _FunctionSummary:
    defined: list[Var | Buffer]
    #: The other symbols that the body uses: the parameters, their sizes, and the caller's.
    free: list[Var | Buffer]
    addressed: set[Buffer]
    returns: bool


@functools.lru_cache(maxsize=256)
def _summarize_function(func: PrimFunc) -> _FunctionSummary:
    defined: dict[Var | Buffer, None] = {}
    symbols, addressed, returns = [], set(), False
    for item in walk((func.params, func.body)):
        if isinstance(item, Var | Buffer):
            symbols.append(item)
        elif isinstance(item, For | Bind | Axis):
            defined[item.var] = None
        elif isinstance(item, Alloc | Declare):
            defined[item.buffer] = None
        elif isinstance(item, Prim) and item.op == "address_of" and isinstance(item.args[0], Load):
            addressed.add(item.args[0].buffer)
        elif isinstance(item, Jump):
            returns |= item.kind == "return"
    free = [symbol for symbol in symbols if symbol not in defined]
    return _FunctionSummary([*defined], free, addressed, returns)


class VariantInstance:
    """A variant's function at one call. `checks` asserts what could not be proved of the sizes."""

    def __init__(self, func: PrimFunc, call: TileCall, analyzer: Analyzer, variant: str) -> None:
        self.func, self.summary = func, _summarize_function(func)
        is_noinline = func.attrs.get("noinline") or func.attrs.get("routine")
        self.is_outlined = bool(is_noinline) or self.summary.returns
        self.label = f"The variant {variant!r} of Tx.{call.op}"
        self.regions: dict[Buffer, tuple[Region, tuple[int, ...]]] = {}
        self.scalars: dict[Var, Expr] = {}
        if len(func.params) != len(call.operands):
            counts = f"{len(func.params)} parameters for {len(call.operands)} operands"
            raise IRError(f"{self.label} has {counts}.")
        constraints: list[tuple[str, Expr, Expr]] = []
        unit_strides: list[tuple[Expr, Expr]] = []
        for param, operand in zip(func.params, call.operands):
            if isinstance(param, Var) and isinstance(operand, Expr):
                self.scalars[param] = operand.astype(param.dtype)
            elif isinstance(param, Buffer) and isinstance(operand, Region):
                self._bind_region(param, operand, constraints, unit_strides)
            else:
                raise IRError(f"{self.label} has a scalar/buffer mismatch at {param.name!r}.")
        pairs = [(pattern, actual) for _, pattern, actual in constraints]
        pairs += unit_strides
        equations = [(p, a) for p, a in pairs if isinstance(p, Var) or not structural_equal(p, a)]
        self.sizes = solve_sizes(equations, self.scalars)
        changed = {var: x for var, x in (self.sizes | self.scalars).items() if var is not x}
        self.checks: list[Assert] = []
        for subject, pattern, actual in constraints:
            expected = substitute(pattern, changed)
            if expected is actual or analyzer.can_prove_equal(expected, actual):
                continue
            message = escape_braces(f"{self.label} needs {subject}") + " to be {}, but it is {}."
            if get_constant_int(expected) is not None and get_constant_int(actual) is not None:
                raise IRError(message.format(get_constant_int(expected), get_constant_int(actual)))
            if not analyzer.can_prove(same := expected.equal(actual)):
                details = expected.astype("int64"), actual.astype("int64")
                self.checks.append(Assert(same, message, details))

    def _bind_region(
        self,
        param: Buffer,
        region: Region,
        constraints: list[tuple[str, Expr, Expr]],
        unit_strides: list[tuple[Expr, Expr]],
    ) -> None:
        if param.dtype is not region.dtype:
            raise IRError(
                f"{self.label} takes {param.name!r} as {param.dtype}, not {region.dtype}."
            )
        try:
            axes = region.get_axes(len(param.shape))
        except IRError as error:
            raise IRError(f"{self.label}, at {param.name!r}: {error}") from None
        self.regions[param] = region, axes
        for dim, (axis, extent) in enumerate(zip(axes, param.shape)):
            constraints.append((f"extent {dim} of {param.name!r}", extent, region.shape[axis]))
        layout = region.buffer.layout
        if isinstance(param.layout, Packed) and isinstance(layout, Packed):
            constraints.append(
                (f"record size of {param.name!r}", param.layout.record, layout.record)
            )
        elif param.strides or self.is_outlined or param in self.summary.addressed:
            strides = region.buffer.get_strides()
            for dim, (axis, stride) in enumerate(zip(axes, param.get_strides())):
                if get_constant_int(region.shape[axis]) == 1:
                    unit_strides.append((stride, strides[axis]))
                else:
                    constraints.append((f"stride {dim} of {param.name!r}", stride, strides[axis]))

    def create_closure(self) -> tuple[PrimFunc, tuple[Region | Expr, ...]]:
        """Return the function with parameters for the symbols it captures, and its arguments."""
        func = self.func
        extra = [s for s in self.summary.free if s not in func.params and s not in self.sizes]
        args = [
            self.regions[p][0] if isinstance(p, Buffer) else self.scalars[p] for p in func.params
        ]
        args += [symbol.as_region() if isinstance(symbol, Buffer) else symbol for symbol in extra]
        return func.replace(params=(*func.params, *extra)) if extra else func, tuple(args)

    def inline_body(self) -> Body:
        """Return the body on the call's operands, with fresh variables and buffers."""
        replacements: dict[Node, Node] = {s: s for s in self.summary.free if isinstance(s, Buffer)}
        replacements.update(self.sizes.items())
        binds = []
        for var, value in self.scalars.items():
            replacements[var] = value if isinstance(value, Var | Const) else var.replace()
            if isinstance(name := replacements[var], Var) and name is not value:
                binds.append(Bind(name, value))
        defined = set(self.summary.defined)

        def rewrite_node(item: Node) -> Node | None:
            if item in defined:
                return item.replace()
            if isinstance(item, Load | Store | Region) and item.buffer in self.regions:
                return self._rebase_access(item)
            if isinstance(item, TileCall) and self.regions.keys() & item.workspace.values():
                raise IRError(f"{self.label} uses an operand as a workspace.")
            return None

        return (*binds, *rewrite(self.func.body, rewrite_node, replacements))

    def _rebase_access(self, item: Load | Store | Region) -> Node:
        region, axes = self.regions[item.buffer]
        if isinstance(item, Region):
            ranges = list(region.ranges)
            for axis, inner in zip(axes, item.ranges):
                ranges[axis] = Range(ranges[axis].start + inner.start, inner.extent)
            return Region(region.buffer, tuple(ranges))
        indices = [r.start for r in region.ranges]
        for axis, index in zip(axes, item.indices):
            if isinstance(index, Prim) and index.op == "ramp":
                base, stride = index.args
                indices[axis] = ramp(indices[axis] + base, stride, index.dtype.lanes)
            else:
                indices[axis] += index
        return item.replace(buffer=region.buffer, indices=tuple(indices))
