"""Calling graph functions."""

import gc
import pickle

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
import torch

import tilery
from tilery import TileryError


@pytest.fixture(scope="module")
def model(network):
    return tilery.compile(network.path)


def compile_graph(text):
    return tilery.compile(
        onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    )


def test_signature_has_names_dtypes_and_dynamic_shapes(model):
    assert [(p.name, p.dtype, p.shape) for p in model.inputs + model.outputs] == [
        ("ids", "int64", ("batch", "length")),
        ("scale", "float32", ("batch", "length", 1)),
        ("hidden", "float32", ("batch", "length", 32)),
        ("probabilities", "float32", ("batch", "length", 32)),
    ]


@pytest.mark.parametrize("sizes", [(2, 5), (1, 1), (0, 3), (3, 0), (7, 33)])
def test_inputs_are_passed_by_position_or_by_name(model, network, sizes):
    ids, scale = network.inputs(*sizes)
    for outputs in (model(ids, scale), model(ids, scale=scale), model(scale=scale, ids=ids)):
        network.check(outputs, ids, scale)


def make_read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def make_unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "offset": lambda x: np.concatenate([x, x])[len(x) :],
    "read-only": make_read_only,
    "unaligned": make_unaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "lists": np.ndarray.tolist,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_result_is_independent_of_input_layout(model, network, layout):
    inputs = network.inputs()
    network.check(model(*map(LAYOUTS[layout], inputs)), *inputs)


def test_other_dlpack_tensors_and_broadcast_views(model, network):
    class DLPackProducer:
        def __dlpack__(self, **options):
            return ids.__dlpack__(**options)

    ids, scale = network.inputs()[0], np.broadcast_to(np.float32(0.5), (2, 5, 1))
    network.check(model(DLPackProducer(), scale), ids, scale)


def test_torch_in_torch_out(model, network):
    ids, scale = network.inputs()
    negated = torch.complex(torch.zeros(2, 5, 1), -torch.tensor(scale)).conj().imag
    for tensor in (torch.tensor(scale, requires_grad=True), negated):
        outputs = model(torch.tensor(ids.T.copy()).T, tensor)
        assert all(type(output) is torch.Tensor for output in outputs)
        network.check(outputs, ids, scale)


def test_bfloat16_and_rank_zero():
    model = compile_graph("g (bfloat16[n] x, bfloat16 s) => (bfloat16[n] y) { y = Mul(x, s) }")
    array = model(np.array([1, 2.5], ml_dtypes.bfloat16), ml_dtypes.bfloat16(2))
    assert array.dtype == ml_dtypes.bfloat16 and array.tolist() == [2, 5]
    tensor = model(torch.tensor([1, 2.5], dtype=torch.bfloat16), 2)
    assert tensor.dtype == torch.bfloat16 and tensor.tolist() == [2, 5]


def test_results_own_their_memory(network):
    model, inputs = tilery.compile(network.path), network.inputs()
    first = model(*inputs)
    model(*network.inputs(4, 9))[0][...] = 0
    view = first[0][:]
    del model
    gc.collect()
    network.check((view, pickle.loads(pickle.dumps(first[1]))), *inputs)


@pytest.mark.parametrize(
    "allocate", [np.zeros, torch.zeros, lambda s, dtype: np.zeros(s, dtype, order="F")]
)
def test_out_is_filled(model, network, allocate):
    inputs = network.inputs()
    out = [
        allocate((2, 5, 32), dtype=torch.float32 if allocate is torch.zeros else "f4") for _ in "ab"
    ]
    assert all(a is b for a, b in zip(model(*inputs, out=out), out, strict=True))
    network.check(out, *inputs)


