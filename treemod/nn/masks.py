"""Work out which keys each query of an attention layer sees, and keep the others out.

A mask or a bias has the axes `(*batch, heads, queries, keys)`, any of which may be 1.
"""

from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import ArrayInput, as_array
from treemod.nn.compiling import compiled
from treemod.run.scope import describe


def checked_pairwise(
    layer: Module, name: str, given: ArrayInput | None, full: tuple[int, ...], own_keys: int
) -> jax.Array | None:
    """A mask or a bias, with every axis of `full`. It may cover just the call's own keys."""
    if given is None:
        return None
    array = as_array(layer, given)
    if (array.dtype == bool) != (name == "mask"):
        raise TypeError(
            f"{describe(layer)} got {brief(array)} for `{name}`. `mask` takes booleans, True "
            "where a query may see a key (`mask.astype(bool)`), and `bias` takes numbers to "
            "add to the logits."
        )
    if array.shape[-1] == own_keys:
        full = (*full[:-1], own_keys)
    # With as many examples as queries, this shape could be a row of padding for each example.
    ambiguous = array.shape == (*full[:-3], full[-1]) and array.shape[0] != 1
    if array.shape == full[-2:] and not ambiguous:
        return jax.lax.broadcast_to_rank(array, len(full))
    sizes = zip(array.shape, full, strict=False)
    if array.ndim != len(full) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{describe(layer)} expected a {name} with the axes (*batch, heads, queries, keys), "
            f"of shape {full} or with 1 for any of those, but got {array.shape}. For padding, "
            f"write `{name}[..., None, None, :]`; for one that all examples share, "
            f"`{name}[{', '.join(['None'] * (len(full) - 2))}]`."
        )
    return array


def both(one: jax.Array | None, other: jax.Array | None) -> Any:
    """The mask that shows what both show. None shows everything."""
    return other if one is None else one if other is None else one & other


def shown_by(bias: jax.Array | None, above: float = -1e38) -> jax.Array | None:
    """The mask that shows a key whose bias is above a bound, and above the lowest float.

    The usual bound takes in the lowest bfloat16 and float32, also after a cast to a wider dtype.
    """
    if bias is None or not jnp.issubdtype(bias.dtype, jnp.floating):
        return None
    return ~(bias <= max(float(jnp.finfo(bias.dtype).min), above))  # a NaN stays in sight


def earlier_keys(length: int, window: int | None = None) -> jax.Array:
    """The causal mask, for one batch axis."""
    is_near = None if window is None else ~jnp.tri(length, k=-window, dtype=bool)
    return both(jnp.tri(length, dtype=bool), is_near)[None, None]


@compiled
def within_window(
    mask: jax.Array | None, queries: jax.Array, keys: jax.Array, *, window: int, rank: int
) -> jax.Array:
    """The mask, less the keys whose positions are `window` or more from their queries'."""
    queries, keys = (jax.lax.broadcast_to_rank(x, rank - 2).astype(int) for x in (queries, keys))
    return both(mask, abs(queries[..., None, :, None] - keys[..., None, None, :]) < window)


@compiled
def with_finite_padding(x: jax.Array, mask: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """An input with 0 for each NaN or infinity in a token that no query sees.

    The gradient of a kernel would otherwise multiply them by 0, which gives NaN.
    """
    if (shown := both(mask, shown_by(bias))) is None:
        return x
    return jnp.where(shown.any((-3, -2))[..., None] | jnp.isfinite(x), x, 0)


@compiled
def with_finite_values(key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Move each NaN or infinity from a value to its key, so that only queries that see it get NaN.

    A hidden key's logit is replaced, but a hidden value is only multiplied by 0.
    """
    finite = jnp.isfinite(value)
    return jnp.where(finite, key, jnp.nan), jnp.where(finite, value, 0)
