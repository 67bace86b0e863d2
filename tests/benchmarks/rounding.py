"""How far weights in fewer bits move SmolLM2's predictions."""

import importlib.util

import jax
import jax.numpy as jnp

import treemod as tm
from examples import llama
from tests.benchmarks.report import Result

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The history of the printing press begins in Mainz, where Johannes Gutenberg, a goldsmith by "
    "trade, combined movable metal type with an oil-based ink and a wooden screw press. Within "
    "fifty years there were workshops in more than two hundred towns, and the price of a book had "
    "fallen so far that students and merchants could own a small library. Scholars in different "
    "countries could now refer to the same page of the same edition.",
    "<|im_start|>user\nExplain why the sky is blue.<|im_end|>\n<|im_start|>assistant\nThe sky "
    "looks blue because air scatters short wavelengths of sunlight more strongly than long ones. "
    "Blue light is spread across the whole sky, while red and yellow light mostly pass straight "
    "through. At sunset the light travels through much more air, so most of the blue is scattered "
    "away before it reaches you.<|im_end|>",
    'def count_words(path):\n    """Count how often each word occurs in a file."""\n    counts = {}'
    "\n    with open(path) as file:\n        for line in file:\n            for word in "
    "line.lower().split():\n                counts[word] = counts.get(word, 0) + 1\n    return "
    "sorted(counts.items(), key=lambda pair: -pair[1])\n",
]


def divergence_from(folder):
    """The float32 model, and a function that gives another's mean KL divergence from it."""
    from tokenizers import Tokenizer

    ids, real = llama.padded(Tokenizer.from_file(str(folder / "tokenizer.json")), TEXTS)
    predict = jax.jit(lambda model: jax.nn.log_softmax(model(ids, real).astype("float32")))
    model = llama.pretrained(folder)
    exact = predict(model)
    return model, lambda other: float(
        (jnp.exp(exact) * (exact - predict(other))).sum(-1)[real].mean()
    )


def run():
    if not importlib.util.find_spec("tokenizers"):
        print("     SmolLM2's predictions need the `pretrained` extra.")
        return
    model, divergence = divergence_from(llama.fetch(SMOLLM2))
    forms = {
        "bfloat16": (lambda: model.to("bf16"), None),
        "8 bits, groups of 32": (lambda: llama.quantized(model, 8), 0.003),
        "8 bits, no groups, `Linear` alone": (
            lambda: model.at[tm.nn.Linear].apply(tm.nn.Quantized),
            0.003,
        ),
        "4 bits, groups of 32": (lambda: llama.quantized(model, 4), None),
    }
    for name, (make, target) in forms.items():
        other = make()
        work = f"KL divergence in {name}, of {other.tabulate().total_bytes / 1e6:.0f} MB"
        yield Result(work, {"treemod": divergence(other)}, at_most=target, unit="nats")
