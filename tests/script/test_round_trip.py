import ast
import contextlib
import cProfile
import pstats
import random
import re
import runpy

import numpy as np
import pytest

import tilery
from tilery.base import TileryError
from tilery.driver.compilation.pipeline import STAGES, lower_module
from tilery.driver.compilation.sources import import_module
from tilery.script import assert_structural_equal, parse


@pytest.mark.parametrize("start", range(0, 300, 50))
def test_random_modules_round_trip(random_module, start):
    for seed in range(start, start + 50):
        module, constants = random_module(seed), []
        text = module.script(metadata=constants)
        reparsed = parse(text, metadata=constants)
        assert_structural_equal(module, reparsed)
        assert list(reparsed.functions) == list(module.functions)
        for name, function in module.functions.items():
            names = [param.name for param in function.params]
            for old, new in zip(names, reparsed[name].params):
                assert new.name == old or not old or names.count(old) > 1


def test_standalone_functions_round_trip_with_constants(random_module):
    for seed in range(40):
        for function in random_module(seed).functions.values():
            assert_structural_equal(function, parse(function.script(show_meta=True)))


def test_printed_modules_are_python_files(random_module, tmp_path):
    for seed in range(20):
        module, path = random_module(seed), tmp_path / f"module{seed}.py"
        path.write_text(module.script(show_meta=True, name="Saved"), "utf-8")
        assert_structural_equal(module, runpy.run_path(str(path))["Saved"])


SIZED_BY_DATA = """
@R.function
def main(x: R.Tensor(("n", 4), "float32"), sizes: R.Tensor((2,), "int64")):
    y = R.reshape(R.exp(x), R.tensor_to_shape(sizes))
    return (R.matmul(y, R.permute_dims(y)), x)
"""


@pytest.mark.parametrize("sized_by_data", [False, True])
def test_model_round_trips_after_every_pass(network, sized_by_data):
    stages = []

    def check_round_trip(stage, module):
        assert_structural_equal(module, parse(module.script(show_meta=True)))
        stages.append(stage)

    source = import_module(parse(SIZED_BY_DATA) if sized_by_data else network.path)
    lower_module(source, tilery.Target.create("cpu"), "float32", check_round_trip)
    assert stages == list(STAGES)


@pytest.mark.slow
@pytest.mark.parametrize("other", ["R.tanh", "R.nn.softmax"])
def test_compile_cost_is_linear_in_chain_length(other):
    def count_calls(length):
        lines = ["@R.function", 'def main(x: R.Tensor(("n", 8), "float32")):', "    y = x"]
        lines += [f"    y = {other}(y + x)"] * (length // 2)
        with cProfile.Profile() as profile:
            model = tilery.compile(parse(parse("\n".join([*lines, "    return y"])).script()))
        y = x = np.linspace(0, 1, 16).reshape(2, 8)
        for _ in range(length // 2):
            powers = np.exp(y + x)
            y = np.tanh(y + x) if other == "R.tanh" else powers / powers.sum(1, keepdims=True)
        np.testing.assert_allclose(model(x.astype("float32")), y, rtol=1e-4)
        return pstats.Stats(profile).total_calls

    count_calls(2)
    assert count_calls(600) < 4.2 * count_calls(150)


def mutate_tokens(text, rng):
    tokens = re.findall(r"\w+|\s+|.", text)
    extras = [
        "None",
        "-1",
        "1e999",
        "[]",
        "()",
        "{}",
        "*",
        "...",
        "\0",
        "'a'",
        ".data",
        "[0]",
        "T",
        "R",
    ]
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(len(tokens))
        similar = [
            p for p in rng.choices(tokens, k=20) if p[:1].isalnum() == tokens[index][:1].isalnum()
        ]
        tokens[index] = rng.choice(["", rng.choice(extras), *similar[:3]])
    return "".join(tokens)


def swap_expression(text, rng):
    tree = ast.parse(text)
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.expr)]
    old, new = rng.choice(nodes), rng.choice(nodes)
    lines = [line.encode() for line in text.split("\n")]
    line = lines[old.lineno - 1]
    spliced = line[: old.col_offset] + ast.unparse(new).encode() + line[old.end_col_offset :]
    lines[old.lineno - 1] = spliced
    return b"\n".join(lines).decode()


@pytest.mark.parametrize("mutate", [mutate_tokens, swap_expression])
def test_mutated_scripts_raise_only_tilery_errors(random_module, mutate):
    rng, accepted = random.Random(0), 0
    for seed in range(40):
        for function in random_module(seed).functions.values():
            text = function.script(show_meta=True)
            for _ in range(5):
                with contextlib.suppress(TileryError):
                    parse(mutate(text, rng)).script()
                    accepted += 1
    assert 0 < accepted < 400
