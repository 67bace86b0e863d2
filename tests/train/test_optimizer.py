"""`Optimizer`, against plain Optax."""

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
