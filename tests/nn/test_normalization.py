"""BatchNorm, LayerNorm, RMSNorm and GroupNorm."""

import re

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import (
    assert_close,
    assert_matches,
    assert_same_derivatives,
    data,
    flax,
    randomized,
)

X = data(4, 3, 6) * 2 + 1
apply = jax.jit(lambda layer, x: layer.apply(x))


@pytest.mark.parametrize(
    ("name", "options", "x"),
    [
        ("LayerNorm", {}, X),
        ("LayerNorm", {"use_bias": False, "epsilon": 0.1}, X[0, 0]),
        ("LayerNorm", {"use_bias": False, "use_scale": False}, X),
        ("RMSNorm", {}, X),
        ("RMSNorm", {"use_scale": False, "epsilon": 0.1}, X[0, 0]),
        ("GroupNorm", {"num_groups": 2}, X),
        ("GroupNorm", {"num_groups": 2, "reduction_axes": (-2, -1)}, X.reshape(2, 2, 3, 6)),
        ("GroupNorm", {"num_groups": None, "group_size": 3, "reduction_axes": -1}, X),
        ("LayerNorm", {"reduction_axes": (0, -1), "feature_axes": 1}, X),
        ("RMSNorm", {"reduction_axes": 1}, X),
    ],
)
def test_stateless_norms_match_flax(name, options, x):
    assert_matches(getattr(tm.nn, name)(**options), flax(getattr(fnn, name)(**options)), x)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_several_feature_axes_match_flax_with_flat_weights(name):
    options = {"reduction_axes": (1, 2), "feature_axes": (-1, 1)}
    theirs = flax(getattr(fnn, name)(**options))

    def reference(weights, x):
        return theirs({name: weight.reshape(3, 6) for name, weight in weights.items()}, x)

    assert_matches(getattr(tm.nn, name)(18, **options), reference, X)


@pytest.mark.parametrize(
    ("name", "options"),
    [("LayerNorm", {}), ("RMSNorm", {}), ("GroupNorm", {"num_groups": None, "group_size": 3})],
)
def test_axis_name_matches_flax(name, options):
    layer = randomized(getattr(tm.nn, name)(**options, axis_name="i"), X)
    theirs = flax(getattr(fnn, name)(**options, axis_name="i"))
    reference = jax.vmap(theirs, (None, 0), axis_name="i")
    # Under the `jit`, JAX differentiates it when the axis is no longer bound.
    assert_matches(layer, reference, X, jax.jit(lambda layer, x: jax.vmap(layer, axis_name="i")(x)))
    with pytest.raises(NameError, match=f"{name} averages over the axis 'i'"):
        layer(X)


@pytest.mark.parametrize("other", [tm.nn.LayerNorm, tm.nn.RMSNorm, tm.nn.GroupNorm])
def test_a_glob_for_the_axis_of_every_batch_norm_does_not_reach_other_norms(other):
    model = tm.nn.Sequential(tm.nn.BatchNorm(), other(), tm.nn.BatchNorm(axis_name="j"))
    with pytest.raises(ValueError, match=rf"'1.axis_name', an option .* {other.__name__}") as error:
        model.at["**.axis_name"].set("i")
    alone, turned_on = (eval(line, {"model": model}) for line in advice(error))
    assert [n.axis_name for n in alone.set("i")] == ["i", None, "i"]
    assert [n.axis_name for n in turned_on.set("i")] == [None, "i", "j"]


def advice(error):
    return re.findall(r"`(model\.at\[.*?\])`", str(error.value))


def test_group_size_stands_in_for_the_number_of_groups():
    assert tm.nn.GroupNorm().num_groups == 32
    changed = tm.nn.GroupNorm(2, features_in=6).replace(num_groups=None, group_size=3)
    assert tm.diff(changed, tm.nn.GroupNorm(group_size=3, features_in=6)) == []
    assert jax.tree.structure(changed.replace(num_groups=2, group_size=None)) == (
        jax.tree.structure(tm.nn.GroupNorm(2, features_in=6))
    )


def test_group_norm_without_a_batch_axis():
    layer = randomized(tm.nn.GroupNorm(2, reduction_axes=(-2, -1)), X)
    assert_close(*jax.jit(lambda: (layer(X[0]), layer(X)[0]))())


@pytest.mark.parametrize(
    ("training", "options"),
    [(True, {}), (False, {}), (True, {"axis": 1, "momentum": 0.5, "use_scale": False})],
)
def test_batch_norm_and_its_statistics_match_flax(training, options):
    layer = randomized(tm.nn.BatchNorm(**options), X).train(training)
    theirs = fnn.BatchNorm(use_running_average=not training, **options)

    def reference(weights, x):
        variables = {"params": weights, "batch_stats": layer.batch_stats().state_dict()}
        y, new = theirs.apply(variables, x, mutable="batch_stats")
        return y, jax.lax.stop_gradient(new["batch_stats"])

    def call(layer, x):
        y, new = layer.apply(x)
        return y, new.batch_stats().state_dict()

    assert_matches(layer, reference, X, call)


