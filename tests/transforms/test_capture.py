"""`capture`: the outputs of modules inside a model."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.summary.models import Gain, Tower, around, linear, shape

X = np.arange(4, dtype="float32")


@pytest.fixture(scope="module")
def model():
    return Tower([Gain(2.0), Tower([Gain(3.0)]), Gain(5.0)]).init(0)


def factors(seen):
    return {path: [float(output[1]) for output in outputs] for path, outputs in seen.items()}


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("blocks.*", {"blocks.0": [2], "blocks.1": [6], "blocks.2": [30]}),
        ("blocks.1", {"blocks.1": [6]}),
        (Gain, {"blocks.0": [2], "blocks.1.blocks.0": [6], "blocks.2": [30]}),
    ],
)
def test_selectors(model, selector, expected):
    output, seen = tm.capture(model, selector)(X)
    np.testing.assert_array_equal(output, 30 * X)
    assert factors(seen) == expected


def test_one_entry_for_each_call():
    def call(tower, x, *, times):
        for _ in range(times):
            x = tower.blocks[0](x)
        return x

    captured = tm.capture(around(call, Tower([Gain(2.0), Gain(3.0)])).init(0), Gain)
    for _ in range(2):
        assert factors(captured(X, times=2)[1]) == {"layer.blocks.0": [2, 4], "layer.blocks.1": []}


def test_under_jit_and_grad(model):
    def loss(model):
        return tm.capture(model, "blocks.1")(X)[1]["blocks.1"][0].sum()

    grads = jax.jit(tm.grad(loss))(model)
    assert [float(leaf) for leaf in jax.tree.leaves(grads)] == [3 * 6, 2 * 6, 0]


def test_through_scan_and_remat():
    model = tm.nn.Scan(tm.nn.Remat(tm.nn.Scan(Gain(2.0), 2)), 2).init(0)
    _, seen = jax.jit(lambda model: tm.capture(model, Gain)(X))(model)
    assert factors(seen) == {"block.module.block": [2, 4, 8, 16]}


_cached = jax.jit(lambda layer, x: layer(x))


@pytest.mark.parametrize("how", [lambda f, x: jax.vmap(f)(x), _cached], ids=["vmap", "jit"])
def test_other_transforms_are_an_error(how):
    model = around(how, Gain(2.0)).init(0)
    model(X)
    with pytest.raises(RuntimeError, match="Cannot capture Gain at 'layer'"):
        tm.capture(model, Gain)(X)
    assert factors(tm.capture(Tower([model]).init(0), "blocks.0")(X)[1]) == {"blocks.0": [2]}


class Counter(tm.Module):
    count: jax.Array = tm.State.node(default_factory=lambda: jnp.zeros(()))

    def __call__(self, x):
        self.count += 1
        return x


def test_state_needs_apply_and_is_kept_there():
    model = Tower([Counter(), Gain(2.0)]).init(0)
    with pytest.raises(tm.MutabilityError, match="apply"):
        tm.capture(model, Gain)(X)
    (_, seen), after = model.apply(X, call_method=lambda m, x: tm.capture(m, Gain)(x))
    assert factors(seen) == {"blocks.1": [2]}
    assert after.blocks[0].count == 1
    assert jax.tree.structure(after) == jax.tree.structure(model)


def test_inside_a_model_that_is_initialized_and_tabulated():
    def features(backbone, x):
        return tm.capture(backbone, tm.nn.Linear)(x)[1]

    backbone = Tower([tm.nn.Linear(4), tm.nn.Scan(tm.nn.Linear(4), 2)])
    model = around(features, backbone).to("meta").init(0, shape(2, 3))
    assert {k: len(v) for k, v in model(shape(2, 3)).items()} == {
        "blocks.0": 1,
        "blocks.1.block": 2,
    }
    summary = model.tabulate(shape(2, 3), flops=True)
    assert [row.flops for row in summary.rows] == [176, 176, 48, 128, 128]


def test_a_meta_model_gives_shapes():
    _, seen = tm.capture(Tower([linear(device="meta")]).init(0), "blocks.0")(X)
    assert seen["blocks.0"][0].shape == (4,)


def test_bad_arguments(model):
    with pytest.raises(ValueError, match=r"blocks\.0"):
        tm.capture(model, "blokcs.0")
    with pytest.raises(ValueError, match="selects no module"):
        tm.capture(model, tm.Parameter)
    with pytest.raises(TypeError, match="takes a module"):
        tm.capture(jnp.sin, "*")


def test_an_inner_jit_is_not_traced_again():
    traces = []

    class Jitted(tm.Module):
        @jax.jit
        def __call__(self, x):
            traces.append(None)
            return x

    model = tm.nn.Sequential(Jitted(), tm.nn.Linear(2, features_in=X.shape[-1])).init(0)
    for _ in range(3):
        tm.capture(model, "1")(X)
    assert len(traces) == 1


def test_inputs():
    model = tm.nn.Scan(around(lambda gain, x, *, by: gain(x * by), Gain(2.0)), 2).init(0)
    _, seen = jax.jit(lambda x: tm.capture(model, "block", inputs=True)(x, by=3))(X)
    assert [(float(i.args[0][1]), i.kwargs, float(y[1])) for i, y in seen["block"]] == [
        (1, {"by": 3}, 6),
        (6, {"by": 3}, 36),
    ]


def test_paths_keep_the_order_of_the_calls_through_jit():
    def call(tower, x):
        return [tower.blocks[index](x) for index in (2, 10, 1, 2)]

    model = around(call, Tower([Gain(2.0) for _ in range(11)])).init(0)
    _, seen = jax.jit(tm.capture(model, "layer.blocks.*"))(X)
    assert [int(path.split(".")[-1]) for path in seen] == [2, 10, 1, 0, 3, 4, 5, 6, 7, 8, 9]


def test_inputs_are_as_they_were_when_the_call_began():
    def count(cache):
        cache["calls"] += 1

    model = around(lambda m, cache: [m(cache), m(cache)], tm.nn.Lambda(count)).init(0)
    _, seen = tm.capture(model, "layer", inputs=True)({"calls": 0})
    assert [inputs.args for inputs, _ in seen["layer"]] == [({"calls": 0},), ({"calls": 1},)]


def test_it_prints_as_paths_and_shapes():
    def call(tower, x):
        first = tower.blocks[0]
        return first(first(first(x))[:2])

    model = around(call, Tower([Gain(2.0), Gain(3.0)])).init(0)
    seen = tm.capture(model, Gain)(X)[1]
    expected = "layer.blocks.0: 2 x float32[4], float32[2]\nlayer.blocks.1: not called"
    assert repr(seen) == str(seen) == expected
    with_inputs = tm.capture(model, "", inputs=True)(X)[1]
    assert repr(with_inputs) == "*: (Inputs(float32[4]), float32[2])"
    assert repr(jax.tree.map(len, seen)).startswith("layer.blocks.0: 2 x 4, 2")
    formatters = pytest.importorskip("IPython.core.formatters")
    assert formatters.DisplayFormatter().format(seen)[0] == {"text/plain": expected}


def test_a_printed_line_is_short_and_is_text():
    name = f"start\n{'x' * 200}end"
    model = tm.nn.Sequential(**{name: tm.nn.Lambda(lambda x: [{"y" * 50: x}] * 9)}).init(0)
    (line,) = repr(tm.capture(model, tm.nn.Lambda)(X)[1]).splitlines()
    assert len(line) <= 100 and line.startswith("start\\nx") and "xend: [{" in line


def test_it_stays_an_ordered_dict_of_lists():
    model = tm.nn.Sequential(z=Gain(2.0), a=Gain(3.0)).init(0)
    seen = jax.jit(lambda model: tm.capture(model, Gain)(X)[1])(model)
    grads = jax.grad(lambda seen: (seen["z"][0] * X).sum() + (seen["a"][0] * 0).sum())(seen)
    for each in seen, pickle.loads(pickle.dumps(seen)), seen.copy(), grads:
        assert isinstance(each, collections.OrderedDict) and type(each["z"]) is list
        assert repr(each) == "z: float32[4]\na: float32[4]"
    assert factors(seen) == {"z": [2], "a": [6]} and factors(grads) == {"z": [1], "a": [0]}
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(seen)[0][0]) == "['z'][0]"
