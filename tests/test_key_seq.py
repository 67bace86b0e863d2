"""`KeySeq` on shards."""

import jax
import numpy as np
import pytest

import treemod as tm


def by_shard(f):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")))


class Jitter(tm.Module):
    def __post_init__(self):
        self.keys = tm.KeySeq()

    def __call__(self, x):
        return x + jax.random.normal(self.keys(), x.shape)


X = np.zeros((4, 8), np.float32)


@pytest.mark.parametrize("sharded", [by_shard, lambda f: jax.pmap(f, "data")])
def test_shards_must_be_told_their_keys(sharded):
    model, key = tm.nn.Remat(Jitter()).init(0, X), jax.random.key(1)

    def count(rng):
        return len(np.unique(sharded(lambda x: model.apply(x, rng=rng())[0])(X), axis=0))

    with pytest.raises(RuntimeError, match=r"'module\.keys'.*axis_index\(\('data',\)\)"):
        count(lambda: None)
    assert count(lambda: jax.random.fold_in(key, jax.lax.axis_index(("data",)))) == 4
    assert count(lambda: key) == 1


def test_init_on_shards_needs_no_rng():
    assert jax.pmap(lambda x: Jitter().init(0, x))(X).keys.key.shape == (4,)
