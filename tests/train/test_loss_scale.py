"""`LossScale`: small gradients survive float16, and an overflow costs one step."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same
from treemod import nn

X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)
TX = optax.adamw(0.1)


@pytest.fixture(scope="module")
def model():
    layers = nn.Linear(4), nn.BatchNorm(), nn.Dropout(0.25), nn.Linear(4)
    return nn.Sequential(*layers).init(0, X).setup_mixed_precision(True, "float16")


@jax.jit
def step(model, opt, scale, x):
    def loss(model):
        y, model = model.apply(x)
        return (y.astype("float32") ** 2).mean(), model

    (_, model), grads = scale.value_and_grad(loss, has_aux=True)(model)
    return scale.update(opt, grads, model)


def changed(before, after):
    old, new = before.state_dict(), after.state_dict()
    return [path for path in old if not (old[path] == new[path]).all()]


def test_the_scale_grows_after_a_period_of_good_steps(model):
    state, scales = (model, tm.Optimizer(TX).init(model), tm.LossScale(8, period=2)), []
    for _ in range(5):
        state = step(*state, X)
        scales.append(float(state[2].scale))
    assert scales == [8, 16, 16, 32, 32]
    assert {"0.kernel", "1.mean", "3.bias"} <= set(changed(model, state[0]))
    assert (state[1].state[0].count, state[2].skipped) == (5, 0)


@pytest.mark.parametrize(
    ("initial", "x"), [(2.0**30, X), (8, X * 1e6)], ids=["backward", "forward"]
)
def test_an_overflow_skips_the_step_and_lowers_the_scale(model, initial, x):
    opt, scale = tm.Optimizer(TX).init(model), tm.LossScale(initial, period=2)
    after, opt_after, scale = step(model, opt, scale, x)
    assert changed(model, after) == ["2.key"]  # the next try gets a new mask
    assert changed(opt, opt_after) == []
    assert (scale.scale, scale.skipped, scale.good_steps) == (initial / 2, 1, 0)


class Total(tm.Module):
    total: jax.Array = tm.State.node()

    def __post_init__(self):
        self.size = tm.metrics.Mean()

    def __call__(self, x):
        if self.applying:
            self.total += x.sum()
            self.size = self.size.update(x)
        return x


@pytest.fixture(scope="module")
def twins():
    """Two models that are alike, as are the norms in each, but for the values of their state."""
    layers = nn.BatchNorm(), nn.BatchNorm(), nn.Scan(nn.BatchNorm(), 2), Total(jnp.zeros(()))
    model, numbers = nn.Sequential(*layers).init(0, X), iter(range(1, 100))
    return tuple(model.map(lambda s: s + next(numbers), tm.State) for _ in range(2))


def aux_of(loss, *args):
    return tm.LossScale(8).value_and_grad(loss, has_aux=True)(*args)[0][1]


PARTS = {
    "swapped": lambda a, b: (b, a),
    "states": lambda a, b: {"new": [b.states(), a.batch_stats()], "again": b},
    "children": lambda a, b: (b[1], a[0].states(), a[2]),
    "edited": lambda a, b: nn.Sequential(nn.Remat(b[1]), b[0], b[2].freeze()).eval(),
    "state_dict": lambda a, b: {f"1.{path}": s for path, s in b.states().state_dict().items()},
}


@pytest.mark.parametrize("inside", [lambda f: f, jax.jit], ids=["plain", "jitted loss"])
@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
@pytest.mark.slow
def test_a_skipped_step_puts_back_the_state_in_any_part_of_the_model(twins, part, inside):
    def loss(models, x):
        (y, a), (z, b) = (model.apply(x) for model in models)
        return (y * z).sum(), part(a, b)

    run = jax.jit(lambda x: (aux_of(inside(loss), twins, x), loss(twins, x)[1]))
    assert_same(run(X * np.inf)[0], part(*twins))
    assert_close(*run(X), 1e-6)


def test_state_comes_from_any_argument_and_from_nowhere_else(twins):
    def loss(model, other):
        y, other = other.apply(X * np.inf)
        return model.eval()(y).sum(), (other, tm.metrics.Mean().update(2.0))

    other, metric = jax.jit(lambda: aux_of(loss, *twins))()
    assert_same(other, twins[1])
    assert metric.compute() == 2
    with pytest.raises(ValueError, match=r"'0\.0\.mean' of its `aux`.*each whole module"):
        jax.jit(lambda: aux_of(lambda model: loss(model, twins[1]), twins[0]))()


def test_the_state_dict_of_a_child_is_refused(twins):
    def aux(part):
        def loss(model):
            y, model = model.apply(X * np.inf)
            return y.sum(), part(model[1].states())

        return jax.jit(lambda: aux_of(loss, twins[0]))()

    with pytest.raises(ValueError, match=r"whether 'mean' of `aux`.*Return `states\(\)`"):
        aux(lambda states: states.state_dict())
    assert_same(aux(lambda states: states).state_dict(), twins[0][1].states().state_dict())
    assert np.isnan(aux(lambda states: {"logged": states.var, "all": states})["logged"]).all()


def test_a_loss_that_needs_equal_treedefs_returns_the_whole_model(twins):
    def loss(model, part):
        gaps = jax.tree.map(jnp.subtract, model, twins[1])
        y, model = model.apply(X * np.inf)
        return y.sum() + gaps[0].scale.sum(), part(model)

    with pytest.raises(ValueError, match=r"state at '0\.mean'.*Return the whole model"):
        jax.jit(lambda: aux_of(loss, twins[0], lambda model: model.states()))()
    assert_same(jax.jit(lambda: aux_of(loss, twins[0], lambda model: model))(), twins[0])


def test_a_gradient_that_would_underflow_comes_back_unscaled():
    layer = nn.Linear(4).init(0, X).setup_mixed_precision(True, "float16")

    def loss(layer):
        return layer(X).astype("float32").sum() * 2.0**-30

    assert not jax.jit(tm.grad(loss))(layer).bias.any()
    value, grads = jax.jit(tm.LossScale().value_and_grad(loss))(layer)
    np.testing.assert_array_equal(grads.bias, jnp.full(4, 2.0**-29))  # two rows
    assert value == pytest.approx(float(loss(layer)), rel=1e-2)


def test_float16_weights_get_float32_gradients_and_keep_their_dtype():
    @jax.jit
    def step(weight, opt, scale):
        _, grad = scale.value_and_grad(lambda w: w[0].astype("float32") * 2.0**-30)(weight)
        return *scale.update(opt, grad, weight), grad

    tx = optax.apply_if_finite(optax.sgd(2.0**28, momentum=0.0), 1)  # its `cond` is strict
    weight = [jnp.ones((), "float16")]
    state = weight, tm.Optimizer(tx, allow_low_precision=True).init(weight), tm.LossScale()
    for _ in range(2):
        *state, grad = step(*state)
    assert (float(grad[0]), float(state[0][0]), state[0][0].dtype) == (2.0**-30, 0.5, "float16")
    assert step._cache_size() == 1


def test_a_sharded_step_keeps_its_shardings(model):
    mesh = jax.make_mesh((4,), ("data",))
    model = model.shard(mesh, {"**.kernel": jax.P("data")})
    before = model, tm.Optimizer(TX).init(model), tm.LossScale(8).shard(mesh)
    after = step(*before, X)
    assert jax.tree.map(lambda x: x.sharding, jax.tree.leaves(after)) == [
        x.sharding for x in jax.tree.leaves(before)
    ]
    assert "0.kernel" in changed(model, after[0])


@pytest.mark.parametrize(
    "settings", [{"initial": 0}, {"initial": np.nan}, {"factor": 0.5}, {"period": 0}], ids=str
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match="LossScale needs"):
        tm.LossScale(**settings)


def test_a_figure_that_is_named_like_state_which_comes_back_too():
    def loss(model):
        calls.append(None)
        y, model = model.apply(X)
        return y.sum(), (model, {"mean": y.mean(0)}, tm.metrics.Mean().update(2.0))

    calls = []
    _, figures, metric = aux_of(loss, nn.Sequential(nn.BatchNorm()).init(0, X))
    assert abs(figures["mean"]).max() < 1e-5 and metric.compute() == 2 and len(calls) == 1


def test_a_state_dict_beside_the_model_is_put_back_too():
    def loss(model):
        y, model = model.apply(X * np.inf)
        return y.sum(), (model, model.states().state_dict())

    model = nn.Sequential(nn.BatchNorm()).init(0, X)
    assert_same(aux_of(loss, model)[1], model.states().state_dict())
