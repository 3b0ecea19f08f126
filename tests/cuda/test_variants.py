"""Every tile variant compared with NumPy, and the calls that the variants reject."""

import numpy as np
import pytest

import tilery
from tilery.dispatch import DispatchError, list_registered_schedules
from tilery.driver.compilation.pipeline import lower_module
from tilery.ir import IRModule
from tilery.script import tirx as T
from tilery.script.tirx import tile as Tx
from tilery.tensor.primitives import PRIMITIVES

n = T.int64()


def get_variant_names(kernel, target="cuda:sm_90a"):
    reports = lower_module(
        IRModule({"main": kernel}), tilery.Target.create(target), "float32"
    ).reports
    return {report.chosen.name for report in reports}


def test_every_registered_variant_is_covered():
    names = {name for kinds in list_registered_schedules().values() for name in kinds["cuda"]}
    assert names == {"threads", "registers", "shuffle", "cp.async", "fma", "mma", "wgmma", "tma"}


@pytest.mark.parametrize(("scope", "groups"), [("thread", 256), ("warp", 8), ("wg", 2), ("cta", 1)])
def test_thread_groups_cooperate_on_dynamic_tiles_in_memory(scope, groups, gpu, normal):
    calls = getattr(Tx, scope)

    @T.prim_func
    def kernel(A: T.Buffer((groups, 3, n)), B: T.Buffer((groups, 3, n)), C: T.Buffer((groups, 5))):
        for y in T.thread_binding(4, "threadIdx.y"):
            for x in T.thread_binding(64, "threadIdx.x"):
                group = (y * 64 + x) // (256 // groups)
                calls.exp(B[group, :, :], A[group, :, :], scale=0.5)
                calls.max(C[group, 0:3], A[group, :, :])
                calls.sum(C[group, 3], A[group, :, :], axes=(1, 2))
                calls.min(C[group, 4], A[group, :, 0], axes=1)

    assert get_variant_names(kernel) == {"threads"}
    run = gpu(kernel)
    for width in (1, 45) if groups > 8 else (1, 45, 1301):
        a = normal(groups, 3, width)
        b, c = np.empty_like(a), np.empty((groups, 5), "float32")
        run(a, b, c)
        np.testing.assert_allclose(b, np.exp(a / 2), rtol=1e-6)
        expected = np.c_[a.max(2), np.float64(a).sum((1, 2)), a[:, :, 0].min(1)]
        np.testing.assert_allclose(c, expected, atol=1e-4)


@pytest.mark.parametrize("spread", [False, True], ids=["threads", "registers"])
def test_every_elementwise_primitive_matches_the_reference(spread, gpu, normal):
    ops = [op for op, primitive in PRIMITIVES.items() if primitive.kind in ("move", "elementwise")]
    layout = T.cuda.Spread([(3, 0), (4, 8)], [(8, 1), (2, 0)]) if spread else None

    def get_operands(op, tile, other):
        special = {
            "fill": [2.5],
            "zero": [],
            "fma": [tile, other, 1.5],
            "select": [tile, other, False],
        }
        return special.get(op, [tile, other][: max(PRIMITIVES[op].required_count - 1, 1)])

    def create_kernel(layout):
        @T.prim_func
        def kernel(A: T.Buffer((12, 16)), row: T.Buffer((16,)), B: T.Buffer((len(ops), 12, 16))):
            for _ in T.thread_binding(64 if layout else 1, "threadIdx.x"):
                tile = T.alloc_local((12, 16), layout=layout) if layout else A
                result = T.alloc_local((12, 16), layout=layout) if layout else None
                if layout:
                    Tx.cta.copy(tile, A)
                for index, op in enumerate(ops):
                    getattr(Tx.cta, op)(result or B[index, :, :], *get_operands(op, tile, row))
                    if layout:
                        Tx.cta.copy(B[index, :, :], result)

        return kernel

    a, row = np.abs(normal(12, 16)), normal(16)
    actual, expected = np.empty((2, len(ops), 12, 16), "float32")
    assert get_variant_names(create_kernel(layout)) == {"registers" if spread else "threads"}
    gpu(create_kernel(layout))(a, row, actual)
    tilery.interpret(create_kernel(None))(a, row, expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_shuffles_reduce_a_tile_in_registers(dtype, axis, gpu, normal):
    @T.prim_func
    def kernel(A: T.Buffer((32, 24), dtype), B: T.Buffer((2, (24, 32)[axis]), dtype)):
        for _ in T.thread_binding(32, "threadIdx.x"):
            tile = T.alloc_local((32, 24), dtype, layout=T.cuda.accumulators(32, 24))
            Tx.warp.copy(tile, A)
            Tx.warp.sum(B[0, :], tile, axes=axis)
            Tx.warp.min(B[1, :], tile, axes=axis)

    assert "shuffle" in get_variant_names(kernel)
    a = (normal(32, 24, dtype="float64") * (2**40 if dtype == "int64" else 3)).astype(dtype)
    b = np.empty((2, (24, 32)[axis]), dtype)
    gpu(kernel)(a, b)
    np.testing.assert_allclose(b, [a.sum(axis), a.min(axis)], rtol=0, atol=1e-5)


def create_gemm_kernel(variant, dtype, transpose_a, transpose_b, width, loader="cp.async"):
    """Return a 64 × 64 × 64 GEMM whose shared tiles have a swizzle of `width` bytes."""
    layouts = {
        "threads": None,
        "fma": T.cuda.Spread([(4, 0), (16, 8)], [(2, 0), (8, 1), (4, 0)]),
        "mma": T.cuda.accumulators(64, 64, (2, 2)),
        "wgmma": T.cuda.accumulators(64, 64, (4, 1)),
    }
    swizzle = T.cuda.Swizzled(width) if width else None

    @T.prim_func
    def kernel(A: T.Buffer((64, 64), dtype), B: T.Buffer((64, 64), dtype), C: T.Buffer((64, 64))):
        for t in T.thread_binding(128, "threadIdx.x"):
            a, b = [T.alloc_shared((64, 64), dtype, layout=swizzle) for _ in range(2)]
            arrived = T.alloc_shared((1,), "uint64")
            if loader == "tma":
                if t == 0:
                    T.cuda.mbarrier_init(arrived[0], 2)
                T.cuda.fence_proxy_async()
                T.cuda.cta_sync()
                for destination, source in [(a, A), (b, B)]:
                    Tx.cta.copy_async(
                        destination, source, dispatch="tma", workspace={"mbarrier": arrived}
                    )
                while not T.cuda.mbarrier_try_wait(arrived[0], 0):
                    pass
            else:
                Tx.cta.copy_async(a, A)
                Tx.cta.copy_async(b, B)
                T.cuda.cp_async_commit()
                T.cuda.cp_async_wait()
                if variant == "wgmma":
                    T.cuda.fence_proxy_async()
                T.cuda.cta_sync()
            if variant == "threads":
                Tx.cta.gemm(C, a, b, transpose_A=transpose_a, transpose_B=transpose_b)
            else:
                accumulators = T.alloc_local((64, 64), layout=layouts[variant])
                forced = "wgmma" if variant == "wgmma" else None
                Tx.cta.gemm_async(accumulators, a, b, transpose_a, not transpose_b, dispatch=forced)
                if forced:
                    T.cuda.wgmma_wait()
                Tx.cta.copy(C, accumulators)

    return kernel


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("variant", "dtype", "width", "loader"),
    [
        ("threads", "float32", 0, "cp.async"),
        ("fma", "float32", 128, "cp.async"),
        ("mma", "bfloat16", 0, "cp.async"),
        ("mma", "float16", 64, "tma"),
        ("wgmma", "bfloat16", 128, "tma"),
        ("wgmma", "float16", 64, "cp.async"),
        ("wgmma", "bfloat16", 32, "tma"),
    ],
)
def test_gemm_variants(variant, dtype, width, loader, transpose_a, transpose_b, gpu, normal):
    kernel = create_gemm_kernel(variant, dtype, transpose_a, transpose_b, width, loader)
    assert get_variant_names(kernel) - {"registers"} == {variant, loader}
    a, b, c = normal(64, 64, dtype=dtype), normal(64, 64, dtype=dtype), normal(64, 64)
    gpu(kernel, hopper_target="cuda:sm_90a" if variant == "wgmma" or loader == "tma" else None)(
        a, b, c
    )
    lhs, rhs = np.float64(a.T if transpose_a else a), np.float64(b.T if transpose_b else b)
    np.testing.assert_allclose(c, lhs @ rhs, atol=1e-4)


