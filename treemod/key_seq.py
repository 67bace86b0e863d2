"""`KeySeq`: a stream of random keys kept as state."""

import jax

from treemod.core.kinds import Rng
from treemod.core.tracing import trace_state
from treemod.module import Module
from treemod.run.keys import next_key
from treemod.run.runs import is_dry_run
from treemod.run.scope import current_scope, describe


class KeySeq(Module):
    """Gives a fresh key at each call, inside `apply`.

    `init` seeds it from its path, and `apply(rng=...)` reseeds it. It has no input that could tell
    rows or shards apart, so under `jax.vmap` give each row its own `rng`. Under `jax.shard_map` and
    `jax.pmap` it raises without one. Under `tm.vmap` each row gets a key of its own.

    It draws in `eval()` mode and when frozen too, so check `self.training` if the noise is only for
    training.

    Examples:
        The copy that `apply` returns gives the next key. The original gives the same one again.

        >>> keys = tm.KeySeq().init(0)
        >>> first, advanced = keys.apply()
        >>> bool((advanced.apply()[0] == first).all()), bool((keys.apply()[0] == first).all())
        (False, True)

        Under `jax.vmap`, give each row its own `rng`.

        >>> seeds = jax.random.split(jax.random.key(1), 2)
        >>> rows = jax.vmap(lambda seed: keys.apply(rng=seed)[0])(seeds)
        >>> bool(rows[0] == rows[1])
        False
    """

    _init_adds_layers = False

    key: jax.Array = Rng.node(init=False)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self) -> jax.Array:
        axes = jax.sharding.get_abstract_mesh().manual_axes
        if axes and not is_seeded() and not is_dry_run(self):
            names = repr(axes) if all(isinstance(axis, str) for axis in axes) else "axis_name"
            raise RuntimeError(
                f"{describe(self)} is under `shard_map` or `pmap`, where shards that share its key "
                "would draw the same numbers. Say which key each gets: `model.apply(x, "
                f"rng=jax.random.fold_in(key, jax.lax.axis_index({names})))`, or `rng=key` for the "
                "same numbers."
            )
        self.key, fresh = jax.random.split(self.key)
        return fresh


def is_seeded() -> bool:
    """Whether `apply(rng=...)` chose the keys, and the user has entered no JAX transform since.

    Such a transform may map the keys' users, or reuse its trace in a call that has no seed.
    """
    keys = current_scope().keys
    return keys is not None and keys.reseeds and keys.trace == trace_state()
