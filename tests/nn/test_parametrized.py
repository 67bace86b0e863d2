"""Parametrized, and the two norms that are built on it."""

import pickle

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized
from tests.run.models import compilations
from treemod import nn

X, IDS = data(2, 3, 4), np.array([[0, 2], [4, 2]], np.int32)
NORMS = pytest.mark.parametrize("norm", [nn.WeightNorm, nn.SpectralNorm])
apply = jax.jit(lambda model, x: model.apply(x))

LAYERS = {
    "Linear": (nn.Linear(5), fnn.Dense(5), X, "kernel"),
    "Conv": (nn.Conv(5, (2,)), fnn.Conv(5, (2,)), X, "kernel"),
    "ConvTranspose": (nn.ConvTranspose(5, (2,)), fnn.ConvTranspose(5, (2,)), X, "kernel"),
    "Embed": (nn.Embed(5, 3), fnn.Embed(5, 3), IDS, "embedding"),
}


def flax_layer(weights):
    inner = {p.removeprefix("layer."): w for p, w in weights.items() if p.startswith("layer.")}
    return {"layer_instance": inner}


@pytest.mark.parametrize(
    ("name", "axes"), [*((name, -1) for name in LAYERS), ("Conv", (0, -1)), ("Linear", None)]
)
def test_weight_norm_matches_flax(name, axes):
    ours, theirs, x, weight = LAYERS[name]
    ours = randomized(nn.WeightNorm(ours, feature_axes=axes), x)
    theirs = fnn.WeightNorm(theirs, feature_axes=axes, variable_filter={weight})

    def reference(weights, gain):
        scale = {f"layer_instance/{weight}/scale": weights[f"{weight}_fn.scale"]}
        return gain * theirs.apply({"params": flax_layer(weights) | scale}, x)

    assert_matches(ours, reference, np.float32(1), lambda layer, gain: gain * layer(x))


@pytest.mark.parametrize(("name", "steps"), [*((name, 1) for name in LAYERS), ("Conv", 3)])
def test_spectral_norm_and_its_state_match_flax_over_three_calls(name, steps):
    ours, theirs, x, weight = LAYERS[name]
    ours = randomized(nn.SpectralNorm(ours, n_steps=steps), x)
    theirs, prefix = fnn.SpectralNorm(theirs, n_steps=steps), f"layer_instance/{weight}"
    u = lambda layer: layer.state_dict()[f"{weight}_fn.u"]  # noqa: E731

    def reference(weights, gain):
        state = {"batch_stats": {f"{prefix}/u": u(ours)[None], f"{prefix}/sigma": 1.0}}
        results = []
        for _ in range(3):
            variables = {"params": flax_layer(weights), **state}
            y, state = theirs.apply(variables, x, update_stats=True, mutable="batch_stats")
            results.append((gain * y, state["batch_stats"][f"{prefix}/u"][0]))
        return results

    def call(layer, gain):
        results = []
        for _ in range(3):
            y, layer = layer.apply(x)
            results.append((gain * y, u(layer)))
        return results

    assert_matches(ours, reference, np.float32(1), call)


def test_spectral_norm_is_close_from_the_start_and_recovers_from_zeros():
    layer = nn.SpectralNorm(nn.Linear(4)).init(0, X)
    assert np.linalg.norm(layer.merged().kernel, 2) == pytest.approx(1, abs=1e-3)
    y, layer = apply(layer.map(jnp.zeros_like, "layer.kernel"), X)
    assert not y.any()
    layer = layer.at["layer.kernel"].set(3 * jnp.eye(4))
    assert_close(apply(layer, X)[0], X)


def spectral(kernel):
    layer = nn.Linear(kernel.shape[1], features_in=len(kernel), use_bias=False).init(0)
    return nn.SpectralNorm(layer.replace(kernel=jnp.asarray(kernel))).init(1)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1, 1e30])
