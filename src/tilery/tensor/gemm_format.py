"""The interface through which a `gemm` variant declares its operand formats and packs them."""

from __future__ import annotations

import copyreg
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilery.base import DType
from tilery.base.precision import PrecisionPolicy, WeightFormat
from tilery.ir import Expr, ExprLike, Var
from tilery.tensor.buffer import Packed
from tilery.tensor.quantized import QuantizedWeight
from tilery.tensor.stmt import PrimFunc


class GemmFormat:
    """The operand formats of a GEMM microkernel. This base class has plain row-major operands.

    An instance must be hashable, and equal instances must generate the same functions. A `Packed`
    layout holds the instance. Scripts, fingerprints and pickled layouts hold its `str`.
    """

    #: Whether floats are rounded to fixed point, and so need the K axis rescaled first.
    needs_equilibration: bool = False
    #: Up to this M the microkernel is bound by reading the rhs, and receives wide blocks of it.
    max_streamed_m: int = 0

    def __init_subclass__(cls) -> None:
        # Fingerprints hash the repr, and the one that `dataclass` adds may vary between processes.
        cls.__repr__ = GemmFormat.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        return repr(str(self))

    def __str__(self) -> str:
        """Return a name that differs between unequal instances."""
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        name = "" if type(self) is GemmFormat else type(self).__name__
        return ":".join([name, *(str(getattr(self, field.name)) for field in fields)])

    @property
    def tile_shape(self) -> tuple[int, int]:
        """The rows and columns of a register tile. Templates work in multiples of them."""
        return 1, 16

    @property
    def gemv_format(self) -> Self | None:
        """A format for the same constant rhs whose lhs packs faster, up to `max_streamed_m`."""
        return None

    @property
    def packs_rhs(self) -> bool:
        return self.rhs_layout(Var("k")) is not None

    def lhs_layout(self, k: Expr) -> Packed | None:
        """Return the layout of an M × `k` lhs, or None for row-major."""
        return None

    def rhs_layout(self, k: Expr) -> Packed | None:
        """Return the layout of a `k` × N rhs, or None for row-major."""
        return None

    def pack_lhs(self, dtype: DType, row_offset: ExprLike) -> PrimFunc:
        """Return a function (packed, source) that packs rows, from `row_offset` in a panel on."""
        raise NotImplementedError

    def pack_rhs(self, dtype: DType, source_dtype: DType) -> PrimFunc:
        """Return a function (packed, source) that packs columns, from the start of a panel on.

        It also runs at compile time, for constant weights. `source` may have any strides.
        """
        raise NotImplementedError

    def emit_microkernel(self, dtype: DType, lhs_dtype: DType, rhs_dtype: DType) -> PrimFunc:
        """Return a function (result, lhs, rhs) that overwrites `result` with the matrix product."""
        raise NotImplementedError

    # Constant weights

    def list_tuning_options(self) -> Mapping[str, Sequence[Any]]:
        """Return, by name, the JSON values that the tuner may try. The first is this format's."""
        return {}

    def apply_tuning_options(self, **options: Any) -> Self:
        """Return the format that has one of the listed values for each option."""
        return self

    def specialize(
        self, weights: np.ndarray | QuantizedWeight, policy: PrecisionPolicy, m: int
    ) -> Self:
        """Return the format for the constant rhs `weights`, given an estimate of M."""
        return self

    def list_specializations(self) -> Sequence[Self]:
        """Return the results of `specialize`, so that a script or a tuning worker can name them."""
        return [self]

    @property
    def weight_format(self) -> WeightFormat | None:
        """If not None, constant weights go through `pack_quantized_rhs` instead of `pack_rhs`."""
        return None

    def can_pack(self, weight: QuantizedWeight) -> bool:
        """Return whether a specialization takes `weight`, which arrived quantized, as it is."""
        return False

    def create_quantizer(self, source_dtype: DType) -> Callable[[np.ndarray], QuantizedWeight]:
        """Return a function that quantizes whole panels of a matrix to `weight_format`."""
        raise NotImplementedError

    def pack_quantized_rhs(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        """Fill `panels`, which has one row of zeroed bytes for each panel of `weight`."""
        raise NotImplementedError


def _reduce_layout(layout: Packed) -> tuple[Any, ...]:
    """Replace the format by its name, since the process that unpickles it may lack its class."""
    return Packed, (str(layout.format), layout.axis, layout.group, layout.record)


copyreg.pickle(Packed, _reduce_layout)
