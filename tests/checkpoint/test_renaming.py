"""What `from_torch` tells `load` through its `rename`."""

import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.checkpoint.models import X, assert_same, shapes
from treemod.checkpoint.matching import Term, TorchRename


def summed(name):
    return Term(name.rpartition("_")[0])


def test_terms_are_transformed_and_then_added(path):
    tm.save({"b_ih": np.float32([1, 2, 3]), "b_hh": np.float32([10, 20, 30])}, path)
    loaded = tm.load({"b": jnp.zeros(2)}, path, rename=summed, transform=lambda _, x: x[1:] ** 2)
    assert loaded["b"].tolist() == [404, 909]


def test_terms_are_added_before_they_are_rounded(path):
    tm.save({"b_ih": np.array([256], jnp.bfloat16), "b_hh": np.array([1], jnp.bfloat16)}, path)
    assert tm.load({"b": jnp.zeros(1)}, path, rename=summed)["b"].tolist() == [257]
    tm.save({"b_ih": np.float32([257]), "b_hh": np.float32([-256])}, path)
    assert tm.load({"b": jnp.zeros(1, jnp.bfloat16)}, path, rename=summed)["b"].tolist() == [1]


def test_terms_fill_the_slices_of_a_scan(path):
    like = tm.nn.Scan(tm.nn.Linear(4, features_in=4), 2).to("meta").init(0).filter("block.bias")
    tm.save({"0.bias_ih": X[0], "1.bias_ih": X[1], "0.bias_hh": X[0], "1.bias_hh": -X[1]}, path)
    assert_same(tm.load(like, path, rename=summed).block.bias, np.stack([2 * X[0], X[1] - X[1]]))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"b_ih": X}, r"b \(renamed from b_ih\): .*sum of two entries"),
        ({"b_ih": X, "b_hh": X[0]}, r"b \(renamed from b_.. \+ b_..\): float32\[4\] in the file"),
    ],
)
def test_one_term_is_never_loaded_alone(path, entries, message):
    tm.save(entries, path)
    with pytest.raises(ValueError, match=message):
        tm.load({"b": X + 1}, path, rename=summed)
    with pytest.warns(UserWarning, match=message):
        assert_same(tm.load({"b": X + 1}, path, rename=summed, strict=False), {"b": X + 1})


@pytest.mark.parametrize("names", [("b", "b_1"), ("b_1", "b"), ("b_1", "b_2", "b_3")])
def test_a_sum_takes_two_terms_and_nothing_else(path, names):
    tm.save(dict.fromkeys(names, X), path)
    with pytest.raises(ValueError, match="would both fill 'b'"):
        tm.load({"b": X}, path, rename=lambda name: name if name == "b" else summed(name))


def test_our_own_file_is_laid_out_anew_only_under_pytorchs_names(path):
    model = tm.nn.Sequential(tm.nn.Linear(4, features_in=4), tm.nn.Dropout(0.5)).init(0)
    options = {
        "rename": TorchRename(lambda name: name.replace("weight", "kernel"), {"0.kernel"}),
        "transform": lambda _, array: array.T,
    }
    tm.save(model, path)
    for source in (path, model.state_dict()):
        with pytest.raises(ValueError, match=r"'0.kernel' in treemod's own layout.*without `from"):
            tm.load(model, source, strict=False, **options)
    tm.save({"0.weight": model[0].kernel.T, "0.bias": model[0].bias}, path)
    assert_same(tm.load(shapes(model), path, **options)[0], model[0])
