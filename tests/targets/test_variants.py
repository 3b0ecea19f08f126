"""Every variant against the defining loops of its primitive."""

import pytest

from tilery.base import ArgumentError, Target
from tilery.dispatch import (
    VariantError,
    check_variant,
    defining_loops,
    list_registered_schedules,
    register_dispatch,
    tile_call,
    unregister_dispatch,
    variant_function,
)
from tilery.lower.dispatch_check import sample_calls
from tilery.targets.cpu.gemm.dot_product import has_int8_dot_product, has_quad_dot_product
from tilery.tensor import store

VARIANTS = [(op, name) for op, by in list_registered_schedules().items() for name in by["cpu"]]
VARIANTS.remove(("permute_layout", "panels"))  # Packing is checked by the GEMMs that use it.
VARIANTS = [x for x in VARIANTS if not x[1].startswith("gemv")]  # Checked in test_gemv.py.
VARIANTS = [x for x in VARIANTS if "blocks" not in x[1]]  # Checked in test_blocks.py.
HOST = Target.create("cpu")
#: Whether this machine has each instruction. test_int8.py emulates the missing ones.
INT8_VARIANTS = {
    "int8": has_quad_dot_product(HOST),
    "int8_digits": HOST.is_x86 and has_int8_dot_product(HOST),
    "int8_wide": HOST.is_x86 and has_int8_dot_product(HOST),
    "int8_matrix": "i8mm" in HOST.features,
}
VARIANTS = [x for x in VARIANTS if INT8_VARIANTS.get(x[1], True)]
#: Options for the variants that do not accept float32 at the default precision.
OPTIONS = {
    **{name: {"dtype": "int8"} for name in ("int16", *INT8_VARIANTS)},
    "scaled_int16": {"precision": "fast", "tolerance": 2e-3},
    "scaled_int16_add_pipe": {"precision": "fast", "tolerance": 2e-3},
}


@pytest.mark.parametrize(
    "op", [op for op, name in VARIANTS if name == "vectorized" and "gemm" not in op]
)
def test_interpreted(op):
    assert check_variant(op, "vectorized", compiled=False) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(("op", "variant"), VARIANTS)
def test_compiled(op, variant):
    """Check a subset of the samples that covers each kind of size."""
    options = OPTIONS.get(variant, {})
    calls = list(sample_calls(op, options.get("dtype", "float32")))
    step = 11 if "gemm" in op else 3 if variant == "vectorized" else 7
    assert check_variant(op, variant, calls[len(variant) % 3 :: step], **options) >= 1


def write_inexact_copy(call):
    return (tile_call("mul", *call.operands, 1.001),)


def skip_last_row(call):
    dst, src = (x.buffer for x in call.operands)
    return (tile_call("cast", dst[: dst.shape[0] - 1, :], src[: src.shape[0] - 1, :]),)


def write_out_of_bounds(call):
    dst = call.operands[0].buffer
    return (*defining_loops(call), store(dst[0, dst.shape[1]], 0))


@pytest.mark.parametrize("write", [write_inexact_copy, skip_last_row, write_out_of_bounds])
def test_a_wrong_variant_is_caught(write):
    register_dispatch("copy", "cpu", variant="wrong")(lambda call, _: variant_function(call, write))
    try:
        with pytest.raises(VariantError, match=r"Tx\.copy.*(defining loops give|out of bounds)"):
            check_variant("copy", "wrong", compiled=False)
        with pytest.raises(ArgumentError, match="accepted none of the calls"):
            check_variant("copy", "wrong", calls=[])
    finally:
        unregister_dispatch("copy", "cpu", "wrong")
