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
from treemod.define import values

POINTS_TO_FOREIGN = r"tm\.nn\.Foreign\(module\)"


class Plain(tm.Module):
    net: Any

    def __call__(self, x):
        return self.encode(x) if callable(self.net) else self.net[-1](x)

    def encode(self, x):
        return self.net(x)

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


def dense(seed=0):
    return nnx.Linear(4, 4, rngs=nnx.Rngs(seed))


@needs_nnx
class TestNnx:
    @pytest.mark.parametrize("cls", [Kindless, Weights, InState])
    def test_state_is_refused_in_a_field_of_any_kind(self, cls):
        words = f"{cls.__name__}.net holds a BatchNorm .*'mean', 'var'.*{POINTS_TO_FOREIGN}"
        with pytest.raises(TypeError, match=words):
            cls(norm())

    @pytest.mark.parametrize(
        "make",
        [
            lambda: Weights([dense(), nnx.Sequential(dense(), norm())]),
            lambda: Kindless(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
            lambda: Kindless(nnx.Rngs(0)),
            lambda: InState(nnx.state(norm())),
            lambda: InState(nnx.BatchStat(X)),
            lambda: Weights(dense()).replace(net=norm()),
            lambda: Parent(Weights(dense())).at["child.net"].set(norm()),
            lambda: Weights(tm.Initializer(lambda key: norm())).init(0),
            lambda: Plain(norm().__call__),
            lambda: Plain([np.sin, lambda x, net=norm(): net(x)]),  # noqa: B008
        ],
    )
    def test_however_it_gets_there(self, make):
        with pytest.raises(TypeError, match=f"NNX state.*{POINTS_TO_FOREIGN}"):
            make()

    def test_the_advice_works(self):
        _, model = Plain(tm.nn.Foreign(norm())).init(0).apply(X)
        assert list(model.parameters().state_dict()) == ["net.params.bias", "net.params.scale"]
        assert_close(model.net.stats["mean"], 0.01 * X.mean(0))

    def test_weights_alone_need_no_wrapper(self):
        net = dense()
        model = Weights(net).init(0, X)
        assert_close((model(X), model.apply(X)[0], Plain(lambda x: net(x))(X)), [net(X)] * 3)
        assert_close(tm.grad(lambda m: m(X).sum())(model).net.bias, np.full(4, 8))

    def test_a_weight_cannot_be_changed_in_place(self):
        class Doubling(NnxModule):
            def __init__(self):
                self.w = nnx.Param(jax.numpy.ones(()))

            def __call__(self, x):
                self.w[...] *= 2
                return x

        model = Weights(Doubling()).init(0)
        for run in (
            model,
            model.apply,
            lambda x: jax.jit(Weights.__call__)(model, x),
            Parent(model),
        ):
            with pytest.raises(tm.MutabilityError, match=f"(?s)'net'.*{POINTS_TO_FOREIGN}"):
                run(X)
            assert model.net.w[...] == 1

    def test_nor_written_back_by_a_transform_but_foreign_allows_that(self):
        def call(net, x):
            return nnx.remat(nnx.Linear.__call__)(net, x)

        net = type("Rematted", (nnx.Linear,), {"__call__": call})(4, 4, rngs=nnx.Rngs(0))
        with pytest.raises(tm.MutabilityError, match=POINTS_TO_FOREIGN):
            Weights(net).init(0)(X)
        assert_close(Plain(tm.nn.Foreign(net)).init(0)(X), dense()(X))

    def test_nor_by_another_method_but_replace_does_it(self):
        model, other = Weights(dense()).init(0), dense(1)
        with pytest.raises(tm.MutabilityError, match="'net'"):
            model.load(nnx.state(other))
        assert_close((model(X), model.replace(net=other)(X)), (dense()(X), other(X)))

    def test_state_that_an_earlier_version_stored_opens_and_goes_into_foreign(
        self, monkeypatch, tmp_path
    ):
        trained, path = norm(), tmp_path / "model.safetensors"
        trained(X)
        with monkeypatch.context() as earlier:
            earlier.setattr(values, "nnx_state", lambda value: [])
            stored = pickle.dumps(Kindless(trained).init(0))
            tm.save(Kindless(trained).init(0), path)
        opened = pickle.loads(stored)
        with pytest.raises(tm.MutabilityError, match=POINTS_TO_FOREIGN):
            opened(X)
        for net in (opened.net, tm.load(norm(), path, prefix="net")):
            _, model = opened.replace(net=tm.nn.Foreign(net)).init(0).apply(X)
            assert_close(model.net.stats["mean"], (0.99 * 0.01 + 0.01) * X.mean(0))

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
