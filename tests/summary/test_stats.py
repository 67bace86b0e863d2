"""`stats=True`: real values, and where they first went wrong."""

import json
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import treemod as tm
from tests.summary.models import Block, Gain, around, assert_like_numpy, linear, rows_of, shape

X = np.arange(-2, 6, dtype="float32").reshape(2, 4)


def stats(model, x=X, **options):
    return model.init(0, x).tabulate(x, stats=True, **options)


def marked(summary):
    return {row.path: row.marks for row in summary.rows if "first" in "".join(row.marks)}


def line_of(summary, start):
    return next(line for line in summary.splitlines() if line.strip().startswith(start))


class Holder(tm.Module):
    arrays: dict = tm.Buffer.node()


def test_values_match_numpy():
    model = tm.nn.Sequential(linear(), tm.nn.Lambda(lambda x: (x, {"big": x * 1e30}))).init(0)
    summary = model.tabulate(X, stats=True, flops=True, width=math.inf)
    y = X.astype("float64") @ np.asarray(model[0].kernel)
    small, big = summary.rows[2].calls[0].stats
    np.testing.assert_allclose(small[:3], (y.mean(), y.std(), 0), rtol=1e-5)
    np.testing.assert_allclose(big[:3], (1e30 * y.mean(), 1e30 * y.std(), 0), rtol=1e-5)
    assert_like_numpy(small, y)
    assert line_of(summary, "0 ").split()[3:5] == [f"{y.mean():.4g}", f"{y.std():.4g}"]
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
    np.testing.assert_allclose(found[:3], (finite.mean(), finite.std(), 3), rtol=1e-5)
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
    assert_like_numpy(pooled, outputs, exact_bins=False)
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
    with pytest.raises(ValueError, match="on the meta device"):
        linear(device="meta").init(0).tabulate(stats=True)
    ready.kernel.delete()
    for inputs in [X], []:
        with pytest.raises(ValueError, match="'kernel' was donated"):
            ready.tabulate(*inputs, stats=True)


def test_a_nan_in_a_weight_is_named():
    model = tm.nn.Sequential(body=linear(), head=linear()).init(0)
    summary = model.map(lambda w: w * jnp.nan, "head.kernel").tabulate(X, stats=True)
    assert "First NaN: made by Linear at head, whose kernel holds NaN" in summary
    assert "Not finite: head.kernel" in summary
    summary = model.map(lambda w: w * jnp.inf, "head.kernel").tabulate(X * 0, stats=True)
    assert "First NaN: made by Linear at head, whose kernel holds inf" in summary


def test_leaves_of_every_type_match_numpy():
    normal = np.random.default_rng(0).normal(size=(30, 7))
    arrays = {
        **{name: jnp.asarray(normal, name) for name in ("bfloat16", "float16", "float8_e4m3fn")},
        "complex": jnp.asarray(normal + 1j * normal[::-1]),
        "integers": jnp.asarray(normal * 1000, "int32"),
        "mask": jnp.asarray(normal > 0),
        "scalar": jnp.float32(-2.5),
        "equal": jnp.full((30, 7), 0.1),
        "huge": jnp.asarray(normal * 1e37),
        "tiny": jnp.asarray(normal * 1e-30),
        "offset": jnp.asarray(normal + 1000),
        "sparse": jnp.asarray(normal.clip(0)),
        "nans": jnp.asarray(np.where(normal > 1, np.nan, np.where(normal < -1, np.inf, normal))),
        "infinities": jnp.asarray(np.where(normal > 1, -np.inf, normal)),
    }
    others = {"empty": jnp.zeros((0, 3)), "lost": jnp.full((30, 7), np.nan)}
    summary = Holder(arrays | others | {"key": jax.random.key(0)}).init(0).tabulate(stats=True)
    found = {path.removeprefix("arrays."): each for path, each in summary.leaf_stats.items()}
    assert found.keys() == arrays.keys() | others.keys()
    for name, array in arrays.items():
        assert_like_numpy(found[name], array)
    assert found["equal"].std == 0
    assert found["empty"][:7] == (None, None, 0, None, None, 0, 0)
    assert found["lost"][:5] == (None, None, 210, None, None)
    assert str(pickle.loads(pickle.dumps(summary)).leaf_stats) == str(summary.leaf_stats)


