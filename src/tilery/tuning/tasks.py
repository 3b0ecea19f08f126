"""The kernels of a source, each as a module that can be built and run alone."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from tilery.base import ArgumentError, DType, PrecisionPolicy, Target, format_suggestion
from tilery.driver.compilation.tuning_records import (
    apply_candidate,
    compute_tuning_key,
    extract_function,
)
from tilery.graph import (
    Binding,
    CallKernel,
    Constant,
    ScalarType,
    ShapeType,
    TensorType,
    TupleType,
    Value,
    get_type,
)
from tilery.graph.verify import verify
from tilery.ir import Expr, IRModule, Var, find, walk
from tilery.lower.choices import Choices
from tilery.lower.context import CompileContext
from tilery.passes.kernels import KernelBuilder
from tilery.passes.quantize import quantize_weights
from tilery.passes.simplify import simplify_module
from tilery.schedule import Schedule
from tilery.tensor import Buffer, PrimFunc, TileCall, get_row_major_strides
from tilery.tensor.binding import solve_constant_sizes
from tilery.tensor.evaluate import evaluate
from tilery.tuning.alignment import find_external_values
from tilery.tuning.space import Candidate, ChoiceSpace, ModuleFactory, ScheduleSpace, Space
from tilery.tuning.workload import Argument

Sizes = Mapping[str, Any]
#: For each case that is tuned, the values of the variables.
Cases = Sequence[Mapping[Var, Any]]


@dataclass(frozen=True)
class Task:
    """A kernel that the source calls `calls` times. See `Workload` for the last two fields."""

    name: str
    key: str
    make_module: ModuleFactory
    cases: tuple[tuple[Argument, ...], ...]
    #: For each tensor, inputs first: its element count if a caller can allocate it, else 0.
    external_sizes: tuple[int, ...]
    create_spaces: Callable[[], list[Space]]
    calls: int = 1
    model_bytes: int = 0
    index_limits: tuple[int, ...] = ()


def extract_tasks(
    module: IRModule,
    target: Target,
    precision: str,
    sizes: Sizes | Sequence[Sizes] | None,
    space: Callable[[Schedule], object],
) -> list[Task]:
    """Return the kernels of "main", or else of all public functions, the most expensive first."""
    size_cases = _list_size_cases(sizes)
    verify(module)
    public = [name for name, f in module.functions.items() if not f.attrs.get("private")]
    names = ["main"] if "main" in public else public
    params = {name: _flatten_params(module[name].params) for name in names}
    known = [item.name for item in walk(params) if isinstance(item, Buffer | Var)]
    for name in {name for case in size_cases for name in case}.difference(known):
        raise ArgumentError(
            f"sizes: no input or size {name!r}.{format_suggestion(str(name), known)}"
        )
    simplified = simplify_module(quantize_weights(module, PrecisionPolicy.create(precision)))
    extractor = _TaskExtractor(simplified, target, precision, space)
    tasks: list[Task] = []
    for name, flat in params.items():
        cases = [_bind_vars(flat, case) for case in size_cases]
        if isinstance(module[name], PrimFunc):
            tasks.append(extractor.create_user_task(name, cases))
        else:
            tasks += extractor.extract_from_graph(name, cases)
    unique: dict[str, Task] = {}
    for task in tasks:
        previous = unique.get(task.key, task)
        pairs = zip_longest(task.external_sizes, previous.external_sizes, fillvalue=0)
        unique[task.key] = replace(task, external_sizes=tuple(map(max, pairs)))
    return list(unique.values())


def _list_size_cases(sizes: Sizes | Sequence[Sizes] | None) -> Sequence[Sizes]:
    size_cases = [sizes or {}] if isinstance(sizes, Mapping | None) else sizes
    is_list = isinstance(size_cases, Sequence) and size_cases
    if not (is_list and all(isinstance(case, Mapping) for case in size_cases)):
        raise ArgumentError(f'sizes is a dict such as {{"n": 8}} or a list of them, not {sizes!r}.')
    return size_cases


def list_main_arguments(
    module: IRModule, sizes: Sizes | Sequence[Sizes] | None
) -> list[tuple[Argument, ...]]:
    """Return the arguments of "main" in each case of `sizes`."""
    params = _flatten_params(module["main"].params)
    return [_create_arguments(params, _bind_vars(params, case)) for case in _list_size_cases(sizes)]


class _TaskExtractor:
    def __init__(
        self, module: IRModule, target: Target, precision: str, space: Callable[[Schedule], object]
    ) -> None:
        self.module, self.target, self.precision, self.space = module, target, precision, space
        self.maker = KernelBuilder(
            module, CompileContext(target, PrecisionPolicy.create(precision))
        )

    def create_user_task(self, name: str, cases: Cases, calls: int = 1) -> Task:
        """Return the task of a user's tensor function.

        All of its tensors count as external, since its records also apply to direct calls.
        """
        module = extract_function(self.module, name)
        func, make_module = module["main"], functools.partial(apply_candidate, module, "main")

        def create_spaces() -> list[Space]:
            choices = Choices()
            self.maker.backend.auto_schedule(func, module.functions, self.maker.context, choices)
            options = ChoiceSpace(make_module, choices, find(func, TileCall), self.target)
            return [options, ScheduleSpace(module, self.space)]

        arguments = tuple(_create_arguments(func.params, case) for case in cases)
        sizes = tuple(count for _, count in _list_tensor_types(func.params, cases))
        key = compute_tuning_key(func)
        return Task(name, key, make_module, arguments, sizes, create_spaces, calls)

    def extract_from_graph(self, name: str, cases: Cases) -> Iterator[Task]:
        """Yield a task for each kernel, except those with data-dependent sizes."""
        graph, maker = self.maker.lower_function(self.module[name]), self.maker
        weight_bytes = sum(constant.stored_bytes for constant in find(graph, Constant))
        groups: dict[str, list[tuple[CallKernel, list[Buffer]]]] = {}
        external_values = find_external_values(graph)
        external_inputs: dict[str, list[Value]] = defaultdict(list)
        external_outputs: dict[str, list[Value]] = {}
        for binding in find(graph, Binding):
            if isinstance(call := binding.operation, CallKernel):
                values = [*(Value("", get_type(arg)) for arg in call.args), binding.value]
                tensors = [item for item in _flatten_params(values) if isinstance(item, Buffer)]
                if cases[0].keys() >= set(find((tensors, call.args), Var)):
                    key = maker.calls[call].key if call in maker.calls else call.callee
                    groups.setdefault(key, []).append((call, tensors))
                    external_inputs[key] += external_values.intersection(call.args)
                    if binding.value in external_values:
                        external_outputs[key] = [binding.value]

        has_relu = any({"relu", "maximum"} & {*info.fused} for info in maker.calls.values())

        def estimate_work(key: str) -> int:
            info = maker.calls.get(groups[key][0][0])
            amount = _evaluate_size(info.flops + 16 * info.bytes, cases[0]) if info else 1 << 62
            return len(groups[key]) * amount

        for key in sorted(groups, key=estimate_work, reverse=True):
            (call, tensors), count = groups[key][0], len(groups[key])
            if call not in maker.calls:
                params = self.module[call.callee].params
                inner = [_bind_callee_vars(params, tensors, case) for case in cases]
                yield self.create_user_task(call.callee, inner, count)
            elif maker.choices[key].offered:
                external = external_inputs[key], external_outputs.get(key, [])
                yield self._create_graph_task(call, cases, count, weight_bytes, has_relu, *external)

    def _create_graph_task(
        self,
        call: CallKernel,
        cases: Cases,
        calls: int,
        weight_bytes: int,
        has_relu: bool,
        external_inputs: Sequence[Value],
        external_outputs: Sequence[Value],
    ) -> Task:
        """Return a generated kernel's task. With `has_relu`, a GEMM also gets sparse inputs."""
        key = self.maker.calls[call].key

        def make_module(candidate: Candidate) -> IRModule:
            if candidate.keys() - {"choices"} or not isinstance(candidate.get("choices", {}), dict):
                raise ArgumentError(f"The record {candidate!r:.80} is not valid for {call.callee}.")
            module = self.maker.extract_kernel(key, candidate.get("choices", {}))
            scheduled_attrs = {"trusted": True, "tirx.is_scheduled": True}
            kernels = {name: f for name, f in module.functions.items() if name != "main"}
            return module.with_functions(
                {name: f.replace(attrs=f.attrs | scheduled_attrs) for name, f in kernels.items()}
            )

        size_args = tuple(arg for arg in call.args if isinstance(arg, Expr))
        sizes = self.maker.sizes.get_variables(size_args)
        input_types = _list_tensor_types(external_inputs, cases)
        output_sizes = [count for _, count in _list_tensor_types(external_outputs, cases)]
        cases = [{v: _evaluate_size(x, case) for v, x in zip(sizes, size_args)} for case in cases]
        inputs = self.maker.sources[key][1]
        # Packing may reorder a call's arguments, so inputs are matched by dtype and element count.
        input_sizes = [
            count if (dtype, count) in input_types else 0
            for dtype, count in _list_tensor_types(inputs, cases)
        ]
        params: list[Buffer | Var] = [*sizes, *inputs]
        arguments = tuple(_create_arguments(params, case) for case in cases)
        if has_relu and "gemm" in self.maker.choices[key].offered:
            arguments += tuple(tuple(replace(a, is_rectified=True) for a in x) for x in arguments)
        tables = {n for arg in call.args if isinstance(arg, Constant) for n in arg.data.shape}
        spaces: list[Space] = [ChoiceSpace(make_module, self.maker.choices[key], (), self.target)]
        external_sizes = (*input_sizes, *output_sizes)
        task = Task(call.callee, key, make_module, arguments, external_sizes, spaces.copy, calls)
        return replace(task, model_bytes=weight_bytes, index_limits=tuple(tables))


