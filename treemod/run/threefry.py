"""JAX's default generator, written out so that it runs on the host and fuses into one kernel."""

from typing import Any

import jax
import jax.core
import numpy as np

Words = tuple[int, int]  # the two 32-bit halves of a key

_MASK = 0xFFFFFFFF
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def block(key: Any, a: Any, b: Any, mask: Any = _MASK) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds, on ints, or on uint32 arrays given a uint32 `mask`."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = (a + key[0]) & mask, (b + key[1]) & mask
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = (a + b) & mask
            b = ((b << rotation | b >> 32 - rotation) & mask) ^ a
        a = (a + schedule[group % 3]) & mask
        b = (b + schedule[(group + 1) % 3] + group) & mask
    return a, b


def fold_in(key: Words, data: int) -> Words:
    """What `jax.random.fold_in` gives, for the few keys that are not worth a compilation."""
    return block(key, 0, data)


def words_of(key: Any) -> Words | None:
    """The halves of a concrete Threefry key, typed or legacy; None for any other key."""
    if isinstance(key, jax.core.Tracer) or not isinstance(key, jax.Array):
        return None
    with jax.core.eval_context():
        if str(jax.random.key_impl(key)) != "threefry2x32":
            return None
        data = np.asarray(jax.random.key_data(key))
    return (int(data[0]), int(data[1])) if data.shape == (2,) else None


def key_of(words: Words) -> jax.Array:
    data = jax.device_put(np.array(words, np.uint32))
    return jax.random.wrap_key_data(data, impl="threefry2x32")
