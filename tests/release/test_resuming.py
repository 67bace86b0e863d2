"""Training goes on from a checkpoint that the release saved."""

import treemod as tm
from tests.release import cases
from tests.release.recorded import CHECKPOINT, assert_as_released


def test_the_next_step_is_the_one_that_the_release_took():
    state = cases.train(tm.load(cases.training_state(1), CHECKPOINT))
    assert state["opt"].state[0].count == 2
    assert_as_released("resumed", {name: part.state_dict() for name, part in state.items()}, 1e-4)
