import functools
import inspect
import itertools
import os
import sys
import threading

import jax
import numpy as np
import pytest

import treemod as tm
from tests.trees import full_text
from treemod.core.paths import Site
from treemod.nn import Lambda, Linear, Sequential
from treemod.placement.autocast import CONTEXT
from treemod.run.scope import Scope, current_scope, path_of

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


def test_a_call_that_is_assigned_to_the_class_later_is_the_one_that_hooks_see():
    class Block(tm.Module):
        def __call__(self, x):
            return 2 * x

    inner = Block.__call__
    Block.__call__ = lambda self, x: x + inner(self, x)
    (seen,) = tm.capture(Sequential(block=Block()), "block")(X)[1]["block"]
    assert (seen == 3 * X).all()


def test_an_argument_that_jax_cannot_flatten():
    model = Sequential(lambda parts: parts[0] + parts["a"]).init(0)
    assert (model({0: X, "a": X}) == model.apply({0: X, "a": X})[0]).all()


def test_a_model_that_was_called_and_then_initialized_on_meta_runs_on_shapes():
    class Model(tm.Module):
        w: jax.Array = tm.Parameter.node(default=1.0)

        def __call__(self, x):
            return x * self.w

    model = Model(device="meta")
    model(X)
    assert type(model.init(0, inplace=True)(X)) is jax.ShapeDtypeStruct


def test_a_list_of_weights_is_gathered_once_for_a_call():
    class Model(tm.Module):
        ws: list = tm.Parameter.node()

        def __call__(self, x):
            return sum(self.ws[i] for i in range(len(self.ws)))

    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    model = Model([np.ones(1024, "float32")] * 50).init(0).shard(mesh)
    assert len(jax.make_jaxpr(lambda model: model(X))(model).eqns) == 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("method", ["__call__", "apply"])
def test_an_interrupt_leaves_no_scope_and_no_autocast_behind(method):
    """Interrupts at the entry of each of treemod's functions in turn, as Ctrl-C can."""

    class Counter(tm.Module):
        n: jax.Array = tm.State.node(0)

        def __call__(self):
            if self.applying:
                self.n += 1

    run = getattr(Sequential(lambda _: None, Lambda(str)).setup_mixed_precision(True), method)
    if method == "apply":
        run = functools.partial(Counter().init(0).setup_mixed_precision(True).apply, rng=0)
    arguments, left = ((X,) if method == "__call__" else ()), []
    package = os.path.dirname(tm.__file__) + os.sep

    def attempt(when):
        calls = itertools.count()

        def interrupt(frame, event, arg):
            if frame.f_code.co_filename.startswith(package) and next(calls) == when:
                raise KeyboardInterrupt

        before = sys.gettrace()
        sys.settrace(interrupt)
        try:
            run(*arguments)
        except KeyboardInterrupt:
            left.append((CONTEXT.value, current_scope()))
        finally:
            sys.settrace(before)

    run(*arguments)
    for when in itertools.count():
        thread = threading.Thread(target=attempt, args=(when,))  # so that nothing leaks from here
        thread.start()
        thread.join()
        if len(left) <= when:
            break
    assert len(left) > 20
    assert set(left) == {(None, Scope())}
