"""One of the two processes of test_sharded.py: the example, and then all else that hosts do.

Starting the pair costs more than any check, so they all run here. The first argument is a folder
that both share, and the rest are the example's.
"""

import functools
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.experimental import multihost_utils

import treemod as tm
from examples import sharded
from treemod import nn
from treemod.placement import transfers as hosts
from treemod.placement.devices import device_name

X = np.linspace(-1, 1, 8 * 32, dtype=np.float32).reshape(8, 32)
RECIPE = nn.Sequential(nn.Linear(32, features_in=32), nn.Dropout(0.5))


class Block(sharded.Block):
    """The example's, with statistics that are those of all hosts' rows."""

    def __post_init__(self):
        super().__post_init__()
        self.mlp_norm = nn.BatchNorm()


def data(leaf):
    is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(leaf) if is_key else leaf


def assert_parts_match(model, whole):
    """Each part that this host holds is that part of a model on one device."""
    for leaf, expected in zip(jax.tree.leaves(model), jax.tree.leaves(whole), strict=True):
        assert leaf.dtype == expected.dtype and leaf.addressable_shards
        for shard in data(leaf).addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(data(expected))[shard.index])


def part(array):
    return array.addressable_shards[0].data.shape


class Checks:
    def __init__(self, folder, trained):
        self.folder, self.trained, self.host = folder, trained, jax.process_index()
        self.mesh = jax.make_mesh((4,), ("data",))
        self.rows = NamedSharding(self.mesh, P("data"))
        self.whole = RECIPE.init(0)
        self.split = RECIPE.shard(self.mesh).init(0)
        self.replicated = self.split.shard(self.mesh, {})

    def check_init_and_shard_in_either_order(self):
        with mock.patch.object(multihost_utils, "assert_equal", side_effect=AssertionError):
            later = [model.shard(self.mesh) for model in (self.whole, self.whole.to("cpu:1"))]
        for model in (self.split, *later):
            assert_parts_match(model, self.whole)
            assert part(model[0].kernel) == (8, 32)
            assert model[1].key.sharding == NamedSharding(self.mesh, P())
        weak = tm.safe_to(jnp.asarray(2.0), self.rows)
        assert weak.weak_type and weak == 2

    @mock.patch.object(multihost_utils, "process_allgather", None)  # fail, rather than wait
    @mock.patch.object(hosts, "_exchange", None)
    def check_what_one_host_can_do_alone(self):
        if self.host == 0:
            return
        tm.save(self.replicated, path := self.folder / "alone")
        assert_parts_match(pickle.loads(pickle.dumps(self.replicated)), self.whole)
        assert_parts_match(self.replicated.to("cpu"), self.whole)
        assert_parts_match(tm.load(self.split, path, device="cpu"), self.whole)
        local = RECIPE.shard(jax.sharding.Mesh(jax.local_devices(), ("data",)))
        assert_parts_match(local.init(0), self.whole)
        assert_parts_match(tm.load(local, path), self.whole)
        shared = nn.Sequential(RECIPE[0]).shard(self.mesh)
        assert shared.to("meta").init(1)[0].kernel.sharding == self.split[0].kernel.sharding
        assert "1,056" in str(shared.tabulate(X))
        assert jax.eval_shape(shared.init, 1)[0].kernel.shape == (32, 32)
        assert_parts_match(self.split.init(1), self.whole)

    def check_different_seeds_are_refused(self):
        message = r"seed of host 1 differs from that of host 0.*kernel'.*the same seed"
        for recipe in (RECIPE[0], nn.Scan(RECIPE[0], 2)):
            split = recipe.shard(self.mesh)
            with pytest.raises(ValueError, match=message), jax.set_mesh(self.mesh):
                split.init(self.host)
            assert_parts_match(split.init([3, jax.random.key(3)][self.host]), recipe.init(3))
        split = RECIPE[0].shard(self.mesh)
        key = tm.safe_to(jax.random.key(3), NamedSharding(self.mesh, P()))
        assert_parts_match(split.init(key), RECIPE[0].init(3))
        gap = jax.jit(lambda key, eager: abs(split.init(key).kernel - eager.kernel).max())
        assert gap(key, split.init(key)) < 1e-6
        like = nn.Dropout(0.5).to("meta").init(self.host).shard(self.mesh)
        with pytest.raises(ValueError, match=r"seed of host 1 differs.*'key'"):
            tm.load(like, {})

    def check_different_checkpoints_are_refused(self):
        """The difference is in one row, which only one host holds."""
        message = r"checkpoint of host 1 differs from that of host 0.*the same checkpoint"
        path = self.folder / f"own{self.host}"
        tm.save(self.whole.map(lambda k: k.at[-1, -1].add(self.host), "0.kernel"), path)
        for like, device in [
            (self.split, None),
            (RECIPE.shard(self.mesh), None),
            (RECIPE, self.rows),
        ]:
            with pytest.raises(ValueError, match=message):
                tm.load(like, path, device=device)
        stack, bias = nn.Scan(RECIPE[0], 2).shard(self.mesh), np.full(32, self.host, np.float32)
        for entries in ({"1.bias": bias}, {"block.bias": np.zeros((2, 32 + self.host))}):
            with pytest.raises(ValueError, match=message):
                tm.load(stack, entries)
        # Each host may have entries of its own, for leaves that it does not share.
        tm.save({"shared": self.whole, "own": bias}, path, metadata={"host": str(self.host)})
        loaded = tm.load({"shared": self.split, "own": jnp.zeros(32)}, path)
        assert_parts_match(loaded, {"shared": self.whole, "own": bias})

    def check_hosts_that_differ_are_refused(self):
        with pytest.raises(ValueError, match=r"'1\.key'.*different values.*same seed"):
            RECIPE.shard(self.mesh).init(self.host)
        odd = self.whole.merge({"0.bias": np.full(32, self.host, np.float32)})
        with pytest.raises(ValueError, match=r"'0\.bias'.*different values.*same seed"):
            odd.shard(self.mesh)
        own = np.split(X, 2)[self.host]
        with pytest.raises(ValueError, match="make_array_from_process_local_data"):
            tm.safe_to(own, self.rows)
        assert_parts_match(jax.make_array_from_process_local_data(self.rows, own), X)

    def check_a_split_model_is_refused_until_it_is_gathered(self):
        path = self.folder / f"trained{self.host}"
        uses = {
            "save": functools.partial(tm.save, path=path),
            "pickle": pickle.dumps,
            "move": lambda model: model.to("cpu"),
        }
        for verb, use in uses.items():
            with pytest.raises(ValueError, match=rf"{verb} '0\.embedding'.*split.*tm\.safe_to"):
                use(self.trained)
        model = tm.safe_to(self.trained, jax.NamedSharding(self.mesh, jax.P()))
        _, pickled, moved = (use(model) for use in uses.values())
        assert moved.device == jax.local_devices()[0]
        for copy in (self.trained, pickle.loads(pickled), tm.load(self.trained, path)):
            assert_parts_match(copy, moved)

    def check_a_split_stack_takes_some_copies_once_it_is_gathered(self):
        stack, path = nn.Sequential(layers=nn.Scan(RECIPE[0], 2)), self.folder / f"scan{self.host}"
        kernels = np.zeros((2, 32, 32), np.float32)
        tm.save({"layers.block.kernel": kernels, "layers.block.bias": kernels[:, 0]}, path)
        model = tm.load(stack.shard(self.mesh), path)
        kernels[1] = np.eye(32)
        tm.save({"layers.1.kernel": kernels[1]}, path)
        with pytest.raises(ValueError, match=r"some copies of 'layers\.block\.kernel'.*safe_to"):
            tm.load(model, path, strict=False)
        with pytest.warns(UserWarning, match="loaded in part"):
            model = tm.load(tm.safe_to(model, NamedSharding(self.mesh, P())), path, strict=False)
        assert_parts_match(model.layers.block.kernel, kernels)

    def check_orbax_saves_a_split_model(self):
        with warnings.catch_warnings(action="ignore"):
            import orbax.checkpoint as ocp

            with ocp.StandardCheckpointer() as checkpointer:
                checkpointer.save(self.folder / "orbax", self.split)
                checkpointer.wait_until_finished()
                other = RECIPE.shard(self.mesh).init(1)
                assert_parts_match(checkpointer.restore(self.folder / "orbax", other), self.whole)

    def check_a_model_split_within_each_host_is_whole_on_each(self):
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        model = self.split.shard(mesh, {"0.kernel": P(None, "model")})
        assert part(model[0].kernel) == (32, 16)
        assert_parts_match(model.to("cpu"), self.whole)
        assert_parts_match(pickle.loads(pickle.dumps(model)), self.whole)
        tm.save(model, path := self.folder / f"halves{self.host}")
        loaded = tm.load(RECIPE.shard(self.mesh).to("meta").init(0), path)
        assert_parts_match(loaded, self.whole)
        assert part(loaded[0].kernel) == (8, 32)

    def check_moves_between_as_many_devices(self):
        here = jax.sharding.Mesh(jax.local_devices(), ("data",))
        one_of_each = jax.sharding.Mesh(jax.devices()[::2], ("data",))
        assert_parts_match(self.whole.shard(here).shard(one_of_each), self.whole)
        assert_parts_match(self.whole.shard(one_of_each, {}).shard(here), self.whole)
        first = self.replicated.to(jax.devices()[0])
        assert first.device == jax.devices()[0]
        if self.host == 0:
            assert_parts_match(first, self.whole)

    def check_a_model_of_one_host_is_saved_by_that_host(self):
        model = self.whole.to(jax.devices()[0])
        if self.host == 1:
            with pytest.raises(ValueError, match=r"'0\.kernel'.*only on other hosts"):
                tm.save(model, self.folder / "first")
        else:
            tm.save(model, self.folder / "first")
            assert_parts_match(tm.load(RECIPE, self.folder / "first"), self.whole)

    def check_pickles_open_on_the_other_host(self):
        here = jax.sharding.Mesh(jax.local_devices(), ("data",))
        local = self.whole.shard(here)
        models = [self.whole.to("cpu:1"), local, self.whole.to(local.device), self.replicated]
        (self.folder / f"local{self.host}").write_bytes(pickle.dumps(models[0]))
        (self.folder / f"all{self.host}").write_bytes(pickle.dumps([*models, local.to("meta")]))
        multihost_utils.sync_global_devices("written")
        *opened, meta = pickle.loads((self.folder / f"all{1 - self.host}").read_bytes())
        for theirs, ours in zip(opened, models, strict=True):
            assert_parts_match(theirs, self.whole)
            assert theirs.device == ours.device and tm.diff(theirs, ours) == []
        assert meta[0].kernel.sharding == local[0].kernel.sharding

    def check_copies_have_their_own_buffers_and_keys(self):
        jax.tree.map(lambda leaf: leaf.delete(), self.split.copy())
        assert_parts_match(self.split, self.whole)
        twins = nn.Sequential(self.whole[1], self.whole[1].copy())
        assert_parts_match(twins.shard(self.mesh).init(0), twins.init(0))

    def check_reseeding(self):
        after, expected = (model[1].apply(X[0], rng=1)[1] for model in (self.split, self.whole))
        assert_parts_match(after, expected)
        assert after.key.sharding == self.split[1].key.sharding

    def check_summaries(self):
        names = [f"cpu:{index} of host {host}" for host in range(2) for index in range(2)]
        local = [name.removesuffix(f" of host {self.host}") for name in names]
        assert list(map(device_name, jax.devices())) == local
        assert "mesh(data=4" in repr(self.split)
        assert f"each of {names[0]} to {names[-1]}" in str(self.split.tabulate())


if __name__ == "__main__":
    try:
        sharded.Block = Block
        checks = Checks(Path(sys.argv.pop(1)), sharded.main())
        warnings.simplefilter("error")
        for name in vars(Checks):
            if name.startswith("check_"):
                getattr(checks, name)()
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # a clean exit would wait for the other host, which is waiting for this one
