"""MaxPool, AvgPool and Flatten."""

import contextlib
import itertools

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data

IMAGES = data(2, 5, 6, 4)


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (tm.nn.MaxPool((2, 2)), lambda x: fnn.max_pool(x, (2, 2))),
        (tm.nn.MaxPool((3, 3), 2, 1), lambda x: fnn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)),
        (tm.nn.AvgPool([2, 3], 2, "SAME"), lambda x: fnn.avg_pool(x, (2, 3), (2, 2), "SAME")),
        (
            tm.nn.AvgPool((3, 3), padding="SAME", count_include_pad=False),
            lambda x: fnn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
        ),
    ],
)
def test_pools_match_flax(layer, reference):
    assert_matches(layer, lambda _, x: reference(x), IMAGES)


@pytest.mark.parametrize("batch", [(), (1, 1)])
def test_padding_never_wins_among_negative_integers(batch):
    x = np.array([-3, -1, -2], np.int8).reshape(*batch, 3, 1)
    y = tm.nn.MaxPool((2,), padding=1)(x)
    assert_close(y, np.array([-3, -1, -1, -2], np.int8).reshape(*batch, 4, 1))


@pytest.mark.parametrize(("dtype", "result"), [(np.uint8, np.float32), (jnp.bfloat16,) * 2])
def test_averages_are_summed_in_float32(dtype, result):
    y = jax.jit(tm.nn.AvgPool((1000,)))(np.full((1000, 1), 200, dtype))
    assert (y.dtype, y.item()) == (result, pytest.approx(200))


def test_a_window_of_padding_alone_is_refused_just_where_it_has_no_value():
    x, counted = np.ones((4, 1), np.float32), {"count_include_pad": False}
    for size, stride, before, after in itertools.product((1, 2), (1, 3), range(3), range(3)):
        padded = np.pad(x[:, 0], (before, after))
        is_empty = not all(
            padded[i : i + size].any() for i in range(0, len(padded) - size + 1, stride)
        )
        settings = (size,), stride, [(before, after)]
        for pool in (tm.nn.MaxPool(*settings), tm.nn.AvgPool(*settings, **counted)):
            refusal = pytest.raises(ValueError, match=f"Pad by at most {size - 1}")
            with refusal if is_empty else contextlib.nullcontext():
                jax.eval_shape(pool, x)
    assert tm.nn.MaxPool((2,), 2, 1)(x).tolist() == [[1]] * 3
    assert tm.nn.AvgPool((2,), 2, 2)(x).tolist() == [[0], [1], [1], [0]]


def test_flatten():
    assert_close(tm.nn.Flatten()(IMAGES), IMAGES.reshape(2, 120))
    for batch in [(), (0,), (2, 3)]:
        assert jax.eval_shape(tm.nn.Flatten(-3), data(*batch, 5, 6, 4)).shape == (*batch, 120)


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (lambda: tm.nn.MaxPool(2), TypeError, r"`\(2, 2\)` for images"),
        (lambda: tm.nn.AvgPool((2, 2), padding="REFLECT"), ValueError, "cannot pad"),
        (lambda: jax.eval_shape(tm.nn.MaxPool((7, 7)), IMAGES), ValueError, "does not fit"),
        (lambda: tm.nn.Flatten()(data(3)), ValueError, r"axis 1, which .* \(3,\) lacks"),
    ],
)
def test_bad_arguments(run, error, message):
    with pytest.raises(error, match=message):
        run()
