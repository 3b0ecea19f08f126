"""Rendering of Docs to text, with underlines and comments at the requested paths."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from tilery.ir import AccessPath
from tilery.script.printer.docs import BlockDoc, Doc, SuiteDoc

_INDENT = "    "


@dataclass
class _Writer:
    """Writes lines. `spans` records the line and columns of each Doc whose path is a key."""

    spans: dict[tuple[str | int, ...], list[tuple[int, int, int]]]
    lines: list[str] = field(default_factory=list)

    def write_statement(self, doc: Doc, indent: str) -> None:
        if isinstance(doc, BlockDoc):
            for item in doc.body:
                self.write_statement(item, indent)
            return
        self.record_spans(doc, len(indent))
        self.lines.append(doc.text and indent + doc.text)
        if isinstance(doc, SuiteDoc):
            count = len(self.lines)
            for item in doc.body:
                self.write_statement(item, indent + _INDENT)
            if len(self.lines) == count:
                self.lines.append(indent + _INDENT + "pass")

    def record_spans(self, doc: Doc, column: int) -> None:
        for offset, child in doc.tracked_children:
            self.record_spans(child, column + offset)
        for path in doc.paths:
            if path.steps in self.spans:
                self.spans[path.steps].append((len(self.lines), column, column + len(doc.text)))

    def find_spans(self, path: AccessPath) -> list[tuple[int, int, int]]:
        """Return the spans of `path`, or else those of its nearest printed ancestor."""
        return next(filter(None, map(self.spans.get, _get_prefixes(path))), [])


def _get_prefixes(path: AccessPath) -> list[tuple[str | int, ...]]:
    return [path.steps[:length] for length in range(len(path.steps), -1, -1)]


def render(
    doc: Doc,
    underline: Iterable[AccessPath] = (),
    annotate: Mapping[AccessPath, str] | None = None,
    line_numbers: bool = False,
    context_lines: int | None = None,
) -> str:
    """Return `doc` as text, with carets at `underline` and the comments in `annotate`."""
    underline, notes = list(underline), annotate or {}
    writer = _Writer({steps: [] for path in (*underline, *notes) for steps in _get_prefixes(path)})
    writer.write_statement(doc, "")
    lines = writer.lines
    carets: defaultdict[int, str] = defaultdict(str)
    for row, start, end in (span for path in underline for span in writer.find_spans(path)):
        carets[row] = carets[row].ljust(start)[:start] + "^" * (end - start) + carets[row][end:]
    comments: defaultdict[int, dict[str, None]] = defaultdict(dict)
    for path, note in notes.items():
        for row, _, _ in writer.find_spans(path)[:1]:
            comments[row][" ".join(str(note).split())] = None
    for row, row_notes in comments.items():
        lines[row] += "  # " + "; ".join(row_notes)
    rows: Iterable[int] = range(len(lines))
    if context_lines is not None and (carets or comments):
        offsets = range(-min(context_lines, len(lines)), min(context_lines, len(lines)) + 1)
        visible = {row + offset for row in (*carets, *comments) for offset in offsets}
        rows = [row for row in rows if row in visible]
    width = len(str(len(lines))) + 1 if line_numbers else 0
    output, expected = [], 0
    for row in (*rows, len(lines)):
        if row > expected:
            output.append(f"(... {row - expected} line{'s' * (row > expected + 1)} skipped ...)")
        if row < len(lines):
            output.append(f"{row + 1:{width - 1}} {lines[row]}".rstrip() if width else lines[row])
        if row in carets:
            output.append(" " * width + carets[row])
        expected = row + 1
    return "\n".join(output)
