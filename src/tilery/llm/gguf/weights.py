"""The tensors of a GGUF file, with the names and row order of a Hugging Face checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gguf
import numpy as np

from tilery.llm.config import Config
from tilery.llm.files import CheckpointError
from tilery.llm.gguf.block_types import BLOCK_TYPES
from tilery.llm.gguf.container import FLOAT_TYPES, GGUFFile
from tilery.llm.weights import LazyTensor, RowDecoder, Weights

if TYPE_CHECKING:
    from tilery.tensor.quantized import QuantizedWeight

ROPE_FACTORS = "rope_freqs.weight"
#: The GGUF name of each component of a Hugging Face name. The parent modules have none.
GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "layers": "blk",
    "input_layernorm": "attn_norm",
    "self_attn": "",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}


class GGUFTensor(LazyTensor):
    """`interleaved_head_dim` is given if each head's rows are stored as adjacent RoPE pairs."""

    def __init__(
        self,
        file: GGUFFile,
        name: str,
        shape: tuple[int, ...],
        interleaved_head_dim: int | None = None,
    ) -> None:
        info = file.tensors[name]
        if info.shape != shape:
            raise CheckpointError(
                f"{file.path}: {name} has shape {info.shape}, but the metadata implies {shape}."
            )
        dtype = FLOAT_TYPES.get(info.type_name, info.type_name)
        if len(shape) != 2 and info.type_name not in FLOAT_TYPES:
            raise CheckpointError(
                f"{file.path}: {name} is {info.type_name}, but only a matrix can be quantized."
            )
        super().__init__(file, info.start, info.size, shape, dtype)
        self._interleaved_head_dim = interleaved_head_dim

    def _read_rows(self) -> np.ndarray:
        rows = super()._read_rows()
        if self._interleaved_head_dim is None:
            return rows
        pairs = rows.reshape(-1, self._interleaved_head_dim // 2, 2, rows.shape[1])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _create_row_decoder(self) -> RowDecoder:
        if self._dtype not in BLOCK_TYPES:
            return super()._create_row_decoder()
        block_type = gguf.GGMLQuantizationType[self._dtype]
        return lambda rows: gguf.dequantize(rows, block_type)

    def read_transposed(self) -> np.ndarray | QuantizedWeight:
        if self._dtype not in BLOCK_TYPES:
            return super().read_transposed()
        return BLOCK_TYPES[self._dtype].decode_rows(self._read_rows())


class GGUFWeights(Weights):
    def __init__(self, file: GGUFFile, config: Config) -> None:
        self._file, self._config = file, config
        super().__init__(file.path, [file], file.tensors.keys() - {ROPE_FACTORS})

    def _translate_name(self, name: str) -> str:
        return ".".join(filter(None, (GGUF_NAMES.get(part, part) for part in name.split("."))))

    def _open_tensor(self, name: str, shape: tuple[int, ...]) -> LazyTensor:
        is_rotated = name.split(".")[-2] in ("attn_q", "attn_k")
        is_interleaved = is_rotated and self._config.model_type == "llama"
        head_dim = self._config.head_dim if is_interleaved else None
        return GGUFTensor(self._file, name, shape, head_dim)
