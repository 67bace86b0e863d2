"""What one token costs: with a key-value cache, and with weights in fewer bits."""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm
from examples import llama
from tests.benchmarks.dispatch import stepper
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result
from tests.benchmarks.rounding import SMOLLM2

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
        weights, caches = model.filter(tm.not_(tm.Cache)), model.caches()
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


def in_each_form(model):
    """By name, the model in each form of weights."""
    forms = {"float32": model, "bfloat16": model.to("bf16")}
    for name, bits, group_size in (("8 bits", 8, None), ("4 bits", 4, 32)):
        quantize = functools.partial(tm.nn.Quantized, bits=bits, group_size=group_size)
        forms[name] = model.at[tm.nn.Linear].apply(quantize)
    return forms


class FeedForward(tm.Module):
    def __post_init__(self):
        self.mlp = llama.GatedMLP(576, 1536, use_bias=False)

    def __call__(self, x):
        return x + self.mlp(x / jnp.linalg.norm(x))


def fewer_bits():
    """One token through the 30 feed-forward blocks of a model of SmolLM2's size."""
    scan, call = tm.nn.Scan(FeedForward(), 30).init(0), jax.jit(lambda model, x: model(x))
    is_newest = jax.__version_info__ >= (0, 12)
    targets = {"8 bits": 0.8, "bfloat16": 1.3 if is_newest else None}
    for where, model in {"`Scan`": scan, "list": tm.nn.Sequential(*scan).init(0)}.items():
        steps = {}
        for name, each in in_each_form(model).items():
            x = jnp.ones((1, 1, 576), "bfloat16" if name == "bfloat16" else "float32")
            steps[name] = lambda each=each, x=x: call(each, x).block_until_ready()
        costs = race(steps, rounds=30)
        base = {"float32": costs.pop("float32")}
        for name, cost in costs.items():
            target = targets.get(name) if model is scan else None
            yield Result(f"one token in {name}, {where}", {"treemod": cost} | base, *base, target)


def lora_memory():
    """XLA's figure for the Llama example's training step, on 256 tokens."""
    config = llama.read_config(llama.fetch(SMOLLM2))
    model, ids = llama.Llama(config).to("meta", "bf16").init(0), np.ones((1, 256), "int32")
    sizes = {}
    for name, base in {"treemod": llama.quantized(model, 8), "bfloat16": model}.items():
        step = jax.jit(tm.grad(llama.loss, has_aux=True))
        found = step.lower(llama.with_lora(base), ids, ids > 0).compile().memory_analysis()
        sizes[name] = (found.argument_size_in_bytes + found.temp_size_in_bytes) / 1e6
    yield Result("training LoRA on 8 bits", sizes, "bfloat16", 1.0, unit="MB")


def against_transformers():
    """Greedy tokens from SmolLM2, for the example's three prompts in one batch."""
    import torch
    from tokenizers import Tokenizer
    from transformers import LlamaForCausalLM

    folder = llama.fetch(SMOLLM2)
    ids, real = llama.padded(Tokenizer.from_file(str(folder / "tokenizer.json")), llama.PROMPTS)
    given = {"input_ids": torch.tensor(ids).long(), "attention_mask": torch.tensor(real)}

    def ours(model):
        return lambda: np.asarray(tm.generate(model, ids, TOKENS, real)[0])

    def theirs(dtype):
        model = LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
        model.generation_config.eos_token_id = None
        return lambda: model.generate(**given, max_new_tokens=TOKENS)[:, -TOKENS:]

    model = llama.pretrained(folder)
    models = {"float32": model, "bfloat16": model.to("bf16")}
    models |= {f"{bits} bits": llama.quantized(model, bits) for bits in (8, 4)}
    peers = {f"transformers in {dtype}": theirs(dtype) for dtype in ("float32", "bfloat16")}
    tokens = ours(model)(), peers["transformers in float32"]()
    assert np.array_equal(*tokens), "the tokens should be the same"
    costs = race({name: ours(each) for name, each in models.items()} | peers, rounds=5)
    rates = {name: len(ids) * TOKENS / cost for name, cost in costs.items()}
    for name in models:
        peer = f"transformers in {'float32' if name == 'float32' else 'bfloat16'}"
        pair = {"treemod": rates[name], peer: rates[peer]}
        yield Result(f"SmolLM2's tokens in a second, in {name}", pair, peer, unit="tokens/s")


def run():
    yield from scan_against_list()
    yield from fewer_bits()
    if jax.default_backend() != "cpu":
        print("     SmolLM2 against transformers is measured on a CPU only.")
    elif importlib.util.find_spec("transformers"):
        yield from against_transformers()
        yield from lora_memory()
    else:
        print("     SmolLM2 against transformers needs the `parity` extra.")
