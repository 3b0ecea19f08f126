"""PyTorch's symbolic sizes and shape guards as IR expressions."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]

from tilery.arith import simplify_size
from tilery.base import BOOL, FLOAT64, INT64, IRError
from tilery.ir import Expr, apply, as_expr, const, fold, select
from tilery.ir.expr import COMPARISONS, FLOAT_FUNCTIONS


def _make_float_op(op: str) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *(operand.astype(FLOAT64) for operand in operands))


def _make_fold(op: str) -> Callable[..., Expr]:
    return lambda *operands: functools.reduce(functools.partial(fold, op), operands)


def _make_rounding(op: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(op, x).astype(INT64) if x.dtype.is_float else x


def _apply_power(base: Expr, exponent: Expr) -> Expr:
    count = getattr(exponent, "value", None)
    if isinstance(count, int) and 0 < count <= 8:
        return _make_fold("mul")(*[base] * count)
    return apply("pow", base, exponent)


#: By the names of SymPy's classes, of Python's AST nodes, and of the functions that guards call.
_FUNCTIONS_BY_ALIASES: dict[str, Callable[..., Expr]] = {
    "Add": _make_fold("add"),
    "Sub": _make_fold("sub"),
    "Mul Mult": _make_fold("mul"),
    "Max max sym_max": _make_fold("max"),
    "Min min sym_min": _make_fold("min"),
    "And BitAnd BitwiseFn_bitwise_and": _make_fold("and"),
    "Or BitOr BitwiseFn_bitwise_or": _make_fold("or"),
    "BitXor BitwiseFn_bitwise_xor": _make_fold("xor"),
    "FloorDiv CleanDiv": _make_fold("floordiv"),
    "Mod PythonMod": _make_fold("floormod"),
    "Equality Eq": _make_fold("eq"),
    "Unequality NotEq": _make_fold("ne"),
    "StrictLessThan Lt": _make_fold("lt"),
    "LessThan LtE": _make_fold("le"),
    "StrictGreaterThan Gt": _make_fold("gt"),
    "GreaterThan GtE": _make_fold("ge"),
    "Not sym_not": lambda x: ~x.astype(BOOL),
    "USub": lambda x: -x,
    "Abs abs": lambda x: fold("max", x, -x),
    "Identity": lambda x: x,
    "Pow PowByNatural": _apply_power,
    "FloatPow": _make_float_op("pow"),
    "IntTrueDiv FloatTrueDiv Div": _make_float_op("div"),
    "OpaqueUnaryFn_sqrt sqrt _sym_sqrt": _make_float_op("sqrt"),
    "OpaqueUnaryFn_log2 log2": _make_float_op("log2"),
    "ToFloat float sym_float": lambda x: x.astype(FLOAT64),
    "FloorToInt floor": _make_rounding("floor"),
    "CeilToInt ceiling ceil": _make_rounding("ceil"),
    "TruncToInt trunc": _make_rounding("trunc"),
    "RoundToInt round": _make_rounding("nearbyint"),
    "Where IfExp": functools.partial(fold, "select"),
}
_FUNCTIONS = {name: make for names, make in _FUNCTIONS_BY_ALIASES.items() for name in names.split()}


def _apply_function(name: str, operands: list[Expr]) -> Expr:
    if name not in _FUNCTIONS:
        raise IRError(f"{name} is not supported on sizes.")
    return _FUNCTIONS[name](*operands)


def _round_float(x: Expr, digits: Expr | None = None) -> Expr:
    if digits is not None:
        raise IRError("round() with ndigits is not supported on a float that depends on data.")
    return _make_rounding("nearbyint")(x)


#: Python's functions on floats, by `__name__`. `max` and `min` return `a` if an operand is NaN.
_FLOAT_OPERATORS: dict[str, Callable[..., Expr]] = {
    **{op: _make_float_op(op) for op in ("add", "sub", "mul", "pow", "neg", "abs")},
    **{op: _make_float_op(op) for op in (*COMPARISONS, "floordiv")},
    **{f"_sym_{op}": _make_float_op(op) for op in FLOAT_FUNCTIONS},
    **{op: _make_rounding(op) for op in ("floor", "ceil", "trunc")},
    "sym_int": _make_rounding("trunc"),
    "round": _round_float,
    "truediv": _make_float_op("div"),
    "mod": _make_float_op("floormod"),
    "pos": lambda x: x,
    "sym_float": lambda x: x,
    "sym_max": lambda a, b: select(b > a, b, a),
    "sym_min": lambda a, b: select(b < a, b, a),
    "sym_ite": lambda condition, a, b: select(condition.astype(BOOL), a, b),
    "is_integer": lambda x: apply("isfinite", x) & apply("floor", x).equal(x),
}


def apply_python_operator(name: str, operands: Sequence[Any]) -> Expr:
    """Apply the Python function `name` to numbers or expressions, at least one of them a float."""
    if name not in _FLOAT_OPERATORS:
        raise IRError(f"{name} is not supported on a float that depends on data.")
    floats = (as_expr(x, FLOAT64).astype(FLOAT64) for x in operands if x is not None)
    return _FLOAT_OPERATORS[name](*floats)


def to_sympy(value: Any) -> Any:
    """Return the SymPy expression of a symbolic or constant scalar."""
    return value.node.expr if hasattr(value, "node") else sympy.sympify(value)


class SymbolTable:
    """The IR expression of each of PyTorch's symbols."""

    def __init__(self) -> None:
        self.bindings: dict[Any, Expr] = {}

    def find_unbound(self, term: Any) -> list[Any]:
        return [symbol for symbol in term.free_symbols if symbol not in self.bindings]

    def __getitem__(self, value: Any) -> Expr:
        """Return the expression of a SymInt, SymFloat, SymBool or int."""
        return const(value) if type(value) is int else self.convert_term(to_sympy(value))

    def convert_term(self, term: Any) -> Expr:
        if term not in self.bindings:
            result = self._convert_uncached(term)
            self.bindings[term] = simplify_size(result) if result.dtype is INT64 else result
        return self.bindings[term]

    def _convert_uncached(self, term: Any) -> Expr:
        if term.is_Symbol:
            raise IRError(f"The symbol {term} is not defined in this scope.")
        if term in (sympy.true, sympy.false):
            return const(bool(term), BOOL)
        if term.is_Number:
            return const(int(term)) if term.is_Integer else const(float(term), FLOAT64)
        if isinstance(term, sympy.Piecewise):
            *cases, (result, _) = ([self.convert_term(part) for part in pair] for pair in term.args)
            for value, condition in reversed(cases):
                result = fold("select", condition, value, result)
            return result
        return _apply_function(type(term).__name__, [self.convert_term(arg) for arg in term.args])

    def bind_symbol(self, term: Any, value: Expr) -> None:
        """Bind the one unbound symbol of `term`, such as s in 2·s + 1, to match `value`."""
        if len(symbols := self.find_unbound(term)) == 1:
            rest, step = term.subs(symbols[0], 0), term.coeff(symbols[0])
            if step.is_Integer and sympy.expand(step * symbols[0] + rest - term) == 0:
                solved = (value - self.convert_term(rest)) // int(step)
                self.bindings[symbols[0]] = simplify_size(solved)


def parse_guard(code: str, leaves: Mapping[str, Expr]) -> Expr:
    """Parse an exported program's guard: Python `code` over the sources that `leaves` names."""

    def convert_expression(node: ast.expr) -> Expr:
        match node:
            case ast.Constant(value=bool() | int() | float() as value):
                return const(value, {bool: BOOL, int: INT64, float: FLOAT64}[type(value)])
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name, operands = type(op).__name__, [left, right]
            case ast.UnaryOp(sign, operand):
                name, operands = type(sign).__name__, [operand]
            case ast.BoolOp(join, operands):
                name = type(join).__name__
            case ast.IfExp(test, body, otherwise):
                name, operands = "IfExp", [test, body, otherwise]
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
                pass
            case _ if (source := ast.unparse(node)) in leaves:
                return leaves[source]
            case _:
                raise IRError(f"The program's guard {code} cannot be checked: {source} is unknown.")
        return _apply_function(name, list(map(convert_expression, operands)))

    return convert_expression(ast.parse(code, mode="eval").body)
