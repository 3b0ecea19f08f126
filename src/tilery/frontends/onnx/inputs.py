"""A model's inputs as the parameters of a graph function."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto

from tilery.base import HANDLE, ArgumentError, DType, format_suggestion
from tilery.frontends.onnx.errors import NeedsInputs, OnnxError
from tilery.frontends.onnx.loading import decode_dtype
from tilery.graph import Value, parameter
from tilery.ir import ExprLike, Var
from tilery.runtime.signature import Parameter, Signature

#: A constant, the name of a dynamic dimension, or None for an unnamed one.
type Size = int | str | None
#: Input name → its shape, or dimension name → its value.
type Shapes = Mapping[str, int | Sequence[Size]]
MAX_RANK = 32


def list_optional_inputs(graph: GraphProto) -> list[str]:
    """Return the names of the inputs that have an initializer as their default value."""
    weights = {t.name for t in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
    return [info.name for info in graph.input if info.name in weights]


def get_declared_inputs(
    graph: GraphProto, overridden: Collection[str] = ()
) -> dict[str, tuple[DType, list[Size] | None]]:
    """Return the dtype and any declared shape of each required or `overridden` input."""
    defaults = set(list_optional_inputs(graph)).difference(overridden)
    return {info.name: get_declared_type(info) for info in graph.input if info.name not in defaults}


def get_declared_type(info: ValueInfoProto) -> tuple[DType, list[Size] | None]:
    try:
        if not isinstance(info.name, str):
            raise OnnxError("Its name is not UTF-8.")
        is_optional = info.type.HasField("optional_type")  # Such an input is still required.
        declared = info.type.optional_type.elem_type if is_optional else info.type
        if (kind := declared.WhichOneof("value")) != "tensor_type":
            raise OnnxError(f"It has the type {kind}, and only tensors are supported.")
        tensor = declared.tensor_type
        if len(tensor.shape.dim) > MAX_RANK:
            raise OnnxError(f"Its rank ({len(tensor.shape.dim)}) exceeds {MAX_RANK}.")
        sizes = list(map(_parse_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None
        return decode_dtype(tensor.elem_type), sizes
    except OnnxError as error:
        raise OnnxError(f"Tensor {info.name!r}: {error}") from None


def get_declared_signature(graph: GraphProto) -> Signature:
    """Return the graph's declared signature. An unknown size is "?", and an unknown rank "..."."""

    def make_parameter(name: str, dtype: DType, sizes: list[Size] | None) -> Parameter:
        shape = ["..."] if sizes is None else ["?" if size is None else size for size in sizes]
        return Parameter(name, dtype, tuple(shape))

    inputs = [make_parameter(name, *x) for name, x in get_declared_inputs(graph).items()]
    types = [get_declared_type(x) if x.HasField("type") else (HANDLE, None) for x in graph.output]
    outputs = [make_parameter(info.name, *x) for info, x in zip(graph.output, types)]
    return Signature("main", tuple(inputs), tuple(outputs), is_graph=True)


def _parse_dimension(dim: Any) -> Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    # Exporters write these for dimensions that are unrelated to each other.
    return None if dim.dim_param in ("", "?", "*", "-1", "None") else str(dim.dim_param)


def create_parameters(
    graph: GraphProto, shapes: Shapes, values: Mapping[str, Any], overridden: Collection[str] = ()
) -> tuple[list[Value], dict[str, np.ndarray]]:
    """Return the parameters, and the arrays of the inputs that `values` makes constant."""
    inputs = get_declared_inputs(graph, {*overridden, *values})
    names = {size for _, sizes in inputs.values() for size in sizes or () if isinstance(size, str)}
    fixed = {name: _to_constant_array(name, value, inputs) for name, value in values.items()}
    dimensions: dict[str, ExprLike] = {}
    specialized: dict[str, list[Size]] = {}
    for key, requested in [*shapes.items(), *((name, x.shape) for name, x in fixed.items())]:
        if isinstance(requested, Sequence):
            _check_name(key, inputs, "input")
            specialized[key] = _specialize_shape(key, inputs[key][1], requested, dimensions)
        else:
            _check_name(key, names, "size")
            _specialize_shape(key, [key], [requested], dimensions)
    if unranked := [name for name in inputs if inputs[name][1] is None and name not in specialized]:
        raise NeedsInputs("The model declares no rank, so its program", shapes=unranked)

    def resolve_size(name: str, axis: int, size: Size) -> ExprLike:
        if size is None:
            return Var(f"{name}_{axis}")
        return dimensions.setdefault(size, Var(size)) if isinstance(size, str) else size

    params = []
    for name, (dtype, sizes) in inputs.items():
        if name not in fixed:
            axes = enumerate(specialized.get(name, sizes or []))
            params.append(parameter(name, [resolve_size(name, *x) for x in axes], dtype))
    return params, fixed


def _check_name(name: str, known: Mapping[str, Any] | set[str], kind: str) -> None:
    if name not in known:
        raise ArgumentError(
            f"The model has no {kind} {name!r}.{format_suggestion(str(name), known)}"
        )


def _to_constant_array(
    name: str, value: Any, inputs: Mapping[str, tuple[DType, Any]]
) -> np.ndarray:
    _check_name(name, inputs, "input")
    array, expected = np.array(value), inputs[name][0].numpy
    is_castable = not hasattr(value, "dtype") and np.can_cast(array.dtype, expected, "same_kind")
    if array.dtype != expected and not is_castable:
        raise ArgumentError(f"The input {name!r} must be {expected}, not {array.dtype}.")
    return array.astype(expected)


def _specialize_shape(
    name: str,
    declared: list[Size] | None,
    requested: Sequence[Any],
    dimensions: dict[str, ExprLike],
) -> list[Size]:
    """Return `declared` specialized to `requested`, recording named sizes in `dimensions`.

    A name replaces a name, for a model that uses one name for two different dimensions.
    """
    error = ArgumentError(f"{name!r} is declared as {declared}, but got {list(requested)}.")
    if declared is not None and len(declared) != len(requested):
        raise error
    sizes: list[Size] = []
    for old, new in zip(declared or [None] * len(requested), requested):
        if new is None or isinstance(new, str):
            sizes.append(old if new is None or isinstance(old, int) else new)
            continue
        if not isinstance(new, int | np.integer) or new < 0:
            raise ArgumentError(f"{new!r} is not a size, in shapes[{name!r}].")
        known = dimensions.setdefault(old, int(new)) if isinstance(old, str) else old
        if known not in (None, new):
            raise error
        sizes.append(int(new))
    return sizes
