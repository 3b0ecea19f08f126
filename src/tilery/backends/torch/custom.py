"""A user's kernel as a custom operator of PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from tilery.base import ArgumentError, format_suggestion
from tilery.driver.compiler import compile
from tilery.frontends.torch.registry import Context, converter
from tilery.graph import CallKernel, TensorType, TupleType
from tilery.ir import Const, Expr, Prim, Var, find
from tilery.ops.elementwise import cast_scalar
from tilery.tensor import Buffer, PrimFunc

_SIZE_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv")},
    **{"floormod": operator.mod, "min": torch.sym_min, "max": torch.sym_max},
}


def custom_op(name: str, kernel: Any, outputs: Sequence[str] = (), **options: Any) -> Any:
    """Register `kernel`, a `PrimFunc` or a `Schedule`, as the operator `name`: "library::name".

    The operator allocates and returns `outputs`, which the kernel must fill. It takes the other
    parameters, and mutates those that the kernel writes. `options` are those of `compile`.
    """
    model = compile(kernel, **options)
    function = getattr(kernel, "mod", kernel)
    function = function if isinstance(function, PrimFunc) else function[model.signature.name]
    if not isinstance(function, PrimFunc):
        raise ArgumentError(f"kernel must be a tensor function, not {type(kernel).__name__}.")
    by_name: dict[str, Any] = {p.name: param for p, param in zip(model.inputs, function.params)}
    written = [parameter.name for parameter in model.inputs if parameter.written]
    for output in outputs:
        if output not in written:
            hint = format_suggestion(output, written)
            raise ArgumentError(f"The kernel does not write {output!r}.{hint}")
    results = [by_name[output] for output in outputs]
    inputs = [param for param in function.params if param not in results]
    mutated = [param.name for param in inputs if param.name in written]
    _check_output_sizes(inputs, results)

    def allocate_outputs(*args: Any) -> Any:
        sizes: dict[Var, Any] = {}
        for param, arg in zip(inputs, args):
            pairs = zip(param.shape, arg.shape) if isinstance(param, Buffer) else [(param, arg)]
            sizes |= {size: value for size, value in pairs if isinstance(size, Var)}
        shapes = [[_evaluate_size(size, sizes) for size in b.shape] for b in results]
        tensors = [torch.empty(s, dtype=getattr(torch, b.dtype)) for s, b in zip(shapes, results)]
        return tensors[0] if len(tensors) == 1 else tuple(tensors) or None

    def run_kernel(*args: Any) -> Any:
        values = dict(zip(inputs, args))
        for param, arg in zip(inputs, args):
            if isinstance(param, Buffer) and param.name not in mutated:
                values[param] = arg.detach().contiguous()
        tensors = allocate_outputs(*args)
        values |= dict(zip(results, [tensors] if len(results) == 1 else tensors or ()))
        model(*(values[param] for param in function.params))
        return tensors

    formals = ", ".join(_format_parameter(param, param.name in mutated) for param in inputs)
    returns = "Tensor" if len(results) == 1 else f"({', '.join(['Tensor'] * len(results))})"
    schema = f"({formals}) -> {returns}"
    op = torch.library.custom_op(
        name, run_kernel, mutates_args=mutated, device_types="cpu", schema=schema
    )
    op.register_fake(allocate_outputs)
    if not mutated:
        _register_converter(name, function, inputs, results)
    return op


def _register_converter(
    name: str, function: PrimFunc, inputs: list[Any], results: list[Any]
) -> None:
    """Register a converter, so that compiled graphs call the kernel from native code."""
    symbol = name.replace("::", "_")
    attrs = function.attrs | {"private": True}
    reordered = function.replace(params=(*inputs, *results), attrs=attrs)

    @converter(name)
    def convert_custom_op(g: Context, *args: Any) -> Any:
        g.importer.kernels[symbol] = reordered
        operands = [
            arg if isinstance(param, Buffer) else cast_scalar(arg, param.dtype)
            for param, arg in zip(inputs, args)
        ]
        examples = g.node.meta["val"] if len(results) > 1 else [g.example]
        shapes = [tuple(g.importer.sizes[size] for size in x.shape) for x in examples]
        types = tuple(TensorType(shape, buffer.dtype) for shape, buffer in zip(shapes, results))
        call = CallKernel(symbol, tuple(operands))
        if len(types) == 1:
            return g.importer.builder.emit(call, types[0])
        return g.unpack_tuple(g.importer.builder.emit(call, TupleType(types)))


def _check_output_sizes(inputs: list[Any], results: list[Any]) -> None:
    input_sizes = {size for param in inputs for size in getattr(param, "shape", [param])}
    for buffer in results:
        for var in find(buffer.shape, Var):
            if var not in input_sizes:
                raise ArgumentError(f"No input defines the size {var.name} of {buffer.name!r}.")


def _format_parameter(param: Buffer | Var, is_written: bool) -> str:
    if isinstance(param, Buffer):
        return f"Tensor({param.name}!) {param.name}" if is_written else f"Tensor {param.name}"
    kind = {"float": "float", "bool": "bool"}.get(param.dtype.kind, "SymInt")
    return f"{kind} {param.name}"


def _evaluate_size(size: Expr, sizes: dict[Var, Any]) -> Any:
    """Evaluate `size`, given the values of its variables as ints or SymInts."""
    match size:
        case Const(value):
            return value
        case Var():
            return sizes[size]
        case Prim("cast", (inner,)):
            return _evaluate_size(inner, sizes)
        case Prim(op, args) if op in _SIZE_OPERATORS:
            return _SIZE_OPERATORS[op](*(_evaluate_size(arg, sizes) for arg in args))
    raise ArgumentError(f"PyTorch cannot trace the size {size.script()}.")
