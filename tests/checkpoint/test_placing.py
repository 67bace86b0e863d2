"""Where loaded arrays go, and what the loaded model declares."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same

RULES = {"**.kernel": P(None, "data")}


@pytest.fixture(scope="module", params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    return Mesh(jax.devices(), ("data",), axis_types=(request.param,))


def assert_placed_alike(actual, expected):
    assert_same(actual, expected)
    places = [[(x.sharding, x.committed) for x in jax.tree.leaves(t)] for t in (actual, expected)]
    assert places[0] == places[1]


def test_from_meta_it_is_as_if_initialized_for_real(model, saved):
    for like in (Net(device="meta").init(1), model.to("meta"), jax.eval_shape(lambda: model)):
        loaded = tm.load(like, saved)
        assert_placed_alike(loaded, model)
        assert loaded.device == jax.local_devices()[0]


def test_where_like_is(model, other, saved):
    assert_placed_alike(tm.load(other, saved), model)
    assert_placed_alike(tm.load(other.to("cpu:2"), saved), model.to("cpu:2"))
    assert_placed_alike(tm.load(Net(device="cpu:2"), saved), model.to("cpu:2"))
    with jax.default_device(jax.devices()[3]):
        like = jax.device_put(X)
    tm.save(X, saved)
    assert_placed_alike(tm.load(like, saved), like)


def test_device_overrules_like(model, other, saved):
    for like in (other, other.to("cpu:2"), other.to("meta")):
        assert_placed_alike(tm.load(like, saved, device="cpu:1"), model.to("cpu:1"))


def test_leaves_that_the_file_lacks_move_too(model, path):
    tm.save(model.filter("head"), path)
    with pytest.warns(UserWarning, match="body.kernel"):
        loaded = tm.load(model, path, device="cpu:1", strict=False)
    assert_placed_alike(loaded, model.to("cpu:1"))


def test_a_meta_child_joins_its_parent(path):
    def build(device):
        return tm.nn.Sequential(tm.nn.Linear(4, features_in=4, device=device), device="cpu:2")

    real = build(None).init(0)
    tm.save(real, path)
    assert_placed_alike(tm.load(build("meta").init(0), path), real)


def test_born_sharded(model, other, saved, mesh):
    expected = model.shard(mesh, RULES)
    for like in (
        other.shard(mesh, RULES),
        other.to("meta").shard(mesh, RULES),
        Net(device="meta").shard(mesh, RULES).init(0),
        Net().shard(mesh, RULES),
    ):
        loaded = tm.load(like, saved)
        assert_placed_alike(loaded, expected)
        assert {shard.data.shape for shard in loaded.head.kernel.addressable_shards} == {(4, 1)}


def test_a_sharding_as_the_device(model, saved, mesh):
    sharding = NamedSharding(mesh, P("data"))
    assert_placed_alike(tm.load(Net(), saved, device=sharding), model.to(sharding))


def test_shapes_from_eval_shape_keep_their_sharding(path):
    mesh = Mesh(jax.devices(), ("data",), axis_types=(AxisType.Explicit,))
    array = jax.device_put(X, NamedSharding(mesh, P(None, "data")))
    tm.save(array, path)
    with jax.set_mesh(mesh):
        assert_placed_alike(tm.load(jax.eval_shape(lambda x: x, array), path), array)


def test_a_meta_optimizer_follows_its_sharded_model(model, path, mesh):
    def state(model):
        return {"model": model, "opt": optimizer.init(model)}

    optimizer = tm.Optimizer(optax.adam(0.1))
    expected = state(model.shard(mesh, RULES))
    tm.save(expected, path)
    assert_placed_alike(tm.load(state(model.to("meta").shard(mesh, RULES)), path), expected)


def test_a_weak_scalar_stays_weak(path):
    tm.save([jnp.asarray(3), np.int32(4)], path)
    loaded = tm.load([jnp.asarray(0), jnp.int32(0)], path)
    assert [(int(x), x.weak_type) for x in loaded] == [(3, True), (4, False)]


def test_under_a_current_mesh(model, other, path, mesh):
    trees = [{"whole": each, "split": each.shard(mesh, RULES)} for each in (model, other)]
    with jax.set_mesh(mesh):
        tm.save(trees[0], path)
        loaded = tm.load(trees[1], path)
    assert_placed_alike(loaded, trees[0])


def test_a_sharded_stack_of_keys_and_weights(path, mesh):
    model = tm.nn.Scan(Net(), 4).init(0).shard(mesh, {"**": P("data")})
    tm.save(model, path)
    assert_placed_alike(tm.load(model.to("meta"), path), model)
