"""The meaning of a fused kernel as serial scalar loops, which any target can start from."""

from __future__ import annotations

from tilery.ir import rewrite
from tilery.lower.kernels import Attention, Contraction, Kernel
from tilery.lower.nest.loop_nest import LoopNest, RowwiseKernel
from tilery.tensor import Alloc, Body, Load, TileCall, store
from tilery.tensor.tiles import defining_loops


def emit_plain_loops(kernel: Kernel) -> Body:
    """Return the statements of `kernel`, which `prepare_kernel` must not have changed."""
    match kernel:
        case LoopNest():
            return _emit_nest(kernel, kernel.destination)
        case Contraction():
            return _emit_nest(kernel.to_loop_nest(), kernel.destination)
        case RowwiseKernel():
            loops = (stmt for nest in kernel.nests for stmt in emit_plain_loops(nest))
            return (*map(Alloc, kernel.private), *loops)
        case Attention():
            steps = kernel.first, kernel.middle, kernel.second
            return (Alloc(kernel.first.buffer), *(x for s in steps for x in emit_plain_loops(s)))
    # A `Program` may contain tile calls, for which the target need not have variants.
    return rewrite(kernel.body, lambda x: defining_loops(x) if isinstance(x, TileCall) else None)


def _emit_nest(nest: LoopNest, destination: Load) -> Body:
    if reduction := nest.get_reduction(destination):
        return nest.axes.emit_loops(reduction.emit_element(nest.reduce_axes.emit_loops))
    return nest.axes.emit_loops((store(destination, nest.value),))
