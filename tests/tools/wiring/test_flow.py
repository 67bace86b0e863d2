"""The edges and the unused modules of small models, worked out by hand."""

import dataclasses
import gc
import pickle
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.summary.models import shape

X = np.ones((2, 4), "float32")
IN, OUT = "(input)", "(output)"


def linear():
    return tm.nn.Linear(4, features_in=4)


class Wired(tm.Module):
    """Calls `f(self, *inputs)`. Each name in `layers` is a Linear."""

    seen: jax.Array = tm.MetricLog.node()

    def __init__(self, f, layers="", **children):
        self.f, self.seen = f, jnp.zeros(())
        for name, child in ({name: linear() for name in layers} | children).items():
            setattr(self, name, child)

    def __call__(self, *args, **kwargs):
        return self.f(self, *args, **kwargs)


def chain(*paths):
    return set(zip((IN, *paths), (*paths, OUT), strict=True))


def marked(wiring):
    """The names of the rows that are marked."""
    lines = [line for line in str(wiring).splitlines() if "never used" in line]
    return [line.lstrip("●○│─├┤┼ ").split("  ")[0] for line in lines]


@pytest.mark.parametrize("stage", ["new", "meta", "real"])
@pytest.mark.parametrize("x", [X, shape(2, 4)], ids=["array", "shape"])
def test_at_any_stage(stage, x):
    model = tm.nn.Sequential(a=tm.nn.Linear(3), n=tm.nn.BatchNorm(), d=tm.nn.Dropout(0.5))
    model = model if stage == "new" else model.init(0, X)
    model = model.to("meta") if stage == "meta" else model
    leaves = jax.tree.leaves(model)
    for each in model, model.eval():
        wiring = tm.flow(each, x)
        assert (wiring.edges, wiring.unused) == (chain("a", "n", "d"), [])
    assert list(map(id, jax.tree.leaves(model))) == list(map(id, leaves))


@pytest.mark.parametrize(
    ("wrap", "edges"),
    [
        (tm.nn.Remat, chain("module")),
        (lambda layer: tm.nn.Stack(layer, 3), chain("module")),
        (lambda layer: tm.nn.Scan(layer, 1), chain("block")),
        (lambda layer: tm.nn.Scan(layer, 3), chain("block", "block")),
        (lambda layer: tm.nn.LoRA(layer, 2), chain("base") | chain()),
        (tm.nn.WeightNorm, chain("layer") | {("kernel_fn", "layer")}),
        (
            lambda layer: tm.nn.Tied(tm.nn.Sequential(layer, linear()), {"1.kernel": "0.kernel"}),
            chain("module.0", "module.1"),
        ),
    ],
)
def test_wrappers_are_opened(wrap, edges):
    wiring = tm.flow(wrap(linear()), X)
    assert (wiring.edges, wiring.unused) == (edges, [])


def test_depth_closes_blocks_and_still_names_what_is_unused_in_them():
    model = tm.nn.Sequential(one=Wired(lambda s, x: (s.a(x), s.b(x))[0], "ab"), two=linear())
    assert tm.flow(model, X).edges == chain("one.a", "two") | {(IN, "one.b")}
    for depth, edges in (1, chain("one", "two")), (0, chain("*")):
        wiring = tm.flow(model, X, depth=depth)
        assert (wiring.edges, wiring.unused) == (edges, ["one.b"])
        assert str(wiring).count("never used") == str(wiring).count("partly never used") == 1


def test_a_block_is_unused_with_its_layers_at_any_depth():
    model = Wired(lambda s, x: (s.lost(x), x)[1], lost=tm.nn.Sequential(linear(), linear()))
    for depth in -1, 0, 1:
        assert tm.flow(model, X, depth=depth).unused == ["lost", "lost.0", "lost.1"]


def test_a_class_can_stay_closed_unless_it_is_the_model():
    class Closed(Wired):
        closed_in_flow = True

    attention = tm.nn.MultiHeadAttention(4, 2)
    model = tm.nn.Sequential(attention=attention, mine=Closed(lambda s, x: s.a(x), "a"))
    assert tm.flow(model, X[None], depth=5).edges == chain("attention", "mine")
    assert {(IN, "query"), ("value", "out")} <= tm.flow(attention, X[None]).edges


def test_a_shared_layer_is_unused_only_if_every_call_is():
    wiring = tm.flow(Wired(lambda s, x: (s.a(-x), s.b(s.a(x)))[1], "ab"), X)
    assert (wiring.unused, marked(wiring)) == ([], ["a"])


def test_state_and_logs_are_uses_but_not_of_the_module_that_keeps_them():
    def f(self, x):
        self.norm(self.a(x))
        self.seen = self.b(x).mean()
        return x

    model = Wired(f, "ab", norm=tm.nn.BatchNorm()).init(0, X)
    assert tm.flow(model, X).unused == ["norm"]
    assert tm.flow(model.eval(), X).unused == ["a", "norm"]
    assert "MetricLog" in str(tm.flow(model, X))


