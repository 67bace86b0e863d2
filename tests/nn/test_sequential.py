import jax
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close
from treemod.nn import Lambda, Linear, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


def test_entries_run_in_order_also_under_jit():
    model = Sequential(lambda x: x + 1, z=lambda x: 2 * x, a=Lambda(lambda x: x - 5))
    assert model(1) == jax.jit(lambda m: m(1))(model) == -1


def test_more_than_ten_entries_keep_their_order():
    assert Sequential(*[lambda text, n=n: f"{text}{n:x}" for n in range(12)])("") == "0123456789ab"


def test_paths_and_indexing():
    model = Sequential(Linear(4), jax.nn.relu, head=Linear(4)).init(0, X)
    assert list(model.parameters().state_dict())[::2] == ["0.kernel", "head.kernel"]
    assert model[-1] is model["head"] is model.head
    assert (len(model), tuple(model)) == (3, model.layers)
    assert_close(model[2:](model[:2](X)), model(X))
    with pytest.raises(KeyError, match="no entry 'tail'"):
        model["tail"]


def test_a_slice_keeps_the_mode():
    model = Sequential(Linear(4), Linear(4)).init(0, X).eval().freeze()
    assert tm.diff(model[:], model) == []


def test_a_function_can_be_swapped():
    model = Sequential(Linear(4), jax.nn.relu).init(0, X)
    assert_close(model.at["1"].set(jax.numpy.negative)(X), -model[0](X))


def test_further_arguments_go_to_the_first_entry():
    assert Sequential(lambda x, y, z: x + y * z, lambda x: -x)(1, 2, z=3) == -7


@pytest.mark.parametrize(("entry", "hint"), [([Linear(1)], "Unpack"), (Linear, "Construct")])
def test_a_bad_entry_gets_the_fix(entry, hint):
    with pytest.raises(TypeError, match=hint):
        Sequential(entry)
