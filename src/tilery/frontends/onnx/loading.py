"""Reading a model and its tensors. Weights are memory-mapped, or else copied once."""

from __future__ import annotations

import copy
import functools
import math
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path, PurePath

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from tilery.base import DType
from tilery.base.bits import unpack_bits
from tilery.frontends.onnx.errors import OnnxError
from tilery.ir import clear_closure

_INTEGER_DTYPES = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)]
_DTYPES_BY_ONNX_NAME = {
    **{name.upper(): name for name in ("bool", "float16", "bfloat16", *_INTEGER_DTYPES)},
    **{f"FLOAT8{x.upper()}": f"float8_{x}" for x in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **{"FLOAT": "float32", "DOUBLE": "float64", "FLOAT8E8M0": "float8_e8m0fnu"},
    **{"FLOAT6E2M3": "float6_e2m3fn", "FLOAT6E3M2": "float6_e3m2fn", "FLOAT4E2M1": "float4_e2m1fn"},
}
_DTYPE_NAMES = {
    code: _DTYPES_BY_ONNX_NAME[name]
    for name, code in TensorProto.DataType.items()
    if name in _DTYPES_BY_ONNX_NAME
}
#: The maximum dense element count of a sparse constant.
MAX_SPARSE_ELEMENTS = 1 << 30
# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def _get_type_name(code: int) -> str:
    is_known = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code) if is_known else code).lower()


def decode_dtype(code: int) -> DType:
    if code not in _DTYPE_NAMES:
        raise OnnxError(f"The element type {_get_type_name(code)} is not supported.")
    return DType(_DTYPE_NAMES[code])


def encode_dtype(dtype: str) -> int:
    return next(int(code) for code, name in _DTYPE_NAMES.items() if name == dtype)


