"""The `parity` extra is imported only by tests that run, and they fail without it."""

import importlib

import pytest


@pytest.fixture(scope="session")
def torch():
    torch = importlib.import_module("torch")
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="session")
def transformers():
    return importlib.import_module("transformers")
