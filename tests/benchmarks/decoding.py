"""What one token costs with a key-value cache."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm
from examples import llama
from tests.benchmarks.dispatch import stepper
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result

WIDTH, HEADS, DEPTH, BATCH, LENGTH = 256, 4, 12, 4, 1024
TOKENS = 32


def decode(weights, caches, x):
    y, model = weights.merge(caches).apply(x)
    return model.caches(), y


def scan_against_list():
    layer = tm.nn.MultiHeadAttention(WIDTH, HEADS, causal=True, rotary=True, features_in=WIDTH)
    scan = tm.nn.Scan(layer, DEPTH).init(0)
    x, contenders, memory, outputs = jnp.ones((BATCH, 1, WIDTH)), {}, {}, []
    for name, model in {"list": tm.nn.Sequential(*scan).init(0), "treemod": scan}.items():
        model = model.at[tm.nn.MultiHeadAttention].apply(lambda a: a.with_cache(BATCH, LENGTH))
        weights, caches = model.parameters(), model.caches()
        size = caches.tabulate().total_bytes
        step = jax.jit(decode, donate_argnums=1).lower(weights, caches, x).compile()
        with jax.default_matmul_precision("highest"):
            outputs.append(jax.jit(decode)(weights, caches, x)[1])
        contenders[name] = stepper(lambda c, f=step, w=weights: f(w, c, x), caches)
        memory[name] = step.memory_analysis().temp_size_in_bytes / 1e6
    assert jnp.allclose(*outputs, atol=1e-4), "the two steps should compute the same"
    yield Result("a decoding step under `Scan`", race(contenders, rounds=60), "list", 1.5)
    yield Result(
        "its temporaries", memory | {"the cache": size / 1e6}, "the cache", 0.25, unit="MB"
    )


def against_transformers():
    """Greedy tokens from SmolLM2 in float32, for the example's three prompts in one batch."""
    import torch
    from tokenizers import Tokenizer
    from transformers import LlamaForCausalLM

    folder = llama.fetch("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids, real = llama.padded(Tokenizer.from_file(str(folder / "tokenizer.json")), llama.PROMPTS)
    ours = llama.pretrained(folder)
    theirs = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs.generation_config.eos_token_id = None
    given = {"input_ids": torch.tensor(ids).long(), "attention_mask": torch.tensor(real)}
    contenders = {
        "treemod": lambda: np.asarray(llama.generate(ours, ids, real, TOKENS)),
        "transformers": lambda: theirs.generate(**given, max_new_tokens=TOKENS)[:, -TOKENS:],
    }
    assert np.array_equal(*(f() for f in contenders.values())), "the tokens should be the same"
    rates = {name: len(ids) * TOKENS / cost for name, cost in race(contenders, rounds=5).items()}
    yield Result("SmolLM2's tokens in a second", rates, "transformers", unit="tokens/s")


def run():
    yield from scan_against_list()
    if jax.default_backend() != "cpu":
        print("     SmolLM2 against transformers is measured on a CPU only.")
    elif importlib.util.find_spec("transformers"):
        yield from against_transformers()
    else:
        print("     SmolLM2 against transformers needs the `parity` extra.")
