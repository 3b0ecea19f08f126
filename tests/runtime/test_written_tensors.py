"""In-place writes modify the caller's memory, and increment autograd's version counter."""

import numpy as np
import onnx.parser
import pytest
import torch

import tilery
from tilery.script import tirx as T


@T.prim_func
def double(A: T.Buffer((3,)), B: T.Buffer((3,))):
    for i in range(3):
        B[i] = A[i] * 2


@pytest.fixture(scope="module")
def kernel():
    return tilery.compile(double)


@pytest.fixture(scope="module")
def graph():
    text = "m (float[3] x) => (y, z) { y = Add(x, x) z = Neg(x) }"
    return tilery.compile(onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]>' + text))


class Subclass(torch.Tensor):
    """The fast-call path does not handle it."""


@pytest.mark.parametrize("wrap", [torch.as_tensor, torch.nn.Parameter, Subclass])
def test_kernel_increments_the_version_of_written_tensors_only(kernel, wrap):
    source, destination = wrap(torch.ones(3)), wrap(torch.ones(3))
    for _ in range(2):
        version = destination._version
        kernel(source, destination)
        kernel(B=destination, A=np.ones(3, np.float32))
        assert (source._version, destination._version) == (0, version + 2)


def test_backward_detects_a_write_through_a_view(kernel):
    for _ in range(2):
        weight, x = torch.ones(6, requires_grad=True), torch.ones(6)
        loss = (weight * x).sum()
        kernel(torch.ones(3), x[3:])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("container", [tuple, list])
def test_out_increments_the_version(graph, stride, container):
    x, outputs = torch.ones(3), container(torch.zeros(3 * stride)[::stride] for _ in "yz")
    for _ in range(2):
        versions = [output._version for output in outputs]
        graph(x, out=outputs)
        assert all(output._version > version for output, version in zip(outputs, versions))
    assert (x._version, [output[0] for output in outputs]) == (0, [2, -1])


def test_call_that_fails_after_a_write_increments_the_version():
    @T.prim_func
    def scatter(A: T.Buffer((3,)), indices: T.Buffer((2,), "int64")):
        for i in range(2):
            A[indices[i]] = 1.0

    kernel = tilery.compile(scatter)
    for _ in range(2):
        with pytest.raises(tilery.TileryError, match="99"):
            kernel(values := torch.zeros(3), torch.tensor([0, 99]))
        assert values._version == 1


def test_inference_tensor_is_written(kernel):
    with torch.inference_mode():
        values = torch.ones(3)
    for _ in range(2):
        kernel(values, values)
    assert values.tolist() == [4] * 3


def test_write_to_a_lazy_clone_leaves_the_original_unchanged(kernel):
    for _ in range(2):
        original = torch.ones(3)
        kernel(torch.ones(3), clone := original._lazy_clone())
        assert (original.tolist(), clone.tolist()) == ([1] * 3, [2] * 3)


class Producer:
    """A DLPack producer that shares its array only if it is told not to copy."""

    def __init__(self):
        self.array = np.ones(3, np.float32)

    def __dlpack__(self, *, copy=None, **options):
        return self.array.__dlpack__(copy=copy is not False, **options)


class CopyOnlyProducer(Producer):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("The tensor cannot be exported without a copy.")
        return super().__dlpack__(**options)


class ProducerWithoutCopyKeyword(Producer):
    def __dlpack__(self, *, max_version=None, stream=None):
        return super().__dlpack__(max_version=max_version)


class UnversionedProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("producer_type", [Producer, UnversionedProducer])
def test_write_reaches_the_memory_of_a_dlpack_producer(kernel, graph, producer_type):
    x, y, z = np.ones(3, np.float32), producer_type(), producer_type()
    kernel(x, y)
    graph(x, out=(np.empty_like(x), z))
    assert (y.array.tolist(), z.array.tolist()) == ([2] * 3, [-1] * 3)


@pytest.mark.parametrize("producer_type", [CopyOnlyProducer, ProducerWithoutCopyKeyword])
def test_dlpack_copy_is_read_but_never_written(kernel, graph, producer_type):
    kernel(producer_type(), result := np.empty(3, np.float32))
    assert result.tolist() == [2] * 3
    with pytest.raises(tilery.TileryError, match=r"'B': .*copy"):
        kernel(result, producer_type())
    with pytest.raises(tilery.TileryError, match=r"'z': .*copy"):
        graph(result, out=(np.empty_like(result), producer_type()))


@pytest.mark.parametrize("target", [None, "cuda:sm_80"])
def test_interpreter_and_simulator_write_as_compiled_code_does(target):
    kernel, (source, destination) = tilery.interpret(double, target), (torch.ones(3) for _ in "ab")
    kernel(source, destination)
    assert (source._version, destination._version) == (0, 1)
    kernel(source, producer := Producer())
    assert producer.array.tolist() == [2] * 3