@pytest.mark.slow
def test_sums_are_right_for_more_than_float32_can_count():
    array = np.random.default_rng(0).standard_normal(40_000_000, "float32") + 3
    summary = Holder({"big": array}).init(0).tabulate(stats=True)
    assert_like_numpy(summary.leaf_stats["arrays.big"], array)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_leaves_are_measured_where_they_are(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    split, away = linear(64, 32).shard(mesh), linear(64, 32).to(jax.devices()[1])
    model = tm.nn.Sequential(split, away).init(0)
    assert not model[0].kernel.is_fully_replicated
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        found = model[1].tabulate(stats=True).leaf_stats
    assert_like_numpy(found["kernel"], model[1].kernel)
    found = model.tabulate(stats=True).leaf_stats
    for path, leaf in model.state_dict().items():
        assert_like_numpy(found[path], leaf)


def test_all_the_shapes_of_a_table_share_one_program(caplog):
    model = Holder({f"a{n}": np.ones((n, 3), "float32") for n in range(1, 5)}).init(0)
    with jax.log_compiles():
        model.tabulate(stats=True)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1


def test_gradients_and_an_optimizers_state_have_tables():
    model = tm.nn.Sequential(linear(), linear()).init(0).freeze("0")
    grads = tm.grad(lambda model: model(X).sum())(model)
    summary = grads.tabulate(stats=True)
    assert list(summary.leaf_stats) == ["1.kernel", "1.bias"]
    assert_like_numpy(summary.leaf_stats["1.kernel"], grads[1].kernel)
    assert "gradients" in summary
    _, optimizer = tm.Optimizer(optax.adam(0.1)).init(model).update(grads, model)
    found = optimizer.tabulate(stats=True).leaf_stats
    assert found["state.0.count"].mean == 1
    assert_like_numpy(found["state.0.mu.1.kernel"], 0.1 * grads[1].kernel)


def test_a_closed_block_pools_its_leaves():
    model = tm.nn.Sequential(body=tm.nn.Sequential(linear(), linear())).init(0)
    summary = model.tabulate(stats=True, depth=1)
    both = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(model)])
    assert f"4 Parameter {both.mean():.4g} {both.std():.4g}" in " ".join(summary.split())
    assert summary.leaf_stats == model.tabulate(stats=True).leaf_stats


def test_like_calls_share_a_line_unless_folding_is_off():
    model = around(lambda layer, x: layer(layer(x))).init(0)
    both = np.stack([model.layer(X), model(X)])
    assert f"\xd72 {both.mean():.4g}" in " ".join(model.tabulate(X, stats=True).split())
    assert f"#2 {both[1].mean():.4g}" in " ".join(model.tabulate(X, stats=True, fold=False).split())


def test_a_histogram_shows_the_bins():
    counts = [7, 0, 1, 2, 3, 4, 5, 6, 7]
    model = Holder({"a": np.repeat(np.arange(9, dtype="float32"), counts)}).init(0)
    assert "█▁▂▃▄▅▆▇█" in model.tabulate(stats=True)


@pytest.mark.parametrize("width", [100, 80, 60, 30])
@pytest.mark.slow
def test_it_fits_and_names_what_it_leaves_out(width):
    model = tm.nn.Sequential(a_long_name_for_an_encoder=Block(4)).init(0, X)
    summary = model.tabulate(
        X, stats=True, flops=True, loss=lambda model, x: model(x).sum(), width=width
    )
    assert max(map(len, summary.splitlines())) <= width
    assert "ratio" in summary
    assert "No column for" in summary or summary.count("  zeros: ") > 5  # or each row is a list


def test_the_numbers_of_numpy_and_python_keep_their_64_bits():
    numbers = [10**10, np.array([2**32, 2**33]), np.array([1e-60, 2e-60]), np.array([1e150, 1.0])]
    model = Holder({str(n): jnp.zeros(2) for n in range(4)}).init(0)
    summary = jax.tree.structure(model).unflatten(numbers).tabulate(stats=True)
    for stats, array in zip(summary.leaf_stats.values(), numbers, strict=True):
        assert_like_numpy(stats, array)


def test_a_leaf_may_be_off_the_mesh_in_use():
    model = linear().init(0).to(jax.devices()[1])
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        found = model.tabulate(stats=True).leaf_stats
    assert_like_numpy(found["kernel"], model.kernel)


def test_after_a_long_name_the_figures_stay_beside_theirs():
    model = Holder({"a_long_name_" * 7 + "a": jnp.float32(1), "b": jnp.float32(2)}).init(0)
    summary = model.tabulate(stats=True)
    assert max(map(len, summary.splitlines())) <= 100
    assert line_of(summary, "arrays.b").split()[2] == "2"
