"""`stats=True`: real values, and where they first went wrong."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.summary.models import Block, Gain, around, cells_of, linear, rows_of, shape

X = np.arange(-2, 6, dtype="float32").reshape(2, 4)


def stats(model, x=X, **options):
    return model.init(0, x).tabulate(x, stats=True, **options)


def marked(summary):
    return {row.path: row.marks for row in summary.rows if "first" in "".join(row.marks)}


def test_values_match_numpy():
    model = tm.nn.Sequential(linear(), tm.nn.Lambda(lambda x: (x, {"big": x * 1e30}))).init(0)
    summary = model.tabulate(X, stats=True, flops=True, width=math.inf)
    y = X.astype("float64") @ np.asarray(model[0].kernel)
    small, big = summary.rows[2].calls[0].stats
    np.testing.assert_allclose(small, (y.mean(), y.std(), 0), rtol=1e-5)
    np.testing.assert_allclose(big, (1e30 * y.mean(), 1e30 * y.std(), 0), rtol=1e-5)
    assert cells_of(summary)[1]["mean"] == [f"{y.mean():.4g}"]
    assert [row.flops for row in summary.rows] == [64, 64, 0]
    assert not marked(summary)


def test_the_first_nan_is_marked():
    inner = tm.nn.Sequential(tm.nn.Lambda(jnp.log), linear())
    model = tm.nn.Sequential(Gain(1.0), inner, Gain(2.0))
    summary = stats(model)
    assert marked(summary) == {"1.0": ("first NaN",)}
    assert "First NaN: made by Lambda at 1.0" in summary
    finite = np.log(X[X > 0])
    found = rows_of(summary)["1.0"].calls[0].stats[0]
    np.testing.assert_allclose(found, (finite.mean(), finite.std(), 3), rtol=1e-5)
    assert marked(stats(model, depth=1)) == {"1": ("first NaN",)}


def test_a_layer_that_is_handed_a_nan_is_not_blamed():
    model = tm.nn.Sequential(around(lambda layer, x: layer(jnp.log(x))))
    assert marked(stats(model)) == {"0": ("first NaN",)}
    summary = stats(model, np.full_like(X, np.nan))
    assert not marked(summary)
    assert "First NaN: in the inputs" in summary
    json.dumps(summary.to_records(), allow_nan=False)


def test_an_infinity_is_marked_only_if_there_is_no_nan():
    overflow = tm.nn.Lambda(lambda x: x * 1e38)
    assert marked(stats(tm.nn.Sequential(overflow))) == {"0": ("first inf",)}
    assert marked(stats(tm.nn.Sequential(overflow, Gain(0.0)))) == {"1": ("first NaN",)}


def test_through_scan_and_remat():
    model = tm.nn.Scan(tm.nn.Remat(Gain(2.0)), 3).init(0)
    outputs = np.stack([2 * X, 4 * X, 8 * X])
    (pooled,) = rows_of(model.tabulate(X, stats=True))["block.module"].calls[0].stats
    np.testing.assert_allclose(pooled, (outputs.mean(), outputs.std(), 0), rtol=1e-5)
    broken = model.at["block.module.gain"].set(jnp.array([1, np.nan, 1], "float32"))
    assert "made by Gain at block.module, at step 1 of 3" in broken.tabulate(X, stats=True)


def test_rows_inside_other_transforms_are_blank():
    summary = stats(around(lambda layer, x: jax.vmap(layer)(x)))
    assert [len(row.calls[0].stats) for row in summary.rows] == [1, 0]
    assert summary.to_records()[1]["non_finite"] is None


def test_a_training_model_runs_and_stays_as_it_was():
    model = Block(4).init(0, X)
    assert model.tabulate(X, stats=True) == model.tabulate(X, stats=True)
    np.testing.assert_array_equal(model.norm.mean, np.zeros(4))


def test_it_needs_values():
    with pytest.raises(ValueError, match="Linear is not initialized"):
        linear().tabulate(X, stats=True)
    with pytest.raises(ValueError, match="on the meta device"):
        linear(device="meta").init(0).tabulate(X, stats=True)
    ready = linear().init(0)
    with pytest.raises(ValueError, match="only a shape"):
        ready.tabulate(shape(2, 4), stats=True)
    with pytest.raises(ValueError, match="inside a JAX transform"):
        jax.eval_shape(lambda x: ready.tabulate(x, stats=True), X)
