"""`Explicit` axes, where JAX checks shardings as it traces."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, data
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


def put(x, *spec):
    return jax.device_put(x, NamedSharding(MESH, P(*spec)))


def test_an_eager_gradient_asks_for_the_mesh():
    x, layer = data(2, 4), nn.Linear(2, features_in=4).init(0)
    layer, grad = layer.shard(MESH, {"kernel": P(None, "model")}), tm.grad(lambda m: m(x).sum())
    with pytest.raises(ValueError, match=r"its gradient, needs.*`with jax.set_mesh\(mesh\):`"):
        grad(layer)
    with jax.set_mesh(MESH):
        assert_close(grad(layer).kernel, np.tile(x.sum(0)[:, None], 2))


def test_weights_on_no_mesh_are_told_to_join_a_split_batch():
    x, layer = data(2, 4), nn.Linear(2, features_in=4).init(0)
    grad = jax.jit(tm.grad(lambda layer, x: layer(x).sum()))
    with pytest.raises(ValueError, match=r"(?s)its gradient.*`model.shard\(mesh\)`"):
        grad(layer, put(x, "data"))
    assert_close(grad(layer.shard(MESH), put(x, "data")).kernel, np.tile(x.sum(0)[:, None], 2))


def test_an_optimizer_asks_for_the_mesh():
    """Its state is made from the type of a split weight, which names no devices."""

    def init(params):
        return jnp.zeros((4, 2), out_sharding=jax.typeof(params["kernel"]).sharding)

    tx = optax.GradientTransformation(init, lambda grads, _, params: (grads, init(params)))
    layer = nn.Linear(2, features_in=4).init(0).shard(MESH, {"kernel": P("model")})
    with pytest.raises(ValueError, match=r"of 'kernel' needs.*`with jax.set_mesh\(mesh\):`"):
        tm.Optimizer(tx).init(layer)
    with jax.set_mesh(MESH):
        new, _ = tm.Optimizer(tx).init(layer).update(layer, layer)
    assert_close(new.kernel, 2 * np.asarray(layer.kernel))


def test_a_transformation_that_jax_cannot_split_works_on_auto_axes():
    tx = optax.stateless_with_tree_map(lambda grad, _: grad.T @ grad)
    layer = nn.Linear(4, features_in=4, use_bias=False).init(0)

    def step(mesh):
        model = layer.shard(mesh, {"kernel": P("model")})
        return jax.jit(tm.Optimizer(tx).init(model).update)(model, model)[0].kernel

    with pytest.raises(ValueError, match=r"(?s)of 'kernel' cannot.*Mesh\(mesh.devices, mesh.axis_"):
        step(MESH)
    kernel = np.asarray(layer.kernel)
    auto = jax.sharding.Mesh(MESH.devices, MESH.axis_names)
    assert_close(step(auto), kernel + kernel.T @ kernel)


def test_a_meta_stack_keeps_the_split_of_its_members():
    layer = nn.Linear(4, features_in=4, device="meta").shard(MESH, {"kernel": P("model")}).init(0)
    parts = MESH.shape["model"]
    for stack in (nn.Scan(layer, 3), nn.Scan.from_list([layer] * 3)):
        assert stack.block.kernel.sharding.spec == P(None, "model", None)
        assert tm.plan(stack, np.ones((2, 4), "float32")).weights == 3 * (16 / parts + 4) * 4


@pytest.mark.parametrize("mesh", [MESH, jax.sharding.Mesh(MESH.devices, MESH.axis_names)])
def test_a_members_own_rule_does_not_reach_the_stacks_axis(mesh):
    layer = nn.Linear(4, features_in=4).shard(mesh, {"kernel": P("model")}).init(0)

    @jax.jit
    def step(stack):
        return tm.Optimizer(optax.sgd(0.1, 0.9)).init(stack).update(stack.copy(), stack)

    for block in (layer, nn.Sequential(layer).init(0)):
        repeated = nn.Scan(block, 4)
        for stack in (repeated, nn.Scan.from_list([block, *list(repeated)[1:]])):
            kernels = [x for x in jax.tree.leaves(step(stack)) if x.ndim == 3]
            assert [x.sharding.shard_shape(x.shape) for x in kernels] == [
                (4, 4 // mesh.shape["model"], 4)
            ] * 2


def test_a_members_own_sharding_leaves_its_keys_whole():
    mesh = jax.sharding.Mesh(MESH.devices, MESH.axis_names)
    block = nn.Sequential(nn.Linear(4, features_in=4), nn.Dropout(0.5)).init(0)
    stack = nn.Scan(block.to(jax.NamedSharding(mesh, P("model"))), 3).init(0)
    _, stack = jax.jit(lambda stack: stack.apply(np.ones((2, 4), "float32")))(stack)
    assert stack.block[1].key.sharding.is_fully_replicated


@pytest.mark.slow
def test_split_copies_of_a_spectral_norm_are_merged():
    stack = nn.Stack(nn.SpectralNorm(nn.Linear(2, features_in=3)), 2).init(0)
    kernels = np.asarray(stack.module.layer.kernel)
    stack = stack.shard(MESH, {"**.kernel": P("model")})
    merged = jax.jit(lambda stack: stack.module.merged().kernel)(stack)
    assert_close(merged, kernels / np.linalg.norm(kernels, 2, (1, 2), keepdims=True))
    assert merged.sharding.spec[0] == "model"
