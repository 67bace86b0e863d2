"""What `load` fills, and how it reports what does not fit."""

import cProfile
import pickle
import pstats
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same, shapes


def dense(features=4):
    return tm.nn.Linear(features, features_in=4)


def test_fields_that_swap_places_keep_their_own_weights(path):
    before = tm.nn.Sequential(a=dense(), b=dense()).init(0)
    tm.save(before, path)
    after = tm.load(tm.nn.Sequential(b=dense(), a=dense()).init(1), path)
    assert_same((after.a, after.b), (before.a, before.b))


def test_static_fields_are_those_of_like(path):
    tm.save(Net(rate=0.2).init(0).eval(), path)
    loaded = tm.load(Net(rate=0.5).init(1).freeze("body"), path)
    assert (loaded.drop.rate, loaded.training, loaded.body.frozen) == (0.5, True, True)


@pytest.mark.parametrize(
    "like",
    [lambda: Net().init(1), lambda: Net(device="meta").init(1), Net, lambda: Net().to("meta")],
)
def test_dropout_goes_on_where_it_was_in_a_real_meta_or_uninitialized_model(model, path, like):
    for _ in range(2):
        _, model = model.apply(X)
    tm.save(model, path)
    loaded = tm.load(like(), path)
    assert_same(loaded, model)
    assert_same(loaded.apply(X), model.apply(X))


def test_a_model_that_needs_inputs_says_how_to_get_its_shapes(path):
    model = tm.nn.Linear(4).init(0, X)
    tm.save(model, path)
    with pytest.raises(ValueError, match=r"'kernel', 'bias'.*to\('meta'\).init\(0, inputs\)"):
        tm.load(tm.nn.Linear(4), path)
    assert_same(tm.load(tm.nn.Linear(4).to("meta").init(0, X), path), model)


@pytest.mark.parametrize("transform", [None, lambda _, array: array])
def test_every_fault_is_in_one_error(path, transform):
    tm.save(tm.nn.Sequential(dense(), dense(10), *(dense() for _ in range(10))).init(0), path)
    with pytest.raises(ValueError, match="does not fit Sequential") as caught:
        tm.load(tm.nn.Sequential(dense(), dense(20), head=dense()), path, transform=transform)
    lines = str(caught.value).splitlines()
    assert lines[1:5] == [
        "Missing from the file (2):",
        "  head.kernel: float32[4, 4]",
        "  head.bias: float32[4]",
        "Unexpected in the file (20):",
    ]
    assert all(f"  {layer}.bias: float32[4]" in lines for layer in range(2, 12))
    assert "  1.kernel: float32[4, 10] in the file, float32[4, 20] in the model" in lines
    assert "  1.bias: float32[10] in the file, float32[20] in the model" in lines


def test_not_strict_loads_the_rest_and_warns(model, saved):
    like = Net(classes=10).init(1)
    with pytest.warns(UserWarning, match=r"head.kernel: float32\[4, 4\] in the file") as caught:
        loaded = tm.load(like, saved, strict=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert_same((loaded.body, loaded.head), (model.body, like.head))


def test_not_strict_is_silent_when_all_fits(model, other, saved):
    assert_same(tm.load(other, saved, strict=False), model)


def test_not_strict_names_what_stays_a_shape_and_a_new_head_completes_it(model, saved):
    with pytest.warns(UserWarning, match="still only shapes.*: head.kernel, head.bias"):
        loaded = tm.load(Net(classes=10, device="meta").init(0), saved, strict=False)
    whole = loaded.at["head"].set(dense(10)).init(1)
    assert_same((whole.body, whole.head), (model.body, Net(classes=10).init(1).head))


def test_a_part_is_saved_alone_and_merged_back(model, other, path):
    tm.save(model.filter("head"), path)
    assert set(load_file(path)) == {"head.kernel", "head.bias"}
    merged = other.merge(tm.load(other.filter("head"), path))
    assert_same((merged.body, merged.head), (other.body, model.head))


def test_nothing_in_like_passes_over_entries(model, other, path):
    tm.save({"model": model, "average": other}, path)
    loaded = tm.load({"model": other.parameters(), "average": tm.Nothing()}, path)
    assert_same(loaded["model"], model.parameters())


def test_a_tie_survives_and_an_untied_file_is_refused(model, path):
    def tied():
        return tm.nn.Tied(Net(), {"head.kernel": "body.kernel"})

    tm.save(tied().init(0), path)
    assert "module.head.kernel" not in load_file(path)
    assert_same(tm.load(tied(), path), tied().init(0))
    tm.save({"module": model}, path)
    with pytest.raises(ValueError, match=r"module.head.kernel.*ties it to 'module.body.kernel'"):
        tm.load(tied(), path)


def test_rename_and_transform(path):
    save_file({"old": X.T.copy(), "both": np.stack([X, -X]), "junk": X}, path)
    names = {"old": "a", "both": ("b", "c"), "junk": None}
    parts = {"a": lambda x: x.T, "b": lambda x: x[0], "c": lambda x: jnp.asarray(x[1])}
    loaded = tm.load(
        shapes(dict.fromkeys("abc", X)),
        path,
        rename=names.get,
        transform=lambda path, array: parts[path](array),
    )
    assert_same(loaded, {"a": X, "b": X, "c": -X})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rename": lambda _: "body.bias"}, ValueError, "would both fill 'body.bias'"),
        ({"rename": len}, TypeError, "`rename` must give a path"),
        ({"rename": {"a": "b"}}, TypeError, "`rename` is a function"),
        ({"rename": lambda name: name + "s"}, ValueError, r"body.kernels \(renamed from body.k"),
        ({"rename": lambda name: name + "s"}, ValueError, "Did you mean 'body.kernel'"),
        ({"transform": lambda *_: None}, TypeError, "for 'body.kernel' gave None"),
        ({"transform": lambda _, x: x.reshape(7)}, ValueError, "the entry 'body.kernel'"),
        ({"device": "meta"}, ValueError, "Cannot load onto meta"),
        ({"device": "cpu:9"}, ValueError, "There is no device"),
    ],
)
def test_bad_options(other, saved, options, error, message):
    with pytest.raises(error, match=message):
        tm.load(other, saved, **options)


