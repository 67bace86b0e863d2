"""A stand-in for cuDNN's attention, which JAX cannot trace on a machine without cuDNN.

It reads, saves and returns arrays of the same shapes as JAX's kernels, and has the products of
attention, for their FLOPs. Its values mean nothing. Each pass is one `jit` in a named scope, by
which a plan knows it for one kernel.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

FORWARD, BACKWARD = "treemod_cudnn", "treemod_cudnn_gradient"
BACKWARD_WITH_BIAS = "treemod_cudnn_bias_gradient"  # its workspace may be as large as the scores
KERNELS = FORWARD, BACKWARD, BACKWARD_WITH_BIAS
# Earlier versions ask the kernel for the gradient of a mask too, as they add it to the bias.
_MASK_HAS_GRADIENT = jax.__version_info__ < (0, 12, 2)


def stand_in(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    **_: Any,
) -> jax.Array:
    """Takes the arguments of `jax.nn.dot_product_attention`. JAX adds a mask to the bias."""
    dense = bias
    if mask is not None:
        hidden = jnp.where(mask, 0, -1).astype(query.dtype)
        dense = hidden if bias is None else bias + hidden
    # With its heads third, as the others have them, it is split over a mesh as they are.
    dense = None if dense is None else dense.swapaxes(1, 2)
    has_bias = bias is not None or (mask is not None and _MASK_HAS_GRADIENT)
    return _attention(has_bias, query, key, value, dense)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(has_bias: bool, *operands: Any) -> jax.Array:
    return _with_saved(has_bias, *operands)[0]


def _with_saved(_: bool, *operands: Any) -> tuple[jax.Array, Any]:
    with jax.named_scope(FORWARD):
        output, sums = _forward(*operands)
    return output, (*operands, output, sums)


def _gradients(has_bias: bool, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    with jax.named_scope(BACKWARD_WITH_BIAS if has_bias else BACKWARD):
        *grads, for_bias = _backward(cotangent, *saved)
    return *grads, for_bias if has_bias else None


_attention.defvjp(_with_saved, _gradients)


@jax.jit
def _forward(query: Any, key: Any, value: Any, bias: Any) -> tuple[jax.Array, jax.Array]:
    """The output, and one float32 for each query and head: the log of the softmax's sum."""
    output = _mixed(_scores(query, key, bias), value)
    return output, output.astype(jnp.float32).sum(-1, keepdims=True)


@jax.jit
def _backward(
    cotangent: Any, query: Any, key: Any, value: Any, bias: Any, output: Any, sums: Any
) -> tuple[Any, ...]:
    scores = _scores(cotangent * output * sums.astype(output.dtype), value, bias)

    def for_keys(x: jax.Array) -> jax.Array:
        each = jnp.einsum("bqhk,bqhd->bkhd", scores, x)
        return each.reshape(*key.shape[:3], -1, key.shape[3]).sum(3)

    for_bias = None if bias is None else bias * scores.sum()
    return _mixed(scores, key), for_keys(query), for_keys(cotangent), for_bias


def _scores(query: jax.Array, key: jax.Array, bias: jax.Array | None) -> jax.Array:
    key = jnp.repeat(key, query.shape[2] // key.shape[2], 2)
    scores = jnp.einsum("bqhd,bkhd->bqhk", query, key)
    return scores if bias is None else scores + bias


def _mixed(scores: jax.Array, value: jax.Array) -> jax.Array:
    value = jnp.repeat(value, scores.shape[2] // value.shape[2], 2)
    return jnp.einsum("bqhk,bkhd->bqhd", scores, value)
