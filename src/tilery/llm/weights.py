"""The tensors of a checkpoint, and those in safetensors files."""

from __future__ import annotations

import abc
import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tilery.base import DType
from tilery.llm.config import Config
from tilery.llm.files import CheckpointError, CheckpointFile, import_dependency, read_json
from tilery.runtime.memory import open_spill_file

if TYPE_CHECKING:
    from tilery.tensor.quantized import QuantizedWeight

#: Converts rows of bytes to rows of float32.
RowDecoder = Callable[[np.ndarray], np.ndarray]
WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: Buffers that older versions of `transformers` saved with the weights.
_ROPE_BUFFERS = "inv_freq", "original_inv_freq", "cos_cached", "sin_cached"
_IGNORED_SUFFIXES = (*(f"rotary_emb.{x}" for x in _ROPE_BUFFERS), ".attn.bias", ".attn.masked_bias")
#: The heap of the thread that copies keeps this much memory afterwards.
_COPY_CHUNK_SIZE = 128 << 10


def list_weight_files(directory: Path) -> list[str]:
    """Return the names of the safetensors files, which may not exist yet."""
    if (directory / WEIGHTS_FILE).exists() or not (directory / INDEX_FILE).exists():
        return [WEIGHTS_FILE]
    weight_map = read_json(directory / INDEX_FILE).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise CheckpointError(f"{directory / INDEX_FILE} must map each weight to a file name.")
    return sorted(set(names))


