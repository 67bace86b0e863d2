import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same, values
from treemod.init.sampling import aligned_empty
from treemod.nn import Dropout, Linear, Remat, Sequential

X = np.ones((3, 4), np.float32)
ONES = np.ones(64, np.float32)


class Total(tm.Module):
    total: jax.Array = tm.State.node(0.0)

    def __call__(self, x):
        self.total = self.total + x.sum()
        return x


class Assigns(tm.Module):
    state: object = tm.State.node(0)
    weight: object = tm.Parameter.node(0.0)
    child: object = None
    setting: int = 1

    def __call__(self, name, value):
        setattr(self, name, value)


class Noisy(tm.Module):
    def __call__(self):
        return jax.random.key_data(tm.next_key())


@pytest.fixture(scope="module")
def dropout():
    return Dropout(0.5).init(0)


class TestUpdates:
    def test_the_copy_has_the_update_and_the_original_does_not(self):
        model = Sequential(Total(), Sequential(Total())).init(0)
        output, new = model.apply(X)
        assert output is X
        assert (new[0].total, new[1][0].total, model[0].total) == (12, 12, 0)
        assert tm.diff(model, new) == []
        with pytest.raises(tm.MutabilityError):
            new[0].total = 1.0

    def test_the_original_survives_an_exception(self):
        model = Sequential(Total(), lambda x: 1 / 0).init(0)
        with pytest.raises(ZeroDivisionError):
            model.apply(X)
        assert model[0].total == 0
        assert not model.applying

    @pytest.mark.parametrize("run", [lambda f: f, jax.jit])
    def test_a_plain_call_names_apply_and_eval(self, run, dropout):
        model = Sequential(blocks=Sequential(jnp.sin, dropout))
        with pytest.raises(tm.MutabilityError, match=r"(?s)at 'blocks\.1'.*apply.*eval"):
            run(lambda model, x: model(x))(model, X)

    def test_eval_is_not_advised_where_it_would_not_help(self):
        with pytest.raises(tm.MutabilityError, match="call_method=name") as raised:
            tm.KeySeq().init(0).eval()()
        assert "eval" not in str(raised.value)

    @pytest.mark.parametrize("name", ["weight", "setting", "other"])
    def test_only_state_may_be_assigned(self, name):
        with pytest.raises(tm.MutabilityError, match=f"assign '{name}'"):
            Assigns().init(0).apply(name, 2)

    @pytest.mark.parametrize("value", [np.ones(2, np.int32), 1.5, {"a": 1}, None])
    def test_state_keeps_its_shape_dtype_and_structure(self, value):
        with pytest.raises(ValueError, match=r"'state'.*same treedef"):
            Assigns().init(0).apply("state", value)

    def test_a_value_takes_the_dtype_of_its_state(self):
        model = Assigns(state={"z": 0.0, "a": 0.0}).init(0)
        new = model.apply("state", {"a": 1, "z": jnp.bfloat16(2)})[1]
        assert tm.diff(model, new) == []
        assert list(new.state.items()) == [("z", 2), ("a", 1)]

    def test_a_child_may_be_swapped_only_for_its_like(self):
        model = Assigns(child=Total()).init(0)
        assert model.apply("child", model.child.apply(X)[1])[1].child.total == 12
        with pytest.raises(tm.MutabilityError, match="another structure"):
            model.apply("child", Linear(2))

    def test_a_swapped_child_can_go_on_updating_and_the_old_one_cannot(self):
        def twice(model, x, stale):
            old = model[0]
            setattr(model, "0", old.apply(x)[1])
            (old if stale else model[0])(x)

        model = Sequential(Total()).init(0)
        assert model.apply(X, False, call_method=twice)[1][0].total == 24
        with pytest.raises(tm.MutabilityError, match="would be lost"):
            model.apply(X, True, call_method=twice)

    @pytest.mark.parametrize(
        "transform",
        [
            lambda m, x: jax.vmap(m)(x),
            lambda m, x: jax.lax.scan(lambda _, row: (None, m(row)), None, x),
            lambda m, x: jax.lax.cond(True, m, m, x),
            lambda m, x: jax.jit(m)(x),
            lambda m, x: jax.checkpoint(lambda m, x: m(x))(m, x),
            lambda m, x: m.copy()(x),
            lambda m, x: jax.tree.map(jnp.negative, m)(x),
        ],
    )
    def test_an_update_that_cannot_get_out_is_refused(self, transform):
        model = Sequential(total=Total()).init(0)
        with pytest.raises(tm.MutabilityError, match=r"Total at 'total'.*would be lost"):
            model.apply(X, call_method=lambda model, x: transform(model.total, x))

    def test_a_user_can_write_a_wrapper(self):
        class Checkpointed(tm.Module):
            inner: tm.Module

            def __call__(self, x):
                if not self.applying:
                    return jax.checkpoint(lambda m, x: m(x))(self.inner, x)
                y, self.inner = jax.checkpoint(lambda m, x: m.apply(x))(self.inner, x)
                return y

        model = Checkpointed(Sequential(Total(), Linear(4))).init(0, X)
        assert model.inner[0].total == 0
        assert model.apply(X)[1].inner[0].total == 12

    @pytest.mark.parametrize(
        "transform", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.cond(True, f, f, x)]
    )
    def test_a_transform_of_a_child_sees_its_latest_state(self, transform):
        class Reads(tm.Module):
            counter: Total

            def __call__(self, x):
                return self.counter.total

        def read_around_updates(model):
            return [(transform(model[0])(X), model[0].counter(X))[0] for _ in range(3)]

        model = Sequential(Reads(Total())).init(0)
        assert model.apply(call_method=read_around_updates)[0] == [0, 12, 24]

    def test_state_does_not_follow_the_numpy_array_that_it_was_given(self):
        given = aligned_empty((64,), np.float32)
        given[:] = 1
        new = Assigns(state=np.zeros(64, np.float32)).init(0).apply("state", given)[1]
        jax.block_until_ready(new)
        given[:] = 2
        assert_same(new.state, ONES)

    def test_frozen_statistics_stand_still_in_a_users_layer(self):
        class Mean(tm.Module):
            mean: jax.Array = tm.BatchStat.node(0.0)

            def __call__(self, x):
                self.mean = x.mean()

        assert Mean().init(0).apply(X)[1].mean == 1
        assert Mean().init(0).freeze().apply(X)[1].mean == 0


