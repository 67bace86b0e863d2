"""Which tokens a cached call sees, and where they are, against uncached attention in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.nn.reference import assert_close, data, randomized
from treemod.nn import MultiHeadAttention

BATCH, ROOM = 3, 10
X = data(2, 6, 8)
step = jax.jit(lambda layer, *inputs, **options: layer.apply(*inputs, **options))


def build(**options):
    usual = {"num_kv_heads": 1, "causal": True, "rotary": True, "rotary_base": 100}
    return randomized(MultiHeadAttention(8, 2, use_bias=False, **usual | options), X)


def uncached(layer, x, shown=True, bias=0.0, dtype="float32"):
    """One row in one pass, with its keys and values rounded to `dtype`."""
    kernels = {name: np.asarray(leaf, float) for name, leaf in layer.state_dict().items()}
    places = np.arange(len(x))

    def heads(name):  # a pair of features is one complex number
        y = (x @ kernels[f"{name}.kernel"]).reshape(len(x), -1, 4)
        angles = places[:, None, None] * np.array([1, 0.1]) * (layer.rotary and name != "value")
        y = (y[..., :2] + 1j * y[..., 2:]) * np.exp(1j * angles)
        y = np.concatenate([y.real, y.imag], -1)
        return y if name == "query" else y[:, 0].astype(jnp.dtype(dtype)).astype(float)

    back = places[:, None] - places
    shown = shown & (back >= 0) & (back < (layer.window or np.inf))
    weights = np.exp(np.einsum("qhd,kd->hqk", heads("query"), heads("key")) / 2 + bias) * shown
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    y = np.einsum("hqk,kd->qhd", weights, heads("value")).reshape(len(x), 8)
    return np.float32(y @ kernels["out.kernel"])


def padding_as(form, real, used):
    """The arguments that hide a call's padding, and say nothing of that of earlier calls."""
    length = real.shape[1]
    whole = np.ones((BATCH, 1, 1, ROOM + length), bool)
    whole[:, 0, 0, used : used + length] = real
    whole, causal = whole[..., :ROOM], np.tri(length, ROOM, used, dtype=bool)
    return {
        "own mask": {"mask": real[:, None, None]},
        "whole mask": {"mask": whole & causal},
        "bias": {"bias": np.where(whole, 0, -1e4).astype(np.float32)},
    }[form]


def run_session(layer, dtype, tolerance, seed):
    """Either each call spans the cache, as one pass does, or each row goes on as it would alone."""
    rng, forms = np.random.default_rng(seed), ["own mask", "whole mask", "bias"]
    always = rng.choice([None, None, "whole mask", "bias"])
    cached = layer.with_cache(BATCH, ROOM, dtype)
    xs, reals = np.zeros((BATCH, 0, 8)), np.zeros((BATCH, 0), bool)
    for _ in range(14):
        action, used = rng.choice(["add", "rewind", "reorder"], p=[0.7, 0.15, 0.15]), xs.shape[1]
        if action == "rewind":
            used = rng.integers(used + 1)
            cached = cached.replace(cache_index=int(used))
            xs, reals = xs[:, :used], reals[:, :used]
            continue
        if action == "reorder":
            order = rng.integers(BATCH, size=BATCH)
            cached = cached.map(lambda leaf, order=order: leaf[order], "**.cached_*")
            xs, reals = xs[order], reals[order]
            continue
        length = rng.choice([1, 3])
        ends = np.sort(rng.integers(-1, length + 2, (BATCH, 2)) + np.array([-1, 1]))
        real = (ends[:, :1] <= np.arange(length)) & (np.arange(length) < ends[:, 1:])
        x = rng.normal(size=(BATCH, length, 8))
        dirty = np.where(real[..., None], x, rng.choice([0, 1e6, np.nan])).astype(np.float32)
        form = always or ("own mask" if used else rng.choice(forms))
        y, after = step(cached, dirty, **padding_as(form, real, used))
        if used + length > ROOM:
            assert np.isnan(np.asarray(y)).all()
            jax.tree.map(np.testing.assert_array_equal, *(as_floats(m) for m in (after, cached)))
            continue
        cached, xs, reals = after, np.concatenate([xs, x], 1), np.concatenate([reals, real], 1)
        for row in np.flatnonzero(real.any(1)):
            tokens, kept = xs[row], reals[row]
            if always:
                expected = uncached(layer, tokens, kept, dtype=dtype)[kept]
            else:
                expected = uncached(layer, tokens[kept], dtype=dtype)
            assert_close(np.asarray(y)[row, real[row]], expected[-real[row].sum() :], tolerance)
    assert cached.cache_lengths.tolist() == reals.sum(1).tolist()


