"""`to_torch`: names, layouts and refusals. tests/pretrained has PyTorch itself."""

import re

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.checkpoint.models import assert_same
from tests.nn.reference import assert_close, data, randomized
from treemod import nn

X = data(2, 3, 4)


def dense(**options):
    return nn.Linear(4, **{"use_bias": False, **options})


def attention(**options):
    return nn.MultiHeadAttention(4, 2, use_bias=False, **options)


def written(model, **options):
    return tm.to_torch(randomized(model, X), **options)


def lstm(**options):
    return nn.LSTM(4, use_bias=False, **options)


class Holder(tm.Module):
    layers: object

    def __call__(self, x):
        layers = self.layers.values() if isinstance(self.layers, dict) else self.layers
        return sum(layer(x) for layer in layers)


@pytest.mark.slow
def test_a_scan_of_llama_blocks_in_bfloat16():
    block = nn.Sequential(self_attn=attention(num_kv_heads=1, rotary=True, causal=True))
    model = randomized(nn.Sequential(layers=nn.Scan(nn.Remat(block), 2), drop=nn.Dropout(0.5)), X)
    model = model.to("bf16").at[nn.MultiHeadAttention].apply(lambda a: a.with_cache(2, 4))
    weights = tm.to_torch(model)
    projections = ["query", "key", "value", "out"]
    assert [*weights] == [f"layers.{i}.self_attn.{p}.weight" for i in (0, 1) for p in projections]
    key = weights["layers.1.self_attn.key.weight"]
    assert key.dtype == jnp.bfloat16 and key.flags.c_contiguous
    assert_same(key, np.asarray(model.layers[1].module.self_attn.key.kernel).T)


def test_the_arrays_are_the_callers_own():
    model = nn.LayerNorm(4).init(0)
    tm.to_torch(model)["weight"][:] = 7
    assert model.scale.tolist() == [1] * 4


def test_a_sharded_model():
    model = randomized(nn.Scan(dense(), 2), X)
    split = model.shard(jax.make_mesh((4,), ("model",)), {"**.kernel": jax.P(None, "model")})
    assert_same(tm.to_torch(split)["1.weight"], np.asarray(model[1].kernel).T)


def test_a_module_of_ones_own_keeps_its_names():
    class Own(tm.Module):
        kernel: jax.Array = tm.Parameter.node()
        tables: dict = tm.Buffer.node()
        loss: jax.Array = tm.LossLog.node()

    weights = tm.to_torch({"own": Own(X[0], {"a": X[1]}, jnp.zeros(()))})
    assert_same(weights, {"own.kernel": X[0], "own.tables.a": X[1]})


def test_batch_norm_gets_a_count():
    weights = written(nn.BatchNorm())
    assert [*weights] == ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    assert repr(weights["num_batches_tracked"]) == "array(0)"


@pytest.mark.parametrize("ties", [{"1": "0"}, {"1.block.kernel": "0.block.kernel"}])
def test_a_tied_leaf_has_both_names(ties):
    model = randomized(nn.Tied(nn.Sequential(*(nn.Scan(dense(), 2) for _ in "ab")), ties), X)
    weights = tm.to_torch(model)
    assert [*weights] == ["0.0.weight", "0.1.weight", "1.0.weight", "1.1.weight"]
    assert_same(weights["1.1.weight"], np.asarray(model.module[0][1].kernel).T)


def test_rename_can_skip_and_repeat():
    model = nn.Sequential(
        nn.Embed(3, 4).init(0), nn.Linear(4, features_in=4, device="meta").init(0)
    )
    weights = tm.to_torch(model, rename={"0.weight": ("embed", "head")}.get)
    assert_same(weights, dict.fromkeys(["embed", "head"], np.asarray(model[0].embedding)))


SEPARATE = ["query.weight", "key.weight", "value.weight", "out.weight"]


@pytest.mark.parametrize(
    ("options", "rename", "names"),
    [
        ({}, None, ["in_proj_weight", "out_proj.weight"]),
        ({}, "a.{}".format, ["a.in_proj_weight", "a.out_proj.weight"]),
        ({}, lambda name: (name,), SEPARATE),
        ({}, lambda name: name.replace("out", "o"), [*SEPARATE[:3], "o.weight"]),
        ({"rotary": True}, None, SEPARATE),
        ({"num_kv_heads": 1}, None, SEPARATE),
        ({"qkv_features": 8}, None, SEPARATE),
        ({"scale": 1.0}, None, SEPARATE),
    ],
)
def test_the_names_of_attention(options, rename, names):
    assert [*written(attention(**options), rename=rename)] == names


