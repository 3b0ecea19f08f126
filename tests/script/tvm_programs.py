"""Prints and runs programs with Apache TVM, and pickles the results. Run it as a subprocess."""

import pickle
import sys

import numpy as np
import tvm
from tvm import relax, s_tir, tirx
from tvm.relax import op, transform
from tvm.relax.op import nn

random = np.random.default_rng(0)
BATCH = 3


def make_weights(*shape):
    return relax.const(random.uniform(0.1, 1, shape).astype("float32"))


def apply_each(names, *args, within=op):
    return [getattr(within, name)(*args) for name in names.split()]


def reshape(x, shape):
    return op.reshape(relax.BlockBuilder.current().emit(x), shape)


def get_item(source, index=0):
    return relax.TupleGetItem(source, index)


def build_mlp(x):
    hidden = nn.relu(op.linear(x, make_weights(24, 16), make_weights(24)))
    return [nn.softmax(op.matmul(hidden, make_weights(24, 5)) * relax.const(0.1))]


def build_transformer(x):
    normal = nn.layer_norm(x, make_weights(16), make_weights(16), axes=[-1])
    heads = [reshape(op.matmul(normal, make_weights(16, 16)), (-1, 6, 2, 8)) for _ in range(3)]
    q, k, v = (op.permute_dims(head, (0, 2, 1, 3)) for head in heads)
    scores = nn.softmax(op.matmul(q, op.permute_dims(k, (0, 1, 3, 2))) / relax.const(8.0))
    mixed = reshape(op.permute_dims(op.matmul(scores, v), (0, 2, 1, 3)), (-1, 6, 16))
    return [nn.gelu(x + mixed)]


def build_convolutions(x):
    first = nn.conv2d(x, make_weights(8, 4, 3, 3), padding=1, strides=(2, 1))
    normal = nn.batch_norm(first, *(make_weights(8) for _ in range(4)), axis=1, training=False)
    pooled = nn.max_pool2d(nn.relu6(get_item(normal)), (2, 2), (2, 2), ceil_mode=True)
    grouped = nn.conv2d(pooled, make_weights(8, 1, 2, 2), groups=8)
    return [nn.batch_flatten(nn.adaptive_avg_pool2d(grouped, 1)), grouped]


def build_window_ops(x):
    last, line = op.permute_dims(x, (0, 2, 3, 1)), op.reshape(x, (-1, 4, 81))
    return [
        nn.conv2d(
            last, make_weights(3, 3, 4, 2), dilation=2, data_layout="NHWC", kernel_layout="HWIO"
        ),
        nn.conv2d_transpose(x, make_weights(4, 2, 3, 3), strides=2, padding=1, output_padding=1),
        nn.conv1d(line, make_weights(2, 4, 5), padding=(1, 3)),
        nn.conv3d(op.expand_dims(x, 1), make_weights(2, 1, 2, 2, 2)),
        nn.avg_pool2d(x, 3, 2, padding=1),
        nn.avg_pool2d(last, 3, padding=(0, 1, 1, 0), count_include_pad=True, layout="NHWC"),
        nn.max_pool1d(line, 3, 2),
        nn.adaptive_avg_pool2d(x, (2, 4)),
        nn.pad(x, (0, 0, 0, 0, 1, 2, 3, 0), pad_value=1.5),
    ]


def build_unary_ops(x):
    plain = "abs acos asin asinh atan atanh ceil cos cosh erf exp floor negative round sigmoid"
    more = "sign sin sinh square tan tanh trunc isnan isinf isfinite"
    positive = apply_each("log sqrt rsqrt acosh", x + relax.const(2.0))
    return [*apply_each(f"{plain} {more}", x), *positive, op.clip(x, -0.25, 0.5)]


def build_activations(x):
    plain = apply_each("relu relu6 gelu gelu_tanh silu selu softplus log_softmax", x, within=nn)
    return [
        *plain,
        nn.leakyrelu(x, 0.2),
        nn.prelu(x, make_weights(7)),
        get_item(nn.dropout(x, 0.0)),
    ]


def build_binary_ops(x, y):
    names = "add subtract multiply divide maximum minimum floor_divide log_add_exp"
    tests = apply_each("equal not_equal less less_equal greater greater_equal", x, y)
    logic = apply_each("logical_and logical_or logical_xor", tests[1], tests[2])
    others = op.power(op.abs(x), y), op.where(op.logical_not(tests[2]), x, y)
    return [*apply_each(names, x, y), *tests, *logic, *others]


