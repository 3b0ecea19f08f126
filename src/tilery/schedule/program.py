"""A function during scheduling, and queries on its statement tree.

Loops start at 0, their variables are int64, and blocks have distinct names (see `normalize.py`).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilery.arith import Analyzer
from tilery.ir import Expr, Node, Prim, Var, get_constant_int, substitute, walk
from tilery.tensor import Alloc, Bind, Block, Body, Buffer, For, PrimFunc, Stmt
from tilery.tensor.access import bind_loops, get_bodies, make_size_analyzer, uses

#: A statement's ancestors, outermost first, and then the statement.
Path = tuple[Stmt, ...]


class StepError(Exception):
    """The reason why a step is illegal, and the nodes to underline."""

    def __init__(self, reason: str, *nodes: Node, func: PrimFunc | None = None) -> None:
        """Create the error. `func` contains `nodes`, if it is not the function before the step."""
        super().__init__(reason)
        self.nodes, self.func = nodes, func


@dataclass(frozen=True)
class Program:
    """`func`, and the invariants that the steps so far guarantee.

    Each step proves that it preserves them, so that none has to be recovered from the index
    arithmetic of split and fused loops.
    """

    func: PrimFunc
    #: The blocks that run once for each point of their axes' ranges.
    full_blocks: frozenset[str] = frozenset()
    #: The blocks that compute, in full, at least the elements that are read afterwards.
    partial_blocks: frozenset[str] = frozenset()
    #: The loops that a step made parallel, which every later step must leave independent.
    concurrent_loops: frozenset[Var] = frozenset()

    def walk_paths(self) -> Iterator[Path]:
        return walk_paths(self.func.body)

    def find_block(self, name: str) -> tuple[Path, Block]:
        for path in self.walk_paths():
            if isinstance(stmt := path[-1], Block) and stmt.name == name:
                return path, stmt
        raise StepError(f"the block {name!r} is not in the function")

    def find_loop(self, var: Var) -> tuple[Path, For]:
        for path in self.walk_paths():
            if isinstance(stmt := path[-1], For) and stmt.var is var:
                return path, stmt
        raise StepError(f"the loop {var.name} is not in the function: an earlier step replaced it")

    def find_allocation(self, buffer: Buffer) -> Path | None:
        """Return the path of the `Alloc` of `buffer`, if it is an intermediate buffer."""
        if buffer.scope not in ("static", "worker"):
            for path in self.walk_paths():
                if isinstance(path[-1], Alloc) and path[-1].buffer is buffer:
                    return path
        return None

    def get_body(self, ancestors: Path) -> Body:
        """Return the body of the last of `ancestors`, which must all be loops."""
        for ancestor in ancestors:
            if not isinstance(ancestor, For):
                kind = type(ancestor).__name__.lower()
                raise StepError(f"a block cannot move within an enclosing `{kind}`", ancestor)
        return get_loops(ancestors)[-1].body if ancestors else self.func.body

    def create_analyzer(self, loops: Iterable[For] = ()) -> Analyzer:
        return bind_loops(make_size_analyzer(self.func.params), loops)

    def create_block_name(self, stem: str) -> str:
        return make_unique_name(stem, {block.name for block in collect_blocks(self.func.body)})

    def replace_nodes(self, changes: Mapping[Any, Any]) -> Program:
        """Apply `changes`, in which a statement may map to a body, and remove emptied loops."""
        body = _remove_empty_loops(substitute(self.func.body, changes))
        return replace(self, func=self.func.replace(body=body))

    def with_block(self, name: str, covers_domain: bool) -> Program:
        """Mark the block `name` as covering its full domain, or else a part of it."""
        program = self.remove_block(name)
        if covers_domain:
            return replace(program, full_blocks=program.full_blocks | {name})
        return replace(program, partial_blocks=program.partial_blocks | {name})

    def remove_block(self, name: str) -> Program:
        full, partial = self.full_blocks - {name}, self.partial_blocks - {name}
        return replace(self, full_blocks=full, partial_blocks=partial)


def _remove_empty_loops(body: Body) -> Body:
    """Return `body` without the loops that contain only allocations."""
    result: list[Stmt] = []
    for stmt in body:
        if not isinstance(stmt, For):
            result.append(stmt)
            continue
        inner = _remove_empty_loops(stmt.body)
        if not all(isinstance(child, Alloc) for child in inner):
            result.append(stmt if inner == stmt.body else stmt.replace(body=inner))
    return tuple(result)


def walk_paths(body: Body, ancestors: Path = ()) -> Iterator[Path]:
    """Yield the path of every statement, in textual order."""
    for stmt in body:
        path = (*ancestors, stmt)
        yield path
        for inner in get_bodies(stmt).values():
            yield from walk_paths(inner, path)


def get_loops(path: Path) -> list[For]:
    return [stmt for stmt in path if isinstance(stmt, For)]


def collect_blocks(body: Body) -> list[Block]:
    return [path[-1] for path in walk_paths(body) if isinstance(path[-1], Block)]


def get_perfect_nest(loop: For) -> list[For]:
    """Return `loop` and the loops that are perfectly nested in it."""
    chain = [loop]
    while len(chain[-1].body) == 1 and isinstance(inner := chain[-1].body[0], For):
        chain.append(inner)
    return chain


def wrap_in_loops(loops: Sequence[For], body: Body) -> Body:
    """Return `body` inside copies of `loops`, the first outermost."""
    for loop in reversed(loops):
        body = (loop.replace(body=body),)
    return body


def collect_defined_vars(body: Body) -> set[Var]:
    """Return the variables of the loops and bindings in `body`."""
    return {path[-1].var for path in walk_paths(body) if isinstance(path[-1], For | Bind)}


def split_conjunction(condition: Expr | None) -> list[Expr]:
    if isinstance(condition, Prim) and condition.op == "and":
        return split_conjunction(condition.args[0]) + split_conjunction(condition.args[1])
    return [] if condition is None else [condition]


def join_conditions(conditions: Iterable[Expr]) -> Expr | None:
    result: Expr | None = None
    for condition in conditions:
        if get_constant_int(condition) != 1:
            result = condition if result is None else result & condition
    return result


def filter_unproved(analyzer: Analyzer, conditions: Iterable[Expr]) -> list[Expr]:
    return [condition for condition in conditions if not analyzer.can_prove(condition)]


def get_outer_guards(path: Path, block: Block) -> list[Expr]:
    """Return the conjuncts of `block.where` that are invariant in all enclosing loops."""
    loop_vars = [loop.var for loop in get_loops(path)]
    return [
        condition for condition in split_conjunction(block.where) if not uses(condition, loop_vars)
    ]


def collect_vars(root: object) -> set[Var]:
    return {item for item in walk(root, into_symbols=False) if isinstance(item, Var)}


def make_unique_name(stem: str, used_names: set[str]) -> str:
    name, count = stem, 0
    while name in used_names:
        count += 1
        name = f"{stem}_{count}"
    return name
