"""`Quantized`, against weights that NumPy rounds."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_every_layer import compilations
from treemod import nn

IDS = np.int32([[1, 7, 3], [0, 39, 7]])
FORMS = [(8, None), (4, 8)]


def rounded(kernel, bits=8, group_size=None):
    """A kernel of shape `(..., in, out)`, after a trip through integers."""
    kernel, top = np.asarray(kernel, "f4"), {8: 127, 4: 7}[bits]
    result, size = np.zeros_like(kernel), group_size or kernel.shape[-2]
    for start in range(0, kernel.shape[-2], size):
        group = kernel[..., start : start + size, :]
        scale = np.abs(group).max(-2, keepdims=True)
        result[..., start : start + size, :] = np.rint(group / scale * top) / top * scale
    return result


class Language(tm.Module):
    stacked: bool

    def __post_init__(self):
        self.embed = nn.Embed(40, 32)
        blocks = [nn.MLP([48, 32], jnp.tanh, features_in=32) for _ in range(2)]
        self.blocks = nn.Scan(blocks[0], 2) if self.stacked else nn.Sequential(*blocks)

    def __call__(self, ids):
        return self.embed.attend(self.blocks(self.embed(ids)))


@functools.cache
def language(stacked=True):
    return randomized(Language(stacked), IDS)


def quantized(model, *form):
    return model.at[nn.Linear, nn.Embed].apply(lambda layer: nn.Quantized(layer, *form))


def plain(model):
    return model.at[nn.Quantized].apply(lambda layer: layer.dequantized())


def by_numpy(model, *form):
    table = rounded(model.embed.embedding.T, *form).T
    x = table[IDS]
    for first, second in (block.layers for block in model.blocks):
        x = np.tanh(x @ rounded(first.kernel, *form) + np.asarray(first.bias)[None, None])
        x = x @ rounded(second.kernel, *form) + np.asarray(second.bias)[None, None]
    return x @ table.T


call = jax.jit(lambda model, x: model(x))


def test_codes_and_scales_by_hand():
    kernel = jnp.array([[14.0, 0], [-3.9, 0], [0.2, 0], [-1.4, 0], [1.0, 0], [0.0, 0]])
    layer = nn.Linear(2, features_in=6).init(0).replace(kernel=kernel)
    eight, four = nn.Quantized(layer), nn.Quantized(layer, 4, 2)
    assert eight.codes.T.tolist() == [[127, -35, 2, -13, 9, 0], [0] * 6]
    assert four.codes.T.tolist() == [[0xE7, 0x91, 0x07], [0] * 3]  # 7, -2; 1, -7; 7, 0
    assert_close(four.scales.T, np.float32([[14, 1.4, 1], [0, 0, 0]]))
    assert_close(four(jnp.eye(6)).T, np.float32([[14, -4, 0.2, -1.4, 1, 0], [0] * 6]))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_model_matches_numpy(stacked, form):
    model = language(stacked)
    small = quantized(model, *form)
    assert small.initialized
    assert_close(call(small, IDS), by_numpy(model, *form), 1e-4)
    assert tm.diff(plain(small), model) == []
    assert_close(plain(small).embed.embedding, rounded(model.embed.embedding.T, *form).T)


@pytest.mark.parametrize(
    ("rows", "shape", "bits"),
    [
        (3, (5, 7), 4),  # an odd width
        pytest.param(1, (601, 7001), 4, marks=pytest.mark.slow),  # in blocks, which overlap
        pytest.param(3, (602, 7001), 4, marks=pytest.mark.slow),
        pytest.param(2, (601, 7001), 8, marks=pytest.mark.slow),
        pytest.param(40, (601, 7001), 8, marks=pytest.mark.slow),
    ],
)
def test_products_their_derivatives_and_their_flops(rows, shape, bits):
    kernel, x = data(*shape) / 20, data(rows, shape[0], seed=1)
    dense = randomized(nn.Linear(shape[1], use_bias=False), x).replace(kernel=kernel)
    embed = randomized(nn.Embed(*shape[::-1]), IDS % 7).replace(embedding=kernel.T)

    @jax.jit
    def results(f, x):
        def loss(x):
            return jnp.sin(f(x)).mean()

        return f(x), jax.jvp(jax.value_and_grad(loss), [x], [x]), jax.vmap(f)(x)

    expected = results(jax.tree_util.Partial(lambda w, x: x @ w, rounded(kernel, bits)), x)
    for layer, method in ((dense, "__call__"), (embed, "attend")):
        small = nn.Quantized(layer, bits)
        f = jax.tree_util.Partial(lambda layer, x, name=method: getattr(layer, name)(x), small)
        assert_close(results(f, x), expected, 1e-4)
        summary = small.tabulate(x, call_method=method, flops=True)
        assert summary.total_flops == 2 * rows * kernel.size


def test_it_is_saved_and_loaded_into_a_meta_model(tmp_path):
    small, file = quantized(language(), 4, 8), tmp_path / "small.safetensors"
    tm.save(small, file)
    meta = Language(True, device="meta").init(0)
    assert quantized(meta, 4, 8)(IDS).shape == (2, 3, 40)
    assert plain(quantized(meta, 4, 8)).embed.embedding.shape == (40, 32)
    for loaded in (tm.load(quantized(meta, 4, 8), file), pickle.loads(pickle.dumps(small))):
        np.testing.assert_array_equal(call(loaded, IDS), call(small, IDS))
    with pytest.raises(ValueError, match=r"Wrap the same layers in `tm\.nn\.Quantized`"):
        tm.load(meta, file)
    for other in (quantized(meta, 8, 8), quantized(meta, 4, 16)):
        with pytest.raises(ValueError, match=r"embed\.(codes|scales)"):
            tm.load(other, file)


@pytest.mark.parametrize("stacked", [False, True])
def test_summaries_and_plans_count_frozen_parameters_with_their_true_bytes(stacked):
    weights, biases = 40 * 32 + 4 * 32 * 48, 2 * (48 + 32)
    size = weights // 2 + 4 * weights // 8 + 4 * biases
    small = quantized(language(stacked), 4, 8)
    summary = small.tabulate(IDS, flops=True)
    assert (summary.total_parameters, summary.total_bytes) == (weights + biases, size)
    assert summary.trainable_parameters == biases
    assert summary.total_flops == 2 * IDS.size * weights
    assert "not called" not in str(summary) and "Buffer" not in str(summary)
    plan = tm.plan(small, IDS, optimizer=optax.sgd(0.1))
    assert (plan.weights, plan.gradients) == (size, 4 * biases)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh(kind, form):
    mesh, model = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), language()
    ids, small = jax.device_put(IDS, NamedSharding(mesh, P("data"))), quantized(model, *form)

    def rules(kernel, table):
        first, second = (f"**.layers.{i}.{kernel}" for i in range(2))
        return {first: P(None, None, "model"), second: P(None, "model"), table: P("model")}

    step = jax.jit(tm.value_and_grad(lambda model, ids: jnp.sin(model(ids)).mean()))
    expected = jax.tree.leaves(step(small, IDS))
    for split in (
        small.shard(mesh, rules("codes", "embed.codes")),
        quantized(model.shard(mesh, rules("kernel", "embed.embedding")), *form),
        quantized(model.shard(mesh), *form),
    ):
        for layer in split.at[nn.Quantized].get().values():
            assert not layer.codes.sharding.is_fully_replicated
            assert not jax.tree.leaves(layer.dequantized())[0].sharding.is_fully_replicated
        with jax.set_mesh(mesh):
            assert_close(jax.tree.leaves(step(split, ids)), expected, 1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dtypes_are_those_of_the_plain_layer(dtype):
    model = language().to(dtype)
    small = quantized(model)
    for each in (small, quantized(language()).to(dtype)):
        assert jax.eval_shape(each.embed, IDS).dtype == jax.eval_shape(each, IDS).dtype == dtype
    mixed = quantized(language()).setup_mixed_precision(True, dtype)
    assert jax.eval_shape(mixed.embed, IDS).dtype == "float32"
    assert jax.eval_shape(mixed, IDS).dtype == dtype
    assert_close(plain(small).embed.embedding, rounded(model.embed.embedding.T).T)
    expected = by_numpy(model)
    assert np.abs(np.float32(call(small, IDS)) - expected).max() < 0.03 * np.abs(expected).max()


def test_modes_and_freezing_are_kept():
    small = quantized(language().eval().freeze())
    assert small.frozen and not any(each.training for each in small.named_modules().values())
    assert plain(small).frozen
    assert plain(small.unfreeze()).trainable_parameters().state_dict().keys() == (
        language().state_dict().keys()
    )


def test_a_subclass_keeps_its_methods_and_its_state():
    class Scaled(nn.Embed):
        total: jax.Array = tm.State.node(0.0)

        def __call__(self, ids):
            return 3 * self.embedding[ids]

        @tm.forward
        def add_up(self):
            self.total += self.embedding.sum()

    layer = Scaled(40, 8).init(0)
    table, small = rounded(layer.embedding.T).T, nn.Quantized(layer)
    assert_close(small(IDS), 3 * table[IDS])
    assert_close(small.attend(table[0]), table @ table[0])
    assert_close(small.apply(call_method="add_up")[1].layer.total, table.sum())


def test_ties():
    x = data(2, 8)
    pair = nn.Sequential(nn.Linear(8), nn.Linear(8))
    whole, kernels = (
        randomized(nn.Tied(pair, {f"1{end}": f"0{end}"}), x) for end in ("", ".kernel")
    )
    small, first = whole.at[nn.Linear].apply(nn.Quantized), whole.module[0]
    assert list(small.state_dict()) == ["module.0.codes", "module.0.scales", "module.0.layer.bias"]
    kernel, bias = rounded(first.kernel), np.asarray(first.bias)[None]
    for each in (small, plain(small)):
        assert_close(call(each, x), (x @ kernel + bias) @ kernel + bias)
    with pytest.raises(ValueError, match=r"(?s)'1\.kernel'.*resolved"):
        kernels.at[nn.Linear].apply(nn.Quantized)(x)


def test_an_id_outside_the_table():
    embed = quantized(language()).embed
    with pytest.raises(IndexError, match="0 to 39"):
        embed(np.int32([40]))
    assert np.isnan(call(embed, np.int32([40, -1, 3]))).all(-1).tolist() == [True, True, False]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite(value):
    model = language().map(lambda w: w.at[1, 5, 2].set(value), "**.layers.1.kernel")
    with pytest.raises(ValueError, match=r"(?s)NaN or infinity.*'blocks\.block\.layers\.1'"):
        quantized(model)
    assert np.isnan(jax.jit(lambda model: quantized(model)(IDS))(model)).all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: quantized(m, 8, 32), r"(?s)48 features.*such as 16.*'blocks\.block\.layers\.1'"),
        (lambda m: quantized(m, 8, 0), "positive integer for `group_size`"),
        (lambda m: quantized(m, 2), "8 or 4 `bits`"),
        (lambda m: nn.Quantized(m.blocks), "a Linear or an Embed"),
        (lambda m: nn.Quantized(nn.Linear(3)), "not initialized"),
        (lambda m: quantized(m.map(lambda w: w.astype("int8"))), "must be floating"),
        (lambda m: quantized(quantized(m)), "inside a Quantized already"),
        (lambda m: quantized(m).at[nn.Linear].apply(nn.Remat), r"at\[tm\.nn\.Quantized\]"),
        (lambda m: quantized(m).embed.replace(bits=4), "Quantize the original layer again"),
        (lambda m: quantized(m, 4).map(lambda w: w.astype("f4"))(IDS), "uint8, not in float32"),
        (lambda m: quantized(m).blocks[0].layers[0].layer(data(32)), "in a Quantized, call that"),
        (lambda m: quantized(m).parameters()(IDS), "`merge` this part back"),
        (lambda m: quantized(m).blocks.block(data(32)), "one member"),
    ],
)
def test_errors(edit, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        edit(language())


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_training_lora_needs_less_memory_than_on_bfloat16(stacked):
    block = nn.MLP([2048, 512], features_in=512, use_bias=False)
    model = nn.Scan(block, 6) if stacked else nn.Sequential(*(block.copy() for _ in range(6)))
    model = model.to("meta", "bf16").init(0).freeze()

    def peak(model):
        model = model.at["**.layers.*"].apply(lambda layer: nn.LoRA(layer, 4)).init(0)
        step = jax.jit(tm.grad(lambda model, x: jnp.square(model(x)).astype("f4").sum()))
        x = jax.ShapeDtypeStruct((64, 512), "bfloat16")
        sizes = step.lower(model, x).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes

    assert peak(model.at[nn.Linear].apply(nn.Quantized)) < peak(model)


def test_the_backward_pass_saves_no_wide_weights():
    small = quantized(language(stacked=False))
    _, backward = jax.eval_shape(lambda x: jax.vjp(small.blocks, x), data(3, 32))
    saved = [leaf for leaf in jax.tree.leaves(backward) if leaf.size >= 32 * 48]
    assert saved and all(leaf.dtype == "int8" for leaf in saved)


def adapted(model):
    def lora(layer):
        return nn.LoRA(layer, 2, a_init=tm.initializers.normal(0.1), b_init=tm.initializers.ones)

    return model.freeze().at["embed", "**.layers.*"].apply(lora).init(0)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_lora_on_top_trains_and_merges_as_on_the_rounded_weights(stacked):
    small = quantized(language(stacked), 4, 8)
    tuned, expected = adapted(small), adapted(plain(small))
    step = jax.jit(tm.value_and_grad(lambda model: jnp.sin(model(IDS) / 9).mean()))
    assert len(tuned.trainable_parameters().state_dict()) == (6 if stacked else 10)
    assert_close(jax.tree.leaves(step(tuned)), jax.tree.leaves(step(expected)), 1e-3)
    merged = tuned.at[nn.LoRA].apply(lambda layer: layer.merged())
    assert not merged.at[nn.Quantized].get()
    assert_close(call(merged, IDS), call(tuned, IDS), 1e-3)
    with pytest.raises(TypeError, match=r"at\[tm\.nn\.Quantized\]"):
        small.at[nn.Linear].apply(lambda layer: nn.LoRA(layer, 2))


def test_pytorch_gets_the_rounded_weights_and_gives_only_adapters():
    model = language()
    small = quantized(model)
    weights = tm.to_torch(small)
    assert weights.keys() == tm.to_torch(model).keys()
    assert_close(weights["blocks.1.layers.0.weight"], rounded(model.blocks[1].layers[0].kernel).T)
    with pytest.raises(ValueError, match="Load the plain model, and quantize it afterwards"):
        tm.load(small, weights, **tm.from_torch(small))
    like = adapted(small).trainable_parameters()
    doubled = {name: 2 * array for name, array in tm.to_torch(like).items()}
    assert doubled.keys() == tm.to_torch(adapted(model).trainable_parameters()).keys()
    assert_close(tm.load(like, doubled, **tm.from_torch(like)), like.map(lambda x: 2 * x))


def test_a_cache_has_the_dtype_and_the_leading_axes_that_it_has_with_plain_projections():
    layer = nn.MultiHeadAttention(8, 2, causal=True, features_in=8, use_bias=False)
    ensemble = jax.eval_shape(jax.vmap(layer.init), jax.random.split(jax.random.key(0), 3))
    ensemble = ensemble.map(lambda w: w.update(dtype="bfloat16"))
    keys = quantized(ensemble).with_cache(2, 5).cached_key
    assert (keys.shape, keys.dtype) == ((3, 2, 5, 2, 4), "bfloat16")


def test_settings_and_methods_are_reached_through_wrappers():
    small = quantized(language())
    embed = nn.Remat(nn.LoRA(small.embed, 2)).init(0)
    assert (embed.num_embeddings, small.blocks.block.layers[0].features_out) == (40, 48)
    assert (embed.rank, nn.Tied(embed, {}).bits) == (2, 8)
    assert not hasattr(embed, "embedding")
    assert_close(pickle.loads(pickle.dumps(embed.attend))(data(32)), small.embed.attend(data(32)))


def test_a_name_a_device_and_a_dtype_and_an_eager_call_that_compiles_once(caplog):
    layer, x, device = language(stacked=False).blocks[0].layers[0], data(2, 32), jax.devices()[1]
    first, second = (nn.Quantized(layer, name=n, device=device, dtype="bf16") for n in "ab")
    assert (first.name, first.codes.device, first.scales.dtype) == ("a", device, "bfloat16")
    first(x)
    assert not compilations(caplog, lambda: second(x))
