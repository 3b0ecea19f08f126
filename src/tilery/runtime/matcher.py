"""`TensorMatcher`, which applies an entry's argument checks from Python, and its symbols."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from tilery.base import ArgumentError, DType, format_suggestion
from tilery.runtime import abi
from tilery.runtime.dlpack import CONVERSION_ERRORS, TensorInfo
from tilery.runtime.rules import apply_rules, create_call_error, format_mismatch


class Symbol[V]:
    """A value that is set once. If there are `allowed` values, it must be one of them."""

    def __init__(self, *allowed: Any, name: str | None = None) -> None:
        self.name = name
        self.allowed = tuple(map(self._convert_value, allowed))
        self._value: V | None = None

    def __repr__(self) -> str:
        value = "unset" if self._value is None else self._value
        return f"{type(self).__name__}({f'{self.name}=' if self.name else ''}{value})"

    def has_value(self) -> bool:
        """Return whether the symbol is bound."""
        return self._value is not None

    def get_value(self) -> V | None:
        """Return the bound value, or None."""
        return self._value

    def set_value(self, value: Any) -> None:
        """Bind the symbol to `value`. Raises a `TileryError` if it is bound or disallows that."""
        if self._value is not None:
            raise create_call_error(f"{self} already has a value.")
        if not self.allows(converted := self._convert_value(value)):
            raise create_call_error(
                f"{self} must be {_format_choices(self.allowed)}, not {converted}."
            )
        self._value = converted

    def unwrap(self) -> V:
        """Return the bound value, or raise a `TileryError` if there is none."""
        if self._value is None:
            raise create_call_error(f"{self} has no value yet.")
        return self._value

    def allows(self, value: V) -> bool:
        """Return whether `value` is among the allowed values, or all values are allowed."""
        return not self.allowed or value in self.allowed

    def _convert_value(self, value: Any) -> V:
        raise NotImplementedError


def _format_choices(allowed: tuple[Any, ...]) -> str:
    return " or ".join(map(str, allowed))


class SymbolicSize(Symbol[int]):
    """A size or a stride that is bound once. `name` appears in error messages."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name)

    def _convert_value(self, value: Any) -> int:
        if not hasattr(value, "__index__"):
            raise ArgumentError(f"A size must be an integer, not {value!r}.")
        return int(value)


class SymbolicDType(Symbol[str]):
    """A dtype that is bound once, to one of `allowed` if any are given.

    Each is a name, or a NumPy or PyTorch dtype. `name` appears in error messages.
    """

    def _convert_value(self, value: Any) -> str:
        name = value if isinstance(value, str) else getattr(value, "__name__", str(value))
        name = name.removeprefix("torch.")
        return name if name in abi.MATCHER_DTYPES else str(DType(name))


class SymbolicDevice(Symbol[str]):
    """A device that is bound once, to one of `allowed` if any are given.

    Each is like "cpu" or "cuda:1", or "cuda" for any index. `name` appears in error messages.
    """

    def allows(self, value: str) -> bool:
        return super().allows(value) or value.partition(":")[0] in self.allowed

    def set_value(self, value: Any) -> None:
        name = self._convert_value(value)
        super().set_value(name if name == "cpu" or ":" in name else f"{name}:0")

    def _convert_value(self, value: Any) -> str:
        kind, _, index = str(value).partition(":")
        is_known = kind in abi.DEVICE_KINDS.values()
        if not is_known or (index and not index.isdecimal()):
            hint = format_suggestion(kind, abi.DEVICE_KINDS.values())
            raise ArgumentError(f"Unknown device {value!r}.{hint}")
        return kind if kind == "cpu" or not index else f"{kind}:{int(index)}"


