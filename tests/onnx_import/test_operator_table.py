"""docs/operators.md matches the registries. Run this file to regenerate it."""

from collections import defaultdict
from pathlib import Path

import onnx

from tilery.frontends.onnx.functions import find_schema, has_body
from tilery.frontends.onnx.registry import get_converters
from tilery.graph.registry import get_operators

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
TEMPLATE = """\
# Operators

`python tests/onnx_import/test_operator_table.py` writes this page from the code.
[ONNX models](onnx.md) has the limits, and how to add an operator.

## ONNX

Tilery compiles {supported} of the standard domain's {count} operators, from opset 7 to {opset}.

| how | operators |
|---|---|
{onnx}

Of ONNX Runtime's `com.microsoft` domain, it compiles these:

| how | operators |
|---|---|
{microsoft}

## Graph IR

A script calls these as `R.NAME`, and a converter as `g.call("NAME", ...)`.

| family | operators |
|---|---|
{graph_ir}
"""


def get_family(function):
    return function.__module__.rpartition(".")[2]


def format_rows(groups, template):
    listed = {key: ", ".join(map(template.format, sorted(names))) for key, names in groups.items()}
    return "\n".join(f"| {key} | {listed[key]} |" for key in sorted(listed))


def render_page():
    opset, standard, graph_ir = onnx.defs.onnx_opset_version(), defaultdict(list), defaultdict(list)
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    for name in names:
        if converter := get_converters().get(("", name)):
            standard[f"converted: {get_family(converter.convert)}"].append(name)
        else:
            body = has_body(find_schema(name, opset))
            standard["expanded from ONNX's function body" if body else "unsupported"].append(name)
    microsoft = defaultdict(list)
    for (domain, name), converter in get_converters().items():
        if domain == "com.microsoft" and converter.convert.__module__.startswith("tilery."):
            microsoft[f"converted: {get_family(converter.convert)}"].append(name)
    for name, operator in get_operators().items():
        if operator.define.__module__.startswith("tilery."):
            graph_ir[get_family(operator.define)].append(name)
    return TEMPLATE.format(
        supported=len(names) - len(standard["unsupported"]),
        count=len(names),
        opset=opset,
        onnx=format_rows(standard, "{}"),
        microsoft=format_rows(microsoft, "{}"),
        graph_ir=format_rows(graph_ir, "`{}`"),
    )


def test_operator_page_is_current():
    assert PAGE.read_text() == render_page(), f"Run python {__file__}"


if __name__ == "__main__":
    PAGE.write_text(render_page())
