"""A profile as one HTML page, with no scripts or external resources."""

from __future__ import annotations

import math
from functools import partial
from html import escape

from tilery.driver.inspection.explain import Explanation, format_dispatches
from tilery.driver.inspection.profile import Profile
from tilery.ir import IRModule

_STYLE = """
:root { color-scheme: light dark; --ink: #2563eb; --faint: #8883; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: auto; padding: 1rem; }
h1, p, summary, td:first-child { overflow-wrap: anywhere; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: right; padding: .25rem .5rem; border-bottom: 1px solid var(--faint); }
th { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
td:first-child { background: linear-gradient(90deg, #2563eb33 var(--share), #0000 var(--share)); }
a { color: inherit; }
pre { overflow-x: auto; padding: .75rem; background: #8881; font-size: 13px; }
summary { cursor: pointer; padding: .25rem 0; }
svg { width: 100%; font-size: 13px; fill: currentColor; }
svg line { stroke: var(--faint); }
svg polyline { fill: none; stroke: currentColor; stroke-width: 2; }
svg circle { fill: var(--ink); fill-opacity: .55; stroke: var(--ink); }
"""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _MARGIN = 960, 420, 70, 50, 25


def render_report(
    name: str, inputs: str, profile: Profile, explanation: Explanation, kernels: IRModule
) -> str:
    """Return the page. `kernels` has the functions whose script is shown."""
    headings, *rows = profile.table()
    max_seconds = max((kernel.seconds for kernel in profile.kernels), default=0) or 1
    table = "<tr>" + "".join(f"<th>{heading}</th>" for heading in headings) + "</tr>\n"
    explanations = {kernel["name"]: kernel for kernel in explanation.kernels}
    sections = ""
    for index, (kernel, (_, *cells)) in enumerate(zip(profile.kernels, rows)):
        table += (
            f'<tr><td style="--share: {kernel.seconds / max_seconds:.1%}">'
            f'<a href="#kernel{index}">{escape(kernel.name)}</a>'
            + "".join(f"<br><small>{escape(line)}</small>" for line in kernel.describe_origin())
            + "</td>"
            + "".join(f"<td>{cell}</td>" for cell in cells)
            + "</tr>\n"
        )
        function = kernels.functions.get(kernel.name)
        listings = {
            "Nodes": "\n".join(kernel.nodes),
            "Shapes": "\n".join(kernel.shapes),
            "Fuses": ", ".join(kernel.fused),
            "Script": function.script(name=kernel.name) if function else "",
            "Dispatch": format_dispatches(explanations[kernel.name]),
        }
        body = "".join(
            f"<h3>{k}</h3><pre>{escape(text)}</pre>" for k, text in listings.items() if text
        )
        sections += (
            f"<details{' open' * (index == 0)}><summary>{escape(kernel.name)}</summary>"
            f'<div id="kernel{index}">{body}</div></details>\n'
        )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Profile of {escape(name)}</title>
<style>{_STYLE}</style>
<h1>{escape(name)}</h1>
<p>{escape(profile.title)}<br>{escape(inputs)}<br>{escape(profile.summary())}</p>
<h2>Time</h2>
<table>{table}</table>
<h2>Roofline</h2>
{_render_roofline(profile)}
<h2>Kernels</h2>
{sections}
</html>
"""


def _render_roofline(profile: Profile) -> str:
    """Plot GFLOP/s against arithmetic intensity. A marker's area grows with its kernel's time."""
    peak, bandwidth = profile.limits.gflops, profile.limits.gbps
    points = [
        (index, kernel, kernel.gflops / kernel.gbps, kernel.gflops)
        for index, kernel in enumerate(profile.kernels)
        if kernel.gflops and kernel.gbps
    ]
    ridge = peak / bandwidth
    x_decades = _get_decades([ridge / 3, ridge * 3, *(point[2] for point in points)])
    min_gflops = bandwidth * 10.0 ** x_decades[0]
    y_decades = _get_decades([min_gflops, peak * 1.5, *(point[3] for point in points)])
    right, bottom = _WIDTH - _MARGIN, _HEIGHT - _BOTTOM

    def to_pixel(decades: range, start: int, end: int, value: float) -> float:
        fraction = (math.log10(value) - decades[0]) / (len(decades) - 1)
        return round(start + (end - start) * fraction, 1)

    x, y = partial(to_pixel, x_decades, _LEFT, right), partial(to_pixel, y_decades, bottom, _MARGIN)

    def render_text(left: float, top: float, label: str, anchor: str = "middle") -> str:
        return f'<text x="{left}" y="{top}" text-anchor="{anchor}">{label}</text>'

    elements = []
    for tick in (10.0**power for power in x_decades):
        elements.append(f'<line x1="{x(tick)}" x2="{x(tick)}" y1="{_MARGIN}" y2="{bottom}"/>')
        elements.append(render_text(x(tick), bottom + 18, f"{tick:g}"))
    for tick in (10.0**power for power in y_decades):
        elements.append(f'<line x1="{_LEFT}" x2="{right}" y1="{y(tick)}" y2="{y(tick)}"/>')
        elements.append(render_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    start, ridge_x, peak_y = y(min_gflops), x(ridge), y(peak)
    slope_label = (_LEFT + ridge_x) / 2 - 12, (start + peak_y) / 2 - 8
    elements += [
        f'<polyline points="{_LEFT},{start} {ridge_x},{peak_y} {right},{peak_y}"/>',
        render_text(ridge_x, peak_y - 8, f"{peak:.0f} GFLOP/s", "end"),
        render_text(*slope_label, f"{bandwidth:.0f} GB/s", "end"),
        render_text((_LEFT + right) / 2, _HEIGHT - 8, "FLOP per byte"),
        render_text(_LEFT - 8, 12, "GFLOP/s", "end"),
    ]
    total_seconds = sum(kernel.seconds for kernel in profile.kernels)
    for index, kernel, intensity, gflops in points:
        radius = 3 + 20 * math.sqrt(kernel.seconds / total_seconds)
        elements.append(
            f'<a href="#kernel{index}"><circle cx="{x(intensity)}" cy="{y(gflops)}" '
            f'r="{radius:.1f}"><title>{escape(kernel.name)}</title></circle></a>'
        )
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" aria-label="Roofline">{"".join(elements)}</svg>'


def _get_decades(values: list[float]) -> range:
    """Return the exponents of the powers of ten that enclose `values`."""
    return range(math.floor(math.log10(min(values))), math.ceil(math.log10(max(values))) + 1)
