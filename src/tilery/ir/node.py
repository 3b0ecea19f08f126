"""The base of every IR node."""

from __future__ import annotations

import dataclasses
import sys
from types import UnionType
from typing import Any, ClassVar, Self, dataclass_transform, get_args

import numpy as np

from tilery.base.plugins import load_plugin

_LEAF_TYPES = (str, int, float, type(None), np.ndarray)


class Node:
    """An immutable IR node. `==` compares identity; `structural_equal` compares structure.

    A field holds a node, a plain value, or tuples and dicts of those. Traversal and equality
    are derived from the fields and the class attributes below.
    """

    __slots__ = ()
    __dataclass_fields__: ClassVar[dict[str, Any]]

    field_names: ClassVar[tuple[str, ...]] = ()
    #: The fields whose annotations allow them to contain a node.
    child_fields: ClassVar[tuple[str, ...]] = ()
    #: Whether the node is a variable: its uses are the same object, and its name is only a hint.
    is_symbol: ClassVar[bool] = False
    #: For a variable, the index from which on its fields are only hints too.
    compared_field_end: ClassVar[int | None] = None
    #: The fields in which the first occurrence of a variable defines it.
    defining_fields: ClassVar[tuple[str, ...]] = ()
    #: Whether the variables defined in the node go out of scope at its end.
    is_scope: ClassVar[bool] = False
    #: Replaces the class name in fingerprints, which tuning databases store.
    fingerprint_tag: ClassVar[str] = ""

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")

    def __getstate__(self) -> list[Any]:
        return [getattr(self, name) for name in self.field_names]

    def __setstate__(self, state: list[Any]) -> None:
        for name, value in zip(self.field_names, state):
            object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        names = [field.name for field in dataclasses.fields(self) if field.repr]
        values = ", ".join([f"{name}={getattr(self, name)!r}" for name in names])
        return f"{type(self).__qualname__}({values})"

    def replace(self, **changes: Any) -> Self:
        """Return a copy of this node with the fields in `changes` replaced."""
        for name in self.field_names:
            if name not in changes:
                changes[name] = getattr(self, name)
        return type(self)(**changes)

    def script(self, **options: Any) -> str:
        """Return this node as script text. `options` go to `tilery.script.printer.script`."""
        return str(load_plugin("printer").script(self, **options))

    def show(self, **options: Any) -> None:
        """Print `script(**options)` with syntax highlighting."""
        load_plugin("printer").show(self, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
def node[N: Node](cls: type[N]) -> type[N]:
    """Turn a subclass of `Node` into an immutable, slotted dataclass."""
    result: type[N] = dataclasses.dataclass(slots=True, init=False, eq=False, repr=False)(cls)
    fields = dataclasses.fields(result)
    result.__init__ = _create_init(result)  # type: ignore[method-assign]
    result.field_names = tuple(field.name for field in fields)
    result.child_fields = tuple(field.name for field in fields if _may_hold_node(field.type, cls))
    return result


def _create_init(cls: type[Node]) -> Any:
    """Return an `__init__` that writes the slots directly, in half a frozen dataclass's time."""
    scope: dict[str, Any] = {"MISSING": dataclasses.MISSING}
    params, lines = ["self"], []
    for field in dataclasses.fields(cls):
        name, has_factory = field.name, field.default_factory is not dataclasses.MISSING
        scope[f"set_{name}"] = getattr(cls, name).__set__
        scope[f"default_{name}"], scope[f"create_{name}"] = field.default, field.default_factory
        is_optional = has_factory or field.default is not dataclasses.MISSING
        params.append(f"{name}=default_{name}" if is_optional else name)
        value = f"create_{name}() if {name} is MISSING else {name}" if has_factory else name
        lines.append(f"set_{name}(self, {value})")
    lines += ["self.__post_init__()"] * hasattr(cls, "__post_init__")
    exec(f"def __init__({', '.join(params)}): {'; '.join(lines) or 'pass'}", scope)
    scope["__init__"].__qualname__ = f"{cls.__qualname__}.__init__"
    return scope["__init__"]


def _may_hold_node(annotation: Any, owner: type) -> bool:
    """Return False only if the field annotation of the class `owner` names leaf types alone."""
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, vars(sys.modules[owner.__module__]))
        except NameError:  # A forward reference, which only nodes need.
            return True
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    return not all(isinstance(x, type) and issubclass(x, _LEAF_TYPES) for x in options)
