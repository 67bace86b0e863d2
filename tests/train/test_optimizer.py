"""`Optimizer`, against plain Optax."""

import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn
from treemod.testing import assert_on_device

X = np.linspace(-1, 1, 8, dtype="float32").reshape(2, 4)
PATHS = ["0.kernel", "0.bias", "1.kernel", "1.bias"]


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(4), nn.Linear(4)).init(0, X)


def loss(model):
    y, model = model.apply(X)
    return ((y - 1) ** 2).mean(), model


@jax.jit
def step(model, opt):
    grads, model = tm.grad(loss, has_aux=True)(model)
    return opt.update(grads, model)


def plain_loss(p):
    y = (X @ p["0.kernel"] + p["0.bias"][None]) @ p["1.kernel"] + p["1.bias"][None]
    return ((y - 1) ** 2).mean()


def assert_same(ours, theirs, atol=0.0):
    assert ours.keys() == theirs.keys()
    for path in ours:
        np.testing.assert_allclose(ours[path], theirs[path], rtol=0, atol=atol, err_msg=path)


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.1, weight_decay=0.5, mask=lambda p: {k: "kernel" in k for k in p}),
        optax.partition({"0": optax.sgd(0.1), "1": optax.set_to_zero()}, {k: k[0] for k in PATHS}),
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, 0.9)), 2),
    ],
    ids=["mask", "labels", "accumulating"],
)
def test_steps_match_optax_on_a_dict(model, tx):
    @jax.jit
    def plain_step(params, state):
        updates, state = tx.update(jax.grad(plain_loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    start = params = model.state_dict()
    state, opt, entries = tx.init(params), tm.Optimizer(tx).init(model), step._cache_size()
    for _ in range(4):
        model, opt = step(model, opt)
        params, state = plain_step(params, state)
    assert_same(model.state_dict(), params, 1e-6)
    assert np.abs(params["0.kernel"] - start["0.kernel"]).max() > 0.01
    assert jax.tree.structure(opt.state) == jax.tree.structure(state)
    assert step._cache_size() == entries + 1


def test_extra_arguments_reach_optax_and_gradients_may_be_a_dict(model):
    def update(grads, state, params, *, rate):
        return {path: -rate * g for path, g in grads.items()}, state

    opt = tm.Optimizer(optax.GradientTransformationExtraArgs(lambda _: (), update)).init(model)
    after, _ = opt.update(model.state_dict(), model, rate=0.25)
    assert_same(after.state_dict(), {k: 0.75 * v for k, v in model.state_dict().items()}, 1e-7)


def test_a_frozen_backbone_and_a_buffer_never_move_under_decay():
    class Net(tm.Module):
        shift: jax.Array = tm.Buffer.node()

        def __post_init__(self):
            self.backbone = nn.Sequential(nn.Linear(4), nn.BatchNorm(), nn.Dropout(0.5))
            self.head = nn.Linear(4)

        def __call__(self, x):
            return self.head(self.backbone(x) + self.shift)

    start = model = Net(X).init(0, X).freeze("backbone")
    opt = tm.Optimizer(optax.adamw(0.1, weight_decay=0.1)).init(model)
    assert list(opt.state[0].mu) == ["head.bias", "head.kernel"]
    for _ in range(2):
        model, opt = step(*step(model, opt))
        model = model.eval().train()
    before, after = start.state_dict(), model.state_dict()
    changed = [path for path in before if not (before[path] == after[path]).all()]
    assert changed == ["head.kernel", "head.bias"]


def test_it_survives_eval_moves_and_casts_of_the_model(model):
    opt = tm.Optimizer(optax.sgd(0.1, momentum=0.9)).init(model)
    grads = model.parameters()
    expected, _ = opt.update(grads, model)
    evaluated, _ = opt.update(grads, model.eval())
    assert not evaluated.training
    assert_same(evaluated.state_dict(), expected.state_dict())
    for device in ("cpu:1", "cpu:2"):
        moved, opt = opt.update(grads.to(device), model.to(device))
        assert_on_device((moved, opt), device)
    half, opt = opt.update(grads.to("cpu:2", "half"), model.to("cpu:2", "half"))
    assert (half.dtype, opt.dtype) == ("float16", "float32")


def test_a_model_on_two_devices_has_its_state_on_both(model):
    model = nn.Sequential(model[0], model[1].to("cpu:1"))
    opt = tm.Optimizer(optax.sgd(optax.linear_schedule(0.1, 0, 10), momentum=0.9)).init(model)
    for _ in range(2):
        model, opt = opt.update(model, model)
    for tree in (model.state_dict(), opt.state[0].trace):
        assert [tree[path].device.id for path in PATHS] == [0, 0, 1, 1]


def test_state_of_a_meta_model_is_shapes_split_like_the_weights(model, cpu_mesh):
    meta = model.to("meta").shard(cpu_mesh, {"**.kernel": P("data")})
    adam = tm.Optimizer(optax.adam(0.1)).init(meta).state[0]
    assert adam.mu["0.kernel"] == meta[0].kernel
    assert adam.count.sharding == jax.NamedSharding(cpu_mesh, P())


def test_a_nest_of_modules_and_arrays(model):
    both = {"net": model[0].freeze("bias"), "temperature": jnp.float32(2)}
    opt = tm.Optimizer(optax.sgd(0.25)).init(both)
    after, _ = opt.update(tm.grad(lambda b: b["temperature"] ** 2)(both), both)
    assert after["temperature"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.unfreeze(), "newly trainable: 0.bias"),
        (lambda m: m.freeze("1"), "no longer trainable: 1.kernel, 1.bias"),
        (
            lambda m: m.at["1"].set(nn.Linear(2)).init(0, X),
            r"resized: 1.kernel from \(4, 4\) to \(4, 2\)",
        ),
    ],
)
def test_a_changed_trainable_set_is_explained(model, change, message):
    model = model.freeze("0.bias")
    opt, changed = tm.Optimizer(optax.sgd(1.0)).init(model), change(model)
    with pytest.raises(ValueError, match=message + r".*opt.init\(model\)"):
        opt.update(changed, changed)
    after, _ = opt.init(changed).update(changed, changed)
    assert not after[0].kernel.any()


