"""Replacing a graph's operators by calls of fused tensor functions."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Unpack

from tilery.arith import product, simplify_size
from tilery.graph import (
    Binding,
    Builder,
    Call,
    CallKernel,
    Constant,
    Function,
    GetItem,
    Operand,
    Sequence,
    ShapeType,
    TensorType,
    TupleType,
    TupleValue,
    Value,
    collect_used_values,
    expand_call,
    get_tensor_type,
)
from tilery.ir import (
    Expr,
    IRModule,
    Node,
    Var,
    compute_fingerprint,
    const,
    escape_braces,
    find,
    map_fields,
    substitute,
    walk,
)
from tilery.lower.backend import get_backend
from tilery.lower.choices import Choices, Decision
from tilery.lower.context import CompileContext
from tilery.lower.fusion import fuse_stages
from tilery.lower.kernels import Attention, Contraction, Kernel, KernelOrigin, get_output_buffers
from tilery.lower.lift import lift_to_stages
from tilery.lower.nest.analysis import collect_loads
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, RowwiseKernel
from tilery.passes.offsets import parameterize_offsets
from tilery.passes.size_variables import SizeNames
from tilery.passes.state import strip_initial_copy
from tilery.tensor import Axis, Bind, Buffer, For, FunctionAttrs, Packed, PrimFunc
from tilery.tensor.binding import solve_sizes
from tilery.tensor.compute import Program, Stage, Tensor, Trace, materialize, require

#: The operators that are omitted from a kernel's name, unless it has no others.
_VIEWS = ("reshape", "permute_dims", "strided_slice", "split", "expand_dims", "squeeze", "astype")


@dataclass(frozen=True)
class KernelCall:
    """The cost of one call of a kernel. `key` is the same for kernels that are tuned as one."""

    kernel: str
    fused: tuple[str, ...] = ()
    flops: Expr = field(default_factory=lambda: const(0))
    bytes: Expr = field(default_factory=lambda: const(0))
    key: str = ""
    decisions: list[Decision] = field(default_factory=list)
    origin: KernelOrigin = field(default_factory=KernelOrigin)


class KernelBuilder:
    """The builder of a module's kernels, which lowers each distinct kernel once."""

    def __init__(self, module: IRModule, context: CompileContext) -> None:
        self.module, self.context = module, context
        self.backend = get_backend(context.target.kind)
        self.functions: dict[str, PrimFunc] = {}
        self.calls: dict[CallKernel, KernelCall] = {}
        self.choices: dict[str, Choices] = {}
        #: By key, a kernel before `prepare_kernel`, and its run-time inputs.
        self.sources: dict[str, tuple[Kernel, list[Buffer]]] = {}
        #: Each constant is one buffer in all functions, so that it is packed and stored once.
        self.constant_buffers: dict[Constant, Buffer] = {}
        self.constant_operands: dict[Buffer, Constant] = {}
        #: By name, the strategies that were considered for each of `functions`.
        self.decisions: dict[str, list[Decision]] = {}
        self.has_state = False
        self.sizes = SizeNames()
        self._names: dict[str, str] = {}
        self._suffixes: dict[str, Iterator[int]] = defaultdict(itertools.count)
        #: A prepared kernel, and the symbols of its source.
        self._prepared: dict[Hashable, tuple[Kernel, list[Node]]] = {}
        self._lifted: dict[str, list[Stage] | None] = {}

    def lower_function(self, graph: Function) -> Function:
        builder, self.has_state = Builder(), bool(graph.state)
        labels = {param: f"input {param.name!r}" for param in graph.params}
        result = self._lower_sequence(graph.body, builder, labels)
        return graph.replace(body=builder.build_sequence(result))

    def extract_kernel(self, key: str, overrides: Mapping[str, Any]) -> IRModule:
        """Return a module of the kernel `key` with `overrides`, and a "main" that calls it."""
        (kernel, inputs), original = self.sources[key], self.context
        context = CompileContext(original.target, original.policy, {key: overrides})
        run = _FusionRegion(KernelBuilder(IRModule({}), context), Builder(), {})
        used = find(kernel, Buffer)
        run.constants |= {b: original.constants[b] for b in used if b in original.constants}
        params = [Value(b.name, TensorType(b.shape, b.dtype)) for b in inputs]
        run.operands.update(zip(inputs, params))
        run.emit_kernel_call(kernel, {})
        sizes = Value("sizes", ShapeType(tuple(_collect_free_sizes(kernel))))
        results = TupleValue(tuple(run.operands[buffer] for buffer in get_output_buffers(kernel)))
        main = run.builder.function([sizes, *params], results)
        return IRModule(run.kernels.functions | {"main": main})

    def _lower_sequence(
        self, body: Sequence, builder: Builder, labels: dict[Value, str]
    ) -> Operand:
        """Fuse each run of consecutive bindings that can all be traced to stages."""
        uses = Counter(collect_used_values(body))
        stageable: set[Value] = set()

        def has_stages(binding: Binding) -> bool:
            operation = binding.operation
            if isinstance(operation, GetItem) and operation.source in stageable:
                return True
            if isinstance(operation, Call) or self.lift_callee(operation):
                stageable.add(binding.value)
                return True
            stageable.clear()
            return False

        def lower_nested(item: Node) -> Node:
            if isinstance(item, Sequence):
                return builder.build_nested(partial(self._lower_sequence, item, builder, labels))
            return item

        for fusable, group in itertools.groupby(body.iterate_bindings(), has_stages):
            bindings = tuple(group)
            if fusable:
                inner_uses = Counter(collect_used_values(bindings))
                results = {b.value for b in bindings if uses[b.value] > inner_uses[b.value]}
                _FusionRegion(self, builder, labels).emit_kernels(bindings, results)
            else:
                for binding in bindings:
                    builder.add_binding(
                        Binding(binding.value, map_fields(binding.operation, lower_nested))
                    )
        return body.result

    def lift_callee(self, operation: object) -> list[Stage] | None:
        """Return the stages of a user's kernel, if it only reads arguments and writes results."""
        if not isinstance(operation, CallKernel):
            return None
        if operation.callee not in self._lifted:
            callee = self.module[operation.callee]
            is_scheduled = callee.attrs.get("tirx.is_scheduled") or callee.attrs.get("takes_sizes")
            stages = None if is_scheduled else lift_to_stages(callee)
            buffers = [param for param in callee.params if isinstance(param, Buffer)]
            count = len(_get_tensor_arguments(operation))
            written = {stage.buffer for stage in stages or ()}
            sizes = find(buffers, Var)
            is_pure = written.isdisjoint(buffers[:count]) and written.issuperset(buffers[count:])
            is_pure &= all(p in sizes for p in callee.params if isinstance(p, Var))
            is_pure &= all(buffer.strides is None for buffer in buffers)
            is_pure &= not any(stage.buffer in find(stage.value, Buffer) for stage in stages or ())
            self._lifted[operation.callee] = stages if is_pure else None
        return self._lifted[operation.callee]

    def prepare_kernel(self, kernel: Kernel, key: str, choices: Choices) -> Kernel:
        """Return the backend's form of `kernel`, whose structural hash is `key`.

        Attention has no weights, so layers that also have equal scalars share one preparation.
        """
        if not isinstance(kernel, Attention):
            return self.backend.prepare_kernel(kernel, self.context, choices)
        symbols, constants = [x for x in walk(kernel) if x.is_symbol], self.context.constants
        buffers = [x for x in symbols if isinstance(x, Buffer) and x in constants]
        identity = key, *(x if x.shape else compute_fingerprint(constants[x]) for x in buffers)
        if identity not in self._prepared:
            prepared = self.backend.prepare_kernel(kernel, self.context, choices)
            self._prepared[identity] = prepared, symbols
            return prepared
        prepared, old_symbols = self._prepared[identity]
        return substitute(prepared, dict(zip(old_symbols, symbols)))

    def add_kernel(
        self,
        kernel: Kernel,
        params: list[Buffer | Var],
        choices: Choices,
        hint: str,
        **attrs: Unpack[FunctionAttrs],
    ) -> str:
        identity = compute_fingerprint((params, kernel, attrs))
        if identity not in self._names:
            base = re.sub(r"\W", "_", hint, flags=re.ASCII)[:60]
            names = (f"{base}{suffix or ''}" for suffix in self._suffixes[base])
            taken = (self.functions, self.module.functions)
            name = next(n for n in names if not any(n in functions for functions in taken))
            choices = replace(choices, decisions=self.decisions.setdefault(name, []))
            body = self.backend.lower_kernel(kernel, self.context, choices)
            all_attrs: FunctionAttrs = {"private": True, "takes_sizes": True, **attrs}
            self.functions[name] = PrimFunc(tuple(params), body, all_attrs)
            self._names[identity] = name
        return self._names[identity]


