"""Advice is code that works, and the largest batch is the largest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.benchmarks import planning
from tests.summary.models import shape
from tests.tools.planning.models import ADAM, SGD, Block, linear, mesh, pair, squares, tower
from treemod import nn

X = shape(4096, 64)


def followed(code, model, inputs):
    names = {"tm": tm, "jax": jax, "model": model, "inputs": inputs}
    exec(code, names)
    return names["model"], names["inputs"]


def codes(plan):
    return sorted(each.code for each in plan.advice().suggestions)


class Peeking(tm.Module):
    def __post_init__(self):
        self.blocks = [Block() for _ in range(4)]

    def __call__(self, x):
        x = x[:, : self.blocks[0].down.features_out]
        for block in self.blocks:
            x = block(x)
        return x


def mixed_entries():
    return nn.Sequential(nn.Linear(64), Block(), Block(), jnp.tanh, Block(), Block(), linear(8))


@pytest.mark.parametrize(
    ("model", "selector"),
    [
        (tower, "'blocks.*'"),
        (lambda: tower(depth=3).init(0, X), "'blocks.*'"),
        (lambda: tower(depth=3).shard(mesh(data=4)), "'blocks.*'"),
        (lambda: nn.Scan(Block(), 8), "'block'"),
        (mixed_entries, "'1', '2', '4', '5'"),
        (lambda: nn.Sequential(down=Block(), mid=Block(), up=Block()), "'down', 'mid', 'up'"),
        (
            lambda: nn.Sequential(**{f"[a]{n}": Block() for n in range(4)}),
            "'[a]0', '[a]1', '[a]2', '[a]3'",
        ),
        (Peeking, "'blocks.1', 'blocks.2', 'blocks.3'"),
    ],
)
@pytest.mark.slow
def test_each_line_runs_and_saves_what_it_promises(model, selector):
    model = model()
    plan = tm.plan(model, X, ADAM, squares)
    advice = plan.advice()
    lines = [line for line in str(advice).splitlines() if not line.startswith("#")]
    assert len(lines) == 3
    assert f"model = model.at[{selector}].apply(tm.nn.Remat)" in lines
    for line, suggestion in zip(lines, advice.suggestions, strict=True):
        after = tm.plan(*followed(line, model, X), ADAM, squares)
        assert plan.peak - after.peak == suggestion.saving > 0
        assert after.peak == suggestion.peak
    together = tm.plan(*followed(advice, model, X), ADAM, squares)
    assert together.peak < advice.suggestions[0].peak


def test_xla_saves_about_as_much():
    """Not for bfloat16, which the CPU computes with in float32."""
    model = nn.Scan(Block(), 16)
    before = sum(planning.xla_sizes(model, (X,), squares))
    suggestions = tm.plan(model, X, planning.TX, squares).advice().suggestions
    checked = [each for each in suggestions if "precision" not in each.code]
    assert len(checked) == 2
    for suggestion in checked:
        edited, x = followed(suggestion.code, model, X)
        after = sum(planning.xla_sizes(edited, (x,), squares))
        assert before - after == pytest.approx(suggestion.saving, rel=0.1)


def split_array():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), P("data"))
    return jax.device_put(np.ones((256, 64), "float32"), sharding)


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: np.ones((256, 64)),
        lambda: {"x": jnp.ones((256, 64)), "scale": 2.0, "mask": jnp.ones((1, 64))},
        lambda: tm.Inputs(shape(256, 64), mask=np.ones((256, 1))),
        split_array,
    ],
)
def test_the_line_for_a_smaller_batch_suits_the_inputs(inputs):
    def loss(model, x, scale=1.0, mask=1.0):
        return model(x * mask).sum() * scale

    inputs, model = inputs(), pair()
    (half,) = (s for s in tm.plan(model, inputs, SGD, loss).advice().suggestions if "128" in s.what)
    _, smaller = followed(half.code, model, inputs)
    assert {np.shape(leaf)[:1] for leaf in jax.tree.leaves(smaller)} <= {(128,), (1,), ()}
    assert tm.plan(model, smaller, SGD, loss).peak == half.peak


def test_a_module_among_the_inputs_is_left_whole():
    def loss(model, teacher, x):
        return (model(x) * teacher(x)).sum()

    inputs = linear(32).init(0, X), np.ones((64, 64), "float32")
    (half,) = (s for s in tm.plan(pair(), inputs, SGD, loss).advice().suggestions if "32" in s.what)
    teacher, x = followed(half.code, pair(), inputs)[1]
    assert (teacher.kernel.shape, x.shape) == ((64, 32), (32, 64))


@pytest.mark.parametrize(
    "other", [shape(10), shape(128, 128), jax.random.PRNGKey(0)], ids=["vector", "mask", "key"]
)
def test_the_batch_is_found_in_any_order(other):
    x = shape(16, 64)
    for inputs, loss in [
        ((other, x), lambda model, other, x: model(x).sum()),
        ((other, other, x), lambda model, *arrays: model(arrays[-1]).sum()),
        ({"x": x, "other": other}, lambda model, other, x: model(x).sum()),
    ]:
        assert "on a batch of 16." in str(tm.plan(pair(), inputs, SGD, loss))


def test_a_step_with_microbatches_gets_a_multiple_of_them():
    def plan(batch):
        def loss(model, x):
            return jax.lax.map(model, x.reshape(4, -1, 64)).sum()

        return tm.plan(pair(), shape(batch, 64), SGD, loss, "3MB")

    largest = plan(16).largest_batch()
    assert (plan(largest).fits, plan(largest + 4).fits) == (True, None)


def test_a_batch_that_may_not_fit_is_cut_to_one_that_does():
    plan = tm.plan(pair(), X, SGD, memory="1MB")
    best = plan.advice().suggestions[0]
    assert (best.what, best.fits) == (f"Use a batch of {plan.largest_batch()}", True)


def test_nothing_is_advised_twice():
    model = tower(lambda: nn.Remat(Block()), 2).setup_mixed_precision(True)
    assert str(tm.plan(model, shape(1, 64), SGD).advice()) == "# There is nothing to suggest."


def test_what_would_not_help_or_would_break_is_a_comment():
    tiny = tm.plan(tower(depth=2), shape(1, 64), ADAM).advice()
    assert "# Remat on the repeated blocks would save less than 1%." in tiny
    assert "none were found" in tm.plan(nn.MLP([64] * 4), X, SGD).advice()
    ruled = tower(depth=2).shard(mesh(model=2), {"blocks.*.up.kernel": P(None, "model")})
    for model in (ruled, ruled.init(0, X)):
        advice = tm.plan(model, X, SGD).advice()
        assert "could not be tried. ValueError: Remat adds `.module`" in advice
        assert not any("Remat" in each.code for each in advice.suggestions)


def test_inference_is_advised_to_cast():
    plan = tm.plan(linear(1024), shape(1, 1024))
    (cast,) = plan.advice().suggestions
    assert (
        cast.saving == plan.peak - tm.plan(*followed(cast.code, linear(1024), shape(1, 1024))).peak
    )


@pytest.mark.parametrize(
    ("devices", "start", "memory"), [(1, 1, "30MB"), (1, 100_000, "30MB"), (8, 64, "80GB")]
)
def test_the_largest_batch_fits_and_the_next_does_not(devices, start, memory):
    def plan(batch):
        model = tower(depth=2).shard(mesh(data=devices)) if devices > 1 else tower(depth=2)
        return tm.plan(model, shape(batch, 64), ADAM, memory=memory)

    largest = plan(start).largest_batch()
    assert largest % devices == 0
    assert (plan(largest).fits, plan(largest + devices).fits) == (True, None)


def test_no_batch_may_fit():
    assert tm.plan(pair(), X, ADAM, memory="100kB").largest_batch() == 0


def test_caches_grow_with_the_batch():
    def plan(batch):
        model = nn.Scan(nn.MultiHeadAttention(64, 4, causal=True), 3, device="meta")
        model = model.init(0, shape(1, 1, 64)).at["block"].apply(lambda a: a.with_cache(batch, 512))
        return tm.plan(model, shape(batch, 1, 64), memory="50MB")

    largest = plan(3).largest_batch()
    assert (plan(largest).fits, plan(largest + 1).fits) == (True, None)
    assert codes(plan(3)) == ["model = model.to('bfloat16')"]


def test_a_key_is_no_batch():
    def loss(model, key, x):
        return model(x + jax.random.normal(key, x.shape)).sum()

    for key in (jax.random.PRNGKey(0), jax.random.key(0)):
        plan = tm.plan(linear(8), (key, shape(2, 64)), SGD, loss, "1MB")
        assert plan.largest_batch() > 500


def test_no_batch_is_known_to_fit_with_unknown_scratch_space():
    plan = tm.plan(nn.Lambda(lambda x: jax.pure_callback(abs, x, x)), X, memory="10MB")
    with pytest.raises(ValueError, match=r"scratch space of pure_callback.*compiled\(\)\.peak"):
        plan.largest_batch()
    assert 2 * 4 * 4096 * 64 <= plan.compiled().peak < plan.memory


@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
def test_treescope_shows_advice():
    treescope = pytest.importorskip("treescope")
    advice = tm.plan(tower(depth=2), X, SGD).advice()
    assert "setup_mixed_precision" in treescope.render_to_text(advice)
    assert treescope.render_to_html(advice)
