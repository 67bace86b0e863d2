"""The caches of both releases open, and go on as uncached attention does."""

import functools
import pickle

import numpy as np
import pytest

import treemod as tm
from tests.release import caches
from tests.release.caches import POSITIONS, REAL, STRICT, WHOLE, X, step
from tests.release.recorded import DECODING, unpickle
from tests.trees import assert_close


@functools.cache
def from_checkpoint(release):
    names = {"first": caches.FIRST, "second": caches.SECOND}[release]
    like = {name: caches.empty(name, 1) for name in names}
    return tm.load(like, DECODING / f"{release}.safetensors")


def opened(release, name):
    return unpickle(name, DECODING / f"{release}.pickle"), from_checkpoint(release)[name]


def without_caches(model):
    return model.at["block"].apply(lambda layer: layer.without_cache())


@pytest.mark.parametrize(
    ("release", "name", "next_call", "one_pass"),
    [
        ("first", "whole_mask", {"mask": WHOLE}, {"mask": WHOLE}),
        ("second", "whole_mask", {"mask": WHOLE}, {"mask": WHOLE}),
        ("second", "strict", {"mask": STRICT[:, :, 4:]}, {"mask": STRICT}),
        ("second", "positions", {}, {"positions": POSITIONS}),
    ],
)
@pytest.mark.slow
def test_a_cache_goes_on_as_one_pass(release, name, next_call, one_pass):
    for model in opened(release, name):
        expected = step(without_caches(model), X, **one_pass)[0][:, 4:]
        assert_close(step(model, X[:, 4:], **next_call)[0], expected)


@pytest.mark.parametrize("name", ["own_mask", "whole_mask", "bias"])
def test_stored_padding_stays_hidden_and_takes_no_positions(name):
    for model in opened("second", name):
        positions = REAL.cumsum(1)
        expected = step(without_caches(model), X, mask=WHOLE, positions=positions)[0][:, 4:]
        assert_close(step(model, X[:, 4:])[0], expected)
        assert model.block.cache_lengths.tolist() == [[3, 2]] * 2


def test_a_stored_context_keeps_its_padding():
    for layer in opened("second", "cross"):
        assert_close(step(layer, -X)[0], step(layer.without_cache(), -X, X, mask=WHOLE)[0])


def test_a_pickle_without_records_gains_them():
    pickled, loaded = opened("first", "whole_mask")
    assert tm.diff(pickled, loaded) == []
    _, after = step(pickled, X[:, 4:], mask=np.array([True, False])[None, None, None])
    assert pickle.loads(pickle.dumps(after)).block.cache_lengths.tolist() == [[5, 5]] * 2


def test_the_three_leaves_of_the_first_release_are_loaded():
    model, _ = opened("first", "whole_mask")
    three = model.filter("**.cached_key", "**.cached_value", "**.cache_index")
    leaves = model.parameters().state_dict() | three.state_dict()
    assert_close(tm.load(caches.empty("whole_mask", 1), leaves).state_dict(), model.state_dict())
