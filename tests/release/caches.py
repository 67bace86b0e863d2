"""Caches in the middle of decoding, as each release stored them. It runs with either release."""

import jax
import numpy as np

from treemod import nn

X = np.sin(np.arange(48, dtype=np.float32) ** 2).reshape(2, 6, 4)
REAL = np.array([[0, 1, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1]], bool)
WHOLE, STRICT = REAL[:, None, None], np.tri(6, k=-1, dtype=bool)[None, None]
POSITIONS = np.array([[0, 1, 2, 3, 4, 5], [7, 9, 20, 21, 22, 23]])
step = jax.jit(lambda model, *inputs, **options: model.apply(*inputs, **options))

# The arguments for the first three tokens, and for the fourth.
FIRST = {"whole_mask": [{"mask": WHOLE}] * 2}
SECOND = FIRST | {
    "own_mask": [{"mask": WHOLE[..., :3]}, {"mask": WHOLE[..., 3:4]}],
    "bias": [{"bias": np.where(WHOLE, 0, -np.inf)}] * 2,
    "strict": [{"mask": STRICT[:, :, :3]}, {"mask": STRICT[:, :, 3:4]}],
    "positions": [{"positions": POSITIONS[:, :3]}, {"positions": POSITIONS[:, 3:4]}],
    "cross": None,
}


def empty(name, seed):
    if name == "cross":
        return nn.MultiHeadAttention(4, 1).init(seed, X).with_cache(2, 6, cross=True)
    model = nn.Scan(nn.MultiHeadAttention(4, 1, causal=True, rotary=True), 2).init(seed, X)
    return model.at["block"].apply(lambda layer: layer.with_cache(2, 6))


def stored(name):
    if name == "cross":
        return step(empty(name, 0), X[:, :1], X, mask=WHOLE)[1]
    prompt, token = SECOND[name]
    return step(step(empty(name, 0), X[:, :3], **prompt)[1], X[:, 3:4], **token)[1]
