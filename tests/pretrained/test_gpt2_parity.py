"""GPT-2 and DistilGPT-2 against Hugging Face transformers on PyTorch."""

import re

import jax
import numpy as np
import pytest

from examples import gpt2

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
def test_logits_and_greedy_tokens(torch, transformers, name):
    from tokenizers import Tokenizer

    folder = gpt2.fetch(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = np.int32([tokenizer.encode("The history of the printing press begins in").ids])
    theirs = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    model = gpt2.pretrained(folder)

    prompt = torch.tensor(ids, dtype=torch.long)
    logits = jax.jit(lambda model, ids: model(ids))(model, ids)
    expected = theirs(prompt).logits.numpy()
    print(f"Largest difference: {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)

    tokens = theirs.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20, do_sample=False
    )[:, ids.shape[1] :].numpy()
    assert len(set(tokens[0])) > 8  # a run of one token would prove little
    texts = ["Paris is", tokenizer.decode(ids[0])]  # the first is padded
    completed = gpt2.complete(model, tokenizer, texts)
    assert completed[1] == tokenizer.decode([*ids[0], *tokens[0]])
    short = torch.tensor([tokenizer.encode(texts[0]).ids])
    alone = theirs.generate(short, attention_mask=torch.ones_like(short), max_new_tokens=20)
    assert completed[0] == tokenizer.decode(alone[0].tolist())


def test_the_example_learns_its_sentence_and_reloads_the_adapter(capsys, tmp_path):
    adapter = tmp_path / "adapter.safetensors"
    gpt2.main(["--adapter", str(adapter)])
    output = capsys.readouterr().out
    first, last = map(float, re.findall(r"(\S+) at (?:first|last)", output))
    assert last < first / 4
    assert "After: A model in treemod is an immutable pytree" in output
    assert adapter.stat().st_size < 1e6