def build_integer_ops(x):
    values = op.astype(x * relax.const(100.0), "int32")
    three = relax.const(3, "int32")
    names = "floor_divide floor_mod bitwise_and bitwise_or bitwise_xor left_shift right_shift"
    return [
        *apply_each(f"{names} divide", values, three),
        op.bitwise_not(values),
        op.sum(values, 1),
    ]


def build_reductions(x):
    axes = apply_each("sum prod max min mean variance std argmax argmin", x, 1)
    return [*axes, op.sum(x), op.mean(x, (0, 2), keepdims=True), op.max(x, -1, keepdims=True)]


def build_norms(x):
    pair = make_weights(4), make_weights(4)
    return [
        nn.rms_norm(x, make_weights(6)),
        nn.layer_norm(x, make_weights(5, 6), make_weights(5, 6), axes=[2, 3], epsilon=1e-3),
        nn.group_norm(x, *pair, num_groups=2, channel_axis=1, axes=[2, 3]),
        nn.instance_norm(x, *pair, channel_axis=1, axes=[2, 3]),
        nn.softmax(x, 1),
    ]


def build_attention(q, k, v):
    causal = nn.attention(q, k, v, scale=tirx.FloatImm("float32", 0.3), causal_mask="TopLeft")
    return [nn.attention(q, k, v), causal]


def build_shape_ops(x):
    halves = op.split(x, 2, axis=2)
    return [
        op.concat([get_item(halves, 1), x], axis=2),
        op.stack([x, x], axis=1),
        get_item(op.split(x, [1, 3], axis=1), 1),
        op.squeeze(op.expand_dims(op.flatten(x), [0, 2]), 0),
        op.strided_slice(x, [1, 2], [3, 1], [0, 6], [-2, 2]),
        op.flip(x, 1),
        op.tile(x, [2, 1]),
        op.repeat(x, 2, axis=1),
        op.tril(x, 1),
        op.triu(x),
        op.einsum([x, x], "bij,bkj->bik"),
    ]


def build_creation_ops(x):
    size = x.ty.shape[0]
    return [
        op.broadcast_to(x, (2, size, 7)),
        op.zeros((size, 2), "int32"),
        op.ones_like(x) + op.full((size, 1), relax.const(2.5)) + op.full_like(x, relax.const(1.0)),
        op.arange(0, size * 2, 2, "int64"),
        op.reshape(x, (7, size)),
        op.eye(4, 5, 1),
        op.take(x, relax.const([[6, 0], [2, 2]], "int64"), axis=1),
        op.outer(op.sum(x, 0), make_weights(3)),
        op.one_hot(op.argmax(x, 1), relax.prim_value(1.0), relax.prim_value(0.0), 7),
    ]


def build_miscellaneous_ops(x):
    line, size = op.sum(x, 0), x.ty.shape[0]
    grids = op.meshgrid([line, make_weights(2)])
    return [
        *(get_item(grids, 0), get_item(grids, 1)),
        *(op.collapse_sum_to(x, (size, 1)), op.collapse_sum_like(x, line)),
        op.bucketize(x, relax.const([-0.5, 0.0, 0.5])),
        nn.cross_entropy_with_logits(x, op.abs(x)),
    ]


def build_scans(x):
    indices = relax.const([[2, 0, 1]], "int64")
    return [
        op.cumsum(x, 1),
        op.cumprod(x, 1, exclusive=True),
        op.scatter_elements(x, indices, make_weights(1, 3), axis=1, reduction="add"),
        op.scatter_nd(x, relax.const([[1], [0]], "int64"), make_weights(2, 6)),
        op.gather_elements(x, indices, axis=1),
        op.gather_nd(x, relax.const([[1, 2], [0, 5]], "int64")),
        op.index_tensor(x, [relax.const([1, 0, 1], "int64")]),
        op.index_put(
            x, [relax.const([1, 0], "int64"), relax.const([2, 2], "int64")], make_weights(2)
        ),
    ]


def build_image_ops(x):
    return [
        op.image.resize2d(x, (7, 9)),
        op.image.resize2d(
            x, (3, 8), method="nearest_neighbor", coordinate_transformation_mode="asymmetric"
        ),
        op.image.resize2d(x, (6, 6), method="cubic"),
        *(nn.pad(x, (0, 0, 0, 0, 1, 2, 2, 0), mode) for mode in ("reflect", "replicate")),
    ]