def test_misuse(model):
    fresh = tm.Optimizer(optax.sgd(0.1))
    with pytest.raises(TypeError, match=r"optax.adam\(1e-3\)"):
        tm.Optimizer(optax.adam)
    with pytest.raises(RuntimeError, match="has no state"):
        fresh.update(model, model)
    with pytest.raises(RuntimeError, match="'kernel' is not initialized"):
        fresh.init(nn.Linear(4))
    with pytest.raises(ValueError, match="no trainable parameters"):
        fresh.init(model.freeze())
    with pytest.raises(ValueError, match=r"no gradients for 1.kernel, 1.bias"):
        fresh.init(model).update(model.filter("0"), model)
    with pytest.raises(ValueError, match=r"'0.kernel' has shape \(4, 4\).*\(1, 4, 4\)"):
        fresh.init(model).update(jax.tree.map(lambda g: np.asarray(g)[None], model), model)


def test_swapped_arguments_are_noticed_if_anything_is_not_trained(model):
    for whole in (model.freeze("0.bias"), nn.Sequential(model, nn.Dropout(0.5)).init(0)):
        opt = tm.Optimizer(optax.sgd(0.1)).init(whole)
        with pytest.raises(ValueError, match=r"look swapped.*opt.update\(grads, model\)"):
            opt.update(whole, whole.trainable_parameters())


def test_a_mask_may_close_over_the_model(model):
    tx = optax.masked(optax.sgd(1.0), lambda _: dict.fromkeys(model.state_dict(), True))
    after, _ = tm.Optimizer(tx).init(model).update(model, model)
    assert not after[0].kernel.any()


def test_the_treedef_depends_on_the_transformation_alone(model):
    tx = optax.sgd(0.1)
    one, same, other = (tm.Optimizer(t).init(model) for t in (tx, tx, optax.sgd(0.2)))
    assert jax.tree.structure(one) == jax.tree.structure(same) != jax.tree.structure(other)
    assert one.tx is tx


def test_cloudpickle_resumes_where_it_was(model):
    model, opt = tm.Optimizer(optax.sgd(0.1, momentum=0.9)).init(model).update(model, model)
    copy = pickle.loads(cloudpickle.dumps(opt))
    assert jax.tree.structure(copy.state) == jax.tree.structure(opt.state)
    assert_same(*(each.update(model, model)[0].state_dict() for each in (copy, opt)))


def test_pickle_cannot_store_closures_but_save_needs_none(model, tmp_path):
    tx = optax.sgd(0.1, momentum=0.9)
    model, opt = tm.Optimizer(tx).init(model).update(model, model)
    for each in (opt, pickle.loads(cloudpickle.dumps(opt))):
        with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
            pickle.dumps(each)
    tm.save(opt, path := tmp_path / "opt.safetensors")
    assert_same(tm.load(tm.Optimizer(tx).init(model), path).state_dict(), opt.state_dict())