def test_spectral_norm_and_its_gradient_at_any_scale(scale, training):
    kernel, weights = data(4, 3) + 1, data(4, 3, seed=1)
    left, (sigma, *_), right = np.linalg.svd(kernel.astype("f8"))
    top = np.outer(left[:, 0], right[0])

    def loss(layer):
        normalized, layer = layer.apply(np.eye(4, dtype="f4"))
        return (normalized * weights).sum(), (normalized, layer)

    layer = spectral(kernel * np.float32(scale)).train(training)
    grads, (normalized, _) = jax.jit(tm.grad(loss, has_aux=True))(layer)
    np.testing.assert_allclose(normalized, kernel / sigma, atol=1e-5)
    expected = (weights - (weights * kernel).sum() / sigma * top) / sigma  # Miyato et al., 2018
    np.testing.assert_allclose(grads.layer.kernel * scale, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(6, 1), (3, 40), (150, 200)], ids=str)
@pytest.mark.slow
def test_spectral_norm_in_eval_needs_no_help_from_its_vector(shape):
    layer = spectral(data(*shape)).eval()
    ramp = np.eye(*shape, dtype="f4") * np.linspace(2, 1, shape[0], dtype="f4")[:, None]
    kernels = [data(*shape, seed=1), ramp, np.ones(shape, "f4"), np.eye(*shape, dtype="f4")]
    merged = jax.jit(lambda layer: layer.merged().kernel)
    for u in (layer.kernel_fn.u, np.eye(shape[1], dtype="f4")[-1], np.zeros(shape[1], "f4")):
        for kernel in kernels:
            result = merged(layer.merge({"layer.kernel": kernel, "kernel_fn.u": u}))
            np.testing.assert_allclose(result, kernel / np.linalg.norm(kernel, 2), rtol=1e-4)
    assert not merged(layer.map(jnp.zeros_like)).any()


@pytest.mark.slow
def test_an_average_of_a_stack_divides_each_kernel_by_its_own_norm():
    """The live model's vector is at right angles to the one that the average needs."""

    def stack(diagonal):
        model = nn.Scan(nn.SpectralNorm(nn.Linear(2, features_in=2)), 2).init(0)
        kernels = np.float32([np.diag(diagonal), 10 * np.diag(diagonal)])
        u = np.eye(2, dtype="f4")[[np.argmax(diagonal)] * 2]
        return model.merge({"block.layer.kernel": kernels, "block.kernel_fn.u": u}).to("bf16")

    average = tm.moving_average(stack([3, 1]).eval(), stack([1, 3]), 0.9)
    np.testing.assert_allclose(average(np.ones(2, "f4")), [1, (1.2 / 2.8) ** 2], rtol=1e-5)


def test_a_plain_call_that_would_lose_the_vector_raises():
    model = randomized(nn.Sequential(dense=nn.SpectralNorm(nn.Linear(4))), X)
    with pytest.raises(tm.MutabilityError, match=r"at 'dense.kernel_fn' tried to update 'u'"):
        model(X)
    raw = model.dense.layer
    y = raw.replace(kernel=raw.kernel / np.linalg.norm(raw.kernel, 2))(X)
    for still in (model.eval(), model.freeze(), model.freeze(tm.BatchStat)):
        assert_close(still(X), y)
        assert_close(still.apply(X)[1].state_dict(), model.state_dict(), tolerance=0)


class Block(tm.Module):
    """Has a weight of its own, a child that `init` creates, state and a log."""

    w: jax.Array = tm.Parameter.node(init=False)
    size: jax.Array = tm.LossLog.node(0.0)

    def __call__(self, x, gain=1):
        if self.initializing():
            self.w = tm.Initializer(tm.initializers.lecun_normal(), (x.shape[-1], 4))
            self.dense, self.norm, self.dropout = nn.Linear(4), nn.BatchNorm(), nn.Dropout(0.5)
        if self.applying:
            self.size += jnp.abs(self.w).sum()
        return gain * self.dropout(self.norm(self.dense(x @ self.w)))


class Shift(tm.Module):
    """A function with a lazy parameter and state."""

    offset: jax.Array = tm.Parameter.node(init=False)
    calls: jax.Array = tm.State.node(0)

    def __call__(self, weight):
        if self.initializing():
            self.offset = tm.Initializer(tm.initializers.normal(1.0), weight.shape)
        elif self.training:
            self.calls += 1
        return weight + self.offset


