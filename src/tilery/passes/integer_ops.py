"""Converting the float operators between `dequantize` and `quantize` to integer operators.

Activations then stay in 8 bits between kernels, and each `quantize` becomes part of an epilogue.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from tilery.arith import is_same_shape
from tilery.base import FLOAT32
from tilery.base.dtype import BYTE_DTYPES
from tilery.graph import (
    Binding,
    Builder,
    Call,
    Constant,
    Function,
    GetItem,
    Operand,
    TupleValue,
    collect_used_values,
    constant,
    get_tensor_type,
    rewrite_bindings,
)
from tilery.graph.pattern import get_scalar_value
from tilery.ir import get_constant_int
from tilery.ops.common import normalize_axis
from tilery.passes.algebra import RESHAPES, get_permutation
from tilery.passes.conv_folding import is_zero_padding
from tilery.passes.folding import fold_call
from tilery.passes.traversal import create_function_pass, get_operands, has_type, walk_bindings
from tilery.tensor.quantized import QuantizedWeight

#: The operators that only select elements of their first operand, by position or by order.
_SELECTIONS = (*RESHAPES, "permute_dims", "strided_slice", "take", "max_pool", "split_sizes")
#: The operators that commute with scaling all their operands by a positive number.
_HOMOGENEOUS_OPS = ("add", "subtract", "maximum", "minimum", "nn.relu")
#: Enough of those operators for a bias, a residual and both bounds of a clip.
_MAX_RESCALED_DEPTH = 4
#: The largest K for which a sum of products of two differences of bytes fits in int32.
_MAX_K = 2**31 // 255**2
_SIGN_BIT = Constant(np.array(0x80, np.uint8))


@dataclass(frozen=True)
class _Quantized:
    """The float32 tensor `(data - zero_point) * scale`. Both parameters broadcast."""

    data: Operand
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.ndim == self.zero_point.ndim == 0

    @property
    def has_bytes(self) -> bool:
        """Whether `data` has 8 bits, and its dtype holds `zero_point`."""
        dtype = get_tensor_type(self.data).dtype
        return dtype in BYTE_DTYPES and (
            self.zero_point.dtype == dtype.numpy or not self.zero_point.any()
        )


def _match_params(call: Call, result: Operand | None, real_dtype: str) -> _Quantized | None:
    """Return the operand and the constant parameters of a float32 `quantize` or `dequantize`."""
    data, *params = get_operands(call)
    shape = get_tensor_type(data).shape
    if real_dtype != FLOAT32 or not is_same_shape(shape, get_tensor_type(result).shape):
        return None
    arrays = [x.array for x in params if isinstance(x, Constant) and x.data.size]
    if len(arrays) < len(params) or not (np.isfinite(arrays[0]) & (arrays[0] > 0)).all():
        return None
    rank = len(shape)

    def align_array(x: np.ndarray) -> np.ndarray:
        if (x == x.flat[0]).all():
            return np.array(x.flat[0])
        trailing = rank - 1 - normalize_axis(call.attrs["axis"], rank) if x.ndim == 1 else 0
        return x.reshape((1,) * (rank - x.ndim - trailing) + x.shape + (1,) * trailing)

    scale, zero_point = map(align_array, (*arrays, np.zeros((), np.int8))[:2])
    return _Quantized(data, scale.astype(np.float32), zero_point)


def _create_zero_point(zero_point: np.ndarray) -> Constant | None:
    return Constant(zero_point) if zero_point.any() else None


class _Converter:
    builder: Builder

    def __init__(self) -> None:
        #: The tensors that depend on a dequantized one, and so carry rounding errors already.
        self.inexact: set[Operand] = set()
        #: The result of `_create_weight` for each rhs, which matmuls may share.
        self.weights: dict[Operand, Constant | None] = {}

    def convert_binding(self, builder: Builder, binding: Binding) -> Operand | None:
        if isinstance(item := binding.operation, GetItem) and isinstance(item.source, TupleValue):
            return builder.get_item(item.source, item.index)
        if not isinstance(call := binding.operation, Call):
            return None
        self.builder = builder
        result = self._convert_call(call, binding)
        if call.op == "dequantize" or not self.inexact.isdisjoint(collect_used_values(call)):
            self.inexact.update(collect_used_values(result or binding.value))
        return result

    def _convert_call(self, call: Call, binding: Binding) -> Operand | None:
        if not is_weight_dequantization(call) and (folded := fold_call(call, binding.value.type)):
            return folded
        if call.op == "dequantize":
            return self._convert_dequantize(call, binding)
        if call.op == "quantize":
            return self._convert_quantize(call, binding)
        if call.op in (*_SELECTIONS, "nn.pad"):
            return self._sink_dequantize(call, binding.value)
        if call.op in ("matmul", "conv"):
            return self._convert_contraction(call) or self._keep_weight_quantized(call)
        return None

    def _match_dequantize(self, x: Operand | None) -> _Quantized | None:
        call = self.builder.get_producer(x, "dequantize")
        return _match_params(call, x, call.attrs["out_dtype"]) if call else None

    def _match_rectified(self, x: Operand | None) -> _Quantized | None:
        """Match as `_match_dequantize` does, or a ReLU of bytes, by clamping those."""
        if not (relu := self.builder.get_producer(x, "nn.relu")):
            return self._match_dequantize(x)
        source = self._match_dequantize(relu.args[0])
        if not (source and source.has_bytes and source.is_per_tensor):
            return None
        zero_point = constant(int(source.zero_point), get_tensor_type(source.data).dtype)
        return replace(source, data=self.builder.call("maximum", source.data, zero_point))

    def _convert_dequantize(self, call: Call, binding: Binding) -> Operand | None:
        """Read the uint8 form of an int8 tensor that `_convert_quantize` has emitted."""
        x = _match_params(call, binding.value, call.attrs["out_dtype"])
        cast = self.builder.get_producer(call.args[0], "bitcast")
        flip = cast and self.builder.get_producer(cast.args[0], "bitwise_xor")
        if not (x and flip and flip.args[1] is _SIGN_BIT and x.zero_point.dtype == np.int8):
            return None
        zero_point = _flip_sign_bit(x.zero_point)
        return self._emit_dequantize(_Quantized(get_operands(flip)[0], x.scale, zero_point))

    def _emit_dequantize(self, x: _Quantized) -> Operand:
        params = Constant(x.scale), _create_zero_point(x.zero_point)
        return self.builder.call("dequantize", x.data, *params)

    def _call_folded(self, call: Call, *args: Operand | None) -> Operand:
        value = self.builder.call(call.op, *args, **call.attrs)
        return fold_call(call.replace(args=args), value.type) or value

    def _sink_dequantize(self, call: Call, result: Operand) -> Operand | None:
        """Apply a selection or a padding to the integers, and dequantize its results."""
        x = self._match_rectified(call.args[0])
        if not (x and (x := x if x.is_per_tensor else _move_params(x, call, result))):
            return None
        if call.op == "nn.pad" and call.attrs["pad_mode"] == "constant":
            if not (is_zero_padding(call) and x.has_bytes):
                return None
            call = call.replace(attrs=call.attrs | {"pad_value": int(x.zero_point)})
        fields = self.builder.unpack_tuple(self._call_folded(call, x.data, *call.args[1:]))
        results = tuple(self._emit_dequantize(replace(x, data=data)) for data in fields)
        return TupleValue(results) if call.op == "split_sizes" else results[0]

    def _keep_weight_quantized(self, call: Call) -> Operand | None:
        """Give a float matmul its constant bytes as a `QuantizedWeight`, not as folded floats."""
        lhs, source = get_operands(call)
        if call.op != "matmul" or get_tensor_type(lhs).dtype != FLOAT32:
            return None
        if source not in self.weights:
            self.weights[source] = _create_weight(self._match_dequantize(source))
        weight = self.weights[source]
        return weight and self.builder.call("matmul", lhs, weight, **call.attrs)

    def _convert_contraction(self, call: Call) -> Operand | None:
        """Multiply bytes by constant bytes, if their scales can be applied to the int32 sums."""
        lhs, rhs = self._match_rectified(call.args[0]), self._match_dequantize(call.args[1])
        if not (lhs and lhs.has_bytes and lhs.is_per_tensor and rhs and rhs.has_bytes):
            return None
        if not isinstance(rhs.data, Constant) or call.attrs["out_dtype"] not in (None, FLOAT32):
            return None
        shape, is_conv = rhs.data.data.shape, call.op == "conv"
        n = shape[0 if is_conv else -1]
        if not (is_conv or len(shape) == 2) or not 0 < math.prod(shape) <= n * _MAX_K:
            return None
        if rhs.scale.ndim and rhs.scale.size != rhs.scale.shape[0 if is_conv else -1]:
            return None
        with np.errstate(all="ignore"):
            scale = np.asarray(lhs.scale * rhs.scale)
        if not _is_normal(scale):
            return None
        operands = (
            self.builder.call("subtract_zero_point", x.data, zero_point)
            if (zero_point := _create_zero_point(x.zero_point))
            else x.data
            for x in (lhs, rhs)
        )
        sums = self.builder.call(call.op, *operands, **call.attrs | {"out_dtype": "int32"})
        if scale.ndim:
            scale = scale.reshape(n, *[1] * (len(shape) - 2))
        return self._emit_dequantize(_Quantized(sums, scale, np.zeros((), np.int32)))

    def _convert_quantize(self, call: Call, binding: Binding) -> Operand | None:
        x, dtype = get_operands(call)[0], call.attrs["out_dtype"]
        result = _match_params(call, binding.value, get_tensor_type(x).dtype)
        if not (result and result.is_per_tensor):
            return None
        if source := self._find_integers(result, dtype):
            return source
        if dtype != "int8" or result.zero_point.dtype != np.int8:
            return self._emit_quantize(result, dtype)
        # 8-bit GEMMs take unsigned activations, whose zero point after a ReLU is then 0.
        result = replace(result, zero_point=_flip_sign_bit(result.zero_point))
        unsigned = self._find_integers(result, "uint8") or self._emit_quantize(result, "uint8")
        flipped = self.builder.call("bitwise_xor", unsigned, _SIGN_BIT)
        return self.builder.call("bitcast", flipped, dtype="int8")

    def _find_integers(self, x: _Quantized, dtype: str) -> Operand | None:
        """Return the tensor of `dtype` that the parameters of `x` dequantized to `x.data`."""
        source = self._match_dequantize(x.data)
        if source and source.is_per_tensor and get_tensor_type(source.data).dtype == dtype:
            if (source.scale, int(source.zero_point)) == (x.scale, int(x.zero_point)):
                return source.data
        return None

    def _emit_quantize(self, x: _Quantized, dtype: str) -> Operand:
        """Quantize the floats `x.data`, without a division if they are inexact anyway."""
        rescaled = self._divide_scales(x.data, x.scale, _MAX_RESCALED_DEPTH)
        if not rescaled and x.data in self.inexact and _is_normal(x.scale):
            rescaled = self.builder.call("multiply", x.data, constant(1 / x.scale, FLOAT32))
        operands = (rescaled, constant(1, FLOAT32)) if rescaled else (x.data, Constant(x.scale))
        zero_point = _create_zero_point(x.zero_point)
        return self.builder.call("quantize", *operands, zero_point, out_dtype=dtype)

    def _divide_scales(self, x: Operand, divisor: np.ndarray, depth: int) -> Operand | None:
        """Return `x / divisor`, if it is a sum or a clip of dequantized and constant tensors."""
        with np.errstate(all="ignore"):
            if isinstance(x, Constant):
                quotient = np.asarray(np.asarray(x.data) / divisor)
                return Constant(quotient) if np.isfinite(quotient).all() else None
            if source := self._match_dequantize(x):
                source = replace(source, scale=np.asarray(source.scale / divisor))
                return self._emit_dequantize(source) if _is_normal(source.scale) else None
        if not (depth and (call := self.builder.get_producer(x))):
            return None
        if call.op in ("multiply", "divide") and (factor := get_scalar_value(call.args[1])):
            operand, exponent = get_operands(call)[0], -1 if call.op == "multiply" else 1
            combined = np.asarray(float(divisor) * factor**exponent)
            if _is_normal(combined) and has_type(operand, get_tensor_type(x)):
                return self._divide_scales(operand, combined.astype(np.float32), depth - 1)
        if call.op not in _HOMOGENEOUS_OPS:
            return None
        operands = [self._divide_scales(arg, divisor, depth - 1) for arg in get_operands(call)]
        return self.builder.call(call.op, *operands) if all(operands) else None


def _create_weight(x: _Quantized | None) -> Constant | None:
    """Return `x` as a `QuantizedWeight`, if it is a constant matrix with parameters per column."""
    if not (x and x.has_bytes and isinstance(x.data, Constant)):
        return None
    data, params = x.data.array, (x.scale, x.zero_point)
    if data.ndim != 2 or not data.size or any(p.ndim and len(p) > 1 for p in params):
        return None
    return Constant(QuantizedWeight.from_affine(data, *params))


def _move_params(x: _Quantized, call: Call, result: Operand) -> _Quantized | None:
    """Return `x` with its per-axis parameters as they broadcast against the `result` of `call`."""
    params = x.scale, x.zero_point
    if call.op == "permute_dims":
        order = get_permutation(call)
        return _Quantized(x.data, *(p.transpose(order) if p.ndim else p for p in params))
    if call.op not in RESHAPES or not (isinstance(x.data, Constant) and x.has_bytes):
        return None
    old_shape = x.data.data.shape
    new_shape = [get_constant_int(size, 0) for size in get_tensor_type(result).shape]
    if not all(new_shape):
        return None

    def reshape_array(array: np.ndarray) -> np.ndarray:
        array = np.broadcast_to(array, old_shape).reshape(new_shape)
        for axis in range(array.ndim):
            first = array.take([0], axis)
            array = first if (array == first).all() else array
        return array

    return _Quantized(x.data, *(reshape_array(p) if p.ndim else p for p in params))


def _flip_sign_bit(zero_point: np.ndarray) -> np.ndarray:
    return np.asarray(zero_point.view(np.uint8) ^ 0x80)


def _is_normal(scale: np.ndarray) -> bool:
    """Return whether `scale` has neither underflowed nor can make an int32 overflow float32."""
    return bool(((scale > 1e-37) & (scale < 1e28)).all())


def is_weight_dequantization(call: Call) -> bool:
    """Return whether `call` must not be folded yet, since an integer operator may replace it."""
    data = call.args[0] if call.op == "dequantize" else None
    return isinstance(data, Constant) and data.type.dtype in BYTE_DTYPES and data.data.ndim > 1


@create_function_pass
def convert_to_integer_ops(function: Function) -> Function:
    """Run before constants are folded, which would dequantize the weights."""
    calls = (binding.operation for binding in walk_bindings(function.body))
    if not any(isinstance(call, Call) and call.op == "dequantize" for call in calls):
        return function
    return rewrite_bindings(function, _Converter().convert_binding)