@pytest.mark.parametrize("features_in", [None, 6])
def test_init_needs_no_batch_or_named_axis_and_leaves_fresh_statistics(features_in):
    layer = tm.nn.BatchNorm(features_in, axis_name="batch").init(0, X[0, :1])
    zeros, ones = np.zeros(6, np.float32), np.ones(6, np.float32)
    assert_close(layer.state_dict(), {"scale": ones, "bias": zeros, "mean": zeros, "var": ones})


@pytest.mark.parametrize("transform", ["vmap", "shard_map"])
def test_axis_name_gives_the_statistics_of_the_whole_batch(transform):
    x = X[:, 0]  # one example in each part
    layer = randomized(tm.nn.BatchNorm(axis_name="batch"), x)
    mesh = Mesh(np.array(jax.devices()), "batch")
    spread = {
        "vmap": lambda f: jax.vmap(f, (None, 0), (0, None), axis_name="batch"),
        "shard_map": lambda f: jax.shard_map(
            f, mesh=mesh, in_specs=(P(), P("batch")), out_specs=(P("batch"), P())
        ),
    }[transform]
    y, new = jax.jit(spread(lambda layer, x: layer.apply(x)))(layer, x)
    old = jax.device_get(layer)
    assert_close(y, (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * old.scale + old.bias)
    assert_close(new.mean, 0.99 * old.mean + 0.01 * x.mean(0))
    assert_close(new.var, 0.99 * old.var + 0.01 * x.var(0))


def test_an_unbound_axis_is_explained():
    with pytest.raises(NameError, match="BatchNorm averages over the axis 'batch'"):
        apply(randomized(tm.nn.BatchNorm(axis_name="batch"), X), X)


@pytest.mark.parametrize("selectors", [(), (tm.BatchStat,), ("mean",)])
def test_frozen_statistics_are_used_and_kept(selectors):
    layer = randomized(tm.nn.BatchNorm(), X)
    y, new = apply(layer.freeze(*selectors).train(), X)
    assert_close(y, apply(layer.eval(), X)[0])
    assert_close(new.state_dict(), layer.state_dict(), tolerance=0)


def test_frozen_parameters_leave_the_statistics_running():
    layer = randomized(tm.nn.BatchNorm(), X).freeze("scale", "bias")
    assert_close(apply(layer, X)[1].mean, 0.99 * np.asarray(layer.mean) + 0.01 * X.mean((0, 1)))


def test_a_plain_call_in_training_names_apply():
    with pytest.raises(tm.MutabilityError, match=r"model\.apply"):
        jax.jit(randomized(tm.nn.BatchNorm(), X))(X)


@pytest.mark.parametrize("shape", [(6,), (1, 1, 6), (0, 6)])
def test_too_small_a_batch_is_refused_in_training_only(shape):
    layer = randomized(tm.nn.BatchNorm(), X)
    with pytest.raises(ValueError, match="at least 2 values of each feature"):
        apply(layer, data(*shape))
    assert jax.eval_shape(layer.eval(), data(*shape)).shape == shape


NORMS = [tm.nn.BatchNorm(), tm.nn.LayerNorm(), tm.nn.RMSNorm(), tm.nn.GroupNorm(2)]


@pytest.mark.parametrize("layer", NORMS, ids=lambda layer: layer.name)
def test_low_precision_is_computed_in_float32(layer):
    x = (X * 300).astype(np.float16)  # its squares overflow float16
    layer = randomized(layer, x).to("float16")
    (y, new), (wide, _) = jax.jit(lambda: (layer.apply(x), layer.apply(x.astype(np.float32))))()
    assert_close(y, np.asarray(wide, np.float16), tolerance=2e-3)
    assert all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(new.batch_stats()))


def test_bfloat16_in_and_out_with_float32_statistics():
    layer = tm.nn.BatchNorm(6, dtype="bf16").init(0)
    y, new = jax.eval_shape(apply, layer, X.astype(jnp.bfloat16))
    assert (y.dtype, new.scale.dtype, new.var.dtype) == (jnp.bfloat16, jnp.bfloat16, np.float32)


@pytest.mark.parametrize(("cls", "shape"), [(tm.nn.LayerNorm, (2,)), (tm.nn.BatchNorm, (2, 1))])
def test_a_large_mean_does_not_swamp_the_variance(cls, shape):
    x = np.array([9999, 10001], np.float32).reshape(shape)
    y, _ = apply(cls(use_scale=False, use_bias=False).init(0, x), x)
    assert_close(y, x - 10000)