@pytest.mark.parametrize("inside", [lambda module: module, nn.Remat], ids=["plain", "Remat"])
def test_state_and_logs_of_the_layer_and_of_a_function_are_written_back(inside):
    model = inside(nn.Parametrized(Block(), w=Shift(), **{"dense.kernel": jnp.abs})).init(0, X)
    own = lambda model: getattr(model, "module", model)  # noqa: E731
    raw, offset = own(model).layer, own(model).w_fn.offset
    by_hand = raw.replace(w=raw.w + offset).map(jnp.abs, "dense.kernel")
    (y, new), (expected, after) = jax.jit(lambda: (model.apply(X, 2), by_hand.apply(X, 2)))()
    assert_close(y, expected)
    assert_close(own(new).layer.filter(tm.BatchStat, tm.Log), after.filter(tm.BatchStat, tm.Log))
    assert own(new).layer.dropout.key == after.dropout.key != raw.dropout.key
    assert_close(new.parameters(), model.parameters(), tolerance=0)
    assert own(new).w_fn.calls == 1


class Centred(tm.Module):
    mean: jax.Array = tm.Buffer.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.mean = x.mean()
        return x - self.mean


@pytest.mark.parametrize("inside", [lambda module: module, nn.Remat], ids=["plain", "Remat"])
def test_a_later_layer_is_initialized_from_the_right_output(inside):
    first = inside(nn.Parametrized(nn.Linear(4), kernel=jnp.exp))
    model = nn.Sequential(first, Centred()).init(0, X)
    assert_close(model[1].mean, model[0](X).mean())


def test_a_lazy_function_needs_no_inputs_once_the_weight_exists():
    lazy = nn.Parametrized(nn.Linear(3), kernel=Shift()).init(0, X)
    declared = nn.Parametrized(nn.Linear(3, features_in=4), kernel=Shift()).init(0)
    assert_close(declared, lazy, tolerance=0)
    assert lazy.kernel_fn.calls == 0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_surgery_with_weight_norm_and_back_changes_nothing(dtype):
    block = nn.Sequential(nn.MultiHeadAttention(4, 2), nn.Remat(nn.Linear(4)))
    model = randomized(nn.Scan(block, 4), X).to(dtype)
    wrapped = model.at[nn.Linear].apply(nn.WeightNorm).init(1)
    assert wrapped.initialized
    assert wrapped.block[0].query.kernel_fn.scale.shape == (4, 4)
    merged = wrapped.at[nn.WeightNorm].apply(lambda layer: layer.merged())
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert all(leaf.dtype == dtype for leaf in jax.tree.leaves(merged))
    assert_close(merged.to("float32"), model.to("float32"), tolerance=1e-6)
    assert_close(apply(wrapped, X)[0], apply(model, X)[0])


def test_each_copy_in_a_stack_is_merged_by_itself():
    model = nn.Scan(nn.Parametrized(nn.Linear(4), kernel=lambda w: w - w.mean(0)[None]), 4).init(
        0, X
    )
    kernel = np.asarray(model.block.layer.kernel)
    assert_close(model.block.merged().kernel, kernel - kernel.mean(1, keepdims=True))
    with pytest.raises(ValueError, match=r"under `jax\.vmap`"):
        model.block(X)


@pytest.mark.parametrize("alias", ["a.module.layer.kernel", "b.kernel"])
@pytest.mark.parametrize("width", [None, 4])
def test_a_tied_weight_is_normalized_only_where_it_is_wrapped(alias, width):
    (source,) = {"a.module.layer.kernel", "b.kernel"} - {alias}
    first, second = (nn.Linear(4, features_in=width, use_bias=False) for _ in range(2))
    model = nn.Tied(nn.Sequential(a=nn.Remat(nn.SpectralNorm(first)), b=second), {alias: source})
    model = model.init(0) if width else model.init(0, X)
    kernel = np.asarray(model.module.state_dict()[source])
    assert_close(model.apply(X)[0], X @ kernel @ kernel / np.linalg.norm(kernel, 2), 1e-2)


