"""Reading, generating and writing a command's tensors."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from tilery.base import ArgumentError, format_suggestion
from tilery.base.files import replace_atomically
from tilery.runtime.arguments import make_contiguous
from tilery.runtime.model import Model
from tilery.runtime.signature import Parameter


def read_inputs(model: Model, items: list[str] | None) -> dict[str, Any]:
    """Return the values in `items` by input name. Unnamed ones fill the other inputs in order."""
    parameters = {parameter.name: parameter for parameter in model.inputs}
    pairs = [pair for item in items or () for pair in _parse_input(item, parameters)]
    named = {name for name, _ in pairs}
    remaining = (name for name in parameters if name not in named)
    inputs: dict[str, Any] = {}
    for key, value in pairs:
        if (name := next(remaining, None) if key is None else key) is None:
            raise ArgumentError(f"Too many inputs ({len(pairs)}) for {model.signature}.")
        if name not in parameters:
            hint = format_suggestion(name, parameters)
            raise ArgumentError(f"There is no input {name!r}.{hint}\n  function: {model.signature}")
        if name in inputs:
            raise ArgumentError(f"The input {name!r} was given twice.")
        inputs[name] = _convert_input(value, parameters[name])
    return inputs


def _parse_input(item: str, inputs: Collection[str]) -> list[tuple[str | None, Any]]:
    """Return the (name or None, value) pairs in the command-line argument `item`."""
    name, _, text = item.partition("=")
    if not text or (name not in inputs and os.path.exists(item)):
        if not isinstance(content := _read_arrays(item), dict):
            return [(None, content)]
        # `numpy.savez` names its positional arrays arr_0, arr_1, ...
        positional = {key for key in content if key.startswith("arr_") and key not in inputs}
        return [(None if key in positional else key, value) for key, value in content.items()]
    if text.lower().endswith((".npy", ".npz")):
        if isinstance(content := _read_arrays(os.path.expanduser(text)), dict):
            raise ArgumentError(f"{text} has named arrays, so pass it without {name}=.")
        return [(name, content)]
    try:
        return [(name, json.loads(text))]
    except (ValueError, RecursionError):
        raise ArgumentError(f"{item}: expected a .npy file or JSON after the =.") from None


def _read_arrays(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
        except Exception as error:  # From NumPy, or the parser or the decompressor that it calls.
            cause = "" if "pickle" in str(error) else f": {error}"
            raise ArgumentError(f"{path} is not a .npy or .npz file of numbers{cause}.") from None


def _convert_input(value: Any, parameter: Parameter) -> Any:
    dtype = parameter.dtype
    if (
        isinstance(value, np.ndarray)
        and dtype.needs_ml_dtypes
        and value.dtype == f"V{dtype.itemsize}"
    ):
        value = value.view(dtype.numpy)  # The .npy format has no names for the types of ml_dtypes.
    if parameter.shape is None:
        return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    try:
        return make_contiguous(value, parameter)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"Input {parameter.name!r}: {error}.") from None


def generate_missing_inputs(
    model: Model, values: dict[str, Any], sizes: dict[str, Any]
) -> dict[str, Any]:
    """Return `values` and the missing inputs: standard normal for floats, and otherwise ones."""
    names = [size for p in model.inputs for size in (p.name, *(p.shape or ()))]
    for name in sizes.keys() - names:
        raise ArgumentError(f"No input or size {name!r}.{format_suggestion(name, map(str, names))}")
    bindings = {name: size for name, size in sizes.items() if isinstance(size, int)}
    shapes = {name: size for name, size in sizes.items() if isinstance(size, tuple)}
    for parameter in model.inputs:
        name = parameter.name
        if parameter.shape is None:
            bindings[name] = values.get(name, bindings.get(name, 1))
        elif name in bindings and name not in parameter.shape:
            shapes[name] = (bindings[name],)
        shape = np.shape(values[name]) if name in values else shapes.get(name, ())
        bindings |= {
            size: n for size, n in zip(parameter.shape or (), shape) if isinstance(size, str)
        }
    rng, inputs = np.random.default_rng(0), {}
    for parameter in model.inputs:
        name, dtype = parameter.name, parameter.dtype
        if name in values or parameter.shape is None:
            inputs[name] = values.get(name, bindings.get(name))
            continue
        extents = [bindings.get(x, 1) if isinstance(x, str) else x for x in parameter.shape]
        shape = shapes.get(name, tuple(extents))
        try:
            array = rng.standard_normal(shape, np.float32) if dtype.is_float else np.ones(shape)
        except ValueError as error:
            raise ArgumentError(f"Input {name!r}: {error}.") from None
        inputs[name] = np.asarray(array, dtype.numpy)
    return inputs


def collect_results(model: Model, inputs: dict[str, Any], returned: Any) -> dict[str, np.ndarray]:
    """Return by name the outputs of a graph function, or the inputs that a kernel wrote."""
    if not model.signature.is_graph:
        return {p.name: inputs[p.name] for p in model.inputs if p.written}
    values = returned if isinstance(returned, tuple) else (returned,)
    results: dict[str, np.ndarray] = {}
    for index, (output, value) in enumerate(zip(model.outputs, values)):
        results[f"{output.name}_{index}" if output.name in results else output.name] = value
    return results


def describe_values(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}: {value.dtype}{list(value.shape)}"
        if isinstance(value, np.ndarray)
        else f"{name} = {value}"
        for name, value in values.items()
    )


def write_results(path: Path, results: dict[str, np.ndarray]) -> None:
    if path.suffix != ".npz" and (path.suffix != ".npy" or len(results) != 1):
        raise ArgumentError(f"--output must be a .npz file for {len(results)} outputs, not {path}.")
    # NumPy would write float8_e5m2 with a descriptor that it cannot read.
    results = {name: x.view("V1") if x.dtype.str == "<f1" else x for name, x in results.items()}
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(results.values())))
            return
        # An output's name could collide with a keyword parameter of `numpy.savez`.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.lib.format.write_array(entry, array)
