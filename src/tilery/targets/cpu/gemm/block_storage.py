"""How a block-quantized rhs panel is stored.

A block is 32 steps of K, with the words of `PackedIntegers` for each column. A record is the
factors, scales, offsets and zero points of its groups, followed by its blocks. It spans one
superblock if there are factors, or else one group, or one block if groups are shorter. A panel is
any codebook, followed by its records.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from dataclasses import dataclass

import numpy as np

from tilery.base import FLOAT32, INT32, Target
from tilery.ir import Expr, ExprLike, const, ramp
from tilery.runtime.memory import CACHE_LINE
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.storage import CHUNK, Storage, is_representable
from tilery.tensor import Buffer
from tilery.tensor.packed_integers import (
    BLOCK,
    PACKED_BITS,
    PackedIntegers,
    extract_quad,
    get_bias,
)
from tilery.tensor.quantized import SUPERBLOCK_SIZE, QuantizedWeight

_GROUP_SIZES = 16, 32, 64, 128
#: Weights must stay finite when they are multiplied by padding, or by a row that is scaled up.
_MAX_SCALE = 2.0**64
#: The bits of the indices that one byte shuffle looks up.
_CODEBOOK_BITS = 4
#: By the bits of a vector: the feature and the intrinsic of that shuffle on x86.
_X86_SHUFFLES = {
    128: ("ssse3", "llvm.x86.ssse3.pshuf.b.128"),
    256: ("avx2", "llvm.x86.avx2.pshuf.b"),
    512: ("avx512bw", "llvm.x86.avx512.pshuf.b.512"),
}


@dataclass(frozen=True)
class BlockEncoding:
    """The properties of a quantized weight that its microkernel depends on."""

    bits: int = 4
    group_size: int = BLOCK
    #: The dtype of scales and offsets, or with `has_factors` that of their factors.
    scale_dtype: str = "float32"
    #: The zero point of all groups, which is 0 or the midpoint; or None if each stores a uint8.
    zero_point: int | None = 0
    has_offsets: bool = False
    #: Whether scales and offsets are int8, and multiplied by a factor for each superblock.
    has_factors: bool = False
    has_codebook: bool = False

    def __str__(self) -> str:
        zero_point = "stored" if self.zero_point is None else self.zero_point
        name = f"uint{self.bits}:group{self.group_size}:{self.scale_dtype}:zero_{zero_point}"
        options = "offsets", "factors", "codebook"
        return ":".join([name, *(x for x in options if getattr(self, f"has_{x}"))])

    @property
    def value_bits(self) -> int:
        """The bits of an integer after any lookup in the codebook."""
        return 8 if self.has_codebook else self.bits


def list_encodings() -> list[BlockEncoding]:
    """Return every result of `choose_encoding`."""
    integers = [*((bits, bits, False) for bits in PACKED_BITS), (_CODEBOOK_BITS, 8, True)]
    options = itertools.product(_GROUP_SIZES, ("float16", "float32"), (False, True), (False, True))
    return [
        BlockEncoding(
            bits, group_size, scale_dtype, zero_point, has_offsets, has_factors, has_codebook
        )
        for group_size, scale_dtype, has_offsets, has_factors in options
        for bits, value_bits, has_codebook in integers
        for zero_point in (0, 1 << value_bits - 1, None)
    ]


def _fold_channel_scales(weight: QuantizedWeight) -> np.ndarray:
    if weight.channel_scales is None:
        return weight.scales
    with np.errstate(all="ignore"):
        return weight.scales.astype(np.float32) * weight.channel_scales.astype(np.float32)


def _can_store_factors(weight: QuantizedWeight) -> bool:
    pairs = (weight.scales, weight.scale_factors), (weight.offsets, weight.offset_factors)
    has_factors = all(x is None or (x.dtype == np.int8 and y is not None) for x, y in pairs)
    return has_factors and weight.channel_scales is None and weight.group_size in _GROUP_SIZES


def _can_store_codebook(weight: QuantizedWeight, target: Target) -> bool:
    has_shuffle = not target.is_x86 or _X86_SHUFFLES[target.vector_bits][0] in target.features
    return has_shuffle and len(weight.codebook) == 1 << _CODEBOOK_BITS


def _get_value_bias(weight: QuantizedWeight) -> int:
    """Return what is added to the integers and zero points of `weight` to make them unsigned."""
    if weight.codebook:
        return 128
    return get_bias(weight.data.dtype, max(weight.bits, PACKED_BITS[0]))


#: Each step of the selection of a variant asks for the encoding, which takes a scan of the weight.
_encodings: weakref.WeakKeyDictionary[QuantizedWeight, dict[Target, BlockEncoding | None]]
_encodings = weakref.WeakKeyDictionary()


def choose_encoding(weight: QuantizedWeight, target: Target) -> BlockEncoding | None:
    """Return the smallest encoding that keeps the values of `weight`, or None if none does."""
    if target not in (by_target := _encodings.setdefault(weight, {})):
        by_target[target] = _find_encoding(weight, target)
    return by_target[target]


def _find_encoding(weight: QuantizedWeight, target: Target) -> BlockEncoding | None:
    bits, data, bias = max(weight.bits, PACKED_BITS[0]), weight.data, _get_value_bias(weight)
    has_factors, has_codebook = _can_store_factors(weight), _can_store_codebook(weight, target)
    is_one_group = weight.group_size >= len(weight) and not has_factors
    length = -(-len(weight) // BLOCK) * BLOCK if is_one_group else weight.group_size
    group_size = math.gcd(length, _GROUP_SIZES[-1])
    if group_size not in _GROUP_SIZES:
        return None
    if not (
        PackedIntegers.can_hold(data, bits) if isinstance(data, np.ndarray) else data.bits == bits
    ):
        return None
    if weight.offsets is not None and weight.channel_scales is not None:
        return None  # Scaling both terms would round them before they cancel.
    zero_points = np.zeros(1, np.uint8) if weight.zero_points is None else weight.zero_points
    low, high = int(zero_points.min()) + bias, int(zero_points.max()) + bias
    if zero_points.dtype.kind not in "iu" or low < 0 or high > 255:
        return None
    if has_factors:
        arrays = weight.scale_factors, weight.offset_factors
    else:
        weight = weight.apply_factors()
        arrays = _fold_channel_scales(weight), weight.offsets
    floats = [x for x in arrays if x is not None]
    if not all(np.abs(x.astype(np.float32, copy=False)).max() < _MAX_SCALE for x in floats):
        return None
    is_float16 = target.converts_float16 and all(is_representable("float16", x) for x in floats)
    value_bits = 8 if weight.codebook else bits
    return BlockEncoding(
        bits if has_codebook else value_bits,
        group_size,
        "float16" if is_float16 else "float32",
        low if low == high and low in (0, 1 << value_bits - 1) else None,
        weight.offsets is not None,
        has_factors,
        has_codebook,
    )


@dataclass(frozen=True)
class BlockStorage(Storage):
    encoding: BlockEncoding
    #: The bytes at the start of a panel that belong to the format. Any codebook follows them.
    reserved_bytes: int

    @property
    def header_bytes(self) -> int:
        """The bytes of a panel before its first record."""
        return self.reserved_bytes + CACHE_LINE * self.encoding.has_codebook

    @property
    def record_length(self) -> int:
        """The steps of K in a record."""
        return (
            SUPERBLOCK_SIZE if self.encoding.has_factors else max(self.encoding.group_size, BLOCK)
        )

    @property
    def groups_per_block(self) -> int:
        return -(-BLOCK // self.encoding.group_size)

    @property
    def block_bytes(self) -> int:
        """The average with the parameters, which only prefetching may rely on."""
        return self.record_bytes * BLOCK // self.record_length

    @functools.cached_property
    def record_dtype(self) -> np.dtype:
        """A record, whose fields have the names of those of `QuantizedWeight`."""
        encoding, groups = self.encoding, self.record_length // self.encoding.group_size
        floats = encoding.scale_dtype
        parameters = "int8" if encoding.has_factors else floats
        fields = [
            ("scale_factors", floats, encoding.has_factors),
            ("offset_factors", floats, encoding.has_factors and encoding.has_offsets),
            ("scales", parameters, groups),
            ("offsets", parameters, groups * encoding.has_offsets),
            ("zero_points", "uint8", groups * (encoding.zero_point is None)),
            ("data", "uint32", self.record_length // BLOCK * encoding.bits),
        ]
        return np.dtype(
            [(name, dtype, (int(rows), self.nr)) for name, dtype, rows in fields if rows]
        )

    @property
    def record_bytes(self) -> int:
        return self.record_dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.block_bytes * CHUNK // BLOCK

    @property
    def is_narrow(self) -> bool:
        return True

    def store_weight(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        """Write `weight` to `panels`, which has one row of zeros per panel."""
        encoding, bias = self.encoding, _get_value_bias(weight)
        records = panels[:, self.header_bytes :].view(self.record_dtype)
        if encoding.has_codebook:
            panels[:, self.reserved_bytes :][:, : len(weight.codebook)] = (
                np.array(weight.codebook) + bias
            )
        else:
            weight = weight.apply_codebook()
        weight = weight if encoding.has_factors else weight.apply_factors()
        parameters = weight.column_parameters | {"scales": _fold_channel_scales(weight)}
        if encoding.zero_point is None:
            parameters["zero_points"] = parameters["zero_points"].astype(np.int16) + bias
        for name in parameters.keys() & set(self.record_dtype.names or ()):
            field, values = records[name], parameters[name]
            starts = np.arange(math.prod(field.shape[1:3])) * (self.record_length // field.shape[2])
            length = SUPERBLOCK_SIZE if name.endswith("_factors") else weight.group_size
            by_column = values.T[:, np.minimum(starts // length, len(values) - 1)]
            field[...] = by_column.reshape(len(panels), self.nr, *field.shape[1:3]).transpose(
                0, 2, 3, 1
            )
        self._store_words(records["data"], weight.data)

    def _store_words(self, field: np.ndarray, data: np.ndarray | PackedIntegers) -> None:
        """Fill `field`, which is by panel, record, word and column."""
        bits, (panel_count, record_count) = self.encoding.bits, field.shape[:2]
        packed = PackedIntegers.from_array(data, bits) if isinstance(data, np.ndarray) else data
        words = packed.gather_words()
        if extra := record_count * self.record_length // BLOCK - words.shape[2]:
            words = np.pad(words, [(0, 0), (0, 0), (0, extra)])
        by_panel = words.reshape(bits, panel_count, self.nr, record_count, -1)
        for index in range(bits):
            field[:, :, index::bits] = by_panel[index].transpose(0, 2, 3, 1)


@dataclass(frozen=True)
class StoredBlock:
    """Block `index` of `panel`, a view of bytes. Its groups count from its own first."""

    storage: BlockStorage
    target: Target
    panel: Buffer
    index: Expr

    def _get_offset(self, name: str, row: ExprLike) -> Expr:
        """Return the offset in the panel of `row` of the field `name` of this block's record."""
        storage = self.storage
        assert storage.record_dtype.fields
        dtype, start = storage.record_dtype.fields[name][:2]
        record = self.index // (storage.record_length // BLOCK) * storage.record_bytes
        return (
            record + row * int(dtype.itemsize // dtype.shape[0]) + int(storage.header_bytes + start)
        )

    @property
    def _position(self) -> Expr:
        """The index of this block in its record."""
        return self.index % (self.storage.record_length // BLOCK)

    def _load_row(self, name: str, row: ExprLike, vector: int) -> Expr:
        dtype = self.storage.record_dtype[name].base
        size = self.storage.lanes * dtype.itemsize
        span = ramp(self._get_offset(name, row) + vector * size, 1, size)
        return T.reinterpret(dtype.name, self.panel[span])

    def load_parameter(self, name: str, group: int, vector: int) -> Expr:
        """Return the field `name` of `group`, as int32 or float32."""
        row = self._position * BLOCK // self.storage.encoding.group_size + group
        values = self._load_row(name, row, vector)
        return values.astype(INT32 if values.dtype.is_integer else FLOAT32)

    def _load_product(self, name: str, factors_name: str, group: int, vector: int) -> Expr:
        values = self.load_parameter(name, group, vector).astype(FLOAT32)
        if not self.storage.encoding.has_factors:
            return values
        return values * self.load_factors(factors_name, vector)

    def load_factors(self, name: str, vector: int) -> Expr:
        return self._load_row(name, 0, vector).astype(FLOAT32)

    def load_scales(self, group: int, vector: int) -> Expr:
        return self._load_product("scales", "scale_factors", group, vector)

    def load_offsets(self, group: int, vector: int) -> Expr:
        return self._load_product("offsets", "offset_factors", group, vector)

    def load_zero_points(self, group: int, vector: int) -> Expr:
        """Return the zero points as float32."""
        if (zero_point := self.storage.encoding.zero_point) is None:
            return self.load_parameter("zero_points", group, vector).astype(FLOAT32)
        return T.broadcast(const(float(zero_point), FLOAT32), self.storage.lanes)

    def load_quad(self, quad: int, vector: int) -> Expr:
        """Return uint32 words, whose bytes are the unsigned integers of the 4 steps of `quad`."""
        bits = self.storage.encoding.bits
        words: Expr = extract_quad(
            lambda index: self._load_row("data", self._position * bits + index, vector), quad, bits
        )
        return self._look_up_bytes(words) if self.storage.encoding.has_codebook else words

    def _look_up_bytes(self, words: Expr) -> Expr:
        indices, size = T.reinterpret("uint8", words), 1 << _CODEBOOK_BITS
        codebook = self.panel[ramp(self.storage.reserved_bytes, 1, size)]
        table = T.shuffle(codebook, codebook, [i % size for i in range(indices.dtype.lanes)])
        name = "llvm.aarch64.neon.tbl1.v16i8"
        name = _X86_SHUFFLES[indices.dtype.lanes * 8][1] if self.target.is_x86 else name
        return T.reinterpret("uint32", T.call_llvm_intrin(indices.dtype, name, table, indices))
