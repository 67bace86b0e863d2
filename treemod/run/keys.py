"""Random keys, made from a seed and a path.

A `Seed` derives a key by folding in the hash of a name that holds a path, so adding a layer changes
no other layer's key. Those names fix users' weights, and must never change. A weight's name is its
path. Other names have `..` in them, which no path has.

A `KeySource` in the scope serves `tm.next_key()`. `init`, `apply(rng=...)` and `tm.rng_key` each
put one there.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import JAX_OPTIONS, is_legacy_key, is_typed_key
from treemod.core.paths import relative
from treemod.core.tracing import trace_state
from treemod.core.wording import brief
from treemod.run.scope import current_scope, describe, scope_with

Words = tuple[int, int]  # the two 32-bit halves of a key

_MASK = 0xFFFFFFFF
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


KeyLike: TypeAlias = "int | np.integer[Any] | jax.Array | np.ndarray[Any, Any]"


def as_key(key: Any) -> jax.Array:
    """One typed key, from an integer seed, a typed key or a legacy key."""
    if isinstance(key, np.ndarray) and key.shape == ():
        key = key[()]
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        bits = 64 if JAX_OPTIONS.jax_enable_x64 else 32
        if not -(2 ** (bits - 1)) <= key < 2 ** max(32, bits - 1):
            raise ValueError(
                f"The seed {key} does not fit in {bits} bits, so JAX would treat it as another "
                f"seed. Use a smaller one, such as `seed % 2**{bits - 1}`."
            )
        is_threefry = JAX_OPTIONS.jax_default_prng_impl == "threefry2x32"
        if is_threefry and not JAX_OPTIONS.jax_random_seed_offset and 0 <= key < 2**32:
            with jax.core.eval_context():
                return key_of((0, int(key)))  # spares the compilation of jax.random.key
        return jax.random.key(int(key))
    batch = ""
    if isinstance(key, jax.Array | np.ndarray):
        typed = is_typed_key(key)
        if key.shape == () and typed:
            return key  # pyright: ignore[reportReturnType]
        if key.shape == () and np.issubdtype(key.dtype, np.integer):
            return jax.random.key(key)
        if key.ndim == 1 and is_legacy_key(key):
            return jax.random.wrap_key_data(jnp.asarray(key))
        if typed or key.ndim > 1:
            batch = " For a batch of keys, use `jax.vmap`."
    raise TypeError(
        "Expected an integer seed or one JAX key (`jax.random.key(0)` or `PRNGKey(0)`), "
        f"not {brief(key)}.{batch}"
    )


class Seed:
    """A key from which others are derived by name."""

    def __init__(self, key: Any) -> None:
        self._key = as_key(key)
        self._words = words_of(self._key)
        self.is_on_host = self._words is not None  # else it is traced, or of another generator

    def words(self, name: str) -> Words:
        """The key for `name`, worked out on the host."""
        assert self._words is not None
        first, second = _digest(name)
        return fold_in(fold_in(self._words, first), second)

    def key(self, name: str) -> jax.Array:
        if self.is_on_host:
            return key_of(self.words(name))
        first, second = map(np.uint32, _digest(name))
        return jax.random.fold_in(jax.random.fold_in(self._key, first), second)


def _digest(name: str) -> tuple[int, int]:
    # 64 bits: with 32, two of 10,000 paths would share a key in one model out of a hundred.
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")


class KeySource:
    """Hands out a sequence of keys to each path beneath `root`, within one trace."""

    def __init__(self, seed: Seed, purpose: str, root: str = "", reseeds: bool = False) -> None:
        self.root, self.reseeds = root, reseeds
        self.trace = trace_state()
        self._seed, self._purpose = seed, purpose
        self._counters: dict[str, Iterator[int]] = {}
        self._drawn: dict[str, int] = {}  # where each has got to, which a counter cannot say

    def next(self, path: str) -> jax.Array:
        # This counts in one atomic step, since threads may share the source.
        number = self._drawn[path] = next(self._counters.setdefault(path, itertools.count(1)))
        name = relative(path, self.root) if f"{path}.".startswith(f"{self.root}.") else path
        return self._seed.key(f"{name}..{self._purpose}.{number}")

    def forked(self) -> "KeySource":
        """A source of the keys that this one would give next, which leaves this one as it is."""
        source = KeySource(self._seed, self._purpose, self.root, self.reseeds)
        source.trace = self.trace
        source._counters = {path: itertools.count(n + 1) for path, n in self._drawn.items()}
        return source


def rng_key(key: KeyLike) -> contextlib.AbstractContextManager[None]:
    """A context in which `tm.next_key()` draws its keys from `key`.

    Examples:
        The same seed gives the same keys.

        >>> with tm.rng_key(0):
        ...     first = tm.next_key()
        >>> with tm.rng_key(0):
        ...     bool(tm.next_key() == first)
        True
    """
    return _drawing_from(Seed(key))


@contextlib.contextmanager
def _drawing_from(seed: Seed) -> Iterator[None]:
    with scope_with(keys=KeySource(seed, "call")):
        yield


def next_key() -> jax.Array:
    """A fresh key, inside `init`, `apply(rng=...)` or `with tm.rng_key(key)`.

    It depends on the seed, the calling module's path and how many keys that module has taken.

    Raises:
        RuntimeError: Elsewhere, and inside a JAX transform entered since.

    Examples:
        >>> class TwoKeys(tm.Module):
        ...     def __call__(self):
        ...         return tm.next_key(), tm.next_key()
        >>> (first, second), _ = TwoKeys().apply(rng=0)
        >>> bool(first == second)
        False
    """
    if (key := key_if_any()) is not None:
        return key
    call, keys, *_ = current_scope()
    caller = f"{describe(call.module, call.path)} called" if call else "Something called"
    if keys is None:
        raise RuntimeError(
            f"{caller} `tm.next_key()`, but no seed was given. Call it inside `init`, "
            "`model.apply(x, rng=key)` or `with tm.rng_key(key):`, or keep a `tm.KeySeq`."
        )
    raise RuntimeError(
        f"{caller} `tm.next_key()` inside a transform (jit, vmap, scan, ...) entered after the "
        "seed was given, so every step or row would get the same key. Use `tm.scan`, `tm.vmap` or "
        "`tm.through`. Or take a key outside, split it, and pass it in: `module.apply(x, rng=key)` "
        "or `with tm.rng_key(key):`."
    )


def key_if_any() -> jax.Array | None:
    """What `next_key` gives, or None where it would raise."""
    call, keys, *_ = current_scope()
    if keys is None or keys.trace != trace_state():
        return None
    return keys.next(call.path if call else "")


def threefry(key: Any, a: Any, b: Any, mask: Any = _MASK) -> tuple[Any, Any]:
    """JAX's default generator, Threefry-2x32, on ints or, given a uint32 `mask`, on uint32 arrays.

    It is written out so that keys can be derived without compiling, and so that the sampler's use
    of it fuses into one kernel.
    """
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
    return threefry(key, 0, data)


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
    """The typed key with these halves."""
    data = jax.device_put(np.array(words, np.uint32))
    return jax.random.wrap_key_data(data, impl="threefry2x32")