def build_divergent_ops(x):
    """Build the operators whose semantics in TVM differ from those in ONNX or PyTorch."""
    pixels = op.astype(op.abs(x) * relax.const(200.0), "uint8")
    grid = relax.const(random.uniform(-1, 1, (BATCH, 2, 3, 4)).astype("float32"))
    nearest = {"method": "nearest_neighbor", "rounding_method": "floor"}
    return [
        op.clip(x, 0.5, -0.5),
        op.reshape(x, (-1, 0, 35)),
        op.squeeze(op.expand_dims(x, 1), [1, 2]),
        op.take(x, relax.prim_value(1), axis=1),
        op.image.resize2d(x, (15, 21), coordinate_transformation_mode="asymmetric", **nearest),
        op.image.resize2d(pixels, (8, 3)),
        op.image.resize3d(op.expand_dims(x, 1), (3, 7, 4), method="nearest_neighbor"),
        *([op.image.grid_sample(x, grid)] if isinstance(x.ty.shape[0], tirx.IntImm) else []),
    ]


def build_graph_only_ops(x):
    """Build the operators that TVM legalizes to runtime calls, or to out-of-bounds loads."""
    return [
        get_item(op.median(x, 1), 0),
        get_item(op.median(x, 1), 1),
        op.sort(x),
        op.slice_scatter(x, op.strided_slice(x, [1], [3], [6]), 0, 6, 2, axis=1),
        op.argsort(x, 0, True),
        get_item(op.topk(x, 2), 1),
    ]


#: Each model, with the shapes of its inputs after the batch size.
MODELS = {
    build_mlp: [(16,)],
    build_transformer: [(6, 16)],
    build_convolutions: [(4, 9, 9)],
    build_window_ops: [(4, 9, 9)],
    build_unary_ops: [(7,)],
    build_activations: [(7,)],
    build_binary_ops: [(7,), (1,)],
    build_integer_ops: [(7,)],
    build_reductions: [(4, 5)],
    build_norms: [(4, 5, 6)],
    build_attention: [(5, 2, 8)] * 3,
    build_shape_ops: [(4, 6)],
    build_creation_ops: [(7,)],
    build_miscellaneous_ops: [(6,)],
    build_scans: [(6,)],
    build_image_ops: [(2, 4, 5)],
    build_divergent_ops: [(2, 5, 7)],
    build_graph_only_ops: [(6,)],
}


#: Scripts that TVM first parses. Each has a `main` that takes one tensor of shape (n, 8).
SCRIPTS = {
    "control": """
@I.ir_module
class Module:
    @R.function(private=True)
    def scaled(x: R.Tensor(("m", 8), "float32"), by: R.Tensor((), "float32")):
        return (x * by, R.shape_of(x))

    @R.function
    def main(x: R.Tensor(("n", 8), "float32")):
        n, rows, columns = T.int64(), T.int64(), T.int64()
        if R.sum(x) > R.const(0.0):
            y = Module.scaled(x, R.const(2.0))[0]
        else:
            y = R.exp(x)
        flat = R.match_cast(R.reshape(y, (n * 2, 4)), R.Tensor((rows, columns), "float32"))
        return (R.permute_dims(flat), R.ones((rows + 1,), "float32"))
""",
    "kernels": """
@I.ir_module
class Module:
    @T.prim_func(s_tir=True)
    def running(a: T.handle, b: T.handle):
        n = T.int64()
        A, B = T.match_buffer(a, (n, 8)), T.match_buffer(b, (n, 8))
        for i in T.parallel(n):
            with T.sblock("row"):
                v = T.axis.spatial(n, i)
                row = T.match_buffer(A[v, 0:8], (8,), offset_factor=1)
                for j in T.serial(1, 8):
                    B[v, j] = T.if_then_else(row[j] > row[j - 1], T.exp(row[j]), T.fabs(row[0]))
                B[v, 0] = T.Cast("float32", T.truncmod(T.Cast("int32", row[3] * 50.0), 7))

    @T.prim_func
    def halving(a: T.handle, b: T.handle):
        n = T.int64()
        A, B = T.match_buffer(a, (n, 8)), T.match_buffer(b, (n,), "int32")
        for i in range(n):
            value: T.float32 = T.float32(100)
            steps: T.int32 = 0
            for j in range(0, 8, 2):
                value = value + A[i, j] * 20.0
            while value > 1.0:
                value = value / 2.0
                steps = steps + 1
            twice: T.let = steps << 1
            if twice > 12 and i % 2 == 0:
                B[i] = twice | 1
            else:
                B[i] = -twice

    @T.prim_func
    def vectors(a: T.handle, b: T.handle):
        n = T.int64()
        A, B = T.match_buffer(a, (n, 8)), T.match_buffer(b, (n, 8))
        flat = T.decl_buffer((n * 8,), data=A.data)
        for i, j in T.grid(n, 2):
            B[i, T.ramp(j * 4, 1, 4)] = A[i, T.ramp(0, 1, 4)] * T.broadcast(flat[i * 8 + j], 4)
        bits = A.view("int32")
        for i in range(n):
            some = T.meta_var(T.ramp(0, 1, 4) < T.broadcast(T.Cast("int32", i), 4))
            first = T.meta_var(T.masked_load("float32x4", A, i, T.ramp(0, 1, 4), some))
            B[i, T.ramp(0, 2, 4)] = T.Shuffle([B[i, T.ramp(1, 2, 4)]], [3, 2, 1, 0])
            T.masked_store(B, first, i, T.ramp(4, 1, 4), some)
            B[i, 1] = T.hypot(A[i, 0], A[i, 1]) + T.Cast("float32", bits[i, 0] & 7)
            B[i, 3] = T.round(T.Cast("float32", i) + 0.5)

    @R.function
    def main(x: R.Tensor(("n", 8), "float32")):
        n = T.int64()
        y = R.call_tir(Module.running, (x,), R.Tensor((n, 8), "float32"))
        z = R.call_tir(Module.halving, (y,), R.Tensor((n,), "int32"))
        return (y, z, R.call_tir(Module.vectors, (y,), R.Tensor((n, 8), "float32")))
""",
}


