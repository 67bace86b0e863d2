"""`tm.intervene`, against models that are cut by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.run.models import Around, Cell, looped, mapped
from tests.trees import assert_close
from treemod import nn

X = np.random.default_rng(0).normal(size=(2, 3)).astype("float32")


def block():
    return nn.Sequential(up=nn.Linear(4), act=jnp.tanh, down=nn.Linear(3))


@pytest.fixture(scope="module")
def model():
    return block().init(0, X)


@pytest.fixture(scope="module")
def deep():
    return nn.Scan(nn.Remat(block()), 3).init(0, X)


def doubled(y, call):
    return 2 * y


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_gradient_of_an_activation(model, transform):
    def nudged(zero):
        return jnp.square(tm.intervene(model, {"up": lambda y, call: y + zero})(X)).sum()

    want = jax.grad(lambda hidden: jnp.square(model[1:](hidden)).sum())(model.up(X))
    assert_close(transform(jax.grad(nudged))(jnp.zeros((2, 4))), want)


@pytest.mark.beyond_scan3
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_gradient_of_an_activation_in_one_step_of_a_scan(deep, transform):
    def nudged(zero):
        def f(y, call):
            return jnp.where(call.step == 1, y + zero, y)

        return jnp.square(tm.intervene(deep, {"**.up": f})(X)).sum()

    first, cut, last = (member.module for member in deep)
    want = jax.grad(lambda hidden: jnp.square(last(cut[1:](hidden))).sum())(cut.up(first(X)))
    assert_close(transform(jax.grad(nudged))(jnp.zeros((2, 4))), want)


@pytest.mark.beyond_scan3
def test_patching_one_step_from_another_run(deep):
    _, seen = tm.capture(deep, "block")(-X)

    def patch(y, call):
        return jnp.where(call.step == 1, jnp.stack(seen["block"])[call.step], y)

    _, after = jax.jit(tm.capture(tm.intervene(deep, {"block": patch}), "block"))(X)
    assert_close(after["block"], [deep[0](X), *seen["block"][1:]])


def test_what_a_function_is_told(model):
    calls = []

    def note(y, call):
        calls.append((call.path, call.args, dict(call.kwargs), call.step))
        return y

    inner = Around(model, lambda m, x, scale: m(scale * x))
    outer = Around(inner, lambda m, x: tm.intervene(m, {("", "child.up"): note})(x, scale=1))
    nn.Scan(outer, 1)(X)  # a loop around the model is none of its business
    assert [(path, kwargs, step) for path, _, kwargs, step in calls] == [
        ("child.up", {}, None),
        ("", {"scale": 1}, None),
    ]
    assert_close([args for _, args, *_ in calls], [X, X])


@pytest.mark.beyond_scan3
def test_the_step_of_a_reversed_scan_is_its_position_and_passes_through_vmap():
    def run(m, xs):
        return tm.scan(tm.vmap(m), jnp.zeros(2), xs, reverse=True)[1]

    model = Around(nn.Lambda(lambda carry, x: (carry, x)), run)
    steps = tm.intervene(model, {"child": lambda y, call: (y[0], call.step)})
    assert jax.jit(steps)(jnp.zeros((3, 2))).tolist() == [[0, 0], [1, 1], [2, 2]]


def test_inside_apply_state_is_kept_and_follows_the_change():
    def run(model, x):
        return tm.intervene(model, {"0": doubled, nn.Lambda: lambda y, call: y + 1})(x)

    model = Around(nn.Sequential(nn.Lambda(jnp.sin), nn.BatchNorm(momentum=0)), run).init(0, X)
    _, after = jax.jit(model.apply)(X)
    assert_close(after.child[1].mean, (2 * np.sin(X) + 1).mean(0))
    assert tm.diff(after, model) == []
    assert [len(row.calls) for row in model.tabulate(X).rows] == [1, 1, 1, 1]
    assert model.to("meta").apply(X)[0].shape == X.shape


_cached = jax.jit(lambda layer, x: layer(x))


@pytest.mark.parametrize(
    "how",
    [_cached, lambda m, x: jax.jit(m)(x), lambda m, x: jax.vmap(m)(x), mapped],
    ids=["argument", "function", "jax.vmap", "tm.vmap"],
)
def test_an_inner_trace_is_never_stale(how):
    def calls(model):
        def scaled(by):
            return tm.intervene(model, {"child": lambda y, call: by * y})(jnp.ones(1))[0]

        return [model(jnp.ones(1))[0], scaled(2), scaled(3), model(jnp.ones(1))[0]]

    model = Around(nn.Lambda(jnp.abs), how).init(0)
    assert calls(model) == model.apply(call_method=calls)[0] == [1, 2, 3, 1]
    assert tm.capture(model, "", call_method=calls)()[0] == [1, 2, 3, 1]


def test_a_function_may_call_the_module_again(model):
    def run(model):
        return tm.intervene(model, {"up": lambda y, call: y + model.up(-call.args[0])})(X)

    assert_close(model.apply(call_method=run)[0], np.zeros((2, 3)))


def test_a_returned_model_is_an_ordinary_one():
    cell = Cell().init(0, (X[0], X[0]))
    run = tm.intervene(cell, {"dense": doubled}, call_method=lambda m: m.apply(X[0], X[0]))
    assert tm.diff(run()[1], cell) == []


class TestErrors:
    def test_a_selector_that_matches_nothing(self, model):
        with pytest.raises(ValueError, match=r"'upp' matches no path.*Did you mean 'up'"):
            tm.intervene(model, {"down": doubled, "upp": doubled})
        with pytest.raises(ValueError, match="Conv selects no module"):
            tm.intervene(model, {nn.Conv: doubled})

    def test_one_that_is_never_called(self, model):
        with pytest.warns(UserWarning, match="called nothing that 'down' selects"):
            tm.intervene(model, {"up": doubled, "down": doubled}, call_method="up")(X)

    def test_a_shape_may_change_but_not_under_a_scan(self, model, deep):
        change = {"**.up": lambda y, call: y[:1]}
        assert tm.intervene(model, change)(X).shape == (1, 3)
        with pytest.raises(ValueError, match=r"'block\.module\.up' turned float32\[2, 4\] into"):
            tm.intervene(deep, change)(X)

    def test_bad_functions(self, model):
        with pytest.raises(TypeError, match="Linear at 'up' returned None"):
            tm.intervene(model, {"up": lambda y, call: None})(X)
        with pytest.raises(TypeError, match="a dict of selectors and functions"):
            tm.intervene(model, {"up": X})

    def test_state_needs_apply(self):
        model = Around(Cell(0.5), looped).init(0, (X[0], X))
        with pytest.raises(tm.MutabilityError, match=r"Dropout at 'child\.dropout'"):
            tm.intervene(model, {nn.Linear: doubled})(X[0], X)
