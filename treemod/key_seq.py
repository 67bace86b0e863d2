"""`KeySeq`: a stream of random keys kept as state."""

import jax

from treemod.core.kinds import Rng
from treemod.module import Module
from treemod.run.keys import next_key


class KeySeq(Module):
    """Gives a fresh key at each call, inside `apply`.

    `init` seeds it from its path, and `apply(rng=...)` reseeds it.

    Examples:
        The copy that `apply` returns gives the next key. The original gives the same one again.

        >>> keys = tm.KeySeq().init(0)
        >>> first, advanced = keys.apply()
        >>> bool((advanced.apply()[0] == first).all()), bool((keys.apply()[0] == first).all())
        (False, True)
    """

    key: jax.Array = Rng.node(init=False)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self) -> jax.Array:
        self.key, fresh = jax.random.split(self.key)
        return fresh
