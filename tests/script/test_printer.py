import re
import sys
import types

import numpy as np
import pytest

import tilery
from tilery import graph
from tilery.base import BOOL, ArgumentError, DType, IRError
from tilery.ir import AccessPath, Expr, IRModule, Node, Prim, Var, const, find, node
from tilery.script import printer
from tilery.script.printer import HandlerTable, IdDoc, LiteralDoc, Printer, SuiteDoc
from tilery.tensor import Buffer, For, PrimFunc, Range, Store

MODULE = """\
from typing import TypeVar
from tilery.script import ir as I, relax as R, tirx as T
from tilery.script.tirx import tile as Tx

n = TypeVar("n")
@I.ir_module
class Module:
    @T.prim_func(private=True)
    def total(A: T.Buffer((n, "k * 2"), "float32"), k: T.int64, B: T.Buffer((n,), "float32")):
        for i, j in T.grid(n, k * 2):
            with T.sblock("sum"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    B[vi] = T.float32(0.0)
                B[vi] = B[vi] + A[vi, vj] * T.float32(0.1)

    @R.function
    def main(x: R.Tensor((n, 8), dtype="float32")) -> R.Tensor((n,), dtype="float32"):
        cls = Module
        with R.dataflow():
            y: R.Tensor((n, 8), dtype="float32") = R.nn.softmax(x, axis=0)
            z = R.call_tir(cls.total, (y, 4), out_ty=R.Tensor((n,), dtype="float32"))
            w = R.call_tir(cls.total, (x, 4), out_ty=R.Tensor((n,), dtype="float32"))
            R.output(z)
        return z"""


@pytest.fixture(scope="module")
def module():
    return tilery.parse(MODULE)


def get_underlined_text(text):
    """Return the substrings of `text` that have carets under them."""
    lines = text.splitlines()
    pairs = [pair for pair in zip(lines, lines[1:]) if set(pair[1]) - {" "} == {"^"}]  # noqa: RUF007
    return ["".join(c for c, mark in zip(*pair) if mark == "^") for pair in pairs]


def test_module_prints_as_its_source(module):
    assert module.script() == MODULE
    assert module["total"].params[0].shape[0] is module["main"].params[0].type.shape[0]


def test_module_alias_option(module):
    renamed = module.script(module_alias="mod", name="Net")
    assert "mod = Net\n" in renamed and "R.call_tir(mod.total" in renamed
    bare = module.script(module_alias="")
    assert "= Module" not in bare and "R.call_tir(Module.total" in bare
    for text in (renamed, bare):
        tilery.assert_structural_equal(tilery.parse(text), module)
    with pytest.raises(ArgumentError, match="'for' cannot be used"):
        module.script(module_alias="for")


def test_external_callee_prints_as_global_var(module):
    text = module["main"].script()
    assert "R.call_tir(total, " in text and text.count('total = I.GlobalVar("total")') == 1


def test_fragments_print_with_declarations(module):
    assert (Var("n") * 2 + Var("n") - Var("")).script() == "n * 2 + n_1 - v"
    assert module["main"].params[0].type.script() == 'R.Tensor((n, 8), dtype="float32")'
    assert find(module, Store)[1].script().splitlines() == [
        'n = TypeVar("n")',
        'B = T.Buffer((n,), "float32")',
        'vi = TypeVar("vi")',
        "B[vi] = T.float32(0.0)",
    ]


@pytest.mark.parametrize(
    ("token", "expected"),
    [("relax", ["True", "3", "R.Range(1, 5)"]), ("tirx", ["T.bool(True)", "3", "T.Range(1, 5)"])],
)
def test_dispatch_token_selects_handler(token, expected):
    state = Printer()
    with state.frame(token):
        nodes = const(True, BOOL), const(3), Range(const(1), const(4))
        assert [str(state.doc(item, AccessPath())) for item in nodes] == expected


def test_unprintable_variables_are_rejected():
    with pytest.raises(IRError, match="'n' has no frame"):
        Printer().doc(Var("n"), AccessPath())
    function = graph.Builder().function([], Var("lanes", DType("int32x4")))
    with pytest.raises(IRError, match="'lanes' is a int32x4"):
        function.script()


def test_lookup_tries_the_token_then_the_default_then_the_fallback():
    table = HandlerTable()
    with pytest.raises(IRError, match="type Var with the dispatch token 'relax' has no handler"):
        table.find(Var, "relax")
    fallback = table.set_fallback(lambda *_: 0)
    assert table.find(Var, "relax") is fallback
    default = table.register(Expr)(lambda *_: 1)
    assert table.find(Var, "relax") is default
    special = table.register(Var, "relax")(lambda *_: 2)
    assert (table.find(Var, "relax"), table.find(Var, "tirx")) == (special, default)
    for again in (table.register(Var, "relax"), table.set_fallback):
        with pytest.raises(ArgumentError, match="already has"):
            again(default)
    table.remove(Var, "relax")
    assert table.find(Var, "relax") is default
    table.remove(Expr)
    table.remove_fallback()
    with pytest.raises(IRError, match="no handler"):
        table.find(Var)
    with pytest.raises(ArgumentError, match="no handler to remove"):
        table.remove(Var)


