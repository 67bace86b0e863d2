"""The Llama example, with no download. tests/pretrained compares it with transformers."""

import json

import jax
import numpy as np
import pytest

import treemod as tm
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
    tokens = np.asarray(tm.generate(model, IDS, 5, REAL)[0])[1]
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


@pytest.mark.slow
def test_packed_or_padded_texts_have_the_loss_that_each_has_alone(model):
    loss = jax.jit(lambda *batch: llama.loss(model, *batch)[0])
    first, second = IDS[:1], IDS[1:, 2:]
    expected = (3 * loss(first, first >= 0) + loss(second, second >= 0)) / 4
    row, right = np.int32([[1, 5, 2, 7, 6, 1, 0]]), np.int32([[1, 5, 2, 7], [6, 1, 0, 0]])
    for batch in (row, row > 0, np.int32([[0, 0, 0, 0, 1, 1, 1]])), (IDS, REAL), (right, right > 0):
        np.testing.assert_allclose(loss(*batch), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [None, 4])
def test_export_without_lora_keeps_the_template_and_the_true_vocabulary(model, tmp_path, bits):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 9}))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    model = llama.quantized(model, bits, group_size=4) if bits else model
    llama.export(model, tmp_path, out := tmp_path / "out")
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    logits = call(llama.pretrained(out), IDS, REAL)
    np.testing.assert_allclose(logits, call(model, IDS, REAL), atol=1e-5)


@pytest.mark.parametrize("change", [{"model_type": "gemma"}, {"rope_scaling": {"type": "yarn"}}])
def test_another_architecture_is_refused(change):
    with pytest.raises(ValueError, match="This example"):
        llama.Llama(CONFIG | change)
