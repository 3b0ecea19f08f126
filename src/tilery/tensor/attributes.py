"""The attributes of tensor and graph functions that the compiler reads."""

from typing import TypedDict

from tilery.base import DType
from tilery.ir import Var
from tilery.tensor.buffer import Buffer

#: Whether a `Schedule` has fixed the function's loops. The key is TVM's.
_ScheduleAttrs = TypedDict("_ScheduleAttrs", {"tirx.is_scheduled": bool}, total=False)


class FunctionAttrs(_ScheduleAttrs, total=False):
    """The type of each known attribute. A script may add others, which pass through unread."""

    private: bool  #: Has no entry point.
    name: str  #: The symbol of a variant that is not inlined.
    state: tuple[str, ...]  #: The names of the parameters that a call updates in place.
    output_names: tuple[str, ...]

    trusted: bool  #: Generated code, which gets no bounds checks and no default schedule.
    takes_sizes: bool  #: Receives its dynamic dimensions as scalar parameters.
    in_place: bool  #: Writes its result to its first parameter.
    preserve_sum_order: bool  #: Is exempt from the summation pass.
    elementwise: bool  #: A variant whose loops may fuse with those of adjacent calls.
    noinline: bool
    graph: bool  #: The host code of a graph function, which returns `outputs`.
    outputs: tuple[Buffer, ...]
    state_params: tuple[Buffer | Var, ...]

    abi: str  #: "c" for plain scalar parameters, no call context, and a result of type `returns`.
    returns: DType | str
    export: bool  #: Has external linkage.
    shared: bool  #: Has hidden linkage, for the other objects of its module.
    routine: bool  #: A shared microkernel, which is compiled once to its own object.
    baseline_isa: bool  #: Runs before the CPU check, so it uses no optional instructions.
    threads: int  #: The block size of a GPU kernel.
    resident: int  #: The minimum number of its blocks per multiprocessor.
