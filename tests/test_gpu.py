"""On a real NVIDIA GPU, against the CPU, NumPy and plain JAX."""

import functools
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.nn.reference import data
from tests.nn.test_sixteen_bits import error
from tests.trees import assert_close, full_text, values
from treemod import nn
from treemod.testing import assert_on_device, mock_devices

if jax.default_backend() != "gpu":
    pytest.skip("needs an NVIDIA GPU, and JAX_PLATFORMS=cuda", allow_module_level=True)

GPU, CPU = jax.devices("cuda")[0], jax.devices("cpu")[0]
IS_AMPERE = float(GPU.compute_capability) >= 8
needs_ampere = pytest.mark.skipif(not IS_AMPERE, reason="needs compute capability 8.0")

IMAGES, LABELS = data(32, 8, 8, 3), np.arange(32) % 10


def cnn(**options):
    layers = nn.Conv(16, (3, 3), use_bias=False), nn.BatchNorm(), jnp.tanh, nn.AvgPool((2, 2), 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.1), nn.Linear(10), **options)


@pytest.fixture(scope="module")
def on_cpu():
    with jax.default_device(CPU):
        return cnn(device="cpu").init(0, IMAGES)


def assert_same_bits(model, expected):
    np.testing.assert_equal(*(jax.tree.map(values, m.state_dict()) for m in (model, expected)))


# Placement


@pytest.mark.parametrize("name", ["cuda", "gpu", "cuda:0", GPU], ids=str)
def test_to_the_gpu_and_back(on_cpu, name):
    moved = on_cpu.to(name)
    assert moved.device == GPU and all(x.devices() == {GPU} for x in jax.tree.leaves(moved))
    y = moved.eval()(IMAGES)
    assert y.device == GPU
    assert_close(y, on_cpu.eval()(IMAGES))
    assert_on_device(moved.to("cpu"), CPU)
    assert_same_bits(moved.to("cpu"), on_cpu)


def test_an_absent_device_lists_the_gpu(on_cpu):
    for name in ("cuda:99", "rocm", "tpu"):
        with pytest.raises(ValueError, match=r"Present: cuda:0, .*cpu:0"):
            on_cpu.to(name)


def test_an_input_on_the_other_device_is_named(on_cpu):
    for here, there in [("cuda:0", "cpu:0"), ("cpu:0", "cuda:0")]:
        model, x = on_cpu.eval().to(here), tm.safe_to(IMAGES, there)
        with pytest.raises(ValueError) as raised:
            model(x)
        assert f"It is on {here}, but an input is on {there}" in full_text(raised)
        assert_on_device(model(tm.safe_to(x, model.device)), here)


def test_a_mocked_gpu_is_told_from_the_real_one(on_cpu):
    message = "is on cuda:0, but was called with an input on the real cuda:0"
    with mock_devices("cuda"), pytest.raises(ValueError, match=message):
        on_cpu.eval().to("cuda")(jnp.asarray(IMAGES))


def test_a_seed_gives_the_weights_that_it_gives_on_a_cpu(on_cpu):
    for model in (cnn().init(0, IMAGES), cnn(device="cuda").init(0, IMAGES)):
        assert_on_device(model, GPU)
        assert_close(model, on_cpu, 1e-6)
    assert_on_device(cnn(device="cpu").init(0, IMAGES), CPU)


def test_a_kernel_too_large_for_the_host_is_drawn_the_same():
    layer = nn.Linear(2049, features_in=2048)
    with jax.default_device(CPU):
        expected = layer.to("cpu").init(0)
    assert_close(layer.init(0), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_checkpoints_pass_between_the_devices(on_cpu, tmp_path, dtype):
    on_cpu = on_cpu.to(dtype)
    meta = on_cpu.to("meta")
    for source, target in [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")]:
        tm.save(on_cpu.to(source), path := tmp_path / f"{source}_{target}")
        for loaded in (tm.load(meta, path, device=target), tm.load(on_cpu.to(target), path)):
            assert_on_device(loaded, target)
            assert_same_bits(loaded, on_cpu)


def test_a_pickle_goes_back_to_its_device(on_cpu):
    for device in (GPU, CPU):
        opened = pickle.loads(pickle.dumps(on_cpu.to(device)))
        assert_on_device(opened, device)
        assert_same_bits(opened, on_cpu)


def test_a_pickle_from_the_gpu_opens_without_one(on_cpu):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[0].kernel.tolist())"
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=pickle.dumps(on_cpu[:2].to("cuda")),
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
    )
    assert b"pickled on gpu:0, which is absent" in done.stderr
    assert done.stdout.decode().strip() == str(on_cpu[0].kernel.tolist())


