"""On `Explicit` axes JAX checks shardings as it traces, so tracing shows that a layer fits."""

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod import nn
from treemod.placement.explicit import product_sharding

MESH = jax.make_mesh((2, 2), ("data", "model"))
IMAGES, SEQUENCES = (8, 4, 4, 32), (8, 4, 32)


def split(shape, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(MESH, P(*spec)))


def columns(rank):
    """Rules that split the last axis of every parameter of this rank."""
    return {lambda field: field.value.ndim == rank: P(*[None] * (rank - 1), "model")}


@pytest.mark.parametrize(
    ("x", "kernel", "expected"),
    [
        (("data", None), (None, "model"), P("data", "model")),
        (("data", "model"), ("model", None), P("data", None)),
        (("data", None), (None, "data"), P("data", None)),
        ((), (None, ("data", "model")), P(None, ("data", "model"))),
    ],
)
def test_a_product_keeps_the_split_of_the_batch_then_of_the_features(x, kernel, expected):
    assert product_sharding(split((8, 8), *x), split((8, 8), *kernel), 1).spec == expected


CASES = {
    "pools": (IMAGES, 4, lambda: [nn.Conv(32, (3, 3)), nn.GroupNorm(4), nn.MaxPool((2, 2))]),
    "flatten": (IMAGES, 4, lambda: [nn.Conv(32, (3, 3), padding="REFLECT"), nn.Flatten()]),
    "transpose": (IMAGES, 4, lambda: [nn.ConvTranspose(32, (2, 2), 2, padding="CIRCULAR")]),
    "grouped": (SEQUENCES, 2, lambda: [nn.MultiHeadAttention(32, 4, num_kv_heads=2, rotary=True)]),
    "one key head": (SEQUENCES, 2, lambda: [nn.MultiHeadAttention(32, 4, num_kv_heads=1)]),
    "dropping": (SEQUENCES, 2, lambda: [nn.Remat(nn.MultiHeadAttention(32, 4, dropout_rate=0.5))]),
    "scan": (SEQUENCES, 3, lambda: [nn.Scan(nn.Linear(32), 2)]),
    "recurrent": (SEQUENCES, 2, lambda: [nn.LoRA(nn.Linear(32), 4), nn.LSTM(32), nn.GRU(32)]),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_split_like_the_weights(case):
    shape, rank, layers = CASES[case]
    x = split(shape, "data")
    model = nn.Sequential(*layers(), device="meta").shard(MESH, columns(rank)).init(0, x)

    def gradients(model, x):
        grads = tm.grad(lambda model: model.copy().apply(x)[0].sum())(model)
        specs = [
            {path: jax.typeof(leaf).sharding.spec for path, leaf in tree.state_dict().items()}
            for tree in (grads, model.parameters())
        ]
        assert specs[0] == specs[1]
        assert any("model" in spec for spec in specs[0].values())

    jax.jit(gradients).trace(model, x)
