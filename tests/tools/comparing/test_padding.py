"""Padding that sees no key is passed over, and no mistake hides behind it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import data, randomized
from treemod import nn

pytestmark = pytest.mark.slow

X = data(2, 4, 4)
LEFT = np.array([[0, 1, 1, 1], [0, 0, 1, 1]], bool)
CAUSAL = np.tri(4, dtype=bool) & LEFT[:, None, None, :]


class Eager(tm.Module):
    """Attention as others write it: a query that sees no key gets the mean of all, or NaN."""

    query: tm.Module
    key: tm.Module
    value: tm.Module
    out: tm.Module
    hidden: float

    def __call__(self, x, mask):
        scores = jnp.where(mask[:, 0], self.query(x) @ self.key(x).mT / 2, self.hidden)
        return self.out(jax.nn.softmax(scores) @ self.value(x))


class Block(tm.Module):
    attention: tm.Module
    mlp: tm.Module

    def __call__(self, x, mask):
        return self.mlp(x + self.attention(x, mask=mask))


class Net(tm.Module):
    blocks: tm.Module | list
    head: object

    def __call__(self, x, mask):
        for block in self.blocks if isinstance(self.blocks, list) else [self.blocks]:
            x = block(x, mask)
        return self.head(x)


def models(head=jnp.sin, hidden=-1e30, depth=2):
    block = Block(nn.MultiHeadAttention(4, 1), nn.Sequential(nn.Linear(4), jax.nn.relu))
    ours = randomized(Net(nn.Scan(block, depth), head), X, CAUSAL).eval()
    parts = [(b.attention, b.mlp) for b in ours.blocks]
    blocks = [Block(Eager(a.query, a.key, a.value, a.out, hidden), mlp) for a, mlp in parts]
    return ours, Net(blocks, head).init(0).eval()


def pooled(x):
    return (x * LEFT[..., None]).sum(1)


@pytest.mark.parametrize(
    "options",
    [{}, {"hidden": -np.inf, "depth": 1}, {"head": pooled}, {"head": lambda x: x[..., 0]}],
)
def test_a_right_port_passes(options):
    result = tm.compare(*models(**options), (X, CAUSAL))
    assert result.first is None and "Not compared: 3 of 8 tokens" in str(result)


def test_padding_on_the_right_of_an_encoder():
    keys = LEFT[:, None, None, ::-1]
    assert tm.compare(*models(), (X, keys & keys.mT), other_inputs=(X, keys)).first is None


@pytest.mark.parametrize("path", ["blocks.0.attention.out", "blocks.0.mlp.0", "blocks.1.mlp.0"])
def test_a_wrong_weight_is_still_found(path):
    ours, theirs = models()
    wrong = theirs.map(lambda w: w + 0.01, f"{path}.bias")
    assert tm.compare(ours, wrong, (X, CAUSAL)).first == path


def hiding(token):
    is_shown = np.arange(4) != token
    return CAUSAL & is_shown & is_shown[:, None]


@pytest.mark.parametrize(
    "mask",
    [
        ~CAUSAL & np.tri(4, dtype=bool),
        CAUSAL & ~np.eye(4, dtype=bool),
        CAUSAL & np.array([True, False])[:, None, None, None],
        hiding(2),
        hiding(3),
    ],
)
def test_a_wrong_mask_does_not_make_padding_of_real_tokens(mask):
    result = tm.compare(*models(), (X, mask), other_inputs=(X, CAUSAL))
    assert result.first == "blocks.0.attention.out"


def test_padding_that_reaches_the_result_is_a_difference():
    ours, theirs = models(head=lambda x: x.mean(1))
    result = tm.compare(ours, theirs, (X, CAUSAL))
    assert result.first == "blocks.0.attention.out"
    assert "compare on inputs without any" in " ".join(str(result).split())
    unpadded = tm.compare(ours, theirs, (X, np.tri(4, dtype=bool)[None, None]))
    assert unpadded.first is None and "padding" not in str(unpadded).lower()


@pytest.mark.parametrize(
    ("right", "hidden"),
    [
        (np.tri(4, dtype=bool) & np.kron(np.eye(2, dtype=bool), np.ones((2, 2), bool)), 1),
        (np.tri(4, dtype=bool) | (np.arange(4) < 2), 3),
    ],
    ids=["the end of a packed sequence", "the end after a prefix"],
)
def test_a_hidden_token_that_no_other_would_see_is_not_padding(right, hidden):
    ours, theirs = models()
    keep = np.arange(4) != hidden
    wrong = right & keep & keep[:, None]
    inputs = [(X, np.broadcast_to(mask, (2, 1, 4, 4))) for mask in (wrong, right)]
    assert tm.compare(ours, theirs, inputs[0], other_inputs=inputs[1]).first is not None
