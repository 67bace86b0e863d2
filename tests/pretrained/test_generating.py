"""`tm.generate` against the generation of Hugging Face transformers on PyTorch."""

import itertools

import jax
import numpy as np
import pytest

import treemod as tm
from examples import llama
from treemod.tools.generating.sampling import Sampling, kept_logits

pytestmark = pytest.mark.pretrained

QUESTIONS = ["What is the capital of France?", "Tell me a long story about a printing press.", "Hi"]


def test_greedy_tokens_with_padding_on_either_side(torch, transformers):
    folder = llama.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    expected = theirs.generate(**batch, max_new_tokens=16, do_sample=False)
    expected = expected[:, batch.input_ids.shape[1] :].numpy()

    model, stop = llama.pretrained(folder), tokenizer.eos_token_id
    ends = [row.index(stop) + 1 if stop in row else 16 for row in expected.tolist()]
    assert min(ends) < 16 == max(ends)
    for side in ("left", "right"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="np")
        tokens, lengths = tm.generate(model, batch.input_ids, 16, batch.attention_mask, stop=stop)
        np.testing.assert_array_equal(tokens, expected)  # it pads with its stop token too
        assert lengths.tolist() == ends


def test_top_k_and_top_p_keep_the_same_tokens(torch, transformers):
    logits = np.random.default_rng(0).normal(0, 4, (4, 49_152)).astype("float32")
    logits[1] = logits[1].astype(jax.numpy.bfloat16)  # which has many ties
    logits[2, 30:], logits[3] = -np.inf, logits[3].round() - 20
    for heat, k, p in itertools.product([0.6, 1.0], [1, 50, 10**6], [0.01, 0.5, 0.9, 1.0]):
        expected = transformers.TemperatureLogitsWarper(heat)(None, torch.tensor(logits))
        expected = transformers.TopKLogitsWarper(k)(None, expected)
        expected = transformers.TopPLogitsWarper(p)(None, expected) if p < 1 else expected
        sampling = Sampling(np.float32(heat), np.int32(k), np.float32(p), None)
        kept = np.isfinite(jax.jit(kept_logits)(logits, sampling))
        theirs = expected.isfinite().numpy()
        if p < 1:  # PyTorch's sort leaves open which of several equal logits come first
            kept, theirs = (np.sort(np.where(x, logits, -np.inf)) for x in (kept, theirs))
        np.testing.assert_array_equal(kept, theirs, err_msg=f"{heat}, {k}, {p}")
