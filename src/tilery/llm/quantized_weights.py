"""Weight-only quantized safetensors checkpoints: AWQ, GPTQ and compressed-tensors."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tilery.base.bits import unpack_bits
from tilery.llm.files import CheckpointError
from tilery.llm.quantization_config import Quantization
from tilery.llm.weights import LazyTensor, Projection, SafetensorsWeights

#: The `data`, `scales` and `zero_points` of a `QuantizedWeight`.
_Arrays = tuple[np.ndarray, np.ndarray, np.ndarray | None]
_WORD_DTYPES, _INDEX_DTYPES = {"I32": "int32"}, {"I32": "int32", "I64": "int64"}
#: The integer tensors of a module, and the dtypes that each may have.
_INTEGER_DTYPES = {
    **dict.fromkeys(("qweight", "qzeros", "weight_packed", "weight_zero_point"), _WORD_DTYPES),
    **dict.fromkeys(("g_idx", "weight_g_idx", "weight_shape"), _INDEX_DTYPES),
}
#: AWQ stores the even columns of each 8 before the odd ones.
_AWQ_FIELD_OF_COLUMN = [column // 2 + column % 2 * 4 for column in range(8)]


class QuantizedSafetensorsWeights(SafetensorsWeights):
    """A module that the quantizer skipped has a float weight, which is read as usual."""

    def __init__(self, directory: Path, quantization: Quantization) -> None:
        super().__init__(directory)
        self._quantization = quantization

    def _open_tensor(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        if (dtypes := _INTEGER_DTYPES.get(name.rpartition(".")[2])) is None:
            return super()._open_tensor(name, shape)
        file, stored_name = self._locations[name]
        return file.open_tensor(stored_name, shape, dtypes)

    def read_projection(self, name: str, in_features: int, out_features: int) -> Projection:
        if self.has_tensor(f"{name}.weight"):
            return super().read_projection(name, in_features, out_features)
        from tilery.tensor.quantized import QuantizedWeight

        read_module = {"awq": self._read_awq, "gptq": self._read_gptq}.get(
            self._quantization.method, self._read_compressed_tensors
        )
        group_size = self._quantization.group_size or in_features
        data, scales, zero_points = read_module(
            name, in_features, out_features, -(-in_features // group_size)
        )
        if scales.dtype != np.float16:
            scales = scales.astype(np.float32)
        input_order = self._read_input_order(name, in_features, group_size)
        data = data if input_order is None else data[input_order]
        weight = QuantizedWeight(data, scales, zero_points, group_size, self._quantization.bits)
        # AutoGPTQ stored a bias for each module, which is zero if the float model has none.
        has_bias = self._quantization.method == "gptq" and self.has_tensor(f"{name}.bias")
        return Projection(weight.pack_data(), input_order, has_bias)

    def _read_awq(self, name: str, k: int, n: int, group_count: int) -> _Arrays:
        def read_columns(suffix: str, row_count: int) -> np.ndarray:
            fields = self._read_packed(f"{name}.{suffix}", (row_count, -(-n // 8) * 8), axis=1)
            columns = fields.reshape(row_count, -1, 8)[:, :, _AWQ_FIELD_OF_COLUMN]
            return columns.reshape(row_count, -1)[:, :n]

        data, zero_points = read_columns("qweight", k), read_columns("qzeros", group_count)
        return data, self.get_tensor(f"{name}.scales", group_count, n).read_array(), zero_points

    def _read_gptq(self, name: str, k: int, n: int, group_count: int) -> _Arrays:
        data = self._read_packed(f"{name}.qweight", (k, n), axis=0)
        zero_points = self._read_packed(f"{name}.qzeros", (group_count, n), axis=1)
        zero_points += self._quantization.zero_point_offset
        zero_points &= (1 << self._quantization.bits) - 1
        return data, self.get_tensor(f"{name}.scales", group_count, n).read_array(), zero_points

    def _read_compressed_tensors(self, name: str, k: int, n: int, group_count: int) -> _Arrays:
        data = self._read_packed(f"{name}.weight_packed", (n, k), axis=1).T
        shape = self.get_tensor(f"{name}.weight_shape", 2).read_array().tolist()
        if shape != [n, k]:
            raise CheckpointError(
                f"{self._path}: {name}.weight_shape is {shape}, but config.json implies {[n, k]}."
            )
        scales = self.get_tensor(f"{name}.weight_scale", n, group_count).read_array().T
        # Signed integers and their zero points are stored plus half of their range.
        if self._quantization.has_zero_points:
            zero_points = self._read_packed(f"{name}.weight_zero_point", (n, group_count), axis=0)
            return data, scales, zero_points.T
        return (data - (1 << (self._quantization.bits - 1))).view(np.int8), scales, None

    def _read_packed(self, name: str, shape: tuple[int, int], axis: int) -> np.ndarray:
        """Return a uint8 matrix of `shape`, which is packed in int32 words along `axis`."""
        bits, length = self._quantization.bits, shape[axis]
        packed_shape = [-(-x * bits // 32) if i == axis else x for i, x in enumerate(shape)]
        words = self.get_tensor(name, *packed_shape).read_array()
        packed = np.ascontiguousarray(words.swapaxes(axis, 1)).view(np.uint8)
        if 8 % bits:
            stream = np.unpackbits(packed, axis=1, count=length * bits, bitorder="little")
            fields = np.packbits(stream.reshape(-1, length, bits), axis=2, bitorder="little")
        else:
            fields = unpack_bits(packed, bits)
        return fields.reshape(len(packed), -1)[:, :length].swapaxes(axis, 1)

    def _read_input_order(self, name: str, k: int, group_size: int) -> np.ndarray | None:
        """Return the permutation of the inputs that makes each group contiguous, if one is needed.

        With activation ordering, g_idx has the group of each input.
        """
        suffix = "g_idx" if self._quantization.method == "gptq" else "weight_g_idx"
        if not self.has_tensor(name := f"{name}.{suffix}") and not self._quantization.has_g_idx:
            return None
        from tilery.tensor.quantized import sort_by_group

        groups = self.get_tensor(name, k).read_array()
        is_unset = suffix == "weight_g_idx" and (groups == -1).all()
        return None if is_unset else sort_by_group(groups, k, group_size, f"{self._path}: {name}")
