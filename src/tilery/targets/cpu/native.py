"""Inline assembly in macros."""

from __future__ import annotations

from tilery.base import Target
from tilery.ir import Expr
from tilery.script import tirx as T


def has_assembler(target: Target) -> bool:
    """Return whether `target` is the host's architecture, as llvmlite's inline assembly needs."""
    return target.is_x86 == Target.create("cpu").is_x86


def make_opaque(value: Expr, target: Target) -> Expr:
    """Hide the definition of `value` from LLVM, so that it is not rematerialized in a loop."""
    return T.inline_asm(value.dtype, "", "=r,0", value) if has_assembler(target) else value