def _unpack_elements(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Return one byte for each of the `count` elements in the little-endian bit string `packed`."""
    if 8 % bits == 0:
        return unpack_bits(packed, bits)[:count]
    fields = np.unpackbits(packed, count=count * bits, bitorder="little").reshape(count, bits)
    return np.packbits(fields, 1, "little")


class ModelFile:
    """A model, and the arrays of its tensors.

    If `detached`, it copies them, so that later changes to the source do not affect it.
    """

    def __init__(self, source: str | os.PathLike[str] | ModelProto, detached: bool = False) -> None:
        #: The external files that have been read, by their locations in the model.
        self.external: dict[str, np.ndarray] = {}
        self._path = None if isinstance(source, ModelProto) else Path(source)
        self._spans: dict[int, range] = {}
        self.proto = source if isinstance(source, ModelProto) else self._parse_model(Path(source))
        if not self.proto.HasField("graph") or not self.proto.opset_import:
            name = "The model" if self._path is None else repr(str(self._path))
            raise OnnxError(f"{name} is truncated or not ONNX: it lacks a graph or an opset.")
        self._detached = detached
        if detached:
            self.proto = copy.deepcopy(self.proto)
            self.main_initializers  # noqa: B018

    def _parse_model(self, path: Path) -> ModelProto:
        data = _map_file(path, "model").data
        try:
            return onnx.load_model_from_string(self._remove_raw_data(data))
        except EOFError:
            # Every writer starts a model with its IR version, which is field 1.
            cause = "is truncated" if bytes(data[:1]) == b"\x08" else "is not an ONNX model"
        except DecodeError:
            cause = "is not an ONNX model, or is damaged"
        if bytes(data[:24]) == b"version https://git-lfs.":
            cause = "is a Git LFS pointer, not the ONNX model that it refers to"
        raise OnnxError(f"{str(path)!r} {cause}.")

    def _remove_raw_data(self, data: memoryview) -> bytes:
        """Return the message without its initializers' bytes, which protobuf would copy twice."""
        initializer_count = 0

        def filter_message(span: range, path: tuple[int, ...]) -> bytes:
            nonlocal initializer_count
            chunks: list[bytes | memoryview] = []
            for field, field_span, payload in _iterate_fields(data, span):
                if field != path[0] or payload is None:
                    chunks.append(data[field_span.start : field_span.stop])
                elif field == _RAW_DATA:
                    self._spans[initializer_count] = payload
                else:
                    inner = filter_message(payload, path[1:])
                    chunks += [_encode_varint(field << 3 | 2), _encode_varint(len(inner)), inner]
                    initializer_count += field == _INITIALIZER
            return b"".join(chunks)

        message = filter_message(range(len(data)), (_GRAPH, _INITIALIZER, _RAW_DATA))
        clear_closure(filter_message)
        return message

    @functools.cached_property
    def main_initializers(self) -> dict[str, np.ndarray]:
        return self.load_initializers(self.proto.graph, self._spans)

    def load_initializers(
        self, graph: onnx.GraphProto, spans: dict[int, range] | None = None
    ) -> dict[str, np.ndarray]:
        spans = spans or {}
        dense = {t.name: self.load_tensor(t, spans.get(i)) for i, t in enumerate(graph.initializer)}
        return dense | {t.values.name: self.load_sparse_tensor(t) for t in graph.sparse_initializer}

    def load_tensor(self, tensor: TensorProto, span: range | None = None) -> np.ndarray:
        try:
            dtype, shape = decode_dtype(tensor.data_type), tuple(tensor.dims)
            if min(shape, default=0) < 0:
                raise OnnxError(f"Its shape is {list(shape)}.")
            size = -(-math.prod(shape) * dtype.value_bits // 8)
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._load_external_data(tensor, size)
            elif span is not None and self._path is not None:
                raw = np.fromfile(self._path, np.uint8, len(span), offset=span.start)
            elif dtype.is_sub_byte and tensor.HasField("raw_data"):
                raw = np.frombuffer(tensor.raw_data, np.uint8)
            elif dtype.is_sub_byte:
                return numpy_helper.to_array(tensor)
            else:
                raw = numpy_helper.to_array(tensor).reshape(-1).view(np.uint8)
            if raw.size != size:
                raise OnnxError(f"{raw.size} bytes do not match {dtype} of shape {list(shape)}.")
            if dtype.is_sub_byte:
                raw = _unpack_elements(raw, dtype.value_bits, math.prod(shape))
            flat = raw != 0 if dtype == "bool" else np.require(raw.view(dtype.numpy), None, "A")
            return flat.reshape(shape)
        except (OnnxError, ValueError) as error:
            raise OnnxError(f"Tensor {tensor.name!r}: {error}") from None

    def load_sparse_tensor(self, tensor: SparseTensorProto) -> np.ndarray:
        values, indices = self.load_tensor(tensor.values), self.load_tensor(tensor.indices)
        try:
            if math.prod(tensor.dims) > MAX_SPARSE_ELEMENTS:
                raise ValueError(f"Its shape {tensor.dims} exceeds {MAX_SPARSE_ELEMENTS} elements.")
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim > 1:
                indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
            dense.reshape(-1)[indices] = values
        except (ValueError, IndexError, TypeError) as error:
            raise OnnxError(f"Sparse tensor {tensor.values.name!r}: {error}") from None
        return dense

    def _load_external_data(self, tensor: TensorProto, size: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._path is None:
            raise OnnxError(f"Its data is in the file {location!r}: pass the model by its path.")
        if location not in self.external:
            # Symbolic links are not resolved, since every file in the Hugging Face cache is one.
            if not isinstance(location, str) or _is_outside_directory(location):
                raise OnnxError(f"The location {location!r} is outside the model's directory.")
            mapped = _map_file(self._path.parent / location, "external data")
            self.external[location] = mapped.copy() if self._detached else mapped
        data, start = self.external[location], int(entries.get("offset", 0))
        end = start + int(entries.get("length", size))
        if not 0 <= start <= end <= data.size:
            raise OnnxError(
                f"The external data {location!r} is truncated: it has {data.size} bytes, "
                f"and the tensor spans bytes {start} to {end}."
            )
        return data[start:end]


def _is_outside_directory(location: str) -> bool:
    return PurePath(location).is_absolute() or ".." in PurePath(os.path.normpath(location)).parts


def _map_file(path: Path, kind: str) -> np.ndarray:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise OnnxError(f"The {kind} {str(path)!r} is not a file.")
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except OSError as error:
        raise OnnxError(f"Cannot read the {kind} {str(path)!r}: {error.strerror}.") from None
    return np.frombuffer(data, np.uint8)


def _encode_varint(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])


def _iterate_fields(data: memoryview, span: range) -> Iterator[tuple[int, range, range | None]]:
    """Yield the number, byte range and payload range, if any, of each protobuf field."""
    offset = span.start

    def read_varint() -> int:
        nonlocal offset
        value = 0
        for shift in range(0, 70, 7):
            if offset >= span.stop:
                raise EOFError
            value |= (data[offset] & 127) << shift
            offset += 1
            if data[offset - 1] < 128:
                return value
        raise DecodeError

    while offset < span.stop:
        start = offset
        field, wire_type = divmod(read_varint(), 8)
        if field == 0 or wire_type not in (0, 1, 2, 5):
            raise DecodeError
        value = read_varint() if wire_type in (0, 2) else 0
        length = {0: 0, 1: 8, 2: value, 5: 4}[wire_type]
        offset += length
        if offset > span.stop:
            raise EOFError if span.start == 0 else DecodeError
        payload = range(offset - length, offset) if wire_type == 2 else None
        yield field, range(start, offset), payload
