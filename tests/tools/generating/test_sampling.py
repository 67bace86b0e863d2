"""Sampling against a sort in NumPy, and against the frequencies that it should give."""

import jax
import numpy as np
import pytest

import treemod as tm
from tests.tools.generating.models import table
from treemod.tools.generating.sampling import Sampling, kept_logits

SHARES = np.array([0.1, 0.4, 0.0, 0.3, 0.15, 0.05])


def kept(logits, temperature, top_k, top_p):
    settings = np.float32(temperature), np.int32(top_k), np.float32(top_p), None
    return np.isfinite(jax.jit(kept_logits)(logits, Sampling(*settings)))


def kept_by_sorting(row, temperature, top_k, top_p):
    order = np.argsort(-row, kind="stable")
    ranked = row[order].astype(float)
    shares = np.exp((ranked - ranked[0]) / temperature) * (ranked >= ranked[:top_k][-1])
    before = (shares.cumsum() - shares) / shares.sum()
    return np.isin(np.arange(len(row)), order[(shares > 0) & ((before < top_p) | (top_p == 1))])


@pytest.mark.parametrize("top_p", [1e-9, 0.33, 0.91, 1])
@pytest.mark.parametrize("top_k", [1, 7, 150, 999])
def test_the_tokens_that_are_kept(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, (6, 200)).astype("float32")
    logits[1] = logits[1].round()  # ties, and zeros of both signs
    logits[2], logits[3], logits[4] = logits[2] - 100, logits[3] + 100, 0
    logits[4, 0], logits[5, 4:] = -1, -np.inf
    expected = [kept_by_sorting(row, 0.7, top_k, top_p) for row in logits]
    np.testing.assert_array_equal(kept(logits, 0.7, top_k, top_p), expected)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1, "top_k": 3}, SHARES * (SHARES > 0.1)),
        ({"temperature": 1, "top_p": 0.8}, SHARES * (SHARES > 0.1)),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, SHARES * (SHARES > 0.2)),
        ({"temperature": 1e-37}, SHARES == 0.4),
        ({"temperature": 1e30}, SHARES > 0),
        ({"temperature": 1, "top_p": 1e-99}, SHARES == 0.4),
        ({"temperature": 0, "top_k": 3}, SHARES == 0.4),
    ],
)
def test_frequencies(options, weights):
    with np.errstate(divide="ignore"):
        model = table(np.tile(np.log(SHARES) + 50, (6, 1)))
    tokens = np.asarray(tm.generate(model, np.zeros((100, 1), int), 100, rng=0, **options)[0])
    found, shares = np.bincount(tokens.ravel(), minlength=6) / tokens.size, weights / weights.sum()
    np.testing.assert_array_equal(found > 0, shares > 0)
    np.testing.assert_allclose(found, shares, atol=0.02)
    for same in (tokens[1:] == tokens[:-1], tokens[:, 1:] == tokens[:, :-1]):  # independent draws
        assert same.mean() == pytest.approx(shares @ shares, abs=0.02)
