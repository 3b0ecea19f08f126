"""The report of `model.explain()`: each kernel's fused operators, strategy and variants."""

from __future__ import annotations

import collections
import textwrap
from typing import TYPE_CHECKING, Any

from tilery.driver.compilation.details import Details
from tilery.lower.choices import Decision
from tilery.lower.dispatch import format_call

if TYPE_CHECKING:
    from tilery.driver.models.model import CompiledModel


class Explanation(str):
    """A string whose `repr` is its text. `kernels` holds the same information as plain data."""

    kernels: list[dict[str, Any]]

    def __repr__(self) -> str:
        return str(self)


def explain_model(model: CompiledModel, details: Details) -> Explanation:
    name = model.signature.name
    steps = details.steps.get(name, [])
    counts = collections.Counter(step.kernel for step in steps) if steps else {name: 1}
    fused = {step.kernel: step.fused for step in steps}
    tables: dict[str, dict[tuple[str, str], str]] = {kernel: {} for kernel in counts}
    for record in details.dispatches:
        # Include the dispatches in a function that a kernel calls, and in a graph function.
        if not steps or record.kernel in counts or record.kernel == name:
            variants = tables.setdefault(record.kernel, {})
            variants[format_call(record.call), record.table] = record.variant
    kernels = [
        {
            "name": kernel,
            "calls": counts.get(kernel, 1),
            "fused": list(fused.get(kernel, ())),
            "strategies": list(map(_describe_decision, details.decisions.get(kernel, ()))),
            "dispatches": [
                {"call": call, "variant": variant, "table": table}
                for (call, table), variant in variants.items()
            ],
        }
        for kernel, variants in tables.items()
    ]
    heading = f"{model.signature}\n{model.target}, {model.precision}"
    if steps:
        heading += f": {len(steps)} calls of {len(counts)} kernels"
    explanation = Explanation("\n\n".join([heading, *map(_format_kernel, kernels)]))
    explanation.kernels = kernels
    return explanation


def _describe_decision(decision: Decision) -> dict[str, Any]:
    sizes = {name: size.script().strip() for name, size in decision.sizes.items()}
    return vars(decision) | {"sizes": sizes}


def _format_decision(decision: dict[str, Any]) -> str:
    text = f"{'  ' * decision['level']}strategy {decision['strategy']}"
    if decision["outcome"] == "chosen":
        return text
    sizes = ", ".join(f"{name}={size}" for name, size in decision["sizes"].items())
    if decision["outcome"] == "rejected":
        return f"{text} rejected for {sizes}: needs {decision['requirement']}"
    return f"{text} in calls where {decision['requirement']}, with {sizes}"


def format_dispatches(kernel: dict[str, Any]) -> str:
    dispatches = kernel["dispatches"]
    return "\n".join(f"{x['call']}\n{textwrap.indent(x['table'], '  ')}" for x in dispatches)


def _format_kernel(kernel: dict[str, Any]) -> str:
    lines = [kernel["name"] + (f", called {kernel['calls']} times" if kernel["calls"] > 1 else "")]
    if kernel["fused"]:
        lines.append(f"  fuses {', '.join(kernel['fused'])}")
    lines += [f"  {_format_decision(decision)}" for decision in kernel["strategies"]]
    if kernel["dispatches"]:
        lines.append(textwrap.indent(format_dispatches(kernel), "  "))
    return "\n".join(lines)
