"""Time each family of ONNX operators alone, beside ONNX Runtime, and check the results.

The engines alternate, and the best round's median is reported. An ONNX Runtime session is deleted
after each round, so that its threads do not spin while Tilery is timed.
"""

import argparse
import re
import statistics
import sys
import time

import numpy as np
import onnx
from engines import ENGINES
from onnx import helper, numpy_helper

from tilery.runtime.host import get_thread_count

random = np.random.default_rng(0)
f32, i64 = np.float32, np.int64


def sample_normal(*shape):
    return random.standard_normal(shape, f32)


def sample_integers(high, *shape, dtype=i64):
    return random.integers(0, high, shape, dtype)


def make_node(op, *inputs, outputs=1, opset=23, **attributes):
    """Return a one-node model and its feeds. An input in a list is a constant; None is omitted."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: x for name, x in zip(names, inputs) if isinstance(x, np.ndarray)}
    graph = helper.make_graph(
        [helper.make_node(op, names, [f"y{index}" for index in range(outputs)], **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=f"y{index}") for index in range(outputs)],
        [
            numpy_helper.from_array(np.asarray(x[0]), name)
            for name, x in zip(names, inputs)
            if isinstance(x, list)
        ],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def make_recurrent_node(op, gates, batch):
    weights = [[sample_normal(2, gates * 128, 128) / 12] for _ in range(2)]
    return make_node(
        op, sample_normal(64, batch, 128), *weights, hidden_size=128, direction="bidirectional"
    )


def list_cases():
    x, y, image = sample_normal(256, 1024), sample_normal(256, 1024), sample_normal(1, 64, 56, 56)
    unit, ids, small = (
        np.tanh(x),
        sample_integers(1000, 256, 1024),
        sample_integers(256, 128, 768, dtype="u1"),
    )
    row, channels, step, zero = (
        [sample_normal(1024)],
        [sample_normal(64)],
        [f32(0.02)],
        [np.uint8(128)],
    )
    weights, heads = sample_integers(127, 768, 768, dtype="i1") - 64, sample_normal(1, 8, 256, 64)
    boxes = np.sort(f32(random.uniform(0, 56, (1000, 2, 2))), 1).reshape(1000, 4)
    same, halve = {"pads": [1] * 4}, {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    double, tile = (None, [f32([1, 1, 2, 2])]), {"output_height": 7, "output_width": 7}
    for op in ("Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Softplus", "Sin", "Atan", "Round"):
        yield op, make_node(op, x)
    for op in ("Softmax", "LogSoftmax", "Hardmax", "Transpose", "Trilu", "LpNormalization"):
        yield op, make_node(op, x)
    for op in ("ReduceSum", "ReduceMax", "ReduceLogSumExp"):
        for name, axes in (("rows", [1]), ("columns", [0]), ("all", [0, 1])):
            yield f"{op} {name}", make_node(op, x, [axes])
    yield from {
        "Log": make_node("Log", abs(x)),
        "Asin": make_node("Asin", unit),
        "Pow": make_node("Pow", abs(x), y),
        "Add broadcast": make_node("Add", image, sample_normal(64, 1, 1)),
        "Add int8": make_node("Add", small, small[::-1].copy()),
        "Less": make_node("Less", x, y),
        "And": make_node("And", x > 0, y > 0),
        "Where": make_node("Where", x > 0, x, y),
        "Mod int64": make_node("Mod", ids, [7]),
        "Mod float": make_node("Mod", x, y, fmod=1),
        "Cast int32": make_node("Cast", x * 100, to=6),
        "Cast int64": make_node("Cast", x * 100, to=7),
        "Cast float16": make_node("Cast", x, to=10),
        "ArgMax rows": make_node("ArgMax", x, axis=1),
        "ArgMax columns": make_node("ArgMax", x, axis=0),
        "LayerNormalization": make_node("LayerNormalization", x, row, row),
        "InstanceNormalization": make_node("InstanceNormalization", image, channels, channels),
        "GroupNormalization": make_node(
            "GroupNormalization", image, channels, channels, num_groups=8
        ),
        "BatchNormalization": make_node("BatchNormalization", image, *[[abs(channels[0])]] * 4),
        "LRN": make_node("LRN", image, size=5),
        "Transpose heads": make_node("Transpose", heads, perm=[0, 2, 1, 3]),
        "Transpose image": make_node("Transpose", image, perm=[0, 2, 3, 1]),
        "Concat": make_node("Concat", x, y, axis=1),
        "Split": make_node("Split", x, axis=1, outputs=4, num_outputs=4),
        "Slice strided": make_node("Slice", x, [[0]], [[1024]], [[1]], [[2]]),
        "Pad": make_node("Pad", image, [[0, 0, 1, 1] * 2]),
        "Pad reflect": make_node("Pad", image, [[0, 0, 3, 3] * 2], mode="reflect"),
        "Tile": make_node("Tile", sample_normal(64, 100), [[4, 10]]),
        "Expand": make_node("Expand", sample_normal(256, 1), [[256, 1024]]),
        "DepthToSpace": make_node("DepthToSpace", image, blocksize=2),
        "OneHot": make_node("OneHot", sample_integers(1000, 256), [1000], [f32([0, 1])]),
        "Gather rows": make_node("Gather", x, sample_integers(256, 256)),
        "Gather columns": make_node("Gather", x, sample_integers(1024, 512), axis=1),
        "GatherElements": make_node("GatherElements", x, ids, axis=1),
        "GatherND": make_node("GatherND", x, sample_integers(256, 20000, 2)),
        "ScatterElements": make_node("ScatterElements", x, ids, y, axis=1, reduction="add"),
        "ScatterND": make_node("ScatterND", x, random.permutation(256)[:64, None], y[:64]),
        "CumSum": make_node("CumSum", x, [1]),
        "CumSum columns": make_node("CumSum", x, [0]),
        "TopK": make_node("TopK", x, [[10]], outputs=2),
        "TopK all": make_node("TopK", x[:16], [[1024]], outputs=2),
        "NonZero": make_node("NonZero", x > 0),
        "Compress": make_node("Compress", x, y[:, 0] > 0, axis=0),
        "Unique": make_node("Unique", ids[:32], outputs=4),
        "NonMaxSuppression": make_node(
            "NonMaxSuppression", boxes[None], sample_normal(1, 4, 1000), [[100]], [f32([0.5])]
        ),
        "MaxPool": make_node("MaxPool", image, **halve),
        "AveragePool": make_node("AveragePool", image, kernel_shape=[3, 3], **same),
        "GlobalAveragePool": make_node("GlobalAveragePool", sample_normal(1, 2048, 7, 7)),
        "Resize nearest": make_node("Resize", image, *double),
        "Resize linear": make_node("Resize", image, *double, mode="linear"),
        "Resize cubic": make_node("Resize", image, *double, mode="cubic"),
        "GridSample": make_node("GridSample", image, np.tanh(sample_normal(1, 56, 56, 2))),
        "RoiAlign": make_node(
            "RoiAlign", image, boxes[:32], sample_integers(1, 32), opset=16, **tile
        ),
        "MatMul": make_node("MatMul", x, [sample_normal(1024, 256)]),
        "MatMul vector": make_node("MatMul", sample_normal(1, 256), y),
        "MatMul float64": make_node("MatMul", np.float64(x), np.float64(sample_normal(1024, 256))),
        "MatMul deep": make_node("MatMul", x.reshape(16, -1), y.reshape(-1, 16)),
        "Einsum": make_node("Einsum", heads, heads, equation="bhid,bhjd->bhij"),
        "Attention": make_node("Attention", heads, heads, heads, is_causal=1),
        "RotaryEmbedding": make_node(
            "RotaryEmbedding", heads, sample_normal(1, 256, 32), sample_normal(1, 256, 32)
        ),
        "Conv": make_node("Conv", image, [sample_normal(64, 64, 3, 3)], channels, **same),
        "Conv 1d": make_node(
            "Conv", sample_normal(1, 64, 4096), [sample_normal(64, 64, 7)], pads=[3, 3]
        ),
        "Conv few channels": make_node("Conv", image[:, :16], [sample_normal(3, 16, 3, 3)], **same),
        "Conv depthwise": make_node("Conv", image, [sample_normal(64, 1, 3, 3)], group=64, **same),
        "Conv grouped": make_node("Conv", image, [sample_normal(64, 8, 3, 3)], group=8, **same),
        "ConvTranspose": make_node(
            "ConvTranspose", image, [sample_normal(64, 32, 4, 4)], strides=[2, 2]
        ),
        "LSTM": make_recurrent_node("LSTM", 4, 1),
        "LSTM batch": make_recurrent_node("LSTM", 4, 16),
        "GRU": make_recurrent_node("GRU", 3, 1),
        "QuantizeLinear": make_node("QuantizeLinear", x, step, zero),
        "DequantizeLinear": make_node("DequantizeLinear", small, step, zero),
        "DynamicQuantizeLinear": make_node("DynamicQuantizeLinear", x, outputs=3),
        "MatMulInteger": make_node("MatMulInteger", small, [weights], zero),
        "ConvInteger": make_node(
            "ConvInteger",
            np.uint8(abs(image)),
            [sample_integers(99, 64, 64, 3, 3, dtype="u1")],
            **same,
        ),
        "DFT": make_node("DFT", x[..., None], onesided=1),
        "STFT": make_node("STFT", sample_normal(1, 32000, 1), [160], [np.hanning(400).astype(f32)]),
        "Det": make_node("Det", sample_normal(256, 8, 8)),
    }.items()


def measure_seconds(run, feeds, seconds):
    """Return the median of the last third of the calls, since a new thread is slow to get its own
    core.
    """
    times = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        run(feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) * 2 // 3 :])


def has_mismatch(outputs, expected):
    pairs = [(np.float64(a), np.float64(b)) for a, b in zip(outputs, expected, strict=True)]
    return not all(np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b) for a, b in pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--threads", type=int, default=get_thread_count(None))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each engine in each round")
    options = parser.parse_args()
    print("| operator | Tilery µs | ONNX Runtime µs | speedup |\n|---|---|---|---|")
    speedups, failures = [], []
    for name, (model, feeds) in list_cases():
        if not re.search(options.pattern, name):
            continue
        compiled, rounds = ENGINES["tilery"](model, options.threads), []
        for _ in range(options.rounds):
            peer = ENGINES["onnxruntime"](model.SerializeToString(), options.threads)
            expected, peer_seconds = peer(feeds), measure_seconds(peer, feeds, options.seconds)
            del peer
            rounds.append((measure_seconds(compiled, feeds, options.seconds), peer_seconds))
        tilery_seconds, peer_seconds = map(min, zip(*rounds))
        speedups.append(peer_seconds / tilery_seconds)
        failures += [name] * has_mismatch(compiled(feeds), expected)
        print(
            f"| {name} | {tilery_seconds * 1e6:.0f} | {peer_seconds * 1e6:.0f} | "
            f"{speedups[-1]:.2f} |",
            flush=True,
        )
    slow = sum(speedup < 1 for speedup in speedups)
    print(f"\nGeomean {statistics.geometric_mean(speedups):.2f}; {slow} of {len(speedups)} slower.")
    if failures:
        sys.exit(f"The results differ for {', '.join(failures)}.")


if __name__ == "__main__":
    main()
