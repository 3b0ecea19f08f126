"""Tests of `parse`: what text may contain, and how its errors are reported."""

import sys
import textwrap

import numpy as np
import pytest

import tilery
from tilery import graph
from tilery.ir import IRModule
from tilery.script import ScriptError, load, parse, save

KERNEL = """\
from tvm.script import tirx as T
SIZE = 4 * 2  # größe

@T.prim_func
def double(A: T.Buffer((SIZE,), "float32")):
    for i in range(SIZE):
        A[i] = A[i] * 2.0
"""


def make_kernel(*lines):
    header = '@T.prim_func\ndef f(A: T.Buffer((8, 8), "float32"), n: T.int64):\n'
    return header + textwrap.indent("\n".join(lines), "    ")


def make_function(*lines):
    header = '@R.function\ndef f(x: R.Tensor((2, 8), "float32"), c: R.Tensor((), "bool")):\n'
    return header + textwrap.indent("\n".join(lines), "    ")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + KERNEL,
        KERNEL.replace("\n", "\r\n"),
        KERNEL.replace("    ", "\t"),
        textwrap.indent(KERNEL, "  "),
        KERNEL.replace("tvm.script import tirx as T", "tilery.script import tirx as T, relax"),
        KERNEL + '\nif __name__ == "__main__":\n    print(double)\n',
    ],
)
def test_parse_accepts_encodings_line_endings_and_indentation(text, tmp_path):
    (tmp_path / "kernel.py").write_bytes(text.encode())
    for parsed in (parse(text), load(tmp_path / "kernel.py")):
        tilery.assert_structural_equal(parsed, parse(KERNEL))


def test_error_reports_location_carets_and_suggestion():
    text = textwrap.indent(KERNEL, "\t").replace("A[i] * 2.0", '(T.StringImm("é"), T.exq(A[i]))')
    with pytest.raises(ScriptError) as caught:
        parse(text.replace("\n", "\r\n"), filename="kernel.py")
    assert (caught.value.filename, caught.value.line, caught.value.column) == ("kernel.py", 7, 36)
    assert str(caught.value).splitlines() == [
        "kernel.py:7:36: T.exq does not exist, or is not supported. Did you mean 'exp'?",
        '                A[i] = (T.StringImm("é"), T.exq(A[i]))',
        "                                          ^^^^^",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_kernel("A[0, 0] = (1"), r":3:15: '\(' was never closed"),
        (make_kernel("A[0, 0] = nn"), "'nn' is not defined here. Did you mean 'n'"),
        (make_kernel("A[0] = 1"), "takes 2 indices"),
        (make_kernel("A[0, 0.5] = 1"), "index must be an integer"),
        (
            make_kernel("T.launch_thread(n, 4)"),
            "T.launch_thread does not exist, or is not supported",
        ),
        (make_kernel('with T.attr(0, "k", 1):', "    pass"), "T.attr is not supported"),
        (make_kernel("Tx.cpy(A, A)"), "Did you mean 'copy'"),
        (make_kernel("B = T.alloc_buffer((2,), axis_separators=[1])"), "axis_separators"),
        (make_kernel("T.reads(A)"), "belongs directly in a `with T.sblock"),
        (make_kernel("A[0, 0] = T.uint8(n) < 300"), "300 does not fit in uint8"),
        (make_kernel("A[0, 0] = T.min(-1, T.uint8(n))"), "-1 does not fit in uint8"),
        (make_kernel("break"), "not in a loop"),
        (make_kernel("for i in range(8):", "    x = A[i, 0]", "A[0, 0] = x"), "'x' is not defined"),
        (
            make_kernel("j = 0", "for j in range(8):", "    break", "A[0, j] = 1"),
            "'j' is not defined",
        ),
        (
            make_kernel("x = 0", "if n > 0:", "    x: T.int64 = 1", "A[0, x] = 1"),
            "branch has ended",
        ),
        (make_kernel("A[0, 0] = n / 2"), "two integers is ambiguous"),
        (make_kernel("Tx.fill(A[0, :-1], 1)"), "cannot count from the end"),
        (
            make_kernel("s = 0", "for i in range(8):", "    s += A[0, i]"),
            "began as int64.*s: T.float32",
        ),
        (make_kernel("s = False", "for i in range(8):", "    s = s + i"), "began as bool"),
        (make_kernel("s = 0.0", "for i in range(8):", "    s += T.float64(i)"), "s: T.float64"),
        (
            make_kernel("c = [0]", "for i in range(8):", "    c[0] += 1"),
            "'c' cannot change in a loop",
        ),
        (make_kernel("B = Tx.exp(A)"), "statement, which has no value"),
        (make_kernel('B = T.alloc_buffer((), "int8")', "B[()] = 300"), "300 does not fit in int8"),
        (
            make_kernel("for i in T.serial(0, 4, step=1.5):", "    pass"),
            "step of a loop must be an int",
        ),
        (make_kernel("R.exp(A)"), "belongs in a graph function"),
        (make_kernel("try:", "    pass", "finally:", "    pass"), "Try statement"),
        (make_function("return R.nn.rleu(x)"), "R.nn.rleu does not .* Did you mean 'relu'"),
        (make_function("return R.sum(x, axes=1)"), "no argument 'axes'. Did you mean 'axis'"),
        (make_function('return R.call_packed("f", x)'), "R.call_packed does not exist"),
        (make_function("return R.matmul(x, x)"), ":3:12: matmul: "),
        (
            make_function('y: R.Tensor((2, 9), "float32") = x + x', "return y"),
            r"\(2, 8\).*not a .*9",
        ),
        (make_function("y = x"), "must end with a `return`"),
        (make_function("R.exp(x) if c else x", "return x"), "no truth value"),
        (make_function("if c:", "    y = x", "return y"), "Both arms"),
        (
            make_function("if c:", "    x = -x", "    y = x", "else:", "    y = x", "return x"),
            "change 'x'",
        ),
        (make_function("T.alloc_buffer((2,))", "return x"), "belongs in a tensor function"),
        ("@R.function\ndef f(x: R.Tensor):\n    return x", "unknown rank or dtype"),
        ("@T.prim_func\ndef f(x):\n    pass", "'x' needs a type"),
        ("@T.prim_func(fast=True)\ndef f():\n    pass", "'fast' is not supported"),
        ("def f():\n    pass", "Expected one decorator"),
        ("", "holds one module, or else functions"),
        ("\0", "null bytes"),
    ],
)
def test_invalid_script_reports_its_error(text, message):
    with pytest.raises(ScriptError, match=message):
        parse(text)


