import jax
import jax.numpy as jnp
import numpy as np
import optax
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


class TestSwappedArguments:
    """Every leaf is trainable, so the gradients have the model's treedef."""

    @pytest.fixture
    def model(self):
        return Sequential(body=Linear(4), head=Linear(4)).init(0, X)

    @pytest.mark.parametrize("around_grad", [lambda f: f, jax.jit])
    @pytest.mark.parametrize("around_update", [lambda f: f, jax.jit])
    def test_update_refuses_them(self, model, around_grad, around_update):
        opt = tm.Optimizer(optax.sgd(0.1)).init(model)
        grads = jax.tree.map(lambda g: g / 2, around_grad(tm.grad(loss))(model, X))
        assert jax.tree.structure(grads) == jax.tree.structure(model)
        with pytest.raises(ValueError, match=r"look swapped.*opt.update\(grads, model\)"):
            around_update(lambda a, b: opt.update(a, b))(model, grads)
        after, _ = around_update(lambda a, b: opt.update(a, b))(grads, model)
        assert_close(after.head.bias, -0.1 * grads.head.bias)

    def test_for_a_part_and_with_a_loss_scale(self, model):
        opt, scale = tm.Optimizer(optax.sgd(0.1)).init(model.head), tm.LossScale()
        _, grads = scale.value_and_grad(loss)(model, X)
        with pytest.raises(ValueError, match="look swapped"):
            scale.update(opt, model.head, grads.head)

    def test_a_model_that_was_mapped_from_gradients_is_still_a_model(self, model):
        opt, grads = tm.Optimizer(optax.sgd(0.1)).init(model), tm.grad(loss)(model, X)
        same = jax.tree.map(lambda _, weight: weight, grads, model)
        assert_close(opt.update(tm.grad(loss)(same, X), same)[0], opt.update(grads, model)[0])
        with pytest.raises(ValueError, match=r"`model.copy\(\)`"):
            opt.update(model, same)
        assert_close(opt.update(model, same.copy())[0].body.kernel, 0.9 * model.body.kernel)
