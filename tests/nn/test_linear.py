"""Linear and MLP, and what all layers with weights share."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, flax, randomized

X = data(2, 4)


@pytest.mark.parametrize(("shape", "use_bias"), [((4,), True), ((2, 3, 4), True), ((2, 4), False)])
def test_linear_matches_flax(shape, use_bias):
    reference = flax(fnn.Dense(3, use_bias=use_bias))
    assert_matches(tm.nn.Linear(3, use_bias=use_bias), reference, data(*shape))


def test_mlp_activates_every_layer_but_the_last():
    def reference(w, x):
        x = jnp.maximum(x @ w["layers.0.kernel"] + w["layers.0.bias"], 0)
        return x @ w["layers.1.kernel"] + w["layers.1.bias"]

    assert_matches(tm.nn.MLP([5, 3]), reference, X)


def test_mlp_follows_an_activation_that_changes_the_width():
    assert randomized(tm.nn.MLP([6, 3], jax.nn.glu), X).layers[1].kernel.shape == (3, 3)


def test_initializers_are_used_and_then_forgotten():
    def build():
        return tm.nn.Linear(3, kernel_init=lambda key, shape, dtype: jnp.full(shape, 2, dtype))

    first, second = build().init(0, X), build().init(0, X)
    assert_close(first.kernel, np.full((4, 3), 2, np.float32))
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_a_lazy_layer_keeps_the_width_of_its_first_call():
    model = tm.nn.Sequential(head=tm.nn.Linear(3))
    with pytest.raises(ValueError, match="Linear at 'head' expected 4 input features, but got 3"):
        model.init(0, X, lambda model, x: model.head(model.head(x)))


def test_a_wrong_width_deep_in_a_model_names_its_layer():
    layers = [tm.nn.Linear(4, features_in=5 if index == 29 else 4) for index in range(31)]
    with pytest.raises(ValueError, match="Linear at '29' expected 5 input features, but got 4"):
        tm.nn.Sequential(*layers, device="meta").init(0, X)


def test_a_misshapen_weight_is_refused():
    layer = randomized(tm.nn.Linear(3), X)
    with pytest.raises(ValueError, match=r"(?s)(?=.*4, 3)(?=.*1000, 512)"):
        layer.replace(kernel=np.zeros((1000, 512), np.float32))
    with pytest.raises(ValueError, match=r"bias of shape \(3,\), but has float32\[1\]"):
        jax.tree.map(lambda w: np.asarray(w)[:1] if w.ndim == 1 else w, layer)(X)


def test_an_uninitialized_layer_says_so():
    with pytest.raises(RuntimeError, match="Linear is not initialized"):
        tm.nn.Linear(3)(X)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: tm.nn.Linear(0), ValueError, "positive integer for `features_out`, not 0"),
        (lambda: tm.nn.Linear(3.0), TypeError, "positive integer for `features_out`, not 3.0"),
        (lambda: tm.nn.Linear(3, features_in=True), TypeError, "`features_in`, not True"),
        (lambda: tm.nn.Linear(3, kernel_init=None), TypeError, "to draw its kernel"),
        (lambda: tm.nn.Linear(3).init(0, [1.0]), TypeError, "takes an array"),
        (lambda: tm.nn.Linear(3).init(0, 1.0), ValueError, "at least 1 axis"),
        (lambda: tm.nn.MLP(3), TypeError, "width of each layer"),
        (lambda: tm.nn.MLP([]), TypeError, "width of each layer"),
        (lambda: tm.nn.MLP([3], "relu"), TypeError, "`activation`, not 'relu'"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