def test_out_may_be_an_input():
    model = compile_graph("g (float[n, n] x) => (float[n, n] y) { y = Transpose(x) }")
    x = np.arange(400, dtype=np.float32).reshape(20, 20)
    expected = x.T.copy()
    assert model(x, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_inputs_may_have_any_name():
    model = compile_graph("g (float[n] self, float[n] out) => (float[n] y) { y = Sub(self, out) }")
    assert model(self=[3.0], out=[1.0]).tolist() == [2]


def test_a_long_expression_compiles():
    from tilery.script import tirx as T

    @T.prim_func
    def sum_elements(A: T.Buffer((401,), "float32")):
        A[400] = sum(A[i] for i in list(range(400)))

    tilery.compile(sum_elements)(array := np.arange(401, dtype=np.float32))
    assert array[400] == sum(range(400))


def create_output(*shape, dtype="float32"):
    return np.zeros(shape or (2, 5, 32), dtype)


INVALID_CALLS = {
    "'ids': wrong dtype: expected int64, got int32": lambda m, i, s: m(i.astype("int32"), s),
    "'ids': wrong rank: expected 2, got 1": lambda m, i, s: m(i[0], s),
    r"'scale': .* dimension 1 \(length\): expected 5, got 4\n  tensor: shape \[2, 4, 1\]": (
        lambda m, i, s: m(i, s[:, :4])
    ),
    r"ids.*50|50.*ids": lambda m, i, s: m(np.full_like(i, 50), s),
    "'ids': cannot convert float64 values to int64": lambda m, i, s: m([[0.5]], s),
    "'ids': the value 9223372036854775808 does not fit in int64": lambda m, i, s: m([[2**63]], s),
    "'ids': expected a tensor, got str": lambda m, i, s: m("text", s),
    "'ids': DLPack cannot describe an array of <U": lambda m, i, s: m(i.astype(str), s),
    "'ids': .*inhomogeneous": lambda m, i, s: m([[1], [1, 2]], s),
    "'ids': ": lambda m, i, s: m(torch.tensor(i, device="meta"), s),
    "Missing inputs: 'scale'": lambda m, i, s: m(i),
    "no input 'scales'. Did you mean 'scale'": lambda m, i, s: m(i, scales=s),
    "'ids' was given twice": lambda m, i, s: m(i, ids=i),
    "Expected 2 arguments, got 3": lambda m, i, s: m(i, s, s),
    "out= needs 2 tensors, got 1": lambda m, i, s: m(i, s, out=create_output()),
    r"'probabilities': wrong size of dimension 0 \(batch\): expected 2, got 3": (
        lambda m, i, s: m(i, s, out=(create_output(), create_output(3, 5, 32)))
    ),
    "'hidden': wrong dtype": lambda m, i, s: m(
        i, s, out=(create_output(dtype="f8"), create_output())
    ),
    "'hidden': it is read-only": lambda m, i, s: m(
        i, s, out=(make_read_only(create_output()), create_output())
    ),
    "both are written": lambda m, i, s: m(i, s, out=[create_output()] * 2),
    "and both are written": lambda m, i, s: m(i, s, out=[create_output(2, 5, 64)[..., ::2]] * 2),
    "no function 'mian'. Did you mean 'main'": lambda m, i, s: m["mian"],
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_and_model_stays_usable(model, network, message):
    inputs = network.inputs()
    with pytest.raises(TileryError, match=message):
        INVALID_CALLS[message](model, *inputs)
    network.check(model(*inputs), *inputs)


def test_oversized_data_dependent_output_raises():
    model = compile_graph("""g (float[1] x, int64[2] shape) => (float[a, b] y) {
        y = Expand(x, shape) }""")
    for sizes in ([1 << 22, 1 << 22], [1 << 40, 1 << 40], [1 << 62, 4]):
        with pytest.raises(TileryError, match=r"allocate|too large|cannot be the size"):
            model([1.0], sizes)
    assert model([7.0], [2, 3]).tolist() == [[7] * 3] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "cpu:znver33"}, "Did you mean 'cpu:znver3'"),
        ({"precision": "float23"}, "Did you mean 'float32'"),
        ({"threads": 0}, "threads must be"),
        ({"shapes": (1, 2)}, "shapes must be a dict"),
        ({"source": torch.nn.ReLU()}, "torch.export.export"),
        ({"source": "absent.onnx"}, "absent.onnx"),
    ],
)
def test_invalid_compile_options_raise(network, options, message):
    with pytest.raises(TileryError, match=message):
        tilery.compile(**{"source": network.path} | options)