def test_the_options_are_in_the_treedef():
    tx = optax.sgd(0.1)
    changes = tm.diff(tm.Optimizer(tx), tm.Optimizer(tx, conjugate=False))
    assert "conjugate=False" in str(changes)


def two_models(first, second):
    return {"a": nn.Sequential(first, nn.Linear(2)).init(1, X), "b": nn.Sequential(second).init(2)}


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_one_layer_in_two_models_is_refused(model, transform):
    opt = tm.Optimizer(optax.sgd(1.0))

    def stepped(second, layer):
        models = two_models(layer, second(layer))
        return opt.init(models).update(tm.grad(lambda m: m["b"](X).sum())(models), models)[0]

    # Under `jit`, `freeze` gives other arrays, since it stops their gradients.
    frozen = [] if transform is jax.jit else [lambda layer: layer.freeze("kernel")]
    for same in (lambda layer: layer, nn.Linear.eval, *frozen):
        with pytest.raises(ValueError, match=r"'a.0' and 'b.0' are the same Linear.*layer.copy"):
            transform(functools.partial(stepped, same))(model[0])
    after = transform(functools.partial(stepped, nn.Linear.copy))(model[0])
    assert (after["a"][0].bias.tolist(), after["b"][0].bias.tolist()) == ([0] * 4, [-2] * 4)


def test_one_meta_model_twice_is_refused(model):
    opt, meta = tm.Optimizer(optax.sgd(1.0, 0.5)), model[0].to("meta")
    with pytest.raises(ValueError, match="'0' and '1' are the same Linear"):
        opt.init([meta, meta])
    assert sorted(opt.init([meta, meta.copy()]).state[0].trace) == sorted(PATHS)


def test_two_models_may_share_a_frozen_layer_or_one_array(model):
    opt = tm.Optimizer(optax.sgd(1.0, 0.5))
    trained = {"a.0.kernel", "a.0.bias", "a.1.kernel", "a.1.bias"}
    assert opt.init(two_models(model[0], model[0].freeze())).state[0].trace.keys() == trained
    models = two_models(model[0], model[1].replace(bias=model[0].bias))
    assert models["a"][0].bias is models["b"][0].bias
    assert opt.init(models).state[0].trace.keys() == trained | {"b.0.kernel", "b.0.bias"}


Z = {"z": np.array([1 + 2j], "complex64")}


def size(weights):
    return (weights["z"].real ** 2 + weights["z"].imag ** 2).sum()


def test_a_complex_weight_descends():
    @jax.jit
    def step(weights, opt):
        value, grads = tm.value_and_grad(size)(weights)
        return opt.update(grads, weights, value=value, grad=grads, value_fn=size)[0], grads

    # The loss falls by 3/4 of what the slope promises, and by 7/8 on half of the step.
    search = optax.scale_by_backtracking_linesearch(2, slope_rtol=0.8, decrease_factor=0.5)
    tx = optax.chain(optax.sgd(0.25), search)
    after, grads = step(Z, tm.Optimizer(tx, conjugate=True).init(Z))
    assert (after["z"], grads["z"]) == (0.75 + 1.5j, 2 - 4j)  # the latter as from `jax.grad`


def test_complex_weights_need_to_be_told_who_conjugates():
    tx, raw = optax.sgd(0.25), {"z": 2 * Z["z"].conj()}
    message = r"complex weights \(z\).*conjugate=True.*conjugate=False"
    with pytest.raises(ValueError, match=message):
        tm.Optimizer(tx).init(Z)
    for_real = tm.Optimizer(tx).init({"z": Z["z"].real})
    for opt in (for_real, pickle.loads(cloudpickle.dumps(for_real))):
        with pytest.raises(ValueError, match=message):
            opt.update(raw, Z)
    for conjugate, grads in ((True, raw), (False, {"z": raw["z"].conj()})):
        assert tm.Optimizer(tx, conjugate=conjugate).init(Z).update(grads, Z)[0]["z"] == 0.5 + 1j


