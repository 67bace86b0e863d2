"""Dropout."""

import jax
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close

X = np.ones((10, 400), np.float32)
apply = jax.jit(lambda layer, x: layer.apply(x))


@pytest.fixture(scope="module")
def layer():
    return tm.nn.Dropout(0.2).init(0)


def test_it_drops_its_share_and_keeps_the_mean(layer):
    y = np.asarray(apply(layer, X)[0])
    assert set(y.ravel()) == {0, 1.25}
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.03)


def test_masks_differ_by_step_and_by_row_and_a_seed_repeats_them(layer):
    @jax.jit
    def masks(layer, key):
        _, steps = jax.lax.scan(lambda layer, x: layer.apply(x)[::-1], layer, X)
        return steps, jax.vmap(lambda x, k: layer.apply(x, rng=k)[0])(X, jax.random.split(key, 10))

    first = masks(layer, jax.random.key(1))
    assert [len(np.unique(np.asarray(each), axis=0)) for each in first] == [10, 10]
    assert_close(masks(tm.nn.Dropout(0.2).init(0), jax.random.key(1)), first, tolerance=0)


def test_a_plain_call_in_training_names_apply(layer):
    with pytest.raises(tm.MutabilityError, match=r"model\.apply"):
        jax.jit(layer)(X)


def test_eval_frozen_and_the_extreme_rates(layer):
    for idle in (layer.eval(), layer.freeze(), layer.replace(rate=0.0)):
        assert_close(idle(X), X, tolerance=0)
    assert_close(apply(layer.replace(rate=1.0), X)[0], 0 * X, tolerance=0)


def test_broadcast_dims_share_the_mask():
    y = np.asarray(apply(tm.nn.Dropout(0.5, [-2]).init(0), X)[0])
    assert (y == y[0]).all()
    assert set(y[0]) == {0, 2}


def sharded(f, spec, **options):
    """The distinct masks that four shards get from `f(layer, x)`, and the layer afterwards."""
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    specs = {"in_specs": (jax.P(), spec), "out_specs": (jax.P(("a", "b")), jax.P())}
    y, after = jax.jit(jax.shard_map(f, mesh=mesh, **specs, **options))(
        tm.nn.Dropout(0.5).init(0), X[:4]
    )
    return len(np.unique(np.asarray(y).reshape(4, -1), axis=0)), after


@pytest.mark.parametrize(("axes", "count"), [(("a", "b"), 4), ("a", 2), (None, 1)])
def test_masks_differ_by_shard_where_the_input_does(axes, count):
    masks, after = sharded(tm.Module.apply, jax.P(axes))
    assert masks == count
    keys = after.key, apply(tm.nn.Dropout(0.5).init(0), X)[1].key
    assert_close(*map(jax.random.key_data, keys), tolerance=0)


def test_masks_differ_when_the_model_is_cast_to_varying():
    def per_shard(layer, x):
        return jax.lax.pcast(layer, ("a", "b"), to="varying").apply(x)[0], ()

    assert sharded(per_shard, jax.P(("a", "b")))[0] == 4


def test_where_shards_cannot_be_told_apart_the_advice_works():
    def advised(layer, x):
        return layer.apply(x, rng=jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("a")))

    with pytest.warns(UserWarning, match=r"fold_in\(key, jax.lax.axis_index\('a'\)\)"):
        sharded(tm.Module.apply, jax.P("a"), check_vma=False)
    assert sharded(advised, jax.P("a"), check_vma=False)[0] == 2


@pytest.mark.parametrize("rate", [-0.1, 1.1, float("nan"), "0.1", None])
def test_bad_rates(rate):
    with pytest.raises((TypeError, ValueError), match="from 0 to 1 for `rate`"):
        tm.nn.Dropout(rate)
