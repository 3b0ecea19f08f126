"""Tests with Apache TVM as the oracle: its scripts must parse, round-trip and match its results."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilery

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    python = os.environ.get("TVM_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import tvm"], capture_output=True).returncode:
        pytest.skip("Set TVM_PYTHON to an interpreter that has apache-tvm.")
    path = tmp_path_factory.mktemp("tvm") / "programs.pickle"
    subprocess.run([python, Path(__file__).with_name("tvm_programs.py"), path], check=True)
    return pickle.loads(path.read_bytes())


def test_tvm_scripts_match_tvm_results(programs):
    assert len(programs) >= 140
    for index, (name, text, inputs, outputs) in enumerate(programs):
        module = tilery.parse(text, filename=name)
        tilery.assert_structural_equal(module, tilery.parse(module.script(show_meta=True)))
        # By default a third is compiled, which covers every model and every stage.
        compiled = index % 3 == 0 or os.environ.get("COMPILE_EVERY_PROGRAM")
        for make in (tilery.interpret, tilery.compile)[: 2 if compiled else 1]:
            results = make(module)(*inputs)
            results = results if isinstance(results, tuple) else (results,)
            for output_index, (actual, expected) in enumerate(zip(results, outputs, strict=True)):
                label = f"{name}, output {output_index}"
                np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, err_msg=label, strict=True)
