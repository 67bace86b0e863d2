"""`load` from a mapping of names to arrays. tests/pretrained has PyTorch's tensors."""

import collections
import tracemalloc
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same, shapes


def test_our_own_state_dict_with_its_keys(model):
    assert_same(tm.load(Net(), model.state_dict()), model)


def test_arrays_in_any_layout_and_place_and_numbers():
    split = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec(None, "data"))
    arrays = {"a": X.T.copy().T, "b": X.astype(">f4"), "c": jax.device_put(X, split), "step": 7}
    loaded = tm.load(shapes(dict.fromkeys("abc", X)) | {"step": 0}, arrays)
    assert_same(loaded, dict.fromkeys("abc", X) | {"step": 7})


@pytest.mark.parametrize("like", [X, shapes(X)], ids=["numpy", "meta"])
def test_no_memory_is_shared_with_the_mapping(like):
    def doubled(_, array):
        array *= 2
        return array

    donated = jnp.array(X)
    arrays = {"a": X.copy(), "b": donated}
    for transform, factor in ((None, 1), (doubled, 2)):
        loaded = tm.load({"a": like, "b": like}, arrays, transform=transform)
        assert not any(np.shares_memory(loaded[name], arrays[name]) for name in arrays)
        assert_same([loaded["a"], loaded["b"], *arrays.values()], [X * factor] * 2 + [X] * 2)


def test_an_npz_is_read_one_array_at_a_time(tmp_path):
    block = np.ones((512, 512), np.float32)
    np.savez(tmp_path / "w.npz", **{str(i): block * i for i in range(16)})
    with np.load(tmp_path / "w.npz") as arrays:
        tracemalloc.start()
        try:
            loaded = tm.load([jax.ShapeDtypeStruct(block.shape, jnp.float16)] * 16, arrays)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert [leaf[0, 0] for leaf in loaded] == list(range(16))
    assert peak < sum(leaf.nbytes for leaf in loaded) + 3 * block.nbytes


def test_each_wanted_array_is_fetched_once_and_no_other():
    fetched = collections.Counter()

    class Lazy(Mapping):
        def __getitem__(self, name):
            fetched[name] += 1
            return X

        def __iter__(self):
            return iter(["model.a", "model.skipped", "opt.a"])

        def __len__(self):
            return 3

    tm.load({"a": X}, Lazy(), prefix="model", rename={"a": "a"}.get)
    assert fetched == {"model.a": 1}


def test_faults_are_listed_together():
    with pytest.raises(ValueError, match="The mapping does not fit") as caught:
        tm.load({"a": X, "b": X}, {"b": X[0], "c": np.array(["text"])})
    assert str(caught.value).splitlines()[1:7] == [
        "Missing from the mapping (1):",
        "  a: float32[2, 4]",
        "Unexpected in the mapping (1):",
        "  c: <U4[1]",
        "Of another shape or type (1):",
        "  b: float32[4] in the mapping, float32[2, 4] in the model",
    ]


@pytest.mark.parametrize("strict", [True, False])
def test_a_nested_checkpoint_says_which_part_to_pass(model, strict):
    source = {"args": object(), "adam": {0: {"m": X}}, "state_dict": model.state_dict(), "epoch": 3}
    with pytest.raises(TypeError, match=r"holds the weights, `source\['state_dict'\]`, as"):
        tm.load(model, source, strict=strict)
    assert_same(tm.load(Net(), source["state_dict"]), model)


@pytest.mark.parametrize("inner", [{"kernel": X}, {"body": {"kernel": X}}])
def test_a_nested_tree_is_to_be_flattened(inner):
    with pytest.raises(TypeError, match=r"'net' is of type dict.*join its nested names with dots"):
        tm.load({"net": inner}, {"net": inner})


def deleted():
    array = jnp.array(X)
    array.delete()
    return array


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (X.tolist, TypeError, "'a' is of type list.*asarray"),
        (lambda: "text", TypeError, "'a' is of type str"),
        (lambda: None, TypeError, "'a' is of type NoneType"),
        (lambda: np.array([{}]), ValueError, "'a' has the dtype object"),
        (lambda: shapes(X), ValueError, "'a' from the mapping: it is meta"),
        (deleted, ValueError, "'a' from the mapping: its buffer was donated"),
    ],
)
def test_what_is_not_an_array_is_refused_unless_skipped(make, error, message, strict):
    source = {"a": make(), "b": X}
    with pytest.raises(error, match=message):
        tm.load({"a": X, "b": X}, source, strict=strict)
    assert_same(tm.load({"b": X * 0}, source, rename={"b": "b"}.get), {"b": X})


