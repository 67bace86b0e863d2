"""Dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.nn.reference import assert_close
from tests.run.models import Around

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


@pytest.mark.parametrize(
    ("rng", "count"),
    [
        (lambda: None, 4),
        (lambda: jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("a")), 2),
        (lambda: 0, 1),
    ],
)
def test_where_no_type_tells_shards_apart_each_has_a_mask_unless_rng_says_otherwise(rng, count):
    def per_shard(layer, x):
        return layer.apply(x, rng=rng())

    if count == 4:  # along "b" the input is the same, but nothing shows that
        with pytest.raises(RuntimeError, match=r"which of \('a', 'b'\).*axis_index"):
            sharded(per_shard, jax.P("a"), check_vma=False)
    else:
        assert sharded(per_shard, jax.P("a"), check_vma=False)[0] == count
    each = jax.vmap(lambda _: tm.nn.Dropout(0.5).init(0))(np.arange(2))
    y = jax.pmap(lambda layer, x: per_shard(layer, x)[0], "a")(each, X[:2])
    assert distinct(y) == min(count, 2)


def distinct(y):
    return len(np.unique(np.asarray(y).reshape(-1, y.shape[-1]), axis=0))


def scaled_mask(key, *rows):
    """What a layer with this key and a rate of 0.2 makes of a row of `X`."""
    key = jax.random.split(key)[1]
    for row in rows:
        key = jax.random.fold_in(key, row)
    return 1.25 * np.asarray(jax.random.bernoulli(key, 0.8, X.shape[1:]), X.dtype)


def output(layer, x):
    return layer.apply(x)[0]


def by_row(f):
    return jax.vmap(f, (None, 0))


def gradient(f):
    return jax.grad(lambda layer, x: f(layer, x).sum(), 1, allow_int=True)


class TestUnderVmap:
    @pytest.mark.parametrize(
        "f",
        [
            by_row(output),
            jax.jit(by_row(output)),
            by_row(jax.jit(output)),
            by_row(gradient(output)),
            gradient(by_row(output)),
            by_row(jax.jit(gradient(jax.checkpoint(output)))),
            gradient(jax.checkpoint(by_row(output))),
            lambda layer, x: jax.vmap(output, (None, 1))(layer, x.T),
        ],
    )
    def test_each_row_has_its_own_mask_in_both_passes(self, layer, f):
        assert_close(f(layer, X), np.stack([scaled_mask(layer.key, row) for row in range(10)]))

    def test_the_model_comes_out_once_and_as_from_one_row(self, layer):
        y, after = jax.vmap(layer.apply, out_axes=(0, None))(X)
        one, expected = apply(layer, X[0])
        assert distinct(y) == 10 and after.key == expected.key
        assert_close(one, scaled_mask(layer.key))

    def test_maps_nest_and_only_those_of_the_input_count(self, layer):
        y = jax.jit(by_row(by_row(output)))(layer, X.reshape(2, 5, -1))
        assert distinct(y) == 10
        assert_close(y[1, 3], scaled_mask(layer.key, 1, 3))
        y = jax.vmap(lambda gain: gain * output(layer, X[0]))(np.ones(2))
        assert_close(y[1], scaled_mask(layer.key))

    def test_a_key_for_each_row_is_used_as_it_is(self, layer):
        keys = jax.random.split(layer.key, 2)
        ensemble, x = layer.map(lambda _: keys), X.reshape(2, 5, -1)
        assert_close(jax.vmap(output)(ensemble, X[:2])[1], scaled_mask(keys[1]))
        assert_close(jax.vmap(by_row(output))(ensemble, x)[1, 3], scaled_mask(keys[1], 3))
        y = by_row(jax.vmap(output))(ensemble, x.swapaxes(0, 1))
        assert_close(y[3, 1], scaled_mask(keys[1], 3))

    def test_a_key_that_jax_repeated_for_each_row_is_still_split(self, layer):
        def if_positive(layer, x):
            return jax.lax.cond(x[0] > 0, output, lambda _, x: x, layer, x)

        expected = np.stack([scaled_mask(layer.key, row) for row in range(10)])
        assert_close(by_row(if_positive)(layer, X), expected)
        assert_close(jax.vmap(output)(jax.vmap(lambda _: layer)(X), X), expected)
        assert distinct(jax.jit(by_row(by_row(if_positive)))(layer, X.reshape(2, 5, -1))) == 10

    def test_a_legacy_key(self, layer):
        assert_close(*(by_row(output)(m, X) for m in (layer.map(jax.random.key_data), layer)))

    def test_one_rng_gives_one_mask_in_that_call_alone(self, layer):
        assert distinct(jax.vmap(lambda x: layer.apply(x, rng=0)[0])(X)) == 1
        wrapped = tm.nn.Remat(layer).init(0)
        assert distinct(jax.vmap(lambda x: wrapped.apply(x, rng=0)[0])(X)) == 1
        inner = jax.jit(output)
        seeded = Around(layer, lambda child, x: inner(child.copy(), x)).init(0)
        seeded.apply(X[0], rng=0)
        assert distinct(by_row(inner)(layer, X)) == 10

    def test_rng_key_does_not_seed_it(self, layer):
        def row(x):
            with tm.rng_key(0):
                return output(tm.nn.Remat(layer), x)

        assert distinct(jax.vmap(row)(X)) == 10

    def test_an_rng_does_not_speak_for_a_map_inside_the_call(self, layer):
        model = Around(layer, by_row(output)).init(0)
        assert distinct(model.apply(X, rng=0)[0]) == 10

    @pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
    def test_jacobians_and_hessians_have_one_mask(self, layer, jacobian):
        def square(x):
            return jnp.square(output(layer, x)).sum()

        mask = scaled_mask(layer.key)
        assert_close(jacobian(lambda x: output(layer, x))(X[0]), np.diag(mask))
        assert_close(
            jacobian(jax.jit(jacobian(jax.checkpoint(square))))(X[0]), np.diag(2 * mask**2)
        )

    def test_gradients_by_example_through_attention_in_a_scan(self):
        x = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")
        model = tm.nn.Scan(tm.nn.MultiHeadAttention(4, 2, dropout_rate=0.5), 2).init(0, x)
        grad = tm.grad(
            lambda model, x: (lambda y, new: (y.sum(), new))(*model.apply(x)), has_aux=True
        )
        grads, _ = jax.jit(jax.vmap(grad, (None, 0), (0, None)))(model, np.stack([x] * 3))
        assert distinct(grads.block.value.kernel.reshape(3, -1)) == 3

    @pytest.mark.slow
    def test_rows_on_an_explicit_mesh(self, layer):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
        f, x = jax.jit(by_row(by_row(output))), X[:4].reshape(2, 2, -1)
        expected = f(layer, x)
        for spec in (jax.P("a"), jax.P("a", "b"), jax.P(None, "a", "b")):
            split = jax.device_put(x, jax.NamedSharding(mesh, spec))
            assert_close(f(layer, split), expected)
            with jax.set_mesh(mesh):
                y = f(layer, split)
            assert y.sharding.is_equivalent_to(split.sharding, 3)
            assert_close(y, expected)

    def test_rows_of_shards(self):
        def per_shard(layer, x):
            return jax.vmap(layer.apply, out_axes=(0, None))(x.reshape(2, -1))

        assert sharded(per_shard, jax.P(("a", "b")))[0] == 4

    def test_export_with_any_number_of_rows(self, layer):
        f = jax.jit(lambda x: by_row(output)(layer, x))
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 400"), X.dtype)
        assert_close(jax.export.export(f)(shape).call(X), f(X))

    @pytest.mark.slow
    def test_export_with_a_repeated_key(self, layer):
        f = jax.jit(lambda x: jax.vmap(output)(jax.vmap(layer.apply)(x)[1], x))
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 400"), X.dtype)
        exported = jax.export.export(f)(shape)
        for x in (X, X[:1]):
            assert_close(exported.call(x), f(x))


def test_a_recomputed_mask_does_not_need_its_input():
    """The product before it is neither planned nor compiled a second time."""

    def model(*last):
        return tm.nn.Remat(tm.nn.Sequential(tm.nn.Linear(8), *last)).init(0, X)

    def loss(model, x):
        y, model = model.apply(x)
        return jnp.square(y).sum(), model

    def costs(model):
        step = jax.jit(tm.grad(loss, has_aux=True)).lower(model, X).compile()
        return step.as_text().count(" dot("), tm.plan(model, X, optimizer=optax.sgd(0.1)).flops

    assert costs(model(tm.nn.Dropout(0.5))) == costs(model())


@pytest.mark.parametrize("rate", [-0.1, 1.1, float("nan"), "0.1", None])
def test_bad_rates(rate):
    with pytest.raises((TypeError, ValueError), match="from 0 to 1 for `rate`"):
        tm.nn.Dropout(rate)
