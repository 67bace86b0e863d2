"""Laws that hold for random trees of modules, containers, kinds and dtypes."""

import copy
import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treemod as tm
from tests.searching import examples
from tests.trees import assert_same, values

pytestmark = pytest.mark.slow

KINDS = {
    "weight": tm.Parameter,
    "table": tm.Buffer,
    "count": tm.State,
    "mean": tm.BatchStat,
    "cache": tm.Cache,
}
DTYPES = [np.float32, np.float16, jnp.bfloat16, np.int32, np.uint8, np.bool_]
SHAPES = [(), (0,), (2,), (2, 3)]


class Pair(NamedTuple):
    left: Any
    right: Any


class Part(tm.Module):
    weight: Any = tm.Parameter.node(None)
    table: Any = tm.Buffer.node(None)
    count: Any = tm.State.node(None)
    mean: Any = tm.BatchStat.node(None)
    cache: Any = tm.Cache.node(None)
    key: Any = tm.Rng.node(None)
    plain: Any = tm.node(None)
    setting: Any = None
    parts: Any = None

    def __call__(self, x):
        """Lists all that it holds, so any change of order shows, and updates its state."""
        seen = [leaf for name in KINDS for leaf in items(getattr(self, name))]
        for part in items(self.parts):
            seen += part(x) if isinstance(part, Part) else []
        if self.applying:
            self.count = jax.tree.map(lambda a: jax.lax.full_like(a, x), self.count)
        return seen


class Other(Part):
    pass


def items(value):
    if isinstance(value, dict | list | tuple):
        inside = value.values() if isinstance(value, dict) else value
        return [item for part in inside for item in items(part)]
    return [] if value is None else [value]


# A tree is drawn as a plan of plain data, from which both a model and its expected leaves come.


class Array(NamedTuple):
    shape: tuple
    dtype: Any
    start: int


class Plan(NamedTuple):
    cls: type
    fields: dict
    repeats: int


def nests(inner):
    keys = st.sampled_from(["z", "a", "a b", "层", 0, 10, -1])
    return st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=2).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Pair, inner, inner),
    )


arrays = st.builds(Array, st.sampled_from(SHAPES), st.sampled_from(DTYPES), st.integers(0, 9))
leaves = arrays | nests(arrays | st.none())
scalars = st.sampled_from([1, 1.0, True, -0.0, "a", None, jax.nn.relu, np.dtype("int8")])


def plans_over(parts):
    optional = dict.fromkeys([*KINDS, "plain"], leaves)
    optional |= {"setting": scalars | nests(scalars), "key": st.just(Array((), "key", 0))}
    fields = st.fixed_dictionaries({"parts": parts}, optional=optional)
    return st.builds(Plan, st.sampled_from([Part, Other]), fields, st.sampled_from([1, 1, 1, 3]))


plans = plans_over(st.none())
for _ in range(2):
    plans = plans_over(plans | nests(st.one_of(plans, plans, scalars)))
plans = plans.map(lambda plan: plan._replace(repeats=1))


def build(plan):
    if isinstance(plan, Array):
        if plan.dtype == "key":
            return jax.random.wrap_key_data(np.array([3, 4], np.uint32))
        numbers = np.arange(np.prod(plan.shape, dtype=int)) + plan.start
        return jax.device_put(numbers.reshape(plan.shape).astype(plan.dtype))
    if isinstance(plan, Plan):
        if plan.repeats > 1:  # a run of identical blocks, for summaries to fold
            return [build(plan._replace(repeats=1)) for _ in range(plan.repeats)]
        return plan.cls(**build(plan.fields))
    if isinstance(plan, dict):
        return {key: build(value) for key, value in plan.items()}
    if isinstance(plan, Pair):
        return Pair(*map(build, plan))
    return type(plan)(map(build, plan)) if isinstance(plan, list | tuple) else plan


