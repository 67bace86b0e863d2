"""`Initializer` as a value."""

import numpy as np
import pytest

import treemod as tm


def test_a_shape_is_an_int_or_any_sequence_of_them():
    for shape in (3, np.int64(3), (3,), [3], np.array([3])):
        assert tm.Initializer(abs, shape) == tm.Initializer(abs, (3,))
    assert tm.Initializer(abs, 3) != tm.Initializer(abs, 3, np.dtype("float64"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ones(2),), "function of a key"),
        ((abs, None, "float32"), "dtype but no shape"),
        ((abs, (2.0,)), "tuple of integers"),
        ((abs, (-1, 2)), "negative"),
    ],
)
def test_bad_arguments(args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tm.Initializer(*args)


def test_it_cannot_be_changed():
    with pytest.raises(AttributeError, match="cannot be changed"):
        tm.Initializer(abs).shape = (2,)
    with pytest.raises(AttributeError, match="cannot be changed"):
        del tm.Initializer(abs).f
