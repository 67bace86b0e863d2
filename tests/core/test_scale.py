"""Deep and wide trees: everything works up to the limits, and work grows linearly with size."""

import contextlib
import copy
import pickle
import sys

import jax
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, X, paths
from tests.trees import assert_same
from treemod.define.values import MAX_DEPTH, MAX_NESTING


class Counting(Lazy):
    calls: jax.Array = tm.State.node(X)

    def __call__(self, x):
        self.calls = self.calls + 1
        return super().__call__(x)


class Nest(tm.Module):
    inner: object

    def __call__(self, x):
        inner = self.inner
        while not callable(inner):
            inner = inner[0]
        return inner(x)


def repeated(wrap, times, value):
    for _ in range(times):
        value = wrap(value)
    return value


DEEPEST = {
    "plain": lambda: repeated(Nest, MAX_DEPTH - 1, Counting()),
    "through lists": lambda: repeated(lambda m: Nest([m, abs]), MAX_DEPTH - 1, Counting()),
    "Sequential": lambda: repeated(tm.nn.Sequential, MAX_DEPTH - 1, Counting()),
    "dicts in one field": lambda: Nest(repeated(lambda m: {0: m}, MAX_DEPTH, Counting())),
}


@pytest.mark.parametrize("build", DEEPEST.values(), ids=DEEPEST)
def test_everything_works_at_the_limit(build, tmp_path):
    model = build().init(0, X)
    kernel, _, calls = paths(model)
    assert kernel.count(".") >= MAX_DEPTH - 1

    output, stepped = jax.jit(lambda m: m.apply(X))(model)
    assert output.tolist() == [1, 1] and stepped.state_dict()[calls].tolist() == [2, 2]
    assert_same(model.apply(X)[1], stepped)

    assert_same(model.parameters("**.kernel", Lazy).merge(model.states()), model)
    assert_same(model.eval().freeze(kernel).train().unfreeze(), model)
    assert_same(model.at[calls].set(X + 1), stepped)
    assert model.at[Lazy].set(Gain())(X).tolist() == [2, 2]
    assert len(tm.diff(model, model.map(lambda x: x[None], tm.State))) == 1
    with pytest.raises(ValueError, match=r"Did you mean '\*\*\.kernel'"):
        model.filter("**.kernal")

    for copied in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
        assert_same(copied, model)
    tm.save(stepped, tmp_path / "deep.safetensors")
    assert_same(tm.load(model, tmp_path / "deep.safetensors"), stepped)
    assert type(model).__name__ in repr(model)
    assert model.tabulate(X).total_parameters == 4


def test_settings_may_nest_to_the_limit():
    def build(leaf):
        return Holder(value=repeated(lambda v: {0: v}, MAX_DEPTH, leaf))

    assert jax.tree.structure(pickle.loads(pickle.dumps(build(1)))) == jax.tree.structure(build(1))
    assert tm.diff(build(1), build(2)) == [f"value{'.0' * MAX_DEPTH}: 1 != 2"]
    assert "Holder" in repr(build(1))


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (lambda: Nest(DEEPEST["plain"]()), MAX_DEPTH),
        (lambda: DEEPEST["plain"]().at[Lazy].set(Nest(Gain())), MAX_DEPTH),
        (lambda: repeated(lambda m: Nest([[m]]), 100, Gain()), MAX_NESTING),
        (lambda: Nest(repeated(lambda m: [m], MAX_DEPTH + 1, Gain())), MAX_DEPTH),
        (lambda: Nest(repeated(lambda m: (m,), 5000, 1)), MAX_DEPTH),
        (lambda: Nest(1).at["inner"].set(repeated(lambda m: [m], 5000, 1)), MAX_DEPTH),
    ],
)
def test_past_the_limit_comes_a_clear_error(build, limit):
    with pytest.raises(ValueError, match=f"more than {limit} deep, which is the limit"):
        build()


def wide(n):
    return Holder(blocks=[Holder(a=Layer(X, X, X, X), f=abs) for _ in range(n)])


def misspelt(model):
    with contextlib.suppress(ValueError):
        model.filter("blocks.*.a.kernal")


def steps(f, *args):
    """How many functions are called, which unlike time is the same on every run."""
    count = 0

    def profile(frame, event, arg):
        nonlocal count
        count += 1

    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        f(*args)
    finally:
        sys.setprofile(before)
    return count


