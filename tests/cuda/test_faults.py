"""The simulator reports each injected fault, and accepts the same kernel without it."""

import numpy as np
import pytest

import tilery
from tilery.targets.cuda.simulator.threads import SimulatorError

REVERSE = """
@T.prim_func
def main(A: T.Buffer((2, 64)), B: T.Buffer((2, 64))):
    for b in T.thread_binding(2, "blockIdx.x"):
        for t in T.thread_binding(64, "threadIdx.x"):
            S = T.alloc_shared((64,))
            acc = T.alloc_local(())
            acc[()] = 0
            for step in range(2):
                S[t] = A[b, t]
                T.cuda.cta_sync()  # written
                acc[()] += S[63 - t]
                T.cuda.cta_sync()  # read
            B[b, t] = acc[()] / 2
"""
ASYNC = """
@T.prim_func
def main(A: T.Buffer((2, 64)), B: T.Buffer((2, 64))):
    for t in T.thread_binding(32, "threadIdx.x"):
        S = T.alloc_shared((2, 64))
        for row in T.unroll(2):
            T.cuda.cp_async(S[row, 2 * t], A[row, 2 * t], 8)
            T.cuda.cp_async_commit()
        for row in T.unroll(2):
            if row == 0:
                T.cuda.cp_async_wait(1)
            else:
                T.cuda.cp_async_wait(0)
            T.cuda.warp_sync()
            for j in range(2):
                B[row, 32 * j + t] = T.cuda.shuffle_xor(S[row, 63 - 32 * j - (t ^ 1)], 1)
"""
HOPPER = """
@T.prim_func
def main(A: T.Buffer((64, 64), "float16"), B: T.Buffer((64, 64))):
    for t in T.thread_binding(128, "threadIdx.x"):
        left = T.alloc_shared((64, 64), "float16", layout=T.cuda.Swizzled(128))
        right = T.alloc_shared((64, 64), "float16", layout=T.cuda.Swizzled(128))
        acc = T.alloc_local((64, 64), layout=T.cuda.accumulators(64, 64, (4, 1)))
        arrived = T.alloc_shared((1,), "uint64")
        if t == 0:
            T.cuda.mbarrier_init(arrived[0], 1)
        Tx.cta.copy(right, A)
        T.cuda.fence_proxy_async()
        T.cuda.cta_sync()
        Tx.cta.copy_async(left, A, dispatch="tma", workspace={"mbarrier": arrived})
        while not T.cuda.mbarrier_try_wait(arrived[0], 0):
            pass
        Tx.wg.gemm_async(acc, left, right, dispatch="wgmma")
        T.cuda.wgmma_wait(0)
        Tx.wg.copy(B, acc)
"""
WAIT = "while not T.cuda.mbarrier_try_wait(arrived[0], 0):\n            pass"
VIEW = """V = T.decl_buffer((128,), data=(A.data.astype("int64") + 4).astype("handle"))
            B[b, t] = V[64 * b + t]"""