@pytest.mark.parametrize("keep_layout", [None, nn.Linear])
def test_projections_with_one_name_are_joined(keep_layout):
    layer = randomized(attention(num_kv_heads=1), X)
    weights = tm.to_torch(
        layer, rename=lambda name: re.sub("query|key|value", "qkv", name), keep_layout=keep_layout
    )
    joined = np.hstack([layer.query.kernel, layer.key.kernel, layer.value.kernel])
    assert_same(weights["qkv.weight"], joined if keep_layout else joined.T)


@pytest.mark.parametrize(
    ("model", "pattern"),
    [
        (nn.Sequential(dense(), dense()), r"\d"),
        (attention(), "query|key"),
        (attention(), "query|key|out"),
        (nn.Scan(attention(), 2), r"0.query|0.key|1.value"),
    ],
)
def test_no_other_entries_share_a_name(model, pattern):
    with pytest.raises(ValueError, match=r"would be written under one name, 'same\.weight'"):
        written(model, rename=lambda name: re.sub(pattern, "same", name))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (nn.Sequential(rnn=lstm()), ["rnn.{}_l0"]),
        (nn.Sequential(rnn=nn.Scan(lstm(), 2)), ["rnn.{}_l0", "rnn.{}_l1"]),
        (nn.Sequential(lstm(), nn.Dropout(0.5), nn.Remat(lstm())), ["{}_l0", "{}_l1"]),
        (Holder([lstm(), lstm(reverse=True)]), ["layers.{}_l0", "layers.{}_l0_reverse"]),
        (nn.Sequential(encoder=lstm(), decoder=lstm()), ["encoder.{}_l0", "decoder.{}_l0"]),
        (nn.Sequential(lstm(), dense(), lstm()), ["0.{}_l0", "2.{}_l0"]),
        (nn.Sequential(lstm(), nn.LSTM(2)), ["0.{}_l0", "1.{}_l0"]),
        (Holder([nn.LSTM(2), nn.LSTM(2)]), ["layers.0.{}_l0", "layers.1.{}_l0"]),
        (nn.Sequential(lstm(), lstm().replace(reverse=True)), ["0.{}_l0", "1.{}_l0_reverse"]),
        (nn.Stack(lstm(), 2), ["0.{}_l0", "1.{}_l0"]),
    ],
)
def test_which_recurrent_layers_are_one_module(model, names):
    found = [name for name in written(model) if "weight_ih" in name]
    assert found == [name.format("weight_ih") for name in names]


def test_lora_has_pefts_names():
    model = randomized(nn.Sequential(q=nn.LoRA(dense().freeze(), 2), head=dense().freeze()), X)
    whole = ["q.lora_A.default.weight", "q.lora_B.default.weight", "q.base_layer.weight"]
    assert [*tm.to_torch(model)] == [f"base_model.model.{n}" for n in (*whole, "head.weight")]
    assert [*tm.to_torch(model.filter(tm.not_("**.lora_*")))] == ["q.weight", "head.weight"]
    adapter = tm.to_torch(model.trainable_parameters(), rename="model.{}".format)
    assert [*adapter] == [f"base_model.model.model.q.lora_{part}.weight" for part in "AB"]
    assert_same([*adapter.values()], [np.asarray(model.q.lora_a).T, np.asarray(model.q.lora_b).T])


def test_an_adapters_file_may_hold_biases():
    layer = nn.LoRA(nn.Linear(4, features_in=4).freeze("kernel"), 2).init(0)
    names = "lora_A.weight", "lora_B.weight", "base_layer.bias"
    assert [*tm.to_torch(layer.trainable_parameters())] == [f"base_model.model.{n}" for n in names]