# Each norm of an input of shape `(n, m, 6)`: its axes once the channels are in two groups.
NORMS = [
    (tm.nn.BatchNorm(epsilon=1e-6), (0, 1)),
    (tm.nn.LayerNorm(), (2, 3)),
    (tm.nn.GroupNorm(2), (1, 3)),
    (tm.nn.RMSNorm(), (2, 3)),
]


def by_formula(layer, x, axes):
    y = x.reshape(*x.shape[:2], 2, 3)
    y = y if isinstance(layer, tm.nn.RMSNorm) else y - y.mean(axes, keepdims=True)
    y = y / jnp.sqrt((y * y.conj()).real.mean(axes, keepdims=True) + 1e-6)
    y = y.reshape(x.shape) * layer.scale[None, None]
    return y if isinstance(layer, tm.nn.RMSNorm) else y + layer.bias[None, None]


def test_batch_norm_over_a_named_axis_has_the_gradients_of_the_whole_batch():
    @jax.jit
    def mapped(layer, x):
        return jax.vmap(lambda x: layer.apply(x)[0], axis_name="i")(x)

    layer = tm.nn.BatchNorm(epsilon=1e-6, axis_name="i")
    assert_matches(layer, batch_norm_by_formula, X, mapped)


def batch_norm_by_formula(weights, x):
    y = (x - x.mean((0, 1), keepdims=True)) / jnp.sqrt(x.var((0, 1), keepdims=True) + 1e-6)
    return y * weights["scale"][None, None] + weights["bias"][None, None]


@pytest.mark.slow
def test_batch_norm_off_the_cpu_has_the_derivatives_of_the_formula(monkeypatch):
    layer, x = randomized(tm.nn.BatchNorm(epsilon=1e-6), X), data(3, 7, 6)  # no cached trace
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "custom_jvp" not in str(jax.make_jaxpr(layer.apply)(x))
    assert_same_derivatives(
        lambda weights, x: layer.merge(weights).apply(x)[0],
        batch_norm_by_formula,
        (layer.parameters().state_dict(), x),
    )


@pytest.mark.parametrize(("layer", "axes"), NORMS[:2])
def test_outputs_and_gradients_at_a_large_mean_are_near_those_of_float64(layer, axes):
    """Rounding a mean of 1,000 moves it by 1e-4. `E[x²] - E[x]²` would be off by 0.1."""
    x, dy = data(16, 16, 6) + 1000, data(16, 16, 6, seed=1)
    layer = randomized(layer, x)

    def results(f, dtype):
        def run(layer, x):
            y, pull = jax.vjp(f, layer, x)
            return y, *pull(dy.astype(dtype))

        y, grads, dx = jax.jit(run)(*jax.tree.map(lambda a: a.astype(dtype), (layer, x)))
        return [np.asarray(a, "float32") for a in (y, dx, grads.scale / 16)]  # a sum of 256

    with jax.enable_x64():
        exact = results(lambda layer, x: by_formula(layer, x, axes), "float64")
    assert_close(results(lambda layer, x: layer.apply(x)[0], "float32"), exact, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "axes", "x"), [*((*norm, X) for norm in NORMS), (*NORMS[1], X + 0.5j * X[::-1])]
)
def test_tangents_and_second_derivatives_are_those_of_the_formula(layer, axes, x):
    layer = randomized(layer, X)
    assert_same_derivatives(
        lambda weights, x: layer.merge(weights).apply(x)[0],
        lambda weights, x: by_formula(layer.merge(weights), x, axes),
        (layer.parameters(), x),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "axes"), NORMS[:2])
def test_jet_gives_the_second_derivative_along_a_line(layer, axes):
    layer, line = randomized(layer, X), data(4, 3, 6, seed=1)

    def slope(f):
        return lambda x: jax.jvp(f, (x,), (line,))[1]

    with jax.numpy_rank_promotion("allow"):
        _, (_, curve) = jet(lambda x: layer.apply(x)[0], (X,), ((line, 0 * line),))
    assert_close(curve, jax.jit(slope(slope(lambda x: by_formula(layer, x, axes))))(X), 1e-4)


@pytest.mark.parametrize("layer", [tm.nn.BatchNorm(), tm.nn.LayerNorm(), tm.nn.RMSNorm()])
def test_the_backward_pass_keeps_one_array_of_the_input_s_size(layer):
    x = jax.ShapeDtypeStruct((8, 50, 64), np.float32)
    layer = jax.eval_shape(lambda x: layer.init(0, x), x)
    kept = jax.make_jaxpr(lambda *args: jax.vjp(lambda f, x: f.apply(x)[0], *args)[1])(layer, x)
    assert len({id(var) for var in kept.jaxpr.outvars if var.aval.size == x.size}) == 1