CONJ = optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))
CLIP, SGD = optax.clip_by_global_norm(9), optax.sgd(0.25)  # the norm has a `conj` too


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(CLIP, SGD),
        optax.chain(CONJ, SGD),
        optax.chain(CLIP, CONJ, SGD),
        optax.chain(SGD, CONJ),
        optax.chain(CONJ, optax.contrib.split_real_and_imaginary(SGD)),
        optax.chain(CONJ, optax.polyak_sgd()),
        optax.apply_if_finite(optax.chain(CONJ, SGD), 3),
        optax.MultiSteps(optax.chain(CONJ, SGD), 1, accumulator_dtype="complex64"),
    ],
)
def test_an_older_pickle_conjugates_once(tx):
    @jax.jit
    def step(opt, scale):
        value, grads = scale.value_and_grad(size)(Z)
        return scale.update(opt, grads, Z, value=value)[0]["z"]

    opt = pickle.loads(cloudpickle.dumps(tm.Optimizer(tx, conjugate=True).init(Z)))
    del opt._tx.conjugate, opt._tx.is_old_pickle
    assert step(opt, tm.LossScale()) == pytest.approx(0.5 + 1j)


@pytest.mark.parametrize("name", ["value_fn", "obj_fn"])
def test_a_function_for_optax_takes_the_model(model, name):
    def update(grads, state, params, **extra):
        return dict.fromkeys(params), extra[name](params | {"1.bias": params["1.bias"] + 1})

    opt = tm.Optimizer(optax.GradientTransformationExtraArgs(lambda _: 0.0, update)).init(model)

    def state_after(f, grads=model):
        return opt.update(grads, model, **{name: f})[1].state

    def of_dict(params):
        return params["1.bias"][0]

    assert state_after(lambda model: model[1].bias[0]) == 1
    with pytest.raises(KeyError, match=rf"`{name}` is called with the model.*state_dict"):
        state_after(of_dict)
    assert state_after(lambda model: of_dict(model.trainable_parameters().state_dict())) == 1
    with pytest.raises(TypeError, match=rf"`{name}` is called with the model.*tm.grad"):
        state_after(optax.tree.sum, model.state_dict())


def test_a_batch_of_gradients_is_only_for_a_transformation_that_takes_one(model):
    batch = {path: np.stack([weight] * 2) for path, weight in model.state_dict().items()}
    for tx in (optax.sgd(1.0), optax.adam(0.1)):
        with pytest.raises(ValueError, match=r"'0.kernel' has shape \(4, 4\).*g.mean\(0\)"):
            jax.eval_shape(tm.Optimizer(tx).init(model).update, batch, model)
    grads = jax.tree.map(lambda g: g.mean(0), batch)
    assert not tm.Optimizer(optax.sgd(1.0)).init(model).update(grads, model)[0][0].kernel.any()
    some = optax.stateless(lambda g, _: dict.fromkeys(g) | {"0.kernel": -g["0.kernel"].mean(0)})
    after, _ = tm.Optimizer(some).init(model).update(batch, model)
    assert_same(after.state_dict(), model.state_dict() | {"0.kernel": np.zeros((4, 4))})
    private = tm.Optimizer(optax.contrib.dpsgd(0.1, 1.0, 1.0, 0, momentum=0.9)).init(model)
    with pytest.raises(ValueError, match=r"for each example.*jax.vmap\(tm.grad"):
        jax.eval_shape(private.update, grads, model)


def test_lookahead_must_be_outermost(model):
    tx = optax.chain(optax.clip(0.1), optax.lookahead(optax.sgd(1.0), 1, 0.5))
    with pytest.raises(TypeError, match=r"optax.lookahead\(optax.chain"):
        jax.eval_shape(tm.Optimizer(tx).init(model).update, model, model)
    tx = optax.lookahead(optax.chain(optax.clip(0.1), optax.sgd(1.0)), 1, 0.5)
    after, _ = jax.jit(tm.Optimizer(tx).init({"z": 1.0}).update)({"z": 1.0}, {"z": 1.0})
    assert after["z"] == pytest.approx(0.95)


def lookahead():
    def init(params):
        return dict(params)

    return optax.GradientTransformation(init, lambda grads, state, _: (grads, state))


def test_a_lookahead_that_is_not_optaxs_gets_one_set_of_weights(model):
    assert_same(tm.Optimizer(lookahead()).init(model).state, model.state_dict())


def test_apply_updates_is_refused(model):
    opt = tm.Optimizer(optax.sgd(0.5)).init(model)
    for update in (opt.update, functools.partial(tm.LossScale().update, opt)):
        with pytest.raises(TypeError, match=r"no `apply_updates`.*jnp.subtract"):
            jax.eval_shape(functools.partial(update, apply_updates=False), model, model)
    new, _ = opt.update(model, model, apply_updates=True)
    updates = jax.tree.map(jnp.subtract, new.trainable_parameters(), model.trainable_parameters())
    assert_same(updates.state_dict(), {k: -0.5 * v for k, v in model.state_dict().items()})


