import ml_dtypes
import numpy as np
import pytest
import torch

from tilery import TileryError
from tilery.match import SymbolicDevice, SymbolicDType, SymbolicSize, TensorMatcher
from tilery.runtime.dlpack import DLTensor, borrow_tensor


def create_zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


class FakeCudaTensor:
    """A tensor that claims to be on a GPU, from a producer older than DLPack 1."""

    def __init__(self, index):
        self.index = index

    def __dlpack__(self):
        capsule = create_zeros(2).__dlpack__()
        holder = type("Holder", (), {"__dlpack__": lambda self: capsule})()
        DLTensor.from_address(borrow_tensor(holder)[1]).device = 2 | self.index << 32
        return capsule


def test_symbols_bind_on_first_match_and_are_then_compared():
    rows, dtype, device = SymbolicSize("rows"), SymbolicDType(), SymbolicDevice()
    assert not rows.has_value() and rows.get_value() is None
    matcher = TensorMatcher([rows, 4]).with_dtype(dtype).with_device(device)
    assert matcher.verify(create_zeros(3, 4)).verify(torch.zeros(3, 4)) is matcher
    assert (rows.unwrap(), dtype.unwrap(), device.unwrap()) == (3, "float32", "cpu")
    with pytest.raises(TileryError, match=r"dimension 1 \(rows\): expected 3, got 5"):
        TensorMatcher([-1, rows]).verify(create_zeros(2, 5))
    with pytest.raises(TileryError, match=r"dimension 1 \(n\): expected 2, got 3"):
        TensorMatcher([n := SymbolicSize("n"), n]).verify(create_zeros(2, 3))
    assert not n.has_value()


def test_error_shows_the_cause_the_tensor_and_the_call_site():
    with pytest.raises(TileryError) as caught:
        TensorMatcher([2, 4]).verify(create_zeros(2, 3, dtype="int8"))
    assert str(caught.value) == (
        "Tensor match failed: wrong size of dimension 1: expected 4, got 3\n"
        "  tensor: shape [2, 3], strides [3, 1], dtype int8, device cpu\n"
        f"  at {__file__}:{caught.tb.tb_lineno}"
    )


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (create_zeros(3), "size of dimension 0: expected 2, got 3"),
        (create_zeros(2, 1), "rank: expected 1, got 2"),
        (create_zeros(2, dtype=ml_dtypes.bfloat16), "dtype: expected float32, got bfloat16"),
        (torch.zeros(2, dtype=torch.float8_e5m2), "dtype: expected float32, got float8_e5m2\n"),
        (FakeCudaTensor(1), "device: expected cpu, got cuda:1"),
        (create_zeros(4)[::2], "contiguous stride of dimension 0: expected 1, got 2"),
        ([0.0, 0.0], "expected a tensor, got list"),
        (np.array(["a", "b"]), "DLPack cannot describe"),
    ],
)
def test_unnamed_symbols_must_match_across_tensors(second, cause):
    with pytest.raises(TileryError, match=cause):
        TensorMatcher([-1]).verify(create_zeros(2)).verify(second)


def test_allowed_sets():
    TensorMatcher([2]).with_dtype(np.float16, torch.float32).verify(create_zeros(2))
    TensorMatcher([2]).with_dtype({"complex64", "bool"}).verify(create_zeros(2, dtype="complex64"))
    with pytest.raises(TileryError, match="expected float16 or int8, got float32"):
        TensorMatcher([2]).with_dtype("float16", "int8").verify(create_zeros(2))
    with pytest.raises(TileryError, match="expected float16, got float32"):
        TensorMatcher([2]).with_dtype(SymbolicDType("float16")).verify(create_zeros(2))
    any_gpu = TensorMatcher([2]).with_device("cuda").verify(FakeCudaTensor(1))
    with pytest.raises(TileryError, match="expected cuda:1, got cuda:0"):
        any_gpu.verify(FakeCudaTensor(0))
    with pytest.raises(TileryError, match="expected cpu or cuda:0, got cuda:1"):
        TensorMatcher([2]).with_device(torch.device("cpu"), "cuda:0").verify(FakeCudaTensor(1))


def test_strides():
    stride = SymbolicSize("stride")
    TensorMatcher([3, 2]).with_strides([stride, 1]).verify(create_zeros(3, 8)[:, 1:3])
    assert stride.unwrap() == 8
    with pytest.raises(TileryError, match=r"stride of dimension 0 \(stride\): expected 8, got 2"):
        TensorMatcher([3, 2]).with_strides([stride, 1]).verify(create_zeros(3, 2))
    with pytest.raises(TileryError, match="contiguous stride of dimension 0: expected 2, got 8"):
        TensorMatcher([3, 2]).verify(create_zeros(3, 8)[:, :2])


def test_a_stride_that_is_never_used_binds_but_is_not_compared():
    one_row, stride = torch.zeros(4, 8)[:1, :2], SymbolicSize()
    TensorMatcher([1, 2]).with_strides([stride, 1]).verify(one_row).verify(torch.zeros(1, 2))
    assert stride.unwrap() == 8
    TensorMatcher([1, 2]).verify(one_row)
    TensorMatcher([0, 3]).verify(torch.zeros(3, 0).T)
    TensorMatcher([]).verify(np.broadcast_to(np.float32(1), ()))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: SymbolicSize("n").unwrap(), "n=unset.* has no value"),
        (lambda: [s.set_value(1) for s in [SymbolicSize()] * 2], "already has a value"),
        (lambda: SymbolicDType("int8").set_value("bool"), "must be int8, not bool"),
        (lambda: TensorMatcher([1]).with_strides([1, 1]), "Expected 1 strides, got 2"),
        (lambda: TensorMatcher([1]).with_strides([1]).with_strides([1]), "already has its strides"),
        (lambda: TensorMatcher([1]).with_dtype("int8").with_dtype("int8"), "already has its dtype"),
        (lambda: TensorMatcher([]).with_device("cpu").with_device("cpu"), "already has its device"),
        (lambda: TensorMatcher([1]).with_dtype("float23"), "Did you mean 'float32'"),
        (lambda: TensorMatcher([1]).with_device("cdua"), "Did you mean 'cuda'"),
        (lambda: TensorMatcher([-2]), "no negative size"),
        (lambda: TensorMatcher(["n"]), "integer or a SymbolicSize"),
    ],
)
def test_invalid_use_raises(misuse, message):
    with pytest.raises(TileryError, match=message):
        misuse()
