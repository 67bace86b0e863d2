"""Check the settings of `MultiHeadAttention`, and the inputs of its calls."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import is_tracer
from treemod.core.wording import brief
from treemod.nn.checks import ArrayInput, as_array
from treemod.run.scope import describe

T = TypeVar("T")


def checked_frequencies(layer: Any, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    if not is_tracer(given) and np.shape(given) == (layer.head_dim // 2,):
        array = np.asarray(given)
        if jnp.issubdtype(array.dtype, jnp.number) and np.isfinite(array).all():
            return tuple(map(float, array))
    raise ValueError(
        f"MultiHeadAttention needs {layer.head_dim // 2} finite numbers for "
        f"`rotary_frequencies`, one for each pair of a head's features, not {brief(given)}. "
        "They are a setting, so compute them with NumPy."
    )


def check_settings(layer: Any) -> None:
    if layer.implementation not in (None, "xla", "cudnn"):
        raise ValueError(
            f"MultiHeadAttention has no `implementation` {brief(layer.implementation)}. Use "
            "'cudnn' for flash attention on an NVIDIA GPU, or leave it out."
        )
    if layer.qkv_features % layer.num_heads:
        raise ValueError(
            f"MultiHeadAttention cannot split {layer.qkv_features} features into "
            f"{layer.num_heads} heads. The width comes first, then `num_heads`, which must "
            "divide it (or `qkv_features`, if given)."
        )
    if layer.num_heads % layer.num_kv_heads:
        raise ValueError(
            f"MultiHeadAttention cannot share {layer.num_kv_heads} key heads among "
            f"{layer.num_heads} query heads. `num_kv_heads` must divide `num_heads`."
        )
    if layer.rotary and layer.head_dim % 2:
        raise ValueError(
            "MultiHeadAttention rotates features in pairs, so `rotary` needs heads of even "
            f"width, not {layer.head_dim}. Change `num_heads` or `qkv_features`."
        )


def check_cross(layer: Any) -> None:
    if layer.causal or layer._has_positions:
        raise ValueError(
            "`cross=True` is for cross-attention, but this MultiHeadAttention is causal, is "
            "rotary or has a window. Leave out `cross`, or give it only to cross-attention."
        )


def checked_norm(name: str, norm: T) -> T:
    if isinstance(norm, type) or not (norm is None or callable(norm)):
        raise TypeError(
            f"MultiHeadAttention needs a module for `{name}`, such as `tm.nn.RMSNorm()`, not "
            f"{brief(norm)}."
        )
    return norm


def checked_inputs(
    layer: Any, inputs_q: ArrayInput, inputs_k: ArrayInput | None, inputs_v: ArrayInput | None
) -> list[jax.Array]:
    """The inputs of the queries, keys and values. One that is left out is the one before it."""
    if inputs_k is None and inputs_v is not None:
        raise TypeError(
            f"{describe(layer)} got `inputs_v` without `inputs_k`. For cross-attention, call "
            "`attention(x, context)`."
        )
    if inputs_k is None and layer.cross and layer.cached_key is None:
        raise TypeError(
            f"{describe(layer)} is cross-attention, so it needs a context: `attention(x, "
            "context)`. To pass that only in the first call, use `with_cache`."
        )
    if inputs_k is not None and as_array(layer, inputs_k).dtype == bool:
        raise TypeError(
            f"{describe(layer)} got booleans for `inputs_k`. Pass a mask by name: `mask=...`."
        )
    inputs_k = inputs_q if inputs_k is None else inputs_k
    inputs_v = inputs_k if inputs_v is None else inputs_v
    arrays = {id(x): as_array(layer, x, min_rank=2) for x in (inputs_q, inputs_k, inputs_v)}
    q, k, v = (arrays[id(x)] for x in (inputs_q, inputs_k, inputs_v))  # shared inputs stay shared
    if q.shape[:-2] != k.shape[:-2] or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"{describe(layer)} needs the same batch axes in all its inputs, and as many values "
            f"as keys, but got the shapes {q.shape}, {k.shape} and {v.shape}."
        )
    if (layer.causal or layer._has_positions) and q.shape[-2] != k.shape[-2]:
        what = "is causal" if layer.causal else "is rotary" if layer.rotary else "has a window"
        raise ValueError(
            f"{describe(layer)} {what}, so its queries and keys share positions, but got "
            f"{q.shape[-2]} and {k.shape[-2]} of them. To decode step by step, use "
            "`with_cache`; for cross-attention, a layer without that setting."
        )
    return [q, k, v]


def checked_positions(layer: Any, x: jax.Array, given: ArrayInput | None) -> jax.Array | None:
    if given is None:
        return None
    if not layer._has_positions:
        raise TypeError(
            f"{describe(layer)} got `positions`, which only `rotary=True` and `window` use."
        )
    positions, each = as_array(layer, given), x.shape[:-1]
    if positions.shape not in (each, each[-1:], (1,) * (len(each) - 1) + each[-1:]):
        raise ValueError(
            f"{describe(layer)} expected `positions` of shape {each} or {each[-1:]}, but got "
            f"{positions.shape}."
        )
    if layer.window and not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(
            f"{describe(layer)} measures its window in `positions`, so it needs integers, not "
            f"{brief(positions)}. To stretch the rotations, use `rotary_frequencies`."
        )
    return positions
