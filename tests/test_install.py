"""Tilery as its users get it: outside the checkout, with the base dependencies and no compiler."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import tilery

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
IDS = [101, 7592, 2088, 102]
INPUTS = {"input_ids": [IDS], "attention_mask": [[1] * 4], "token_type_ids": [[0] * 4]}


@pytest.fixture(scope="module")
def minilm():
    """Return the model's path, and ONNX Runtime's output for `INPUTS`."""
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    feed = {name: np.array(value) for name, value in INPUTS.items()}
    return path, onnxruntime.InferenceSession(path).run(None, feed)[0]


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 2e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_minilm(source, minilm, tmp_path):
    """The wheel goes into the Python that NEWEST_PYTHON names, if it names one."""
    python, requirement = sys.executable, f"git+{ROOT.as_uri()}"
    if source == "wheel":
        python = os.environ.get("NEWEST_PYTHON") or python
        build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(build, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    bin_directory = tmp_path / "venv" / "bin"
    subprocess.run([python, "-m", "venv", bin_directory.parent], check=True)
    install = [bin_directory / "pip", "install", "-q", "--no-compile"]
    subprocess.run([*install, requirement], check=True)

    values = [f"{name}={json.dumps(value)}" for name, value in INPUTS.items()]
    command = [bin_directory / "tilery", "run", minilm[0], *values, "-o", "out.npy"]
    environment = {"PATH": str(bin_directory), "HOME": str(tmp_path)}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert_close(np.load(tmp_path / "out.npy"), minilm[1])
    # Calls after the first take the fast-call path, which depends on this Python's object layouts.
    repeated_calls = f"""if True:
        import numpy as np, tilery
        model = tilery.compile({minilm[0]!r})
        inputs = {{k: np.array(v) for k, v in {INPUTS}.items()}}
        np.save("again.npy", [model(**inputs) for _ in range(3)][-1])"""
    subprocess.run(
        [bin_directory / "python", "-c", repeated_calls], cwd=tmp_path, env=environment, check=True
    )
    assert_close(np.load(tmp_path / "again.npy"), minilm[1])

    if source == "git":  # With an extra, whose versions no development tool holds back.
        subprocess.run([*install, f"{ROOT}[llm]"], check=True)
        demo = [bin_directory / "python", ROOT / "benchmarks/demo.py"]
        assert "Compiling a deep" in subprocess.check_output(demo, text=True).splitlines()[3]
    shutil.rmtree(bin_directory.parent)


@pytest.mark.skipif("OLDEST_PYTHON" not in os.environ, reason="OLDEST_PYTHON is not set")
def test_source_runs_from_pythonpath_on_the_oldest_python(tmp_path):
    """GPU hosts ship Python 3.12, on which the wheel does not install."""
    subprocess.run([os.environ["OLDEST_PYTHON"], "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    subprocess.run([python, "-m", "pip", "install", "-q", *dependencies], check=True)
    environment = os.environ | {
        "PYTHONPATH": str(ROOT / "src"),
        "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode"),
    }
    subprocess.run([python, "-m", "compileall", "-q", ROOT / "src"], env=environment, check=True)
    code = """if True:
        import numpy as np, tilery

        program = tilery.parse(
            '@R.function\\ndef main(x: R.Tensor(("n", "n"), "float32")): return R.matmul(x, x)'
        )
        model, x = tilery.compile(program), np.random.default_rng(0).random((40, 40), "float32")
        for _ in range(3):
            np.testing.assert_allclose(model(x), x @ x, rtol=1e-5)
        assert ".entry" in tilery.compile(program, "cuda:sm_90a").source("ptx")"""
    subprocess.run([python, "-c", code], cwd=tmp_path, env=environment, check=True)


def test_the_c_example_embeds_a_sentence(minilm, tmp_path):
    tilery.compile(minilm[0]).export(tmp_path / "libminilm.so", tmp_path / "minilm.h")
    build = ["cc", ROOT / "examples/c/embed.c", "-I.", "-L.", "-lminilm", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(build, cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out", *map(str, IDS)], text=True)
    assert_close(np.array(printed.split(), float), minilm[1][0].mean(axis=0))
