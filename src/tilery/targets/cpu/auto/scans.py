"""The fallback's vectorization of prefix sums and of argmax, whose iterations are dependent."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilery.arith import Analyzer, is_index
from tilery.base import FLOAT32, FLOAT64, INT32, INT64
from tilery.ir import Expr, Prim, Var, find, fold, get_constant_int, structural_equal, substitute
from tilery.lower.nest.analysis import collect_loads, get_exact_stride
from tilery.ops.scans import LANES, emit_vector_sums
from tilery.script import tirx as T
from tilery.tensor import Bind, Body, For, If, Load, Stmt, Store, store
from tilery.tensor.access import has_effects, map_bodies, match_reduction, refresh_variables, uses
from tilery.tensor.compute import get_identity
from tilery.tensor.independence import find_carried_dependence

#: The iterations below which a loop stays scalar, and those in each block of an argmax.
_MIN_LENGTH, _BLOCK_LENGTH = 32, 256
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}


def vectorize_scans(body: Body, outer: Sequence[For] = ()) -> Body:
    """Give each innermost serial loop that is a prefix sum or an argmax a vectorized version."""

    def visit_statement(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: vectorize_scans(inner, outer))
        if stmt.kind == "vectorized":
            return stmt
        if stmt.kind == "serial" and (source := _inline_bindings(stmt)):
            if vectorized := _rewrite_argmax(source) or _rewrite_prefix_sum(source, outer):
                return If(stmt.extent >= _MIN_LENGTH, refresh_variables(vectorized), (stmt,))
        return stmt.replace(body=vectorize_scans(stmt.body, (*outer, stmt)))

    return tuple(map(visit_statement, body))


def _inline_bindings(source: For) -> For | None:
    """Return `source` without its leading bindings, if it is a long loop of scalar statements."""
    is_long = get_constant_int(source.extent, _MIN_LENGTH) >= _MIN_LENGTH
    if not (is_long and is_index(source.start + source.extent) and source.var.dtype is INT64):
        return None
    if find(source.body, For) or has_effects(source.body):
        return None
    accesses: list[Load | Store] = [*find(source.body, Load), *find(source.body, Store)]
    if any(x.mask is not None or any(i.dtype.lanes > 1 for i in x.indices) for x in accesses):
        return None
    body, written = source.body, [x.buffer for x in find(source.body, Store)]
    while body and isinstance(first := body[0], Bind) and not uses(first.value, written):
        body = substitute(body[1:], {first.var: first.value})
    return source.replace(body=body)


def _is_contiguous(root: object, var: Var) -> bool:
    return {get_exact_stride(x, var, Analyzer()) for x in collect_loads(root)} <= {0, 1, -1}


def _get_element(stmt: Store) -> Load:
    return Load(stmt.buffer, stmt.indices)


def _rewrite_argmax(source: For) -> Body:
    """Rewrite `if term > best: best = term; ...`, whose other stores only overwrite each other."""
    match source.body:
        case (If(condition=Prim(op=op, args=(left, right)), then=then, otherwise=()),):
            stores = [stmt for stmt in then if isinstance(stmt, Store)]
        case _:
            return ()
    if op not in _MIRRORED or len(stores) < len(then):
        return ()
    written = [x.buffer for x in stores]
    if any(uses(x.indices, [source.var]) or uses((x.indices, x.value), written) for x in stores):
        return ()
    for update in stores:
        operands = update.value, _get_element(update)
        dtype, is_only_store = update.buffer.dtype, written.count(update.buffer) == 1
        if is_only_store and dtype.bits >= 32 and _is_contiguous(update.value, source.var):
            if structural_equal((left, right), operands):
                return _emit_argmax(source, op, update, then)
            if structural_equal((right, left), operands):
                return _emit_argmax(source, _MIRRORED[op], update, then)
    return ()


@T.inline
def _emit_argmax(source: For, op: str, update: Store, then: Body) -> None:
    """Find each block's extreme. If that is better, run `then` for the iteration that wins."""
    var, reduce_op, finds_last = T.meta_var(source.var), "max" if "g" in op else "min", "e" in op
    identity = T.meta_var(get_identity(reduce_op, update.buffer.dtype))
    extreme, offset = T.alloc_local((), update.buffer.dtype), T.alloc_local((), INT32)
    for block in T.serial(T.ceildiv(source.extent, _BLOCK_LENGTH)):
        start = source.start + block * _BLOCK_LENGTH
        length = T.min(_BLOCK_LENGTH, source.extent - block * _BLOCK_LENGTH)
        extreme[()] = identity
        for index in T.vectorized(length):
            value = T.bind(substitute(update.value, {var: start + index}))
            extreme[()] = fold(
                reduce_op, extreme[()], T.select(value.equal(value), value, identity)
            )
        if fold(op, extreme[()], _get_element(update)):
            missing = T.meta_var(T.int32(-1 if finds_last else _BLOCK_LENGTH))
            offset[()] = missing
            for index in T.vectorized(length):
                is_hit = substitute(update.value, {var: start + index}).equal(extreme[()])
                candidate = T.select(is_hit, index.astype(INT32), missing)
                offset[()] = fold("max" if finds_last else "min", offset[()], candidate)
            if ~offset[()].equal(missing):  # A block of NaN has no such iteration.
                winner = T.bind(start + offset[()].astype(INT64))
                substitute(then, {var: winner})