def _flatten_params(params: Iterable[Buffer | Var | Value]) -> list[Buffer | Var]:
    """Return a graph's parameters as those of a tensor function."""
    flat: list[Buffer | Var] = []
    for param in params:
        match param.type if isinstance(param, Value) else param:
            case TensorType(shape=shape, dtype=dtype):
                flat.append(Buffer(param.name, shape, dtype))
            case TupleType(fields=fields):
                flat += _flatten_params(Value(f"{param.name}{n}", x) for n, x in enumerate(fields))
            case ShapeType(sizes=sizes):
                flat += find(sizes, Var)
            case ScalarType(dtype=dtype):
                flat.append(Var(param.name, dtype))
            case Buffer() | Var() as item:
                flat.append(item)
    return flat


def _bind_callee_vars(
    params: Sequence[Buffer | Var], tensors: Sequence[Buffer], bindings: Mapping[Var, Any]
) -> dict[Var, Any]:
    """Return the variable bindings of a function that is called with `tensors`."""
    buffers = [param for param in params if isinstance(param, Buffer)]
    shapes = [[_evaluate_size(size, bindings) for size in tensor.shape] for tensor in tensors]
    return _bind_vars(params, {buffer.name: shape for buffer, shape in zip(buffers, shapes)})


def _bind_vars(params: Sequence[Buffer | Var], sizes: Sizes) -> dict[Var, Any]:
    """Return a value for each dimension, stride and scalar of a function, from `sizes`."""
    buffers = [param for param in params if isinstance(param, Buffer)]
    bindings = {var: sizes[var.name] for var in find(params, Var) if var.name in sizes}
    shapes = {b: sizes[b.name] for b in buffers if isinstance(sizes.get(b.name), Sequence)}
    for buffer, shape in shapes.items():
        if len(shape) != (rank := len(buffer.shape)):
            raise ArgumentError(f"sizes: {buffer.name!r} has rank {rank}, not {len(shape)}.")
    named_sizes = [(var.name, value) for var, value in bindings.items() if not var.dtype.is_float]
    named_sizes += [(buffer.name, size) for buffer, shape in shapes.items() for size in shape]
    for name, value in named_sizes:
        if not hasattr(value, "__index__") or not 0 <= value < 1 << 40:
            raise ArgumentError(f"sizes: the value {value!r} of {name!r} is not a size.")
    dimensions = [pair for buffer, shape in shapes.items() for pair in zip(buffer.shape, shape)]
    bindings |= solve_constant_sizes(dimensions, bindings)
    if missing := [v.name for v in find([b.shape for b in buffers], Var) if v not in bindings]:
        example = ", ".join(f'"{name}": 128' for name in missing)
        raise ArgumentError(
            f"Name the sizes to tune for, as in sizes={{{example}}} or --size {missing[0]}=128; "
            "or specialize them with shapes."
        )
    dense = [
        (stride, _evaluate_size(item, bindings))
        for buffer in buffers
        for stride, item in zip(buffer.strides or (), get_row_major_strides(buffer.shape))
    ]
    bindings |= solve_constant_sizes(dense, bindings)
    return {var: bindings.get(var, 1) for var in find(params, Var)}


def _evaluate_size(size: Expr, bindings: Mapping[Var, Any]) -> int:
    return int(evaluate(size, bindings, {}))


def _list_tensor_types(
    params: Iterable[Buffer | Var | Value], cases: Cases
) -> list[tuple[DType, int]]:
    """Return the dtype of each tensor in `params`, and its largest element count in `cases`."""
    return [
        (b.dtype, max(math.prod(_evaluate_size(size, case) for size in b.shape) for case in cases))
        for b in _flatten_params(params)
        if isinstance(b, Buffer)
    ]


def _create_arguments(
    params: Sequence[Buffer | Var], bindings: Mapping[Var, Any]
) -> tuple[Argument, ...]:
    def evaluate_all(sizes: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(_evaluate_size(size, bindings) for size in sizes)

    return tuple(
        Argument(
            p.dtype, evaluate_all(p.shape), None if p.strides is None else evaluate_all(p.strides)
        )
        if isinstance(p, Buffer)
        else Argument(p.dtype, None, value=p.dtype.numpy.type(bindings[p]).item())
        for p in params
    )
