"""Port a Llama from transformers, generate for a padded batch, fine-tune it, and send it back.

    python examples/llama.py [PROMPT ...] [--model NAME_OR_FOLDER] [--bits 8|4]
        [--temperature T] [--top-k K] [--top-p P] [--seed N] [--output FOLDER]

The default weights are Hugging Face's SmolLM2 (Allal et al., 2025).
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax

import treemod as tm

PROMPTS = ["A model in treemod is", "The history of the printing press begins in", "Paris is"]
LESSONS = [
    "A model in treemod is an immutable pytree, so every JAX transform takes it as it is.",
    "It costs what a dict of arrays costs.",
]
FILES = ["generation_config.json", "*_tokens*.json", "tokenizer*", "chat_template*"]


def rotary_frequencies(config, head_dim):
    """Llama 3 slows down the pairs that turn only a few times over its first context length."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    usual = rope.get("rope_theta", 10_000) ** (-np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return usual
    if kind != "llama3":
        raise ValueError(f"This example has no rotary scaling of the type {kind!r}.")
    turns = usual * rope["original_max_position_embeddings"] / (2 * np.pi)
    span = rope["low_freq_factor"], rope["high_freq_factor"]
    return usual * np.interp(turns, span, [1 / rope["factor"], 1])


class GatedMLP(tm.Module):
    def __init__(self, width, hidden, use_bias):
        self.gate_proj = tm.nn.Linear(hidden, features_in=width, use_bias=use_bias)
        self.up_proj = tm.nn.Linear(hidden, features_in=width, use_bias=use_bias)
        self.down_proj = tm.nn.Linear(width, features_in=hidden, use_bias=use_bias)

    def __call__(self, x):
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(tm.Module):
    def __init__(self, config):
        width, heads = config["hidden_size"], config["num_attention_heads"]
        head_dim = config.get("head_dim") or width // heads
        self.input_layernorm = tm.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        self.self_attn = tm.nn.MultiHeadAttention(
            width,
            heads,
            num_kv_heads=config.get("num_key_value_heads"),
            qkv_features=heads * head_dim,
            causal=True,
            rotary_frequencies=rotary_frequencies(config, head_dim),
            use_bias=config.get("attention_bias", False),
            features_in=width,
        )
        self.post_attention_layernorm = tm.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        self.mlp = GatedMLP(width, config["intermediate_size"], config.get("mlp_bias", False))

    def __call__(self, x, mask):
        x += self.self_attn(self.input_layernorm(x), mask=mask)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(tm.Module):
    """Takes ids, and gives logits.

    In a padded batch, `real` says which ids are no padding. If several texts are packed into one
    row, `documents` has the number of each id's text.
    """

    def __init__(self, config):
        if (config["model_type"], config["hidden_act"]) != ("llama", "silu"):
            raise ValueError("This example needs the `model_type` 'llama', with 'silu'.")
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.embed_tokens = tm.nn.Embed(vocabulary, width)
        self.layers = tm.nn.Scan(Block(config), config["num_hidden_layers"])
        self.norm = tm.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        self.lm_head = None
        if not config.get("tie_word_embeddings"):
            self.lm_head = tm.nn.Linear(vocabulary, features_in=width, use_bias=False)

    def __call__(self, ids, real=None, documents=None):
        mask = None if real is None else real[:, None, None]
        if documents is not None:  # rotary positions are relative, so they need not start again
            same = documents[:, None, :, None] == documents[:, None, None]
            mask = same if mask is None else same & mask
        x = self.norm(self.layers(self.embed_tokens(ids), mask))
        return self.embed_tokens.attend(x) if self.lm_head is None else self.lm_head(x)


PROJECTIONS = {".query": ".q_proj", ".key": ".k_proj", ".value": ".v_proj", ".out": ".o_proj"}


def our_name(name):
    for ours, theirs in PROJECTIONS.items():
        name = name.replace(theirs, ours)
    return name.removeprefix("model.")


def their_name(name):
    for ours, theirs in PROJECTIONS.items():
        name = name.replace(ours, theirs)
    return name if name.startswith("lm_head") else f"model.{name}"


def read_config(folder):
    return json.loads((folder / "config.json").read_bytes())


def pretrained(folder, dtype="float32"):
    """The model in a Hugging Face folder, ready to predict."""
    model = Llama(read_config(folder)).to("meta", dtype).init(0)  # only shapes so far
    return tm.load(model, folder, **tm.from_torch(model, rename=our_name)).eval()


def quantized(model, bits, group_size=32):
    """The model with its projections in this many bits. The embedding always gets 8."""
    model = model.at[tm.nn.Linear].apply(lambda layer: tm.nn.Quantized(layer, bits, group_size))
    return model.at[tm.nn.Embed].apply(lambda layer: tm.nn.Quantized(layer, 8, group_size))


