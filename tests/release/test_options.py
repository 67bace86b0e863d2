"""A layer that the second release pickled, with options or without, is the layer of today."""

import jax
import pytest

import treemod as tm
from tests.release.options import layers
from tests.release.recorded import SECOND_OPTIONS, unpickle
from tests.trees import assert_close
from treemod import nn

LAYERS = layers()


@pytest.mark.parametrize("name", LAYERS)
def test_it_has_the_structure_of_today(name):
    assert jax.tree.structure(unpickle(name, SECOND_OPTIONS)) == jax.tree.structure(LAYERS[name])


def test_a_subclass_with_a_field_named_as_an_option_opens_with_a_warning():
    with pytest.warns(UserWarning, match="Tempered was pickled with a field 'scale' of its own"):
        old = unpickle("subclass", SECOND_OPTIONS)
    new = tm.load(nn.MultiHeadAttention(4, 2, features_in=4), old.state_dict())
    assert (old.scale, new.scale) == (2, None)
    assert_close(new.state_dict(), old.state_dict())
