"""Positions that a model makes itself are right, or refused."""

import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.tools.generating.models import LEFT, RIGHT, Block, assert_greedy, attention
from treemod import nn

slow = pytest.mark.slow
refused = pytest.raises(ValueError, match=r"Row \d: .* starts again in each call, or counts pad")
WHOLE, SINGLE = ([[3, 1, 4], [5, 9, 2]], None), ([[3], [5], [9]], None)


class Rotary(tm.Module):
    def __init__(self):
        self.attention = attention(rotary=True)

    def __call__(self, x, mask, positions=None):
        return x + 2 * self.attention(x, mask=mask, positions=positions)


class GoingOn(Rotary):
    def __call__(self, x, mask, positions):
        cached = self.attention.cache_lengths
        return super().__call__(x, mask, positions + (0 if cached is None else cached[:, None]))


class Counting(tm.Module):
    """It counts positions from `start`, by slots or by real tokens, and uses them in one way."""

    use: str
    start: str | None = None
    skips_padding: bool = False

    def __post_init__(self):
        self.embed, self.table = nn.Embed(11, 8), nn.Embed(12, 8)
        self.blocks, self.head = nn.Scan(Rotary(), 1), nn.Linear(11, features_in=8)

    def __call__(self, ids, real=None):
        x, positions = 3 * self.embed(ids), jnp.arange(ids.shape[1])[None]
        if real is not None and self.skips_padding:
            positions = real.cumsum(-1) - real
        layer = self.blocks.block.attention
        if self.start and layer.cache_index is not None:
            positions += getattr(layer, self.start).reshape(-1, 1)
        mask, positions = real if real is None else real[:, None, None], positions + 0 * ids
        if self.use == "rotary":
            return self.head(self.blocks(x, mask, positions=positions))
        waves = jnp.sin(positions[..., None] / jnp.arange(1, 9)[None, None])
        x += 3 * self.table(positions) if self.use == "table" else waves
        return self.head(self.blocks(x, mask))


@pytest.mark.parametrize("run", [tm.generate, pytest.param(tm.stream, marks=slow)])
def test_positions_that_start_again(run):
    class Restarting(tm.Module):
        def __init__(self):
            self.embed, self.block = nn.Embed(11, 8), Block()

        def __call__(self, ids):
            return self.block(self.embed(ids) + self.embed.embedding[None, : ids.shape[1]] / 10)

    with refused:
        run(Restarting().init(0), SINGLE[0], 2)


@slow
@pytest.mark.parametrize(
    ("model", "prompts"),
    [
        (Counting("table"), WHOLE),
        (Counting("waves"), SINGLE),
        (nn.Remat(Counting("table")), WHOLE),
        (Counting("rotary"), WHOLE),
        (Counting("table", "cache_index"), LEFT),
        (Counting("table", "cache_lengths"), LEFT),
        (Counting("rotary", "cache_index"), RIGHT),
    ],
)
def test_wrong_positions(model, prompts):
    with refused:
        tm.generate(model.init(0), prompts[0], 8, prompts[1])


@slow
@pytest.mark.parametrize(
    ("model", "prompts"),
    [
        (Counting("waves", "cache_index"), SINGLE),
        (Counting("rotary", None, True).replace(blocks=nn.Scan(GoingOn(), 2)), LEFT),
        (Counting("table", "cache_lengths"), RIGHT),
        (Counting("table", "cache_lengths", True), LEFT),  # as the error advises
        (Counting("rotary", "cache_index"), LEFT),
    ],
)
def test_right_positions(model, prompts):
    model, (ids, real) = model.init(0), prompts
    rows = (
        ids
        if real is None
        else [np.extract(*each).tolist() for each in zip(real, ids, strict=True)]
    )
    assert_greedy(model, tm.generate(model, ids, 8, real)[0], rows)


@slow
def test_a_window_that_leaves_out_the_cache_is_refused_for_one_token_too():
    def windowed(model, ids):
        length = ids.shape[1]
        band = np.tri(length, dtype=bool) & ~np.tri(length, k=-2, dtype=bool)
        return model.head(model.blocks(model.embed(ids), band[None, None]))

    with pytest.raises(ValueError, match="this `mask` must cover all of them"):
        tm.generate(Counting("table").init(0), SINGLE[0], 8, call_method=windowed)


@slow
def test_rounding_is_not_taken_for_a_wrong_position():
    class Noisy(Counting):
        def __call__(self, ids):  # as if a step were rounded in another way than a pass
            x = self.embed(ids)
            return self.blocks(
                x.astype("bfloat16").astype(x.dtype) if ids.shape[1] > 1 else x, None
            )

    assert tm.generate(Noisy("table").init(0), WHOLE[0], 2)[1].tolist() == [2, 2]