def test_dtypes_are_those_of_like(model, saved):
    assert_same(tm.load(Net().to("meta", "bf16"), saved), model.to("bf16"))


def test_numbers_cross_between_python_and_jax(path):
    tm.save([7, jnp.int32(8), 0], path)
    assert_same(tm.load([jnp.int32(0), 0, 1.5], path), [jnp.int32(7), 8, 0.0])


def key(impl):
    return jax.random.wrap_key_data(jnp.zeros(4, jnp.uint32), impl=impl)


@pytest.mark.parametrize(
    ("value", "like", "message"),
    [
        (lambda: X, X.astype(np.int32), r"float32\[2, 4\] in the file, int32\[2, 4\] in the"),
        (lambda: 0.5, 0, r"float64\[\] in the file, int64"),
        (lambda: X.astype(np.int8), X, "int8"),
        (lambda: X * 1j, X, "complex64"),
        (lambda: 2**40, np.int32(0), "values that int32 cannot hold"),
        (lambda: -1, np.uint8(0), "values that uint8 cannot hold"),
        (lambda: X * 1e5, X.astype(np.float16), "values that float16 cannot hold"),
        (lambda: X * 1e3, X.astype(jnp.float8_e4m3fn), "values that float8_e4m3fn cannot hold"),
        (lambda: key("rbg"), np.zeros(4, np.int32), r"key<rbg>\[\] in the file"),
    ],
)
def test_a_cast_may_lose_only_precision(path, value, like, message):
    tm.save({"x": value()}, path)
    with pytest.raises(ValueError, match=f"x: .*{message}"):
        tm.load({"x": like}, path)


def test_infinities_that_were_saved_are_not_an_overflow(path):
    tm.save(np.array([-np.inf, 1], np.float32), path)
    assert tm.load(np.zeros(2, np.float16), path).tolist() == [-np.inf, 1]


def test_keys_are_never_read_by_another_generator(path):
    tm.save(key("rbg"), path)
    with pytest.raises(ValueError, match=r"key<rbg>\[\] in the file, key<urbg>"):
        tm.load(key("unsafe_rbg"), path)


def test_a_legacy_key_loads_as_a_typed_one(path):
    tm.save(jax.random.PRNGKey(3), path)
    assert_same(tm.load(jax.random.key(0), path), jax.random.key(3))


class Stateful(tm.Module):
    aux: jax.Array = tm.LossLog.node()
    memory: jax.Array = tm.Cache.node()

    def __init__(self):
        self.aux, self.memory = jnp.zeros(()), jnp.asarray(X)
        self.first, self.second = tm.nn.Dropout(0.5), tm.nn.Dropout(0.5)


def test_only_a_foreign_file_may_lack_keys_logs_and_caches(path):
    like = Stateful().init(0)
    save_file({}, path)
    assert_same(tm.load(like, path), like)
    tm.save({}, path)
    with pytest.raises(ValueError, match=r"Missing from the file \(4\)"):
        tm.load(like, path)


def test_meta_keys_are_seeded_from_their_paths_but_a_meta_cache_is_missing(path):
    like = Stateful().init(0).to("meta")
    save_file({}, path)
    with pytest.raises(ValueError, match=r"\(1\):\n  memory"):
        tm.load(like, path)
    save_file({"memory": X}, path)
    loaded = tm.load(like, path)
    assert loaded.first.key != loaded.second.key
    assert loaded.aux == 0
    assert_same(tm.load(like, path), loaded)


