"""The state of a `Schedule`, and how a step is run, checked and recorded."""

from __future__ import annotations

import copy
import functools
import numbers
import operator
import random
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Concatenate, Self

from tilery.base import ArgumentError, IRError, format_suggestion
from tilery.ir import IRModule, Node, Var
from tilery.ir.recursion import raise_recursion_limit
from tilery.schedule.finalize import finalize_function
from tilery.schedule.legality import check_independent
from tilery.schedule.normalize import normalize_function
from tilery.schedule.program import Program, StepError, collect_blocks
from tilery.schedule.trace import STEPS, Handle, Step, Trace
from tilery.tensor import Block, For, PrimFunc
from tilery.tensor.verify import verify


class ScheduleError(IRError):
    """A step was rejected, and the schedule is unchanged. The message underlines the cause."""

    def __init__(
        self, reason: str, func: PrimFunc | None = None, culprits: tuple[Node, ...] = ()
    ) -> None:
        super().__init__(reason)
        self.reason, self.func, self.culprits = reason, func, culprits

    def __str__(self) -> str:
        if self.func is None or not self.culprits:
            return self.reason
        return f"{self.reason}\n\n{self.func.script(underline=self.culprits)}"


@dataclass(frozen=True, eq=False, repr=False)
class BlockHandle(Handle):
    function: str
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class LoopHandle(Handle):
    function: str
    var: Var


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Handle):
    """A sampled value. On replay, a step that takes it receives the replayed decision."""

    value: Any

    def __index__(self) -> int:
        return operator.index(self.value)


