"""Traversal and rewriting of any node. A shared node is visited once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tilery.ir.expr import Prim
from tilery.ir.node import Node


def clear_closure(function: Callable[..., Any]) -> None:
    """Set the variables that a recursive nested `function` has captured to None.

    It captures itself, and that cycle would keep the others alive until a garbage collection.
    """
    for cell in function.__closure__ or ():
        cell.cell_contents = None


def walk(root: object, into_symbols: bool = True) -> Iterator[Node]:
    """Yield every node under `root` in preorder.

    The fields of a variable, such as a buffer's shape, are skipped unless `into_symbols`.
    """
    visited: set[Node] = set()
    stack: list[Any] = [root]
    while stack:
        item = stack.pop()
        if type(item) is tuple:
            stack += item[::-1]
        elif isinstance(item, Node):
            if item not in visited:
                visited.add(item)
                yield item
                if type(item) is Prim:
                    stack += item.args[::-1]
                elif item.child_fields and (into_symbols or not item.is_symbol):
                    for name in item.child_fields[::-1]:
                        stack.append(getattr(item, name))
        elif item is None:
            pass
        elif isinstance(item, dict):
            stack += reversed(item.values())
        elif isinstance(item, (tuple, list)):
            stack += reversed(item)


def find[N: Node](root: object, kind: type[N]) -> list[N]:
    """Return every node of type `kind` under `root`, in preorder."""
    return [item for item in walk(root) if isinstance(item, kind)]


def map_fields[N: Node](parent: N, visit: Callable[[Any], Any]) -> N:
    """Apply `visit` to each child of `parent`. Return `parent` itself if none changed."""
    if isinstance(parent, Prim):  # Fast path for the most frequent node type.
        args = tuple(map(visit, parent.args))
        return parent if args == parent.args else type(parent)(parent.op, args, parent.dtype)
    changes = {}
    for name in parent.child_fields:
        old = getattr(parent, name)
        if old is not None and (new := map_nodes(old, visit)) is not old:
            changes[name] = new
    return parent.replace(**changes) if changes else parent


def map_nodes(value: Any, visit: Callable[[Any], Any]) -> Any:
    """Apply `visit` to the outermost nodes in `value`.

    Within a tuple, a node for which `visit` returns a tuple is replaced by that tuple's items.
    """
    if isinstance(value, Node):
        return visit(value)
    if type(value) is tuple:
        items: list[Any] = []
        changed = False
        for item in value:
            new = visit(item) if isinstance(item, Node) else map_nodes(item, visit)
            changed = changed or new is not item
            if type(new) is tuple and type(item) is not tuple:
                items.extend(new)
            else:
                items.append(new)
        return tuple(items) if changed else value
    if type(value) is dict and value:
        mapped = {key: map_nodes(item, visit) for key, item in value.items()}
        return value if all(mapped[key] is value[key] for key in value) else mapped
    return value


def rewrite[Tree](
    root: Tree,
    rule: Callable[[Any], Any] | None = None,
    replacements: Mapping[Any, Any] | None = None,
) -> Tree:
    """Rebuild `root` bottom-up. `rule` returns a node's replacement, or None to keep it.

    The nodes in `replacements` are substituted without visiting their children.
    """
    results = dict(replacements or {})

    def visit(old: Node) -> Any:
        new = results.get(old)
        if new is None:
            if type(old) is Prim:
                args = tuple([visit(arg) for arg in old.args])
                new = old if args == old.args else Prim(old.op, args, old.dtype)
            else:
                new = map_fields(old, visit) if old.child_fields else old
            if rule and (replacement := rule(new)) is not None:
                new = replacement
            results[old] = new
        return new

    result: Tree = map_nodes(root, visit)
    clear_closure(visit)
    return result


def substitute[Tree](root: Tree, replacements: Mapping[Any, Any]) -> Tree:
    """Replace nodes, most often variables. A buffer whose shape changes becomes a new buffer."""
    return rewrite(root, replacements=replacements) if replacements else root