def test_the_default_weights():
    tied = nn.Tied(nn.MLP([4, 4]), {"layers.1.kernel": "layers.0.kernel"})
    model = nn.WeightNorm(nn.Sequential(nn.Embed(5, 4), nn.GRU(4), tied), device="meta")
    assert list(model.init(0, IDS).filter("**.scale").state_dict()) == [
        "0_embedding_fn.scale",
        "1_kernel_fn.scale",
        "1_recurrent_kernel_fn.scale",
        "2_module_layers_0_kernel_fn.scale",
    ]
    with pytest.raises(ValueError, match=r"`tm.nn.WeightNorm\(layer, 'scale'\)`"):
        nn.WeightNorm(nn.LayerNorm().init(0, X))
    with pytest.raises(ValueError, match="WeightNorm at '0' finds no kernel"):
        nn.Sequential(nn.WeightNorm(nn.LayerNorm())).init(0, X)
    assert nn.WeightNorm(Block(), "w", device="meta").init(0, X).w_fn.scale.shape == (4,)


class Grows(tm.Module):
    def rng_init(self):
        self.early = nn.Linear(4, features_in=4)

    def __call__(self, x):
        if self.initializing():
            self.late = nn.Linear(x.shape[-1])
        return self.late(self.early(x))


@NORMS
@pytest.mark.parametrize("around", [nn.Sequential, nn.Remat, lambda m: nn.Scan(m, 2)])
@pytest.mark.slow
def test_kernels_that_init_makes_are_normalized_too(norm, around, tmp_path):
    def build():
        return around(norm(nn.Sequential(nn.Linear(4), Grows(), nn.Foreign(fnn.Dense(4)))))

    model = build().init(0, X).eval()
    assert len(model.filter("**.scale" if norm is nn.WeightNorm else "**.u").state_dict()) == 4
    assert_close(model.at["**.kernel"].apply(lambda kernel: 3 * kernel)(X), model(X))
    tm.save(model, tmp_path / "file")
    loaded = tm.load(build().init(1, X), tmp_path / "file")
    assert_close(pickle.loads(pickle.dumps(loaded)).eval()(X), model(X))


@NORMS
@pytest.mark.parametrize(
    "around", [nn.Sequential, pytest.param(lambda m: nn.Scan(m, 2), marks=pytest.mark.slow)]
)
def test_a_kernel_added_after_init_is_refused_until_it_is_wrapped_anew(norm, around):
    model = around(norm(nn.Sequential(a=nn.Linear(4), b=jnp.tanh))).init(0, X).eval()
    model = model.map(lambda w: 2 * w)  # as if trained
    lazy = model.at["**.layer.b"].set(nn.Linear(4))
    edited = model.at["**.layer.b"].set(nn.Linear(4, features_in=4)).init(1)
    for use in (
        lambda: lazy.init(1, X),
        lambda: edited(X),
        lambda: edited.at[norm].apply(norm.merged),
    ):
        with pytest.raises(
            ValueError, match=r"normalize 'b\.kernel'.*\(old\.layer, \['a\.kernel'\]\)"
        ):
            use()
    for paths, is_normalized in ((None, True), (["a.kernel"], False)):
        new = edited.at[norm].apply(lambda old, paths=paths: norm(old.layer, paths))
        new = new.init(2, X).merge(edited).eval()
        assert_close({p: new.state_dict()[p] for p in model.state_dict()}, model.state_dict(), 0)
        tripled = new.map(lambda kernel: 3 * kernel, "**.b.kernel")
        assert np.allclose(tripled(X), new(X), atol=1e-5) == is_normalized


def test_a_lora_and_a_norm_say_which_to_take_off_first():
    model = nn.Sequential(a=nn.WeightNorm(nn.Linear(3))).init(0, X)
    for selector in (nn.Linear, nn.WeightNorm):
        with pytest.raises((TypeError, ValueError), match=r"off first, with (its )?`merged\(\)`"):
            model.at[selector].apply(lambda layer: nn.LoRA(layer, 2)).init(1, X)
    lora = nn.LoRA(model.a.layer, 2).at["base"].apply(nn.WeightNorm).init(1)
    with pytest.raises(TypeError, match="a WeightNorm, which has no kernel"):
        lora.merged()
    assert_close(lora.replace(base=lora.base.merged()).merged()(X), lora(X))