def test_other_sources_that_are_refused(model):
    with pytest.raises(TypeError, match="key 0 is not text"):
        tm.load([X], {0: X})
    with pytest.raises(TypeError, match=r"state_dict\(\).*is Net"):
        tm.load(model, model)
    with pytest.raises(ValueError, match="'a' from the mapping: it is traced"):
        jax.eval_shape(lambda x: tm.load({"a": X}, {"a": x}), X)


def test_both_copies_of_a_tie_load_only_if_they_are_equal():
    pair = tm.nn.Sequential(*(tm.nn.Linear(4, features_in=2, use_bias=False) for _ in range(2)))
    like = tm.nn.Scan(tm.nn.Tied(pair, {"1.kernel": "0.kernel"}), 2)
    arrays = {f"{i}.module.{j}.kernel": X + i for i in range(2) for j in range(2)}
    assert_same(tm.load(like, arrays).block.module[0].kernel, np.stack([X, X + 1]))
    with pytest.raises(ValueError, match=r"\(1\):\n  1.module.1.kernel.*ties it to '1.module.0.k"):
        tm.load(like, arrays | {"1.module.1.kernel": X})


def test_an_error_in_transforming_a_tied_copy_is_raised():
    pair = tm.nn.Sequential(*(tm.nn.Linear(4, features_in=2, use_bias=False) for _ in range(2)))
    like, arrays = tm.nn.Tied(pair, {"1.kernel": "0.kernel"}), {"module.0.kernel": X}
    options = {"transform": lambda path, _: arrays[path], "strict": False}
    with pytest.raises(KeyError, match=r"While transforming the entry 'module.1.kernel'"):
        tm.load(like, arrays | {"module.1.kernel": X}, **options)


def test_a_tie_within_a_fused_entry_is_judged_by_its_parts():
    layer = tm.nn.MultiHeadAttention(4, 2, features_in=4, use_bias=False)
    like = tm.nn.Tied(layer, {"key.kernel": "query.kernel"})
    weight = np.arange(16, dtype=np.float32).reshape(4, 4)

    def load(key):
        arrays = {"in_proj_weight": np.concatenate([weight, key, -weight])}
        return tm.load(like, arrays | {"out_proj.weight": weight}, **tm.from_torch(like))

    assert_same(load(weight).resolved().key.kernel, weight.T)
    with pytest.raises(ValueError, match=r"module.key.kernel.*ties it to 'module.query.kernel'"):
        load(weight + 1)


def test_a_tie_is_judged_in_our_layout():
    head = tm.nn.Linear(4, features_in=4, use_bias=False)
    like = tm.nn.Tied(tm.nn.Sequential(tm.nn.Embed(4, 4), head), {"1.kernel": "0.embedding"})
    weight, options = np.arange(16, dtype=np.float32).reshape(4, 4), tm.from_torch(like)
    loaded = tm.load(like, {"0.weight": weight, "1.weight": weight.T}, **options)
    assert_same(loaded.resolved()[1].kernel, weight)
    with pytest.raises(ValueError, match=r"ties it to 'module.0.embedding'"):
        tm.load(like, {"0.weight": weight, "1.weight": weight}, **options)


def test_both_copies_of_a_tied_sum():
    layers = (tm.nn.LSTM(1, features_in=2) for _ in range(2))
    like = tm.nn.Tied(tm.nn.Sequential(**dict(zip("ab", layers, strict=True))), {"b": "a"})
    one = {"weight_ih": X.T, "weight_hh": X.T[:, :1], "bias_ih": X[0], "bias_hh": X[1]}
    arrays = {f"{layer}.{name}_l0": array for layer in "ab" for name, array in one.items()}
    assert_same(tm.load(like, arrays, **tm.from_torch(like)).resolved().b.bias, X[0] + X[1])
    with pytest.raises(ValueError, match=r"ties it to 'module.a.bias'"):
        tm.load(like, arrays | {"b.bias_ih_l0": X[0] + 1}, **tm.from_torch(like))


def test_merge_refuses_an_array_of_another_library(model):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return np.ones(4, np.float32)

    with pytest.raises(TypeError, match=r"'head.bias': a Tensor is not.*numpy.asarray"):
        model.merge({"head": {"bias": Tensor()}})
    assert model.merge({"head.bias": np.asarray(Tensor())}).head.bias.tolist() == [1] * 4