class TestLogs:
    class Penalized(tm.Module):
        penalty: jax.Array = tm.LossLog.node(init=False)
        calls: jax.Array = tm.MetricLog.node(0)

        def __call__(self, x, report=True):
            if self.applying and report:
                self.penalty = x.sum(0)
                self.calls += 1
            return x

    def test_init_leaves_zeros(self):
        model = self.Penalized().init(0, X)
        assert_same([model.penalty, model.calls], [jnp.zeros(4), jnp.zeros((), int)])

    def test_apply_zeroes_on_entry(self):
        model = self.Penalized().init(0, X).apply(X)[1].apply(X)[1]
        assert (model.penalty.tolist(), model.calls) == ([3] * 4, 1)
        assert not model.apply(X, False)[1].penalty.any()

    def test_a_log_adds_up_over_the_calls_of_one_apply(self):
        model = self.Penalized().init(0, X)
        assert model.apply(call_method=lambda m: m(m(X)))[1].calls == 2

    def test_mistakes_get_advice_that_fits_a_log(self):
        class Unguarded(tm.Module):
            rows: jax.Array = tm.Log.node(init=False)

            def __call__(self, x):
                self.rows = x.sum(1)

        model = Unguarded().init(0, X)
        with pytest.raises(tm.MutabilityError, match=r"if self\.applying:"):
            model(X)
        with pytest.raises(ValueError, match="reduce over the batch"):
            model.apply(X[:2])

    def test_a_log_that_cannot_leave_a_transform_is_refused_and_not_skipped(self):
        def checkpointed(model):
            return jax.checkpoint(lambda part: part(X))(model[0])

        model = Sequential(part=Sequential(self.Penalized())).init(0, X)
        assert_close(checkpointed(model), X)
        with pytest.raises(tm.MutabilityError, match=r"Penalized at 'part\.0'.*would be lost"):
            model.apply(call_method=checkpointed)

    def test_a_twin_that_is_only_an_argument_is_not_being_applied(self):
        student = Remat(self.Penalized()).init(0, X)
        output, _ = student.apply(student.copy(), call_method=lambda _, teacher: teacher(X))
        assert_close(output, X)