class _FusionRegion:
    """A run of bindings, which is traced to stages and emitted as the kernels that they fuse to."""

    def __init__(self, kernels: KernelBuilder, builder: Builder, labels: dict[Value, str]) -> None:
        self.kernels, self.builder, self.labels = kernels, builder, labels
        self.constants = kernels.context.constants
        self.trace = Trace()
        self.buffers: dict[Operand, tuple[Buffer, ...]] = {}
        self.operands: dict[Buffer, Operand] = {}
        #: For the buffer of each stage: its operator, and the buffers that the stage reads.
        self.origins: dict[Buffer, tuple[Binding, str, list[Buffer]]] = {}
        #: The original of each buffer with a new layout, and the buffers that are computed.
        self.originals: dict[Buffer, Buffer] = {}
        self.computed: set[Buffer] = set()
        self.emitted_bindings: set[Binding] = set()

    def get_tensor(self, operand: Operand) -> Tensor:
        if operand not in self.buffers:
            name, operand_type = getattr(operand, "name", "constant"), get_tensor_type(operand)
            buffer = Buffer(name, operand_type.shape, operand_type.dtype)
            if isinstance(operand, Constant):
                buffer = self.kernels.constant_buffers.setdefault(operand, buffer)
                self.constants[buffer] = operand.data
            self.buffers[operand], self.operands[buffer] = (buffer,), operand
        name = getattr(operand, "name", "a constant")
        label = self.labels.get(operand, repr(name)) if isinstance(operand, Value) else name
        return Tensor.from_buffer(self.buffers[operand][0], label)

    def get_argument(self, operand: Operand) -> Tensor:
        """Inline a round scalar, as in a clip. Inlining others would make equal kernels differ."""
        if isinstance(operand, Constant) and operand.data.ndim == 0:
            dtype, number = operand.type.dtype, operand.array.item()
            if dtype.is_float and abs(number) <= 256 and float(number * 8).is_integer():
                return Tensor((), lambda _: const(number, dtype), dtype, "a constant")
        return self.get_tensor(operand)

    def trace_binding(self, binding: Binding) -> None:
        value, operation = binding.value, binding.operation
        sources = [
            self.labels[used] for used in collect_used_values(operation) if used in self.labels
        ]
        if len(set(sources)) == 1:
            self.labels[value] = sources[0]
        if isinstance(operation, GetItem):
            self.buffers[value] = (self.buffers[operation.source][operation.index],)
            return
        types = value.type.fields if isinstance(value.type, TupleType) else (value.type,)
        results = tuple(
            Buffer(value.name, t.shape, t.dtype) for t in types if isinstance(t, TensorType)
        )
        self.buffers[value], first = results, len(self.trace.stages)
        if isinstance(operation, Call):
            name, outputs = operation.op, expand_call(operation, self.get_argument)
            programs = (s for s in self.trace.stages[first:] if isinstance(s, Program))
            filled = {buffer for program in programs for buffer in program.outputs}
            self.buffers[value] = tuple(
                x.buffer if x.buffer in filled else materialize(x, buffer).buffer or buffer
                for x, buffer in zip(outputs if isinstance(outputs, tuple) else (outputs,), results)
            )
        else:
            assert isinstance(operation, CallKernel)
            name = operation.callee
            self.trace.stages += self.instantiate_stages(operation, results)
        for stage in self.trace.stages[first:]:
            for buffer in stage.outputs:
                self.origins[buffer] = binding, name, find(stage, Buffer)

    def instantiate_stages(
        self, call: CallKernel, results: tuple[Buffer, ...]
    ) -> tuple[Stage, ...]:
        """Return the stages of a user's kernel on the buffers of `call`."""
        params = [p for p in self.kernels.module[call.callee].params if isinstance(p, Buffer)]
        actual = [*(self.get_tensor(arg).buffer for arg in _get_tensor_arguments(call)), *results]
        pairs = [pair for p, a in zip(params, actual) if a for pair in zip(p.shape, a.shape)]
        stages = tuple(self.kernels.lift_callee(call) or ())
        sizes = solve_sizes(pairs)
        fresh: dict[Node, Any] = {v: v.replace() for s in stages for v in s.axes + s.reduce_axes}
        fresh |= {s.buffer: substitute(s.buffer, sizes).replace() for s in stages}
        for expected, actual_size in pairs:
            expected = substitute(expected, sizes)
            message = f"{escape_braces(call.callee)} was given a size of {{}}, but takes {{}}."
            require(expected.equal(actual_size), message, actual_size, expected)
        return substitute(stages, fresh | sizes | dict(zip(params, actual)))

    def emit_kernels(self, bindings: tuple[Binding, ...], live_values: set[Value]) -> None:
        with self.trace:
            for binding in bindings:
                self.trace_binding(binding)
        values = [binding.value for binding in bindings if binding.value in live_values]
        checks = {
            compute_fingerprint(c) + str([id(v) for v in find(c, Var)]): c
            for c in self.trace.checks
        }
        if checks:
            body = self.kernels.sizes.name_calls(tuple(checks.values()))
            self.emit_kernel_call(Program((), body), {})
        self.replace_derived_sizes()
        outputs = {buffer for value in values for buffer in self.buffers[value]}
        kernels = fuse_stages(self.trace.stages, outputs, self.constants, self.originals)
        for kernel in parameterize_offsets(kernels, self.kernels.sizes.bind_constant):
            self.emit_kernel_call(kernel, self.collect_fused_operators(kernel))
        for value in values:
            fields = tuple(self.operands[buffer] for buffer in self.buffers[value])
            operand = TupleValue(fields) if isinstance(value.type, TupleType) else fields[0]
            self.builder.add_binding(Binding(value, operand))

    def replace_derived_sizes(self) -> None:
        """Replace the derived sizes in all stages and buffers by variables."""
        old = (*self.operands, *self.origins)
        shapes = tuple(buffer.shape for buffer in old)
        stages, new = self.kernels.sizes.name_sizes((tuple(self.trace.stages), old), shapes)
        get_new = dict(zip(old, new)).__getitem__
        self.trace.stages = list(stages)
        self.buffers = {x: tuple(map(get_new, buffers)) for x, buffers in self.buffers.items()}
        self.operands = {get_new(buffer): x for buffer, x in self.operands.items()}
        self.origins = {
            get_new(buffer): (binding, name, [get_new(b) for b in reads if b in self.origins])
            for buffer, (binding, name, reads) in self.origins.items()
        }

    def emit_kernel_call(self, kernel: Kernel, operators: Mapping[Binding, str]) -> None:
        kernels, results = self.kernels, get_output_buffers(kernel)
        buffers = find(kernel, Buffer)
        key = compute_fingerprint((kernel, [buffer in self.constants for buffer in buffers]))
        choices = kernels.choices.setdefault(key, kernels.context.create_choices(key))
        inputs = [b for b in buffers if b in self.operands and b not in self.constants]
        kernels.sources.setdefault(key, (kernel, inputs))
        kernel = kernels.prepare_kernel(kernel, key, choices)
        for buffer in (buffers := find(kernel, Buffer)):
            if buffer in self.constants and buffer not in self.operands:
                constant = Constant(self.constants[buffer])
                self.operands[buffer] = kernels.constant_operands.setdefault(buffer, constant)
        inputs = [buffer for buffer in buffers if buffer in self.operands]
        sizes, attrs, touched = _collect_free_sizes(kernel), FunctionAttrs(), (*inputs, *results)
        if kernels.has_state and (update := strip_initial_copy(kernel)):
            source, kernel = update
            inputs.remove(source)
            inputs, attrs, touched = [source, *inputs], {"in_place": True}, (*inputs, *inputs)
        named = {binding: op for binding, op in operators.items() if op not in _VIEWS} or operators
        hint = "_".join(dict.fromkeys(named.values())) or "check"
        name = kernels.add_kernel(kernel, [*inputs, *sizes, *results], choices, hint, **attrs)
        expand_sizes = kernels.sizes.expand_names
        call = CallKernel(name, (*(self.operands[b] for b in inputs), *map(expand_sizes, sizes)))
        types = tuple(TensorType(expand_sizes(buffer.shape), buffer.dtype) for buffer in results)
        value = self.builder.emit(call, types[0] if len(types) == 1 else TupleType(types))
        self.operands.update(zip(results, self.builder.unpack_tuple(value)))
        costs = _count_flops(kernel), _estimate_bytes(kernel, touched)
        flops, traffic = (expand_sizes(simplify_size(cost)) for cost in costs)
        # An operator that an earlier kernel began is usually left with only an inlined copy here.
        bindings = sorted(named, key=self.emitted_bindings.__contains__)
        self.emitted_bindings.update(named)
        origin = KernelOrigin(
            tuple(dict.fromkeys(x for binding in bindings for x in binding.value.get_sources())),
            tuple(
                get_tensor_type(self.operands[b]).shape for b in inputs if b not in self.constants
            ),
            tuple(x.shape for x in types),
            tuple(map(expand_sizes, _get_gemm_sizes(kernel))),
        )
        fused, decisions = tuple(operators.values()), kernels.decisions[name]
        kernels.calls[call] = KernelCall(name, fused, flops, traffic, key, decisions, origin)

    def collect_fused_operators(self, kernel: Kernel) -> dict[Binding, str]:
        """Return the operators between the results of `kernel` and those of earlier kernels."""
        results = [self.originals.get(buffer, buffer) for buffer in get_output_buffers(kernel)]
        names: dict[Binding, str] = {}
        pending, seen = list(results), set(results)
        while pending:
            binding, name, reads = self.origins[pending.pop()]
            names[binding] = name.removeprefix("nn.")
            unvisited = [b for b in reads if b in self.origins and b not in seen]
            pending += [buffer for buffer in unvisited if buffer not in self.computed]
            seen.update(unvisited)
        self.computed.update(results)
        return dict(reversed(names.items()))


