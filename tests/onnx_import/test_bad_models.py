"""An invalid file or model raises a TileryError that names the cause."""

import random

import numpy as np
import onnx
import pytest
from onnx import helper

import tilery
from tilery import TileryError
from tilery.frontends.onnx import import_onnx


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is truncated or not ONNX"),
        (b"PK\x03\x04 as torch.save writes", "is not an ONNX model"),
        (b"<!DOCTYPE html><html>Not found</html>", "is not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "is a Git LFS pointer"),
    ],
)
def test_non_onnx_file_is_rejected(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(TileryError, match=f"model.onnx' {message}"):
        tilery.compile(tmp_path / "model.onnx")


def test_path_that_is_not_a_file_is_rejected(tmp_path):
    with pytest.raises(TileryError, match=r"absent\.onnx.*No such file"):
        tilery.compile(tmp_path / "absent.onnx")
    with pytest.raises(TileryError, match="is not a file"):
        tilery.compile(tmp_path)


def test_truncation_at_any_offset_is_reported(network, tmp_path):
    content, path = network.path.read_bytes(), tmp_path / "cut.onnx"
    for length in [*range(1, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(TileryError, match=r"cut\.onnx' is truncated"):
            tilery.compile(path)


def test_corrupt_file_raises_only_tilery_error(save_network, tmp_path):
    save_network(path := tmp_path / "small.onnx", width=1)
    content, rng, rejected_count = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            import_onnx(path)
        except TileryError:
            rejected_count += 1
    assert rejected_count > 100


def test_external_data(save_network, network, tmp_path):
    save_network(path := tmp_path / "model.onnx", external=True)
    data = path.with_suffix(".data")
    network.check(tilery.compile(path)(*network.inputs()), *network.inputs())
    with pytest.raises(TileryError, match="pass the model by its path"):
        tilery.compile(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(TileryError, match=r"'weight'.*'model\.data' is truncated"):
        tilery.compile(path)
    data.unlink()
    with pytest.raises(TileryError, match=r"'table'.*model\.data': No such file"):
        tilery.compile(path)


def test_external_data_must_be_in_the_model_directory(save_network, tmp_path):
    save_network(tmp_path / "model.onnx", external=True)
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    (tmp_path / "inner").mkdir()
    for location in ("../model.data", str(tmp_path / "model.data")):
        model.graph.initializer[0].external_data[0].value = location
        (tmp_path / "inner" / "model.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(TileryError, match="outside the model's directory"):
            tilery.compile(tmp_path / "inner" / "model.onnx")


def test_all_unsupported_operators_are_listed_at_once(parse):
    text = """m (float[2] x, bool c) => (float[2] y) {
        a = acme.Foo(x)
        b = acme.Foo(a)
        d = If(c) <then_branch = t () => (float[2] e) { e = StringNormalizer(b) },
                   else_branch = f () => (float[2] g) { g = acme.Local(b) }>
        y = Relu(d)
    }
    <domain: "acme", opset_import: ["": 21]> Local (p) => (q) { q = Unheard(p) }"""
    with pytest.raises(TileryError) as caught:
        tilery.compile(parse(text, domains=', "acme": 1'))
    assert str(caught.value).splitlines()[1:] == [
        "  StringNormalizer: node 'e'",
        "  Unheard: node 'q'",
        "  acme.Foo: node 'a' and 1 more",
    ]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Relu <alpha = 0.1> (x)", 21, "Relu node 'y'.* no attribute 'alpha'"),
        ("y = Softmax <axis = 1.0> (x)", 21, "'axis' must be of type INT"),
        ("y = Softmax <axis = 2> (x)", 21, "Axis 2 is out of range for rank 2"),
        ("y = ReduceSum <axes = [0]> (x)", 13, "In opset 13 it has no attribute 'axes'"),
        ("y = ReduceSum(x, n)", 11, "In opset 11 it cannot have 2 inputs"),
        ("y = Gelu(x)", 17, "Opset 17 has no such operator"),
        ("y = Add <broadcast = 1> (x, x)", 6, "'broadcast' is not supported"),
        ("y = MaxPool(x)", 21, "MaxPool node 'y'.*'kernel_shape' is required"),
        ("y = Relu(x)", 99, "has opset 99"),
        ("y = Add(x, n)", 21, "float32 and int64"),
        ("y = MatMul(x, x)", 21, "MatMul node 'y'.* 3 and 2"),
        ("y = Relu(z) z = Relu(y)", 21, "No input, initializer or earlier node defines 'z'"),
        ("y = Relu(z)", 21, "No input, initializer or earlier node defines 'z'"),
        ("y = Cast <to = 14> (x)", 21, "complex64 is not supported"),
        ("y, z = Relu(x)", 21, "It has 1 outputs, not 2"),
        ("y = SequenceConstruct(x)", 21, "'y' is not a tensor"),
    ],
)
def test_invalid_node_is_reported(body, opset, message, parse):
    with pytest.raises(TileryError, match=message):
        tilery.compile(parse(f"m (float[2, 3] x, int64[1] n) => (y) {{ {body} }}", opset))


def test_function_depth_and_node_count_are_limited(parse, monkeypatch):
    def make_nested_model(last):
        header = '<domain: "f", opset_import: ["": 21, "f": 1]>'
        calls = [f"F{n} (p) => (q) {{ r = f.F{n + 1}(p) q = f.F{n + 1}(r) }}" for n in range(25)]
        texts = [f"{header} {text}" for text in (*calls, f"F25 (p) => (q) {{ q = {last}(p) }}")]
        return parse(f"m (float[2] x) => (y) {{ y = f.F0(x) }} {' '.join(texts)}", 21, ', "f": 1')

    monkeypatch.setattr("tilery.frontends.onnx.importer.MAX_NODE_COUNT", 1000)
    with pytest.raises(TileryError, match="nest over 32 levels"):
        tilery.compile(make_nested_model("f.F0"))
    with pytest.raises(TileryError, match="expands to more than 1000 nodes"):
        tilery.compile(make_nested_model("Identity"))


@pytest.mark.parametrize(
    ("op", "shape", "updates"),
    [
        ("Gather", (9,), None),
        ("GatherElements", (1, 9), None),
        ("GatherND", (9, 1), None),
        ("ScatterElements", (1, 9), (1, 9)),
        ("ScatterND", (9, 1), (9, 9)),
    ],
)
def test_out_of_range_index_names_its_input(op, shape, updates, one_node):
    rest = [np.ones(updates, "f")] if updates else []
    model, feeds = one_node(op, np.ones((4, 9), "f"), np.zeros(shape, np.int64), *rest)
    compiled = tilery.compile(model)
    for position, index in enumerate([4, -5, 2**32, -(2**63), 2**63 - 1]):
        indices = np.full(shape, -4)
        indices.flat[position * 2] = index
        with pytest.raises(TileryError, match=f"index {index} from input 'in1' is out of range"):
            compiled(**feeds | {"in1": indices})


def test_data_dependent_sizes_are_checked(one_node):
    x = np.ones((2, 3), "f")
    for op, valid, invalid, message in [
        ("Reshape", [3, -1], [4, 2], "6 and 8"),
        ("Expand", [2, 3], [2, -3], "-3 cannot be the size"),
        ("Expand", [2, 3], [2, 4], "3 and 4 do not broadcast"),
        ("Tile", [1, 2], [2**39, 2**39], "allocate|too large"),
        ("Pad", [1, 0, 0, 1], [0, -2, 0, -2], "-1"),
    ]:
        model, _ = one_node(op, x, np.int64(valid))
        with pytest.raises(TileryError, match=message):
            tilery.compile(model)(x, np.int64(invalid))


def test_tensor_names_are_not_format_strings():
    names = ['x"{}\n%s', "{0}{é}"]
    inputs = [helper.make_tensor_value_info(x, kind, [2]) for x, kind in zip(names, (1, 7))]
    node = helper.make_node("Gather", names, ["y{}"])
    graph = helper.make_graph([node], "g", inputs, [onnx.ValueInfoProto(name="y{}")])
    model = tilery.compile(helper.make_model(graph))
    assert model(np.float32([5, 6]), np.int64([1, 0])).tolist() == [6, 5]
    with pytest.raises(TileryError, match=r"index 2 from input '\{0\}\{é\}'"):
        model(np.float32([5, 6]), np.int64([1, 2]))