class _SafetensorsFile(CheckpointFile):
    def __init__(self, path: Path) -> None:
        safetensors = import_dependency("safetensors")
        if not path.is_file():
            raise CheckpointError(f"{path} is missing. Weights must be in safetensors files.")
        super().__init__(path)
        try:
            safetensors.safe_open(path, "numpy")  # This checks the header, but has no offsets.
        except (OSError, safetensors.SafetensorError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from None
        length = int(self.read_range(0, 8).view("<u8")[0])
        self.header: dict[str, Any] = json.loads(self.read_range(8, length).tobytes())
        self.header.pop("__metadata__", None)
        self._data_start = 8 + length

    def open_tensor(
        self, name: str, shape: tuple[int, ...], dtypes: Mapping[str, str] = _DTYPES
    ) -> LazyTensor:
        entry, prefix = self.header[name], f"{self.path}: {name}"
        if entry["dtype"] not in dtypes:
            raise CheckpointError(f"{prefix} is {entry['dtype']}, not one of {', '.join(dtypes)}.")
        if (actual := tuple(entry["shape"])) != shape:
            raise CheckpointError(f"{prefix} has shape {actual}, but config.json implies {shape}.")
        (start, end), dtype = entry["data_offsets"], dtypes[entry["dtype"]]
        return LazyTensor(self, self._data_start + start, end - start, shape, dtype)


class LazyTensor:
    """One tensor of a checkpoint, whose `size` bytes at `start` in `file` are read on request."""

    def __init__(
        self, file: CheckpointFile, start: int, size: int, shape: tuple[int, ...], dtype: str
    ) -> None:
        self._file, self._start, self._size = file, start, size
        self._shape, self._dtype = shape, dtype

    def _read_rows(self) -> np.ndarray:
        """Return the bytes, with one row for each index of the first axis."""
        return self._file.read_range(self._start, self._size).reshape(self._shape[0], -1)

    def _create_row_decoder(self) -> RowDecoder:
        dtype = self._dtype
        if dtype == "bfloat16":  # The library that defines this dtype is slow to import.
            return lambda rows: (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return lambda rows: rows.view(dtype).astype(np.float32)

    def read_array(self) -> np.ndarray:
        return self._read_rows().view(DType(self._dtype).numpy).reshape(self._shape)

    def read_transposed(self) -> np.ndarray | QuantizedWeight:
        """Return this matrix as the rhs of a matmul. A quantized one is not dequantized."""
        return self.read_array().T

    def spill_embedding(self) -> EmbeddingTable:
        """Copy this matrix to a spill file, or to memory if that cannot be written."""
        row_size, decode_rows = self._size // self._shape[0], self._create_row_decoder()
        end = self._start + self._size
        offsets = range(self._start, end, _COPY_CHUNK_SIZE)
        chunks = (self._file.read_range(i, min(_COPY_CHUNK_SIZE, end - i)).data for i in offsets)
        try:
            with open_spill_file(chunks) as spill_descriptor:
                descriptor = os.dup(spill_descriptor)
        except OSError:
            rows = self._read_rows()
            return EmbeddingTable(lambda index: rows[index].tobytes(), decode_rows)
        # The file is not mapped: one page fault can make megabytes of it resident.
        table = EmbeddingTable(lambda i: os.pread(descriptor, row_size, i * row_size), decode_rows)
        weakref.finalize(table, os.close, descriptor)
        return table


@dataclass(frozen=True)
class EmbeddingTable:
    """`read_row` returns the bytes of one token's embedding, as the checkpoint stores them."""

    read_row: Callable[[int], bytes]
    decode_rows: RowDecoder

    def gather_rows(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the embeddings of `token_ids` as float32."""
        data = b"".join(map(self.read_row, token_ids.ravel().tolist()))
        return self.decode_rows(np.frombuffer(data, np.uint8).reshape(*token_ids.shape, -1))


@dataclass(frozen=True)
class Projection:
    """The K × N rhs of a linear module. Its row `i` multiplies input `input_order[i]`, if given."""

    matrix: np.ndarray | QuantizedWeight
    input_order: np.ndarray | None = None
    #: Whether the module has a bias even if the model's configuration specifies none.
    has_bias: bool = False


class Weights(abc.ABC):
    """The tensors at `path`. Methods take Hugging Face names without "model." or "transformer."."""

    def __init__(self, path: Path, files: Sequence[CheckpointFile], names: Iterable[str]) -> None:
        self._path, self._files, self._names = path, files, frozenset(names)
        self._unused = set(self._names)

    @abc.abstractmethod
    def _open_tensor(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        """Return the tensor with the translated `name`, which must have `shape`."""

    def _translate_name(self, name: str) -> str:
        return name

    def compute_hashes(self) -> list[str]:
        return [file.compute_hash() for file in self._files]

    def has_tensor(self, name: str) -> bool:
        return self._translate_name(name) in self._names

    def get_tensor(self, name: str, *shape: int) -> LazyTensor:
        if (name := self._translate_name(name)) not in self._names:
            raise CheckpointError(f"The weights in {self._path} lack {name}.")
        self._unused.discard(name)
        return self._open_tensor(name, shape)

    def read_projection(self, name: str, in_features: int, out_features: int) -> Projection:
        """Read the `torch.nn.Linear` module `name`."""
        weight = self.get_tensor(f"{name}.weight", out_features, in_features)
        return Projection(weight.read_transposed())

    def get_embeddings(self, config: Config) -> list[LazyTensor]:
        """Return the input embedding and the LM head. If tied, only one may be stored."""
        embedding_name = "wte.weight" if config.model_type == "gpt2" else "embed_tokens.weight"
        names = [embedding_name, "lm_head.weight"]
        present = list(filter(self.has_tensor, names))
        if config.tie_word_embeddings and len(present) == 1:
            names = present * 2
        return [self.get_tensor(name, config.vocab_size, config.hidden_size) for name in names]

    def check_all_used(self) -> None:
        if self._unused:
            raise CheckpointError(
                f"The weights in {self._path} contain {min(self._unused)}, which the model in "
                "its configuration does not use."
            )


class SafetensorsWeights(Weights):
    def __init__(self, directory: Path) -> None:
        files = [_SafetensorsFile(directory / name) for name in list_weight_files(directory)]
        self._locations = {
            name.removeprefix("model.").removeprefix("transformer."): (file, name)
            for file in files
            for name in file.header
            if not name.endswith(_IGNORED_SUFFIXES)
        }
        super().__init__(directory, files, self._locations)

    def _open_tensor(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        file, stored_name = self._locations[name]
        return file.open_tensor(stored_name, shape)
