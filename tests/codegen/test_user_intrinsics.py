"""A kernel's calls of external functions, LLVM intrinsics and inline assembly."""

import numpy as np
import pytest

import tilery

KERNEL = """
@T.prim_func
def kernel(A: T.Buffer((2,), "float32")):
    A[0] = {}
"""


def test_existing_function_and_intrinsic_are_called():
    both = 'T.call_extern("float32", "cbrtf", T.call_llvm_intrin("float32", "llvm.sqrt.f32", A[1]))'
    tilery.compile(tilery.parse(KERNEL.format(both)))(array := np.float32([0, 64]))
    assert array[0] == pytest.approx(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('T.call_extern("float32", "absent", A[1])', "it calls absent, which this process lacks"),
        ('T.call_llvm_intrin("float32", "llvm.absent", A[1])', r"it calls llvm\.absent,"),
        ('T.call_llvm_intrin("float32", "llvm.sqrt.f32", A[1], A[1])', r"llvm\.sqrt\.f32"),
        ('T.call_llvm_intrin("float32", "llvm.nvvm.sin.approx.f", A[1])', r"llvm\.nvvm\.sin"),
        ('T.cast(T.inline_asm("int64", "nonsense $0", "=r"), "float32")', "nonsense"),
    ],
)
def test_invalid_callee_is_reported_without_aborting(call, message):
    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(tilery.parse(KERNEL.format(call)))
