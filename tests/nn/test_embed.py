"""Embed."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized

IDS = np.array([[0, 4, 4], [2, 1, 0]])


@pytest.fixture(scope="module")
def layer():
    return randomized(tm.nn.Embed(5, 4), IDS)


def test_lookup_and_attend_match_flax(layer):
    def both(embed, x):
        return embed(jnp.asarray(IDS)), embed.attend(x)

    def reference(weights, x):
        return fnn.Embed(5, 4).apply({"params": weights}, x, method=both)

    assert_matches(layer, reference, data(2, 3, 4), both)


def test_vectors_start_with_a_length_near_one():
    table = np.asarray(tm.nn.Embed(300, 16).init(0).embedding)
    assert table.std() == pytest.approx(1 / 4, rel=0.05)


@pytest.mark.parametrize("bad", [5, -1, 2**32])
def test_an_id_out_of_range_raises(layer, bad):
    with pytest.raises(IndexError, match=f"ids 0 to 4, but got {bad}"):
        layer(np.array([0, bad]))


def test_a_traced_id_out_of_range_gives_nan(layer):
    rows = jax.jit(layer)(np.array([0, 5, -1, 4]))
    assert np.isnan(np.asarray(rows)).all(-1).tolist() == [False, True, True, False]


def test_narrow_ids_index_a_long_table():
    layer = randomized(tm.nn.Embed(300, 4), IDS)
    assert_close(jax.jit(layer)(np.int8(100)), np.asarray(layer.embedding)[100])


@pytest.mark.parametrize("dtype", [np.float32, bool])
def test_ids_must_be_integers(layer, dtype):
    with pytest.raises(TypeError, match="takes integer ids"):
        layer(IDS.astype(dtype))


def test_a_repeated_id_sums_its_gradient_in_float32_under_autocast(layer):
    loss = lambda layer: layer(np.zeros(1000, int)).astype(np.float32).sum()  # noqa: E731
    grads = jax.jit(tm.grad(loss))(layer.setup_mixed_precision())
    assert np.asarray(grads.embedding)[0].tolist() == [1000] * 4  # bfloat16 would stall at 256


def test_attend_checks_its_input_and_its_table(layer):
    with pytest.raises(ValueError, match="expected 4 input features, but got 3"):
        layer.attend(data(3))
    with pytest.raises(RuntimeError, match="not initialized"):
        tm.nn.Embed(5, 4).attend(data(4))