class Session:
    """The state of a `Schedule`: everything but its steps."""

    def __init__(self, mod: PrimFunc | IRModule, *, seed: int | None = None) -> None:
        if not isinstance(mod, PrimFunc | IRModule):
            kind = type(mod).__name__
            raise ArgumentError(f"mod must be a PrimFunc or an IRModule, not a {kind}.")
        self._source = IRModule({"main": mod}) if isinstance(mod, PrimFunc) else mod
        self._names = [n for n, f in self._source.functions.items() if isinstance(f, PrimFunc)]
        if not self._names:
            raise ArgumentError("The module has no tensor function to schedule.")
        self._default_function = self._names[0] if len(self._names) == 1 else "main"
        #: The function that the running step works on.
        self._function = self._default_function
        self._programs: dict[str, Program] = {}
        self._changed: frozenset[str] = frozenset()
        self._finalized: IRModule | None = None
        self._steps: list[Step] = []
        self._handles: set[Handle] = set()
        self._rng = random.Random(seed)
        #: What the running step records instead of an argument: a decision or an index map.
        self._recorded_args: dict[str, Any] = {}

    @property
    def mod(self) -> IRModule:
        """The module after the steps so far."""
        if self._finalized is None:
            with raise_recursion_limit():
                changed = {name: finalize_function(self._programs[name]) for name in self._changed}
            self._finalized = self._source.with_functions(changed)
        return self._finalized

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._steps))

    def show(self) -> None:
        """Print the module and the trace."""
        self.mod.show()
        self.trace.show()

    def seed(self, seed: int) -> None:
        """Seed the random generator of the sampling steps."""
        self._rng.seed(seed)

    def copy(self) -> Self:
        """Return an independent copy. The existing handles are valid in both schedules."""
        clone = copy.copy(self)
        clone._programs, clone._steps = dict(self._programs), list(self._steps)
        clone._handles, clone._rng = set(self._handles), random.Random(self._rng.random())
        return clone

    def get(self, handle: BlockHandle | LoopHandle | Sample) -> Any:
        """Return the `Block`, the `For` or the value that `handle` currently refers to."""
        try:
            return handle.value if isinstance(handle, Sample) else self._resolve_node(handle)
        except StepError as error:
            raise ScheduleError(f"Cannot get {handle!r}: {error}.") from None

    @property
    def _program(self) -> Program:
        name = self._function
        if name not in self._names:
            raise StepError(
                f"{name!r} is not one of the tensor functions ({', '.join(self._names)}): "
                "choose one with work_on"
            )
        if name not in self._programs:
            verify(self._source[name], self._source.functions)
            self._programs[name] = normalize_function(self._source[name])
        return self._programs[name]

    def _commit(self, program: Program, changed: Collection[Var] | None = None) -> None:
        """Check and store `program`. If `changed` is set, only those loops are checked again."""
        check_independent(program, program.concurrent_loops if changed is None else changed)
        self._programs[self._function] = program
        self._changed |= {self._function}
        self._finalized = None

    def _check_handle(self, handle: Any, kind: type[BlockHandle | LoopHandle]) -> None:
        if not isinstance(handle, kind):
            expected = "block" if kind is BlockHandle else "loop"
            raise StepError(f"expected a {expected}, but got {handle!r:.60}")
        if handle not in self._handles:
            raise StepError(f"{handle!r} comes from another schedule")
        self._function = handle.function

    def _resolve_block_name(self, block: BlockHandle | str) -> str:
        if not isinstance(block, str):
            self._check_handle(block, BlockHandle)
            return block.name
        names = [node.name for node in collect_blocks(self._program.func.body)]
        if block not in names:
            hint, known = format_suggestion(block, names), ", ".join(names) or "none"
            raise StepError(f"there is no block {block!r}.{hint} Blocks: {known}")
        return block

    def _resolve_loop(self, loop: LoopHandle) -> Var:
        self._check_handle(loop, LoopHandle)
        return loop.var

    def _resolve_node(self, handle: BlockHandle | LoopHandle | str) -> Block | For:
        if isinstance(handle, LoopHandle):
            var = self._resolve_loop(handle)
            return self._program.find_loop(var)[1]
        name = self._resolve_block_name(handle)
        return self._program.find_block(name)[1]

    def _resolve_value(self, value: Any) -> Any:
        """Return a number, a string or a tuple of those, with samples replaced by their values."""
        if isinstance(value, Sample):
            if value not in self._handles:
                raise StepError(f"{value!r} comes from another schedule")
            return value.value
        if isinstance(value, tuple | list):
            return tuple(map(self._resolve_value, value))
        if value is None or isinstance(value, int | float | str):
            return value
        raise StepError(f"expected numbers or strings, but got a {type(value).__name__}")

    def _resolve_int(self, value: Any) -> int:
        if not isinstance(number := self._resolve_value(value), int) or abs(number) >= 1 << 30:
            raise StepError(f"expected an integer below 2**30, but got {value!r:.60}")
        return number

    def _register_handle[H: Handle](self, kind: Callable[..., H], prefix: str, *fields: Any) -> H:
        self._handles.add(handle := kind(f"{prefix}{len(self._handles)}", *fields))
        return handle

    def _create_block_handle(self, name: str) -> BlockHandle:
        return self._register_handle(BlockHandle, "b", self._function, name)

    def _create_loop_handle(self, var: Var) -> LoopHandle:
        return self._register_handle(LoopHandle, "l", self._function, var)

    def _create_sample(self, value: Any) -> Sample:
        return self._register_handle(Sample, "v", value)


def record_step[S: Session, **P, R](
    method: Callable[Concatenate[S, P], R],
) -> Callable[Concatenate[S, P], R]:
    """Decorate a step, to record it in the trace or convert its rejection to `ScheduleError`."""
    name = method.__name__
    names = method.__code__.co_varnames[1 : method.__code__.co_argcount]
    STEPS.add(name)

    @functools.wraps(method)
    def run_step(self: S, /, *args: P.args, **options: P.kwargs) -> R:
        self._function, self._recorded_args = self._default_function, {}
        positional = _normalize_argument(args)
        keywords = {key: _normalize_argument(value) for key, value in options.items()}
        try:
            with raise_recursion_limit():
                result = method(self, *positional, **keywords)
        except StepError as error:
            program = self._programs.get(str(self._function))
            func = error.func or (program.func if program else None)
            raise ScheduleError(f"Cannot {name}: {error}.", func, error.nodes) from None
        for key, value in self._recorded_args.items():
            if key in names[: len(positional)]:
                index = names.index(key)
                keywords |= dict(zip(names[index:], positional[index:]))
                positional = positional[:index]
            keywords[key] = value
        outputs: Any = list(result) if isinstance(result, list) else result
        self._steps.append(Step(name, tuple(positional), keywords, outputs))
        return result

    return run_step


def _normalize_argument(value: Any) -> Any:
    """Return a copy of `value` that consists of lists and built-in numbers."""
    if isinstance(value, tuple | list):
        return [_normalize_argument(item) for item in value]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value
