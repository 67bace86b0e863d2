"""The arithmetic of attention, on arrays of shape `(*batch, length, heads, depth)`."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import is_tracer
from treemod.nn.arithmetic import at_least_float32, compiled, current_precision, to_input_dtype
from treemod.nn.blocks import Rules, attend_in_blocks
from treemod.nn.dropout import Noise
from treemod.nn.masks import KeyView, both, by_pairs, order_mask, shown_in
from treemod.nn.products import logits_of, weighted_sums
from treemod.placement.dtypes import widened
from treemod.placement.explicit import explicit_spec, whole
from treemod.placement.sharding import axis_names

# What `tm.plan` calls in place of `jax.nn.dot_product_attention`, or None. It is part of jit's
# cache key.
CUDNN_KERNEL = jax.make_user_context(None)


class Way(enum.Enum):
    """How a call is computed."""

    WHOLE = enum.auto()  # all its scores at once
    ONLY_WEIGHTS = enum.auto()
    BLOCKS = enum.auto()
    CUDNN = enum.auto()


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    view: KeyView,
    dropout: Callable[[jax.Array], jax.Array] | Noise | None,
    *,
    causal: bool,
    window: int | None,
    scale: float | None,
    precision: jax.lax.PrecisionLike,
    way: Way,
) -> jax.Array:
    """Each query's weighted mean of the values, or its weights; zeros if it may see no key.

    The window is measured between the view's positions if it has them for the keys, and else
    between indices. The means have their heads side by side on the last axis.

    JAX's own function serves only for cuDNN: it cannot drop weights, rounds them to float32, takes
    no `precision`, and asks for 16-bit kernels that CPUs and older GPUs lack.
    """
    shape, dtype = query.shape, jnp.result_type(query, key, value)
    precision = current_precision(precision)
    inner = dtype if dtype.itemsize > 1 else widened(dtype)  # 8 bits would round most weights to 0
    query, key, value = (_one_batch_axis(x.astype(inner), shape[:-3]) for x in (query, key, value))
    if len({explicit_spec(x)[2:] for x in (query, key, value)}) > 1 or explicit_spec(key)[3]:
        query, key, value = (whole(x, keep=2) for x in (query, key, value))
    view = jax.tree.map(
        lambda x: _one_batch_axis(x, shape[:-3]), by_pairs(view, window, len(shape))
    )
    if way is Way.BLOCKS:
        assert not callable(dropout)
        rules = Rules(causal, window, shape[-1] ** -0.5 if scale is None else scale, precision)
        y = attend_in_blocks(query, key, value, view, dropout, rules)
        return y.reshape(*shape[:-2], shape[-2] * shape[-1]).astype(dtype)

    mask, bias = shown_in(view, window), view.bias
    window = window if view.key_positions is None else None
    shown = both(mask, order_mask(shape[-3], causal, window))
    if way is Way.CUDNN:
        given, window = (mask, window) if causal else (shown, None)
        y = _fused_attention(
            query, key, value, given, bias, causal=causal, window=window, scale=scale
        )
    else:
        weights = _attention_weights(query, key, shown, bias, scale=scale, precision=precision)
        if way is Way.ONLY_WEIGHTS:
            weights = weights if mask is None else jnp.where(shown.any(-1)[..., None], weights, 0)
            return weights.reshape(*shape[:-3], *weights.shape[1:])
        weights = dropout(weights) if callable(dropout) else weights
        y = _weighted_mean(weights, value, precision=precision)
    if mask is not None:  # a query that sees no key has the mean of all
        y = jnp.where(shown.any(-1).swapaxes(1, 2)[..., None], y, 0)
    return y.reshape(*shape[:-2], shape[-2] * shape[-1]).astype(dtype)


# For every call but one with a dropout layer, which cannot update its key inside `jit`.
attend_compiled = compiled(attend)


def _one_batch_axis(x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    if math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, batch + x.shape[-3:])
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


@compiled
def _attention_weights(
    query: jax.Array,
    key: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    scale: float | None,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    """The weights, in float32 at least, with the axes `(batch, heads, queries, keys)`."""
    logits = logits_of(query.swapaxes(1, 2), key.swapaxes(1, 2), precision)
    logits = logits / math.sqrt(query.shape[-1]) if scale is None else logits * scale
    if bias is not None:
        logits += bias.astype(logits.dtype)
    if mask is not None:
        logits = jnp.where(mask, logits, jnp.finfo(logits.dtype).min)
    return _softmax(logits)


@jax.custom_jvp
def _softmax(logits: jax.Array) -> jax.Array:
    return jax.nn.softmax(logits)


@_softmax.defjvp
def _softmax_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    """It reads only the weights, which are kept in any case. JAX's would keep `exp` as well."""
    weights, (change,) = _softmax(*primals), tangents
    return weights, weights * (change - (weights * change).sum(-1, keepdims=True))


