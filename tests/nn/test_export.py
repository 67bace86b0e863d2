"""`jax.export`, with a symbolic batch and length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_attention import with_caches
from tests.nn.test_decoding import Translator, modern
from treemod import nn

BATCH, LENGTH, ROOM = export.symbolic_shape("batch, length, room")


def shape(*sizes, dtype=np.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def exported(f, *shapes):
    """As another program would get it."""
    return jax.jit(export.deserialize(export.export(jax.jit(f))(*shapes).serialize()).call)


class Cell(tm.Module):
    def __post_init__(self):
        self.dense = nn.Linear(8)

    def __call__(self, x):
        def one(self, carry, x):
            return (jnp.tanh(self.dense(carry + x)),) * 2

        return tm.scan(self, x[:, 0], x.swapaxes(0, 1), call_method=one)[1].swapaxes(0, 1)


class Mapped(tm.Module):
    def __post_init__(self):
        self.inner = nn.Sequential(nn.Linear(8), nn.Dropout(0.5))

    def __call__(self, x):
        return tm.vmap(self.inner)(x)


LAYERS = {
    "dense": lambda: nn.Sequential(nn.MLP([4, 8]), nn.LoRA(nn.Linear(8), 2), nn.Dropout(0.5)),
    "norms": lambda: nn.Sequential(nn.BatchNorm(), nn.LayerNorm(), nn.RMSNorm(), nn.GroupNorm(2)),
    "convolutions": lambda: nn.Sequential(
        nn.Conv(4, (3,), strides=2), nn.ConvTranspose(4, (3,), strides=2),
        nn.Conv(4, (3,), padding="CAUSAL"),
    ),
    "pools": lambda: nn.Sequential(
        nn.MaxPool((2,), padding="SAME"), nn.AvgPool((2,), padding="SAME")
    ),
    "recurrent": lambda: nn.Sequential(nn.GRU(4), nn.LSTM(4, reverse=True)),
    "attention": lambda: nn.Sequential(modern(), nn.MultiHeadAttention(8, 2, dropout_rate=0.5)),
    "wrappers": lambda: nn.Stack(nn.Scan(nn.Remat(nn.WeightNorm(nn.Linear(8))), 2), 3),
    "transforms": lambda: nn.Sequential(Cell(), Mapped()),
}  # fmt: skip


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow
def test_one_program_serves_every_batch_and_length(name):
    x = data(3, 5, 8)
    model = randomized(LAYERS[name](), x)

    def train_and_predict(x):
        y, trained = model.apply(x)
        return y, trained.eval()(x)

    served = exported(train_and_predict, shape(BATCH, LENGTH, 8))
    assert_close(served(x), jax.jit(train_and_predict)(x))


@pytest.mark.slow
def test_a_padded_batch_is_decoded_by_two_exported_programs():
    ids, real = np.int32([[3, 1, 4, 1], [0, 0, 5, 9]]), np.array([[1] * 4, [0, 0, 1, 1]], bool)
    embed = nn.Embed(10, 8).init(0)
    model = randomized(nn.Scan(modern(), 2), data(2, 4, 8))

    def prefill(ids, real):
        batch, length = ids.shape
        y, after = with_caches(model, batch, length + 2).apply(embed(ids), mask=real[:, None, None])
        return y[:, -1], after.caches().state_dict()

    def decode(ids, caches):
        batch, room = caches["block.cached_key"].shape[1:3]
        y, after = with_caches(model, batch, room).merge(caches).apply(embed(ids))
        return y[:, -1], after.caches().state_dict()

    caches = jax.eval_shape(lambda: with_caches(model, BATCH, ROOM).caches().state_dict())
    prefill = exported(
        prefill, shape(BATCH, LENGTH, dtype="int32"), shape(BATCH, LENGTH, dtype=bool)
    )
    decode = exported(decode, shape(BATCH, LENGTH, dtype="int32"), caches)
    for rows, start in ((slice(2), 0), (slice(1, 2), 1)):
        _, caches = prefill(ids[rows, start:], real[rows, start:])
        y, caches = decode(ids[rows, :2] + 2, caches)
        assert_close(y[-1], model(embed(np.int32([5, 9, 2, 2])))[-1])
    assert np.isnan(decode(ids[1:, :1], caches)[0]).all()  # the cache is full


@pytest.mark.slow
def test_a_context_of_any_length():
    x, context = data(2, 3, 8), data(2, 4, 6)
    model = randomized(Translator(), x, context)

    def twice(x, context):
        cached = model.replace(cross=model.cross.with_cache(*context.shape[:2], cross=True))
        return cached.apply(x, context)[1](x)

    served = exported(twice, shape(BATCH, LENGTH, 8), shape(BATCH, ROOM, 6))
    assert_close(served(x, context), model(x, context))


def test_a_meta_model_gives_the_shapes_of_its_caches():
    model = with_caches(nn.Scan(modern(), 2, device="meta").init(0, data(1, 1, 8)), BATCH, ROOM)
    assert model.block.cached_key.shape == (2, BATCH, ROOM, 1, 4)
