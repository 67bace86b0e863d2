"""What an error shows: the user's frames, few of ours, and advice that works."""

import dataclasses
import inspect
import pathlib
import re
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from IPython.core.ultratb import VerboseTB

import treemod as tm
from tests.trees import assert_close, full_text
from treemod import nn

HOME = str(pathlib.Path(tm.__file__).parent)
X = np.arange(8, dtype="float32").reshape(2, 4)
NARROW = X[:, :3]


class Outer(tm.Module):
    inner: tm.Module

    def __call__(self, x):
        return self.inner(x)


@pytest.fixture(scope="module")
def model():
    layers = nn.Sequential(nn.Sequential(nn.Linear(4), nn.Dropout(0.5)))
    return Outer(nn.Remat(Outer(layers))).init(0, X)


def total(model, x):
    return model(x).sum()


FAILURES = {
    "a call": lambda model: model(X),
    "a meta call": lambda model: model.to("meta").eval()(NARROW),
    "apply": lambda model: model.apply(NARROW),
    "jit": lambda model: jax.jit(model.apply)(NARROW),
    "init": lambda model: model.init(0, NARROW),
    "a stack": lambda model: nn.Scan(Outer(Outer(nn.Conv(4, (3, 3)))), 2).init(0, X),
    "grad": lambda model: tm.grad(total)(model, X),
    "tabulate": lambda model: model.tabulate(NARROW),
    "stats": lambda model: model.tabulate(NARROW, stats=True, loss=total),
    "flow": lambda model: tm.flow(model, NARROW),
    "plan": lambda model: tm.plan(model, NARROW, optax.sgd(0.1)),
    "profile": lambda model: tm.profile(model, NARROW),
    "compare": lambda model: tm.compare(model, model, NARROW),
    "capture": lambda model: tm.capture(model, "inner")(X),
    "vmap": lambda model: tm.vmap(model.eval())(NARROW),
}
REFUSALS = {
    "a constructor": lambda model: Outer([model, model]),
    "a layer's constructor": lambda model: nn.MultiHeadAttention(8, 3),
    "an assignment": lambda model: setattr(model, "inner", None),
    "a class": lambda model: type("Bad", (tm.Module,), {"__annotations__": {"init": int}}),
    "all_of": lambda model: tm.all_of([3]),
    "diff": lambda model: tm.diff({1: 2, "a": 3}, model),
    "a selector": lambda model: model.freeze("nowhere"),
    "surgery": lambda model: model.at["nowhere"].set(1),
    "a device": lambda model: model.to("nowhere"),
    "load": lambda model: tm.load(model, {"a": X}),
    "update": lambda model: tm.Optimizer(optax.sgd(0.1)).init(model).update(Outer(None), model),
    "a metric": lambda model: tm.metrics.Accuracy().update(X, X),
}


def raised_by(f, *args):
    with pytest.raises(Exception) as caught:
        f(*args)
    return caught


def ours(text):
    return [line for line in text.splitlines() if HOME + "/" in line]


@pytest.mark.parametrize("name", [*FAILURES, *REFUSALS])
def test_a_traceback_has_the_users_frames_and_few_of_ours(model, name):
    caught = raised_by((FAILURES | REFUSALS)[name], model)
    plain = "".join(traceback.format_exception(caught.value))
    in_pytest = str(caught.getrepr(style="short", abspath=True))
    in_ipython = VerboseTB(theme_name="nocolor").text(caught.type, caught.value, caught.tb)
    assert 1 <= len(ours(plain)) <= 3 and 1 <= len(ours(in_pytest)) <= 3
    assert 1 <= len(re.findall(r"^File \S*treemod/(?!tests|\S*site-pack)", in_ipython, re.M)) <= 3
    if name in FAILURES:
        assert plain.count("return self.inner(x)") == 2


def test_the_option_of_jax_brings_the_frames_back(model):
    before = jax.config.values["jax_traceback_filtering"]
    jax.config.update("jax_traceback_filtering", "off")
    try:
        caught = raised_by(model.apply, NARROW)
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert len(ours("".join(traceback.format_exception(caught.value)))) > 20


def test_a_cause_is_shortened_too(model):
    class Catcher(Outer):
        def __call__(self, x):
            try:
                return self.inner(x)
            except ValueError as error:
                raise KeyError("mine") from error

    caught = raised_by(Catcher(model), NARROW)
    text = "".join(traceback.format_exception(caught.value))
    assert text.count("return self.inner(x)") == 3 and len(ours(text)) <= 1


def test_the_members_of_a_group_are_shortened_too(model):
    class Gatherer(Outer):
        def __call__(self, x):
            raise ExceptionGroup("mine", [raised_by(self.inner, x).value])

    assert len(ours("".join(traceback.format_exception(raised_by(Gatherer(model), X).value)))) <= 2


def test_a_frozen_exception_comes_through(model):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def refuse(leaf):
        raise Frozen

    assert raised_by(model.map, refuse).type is Frozen


def test_a_failed_table_ends_with_the_error():
    model = nn.Sequential(*(nn.Linear(8 + n) for n in range(30)), nn.Conv(4, (3, 3)))
    caught = raised_by(model.tabulate, X)
    lines = full_text(caught).splitlines()
    assert len(lines) > 60 and lines[-2].endswith(str(caught.value))


def test_an_entry_point_keeps_its_signature():
    assert list(inspect.signature(tm.Module.init).parameters)[:3] == ["self", "key", "inputs"]


