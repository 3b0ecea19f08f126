"""The printer: IR to Docs to text. `table` holds the handlers, and is extensible."""

from tilery.ir import AccessPath
from tilery.script.printer.docs import (
    AssignDoc,
    BlockDoc,
    DictDoc,
    Doc,
    ExprDoc,
    IdDoc,
    ListDoc,
    LiteralDoc,
    OperationDoc,
    StmtDoc,
    SuiteDoc,
    TupleDoc,
)
from tilery.script.printer.handlers import DEFAULT_TOKEN, HandlerTable, table
from tilery.script.printer.output import script, show
from tilery.script.printer.render import render
from tilery.script.printer.state import Frame, Printer

__all__ = [
    "DEFAULT_TOKEN",
    "AccessPath",
    "AssignDoc",
    "BlockDoc",
    "DictDoc",
    "Doc",
    "ExprDoc",
    "Frame",
    "HandlerTable",
    "IdDoc",
    "ListDoc",
    "LiteralDoc",
    "OperationDoc",
    "Printer",
    "StmtDoc",
    "SuiteDoc",
    "TupleDoc",
    "render",
    "script",
    "show",
    "table",
]
