import inspect

import jax
import numpy as np
import pytest

import treemod as tm
from tests.trees import full_text
from treemod.core.paths import Site
from treemod.nn import Linear, Sequential
from treemod.run.scope import path_of

X = np.ones((3, 4), np.float32)


class Stack(tm.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Fails(tm.Module):
    def __call__(self, x, *, mode):
        raise KeyError("mine")


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_a_wrong_width_in_the_30th_layer_is_named(run):
    widths = [4] * 29 + [5]
    model = Stack([Sequential(dense=Linear(4, features_in=n)) for n in widths]).init(0)
    with pytest.raises(ValueError, match=r"'blocks\.29\.dense' expected 5 .* got 4"):
        run(lambda model, x: model(x))(model, X)


def test_any_exception_keeps_its_type_and_gains_one_note():
    class Outer(tm.Module):
        parts: dict

        def __call__(self, x):
            return self.parts["bad"](x, mode="fast")

    with pytest.raises(KeyError) as raised:
        Sequential(Outer({"bad": Fails()}))(X)
    assert raised.value.args == ("mine",)
    assert raised.value.__notes__ == [
        "While calling Fails at '0.parts.bad' with float32[3, 4], mode='fast'."
    ]


def test_a_module_that_a_transform_rebuilt_is_still_named():
    class Outer(tm.Module):
        inner: tm.Module

        def __call__(self, x):
            return jax.checkpoint(lambda m, x: m(x, mode=1))(self.inner, x)

    with pytest.raises(KeyError) as raised:
        Sequential(Outer(Fails()))(X)
    assert "'0.inner'" in full_text(raised)


def test_calling_a_filtered_model_says_what_is_missing():
    with pytest.raises(ValueError, match="kernel") as raised:
        Sequential(Linear(4)).init(0, X).states()(X)
    assert "'0.kernel' is Nothing" in full_text(raised)


def test_super_call_is_not_a_second_call():
    class Doubled(Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = Sequential(Doubled(4)).init(0, X)
    output, seen = tm.capture(model, "0")(X)
    np.testing.assert_array_equal(seen["0"], [output])


def test_a_mixins_call_and_a_jitted_call_are_wrapped():
    class Mixin:
        def __call__(self, x):
            raise KeyError

    class Mixed(Mixin, tm.Module):
        pass

    class Jitted(tm.Module):
        @jax.jit
        def __call__(self, x):
            raise KeyError

    for cls in (Mixed, Jitted):
        with pytest.raises(KeyError) as raised:
            Sequential(cls())(X)
        assert f"{cls.__name__} at '0'" in full_text(raised)


def test_the_signature_survives():
    assert list(inspect.signature(Fails()).parameters) == ["x", "mode"]


def test_profiles_name_layers():
    model = Stack([Linear(4), Linear(4, name="head")]).init(0, X)
    equations = jax.make_jaxpr(model)(X).eqns
    products = [e for e in equations if e.primitive.name == "dot_general"]
    assert [str(e.source_info.name_stack) for e in products] == [
        "stack/blocks.0[linear]",
        "stack/blocks.1[head]",
    ]


@pytest.mark.parametrize(
    ("cls", "name"),
    [("MLP", "mlp"), ("RMSNorm", "rms_norm"), ("GPT2Block", "gpt2_block"), ("Conv2D", "conv2d")],
)
def test_the_default_name_is_snake_case(cls, name):
    assert type(cls, (tm.Module,), {})().name == name


def test_finding_paths_is_linear_however_many_children_are_swapped(monkeypatch):
    class Tick(tm.Module):
        def __call__(self):
            return path_of(self)

    def swap_each(model):
        paths = []
        for index in range(len(model)):
            setattr(model, str(index), model[index].apply()[1])
            paths.append(model[index]())
        return paths

    def sites_visited(count):
        model, made, make = Sequential(*(Tick() for _ in range(count))), [], Site.__init__
        with monkeypatch.context() as patch:
            patch.setattr(Site, "__init__", lambda *args: made.append(make(*args)))
            assert model.apply(call_method=swap_each)[0] == list(map(str, range(count)))
        return len(made)

    assert sites_visited(80) <= 2 * sites_visited(40)


def test_a_model_may_be_128_modules_deep():
    model = Linear(4)
    for _ in range(127):
        model = Sequential(model)
    assert jax.eval_shape(model.init(0, X).apply, X, rng=0)[0].shape == X.shape