def test_two_leaves_with_one_path_are_refused():
    opt, renamed = tm.Optimizer(optax.sgd(1.0)), {"a_b": X, "a": {"b": X}}
    with pytest.raises(ValueError, match=r"two leaves have the path 'a.b'.*Rename"):
        opt.init({"a.b": X, "a": {"b": X}})
    with pytest.raises(ValueError, match=r"two leaves have the path 'a.b'"):
        opt.init({"a.b": X}).update({"a.b": X, "a": {"b": X}}, {"a.b": X})
    after, _ = opt.init(renamed).update({"a_b": X, "a.b": -X}, renamed)
    np.testing.assert_array_equal([after["a_b"], after["a"]["b"]], [0 * X, 2 * X])


@pytest.mark.parametrize("how", ["eager", "jit", "scaled and sharded"])
def test_state_in_host_memory_stays_there(model, cpu_mesh, how):
    def update(model, opt):
        if "scaled" in how:
            return tm.LossScale().update(opt, model, model)[:2]
        return opt.update(model, model)

    start = np.asarray(model[0].kernel)
    model = model[0].copy().freeze("bias")
    model = model.shard(cpu_mesh, {"kernel": P("data")}) if "sharded" in how else model.to("cpu")
    opt = tm.Optimizer(optax.sgd(0.5, momentum=0.5)).init(model)
    opt = jax.device_put(opt, jax.memory.Space.Host)
    before = [leaf.sharding for leaf in jax.tree.leaves((model, opt))]
    update = update if how == "eager" else jax.jit(update, donate_argnums=(0, 1))
    model, opt = update(*update(model, opt))
    assert [leaf.sharding for leaf in jax.tree.leaves((model, opt))] == before
    assert [each.memory_kind for each in before] == ["device", "device", "pinned_host"]
    np.testing.assert_array_equal(opt.state[0].trace["kernel"], start)
    assert not np.any(model.kernel)


def test_one_layer_in_two_models_that_cast_it_is_refused():
    torso = nn.Linear(4, features_in=4).init(0)
    models = {name: nn.Sequential(torso, dtype="bfloat16") for name in "ab"}
    with pytest.raises(ValueError, match=r"'a\.0' and 'b\.0' are the same Linear"):
        tm.Optimizer(optax.sgd(0.1)).init(models)


def test_a_model_that_jax_vmap_batched_is_explained():
    model = nn.Sequential(nn.Linear(4), nn.Dropout(0.5)).init(0, X)
    opt = tm.Optimizer(optax.sgd(1.0)).init(model)

    def train(**options):
        def loss(model):
            y, model = jax.vmap(model.apply, **options)(X)
            return y.sum(), (y, model)

        grads, (y, after) = tm.grad(loss, has_aux=True)(model)
        return y, opt.update(grads, after)[0]

    with pytest.raises(ValueError, match=r"jax.vmap\(model.apply, out_axes=\(0, None\)\)") as error:
        train()
    assert "surgery" not in str(error.value)
    y, after = train(out_axes=(0, None))
    np.testing.assert_allclose(after[0].bias, -2 * (np.asarray(y) != 0).sum(0))
    with pytest.raises(ValueError, match=r"out_axes=\(0, None\).*ensemble.copy\(\)"):
        tm.moving_average(model, batched := jax.vmap(model.apply)(X)[1], 0.5)
    np.testing.assert_allclose(tm.moving_average(model, after, 0.5)[0].bias, after[0].bias / 2)
    assert tm.moving_average(batched.copy(), batched, 0.5)[0].bias.shape == (2, 4)


def test_an_ensemble_needs_both_init_and_the_step_mapped(model):
    ensemble, opt = jax.tree.map(lambda w: jnp.stack([w, w]), model), tm.Optimizer(optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"jax.vmap\(opt.init\)`, and map the step"):
        opt.init(model).update(ensemble, ensemble)
    with pytest.raises(ValueError, match=r"jax.vmap\(opt.init\)\(ensemble\)"):
        jax.vmap(step)(ensemble, opt.init(ensemble))
    after, _ = jax.vmap(step)(ensemble, jax.vmap(opt.init)(ensemble))
    np.testing.assert_allclose(after[0].bias[1], step(model, opt.init(model))[0][0].bias, 1e-5)
