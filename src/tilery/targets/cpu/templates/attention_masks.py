"""Finding, at run time, the keys that a mask hides from a tile of queries, or leaves unchanged.

Any mask qualifies, whether it selects a constant or adds one, if the score is affine in the dot
product. The norms of the queries and keys bound that product, and so the score. Skipping a key
changes no result if its probability underflows to 0 and all values are finite.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilery.base import BOOL, FLOAT32, INT64
from tilery.ir import Expr, Prim, const, substitute
from tilery.lower.nest.analysis import collect_symbols
from tilery.lower.softmax import Softmax
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.panels import PanelFormat
from tilery.targets.cpu.templates.attention_gemms import WorkerBuffers
from tilery.tensor import Load

#: A key is hidden if its score is below this, as with a mask of -10000 and a moderate product.
_MAX_HIDDEN_SCORE = -5000.0
#: The probability of a hidden key is 0 in a row whose maximum score is above this.
MIN_VISIBLE_SCORE = _MAX_HIDDEN_SCORE + 200
#: Smaller bounds of the dot product are raised to this, so that heads can share their ranges.
_MIN_BOUND = 1024.0
#: The fields of a block's range. A tile of queries takes the keys from _FIRST_KEY to its end, at
#: _TILE_ENDS + tile. The score of each key before _UNMASKED_END is its dot product.
_FIRST_KEY, _UNMASKED_END, _TILE_ENDS = range(3)


def has_mask(softmax: Softmax) -> bool:
    depends_on_key = softmax.domain.variables[2] in collect_symbols(softmax.score)
    return depends_on_key and softmax.get_max_slope() is not None


def _is_visible(softmax: Softmax, score: Expr, bound: Expr) -> Expr:
    if isinstance(score, Prim) and score.op == "select":  # Its condition alone is cheaper.
        condition, then, otherwise = score.args
        if_true, if_false = (_is_visible(softmax, x, bound) for x in (then, otherwise))
        return (condition & if_true) | (~condition & if_false)
    low, high = (substitute(score, {softmax.product: x}) for x in (-bound, bound))
    return ~((low < _MAX_HIDDEN_SCORE) & (high < _MAX_HIDDEN_SCORE))


def _is_masked(softmax: Softmax, score: Expr) -> Expr:
    """Return whether the affine `score` may differ from the product, by its value at two points."""
    if score is softmax.product:
        return const(False, BOOL)
    if isinstance(score, Prim) and score.op == "select":
        condition, then, otherwise = score.args
        return (condition & _is_masked(softmax, then)) | (
            ~condition & _is_masked(softmax, otherwise)
        )
    probes = (const(x, FLOAT32) for x in (0.0, 1 + 2.0**-23))
    first, second = (substitute(score, {softmax.product: x}).equal(x) for x in probes)
    return ~(first & second)


@dataclass(frozen=True)
class KeyRange:
    """The keys from `first`, the start of a panel, to `get_end(tile)` for each tile of rows."""

    first: Expr
    get_end: Callable[[Expr], Expr]
    #: The score of each key before this one is its dot product.
    unmasked_end: Expr

    def count_keys(self, start: Expr, max_count: Expr, tile: Expr) -> Expr:
        return T.max(T.min(self.get_end(tile) - start, max_count), 0)


class KeyRangeCache:
    """The range for each block of `mc` queries, which a thread keeps while heads share a mask."""

    def __init__(
        self,
        softmax: Softmax,
        buffers: WorkerBuffers,
        format: PanelFormat,
        mc: Expr,
        block_count: Expr,
    ) -> None:
        self.key, self.key_count = softmax.domain.get_pairs()[2]
        self.softmax, self.mc, self.mr = softmax, mc, format.mr
        #: Keys are tested in chunks of this many.
        self.chunk_length = max(format.nr, 16)
        self.depends_on_row = softmax.domain.variables[1] in collect_symbols(softmax.score)
        field_count = _TILE_ENDS + mc // self.mr
        self.ranges = buffers.add_buffer("ranges", block_count, field_count, dtype=INT64)
        #: By block: the bound of the dot products that its ranges are for, or 0 if it has none.
        self.bounds = buffers.add_buffer("bounds", block_count)
        self.cached_mask = buffers.add_buffer("cached_mask", dtype=INT64)[()]

    @T.inline
    def _move_limit(self, limit: Load, edge: Expr, step: int, condition: Expr) -> None:
        """Move `limit` toward `edge`, against `step`, past each chunk where `condition` holds."""
        length, is_found = self.chunk_length, T.alloc_buffer((), BOOL)
        for distance in T.serial((limit - edge) * step):
            cursor = edge + distance * step
            start = T.min((cursor + min(step, 0)) * length, self.key_count - length)
            is_found[()] = False
            for j in T.vectorized(length, annotations={"lanes": length}):
                is_found[()] = T.max(is_found[()], substitute(condition, {self.key: start + j}))
            if is_found[()]:
                T.store(limit, cursor)
                break

    @T.inline
    def _find_ranges(self, block: Expr, bound: Expr, batch: Expr, count: Expr) -> None:
        softmax, length = self.softmax, self.chunk_length
        chunk_count, limits = T.ceildiv(self.key_count, length), T.alloc_buffer((3,), INT64)
        limits[_FIRST_KEY], limits[_UNMASKED_END], limits[_TILE_ENDS] = chunk_count, chunk_count, 0
        for index in T.serial(count):
            if self.depends_on_row or index.equal(0):
                score = T.meta_var(softmax.bind_score(batch, block * self.mc + index))
                is_visible = T.meta_var(_is_visible(softmax, score, bound))
                self._move_limit(limits[_FIRST_KEY], T.int64(0), 1, is_visible)
                self._move_limit(limits[_TILE_ENDS], chunk_count, -1, is_visible)
                self._move_limit(limits[_UNMASKED_END], T.int64(0), 1, _is_masked(softmax, score))
            end = T.min(limits[_TILE_ENDS] * length, self.key_count)
            self.ranges[block, _TILE_ENDS + index // self.mr] = end
        for field in (_FIRST_KEY, _UNMASKED_END):
            self.ranges[block, field] = limits[field] * length

    def select_range(self, block: Expr, skips_keys: Expr) -> KeyRange:
        """Return the range of `block` if `skips_keys`, and else all keys."""

        def get_end(tile: Expr) -> Expr:
            return T.select(skips_keys, self.ranges[block, _TILE_ENDS + tile], self.key_count)

        fields = (self.ranges[block, field] for field in (_FIRST_KEY, _UNMASKED_END))
        first, unmasked_end = (T.select(skips_keys, field, 0) for field in fields)
        return KeyRange(first, get_end, unmasked_end)

    @T.inline
    def update_ranges(self, block: Expr, product_bound: Expr, batch: Expr, count: Expr) -> None:
        """Set `ranges[block]`, for its `count` queries. There must be a whole chunk of keys."""
        mask_index, bound = self.softmax.get_mask_index(batch) + 1, T.max(product_bound, _MIN_BOUND)
        if ~self.cached_mask.equal(mask_index):
            T.store(self.cached_mask, mask_index)
            for index in T.serial(self.bounds.shape[0]):
                self.bounds[index] = 0.0
        if ~self.bounds[block].equal(bound):
            self.bounds[block] = bound
            self._find_ranges(block, T.bind(bound), batch, count)