# Training


def loss(model, x=IMAGES, labels=LABELS):
    logits, model = model.apply(x)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)
    return losses.mean(), model


@jax.jit
def step(model, opt, scale):
    (_, model), grads = scale.value_and_grad(loss, has_aux=True)(model)
    return scale.update(opt, grads, model)


def trained(model, scale=2.0**10):
    """The change that three steps make to each kernel, and the `LossScale` after them."""
    opt = tm.Optimizer(optax.sgd(0.05, momentum=0.9)).init(model)
    state = model, opt, tm.LossScale(scale, device=model.device)
    for _ in range(3):
        state = step(*state)
    assert_on_device(state, model.device)
    return [state[0][i].kernel - model[i].kernel for i in (0, -1)], state[2]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float32", 1e-4), ("float16", 3e-3), pytest.param("bfloat16", 2e-2, marks=needs_ampere)],
)
def test_training_follows_float32_on_the_cpu(on_cpu, dtype, tolerance):
    model = on_cpu.to("cuda").setup_mixed_precision(dtype != "float32", dtype)
    assert model.eval()(IMAGES).dtype == dtype
    changes, scale = trained(model)
    assert scale.skipped == 0
    assert max(map(error, changes, trained(on_cpu)[0])) < tolerance


def test_steps_that_overflow_float16_are_skipped(on_cpu):
    changes, scale = trained(on_cpu.to("cuda").setup_mixed_precision(True, "float16"), 2.0**40)
    assert (scale.skipped, scale.scale) == (3, 2.0**37)
    assert not any(change.any() for change in changes)


def test_bfloat16_is_available_from_ampere_on(on_cpu):
    assert on_cpu.to("cuda").autocast_available == IS_AMPERE


@needs_ampere
def test_float32_is_multiplied_in_tf32_unless_a_layer_asks_for_more():
    x = data(256, 512)

    def rounding(**options):
        layer = nn.Linear(512, **options).init(0, x)
        with jax.default_matmul_precision(None):
            return error(layer(x), x.astype("float64") @ np.asarray(layer.kernel))

    assert rounding(precision="highest") < 1e-6 and 1e-5 < rounding() < 1e-3


# Attention


def keys_shown(length, *rows):
    """A padding mask that shows each example the keys in its range."""
    return np.stack([np.isin(np.arange(length), row) for row in rows])[:, None, None]


LEFT_PADDED = keys_shown(64, range(64), range(23, 64))
RIGHT_PADDED = keys_shown(64, range(64), range(41))
CAUSAL = {"causal": True}
ATTENTION = {  # the length, the layer's settings and the call's arguments
    "plain": (64, {}, {}),
    "causal and rotary": (64, CAUSAL | {"rotary": True, "scale": 0.2}, {}),
    "an odd length": (37, {}, {}),
    "an odd length, causal": (37, CAUSAL, {}),
    "one token": (1, CAUSAL, {}),
    "grouped heads": (64, CAUSAL | {"num_kv_heads": 2}, {}),
    "a window": (64, CAUSAL | {"window": 9}, {}),
    "a window on both sides": (37, {"window": 9}, {}),
    "padding": (64, {}, {"mask": RIGHT_PADDED}),
    "padding on the left": (64, CAUSAL, {"mask": LEFT_PADDED}),
    "an example that is all padding": (64, {}, {"mask": keys_shown(64, range(64), [])}),
    "a bias that all share": (64, {}, {"bias": data(1, 1, 64, 64)}),
    "a bias for each head": (37, CAUSAL, {"bias": data(1, 4, 37, 37)}),
    "a bias for each example": (64, {}, {"bias": data(2, 1, 1, 64)}),
    "a bias and padding": (64, CAUSAL, {"bias": data(1, 4, 64, 64), "mask": LEFT_PADDED}),
    "a bias that hides": (64, CAUSAL, {"bias": np.where(LEFT_PADDED, 0, -np.inf)}),
    "cross-attention": (37, {}, {"inputs_k": data(2, 64, 128, seed=3), "mask": RIGHT_PADDED}),
}


def attention(**settings):
    return nn.MultiHeadAttention(128, 4, features_in=128, use_bias=False, **settings)


