"""Normalizing a function to the form that the steps require."""

from __future__ import annotations

from typing import Any

from tilery.arith import is_index
from tilery.ir import Expr, Node, Var, const, find, rewrite, structural_equal
from tilery.schedule.program import (
    Path,
    Program,
    collect_defined_vars,
    collect_vars,
    get_loops,
    get_perfect_nest,
    join_conditions,
    make_unique_name,
    split_conjunction,
    wrap_in_loops,
)
from tilery.tensor import (
    Alloc,
    Axis,
    Bind,
    Block,
    Body,
    Declare,
    For,
    If,
    Jump,
    Load,
    PrimFunc,
    Range,
    Stmt,
    Store,
    While,
)
from tilery.tensor.access import make_size_analyzer, match_reduction, uses


def normalize_function(func: PrimFunc) -> Program:
    """Return `func` with int64 loops from 0, and each bare store wrapped in a block."""
    body = func.body
    if len(body) == 1 and isinstance(root := body[0], Block):
        if not root.axes and not root.init and root.where is None:
            body = root.body
    normalizer = _Normalizer(func)
    body = tuple(new for stmt in body for new in normalizer.merge_reduction_init(stmt))
    program = Program(func.replace(body=normalizer.visit_body(body, {}, (), in_block=False)))
    if any(isinstance(path[-1], Jump | Declare) for path in program.walk_paths()):
        return program
    blocks = [(path, path[-1]) for path in program.walk_paths() if isinstance(path[-1], Block)]
    names = frozenset(block.name for path, block in blocks if _covers_domain(program, path, block))
    return Program(program.func, names)


def _covers_domain(program: Program, path: Path, block: Block) -> bool:
    """Return whether each axis has a separate loop over its range, in a nest with no other loop."""
    loops = get_loops(path)
    loop_vars = collect_defined_vars(program.func.body)
    ranges = [(axis.start, axis.extent) for axis in block.axes]
    if len(loops) < len(path) - 1 or uses((ranges, block.where), loop_vars):
        return False
    if find((ranges, block.where), Load):
        return False
    analyzer = program.create_analyzer()
    unused = list(loops)
    for axis in block.axes:
        matching = [
            loop for loop in unused if analyzer.can_prove_equal(axis.value, axis.start + loop.var)
        ]
        if matching and analyzer.can_prove_equal(matching[0].extent, axis.extent):
            unused.remove(matching[0])
        elif not (
            analyzer.can_prove_equal(axis.extent, 1)
            and analyzer.can_prove_equal(axis.value, axis.start)
        ):
            return False
    unused = [loop for loop in unused if not analyzer.can_prove_equal(loop.extent, 1)]
    used = [loop for loop in loops if uses([axis.value for axis in block.axes], [loop.var])]
    if used and any(loops.index(loop) > loops.index(used[0]) for loop in unused):
        return False
    inside = {alloc.buffer for alloc in find(used[:1], Alloc)}
    return not any(store.buffer in inside for store in find(block, Store))


