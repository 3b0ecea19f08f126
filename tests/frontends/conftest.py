"""Fixtures for the tests of the PyTorch frontend."""

import pytest
import torch

import tilery
from tilery.frontends.torch import import_program
from tilery.graph.verify import verify


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.fixture(scope="session")
def export_function():
    """Return a function that exports `function` for copies of the tensors in `args`."""

    def export_module(function, *args, dynamic_shapes=None):
        copies = tuple(arg.clone() for arg in args)
        shapes = dynamic_shapes and (dynamic_shapes,)
        return torch.export.export(FunctionModule(function), copies, dynamic_shapes=shapes)

    return export_module


@pytest.fixture(scope="session")
def interpret_function(export_function):
    """Return a function that exports `function` and returns the interpreter of its graph IR."""

    def create_interpreter(function, *args):
        module = import_program(export_function(function, *args))
        verify(module)
        return tilery.interpret(module)

    return create_interpreter