@NORMS
def test_the_table_and_capture_see_one_call_with_the_new_weight(norm):
    model = nn.Sequential(dense=norm(nn.Linear(5)))
    for each in (model, model := randomized(model, X).eval()):
        assert each.tabulate(X, flops=True).total_flops == 2 * 6 * 4 * 5
    y, seen = tm.capture(model, nn.Linear)(X)
    assert_close(dict(seen), {"dense.layer": [y]}, tolerance=0)
    assert_close(y, model.dense.merged()(X))


@NORMS
def test_autocast_casts_the_normalized_weight(norm):
    layer = randomized(norm(nn.Linear(4, use_bias=False)), X).eval()
    expected = layer.merged().kernel.astype(jnp.bfloat16)
    assert np.array_equal(layer.setup_mixed_precision()(np.eye(4, dtype="float32")), expected)
    with tm.autocast():
        assert np.array_equal(layer(np.eye(4, dtype="float32")), expected)


@NORMS
def test_weights_whose_squares_overflow_float16_are_normalized_in_float32(norm):
    layer = randomized(norm(nn.Linear(4)), X).map(lambda w: 1000 * w, "**.kernel").to("float16")
    y = apply(layer, X.astype("float16"))[0]
    assert y.dtype == "float16"
    assert_close(np.float32(y), apply(layer.to("float32"), X)[0], tolerance=2e-3)


@pytest.mark.parametrize(
    ("kind", "rules"),
    [
        (AxisType.Explicit, {"**.kernel": P("data", "model")}),
        pytest.param(AxisType.Auto, {"**.kernel": P(None, "model")}, marks=pytest.mark.slow),
    ],
)
@NORMS
@pytest.mark.slow
def test_split_weights_give_the_same_gradients_and_state(norm, kind, rules):
    mesh, model = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), norm(nn.Linear(4))
    split, whole = nn.Remat(model).shard(mesh, rules).init(0, X), nn.Remat(model).init(0, X)

    @jax.jit
    def step(model):
        def loss(model):
            y, model = model.apply(X)
            return jnp.square(y).sum(), model.state_dict()

        grads, new = tm.grad(loss, has_aux=True)(model)
        return grads.state_dict(), new, tm.grad(lambda m: m(X).sum())(model.eval()).state_dict()

    with jax.set_mesh(mesh):
        result = step(split)
    assert_close(result, step(whole))
    assert split.module.merged().kernel.sharding == split.module.layer.kernel.sharding


def test_a_function_gets_a_whole_weight_under_fsdp():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,))
    layer = nn.Parametrized(nn.Linear(512, features_in=512), kernel=lambda w: w + w.T)
    layer = layer.to("meta").shard(mesh).init(0)
    assert any(layer.layer.kernel.sharding.spec)
    assert jax.eval_shape(lambda layer: layer(jnp.ones(512)), layer).shape == (512,)


@NORMS
def test_checkpoints_meta_and_plans(norm, tmp_path):
    new = norm(nn.Linear(4, features_in=4))
    _, trained = apply(randomized(new, X), X)
    tm.save(trained, tmp_path / "model.safetensors")
    assert_close(tm.load(new, tmp_path / "model.safetensors"), trained, tolerance=0)
    for meta in (new.to("meta").init(0), norm(nn.Linear(4, device="meta")).init(0, X)):
        assert meta.merged().kernel == jax.ShapeDtypeStruct((4, 4), "float32")
    plan = tm.plan(norm(nn.Linear(4)), X, optimizer=optax.sgd(0.1))
    assert (plan.weights, plan.gradients) == (96, 96 if norm is nn.WeightNorm else 80)


def test_the_settings_of_a_norm_can_be_edited():
    layer = nn.SpectralNorm(nn.Linear(4))
    assert tm.diff(layer.at["**.n_steps"].set(3), nn.SpectralNorm(nn.Linear(4), n_steps=3)) == []
    assert layer.init(0, X).replace(n_steps=3).kernel_fn.n_steps == 3
    late = nn.SpectralNorm(nn.Foreign(fnn.Dense(4))).at["**.n_steps"].set(3).init(0, X)
    assert late.params_kernel_fn.n_steps == 3
    with pytest.raises(ValueError, match="positive integer for `n_steps`"):
        layer.at["**.n_steps"].set(0)


