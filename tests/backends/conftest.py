"""Fixtures for the `torch.compile` backend."""

import logging

import pytest
import torch

import tilery
from tilery.backends.torch import segment


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def compiled_models(monkeypatch):
    """Return the list of models that the backend has compiled."""
    models = []

    def compile_and_record(*args, **options):
        models.append(tilery.compile(*args, **options))
        return models[-1]

    monkeypatch.setattr(segment, "compile", compile_and_record)
    return models


@pytest.fixture
def log_messages(monkeypatch):
    """Return the list of messages that the backend has logged."""
    lines = []
    monkeypatch.setattr(
        logging.getLogger("tilery"), "filters", [lambda r: lines.append(r.getMessage())]
    )
    return lines
