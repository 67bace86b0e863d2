"""The GPT-2 example, with no download. tests/pretrained compares it with transformers."""

import json
import types

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import treemod as tm
from examples import gpt2

IDS = np.int32([[1, 5, 2, 7, 3, 3, 9, 4], [8, 0, 6, 1, 2, 9, 5, 7]])
LAYERS = {
    "ln_1": (8,),
    "attn.c_attn": (8, 24),
    "attn.c_proj": (8, 8),
    "ln_2": (8,),
    "mlp.c_fc": (8, 32),
    "mlp.c_proj": (32, 8),
}


@pytest.fixture(scope="module")
def weights():
    """One block of width 8, in Hugging Face's names."""
    shapes = {"wte.weight": (11, 8), "wpe.weight": (16, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    for layer, shape in LAYERS.items():
        shapes |= {f"h.0.{layer}.weight": shape, f"h.0.{layer}.bias": shape[-1:]}
    draw = np.random.default_rng(0).normal
    arrays = {name: draw(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays["ln_f.weight"] += 1
    arrays["wpe.weight"] *= 8  # so that the next token depends on the position
    return arrays | {"h.0.attn.bias": np.ones((1, 1, 16, 16), np.float32)}


@pytest.fixture(scope="module")
def model(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    save_file({f"transformer.{k}": v for k, v in weights.items()}, folder / "model.safetensors")
    config = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 11, "n_positions": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return gpt2.pretrained(gpt2.fetch(str(folder)))


def reference(weights, ids):
    """The same network in NumPy, on the arrays as the file has them."""

    def dense(x, name):
        return x @ weights[f"h.0.{name}.weight"] + weights[f"h.0.{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    batch, length = ids.shape
    x = weights["wte.weight"][ids] + weights["wpe.weight"][:length].astype(float)
    fused = dense(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(batch, length, 3, 2, 4)
    query, key, value = np.moveaxis(fused, 2, 0)
    scores = np.exp(np.einsum("bqhd,bkhd->bhqk", query, key) / 2) * np.tri(length)
    mixed = np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), value)
    x += dense(mixed.reshape(x.shape), "attn.c_proj")
    y = dense(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x += dense(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), "mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


forward = jax.jit(lambda model: model(IDS))


@pytest.mark.parametrize(("depth", "parameters"), [(12, 124_439_808), (6, 81_912_576)])
def test_the_published_figures(depth, parameters):
    assert gpt2.GPT2(depth, device="meta").tabulate().total_parameters == parameters


def test_logits(model, weights):
    np.testing.assert_allclose(forward(model), reference(weights, IDS), atol=1e-4)


class Digits:
    """A tokenizer with a token for each digit, and 10 for the end."""

    def token_to_id(self, token):
        return 10

    def encode_batch(self, texts):
        return [types.SimpleNamespace(ids=list(map(int, text))) for text in texts]

    def decode_batch(self, rows):
        return ["".join(str(token) for token in row if token != 10) for row in rows]


def test_each_prompt_of_a_batch_gets_the_tokens_of_a_full_pass(model, weights):
    texts, expected = ["152", "8", ""], []
    for text in texts:
        row = list(map(int, text)) or [10]
        for _ in range(13):
            row.append(reference(weights, np.array([row]))[0, -1].argmax())
            if row[-1] == 10:
                break
        expected.append(row)
    assert max(len(set(row[3:])) for row in expected) > 3
    assert gpt2.complete(model, Digits(), texts, 13) == Digits().decode_batch(expected)


def test_padding_on_the_left_takes_up_no_position(model, weights):
    logits = jax.jit(model)(IDS, np.arange(8) >= np.array([[3], [0]]))
    np.testing.assert_allclose(logits[:1, 3:], reference(weights, IDS[:1, 3:]), atol=1e-4)


def test_a_prompt_must_leave_room(model):
    with pytest.raises(ValueError, match="at most 3 tokens, not 4"):
        gpt2.complete(model, Digits(), ["1", "1234"], 13)


@pytest.mark.slow
def test_lora_learns_leaves_the_base_alone_and_is_saved_alone(model, tmp_path):
    gpt2.train_step.clear_cache()
    tuned, losses = gpt2.fine_tune(gpt2.with_lora(model, rank=2), IDS, steps=30)
    assert losses[-1] < 0.95 * losses[0]
    assert gpt2.train_step._cache_size() == 1
    after = {path.replace(".base", ""): leaf for path, leaf in tuned.state_dict().items()}
    for path, leaf in model.parameters().state_dict().items():
        assert np.asarray(after[path]).tobytes() == np.asarray(leaf).tobytes()

    file = tmp_path / "adapter.safetensors"
    tm.save(tuned.trainable_parameters(), file)
    assert set(load_file(file)) == {
        f"h.0.attn.{layer}.lora_{factor}" for layer in ("query", "value") for factor in "ab"
    }
    fresh = gpt2.with_lora(model, rank=2)
    restored = fresh.merge(tm.load(fresh.trainable_parameters(), file))
    np.testing.assert_array_equal(forward(restored), forward(tuned))
    assert not np.allclose(forward(fresh), forward(tuned), atol=1e-2)
