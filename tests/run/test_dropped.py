"""A dropped `apply` is refused, each piece of advice works, and right code is left alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.trees import values
from treemod.core.storage import storage
from treemod.nn import BatchNorm, Dropout, Linear, MultiHeadAttention, Remat, Scan, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SGD = optax.sgd(0.1)


@pytest.fixture(scope="module")
def model():
    return Sequential(Linear(4), norm=BatchNorm(), drop=Dropout(0.5)).init(0, X)


def traced(step, *models):
    """Trace a step, which is when a jitted one raises."""
    return jax.eval_shape(step, *models, *(tm.Optimizer(SGD).init(model) for model in models))


def loss_and_model(model):
    y, model = model.apply(X)
    return y.sum(), model


def merging_after_the_update(part):
    """A step whose loss returns only a part of the new model."""

    def loss(model):
        value, model = loss_and_model(model)
        return value, part(model)

    def step(model, opt):
        grads, kept = tm.grad(loss, has_aux=True)(model)
        return opt.update(grads, model)[0].merge(kept)

    return step


def dropping(model):
    return model.apply(X)[0].sum()


def refused(words):
    return pytest.raises(tm.MutabilityError, match=words)


ALL_STATE = "'norm.mean', 'norm.var', 'drop.key'"
SPELLINGS = {
    "plain": dropping,
    "jit": jax.jit(dropping),
    "checkpoint": jax.checkpoint(dropping),
    "both": jax.jit(jax.checkpoint(jax.jit(dropping))),
    "closed over": lambda m: jax.jit(lambda: dropping(m))(),
    "cond": lambda m: jax.lax.cond(True, dropping, lambda m: 0.0, m),
    "edited": lambda m: jax.jit(dropping)(m.eval().train().setup_mixed_precision()),
    "wrapped": lambda m: jax.jit(dropping)(Remat(m[1:])),
    "mapped": lambda m: dropping(jax.tree.map(lambda leaf: leaf[...], m)),
}


class TestALossThatReturnsNoNewState:
    @pytest.mark.parametrize("loss", SPELLINGS.values(), ids=SPELLINGS)
    def test_is_refused_with_the_paths(self, model, loss):
        jax.eval_shape(loss, model)  # so that there is a trace to reuse
        with refused(f"The loss advanced {ALL_STATE} with"):
            jax.eval_shape(tm.grad(loss), model)

    def test_is_refused_outside_jit_and_again(self, model):
        for _ in range(2):
            with refused(ALL_STATE):
                tm.grad(SPELLINGS["jit"])(model)

    @pytest.mark.parametrize(
        "aux",
        [
            lambda old, new: {"n": 1.0},
            lambda old, new: old,
            lambda old, new: new.logs(),
            lambda old, new: {"figure": new.norm.mean},
            lambda old, new: tm.metrics.Mean().update(1.0),
        ],
    )
    def test_whatever_else_it_returns(self, model, aux):
        def loss(model):
            value, new = loss_and_model(model)
            return value, aux(model, new)

        with refused(ALL_STATE):
            jax.eval_shape(tm.grad(loss, has_aux=True), model)

    def test_after_a_right_loss_has_traced_the_same_function(self, model):
        shared = jax.jit(loss_and_model)
        jax.eval_shape(tm.grad(shared, has_aux=True), model)
        with refused(ALL_STATE):
            jax.eval_shape(tm.grad(lambda m: (shared(m)[0], 1.0), has_aux=True), model)

    @pytest.mark.parametrize("merge", [lambda p, m: m.merge(p), lambda p, m: p.merge(m.states())])
    def test_if_it_takes_only_the_parameters(self, model, merge):
        with refused(ALL_STATE):
            jax.eval_shape(tm.grad(lambda p: dropping(merge(p, model))), model.parameters())
        kept = tm.grad(lambda p: loss_and_model(merge(p, model)), has_aux=True)
        assert jax.eval_shape(kept, model.parameters())[1].norm.mean.shape == (4,)

    def test_for_a_child_with_no_weights_in_a_nest(self, model):
        with refused("advanced 'a.drop.key' with"):
            jax.eval_shape(tm.grad(lambda ms: jax.jit(dropping)(ms["a"].drop)), {"a": model})

    def test_for_the_statistics_when_the_keys_are_seeded(self, model):
        with refused("advanced 'norm.mean', 'norm.var' with"):
            jax.eval_shape(tm.grad(lambda m: m.apply(X, rng=1)[0].sum()), model)

    def test_inside_the_apply_of_another_module(self, model):
        with refused(ALL_STATE):
            Dropout(0.5).init(0).apply(
                call_method=lambda _: jax.eval_shape(tm.grad(dropping), model)
            )

    @pytest.mark.beyond_scan3
    def test_through_a_loss_scale_and_wrappers(self):
        model = Scan(Remat(Sequential(Linear(4), Dropout(0.5))), 2).init(0, X)
        with refused("'block.module.1.key'"):
            jax.eval_shape(tm.LossScale().value_and_grad(dropping), model)


class TestTrainingOnWithTheOldModel:
    @staticmethod
    def step(model, opt):
        grads, _ = tm.grad(loss_and_model, has_aux=True)(model)
        return opt.update(grads, model)

    def test_returning_the_new_model_and_not_using_it_is_refused(self, model):
        with refused(f"from before `apply`, which has since advanced {ALL_STATE}"):
            traced(self.step, model)

    def test_also_with_a_bare_array_or_a_teachers_state_beside_it(self, model):
        teacher = model.copy()
        for part in (lambda m: (m, m.norm.mean), lambda _: teacher.apply(X)[1].states()):
            with refused("from before `apply`"):
                traced(merging_after_the_update(part), model)

    def test_keeping_only_the_statistics_is_refused_for_the_key(self, model):
        with refused(r"has since advanced 'drop.key'\."):
            traced(merging_after_the_update(tm.Module.batch_stats), model)

    def test_an_earlier_apply_excuses_only_one_eager_step(self, model):
        first = self.step(model.apply(X)[1], tm.Optimizer(SGD).init(model))
        with refused("from before `apply`"):
            self.step(*first)

    def test_the_advice_moves_the_state(self, model):
        @jax.jit
        def step(model, opt):
            (_, model), grads = tm.value_and_grad(loss_and_model, has_aux=True)(model)
            return opt.update(grads, model)

        after, _ = step(model, tm.Optimizer(SGD).init(model))
        assert (after.norm.mean != model.norm.mean).all()
        assert (values(after.drop.key) != values(model.drop.key)).any()

    @pytest.mark.parametrize("loss", [dropping, jax.jit(dropping)])
    def test_a_copy_says_that_it_is_meant(self, model, loss):
        def step(model, opt):
            return opt.update(tm.grad(lambda model: loss(model.copy()))(model), model)

        after, _ = jax.jit(step)(model, tm.Optimizer(SGD).init(model))
        assert (after.norm.mean == model.norm.mean).all()


class Inner(tm.Module):
    how: str

    def __post_init__(self):
        self.norm = BatchNorm(momentum=0.0)

    def __call__(self, x):
        if self.how == "plainly":
            return self.norm(x)
        if self.how == "assigned":
            y, self.norm = self.norm.apply(x)
            return y
        return (self.norm.copy() if self.how == "on a copy" else self.norm).apply(x)[0]


class TestAnInnerApply:
    def test_dropping_it_is_refused_with_the_full_path(self):
        model = Sequential(inner=Inner("dropped")).init(0, X)
        with refused("'inner.norm.mean'.*was dropped"):
            jax.eval_shape(model.apply, X)

    @pytest.mark.parametrize("loss", [*list(SPELLINGS.values())[1:], tm.grad(dropping)])
    def test_however_it_is_nested(self, model, loss):
        with refused(f"{ALL_STATE}, but its new module was dropped"):
            jax.eval_shape(lambda model: model.apply(call_method=loss), model)

    def test_a_member_of_a_stack(self):
        with refused("'block.key', but"):
            Scan(Dropout(0.5), 2).init(0, X).apply(call_method=lambda m: dropping(m[0]))

    @pytest.mark.parametrize(
        ("how", "mean"), [("plainly", X.mean(0)), ("assigned", X.mean(0)), ("on a copy", 0)]
    )
    def test_the_advice(self, how, mean):
        np.testing.assert_allclose(Inner(how).init(0, X).apply(X)[1].norm.mean, mean)


class TestRightCodeIsSilent:
    def test_a_gan_whose_players_each_run_the_other(self, model):
        def step(generator, critic, g_opt, c_opt):
            def critic_loss(critic):
                real, critic = critic.apply(X)
                fake, critic = critic.apply(generator.apply(X)[0])
                return fake.sum() - real.sum(), critic

            def generator_loss(generator):
                fake, generator = generator.apply(X)
                return -critic.apply(fake)[0].sum(), generator

            grads, critic = tm.grad(critic_loss, has_aux=True)(critic)
            critic, c_opt = c_opt.update(grads, critic)
            grads, generator = tm.grad(generator_loss, has_aux=True)(generator)
            return g_opt.update(grads, generator)[0], critic

        assert jax.tree.structure(traced(step, model, model.copy())[0]) == jax.tree.structure(model)

    def test_a_teacher_in_training_mode(self, model):
        def step(student, teacher, opt, _):
            def loss(student):
                y, student = student.apply(X)
                return jnp.square(y - teacher.apply(X)[0]).sum(), student

            grads, student = tm.grad(loss, has_aux=True)(student)
            return opt.update(grads, student)[0]

        assert traced(step, model, model.copy()).initialized

    def test_a_key_given_at_each_step(self):
        def step(model, opt):
            return opt.update(tm.grad(lambda m: m.apply(X, rng=1)[0].sum())(model), model)[0]

        assert traced(step, Sequential(Linear(4), Dropout(0.5)).init(0, X)).initialized

    def test_two_passes_of_which_the_first_is_kept(self, model):
        def step(model, opt):  # as in sharpness-aware minimization
            _, model = tm.grad(loss_and_model, has_aux=True)(model)
            grads, _ = tm.grad(loss_and_model, has_aux=True)(model)
            return opt.update(grads, model)[0]

        assert traced(step, model).initialized

    def test_a_second_look_at_a_child_whose_state_has_moved(self, model):
        _, after = model.apply(X, call_method=lambda m, x: m.norm(x) + m.norm.apply(x)[0])
        assert (after.norm.mean == model.norm.apply(X)[1].mean).all()

    def test_a_teacher_that_is_a_child(self, model):
        both = Sequential(student=model, teacher=model.copy().freeze(tm.Parameter))
        y, _ = both.apply(X, call_method=lambda m, x: m.student(x) - m.teacher.apply(x)[0])
        assert not y.any()

    @pytest.mark.parametrize("part", [tm.Module.states, lambda m: m.states().state_dict()])
    def test_state_that_is_returned_alone_and_merged_after_the_update(self, model, part):
        after = merging_after_the_update(part)(model.copy(), tm.Optimizer(SGD).init(model))
        assert (after.norm.mean == model.apply(X)[1].norm.mean).all()

    def test_state_that_is_returned_as_bare_arrays(self, model):
        def loss(model):
            value, model = loss_and_model(model)
            return value, jax.tree.leaves(model.states())

        assert len(jax.eval_shape(tm.grad(loss, has_aux=True), model)[1]) == 3

    def test_a_later_trace_reuses_those_of_the_functions_that_it_calls(self, model):
        traces = []
        total = jax.jit(lambda y: traces.append(None) or y.sum())

        def loss(model):
            y, model = model.apply(X)
            return total(y), model

        for _ in range(3):
            jax.eval_shape(tm.grad(loss, has_aux=True), model)
        assert len(traces) == 1

    def test_a_teacher_that_borrows_the_students_weights(self, model):
        teacher = model.copy()
        grad = tm.grad(lambda m: m.eval()(X).sum() * dropping(teacher.merge(m.parameters())))
        assert jax.eval_shape(grad, model).norm.scale.shape == (4,)

    def test_state_that_comes_back_through_the_trace_of_another_loss(self, model):
        states = jax.jit(tm.Module.states)

        def loss(model):
            value, model = loss_and_model(model)
            return value, states(model)

        for name in "ab":
            grad = tm.grad(lambda models, name=name: loss(models[name]), has_aux=True)
            assert jax.eval_shape(grad, {name: model})[1].norm.mean.shape == (4,)

    def test_a_teacher_of_the_same_structure_in_a_jitted_loss(self, model):
        loss = jax.jit(lambda student, teacher: student.eval()(X).sum() * dropping(teacher))
        assert jax.eval_shape(tm.grad(loss), model, model.copy()).norm.scale.shape == (4,)

    def test_one_returned_model_for_several_applies_and_an_inner_gradient(self, model):
        def step(model, opt):
            def loss(model):
                value, new = loss_and_model(model)
                return value + dropping(model) + tm.grad(dropping)(model).norm.bias.sum(), new

            return opt.update(*tm.grad(loss, has_aux=True)(model))[0]

        assert traced(step, model).initialized

    def test_a_gradient_inside_an_update_a_plan_and_a_summary(self, model):
        sam = optax.contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True)

        def step(model, opt):
            grads, model = tm.grad(loss_and_model, has_aux=True)(model)
            return opt.update(grads, model, grad_fn=lambda model, _: tm.grad(dropping)(model))[0]

        assert jax.eval_shape(step, model, tm.Optimizer(sam).init(model)).initialized
        assert tm.plan(model, X, SGD, loss=lambda m, x: dropping(m)).peak > 0
        assert model.tabulate(X, call_method=lambda m, x: tm.grad(dropping)(m)).total_parameters

    def test_stamps_change_no_treedef_and_do_not_outlast_the_loss(self, model):
        def loss(inside):
            assert tm.diff(inside, model) == [] and jax.tree.structure(inside) == treedef
            return loss_and_model(jax.tree.map(lambda a, b: a, inside, model))

        treedef = jax.tree.structure(model)
        for after in (tm.grad(loss, has_aux=True)(model.copy())[1], model.apply(X)[1]):
            for path, module in after.named_modules().items():  # so dispatch compares by identity
                assert storage(module)[1] is storage(model.named_modules()[path])[1]

    def test_an_inner_jit_is_traced_once_over_many_eager_steps(self, model):
        traces = []
        loss = jax.jit(lambda model: traces.append(None) or loss_and_model(model))
        for _ in range(3):
            _, model = tm.grad(loss, has_aux=True)(model)
        assert len(traces) == 1

    def test_a_later_experiment_from_the_same_model(self, model):
        def step(base, opt):
            tm.grad(loss_and_model, has_aux=True)(base)
            return opt.update(tm.grad(lambda model: model(X).sum())(base.eval()), base.eval())[0]

        assert traced(step, model).initialized

    def test_state_that_moves_to_another_field(self):
        class Delay(tm.Module):
            now: jax.Array = tm.State.node(1.0)
            before: jax.Array = tm.State.node(0.0)

            def __call__(self):
                self.before, self.now = self.now, 2.0

        def run(model):
            _, model.delay = model.delay.apply()

        assert Sequential(delay=Delay()).init(0).apply(call_method=run)[1].delay.before == 1

    def test_a_cache_that_is_thrown_away(self):
        def step(model, opt):
            return opt.update(tm.grad(lambda m: m.apply(X[None])[0].sum())(model), model)[0]

        cached = MultiHeadAttention(4, 1, causal=True).init(0, X).with_cache(1, 4)
        assert traced(step, cached).initialized
