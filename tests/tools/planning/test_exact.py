"""Weights, gradients, optimizer state and FLOPs against values worked by hand."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.summary.models import shape
from tests.tools.planning.models import (
    ADAM,
    AXIS_TYPES,
    SGD,
    Block,
    X,
    by_path,
    exact,
    linear,
    mesh,
    pair,
    squares,
)
from treemod import nn

FIRST, SECOND = 4 * (64 * 128 + 128), 4 * (128 * 32 + 32)  # bytes
WHOLE, COUNT = FIRST + SECOND, 4  # Adam also counts its steps
IN_FIRST, IN_SECOND = 2 * 8 * 64 * 128, 2 * 8 * 128 * 32  # FLOPs of one product
STEP = 2 * IN_FIRST + 3 * IN_SECOND  # the input needs no gradient
HALF_BLOCK = 2 * 8 * 64 * 256


def flops(row):
    return row.forward_flops, row.backward_flops, row.recomputed_flops


@pytest.mark.parametrize(
    "model", [pair, lambda: pair().to("meta").init(0, X), lambda: pair().init(0, X)]
)
def test_uninitialized_meta_and_real_models_agree(model):
    plan = tm.plan(model(), np.ones((8, 64)), ADAM)
    assert (*exact(plan), plan.flops) == (WHOLE, WHOLE, 2 * WHOLE + COUNT, STEP)
    rows = by_path(plan)
    assert list(rows) == ["*", "first", "second", "(loss)", "(optimizer)"]
    assert exact(rows["first"]) == (FIRST, FIRST, 2 * FIRST)
    assert exact(rows["(optimizer)"]) == (0, 0, COUNT)
    assert flops(rows["first"]) == (IN_FIRST, IN_FIRST, 0)
    assert flops(rows["second"]) == (IN_SECOND, 2 * IN_SECOND, 0)


def test_frozen_layers():
    plan = tm.plan(pair().freeze("first"), X, ADAM)
    assert exact(plan) == (WHOLE, SECOND, 2 * SECOND + COUNT)
    assert plan.flops == IN_FIRST + 2 * IN_SECOND
    assert tm.plan(pair().freeze("second"), X, ADAM).flops == 2 * IN_FIRST + 2 * IN_SECOND


def test_lora():
    model = pair().to("meta").init(0, X).freeze().at["second"].apply(lambda x: nn.LoRA(x, 2))
    plan, adapter = tm.plan(model, X, ADAM), 4 * (128 * 2 + 2 * 32)
    assert exact(plan) == (WHOLE + adapter, adapter, 2 * adapter + COUNT)
    assert plan.flops == IN_FIRST + IN_SECOND + 2 * (2 * 8 * 128 * 2) + 3 * (2 * 8 * 2 * 32)


def test_a_tied_weight_is_held_once_and_works_twice():
    model = nn.Tied(nn.Sequential(linear(64), linear(64)), {"1.kernel": "0.kernel"})
    plan, size = tm.plan(model, X, ADAM), 4 * 64 * 64
    assert (*exact(plan), plan.flops) == (size, size, 2 * size + COUNT, 5 * 2 * 8 * 64 * 64)
    assert exact(by_path(plan)["module.1"]) == (0, 0, 0)


@pytest.mark.parametrize("unstack", [None, False, True])
def test_scan(unstack):
    plan = tm.plan(nn.Scan(Block(), 3), X, tm.Optimizer(ADAM, unstack=unstack))
    half = 3 * 4 * 64 * 256
    assert exact(plan) == (2 * half, 2 * half, 4 * half + COUNT)
    assert exact(by_path(plan)["block.up"]) == (half, half, 2 * half)
    assert plan.flops == 3 * 6 * HALF_BLOCK  # each step of a loop does the same


def test_a_scan_has_the_state_of_its_layers():
    plan = tm.plan(nn.Scan(Block(), 3), X, optax.novograd(0.1))
    assert by_path(plan)["block.up"].optimizer_state == 3 * 4 * (64 * 256 + 1)  # and a norm each


@pytest.mark.parametrize("scan", [False, True])
def test_remat_recomputes_all_but_its_last_product(scan):
    block = nn.Scan(nn.Remat(Block()), 3) if scan else nn.Remat(Block())
    plan = tm.plan(nn.Sequential(linear(64), block), X, SGD, squares)
    up, down = (row for row in plan.rows if row.path.endswith(("up", "down")))
    work = HALF_BLOCK * (3 if scan else 1)
    assert (flops(up), flops(down)) == ((work, 2 * work, work), (work, 2 * work, 0))
    assert plan.flops == 7 * work + 2 * 2 * 8 * 64 * 64


def test_mixed_precision_keeps_float32_and_a_cast_does_not():
    plan = tm.plan(pair().setup_mixed_precision(True), X, ADAM)
    assert (*exact(plan), plan.flops) == (WHOLE, WHOLE, 2 * WHOLE + COUNT, STEP)
    half = WHOLE // 2
    cheap = tm.Optimizer(ADAM, allow_low_precision=True)
    for dtype, moments in (("bf16", 2 * half), ("float16", 2 * WHOLE)):
        plan = tm.plan(pair().to(dtype), X, ADAM)
        assert exact(plan) == (half, half, 3 * WHOLE + COUNT)  # two moments and the remainder
        assert by_path(plan)["first"].optimizer_state == 3 * FIRST
        assert exact(tm.plan(pair().to(dtype), X, cheap)) == (half, half, moments + COUNT)


def test_adafactor():
    """A matrix has a row, a column and one unused number; a vector is whole, with two unused."""
    plan = tm.plan(nn.Linear(256), shape(8, 512), optax.adafactor(1e-3))
    assert plan.optimizer_state == 4 * (512 + 256 + 1) + 4 * (256 + 2) + COUNT


def test_a_convolution_and_its_statistics():
    model = nn.Sequential(nn.Conv(4, (3, 3)), nn.BatchNorm(), nn.Conv(8, (3, 3), strides=2))
    plan = tm.plan(model, shape(2, 8, 8, 3), SGD)
    trained = 4 * (9 * 3 * 4 + 4 + 2 * 4 + 9 * 4 * 8 + 8)
    assert exact(plan) == (trained + 4 * 2 * 4, trained, 0)
    assert plan.flops == 2 * (2 * 2 * 64 * 9 * 3 * 4) + 3 * (2 * 2 * 16 * 9 * 4 * 8)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_fsdp_on_256_devices(axis_type):
    model = nn.Linear(512).shard(mesh(axis_type, data=256))
    plan, held = tm.plan(model, shape(256, 1024), ADAM), 4 * (1024 * 512 // 256 + 512)
    assert (*exact(plan), plan.flops) == (held, held, 2 * held + COUNT, 2 * 2 * 256 * 1024 * 512)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_tensor_parallelism(axis_type):
    rules = {"first.kernel": P(None, "model"), "second.kernel": P("model")}
    plan = tm.plan(pair().shard(mesh(axis_type, data=4, model=8), rules), X, ADAM)
    held = 4 * (64 * 128 // 8 + 128 + 128 * 32 // 8 + 32)
    assert (*exact(plan), plan.flops) == (held, held, 2 * held + COUNT, STEP)
    assert "a batch of 8, 2 for each device" in str(plan)


def test_a_real_mesh_gives_the_plan_of_its_axes():
    real = jax.make_mesh((4,), ("data",))
    x = jax.device_put(np.ones((8, 64), "float32"), jax.NamedSharding(real, P("data")))
    with jax.set_mesh(real):
        plan = tm.plan(pair().shard(real).init(0, x), x, ADAM)
    assert str(plan) == str(tm.plan(pair().shard(mesh(data=4)), X, ADAM))


def test_a_mesh_that_is_set_gives_way_to_the_model_s():
    model = pair().shard(mesh(data=8))
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        plan = tm.plan(model, X, ADAM)
    assert str(plan) == str(tm.plan(model, X, ADAM))


def test_another_method_may_return_anything():
    plan = tm.plan(pair(), X, call_method=lambda model, x: model.first(x).argmax(-1))
    assert plan.flops == by_path(plan)["first"].forward_flops == IN_FIRST


def test_optimizers_that_need_the_loss():
    """L-BFGS keeps two vectors for each of 3 steps, and its line search is a `while_loop`."""
    plan = tm.plan(pair(), X, optax.lbfgs(memory_size=3), squares)
    assert 6 * WHOLE < plan.optimizer_state < 10 * WHOLE and plan.flops is None
    assert tm.plan(pair(), X, optax.chain(SGD, optax.contrib.reduce_on_plateau())).flops == STEP


def test_optimizers_that_need_the_loss_or_its_gradient_as_a_function():
    assert tm.plan(pair(), X, optax.contrib.sophia(0.01), squares).flops > 2 * STEP
    sam = optax.contrib.sam(SGD, SGD, opaque_mode=True)
    assert tm.plan(pair(), X, sam, squares).flops == 2 * STEP


@pytest.mark.parametrize("layer", [nn.Conv, nn.ConvTranspose])
@pytest.mark.parametrize(("size", "stride"), [(2, 2), (3, 1), (4, 2)])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_each_gradient_of_a_convolution_costs_what_it_does(layer, size, stride, padding):
    model = nn.Sequential(nn.Conv(4, (1, 1)), layer(6, (size,) * 2, stride, padding=padding))
    row = by_path(tm.plan(model, shape(2, 8, 8, 4), SGD))["1"]
    assert row.backward_flops == 2 * row.forward_flops


def test_inference_counts_the_cache():
    attention = nn.MultiHeadAttention(64, 4, causal=True, use_bias=False, device="meta")
    model = attention.init(0, shape(2, 1, 64)).with_cache(2, 100)
    plan = tm.plan(model, shape(2, 1, 64))
    cache = 2 * 4 * 2 * 100 * 64 + 2 * 100 * 4 + 4  # keys and values, padding, the index
    assert (*exact(plan), plan.activations) == (4 * 4 * 64 * 64 + cache, 0, 0, 0)
    assert plan.flops == 4 * (2 * 2 * 64 * 64) + 2 * (2 * 2 * 100 * 64)
    assert "weights and caches" in str(plan)


def test_the_loss_and_the_optimizer_have_their_own_work():
    def loss(model, x, *, target):
        return (model(x) @ target).sum(), {"note": "text", "size": x.size}

    def update(grads, state, params=None):
        return {path: g @ g.T @ g for path, g in grads.items()}, state

    tx = optax.GradientTransformation(lambda params: (), update)
    plan = tm.plan(linear(32), tm.Inputs(X, target=shape(32, 5)), tx, loss)
    rows = by_path(plan)
    assert flops(rows["(loss)"]) == (2 * 8 * 32 * 5, 2 * 8 * 32 * 5, 0)
    assert flops(rows["(optimizer)"]) == (2 * 2 * 64 * 64 * 32, 0, 0)
    assert sum(sum(flops(row)) for row in plan.rows) == plan.flops


def test_a_gradient_that_the_loss_takes_is_forward_work():
    def loss(model, x):
        return (jax.grad(lambda x: model(x).sum())(x) ** 2).sum()

    work = 2 * 8 * 64 * 32  # the output itself is never needed
    assert flops(tm.plan(linear(32), X, SGD, loss).rows[0]) == (work, work, 0)


def test_records_add_up_and_name_their_estimates():
    plan = tm.plan(nn.Sequential(Block(), nn.Scan(Block(), 2)), X, ADAM)
    records = json.loads(json.dumps(plan.to_records()))
    for key in ("weights", "gradients", "optimizer_state", "activations"):
        assert sum(record[key] for record in records) == getattr(plan, key) > 0
    assert all(record["estimated"] == ["activations"] for record in records)


def test_nothing_is_allocated_or_compiled(caplog):
    before = len(jax.live_arrays())
    model = nn.Sequential(nn.Linear(10**6), nn.BatchNorm(), nn.Dropout(0.1), nn.Linear(10**6))
    with jax.log_compiles():
        plan = tm.plan(model, shape(4, 10**6), ADAM, squares)
    assert plan.weights > 8e12
    assert len(jax.live_arrays()) <= before
    assert "Compiling" not in caplog.text


def test_it_keeps_no_array_alive():
    model, x = pair().init(0, X), jnp.ones((8, 64))
    opt = tm.Optimizer(ADAM).init(model)
    ids = {id(leaf) for leaf in jax.tree.leaves((model, opt, x))}
    plan = tm.plan(model, x, opt)
    del model, opt, x
    assert ids.isdisjoint(map(id, jax.live_arrays()))
    assert plan.weights == WHOLE
