"""Construction of tile calls, and of the loops that define them.

A call reads all of its operands before it writes its destination, so they may overlap.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery.arith import Analyzer
from tilery.base import BOOL, IRError, format_suggestion
from tilery.ir import Const, Expr, Prim, Var, apply, as_expr, find, structural_equal, substitute
from tilery.tensor.buffer import Buffer, Load, Region
from tilery.tensor.compute import get_identity, make_index_vars
from tilery.tensor.formula import build_formula, normalize_axes, require_region
from tilery.tensor.primitives import PRIMITIVES, equals_constant, find_primitive, get_compute_dtype
from tilery.tensor.stmt import EXECUTION_SCOPES, Alloc, Bind, Body, Stmt, TileCall, nest, store


def tile_call(
    op: str,
    *args: Any,
    scope: str = "thread",
    workspace: Mapping[str, Buffer] | None = None,
    dispatch: str | None = None,
    **config: Any,
) -> TileCall:
    """Build and validate a tile call.

    Operands are buffers, regions or scalars. Options follow them, or are passed by name. The call's
    `config` has every option of the primitive, so `tile_call(op, *call.operands, **call.config)`
    rebuilds the same call.
    """
    primitive = find_primitive(op)
    names = (*primitive.operands, *primitive.config)
    try:
        if scope not in EXECUTION_SCOPES:
            raise IRError(f"The scope {scope!r} is not one of {', '.join(EXECUTION_SCOPES)}.")
        if len(args) > len(names):
            raise IRError(f"Expected ({', '.join(names)}), but got {len(args)} arguments.")
        arguments = dict(zip(names, args))
        for key in config:
            if key not in names:
                known = ", ".join(primitive.config) or "none"
                hint = format_suggestion(key, names)
                raise IRError(f"Unknown config key {key!r}.{hint} Its keys: {known}.")
            if key in arguments:
                raise IRError(f"{key} is given twice.")
        if not all(isinstance(buffer, Buffer) for buffer in (workspace or {}).values()):
            raise IRError(f"workspace must map names to buffers, but has {list(workspace or ())}.")
        arguments = {key: value for key, value in (arguments | config).items() if value is not None}
        options = {
            key: _normalize_option(key, arguments.get(key, d), d)
            for key, d in primitive.config.items()
        }
        operands = _normalize_operands(op, arguments, options)
        if primitive.kind == "reduce":
            rank = len(require_region(operands[1]).ranges)
            options["axes"] = normalize_axes(options["axes"], rank)
        call = TileCall(op, operands, options, scope, dict(workspace or {}), dispatch)
        build_formula(call)
    except IRError as error:
        raise IRError(f"Tx.{op}: {error}") from None
    return call


def build_tile_statements(op: str, *args: Any, **config: Any) -> TileCall | Body:
    """Run `tile_call`, but let the `pred` of "select" be a function of the indices in `dst`.

    Loops before the call then store its values in a mask buffer.
    """
    names = PRIMITIVES["select"].operands
    arguments = dict(zip(names, args)) | config
    if op != "select" or len(args) > len(names) or not callable(predicate := arguments.get("pred")):
        return tile_call(op, *args, **config)
    del arguments["pred"]
    shape = require_region(tile_call(op, pred=True, **arguments).operands[0]).shape
    mask, axes = Buffer("mask", shape, BOOL, "local"), make_index_vars(len(shape))
    fill = nest(axes, shape, (store(mask[axes], predicate(*axes)),))
    return (Alloc(mask), *fill, tile_call(op, pred=mask, **arguments))


def _normalize_option(key: str, value: Any, default: Any) -> Any:
    """Convert a constant to the type of `default`. Non-bool options may be run-time values."""
    value = value.value if isinstance(value, Const) else value
    if key == "axes" or (isinstance(value, Expr) and not isinstance(default, bool)):
        return value
    if isinstance(value, Expr) or not hasattr(value, "__float__"):
        raise IRError(f"{key} takes a {type(default).__name__}, not a {type(value).__name__}.")
    return type(default)(value)


def _normalize_operands(
    op: str, arguments: dict[str, Any], options: dict[str, Any]
) -> tuple[Region | Expr, ...]:
    primitive = PRIMITIVES[op]
    for name in primitive.operands[: primitive.required_count]:
        if name not in arguments:
            raise IRError(f"The operand {name} is missing.")
    if op == "zero":
        arguments.pop("src", None)
    elif op == "gemm":
        addend = arguments.pop("C", arguments["D"])
        arguments |= {} if equals_constant(options["beta"], 0) else {"C": addend}
    elif primitive.required_count == 1:
        defaults = {"src": arguments["dst"]} | ({"bias": 0} if "scale" in arguments else {})
        arguments = defaults | arguments
    named = {name: arguments[name] for name in primitive.operands if name in arguments}
    for name, value in named.items():
        if isinstance(value, Buffer) or (isinstance(value, Load) and name not in primitive.scalars):
            named[name] = value.as_region()
        elif not isinstance(value, Region) and name not in primitive.scalars:
            raise IRError(f"{name} must be a buffer or a region, not a {type(value).__name__}.")
    dtype_hint = named[primitive.operands[0]].dtype
    if primitive.kind == "elementwise":
        dtypes = [x.dtype for x in named.values() if isinstance(x, Region)]
        dtype_hint = get_compute_dtype(dtypes, primitive.to_float)
    return tuple(
        x if isinstance(x, Region) else as_expr(x, BOOL if name == "pred" else dtype_hint)
        for name, x in named.items()
    )


def isolate_operands(call: TileCall, analyzer: Analyzer | None = None) -> tuple[Body, TileCall]:
    """Return setup statements, and a call whose writes cannot affect its later reads.

    Its scalars contain no loads. Each source is disjoint from the destination, or is the same
    region and is read elementwise.
    """
    binds: list[Bind] = []
    names: dict[Expr, Var] = {}
    scalars = [*call.config.values()]
    for x in call.operands:
        scalars += [x] if isinstance(x, Expr) else [*x.shape, *(r.start for r in x.ranges)]
    for value in scalars:
        if isinstance(value, Load | Prim) and find(value, Load):
            existing = next((bind for bind in binds if structural_equal(bind.value, value)), None)
            binds += [] if existing else [Bind(Var("scalar", value.dtype), value)]
            names[value] = (existing or binds[-1]).var
    setup: list[Stmt] = [*binds]
    call = substitute(call, names)
    dst, operands = require_region(call.operands[0]), list(call.operands)
    for index, source in enumerate(operands[1:], 1):
        if not isinstance(source, Region) or source.buffer is not dst.buffer:
            continue
        analyzer = analyzer or Analyzer()
        ranges = list(zip(source.ranges, dst.ranges))
        if PRIMITIVES[call.op].kind in ("move", "elementwise") or index == 3:
            equal = analyzer.can_prove_equal
            if all(equal(a.start, b.start) and equal(a.extent, b.extent) for a, b in ranges):
                continue
        ordered = [*ranges, *((b, a) for a, b in ranges)]
        if not any(analyzer.can_prove(a.start + a.extent <= b.start) for a, b in ordered):
            snapshot = Buffer(f"{source.buffer.name}_before", source.shape, source.dtype, "local")
            setup += [Alloc(snapshot), tile_call("copy", snapshot, source, scope=call.scope)]
            operands[index] = snapshot.as_region()
            call = call.replace(operands=tuple(operands))
    return tuple(setup), call


def defining_loops(call: TileCall) -> Body:
    """Return the serial loops that define `call`, assuming that its extents match."""
    setup, call = isolate_operands(call)
    prologue = [s for x in setup for s in (defining_loops(x) if isinstance(x, TileCall) else (x,))]
    f = build_formula(call)
    if f.accumulator is None or f.reduce_body is None:
        return (*prologue, *nest(f.axes, f.extents, (store(f.element, f.value),)))
    acc = Buffer("total", (), f.accumulator.dtype, "local")[()]
    body = (
        Alloc(acc.buffer),
        store(acc, get_identity(f.reduce_op, acc.dtype)),
        *nest(
            f.reduce_axes, f.reduce_extents, (store(acc, apply(f.reduce_op, acc, f.reduce_body)),)
        ),
        store(f.element, substitute(f.value, {f.accumulator: acc})),
    )
    return (*prologue, *nest(f.axes, f.extents, body))