def _get_tensor_arguments(call: CallKernel) -> list[Operand]:
    return [arg for arg in call.args if isinstance(getattr(arg, "type", None), TensorType)]


def _collect_free_sizes(kernel: Kernel) -> list[Var]:
    variables, bound = list[Var](), set[Var | None]()
    for item in walk(kernel):
        if isinstance(item, Expr):
            variables += [item] if isinstance(item, Var) else ()
        elif isinstance(item, IterationDomain):
            bound.update(item.variables)
        elif isinstance(item, LoopNest | Contraction):
            bound.add(item.accumulator)
        elif isinstance(item, For | Bind | Axis):
            bound.add(item.var)
    return [var for var in variables if var not in bound]


def _estimate_bytes(kernel: Kernel, touched: tuple[Buffer, ...]) -> Expr:
    """Estimate the memory traffic. A gathered table counts as many elements as the last buffer."""
    tables = {load.buffer for load in collect_loads(kernel) if collect_loads(load.indices)}

    def count_bytes(buffer: Buffer) -> Expr:
        if isinstance(buffer.layout, Packed):
            return buffer.layout.count_bytes(buffer.shape)
        return product((touched[-1] if buffer in tables else buffer).shape) * buffer.dtype.itemsize

    return sum(map(count_bytes, touched), const(0))


def _get_gemm_sizes(kernel: Kernel) -> tuple[Expr, ...]:
    gemm = kernel.first if isinstance(kernel, Attention) else kernel
    if not isinstance(gemm, Contraction):
        return ()
    return gemm.m_axes.size, gemm.n_axes.size, gemm.k_axes.size


def _count_flops(kernel: Kernel) -> Expr:
    """Count 2 for each multiply-add of a contraction, and 1 for each iteration of other kernels."""
    match kernel:
        case Contraction():
            return (kernel.batch_axes + kernel.m_axes + kernel.n_axes + kernel.k_axes).size * 2
        case Attention():
            return _count_flops(kernel.first) + _count_flops(kernel.second)
        case RowwiseKernel():
            return sum(map(_count_flops, kernel.nests), const(0))
        case LoopNest():
            return (kernel.axes + kernel.reduce_axes).size
    return const(0)
