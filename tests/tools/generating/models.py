"""Small language models, and what they generate without a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm
from treemod import nn

ROWS = [[3, 1, 4, 1], [5], [9, 2]]


def attention(**options):
    return nn.MultiHeadAttention(8, 2, features_in=8, **{"causal": True} | options)


class Block(tm.Module):
    def __init__(self, **options):
        self.attention, self.drop = attention(**options), nn.Dropout(0.5)

    def __call__(self, x, mask=None):
        return x + 2 * self.drop(self.attention(x, mask=mask))


class Language(tm.Module):
    """It has learned positions if its first block has no rotary ones."""

    def __init__(self, blocks, positions=None):
        self.embed, self.blocks = nn.Embed(11, 8), blocks
        self.positions = positions and nn.Embed(positions, 8)
        self.head = nn.Linear(11, features_in=8)

    def __call__(self, ids, real=None):
        x = 3 * self.embed(ids)
        if self.positions is not None:
            counts = jnp.ones_like(ids) if real is None else real
            cached = self.blocks[0].attention.cache_lengths
            x += 3 * self.positions(
                counts.cumsum(-1) - 1 + (0 if cached is None else cached[:, None])
            )
        for block in self.blocks:
            x = block(x, None if real is None else real[:, None, None])
        return self.head(x)


@functools.cache
def learned():
    return Language([Block()], positions=12).init(0)


class Table(tm.Module):
    """The logits after each token are a row of a table."""

    logits: jax.Array = tm.Buffer.node()

    def __post_init__(self):
        self.attention = attention()

    def __call__(self, ids, real=None):
        return self.logits[ids]


@functools.cache
def _table(size):
    return Table(jnp.zeros((size, size))).init(0)


def table(logits):
    return _table(len(logits)).replace(logits=jnp.asarray(logits, "float32"))


def counting(*changes):
    """A model that counts from 0 to 7 and starts again, but for changes to some rows of logits."""
    logits = np.roll(np.eye(8), 1, 1)
    for index, value in changes:
        logits[index] = value
    return table(logits)


def padded(before, rows=ROWS, length=4):
    """The ids and the mask, with `before(spare slots)` slots of padding on the left."""
    ids, real = np.full((len(rows), length), 7), np.zeros((len(rows), length), bool)
    for index, row in enumerate(rows):
        start = before(length - len(row))
        ids[index, start : start + len(row)], real[index, start : start + len(row)] = row, True
    return ids, real


LEFT, RIGHT, BOTH = padded(lambda n: n), padded(lambda n: 0), padded(lambda n: n // 2)


@jax.jit
def one_pass(model, ids):
    return model.eval()(ids).astype("float32")


def assert_greedy(model, tokens, rows=ROWS, slack=0.0):
    """Each token is the likeliest in one pass over its row alone, with no cache and no mask."""
    tokens = np.asarray(tokens)
    assert len(np.unique(tokens)) > 3  # a run of one token would prove little
    whole = [row + new for row, new in zip(rows, tokens.tolist(), strict=True)]
    logits = np.asarray(one_pass(model, padded(lambda n: 0, whole, max(map(len, whole)))[0]))
    for row, new, each in zip(rows, tokens, logits, strict=True):
        each = each[len(row) - 1 :][: len(new)]
        assert (each[np.arange(len(new)), new] >= each.max(-1) - slack).all()
