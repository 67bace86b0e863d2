"""Training and decoding go on from checkpoints that the release saved."""

import jax
import pytest

import treemod as tm
from tests.release import cases
from tests.release.recorded import CACHES, CHECKPOINT, assert_as_released
from tests.trees import assert_close


def test_the_next_step_is_the_one_that_the_release_took():
    state = cases.train(tm.load(cases.training_state(1), CHECKPOINT))
    assert state["opt"].state[0].count == 2
    assert_as_released("resumed", {name: part.state_dict() for name, part in state.items()}, 1e-4)


def test_a_cache_without_a_record_of_padding_has_no_padding():
    like = cases.decoder(1).map(lambda padding: padding + 1, "**.cached_padding")
    last_token = jax.jit(lambda model, x: model.apply(x)[0][:, -1])
    expected = last_token(cases.decoder(0), cases.X)
    for each in (like, like.to("meta")):
        assert_close(last_token(tm.load(each, CACHES), cases.X[:, 3:]), expected)
    with pytest.warns(UserWarning, match="loaded in part"):  # the record stays with its keys
        loaded = tm.load(like, CACHES, rename=lambda n: None if "cache" in n else n, strict=False)
    assert loaded.block.cached_padding.all()