# Advice.


class Reader(tm.Module):
    def __call__(self, batch):
        return batch["x"] if isinstance(batch, dict) else batch[0]


@pytest.mark.parametrize("batch", [{"x": X}, (X, X)])
@pytest.mark.parametrize(
    "run",
    [
        lambda inputs: Reader().init(0, inputs),
        lambda inputs: Reader().tabulate(inputs),
        lambda inputs: Reader().init(0).tabulate(inputs, stats=True),
        lambda inputs: tm.flow(Reader().init(0), inputs),
        lambda inputs: tm.plan(Reader().init(0), inputs),
    ],
)
def test_a_batch_that_was_taken_for_several_arguments(run, batch):
    assert "write `tm.Inputs(batch)`" in full_text(raised_by(run, batch))
    run(tm.Inputs(batch))


def test_other_errors_get_no_such_advice():
    caught = raised_by(nn.Lambda(lambda x, y: total(x, axes=y)).init, 0, (X, X))
    assert caught.type is TypeError and "tm.Inputs" not in full_text(caught)
    assert "tuple" not in full_text(raised_by(lambda: Reader().apply(X, call_method=3)))
    caught = raised_by(nn.Lambda(lambda x: int("run 7 has been deleted")), X)
    assert "donated" not in full_text(caught)


def test_two_inputs_to_init():
    layer = nn.MultiHeadAttention(4, 2)
    assert "`model.init(key, (x, y))`" in full_text(raised_by(layer.init, 0, X, NARROW))
    assert layer.init(0, (X, NARROW)).key.kernel.shape == (3, 4)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model(X),
        lambda model: model.apply(X),
        lambda model: tm.grad(total)(model, X),
        lambda model: model.to("bfloat16"),
    ],
)
def test_a_donated_model(use):
    step = jax.jit(lambda model: model.map(jnp.negative), donate_argnums=0)
    model = nn.Linear(2).init(0, X)
    step(model.copy())
    use(model)
    stepped = step(model)
    assert full_text(raised_by(use, model)).count("donated to it") == 1
    use(stepped)


class Noisy(tm.Module):
    def __post_init__(self):
        self.keys = tm.KeySeq()

    def __call__(self, x):
        return x + jax.random.normal(self.keys(), x.shape)


class Counter(tm.Module):
    always: bool
    count: jax.Array = tm.State.node(default=0)

    def __call__(self, x):
        if self.always or self.training:
            self.count += 1
        return x


@pytest.mark.parametrize(
    "make",
    [
        lambda: Noisy().init(0),
        lambda: Counter(True).init(0),
        lambda: Counter(False).init(0),
        lambda: nn.Dropout(0.5).init(0),
        lambda: nn.BatchNorm().init(0, X),
        lambda: nn.SpectralNorm(nn.Linear(2)).init(0, X),
        lambda: nn.MultiHeadAttention(4, 2, causal=True).init(0, X).with_cache((), 4),
    ],
)
def test_eval_is_advised_just_where_it_helps(make):
    model = make()
    caught = raised_by(model, X)
    assert caught.type is tm.MutabilityError
    if "eval()" in str(caught.value):
        model.eval()(X)
    else:
        assert raised_by(model.eval(), X).type is tm.MutabilityError


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: tm.through(jax.jit, net)])
def test_a_gradient_inside_apply(wrap):
    class Refused(Outer):
        def __call__(self, x):
            return jax.grad(lambda x: wrap(self.inner)(x).sum())(x)

    class Advised(Outer):
        def __call__(self, x):
            def f(x):
                output, child = self.inner.apply(x)
                return output.sum(), child

            grads, self.inner = jax.grad(f, has_aux=True)(x)
            return grads

    net = nn.Sequential(Counter(True), nn.Linear(1)).init(0, X)
    text = str(raised_by(Refused(net).init(0).apply, X).value)
    assert "jax.grad(f, has_aux=True)" in text and "tm.through" not in text
    grads, after = Advised(net).init(0).apply(X)
    assert_close(grads, jnp.tile(net[1].kernel.T, (2, 1)))
    assert after.inner[0].count == 1


@pytest.mark.parametrize(
    "f", [lambda p, g: p - 0.1 * g, lambda p, g: p - g, lambda p, g: p + g * np.float32(-1)]
)
def test_a_step_by_hand_on_a_model_with_state(f):
    model = nn.Sequential(nn.Linear(2), nn.BatchNorm()).init(0, X).eval()
    grads = tm.grad(total)(model, X)
    advice = "`model.merge(jax.tree.map(f, model.trainable_parameters(), grads))`"
    assert advice in str(raised_by(jax.tree.map, f, model, grads).value)
    stepped = model.merge(jax.tree.map(f, model.trainable_parameters(), grads))
    assert_close(stepped[0].kernel, f(model[0].kernel, grads[0].kernel))
    assert stepped[1].var is model[1].var


def test_inputs_that_are_spread_over_the_arguments_of_init():
    layer, mask = nn.MultiHeadAttention(4, 2), np.ones((2, 2, 2), bool)
    for call in lambda: layer.init(0, X, X, X), lambda: layer.tabulate(X, mask=mask):
        assert "`tm.Inputs(x, mask=mask)`" in full_text(raised_by(call))
    assert layer.init(0, tm.Inputs(X, mask=mask)).initialized
