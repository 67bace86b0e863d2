"""Classes and functions that the release cloudpickled by value still open, and work."""

import dataclasses
import types

import jax
import pytest

import treemod as tm
from tests.release import cases
from tests.release.recorded import CLOUDPICKLES, assert_as_released, unpickle
from tests.trees import assert_close

pytestmark = pytest.mark.skipif(
    not CLOUDPICKLES.exists(), reason="nothing was recorded with this version of Python"
)


@pytest.fixture(scope="module")
def models():
    """The model of `script.py`, before and after `init`, and the function that builds it."""
    return unpickle("models", CLOUDPICKLES)


@pytest.mark.parametrize("name", ["new", "initialized"])
def test_a_model_trains(models, name):
    assert_as_released("script", cases.init_and_train(models[name]), 1e-5)


def test_the_classes_make_new_modules(models):
    built = models["build"]().init(0, cases.X)
    assert_close(built.state_dict(), models["initialized"].state_dict())


def test_fields_keep_their_kinds_and_rules(models):
    model = models["initialized"]
    assert list(model.logs().state_dict()) == ["gated.size", "doubled.size"]
    assert list(model.gated.filter(tm.Buffer).state_dict()) == ["table"]
    assert model.gated.replace(power=2).power == 2
    with pytest.raises(tm.MutabilityError):
        model.gated.width = 3
    with pytest.raises(TypeError, match="width"):
        type(model.gated)()


def test_a_class_can_be_subclassed(models):
    class Deeper(type(models["new"].doubled)):
        depth: int = 1

    names = ["width", "power", "gate", "table", "calls", "size", "factor", "depth"]
    assert [field.name for field in dataclasses.fields(Deeper)] == names
    assert list(Deeper(2, depth=2).init(0).parameters().state_dict()) == ["gate"]


def test_a_function_that_names_submodules():
    names = ["module", "optimizer", "gradients", "loss_scale", "key_seq", "summary", "checkpoint"]
    run = types.SimpleNamespace(**{name: name for name in names})
    assert list(unpickle("function", CLOUDPICKLES)(run).args) == names


def test_a_treedef():
    if unpickle("jax version", CLOUDPICKLES) != jax.__version__:
        pytest.skip("JAX does not promise to open a treedef from another of its versions")
    assert unpickle("treedef", CLOUDPICKLES) == cases.treedef()
