"""Orbax takes modules as they are."""

import importlib

import jax
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same

# Orbax itself uses names that the newest JAX deprecates, some as it is imported.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")


@pytest.fixture
def ocp():
    return importlib.import_module("orbax.checkpoint")


@pytest.fixture
def restored(ocp, tmp_path):
    def through_orbax(tree, like):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "step", tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "step", like)

    return through_orbax


def test_a_model_and_its_optimizer(model, other, restored):
    optimizer = tm.Optimizer(optax.adam(0.1))
    model, opt = optimizer.init(model).update(model.parameters(), model)
    state = {"model": model, "opt": opt}
    loaded = restored(state, {"model": other, "opt": optimizer.init(other)})
    assert_same(loaded, state)
    assert_same(loaded["model"].apply(X), model.apply(X))


class Stack(tm.Module):
    def __init__(self):
        self.layers = [tm.nn.Linear(4, features_in=4, use_bias=False), jax.nn.relu]
        self.heads = {"z": Net(), "a": Net()}


def test_containers_and_filtered_leaves(restored):
    model = Stack().init(0).parameters()
    assert_same(restored(model, Stack().init(1).parameters()), model)


def test_sharded_one_way_and_restored_another(model, other, ocp, restored):
    mesh = Mesh(jax.devices(), ("data",))
    rows, columns = {"**.kernel": P("data")}, {"**.kernel": P(None, "data")}
    like = jax.tree.map(ocp.utils.to_shape_dtype_struct, other.shard(mesh, columns))
    loaded = restored(model.shard(mesh, rows), like)
    assert_same(loaded, model.shard(mesh, columns))
    assert {shard.data.shape for shard in loaded.head.kernel.addressable_shards} == {(4, 1)}
