"""Weight matrices that are stored as integers with per-group scales."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilery.base import ArgumentError, IRError
from tilery.ir import Node, node
from tilery.tensor.packed_integers import PackedIntegers

#: The rows of `data` that share a row of `scale_factors` or `offset_factors`.
SUPERBLOCK_SIZE = 256


def sort_by_group(groups: np.ndarray, k: int, group_size: int, name: str) -> np.ndarray | None:
    """Return the order of `k` rows that makes their `groups` contiguous, or None if they are.

    `name` is that of the tensor `groups`, which act-order quantizers call g_idx.
    """
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], np.arange(k) // group_size):
        raise IRError(f"{name} must assign {group_size=} of the {k} rows to each group.")
    return None if np.array_equal(order, np.arange(k)) else order


class _WeakReferenceable(Node):
    __slots__ = ("__weakref__",)


@node
class QuantizedWeight(_WeakReferenceable):
    """The K × N float32 matrix `((data - zero_points) * scales + offsets) * channel_scales`.

    It has the array attributes of that matrix, so it can be the constant rhs of a contraction.
    A `GemmFormat` that cannot pack it receives the dequantized matrix.
    """

    #: K × N integers of at most `bits` bits. `np.asarray` returns them as one per element.
    data: np.ndarray | PackedIntegers
    #: One row for each `group_size` rows of `data`. The last group may be shorter.
    scales: np.ndarray
    zero_points: np.ndarray | None
    group_size: int
    bits: int
    #: One per column, for `scales` that are themselves quantized.
    channel_scales: np.ndarray | None = None
    #: In the shape of `scales`, for formats that store each group's minimum.
    offsets: np.ndarray | None = None
    #: One row for each 256 rows of `data`, by which their `scales` or `offsets` are multiplied.
    scale_factors: np.ndarray | None = None
    offset_factors: np.ndarray | None = None
    #: If not empty, `data` is unsigned, and each element stands for the int8 at that index here.
    codebook: tuple[int, ...] = ()
    ndim = 2
    dtype = np.dtype(np.float32)

    def __post_init__(self) -> None:
        data, bits, group_size = self.data, self.bits, self.group_size
        if data.ndim != 2 or data.dtype.kind not in "iu" or not 0 < bits <= 8 * data.itemsize:
            raise ArgumentError(f"data ({data.dtype}{data.shape}) is not a matrix of {bits=}.")
        if group_size < 1:
            raise ArgumentError(f"group_size ({group_size}) must be positive.")
        for name, array in self.column_parameters.items():
            length = SUPERBLOCK_SIZE if name.endswith("_factors") else group_size
            rows = () if name == "channel_scales" else (-(-len(self) // length),)
            if array.shape != (expected := (*rows, data.shape[1])):
                raise ArgumentError(f"{name} has the shape {array.shape}, expected {expected}.")
            if name.endswith("_factors") and SUPERBLOCK_SIZE % group_size:
                raise ArgumentError(f"With {name}, {group_size=} must divide {SUPERBLOCK_SIZE}.")
        if self.offset_factors is not None and self.offsets is None:
            raise ArgumentError("offset_factors requires offsets.")
        if self.codebook and (len(self.codebook) != 1 << bits or data.dtype.kind != "u"):
            raise ArgumentError(
                f"codebook requires unsigned data and {1 << bits} values ({bits=})."
            )
        if self.codebook and isinstance(data, np.ndarray) and data.max(initial=0) >> bits:
            raise ArgumentError(f"data has the index {data.max()}, which codebook lacks.")
        if not all(type(value) is int and -128 <= value < 128 for value in self.codebook):
            raise ArgumentError(f"codebook ({self.codebook}) must hold integers from -128 to 127.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def size(self) -> int:
        return len(self) * self.shape[1]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def packed_bytes(self) -> int:
        """The size of the fields, with `bits` bits for each element of `data`."""
        return self.size * self.bits // 8 + sum(x.nbytes for x in self.column_parameters.values())

    @property
    def column_parameters(self) -> dict[str, np.ndarray]:
        """The array fields apart from `data` that are not None, by name."""
        fields = {name: getattr(self, name) for name in self.field_names if name != "data"}
        return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The array fields that are not None, by name."""
        return {"data": np.asarray(self.data), **self.column_parameters}

    @property
    def encoding(self) -> Hashable:
        """A key that is equal for the weights whose columns can be concatenated."""
        dtypes = tuple((name, array.dtype) for name, array in self.column_parameters.items())
        data_type = isinstance(self.data, PackedIntegers), self.data.dtype
        return len(self), self.bits, self.group_size, self.codebook, data_type, dtypes

    @staticmethod
    def from_affine(
        data: np.ndarray,
        scales: np.ndarray,
        zero_points: np.ndarray | None = None,
        *,
        group_size: int = 0,
        bits: int = 8,
    ) -> QuantizedWeight:
        """Return `(data - zero_points) * scales`, as `DequantizeLinear` defines it.

        The parameters broadcast to one row per group, and `zero_points` may be floats. A
        `group_size` of 0 stands for all of K.
        """
        group_size, offsets = group_size or len(data), None
        shape = -(-len(data) // group_size), data.shape[1]
        scales = scales if scales.dtype == np.float16 else scales.astype(np.float32)
        scales = np.broadcast_to(scales, shape)
        if zero_points is None or not zero_points.any():
            return QuantizedWeight(data, scales, None, group_size, bits)
        zero_points = np.broadcast_to(zero_points, shape)
        if zero_points.dtype != data.dtype:
            values = zero_points.astype(np.float32)
            if np.isin(values, np.arange(1 << bits)).all():
                zero_points = values.astype(data.dtype)
            else:
                zero_points, offsets = None, -values * scales
        return QuantizedWeight(data, scales, zero_points, group_size, bits, offsets=offsets)

    @staticmethod
    def concatenate_columns(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """Return `weights`, which have one `encoding`, side by side."""
        fields: dict[str, Any] = {}
        for name in ("data", *weights[0].column_parameters):
            parts = [getattr(weight, name) for weight in weights]
            is_packed = isinstance(parts[0], PackedIntegers)
            fields[name] = (
                PackedIntegers.concatenate_columns(parts)
                if is_packed
                else np.concatenate(parts, -1)
            )
        return weights[0].replace(**fields)

    def pack_data(self) -> QuantizedWeight:
        """Return this matrix with `data` in `bits` bits per element, if all elements fit."""
        if isinstance(self.data, np.ndarray) and PackedIntegers.can_hold(self.data, self.bits):
            return self.replace(data=PackedIntegers.from_array(self.data, self.bits))
        return self

    def apply_codebook(self) -> QuantizedWeight:
        """Return this matrix without a `codebook`."""
        if not self.codebook:
            return self
        data = np.array(self.codebook, np.int8)[np.asarray(self.data)]
        return self.replace(data=data, bits=8, codebook=())

    def apply_factors(self) -> QuantizedWeight:
        """Return this matrix without `scale_factors` and `offset_factors`."""
        changes: dict[str, Any] = {}
        for name, factors_name in (("scales", "scale_factors"), ("offsets", "offset_factors")):
            if (factors := getattr(self, factors_name)) is not None:
                rows = np.arange(len(self.scales)) // (SUPERBLOCK_SIZE // self.group_size)
                with np.errstate(all="ignore"):
                    products = factors.astype(np.float32)[rows] * getattr(self, name)
                changes |= {name: products.astype(np.float32, copy=False), factors_name: None}
        return self.replace(**changes) if changes else self

    def __len__(self) -> int:
        return self.shape[0]

    def dequantize(self) -> np.ndarray:
        """Return the matrix as float32."""
        if (plain := self.apply_codebook().apply_factors()) is not self:
            return plain.dequantize()
        groups = np.arange(len(self)) // self.group_size
        matrix = np.asarray(self.data).astype(np.float32)
        if self.zero_points is not None:
            matrix -= self.zero_points[groups]
        matrix *= self.scales[groups]
        if self.offsets is not None:
            matrix += self.offsets[groups]
        if self.channel_scales is not None:
            matrix *= self.channel_scales
        return matrix

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def pad_columns(self, count: int) -> QuantizedWeight:
        """Return this matrix with `count` more columns of zeros."""
        if not count:
            return self
        widths, data = [(0, 0), (0, count)], self.data
        padded = {name: np.pad(x, widths[-x.ndim :]) for name, x in self.column_parameters.items()}
        if self.zero_points is not None and self.size:  # A uniform zero point stays uniform.
            padded["zero_points"] = np.pad(self.zero_points, widths, "edge")
        data = np.pad(data, widths) if isinstance(data, np.ndarray) else data.pad_columns(count)
        return self.replace(data=data, **padded)
