"""A packed layout holds its `GemmFormat`. Scripts, pickles and fingerprints hold its name."""

import dataclasses
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import tilery
from tilery.base import Target
from tilery.dispatch import GemmFormat, Packed
from tilery.driver.compilation.stages import lower_to_stage
from tilery.graph import Builder, Constant, parameter
from tilery.ir import IRModule, Var, compute_fingerprint, const, find
from tilery.tuning.sketch import apply_sketch
from tilery.tuning.tasks import extract_tasks

WEIGHTS = np.float32(np.random.default_rng(0).standard_normal((300, 250)).astype(np.float16))


def lower_to_kernels(precision):
    x, builder = parameter("x", (Var("m"), 300), "float32"), Builder()
    function = builder.function([x], builder.call("matmul", x, Constant(WEIGHTS)))
    return lower_to_stage("kernels", function, "cpu", precision, None, None)


@pytest.mark.parametrize(("precision", "storage"), [("float32", "float16"), ("int8", "int8")])
def test_packed_layouts_round_trip_and_compile(precision, storage):
    module, constants = lower_to_kernels(precision), []
    assert all(isinstance(layout.format, GemmFormat) for layout in find(module, Packed))
    text = module.script(metadata=constants)
    assert f':{storage}", 1,' in text
    x = np.random.default_rng(1).standard_normal((5, 300), np.float32)
    expected = tilery.compile(module, precision=precision)(x)
    assert np.linalg.norm(expected - x @ WEIGHTS) < 0.01 * np.linalg.norm(expected)
    for copy in (tilery.parse(text, metadata=constants), pickle.loads(pickle.dumps(module))):
        tilery.assert_structural_equal(copy, module)
        assert compute_fingerprint(find(copy, Packed)[0]) == compute_fingerprint(
            find(module, Packed)[0]
        )
        np.testing.assert_array_equal(tilery.compile(copy, precision=precision)(x), expected)


def parse_packing_kernel(lhs_format, rhs_format):
    """Return a script with the layouts of "panels" for SSE, whose tile is 4 × 8."""
    return tilery.parse(f"""
@T.prim_func
def main(A: T.Buffer((4, 16)), B: T.Buffer((16, 8)), C: T.Buffer((4, 8))):
    lhs = T.alloc_buffer((4, 16), layout=T.Packed("{lhs_format}", 0, 4, 256))
    rhs = T.alloc_buffer((16, 8), layout=T.Packed("{rhs_format}", 1, 8, 512))
    Tx.permute_layout(lhs, A)
    Tx.permute_layout(rhs, B)
    Tx.gemm(C, lhs, rhs)
""")


@pytest.mark.parametrize(
    ("precision", "tolerance", "choices"),
    [
        ("float32", 1e-6, {"kc": 64}),
        *(
            pytest.param(precision, tolerance, choices, marks=pytest.mark.slow)
            for precision, tolerance in (("float32", 1e-6), ("fast", 2e-3))
            for choices in ({"register_tile": 2}, {"register_tile": -2}, {"register_tile": -1})
        ),
    ],
    ids=str,
)
def test_tuned_formats_compute_the_product_after_pickling(precision, tolerance, choices):
    """A register tile is given by its index among those that the tuner is offered."""
    x, builder = parameter("x", (67, 300), "float32"), Builder()
    module = IRModule({"main": builder.function([x], builder.call("matmul", x, Constant(WEIGHTS)))})
    (task,) = extract_tasks(module, Target.create("cpu"), precision, None, apply_sketch)
    knobs = {knob.name: knob.values for knob in task.create_spaces()[0].knobs}
    if "register_tile" in choices:
        choices = {"register_tile": knobs["register_tile"][choices["register_tile"]]}
    tuned = pickle.loads(pickle.dumps(task.make_module({"choices": choices})))
    assert all(str(value) in find(tuned, Packed)[0].format for value in choices.values())
    model = tilery.compile(tuned, precision=precision)
    dense = np.random.default_rng(1).standard_normal((67, 300), np.float32)
    for rows in (dense, np.maximum(dense, 1) - 1):  # The second takes the sparse path.
        expected = np.float64(rows) @ WEIGHTS
        assert np.linalg.norm(model(rows) - expected) < tolerance * np.linalg.norm(expected)


def test_wrong_cache_sizes_change_no_result():
    target = dataclasses.replace(Target.create("cpu"), l1_bytes=1, l2_bytes=1 << 15)
    x, builder = parameter("x", (Var("m"), 300), "float32"), Builder()
    model = tilery.compile(
        builder.function([x], builder.call("matmul", x, Constant(WEIGHTS))), target
    )
    for m in (1, 9, 50, 131):
        rows = np.random.default_rng(m).standard_normal((m, 300), np.float32)
        np.testing.assert_allclose(model(rows), np.float64(rows) @ WEIGHTS, atol=2e-4)


def test_released_format_names_resolve():
    model = tilery.compile(parse_packing_kernel("panels", "panels:words"), "cpu:x86-64-v2")
    assert "gemm_panels" in model.source("llvm")


@pytest.mark.parametrize(
    ("lhs_format", "message"), [("unknown", "packed format 'unknown'"), ("sparse", "sparse:words")]
)
def test_unknown_or_mismatched_format_is_rejected(lhs_format, message):
    with pytest.raises(tilery.TileryError, match=message):
        kernel = parse_packing_kernel(lhs_format, "panels:words")
        tilery.compile(kernel, "cpu:x86-64-v2")


def test_fingerprints_do_not_depend_on_the_process(run_python):
    code = """
        import tilery
        from tilery.ir import compute_fingerprint
        from tilery.targets.cpu.gemm.add_pipe import AddPipeFormat
        format = AddPipeFormat.create(tilery.Target.create("cpu:znver5"))
        print(compute_fingerprint(format.rhs_layout(tilery.ir.Var("k"))))
    """
    assert run_python(code) == run_python(code)


def test_local_format_class_is_named_by_its_fields_and_pickles():
    @dataclass(frozen=True)
    class Local(GemmFormat):
        bits: int

    first, second = (Packed(Local(bits), 1, 8, const(64)) for bits in (4, 8))
    assert compute_fingerprint(first) != compute_fingerprint(second)
    assert pickle.loads(pickle.dumps(first)).format == "Local:4"
