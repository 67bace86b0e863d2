"""What `generate` and `stream` refuse. A stream raises when it is called."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.tools.generating.models import (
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

both = pytest.mark.parametrize("run", [tm.generate, tm.stream])
slow = pytest.mark.slow
STARTS = [[0], [3]]
THREE = {"ids": [[1, 2, 3], [1, 2, 3]]}


@both
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (THREE | {"mask": [[1, 1, 0], [0, 0, 0]]}, ValueError, "Row 1: The prompt is all padding"),
        (THREE | {"mask": [[1, 0, 1], [1, 1, 1]]}, ValueError, "Row 0: .* between real tokens"),
        ({"mask": [[1], [2]]}, ValueError, "Row 1: .* other than 0 and 1"),
        ({"mask": [[0.0], [-1e9]]}, TypeError, "`mask` takes booleans"),
        ({"mask": [True, True]}, ValueError, r"shape of `ids`, \(2, 1\)"),
        ({"ids": [1, 2]}, ValueError, r"ids\[None\]"),
        ({"ids": [[]]}, ValueError, "at least one token"),
        ({"ids": [[1, 2], [3]]}, ValueError, "Pad the prompts"),
        ({"ids": [[0.5]]}, TypeError, "`ids` takes integers"),
        ({"ids": "Paris is"}, TypeError, "`ids` takes integers"),
        ({"max_new_tokens": 0}, ValueError, "at least 1, not 0"),
        ({"max_new_tokens": 2.0}, TypeError, "Python integer"),
        ({"temperature": 0.7}, ValueError, "needs `rng`"),
        *[
            ({"temperature": t, "rng": 0}, ValueError, f"finite and at least 0, not {t}")
            for t in (-1, np.nan, np.inf)
        ],
        ({"temperature": [1, 2], "rng": 0}, TypeError, "one number for all the rows"),
        *[({"top_p": p}, ValueError, f"at most 1, not {p}") for p in (0, -0.1, 1.01, np.nan)],
        ({"top_k": 0}, ValueError, "at least 1, not 0. None keeps"),
        ({"top_k": 0.9}, TypeError, "`top_k` takes one integer"),
        ({"stop": "."}, TypeError, "ids of single tokens"),
        ({"stop": None}, TypeError, "ids of single tokens"),
        ({"stop": [[1, 2], 3]}, TypeError, "ids of single tokens"),
        ({"stop": [-1]}, ValueError, "negative id"),
        ({"stop": [2, 8]}, ValueError, "no logit for"),
        ({"call_method": "decode"}, AttributeError, "no method 'decode'"),
        ({"call_method": lambda m, x: m(x)[:, -1]}, ValueError, r"gave float32\[2, 8\]"),
        ({"call_method": lambda m, x: (m(x), 0)}, ValueError, "call_method=lambda"),
        ({"call_method": lambda m, x: x[..., None]}, ValueError, "floating logits"),
    ],
)
def test_bad_arguments(run, options, error, words):
    with pytest.raises(error, match=words):
        run(counting(), **{"ids": STARTS, "max_new_tokens": 5} | options)


@both
def test_models_that_cannot_generate(run):
    with pytest.raises(TypeError, match="Expected a module"):
        run(counting().__call__, STARTS, 5)
    with pytest.raises(RuntimeError, match="init"):
        run(Language([Block()]), STARTS, 5)
    with pytest.raises(ValueError, match="meta device"):
        run(learned().to("meta"), STARTS, 5)
    with pytest.raises(ValueError, match=r"no cache to add.*causal=True"):
        run(Language([Block(causal=False)]).init(0), STARTS, 5)


@pytest.mark.parametrize("temperature", [0, 0.01])
@pytest.mark.parametrize("change", [((5, 2), np.nan), ((5, 2), np.inf), (5, -np.inf)])
def test_bad_logits_raise_only_in_a_live_row(change, temperature):
    model, options = counting(change), {"temperature": temperature, "rng": 0}
    with pytest.raises(ValueError, match=r"Row 1: The model gave NaN, \+inf or no finite logit"):
        tm.generate(model, STARTS, 5, **options)
    steps = tm.stream(model, STARTS, 5, **options)
    assert [next(steps).tolist(), next(steps).tolist()] == [[1, 4], [2, 5]]
    with pytest.raises(ValueError, match="Row 1: The model gave NaN"):
        next(steps)
    tokens, _ = tm.generate(model, STARTS, 5, stop=5, **options)
    assert tokens.tolist() == [[1, 2, 3, 4, 5], [4, 5, 5, 5, 5]]


@slow
def test_under_jit_a_bad_row_is_all_minus_one():
    @jax.jit
    def run(model, mask, top_p):
        return tm.generate(model, [[0], [3], [0]], 3, mask, top_p=top_p)

    model, mask = counting((5, np.nan)), np.bool([[1], [1], [0]])
    tokens, lengths = run(model, mask, 0.5)
    assert (tokens.tolist(), lengths.tolist()) == ([[1, 2, 3], [-1] * 3, [-1] * 3], [3, -1, -1])
    assert run(model, mask, 2.0)[1].tolist() == [-1] * 3
    with pytest.raises(TypeError, match=r"use `tm\.generate`"):
        jax.jit(lambda: next(tm.stream(model, STARTS, 3)))()


@slow
def test_running_out_of_positions():
    with pytest.raises(ValueError, match=r"Row 0: .* a table of positions has room"):
        tm.generate(learned(), LEFT[0], 10, LEFT[1])


class Twice(Language):
    def __call__(self, ids):
        return self.decode(ids)

    def decode(self, ids):
        return self.head(self.blocks[0](self.blocks[0](self.embed(ids))))


@both
@pytest.mark.parametrize(
    ("method", "length", "count"),
    [
        ("__call__", 2, 5),
        pytest.param("decode", 2, 5, marks=slow),
        pytest.param("decode", 5, 2, marks=slow),
        pytest.param("decode", 1, 1, marks=slow),
    ],
)
def test_a_layer_that_runs_twice(run, method, length, count):
    with pytest.raises(ValueError, match=r"(?s)'blocks\.0\.attention' ran twice.*Tied"):
        run(Twice([Block()]).init(0), np.ones((2, length), int), count, call_method=method)


@pytest.mark.parametrize(
    "layer",
    [
        attention(causal=False),
        nn.GRU(8),
        pytest.param(nn.Remat(nn.LSTM(8)), marks=slow),
        pytest.param(nn.Scan(nn.Conv(8, (3,)), 2), marks=slow),
        nn.AvgPool((2,), padding=[(1, 0)]),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_that_would_forget_earlier_tokens(layer):
    model = nn.Sequential(nn.Embed(8, 8), attention(), layer).init(0, np.ones((2, 3), int))
    with pytest.raises(ValueError, match=r"at '2.*' mixes the tokens of a sequence"):
        tm.generate(model, STARTS, 5)


@slow
def test_layers_that_forget_nothing():
    class Recurrent(tm.Module):
        carry: jax.Array = tm.Cache.node(default_factory=lambda: jnp.zeros((4, 8)))

        def __post_init__(self):
            self.gru, self.style = nn.GRU(8), attention(causal=False)

        def __call__(self, x):
            y = self.gru(x, self.carry)
            if self.applying:
                self.carry = y[:, -1]
            return x + 4 * y + self.style(x, jnp.ones((4, 1, 8)))

    rows = [[1, 2], [3, 4], [5, 6], [7, 0]]
    model = nn.Sequential(nn.Embed(8, 8), Block(), nn.Conv(8, (1,)), Recurrent())
    model = model.init(0, np.array(rows))
    assert_greedy(model, tm.generate(model, rows, 5)[0], rows)


@slow
@both
def test_a_model_that_drops_the_mask_or_has_its_own(run):
    with pytest.raises(ValueError, match=r"Row 1: .* did not pass `mask` on"):
        run(learned(), LEFT[0], 3, LEFT[1], call_method=lambda model, ids, real: model(ids))
    with pytest.raises(ValueError, match=r"Row 1: .* last token is padding"):
        run(learned(), RIGHT[0], 3, call_method=lambda model, ids: model(ids, ids != 7))


@slow
@both
def test_a_cache_with_tokens_in_it(run):
    empty = learned().eval().at["**.attention"].apply(lambda layer: layer.with_cache(1, 2))
    result = list(run(empty, LEFT[0], 8, LEFT[1]))
    assert_greedy(learned(), result[0] if run is tm.generate else np.stack(result, 1))
    _, used = empty.apply(np.ones((1, 1), int))
    with pytest.raises(ValueError, match="already has tokens in its cache"):
        run(used, LEFT[0], 8, LEFT[1])


class Alibi(Block):
    def __call__(self, x, mask=None):
        layer = self.attention
        queries = keys = jnp.arange(x.shape[1])
        if layer.cache_index is not None:
            queries, keys = queries + layer.cache_index, jnp.arange(layer.cached_key.shape[1])
        return x + 2 * layer(x, mask=mask, bias=(keys[None] - queries[:, None])[None, None] / 2)


@slow
def test_a_relative_bias_needs_padding_on_the_left():
    model = Language([Alibi()]).init(0)
    with pytest.raises(ValueError, match=r"Row 1: .* Pad on the left"):
        tm.generate(model, RIGHT[0], 8, RIGHT[1])
    assert_greedy(model, tm.generate(model, LEFT[0], 8, LEFT[1])[0])


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [{0}, {0, 1}])
def test_a_dropped_update_of_a_cache(dropped):
    step = jax.jit(lambda layer, x: layer.apply(x))

    def call(model, ids):
        x = model[0](ids)
        for index, layer in enumerate([model[1], model[2]]):
            x = step(layer, x)[0] if index in dropped else layer(x)
        return x

    layers = (nn.MultiHeadAttention(8, 2, causal=True, features_in=8) for _ in range(2))
    with pytest.raises(ValueError, match="cache stayed empty"):
        tm.generate(nn.Sequential(nn.Embed(8, 8), *layers).init(0), [[1, 2]], 3, call_method=call)
