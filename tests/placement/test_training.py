"""A jitted training step gives the same losses wherever the model is, and compiles once."""

import contextlib
import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.compiling import compilations
from treemod import nn

IDS = np.random.default_rng(0).integers(0, 32, (8, 4), np.int32)


class Net(tm.Module):
    """Every layer that has a product, a lookup, a statistic or a key."""

    def __post_init__(self):
        self.embed = nn.Embed(32, 32)
        self.conv = nn.Conv(32, (2,), use_bias=False)
        self.norm = nn.BatchNorm()
        self.drop = nn.Dropout(0.25)
        self.attention = nn.MultiHeadAttention(32, 4, causal=True, use_bias=False)
        self.stack = nn.Scan(nn.Linear(32), 2)

    def __call__(self, ids):
        x = self.drop(self.norm(self.conv(self.embed(ids))))
        return self.embed.attend(self.stack(self.attention(x)))


TENSOR_PARALLEL = {
    "embed.embedding": P("model"),
    "conv.kernel": P(None, None, "model"),
    "norm.scale": P("model"),
    "attention.out.kernel": P("model"),
    "attention.*.kernel": P(None, "model"),
    "stack.block.kernel": P(None, "model"),
}


def train(model, ids):
    """Ten losses. Checks on the way that nothing changes its sharding or compiles again."""
    opt = tm.Optimizer(optax.sgd(optax.linear_schedule(0.1, 0.05, 10), momentum=0.9)).init(model)

    @jax.jit
    def step(model, opt, ids):
        def loss(model):
            logits, model = model.apply(ids)
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(ids, 32)).sum(-1).mean(), model

        (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
        return *opt.update(grads, model), value

    def shardings():
        return {path: x.sharding for path, x in (model.state_dict() | opt.state_dict()).items()}

    before, losses = shardings(), []
    for path, sharding in before.items():
        if path.startswith("state.0.trace."):
            assert sharding == before[path.removeprefix("state.0.trace.")]
    with compilations() as compiled:
        for _ in range(10):
            model, opt, value = step(model, opt, ids)
            losses.append(float(value))
    assert shardings() == before
    assert len(compiled) == 1
    return losses


@functools.cache
def reference():
    model = Net(device="cpu:1").init(0, IDS)
    return model, train(model, IDS)


def test_a_model_committed_to_one_device_learns_and_compiles_once():
    _, losses = reference()
    assert losses[-1] < losses[0] / 2


AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.mark.parametrize(
    ("axis_types", "rules", "set_mesh"),
    [
        pytest.param((AUTO, AUTO), None, True, id="auto-fsdp-set"),
        pytest.param((AUTO, AUTO), TENSOR_PARALLEL, False, id="auto-rules"),
        pytest.param((EXPLICIT, EXPLICIT), None, False, id="explicit-fsdp"),
        pytest.param((EXPLICIT, EXPLICIT), TENSOR_PARALLEL, True, id="explicit-rules-set"),
    ],
)
@pytest.mark.slow
def test_four_devices_match_one(axis_types, rules, set_mesh):
    single, expected = reference()
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=axis_types)
    with jax.set_mesh(mesh) if set_mesh else contextlib.nullcontext():
        # A sharded `init` compiles anew for each mesh, so one case stands for all.
        born_split = axis_types == (EXPLICIT, EXPLICIT) and rules is None
        model = Net().shard(mesh).init(0, IDS) if born_split else single.shard(mesh, rules)
        losses = train(model, jax.device_put(IDS, NamedSharding(mesh, P("data"))))
    np.testing.assert_allclose(losses, expected, atol=1e-5, rtol=0)
    ours, theirs = (m.parameters().state_dict() for m in (model, single))
    for path, weight in ours.items():
        np.testing.assert_array_equal(weight, theirs[path], err_msg=path)
    held = sum(x.addressable_shards[0].data.nbytes for x in ours.values())
    share = held / sum(x.nbytes for x in ours.values())
    assert share == pytest.approx(0.5 if rules else 0.25, abs=0.015)


def test_a_mesh_with_both_types_of_axis_keeps_its_shardings():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(EXPLICIT, AUTO))
    model = nn.Sequential(nn.Embed(32, 32), nn.Linear(32))
    model = model.shard(mesh, {"0.embedding": P("data"), "1.kernel": P("model")}).init(0, IDS)
    losses = train(model, jax.device_put(IDS, NamedSharding(mesh, P("data"))))
    assert losses[-1] < losses[0]
