"""Fused kernels: what the stages of a graph become, before a target gives them loops."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.ir import Expr, Node, Prim, Var, node
from tilery.lower.nest.loop_nest import IterationDomain, LoopNest, RowwiseKernel
from tilery.tensor import Buffer, Load
from tilery.tensor.compute import Program
from tilery.tensor.gemm_format import GemmFormat

ROW_MAJOR = GemmFormat()


@node
class Contraction(Node):
    """`destination = value`, where `value` uses `accumulator`: Σ `lhs * rhs` over `k_axes`.

    `lhs` does not depend on `n_axes`, nor `rhs` on `m_axes`. A backend sets the `gemm` `variant`
    that it chose, if any, and its `format`. It replaces a constant `rhs` by `weights`, whose
    constant is an array or a `QuantizedWeight`.
    """

    batch_axes: IterationDomain
    m_axes: IterationDomain
    n_axes: IterationDomain
    k_axes: IterationDomain
    lhs: Expr
    rhs: Expr
    accumulator: Var
    value: Expr
    destination: Load
    variant: str = ""
    weights: Buffer | None = None
    #: The default has an empty name, which stored tuning keys depend on.
    format: GemmFormat = ROW_MAJOR
    fingerprint_tag = "Product"

    @property
    def buffer(self) -> Buffer:
        return self.destination.buffer

    def to_loop_nest(self) -> LoopNest:
        """Return the same reduction as a loop nest, to be stored at `destination`."""
        axes = self.batch_axes + self.m_axes + self.n_axes
        lhs, rhs = (operand.astype(self.accumulator.dtype) for operand in (self.lhs, self.rhs))
        return LoopNest(
            self.buffer, axes, self.value, "add", self.k_axes, lhs * rhs, self.accumulator
        )


@node
class Attention(Node):
    """Two contractions on the same rows, and the row-wise stages, such as softmax, between them.

    The first `outer_axis_count` axes of `first.buffer` index the rows.
    """

    first: Contraction
    outer_axis_count: int
    middle: RowwiseKernel
    second: Contraction

    @property
    def buffer(self) -> Buffer:
        return self.second.buffer


type Kernel = LoopNest | Contraction | RowwiseKernel | Attention | Program


def get_output_buffers(kernel: Kernel) -> tuple[Buffer, ...]:
    """Return the buffers that `kernel` writes and that outlive it."""
    if isinstance(kernel, RowwiseKernel):
        return tuple(nest.buffer for nest in kernel.nests if nest.buffer not in kernel.private)
    return kernel.outputs if isinstance(kernel, Program) else (kernel.buffer,)


def strip_float32_cast(value: Expr) -> Expr:
    """Return the operand of `value` if that casts a 16-bit float to float32, else `value`."""
    if isinstance(value, Prim) and value.op == "cast" and value.dtype == "float32":
        if value.args[0].dtype in ("float16", "bfloat16"):
            return value.args[0]
    return value


@dataclass(frozen=True)
class KernelOrigin:
    """What one call of a kernel computes, in the terms of the user's model."""

    #: The names of its source nodes, other than those that only reshape or cast.
    nodes: tuple[str, ...] = ()
    #: The shapes of its inputs that are not constant, and of its outputs, as they are stored.
    input_shapes: tuple[tuple[Expr, ...], ...] = ()
    output_shapes: tuple[tuple[Expr, ...], ...] = ()
    #: M, N and K of its first GEMM, if it has one.
    gemm_sizes: tuple[Expr, ...] = ()
