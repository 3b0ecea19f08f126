"""GEMMs and convolutions are right and balanced at thread counts far above the core count."""

import numpy as np
import onnx
import pytest
import torch

import tilery
from tilery.driver.inspection.tasks import TaskRecorder
from tilery.targets.cpu.gemm.panels import PanelFormat

THREAD_COUNTS = 1, 3, 16, 61


def create_model(op, shapes, weights=None, **attributes):
    helper, dtype = onnx.helper, onnx.TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info(name, dtype, shape) for name, shape in shapes.items()]
    node = helper.make_node(op, ["x", "w"], ["y"], **attributes)
    constants = [] if weights is None else [onnx.numpy_helper.from_array(weights, "w")]
    output = helper.make_tensor_value_info("y", dtype, None)
    return helper.make_model(helper.make_graph([node], "graph", inputs, [output], constants))


def create_array(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check_thread_counts(source, cases, precision="float32", tolerance=1e-5):
    """Check each of `cases`, a pair of inputs and the expected output, and that bits repeat."""
    for threads in THREAD_COUNTS:
        model = tilery.compile(source, precision=precision, threads=threads)
        for inputs, expected in cases:
            actual = model(*inputs)
            atol = tolerance * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)
            np.testing.assert_array_equal(model(*inputs), actual)


def record_loops(source, x, threads):
    """Return the parallel loops of the kernel that has the most, having checked its result."""
    model = tilery.compile(source, threads=threads)
    actual, kernels = TaskRecorder(model, threads).record_call({"x": x})
    np.testing.assert_array_equal(actual, model(x))
    return max((kernel.loops for kernel in kernels), key=len)


@pytest.mark.parametrize(
    ("k", "n", "precision", "tolerance"),
    [(1100, 384, "float32", 1e-5), (700, 1001, "float32", 1e-5), (1024, 1024, "fast", 1e-2)],
)
def test_matmul_with_weights(k, n, precision, tolerance):
    weights, inputs = create_array(k, n), [create_array(m, k) for m in (0, 1, 7, 16, 53, 130, 700)]
    cases = [((x,), np.float64(x) @ weights) for x in inputs]
    check_thread_counts(
        create_model("MatMul", {"x": ["m", k]}, weights), cases, precision, tolerance
    )


def test_batched_matmul_of_two_inputs():
    sizes = (1, 40, 900, 333), (3, 17, 1200, 130), (5, 300, 64, 70), (2, 3, 0, 5), (2, 3, 5, 0)
    pairs = [(create_array(b, m, k), create_array(b, k, n)) for b, m, k, n in sizes]
    source = create_model("MatMul", {"x": ["b", "m", "k"], "w": ["b", "k", "n"]})
    check_thread_counts(source, [((x, w), np.float64(x) @ w) for x, w in pairs])


@pytest.mark.parametrize(("window", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_convolution(window, stride):
    weights, padding = create_array(136, 96, window, window), window // 2
    attributes = {"pads": [padding] * 4, "strides": [stride] * 2}
    source = create_model("Conv", {"x": ["n", 96, "h", "w_"]}, weights, **attributes)
    inputs = [create_array(n, 96, h, w) for n, h, w in [(1, 1, 1), (1, 14, 15), (2, 37, 30)]]
    inputs[-1][1, 5, 20, 20] = 1e4  # The tiles around it are computed directly.

    def convolve(x):
        operands = (torch.from_numpy(np.float64(operand)) for operand in (x, weights))
        return torch.nn.functional.conv2d(*operands, None, stride, padding).numpy()

    check_thread_counts(source, [((x,), convolve(x)) for x in inputs])


@pytest.mark.parametrize("threads", [8, 12, 16, 64])
def test_a_projection_has_tasks_for_nearly_all_threads(threads):
    source = create_model("MatMul", {"x": ["m", 768]}, create_array(768, 768))
    assert len(record_loops(source, create_array(128, 768), threads)[-1]) >= 0.75 * threads


def test_threads_pack_a_deep_lhs_together():
    source = create_model("MatMul", {"x": ["m", 4096]}, create_array(4096, 512))
    assert len(record_loops(source, create_array(48, 4096), 1)) == 1
    packing, multiplying = record_loops(source, create_array(48, 4096), 16)
    assert len(packing) > 1 and len(multiplying) == 16


def test_shared_lhs_of_a_format_whose_panels_are_not_register_tiles(monkeypatch):
    monkeypatch.setattr(PanelFormat, "tile_shape", property(lambda self: (1, self.nr)))
    weights, x = create_array(4000, 256), create_array(23, 4000)
    source = create_model("MatMul", {"x": ["m", 4000]}, weights)
    check_thread_counts(source, [((x,), np.float64(x) @ weights)])


def test_winograd_with_few_tiles_runs_each_step_on_all_threads():
    weights = create_array(128, 128, 3, 3)
    source = create_model("Conv", {"x": [1, 128, 16, 16]}, weights, pads=[1] * 4)
    assert list(map(len, record_loops(source, create_array(1, 128, 16, 16), 16))) == [16] * 3
