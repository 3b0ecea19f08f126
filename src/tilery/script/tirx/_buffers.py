"""The buffers of `T`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from tilery import tensor
from tilery.arith import is_same_size
from tilery.base import HANDLE, DType, IRError
from tilery.ir import Expr, ExprLike, Var, as_expr, get_constant_int
from tilery.script.parser.kernel import KernelParser
from tilery.script.parser.ranges import as_region
from tilery.script.parser.statements import Parser
from tilery.script.parser.tensor import TensorParser
from tilery.script.parser.values import Effect
from tilery.tensor import Alloc, Bind, Declare, Layout, Region

__all__ = [  # noqa: RUF022
    "Buffer", "match_buffer", "alloc_buffer", "sblock_alloc_buffer", "alloc_local", "alloc_shared",
    "decl_buffer", "Packed",
]  # fmt: skip

type Shape = Sequence[ExprLike | str] | ExprLike | str


def Packed(format: str, axis: int, group: int, record: ExprLike | str) -> Layout:
    """Return the layout of a packed GEMM operand: `record` bytes per `group` indices of `axis`."""
    return cast(Layout, Effect(lambda p: tensor.Packed(format, axis, group, p.parse_size(record))))


def _make_buffer(
    parser: Parser,
    shape: Any,
    dtype: str,
    *,
    scope: str = "global",
    strides: Sequence[Any] | None = None,
    layout: Any = None,
    elem_offset: ExprLike | None = None,
    align: int = 0,
    offset_factor: int = 0,
) -> tensor.Buffer:
    """Create a buffer. TVM's `align` and `offset_factor` are accepted and ignored."""
    sizes = tuple(map(parser.parse_size, shape if isinstance(shape, tuple | list) else (shape,)))
    stride_exprs = None
    if strides or (strides is not None and not sizes):
        stride_exprs = tuple([parser.parse_size(stride, signed=True) for stride in strides])
        if len(stride_exprs) != len(sizes):
            raise IRError(f"A buffer of rank {len(sizes)} cannot have {len(stride_exprs)} strides.")
    if isinstance(elem_offset, Var) and isinstance(parser, KernelParser):
        parser.offsets.append(elem_offset)
    elif elem_offset is not None and get_constant_int(elem_offset) != 0:
        raise IRError("`elem_offset` is only supported with the `data` of T.decl_buffer.")
    layout = parser.run_effect(layout)
    if not isinstance(scope, str) or not isinstance(layout, Layout | None):
        raise IRError(f"Expected a string and a layout, not scope={scope!r}, layout={layout!r}.")
    return tensor.Buffer(parser.name_hint, sizes, DType(dtype), scope, stride_exprs, layout)


def _make_declaration(
    run: Callable[[Any], tensor.Buffer], parser_type: type = TensorParser
) -> tensor.Buffer:
    return cast(tensor.Buffer, Effect(run, parser_type, "a tensor function"))


def Buffer(shape: Shape, dtype: str = "float32", data: Expr | None = None, **options: Any) -> Any:
    """Return the type of a buffer parameter. The options are `scope`, `strides` and `layout`."""
    if data is not None:
        return decl_buffer(shape, dtype, data, **options)

    def parse_type(parser: Parser) -> Any:
        if not isinstance(parser, TensorParser):
            return Buffer(shape, dtype, **options)  # A type alias, evaluated where it is used.
        if parser.name_hint:
            raise IRError("T.Buffer is a type: use T.alloc_buffer or T.decl_buffer.")
        return _make_buffer(parser, shape, dtype, **options)

    return Effect(parse_type)


def alloc_buffer(shape: Shape, dtype: str = "float32", **options: Any) -> tensor.Buffer:
    """Allocate a buffer until the end of the enclosing body. The options are `T.Buffer`'s."""
    return decl_buffer(shape, dtype, None, **options)


def alloc_local(shape: Shape, dtype: str = "float32", **options: Any) -> tensor.Buffer:
    """Allocate a buffer in the "local" scope."""
    return alloc_buffer(shape, dtype, scope="local", **options)


def alloc_shared(shape: Shape, dtype: str = "float32", **options: Any) -> tensor.Buffer:
    """Allocate a buffer in the "shared" scope."""
    return alloc_buffer(shape, dtype, scope="shared", **options)


sblock_alloc_buffer = alloc_buffer


def decl_buffer(
    shape: Shape, dtype: str = "float32", data: Expr | None = None, **options: Any
) -> tensor.Buffer:
    """Declare a buffer over the memory that starts `elem_offset` elements after `data`."""
    offset = options.pop("elem_offset", None) if data is not None else None

    def emit_declaration(parser: TensorParser) -> tensor.Buffer:
        buffer = _make_buffer(parser, shape, dtype, **options)
        if data is None:
            parser.emit_statement(Alloc(buffer))
            return buffer
        address = as_expr(data, HANDLE)
        if offset is not None and get_constant_int(offset) != 0:
            parser.bases[buffer] = address
            flat = tensor.Buffer.create(f"{buffer.name}_base", [offset + 1], buffer.dtype)
            parser.emit_statement(Declare(flat, address))
            address = flat[as_expr(offset)].address()
        parser.emit_statement(Declare(buffer, address))
        return buffer

    return _make_declaration(emit_declaration)


def match_buffer(
    source: Any, shape: Shape | None = None, dtype: str | None = None, **options: Any
) -> tensor.Buffer:
    """Bind a buffer to a `T.handle` parameter, or declare a view of a region."""

    def match_source(parser: KernelParser) -> tensor.Buffer:
        if isinstance(source, Var):
            buffer = _make_buffer(parser, shape, dtype or "float32", **options)
            parser.match_parameter(source, buffer)
            return buffer
        region = as_region(source)
        sizes = region.shape if shape is None else shape
        expected = _make_buffer(parser, sizes, dtype or region.dtype, **options)
        return _declare_view(parser, region, expected)

    return _make_declaration(match_source, KernelParser)


def _declare_view(parser: KernelParser, region: Region, expected: tensor.Buffer) -> tensor.Buffer:
    axes = region.get_axes(len(expected.shape))
    strides = tuple(region.buffer.get_strides()[axis] for axis in axes)
    sizes = tuple(region.shape[axis] for axis in axes)
    if expected.dtype is not region.dtype:
        raise IRError(f"The region holds {region.dtype}, not {expected.dtype}.")
    for declared, actual in zip(expected.shape + (expected.strides or ()), sizes + strides):
        if isinstance(declared, Var) and parser.is_unbound(declared):
            parser.emit_statement(Bind(declared, actual.astype(declared.dtype)))
        elif not is_same_size(declared, actual):
            raise IRError(f"The region has {actual.script()}, but {declared.script()} is declared.")
    view = expected.replace(strides=strides)
    parser.emit_statement(Declare(view, region.at(*[0] * len(axes)).address()))
    return view