def test_hopper_variants_assemble_and_require_hopper(assemble):
    kernel = create_gemm_kernel("wgmma", "bfloat16", True, False, 128, "tma")
    ptx, stacks = assemble(kernel, "cuda:sm_90a")
    assert "wgmma.mma_async" in ptx and "cp.async.bulk.tensor" in ptx and stacks == [0]
    with pytest.raises(DispatchError, match="it needs sm_90"):
        tilery.compile(kernel, "cuda:sm_80")


KERNEL_TEMPLATE = """
@T.prim_func
def main(A: T.Buffer((16, 16)), B: T.Buffer((16, 16))):
    for t in T.thread_binding({threads}, "threadIdx.x"):
        tile = T.alloc_local((16, 16), layout=T.cuda.accumulators(16, 16))
        {statement}
"""


@pytest.mark.parametrize(
    ("threads", "statement", "reason"),
    [
        (48, "Tx.warp.copy(B, A)", "leave a warp of 32 partly active"),
        (64, "Tx.wg.copy(B, A)", "leave a wg of 128 partly active"),
        (64, "if t < 40: Tx.warp.copy(B, A)", "Only part of a warp"),
        (64, "if t < 32: Tx.cta.copy(B, A)", "Only part of a cta"),
        (64, "if A[0, t % 16] > 0: Tx.warp.copy(B, A)", "Only part of a warp"),
        (32, "Tx.copy(tile, A)", "spread over 32 threads, not 1"),
        (32, "Tx.warp.copy(tile[0:8, :], A[0:8, :])", "must take all of it"),
        (32, "B[0, t % 16] = tile[0, 1]", "only tile calls reach"),
        (
            32,
            'for u in T.thread_binding(40, "threadIdx.x"): B[0, 0] = 1\n        B[1, 1] = 1',
            "all of",
        ),
        (2048, "B[0, 0] = 1", "1 to 1024 threads"),
        (32, "S = T.alloc_shared((1 << 16,)); S[t] = 0", "262144 bytes of shared memory"),
        (32, 'B[0, 0] = T.call_extern("float32", "cbrtf", A[0, 0])', "no call_extern"),
    ],
)
def test_invalid_kernel_is_rejected(threads, statement, reason):
    kernel = tilery.parse(KERNEL_TEMPLATE.format(threads=threads, statement=statement))
    with pytest.raises(tilery.TileryError, match=reason):
        tilery.compile(kernel, "cuda:sm_90a")


def test_warp_uniform_condition_is_accepted(gpu, normal):
    kernel = tilery.parse(
        KERNEL_TEMPLATE.format(threads=64, statement="if t >= 32: Tx.warp.copy(B, A)")
    )
    a, b = normal(16, 16), normal(16, 16)
    gpu(kernel)(a, b)
    np.testing.assert_array_equal(b, a)
