"""Checking user intrinsics and assembly. LLVM aborts the process if it cannot compile one."""

from __future__ import annotations

import os
import pickle
import sys

from tilery.base import IRError, Target
from tilery.ir import Prim, find

_COMPILE_SCRIPT = """
import pickle, sys
from tilery.codegen.llvm import compile_assembly, compile_object
text, target = pickle.load(sys.stdin.buffer)
try:
    (compile_assembly if target.kind == "cuda" else compile_object)(text, target)
except RuntimeError as error:
    sys.exit(str(error))
"""


def has_user_intrinsics(program: object) -> bool:
    return any(call.op in ("call_llvm_intrin", "inline_asm") for call in find(program, Prim))


def compile_in_subprocess(text: str, target: Target) -> None:
    """Compile the LLVM module `text` in a subprocess, and raise LLVM's message if that fails."""
    import subprocess

    process = subprocess.run(
        [sys.executable, "-P", "-c", _COMPILE_SCRIPT],
        input=pickle.dumps((text, target)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        capture_output=True,
    )
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip()
        raise IRError(f"An intrinsic or inline assembly does not compile for {target}:\n{cause}")