def as_floats(layer):
    return [np.asarray(leaf).astype(float) for leaf in jax.tree.leaves(layer)]


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({"window": 4}, "float32", 2e-5),
        ({}, "float16", 5e-3),
        ({"rotary": False}, "bfloat16", 2e-5),
        ({"rotary": False, "window": 3}, "float8_e4m3fn", 2e-5),
    ],
)
@pytest.mark.slow
def test_random_sessions(options, dtype, tolerance):
    layer = build(**options)
    for seed in range(16):
        run_session(layer, dtype, tolerance, seed)


@pytest.fixture(scope="module")
def layer():
    return build()


def in_chunks(layer, arguments):
    """The outputs of four calls, each with the arguments for its slice of the queries."""
    cached, outputs = layer.with_cache(2, 6), []
    for part in (slice(3), slice(3, 4), slice(4, 5), slice(5, 6)):
        y, cached = step(cached, X[:, part], **arguments(part))
        outputs.append(np.asarray(y))
    return np.concatenate(outputs, 1)


BACK = np.arange(6)[:, None] - np.arange(6)
REAL = np.array([1, 1, 0, 0, 1, 1], bool)


@pytest.mark.parametrize(
    "shown",
    [BACK > 0, BACK % 2 == 0, BACK % 2 == 1, (BACK >= 0) & REAL, (BACK > 0) & REAL],
    ids=["strict", "dilated", "strict and dilated", "causal and real", "strict and real"],
)
def test_a_pattern_for_the_whole_cache_gives_what_one_pass_gives(layer, shown):
    expected = np.stack([uncached(layer, row, shown) for row in X])
    assert_close(in_chunks(layer, lambda part: {"mask": shown[None, None, part]}), expected)
    bias = np.where(shown, 0, -np.inf)[None, None]
    assert_close(in_chunks(layer, lambda part: {"bias": bias[:, :, part]}), expected)


def test_a_strictly_causal_mask_does_not_uncover_padding(layer):
    real = np.arange(6) != 0

    def arguments(part):
        return {"mask": ((BACK > 0) & (real | bool(part.start)))[None, None, part]}

    assert_close(in_chunks(layer, arguments)[0], uncached(layer, X[0], (BACK > 0) & real))


def test_a_strict_query_sees_a_last_token_only_if_the_same_pattern_hid_it(layer):
    strict, real = (BACK > 0)[None, None], (np.arange(6) != 2)[None, None, None]
    _, cached = step(layer.with_cache(2, 6), X[:, :3], mask=real)
    y, _ = step(cached, X[:, 3:4], mask=strict[:, :, 3:4])
    assert_close(y[0, 0], uncached(layer, X[0], (strict & real)[0, 0])[3])

    _, cached = step(layer.with_cache(2, 6), X[:, :3], mask=strict[:, :, :3])
    y, _ = step(cached, X[:, 3:4], bias=np.where(strict, 0, -np.inf)[:, :, 3:4])
    assert_close(y[0, 0], uncached(layer, X[0, [0, 1, 3]], BACK[:3, :3] > 0)[2])


