"""Plans of cuDNN's attention, on a machine that need not have it."""

import jax
import jax.numpy as jnp
import pytest

import treemod as tm
from tests.summary.models import shape
from tests.tools.planning.models import AXIS_TYPES, SGD, mesh
from treemod import nn


def attention(implementation="cudnn", **settings):
    layer = nn.MultiHeadAttention(
        128, 4, causal=True, implementation=implementation, features_in=128, **settings
    )
    return layer.setup_mixed_precision(True)


def tokens(length, batch=2):
    return shape(batch, length, 128, dtype="bfloat16")


def test_the_scores_are_never_held():
    plan = tm.plan(attention(), tokens(4096), SGD, memory="100MB")
    # The queries, keys, values and output, and a float32 for each query and head.
    saved = 4 * (2 * 2 * 4096 * 128) + 4 * 2 * 4096 * 4
    assert saved <= plan.activations < 1.5 * saved  # the scores would take 30 times as much
    assert plan.fits is True and plan.unknown == ()


@pytest.mark.parametrize("settings", [{}, {"num_kv_heads": 2}])
def test_the_forward_flops_are_those_of_attention(settings):
    fused, plain = (tm.plan(attention(each, **settings), tokens(64)) for each in ("cudnn", None))
    assert fused.flops == plain.flops


def test_a_summary_that_follows_a_plan_is_not_of_the_stand_in():
    layer = attention()
    before = layer.tabulate(tokens(64), flops=True)
    tm.plan(layer, tokens(64))
    assert layer.tabulate(tokens(64), flops=True) == before


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_device_holds_its_share_of_the_batch(axis_type):
    model = attention().shard(mesh(axis_type, data=8), {})
    split, alone = tm.plan(model, tokens(4096, 16), SGD), tm.plan(attention(), tokens(4096), SGD)
    assert split.peak == pytest.approx(alone.peak, rel=0.1)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_the_workspace_is_unknown_if_jax_asks_for_the_gradient_of_a_bias(name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo

    def loss(model, x):
        pairs = jnp.ones((2, 1, 1, 70), bool if name == "mask" else "bfloat16")
        return model(x, **{name: pairs}).astype("float32").sum()

    layer = attention().to("meta").init(0)
    plan = tm.plan(layer, tokens(70), SGD, loss, memory="1GB")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91300)
    traced = jax.jit(tm.grad(loss)).trace(attention().init(0), tokens(70))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (backward,) = (line for line in lines if "__cudnn" in line and "Backward" in line)
    has_gradient = "70x70" in backward.split("->")[-1]
    assert (bool(plan.unknown), plan.fits) == (has_gradient, None if has_gradient else True)