def wrap(layer, path="kernel", f=jnp.abs):
    return nn.Parametrized(layer, **{path: f})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: wrap(jnp.tanh), "wraps a module"),
        (lambda: nn.Parametrized(nn.Linear(4)), "needs a weight to work on"),
        (lambda: wrap(nn.Linear(4), f=2), "a function or a module for 'kernel'"),
        (lambda: wrap(nn.Linear(4)).replace(kernel_fn=2), "a function or a module for 'kernel'"),
        (lambda: wrap(nn.Linear(4), "kernal"), "no weight there. Did you mean 'kernel'"),
        (lambda: wrap(Block(), "dense.kernal"), "at 'part' cannot replace 'dense.kernal'"),
        (lambda: wrap(nn.Linear(4, use_bias=False), "bias"), "no weight there"),
        (lambda: wrap(nn.BatchNorm(), "mean"), "it is state or a log"),
        (lambda: wrap(nn.Scan(nn.Linear(4), 2), "block.kernel"), "inside the stack"),
        (lambda: wrap(nn.Tied(nn.LayerNorm(), {"bias": "scale"}), "module.bias"), "is tied to"),
        (lambda: wrap(nn.Linear(4), f=jnp.sum), r"'kernel' of Parametrized at 'part' turned"),
        (lambda: nn.WeightNorm(Block(), ["a.b", "a_b"]), "cannot tell the paths"),
        (lambda: nn.WeightNorm(nn.Linear(4), []), "a path or a list of paths"),
        (lambda: nn.WeightNorm(nn.Linear(4), feature_axes=2), "works on axis 2"),
        (lambda: nn.SpectralNorm(nn.Linear(4), "bias"), "'part.bias_fn' needs .* at least 2 axes"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Sequential(part=build(), device="meta").init(0, X)


def test_a_call_before_init_or_of_a_part_is_explained():
    ready = randomized(nn.Linear(4), X)
    for layer in (wrap(nn.Linear(4)), wrap(Block(), "dense.kernel"), nn.WeightNorm(ready)):
        with pytest.raises(RuntimeError, match="is not initialized"):
            layer(X)
        with pytest.raises(RuntimeError, match="is not initialized"):
            layer.merged()
    with pytest.raises(ValueError, match="`merge` this part back"):
        wrap(ready).filter("**.bias")(X)


def test_the_other_methods_of_a_layer_get_the_new_weight_through_merged():
    class Model(tm.Module):
        embed: nn.Parametrized

        def __call__(self, ids):
            return self.embed.merged().attend(self.embed(ids))

    model = Model(nn.WeightNorm(nn.Embed(5, 3))).init(0, IDS).map(jnp.abs)

    def reference(weights, gain):
        table = weights["embed.layer.embedding"]
        table *= weights["embed.embedding_fn.scale"] / jnp.linalg.norm(table, axis=0)
        return gain * table[IDS] @ table.T

    assert_matches(model, reference, np.float32(1), lambda model, gain: gain * model.apply(IDS)[0])


def test_spectral_norm_under_vmap_takes_one_step_and_in_a_stack_one_for_each_member():
    x = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
    stack = nn.Stack(nn.SpectralNorm(nn.Linear(2)), 2).init(0, x).map(jnp.ones_like, "**.u")
    y, after = jax.jit(lambda m: m.apply(x, call_method=lambda m, x: tm.vmap(m, 0, 1)(x)))(stack)
    for i, member in enumerate(stack):
        assert_close((y[i], after[i]), member.apply(x))


@pytest.mark.parametrize("between", [lambda layer: layer, nn.Remat], ids=["plain", "remat"])
def test_init_calls_a_layer_once_more_for_each_wrapper_around_it(between):
    calls = []
    model = nn.Lambda(lambda x: calls.append(None) or x)
    for _ in range(5):
        model = nn.WeightNorm(nn.Sequential(a=nn.Linear(2), b=between(model)), "a.kernel")
    assert model.to("meta").init(0, X).initialized
    assert len(calls) == 1 + 5


@pytest.mark.beyond_scan3
def test_a_second_init_of_spectral_norms_in_a_stack_compiles_nothing(caplog):
    model = nn.Scan(nn.SpectralNorm(nn.Linear(4)), 2)
    assert compilations(caplog, lambda: model.init(0, X)) == 0