OPERATIONS = {
    "construction": lambda m: wide(len(m.blocks)),
    "eval": lambda m: m.eval(),
    "filter and merge": lambda m: m.filter(tm.Parameter, "**.mean").merge(m),
    "at, one": lambda m: m.at["blocks.3.a"].set(Gain(X)),
    "at, all": lambda m: m.at[Layer].apply(lambda layer: layer.eval()),
    "freeze": lambda m: m.freeze("**.bias"),
    "diff": lambda m: tm.diff(m, m.eval()),
    "pickle": lambda m: pickle.loads(pickle.dumps(m)),
    "unmatched glob": misspelt,
}


@pytest.fixture(scope="module")
def sizes():
    return wide(20), wide(200)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_ten_times_the_modules_take_about_ten_times_the_steps(operation, sizes):
    small, large = sizes
    operation(small)  # fills caches
    assert steps(operation, large) < 10.5 * steps(operation, small)


def shard_by_rules(model, chosen):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    return model.shard(mesh, dict.fromkeys(chosen, jax.P("x")))


def intervene_at(model, selectors):
    return tm.intervene(model, dict.fromkeys(selectors, min), call_method=id)


WITH_A_PATH_FOR_EACH_BLOCK = {
    "filter": lambda m, chosen: m.filter(*chosen),
    "freeze": lambda m, chosen: m.freeze(chosen),
    "at": lambda m, chosen: m.at[chosen].get(),
    "not_": lambda m, chosen: m.filter(tm.all_of(tm.Parameter, tm.not_(*chosen))),
    "not_ for each": lambda m, chosen: m.filter(tm.all_of(*map(tm.not_, chosen))),
    "all_of for each": lambda m, chosen: m.filter([tm.all_of(Layer, path) for path in chosen]),
    "globs": lambda m, chosen: m.filter([f"**.{path[:-1]}?" for path in chosen]),
    "shard": shard_by_rules,
    "intervene": lambda m, chosen: intervene_at(m, [path[: -len(".bias")] for path in chosen]),
}


@pytest.mark.parametrize(
    "operation", WITH_A_PATH_FOR_EACH_BLOCK.values(), ids=WITH_A_PATH_FOR_EACH_BLOCK
)
def test_steps_grow_with_the_sum_of_sites_and_selectors(operation, sizes):
    small, large = ((m, [f"blocks.{i}.a.bias" for i in range(len(m.blocks))]) for m in sizes)
    operation(*small), operation(*large)  # fills caches
    assert steps(operation, *large) < 11 * steps(operation, *small)


@pytest.mark.parametrize("operation", [tm.Module.freeze, tm.capture])
def test_steps_grow_with_the_sum_of_lazy_layers_and_selectors(operation):
    def count(size):
        model = tm.nn.Sequential(*[tm.nn.Linear(2) for _ in range(size)])
        return steps(operation, model, list(map(str, range(size))))

    count(20)  # fills caches
    assert count(200) < 11 * count(20)


def listed(layer, size):
    layer = layer.init(0, X[None])
    return tm.nn.Sequential(*[layer.copy() for _ in range(size)])


def capture_methods(size):
    model = tm.nn.Sequential(*[tm.nn.Embed(2, 2) for _ in range(size)])
    return lambda: tm.capture(model, [f"**.{i}.attend" for i in range(size)])


def export_attention(size):
    model = listed(tm.nn.MultiHeadAttention(2, 1), size)
    return lambda: tm.to_torch(model)


def convert_weight_norms(size):
    model = listed(tm.nn.WeightNorm(tm.nn.Linear(2)), size)
    return lambda: tm.load(model, tm.to_torch(model), **tm.from_torch(model))


def wrap_tied_layers(size):
    ties = {f"{i}.kernel": "0.kernel" for i in range(1, size)}
    model = tm.nn.Tied(listed(tm.nn.Linear(2), size), ties)
    return lambda: model.at[tm.nn.Linear].apply(tm.nn.Remat)


class Growing(tm.Module):
    def __call__(self, x):
        if self.initializing():
            self.dense = tm.nn.Linear(2)
        return self.dense(x)


def name_weights_to_come(size):
    model = tm.nn.Sequential(*[Growing() for _ in range(size)])
    return lambda: tm.nn.WeightNorm(model, [f"{i}.dense.kernel" for i in range(size)])


@pytest.mark.parametrize(
    "prepare",
    [
        capture_methods,
        export_attention,
        convert_weight_norms,
        wrap_tied_layers,
        name_weights_to_come,
    ],
)
def test_steps_grow_with_the_number_of_layers(prepare):
    small, large = prepare(6), prepare(60)
    small(), large()  # fills caches
    assert steps(large) < 11 * steps(small)