def _rewrite_prefix_sum(source: For, outer: Sequence[For]) -> Body:
    """Rewrite `s += term` with one store that reads `s`, or `out[i] = out[i - 1] + term`."""
    var, stores = source.var, [stmt for stmt in source.body if isinstance(stmt, Store)]
    written = [stmt.buffer for stmt in stores]
    if len(stores) != len(source.body) or len(set(written)) != len(stores) or len(stores) > 2:
        return ()
    if not _is_contiguous((source.body, tuple(map(_get_element, stores))), var):
        return ()
    if any(uses(stmt.indices, written) for stmt in stores):
        return ()
    outputs = [x for x in stores if uses(x.indices, [var])]
    if len(outputs) != 1 or not get_exact_stride(_get_element(outputs[0]), var, Analyzer()):
        return ()
    output, update = outputs[0], next((x for x in stores if x is not outputs[0]), None)
    match = _match_accumulator(update, output) if update else _match_recurrence(output, var)
    if not match or not (match[0].dtype is FLOAT32 or match[0].dtype.is_integer):
        return ()
    # A sum that continued in an outer loop would be rounded in each of its iterations.
    if any(
        find_carried_dependence(x, outer[:n]) for n, x in enumerate(outer) if x.kind != "parallel"
    ):
        return ()
    return _emit_prefix_sum(source, *match, update, stores[-1] is update)


def _match_accumulator(update: Store, output: Store) -> tuple[Load, Expr, Store] | None:
    """Return the element that holds the sum, the term, and `output`."""
    reduction, element = match_reduction(update), _get_element(update)
    if (
        not reduction
        or reduction[0] != "add"
        or uses((reduction[1], output.value), [output.buffer])
    ):
        return None
    reads = collect_loads(output.value, update.buffer)
    is_scan = reads and all(structural_equal(read, element) for read in reads)
    return (element, reduction[1], output) if is_scan else None


def _match_recurrence(output: Store, var: Var) -> tuple[Load, Expr, Store] | None:
    """Return the previous element, the term, and a store of that element to the current one."""
    if not (isinstance(value := output.value, Prim) and value.op == "add"):
        return None
    indices, can_prove_equal = (
        substitute(output.indices, {var: var - 1}),
        Analyzer().can_prove_equal,
    )
    for previous, term in (value.args, value.args[::-1]):
        if isinstance(previous, Load) and previous.buffer is output.buffer:
            reads = collect_loads(term, output.buffer)
            if all(map(can_prove_equal, previous.indices, indices)):
                if all(structural_equal(read.indices, output.indices) for read in reads):
                    return previous, term, output.replace(value=previous)
    return None


def _bind_step[Tree](source: For, root: Tree, step: Expr) -> Tree:
    return substitute(root, {source.var: source.start + step})


def _emit_output(source: For, element: Load, output: Store, step: Expr, total: Expr) -> Store:
    reads = collect_loads(output.value, element.buffer)
    value = substitute(output.value, dict.fromkeys(reads, total.astype(element.dtype)))
    return _bind_step(source, output.replace(value=value), step)


@T.inline
def _emit_prefix_sum(
    source: For, element: Load, term: Expr, output: Store, update: Store | None, exclusive: bool
) -> None:
    """Emit whole vectors, for which `output` reads the sum as `element`, and then the rest."""
    total = T.alloc_local(1, FLOAT64 if element.dtype.is_float else element.dtype)
    total[0] = substitute(element, {source.var: source.start}).astype(total.dtype)
    get_term, emit_output = (
        partial(_bind_step, source, term),
        partial(_emit_output, source, element, output),
    )
    emit_vector_sums(source.extent, total, get_term, emit_output, exclusive)
    if update:
        store(element, total[0].astype(element.dtype))
    count = T.meta_var(source.extent // LANES * LANES)
    source.replace(start=source.start + count, extent=source.extent - count)
