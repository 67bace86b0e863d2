"""State and logs are never stale or lost: not to a cached trace, an edit or a mutable pytree."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from treemod.nn import Linear, Remat, Scan, Sequential

X = np.ones((2, 4), np.float32)


class Counter(tm.Module):
    n: jax.Array = tm.State.node(0.0)

    def __call__(self, x):
        self.n += 1
        return x

    def read(self, x):
        return x + self.n

    read_jitted = functools.partial(jax.jit, static_argnums=0)(read)


class Penalised(tm.Module):
    penalty: jax.Array = tm.LossLog.node(0.0)
    w: jax.Array = tm.Parameter.node(default=2.0)

    def __call__(self, x):
        if self.applying:
            self.penalty += self.w
        return x * self.w


class TestCachedTraces:
    @pytest.mark.parametrize(
        "reader",
        [
            lambda model: model.counter.read_jitted,
            lambda model: jax.jit(lambda x: x + model.counter.n),
            lambda model: jax.checkpoint(model.counter.read),
            lambda model: functools.partial(jax.lax.cond, True, model.counter.read, jnp.negative),
        ],
    )
    def test_a_function_that_closes_over_state_sees_each_update(self, reader):
        def run(model):
            read, seen = reader(model), []
            for _ in range(3):
                seen.append(read(jnp.float32(0)))
                model(X)
            return seen

        model = Sequential(counter=Counter()).init(0)
        assert model.apply(call_method=run)[0] == [0, 1, 2]

    def test_a_scan_body_that_is_used_twice(self):
        def run(counter, x):
            def body(carry, _):
                return carry + counter.n, None

            for _ in range(3):
                x = counter(jax.lax.scan(body, x, None, 3)[0])
            return x

        assert Counter().init(0).apply(jnp.float32(0), call_method=run)[0] == 3 * (0 + 1 + 2)

    @pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
    def test_a_log_is_refused_and_not_skipped_after_a_plain_call(self, transform):
        run = transform(lambda child, x: child(x))
        model = Sequential(child=Penalised()).init(0)
        run(model.child, X)
        with pytest.raises(tm.MutabilityError, match=r"'penalty'.*would be lost"):
            model.apply(X, call_method=lambda model, x: run(model.child, x))

    def test_an_inner_jit_is_traced_once_over_many_applies(self):
        traces = []
        inner = jax.jit(lambda child, x: traces.append(None) or child.apply(x))

        def run(model, x):
            for _ in range(3):
                x, model.counter = inner(model.counter, x)

        model = Sequential(counter=Counter()).init(0)
        for _ in range(3):
            model = model.apply(X, call_method=run)[1]
        assert (model.counter.n, len(traces)) == (9, 1)

    def test_jit_of_a_model_sees_init_in_place(self):
        class Model(tm.Module):
            w: jax.Array = tm.Parameter.node(default=0.0)

            def rng_init(self):
                self.w = jnp.float32(3)

            def __call__(self, x):
                return x * self.w

        run = jax.jit(model := Model())
        assert run(1.0) == 0
        model.init(0, inplace=True)
        assert run(1.0) == jax.jit(model)(1.0) == 3

    @pytest.mark.parametrize(
        "reset",
        [lambda m: m.at["n"].set(0), lambda m: m.replace(n=0), lambda m: m.merge({"n": 0})],
    )
    def test_resetting_state_with_a_python_number_keeps_its_type(self, reset):
        model = Counter().init(0)
        assert jax.typeof(reset(model).n) == jax.typeof(model.n)


class TestEditedCopies:
    @pytest.mark.parametrize(
        ("edit", "penalty"),
        [
            (lambda m: m.at["layer.w"].set(5.0), 5),
            (lambda m: m.replace(layer=m.layer.replace(w=5.0)), 5),
            (lambda m: m.map(jnp.square, tm.Parameter), 4),
            (lambda m: m.merge({"layer.w": 5.0}), 5),
            (lambda m: m.eval().freeze(), 2),
            (lambda m: m.setup_mixed_precision(False), 2),
        ],
    )
    def test_updates_reach_the_original_and_the_edit_does_not(self, edit, penalty):
        model = Sequential(part=Sequential(layer=Penalised(), counter=Counter())).init(0)
        _, after = model.apply(X, call_method=lambda m, x: m.part(edit(m.part)(x)))
        assert (after.part.layer.penalty, after.part.counter.n) == (penalty + 2, 2)
        assert after.part.layer.w == 2
        assert jax.tree.structure(after) == jax.tree.structure(model)

    @pytest.mark.parametrize(
        "edit", [lambda m: m.to("bf16"), lambda m: m.map(jnp.abs), lambda m: m.eval().to("cpu")]
    )
    def test_a_log_adds_up_whatever_the_edit_did_to_it(self, edit):
        def run(model, x):
            copy = edit(model)
            return model(copy(model(x)))

        assert Penalised().init(0).apply(X, call_method=run)[1].penalty == 6

    @pytest.mark.parametrize(
        ("edit", "transform"),
        [
            (lambda m: m.eval().freeze(), jax.jit),
            (lambda m: m.map(jnp.negative, tm.Parameter), lambda f: f),
        ],
    )
    def test_a_child_that_the_copy_assigns_back_brings_only_its_state(self, edit, transform):
        class AssignsBack(tm.Module):
            cell: tm.Module

            def __call__(self, x):
                y, self.cell = transform(lambda cell: cell.apply(x))(self.cell)
                return self.cell(y)

        def run(model, x):
            copy = edit(model)
            return model(copy(copy(x)))

        model = AssignsBack(Sequential(Counter(), Penalised())).init(0)
        _, after = model.apply(X, call_method=run)
        assert (after.cell[0].n, after.cell[1].w, tm.diff(model, after)) == (6, 2, [])

    @pytest.mark.parametrize(
        "run",
        [
            lambda model, x: model.counter.eval()(model(x)),
            lambda model, x: model.counter.map(jnp.negative)(x),
        ],
    )
    def test_a_copy_whose_state_is_not_the_originals_is_refused(self, run):
        with pytest.raises(tm.MutabilityError, match="edited copy of Counter at 'counter'"):
            Sequential(counter=Counter()).init(0).apply(X, call_method=run)

    def test_a_slice_of_a_stack_does_not_add_to_the_log_of_every_copy(self):
        def first(model, x):
            return model.block.map(lambda leaf: leaf[0])(x)

        with pytest.raises(tm.MutabilityError, match="edited copy of Penalised at 'block'"):
            Scan(Penalised(), 3).init(0, X).apply(X, call_method=first)

    @pytest.mark.parametrize(
        ("wrap", "penalty"), [(Remat, 4), (lambda block: Scan(block, 2), [4, 4])]
    )
    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
    def test_a_second_pass_adds_to_logs_beneath_a_wrapper(self, wrap, penalty, transform):
        def run(model, x):
            teacher = model.eval().map(jax.lax.stop_gradient)
            return model(x) - teacher(x)

        model = wrap(Penalised()).init(0, X)
        logs = transform(lambda model: model.apply(X, call_method=run)[1].logs())(model)
        assert [log.tolist() for log in jax.tree.leaves(logs)] == [penalty]

    def test_an_average_that_the_copy_keeps_reaches_the_original(self):
        class Averaging(tm.Module):
            teacher: tm.Module

            def __call__(self):
                self.teacher = self.teacher.replace(w=self.teacher.w / 2)

        model = Averaging(Penalised()).init(0)
        assert model.apply(call_method=lambda model: model.train()())[1].teacher.w == 1
        with pytest.raises(tm.MutabilityError, match="edited copy of Averaging"):
            model.apply(call_method=lambda model: model.map(jnp.negative)())

    def test_a_copy_without_its_logs_adds_to_the_originals(self):
        _, after = Penalised().init(0).apply(X, call_method=lambda m, x: m.parameters()(m(x)))
        assert after.penalty == 4

    def test_a_transform_cannot_lose_the_copys_log_and_the_advice_works(self):
        def through(call):
            return lambda model, x: jax.checkpoint(call)(model.eval(), x)

        model = Penalised().init(0)
        with pytest.raises(tm.MutabilityError, match=r"use `child.copy\(\).apply\(x\)\[0\]`"):
            model.apply(X, call_method=through(lambda child, x: child(x)))
        y, after = model.apply(X, call_method=through(lambda child, x: child.copy().apply(x)[0]))
        assert (y[0, 0], after.penalty) == (2, 0)


@pytest.mark.parametrize(
    "segment",
    [
        lambda layers: Remat(layers[:1]),
        lambda layers: Remat(Sequential(layers[0], jax.nn.relu)),
        lambda layers: Remat(Remat(layers[0])),
    ],
)
def test_logs_come_out_of_a_wrapper_that_the_call_makes(segment):
    def penalty(model):
        _, model = model.apply(X, call_method=lambda m, x: m[1](segment(m)(x)))
        return sum(jax.tree.leaves(model.logs()))

    value, grads = jax.jit(tm.value_and_grad(penalty))(Sequential(Penalised(), Penalised()).init(0))
    assert (value, grads[0].w, grads[1].w) == (4, 1, 1)


def test_a_module_from_outside_may_share_such_a_wrapper():
    outside = Penalised().init(0)
    y, after = (
        Penalised().init(0).apply(X, call_method=lambda m, x: Remat(Sequential(m, outside))(x))
    )
    assert (y[0, 0], after.penalty, outside.penalty) == (4, 2, 0)


def test_a_module_from_outside_is_not_taken_for_an_earlier_edit():
    def run(model, x):
        return jax.jit(lambda teacher, x: teacher(x))(outside, model.freeze()(x))

    outside = Penalised().init(0).freeze()
    y, after = Penalised().init(0).apply(X, call_method=run)
    assert (y[0, 0], after.penalty) == (4, 2)


@pytest.mark.parametrize(
    "duplicate", [lambda m: jax.tree.map(jnp.abs, m), tm.Module.copy, lambda m: m.copy().eval()]
)
def test_a_copy_made_inside_apply_cannot_skip_its_logs(duplicate):
    model = Sequential(child=Sequential(Penalised())).init(0)
    with pytest.raises(tm.MutabilityError, match=r"(?s)on a copy.*child.copy\(\).apply\(x\)"):
        model.apply(X, call_method=lambda m, x: duplicate(m.child)(x))
    y, after = model.apply(X, call_method=lambda m, x: duplicate(m.child).copy().apply(x)[0])
    assert (y[0, 0], after.child[0].penalty) == (2, 0)


def test_a_module_from_outside_is_not_taken_for_a_copy():
    outside = Penalised().init(0)
    assert Penalised().init(0).apply(X, call_method=lambda m, x: m(outside(x)))[1].penalty == 2


class TestLogsOfAnInnerApply:
    @pytest.mark.parametrize(
        "twice",
        [
            lambda m: m.apply(X)[1].apply(X)[1],
            lambda m: jax.lax.cond(True, lambda m: m.apply(X)[1], lambda m: m, m.apply(X)[1]),
            lambda m: jax.lax.fori_loop(0, 2, lambda _, m: m.apply(X)[1], m),
        ],
    )
    def test_add_up_as_those_of_plain_calls_do(self, twice):
        def run(model):
            model.child(X)
            model.child = twice(model.child)

        model = Sequential(child=Penalised()).init(0)
        for _ in range(2):
            _, model = model.apply(call_method=run)
            assert model.child.penalty == 3 * 2

    def test_add_up_after_a_trace_that_an_earlier_apply_cached(self):
        inner = jax.jit(lambda child: child.apply(X)[1])

        def run(model):
            model.child = inner(model.child).apply(X)[1]

        model = Sequential(child=Penalised()).init(0)
        assert [model.apply(call_method=run)[1].child.penalty for _ in range(2)] == [4, 4]

    def test_start_from_zero_in_each_loss_of_a_model_that_trains_its_child(self):
        def loss(child):
            _, child = child.apply(X)
            return child.penalty, child

        def run(model):
            for _ in range(3):
                (value, model.child), _ = tm.value_and_grad(loss, has_aux=True)(model.child)
            return value

        assert Sequential(child=Penalised()).init(0).apply(call_method=run)[0] == 2

    def test_start_from_zero_for_a_module_that_an_earlier_apply_gave_out(self):
        model = Sequential(child=Penalised()).init(0)
        child, _ = model.apply(call_method=lambda m: m.child.apply(X)[1])
        assert model.apply(call_method=lambda _: child.apply(X)[1].penalty)[0] == 2

    def test_start_from_zero_for_a_copy_and_for_another_model(self):
        def run(model):
            model(X)
            return [each.apply(X)[1].penalty for each in (model.copy(), outside)]

        _, outside = Penalised().init(0).apply(X)
        assert Penalised().init(0).apply(call_method=run)[0] == [2, 2]


@pytest.mark.parametrize("layer", [Counter, Penalised])
@pytest.mark.parametrize("order", [1, -1])
def test_two_copies_of_one_module_in_a_wrapper_are_refused(layer, order):
    def run(model, x):
        return Remat(Sequential(*[model, model.eval()][::order]))(x)

    with pytest.raises(tm.MutabilityError, match="would be lost"):
        layer().init(0).apply(X, call_method=run)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_the_block_of_a_scan_cannot_update_a_sibling(transform):
    class Calls(tm.Module):
        def __call__(self, x, shared):
            return shared(x)

    model = Sequential(stack=Scan(Calls(), 3), shared=Counter()).init(0)
    with pytest.raises(tm.MutabilityError, match="Counter at 'shared'"):
        transform(lambda model: model.apply(call_method=lambda m: m.stack(X, m.shared)))(model)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Totals:
    total: Any
    unit: str = dataclasses.field(default="m", metadata={"static": True})

    @functools.cached_property
    def double(self):
        return 2 * self.total


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class SlottedTotals:
    total: Any


class Tally(tm.Module):
    stats: Any = tm.State.node()

    def __call__(self, x):
        self.add(x)
        return x

    def add(self, x):
        self.stats.total += x.sum()

    def run(self, f):
        return f()


def tally():
    return Tally(Totals(jnp.float32(0)))


class TestPytreesInState:
    def test_init_and_tabulate_leave_a_mutable_one_alone(self):
        original = tally()
        model = original.init(0, X)
        model.tabulate(X)
        assert original.stats.total == model.stats.total == 0

    @pytest.mark.parametrize("method", ["__call__", "add"])
    def test_apply_keeps_a_change_made_in_place_in_its_copy_only(self, method):
        model = tally().init(0)
        assert model.apply(X, call_method=method)[1].stats.total == 8
        assert model.stats.total == 0

    @pytest.mark.parametrize("wrap", [Remat, lambda block: Scan(block, 2)])
    def test_also_through_a_wrapper(self, wrap):
        after = jax.jit(lambda model: model.apply(X)[1])(wrap(tally()).init(0, X))
        assert (jax.tree.leaves(after)[0] == 8).all()

    def test_a_plain_call_refuses_it_and_undoes_it(self):
        model = tally().init(0)
        with pytest.raises(tm.MutabilityError, match="'stats' in a plain call"):
            model(X)
        assert model.stats.total == 0

    @pytest.mark.parametrize("totals", [Totals, SlottedTotals])
    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
    def test_so_does_another_method_and_its_advice_works(self, totals, transform):
        model = Tally(totals(jnp.float32(0))).init(0)
        with pytest.raises(tm.MutabilityError, match=r"'stats'.*call_method=name"):
            transform(lambda model: model.add(X))(model)
        assert (model.apply(X, call_method="add")[1].stats.total, model.stats.total) == (8, 0)

    def test_so_does_a_property(self):
        class Counting(Tally):
            @property
            def ticket(self):
                self.stats.total += 1
                return self.stats.total

        model = Counting(Totals(jnp.float32(0))).init(0)
        with pytest.raises(tm.MutabilityError, match="'stats'"):
            _ = model.ticket
        ticket, after = model.apply(call_method=lambda model: model.ticket)
        assert (ticket, after.stats.total, model.stats.total) == (1, 1, 0)

    def test_a_local_name_for_it_stays_good_through_another_method(self):
        class Twice(Tally):
            def __call__(self, x):
                stats = self.stats
                stats.total += 1
                self.add(x)
                stats.total += 1

        assert Twice(Totals(jnp.float32(0))).init(0).apply(X)[1].stats.total == 10

    def test_a_method_cannot_change_it_under_a_transform(self):
        with pytest.raises(tm.MutabilityError, match="'stats' inside a transform"):
            tally().init(0).apply(X, call_method=lambda m, x: m.run(lambda: jax.vmap(m.add)(x)))

    def test_a_childs_method_and_then_its_apply(self):
        class Parent(Tally):
            child: tm.Module

            def __call__(self, x):
                self.child.add(x)
                _, self.child = self.child.apply(x)

        assert Parent(0.0, tally()).init(0).apply(X)[1].child.stats.total == 16

    def test_filling_a_cached_property_is_no_change(self):
        class Reading(Tally):
            def __call__(self):
                return self.stats.double

        assert Reading(Totals(jnp.float32(2))).init(0)() == 4

    def test_a_method_that_raises_leaves_it_as_it_was(self):
        class Failing(Tally):
            def fail(self):
                self.add(X)
                raise KeyError

        model = Failing(Totals(jnp.float32(0))).init(0)
        with pytest.raises(KeyError):
            model.fail()
        assert model.stats.total == 0

    def test_so_does_a_parent_and_for_a_field_of_any_kind(self):
        class Reaching(tm.Module):
            child: tm.Module
            weights: Any = tm.Parameter.node()

            def __call__(self):
                self.child.stats.total += 1

            def double(self):
                self.weights.total *= 2

        model = Reaching(tally(), Totals(jnp.float32(1))).init(0)
        with pytest.raises(tm.MutabilityError, match="Tally at 'child' tried to update 'stats'"):
            model()
        with pytest.raises(tm.MutabilityError, match="'weights'"):
            model.double()
        assert (model.child.stats.total, model.weights.total) == (0, 1)
        assert model.apply()[1].child.stats.total == 1

    @pytest.mark.parametrize(
        ("old", "new"), [(Totals(0.0), Totals(1.0, "km")), ({"n": 0, "a": "x"}, {"n": 1, "a": "y"})]
    )
    def test_a_static_part_may_stay_but_not_change(self, old, new):
        def assign(model, value):
            model.stats = value

        model = Tally(old).init(0)
        assert model.apply(old, call_method=assign)[1].initialized
        with pytest.raises(ValueError, match="static parts"):
            model.apply(new, call_method=assign)


class Last(tm.Module):
    last: jax.Array = tm.State.node()

    def __call__(self, x):
        self.last = x


class TestIntegers:
    @pytest.mark.parametrize(("dtype", "value"), [("uint8", 300), ("uint32", -1), ("int8", -129)])
    @pytest.mark.parametrize("form", [int, np.int64, jnp.int32])
    def test_a_value_that_does_not_fit_is_refused(self, dtype, value, form):
        with pytest.raises(OverflowError, match=f"'last' is {dtype}, which cannot hold {value}"):
            Last(jnp.zeros((), dtype)).init(0).apply(form(value))

    @pytest.mark.parametrize("form", [int, jnp.int32])
    def test_a_wider_traced_value_is_refused_unless_it_is_cast(self, form):
        model = Last(jnp.zeros((), "uint8")).init(0)
        with pytest.raises(OverflowError, match="'last' is uint8, so a traced int32 could wrap"):
            jax.jit(model.apply)(form(300))
        assert jax.jit(lambda x: model.apply(x.astype("uint8")))(form(3))[1].last == 3

    def test_so_is_a_narrower_one_that_may_be_negative(self):
        with pytest.raises(OverflowError, match="uint32, so a traced int8 could wrap"):
            jax.jit(Last(jnp.zeros((), "uint32")).init(0).apply)(np.int8(-1))

    @pytest.mark.parametrize("value", [np.int32(1), np.uint8(1), np.True_])
    def test_one_of_at_most_its_width_is_accepted(self, value):
        assert jax.jit(Last(jnp.zeros((), "uint32")).init(0).apply)(value)[1].last == 1


def test_a_subclasss_state_is_the_same_with_an_inferred_width():
    class Observed(Linear):
        largest: jax.Array = tm.BatchStat.node(0.0)

        def __call__(self, x):
            y = super().__call__(x)
            self.largest = jnp.maximum(self.largest, x.max())
            return y

    assert Observed(3).init(0, X).largest == Observed(3, features_in=4).init(0, X).largest == 0


class Lazy(tm.Module):
    """Runs `create` under `initializing()`, and `update` in every call."""

    create: Any
    update: Any
    seen: jax.Array = tm.State.node(1.0)
    gain: jax.Array = tm.Parameter.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.gain = jnp.ones(())
            if self.create:
                self.seen = self.create(x)
        if self.update:
            self.seen = self.update(self, x)
        return x * self.gain


class TestStateWithADefaultInInit:
    @pytest.mark.parametrize("update", [lambda m, x: m.seen + x.sum(), lambda m, x: x.sum()])
    def test_an_update_is_dropped(self, update):
        assert Lazy(None, update).init(0, X).seen == 1
        assert Scan(Lazy(None, update), 2).init(0, X).block.seen.tolist() == [1, 1]

    @pytest.mark.parametrize("update", [None, lambda m, x: m.seen + x.sum(0), lambda m, x: x[0]])
    def test_what_only_init_assigns_is_kept(self, update):
        assert Lazy(lambda x: x.sum(0), update).init(0, X).seen.tolist() == [2, 2, 2, 2]

    @pytest.mark.parametrize("update", [None, lambda m, x: m.seen + 1])
    def test_also_in_the_shape_of_the_default(self, update):
        assert Lazy(lambda x: x.sum(), update).init(0, X).seen == 8
