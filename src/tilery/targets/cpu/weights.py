"""Filling a model's block of weights. Matrices are packed by the code that packs at run time."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.base import DType, Target
from tilery.base.fork import ForkSafeLock
from tilery.codegen.entry.functions import add_entries
from tilery.codegen.entry.signature import create_signature
from tilery.ir import IRModule, Var, compute_fingerprint
from tilery.lower.tiles import lower_tiles
from tilery.lower.weights import Allocation, WeightLayout
from tilery.runtime.artifact import Artifact
from tilery.runtime.host import get_thread_count, map_in_threads
from tilery.runtime.memory import allocate_huge_pages, release_heap, release_mapping
from tilery.runtime.model import Model
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.formats import get_gemm_format
from tilery.targets.cpu.objects import compile_cached, compile_support_library
from tilery.tensor import PrimFunc
from tilery.tensor.gemm_format import GemmFormat
from tilery.tensor.quantized import QuantizedWeight

#: How many bytes are filled before the memory of their sources is released.
_BYTES_PER_RELEASE = 8 << 20
#: How many weights are quantized at a time, so that the intermediate arrays stay in cache.
_QUANTIZED_ELEMENTS = 1 << 20
#: Threads that need the same packer compile it once.
_packer_lock = ForkSafeLock()

#: Writes a constant, the second argument, to its bytes in the block.
type _Packer = Callable[[np.ndarray, Any], None]


def pack_weights(weights: WeightLayout, target: Target) -> np.ndarray:
    """Return the block. This empties `weights`, so that sources are freed as the block grows."""
    block, pending = allocate_huge_pages(weights.size), deque(weights.allocations.values())
    weights.allocations.clear()

    def pack_items(pop_item: Callable[[], Allocation]) -> None:
        filled_bytes = 0
        while True:
            try:
                item = pop_item()
            except IndexError:
                return
            pack = _create_packer(item, target)
            pack(block[item.offset : item.offset + item.size], item.constant.data)
            if item.constant.quantized is None:
                release_mapping(item.constant.array)
            if (filled_bytes := filled_bytes + item.size) > _BYTES_PER_RELEASE:
                filled_bytes = 0
                release_heap()

    if weights.size <= _BYTES_PER_RELEASE:
        pack_items(pending.popleft)
    else:  # One thread from each end, so that they do not fault on the same huge pages.
        map_in_threads(pack_items, [pending.popleft, pending.pop])
    return block


def _create_packer(item: Allocation, target: Target) -> _Packer:
    if (format := get_gemm_format(item.layout, target)) is None:
        return lambda packed, data: np.copyto(packed.view(data.dtype).reshape(data.shape), data)
    nr, dtype = format.tile_shape[1], item.constant.type.dtype
    if isinstance(item.constant.data, QuantizedWeight):
        return functools.partial(_pack_quantized, format)
    if format.weight_format is None:
        with _packer_lock:
            return functools.partial(_run_packer, _compile_packer(format, dtype))
    quantize = format.create_quantizer(dtype)

    def quantize_and_pack(packed: np.ndarray, matrix: np.ndarray) -> None:
        k, n = matrix.shape
        step = max(_QUANTIZED_ELEMENTS // max(k * nr, 1), 1) * nr
        for start in range(0, n, step):
            panels = packed[start * packed.size // n : (start + step) * packed.size // n]
            _pack_quantized(format, panels, quantize(matrix[:, start : start + step]))

    return quantize_and_pack


def _pack_quantized(format: GemmFormat, packed: np.ndarray, weight: QuantizedWeight) -> None:
    if panel_count := weight.shape[1] // format.tile_shape[1]:
        format.pack_quantized_rhs(packed.reshape(panel_count, -1), weight)


def _run_packer(packer: Model, packed: np.ndarray, matrix: np.ndarray) -> None:
    matrix = np.require(matrix, requirements="A")
    strides = (stride // matrix.itemsize for stride in matrix.strides)
    packer(packed.ctypes.data, matrix.ctypes.data, *matrix.shape, *strides)


@T.inline
def _pack_panels(format: GemmFormat, dtype: DType, params: tuple[Var, ...]) -> None:
    packed_address, source_address, k, n, *strides = params
    layout, nr = format.rhs_layout(k), format.tile_shape[1]
    packed = T.decl_buffer((k, n), dtype, data=packed_address.astype("handle"), layout=layout)
    source = T.decl_buffer((k, n), dtype, data=source_address.astype("handle"), strides=strides)
    for panel in T.parallel(n // nr):
        columns = slice(panel * nr, panel * nr + nr)
        T.invoke("pack", packed[:, columns], source[:, columns])


@functools.lru_cache(32)
def _compile_packer(format: GemmFormat, dtype: DType) -> Model:
    params = tuple(map(Var, ("packed", "source", "k", "n", "row_stride", "column_stride")))
    main = PrimFunc(params, _pack_panels(format, dtype, params), {"trusted": True})
    attrs = {"private": True, "trusted": True, "preserve_sum_order": True}
    return compile_for_host(main=main, pack=format.pack_rhs(dtype, dtype).replace(attrs=attrs))


def compile_for_host(**functions: PrimFunc) -> Model:
    """Compile `functions`, with the entry "main", for this machine, whatever the target is."""
    host, source = Target.create("cpu"), IRModule(dict(functions))
    signature = create_signature("main", functions["main"], source)

    def create_module() -> IRModule:
        return add_entries(lower_tiles(source, host)[0], [signature])

    code, _ = compile_cached(compute_fingerprint(source), create_module, host)
    support, no_weights = compile_support_library(host), np.empty(0, np.uint8)
    artifact = Artifact(host, (signature,), code, support, b"", no_weights)
    return Model(artifact.load_program(get_thread_count(None)))