class TestArguments:
    def test_key_goes_to_the_module(self):
        class Attention(tm.Module):
            def __call__(self, query, key):
                return key

        assert Attention().apply(1, key=2)[0] == 2

    def test_rng_is_refused_where_the_method_has_one(self):
        class Own(tm.Module):
            def __call__(self, rng=None):
                return rng

        with pytest.raises(TypeError, match="own `rng` parameter"):
            Own().apply(rng=0)
        assert Own().apply(5)[0] == 5

    def test_an_uninitialized_module_says_so_for_any_method(self):
        with pytest.raises(RuntimeError, match="not initialized"):
            Linear(2, features_in=2).apply(call_method=lambda layer: layer.kernel)


class TestRandomness:
    def test_masks_differ_by_step_of_a_scan_and_repeat_with_the_seed(self, dropout):
        @jax.jit
        def masks(layer):
            return jax.lax.scan(lambda m, _: m.apply(ONES)[::-1], layer, length=10)[1]

        assert len(np.unique(masks(dropout), axis=0)) == 10
        assert_same(masks(dropout), masks(Dropout(0.5).init(0)))

    def test_masks_differ_by_row_of_a_vmap(self, dropout):
        keys = jax.random.split(jax.random.key(0), 3)
        rows = jax.vmap(lambda key: dropout.apply(ONES, rng=key)[0])(keys)
        assert len(np.unique(rows, axis=0)) == 3
        assert_close(rows[2], dropout.apply(ONES, rng=keys[2])[0])

    def test_rng_reseeds_every_stream_by_path(self):
        def draw(seed, rng):
            model = Sequential(tm.KeySeq(), tm.KeySeq()).init(seed)
            keys, _ = model.apply(rng=rng, call_method=lambda m: [m[0](), m[0](), m[1]()])
            return [tuple(values(key)) for key in keys]

        assert draw(0, 7) == draw(1, 7)
        assert len({*draw(0, 7), *draw(0, 8), *draw(0, None)}) == 9

    def test_reseeding_keeps_the_form_of_a_key(self):
        class Legacy(tm.Module):
            key: jax.Array = tm.Rng.node()

        model = Legacy(jax.random.split(jax.random.PRNGKey(0), 3))
        new = model.apply(rng=1, call_method=lambda m: None)[1]
        assert tm.diff(model, new) == []
        assert len(np.unique(np.concatenate([model.key, new.key]), axis=0)) == 6

    def test_reseeding_zeroes_counters_of_any_shape(self):
        class Counted(tm.Module):
            stream: dict = tm.Rng.node()

        model = Counted({"key": jax.random.key(0), "uses": np.ones(3, np.int32)})
        assert not model.apply(rng=1, call_method=lambda m: None)[1].stream["uses"].any()

    def test_next_key_depends_on_the_path_and_not_on_other_modules(self):
        def draw(model):
            return model.apply(rng=0, call_method=lambda m: [entry() for entry in m])[0]

        both, one = draw(Sequential(a=Noisy(), b=Noisy())), draw(Sequential(b=Noisy()))
        assert_same(both[1], one[0])
        assert both[0].tolist() != both[1].tolist()

    def test_rng_key_gives_fresh_repeatable_keys_also_under_jit(self):
        def draw(key):
            with tm.rng_key(key):
                return Noisy()(), Noisy()()

        first, second = draw(0)
        assert first.tolist() != second.tolist()
        assert_same(jax.jit(draw)(jax.random.key(0)), (first, second))

    def test_next_key_needs_a_seed(self):
        with pytest.raises(RuntimeError, match=r"Noisy called .* no seed"):
            Noisy().apply()

    def test_next_key_is_refused_in_a_transform_entered_since(self):
        with tm.rng_key(0), pytest.raises(RuntimeError, match="same key"):
            jax.lax.scan(lambda *_: (None, tm.next_key()), None, length=2)
