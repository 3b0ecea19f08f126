"""The header of a GGUF file: its metadata, and each tensor's type, shape and byte range."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from tilery.llm.files import CheckpointError, CheckpointFile
from tilery.llm.gguf.block_types import BLOCK_TYPES

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_STRING_LENGTH = struct.Struct("<Q")
_READ_AHEAD_SIZE = 1 << 20


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in row-major order. `start` and `size` are in bytes."""

    type_name: str
    shape: tuple[int, ...]
    start: int
    size: int


@dataclass(frozen=True, repr=False)
class StringArray:
    """Length-prefixed strings in `data`, which are decoded when they are iterated over."""

    data: bytes
    count: int

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return f"<{self.count} strings>"

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + _STRING_LENGTH.size
            end = start + _STRING_LENGTH.unpack_from(self.data, end)[0]
            yield self.data[start:end].decode(errors="replace")


class GGUFFile(CheckpointFile):
    """In `metadata`, an array is a `StringArray` or a NumPy array."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not b"GGUF".startswith(self.read_range(0, min(4, self.size)).tobytes()) or not self.size:
            raise CheckpointError(f"{path} is not a directory or a GGUF file.")
        try:
            reader = _HeaderReader(self)
            self.metadata = {key: reader.get_value(field) for key, field in reader.fields.items()}
        except (KeyError, OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from None
        if (count := str(self.metadata.get("split.count", 1))) not in ("0", "1"):
            raise CheckpointError(
                f"{path} is part of a split model (split.count = {count}), which is not supported. "
                "Merge the files with `llama-gguf-split --merge`."
            )
        self.tensors: dict[str, TensorInfo] = {}
        for field in reader.tensor_fields:
            if field.name in self.tensors:
                raise CheckpointError(f"{path} has two tensors named {field.name}.")
            self.tensors[field.name] = self._parse_tensor_info(field, int(reader.data_offset))

    def _parse_tensor_info(self, field: ReaderField, data_start: int) -> TensorInfo:
        sizes, (type_id,), (offset,) = (part.tolist() for part in field.parts[-3:])
        prefix, supported = f"{self.path}: {field.name}", [*FLOAT_TYPES, *BLOCK_TYPES]
        if type_id not in GGML_QUANT_SIZES:
            raise CheckpointError(f"{prefix} has the unknown block type {type_id}.")
        if (block_type := GGMLQuantizationType(type_id)).name not in supported:
            raise CheckpointError(
                f"{prefix} has the block type {block_type.name}, which is not supported. "
                f"Supported: {', '.join(supported)}."
            )
        block_length, block_size = GGML_QUANT_SIZES[block_type]
        if (row_length := math.prod(sizes[:1])) % block_length:
            raise CheckpointError(
                f"{prefix} has rows of {row_length} elements, but {block_type.name} requires a "
                f"multiple of {block_length}."
            )
        start, size = data_start + offset, math.prod(sizes) // block_length * block_size
        _check_range(self, start + size, field.name)
        return TensorInfo(block_type.name, tuple(sizes[::-1]), start, size)


def _check_range(file: CheckpointFile, end: int, name: str) -> None:
    if end > file.size:
        raise CheckpointError(
            f"{file.path} is truncated: it has {file.size} bytes, but {name} needs {end}."
        )


class _HeaderReader(GGUFReader):
    """The `gguf` package's reader, with bounds checks and without access to its memory map.

    It also keeps an array in one object. The base class creates NumPy arrays for each element,
    which takes seconds for a vocabulary.
    """

    def __init__(self, file: CheckpointFile) -> None:
        self._file, self._header = file, bytearray()
        #: The value of each array, by the offset of its end.
        self._arrays: dict[int, StringArray | np.ndarray] = {}
        super().__init__(file.path)

    def get_value(self, field: ReaderField) -> Any:
        if field.types[0] != GGUFValueType.ARRAY:
            return field.contents()
        return self._arrays[int(field.offset) + sum(part.nbytes for part in field.parts)]

    def _extend_header(self, end: int) -> None:
        if end > (start := len(self._header)):
            _check_range(self._file, end, "its header")
            count = min(end + _READ_AHEAD_SIZE, self._file.size) - start
            self._header += self._file.read_range(start, count).data

    def _get(
        self, offset: int, dtype: Any, count: int = 1, override_order: Any = None
    ) -> np.ndarray:
        if self.byte_order != "I":
            raise CheckpointError(f"{self._file.path} is big-endian, which is not supported.")
        self._extend_header(end := int(offset) + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self._header[offset:end], dtype)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[np.ndarray], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        element_type = GGUFValueType(self._get(orig_offs, np.uint32).item())
        count = self._get(orig_offs + 4, np.uint64).item()
        start = end = orig_offs + 12
        if element_type == GGUFValueType.STRING:
            self._extend_header(start + count * _STRING_LENGTH.size)
            for _ in range(count):
                self._extend_header(end + _STRING_LENGTH.size)
                end += _STRING_LENGTH.size + _STRING_LENGTH.unpack_from(self._header, end)[0]
            self._arrays[end] = StringArray(
                self._get(start, np.uint8, end - start).tobytes(), count
            )
        elif element_type in self.gguf_scalar_to_np:
            values = self._get(start, self.gguf_scalar_to_np[element_type], count)
            self._arrays[end := start + values.nbytes] = values
        else:
            raise ValueError(f"the nested array at byte {orig_offs} is not supported.")
        size = end - orig_offs
        return size, [self._get(orig_offs, np.uint8, size)], [], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.tensor_fields = fields
