"""Attention with cuDNN, without a GPU: JAX checks and lowers it, and a stand-in gives numbers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import treemod as tm
from tests.nn.reference import data, randomized
from tests.nn.test_sixteen_bits import error
from treemod.nn import MultiHeadAttention

X = data(2, 5, 16)
SHOWN = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]], bool)[:, None, None, :]
MESH = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
CALLS = {
    "plain": {},
    "padding": {"mask": SHOWN},
    "a float32 bias for each head": {"bias": data(1, 2, 1, 5)},
    "a mask and a bias that hides": {"mask": SHOWN, "bias": np.where(np.eye(5, k=-1), -np.inf, 1)},
}


@functools.cache
def attention(implementation="cudnn", causal=True, window=None):
    layer = MultiHeadAttention(16, 2, causal=causal, window=window, implementation=implementation)
    return randomized(layer, X).setup_mixed_precision()


def with_gradients(layer, x, options):
    def loss(layer):
        y = layer.apply(x, **options)[0]
        return (y * data(*y.shape, seed=1)).sum(), y

    grads, y = tm.grad(loss, has_aux=True)(layer)
    return y, grads.query.kernel, grads.key.kernel, grads.value.kernel


@pytest.fixture
def lowered(monkeypatch):
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91300)

    def lower(f, *args):
        return jax.jit(f).trace(*args).lower(lowering_platforms=("cuda",)).as_text()

    yield lower
    jax.clear_caches()


@pytest.fixture
def stand_in(monkeypatch):
    """What the kernel computes: JAX adds the mask to the bias, and the kernel adds that."""

    def kernel(query, key, value, bias, mask, *, implementation, **options):
        bias = fused_attention_stablehlo.combine_bias_and_mask(bias, mask, query.dtype)
        wide = [x if x is None else x.astype(np.float32) for x in (query, key, value, bias)]
        y, totals = real(*wide, return_residual=True, **options)
        # With a hugely negative logsumexp, the kernel's gradients can be NaN.
        return (y * jnp.where(totals < -1e3, np.nan, 1)[..., None]).astype(query.dtype)

    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    yield
    jax.clear_caches()


@pytest.mark.slow
def test_training_lowers_to_the_causal_kernel(lowered):
    for options in CALLS.values():
        text = lowered(with_gradients, attention(), X, options)
        kernels = re.findall(r"__cudnn\$fmha\w+", text)
        assert [name.endswith("Backward") for name in kernels] == [False, True]
        assert re.findall(r"mask_type\\22: \\22(\w+)", text) == ["CAUSAL"] * 2
    assert "NO_MASK" in lowered(with_gradients, attention(causal=False), X, {})
    assert "__cudnn" in lowered(lambda m: m.apply(X[:, :1])[0], attention().with_cache(2, 7))


def test_on_explicit_axes_the_kernel_gets_one_part_and_the_output_stays_split(lowered):
    layer = attention().shard(
        MESH, {("query.kernel", "key.kernel", "value.kernel"): jax.P(None, "model")}
    )
    x = jax.device_put(X, jax.NamedSharding(MESH, jax.P("data")))
    text = lowered(with_gradients, layer, x, {"mask": SHOWN})
    call = next(line for line in text.splitlines() if "__cudnn" in line)
    assert call.split(" : (")[-1].startswith("tensor<1x6x1x8xbf16>")
    assert jax.eval_shape(layer, x).sharding.spec[0] == "data"


@pytest.mark.slow
def test_the_kernel_is_given_what_makes_the_same_numbers(stand_in):
    def close(fused, options, x=X):
        exact = attention(None, fused.causal, fused.window).setup_mixed_precision(False)
        assert max(map(error, run(fused, x, options), run(exact, X, options))) < 0.03

    run, options = jax.jit(with_gradients), CALLS["a mask and a bias that hides"]
    close(attention(), {})
    close(attention(causal=False), {})
    close(attention(window=2), {"mask": SHOWN})
    close(attention().setup_mixed_precision(True, "float16"), options)
    x = jax.device_put(X, jax.NamedSharding(MESH, jax.P("data")))
    close(attention().shard(MESH), options, x)

    dirty = np.where(SHOWN[:, 0, 0, :, None], X, np.nan)
    step = jax.jit(lambda layer: layer.with_cache(2, 5).apply(dirty, mask=SHOWN)[0][1, 1:4])
    assert error(step(attention()), attention(None)(X[1, 1:4])) < 0.03


def test_a_causal_window_is_the_kernels_own(lowered):
    text = lowered(with_gradients, attention(window=3), X, {})
    assert re.findall(r"sliding_window_length\\22: (\d+)", text) == ["3"] * 2
    assert "6x6" not in "".join(line for line in text.splitlines() if "__cudnn" in line)


def test_a_query_that_a_low_bias_hides_from_every_key_has_finite_gradients(stand_in):
    results = jax.jit(with_gradients)(attention(), X, {"bias": np.where(SHOWN, 0, -1e9)})
    assert all(np.isfinite(np.asarray(each, float)).all() for each in results)


def stack_gradients(stack, bias):
    def loss(stack, bias):
        return jnp.sin(stack(X, mask=SHOWN, bias=bias).astype(np.float32)).sum()

    grads, bias_grad = jax.grad(loss, (0, 1))(stack, bias)
    return grads.module.query.kernel, grads.module.value.kernel, bias_grad


def stacked(implementation):
    layer = MultiHeadAttention(16, 2, causal=True, implementation=implementation)
    return randomized(tm.nn.Stack(layer, 3), X).setup_mixed_precision(bool(implementation))


def test_under_vmap_the_kernel_gets_a_mask_for_its_whole_batch(lowered):
    def batches(f, *args):
        calls = [line for line in lowered(f, *args).splitlines() if "__cudnn" in line]
        operands = [call.split(" : (")[-1].split("->")[0] for call in calls]
        return {int(size) for each in operands for size in re.findall(r"tensor<(\d+)x", each)}

    assert batches(lambda stack: stack(X, mask=SHOWN), stacked("cudnn")) == {6}
    assert batches(stack_gradients, stacked("cudnn"), data(1, 2, 5, 5)) == {6}
    by_mask = jax.vmap(jax.vmap(lambda mask: with_gradients(attention(), X, {"mask": mask})))
    assert batches(by_mask, np.broadcast_to(SHOWN, (2, 3, *SHOWN.shape))) == {12}


@pytest.mark.slow
def test_a_stack_gives_the_same_numbers(stand_in):
    run, bias = jax.jit(stack_gradients), data(1, 2, 5, 5)
    assert max(map(error, run(stacked("cudnn"), bias), run(stacked(None), bias))) < 0.05


def test_only_a_real_call_needs_cudnn():
    layer = MultiHeadAttention(16, 2, implementation="cudnn").setup_mixed_precision().init(0, X)
    assert layer.tabulate(X).total_parameters == 4 * 17 * 16
    assert layer.to("meta")(X) == jax.ShapeDtypeStruct(X.shape, jnp.bfloat16)


def test_float32_is_refused_and_the_advice_works(lowered):
    layer = attention().setup_mixed_precision(False)
    with pytest.raises(TypeError, match=r"in float32.*model\.setup_mixed_precision\(True\)"):
        lowered(layer, X)
    assert "__cudnn" in lowered(layer.setup_mixed_precision(True), X)
    own = MultiHeadAttention(16, 2, implementation="cudnn", dtype="bf16")
    model = tm.nn.Sequential(own).init(0, X).setup_mixed_precision()
    with pytest.raises(TypeError, match="cast its inputs"):
        lowered(model, X)
    assert "__cudnn" in lowered(model, X.astype(jnp.bfloat16))