FAULTS = [
    (REVERSE, "T.cuda.cta_sync()  # written", "pass", "race", "+ 63]"),
    (REVERSE, "T.cuda.cta_sync()  # read", "pass", "race", "S[thread"),
    (REVERSE, "T.cuda.cta_sync()  # written", "T.cuda.warp_sync()", "race", "+ 63]"),
    (REVERSE, "B[b, t] =", "B[0, t] =", "race", "B[thread"),
    (REVERSE, "B[b, t] = acc[()]", "B[b, t] = acc[()] + B[0, t]", "race", "B["),
    (REVERSE, "S[t] = A", "if t > 0: S[t] = A", "uninitialised read", "+ 63]"),
    (REVERSE, "acc[()] = 0", "pass", "uninitialised read", "acc[0]"),
    (REVERSE, "B[b, t] = acc[()] / 2", VIEW, "out of bounds", "V["),
    (
        REVERSE,
        "T.cuda.cta_sync()  # read",
        "if t < 40: T.cuda.cta_sync()",
        "divergent barrier",
        "bar",
    ),
    (ASYNC, "wait(1)", "wait(2)", "read before a wait", "S["),
    (ASYNC, "T.cuda.cp_async_commit()", "pass", "read before a wait", "S["),
    (ASYNC, "T.cuda.warp_sync()", "pass", "race", "S["),
    (ASYNC, "T.cuda.cp_async_commit()", "S[row, t] = 0", "write before a wait", "S["),
    (ASYNC, "A[row, 2 * t], 8", "A[row, t], 8", "misaligned access", "cp.async"),
    (ASYNC, "A[row, 2 * t], 8", "A[row, 2 * t + 2], 8", "out of bounds", "cp.async"),
    (ASYNC, "for j in range(2)", "for j in range(2 - t // 16)", "partly active warp", "shfl"),
    (HOPPER, "T.cuda.fence_proxy_async()", "pass", "missing fence", "wgmma"),
    (HOPPER, WAIT, "pass", "read before a wait", "wgmma"),
    (HOPPER, "T.cuda.wgmma_wait(0)", "T.cuda.wgmma_wait(1)", "read before a wait", "acc"),
    (HOPPER, "T.cuda.wgmma_wait(0)", "Tx.cta.zero(right)", "write before a wait", "right"),
    (HOPPER, "arrived[0], 1)", "arrived[0], 2)", "endless wait", "try_wait"),
    (HOPPER, "T.cuda.cta_sync()", "pass", "race", "mbarrier"),
]


def create_arguments(text, normal):
    if text is HOPPER:
        return normal(64, 64, dtype="float16"), np.zeros((64, 64), "float32")
    return normal(2, 64), np.zeros((2, 64), "float32")


@pytest.mark.parametrize("text", [REVERSE, ASYNC, HOPPER], ids=["barriers", "copies", "hopper"])
def test_kernels_without_faults_are_correct(text, gpu, normal):
    a, b = create_arguments(text, normal)
    kernel = tilery.parse(text)
    tilery.assert_structural_equal(tilery.parse(kernel.script()), kernel)
    gpu(kernel, hopper_target="cuda:sm_90a" if text is HOPPER else None)(a, b)
    expected = np.float64(a) @ a.T if text is HOPPER else a[:, ::-1]
    np.testing.assert_allclose(b, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "old", "new", "kind", "underlined"), FAULTS, ids=range(len(FAULTS))
)
def test_injected_fault_is_reported_and_underlined(text, old, new, kind, underlined, normal):
    assert old in text
    simulated = tilery.interpret(tilery.parse(text.replace(old, new)), "cuda:sm_90a")
    with pytest.raises(SimulatorError) as caught:
        simulated(*create_arguments(text, normal))
    assert caught.value.kind == kind
    lines = str(caught.value).splitlines()
    marks = next(n for n, line in enumerate(lines) if set(line.strip()) == {"^"})
    assert underlined in lines[marks - 1][lines[marks].index("^") :]


def test_race_is_detected_across_batches_of_blocks():
    kernel = tilery.parse("""
@T.prim_func
def main(A: T.Buffer((65536,), "int32")):
    for b in T.thread_binding(65, "blockIdx.x"):
        for t in T.thread_binding(1024, "threadIdx.x"):
            A[b % 64 * 1024 + t] = b
""")
    with pytest.raises(SimulatorError, match="of block 64: thread 0 of block 0 wrote it"):
        tilery.interpret(kernel, "cuda:sm_80")(np.zeros(65536, "int32"))


def test_unknown_instruction_is_rejected():
    kernel = tilery.parse(
        REVERSE.replace("T.cuda.cta_sync()  # read", 'T.inline_asm("int32", "trap;", "")')
    )
    with pytest.raises(SimulatorError, match="does not implement 'trap;'"):
        tilery.interpret(kernel, "cuda:sm_80")(*np.zeros((2, 2, 64), "float32"))