def test_the_backward_pass_of_a_frozen_batch_norm_does_not_keep_its_input():
    layer = randomized(tm.nn.BatchNorm(), X).freeze()
    kept = jax.eval_shape(lambda x: jax.vjp(layer, x)[1], X)
    assert max(leaf.size for leaf in jax.tree.leaves(kept)) == 6


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tm.nn.BatchNorm(momentum=1.5), "from 0 to 1 for `momentum`"),
        (lambda: tm.nn.BatchNorm(axis=3), "works on axis 3"),
        (lambda: tm.nn.BatchNorm(6, axis=1), "expected 6 features on axis 1, but got 3"),
        (lambda: tm.nn.LayerNorm(epsilon=-1), "at least 0 for `epsilon`"),
        (lambda: tm.nn.LayerNorm(1), "expected 1 input features, but got 6"),
        (
            lambda: tm.nn.LayerNorm(6, feature_axes=1),
            r"6 features along the axes \(1,\), but got 3",
        ),
        (lambda: tm.nn.RMSNorm(reduction_axes=(1, 3)), "works on axis 3"),
        (lambda: tm.nn.GroupNorm(group_size=4), "6 channels into groups of 4"),
        (lambda: tm.nn.GroupNorm(2, group_size=3), "but got both"),
        (lambda: tm.nn.GroupNorm(4), "6 channels into 4 groups"),
        (lambda: tm.nn.GroupNorm(2, reduction_axes=[1]), "leaves out the channels"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build().to("meta").init(0, X)


@pytest.mark.parametrize("axes", [(), 1.5, "last"])
def test_what_is_no_axis_is_refused(axes):
    with pytest.raises(TypeError, match="one or more axes for `reduction_axes`"):
        tm.nn.LayerNorm(reduction_axes=axes)


def test_tabulate_needs_no_batch_or_named_axis():
    assert (
        randomized(tm.nn.BatchNorm(axis_name="batch"), X).tabulate(X[0, :1]).total_parameters == 12
    )


IMAGES = data(2, 3, 3, 4)


def by_group(images):
    """What `GroupNorm(2)` starts as, for images with any batch axes."""
    groups = np.reshape(images, (-1, 9, 2, 2))
    centred = groups - groups.mean((1, 3), keepdims=True)
    return (centred / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-6)).reshape(images.shape)


def summed(f):
    return lambda x: f(x).sum()


@pytest.mark.parametrize(
    "mapped",
    [
        jax.vmap,
        tm.vmap,
        lambda norm: jax.jit(jax.vmap(norm)),
        lambda norm: jax.vmap(jax.jit(norm)),
        lambda norm: jax.vmap(jax.grad(jax.jit(summed(norm)))),
        lambda norm: jax.vmap(jax.grad(summed(tm.nn.Scan(tm.nn.GroupNorm(2), 2).init(0, IMAGES)))),
        lambda norm: jax.vmap(tm.nn.Stack(tm.nn.GroupNorm(2), 2).init(0, IMAGES)),
        lambda norm: jax.vmap(tm.nn.GroupNorm(2, use_scale=False, use_bias=False)),
    ],
    ids=["jax", "tm", "jit of", "of jit", "of grad", "of Scan", "of Stack", "no weights"],
)
def test_group_norm_does_not_guess_its_batch_axis_under_vmap(mapped):
    with pytest.raises(ValueError, match=r"`reduction_axes=\(-3, -2, -1\)` if that is one example"):
        mapped(tm.nn.GroupNorm(2, features_in=4).init(0))(IMAGES)


def test_group_norm_is_mapped_once_it_has_its_axes():
    model, batches = tm.nn.Sequential(tm.nn.GroupNorm(2)).init(0, IMAGES), data(5, *IMAGES.shape)
    with pytest.raises(ValueError, match=r"`reduction_axes=\(-3, -2, -1\)` if it is a batch"):
        jax.vmap(model)(batches)
    model = model.at[tm.nn.GroupNorm].apply(lambda norm: norm.replace(reduction_axes=(-3, -2, -1)))
    for x in (IMAGES, batches):
        assert_close(jax.vmap(model)(x), by_group(x))


def test_group_norm_needs_no_axes_where_vmap_cannot_have_taken_its_batch():
    norm, expected = tm.nn.GroupNorm(2).init(0, IMAGES), by_group(IMAGES)
    assert_close(jax.vmap(lambda image: norm(image[None])[0])(IMAGES), expected)
    member = tm.nn.Sequential(tm.nn.Conv(4, (1, 1)), tm.nn.GroupNorm(2))
    stack = tm.nn.Stack(member, 2).init(0, IMAGES)
    assert_close(stack(IMAGES)[1], by_group(stack[1][0](IMAGES)))
    assert_close(*(jax.jit(jacobian(norm))(IMAGES) for jacobian in (jax.jacfwd, jax.jacrev)))