@pytest.mark.parametrize(
    "line",
    [
        "import os",
        "from os import remove",
        "open(PATH, 'w')",
        "__import__('os').mkdir(PATH)",
        "T.exp.func",
        "T.__builtins__",
        "T.typing",
        "R.np.save(PATH, 1)",
        "R.const(1).data.tofile(PATH)",
        "R.function.makes",
        "T.inline(T.rsqrt)",
        "().__class__",
        "'{0.__class__}'.format(1)",
        "x = [y for y in range(10**12)]",
        "x = [0] * 10**12",
        "x = 10**10**10",
        "x = (lambda: 1)()",
    ],
)
def test_text_is_never_run(line, tmp_path):
    with pytest.raises(ScriptError, match=":1:"):
        parse(line.replace("PATH", repr(str(tmp_path / "created"))) + "\n" + KERNEL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "nested",
    [
        lambda n: "A[0, 0] = " + " + ".join(["A[0, 0]"] * n),
        lambda n: "A[0, 0] = " + "-" * n + "A[0, 0]",
        lambda n: "A[0, 0] = " + "T.exp(" * n + "n" + ")" * n,
        lambda n: "A[0, 0] = " + " and ".join(["n > 0"] * n),
        lambda n: "if n == 0: pass\n" + "elif n == 1: pass\n" * n,
        lambda n: f"for i in T.grid({'1, ' * n}): pass",
    ],
)
def test_nesting_has_a_limit(nested):
    limit = sys.getrecursionlimit()
    allowed = parse(make_kernel(nested(190)))
    tilery.assert_structural_equal(allowed, parse(allowed.script()))
    for depth in (210, 100_000):
        with pytest.raises(ScriptError, match=r"more than 200 levels|too many nested"):
            parse(make_kernel(nested(depth)))
    assert sys.getrecursionlimit() == limit


def test_module_saves_and_loads_bit_for_bit(tmp_path):
    bits = np.random.default_rng(0).integers(0, 256, (6, 40), np.uint8)
    arrays = [bits.view(tilery.base.DType(name).numpy) for name in ("float32", "bfloat16", "int64")]
    arrays += [arrays[0].T, np.broadcast_to(np.float32(-0.0), (5, 5)), bits > 9]
    result = graph.TupleValue(tuple(map(graph.Constant, arrays)))
    module = IRModule({"main": graph.Builder().function([], result)}, {"table": arrays[2]})
    save(module, tmp_path / "module.zip")
    tilery.assert_structural_equal(load(tmp_path / "module.zip"), module)
    assert [path.name for path in tmp_path.iterdir()] == ["module.zip"]


def test_unreadable_files_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "module.zip"
    function = graph.Builder().function([], graph.constant(np.full(64, 0x55, np.uint8)))
    save(function, path)
    saved = path.read_bytes()
    for damaged in (saved[:-30], saved.replace(b"U" * 64, b"U" * 63 + b"V")):
        path.write_bytes(damaged)
        with pytest.raises(tilery.TileryError, match="is damaged"):
            load(path)
    path.write_bytes(saved)
    monkeypatch.setattr("tilery.script.archive.VERSION", 2)
    with pytest.raises(tilery.TileryError, match="has version 1 of the format"):
        load(path)
    path.write_bytes(KERNEL.encode("utf-16"))
    with pytest.raises(tilery.TileryError, match="is not UTF-8"):
        load(path)
    with pytest.raises(tilery.TileryError, match="No such file"):
        load(tmp_path / "missing.py")
    with pytest.raises(tilery.TileryError, match="No such file"):
        save(function, tmp_path / "missing" / "module.zip")