def test_the_seed_of_a_meta_init_reaches_the_keys_that_are_filled_in():
    def build():
        return tm.nn.Sequential(tm.nn.Dropout(0.5), tm.nn.Scan(tm.nn.Dropout(0.5), 2))

    def keys(like):
        loaded = tm.load(like, {})
        assert jax.tree.structure(loaded) == jax.tree.structure(build().init(0))
        return np.vstack(list(map(jax.random.key_data, jax.tree.leaves(loaded)))).ravel().tolist()

    first, second = (build().to("meta").init(seed) for seed in (0, 1))
    assert len({*keys(first), *keys(second)}) == 12
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert keys(second.init(0)) == keys(second.eval().train()) == keys(second)
    assert keys(pickle.loads(pickle.dumps(second))) == keys(second)


class Scored(tm.Module):
    fc: tm.Module
    mean: tm.metrics.Mean


def test_a_metric_is_treated_as_a_log_is(path):
    weights = {"fc.weight": np.ones((4, 4), "float32"), "fc.bias": X[0]}
    like = Scored(dense(), tm.metrics.Mean()).to("meta").init(0)
    model = tm.load(like, weights, **tm.from_torch(like))
    model = model.at["mean"].apply(lambda mean: mean.update(np.float32([1, 5])))
    assert model.mean.compute() == 3
    assert tm.to_torch(model).keys() == weights.keys()
    assert tm.load(model, weights, **tm.from_torch(model)).mean.compute() == 3
    tm.save(model, path)
    totals = {name: x for name, x in load_file(path).items() if name.startswith("mean.")}
    assert tm.load(like, path).mean.compute() == 3
    assert tm.load(like, weights | totals, **tm.from_torch(like)).mean.compute() == 3


class Wrapper(tm.Module):
    module: tm.Module

    def __call__(self, x):
        return x + self.module(x)