def planned(plan, path=(), field=None):
    """Each leaf's path, field and array, worked out without treemod."""
    if isinstance(plan, Array):
        yield ".".join(map(str, path)), field, plan
    elif isinstance(plan, Plan) and plan.repeats > 1:
        yield from planned([plan._replace(repeats=1)] * plan.repeats, path)
    elif isinstance(plan, Plan):
        for name, value in plan.fields.items():
            yield from planned(value, (*path, name), name)
    elif isinstance(plan, dict | list | tuple):
        keyed = plan._asdict() if isinstance(plan, Pair) else plan
        for key, value in keyed.items() if isinstance(keyed, dict) else enumerate(keyed):
            yield from planned(value, (*path, key), field)


def selectors(model):
    places = [*model.named_modules(), *model.state_dict()]
    simple = st.one_of(
        st.sampled_from([*KINDS.values(), tm.Rng, Other, lambda f: f.value.ndim == 1]),
        st.sampled_from(places),
        st.sampled_from(places).map(lambda path: f"**.{path.rpartition('.')[2] or '**'}"),
    )
    pairs = st.tuples(simple, simple)
    return simple | simple.map(tm.not_) | pairs | pairs.map(lambda pair: tm.all_of(*pair))


@examples(40)
@given(plans)
def test_flatten_copy_and_pickle_change_nothing(plan):
    model = build(plan)
    flat, treedef = jax.tree.flatten(model)
    assert sorted(model.state_dict()) == sorted(path for path, _, _ in planned(plan))
    assert list(map(id, model.state_dict().values())) == list(map(id, flat))
    for same in (treedef.unflatten(flat), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_same(same, model)
        assert tm.diff(same, build(plan)) == []


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "model.safetensors"


@examples(20)
@given(plans)
def test_save_and_load_change_nothing(file, plan):
    model = build(plan)
    tm.save(model, file)
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), model)
    assert_same(tm.load(shapes, file), model)


@examples(50)
@given(plans, st.data())
def test_a_filter_merged_with_its_complement_is_the_original(plan, data):
    model = build(plan)
    selector = data.draw(selectors(model))
    chosen, rest = model.filter(selector), model.filter(tm.not_(selector))
    assert not chosen.state_dict().keys() & rest.state_dict().keys()
    assert_same(chosen.merge(rest), model)
    assert_same(rest.merge(chosen), model)
    trainable = model.freeze(selector).trainable_parameters()
    assert list(trainable.state_dict()) == list(rest.parameters().state_dict())
    if model.at[selector].get():
        assert_same(model.at[selector].apply(lambda part: part), model)


@examples(12)
@given(plans)
def test_eager_equals_jit_and_no_call_changes_its_input(plan):
    model, x = build(plan).init(0), np.float32(1)
    treedef, before = jax.tree.structure(model), [values(a).copy() for a in jax.tree.leaves(model)]
    assert_same(jax.jit(lambda m, x: (m(x), m.apply(x)))(model, x), (model(x), model.apply(x)))
    counts = [path for path, field, _ in planned(plan) if field == "count"]
    after = model.apply(x)[1].state_dict()
    assert all((np.asarray(after[path]) == 1).all() for path in counts)

    model.eval(), model.freeze(), model.map(np.shape), model.tabulate(x), model.to("cpu:1")
    assert jax.tree.structure(model) == treedef
    assert_same(list(map(values, jax.tree.leaves(model))), before)


@examples(25)
@given(plans)
def test_summary_totals_are_the_sum_of_the_leaves(plan):
    def size(array):
        return int(np.prod(array.shape, dtype=int))

    def nbytes(array):
        return size(array) * (8 if array.dtype == "key" else np.dtype(array.dtype).itemsize)

    parameters = sum(size(array) for _, field, array in planned(plan) if field == "weight")
    total = sum(nbytes(array) for _, _, array in planned(plan))
    model = build(plan)
    for depth in (0, 1, 2, -1):
        for fold in (True, False):
            summary = model.tabulate(depth=depth, fold=fold)
            assert (summary.total_parameters, summary.total_bytes) == (parameters, total)
            assert sum(row.parameters for row in summary.rows) == parameters
            assert sum(row.nbytes for row in summary.rows) == total
