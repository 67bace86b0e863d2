"""Another library's module in an ordinary field never changes the model unnoticed."""

import pickle
from typing import Any

import equinox as eqx
import flax.linen as linen
import jax
import numpy as np
import pytest

import treemod as tm
from tests.nn.foreign_nets import KEY, NnxModule, X, assert_close, needs_nnx, nnx

POINTS_TO_FOREIGN = r"tm\.nn\.Foreign\(module\)"


class Plain(tm.Module):
    net: Any

    def __call__(self, x):
        return self.encode(x) if callable(self.net) else self.net[-1](x)

    def encode(self, x):
        return self.net(x)

    def predict_from_now_on(self):
        self.net.eval()

    def load(self, state):
        nnx.update(self.net, state)


class Kindless(Plain):
    net: Any = tm.node()


class Weights(Plain):
    net: Any = tm.Parameter.node()


class InState(Plain):
    net: Any = tm.State.node()


class Parent(tm.Module):
    child: Plain

    def __call__(self, x):
        return self.child.net(x)


def norm():
    return nnx.BatchNorm(4, rngs=nnx.Rngs(0))


def assert_unmoved(net):
    assert not np.any(net.mean[...])


@needs_nnx
class TestNnx:
    @pytest.mark.parametrize("cls", [Kindless, InState])
    @pytest.mark.parametrize("method", ["__call__", "encode"])
    def test_a_plain_call_raises_and_changes_nothing(self, cls, method):
        model = cls(norm()).init(0, X)
        with pytest.raises(tm.MutabilityError, match=f"'net.mean' in place.*{POINTS_TO_FOREIGN}"):
            getattr(model, method)(X)
        assert_unmoved(model.net)

    def test_in_a_list_from_a_parent_after_an_edit_and_from_a_pickle(self):
        listed = Kindless([nnx.Linear(4, 4, rngs=nnx.Rngs(0)), norm()])
        edited = Parent(Plain(np.sin)).replace(child=Kindless(norm()))
        for model, path in [(listed, "net.1.mean"), (edited, "child.net.mean")]:
            with pytest.raises(tm.MutabilityError, match=f"'{path}'"):
                model(X)
        saved = pickle.dumps(Kindless(norm(), name="saved"))
        jax.tree.structure(listed).node_data()[1].layout.is_watched = False  # as in a new process
        with pytest.raises(tm.MutabilityError, match=r"'net\.mean'"):
            pickle.loads(saved)(X)

    def test_under_jit_it_warns(self):
        model = Kindless(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
        with pytest.warns(UserWarning, match=r"'net\.rngs\.count' in place"):
            jax.jit(lambda model: model(X))(model)

    @pytest.mark.parametrize("run", [lambda model: model(X), lambda model: model.apply(X)])
    def test_one_that_a_setting_hides_is_watched_in_apply_too(self, run):
        class Graph(nnx.Module, pytree=False):
            def __init__(self, inner):
                self.inner = inner

            def __call__(self, x):
                return self.inner(x)

        net = norm()
        for model in (Plain(lambda x: net(x)), Plain(Graph(net)), Plain([np.sin, net.__call__])):
            with pytest.raises(tm.MutabilityError, match=r"'net\..*mean' in place"):
                run(model)
            assert_unmoved(net)

    def test_state_among_parameters_warns_and_the_advice_works(self):
        with pytest.warns(UserWarning, match=f"Weights.net .*'mean', 'var'.*{POINTS_TO_FOREIGN}"):
            Weights([norm()])
        _, model = Plain(tm.nn.Foreign(norm())).init(0).apply(X)
        assert list(model.parameters().state_dict()) == ["net.params.bias", "net.params.scale"]
        assert_close(model.net.stats["mean"], 0.01 * X.mean(0))

    def test_a_call_that_overwrites_a_weight_warns(self):
        class Doubling(NnxModule):
            def __init__(self):
                self.w = nnx.Param(jax.numpy.ones(()))

            def __call__(self, x):
                self.w[...] *= 2
                return x

        model = Weights(Doubling())
        with pytest.warns(UserWarning, match=r"'net\.w' in place"):
            model(X)
        assert model.net.w[...] == 1

    def test_what_was_right_still_works(self):
        dense, other = (nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        model = Weights(dense).init(0, X)
        assert_close((model(X), Plain(lambda x: dense(x))(X)), [dense(X)] * 2)
        assert_close(tm.grad(lambda m: m(X).sum())(model).net.bias, np.full(4, 8))
        model.load(nnx.state(other))
        assert_close(model(X), other(X))

        model, reference = Kindless(norm()).init(0, X), norm()
        y, after = model.apply(X)
        assert_close((y, after.net), (reference(X), reference))
        assert_unmoved(model.net)
        after.predict_from_now_on()
        reference.eval()
        assert_close(after(X), reference(X))

    def test_a_transform_that_changes_no_value_is_no_change(self):
        class Compiled(NnxModule):
            def __init__(self):
                self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))

            def __call__(self, x):
                return nnx.jit(lambda norm, x: norm(x))(self.norm, x)

        assert_close(Kindless(Compiled())(X), X / np.sqrt(1 + 1e-5))

    def test_with_no_declaration_the_error_points_to_foreign(self):
        with pytest.raises(TypeError, match=f"Sequential.0 holds a BatchNorm.*{POINTS_TO_FOREIGN}"):
            tm.nn.Sequential(norm())


def test_an_equinox_module_may_be_a_parameter_but_no_setting():
    net = eqx.nn.MLP(4, 2, 4, 1, key=KEY)
    assert_close(Weights(net)(X[0]), net(X[0]))
    with pytest.raises(TypeError, match=f"Plain.net holds a MLP of equinox.*{POINTS_TO_FOREIGN}"):
        Plain(net)


def test_a_linen_module_may_be_a_setting_but_no_parameter():
    assert Plain(linen.Dense(2)).net.features == 2
    with pytest.raises(TypeError, match=POINTS_TO_FOREIGN):
        Weights(linen.Dense(2))


@pytest.mark.parametrize(
    "use",
    [
        tm.vmap,
        tm.nn.Remat,
        tm.nn.WeightNorm,
        lambda module: tm.nn.Stack(module, 2),
        lambda module: tm.nn.Sequential(module).init(0, X),
    ],
)
def test_a_bare_module_where_ours_is_needed_points_to_foreign(use):
    with pytest.raises(Exception, match=r"`tm\.nn\.Foreign"):
        use(linen.Dense(2))


def test_an_unknown_object_in_surgery_has_its_path():
    with pytest.raises(TypeError, match=r"(?s)Foreign wraps .* Linear at 'head'"):
        tm.nn.Sequential(head=tm.nn.Linear(2)).at["head"].apply(tm.nn.Foreign)
