import html.parser
import json
import os
import sys

import numpy as np
import onnx
import pytest
import torch

from tilery.cli import main
from tilery.cli.reference import compute_relative_error

KERNEL = """
@T.prim_func
def scale(A: T.Buffer(("n",), "float32"), by: T.float32):
    for i in range(A.shape[0]):
        A[i] = A[i] * by
"""


@pytest.fixture
def command(network, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in a directory of inputs, for its output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.onnx").symlink_to(network.path)
    (tmp_path / "kernel.py").write_text(KERNEL.replace("\n", "\r\n"), "utf-8-sig")
    ids, scale = network.inputs()
    np.save("ids.npy", ids)
    np.save("scale.npy", np.asfortranarray(scale))
    np.savez_compressed("both.npz", scale=scale, ids=ids)
    np.savez("unnamed.npz", ids, scale)

    def run_command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["tilery", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        if isinstance(message := caught.value.code, str):
            assert status == 1, message
            return message
        output = capsys.readouterr().out
        assert caught.value.code == status, output
        return json.loads(output) if "--json" in line else output

    return run_command


def test_help_does_not_import_the_compiler(run_python):
    code = """
        import atexit, sys, tilery.cli
        atexit.register(lambda: print(*sys.modules))
        tilery.cli.main()
    """
    words = set(run_python(code, "--help").split())
    assert {"run", "compile", "bench", "check", "show", "explain", "profile"} <= words
    assert not words & {"numpy", "llvmlite", "onnx", "tilery.ir"}


@pytest.mark.parametrize(
    "inputs", ["both.npz", "unnamed.npz", "ids.npy scale.npy", "scale.npy ids=ids.npy"]
)
def test_run_takes_inputs_in_any_form(command, network, inputs):
    assert "hidden: float32[2, 5, 32]" in command(f"run net.onnx {inputs} -o out.npz")
    network.check(np.load("out.npz").values(), *network.inputs())


def test_compile_and_run_a_library(command, network):
    result = command("compile net.onnx -o net.so --header net.h --pin batch=2 --json")
    assert result["functions"][0]["inputs"][0]["shape"] == [2, "length"]
    outputs = command("run net.so both.npz --json")["outputs"]
    network.check([output["data"] for output in outputs.values()], *network.inputs())
    assert "already compiled" in command("explain net.so", 1)


def test_run_a_kernel_and_a_torch_program(command):
    os.rename("kernel.py", "KERNEL.PY")
    assert command("run KERNEL.PY A=[1,NaN] by=2 --json")["outputs"]["A"]["data"] == [2, "NaN"]

    class Nested(torch.nn.Module):
        def forward(self, pair):
            return {"sum": pair[0] + pair[1], "rest": [None, pair[0].relu()]}

    torch.export.save(torch.export.export(Nested(), ([torch.ones(2), torch.ones(2)],)), "a.pt2")
    command("run a.pt2 pair_0=[-1,3] pair_1=[5,5] -o y.npz")
    assert {k: x.tolist() for k, x in np.load("y.npz").items()} == {"sum": [4, 8], "rest_1": [0, 3]}
    assert command("check a.pt2 --json")["passed"]


def test_bench_generates_missing_inputs(command):
    def get_shapes(options):
        result = command(f"bench net.onnx --seconds 0 --json {options}")
        assert 0 < result["least_ms"] <= result["median_ms"] <= result["p90_ms"]
        return list(result["shapes"].values())

    assert get_shapes("--size length=7") == [[1, 7], [1, 7, 1]]
    assert get_shapes("--size ids=3x4") == [[3, 4], [3, 4, 1]]
    assert get_shapes("ids.npy") == [[2, 5], [2, 5, 1]]


def test_check(command):
    for against in ("interpreter", "onnxruntime"):
        result = command(f"check net.onnx both.npz --against {against} --json")
        assert result["passed"] and max(result["errors"].values()) < 1e-6
    assert "NOT within" in command("check net.onnx --size length=40 --tolerance 1e-12", 1)
    assert command("check kernel.py by=3 --size n=9 --json")["errors"] == {"A": 0}


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([np.nan, np.inf, 0], [np.nan, np.inf, 0], 0),
        ([np.nan, 1], [1.0, 1], np.inf),
        ([2e300, 0], [1e300, 0], 1),
        ([2**60], [2**60 + 1], np.inf),
        ([1.0], [1.0, 1.0], np.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert compute_relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_show_every_stage(command):
    texts = {
        s: command(f"show net.onnx --stage {s}") for s in command("show x --stage list").split()
    }
    assert "R.matmul" in texts["source"] and "Tx.gemm" in texts["kernels"]
    assert "define" in texts["llvm"] and "__tvm_ffi_main:" in texts["asm"]


def test_explain(command):
    kernels = command("explain net.onnx --json")["kernels"]
    (matmul,) = [kernel for kernel in kernels if "matmul" in kernel["fused"]]
    assert "relu" in matmul["fused"]
    gemm = next(
        dispatch for dispatch in matmul["dispatches"] if dispatch["call"].startswith("Tx.gemm")
    )
    assert "chosen" in gemm["table"] and gemm["call"].splitlines()[0] in command("explain net.onnx")


def test_html_report_escapes_names(command, network, tmp_path):
    markup, model = "<script>alert(1)</script>&lt;", onnx.load(network.path)
    model.graph.input[0].name = model.graph.node[0].input[1] = markup
    model.graph.node[2].name = node_markup = '</pre><img src="x">'
    onnx.save(model, "<b>.onnx")
    result = command("profile <b>.onnx --size length=64 --html page.html --json")
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attrs: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "b", "link", "img"} & set(tags)
    assert tags.count("details") == len(result["kernels"]) and "circle" in tags
    for expected in (
        markup,
        node_markup,
        "(M=64, N=32, K=32)",
        "Tx.gemm",
        "@T.prim_func",
        "chosen",
    ):
        assert expected in "".join(texts)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.onnx", "absent.onnx"),
        ("run ids.npy", "not an ONNX model"),
        ("run net.onnx", "Missing inputs: 'ids', 'scale'"),
        ("run net.onnx absent.npy", "absent.npy: No such file"),
        ("run net.onnx .", "Is a directory"),
        ("run net.onnx kernel.py", "kernel.py is not a .npy or .npz"),
        ("run net.onnx scale.npy ids.npy", "'ids': wrong rank"),
        ("run net.onnx both.npz ids=ids.npy", "given twice"),
        ("run net.onnx both.npz ids.npy", "Too many inputs"),
        ("run net.onnx id=ids.npy", "Did you mean 'ids'"),
        ("run net.onnx ids=[1", "expected a .npy file or JSON"),
        ("run net.onnx both.npz -o out.npy", "must be a .npz"),
        ("run net.onnx both.npz -o absent/out.npz", "absent/out.npz: No such file"),
        ("run net.onnx --function other", "no function 'other'"),
        ("run absent.pt2", "absent.pt2: No such file"),
        ("bench net.onnx --size lenght=3", "Did you mean 'length'"),
        ("bench net.onnx --size length", "Expected NAME=8"),
        ("bench net.onnx --size length=99999999999999", "allocate"),
        ("compile net.onnx -o net.onnx", "ends in .so"),
        ("compile net.onnx --target gpu", "Unknown target"),
        ("show net.onnx --stage nothing", "no stage 'nothing'"),
        ("show net.onnx --stage kernels --precision half", "Unknown precision"),
    ],
)
def test_user_error_prints_a_message_without_traceback(command, line, message):
    printed = command(line, 1)
    assert printed.startswith("error: ") and message in printed and "\n  at " not in printed