@compiled
def _weighted_mean(
    weights: jax.Array, value: jax.Array, *, precision: jax.lax.PrecisionLike
) -> jax.Array:
    return weighted_sums(weights, value.swapaxes(1, 2), precision).swapaxes(1, 2)


def usual_frequencies(depth: int, base: float) -> np.ndarray:
    """The angle by which each pair of a head's features turns from one position to the next."""
    return base ** (-np.arange(depth // 2) / (depth // 2))


@compiled
def rotate_by_position(x: jax.Array, positions: jax.Array, speeds: np.ndarray) -> jax.Array:
    """Turn each pair `(i, i + depth / 2)` by the angle `position * speeds[i]`."""
    wide, half = at_least_float32(x), x.shape[-1] // 2
    turns = jax.lax.broadcast_to_rank(positions.astype(wide.dtype)[..., None, None], x.ndim)
    angles = turns * jax.lax.broadcast_to_rank(speeds.astype(wide.dtype), x.ndim)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = wide[..., :half], wide[..., half:]
    return to_input_dtype(
        jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1), x
    )


# Give attention to cuDNN's fused kernel in the form that it takes.
#
# Arrays have the axes `(batch, length, heads, depth)`; masks and biases have `(batch, heads,
# queries, keys)`, any of which may be 1.


# The query, the key, the value, the bias and the mask. The last two may be None.
Operands = tuple[Any, ...]


def _fused_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    bias: jax.Array | None,
    *,
    causal: bool,
    window: int | None,
    scale: float | None,
) -> jax.Array:
    """Call the kernel. JAX types its result as unsharded, so `Explicit` axes need `shard_map`."""
    kernel = functools.partial(_on_one_device, causal=causal, window=window, scale=scale)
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
    window: int | None,
    scale: float | None,
) -> jax.Array:
    length, pairs = query.shape[1], (query.shape[1], key.shape[1])
    options: dict[str, Any] = {"scale": scale, "is_causal": causal, "implementation": "cudnn"}
    if window is not None and mask is None and bias is None:
        options["local_window_size"] = (window - 1, 0)
    elif window is not None:  # the kernel is given a dense bias in any case
        mask = both(mask, order_mask(length, causal, window))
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
    # If all of a query's logits are hugely negative, the kernel can make NaN of its gradients.
    shown = both(mask, order_mask(query.shape[1], causal, None))
    if bias is not None:
        bias = _near_zero(bias, shown, query.dtype)
    if mask is not None:
        mask |= ~shown.any(-1, keepdims=True)  # the caller drops what such a query gets

    attend = CUDNN_KERNEL.value or jax.nn.dot_product_attention

    def kernel(operands: Operands) -> jax.Array:
        return attend(*operands, **options)

    operands = query, key, value, bias, mask
    may_be_mapped = (mask is not None or bias is not None) and any(map(is_tracer, operands))
    return (_mapped_as_one_batch(kernel) if may_be_mapped else kernel)(operands)[:, :length]


