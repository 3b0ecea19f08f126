"""Outlining of a loop that is bound to blocks or threads into a flat kernel."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tilery.arith import is_same_size
from tilery.base import BOOL, HANDLE, INT32, INT64, IRError, Target
from tilery.ir import (
    Expr,
    Node,
    Prim,
    Text,
    Var,
    const,
    find,
    get_constant_int,
    intrinsic,
    maximum,
    rewrite,
    structural_equal,
    substitute,
    walk,
)
from tilery.lower.flatten import flatten_function
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.summation import bound_rounding_errors
from tilery.runtime.cuda.image import ERROR_RECORD_WORDS, Kernel
from tilery.script.tirx.cuda import TENSOR_MAP
from tilery.targets.cuda.storage import lower_layouts, plan_shared_memory
from tilery.targets.cuda.threads import BLOCK_TAGS, THREAD_TAGS, get_block_size, is_bound
from tilery.tensor import (
    Alloc,
    Assert,
    Axis,
    Bind,
    Body,
    Buffer,
    Declare,
    For,
    FunctionAttrs,
    If,
    Invoke,
    Jump,
    PrimFunc,
    loop,
)
from tilery.tensor.access import has_early_exit
from tilery.tensor.verify import make_underlined_error

#: The LLVM intrinsic that reads the special register of each thread tag.
SPECIAL_REGISTERS = {
    tag: f"llvm.nvvm.read.ptx.sreg.{'tid' if tag in THREAD_TAGS else 'ctaid'}.{tag[-1]}"
    for tag in BLOCK_TAGS + THREAD_TAGS
}
_MAX_THREADS, _BARRIER = 1024, "bar.sync 0;"
#: The maximum size of a thread-local buffer that compensated summation may add.
_MAX_LOCAL_ELEMENTS = 1024
CPU_ONLY = ("call_extern", "call_llvm_intrin", "call_pointer", "function_address", "context")
#: The PTX 8.0 limit on kernel parameters, minus the two words for reporting a failed check.
_MAX_PARAMETER_BYTES = 4352 - 16
#: For each kernel parameter, its kind in `Kernel.params` and the words that the host passes.
_Parameters = dict[Var | Buffer, tuple[str, tuple[Expr, ...]]]


def outline_kernel(
    root: For, name: str, source: PrimFunc, views: set[Buffer], target: Target
) -> tuple[Kernel, PrimFunc, list[Expr]]:
    """Return the kernel of `root`, a loop of `source`, with its function and launch arguments."""
    extents, maps = _get_launch_extents(root, source), _collect_tensor_maps(root, source)
    body = _unbind_threads(substitute(root, maps), extents, source)
    free = _collect_free_symbols(body)
    params = _classify_parameters(free, views)
    params |= {var: ("map", call.args[1:]) for call, var in maps.items()}
    kinds = [kind for kind, _ in params.values()]
    if 8 * len(kinds) + (120 + 56) * kinds.count("map") > _MAX_PARAMETER_BYTES:  # With padding.
        raise IRError(f"{name} would take {len(kinds)} tensors and sizes: too many for a GPU.")
    inherited = all(x in source.params for x in find(free, Var) if x.dtype is not HANDLE)
    attrs: FunctionAttrs = {
        "takes_sizes": inherited and source.attrs.get("takes_sizes", False),
        "threads": get_block_size(extents),
        "resident": int(root.annotations.get("resident", 0)),
    }
    function, shared, reports = _flatten_kernel(PrimFunc(tuple(params), body, attrs), target)
    symbol = re.sub(r"\W|^(?=[\d_])", "k", name, flags=re.ASCII)
    sizes = [extents.get(tag, const(1)) for tag in BLOCK_TAGS + THREAD_TAGS]
    words = [*sizes, *(word for _, values in params.values() for word in values)]
    return Kernel(symbol, kinds, shared, reports), function, words


def collect_messages(root: object) -> list[str]:
    texts = [x.args[2] for x in find(root, Prim) if x.op == "checked"]
    return [x.message for x in find(root, Assert)] + [x.value for x in find(texts, Text)]


def is_extern_call(item: object, name: str) -> bool:
    match item:
        case Prim(op="call_extern", args=(Text(value=called), *_)):
            return called == name
    return False


def _collect_tensor_maps(root: For, source: PrimFunc) -> dict[Prim, Var]:
    """Return a parameter for each tensor map. Structurally equal maps share one."""
    maps: dict[Prim, Var] = {}
    for call in (x for x in find(root, Prim) if is_extern_call(x, TENSOR_MAP)):
        if not set(_collect_free_symbols(root)).issuperset(collect_symbols(call)):
            raise make_underlined_error("A tensor map must be known at the launch.", source, call)
        equal = (var for other, var in maps.items() if structural_equal(other, call))
        maps[call] = next(equal, Var("tensor_map", HANDLE))
    return maps


def _classify_parameters(free: list[Var | Buffer], views: set[Buffer]) -> _Parameters:
    """Return a parameter for each `free` symbol. The alignment of `views` is unknown."""
    params: _Parameters = {}
    for symbol in free:
        if isinstance(symbol, Buffer):
            params[symbol] = "address" if symbol in views else "aligned", (symbol.address(),)
        elif symbol.dtype.lanes > 1:
            raise IRError(f"The vector {symbol.name!r} cannot be passed to a kernel.")
        else:
            params[symbol] = "address" if symbol.dtype is HANDLE else "scalar", (symbol,)
    return params


def _flatten_kernel(kernel: PrimFunc, target: Target) -> tuple[PrimFunc, int, str]:
    """Return the function for the emitter, its shared memory in bytes, and its `Kernel.reports`."""
    flat = bound_rounding_errors(
        flatten_function(lower_layouts(kernel), {}, target), _MAX_LOCAL_ELEMENTS
    )
    body, shared = plan_shared_memory(rewrite(flat.body, _bind_special_register), target)
    named = {p: Var(f"{p.name}_data", HANDLE) for p in flat.params if p not in kernel.params}
    params, body = substitute((flat.params, body), named)
    has_checks = bool(collect_messages(body))
    has_indices = any(isinstance(p, Buffer) and p.dtype.is_integer for p in kernel.params)
    if not (has_checks or has_indices):
        return PrimFunc(params, body, kernel.attrs), shared, ""
    # Return early after a failed launch, whose unwritten outputs must not be used as indices.
    record, launch = Var("record", HANDLE), Var("launch")
    words = Buffer.create("record", (ERROR_RECORD_WORDS,), INT64)
    stop = If((words[0] > 0) & (words[0] < launch), (Jump("return"),))
    params, body = (*params, record, launch), (Declare(words, record), stop, *body)
    return PrimFunc(params, body, kernel.attrs), shared, "fails" if has_checks else "looks"


def _collect_free_symbols(root: object) -> list[Var | Buffer]:
    items = list(walk(root))
    defined: set[Node] = {item.var for item in items if isinstance(item, Bind | For | Axis)}
    defined.update(item.buffer for item in items if isinstance(item, Alloc | Declare))
    return [item for item in items if isinstance(item, Var | Buffer) and item not in defined]


def _get_launch_extents(root: For, source: PrimFunc) -> dict[str, Expr]:
    """Return the maximum extent of the loops that are bound to each tag."""
    extents: dict[str, Expr] = {}
    launch_symbols = set(_collect_free_symbols(root))
    for stmt in filter(is_bound, find(root, For)):
        tag = stmt.thread or ""
        if tag in THREAD_TAGS and get_constant_int(stmt.extent) is None:
            raise make_underlined_error(f"The extent of {tag} must be a constant.", source, stmt)
        if not launch_symbols.issuperset(collect_symbols(stmt.extent)):
            raise make_underlined_error(
                f"The extent of {tag} must be known at the launch.", source, stmt
            )
        extent = stmt.extent.astype(INT64)
        is_new = tag not in extents or is_same_size(extents[tag], extent)
        extents[tag] = extent if is_new else maximum(extents[tag], extent)
    threads, z = get_block_size(extents), get_constant_int(extents.get("threadIdx.z", 1), 0)
    if not 0 < threads <= _MAX_THREADS or z > 64:
        limits = f"A block has 1 to {_MAX_THREADS} threads, and up to 64 along z"
        raise make_underlined_error(f"{limits}; got {threads}, with {z} along z.", source, root)
    return extents


def _unbind_threads(root: For, extents: Mapping[str, Expr], source: PrimFunc) -> Body:
    """Return one thread's body, inside one loop per tag, whose ranges flattening uses."""
    variables = {tag: Var(tag.replace("Idx.", "_")) for tag in extents}

    def unbind_loop(item: Node) -> Node | None:
        if isinstance(item, Invoke):
            raise IRError(f"On a GPU, a kernel cannot call {item.callee!r}, which is not inlined.")
        if isinstance(item, Prim) and item.op in CPU_ONLY:
            raise make_underlined_error(f"A GPU has no {item.op}.", source, item)
        if isinstance(item, Prim) and item.op in ("thread_count", "prefetch"):
            return const(1, item.dtype)
        if not isinstance(item, For) or not is_bound(item):
            return None
        var, tag = variables[item.thread or ""], item.thread or ""
        iteration: Body = (Bind(item.var, (item.start + var).astype(item.var.dtype)), *item.body)
        if any(has_early_exit(stmt, ("break", "continue")) for stmt in iteration):
            iteration = (loop(Var("once"), 1, iteration),)
        is_full = is_same_size(item.extent, extents[tag])
        if (
            not is_full
            and tag in THREAD_TAGS
            and _BARRIER in {x.value for x in find(iteration, Text)}
        ):
            raise IRError(f"A loop over {tag} with a barrier must span all of its threads.")
        return If(const(True, BOOL) if is_full else var < item.extent, iteration)

    body: Body = (rewrite(root, unbind_loop),)
    for tag, var in variables.items():
        body = (loop(var, extents[tag], body).replace(annotations={"tag": tag}),)
    return body


def _bind_special_register(item: Node) -> Body | None:
    if isinstance(item, For) and (tag := item.annotations.get("tag")):
        value = intrinsic("call_llvm_intrin", INT32, SPECIAL_REGISTERS[tag])
        return (Bind(item.var, value.astype(INT64)), *item.body)
    if isinstance(item, Alloc) and get_constant_int(item.buffer.shape[0]) is None:
        raise IRError(f"In a kernel, the size of {item.buffer.name!r} must be a constant.")
    return None
