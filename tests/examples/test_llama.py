"""The Llama example, with no download. tests/pretrained compares it with transformers."""

import json

import jax
import numpy as np
import pytest

from examples import llama

CONFIG = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "rms_norm_eps": 1e-5,
    "vocab_size": 11,
}
IDS = np.int32([[1, 5, 2, 7], [0, 0, 6, 1]])
REAL = IDS > 0
call = jax.jit(lambda model, *inputs: model(*inputs))


@pytest.fixture(scope="module")
def model():
    return llama.Llama(CONFIG).init(0)


@pytest.mark.slow
def test_a_padded_row_generates_what_the_whole_pass_predicts_for_it_alone(model):
    tokens = np.asarray(llama.generate(model, IDS, REAL, 5))[1]
    assert len(set(tokens)) > 2
    whole = np.concatenate([IDS[1, 2:], tokens[:-1]])[None]
    np.testing.assert_array_equal(call(model, whole)[0, 1:].argmax(-1), tokens)


@pytest.mark.slow
def test_a_tuned_model_is_exported_and_read_back(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    tuned = llama.fine_tune(llama.with_lora(model.to("bfloat16")), IDS, REAL, rounds=1)
    llama.export(tuned, tmp_path, tmp_path / "tuned")
    logits = call(llama.pretrained(tmp_path / "tuned"), IDS, REAL)
    np.testing.assert_allclose(logits, call(tuned.to("float32"), IDS, REAL), atol=1e-4)
    assert not np.allclose(logits, call(model.to("bfloat16").to("float32"), IDS, REAL), atol=1e-2)


@pytest.mark.parametrize("change", [{"model_type": "gemma"}, {"rope_scaling": {"type": "yarn"}}])
def test_another_architecture_is_refused(change):
    with pytest.raises(ValueError, match="This example"):
        llama.Llama(CONFIG | change)
