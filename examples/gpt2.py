"""Load a pretrained GPT-2, generate for a padded batch, and fine-tune it with LoRA.

    python examples/gpt2.py [PROMPT ...] [--model NAME_OR_FOLDER] [--adapter FILE]

The weights are OpenAI's GPT-2 (Radford et al., 2019), or Hugging Face's distillation of it.
"""

import argparse
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treemod as tm

LESSON = (
    "A model in treemod is an immutable pytree, so every JAX transform takes it as it is, and it "
    "costs no more than a dict of arrays."
)


class Block(tm.Module):
    def __init__(self, width, heads, rate):
        self.ln_1 = tm.nn.LayerNorm(width, epsilon=1e-5)
        self.attn = tm.nn.MultiHeadAttention(
            width, heads, causal=True, dropout_rate=rate, features_in=width
        )
        self.ln_2 = tm.nn.LayerNorm(width, epsilon=1e-5)
        self.mlp = tm.nn.MLP([4 * width, width], jax.nn.gelu, features_in=width)
        self.drop = tm.nn.Dropout(rate)

    def __call__(self, x, **masks):
        x += self.drop(self.attn(self.ln_1(x), **masks))
        return x + self.drop(self.mlp(self.ln_2(x)))


class GPT2(tm.Module):
    """By default the smallest GPT-2; DistilGPT-2 has `depth=6`.

    Takes ids, and for a padded batch which of them are real. Gives logits.
    """

    depth: int = 12
    width: int = 768
    heads: int = 12
    vocabulary: int = 50257
    context: int = 1024
    rate: float = 0.1

    def __post_init__(self):
        self.wte = tm.nn.Embed(self.vocabulary, self.width)
        self.wpe = tm.nn.Embed(self.context, self.width)
        self.drop = tm.nn.Dropout(self.rate)
        self.h = [Block(self.width, self.heads, self.rate) for _ in range(self.depth)]
        self.ln_f = tm.nn.LayerNorm(self.width, epsilon=1e-5)

    def __call__(self, ids, real=None):
        positions, masks = jnp.arange(ids.shape[1])[None], {}
        if real is not None:  # padding takes up no position
            positions, masks = real.cumsum(-1) - real, {"mask": real[:, None, None]}
        if (cached := self.h[0].attn.cache_lengths) is not None:
            positions += cached[:, None]
        x = self.drop(self.wte(ids) + self.wpe(positions))
        for block in self.h:
            x = block(x, **masks)
        return self.wte.attend(self.ln_f(x))  # the head is tied to the embedding


OUR_NAMES = {
    "transformer.": "",
    "attn.c_proj": "attn.out",
    "mlp.c_fc": "mlp.layers.0",
    "mlp.c_proj": "mlp.layers.1",
}


def rename(name):
    if name.endswith((".attn.bias", ".attn.masked_bias")):  # the causal mask, not a weight
        return None
    if ".c_attn." in name:  # three projections, fused
        return tuple(rename(name.replace("c_attn", part)) for part in ("query", "key", "value"))
    for theirs, ours in OUR_NAMES.items():
        name = name.replace(theirs, ours)
    return name


def pretrained(folder):
    """The model in a Hugging Face folder, ready to predict."""
    config = json.loads((folder / "config.json").read_bytes())
    sizes = (config[key] for key in ("n_layer", "n_embd", "n_head", "vocab_size", "n_positions"))
    model = GPT2(*sizes, device="meta").init(0)  # only shapes: nothing is allocated or drawn
    # This model's dense layers are `Conv1D`s, whose weights are `(in, out)` as ours are.
    options = tm.from_torch(model, rename=rename, keep_layout=tm.nn.Linear)
    return tm.load(model, folder, **options).eval()


def complete(model, tokenizer, texts, count=20):
    """Each text with its likeliest next tokens, up to `count` or to the end of a document."""
    end = tokenizer.token_to_id("<|endoftext|>")
    rows = [row.ids or [end] for row in tokenizer.encode_batch(texts)]  # it also starts a document
    length = max(map(len, rows))
    if length + count > model.context:
        raise ValueError(f"A prompt has at most {model.context - count} tokens, not {length}.")
    ids = [row + [end] * (length - len(row)) for row in rows]
    real = [np.arange(length) < len(row) for row in rows]
    tokens, _ = tm.generate(model, ids, count, mask=real, stop=end)
    return tokenizer.decode_batch([a + b for a, b in zip(rows, tokens.tolist(), strict=True)])


def with_lora(model, rank=8):
    """The model frozen, with a trainable low-rank update on each query and value projection."""
    projections = model.freeze().at["**.attn.query", "**.attn.value"]
    return projections.apply(lambda layer: tm.nn.LoRA(layer, rank)).init(0)


@jax.jit
def train_step(model, opt, ids):
    def loss(model):
        logits = model(ids[:, :-1])  # frozen, its Dropout layers do nothing
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

    value, grads = tm.value_and_grad(loss)(model)
    model, opt = opt.update(grads, model)
    return model.trainable_parameters(), opt, value


def fine_tune(model, ids, steps):
    """The trained model, and the loss at each step."""
    opt, losses = tm.Optimizer(optax.adam(3e-3)).init(model), []
    for _ in range(steps):
        adapter, opt, loss = train_step(model, opt, ids)
        model = model.merge(adapter)
        losses.append(float(loss))
    return model, losses


def fetch(model):
    """The folder of a model: the one named, or else a download from huggingface.co."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def main(argv=None):
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate with GPT-2, and teach it a sentence.")
    parser.add_argument("prompts", nargs="*", default=["A model in treemod is", "Paris is"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--adapter", help="a file to save the LoRA weights in")
    args = parser.parse_args(argv)

    folder = fetch(args.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    lesson = np.int32([tokenizer.encode(LESSON).ids])

    def show(title, model):
        for text in complete(model, tokenizer, args.prompts):
            print(f"{title}: {text}")

    base = pretrained(folder)
    print(base.tabulate(lesson, depth=2))
    show("Before", base)

    model, losses = fine_tune(with_lora(base), lesson, steps=25)
    print(f"Loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at last")
    if args.adapter:  # saved alone, and put back on the base as another program would
        tm.save(model.trainable_parameters(), args.adapter)
        model = with_lora(base)
        model = model.merge(tm.load(model.trainable_parameters(), args.adapter))
    show("After", model)


if __name__ == "__main__":
    main()
