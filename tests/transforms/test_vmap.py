"""`tm.vmap`, against a Python loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.run.models import Around, Cell, Centre, Noise, compilations, each, looped, mapped, rows
from tests.trees import assert_close, assert_same, values
from treemod import nn

HS, XS = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")


@pytest.fixture(scope="module")
def cell():
    return Cell().init(0, (HS[0], XS[0]))


@pytest.mark.parametrize("jit", [False, True])
def test_outputs_state_logs_captures_and_gradients(cell, jit):
    def step(cell, how):
        def loss(cell):
            seen = lambda cell: tm.capture(cell, "dense", call_method=how)(HS, XS)  # noqa: E731
            (output, seen), cell = cell.apply(call_method=seen)
            return (output[0] * XS).sum() + cell.penalty, (output, seen, cell)

        return tm.grad(loss, has_aux=True)(cell)

    got = (jax.jit(step, static_argnums=1) if jit else step)(cell, mapped)
    assert_close(got, jax.jit(step, static_argnums=1)(cell, each))
    assert tm.diff(got[1][2], cell) == []


def test_init_and_rows_are_those_of_the_loop():
    models = [Around(nn.Sequential(nn.Linear(2), Centre()), how) for how in (mapped, each)]
    assert_close(*(model.init(0, XS) for model in models))
    assert rows(models[0], XS) == rows(models[1], XS)


def test_rows_count_examples_inside_a_loop_of_the_users():
    def twice(model, xs):
        return jax.lax.scan(lambda xs, _: (mapped(model, xs), None), xs, length=2)[0]

    assert rows(Around(nn.Linear(3), twice), XS)["child"][0] == 2 * 4


@pytest.mark.beyond_scan3
def test_logs_add_up_through_inner_transforms(cell):
    def nested(cell, xs):
        inner = tm.vmap(tm.through(jax.checkpoint, cell), (0, None))
        return tm.vmap(
            cell, call_method=lambda m, xs: tm.scan(m, HS, xs, call_method=inner.__func__)
        )(xs)

    def loops(cell, xs):
        return each(lambda xs: looped(lambda hs, x: each(cell, hs, [x] * 4), HS, xs), xs)

    xs = XS.reshape(2, 2, 3)
    assert_close(*(jax.jit(Around(cell, how).apply)(xs) for how in (nested, loops)))


class Logs(tm.Module):
    update: Any
    log: jax.Array = tm.MetricLog.node()

    def __call__(self, x):
        self.log = self.update(self.log, x)
        return x


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        (lambda log, x: x[:2], "float32"),
        (lambda log, x: x[:2] + log - 1, "float32"),
        (lambda log, x: log + x[:2], "bfloat16"),
        (lambda log, x: jnp.maximum(log, x[:2]), "float32"),
        (lambda log, x: jnp.minimum(x[:2].astype(int), log), "int32"),
        (lambda log, x: log.at[x[:2].argmax()].add(1), "int32"),
    ],
)
def test_ways_to_update_a_log(update, dtype):
    def after(how):
        twice = Around(Logs(update, jnp.zeros(2, dtype)), lambda m, xs: [how(m, xs), how(m, -xs)])
        return twice.apply(np.round(3 * XS))[1].child.log

    assert_same(after(mapped), after(each))


@pytest.mark.parametrize(
    "update",
    [
        lambda log, x: 0.9 * log + x[None],
        lambda log, x: x[None] - log,
        lambda log, x: jnp.maximum(log + x[None], 0),
        lambda log, x: log.T + x[None],
        lambda log, x: (log + x[None]).T,
        pytest.param(
            lambda log, x: jax.lax.fori_loop(0, 2, lambda _, log: log.T + x[None], log).T,
            marks=pytest.mark.beyond_scan3,
        ),
        lambda log, x: (log + x[None]).astype(int),
    ],
)
def test_a_log_that_needs_the_examples_in_order_is_refused(update):
    with pytest.raises(tm.MutabilityError, match="Logs at 'child' reads the log 'log'"):
        Around(Logs(update, jnp.zeros((3, 3))), mapped).apply(XS)


def test_a_log_that_is_transposed_and_back_is_a_sum():
    model = Around(Logs(lambda log, x: (log.T + x[None]).T, jnp.zeros((3, 3))), mapped)
    assert_close(model.apply(XS)[1].child.log, np.tile(XS.sum(0), (3, 1)).T)


def test_a_log_may_total_what_depends_on_other_state():
    probe = Logs(lambda log, x: log + x.sum(), jnp.zeros(()))
    norm = nn.BatchNorm(axis_name="i", bias_init=tm.initializers.ones)
    model = Around(
        nn.Sequential(nn.Dropout(0.5), norm, probe), lambda m, x: tm.vmap(m, axis_name="i")(x)
    )
    y, after = jax.jit(model.init(0, XS).apply)(XS)
    assert_close(after.child[2].log, y.sum())


@pytest.mark.parametrize("legacy", [False, True])
def test_each_example_and_each_call_draws_its_own_mask(legacy):
    dropout = nn.Dropout(0.5).init(0)
    dropout = dropout.map(jax.random.key_data) if legacy else dropout
    model = Around(nn.Stack(dropout, 2), lambda m, x: tm.vmap(tm.vmap(m))(x))
    step, masks = jax.jit(lambda model: model.apply(jnp.ones((3, 2, 64)))), []
    for _ in range(2):
        y, model = step(model)
        masks += list(y.reshape(-1, 64))
    assert len(np.unique(masks, axis=0)) == 2 * 3 * 2 * 2
    with pytest.raises(tm.MutabilityError, match="apply"):
        model(jnp.ones((3, 2, 64)))


def test_a_key_that_is_only_read_stays_as_it_is_and_next_key_differs():
    class Fixed(tm.Module):
        key: jax.Array = tm.Rng.node()

        def __call__(self, x):
            return jax.random.normal(self.key)

    fixed = Fixed(jax.random.key(1))
    y, after = Around(fixed, mapped).apply(XS)
    assert y.tolist() == [fixed(0)] * 4 and after.child.key is fixed.key
    assert len(np.unique(Around(Noise(), mapped).apply(np.zeros(4), rng=0)[0])) == 4


class TestState:
    BATCHES = np.random.default_rng(1).normal(size=(2, 4, 3)).astype("float32")

    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.jacrev])
    def test_state_that_differs_is_refused(self, transform):
        model = Around(nn.Sequential(norm=nn.BatchNorm()), mapped).init(0, self.BATCHES)
        with pytest.raises(tm.MutabilityError, match=r"BatchNorm at 'child\.norm' gave 'mean'"):
            transform(lambda x: model.apply(x)[0])(self.BATCHES)
        assert model.eval().apply(self.BATCHES)[0].shape == self.BATCHES.shape
        assert model.tabulate(self.BATCHES).rows[-1].calls[0].repeats == 2

    def test_with_an_axis_name_the_examples_are_one_batch(self):
        model = Around(nn.BatchNorm(axis_name="i"), lambda m, x: tm.vmap(m, axis_name="i")(x))
        model, whole = model.init(0, XS), nn.BatchNorm().init(0, XS)
        assert_close(jax.jit(model.apply)(XS), whole.apply(XS))
        # State may differ along an outer axis.
        assert_close(*(jax.jit(jax.vmap(m.apply))(self.BATCHES) for m in (model, whole)))

    def test_a_count_that_the_call_reads(self):
        class WarmUp(tm.Module):
            steps: jax.Array = tm.State.node(0)

            def __call__(self, x):
                self.steps += 1
                return x * self.steps

        with pytest.raises(tm.MutabilityError, match="WarmUp at 'child' adds to 'steps'"):
            Around(WarmUp(), mapped).init(0).apply(XS)
        advised = Around(WarmUp(), lambda m, x: tm.vmap(m, axis_name="i")(x)).init(0)
        assert advised.apply(XS)[1].child.steps == 1


class Clock(tm.Module):
    how: Any
    time: jax.Array = tm.State.node(0.0)
    step: jax.Array = tm.State.node(1.0)

    def __call__(self, x):
        return self.how(self, x)


def read_in_the_next_step(clock, x):
    def tick(clock, carry, _):
        clock.time += 1
        return clock.time, carry

    return tm.scan(clock, 0.0, length=3, call_method=tick)[1]


def slow_down(clock, x):
    clock.time, clock.step = clock.time + clock.step, clock.step / 2


@pytest.mark.parametrize("how", [read_in_the_next_step, slow_down])
@pytest.mark.beyond_scan3
def test_counts_that_would_differ_in_a_loop_are_refused(how):
    with pytest.raises(tm.MutabilityError, match=r"Clock at 'child' .*'time'"):
        Around(Clock(how), mapped).init(0).apply(XS)


def test_axes_and_arguments_that_are_not_arrays():
    def f(pair, shared, how, *, scale, name):
        return {name: getattr(jnp, how)(pair["a"] + pair["b"] + shared) * scale}

    run = tm.vmap(nn.Lambda(f), ({"b": 1, "a": None}, None, 0), {"y": 1})
    got = run({"b": XS.T, "a": HS[0]}, HS[1], "sin", scale=np.arange(4.0), name="y")
    assert_close(got, {"y": (np.sin(HS[0] + XS + HS[1]) * np.arange(4.0)[:, None]).T})


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_batch(axis_type):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(getattr(jax.sharding.AxisType, axis_type),))
    model = Around(Cell(0.5), mapped).init(0, (HS, XS))
    step = jax.jit(lambda m, *args: m.apply(call_method=lambda m: tm.capture(m, Cell)(*args)))
    want = step(model, HS, XS)
    with jax.set_mesh(mesh):
        got = step(model.shard(mesh), HS, jax.device_put(XS, jax.P("x")))
    assert_close(jax.tree.map(values, jax.tree.leaves(got)), want)


def test_meta_and_eager_compilation(cell, caplog):
    assert tm.vmap(cell.to("meta"))(HS, XS)[0] == jax.ShapeDtypeStruct((4, 3), "float32")
    assert compilations(caplog, lambda: Around(cell, mapped).apply(HS, XS)) == 0


@pytest.mark.parametrize(
    ("in_axes", "message"),
    [
        (0, r"Lambda at 'child' needs mapped axes of one length, but maps axis 0 of float32\[4, 3"),
        ((0, 1), r"axis 1 of float32\[3\]"),
        (None, "maps no array"),
        ((0,), "does not fit the arguments"),
        ("x", "does not fit the arguments"),
    ],
)
def test_bad_axes(in_axes, message):
    with pytest.raises(ValueError, match=message):
        Around(nn.Lambda(jnp.add), lambda m: tm.vmap(m, in_axes)(XS, XS[0]))()


def test_a_shared_list_may_not_change():
    kept = []
    with pytest.raises(ValueError, match="changed a list or dict"):
        tm.vmap(nn.Lambda(lambda x, kept: kept.append(x)), (0, None))(XS, kept)
    assert kept == []


def test_a_keyword_that_cannot_be_mapped_is_explained():
    with pytest.raises(ValueError, match="Keywords are always mapped"):
        tm.vmap(nn.Lambda(lambda x, mask: x * mask))(jnp.ones(3), mask=jnp.ones(1))
