"""What a cache refuses: parts that are moved alone, and a second visit in one call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_attention import with_caches
from tests.nn.test_slots import X, build, step, uncached
from treemod import nn

ORDER = np.array([1, 0])
REAL = np.array([[1, 1, 1, 1], [1, 1, 0, 0]], bool)
KEYS = "**.cached_key", "**.cached_value"


@pytest.fixture(scope="module")
def padded():
    model = with_caches(nn.Sequential(own=build()).init(0), 2, 6)
    return step(model, X[:, :4], mask=REAL[:, None, None])[1]


def reorder(leaf):
    return leaf[ORDER]


@pytest.mark.parametrize(
    "move",
    [
        lambda m: m.map(reorder, *KEYS),
        lambda m: m.at[KEYS].apply(reorder),
        lambda m: m.merge(m.filter(*KEYS).map(reorder)),
        lambda m: m.merge({"own.cached_value": reorder(m.own.cached_value)}),
        lambda m: m.own.replace(cached_key=reorder(m.own.cached_key)),
    ],
)
def test_keys_and_values_do_not_move_without_the_rest(padded, move):
    for f in (move, jax.jit(move)):
        with pytest.raises(ValueError, match=r"without .*'cached_padding', 'cached_shift'"):
            f(padded)


def test_the_refusal_names_the_layer(padded):
    with pytest.raises(ValueError, match="'cached_key' of MultiHeadAttention at 'own' without"):
        padded.map(reorder, KEYS[0])


def test_the_advice_for_moving_and_casting_works(padded):
    expected = uncached(padded.own.without_cache(), X[1, [0, 1, 4]])[-1]
    own, moved = padded.own, padded.map(reorder, "**.cached_*")
    assert_close(step(moved, X[ORDER, 4:5])[0][0, 0], expected)
    cast = padded.merge(padded.caches().to("float16"))
    assert cast.own.cached_key.dtype == np.float16
    assert_close(step(cast, X[:, 4:5])[0][1, 0], expected, 5e-3)
    rest = {name: getattr(own, name) for name in ("cached_value", "cached_padding", "cached_shift")}
    same = padded.replace(own=own.replace(cached_key=own.cached_key + 0, **rest))
    assert_close(step(same, X[:, 4:5])[0][1, 0], expected)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: jax.tree.map(lambda x: x[:1] if x.shape == (2, 6, 1, 4) else x, m),
        lambda m: m.map(lambda x: x[:1].astype("bfloat16"), "**.cached_*"),
        lambda m: m.map(lambda x: x[:1], "**.cached_*").at["**.cached_padding"].set(None),
    ],
)
def test_a_record_that_was_left_behind_cast_or_removed_is_refused(padded, edit):
    with pytest.raises(ValueError, match=r"'cached_padding' must be integers of shape \(1, 6"):
        step(edit(padded), X[:1, 4:5])


class Looped(tm.Module):
    """Calls `first`, and then `second` or else `first` again, in the way that `visit` does."""

    first: tm.Module
    second: tm.Module | None
    visit: object = tm.static()

    def __call__(self, x):
        x = self.visit(self, "first", x)
        return self.visit(self, "first" if self.second is None else "second", x)


def plainly(model, name, x):
    return getattr(model, name)(x)


def through_jit(model, name, x):
    return tm.through(jax.jit, getattr(model, name))(x)


def applied_by(apply):
    def visit(model, name, x):
        y, new = apply(getattr(model, name), x)
        setattr(model, name, new)
        return y

    return visit


def set_in_place(model, name, x):
    y, new = getattr(model, name)[0].apply(x)
    setattr(model, name, getattr(model, name).at["0"].set(new))  # which copies the arrays
    return y


def attention():
    return nn.MultiHeadAttention(8, 1, causal=True)


VISITS = {
    "plain": (attention, plainly),
    "Remat": (lambda: nn.Remat(attention()), plainly),
    "Scan": (lambda: nn.Scan(attention(), 2), plainly),
    "Stack": (lambda: nn.Stack(attention(), 2), lambda *given: plainly(*given).mean(0)),
    "Tied": (lambda: nn.Tied(attention(), {"key": "query"}), plainly),
    "through": (attention, through_jit),
    "apply": (attention, applied_by(lambda layer, x: layer.apply(x))),
    "jitted apply": (attention, applied_by(step)),
    "set": (lambda: nn.Sequential(attention()), set_in_place),
}


@pytest.mark.parametrize("is_eager", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", VISITS)
def test_a_layer_with_a_cache_runs_once_in_a_call(name, is_eager):
    make, visit = VISITS[name]

    def run(second):
        model = with_caches(randomized(Looped(make(), second, visit), X), 2, 12)
        return model.apply(X) if is_eager else jax.eval_shape(lambda m: m.apply(X), model)

    assert run(make())[0].shape == X.shape
    with pytest.raises(ValueError, match=r"at 'first.* twice in one `__call__` of Looped.*Tied"):
        run(None)


def test_two_applies_before_one_assignment_are_two_visits():
    def visit(model, name, x):
        y, once = model.first.apply(x)
        y, model.first = once.apply(y)
        return y

    model = with_caches(randomized(Looped(attention(), attention(), plainly), X), 2, 24)
    with pytest.raises(ValueError, match="twice"):
        step(Looped(model.first, model.second, visit).init(0), X)


@pytest.mark.parametrize(
    ("edit", "used"),
    [
        (lambda layer: layer.reset_cache(), 6),
        (lambda layer: layer.replace(cache_index=layer.cache_index - 1), 7),
    ],
)
def test_a_cache_that_is_reset_or_rewound_and_then_applied_has_one_visit(edit, used):
    class Editor(tm.Module):
        layer: tm.Module

        def __call__(self, x):
            y, self.layer = edit(self.layer).apply(x)
            return y

    model = Editor(build().with_cache(2, 8).replace(cache_index=2)).init(0)
    assert step(model, X)[1].layer.cache_index == used


def test_a_module_that_is_made_inside_an_apply_runs_a_layer_once_too():
    def run(model):
        return model.apply(X, call_method=lambda m, x: Looped(m.first, None, plainly)(x))

    model = with_caches(randomized(Looped(attention(), None, plainly), X), 2, 12)
    with pytest.raises(ValueError, match="twice"):
        jax.eval_shape(run, model)


def test_the_branches_of_a_cond_are_one_visit():
    def visit(model, name, x):
        branches = (lambda layer: layer.apply(x)), (lambda layer: layer.apply(-x))
        y, new = jax.lax.cond(x.sum() > 0, *branches, getattr(model, name))
        setattr(model, name, new)
        return y

    model = with_caches(randomized(Looped(attention(), attention(), plainly), X), 2, 12)
    _, after = step(Looped(model.first, model.second, visit).init(0), X)
    assert after.first.cache_index == after.second.cache_index == 6


def test_a_cache_that_a_call_makes_for_itself_may_be_applied_in_a_loop():
    class Generator(tm.Module):
        layer: tm.Module

        def __call__(self, x):
            _, cached = self.layer.with_cache(2, 6).apply(x[:, :1])
            return cached.apply(x[:, 1:])[0]

    layer = build(dropout_rate=0.5).eval()  # so that the model has state
    y, _ = step(Generator(layer).init(0), X)
    assert_close(y, jax.jit(layer)(X)[:, 1:])


def test_tied_layers_decode_as_one_that_runs_twice():
    looped = randomized(Looped(attention(), None, plainly), X)
    tied = nn.Tied(Looped(looped.first, looped.first.copy(), plainly), {"second": "first"}).init(0)
    first, cached = step(with_caches(tied, 2, 6), X[:, :3])
    assert_close(np.concatenate([first, step(cached, X[:, 3:])[0]], 1), jax.jit(looped)(X))


class Tokens(tm.Module):
    layer: tm.Module

    def __call__(self, x):
        def one(layer, _, token):
            return None, layer(token[:, None])[:, 0]

        self.layer = self.layer.reset_cache()
        first = self.layer(x[:, :1])
        _, rest = tm.scan(self.layer, None, x[:, 1:].swapaxes(0, 1), call_method=one)
        self.layer = self.layer.replace(cache_index=self.layer.cache_index - 1)
        return jnp.concat([first, rest.swapaxes(0, 1)], axis=1)

    def in_a_loop(self, x):
        return jnp.concat([self.layer(x[:, i : i + 1]) for i in range(3)], axis=1)

    def twice(self, x):
        self(x)
        return self(x)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["__call__", "in_a_loop", "twice"])
def test_steps_of_a_scan_and_loops_in_other_methods_are_separate_calls(method):
    layer = build()
    model = with_caches(Tokens(layer).init(0), 2, 6)
    y, _ = model.apply(X[:, :3], call_method=method)
    assert_close(np.asarray(y)[0], uncached(layer, X[0, :3]))
    traced, _ = jax.eval_shape(lambda m: m.apply(X[:, :3], call_method=method), model)
    assert traced.shape == y.shape


def test_a_context_is_read_any_number_of_times_but_stored_once():
    class Twice(tm.Module):
        cross: tm.Module

        def __call__(self, x, first, second):
            return self.cross(self.cross(x, first), second)

    context = data(2, 4, 8, seed=1)
    model = randomized(Twice(nn.MultiHeadAttention(8, 2, cross=True)), X, context, context)
    cached = with_caches(model, 2, 4)
    assert_close(step(cached, X, context, None)[0], jax.jit(model)(X, context, context))
    with pytest.raises(ValueError, match="twice"):
        step(cached, X, context, -context)


@pytest.mark.slow
def test_tools_that_trace_again_make_no_second_visit():
    model = randomized(Looped(nn.Remat(attention()), nn.Scan(attention(), 2), plainly), X)
    cached = with_caches(model, 2, 6)
    assert cached.tabulate(X).total_parameters == 3 * 4 * 72
    assert_close(cached.init(1, X), cached, 0)
    grads = jax.eval_shape(tm.grad(lambda m: m.apply(X)[0].sum()), cached)
    assert grads.first.module.key.kernel.shape == (8, 8)