def numbered(tree):
    """A meta tree with each leaf filled with a number of its own."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(np.full(x.shape, i, x.dtype) for i, x in enumerate(leaves))


def with_remat(places):
    def wrapped(place, module):
        return tm.nn.Remat(module) if place in places else module

    block = wrapped("block", tm.nn.Sequential(fc=wrapped("layer", tm.nn.LoRA(dense().freeze(), 2))))
    model = tm.nn.Sequential(
        layers=wrapped("stack", tm.nn.Scan(block, 2)), own=Wrapper(wrapped("own", dense()))
    )
    return wrapped("root", model).to("meta").init(0)


@pytest.mark.parametrize(
    "places", [((), ("block",)), (("stack",), ("layer", "own")), ((), ("root", "own", "block"))]
)
@pytest.mark.parametrize("order", [1, -1])
def test_load_sees_through_remat(path, places, order):
    def run(model):
        return {"model": model, "opt": tm.Optimizer(optax.adam(1e-3)).init(model)}

    def assert_holds(loaded, expected):
        assert_same(jax.tree.leaves(loaded), jax.tree.leaves(expected))

    before, after = map(with_remat, places[::order])
    tm.save(state := numbered(run(before)), path)
    assert_holds(tm.load(run(after), path), state)
    model, like = state["model"], after.trainable_parameters()
    tm.save(model, path)
    assert_holds(tm.load(like, path), model.trainable_parameters())
    arrays = {f"model.{name}": x for name, x in model.state_dict().items()}
    assert_holds(tm.load({"model": after}, arrays), model)


def test_a_list_of_remat_layers_loads_into_a_scan(path):
    model = numbered(tm.nn.Sequential(tm.nn.Remat(dense()), dense(), device="meta").init(0))
    tm.save(model, path)
    for block in (dense(), tm.nn.Remat(dense())):
        kernels = jax.tree.leaves(tm.load(tm.nn.Scan(block, 2), path).filter("**.kernel"))
        assert_same(kernels, [np.stack([model[0].module.kernel, model[1].kernel])])


@pytest.mark.parametrize(
    ("like", "names"),
    [
        (lambda: Wrapper(dense()).filter("**.bias"), ["bias"]),
        (lambda: dense().filter("bias"), ["module.bias", "bias"]),
        (lambda: {"bias": X[0]}, ["module.bias"]),
    ],
    ids=["a field of that name", "a leaf with an entry of its own", "no module"],
)
def test_what_is_not_taken_for_remat(path, like, names):
    tm.save(dict.fromkeys(names, X[0]), path)
    with pytest.raises(ValueError, match=rf"Unexpected in the file \(1\):\n  {names[0]}:"):
        tm.load(like(), path)


@pytest.fixture(scope="module")
def layers():
    return tm.nn.Sequential(layers=tm.nn.Sequential(dense(), dense(), dense())).init(0)


def scanned(length=3):
    return tm.nn.Sequential(layers=tm.nn.Scan(dense(), length))


def test_a_list_of_layers_loads_into_a_scan(layers, path):
    tm.save(layers, path)
    loaded = tm.load(scanned(), path)
    assert_same(loaded.layers.block.kernel, np.stack([layer.kernel for layer in layers.layers]))
    tm.save(loaded, path)
    assert_same(tm.load(scanned(), path), loaded)


def test_nested_scans(path):
    model = tm.nn.Scan(tm.nn.Scan(tm.nn.Linear(1, features_in=1, use_bias=False), 3), 2)
    grid = np.arange(6, dtype=np.float32).reshape(2, 3, 1, 1)
    save_file({f"{i}.{j}.kernel": grid[i, j] for i in range(2) for j in range(3)}, path)
    assert_same(tm.load(model, path).block.block.kernel, grid)


def test_missing_slices_are_named_and_keep_their_values(layers, path):
    tm.save(layers.filter(tm.not_("layers.1")), path)
    like = jax.tree.map(
        lambda leaf: jnp.asarray(np.full(leaf.shape, 7, np.float32)),
        shapes(scanned().to("meta").init(0)),
    )
    with pytest.warns(UserWarning, match=r"\(2\):\n  layers.1.kernel: float32\[4, 4\]"):
        loaded = tm.load(like, path, strict=False)
    expected = [layers.layers[0].kernel, np.full((4, 4), 7), layers.layers[2].kernel]
    np.testing.assert_array_equal(loaded.layers.block.kernel, expected)


def test_a_stack_and_its_slice_may_not_both_be_given(path):
    save_file({"layers.block.bias": np.zeros((3, 4)), "layers.0.bias": np.zeros(4)}, path)
    with pytest.raises(ValueError, match="would both fill"):
        tm.load(scanned(), path)


def test_loaded_arrays_share_memory_with_nothing(path):
    tm.save({"a": X}, path)
    outside = np.array(tm.load(shapes({"a": X}), path)["a"])
    twins = tm.load(shapes({"a": X, "b": X}), path, rename=lambda _: ("a", "b"))
    given = tm.load(shapes({"a": X}), path, transform=lambda *_: outside)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    outside[:] = 0
    assert twins["a"].unsafe_buffer_pointer() != twins["b"].unsafe_buffer_pointer()
    assert_same([*twins.values(), given["a"]], [X, X, X])


def test_a_cast_holds_one_array_of_the_file_at_a_time(path):
    block = np.ones((512, 512), np.float32)
    tm.save([block] * 16, path)
    tracemalloc.start()
    try:
        loaded = tm.load([jax.ShapeDtypeStruct(block.shape, jnp.float16)] * 16, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < sum(leaf.nbytes for leaf in loaded) + 2 * block.nbytes


def test_the_work_is_linear_in_the_number_of_leaves(model, path):
    def calls(count):
        tree = tm.nn.Sequential(*(model.copy() for _ in range(count)))
        like = tree.to("meta")
        with cProfile.Profile() as profile:
            tm.save(tree, path)
            tm.load(like, path)
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) < 4.2 * calls(50)


def test_trained_weights_are_not_skipped_for_being_frozen(path):
    def dense():
        return tm.nn.Linear(2, features_in=2)

    def adapted(seed):
        model = tm.nn.Sequential(body=tm.nn.LoRA(dense().freeze(), 1), head=dense())
        return model.init(seed)

    trained = adapted(0)
    tm.save(trained.trainable_parameters(), path)
    for frozen in (adapted(1).freeze("head"), adapted(1).freeze()):
        with pytest.raises(ValueError, match=r"'head.kernel'.* would be skipped"):
            tm.load(frozen.trainable_parameters(), path)
    assert_same(tm.load(adapted(1).trainable_parameters(), path).head, trained.head)
    like = adapted(1).freeze("head").trainable_parameters()
    loaded = tm.load(like, path, rename=lambda name: None if "head" in name else name)
    assert_same(loaded.body.lora_a, trained.body.lora_a)

    with pytest.raises(ValueError, match=r"an adapter for 'body'. Wrap that in `tm.nn.LoRA`"):
        tm.load(tm.nn.Sequential(body=dense(), head=dense()), path)

    chosen = adapted(1).freeze().filter("**.lora_*")
    assert_same(tm.load(chosen, path).body.lora_a, trained.body.lora_a)

    tm.save([trained, trained.trainable_parameters()], path)
    both = tm.load([adapted(seed).trainable_parameters() for seed in (1, 2)], path)
    assert_same([model.head for model in both], [trained.head] * 2)

    tm.save(trained, path)  # from a whole model, any part may be taken
    assert_same(tm.load(like, path).body.lora_a, trained.body.lora_a)