def export(model, source, folder):
    """Write a folder like `source`, in float32 so that no update is rounded away."""
    model = model.to("float32")
    if model.at[tm.nn.LoRA].get():
        model = model.at[tm.nn.LoRA].apply(lambda layer: layer.merged())
    folder.mkdir(parents=True, exist_ok=True)
    weights = tm.to_torch(model, rename=their_name)
    tm.save(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = read_config(source) | {"dtype": "float32", "torch_dtype": "float32"}
    config["vocab_size"] = len(weights["model.embed_tokens.weight"])
    config["tie_word_embeddings"] = model.lm_head is None
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    for file in itertools.chain(*map(source.glob, FILES)):
        shutil.copyfile(file, folder / file.name)


def padded(tokenizer, texts):
    """The ids, padded on the left, and which of them are real."""
    tokenizer.enable_padding(direction="left")
    rows = tokenizer.encode_batch(texts)
    return np.int32([row.ids for row in rows]), np.bool([row.attention_mask for row in rows])


def packed(tokenizer, texts):
    """The ids of all the texts in one row, which of them are real, and the text that each is in."""
    rows = [tokenizer.encode(text).ids for text in texts]
    ids = np.int32([np.concatenate(rows)])
    return ids, np.ones(ids.shape, bool), np.repeat(range(len(rows)), [*map(len, rows)])[None]


def stop_tokens(folder):
    """The ids that end an answer."""
    file = folder / "generation_config.json"
    config = read_config(folder) | (json.loads(file.read_bytes()) if file.exists() else {})
    return () if config.get("eos_token_id") is None else np.ravel(config["eos_token_id"]).tolist()


def with_lora(model, rank=8):
    """The model frozen, with a trainable low-rank update on each query and value projection."""
    projections = model.freeze().at["**.self_attn.query", "**.self_attn.value"]
    return projections.apply(lambda layer: tm.nn.LoRA(layer, rank)).init(0)


def loss(model, ids, real, documents=None):
    """The mean loss for each next token of the same text, and what the metrics need."""
    logits = model(ids, real, documents)[:, :-1].astype("float32")
    labels, counts = ids[:, 1:], real[:, :-1] & real[:, 1:]
    if documents is not None:
        counts &= documents[:, :-1] == documents[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return losses.mean(where=counts), (losses, logits, labels, counts)


OPTIMIZER = optax.adam(3e-3)


@jax.jit
def train_step(model, opt, metrics, *batch):
    grads, (losses, logits, labels, counts) = tm.grad(loss, has_aux=True)(model, *batch)
    model, opt = opt.update(grads, model)
    metrics = {
        "loss": metrics["loss"].update(losses, weights=counts),
        "accuracy": metrics["accuracy"].update(logits, labels, weights=counts),
    }
    return model.trainable_parameters(), opt, metrics


def fine_tune(model, *batch, rounds=4, steps=5):
    """The trained model. It prints the running metrics of each round of steps."""
    opt = tm.Optimizer(OPTIMIZER).init(model)
    for done in range(steps, rounds * steps + 1, steps):
        metrics = {"loss": tm.metrics.Mean(), "accuracy": tm.metrics.Accuracy()}
        for _ in range(steps):
            adapter, opt, metrics = train_step(model, opt, metrics, *batch)
            model = model.merge(adapter)
        print(f"Step {done}:", ", ".join(f"{k} {m.compute():.2f}" for k, m in metrics.items()))
    return model


def fetch(model):
    """The folder of a model: the one named, or else a download from huggingface.co."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(
        snapshot_download(model, allow_patterns=["config.json", "model*.safetensors*", *FILES])
    )


def main(argv=None):
    """Gives the fine-tuned model."""
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate with a Llama, and teach it two lines.")
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--bits", type=int, choices=[8, 4], help="quantize the weights")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0, it samples")
    parser.add_argument("--top-k", type=int, help="sample from this many likeliest tokens")
    parser.add_argument("--top-p", type=float, help="sample from the likeliest that sum to this")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a folder to write, for transformers to load")
    args = parser.parse_args(argv)

    folder = fetch(args.model)
    if args.output and args.output.resolve() == folder.resolve():
        parser.error("--output would overwrite the model that is read. Name another folder.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    lessons, (ids, real) = packed(tokenizer, LESSONS), padded(tokenizer, args.prompts)
    options = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    options |= {"rng": args.seed, "stop": stop_tokens(folder)}

    def show(title, model):
        tokens, lengths = tm.generate(model, ids, 12, real, **options)
        for prompt, row, length in zip(args.prompts, tokens.tolist(), lengths, strict=True):
            print(f"{title}: {prompt + tokenizer.decode(row[:length])!r}")

    model = pretrained(folder, "bfloat16")
    model = with_lora(quantized(model, args.bits) if args.bits else model)  # adapters start at zero
    print(tm.plan(model, tm.Inputs(*lessons), optimizer=OPTIMIZER, loss=lambda *a: loss(*a)[0]))
    show("Before", model)
    model = fine_tune(model, *lessons)
    show("After", model)
    if args.output:
        export(model, folder, args.output)
    return model


if __name__ == "__main__":
    main()
