"""A dropped `apply` warns, each piece of advice works, and right code never warns.

Warnings are errors in every test, so code outside `pytest.warns` is checked to be silent.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.trees import values
from treemod.nn import BatchNorm, Dropout, Linear, MultiHeadAttention, Remat, Scan, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SGD = optax.sgd(0.1)


@pytest.fixture(scope="module")
def model():
    return Sequential(Linear(4), norm=BatchNorm(), drop=Dropout(0.5)).init(0, X)


def traced(step, *models):
    """Trace a step, which is when a jitted one warns."""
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


class TestTrainingOnWithTheOldModel:
    @pytest.mark.parametrize("run", [traced, lambda step, m: step(m, tm.Optimizer(SGD).init(m))])
    def test_warns_with_the_paths_from_the_users_line(self, model, run):
        def step(model, opt):
            return opt.update(tm.grad(lambda model: model.apply(X)[0].sum())(model), model)

        with pytest.warns(UserWarning, match="'norm.mean', 'norm.var', 'drop.key'") as seen:
            run(step, model.copy())
        assert [warning.filename for warning in seen] == [__file__]

    def test_returning_the_new_model_and_not_using_it_warns(self, model):
        def step(model, opt):
            grads, _ = tm.grad(loss_and_model, has_aux=True)(model)
            return opt.update(grads, model)

        with pytest.warns(UserWarning, match="from before `apply`"):
            traced(step, model)

    def test_keeping_only_the_statistics_warns_of_the_key(self, model):
        step = merging_after_the_update(tm.Module.batch_stats)
        with pytest.warns(UserWarning, match="has since updated 'drop.key', so"):
            traced(step, model)

    @pytest.mark.beyond_scan3
    def test_through_a_loss_scale_and_wrappers(self):
        def step(model, opt):
            scale = tm.LossScale()
            _, grads = scale.value_and_grad(lambda model: model.apply(X)[0].sum())(model)
            return scale.update(opt, grads, model)

        with pytest.warns(UserWarning, match="'block.module.1.key'"):
            traced(step, Scan(Remat(Sequential(Linear(4), Dropout(0.5))), 2).init(0, X))

    def test_an_earlier_apply_excuses_only_one_eager_step(self, model):
        def step(model, opt):
            return opt.update(tm.grad(lambda model: model.apply(X)[0].sum())(model), model)

        first = step(model.apply(X)[1], tm.Optimizer(SGD).init(model))
        with pytest.warns(UserWarning, match="from before `apply`"):
            step(*first)

    def test_the_advice_moves_the_state(self, model):
        @jax.jit
        def step(model, opt):
            (_, model), grads = tm.value_and_grad(loss_and_model, has_aux=True)(model)
            return opt.update(grads, model)

        after, _ = step(model, tm.Optimizer(SGD).init(model))
        assert (after.norm.mean != model.norm.mean).all()
        assert (values(after.drop.key) != values(model.drop.key)).any()

    def test_a_copy_says_that_it_is_meant(self, model):
        def step(model, opt):
            return opt.update(tm.grad(lambda model: model.copy().apply(X)[0].sum())(model), model)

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
    def test_dropping_it_warns_with_the_full_path(self):
        model = Sequential(inner=Inner("dropped")).init(0, X)
        with pytest.warns(UserWarning, match="'inner.norm.mean'.*was dropped"):
            jax.eval_shape(model.apply, X)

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

    def test_state_that_is_returned_alone_and_merged_after_the_update(self, model):
        step = merging_after_the_update(tm.Module.states)
        assert traced(step, model).initialized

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


def test_one_layer_in_two_models_of_one_optimizer():
    torso = Linear(4).init(0, X)
    with pytest.raises(ValueError, match=r"'actor.0' and 'critic.0'"):
        tm.Optimizer(SGD).init({"actor": Sequential(torso), "critic": Sequential(torso)})
    opt = tm.Optimizer(SGD).init({"actor": Sequential(torso), "critic": Sequential(torso.copy())})
    assert opt.initialized
