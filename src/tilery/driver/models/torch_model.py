"""A compiled `ExportedProgram`, which is called as its module was."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.base import ArgumentError, format_suggestion
from tilery.base.fork import ForkSafeLock
from tilery.driver.models.model import CompiledModel
from tilery.frontends.torch import Convention, Fixed
from tilery.runtime.dlpack import as_numpy, as_torch, is_torch

if TYPE_CHECKING:
    from tilery.driver.inspection.profile import Profile


class TorchModel(CompiledModel):
    """Takes and returns nested tensors, and keeps the buffers that the program changes.

    `inputs`, `outputs` and an exported library show the flat function underneath.
    """

    def __init__(self, convention: Convention, *args: Any) -> None:
        super().__init__(*args)
        self._convention = convention
        self._update_lock = ForkSafeLock()
        #: The buffers that calls change, by the names of their inputs. This model owns them.
        self.state = {name: as_numpy(tensor) for name, tensor in convention.state.items()}

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        convention = self._convention
        takes_out = "out" not in convention.arguments and not convention.updated
        options = {"out": named.pop("out")} if takes_out and "out" in named else {}
        inputs = self._flatten_arguments(args, named)
        if convention.updated:
            with self._update_lock:
                results = self._run_and_update(inputs)
        else:
            results = self._run_flat(inputs, **options)
        if not inputs and not options:  # No argument selects NumPy, so return what `forward` does.
            results = tuple(x if is_torch(x) else as_torch(x) for x in results)
        remaining_results = iter(results)

        def get_leaf(kind: bool | Fixed) -> Any:
            if isinstance(kind, Fixed):
                return kind.value
            return next(remaining_results) if kind else next(remaining_results).item()

        return convention.structure.unflatten(map(get_leaf, convention.outputs))

    def profile(self, /, *args: Any, **named: Any) -> Profile:
        """Profile a call, without modifying the arguments or the state."""
        return super().profile(**self._flatten_arguments(args, named), **self.state)

    def _run_flat(self, inputs: dict[str, Any], **options: Any) -> tuple[Any, ...]:
        results = super().__call__(*inputs.values(), **options)
        return results if isinstance(results, tuple) else (results,)

    def _run_and_update(self, inputs: dict[str, Any]) -> tuple[Any, ...]:
        updated = self._convention.updated
        for name in inputs.keys() & updated:
            _check_writable(name, inputs)
        results = self._run_flat(inputs | self.state)
        for name, value in zip(updated, results[-len(updated) :]):
            if name in self.state:
                self.state[name] = value if _is_on_gpu(value) else as_numpy(value)
            elif is_torch(inputs[name]):
                inputs[name].detach().copy_(value if is_torch(value) else as_torch(value))
            else:
                inputs[name][...] = as_numpy(value.cpu() if _is_on_gpu(value) else value)
        return results

    def _flatten_arguments(self, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """Return the input tensors in order. They may also be passed by their names in `inputs`."""
        convention = self._convention
        arguments, flat = convention.arguments, {}
        if len(args) > len(arguments):
            expected = ", ".join(arguments)
            raise ArgumentError(f"The program takes ({expected}), but got {len(args)} arguments.")
        values = dict(zip(arguments, args))
        for name in named:
            if name in values:
                raise ArgumentError(f"The argument {name!r} was given twice.")
            if name not in arguments and name not in convention.inputs:
                raise ArgumentError(
                    f"Unknown argument {name!r}.{format_suggestion(name, arguments)}"
                )
        values |= named
        start = 0
        for name, spec in arguments.items():
            slots = convention.inputs[start : start + spec.num_leaves]
            start += len(slots)
            try:
                if name not in values:
                    leaves = [s.value if isinstance(s, Fixed) else named[s] for s in slots]
                else:
                    leaves = [values[name]] if spec.is_leaf() else spec.flatten_up_to(values[name])
            except KeyError:
                raise ArgumentError(f"The argument {name!r} is missing.") from None
            except ValueError as error:
                raise ArgumentError(f"{name!r} is not nested as when exported: {error}") from None
            for slot, leaf in zip(slots, leaves):
                if not isinstance(slot, Fixed):
                    flat[slot] = np.array(leaf, np.int64) if type(leaf) is int else leaf
                elif not _is_same(leaf, slot.value):
                    message = f"The program was exported with {slot.value!r} in {name!r}."
                    raise ArgumentError(message)
        return flat


def _is_same(actual: Any, fixed: Any) -> bool:
    if isinstance(actual, int | float | str):
        return bool(actual == fixed) or repr(actual) == repr(fixed)
    return actual is fixed


def _check_writable(name: str, inputs: dict[str, Any]) -> None:
    """Raise unless the input `name` is writable and aliases no other, as the export assumed."""
    value = inputs[name]
    if not (is_torch(value) or (isinstance(value, np.ndarray) and value.flags.writeable)):
        raise ArgumentError(f"The program writes to {name!r}, which must be a writable tensor.")
    for other, tensor in inputs.items():
        if other != name and (is_torch(tensor) or isinstance(tensor, np.ndarray)):
            if _may_overlap(value, tensor):
                raise ArgumentError(f"The program writes to {name!r}, which overlaps {other!r}.")


def _is_on_gpu(value: Any) -> bool:
    return is_torch(value) and bool(value.is_cuda)


def _may_overlap(a: Any, b: Any) -> bool:
    """Return whether `a` and `b` share memory. On a GPU, a shared storage counts."""
    if _is_on_gpu(a) and _is_on_gpu(b):
        return bool(a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr())
    return not (_is_on_gpu(a) or _is_on_gpu(b)) and np.shares_memory(as_numpy(a), as_numpy(b))