def test_a_key_that_a_layer_keeps_for_its_next_call_is_no_edge():
    def f(self, x):
        return tm.scan(self.d, self.d(x), x, call_method=lambda d, c, x: (c, d(x)))

    assert tm.flow(Wired(f, d=tm.nn.Dropout(0.5)), X).edges == chain("d")


def test_only_inputs_and_calls_start_a_lane():
    def f(self, x):
        return (x + self.where(jnp.arange(2))) @ self.a.kernel

    wiring = tm.flow(Wired(f, "a", where=tm.nn.Embed(2, 4)), X)
    assert (wiring.edges, wiring.unused) == ({(IN, OUT), ("where", OUT)}, [])


def test_inputs_are_named_and_unread_inputs_are_marked():
    def f(model, batch, extra, *, scale, mask):
        return {"y": model.a(batch["x"]) * scale, "z": [extra(batch["x"])]}

    inputs = tm.Inputs({"x": X, "ids": X}, linear().init(0), scale=2.0, mask=X)
    wiring = tm.flow(Wired(None, "a"), inputs, call_method=f)
    assert marked(wiring) == ["input batch['ids']", "input mask"]
    assert "kernel" not in str(wiring)
    assert wiring.edges == chain("a") | chain()


def test_an_input_whose_keys_do_not_sort():
    model = Wired(lambda s, batch: s.a(batch[1]), "a")
    wiring = tm.flow(model, tm.Inputs({1: X, "other": X}))
    assert (wiring.edges, marked(wiring)) == (chain("a"), ["input"])


def test_forward_methods():
    class Coder(tm.Module):
        embed: tm.Module

        @tm.forward
        def encode(self, ids):
            return self.embed(ids)

        def __call__(self, ids):
            return self.embed.attend(self.encode(ids))

    model, ids = Coder(tm.nn.Embed(5, 4)), shape(3, dtype="int32")
    assert tm.flow(model, ids, call_method="encode").edges == chain("embed")
    assert tm.flow(model, ids).edges == chain("embed", "embed")
    assert "embed.attend" in str(tm.flow(model, ids))


@dataclasses.dataclass
class Boxed:
    value: jax.Array


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Inheriting(Slotted):
    __slots__ = ()


class ByAttribute(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "box",
    [Boxed, Inheriting, lambda x: types.SimpleNamespace(value=x), lambda x: ByAttribute(value=x)],
)
def test_arrays_in_plain_objects_are_followed_out_and_refused_in(box):
    inner = Wired(lambda s, x: box({1: s.a(x), "unsortable": None}), "a")
    model = Wired(lambda s, x: box(s.b(s.inner(x).value[1])), "b", inner=inner)
    wiring = tm.flow(model, X)
    assert (wiring.edges, wiring.unused, marked(wiring)) == (chain("inner.a", "b"), [], [])
    reader = Wired(lambda s, batch: s.a(batch.value), "a")
    with pytest.raises(TypeError, match=f"input of type {type(box(X)).__name__}, which is not a"):
        tm.flow(reader, (box(X),))
    assert tm.flow(reader, X, call_method=lambda model, x: model(box(x))).edges == chain("a")


def test_a_registered_dataclass_is_followed_and_settings_are_let_through():
    batch = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Batch", ["value"]))
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    inputs = batch(X), Boxed("text"), mesh, mesh.device_ids.size, jnp, jax.nn.relu, jnp.float32
    assert tm.flow(Wired(lambda s, batch, *_: s.a(batch.value), "a"), inputs).edges == chain("a")


def test_a_module_that_returns_a_constant_has_a_row_and_python_keeps_the_value():
    model = Wired(lambda s, x: x[: int(s.size()[0])], size=tm.nn.Lambda(lambda: np.array([1])))
    wiring = tm.flow(model, X)
    assert (wiring.edges, wiring.unused) == (chain(), [])
    assert "\N{BLACK CIRCLE}  size" in str(wiring)


def through_a_ref(self, x):
    ref = jax.new_ref(jnp.zeros_like(x))
    jax.jit(lambda ref, x: jax.ref.set(ref, ..., x))(ref, self.a(x))
    return self.b(ref[...])


def through_a_list(self, x):
    self.keep(self.a(x), kept := [])
    return self.b(kept[0])


