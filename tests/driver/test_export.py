import copy
import gc
import pickle
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilery
from tilery import TileryError
from tilery.runtime import library
from tilery.script import ir as I
from tilery.script import tirx as T

ARM_TOOLS = shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")
IS_X86 = platform.machine() == "x86_64"


@I.ir_module
class Kernels:
    @T.prim_func
    def matmul(A: T.Buffer(("m", "k")), B: T.Buffer(("k", "n")), C: T.Buffer(("m", "n"))):
        for i, j in T.grid(*C.shape):
            C[i, j] = 0.0
            for r in range(A.shape[1]):
                C[i, j] += A[i, r] * B[r, j]

    @T.prim_func
    def squash(C: T.Buffer(("m", "n")), scale: T.float32):
        for i, j in T.grid(*C.shape):
            C[i, j] = T.tanh(C[i, j] * scale) + T.exp(-T.abs(C[i, j]))


@pytest.fixture(scope="module")
def exported(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "a model.so"
    tilery.compile(network.path).export(path)
    return path


def test_library_runs_without_the_compiler(exported, network, run_python):
    inputs = network.inputs()
    model = tilery.load(exported, threads=2)
    assert model.inputs == tilery.compile(network.path).inputs
    network.check(model(*inputs), *inputs)
    with pytest.raises(TileryError, match="'ids': wrong rank"):
        model(inputs[0][0], inputs[1])
    code = """
        import sys, tilery
        tilery.load(sys.argv[1])([[1]], [[[1.0]]])
        print(*sys.modules)
    """
    loaded = set(run_python(code, exported, PATH="").split())
    assert not loaded & {"llvmlite", "onnx", "tvm_ffi", "ml_dtypes", "tilery.ir", "tilery.driver"}


def test_a_new_export_replaces_a_library_that_is_in_use(save_network, network, tmp_path):
    inputs, pairs = network.inputs(), []
    for seed in (1, 2):
        expected = save_network(tmp_path / "model.onnx", seed)
        tilery.compile(tmp_path / "model.onnx").export(tmp_path / "model.so")
        pairs.append((tilery.load(tmp_path / "model.so"), expected))
    for model, expected in pairs:
        np.testing.assert_allclose(model(*inputs)[0], expected(*inputs)[0], atol=1e-5)


def test_library_overwritten_in_place_is_rejected(exported, tmp_path, run_python):
    code = """
        import os, shutil, sys, tilery
        tilery.load(shutil.copy(*sys.argv[1:]))
        os.utime(shutil.copy(*sys.argv[1:]), (0, 0))
        try:
            tilery.load(sys.argv[2])
        except tilery.TileryError as error:
            print(error, flush=True)
        os._exit(0)  # Its finalizers are corrupt too.
    """
    assert "while this process had it loaded" in run_python(code, exported, tmp_path / "copy.so")


def test_a_failed_export_leaves_the_old_file(network, tmp_path, monkeypatch):
    model, path = tilery.compile(network.path), tmp_path / "model.so"
    path.write_text("old")
    with pytest.raises(TileryError, match=r"Cannot write .*absent/model\.so: No such file"):
        model.export(tmp_path / "absent" / "model.so")
    for linker, message in [("false", "false failed"), ("no-such-cc", "was not found")]:
        monkeypatch.setenv("TILERY_CC", linker)
        with pytest.raises(TileryError, match=message):
            model.export(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_library_that_cannot_run_is_rejected(exported, network, tmp_path, monkeypatch):
    data, path = exported.read_bytes(), tmp_path / "bad.so"
    for content, message in [
        *((data[:length], "truncated") for length in (0, 40, 5000, len(data) // 2, len(data) - 1)),
        (network.path.read_bytes(), "not a library that Tilery exported"),
        (Path(np._core._multiarray_umath.__file__).read_bytes(), "not a library that Tilery"),
        (data.replace(b'"format": 1', b'"format": 2'), "it has format 2"),
        (data.replace(b'"format": 1', b'"format"; 1'), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(TileryError, match=message):
            tilery.load(path)
    with pytest.raises(TileryError, match="No such file"):
        tilery.load(tmp_path / "absent.so")
    assert library.find_missing_features(["sse3", "neon", "from-the-future"])[1:] == [
        "from-the-future"
    ]
    monkeypatch.setattr(library, "find_missing_features", lambda needed: ["avx512f"])
    with pytest.raises(TileryError, match="this CPU lacks avx512f"):
        tilery.load(exported)


def test_plain_tvm_ffi_loads_kernels_and_models(exported, network, tmp_path):
    import tvm_ffi

    tilery.compile(Kernels).export(tmp_path / "kernels.so")
    module = tvm_ffi.load_module(tmp_path / "kernels.so")
    a, c = np.random.default_rng(0).random((300, 300), np.float32), np.zeros((300, 300), "f4")
    module.matmul(a, a, c)
    np.testing.assert_allclose(c, np.float64(a) @ a, rtol=1e-5)
    with pytest.raises(ValueError, match="'C': wrong dtype: expected float32, got float64"):
        module.matmul(a, a, np.float64(c))
    del module  # Its threads are still running its code.
    gc.collect()

    main, inputs = tvm_ffi.load_module(exported).main, network.inputs()
    main(*inputs, *(outputs := [np.zeros((2, 5, 32), np.float32) for _ in "ab"]))
    network.check(outputs, *inputs)
    with pytest.raises(
        ValueError, match=r"Expected 4 arguments \(ids, scale, hidden, probabilities\)"
    ):
        main(*inputs)


PROGRAM = r"""
#include <stdio.h>
#include "kernels.h"
#include "network.h"

static float a[67 * 45], b[45 * 53], c[67 * 53], scale[3 * 41];
static int64_t ids[3 * 41];

int main(void) {
  if (!fread(a, sizeof a, 1, stdin) || !fread(b, sizeof b, 1, stdin)) return 1;
  if (!fread(ids, sizeof ids, 1, stdin) || !fread(scale, sizeof scale, 1, stdin)) return 1;
  int64_t mk[] = {67, 45}, kn[] = {45, 53}, mn[] = {67, 53}, tokens[] = {3, 41, 1};
  kernels_matmul_call matmul = {0};
  kernels_squash_call squash = {0};
  network_main_call call = {0};
  if (kernels_matmul(&matmul, a, mk, b, kn, c, mn)) return 2;
  if (kernels_squash(&squash, c, mn, 0.25)) return 2;
  if (network_main(&call, ids, tokens, scale, tokens)) return 3;
  fwrite(c, sizeof c, 1, stdout);
  fwrite(call.out_hidden.data, 4, 3 * 41 * call.out_hidden.shape[2], stdout);
  fwrite(call.out_probabilities.data, 4, 3 * 41 * call.out_probabilities.shape[2], stdout);
  if (!kernels_matmul(&matmul, a, mk, b, mk, c, mn)) return 4;
  fputs(matmul.options.error, stderr);
  return 0;
}
"""


@pytest.mark.parametrize(
    "target",
    [
        "cpu",
        *(
            pytest.param(name, marks=pytest.mark.skipif(not IS_X86, reason="not x86"))
            for name in ("cpu:x86-64-v2", "cpu:x86-64-v3")
        ),
        pytest.param(
            "cpu:neoverse-n1",
            marks=pytest.mark.skipif(not ARM_TOOLS, reason="needs qemu-user and a cross linker"),
        ),
    ],
)
def test_libraries_run_from_c(network, tmp_path, target):
    for name, source in (("kernels", Kernels), ("network", network.path)):
        model = tilery.compile(source, target)
        model.export(tmp_path / f"{name}.so", header=tmp_path / f"{name}.h")
    compiler, runner = "cc", []
    if "neoverse" in target and IS_X86:
        compiler = "aarch64-linux-gnu-gcc"
        runner = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
        with pytest.raises(TileryError, match="lacks the aarch64 architecture"):
            model(*network.inputs())
        with pytest.raises(TileryError, match="it is for aarch64"):
            tilery.load(tmp_path / "network.so")
    (tmp_path / "main.c").write_text(PROGRAM)
    build = [compiler, "-Wall", "-Wextra", "-Werror", "main.c", "./kernels.so", "./network.so"]
    subprocess.run(build, cwd=tmp_path, check=True)

    random, inputs = np.random.default_rng(0), network.inputs(3, 41)
    a, b = (random.standard_normal(shape, np.float32) for shape in [(67, 45), (45, 53)])
    data = b"".join(array.tobytes() for array in (a, b, *inputs))
    process = subprocess.run([*runner, "./a.out"], cwd=tmp_path, input=data, capture_output=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr == b"Argument 'B': wrong size of dimension 0 (k): expected 45, got 67"
    c, outputs = np.split(np.frombuffer(process.stdout, np.float32), [67 * 53])
    matmul = (np.float64(a) @ b).ravel()
    np.testing.assert_allclose(c, np.tanh(matmul / 4) + np.exp(-abs(matmul)), atol=2e-5)
    network.check(outputs.reshape(2, 3, 41, 32), *inputs)


def test_any_names_make_a_valid_header(tmp_path):
    import onnx.parser

    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[n] a, float b) => (float[n] c, float d) { c = Add(a, b) d = Neg(b) }""")
    names = {"a": "*/ x.0", "b": "*/ x:0", "c": "int", "d": "é\n\\"}
    for info in [*model.graph.input, *model.graph.output]:
        info.name = names[info.name]
    for node in model.graph.node:
        node.input[:], node.output[:] = map(names.get, list(node.input)), [names[node.output[0]]]
    tilery.compile(model).export(tmp_path / "9.so", tmp_path / "9 x.h")
    (tmp_path / "main.c").write_text('#include "9 x.h"\n')
    subprocess.run(["cc", "-Wall", "-Werror", "-c", "main.c"], cwd=tmp_path, check=True)
    assert [p.name for p in tilery.load(tmp_path / "9.so").outputs] == ["int", "é\n\\"]


def test_specializing_model_can_be_pickled():
    import onnx.parser

    source = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[2, 2] x, int64[k] axes) => (y) { y = ReduceSum <keepdims = 0> (x, axes) }""")
    model, x = tilery.compile(source), [[1.0, 2.0], [3.0, 4.0]]
    model(x, [0])
    model = pickle.loads(pickle.dumps(model))
    assert (model(x, [0]).tolist(), model(x, [1]).tolist()) == ([4, 6], [3, 7])
    with pytest.raises(TileryError, match=r"'axes': .*inhomogeneous"):
        model(x, [[0], [0, 1]])


def test_a_pickled_model_runs_in_another_process(exported, network, run_python, tmp_path):
    inputs, models = network.inputs(), [tilery.compile(network.path) for _ in "ab"]
    models.append(tilery.load(exported))
    models[0](*inputs)
    (tmp_path / "models").write_bytes(pickle.dumps((models, inputs)))
    code = """
        import pickle, sys, numpy as np
        models, inputs = pickle.load(open(sys.argv[1], "rb"))
        np.save(sys.argv[2], [model(*inputs) for model in models])
    """
    run_python(code, tmp_path / "models", tmp_path / "results.npy")
    for results in [*np.load(tmp_path / "results.npy"), copy.deepcopy(models[0])(*inputs)]:
        network.check(results, *inputs)
