"""`KeySeq`: a stream of random keys kept as state."""

import jax

from treemod.core.kinds import Rng
from treemod.module import Module
from treemod.run.keys import next_key


class KeySeq(Module):
    """Gives a fresh key at each call, inside `apply`.

    `init` seeds it from its path, and `apply(rng=...)` reseeds it.
    """

    key: jax.Array = Rng.node(init=False)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self) -> jax.Array:
        self.key, fresh = jax.random.split(self.key)
        return fresh