def test_user_defined_node_type_and_dialect():
    @node
    class Roman(Node):
        body: tuple

    def print_roman(item, path, state):
        with state.frame("roman"):
            return SuiteDoc("with roman()", body=state.docs(item.body, path / "body"))

    printer.table.register(Roman)(print_roman)
    printer.table.register(type(const(0)), "roman")(lambda c, *_: IdDoc("I" * c.value))
    try:
        buffer = Buffer.create("A", (4,), "int64")
        text = PrimFunc((buffer,), (Roman((Store(buffer, (const(2),), const(3)),)),)).script()
    finally:
        printer.table.remove(Roman)
        printer.table.remove(type(const(0)), "roman")
    assert text.endswith('(4,), "int64")):\n    with roman():\n        A[II] = III')


def test_docs_record_access_paths():
    state, multiply = Printer(), Var("a") * 3
    with state.frame():
        doc = state.doc(multiply, AccessPath())
    (literal,) = [child for _, child in doc.tracked_children if isinstance(child, LiteralDoc)]
    assert [str(path) for path in literal.paths] == ["<root>.args[1]"]


def test_underlining_nodes_and_paths(module):
    kernel = module["total"]
    inner = find(kernel, For)[1]
    assert get_underlined_text(kernel.script(underline=[inner])) == ["for j in range(k * 2):"]
    multiply = next(x for x in find(kernel, Prim) if x.op == "mul" and x.dtype.is_float)
    assert get_underlined_text(kernel.script(underline=[multiply])) == [
        "A[vi, vj] * T.float32(0.1)"
    ]
    assert get_underlined_text(kernel.script(underline=[kernel.params[2]])) == ["B", "B", "BB"]
    path = AccessPath(("params", 0, "dtype", "no such field"))
    assert get_underlined_text(kernel.script(underline=[path])) == ['"float32"']


def test_annotations_line_numbers_and_context(module):
    store = find(module, Store)[1]
    text = module.script(
        underline=[store], annotate={store: "a\nb"}, line_numbers=True, context_lines=1
    )
    assert text.splitlines() == [
        "(... 12 lines skipped ...)",
        "13                 with T.init():",
        "14                     B[vi] = T.float32(0.0)  # a b",
        "                       ^^^^^^^^^^^^^^^^^^^^^^",
        "15                 B[vi] = B[vi] + A[vi, vj] * T.float32(0.1)",
        "(... 10 lines skipped ...)",
    ]


@pytest.mark.parametrize(
    ("old", "new", "displayed"),
    [
        ("T.float32(0.1)", "T.float32(0.2)", None),
        ("A[vi, vj]", "A[vi, vi]", ["vj", "vi"]),
        ("(y, 4)", "(y, 5)", ["4", "5"]),
        ("axis=0", "axis=1", ["0", "1"]),
        ("R.nn.softmax", "R.nn.log_softmax", None),
        ('"sum"', '"other"', None),
        ("k: T.int64", "k: T.int32", ['"k * 2"', '"k * T.int32(2)"']),
        ("return z", "return w", ["z", "w"]),
    ],
)
def test_first_difference_is_underlined(module, old, new, displayed):
    with pytest.raises(AssertionError, match=r"differ at <root>\.functions") as caught:
        tilery.assert_structural_equal(module, tilery.parse(MODULE.replace(old, new)))
    assert isinstance(caught.value, tilery.TileryError)
    assert get_underlined_text(str(caught.value)) == (displayed or [old, new])


def test_small_constants_print_inline_and_large_ones_as_metadata():
    large = graph.constant(np.arange(17), "int8")
    small = graph.constant([[0.1, -0.0], [np.inf, np.nan]], "float32")
    function = graph.Builder().function([], graph.TupleValue((small, large, large)))
    *_, last = function.script().splitlines()
    inline = 'R.const([[0.1, -0.0], [float("inf"), float("nan")]], "float32")'
    assert last == f"    return ({inline}" + ', metadata["ir.GenericConst"][0]' * 2 + ")"
    with pytest.raises(IRError, match="Constant 0 is not in the text"):
        tilery.parse(function.script())


def test_printing_excessive_nesting_is_rejected():
    chain = Var("n")
    for _ in range(5000):
        chain = chain + chain.args[1] if isinstance(chain, Prim) else chain + 2
    with pytest.raises(IRError, match="nests too deeply"):
        IRModule({}, {"total": chain}).script()


def test_show_highlights_only_in_a_terminal(module, capsys, monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    module.show()
    assert capsys.readouterr().out == MODULE + "\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    module.show()
    colored = capsys.readouterr().out
    assert "\x1b[" in colored and re.sub(r"\x1b\[[\d;]*m", "", colored) == MODULE + "\n"


def test_show_in_jupyter(module, monkeypatch):
    displayed = []
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setitem(sys.modules, "IPython", types.ModuleType("IPython"))
    monkeypatch.setitem(
        sys.modules, "IPython.display", types.SimpleNamespace(display=displayed.append)
    )
    module.show()
    assert re.search(r'<span style="color[^>]*>class</span>', displayed[0].html)
