"""Registering variants of tile primitives, and dispatching to them."""

from tilery.base.precision import WeightFormat
from tilery.driver.inspection.variants import check_variant
from tilery.lower.dispatch import (
    DispatchContext,
    DispatchError,
    DispatchFail,
    choose_variant,
    fail,
    list_registered_schedules,
    predicate,
    register_dispatch,
    run_dispatch,
    unregister_dispatch,
)
from tilery.lower.dispatch_check import VariantError
from tilery.lower.tiles_inline import variant_function
from tilery.targets.cpu.gemm.registration import register_gemm_format
from tilery.tensor import Packed
from tilery.tensor.gemm_format import GemmFormat
from tilery.tensor.quantized import QuantizedWeight
from tilery.tensor.tiles import defining_loops, tile_call

__all__ = [
    "DispatchContext",
    "DispatchError",
    "DispatchFail",
    "GemmFormat",
    "Packed",
    "QuantizedWeight",
    "VariantError",
    "WeightFormat",
    "check_variant",
    "choose_variant",
    "defining_loops",
    "fail",
    "list_registered_schedules",
    "predicate",
    "register_dispatch",
    "register_gemm_format",
    "run_dispatch",
    "tile_call",
    "unregister_dispatch",
    "variant_function",
]