ROUND_TRIPS = {
    "groups": lambda: nn.ConvTranspose(8, (2,), feature_group_count=2),
    "attention": lambda: nn.MultiHeadAttention(4, 2, dropout_rate=0.1),
    "MLP": lambda: nn.MLP([4, 4]),
    "tied": lambda: nn.Tied(nn.Sequential(nn.BatchNorm(), nn.BatchNorm()), {"1": "0"}),
    "GRU": lambda: nn.Scan(nn.GRU(4), 2),
    "LoRA": lambda: nn.Stack(nn.Scan(nn.LoRA(nn.Linear(4), 4), 2), 2),
    "weight norm": lambda: nn.Scan(nn.WeightNorm(nn.Sequential(nn.LSTM(4), nn.Linear(4))), 2),
    "normed attention": lambda: nn.WeightNorm(nn.MultiHeadAttention(4, 2)),
    "parametrized": lambda: nn.Parametrized(
        nn.Linear(4), kernel=nn.WeightNorm(dense()), bias=jnp.exp
    ),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_from_torch_is_its_inverse(name, path):
    model = randomized(ROUND_TRIPS[name](), X)
    like = ROUND_TRIPS[name]().to("meta").init(0, X)
    tm.save(tm.to_torch(model), path)
    loaded = tm.load(like, path, **tm.from_torch(like))
    ours, back = (m.filter(tm.not_(tm.Rng)).state_dict() for m in (model, loaded))
    assert_close(back, ours, tolerance=0)


MASK = np.ones((3, 1, 1), "float32")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.Foreign(linen.Dense(4)), "Foreign at 'a': its weights are in another"),
        (lambda: nn.LayerNorm(feature_axes=(1, 2)), "LayerNorm at 'a': .*`feature_axes`"),
    ],
)
def test_a_layer_that_pytorch_cannot_hold_can_be_left_out(layer, message):
    model = nn.Sequential(a=layer(), b=dense()).init(0, X)
    with pytest.raises(ValueError, match=f"`to_torch` cannot express {message}"):
        tm.to_torch(model)
    assert [*tm.to_torch(model, rename=lambda n: n if n[0] == "b" else None)] == ["b.weight"]
    assert [*tm.to_torch(model.filter(tm.not_(type(model.a))))] == ["b.weight"]


@pytest.mark.parametrize(
    ("layer", "why"),
    [
        (lambda: nn.WeightNorm(nn.Conv(4, (3,)), feature_axes=(0, 2)), "several `feature_axes`"),
        (lambda: nn.WeightNorm(nn.Conv(4, (3,), mask=MASK)), "its mask comes after"),
        (lambda: nn.WeightNorm(nn.ConvTranspose(4, (3,), feature_group_count=2)), "grouped"),
        (lambda: nn.SpectralNorm(nn.ConvTranspose(4, (3,), transpose_kernel=True)), "matrix"),
        (lambda: nn.Parametrized(nn.LSTM(4), bias=jnp.exp), "two parts"),
        (lambda: nn.Parametrized(nn.Conv(4, (3,), mask=MASK), kernel_multiplier=abs), "a mask"),
        (lambda: nn.SpectralNorm(nn.WeightNorm(dense())), "several functions"),
    ],
)
def test_a_wrapper_that_pytorch_lacks_can_be_merged(layer, why):
    model = randomized(nn.Sequential(a=layer()), X)
    with pytest.raises(ValueError, match=rf"cannot express \w+ at 'a\.layer.*{why}"):
        tm.to_torch(model)
    while isinstance(model.a, nn.Parametrized):
        model = model.at[nn.Parametrized].apply(lambda w: w.merged())
    assert next(iter(tm.to_torch(model))).startswith("a.weight")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: dense(), "'a.kernel': it is not initialized"),
        (lambda: dense(features_in=4), "'a.kernel': it is not initialized"),
        (lambda: dense(device="meta").init(0, X), "'a.kernel': it is meta"),
        (lambda: nn.Conv(4, (3,), mask=MASK).init(0, X).parameters(), "a filter took it out"),
    ],
)
def test_a_leaf_without_a_value(model, message):
    with pytest.raises(ValueError, match=message):
        tm.to_torch({"a": model()})


def test_bad_arguments():
    layer = randomized(dense(), X)
    with pytest.raises(ValueError, match="'kernel': it is traced"):
        jax.jit(tm.to_torch)(layer)
    with pytest.raises(TypeError, match="takes the treemod model"):
        tm.to_torch(layer.state_dict())
    with pytest.raises(TypeError, match="`rename` is a function"):
        tm.to_torch(layer, rename={"weight": "w"})
    with pytest.raises(TypeError, match="for 'weight' it gave 3"):
        tm.to_torch(layer, rename=lambda name: 3)


@pytest.mark.parametrize("selector", [tm.nn.Quantized, tm.nn.Linear, "dense", "dense.layer"])
def test_keep_layout_selects_a_quantized_layer(selector):
    kernel = np.float32([[127, 127], [3, 4]])
    layer = tm.nn.Linear(2, features_in=2, use_bias=False, kernel_init=lambda *_: kernel).init(0)
    weights = tm.to_torch(tm.nn.Sequential(dense=tm.nn.Quantized(layer)), keep_layout=selector)
    assert list(weights) == ["dense.weight"]
    np.testing.assert_allclose(weights["dense.weight"], kernel, rtol=1e-6)
