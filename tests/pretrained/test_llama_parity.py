"""The Llama example against Hugging Face transformers on PyTorch."""

import re

import jax
import numpy as np
import pytest

from examples import llama
from tests.benchmarks import rounding

pytestmark = pytest.mark.pretrained

call = jax.jit(lambda model, ids, real: model(ids, real))


@pytest.fixture(scope="module", autouse=True)
def optimized():
    """These programs take longer to run than to compile."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="module")
def folder():
    return llama.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def prompts(folder):
    from tokenizers import Tokenizer

    ids, real = llama.padded(Tokenizer.from_file(str(folder / "tokenizer.json")), llama.PROMPTS)
    assert len(set(real.sum(1))) == 3
    return ids, real


def assert_same_logits(torch, model, theirs, ids, real):
    expected = theirs(torch.tensor(ids).long(), torch.tensor(real)).logits.numpy()[real]
    logits = np.asarray(call(model, ids, real))[real]
    print(f"Largest difference: {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_logits(torch, transformers, folder, prompts):
    theirs = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_same_logits(torch, llama.pretrained(folder), theirs, *prompts)


def test_eight_bits_keep_the_predictions(folder):
    model, divergence = rounding.divergence_from(folder)
    assert 0 < divergence(llama.quantized(model, 8)) < 0.003


def test_transformers_loads_the_fine_tuned_model(torch, transformers, prompts, capsys, tmp_path):
    tuned = llama.main(["--bits", "8", "--output", str(tmp_path)])
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < first / 4
    assert "After: 'A model in treemod is an immutable pytree" in output
    assert tuned.embed_tokens.codes.dtype == "int8" and tuned.norm.scale.dtype == "bfloat16"

    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    assert_same_logits(torch, tuned.to("float32"), theirs, *prompts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer(llama.PROMPTS[1]).input_ids == prompts[0][1].tolist()
    assert "<|im_start|>" in tokenizer.chat_template


def test_llama_3_with_its_own_head_and_frequencies(torch, transformers, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=12, num_hidden_layers=2, head_dim=16,
        num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3, attention_bias=True,
        rope_parameters=rope | {"original_max_position_embeddings": 64},
    )  # fmt: skip
    torch.manual_seed(0)
    theirs = transformers.LlamaForCausalLM(config).eval()
    theirs.save_pretrained(tmp_path)
    ids = np.random.default_rng(0).integers(16, size=(2, 40))
    assert_same_logits(torch, llama.pretrained(tmp_path), theirs, ids, np.ones(ids.shape, bool))
