"""What the second release stored opens whole, and goes on as it did in that release."""

import jax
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
from tests.trees import assert_close

# The release warned of 16-bit averages, and stored them all the same.
pytestmark = pytest.mark.filterwarnings("ignore:The average is bfloat16")


def from_pickle(name):
    return unpickle(name, SECOND_PICKLES)


def from_checkpoint(name):
    case = CASES[name]
    return tm.load(case.build(1, **case.options_to_load), second_checkpoint(name))


@pytest.mark.parametrize("open_state", [from_pickle, from_checkpoint])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_run_opens_whole_and_goes_on(name, open_state):
    if name == "nnx" and second_cases.nnx is None:
        pytest.skip("flax.nnx does not import with this JAX")
    case, state = CASES[name], open_state(name)
    options = {"file": SECOND_VALUES, "may_widen": case.may_widen}
    assert_as_released(f"{name} stored", second_cases.leaves(state), 0, may_grow=True, **options)
    assert_as_released(f"{name} next", case.go_on(state), case.tolerance, **options)


def assert_is_widened(opt, model):
    assert {leaf.dtype.name for leaf in jax.tree.leaves(opt)} == {"int32", "float32"}
    shapes = {path: weight.shape for path, weight in model.state_dict().items()}
    assert {path: rest.shape for path, rest in opt.remainder.items()} == shapes


@pytest.mark.parametrize(
    ("name", "open_state"),
    [("bfloat16", from_checkpoint), ("float16", from_checkpoint), ("bfloat16", from_pickle)],
)
def test_a_16_bit_state_opens_widened_with_a_remainder_of_zero(name, open_state):
    state = open_state(name)
    assert_is_widened(state["opt"], state["model"])
    assert not any(rest.any() for rest in state["opt"].remainder.values())


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_a_16_bit_pickle_goes_on_widened_from_a_remainder_of_zero(name):
    state, x = from_pickle(name), second_cases.LATER[0]
    expected = second_cases.leaves(second_cases.step(from_checkpoint(name), x))
    after = second_cases.step(state, x)
    assert_is_widened(after["opt"], after["model"])
    assert_close(second_cases.leaves(after), expected)
    # A loop's carry cannot gain a remainder, so there it is added first.
    state["opt"] = tm.load(state["opt"].init(state["model"]), state["opt"].state_dict())
    after = jax.lax.fori_loop(0, 1, lambda _, state: second_cases.step(state, x), state)
    assert_close(second_cases.leaves(after), expected)


@pytest.mark.slow
def test_a_float16_pickle_goes_on_under_a_loss_scale():
    state = from_pickle("float16")
    model, opt, _ = tm.LossScale().update(state["opt"], state["model"], state["model"])
    expected = from_checkpoint("float16")["opt"].update(state["model"], state["model"])
    assert_close([model.state_dict(), opt.state_dict()], [part.state_dict() for part in expected])


@pytest.mark.parametrize("open_state", [from_pickle, from_checkpoint])
def test_low_precision_stays_narrow(open_state):
    opt = second_cases.step(open_state("bfloat16_allowed"), second_cases.LATER[0])["opt"]
    assert (opt.state[0].mu["kernel"].dtype, opt.remainder) == ("bfloat16", None)


def test_a_checkpoint_of_whole_stacks_asks_for_unstack_false():
    assert CASES["stacks_lamb"].options_to_load == {"unstack": False}  # which opens it, above
    with pytest.raises(ValueError, match=r"tm.Optimizer\(tx, unstack=False\)"):
        tm.load(CASES["stacks_lamb"].build(1), second_checkpoint("stacks_lamb"))


@pytest.mark.parametrize("name", FROZEN)
def test_a_model_that_was_frozen_before_init_gets_the_same_weights_and_frozen_paths(name):
    model = from_pickle(name)
    assert not model.initialized
    assert_as_released(name, second_cases.finish_init(model), file=SECOND_VALUES)
