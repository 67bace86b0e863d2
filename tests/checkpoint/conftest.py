"""One saved model, and another of the same shape to load it into."""

import pytest

import treemod as tm
from tests.checkpoint.models import Net


@pytest.fixture(scope="session")
def model():
    return Net().init(0)


@pytest.fixture(scope="session")
def other():
    return Net().init(1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def saved(model, path):
    tm.save(model, path)
    return path
