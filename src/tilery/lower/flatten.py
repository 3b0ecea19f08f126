"""Lowering tensor functions to the form that the emitter takes.

In that form parameters are scalars and addresses, buffers have one dimension, loops start at 0 and
are serial or parallel, and there are no blocks.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext

from tilery.arith import Analyzer, is_index, product
from tilery.base import BOOL, HANDLE, INT64, IRError, Target
from tilery.ir import (
    Const,
    Expr,
    Prim,
    Var,
    clear_closure,
    const,
    expand_size_call,
    find,
    get_constant_int,
    map_fields,
    ramp,
)
from tilery.lower.vectorize import vectorize_loop
from tilery.tensor import (
    Alloc,
    Assert,
    Bind,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Invoke,
    Jump,
    Load,
    Packed,
    PrimFunc,
    Region,
    Stmt,
    Store,
    TileCall,
    While,
)
from tilery.tensor.access import get_init_condition
from tilery.tensor.binding import solve_sizes

_MAX_UNROLLED_ITERATIONS = 512


def flatten_function(
    function: PrimFunc, functions: Mapping[str, PrimFunc], target: Target
) -> PrimFunc:
    """Return `function` in flat form. `functions` are its possible callees, not yet flattened."""
    flattener = _Flattener(functions, target)
    params: list[Var] = []
    body: list[Stmt] = []
    for param in function.params:
        params.append(param if isinstance(param, Var) else Var(param.name, HANDLE))
        if isinstance(param, Buffer):
            for size in param.shape:
                if isinstance(size, Var):
                    flattener.analyzer.bind(size, 0)
            body.append(Declare(flattener.declare_buffer(param), params[-1]))
        elif function.attrs.get("takes_sizes"):
            flattener.analyzer.bind(param, 0)
    body = [*flattener.size_bindings, *body, *flattener.lower_body(function.body)]
    return PrimFunc((*params, *_collect_implicit_params(function)), tuple(body), function.attrs)


def _collect_implicit_params(function: PrimFunc) -> list[Var]:
    """Return the variables that only buffer parameters define. They become the last parameters."""
    return [var for var in find(function.params, Var) if var not in function.params]


class _Flattener:
    def __init__(self, functions: Mapping[str, PrimFunc], target: Target) -> None:
        self.functions, self.target = functions, target
        self.analyzer = Analyzer()
        self.values: dict[Var, Expr] = {}
        self.ramps: dict[Expr, Expr] = {}
        self.buffers: dict[Buffer, Buffer] = {}
        self.in_parallel = False
        #: The variable of each size call in scope, and the bindings that the next statement needs.
        self.size_calls: dict[Hashable, Expr] = {}
        self.size_bindings: list[Stmt] = []

    def declare_buffer(self, buffer: Buffer) -> Buffer:
        if isinstance(packed := buffer.layout, Packed):
            size = packed.count_bytes(buffer.shape) // buffer.dtype.itemsize
        elif buffer.layout is not None:
            raise IRError(f"The layout of {buffer.name!r} is not supported on {self.target}.")
        elif buffer.strides is not None:
            size = sum(((n - 1) * s for n, s in zip(buffer.shape, buffer.strides)), const(1))
        else:
            size = product(buffer.shape)
        shape = (self.lower_index(size),)
        self.buffers[buffer] = Buffer(buffer.name, shape, buffer.dtype, buffer.scope)
        return self.buffers[buffer]

    def lower_index(self, value: Expr) -> Expr:
        return self.analyzer.simplify(self.lower_expr(value).astype(INT64), truncating=True)

    def lower_access(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[Buffer, tuple[Expr]]:
        if isinstance(packed := buffer.layout, Packed):
            start = indices[packed.axis] // packed.group * packed.record
            return self.buffers[buffer], (self.lower_index(start // buffer.dtype.itemsize),)
        base, lane_stride, lanes, gathered = const(0), const(0), 1, []
        for index, stride in zip(indices, buffer.get_strides()):
            index, lanes = self.ramps.get(index, index), max(lanes, index.dtype.lanes)
            if isinstance(index, Prim) and index.op == "ramp":
                lane_stride += index.args[1].astype(INT64) * stride
                index = index.args[0]
            if index.dtype.lanes == 1:
                base = base + index.astype(INT64) * stride
            else:
                gathered.append(self.lower_expr(index.astype(INT64) * stride))
        flat = self.lower_index(base)
        flat = ramp(flat, self.lower_index(lane_stride), lanes) if lanes > 1 else flat
        return self.buffers[buffer], (sum(gathered, flat),)

    def lower_expr(self, root: Expr) -> Expr:
        visited: dict[Expr, Expr] = {}

        def visit_cached(expr: Expr) -> Expr:
            if isinstance(expr, Var):
                return self.values.get(expr, expr)
            if isinstance(expr, Const):
                return expr
            if expr not in visited:
                visited[expr] = lower_node(expr)
            return visited[expr]

        def lower_node(expr: Expr) -> Expr:
            if isinstance(expr, Load):
                mask = None if expr.mask is None else visit_cached(expr.mask)
                return Load(*self.lower_access(expr.buffer, expr.indices), mask)
            if not isinstance(expr, Prim):
                return expr
            if expr.op in ("select", "if_then_else"):
                if (taken := get_constant_int(visit_cached(expr.args[0]))) is not None:
                    return visit_cached(expr.args[1 if taken else 2])
            new = map_fields(expr, visit_cached)
            if new.op == "call_size":
                return expand_size_call(new, self.size_calls, self.bind_size)
            return self.analyzer.simplify(new, True) if new.dtype is BOOL and is_index(new) else new

        result = visit_cached(root)
        clear_closure(visit_cached)
        return result

    def lower_body(self, body: Body) -> Body:
        outer_bindings, outer_count = self.size_bindings, len(self.size_calls)
        result: list[Stmt] = []
        for stmt in body:
            self.size_bindings = []
            lowered = self.lower_statement(stmt)
            result += (*self.size_bindings, *lowered)
        self.size_bindings = outer_bindings
        while len(self.size_calls) > outer_count:
            self.size_calls.popitem()
        return tuple(result)

    def bind_size(self, value: Expr) -> Var:
        """Compute `value` once, before the current statement."""
        self.size_bindings.append(Bind(var := Var("size"), value))
        return var

    def lower_statement(self, stmt: Stmt) -> Body:
        match stmt:
            case Store():
                mask = None if stmt.mask is None else self.lower_expr(stmt.mask)
                buffer, indices = self.lower_access(stmt.buffer, stmt.indices)
                return (Store(buffer, indices, self.lower_expr(stmt.value), mask),)
            case Bind():
                return self.lower_binding(stmt.var, stmt.value)
            case Alloc():
                return (Alloc(self.declare_buffer(stmt.buffer)),)
            case Declare():
                return (Declare(self.declare_buffer(stmt.buffer), self.lower_expr(stmt.address)),)
            case For(kind="parallel") if self.in_parallel:
                # In a scope, so that its "worker" buffers are not taken for the outer loop's.
                return (If(const(True, BOOL), self.lower_loop(stmt)),)
            case For():
                return self.lower_loop(stmt)
            case While():
                return (While(self.lower_expr(stmt.condition), self.lower_body(stmt.body)),)
            case If():
                return self.lower_if(stmt)
            case Block():
                return self.lower_block(stmt)
            case Invoke():
                return (self.lower_invoke(stmt),)
            case TileCall():
                raise IRError(f"The tile call {stmt.op!r} has not been dispatched.")
        new = map_fields(stmt, self.lower_expr)
        return () if isinstance(new, Assert) and get_constant_int(new.condition) else (new,)

    def lower_binding(self, var: Var, value: Expr) -> Body:
        """Lower a binding. Polynomials are inlined, so that indices can be analyzed."""
        if isinstance(value, Prim) and value.op == "ramp" and all(map(is_index, value.args)):
            self.ramps[var] = value
        flat = self.lower_expr(value)
        is_affine = flat.dtype is INT64 and is_index(flat)
        if is_affine:
            flat = self.analyzer.simplify(flat, truncating=True)
        if is_affine and all(node.op in ("add", "sub", "mul") for node in find(flat, Prim)):
            self.values[var] = flat
            return ()
        fresh = self.values[var] = Var(var.name, var.dtype)
        if is_affine:
            self.analyzer.bind(fresh, flat, flat)
        return (Bind(fresh, flat),)

    def lower_loop(self, source: For) -> Body:
        prologue: list[Stmt] = []
        limits = [self.lower_index(source.start), self.lower_index(source.extent)]
        for index, limit in enumerate(limits):
            if not is_index(limit):
                limits[index] = limit_var = Var("limit")
                prologue.append(Bind(limit_var, limit))
        start, extent = limits
        count, kind = get_constant_int(extent), source.kind
        if count is not None and count <= (_MAX_UNROLLED_ITERATIONS if kind == "unroll" else 1):
            if not find(source.body, Jump):
                for step in range(count):
                    self.values[source.var] = (start + step).astype(source.var.dtype)
                    prologue += self.lower_body(source.body)
                return tuple(prologue)
        var = Var(source.var.name)
        self.analyzer.bind_range(var, extent)
        self.values[source.var] = (start + var).astype(source.var.dtype)
        was_parallel = self.in_parallel
        is_parallel = kind == "parallel" and not was_parallel
        self.in_parallel = was_parallel or is_parallel
        annotations = dict(source.annotations)
        if isinstance(grain := annotations.get("grain"), Expr):
            annotations["grain"] = self.lower_index(grain)
        body = self.lower_body(source.body)
        self.in_parallel = was_parallel
        if kind == "parallel":
            allocs = [s for s in body if isinstance(s, Alloc) and s.buffer.scope == "worker"]
            prologue += _collect_size_bindings(allocs, body)
            prologue += () if is_parallel else allocs
            body = tuple(s for s in body if s not in prologue)
        flat_kind = "parallel" if is_parallel else "serial"
        flat = For(var, const(0), extent, body, flat_kind, None, annotations)
        if kind == "vectorized":
            return (*prologue, *vectorize_loop(flat, self.analyzer, self.target))
        return (*prologue, flat)

    def lower_if(self, source: If) -> Body:
        condition = self.lower_expr(source.condition)
        if (taken := get_constant_int(condition)) is not None:
            return self.lower_body(source.then if taken else source.otherwise)
        with self.assume_condition(condition, True):
            then = self.lower_body(source.then)
        with self.assume_condition(condition, False):
            return (If(condition, then, self.lower_body(source.otherwise)),)

    def assume_condition(self, condition: Expr, holds: bool) -> AbstractContextManager[None]:
        return (
            self.analyzer.assume_condition(condition, holds)
            if is_index(condition)
            else nullcontext()
        )

    def lower_block(self, source: Block) -> Body:
        body = source.body
        if source.init:
            body = (If(get_init_condition(source), source.init), *body)
        axes = []
        for axis in source.axes:
            if is_index(axis.value):
                self.values[axis.var] = self.lower_index(axis.value).astype(axis.var.dtype)
            else:
                axes.append(Bind(axis.var, axis.value))
        body = (*axes, *body)
        return self.lower_body(body if source.where is None else (If(source.where, body),))

    def lower_invoke(self, call: Invoke) -> Invoke:
        callee = self.functions[call.callee]
        pairs: list[tuple[Expr, Expr]] = []
        args: list[Expr] = []
        for param, arg in zip(callee.params, call.args, strict=True):
            if isinstance(param, Buffer):
                assert isinstance(arg, Region)
                pairs += _pair_sizes(param, arg)
                first_element = Load(arg.buffer, tuple(r.start for r in arg.ranges))
                args.append(self.lower_expr(first_element.address()))
            else:
                assert isinstance(arg, Expr)
                pairs.insert(0, (param, arg))
                value = self.lower_index(arg) if is_index(arg) else self.lower_expr(arg)
                args.append(value.astype(param.dtype))
        solved = solve_sizes(pairs)
        for var in _collect_implicit_params(callee):
            if var not in solved:
                raise IRError(f"The size {var.name!r} of {call.callee!r} matches no argument.")
            args.append(self.lower_index(solved[var]).astype(var.dtype))
        return Invoke(call.callee, tuple(args))


def _collect_size_bindings(allocs: list[Alloc], body: Body) -> list[Bind]:
    """Return the bindings of `body` that the sizes of `allocs` depend on, in order."""
    needed, bindings = set(find(allocs, Var)), []
    for stmt in reversed(body):
        if isinstance(stmt, Bind) and stmt.var in needed:
            needed.update(find(stmt.value, Var))
            bindings.append(stmt)
    return bindings[::-1]


def _pair_sizes(param: Buffer, arg: Region) -> list[tuple[Expr, Expr]]:
    """Pair each size and declared stride of `param` with that of `arg`."""
    axes = arg.get_axes(len(param.shape))
    pairs = [(size, arg.shape[axis]) for size, axis in zip(param.shape, axes)]
    if param.strides is not None:
        strides = arg.buffer.get_strides()
        pairs += [(stride, strides[axis]) for stride, axis in zip(param.strides, axes)]
    if isinstance(param.layout, Packed) and isinstance(arg.buffer.layout, Packed):
        pairs.append((param.layout.record, arg.buffer.layout.record))
    return pairs
