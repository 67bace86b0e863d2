"""What the second release stored opens whole, and goes on as it did in that release."""

import pytest

import treemod as tm
from tests.release import second_cases
from tests.release.recorded import (
    SECOND_PICKLES,
    SECOND_VALUES,
    assert_as_released,
    second_checkpoint,
    unpickle,
)
from tests.release.second_cases import CASES, FROZEN

# The release warned of 16-bit weights and of 16-bit averages, and stored them all the same.
pytestmark = pytest.mark.filterwarnings(
    "ignore:The average is bfloat16", "ignore:Trainable weights are"
)


def from_pickle(name):
    return unpickle(name, SECOND_PICKLES)


def from_checkpoint(name):
    case = CASES[name]
    return tm.load(case.build(1, **case.options_to_load), second_checkpoint(name))


@pytest.mark.parametrize("open_state", [from_pickle, from_checkpoint])
@pytest.mark.parametrize("name", CASES)
def test_a_run_opens_whole_and_goes_on(name, open_state):
    if name == "nnx" and second_cases.nnx is None:
        pytest.skip("flax.nnx does not import with this JAX")
    case, state = CASES[name], open_state(name)
    options = {"file": SECOND_VALUES, "may_widen": case.may_widen}
    assert_as_released(f"{name} stored", second_cases.leaves(state), 0, may_grow=True, **options)
    assert_as_released(f"{name} next", case.go_on(state), case.tolerance, **options)


@pytest.mark.parametrize("name", FROZEN)
def test_a_model_that_was_frozen_before_init_gets_the_same_weights_and_frozen_paths(name):
    model = from_pickle(name)
    assert not model.initialized
    assert_as_released(name, second_cases.finish_init(model), file=SECOND_VALUES)
