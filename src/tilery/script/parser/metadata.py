"""The large constants that a script refers to as `metadata["ir.GenericConst"][0]`."""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilery.base import DType, IRError
from tilery.graph import Constant
from tilery.script.parser.untrusted import Namespace

#: The metadata key of constants in TVM 0.27, and in earlier versions.
CONSTANT_KEYS = ("ir.GenericConst", "relax.expr.Constant")
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DLPACK_BOOL = 6
_MAGIC = (0xDD5E40F096B4A13F).to_bytes(8, "little")
_HEADER = struct.Struct("<24xIBB2x")


class Metadata:
    def __init__(self, arrays: Sequence[np.ndarray] | None) -> None:
        self._constants = [Constant(np.asarray(array)) for array in arrays or ()]

    def __getitem__(self, key: str | int) -> Any:
        if isinstance(key, str):
            if key not in CONSTANT_KEYS:
                raise IRError(f"Metadata of the kind {key!r} is not supported.")
            return self
        if not 0 <= key < len(self._constants):
            raise IRError(
                f"Constant {key} is not in the text. Print the script with show_meta=True, "
                "pass its constants as `metadata`, or use tilery.script.save and load."
            )
        return self._constants[key]


def decode_array(data: bytes, dtype: str, shape: Sequence[int]) -> np.ndarray:
    return np.frombuffer(data, DType(dtype).numpy).reshape(tuple(shape))


def _read_tensor(stored: bytes) -> np.ndarray:
    """Decode TVM's format: header, rank, DLPack dtype, shape, byte count, data."""
    if len(stored) < _HEADER.size or not stored.startswith(_MAGIC):
        raise IRError("The metadata holds something other than a tensor.")
    rank, kind, bits = _HEADER.unpack_from(stored)
    shape = np.frombuffer(stored, "<i8", rank, _HEADER.size).tolist()
    dtype = "bool" if kind == _DLPACK_BOOL or bits == 1 else f"{_DLPACK_KINDS.get(kind)}{bits}"
    return decode_array(stored[_HEADER.size + 8 * rank + 8 :], dtype, shape)


class _TvmIr(Namespace):
    @staticmethod
    def load_json(text: str) -> Metadata:
        """Read the constants from the object graph that TVM prints with `show_meta=True`."""
        graph = json.loads(text)
        nodes = graph["nodes"]
        pairs = nodes[graph["root_index"]]["data"]
        arrays = []
        for key, listed in zip(pairs[::2], pairs[1::2]):
            if nodes[key]["data"] not in CONSTANT_KEYS:
                raise IRError(f"Metadata of the kind {nodes[key]['data']!r} is not supported.")
            for constant in nodes[listed]["data"]:
                fields = nodes[constant]["data"]
                tensor = nodes[fields["value" if "value" in fields else "data"]]
                arrays.append(_read_tensor(base64.b64decode(tensor["data"], validate=True)))
        return Metadata(arrays)


class _Tvm(Namespace):
    ir = _TvmIr()


TVM = _Tvm()