def test_the_first_call_has_the_positions_of_one_pass(layer):
    real = np.arange(6) != 0
    _, cached = step(layer.with_cache(2, 6), X[:, :3], mask=real[None, None, None, :3])
    y, _ = step(cached, X[:, 3:4], positions=np.array([3]))
    assert_close(y[0, 0], uncached(layer, X[0], real)[3])


def test_a_relative_bias_does_not_uncover_the_padding_that_ended_a_call(layer):
    slope = -0.3 * BACK

    def arguments(part):
        is_padding = ~REAL & (np.arange(6) >= (part.start or 0))
        return {"bias": np.where(is_padding, -1e9, slope)[None, None, part]}

    assert_close(in_chunks(layer, arguments)[0, REAL], uncached(layer, X[0], REAL, slope)[REAL])


@pytest.mark.slow
def test_a_key_that_overflows_is_not_passed_over():
    layer = MultiHeadAttention(1, 1, causal=True, features_in=1).init(0)
    layer = layer.merge({"query.kernel": np.float32([[-1e-6]]), "key.kernel": np.float32([[1e5]])})
    y, _ = layer.with_cache(1, 2, dtype="float16").apply(np.float32([[[0.1], [1]]]))
    assert np.isnan(y).ravel().tolist() == [False, True]


@pytest.mark.parametrize(
    ("low", "count"),
    [
        (np.float32(-9499), 6),
        (np.float32(-1e4 + 40), 4),  # with T5's bias added
        (np.float32(jnp.bfloat16(-1e4)), 4),
        (jnp.bfloat16(-1e4), 4),
        (np.int32(-10_000), 4),
    ],
)
def test_a_bias_near_minus_ten_thousand_makes_padding(layer, low, count):
    bias = (~REAL * low).astype(low.dtype)[None, None, None]
    assert step(layer.with_cache(2, 6), X, bias=bias)[1].cache_lengths.tolist() == [count] * 2


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mask", (3, 3)), ("mask", (1, 2, 1, 3)), ("mask", (2, 1, 1, 1)), ("bias", (2, 1, 1, 3))],
)
def test_all_but_a_mask_of_padding_must_cover_the_cache(layer, name, shape):
    given = {name: np.ones(shape, bool if name == "mask" else float)}
    with pytest.raises(ValueError, match=rf"`{name}` must cover all.*jnp.arange\(6\)"):
        step(layer.with_cache(2, 6), X[:, :3], **given)


def test_the_bias_of_one_token_is_refused_and_the_advice_works(layer):
    cached, outputs = layer.with_cache(2, 6), []
    with pytest.raises(ValueError, match=r"the queries `cache_index \+ jnp.arange\(1\)`"):
        step(cached, X[:, :1], bias=np.zeros((1, 2, 1, 1)))
    for token in np.split(X, 6, axis=1):
        back = (int(cached.cache_index) + np.arange(1))[:, None] - np.arange(6)
        y, cached = step(cached, token, bias=np.cos(back)[None, None])
        outputs.append(np.asarray(y)[0, 0])
    assert_close(np.stack(outputs), uncached(layer, X[0], bias=np.cos(BACK)))


def test_a_call_with_no_tokens_changes_nothing(layer):
    _, cached = step(layer.with_cache(2, 6), X[:, :3], mask=np.ones((1, 1, 3, 6), bool))
    assert_close(step(cached, X[:, :0], mask=np.ones((2, 1, 1, 0), bool))[1], cached, 0)


def test_a_token_that_overflows_the_cache_reaches_just_the_queries_that_see_it(layer):
    x = X * np.where(np.arange(6) == 4, 1e4, 1)[:, None].astype(np.float32)
    y = np.asarray(step(layer.with_cache(2, 6, "float8_e4m3fn"), x)[0])
    assert_close(y[0, :4], uncached(layer, X[0, :4], dtype="float8_e4m3fn"))
    assert np.isnan(y[:, 4:]).all()
