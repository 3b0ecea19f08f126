"""The float32 GEMM on block-quantized weights, with the register tiles of `AddPipeFormat`.

The lhs is packed as for that format, and an rhs panel starts with its header. Each column's
power-of-two scale is applied when a kc block is expanded.
"""

from __future__ import annotations

import functools

import numpy as np

from tilery.ir import Expr, Var, const
from tilery.runtime.model import Model
from tilery.script import tirx as T
from tilery.targets.cpu.gemm.add_pipe import AddPipeFormat
from tilery.targets.cpu.gemm.block_storage import choose_encoding
from tilery.targets.cpu.gemm.blocks import BlockFormat
from tilery.targets.cpu.gemm.tile import declare_view
from tilery.targets.cpu.weights import compile_for_host
from tilery.tensor import FunctionAttrs, Packed, PrimFunc
from tilery.tensor.packed_integers import BLOCK
from tilery.tensor.quantized import QuantizedWeight


class AddPipeBlockFormat(BlockFormat, AddPipeFormat):
    variant = "blocks_add_pipe"

    def can_pack(self, weight: QuantizedWeight) -> bool:
        """Require whole blocks, and weights that the host can expand for any target."""
        encoding = choose_encoding(weight, self.target)
        return encoding is not None and not encoding.has_codebook and len(weight) % BLOCK == 0

    def lhs_layout(self, k: Expr) -> Packed:
        return AddPipeFormat.create(self.target).lhs_layout(k)

    def pack_quantized_rhs(self, panels: np.ndarray, weight: QuantizedWeight) -> None:
        super().pack_quantized_rhs(panels, weight)
        _compile_header_writer(self)(panels.ctypes.data, *weight.shape)


@T.inline
def _write_headers(format: AddPipeBlockFormat, address: Var, k: Var, n: Var) -> None:
    packed = T.decl_buffer((k, n), data=address.astype("handle"), layout=format.rhs_layout(k))
    for panel in T.parallel(n // format.nr):
        shape = format.rhs_header_words, format.nr
        header = T.decl_buffer(shape, data=packed[0, panel * format.nr].address())
        values = T.alloc_buffer((k, format.nr))
        words, stored = declare_view(values[0, 0]), declare_view(header[0, 0], "uint8")
        format.expand_blocks(words, stored, const(0), k // BLOCK)
        format.prepare_panel(header, values)


@functools.lru_cache(32)
def _compile_header_writer(format: AddPipeBlockFormat) -> Model:
    params = Var("packed"), Var("k"), Var("n")
    attrs: FunctionAttrs = {"trusted": True, "preserve_sum_order": True}
    return compile_for_host(main=PrimFunc(params, _write_headers(format, *params), attrs))
