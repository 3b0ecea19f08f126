"""A generator of random programs that are syntactically well formed, but not meaningful."""

import random
import struct

import numpy as np
import pytest

from tilery import graph, ir, tensor
from tilery.base import BOOL, HANDLE, INT32, INT64, DType, IRError
from tilery.ir import Var, const
from tilery.ir.expr import TYPED_BY_OPERANDS
from tilery.tensor import Buffer, Range, Region
from tilery.tensor.tiles import tile_call

NAMES = ["x", "x", "x_1", "", "for", "None", "T", "R", "cls", "Module", "range", "_", "__a", "1st"]
NAMES += ["a.b", 'say "hi"', "it's", "é", "ﬁ", "a\nb", "{}", "\\", "metadata", "main", "n"]
DTYPES = ["bool", "int8", "uint8", "int32", "int64", "int64", "uint64"]
DTYPES = [*map(DType, [*DTYPES, "float16", "bfloat16", "float32", "float64"])]
FLOATS = [0.0, -0.0, 1.0, 0.1, float("nan"), float("inf"), -float("inf"), 5e-324, 1 + 2**-52]


class ProgramGenerator(random.Random):
    def make_tuple(self, make, max_count=3, min_count=0):
        return tuple(make() for _ in range(self.randint(min_count, max_count)))

    def make_optional(self, make):
        return make() if self.random() < 0.3 else None

    def make_name(self):
        return self.choice(NAMES)

    def make_constant(self, dtype):
        if not dtype.is_float:
            return const(self.choice([0, 0, 1, 1, -1, 7, *dtype.limits]), dtype)
        bits = struct.unpack("d", self.randbytes(8))[0]
        return const(self.choice([*FLOATS, bits, self.uniform(-9, 9)]), dtype)

    def make_attrs(self):
        def make_value():
            plain = [1, True, None, -2.5, float("nan"), self.make_name(), b"\0", np.arange(20)]
            constant = self.make_constant(self.choice(DTYPES))
            return self.choice([*plain, constant, (1, (constant, "a")), {"k": constant}])

        return dict(self.make_tuple(lambda: (self.make_name(), make_value()), 2))

    def make_module(self):
        names = self.sample(sorted(set(NAMES)), 4)
        self.kernels, self.shared = names[:2], Var(self.make_name())
        functions = {name: self.make_prim_func() for name in self.kernels}
        self.callees = {}
        for name in names[2:]:
            self.callees[name] = self.make_graph_function()
        return ir.IRModule(functions | self.callees, self.make_attrs())

    def make_prim_func(self):
        scalars = self.make_tuple(lambda: Var(self.make_name(), self.choice([*DTYPES, HANDLE])))
        self.scope = [self.shared, Var(self.make_name(), self.choice([INT32, INT64])), *scalars]
        first = Buffer(self.make_name(), tuple(self.scope[:2]), DType("float32"))
        params = [first, *scalars, *self.make_tuple(self.make_buffer)]
        self.shuffle(params)
        self.scope += params
        return tensor.PrimFunc(tuple(params), self.make_body(3, False), self.make_attrs())

    def make_size(self):
        sizes = [x for x in self.scope if isinstance(x, Var) and x.dtype in (INT32, INT64)]
        var = self.choice(sizes)
        return self.choice([const(self.randint(0, 9)), var, var * 2 + 1, ir.maximum(var, 3)])

    def make_buffer(self):
        shape = self.make_tuple(self.make_size)
        strides = self.make_optional(lambda: tuple(self.make_size() for _ in shape))
        layout = self.make_optional(
            lambda: tensor.Packed(self.make_name(), 1, 16, self.make_size())
        )
        scope = self.choice(["global", "local", "static"])
        return Buffer(self.make_name(), shape, self.choice(DTYPES), scope, strides, layout)

    def pick_symbol(self, kind):
        return self.choice([x for x in self.scope if isinstance(x, kind)])

    def make_index(self, depth=1):
        return self.make_typed_expr(self.choice([INT32, INT64, INT64]), depth)

    def make_load(self, depth=1):
        buffer = self.pick_symbol(Buffer)
        indices = [self.make_index(depth) for _ in buffer.shape]
        if not indices or self.random() < 0.8:
            return buffer[tuple(indices)]
        indices[-1] = ir.ramp(indices[-1], self.make_index(0), 4)
        return tensor.Load(buffer, tuple(indices), self.make_optional(lambda: indices[-1] < 9))

    def make_region(self, packed=True):
        buffer = self.choice(
            [x for x in self.scope if isinstance(x, Buffer) and (packed or not x.layout)]
        )
        ranges = tuple(Range(self.make_index(), self.make_index()) for _ in buffer.shape)
        return self.choice([buffer.as_region(), Region(buffer, ranges)])

    def make_typed_expr(self, dtype, depth=2):
        expr = self.make_expr(dtype, depth)
        if expr.dtype.lanes > 1:
            expr = ir.intrinsic("vector_reduce", expr.dtype.scalar, "add", expr)
        return expr if expr.dtype is dtype else ir.Prim("cast", (expr,), dtype)

    def make_expr(self, dtype, depth):
        kind = self.randrange(10 if depth else 3)
        if kind < 3:
            return self.pick_symbol(Var) if kind == 0 else self.make_constant(dtype)
        if kind == 3:
            return self.make_load(depth - 1)
        if kind == 4:
            return self.make_intrinsic(dtype, depth - 1)
        likely = list(TYPED_BY_OPERANDS)[: self.choice([8, 20, None])]
        op = self.choice([*likely, "and", "or", "not"])
        lanes = self.choice([1, 1, 1, 4])
        args = [ir.broadcast(self.make_typed_expr(dtype, depth - 1), lanes) for _ in range(3)]
        try:
            return ir.apply(op, *args[: TYPED_BY_OPERANDS[op]])
        except IRError:
            return args[0]

    def make_intrinsic(self, dtype, depth):
        value, address = self.make_typed_expr(dtype, depth), self.make_load(0).address()
        vector = ir.broadcast(value, 4)
        op = self.choice([*ir.expr.TYPED_BY_CALLER])
        return self.choice(
            [
                ir.intrinsic(op, dtype, *self.sample([value, address, self.make_name(), 3], 2)),
                ir.intrinsic("shuffle", dtype.with_lanes(2), vector, vector, 0, 5),
                ir.intrinsic("atomic_add", dtype, address, value),
                ir.intrinsic("call_extern", dtype, self.make_name(), value, self.make_name()),
                ir.checked(
                    value, self.make_typed_expr(BOOL, depth), self.make_name(), self.make_index(0)
                ),
                ir.reinterpret(value, "uint8"),
            ]
        )

    def define_symbol(self, symbol):
        self.scope.append(symbol)
        return symbol

    def make_body(self, depth, in_loop, *symbols):
        outer, self.scope = self.scope, [*self.scope, *symbols]
        body = self.make_tuple(lambda: self.make_statement(depth, in_loop))
        self.scope = outer
        return body

    def make_statement(self, depth, in_loop):
        match self.randrange(14 if depth else 9):
            case 0 | 1:
                element = self.make_load()
                return tensor.store(element, self.make_typed_expr(element.dtype.scalar, 3))
            case 2:
                value = self.make_expr(self.choice(DTYPES), 2)
                return tensor.Bind(self.define_symbol(Var(self.make_name(), value.dtype)), value)
            case 3:
                address, buffer = (
                    self.make_optional(lambda: self.make_load().address()),
                    self.make_buffer(),
                )
                self.define_symbol(buffer)
                return tensor.Alloc(buffer) if address is None else tensor.Declare(buffer, address)
            case 4:
                return tensor.Assert(
                    self.make_typed_expr(BOOL),
                    self.make_name(),
                    self.make_tuple(lambda: self.make_typed_expr(INT64)),
                )
            case 5:
                kinds = ["return", "break", "continue"][: 3 if in_loop else 1]
                kind = self.choice(kinds)
                return tensor.Jump(
                    kind, self.make_optional(self.make_index) if kind == "return" else None
                )
            case 6:
                return tensor.Evaluate(self.make_expr(self.choice(DTYPES), 2))
            case 7:
                args = self.make_tuple(lambda: self.choice([self.make_region, self.make_index])())
                return tensor.Invoke(self.choice([*self.kernels, "outside"]), args)
            case 8:
                region, scope = self.make_region(packed=False), self.choice(["thread", "warp"])
                value = self.make_typed_expr(self.choice(DTYPES))
                return tile_call(
                    "fill",
                    region,
                    value,
                    scope=scope,
                    dispatch=self.make_optional(self.make_name) or None,
                )
            case 9:
                return tensor.If(
                    self.make_typed_expr(BOOL), *(self.make_body(depth - 1, in_loop) for _ in "ab")
                )
            case 10:
                return tensor.While(self.make_typed_expr(BOOL), self.make_body(depth - 1, True))
            case 11:
                return self.make_block(depth, in_loop)
        var, inner = Var(self.make_name(), self.choice([INT32, INT64])), Var(self.make_name())
        if self.random() < 0.5:
            body = self.make_body(depth - 1, True, var, inner)
            return tensor.nest([var, inner], [self.make_size(), self.choice([3, var])], body)[0]
        kind = self.choice(tensor.stmt.LOOP_KINDS)
        thread = "threadIdx.x" if kind == "thread_binding" else None
        bounds = self.make_index(), self.make_index()
        return tensor.For(
            var, *bounds, self.make_body(depth - 1, True, var), kind, thread, self.make_attrs()
        )

    def make_block(self, depth, in_loop):
        def make_axis():
            var = Var(self.make_name(), self.choice([INT32, INT64]))
            kind = self.choice(["spatial", "reduce", "scan", "opaque"])
            return tensor.Axis(var, kind, self.make_index(0), self.make_size(), self.make_index())

        axes = self.make_tuple(make_axis)
        body, init = (self.make_body(depth - 1, in_loop, *(a.var for a in axes)) for _ in "ab")
        regions = [self.make_optional(lambda: self.make_tuple(self.make_region)) for _ in "ab"]
        where = self.make_optional(lambda: self.make_typed_expr(BOOL))
        return tensor.Block(self.make_name(), axes, body, init, where, *regions, self.make_attrs())

    def make_array(self, dtype):
        shape = self.make_tuple(lambda: self.randint(0, 4))
        count = int(np.prod(shape))
        if self.random() < 0.3 and dtype is not BOOL:
            return np.frombuffer(self.randbytes(count * dtype.itemsize), dtype.numpy).reshape(shape)
        values = [self.make_constant(dtype).value for _ in range(count)]
        return np.array(values, dtype.numpy).reshape(shape).T

    def make_graph_function(self):
        size = Var(self.make_name())
        shapes = [(self.shared, size), (size * 2, 3), ()]
        params = [graph.parameter(self.make_name(), shape, "float32") for shape in shapes]
        params.append(graph.Value(self.make_name(), graph.ScalarType(BOOL)))
        builder = graph.Builder()
        return builder.function(
            params, self.emit_operations(builder, params, params, 2), **self.make_attrs()
        )

    def emit_operations(self, builder, params, values, depth):
        values = list(values)
        for _ in range(self.randint(0, 6)):
            value = self.make_operation(builder, params, values, depth)
            values.append(builder.emit(value, graph.get_type(value), self.make_name()))
        return self.choice([values[-1], graph.TupleValue(tuple(self.sample(values, 2)))])

    def make_operation(self, builder, params, values, depth):
        x, size = params[0], params[0].type.shape[1]
        match self.randrange(11 if depth else 9):
            case 0:
                return graph.Constant(self.make_array(self.choice(DTYPES)))
            case 1:
                return graph.TupleValue(
                    self.make_tuple(lambda: self.choice([*values, size, const(1)]))
                )
            case 2:
                return builder.call("nn.leakyrelu", x, alpha=self.choice(FLOATS))
            case 3:
                return builder.call("reshape", x, shape=(size, 1, self.shared))
            case 4:
                return builder.unpack_tuple(
                    builder.call("split", params[1], indices_or_sections=3, axis=1)
                )[1]
            case 5:
                kind = self.choice([x.type, graph.TupleType((x.type,))])
                args = x, size + 1, graph.ShapeValue((size,))
                return builder.emit(graph.CallKernel(self.choice(self.kernels), args), kind)
            case 6:
                kind = graph.TensorType((Var(self.make_name()), size), x.type.dtype)
                return builder.emit(graph.MatchCast(x), kind)
            case 7:
                return graph.ShapeValue(builder.read_sizes(graph.constant([1, 2], "int64")))
            case 8:
                return self.choice([self.make_constant(self.choice(DTYPES)), size < 3])
            case 9:
                state = (
                    graph.parameter(self.make_name(), (), "bool"),
                    graph.Value(self.make_name(), x.type),
                )

                def emit_iteration():
                    self.emit_operations(builder, params, [*values, *state], depth - 1)
                    return graph.TupleValue((state[0], builder.call("exp", state[1]), x))

                loop = graph.Loop(
                    (graph.constant(True), x), state, builder.build_nested(emit_iteration)
                )
                return builder.emit(loop, graph.builder.infer_loop_type(loop))

        def emit_arm():
            self.emit_operations(builder, params, values, depth - 1)
            return self.choice([x, params[1], builder.call("exp", x)])

        return builder.emit_branch(
            self.choice([params[3], size > 2, const(True, BOOL)]), emit_arm, emit_arm
        )


@pytest.fixture(scope="session")
def random_module():
    return lambda seed: ProgramGenerator(seed).make_module()
