"""A seed gives the weights and the keys that it gave in the release."""

import pytest

from tests.release.recorded import assert_as_released
from tests.release.seeds import KEYS, WEIGHTS


@pytest.mark.parametrize("name", WEIGHTS)
def test_initial_weights(name):
    assert_as_released(name, WEIGHTS[name]())


@pytest.mark.parametrize("name", KEYS)
def test_keys(name):
    assert_as_released(name, KEYS[name]())
