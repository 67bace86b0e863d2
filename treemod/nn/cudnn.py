"""Give attention to cuDNN's fused kernel in the form that it takes.

Arrays have the axes `(batch, length, heads, depth)`; masks and biases have
`(batch, heads, queries, keys)`, any of which may be 1.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from treemod.nn.masks import both
from treemod.placement.explicit import axis_names, explicit_spec


def fused_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    causal: bool,
    scale: float | None,
) -> jax.Array:
    """On `Explicit` axes each device runs the kernel on its part, as JAX types its result whole."""
    kernel = functools.partial(_on_one_device, causal=causal, scale=scale)
    batch, _, heads, _ = explicit_spec(query)
    if not any(any(explicit_spec(x)) for x in (query, key, mask, bias) if x is not None):
        return kernel(query, key, value, mask, bias)
    mesh = next(
        jax.typeof(x).sharding.mesh
        for x in (query, key, mask, bias)
        if x is not None and any(explicit_spec(x))
    )

    def for_pairs(x: jax.Array | None) -> PartitionSpec | None:
        if x is None:
            return None
        return PartitionSpec(batch if x.shape[0] > 1 else None, heads if x.shape[1] > 1 else None)

    part = PartitionSpec(batch, None, heads)
    specs = (part, part, part, for_pairs(mask), for_pairs(bias))
    arrays = jax.tree.map(
        lambda x, spec: jax.sharding.reshard(x, NamedSharding(mesh, spec)),
        (query, key, value, mask, bias),
        specs,
    )
    # With the check, JAX would not add up the gradients of a bias that the parts share.
    return jax.shard_map(
        kernel,
        mesh=mesh,
        in_specs=specs,
        out_specs=part,
        axis_names={*axis_names(batch), *axis_names(heads)},
        check_vma=False,
    )(*arrays)


def _on_one_device(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    causal: bool,
    scale: float | None,
) -> jax.Array:
    length, pairs = query.shape[1], (query.shape[1], key.shape[1])
    if mask is not None:  # the kernel hides a key by adding to its logit, which would keep a NaN
        key = jnp.where(mask.any((1, 2))[..., None, None], key, 0)
    if pairs[1] % 2 and not causal:  # the key that is added below must be hidden
        mask = both(mask, jnp.ones((1, 1, 1, 1), bool))
    # A mask or bias needs its last two axes in full, and the backward pass needs even lengths.
    mask, bias = (
        x if x is None else _to_even(jnp.broadcast_to(x, (*x.shape[:2], *pairs)), 2, 3)
        for x in (mask, bias)
    )
    query, key, value = (_to_even(x, 1) for x in (query, key, value))
    if bias is not None:
        # JAX hides a key by adding -2**15 or -2**41 to its bias, which must stay well above that.
        lowest = -(2.0**14) if query.dtype == jnp.float16 else -(2.0**40)
        bias = jnp.maximum(bias, lowest).astype(query.dtype)
    y = jax.nn.dot_product_attention(
        query, key, value, bias, mask, scale=scale, is_causal=causal, implementation="cudnn"
    )
    return y[:, :length]


def _to_even(x: jax.Array, *axes: int) -> jax.Array:
    """`x`, with zeros after each of these axes whose length is odd."""
    widths = [(0, size % 2 if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x
