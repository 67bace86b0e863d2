import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_same
from treemod.nn import BatchNorm, Dropout, Linear, Scan, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Net(tm.Module):
    def __init__(self):
        self.blocks = [Sequential(norm=BatchNorm(), drop=Dropout(0.5)) for _ in range(2)]
        self.head = Linear(4)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Grows(tm.Module):
    def __init__(self):
        self.early = Dropout(0.5)

    def __call__(self, x):
        if self.initializing():
            self.late = Sequential(norm=BatchNorm(), drop=Dropout(0.5))
        return self.late(self.early(x))


def training(model):
    return [path for path, module in model.named_modules().items() if module.training]


@pytest.fixture(scope="module")
def model():
    return Net().init(0, X)


SECOND = ["blocks.1", "blocks.1.norm", "blocks.1.drop"]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        ([Dropout], ["blocks.0.drop", "blocks.1.drop"]),
        (["blocks.1"], SECOND),
        (["**.1.norm", Linear], ["blocks.1.norm", "head"]),
        ([(tm.nn.GRU, Linear)], ["head"]),
        ([tm.all_of("blocks", Dropout, tm.not_("*.0"))], ["blocks.1.drop"]),
        ([tm.not_("blocks.0", "head")], ["", *SECOND]),
    ],
)
def test_what_is_selected_changes_and_nothing_else(model, selectors, expected):
    assert training(model.eval().train(*selectors)) == expected
    rest = [path for path in model.named_modules() if path not in expected]
    assert training(model.eval(*selectors)) == rest
    assert training(model.train(*selectors, mode=False)) == rest
    assert_same(model.eval(*selectors).train(), model)


def test_a_parent_follows_not_(model):
    assert_same(model.eval(tm.not_(Dropout)), model.eval().train(Dropout))


@pytest.mark.parametrize("mode", [False, 0, np.False_, jnp.array(False)], ids=repr)
def test_a_mode_is_still_taken(model, mode):
    assert training(model.train(mode)) == training(model.train(mode=mode)) == []
    assert_same(model.eval().train(mode == 0), model)


def test_eval_still_calls_an_overridden_train():
    class AlwaysDrops(Net):
        def train(self, mode=True):
            whole = super().train(mode)
            return whole.replace(head=whole.head.train())

    assert training(AlwaysDrops().eval()) == ["head"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([None], TypeError, "takes True or False, or selectors, not None"),
        (["head", False], TypeError, "False is not a selector"),
        ([Dropout(0.5)], TypeError, "not Dropout"),
        (["blocks.*.dorp"], ValueError, r"Did you mean 'blocks\.\*\.drop'"),
        (["drop"], ValueError, r"'\*\*\.drop' would match blocks.0.drop"),
        ([Dropout, tm.not_("haed")], ValueError, "Did you mean 'head'"),
        (["**.kernel"], ValueError, "not a module.*nearest module is 'head'"),
        ([tm.nn.GRU], ValueError, "GRU matches no module in Net.*Dropout at 'blocks.0.drop'"),
        ([tm.all_of("head", Dropout)], ValueError, "matches no module"),
        ([tm.BatchStat], TypeError, r"only a module has a mode.*eval\(tm.nn.BatchNorm\)"),
        ([tm.not_(lambda f: True)], TypeError, r"eval\('blocks.\*.norm'\)"),
    ],
)
def test_errors(model, arguments, error, message):
    with pytest.raises(error, match=message):
        model.train(*arguments)


def test_the_advice_for_a_kind(model):
    assert_same(model.eval(BatchNorm), model.eval("blocks.*.norm"))


def test_dropout_in_a_stack_with_running_statistics():
    stack = Scan(Sequential(norm=BatchNorm(), drop=Dropout(0.5)), 2).init(0, X)
    y, after = jax.jit(lambda m: m.eval().train(Dropout).apply(X + 1))(stack)
    # Fresh statistics change nothing, and each of two dropouts doubles what it keeps.
    assert np.unique(np.round(y / (X + 1), 3)).tolist() == [0, 4]
    assert_same(after.batch_stats().state_dict(), stack.batch_stats().state_dict())


def test_before_init_is_as_after(model):
    assert_same(Net().eval().train(Dropout).init(0, X), model.eval().train(Dropout))


@pytest.mark.parametrize("selector", ["a", Grows, "b", "a.early", tm.not_("a"), "b.*"], ids=str)
def test_children_made_in_init_get_the_mode_that_they_would_afterwards(selector):
    model = Sequential(a=Grows(), b=Sequential(Dropout(0.5)), device="meta")
    assert training(model.eval(selector).init(0, X)) == training(model.init(0, X).eval(selector))


@pytest.mark.parametrize(
    "selector", [Dropout, tm.not_(Dropout), "**.drop", "*.*", "a.late"], ids=str
)
def test_a_selector_that_init_would_not_honour_is_refused(selector):
    model = Sequential(a=Grows(), device="meta")
    with pytest.raises(ValueError, match=r"give children to 'a'.*init\(key, inputs\).eval"):
        model.eval(selector)
    after = training(model.init(0, X).eval(selector))
    assert ("a" in after) != ("a.late.drop" in after)


@pytest.mark.parametrize(
    "layer",
    [
        Dropout(0.5),
        tm.KeySeq(),
        tm.nn.Parametrized(Linear(2), kernel=abs),
        tm.nn.WeightNorm(Linear(2)),
        tm.nn.SpectralNorm(Linear(2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_with_rng_init_lets_modes_be_chosen_before_init(layer):
    model = Sequential(layer, BatchNorm()).eval(BatchNorm)
    assert (model[0].training, model[1].training) == (True, False)


def test_any_class_may_say_that_init_adds_no_layers_but_not_for_its_subclasses():
    class Seeded(tm.Module):
        _init_adds_layers = False

        def rng_init(self):
            pass

        def __call__(self, x):
            return x

    class Sub(Seeded):
        pass

    assert Sequential(Seeded(), BatchNorm()).eval(BatchNorm)[0].training
    with pytest.raises(ValueError, match="give children to '0'"):
        Sequential(Sub(), BatchNorm()).eval(BatchNorm)


def test_inside_apply_the_updates_are_kept_and_the_mode_is_not():
    class Sampler(tm.Module):
        body: tm.Module

        def __call__(self, x):
            return self.body.eval().train("late.drop")(x)

    model = Sampler(Grows()).init(0, X)
    y, after = model.apply(X + 1)
    assert np.unique(np.round(y / (X + 1), 3)).tolist() == [0, 2]
    assert jax.tree.structure(after) == jax.tree.structure(model)
    assert training(after) == list(model.named_modules())
    old, new = model.state_dict(), after.state_dict()
    assert [path for path in old if (old[path] != new[path]).any()] == ["body.late.drop.key"]
    with pytest.raises(ValueError, match="matches no path"):
        Sampler(Net()).init(0, X)
