"""Every layer in 16 and in 8 bits, at sizes where a narrow sum would stop growing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_every_layer import LAYERS, MATRICES, X, build
from treemod import nn

IMAGES, TOKENS, STEPS = (16, 32, 32, 4), (128, 128, 4), (8, 2048, 4)  # 16,384 positions each


class Biased(nn.MultiHeadAttention):
    """Has a learned bias for each key, which all examples, heads and queries share."""

    offsets: jax.Array = tm.Parameter.node(init=False)

    def rng_init(self):
        self.offsets = jnp.zeros((1, 1, 1, TOKENS[1]))

    def __call__(self, x):
        return super().__call__(x, bias=self.offsets)


LARGE = {
    "Linear": (lambda: nn.Linear(4), IMAGES),
    "MLP": (lambda: nn.MLP([8, 4], jax.nn.gelu), IMAGES),
    "Conv": (lambda: nn.Conv(4, (3, 3), padding="REFLECT", feature_group_count=2), IMAGES),
    "ConvTranspose": (lambda: nn.ConvTranspose(4, (3, 3), 2, padding="CIRCULAR"), IMAGES),
    "Embed": (lambda: nn.Embed(3, 4), None),
    "BatchNorm": (nn.BatchNorm, IMAGES),
    "LayerNorm": (nn.LayerNorm, IMAGES),
    "RMSNorm": (nn.RMSNorm, IMAGES),
    "GroupNorm": (lambda: nn.GroupNorm(2), IMAGES),
    "Dropout": (lambda: nn.Dropout(0.1), IMAGES),
    "MultiHeadAttention": (lambda: Biased(8, 2, num_kv_heads=1, causal=True, rotary=True), TOKENS),
    "GRU": (lambda: nn.GRU(4), STEPS),
    "LSTM": (lambda: nn.LSTM(4), STEPS),
    "MaxPool": (lambda: nn.MaxPool((5, 5)), IMAGES),
    "AvgPool": (lambda: nn.AvgPool((24, 24)), IMAGES),
    "Flatten": (nn.Flatten, IMAGES),
    "LoRA": (lambda: nn.LoRA(nn.Linear(4), 2), IMAGES),
    "Parametrized": (lambda: nn.Parametrized(nn.Linear(4), kernel=jnp.tanh), IMAGES),
    "WeightNorm": (lambda: nn.WeightNorm(nn.Linear(4)), IMAGES),
    "SpectralNorm": (lambda: nn.SpectralNorm(nn.Linear(4)), IMAGES),
}


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_outputs_and_gradients_are_within_two_percent_of_float32(name):
    make, shape = LARGE[name]
    # Inputs and targets have a mean, so that the terms of a sum do not cancel.
    x = np.arange(16_384) % 3 if shape is None else (data(*shape) + 1).astype(jnp.bfloat16)
    layer = randomized(make(), x)

    def run(layer, x, targets, dtype):
        def forward(weights, inputs):
            y, _ = layer.merge(weights).apply(x if shape is None else inputs.astype(dtype))
            return y.astype(np.float32)

        y, pull = jax.vjp(forward, layer.parameters().state_dict(), x.astype(np.float32))
        grads, x_grad = pull(targets)
        return {"output": y, **grads} | ({} if shape is None else {"input": x_grad})

    @jax.jit
    def every_way(layer, *given):
        return run(layer, *given, np.float32), {
            "mixed": run(layer.setup_mixed_precision(), *given, jnp.bfloat16),
            "mixed float16": run(layer.setup_mixed_precision(True, "float16"), *given, np.float16),
            "cast": run(layer.to("bf16"), *given, jnp.bfloat16),
        }

    targets = data(*jax.eval_shape(layer.apply, x)[0].shape, seed=1) * 0.25 + 0.25
    exact, narrow = every_way(layer, x, targets)
    errors = {
        f"{path}, {way}": error(results[path], exact[path])
        for way, results in narrow.items()
        for path in exact
    }
    assert {what: size for what, size in errors.items() if not size < 0.02} == {}


def test_a_gradient_penalty_is_summed_over_steps_in_float32():
    def penalty(layer):
        return (jax.grad(lambda x: layer(x).astype("f4").sum())(x) ** 2).sum()

    x = data(*STEPS) + 1
    layer, grad = randomized(nn.GRU(4), x), jax.jit(tm.grad(penalty))
    mixed, exact = (grad(each).recurrent_kernel for each in (layer.setup_mixed_precision(), layer))
    assert error(mixed, exact) < 0.02


def test_a_bias_is_summed_in_float32_under_vmap_too():
    layer = nn.Linear(2, features_in=2).init(0).setup_mixed_precision()
    grads = tm.grad(lambda m: jax.vmap(m)(np.ones((4096, 2))).astype("f4").sum())(layer)
    assert grads.bias.tolist() == [4096, 4096]


def test_looking_up_a_narrow_table_does_not_widen_it():
    embed = nn.Embed(7, 4, dtype="bf16").init(0)
    assert "f32[7,4]" not in str(jax.make_jaxpr(embed)(np.arange(3)))


def test_the_backward_products_of_attention_stay_in_16_bits():
    layer = nn.MultiHeadAttention(4, 2, device="meta").init(0, X).setup_mixed_precision()
    step = jax.jit(tm.grad(lambda layer: layer(X).astype("f4").sum()))
    text = step.trace(layer).lower(lowering_platforms=("cuda",)).as_text()
    operands = [
        line.split(" : ")[-1].split("->")[0] for line in text.splitlines() if "dot_" in line
    ]
    assert len(operands) >= 12 and not any("f32" in pair for pair in operands)
    assert "algorithm" not in text  # GPUs before Ampere have none for bfloat16


class Residual(tm.Module):
    def __init__(self):
        self.embed, self.dense = nn.Embed(8, 4), nn.Linear(4)

    def __call__(self, ids):
        x = self.embed(ids)
        return x, x + self.dense(x), self.embed.attend(x)


def test_the_residual_stream_keeps_the_dtype_of_the_table():
    ids = np.arange(3)
    model = Residual().init(0, ids).setup_mixed_precision()
    rows, stream, logits = model(ids)
    assert_close(rows, np.asarray(model.embed.embedding)[:3], tolerance=0)
    assert (stream.dtype, logits.dtype) == (np.float32, jnp.bfloat16)
    assert model.to("bf16")(ids)[1].dtype == jnp.bfloat16


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_weights_are_the_float32_ones_cast(dtype):
    def model(**options):
        own = nn.Linear(4, kernel_init=jax.nn.initializers.normal(1.0))
        return nn.Sequential(nn.Linear(4), nn.Scan(own, 2), **options)

    expected = model().init(0, X).to(dtype).state_dict()
    assert_close(model(dtype=dtype).init(0, X).state_dict(), expected, tolerance=0)


def test_an_initializer_with_a_narrow_dtype_of_its_own_is_drawn_wide():
    class Table(tm.Module):
        values: jax.Array = tm.Constant.node()

    def values(dtype):
        return Table(tm.Initializer(tm.initializers.uniform(1), (4096,), dtype)).init(0).values

    assert_close(values(jnp.bfloat16), values(np.float32).astype(jnp.bfloat16), tolerance=0)


def test_an_initializer_that_draws_nothing_can_read_the_limits_of_its_dtype():
    def limits(key, shape, dtype):
        return jnp.array([jnp.finfo(dtype).min, jnp.finfo(dtype).tiny], dtype)

    layer = nn.Linear(2, features_in=2, bias_init=limits, dtype="float16").init(0)
    assert layer.bias.tolist() == [-65504, 2**-14]


def test_a_constant_keeps_its_precision_through_every_cast():
    class Waves(tm.Module):
        given: jax.Array = tm.Constant.node()
        drawn: jax.Array = tm.Constant.node(tm.Initializer(tm.initializers.constant(1.001), (1,)))
        table: jax.Array = tm.Buffer.node(tm.Initializer(tm.initializers.ones, (1,)))

        def __call__(self):
            return self.given, self.drawn

    value = np.float32([1.001])
    for model in (Waves(value, dtype="bf16").init(0), Waves(value).init(0).to("bf16")):
        assert_close(model.setup_mixed_precision()(), (value, value), tolerance=0)
        assert model.dtype == model.table.dtype == jnp.bfloat16
        assert list(model.filter(tm.Buffer).state_dict()) == ["given", "drawn", "table"]
        assert not model.trainable_parameters().state_dict()


@pytest.mark.parametrize("name", LAYERS)
def test_float64_stays_float64(name):
    with jax.enable_x64(True):
        layer, x = build(name, dtype="float64", device="meta")
        x = x if name == "Embed" else x.astype(np.float64)
        y, layer = layer.init(0, x).apply(x)
        floats = [y, *jax.tree.leaves(layer.filter(tm.Parameter, tm.BatchStat))]
        assert {leaf.dtype.name for leaf in floats} == {"float64"}


@functools.cache
def weighted(name):
    layer, x = build(name)
    return randomized(layer, x), x


@pytest.mark.parametrize("name", [name for name in LAYERS if LAYERS[name][1]])
def test_weights_in_8_bits_compute_as_their_values_do(name):
    layer, x = weighted(name)
    small = layer.to("float8_e4m3fn")
    actual, expected = jax.jit(lambda: [m.apply(x)[0] for m in (small, small.to("float32"))])()
    assert_close(actual, expected)
    if name != "Embed":
        assert jax.eval_shape(small.apply, x.astype(jnp.bfloat16))[0].dtype == jnp.bfloat16


def test_a_bias_alone_may_have_8_bits():
    layer, x = weighted("Linear")
    small = layer.map(lambda bias: bias.astype("float8_e4m3fn"), "bias")
    assert_close(small(x), small.to("float32")(x))


@pytest.mark.parametrize("name", [*MATRICES, "Embed", "LoRA"])
@pytest.mark.parametrize("dtype", [np.int8, jnp.float4_e2m1fn])
def test_a_kernel_that_needs_a_scale_is_refused_but_can_be_seen(name, dtype):
    layer, x = weighted(name)
    layer = layer.to("meta").map(lambda w: w.update(dtype=dtype), lambda f: f.value.ndim > 1)
    with pytest.raises(TypeError, match=r"for its (kernel|embedding), and no scale"):
        layer(x)
    assert layer.tabulate(x).total_parameters == LAYERS[name][1]


def test_the_advice_for_integer_weights_works():
    layer = nn.Linear(64, features_in=4).init(0)
    with pytest.raises(ValueError, match=r"model\.to\('float8_e4m3fn'\)"):
        layer.to("int8")
    assert error(layer.to("float8_e4m3fn")(X), layer(X)) < 0.05
    whole = nn.Linear(1, features_in=2).init(0).replace(kernel=jnp.array([[2], [3]]))
    with pytest.raises(TypeError, match=r"w\.astype\('float32'\), '\*\*\.kernel'"):
        whole(np.ones(2))
    assert whole.map(lambda w: w.astype("float32"), "**.kernel")(np.ones(2)).tolist() == [5]
    with pytest.raises(ValueError, match=r"w\.astype\('complex64'\), tm\.Parameter"):
        layer.to("complex64")
    assert_close(layer.map(lambda w: w.astype("complex64"), tm.Parameter)(X), layer(X) + 0j)


def test_a_subclass_may_scale_an_integer_kernel():
    class Quantized(nn.Linear):
        def __call__(self, x):
            return super().__call__(x) / 4

    layer = Quantized(1, features_in=2).init(0).replace(kernel=jnp.int8([[2], [4]]))
    assert layer(np.ones(2)).tolist() == [1.5]


@pytest.mark.parametrize(
    "make",
    [nn.GRU, nn.LSTM, functools.partial(nn.MultiHeadAttention, num_heads=2), nn.Linear],
    ids=["GRU", "LSTM", "attention", "LoRA"],
)
def test_precision_reaches_every_product(make):
    layer = make(4, precision="highest")
    layer = (nn.LoRA(layer, 2) if make is nn.Linear else layer).to("meta").init(0, X)
    text = jax.jit(tm.grad(lambda layer: layer(X).sum())).lower(layer).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) >= 4 and all("HIGHEST" in line for line in products)


def test_the_switch_of_mixed_precision_has_two_names_and_cannot_be_assigned():
    layer = nn.Linear(2, features_in=4).init(0)
    mixed = layer.setup_mixed_precision(use_mixed_precision=True)
    assert mixed(X).dtype == jnp.bfloat16
    assert mixed.setup_mixed_precision(use_mixed_precision=False)(X).dtype == np.float32
    with pytest.raises(TypeError, match="`use_mixed_precision` is True or False"):
        layer.setup_mixed_precision(use_mixed_precision="float16")
    with pytest.raises(tm.MutabilityError, match=r"model\.setup_mixed_precision\(enabled\)"):
        layer.use_mixed_precision = True
    with pytest.raises(tm.MutabilityError, match=r"model = model\.to\(dtype\)"):
        layer.dtype = jnp.bfloat16
    assert layer.to(jnp.bfloat16).dtype == jnp.bfloat16
