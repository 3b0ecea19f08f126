"""The pipeline of graph passes, which runs before operators are expanded to stages."""

from __future__ import annotations

from functools import reduce

from tilery.ir import IRModule
from tilery.passes.algebra import simplify_algebra
from tilery.passes.constant_propagation import propagate_constants
from tilery.passes.conv_folding import decompose_batch_norms, fold_padding, fold_scales
from tilery.passes.cse import eliminate_common_subexpressions
from tilery.passes.dce import eliminate_dead_code
from tilery.passes.dequantize import dequantize_constants
from tilery.passes.inline import inline_calls
from tilery.passes.integer_ops import convert_to_integer_ops
from tilery.passes.masks import shrink_masks
from tilery.passes.projections import merge_projections
from tilery.passes.recognition import recognize_patterns
from tilery.passes.scores import canonicalize_scores
from tilery.passes.slice_pushdown import push_down_slices
from tilery.passes.traversal import Pass


def _chain_with_dce(*passes: Pass) -> Pass:
    return lambda module: reduce(lambda m, run: run(m), (*passes, eliminate_dead_code), module)


#: In order. The passes that count a value's uses come after a removal of dead code.
PASSES: tuple[tuple[str, Pass], ...] = (
    ("inline calls", inline_calls),
    ("convert to integer operators", _chain_with_dce(convert_to_integer_ops)),
    ("fold constants", propagate_constants),
    ("dequantize constants", dequantize_constants),
    ("simplify algebra", simplify_algebra),
    ("shrink masks", shrink_masks),
    ("eliminate common subexpressions", eliminate_common_subexpressions),
    ("recognize norms and activations", recognize_patterns),
    ("fold padding", fold_padding),
    ("eliminate dead code", eliminate_dead_code),
    ("canonicalize attention scores", _chain_with_dce(canonicalize_scores)),
    ("fold scales", _chain_with_dce(fold_scales, decompose_batch_norms)),
    ("push down slices", _chain_with_dce(push_down_slices)),
    ("merge projections", _chain_with_dce(merge_projections)),
)


def simplify_module(module: IRModule) -> IRModule:
    for _, run in PASSES:
        module = run(module)
    return module
