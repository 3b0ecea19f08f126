"""The result of compilation, and its file format."""

from __future__ import annotations

import dataclasses
import io
import json
import os
import struct
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilery.base import Target, TileryError
from tilery.runtime import abi, jit
from tilery.runtime.hashing import hash_file_range, hash_memory
from tilery.runtime.memory import allocate_huge_pages, move_to_huge_pages
from tilery.runtime.model import Program
from tilery.runtime.signature import Signature

#: The magic bytes with the format version, the hash of the rest, and each section's length.
_HEADER = struct.Struct("<8s16s6Q")
_MAGIC = abi.ARTIFACT_MAGIC + b"01"


@dataclass(frozen=True)
class Artifact:
    target: Target
    signatures: tuple[Signature, ...]
    #: Object code: the module's own, and the support library that it links against.
    code: jit.ObjectCode
    support: jit.ObjectCode
    #: A compressed `driver.compilation.details.Details`, for `explain`, `profile` and `source`.
    details: bytes
    weights: np.ndarray
    #: For a GPU, a packed `cuda.image.Image`.
    kernels: bytes = b""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, weights=move_to_huge_pages(state["weights"]))

    @property
    def size(self) -> int:
        return sum(map(len, (*self.code.images, *self.support.images, self.details, self.weights)))

    def write(self, file: io.BufferedIOBase) -> None:
        target = dataclasses.asdict(self.target) | {"features": sorted(self.target.features)}
        signatures = list(map(dataclasses.asdict, self.signatures))
        objects = self.code, self.support
        contents = [(list(map(len, code.images)), code.symbols) for code in objects]
        metadata = json.dumps([target, signatures, *contents]).encode()
        sections = [metadata, *(b"".join(x.images) for x in objects), self.details, self.kernels]
        lengths = [*map(len, sections), self.weights.size]
        digest = _compute_digest(lengths, sections, hash_memory(self.weights.data))
        file.write(_HEADER.pack(_MAGIC, digest, *lengths))
        file.writelines([*sections, self.weights.data])

    @staticmethod
    def read(file: io.BufferedIOBase) -> Artifact | None:
        """Return the artifact in `file`, or None if its magic bytes, size or hash is wrong."""
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size:
            return None
        magic, expected_digest, *lengths = _HEADER.unpack(header)
        if magic != _MAGIC or _HEADER.size + sum(lengths) != os.fstat(file.fileno()).st_size:
            return None
        sections = [file.read(length) for length in lengths[:-1]]
        weights = allocate_huge_pages(lengths[-1])
        weights_hash = hash_file_range(file.fileno(), file.tell(), weights.size, weights.data)
        if _compute_digest(lengths, sections, weights_hash) != expected_digest:
            return None
        target_fields, functions, *contents = json.loads(sections[0])
        target = Target(**target_fields | {"features": frozenset(target_fields["features"])})
        code, support = map(_split_object_code, sections[1:3], *zip(*contents))
        signatures = tuple(map(Signature.from_json, functions))
        return Artifact(target, signatures, code, support, sections[3], weights, sections[4])

    def load_program(self, threads: int) -> Program:
        """Link the code. If the host cannot run it, the error is deferred to the first call."""
        target, host = self.target.host, Target.create("cpu")
        missing = sorted(target.features - host.features)
        if target.is_x86 != host.is_x86:
            missing = [f"the {target.triple.split('-')[0]} architecture"]

        def raise_unsupported(symbol: str) -> int:
            raise TileryError(
                f"Code for {target} cannot run on this machine, which lacks {', '.join(missing)}."
            )

        get_address = (
            raise_unsupported if missing else jit.link_code(self.code, self.support).get_address
        )
        signatures = {signature.name: signature for signature in self.signatures}
        caller = None
        if self.kernels:
            from tilery.runtime.cuda.caller import CudaCaller
            from tilery.runtime.cuda.driver import Gpu
            from tilery.runtime.cuda.image import Image

            image = Image.from_bytes(self.kernels)
            caller = CudaCaller(image, self.weights, get_address, partial(Gpu, image, self.target))
        reload_call = self.load_program, (threads,)
        return Program(signatures, get_address, self.weights, threads, caller, reload_call)


def _compute_digest(lengths: list[int], sections: list[bytes], weights_hash: bytes) -> bytes:
    return hash_memory(memoryview(b"".join([repr(lengths).encode(), *sections, weights_hash])))


def _split_object_code(data: bytes, lengths: list[int], symbols: list[str]) -> jit.ObjectCode:
    return jit.ObjectCode(tuple(map(io.BytesIO(data).read, lengths)), tuple(symbols))
