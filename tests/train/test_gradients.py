import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close
from treemod.nn import Dropout, Linear, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


@pytest.fixture(scope="module")
def model():
    return Sequential(body=Linear(4), drop=Dropout(0.5), head=Linear(4)).init(0, X).eval()


def loss(model, x):
    return jnp.square(model(x)).sum()


def plain_loss(w):
    hidden = X @ w["body.kernel"] + w["body.bias"][None]
    return jnp.square(hidden @ w["head.kernel"] + w["head.bias"][None]).sum()


def test_against_plain_jax(model):
    value, grads = tm.value_and_grad(loss)(model, x=X)
    expected = jax.value_and_grad(plain_loss)(model.parameters().state_dict())
    assert_close((value, grads.state_dict()), expected)


def test_gradients_have_the_structure_of_the_trainable_parameters(model):
    frozen = model.freeze("body", "**.bias")
    grads = tm.grad(loss)(frozen, X)
    assert jax.tree.structure(grads) == jax.tree.structure(frozen.trainable_parameters())
    assert list(grads.state_dict()) == ["head.kernel"]


def test_aux_comes_second(model):
    _, after = tm.grad(lambda m: (loss(m.eval(), X), m.apply(X)[1]), has_aux=True)(model.train())
    assert after.drop.key != model.drop.key


def test_a_nest_of_modules_and_bare_arrays(model):
    grads = tm.grad(lambda both: loss(both[0], X) * both[1])((model, jnp.float32(2)))
    assert_close(grads[1], loss(model, X))
    assert_close(grads[0], jax.tree.map(lambda g: 2 * g, tm.grad(loss)(model, X)))


def test_an_integer_parameter_is_named():
    class Steps(tm.Module):
        n: jax.Array = tm.Parameter.node(3)

    with pytest.raises(TypeError, match="'n' is trainable"):
        tm.grad(lambda m: 1.0 * m.n)(Steps().init(0))


@pytest.mark.parametrize("features_in", [None, 4])
def test_an_uninitialized_model_is_named(features_in):
    with pytest.raises(RuntimeError, match="'kernel' is not initialized"):
        tm.grad(loss)(Linear(4, features_in=features_in), X)