def _near_zero(bias: jax.Array, shown: jax.Array | None, dtype: jax.typing.DTypeLike) -> jax.Array:
    """A bias that gives the same weights, and whose highest value for each query is 0."""
    bias, shown = bias.astype(jnp.float32), jnp.ones((), bool) if shown is None else shown
    highest = jnp.where(shown, bias, -jnp.inf).max(-1, keepdims=True)
    bias = jnp.where(shown, bias - jax.lax.stop_gradient(highest), 0)
    # JAX hides a key by adding -2**15 or -2**41 to its bias, which must stay well above that.
    return jnp.maximum(bias, -(2.0**14) if dtype == jnp.float16 else -(2.0**40)).astype(dtype)


def _mapped_as_one_batch(kernel: Callable[[Operands], jax.Array]) -> Callable[[Operands], Any]:
    """The kernel, but under `vmap` it is called on the examples of all rows as one batch.

    JAX's own rule does that to the heads, but not always to a mask or a bias. A `custom_vmap` has
    no gradient, so the forward and the backward pass each get one.
    """

    def on_rows(size: int, operands: Operands) -> jax.Array:
        batch = operands[0].shape[1]

        def joined(x: jax.Array) -> jax.Array:
            if x.shape[:2] == (1, 1) and x.dtype == bool:
                return x[0]
            return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(-1, *x.shape[2:])

        y = _mapped_as_one_batch(kernel)(jax.tree.map(joined, operands))
        return y.reshape(size, batch, *y.shape[1:])

    def forward(operands: Operands) -> tuple[jax.Array, Any]:
        structure = []

        @custom_vmap
        def run(operands: Operands) -> tuple[jax.Array, list[jax.Array]]:
            y, pull = jax.vjp(kernel, operands)
            saved, treedef = jax.tree.flatten(pull)
            structure[:] = treedef, jax.tree.map(jax.typeof, saved)
            return y, saved

        @run.def_vmap
        def _(size: int, mapped: list[Any], operands: Operands) -> Any:
            unused = [jnp.zeros(each.shape, each.dtype) for each in structure[1]]
            y = on_rows(size, _with_rows(size, mapped[0], operands))
            return (y, unused), (True, [False] * len(unused))

        y, saved = run(operands)
        return y, (operands, structure[0].unflatten(saved))

    @custom_vmap
    def backward(saved: Any, dy: jax.Array) -> Operands:
        return saved[1](dy)[0][:4]

    @backward.def_vmap
    def _(size: int, mapped: list[Any], saved: Any, dy: jax.Array) -> Any:
        operands, dy = _with_rows(size, (mapped[0][0], mapped[1]), (saved[0], dy))
        grads = jax.vjp(functools.partial(on_rows, size), operands)[1](dy)[0][:4]
        return grads, jax.tree.map(lambda _: True, grads)

    run = custom_vmap(kernel)
    run.def_vmap(lambda size, mapped, xs: (on_rows(size, _with_rows(size, mapped[0], xs)), True))
    result = jax.custom_vjp(lambda operands: run(operands))
    result.defvjp(forward, lambda saved, dy: ((*backward(saved, dy), None),))
    return result


def _with_rows(size: int, mapped: Any, arrays: Any) -> Any:
    """The arrays with a leading axis for the rows of a `vmap`. A shared mask keeps one row."""

    def with_rows(is_mapped: bool, x: jax.Array) -> jax.Array:
        return x if is_mapped else jax.lax.broadcast(x, (1 if x.dtype == bool else size,))

    return jax.tree.map(with_rows, mapped, arrays)


def _to_even(x: jax.Array, *axes: int) -> jax.Array:
    """`x`, with zeros after each of these axes whose length is odd."""
    widths = [(0, size % 2 if axis in axes else 0) for axis, size in enumerate(x.shape)]
    return jnp.pad(x, widths) if any(after for _, after in widths) else x
