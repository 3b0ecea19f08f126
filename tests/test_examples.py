"""Each example checks its own result."""

import runpy
from pathlib import Path

import pytest
import torch

from tilery.dispatch import list_registered_schedules, unregister_dispatch

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example(path, capsys):
    torch.manual_seed(0)
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        if "squaring" in list_registered_schedules()["exp"]["cpu"]:
            unregister_dispatch("exp", "cpu", "squaring")
    assert capsys.readouterr().out