CACHED = jax.jit(lambda layer, x: layer(x))
CASES = {
    "predicate": (
        lambda s, x: jax.lax.cond(s.a(x).sum() > 0, jnp.ones_like, lambda x: s.b(x), x),
        chain("a") | chain("b"),
    ),
    "while": (
        lambda s, x: jax.lax.while_loop(lambda c: s.a(c).sum() < 9, lambda c: s.b(c), x),
        chain() | chain("a") | chain("b", "b") | {("b", "a")},
    ),
    "cached jit": (lambda s, x: CACHED(s.a, CACHED(s.b, CACHED(s.a, x))), chain("a", "b", "a")),
    "dataclass": (lambda s, x: Boxed(s.b(s.box(s.a(x)).value)), chain("a", "box", "b")),
    "ref": (through_a_ref, chain("a", "b")),
    "list": (through_a_list, chain("a", "keep", "b")),
    "unopened": (lambda s, x: jax.lax.sort((s.a(x), s.b(x)))[0], chain("a") | chain("b")),
    "eval_shape": (lambda s, x: s.a(x).reshape(jax.eval_shape(s.b, x).shape), chain("a")),
    "linear solve": (
        lambda s, x: s.b(jax.lax.custom_linear_solve(s.a, x, lambda f, x: f(x))),
        chain("a", "a", "b") | chain("b"),
    ),
    "gradient": (
        lambda s, x: jax.grad(lambda x: s.b(s.a(x**2)).sum())(x),
        chain() | chain("a") | {("a", "b"), ("b", "a")},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_no_edge_is_lost_and_nothing_is_falsely_unused(name):
    f, edges = CASES[name]
    box, keep = tm.nn.Lambda(lambda x: Boxed(-x)), tm.nn.Lambda(lambda x, kept: kept.append(-x))
    model = Wired(f, "ab", box=box, keep=keep).init(0)
    for _ in range(2):  # JAX has now cached its traces
        wiring = tm.flow(model, X)
        assert (wiring.edges, wiring.unused, marked(wiring)) == (edges, [], [])


def test_a_jaxpr_that_is_not_known_to_run_is_joined_to_all_around_it():
    empty = Wired(lambda s, x: jax.lax.scan(lambda c, _: (s.a(c), None), x, length=0)[0], "a")
    assert tm.flow(empty.init(0), X).edges == chain() | chain("a", "a")

    def writing(self, x):
        ref = jax.new_ref(jnp.zeros_like(x))
        jax.lax.scan(lambda *_: (jax.ref.set(ref, ..., self.a(x)), None), None, length=0)
        return ref[...]

    assert tm.flow(Wired(writing, "a").init(0), X).edges >= chain("a")


def test_inside_a_transform_and_with_jit_disabled():
    model, found = tm.nn.Scan(linear(), 3).init(0, X), []
    jax.jit(lambda model, x: found.append(tm.flow(model, x).edges))(model, X)
    with jax.disable_jit():
        found.append(tm.flow(model, X).edges)
    assert found == [chain("block", "block")] * 2


def test_it_pickles_and_keeps_no_array():
    model, x = tm.nn.Sequential(linear(), linear()).init(0), jnp.ones((2, 4))
    arrays = [weakref.ref(each) for each in (x, *jax.tree.leaves(model))]
    wiring = tm.flow(model, x)
    del model, x
    gc.collect()
    assert [each() for each in arrays] == [None] * 5
    stored = pickle.dumps(wiring)
    assert b"jax" not in stored
    again = pickle.loads(stored)
    assert (str(again), again.edges, again.unused) == (str(wiring), chain("0", "1"), [])


@pytest.mark.parametrize("is_initialized", [False, True])
def test_a_model_that_fails_names_the_layer(is_initialized):
    model = tm.nn.Sequential(first=tm.nn.Linear(3, features_in=4), second=linear())
    with pytest.raises(ValueError, match="Linear at 'second' expected 4 input features, but got 3"):
        tm.flow(model.init(0) if is_initialized else model, X)


def test_bad_arguments_and_their_advice():
    model = tm.nn.Sequential(a=linear(), b=linear())
    for wrong in model.__call__, tm.nn.Linear, [model]:
        with pytest.raises(TypeError, match=r"`flow` takes a module.*`call_method=lambda model, x"):
            tm.flow(wrong, X)
    assert tm.flow(model, X, call_method=lambda model, x: model.b(x)).edges == chain("b")
    for depth, error in (-2, ValueError), (1.0, TypeError), (True, TypeError), (None, TypeError):
        with pytest.raises(error, match="`depth` is a number of levels"):
            tm.flow(model, X, depth=depth)
    with pytest.raises(AttributeError, match="no method 'encode'"):
        tm.flow(model, X, call_method="encode")


def test_blocks_whose_operands_are_swapped_do_not_fold():
    def gated(s, x):
        a, b = s.a(x), s.b(x)
        return jax.nn.silu(a) * b

    def swapped(s, x):
        a, b = s.a(x), s.b(x)
        return jax.nn.silu(b) * a

    for second, folds in (gated, True), (swapped, False):
        model = tm.nn.Sequential(Wired(gated, "ab"), Wired(second, "ab"))
        assert ("\xd72" in str(tm.flow(model, X))) == folds