class _Normalizer:
    def __init__(self, func: PrimFunc) -> None:
        self.analyzer = make_size_analyzer(func.params)
        self.names: set[str] = set()
        #: The user's block names, which generated names must not take.
        self.user_names = {block.name for block in find(func, Block)}

    def reserve_name(self, stem: str, is_generated: bool) -> str:
        name = make_unique_name(stem, self.names | self.user_names if is_generated else self.names)
        self.names.add(name)
        return name

    def merge_reduction_init(self, stmt: Stmt) -> Body:
        """Rewrite a nest of `x[i] = start; for k: x[i] += value` as one block with an `init`."""
        outer = get_perfect_nest(stmt) if isinstance(stmt, For) else []
        if not outer or len(outer[-1].body) != 2:
            return (stmt,)
        init, reduction = outer[-1].body
        inner = get_perfect_nest(reduction) if isinstance(reduction, For) else []
        if not isinstance(init, Store) or not inner or len(inner[-1].body) != 1:
            return (stmt,)
        update, loops = inner[-1].body[0], outer + inner
        loop_vars = [loop.var for loop in loops]
        bounds = [(loop.start, loop.extent) for loop in loops]
        if not (
            isinstance(update, Store)
            and match_reduction(update)
            and update.buffer is init.buffer
            and structural_equal(update.indices, init.indices)
            and {loop.var for loop in outer} <= set(init.indices)
            and not uses((init.value, init.indices), [init.buffer])
            and not (uses(bounds, loop_vars) or find(bounds, Load))
            and all(loop.kind == "serial" for loop in inner)
        ):
            return (stmt,)
        name = make_unique_name(update.buffer.name, self.user_names)
        self.user_names.add(name)
        kinds = ["spatial"] * len(outer) + ["reduce"] * len(inner)
        merged = wrap_in_loops(loops, (_create_block(name, loops, kinds, (update,), (init,)),))
        nonempty = join_conditions(loop.extent > 0 for loop in inner)
        if nonempty is None or self.analyzer.can_prove(nonempty):
            return merged
        # An `init` does not run when the reduction is empty.
        empty = _create_block(f"{name}_empty", outer, kinds, (init,)).replace(where=~nonempty)
        return wrap_in_loops(outer, (empty,)) + merged

    def visit_body(
        self, body: Body, values: dict[Any, Any], loops: tuple[For, ...], in_block: bool
    ) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            new = self.visit_stmt(stmt, values, loops, in_block)
            if isinstance(new, Store) and loops and not in_block:
                group: list[Stmt] = [new]
                while stmt is body[-1] and all(isinstance(s, Bind) for s in result) and result:
                    group.insert(0, result.pop())
                new = self.wrap_in_block(tuple(group), new, loops)
            result.append(new)
        loop_vars = collect_defined_vars(tuple(result))
        allocs = [stmt for stmt in result if isinstance(stmt, Alloc)]
        hoisted = [alloc for alloc in allocs if _is_invariant(alloc.buffer.shape, loop_vars)]
        return (*hoisted, *(stmt for stmt in result if stmt not in hoisted))

    def wrap_in_block(self, body: Body, store: Store, loops: tuple[For, ...]) -> Block:
        used = [loop for loop in loops if uses(body, [loop.var])]
        other = "reduce" if match_reduction(store) else "opaque"
        spatial = collect_vars(store.indices)
        kinds = ["spatial" if loop.var in spatial else other for loop in used]
        name = self.reserve_name(store.buffer.name, is_generated=True)
        return _create_block(name, used, kinds, body)

    def visit_stmt(
        self, stmt: Stmt, values: dict[Any, Any], loops: tuple[For, ...], in_block: bool
    ) -> Stmt:
        widen = self.analyzer.widen_index

        def visit_expr(item: Any) -> Any:
            return rewrite(item, self.widen_indices, values)

        if isinstance(stmt, For):
            var = Var(stmt.var.name)
            extent = widen(visit_expr(stmt.extent))
            header = stmt.replace(var=var, start=const(0), extent=extent, body=())
            start = widen(visit_expr(stmt.start))
            if find(start, Load):  # Memory may change while the loop runs.
                header = header.replace(start=start)
            self.analyzer.bind(var, header.start)
            values = values | {stmt.var: (var if find(start, Load) else start + var)}
            values[stmt.var] = values[stmt.var].astype(stmt.var.dtype)
            return header.replace(
                body=self.visit_body(stmt.body, values, (*loops, header), in_block)
            )
        if isinstance(stmt, If):
            then = self.visit_body(stmt.then, values, loops, in_block)
            otherwise = self.visit_body(stmt.otherwise, values, loops, in_block)
            return If(visit_expr(stmt.condition), then, otherwise)
        if isinstance(stmt, While):
            return While(
                visit_expr(stmt.condition), self.visit_body(stmt.body, values, loops, in_block)
            )
        if isinstance(stmt, Block):
            axes = tuple(
                Axis(Var(a.var.name), a.kind, *map(widen, visit_expr((a.start, a.extent, a.value))))
                for a in stmt.axes
            )
            for axis in axes:
                self.analyzer.bind(axis.var, axis.start)
            inner = values | {a.var: b.var.astype(a.var.dtype) for a, b in zip(stmt.axes, axes)}
            name = self.reserve_name(stmt.name, is_generated=False)
            init, body = (self.visit_body(b, inner, loops, True) for b in (stmt.init, stmt.body))
            where = join_conditions(map(widen, split_conjunction(visit_expr(stmt.where))))
            return Block(name, axes, body, init, where, attrs=stmt.attrs)
        new: Stmt = visit_expr(stmt)
        if isinstance(stmt, Alloc | Declare) and isinstance(new, Alloc | Declare):
            values[stmt.buffer] = new.buffer
        return new.replace()  # A macro may have put the same node at two positions.

    def widen_indices(self, item: Node) -> Node | None:
        widen = self.analyzer.widen_index
        if isinstance(item, Load | Store) and any(map(_is_narrow, item.indices)):
            indices = (widen(index) if _is_narrow(index) else index for index in item.indices)
            return item.replace(indices=tuple(indices))
        if isinstance(item, Range) and _is_narrow(item.start):
            return Range(widen(item.start), widen(item.extent))
        return None


def _is_invariant(shape: tuple[Expr, ...], loop_vars: set[Var]) -> bool:
    return not uses(shape, loop_vars) and not find(shape, Load)


def _create_block(
    name: str, loops: list[For], kinds: list[str], body: Body, init: Body = ()
) -> Block:
    axes = tuple(
        Axis(Var(f"v{loop.var.name}", loop.var.dtype), kind, loop.start, loop.extent, loop.var)
        for loop, kind in zip(loops, kinds)
    )
    names = {loop.var: axis.var for loop, axis in zip(loops, axes)}
    body, init = rewrite((body, init), replacements=names)
    return Block(name, axes, body, init)


def _is_narrow(index: Expr) -> bool:
    return is_index(index) and any(part.dtype == "int32" for part in find(index, Expr))