@jax.jit
def with_gradients(layer, x, options):
    """The output, and the gradients of the input, of all the weights, and of any bias."""

    def total(layer, x, bias):
        y = layer(x, **options | {"bias": bias}).astype("float32")
        return (y * data(*y.shape, seed=1)).sum(), y

    (weights, *rest), y = jax.grad(total, (0, 1, 2), has_aux=True)(layer, x, options.get("bias"))
    return jax.tree.leaves([y, jnp.concat([w.ravel() for w in jax.tree.leaves(weights)]), rest])


@needs_ampere
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3)])
@pytest.mark.parametrize("case", ATTENTION)
def test_cudnn_gives_the_outputs_and_gradients_of_float32(case, dtype, tolerance):
    length, settings, options = ATTENTION[case]
    exact, x = attention(**settings).init(0), data(2, length, 128)
    fused = exact.replace(implementation="cudnn").setup_mixed_precision(True, dtype)
    assert "__cudnn$fmha" in with_gradients.lower(fused, x, options).as_text()
    results = with_gradients(fused, x, options), with_gradients(exact.to("cpu"), x, options)
    errors = list(map(error, *results))
    assert all(each < tolerance for each in errors), errors


@pytest.mark.parametrize(
    ("implementation", "tolerance"), [(None, 1e-5), pytest.param("cudnn", 3e-2, marks=needs_ampere)]
)
@pytest.mark.parametrize("settings", [{}, {"window": 4, "num_kv_heads": 2}], ids=str)
def test_decoding_in_a_scan_gives_each_row_what_it_gets_alone(implementation, tolerance, settings):
    def stack(**more):
        return nn.Scan(attention(causal=True, rotary=True, **settings, **more), 3).init(0)

    x, prompt, padding = data(2, 12, 128), 7, 3
    model = stack(implementation=implementation).setup_mixed_precision(implementation == "cudnn")
    model = model.at[nn.MultiHeadAttention].apply(lambda layer: layer.with_cache(2, 15))
    decode = jax.jit(lambda model, x, mask: model.apply(x, mask=mask), donate_argnums=0)
    mask = keys_shown(prompt, range(prompt), range(padding, prompt))
    outputs = []
    for tokens in np.split(x, range(prompt, 12), axis=1):
        y, model = decode(model, tokens, None if outputs else mask)
        outputs.append(y)
    y, whole = np.concatenate(outputs, axis=1), stack(device="cpu")
    assert error(y[0], whole(x[0])) < tolerance
    assert error(y[1, padding:], whole(x[1, padding:])) < tolerance


# Summaries and plans


def test_stats_are_those_of_the_cpu(on_cpu):
    def stats(model):
        return [row.calls[0].stats for row in model.tabulate(IMAGES, stats=True).rows]

    assert_close(stats(on_cpu.to("cuda")), stats(on_cpu))
    broken = on_cpu.to("cuda").at["0.kernel"].apply(lambda kernel: kernel * np.nan)
    assert "First NaN: made by Conv at 0" in broken.tabulate(IMAGES, stats=True)


def test_a_plan_is_near_what_xla_sets_aside_on_the_gpu():
    model, tx = nn.MLP([1024] * 4 + [10], jnp.tanh), optax.adamw(1e-3)
    batch = jax.ShapeDtypeStruct((8192, 784), "float32"), jax.ShapeDtypeStruct((8192,), "int32")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def by_hand(weights, state, *batch):
        grads = jax.grad(lambda weights: loss(weights, *batch)[0])(weights)
        updates, state = tx.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    weights = model.init(0, batch[0])
    sizes = by_hand.lower(weights, tx.init(weights), *batch).compile().memory_analysis()
    needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    plan = tm.plan(model, batch, tx, loss)
    assert plan.compiled() == (pytest.approx(needed, rel=0.05), "cuda")
    assert plan.peak == pytest.approx(needed, rel=0.2)


@pytest.mark.skipif(jax.device_count() >= 4, reason="needs fewer than four GPUs")
def test_a_plan_for_more_gpus_than_there_are_compiles_for_the_cpu_as_advised():
    model = nn.Linear(8).shard(jax.sharding.AbstractMesh((4,), ("data",)))
    plan = tm.plan(model, jax.ShapeDtypeStruct((8, 8), "float32"))
    with pytest.raises(ValueError, match=r'fake_devices\(4\).*jax.default_device\("cpu"\)'):
        plan.compiled()
    with jax.default_device("cpu"):
        assert plan.compiled().backend == "cpu"
