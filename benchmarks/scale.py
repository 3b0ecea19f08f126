"""Compile time and peak memory on BERT-like encoders that are very deep, or over 2 GB."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from engines import ENGINES
from startup import read_memory_mb
from suite import compute_relative_error

#: Layer count and hidden size. The first is BERT-base's, and the second has ten times its nodes.
SHAPES = {"base": (12, 768), "deep": (120, 256), "large": (12, 2048)}
LAYER = """
    q{i} = MatMul(x{i}, wq{i})  qb{i} = Add(q{i}, bq{i})  qr{i} = Reshape(qb{i}, heads)
    k{i} = MatMul(x{i}, wk{i})  kb{i} = Add(k{i}, bk{i})  kr{i} = Reshape(kb{i}, heads)
    v{i} = MatMul(x{i}, wv{i})  vb{i} = Add(v{i}, bv{i})  vr{i} = Reshape(vb{i}, heads)
    qt{i} = Transpose<perm = [0, 2, 1, 3]>(qr{i})  qs{i} = Mul(qt{i}, scale)
    kt{i} = Transpose<perm = [0, 2, 3, 1]>(kr{i})  ks{i} = Mul(kt{i}, scale)
    vt{i} = Transpose<perm = [0, 2, 1, 3]>(vr{i})
    s{i} = MatMul(qs{i}, ks{i})  p{i} = Softmax(s{i})  a{i} = MatMul(p{i}, vt{i})
    at{i} = Transpose<perm = [0, 2, 1, 3]>(a{i})  ar{i} = Reshape(at{i}, merged)
    o{i} = MatMul(ar{i}, wo{i})  ob{i} = Add(o{i}, bo{i})  os{i} = Add(ob{i}, x{i})
    n{i} = LayerNormalization(os{i}, gain, bn{i})
    u{i} = MatMul(n{i}, wu{i})  ub{i} = Add(u{i}, bu{i})
    uh{i} = Div(ub{i}, root)  ue{i} = Erf(uh{i})  up{i} = Add(ue{i}, one)
    um{i} = Mul(up{i}, half)  g{i} = Mul(ub{i}, um{i})
    d{i} = MatMul(g{i}, wd{i})  db{i} = Add(d{i}, bd{i})  ds{i} = Add(db{i}, n{i})
    x{next} = LayerNormalization(ds{i}, gain, bm{i})
"""


def save_model(path, layers, hidden_size):
    """Write the model, with random weights as external data, and return its node count."""
    import onnx.parser

    tensor = f"float[batch, length, {hidden_size}]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]> encoder ({tensor} x0) => ({tensor} x{layers})
        <int64[4] heads = {{0, 0, {hidden_size // 64}, 64}},
         int64[3] merged = {{0, 0, {hidden_size}}},
         float scale = {{0.35}}, float root = {{1.4142135}},
         float one = {{1}}, float half = {{0.5}}>
        {{ {"".join(LAYER.format(i=i, next=i + 1) for i in range(layers))} }}""")
    shapes = {f"w{name}": (hidden_size, hidden_size) for name in "qkvo"} | {
        f"b{n}": (hidden_size,) for n in "qkvodnm"
    }
    shapes |= {
        "wu": (hidden_size, 4 * hidden_size),
        "bu": (4 * hidden_size,),
        "wd": (4 * hidden_size, hidden_size),
    }
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(hidden_size, "f4"), "gain"))
    random = np.random.default_rng(0)
    with path.with_suffix(".data").open("wb") as file:
        for name, shape in ((f"{n}{i}", s) for i in range(layers) for n, s in shapes.items()):
            initializer = model.graph.initializer.add(
                name=name, dims=shape, data_type=1, data_location=1
            )
            data = (random.random(shape, np.float32) - 0.5) / np.float32(shape[0] ** 0.5)
            location = {
                "location": f"{path.stem}.data",
                "offset": file.tell(),
                "length": data.nbytes,
            }
            for key, value in location.items():
                initializer.external_data.add(key=key, value=str(value))
            data.tofile(file)
    onnx.save(model, path)
    return len(model.graph.node)


def measure_child(path, hidden_size):
    inputs = {"x0": np.random.default_rng(0).standard_normal((1, 16, int(hidden_size)), np.float32)}
    start = time.process_time()
    run = ENGINES["tilery"](path, None)
    seconds, outputs = time.process_time() - start, run(inputs)
    peak, running = read_memory_mb("VmHWM"), read_memory_mb("VmRSS")
    error = compute_relative_error(outputs, ENGINES["onnxruntime"](path, 0)(inputs))
    print(f"{seconds:.1f} | {peak:.0f} | {running:.0f} | {error:.0e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=", ".join(SHAPES))
    print("| model | nodes | weights, MB | compile, CPU s | peak MB | running MB | error |")
    print("|---" * 7 + "|")
    for name in parser.parse_args().shapes:
        with tempfile.TemporaryDirectory() as directory:
            path, (layers, hidden_size) = Path(directory, "model.onnx"), SHAPES[name]
            nodes = save_model(path, layers, hidden_size)
            size = path.with_suffix(".data").stat().st_size / 1e6
            print(
                f"| {layers} layers of {hidden_size} | {nodes} | {size:.0f} | ", end="", flush=True
            )
            command = [sys.executable, __file__, "--child", path, str(hidden_size)]
            subprocess.run(command, env=os.environ | {"TILERY_CACHE_DIR": directory}, check=True)


if __name__ == "__main__":
    measure_child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
