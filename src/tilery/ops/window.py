"""The geometry of a window that slides over the spatial axes of a channels-first tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add, sub
from typing import Any

from tilery.arith import Analyzer, simplify_size
from tilery.ir import (
    Expr,
    ExprLike,
    as_expr,
    ceildiv,
    get_constant_int,
    if_then_else,
    maximum,
    minimum,
)
from tilery.ops.common import Ints, Sizes, all_of, check
from tilery.ops.movement import permute_dims
from tilery.tensor.compute import Index, Tensor, compute, materialize, require

#: The layout letters of 1, 2 and 3 spatial axes.
SPATIAL_LAYOUTS = ("W", "HW", "DHW")


def check_image_rank(x: Tensor) -> None:
    check(x.ndim > 2, f"The data must have batch, channel and spatial axes; got rank {x.ndim}.")


def expand_per_axis(value: Ints, rank: int, name: str, minimum: int = 1) -> tuple[int, ...]:
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    values = values * rank if len(values) == 1 else values
    valid = len(values) == rank and all(isinstance(v, int) and v >= minimum for v in values)
    check(valid, f"{name} must be {rank} integers of at least {minimum}, not {value}.")
    return values


def split_padding(padding: ExprLike | Sizes, rank: int) -> tuple[Index, Index]:
    """Return (begins, ends) from one width, one per axis, or all begins and then all ends."""
    widths = tuple(map(as_expr, padding if isinstance(padding, Sequence) else [padding]))
    check(len(widths) in (1, rank, 2 * rank), f"Rank {rank} cannot have {len(widths)} paddings.")
    widths *= 2 * rank // len(widths)
    return widths[:rank], widths[rank:]


class Window:
    def __init__(
        self,
        sizes: Index,
        kernel: Sizes,
        strides: Ints,
        padding: ExprLike | Sizes,
        dilation: Ints,
        ceil_mode: bool = False,
    ) -> None:
        rank = len(sizes)
        check(rank and len(kernel) == rank, f"The kernel has rank {len(kernel)}, not {rank}.")
        self.sizes, self.kernel = sizes, tuple(map(as_expr, kernel))
        self.strides = expand_per_axis(strides, rank, "strides")
        self.dilation = expand_per_axis(dilation, rank, "dilation")
        self.before, self.after = split_padding(padding, rank)
        self._ceil_mode = ceil_mode
        self.shape = tuple(self._get_output_size(axis) for axis in range(rank))
        #: The axes on which some window extends into the padding.
        self.padded = [axis for axis in range(rank) if self._reads_padding(axis)]

    def _get_span(self, axis: int) -> Expr:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1

    def _get_output_size(self, axis: int) -> Expr:
        stride, reach = self.strides[axis], self.sizes[axis] + self.before[axis]
        slack = reach + self.after[axis] - self._get_span(axis)
        count = slack // stride + 1
        if self._ceil_mode:  # No window starts in the padding at the end.
            count = minimum(ceildiv(slack, stride) + 1, ceildiv(reach, stride))
        message = "A window of {} does not fit a padded size of {}."
        require(count >= 0, message, self._get_span(axis), reach + self.after[axis])
        return simplify_size(count)

    def _reads_padding(self, axis: int) -> bool:
        end = (self.shape[axis] - 1) * self.strides[axis] + self._get_span(axis)
        unpadded_count = (self.sizes[axis] - self._get_span(axis)) // self.strides[axis] + 1
        analyzer = Analyzer(sizes=True)
        fits = analyzer.can_prove(end <= self.sizes[axis])
        fits = fits or analyzer.can_prove_equal(self.shape[axis], unpadded_count)
        return get_constant_int(self.before[axis]) != 0 or not fits

    def restrict_to_axis(self, axis: int, sizes: Index) -> Window:
        """Return a window over `sizes` that slides like this one, but only along `axis`."""

        def keep_axis(values: Sequence[Any], default: int) -> list[Any]:
            return [value if i == axis else default for i, value in enumerate(values)]

        kernel, strides = keep_axis(self.kernel, 1), keep_axis(self.strides, 1)
        dilation = keep_axis(self.dilation, 1)
        padding = keep_axis(self.before, 0) + keep_axis(self.after, 0)
        return Window(sizes, kernel, strides, padding, dilation, self._ceil_mode)

    def get_data_index(self, output: Index, tap: Index) -> Index:
        """Return the data index of `tap` of the window at the index `output`."""
        steps = zip(output, self.strides, tap, self.dilation, self.before)
        return tuple(p * stride + k * gap - before for p, stride, k, gap, before in steps)

    def count_skipped(self, axis: int, output: Expr) -> Expr:
        """Return the number of taps of the window at `output` that precede the data."""
        overhang = maximum(self.before[axis] - output * self.strides[axis], 0)
        return ceildiv(overhang, self.dilation[axis])

    def is_inside(self, index: Index) -> Expr:
        return all_of((index[axis] >= 0) & (index[axis] < self.sizes[axis]) for axis in self.padded)

    def make_reader(self, x: Tensor, from_copy: bool) -> Callable[[Index, Index, Index], Expr]:
        """Return a function of (batch, channel), output index and tap that loads `x`, or 0.

        With `from_copy` it reads a padded copy of `x`, which needs no bounds check.
        """

        def load_element(outer: Index, index: Index) -> Expr:
            return if_then_else(self.is_inside(index), x[outer + index], 0)

        if not (from_copy and self.padded):
            return lambda outer, output, tap: load_element(outer, self.get_data_index(output, tap))
        shape = x.shape[:2] + tuple(map(sum, zip(self.before, self.sizes, self.after)))
        copy = compute(shape, lambda i: load_element(i[:2], tuple(map(sub, i[2:], self.before))))
        copy = materialize(copy)
        return lambda nc, i, tap: copy[*nc, *map(add, self.get_data_index(i, tap), self.before)]


def convert_layout(x: Tensor, source: str, target: str) -> Tensor:
    """Permute the axes of `x` from the layout `source` to the layout `target`."""
    is_permutation = sorted(source) == sorted(target)
    check(is_permutation, f"The layout {source!r} is not a permutation of {target!r}.")
    check(x.ndim == len(source), f"The layout {source!r} does not fit a rank of {x.ndim}.")
    return x if source == target else permute_dims(x, axes=[source.index(axis) for axis in target])
