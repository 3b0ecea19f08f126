"""Write docs/api.md from the signatures and docstrings of the public names."""

import functools
import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEADER = """\
# API reference

`python scripts/generate_api_reference.py` generates this page from the docstrings. The `T`, `R` and
`I` dialects are in [the script language](script.md), `Tx` in [dispatch](dispatch.md#primitives),
and graph operators in [operators](operators.md).
"""
#: The modules that export the public names.
MODULES = [
    "tilery",
    "tilery.backends.torch",
    "tilery.dispatch",
    "tilery.llm",
    "tilery.match",
    "tilery.schedule",
    "tilery.script",
    "tilery.targets",
    "tilery.tuning",
]
PROPERTIES = property | functools.cached_property


def format_signature(name, function):
    """Return `name` with the parameters and default values of `function`."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception class that inherits its constructor.
        return name
    visible = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + re.sub(r"<[^>]*>", "…", str(inspect.Signature(visible)))


def format_member(name, member):
    """Return the list item for a method or property, with the first paragraph of its docstring."""
    title = name if isinstance(member, PROPERTIES) else format_signature(name, member)
    summary = " ".join((inspect.getdoc(member) or "").split("\n\n")[0].split())
    return f"- `{title}`: {summary}" if summary else f"- `{title}`"


def list_members(cls):
    """Return the public methods and properties that `cls` defines, by name."""
    members = {name: getattr(cls, name) for name in vars(cls) if name[0] != "_"}
    return {n: m for n, m in members.items() if inspect.isroutine(m) or isinstance(m, PROPERTIES)}


def format_entry(name, value):
    parts = [f"### `{name}`", f"`{format_signature(name, value)}`"]
    docstring = inspect.cleandoc(value.__doc__ or "")
    # A dataclass without a docstring gets its signature as one.
    parts += [] if docstring.startswith(f"{name}(") else [docstring]
    if inspect.isclass(value):
        parts.append("\n".join(format_member(*item) for item in list_members(value).items()))
    return "\n\n".join(filter(None, parts))


def generate_page():
    sections, documented = [HEADER.rstrip()], set()
    for module in map(importlib.import_module, MODULES):
        sections.append(f"## {module.__name__}")
        for name in sorted(getattr(module, "__all__", None) or dir(module)):
            value = getattr(module, name)
            if callable(value) and value not in documented:
                documented.add(value)
                sections.append(format_entry(name, value))
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(generate_page())
