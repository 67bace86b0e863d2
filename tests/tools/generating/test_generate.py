"""`generate` and `stream` against one pass without a cache, and against hand-worked tokens."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.compiling import compilations
from tests.tools.generating.models import (
    BOTH,
    LEFT,
    RIGHT,
    Block,
    Language,
    assert_greedy,
    attention,
    counting,
    learned,
)
from treemod import nn
from treemod.run.scope import Scope, current_scope
from treemod.tools.generating.generate import _compiled_start, _compiled_step, _generate
from treemod.tools.generating.request import checked_prompts

slow = pytest.mark.slow
STARTS = [[0], [3]]


def streamed(*args, **kwargs):
    return np.stack(list(tm.stream(*args, **kwargs)), 1)


def prompts_of(model, ids, count, mask=None):
    return checked_prompts(model, ids, count, mask, 0.0, None, None, None, (), "__call__")


@pytest.mark.parametrize("prompts", [LEFT, RIGHT, BOTH], ids=["left", "right", "both"])
def test_a_padded_row_goes_on_as_it_would_alone(prompts):
    ids, real = prompts
    tokens, lengths = tm.generate(learned(), ids, 8, real)
    assert_greedy(learned(), tokens)
    assert (tokens.dtype, lengths.tolist()) == ("int32", [8, 8, 8])
    # As tokenizers give them, and with padding that is no token at all.
    again, _ = tm.generate(learned(), np.where(real, ids, -100).tolist(), 8, real.astype(int))
    np.testing.assert_array_equal(again, tokens)


def rotary():
    return Block(rotary=True)


def adapted():
    model = Language([nn.Scan(rotary(), 2)]).init(0)
    model = model.at["**.query"].apply(lambda layer: nn.LoRA(layer, 2)).init(1)
    return model.map(lambda b: b + 1, "**.lora_b")


class Counted(Block):
    """It has a log, and state that takes the running sum of its inputs."""

    calls: jax.Array = tm.MetricLog.node(0.0)
    total: jax.Array = tm.State.node(default_factory=lambda: jnp.zeros((3, 1, 8)))

    def __call__(self, x, mask=None):
        sums = self.total + (x if mask is None else x * mask[:, 0].mT).cumsum(1)
        if self.applying:
            self.calls, self.total = self.calls + 1, sums[:, -1:]
        return super().__call__(x + sums / 4, mask)


MODELS = {
    "scan": lambda: Language([nn.Scan(rotary(), 2)]),
    "remat": lambda: Language([nn.Scan(nn.Remat(rotary()), 2)]),
    "tied": lambda: nn.Tied(Language([rotary(), rotary()]), {"blocks.1": "blocks.0"}).init(1),
    "lora": adapted,
    "window": lambda: Language([Block(window=2, rotary=True, num_kv_heads=1)]),
    "state": lambda: Language([Counted(rotary=True)]),
}


@slow
@pytest.mark.parametrize("name", MODELS)
def test_wrappers_and_state(name):
    model = MODELS[name]().init(0)
    tokens, _ = tm.generate(model, RIGHT[0], 8, RIGHT[1])
    assert_greedy(model, tokens)
    if name in ("tied", "state"):
        np.testing.assert_array_equal(streamed(model, LEFT[0], 8, LEFT[1]), tokens)


@slow
def test_mixed_precision_and_a_function_for_a_method():
    model, seen = learned().setup_mixed_precision(True), []

    def method(model, ids, real):
        logits = model(ids, real)
        seen.append((logits.dtype, model.blocks[0].attention.cached_key.dtype))
        return logits

    tokens, _ = tm.generate(model, LEFT[0], 8, LEFT[1], call_method=method)
    assert_greedy(model, tokens, slack=0.1)
    assert set(seen) == {(jnp.dtype("bfloat16"),) * 2}


@slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    rules = {"**.value.kernel": jax.P(None, "model"), "**.cached_*": jax.P("data")}
    rules |= {"**.key.kernel": jax.P(None, "model"), "**.query.kernel": jax.P(None, "model")}
    ids, real = (x[1:] for x in RIGHT)
    options = {"temperature": 1.0, "top_k": 6, "top_p": 0.9, "rng": 0}
    expected, _ = tm.generate(learned(), ids, 8, real, **options)
    model = learned().at["**.attention"].apply(lambda a: a.with_cache(2, 1)).shard(mesh, rules)
    ids, real = jax.device_put((ids, real), jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(tm.generate(model, ids, 8, real, **options)[0], expected)
        np.testing.assert_array_equal(streamed(model, ids, 8, real, **options), expected)
    model = learned().shard(mesh, {"embed.embedding": jax.P(None, "model")})  # with no mesh set
    np.testing.assert_array_equal(tm.generate(model, ids, 8, real, **options)[0], expected)


class Translator(tm.Module):
    def __init__(self):
        self.encoder = nn.Sequential(nn.Conv(8, (3,), features_in=8), attention(causal=False))
        self.embed, self.block = nn.Embed(11, 8), rotary()
        self.cross = attention(causal=False, cross=True)

    def __call__(self, ids, source=None):
        x = self.block(3 * self.embed(ids))
        x += 9 * self.cross(x, None if source is None else self.encoder(source))
        return self.embed.attend(jnp.sin(x))


@slow
def test_a_cross_cache_is_used_and_left_as_it_is():
    ids, source = np.int32([[1, 2], [1, 2]]), jax.random.normal(jax.random.key(0), (2, 5, 8))
    model = Translator().init(0).eval()
    empty = model.at["cross"].apply(lambda layer: layer.with_cache(2, 5))
    _, filled = jax.jit(lambda model: model.apply(ids, source))(empty)
    tokens = streamed(filled, ids, 6)
    assert tokens[0].tolist() != tokens[1].tolist()
    logits = jax.jit(model)(np.hstack([ids, tokens]), source)
    np.testing.assert_array_equal(logits[:, 1:-1].argmax(-1), tokens)
    np.testing.assert_array_equal(tm.generate(filled, ids, 6)[0], tokens)  # so none was donated
    with pytest.raises(ValueError, match="'cross' has a cache for a context, and it is empty"):
        tm.generate(empty, ids, 6)
    with pytest.raises(ValueError, match=r"'cross' has a cache for a batch of shape \(2,\)"):
        tm.generate(filled, ids[:1], 6)


@pytest.mark.parametrize(
    ("stop", "tokens", "lengths"),
    [
        ((), [[1, 2, 3, 4, 5], [4, 5, 6, 7, 0]], [5, 5]),
        (5, [[1, 2, 3, 4, 5], [4, 5, 5, 5, 5]], [5, 2]),
        ({2, 4}, [[1, 2, 2, 2, 2], [4, 4, 4, 4, 4]], [2, 1]),
        ([0, 3], [[1, 2, 3, 3, 3], [4, 5, 6, 7, 0]], [3, 5]),  # one in the prompt ends nothing
    ],
)
def test_a_row_repeats_its_stop_token(stop, tokens, lengths):
    result = tm.generate(counting(), STARTS, 5, stop=stop)
    assert [x.tolist() for x in result] == [tokens, lengths]
    expected = np.array(tokens)[:, : max(lengths)]
    np.testing.assert_array_equal(streamed(counting(), STARTS, 5, stop=stop), expected)


def test_the_loop_ends_when_every_row_has_stopped():
    steps = []

    def method(model, ids):
        jax.debug.callback(steps.append, ids)
        return model(ids)

    jax.block_until_ready(tm.generate(counting(), STARTS, 1000, stop=(3, 5), call_method=method))
    jax.effects_barrier()
    assert len(steps) == 3


def test_one_program_serves_all_settings_and_stream_gives_its_tokens():
    (ids, real), results = RIGHT, []
    settings = [
        {},
        {"temperature": 2, "rng": 1},
        {"temperature": np.float64(2), "rng": jax.random.key(2), "top_p": 0.9},
        {"temperature": jnp.float32(3), "rng": jax.random.PRNGKey(2), "top_k": 4, "stop": [1, 2]},
    ]
    tm.generate(learned(), ids, 8, real)
    streamed(learned(), ids, 8, real)
    with compilations() as seen:
        for options in settings:
            tokens, lengths = map(np.asarray, tm.generate(learned(), ids, 8, real, **options))
            steps = streamed(learned(), ids, 8, real, **options)
            np.testing.assert_array_equal(steps, tokens[:, : lengths.max()])
            results.append(tokens.tobytes())
    assert seen == [] and len(set(results)) == len(settings)


def test_a_stream_leaves_nothing_open_between_tokens():
    first, second = (tm.stream(counting(), starts, 5) for starts in (STARTS, [[1], [1]]))
    assert next(first).tolist() == [1, 4]
    assert current_scope() == Scope()
    assert [next(each).tolist() for each in (second, first, second)] == [[2, 2], [2, 5], [3, 3]]


@slow
def test_under_jit_with_traced_settings_and_in_a_loss():
    ids, real = LEFT
    options = {"temperature": 2.0, "top_k": 5, "top_p": 0.9, "rng": 3, "stop": [1, 2]}
    expected = tm.generate(learned(), ids, 8, real, **options)

    def loss(model, ids, real, options):
        result = tm.generate(model, ids, 8, real, **options)
        return model.eval()(result[0]).mean(), result

    grads, result = jax.jit(tm.grad(loss, has_aux=True))(learned(), ids, real, options)
    np.testing.assert_equal(jax.device_get(result), jax.device_get(expected))
    assert grads.head.kernel.any()


@slow
def test_memory_holds_no_copy_of_the_weights_and_no_logits_of_the_prompts():
    model = Language([nn.Scan(rotary(), 2)]).replace(head=nn.Linear(20_000, features_in=8)).init(0)
    model = model.replace(embed=nn.Embed(400_000, 8)).init(0)  # 12.8 MB
    prompts = prompts_of(model, np.ones((2, 200), int), 4)  # their logits would take 32 MB
    used = _generate.lower(model, prompts).compile().memory_analysis()
    assert used.temp_size_in_bytes < 5e6 and used.output_size_in_bytes < 1e3


def test_a_stream_donates_its_caches_and_nothing_of_the_model():
    model = learned()
    prompts = prompts_of(model, RIGHT[0], 8, RIGHT[1])
    state, progress = _compiled_start(model, prompts)
    _compiled_step(model, prompts, state, progress)
    assert state["blocks.0.attention.cached_key"].is_deleted()
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(model))


@slow
def test_prompts_of_one_token_and_one_new_token():
    rows = [[token] for token in range(11)]
    assert_greedy(learned(), tm.generate(learned(), rows, 1)[0], rows)
    assert_greedy(learned(), tm.generate(learned(), rows, 3, np.ones((11, 1), bool))[0], rows)


def test_the_manuals_split_keeps_all_that_is_not_a_cache():
    page = pathlib.Path(__file__).parents[3] / "docs" / "decoding.md"
    lines = page.read_text(encoding="utf-8").splitlines()
    model = nn.Sequential(counting(), nn.Dropout(0.5), nn.BatchNorm(8)).init(0)
    cached = model.at["**.attention"].apply(lambda layer: layer.with_cache(1, 2))
    names = {"cached": cached, "tm": tm}
    exec(next(line for line in lines if line.startswith("weights, caches =")), names)
    weights, caches = names["weights"].state_dict(), names["caches"].state_dict()
    assert weights.keys() == model.state_dict().keys() >= {"0.logits", "1.key", "2.mean"}
    assert weights.keys() | caches.keys() == cached.state_dict().keys()
