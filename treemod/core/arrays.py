"""Tell what sort of array a leaf is."""

from typing import Any, TypeAlias

import jax.core
import jax.numpy as jnp
import numpy as np

DType: TypeAlias = np.dtype[np.generic]

ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)

# `isinstance(x, jax.Array)` is slow, so code that runs at every call looks a type up here first.
ARRAY_TYPES: set[type] = set()  # those that `is_array` has passed
JAX_ARRAY_TYPES: set[type] = set()  # those that `jnp.asarray` has given: arrays and tracers
CONCRETE_TYPES = frozenset(jax.Array.__subclasses__())

# Read an option as an attribute of this. `jax.config.values` would read them all, which is slow.
JAX_OPTIONS: Any = jax.config


def is_array(value: object) -> bool:
    """Whether a value is one of `ARRAYS`."""
    if type(value) in ARRAY_TYPES:
        return True
    if hasattr(type(value), "_schema") or not isinstance(value, ARRAYS):
        return False
    ARRAY_TYPES.add(type(value))
    return True


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_donated(value: Any) -> bool:
    """Whether a value is an array whose buffer was donated or deleted."""
    return type(value) in CONCRETE_TYPES and value.is_deleted()


def is_typed_key(leaf: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key)


def is_legacy_key(leaf: Any) -> bool:
    """Whether a leaf has the form of one `PRNGKey`, or of a stack of them."""
    # Only this generator's keys are one word. Under any other, that is more likely a counter.
    has_short_keys = JAX_OPTIONS.jax_default_prng_impl == "philox2x32"
    widths = [(1,), (2,), (4,)] if has_short_keys else [(2,), (4,)]
    return jnp.result_type(leaf) == np.uint32 and jnp.shape(leaf)[-1:] in widths


def leaf_shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]


def can_hold(old: DType, new: DType) -> bool:
    """Whether a cast from the dtype `new` to `old` keeps the sort of number, or widens it."""
    ladder = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    ranks = [[jnp.issubdtype(dtype, rung) for rung in ladder] for dtype in (old, new)]
    return old == new or (all(map(any, ranks)) and ranks[0].index(True) >= ranks[1].index(True))


def strongly_typed(value: Any) -> Any:
    """A number or an array, without a weak type: that would change in a step, which recompiles."""
    if isinstance(value, jax.Array) and not getattr(value, "weak_type", False):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return value
    return jnp.asarray(value, jnp.result_type(value))