class TensorMatcher:
    """A pattern that tensors are checked against.

    Each item of `shape` is an integer, a `SymbolicSize`, or -1 for an unnamed symbol. An omitted
    dtype or device clause is an unnamed symbol too, so it must be equal for all verified tensors.
    Each clause can be set once.
    """

    def __init__(self, shape: Sequence[int | SymbolicSize]) -> None:
        self._shape = list(map(_convert_size, shape))
        if any(isinstance(size, int) and size < 0 for size in self._shape):
            raise create_call_error(
                f"shape must have no negative size other than -1, but is {list(shape)}."
            )
        self._strides: list[int | SymbolicSize] | None = None
        self._dtype: Symbol[str] = SymbolicDType()
        self._device: Symbol[str] = SymbolicDevice()
        self._clauses: set[str] = set()

    def with_strides(self, strides: Sequence[int | SymbolicSize]) -> Self:
        """Require `strides`, in elements and in the form of `shape`, instead of contiguity.

        The stride of a dimension of size 1 binds an unbound symbol, but is never compared.
        """
        if len(strides) != len(self._shape):
            raise create_call_error(f"Expected {len(self._shape)} strides, got {len(strides)}.")
        self._add_clause("strides")
        self._strides = list(map(_convert_size, strides))
        return self

    def with_dtype(self, *allowed: Any) -> Self:
        """Require one of the `allowed` dtypes, or bind to a single `SymbolicDType`."""
        self._dtype = self._create_symbol("dtype", SymbolicDType, allowed)
        return self

    def with_device(self, *allowed: Any) -> Self:
        """Require one of the `allowed` devices, or bind to a single `SymbolicDevice`."""
        self._device = self._create_symbol("device", SymbolicDevice, allowed)
        return self

    def verify(self, tensor: object) -> Self:
        """Check the DLPack `tensor`, bind the unbound symbols to it, and return this matcher.

        A mismatch raises a `TileryError` and binds no symbol.
        """
        try:
            info = TensorInfo.from_tensor(tensor)
        except CONVERSION_ERRORS as error:
            raise create_call_error(f"Tensor match failed: {error}") from None
        checker = _Checker(info)
        apply_rules(checker, info, self._shape, self._strides, self._dtype, self._device)
        for symbol, value in checker.bindings.items():
            symbol.set_value(value)
        return self

    def _add_clause(self, clause: str) -> None:
        if clause in self._clauses:
            raise create_call_error(f"This matcher already has its {clause}.")
        self._clauses.add(clause)

    def _create_symbol(
        self, clause: str, kind: type[Symbol[str]], allowed: Sequence[Any]
    ) -> Symbol[str]:
        if len(allowed) == 1 and isinstance(allowed[0], list | tuple | set | frozenset):
            allowed = sorted(allowed[0], key=str)
        if not allowed or (len(allowed) > 1 and any(isinstance(x, Symbol) for x in allowed)):
            raise create_call_error(
                f"with_{clause} takes the allowed values, or one {kind.__name__}."
            )
        symbol = allowed[0] if isinstance(allowed[0], kind) else kind(*allowed)
        self._add_clause(clause)
        return symbol


def _convert_size(size: Any) -> int | SymbolicSize:
    if isinstance(size, SymbolicSize):
        return size
    if not hasattr(size, "__index__"):
        raise ArgumentError(f"Expected an integer or a SymbolicSize, got {size!r}.")
    return SymbolicSize() if size == -1 else int(size)


class _Checker:
    def __init__(self, tensor: TensorInfo) -> None:
        self.tensor = tensor
        self.bindings: dict[Symbol[Any], Any] = {}

    def match(self, subject: str, expected: Any, actual: Any, exempt: Any = False) -> None:
        name, value = None, expected
        if isinstance(expected, Symbol):
            name = expected.name
            if expected.has_value():
                value = expected.get_value()
            elif expected.allows(actual):
                value = self.bindings.setdefault(expected, actual)
            else:
                value = _format_choices(expected.allowed)
        if value != actual and not exempt:
            cause = format_mismatch(subject, name, value, actual)
            raise create_call_error(f"Tensor match failed: {cause}", self.tensor)
