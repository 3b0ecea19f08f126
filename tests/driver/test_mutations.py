"""Fuzzed ONNX files, from their bytes to a native call."""

import pytest

CODE = """
    import pathlib, random, resource, signal, sys
    import numpy as np, onnx, tilery

    resource.setrlimit(resource.RLIMIT_AS, (4 << 30,) * 2)
    source, path, first, count = sys.argv[1], pathlib.Path(sys.argv[2]), *map(int, sys.argv[3:])
    NUMBERS = [0, 1, -1, 2, 3, 7, -5, 2**31, 2**40, 2**63 - 1, -(2**63)]

    def mutate_bytes(rng):
        data = bytearray(pathlib.Path(source).read_bytes())
        for _ in range(rng.choice([1, 1, 2, 8])):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([1, 1, 1, 0, 4])] = rng.randbytes(1)
        return data

    def mutate_graph(rng):
        model = onnx.load(source)
        graph, node = model.graph, rng.choice(model.graph.node)
        names = [name for other in graph.node for name in other.input]
        attribute = rng.choice([a for other in graph.node for a in other.attribute])
        tensor = rng.choice([t for t in graph.initializer if t.int64_data])
        kind = rng.choice(graph.input).type.tensor_type
        match rng.randrange(6):
            case 0:
                node.input[rng.randrange(len(node.input))] = rng.choice(names)
            case 1:
                node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
            case 2 if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS)
            case 2:
                attribute.i = rng.choice(NUMBERS)
            case 3:
                tensor.int64_data[rng.randrange(len(tensor.int64_data))] = rng.choice(NUMBERS)
            case 4:
                rng.choice(kind.shape.dim).dim_value = rng.choice(NUMBERS)
            case 5:
                kind.elem_type = rng.randrange(20)
        return model.SerializeToString()

    results = 0
    for seed in range(first, first + count):
        print("seed", seed, file=sys.stderr, flush=True)
        path.write_bytes((mutate_graph if seed % 2 else mutate_bytes)(random.Random(seed)))
        signal.alarm(60)
        try:
            model = tilery.compile(path)
            shapes = [[3 if isinstance(n, str) else n for n in p.shape] for p in model.inputs]
            if all(np.prod(np.maximum(shape, 1), dtype=float) < 1e7 for shape in shapes):
                model(*(np.ones(shape, p.dtype.numpy) for shape, p in zip(shapes, model.inputs)))
                results += 1
        except tilery.TileryError:
            pass
    print(results)
"""
MODEL = """
    <ir_version: 9, opset_import: ["": 18]>
    g (float[n, 2, 6, 6] x, int64[n] ids) => (float[n, 7] y)
    <float[2, 2, 2, 1] w = {1, 2, 3, 4, 5, 6, 7, 8}, int64[3] shape = {0, 2, -1},
     int64[1] start = {1}, int64[1] end = {4}, int64[1] axis = {2}, int64[4] pads = {0, 1, 0, 0},
     float[2, 3] table = {1, 2, 3, 4, 5, 6}> {
        a = Conv<pads = [1, 0, 0, 0], strides = [1, 1], dilations = [1, 1], group = 1>(x, w)
        b = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        c = Reshape(b, shape)
        d = Slice(c, start, end, axis)
        e = Transpose<perm = [0, 2, 1]>(d)
        f = MatMul(e, table)
        h = ReduceMean<keepdims = 0>(f, axis)
        i = Gather<axis = 0>(table, ids)
        j = Concat<axis = 1>(h, i)
        k = Pad(j, pads)
        y = Softmax<axis = -1>(k)
    }
"""


@pytest.mark.parametrize(
    ("first", "count"), [(0, 20), pytest.param(20, 120, marks=pytest.mark.slow)]
)
def test_mutated_file_runs_or_raises_a_tilery_error(run_python, tmp_path, first, count):
    import onnx.parser

    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    files = tmp_path / "model.onnx", tmp_path / "mutated.onnx"
    assert 0 < int(run_python(CODE, *files, first, count, TILERY_CACHE_MB=0)) < count
