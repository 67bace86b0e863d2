"""The user's metadata, and the aliases that safetensors notes in it."""

import re

import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same


def test_metadata_is_kept_beside_ours(model, path):
    notes = {"format": "pt", "层": '{"é": "\n"}', "": ""}
    tm.save(model, path, metadata=notes)
    assert tm.metadata(path) == tm.metadata(path.parent) == notes
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata().items() > (notes | {"treemod.format": "1"}).items()
    assert_same(tm.load(Net(), path), model)


@pytest.mark.parametrize("notes", [None, {"format": "np"}])
def test_the_metadata_of_a_foreign_file(path, notes):
    save_file({"a": X}, path, notes)
    assert tm.metadata(path) == (notes or {})


def test_a_flat_dict_keeps_its_dotted_names(path):
    arrays = {"model.layers.0.weight": X.T, "model.layers.0": X, "count": np.array(3)}
    tm.save(arrays, path, metadata={"format": "pt"})
    assert_same(safetensors.numpy.load_file(path), arrays)


@pytest.mark.parametrize(
    ("notes", "error", "message"),
    [
        ({"step": 7}, TypeError, "only text, but has 'step': 7.*json.dumps"),
        ({7: "step"}, TypeError, "only text, but has 7: 'step'"),
        ("", TypeError, "a dict of text"),
        ({"treemod.format": "2"}, ValueError, "'treemod.format' starts with 'treemod.'"),
        ({"treemod.later": ""}, ValueError, "'treemod.later' starts with 'treemod.'"),
    ],
)
def test_refused_metadata_writes_nothing(model, path, notes, error, message):
    with pytest.raises(error, match=f"model.safetensors.*{message}"):
        tm.save(model, path, metadata=notes)
    assert list(path.parent.iterdir()) == []


def pair():
    return tm.nn.Sequential(**{n: tm.nn.Linear(4, features_in=2, use_bias=False) for n in "ab"})


@pytest.mark.parametrize("ties", [{"a.kernel": "b.kernel"}, {"b": "a"}, None])
def test_an_alias_fills_either_end_of_a_tie_or_an_untied_leaf(path, ties):
    save_file({"a.weight": X.T.copy()}, path, {"b.weight": "a.weight", "format": "pt"})
    like = tm.nn.Tied(pair(), ties) if ties else pair()
    loaded = tm.load(like, path, **tm.from_torch(like))
    assert_same([layer.kernel for layer in (loaded.resolved() if ties else loaded)], [X, X])


def test_an_alias_is_used_only_where_it_is_needed(path):
    save_file({"head": X, "own": -X}, path, {"body.embed": "head"})
    assert_same(tm.load({"embed": X * 0}, path, prefix="body"), {"embed": X})
    like = {"head": X * 0, "own": X * 0}
    for rename in (
        None,
        {"head": "head", "own": "own"}.__getitem__,
        lambda n: n.replace("body.embed", "own"),
        lambda n: re.fullmatch("head|own", n).group(),
    ):
        assert_same(tm.load(like, path, rename=rename), {"head": X, "own": -X})


def test_our_own_metadata_is_never_taken_for_an_alias(path):
    tm.save({"a": X}, path, metadata={"b": "a"})
    with pytest.raises(ValueError, match="Missing from the file"):
        tm.load({"a": X, "b": X}, path)