def build_module(model, batch):
    params = [relax.Var("x", relax.TensorType((batch, *s), "float32")) for s in MODELS[model]]
    builder = relax.BlockBuilder()
    with builder.function("main", params):
        with builder.dataflow():
            result = builder.emit_output(relax.Tuple(model(*params)))
        builder.emit_func_output(result)
    return builder.get()


def tile_loops(schedule, block):
    *_, m, n, k = schedule.get_loops(block)
    outer, inner = schedule.split(n, [None, 4])
    schedule.reorder(outer, k, inner)
    schedule.parallel(m)
    schedule.vectorize(inner)
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), outer)
    schedule.decompose_reduction(block, k)


def fuse_loops(schedule, block):
    *spatial, k = schedule.get_loops(block)
    outer, _ = schedule.split(schedule.fuse(*spatial), [None, 7])
    schedule.annotate(outer, "pragma_auto_unroll_max_step", 16)
    schedule.compute_at(schedule.cache_read(block, 1, "global"), outer)
    schedule.unroll(schedule.split(k, [None, 2])[1])


def factor_loops(schedule, block):
    schedule.rfactor(schedule.split(schedule.get_loops(block)[-1], [None, 4])[1], 0)


def apply_schedule(module, recipe):
    schedule = s_tir.Schedule(module)
    for name in (item.name_hint for item in module.get_global_vars()):
        if name.startswith("matmul") and module[name].params[1].shape[0] == 16:
            recipe(schedule, schedule.get_sblock("matmul", name))
    return schedule.mod


def run_module(module, inputs):
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return [item.numpy() for item in machine["main"](*map(tvm.runtime.tensor, inputs))]


def generate_programs():
    for name, text in SCRIPTS.items():
        dialects = {"I": tvm.script.ir, "R": tvm.script.relax, "T": tvm.script.tirx}
        module = tvm.script.from_source(text, dialects)
        inputs = [random.uniform(-1, 1, (BATCH, 8)).astype("float32")]
        outputs = run_module(module, inputs)
        yield f"{name}-as-written", text, inputs, outputs
        yield f"{name}-printed", module.script(), inputs, outputs
    for model, shapes in MODELS.items():
        inputs = [random.uniform(-1, 1, (BATCH, *shape)).astype("float32") for shape in shapes]
        for sizes, batch in (("static", BATCH), ("symbolic", tirx.Var("n", "int64"))):
            stages = {"graph": build_module(model, batch)}
            plain = transform.DecomposeOpsForInference()(stages["graph"])
            stages["legalized"] = transform.LegalizeOps()(plain)
            patterns = transform.AnnotateTIROpPattern()(stages["legalized"])
            stages["grouped"] = transform.FuseOps()(patterns)
            stages["fused"] = transform.FuseTIR()(stages["grouped"])
            if model in (build_mlp, build_transformer):
                for recipe in (tile_loops, fuse_loops, factor_loops):
                    stages[recipe.__name__] = apply_schedule(stages["legalized"], recipe)
            outputs = run_module(stages["legalized"], inputs)
            for stage, module in list(stages.items())[
                : 1 if model is build_graph_only_ops else None
            ]:
                yield (
                    f"{model.__name__}-{sizes}-{stage}",
                    module.script(show_meta=True),
                    inputs,
                    outputs,
                )


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as file:
        pickle.dump(list(generate_programs()), file)
