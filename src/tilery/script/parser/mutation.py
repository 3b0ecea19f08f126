"""A pre-pass that finds the mutable scalars of a kernel, which need a memory slot."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_LOOP_FUNCTIONS = ("range", "serial", "grid", "parallel", "vectorized", "unroll", "thread_binding")


def find_mutable_scalars(function: ast.FunctionDef) -> set[ast.AST]:
    """Return the parameters and first targets of the names that a run-time loop reassigns.

    An annotated name keeps its dtype, so any later assignment makes it mutable.
    """
    params: dict[str, tuple[ast.AST, int]] = {arg.arg: (arg, 0) for arg in function.args.args}
    return set(_find_reassigned(function.body, params, 0))


def _find_reassigned(
    body: list[ast.stmt], outer: dict[str, tuple[ast.AST, int]], loop_depth: int
) -> Iterator[ast.AST]:
    """Yield the definitions that `body` reassigns in a deeper loop.

    `outer` maps a name to its first target and the maximum loop depth at which it may be
    rebound.
    """
    definitions = dict(outer)
    for node in body:
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
            pattern = node.targets[0] if isinstance(node, ast.Assign) else node.target
            for target in pattern.elts if isinstance(pattern, ast.Tuple) else [pattern]:
                if isinstance(target, ast.Name):
                    definition = target, -1 if isinstance(node, ast.AnnAssign) else loop_depth
                    first, max_depth = definitions.setdefault(target.id, definition)
                    if loop_depth > max_depth and first is not target:
                        yield first
        elif isinstance(node, (ast.For, ast.While, ast.If, ast.With)):
            iterator = getattr(getattr(node, "iter", None), "func", None)
            name = getattr(iterator, "attr", None) or getattr(iterator, "id", None)
            is_loop = isinstance(node, ast.While) or name in _LOOP_FUNCTIONS
            for branch in (node.body, getattr(node, "orelse", [])):
                yield from _find_reassigned(branch, definitions, loop_depth + is_loop)
