"""Fixtures for the whole suite."""

import os
import signal
import subprocess
import sys
import textwrap
import types

import hypothesis
import pytest

# The same examples on every run, however busy the machine is.
hypothesis.settings.register_profile(
    "deterministic",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("deterministic")

# A shell starts background jobs with SIGINT ignored, which the tests' subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Run the verifier after every compiler pass, in subprocesses too.
os.environ.setdefault("TILERY_VERIFY_PASSES", "1")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's kernel cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILERY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="session")
def save_network():
    """A function that saves a small network over token ids, and returns its float64 reference."""
    import numpy as np
    import onnx.parser

    def save_model(path, seed=0, width=32, external=False):
        model = onnx.parser.parse_model(f"""
            <ir_version: 9, opset_import: ["" : 18]>
            network (int64[batch, length] ids, float[batch, length, 1] scale)
                => (float[batch, length, {width}] hidden,
                    float[batch, length, {width}] probabilities) {{
                embedded = Gather(table, ids)
                scaled = Mul(embedded, scale)
                projected = MatMul(scaled, weight)
                hidden = Relu(projected)
                probabilities = Softmax(hidden)
            }}""")
        random = np.random.default_rng(seed)
        table = random.standard_normal((50, width), np.float32)
        weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        for name, data in (("table", table), ("weight", weight)):
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
        path.with_suffix(".data").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=external, location=f"{path.stem}.data")

        def compute_expected(ids, scale):
            hidden = np.maximum(np.float64(table[ids]) * scale @ weight, 0)
            return hidden, np.exp(hidden) / np.exp(hidden).sum(-1, keepdims=True)

        return compute_expected

    return save_model


@pytest.fixture(scope="session")
def network(save_network, tmp_path_factory):
    """The saved network: its `path`, `inputs(batch, length)`, and `check(outputs, *inputs)`."""
    import numpy as np

    path = tmp_path_factory.mktemp("network") / "network.onnx"
    expected = save_network(path)

    def create_inputs(batch=2, length=5):
        random = np.random.default_rng(batch * 1000 + length)
        ids = random.integers(0, 50, (batch, length))
        return ids, random.random((batch, length, 1), np.float32)

    def check_outputs(outputs, ids, scale):
        for actual, reference in zip(outputs, expected(ids, scale), strict=True):
            np.testing.assert_allclose(actual, reference, atol=1e-5)

    return types.SimpleNamespace(path=path, inputs=create_inputs, check=check_outputs)


@pytest.fixture(scope="session")
def run_python():
    """A function that runs code with arguments in a new interpreter, and returns its stdout."""

    def run_code(code, *args, **environment):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        process = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=600
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    return run_code
