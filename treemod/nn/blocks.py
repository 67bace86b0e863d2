"""Long attention, one block of scores at a time, so that memory grows linearly with the length.

One loop visits the blocks that causality and the window leave visible, and keeps a running softmax.
A derivative is a second loop over the same blocks, which forms their scores again. It is given to
JAX as a `custom_jvp`, from which JAX derives the backward pass and all higher derivatives.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core.jaxprs import lean_scope
from treemod.nn.arithmetic import tangent_of, widen
from treemod.nn.dropout import Noise, varying_axes
from treemod.nn.masks import KeyView, both, shown_by_order, shown_in
from treemod.nn.products import logits_of, weighted_sums
from treemod.placement.dtypes import widened
from treemod.placement.explicit import explicit_spec, resplit, whole

_LONGEST_WHOLE = 512
_SHORTEST_SIDE, _LONGEST_SIDE = 256, 1024
_SCORES_FOR_A_GPU = 2**24  # in one block, for all examples and heads together


def is_long(query: jax.Array, key: jax.Array) -> bool:
    """Whether to work in blocks. A symbolic length may be long, and a split one stays split."""
    return not any(
        explicit_spec(x)[-3] or (isinstance(x.shape[-3], int) and x.shape[-3] <= _LONGEST_WHOLE)
        for x in (query, key)
    )


class Rules(NamedTuple):
    """The static settings of a call."""

    causal: bool
    window: int | None
    scale: float
    precision: jax.lax.PrecisionLike


class Heads(NamedTuple):
    """The arrays of a call, or of one block of it."""

    query: jax.Array  # (batch, heads, length, depth), as are the next two
    key: jax.Array
    value: jax.Array
    view: KeyView  # each array is (batch, heads, queries, keys), any of which may be 1
    noise: Noise | None


class Softmax(NamedTuple):
    """What is known of each query. Its weights are `exp(score - highest) / total`."""

    mean: jax.Array  # of the values: (batch, heads, queries, depth)
    total: jax.Array  # (batch, heads, queries, 1)
    highest: jax.Array  # counts as a constant, since the weights do not depend on it


def attend_in_blocks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    view: KeyView,
    noise: Noise | None,
    rules: Rules,
) -> jax.Array:
    """The weighted means, for arrays with the axes `(batch, length, heads, depth)`."""
    view = jax.tree.map(lambda x: whole(x, keep=2), view)
    heads = Heads(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), view, noise)
    return _softmax(rules, _split_alike(heads)).mean.swapaxes(1, 2)


def _split_alike(heads: Heads) -> Heads:
    """Split the heads over a mesh wherever any array is split, as the loops' carries will be."""
    arrays = heads[:3]
    for x in jax.tree.leaves(heads[:4]):
        for axis, split in enumerate(explicit_spec(x)[:2]):
            if split:
                mesh = jax.typeof(x).sharding.mesh
                arrays = [
                    y if y.shape[axis] == 1 else resplit(y, axis, split, mesh) for y in arrays
                ]
    query, key, value = arrays
    missing = frozenset().union(*map(varying_axes, jax.tree.leaves(heads))) - varying_axes(query)
    return Heads(jax.lax.pcast(query, tuple(missing), to="varying"), key, value, *heads[3:])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(rules: Rules, heads: Heads) -> Softmax:
    def add_block(so_far: Softmax, rows: Span, columns: Span) -> Softmax:
        block = _block_of(heads, rows, columns)
        scores, old = _scores(block, rules, rows, columns), Softmax(*map(rows.of, so_far))
        highest = jnp.maximum(old.highest, scores.max(-1, keepdims=True))
        weights, shrink = jnp.exp(scores - highest), jnp.exp(old.highest - highest)
        mean = old.mean * shrink + _mixed(weights, block, rules, rows, columns)
        new = mean, old.total * shrink + weights.sum(-1, keepdims=True), highest
        return Softmax(*map(rows.replace_in, so_far, new))

    mean, total = _zero_sums(heads.query)
    start = Softmax(mean, total, jnp.full_like(total, jnp.finfo(total.dtype).min))
    mean, total, highest = _loop(add_block, start, heads, rules)
    total = jnp.where(total == 0, 1, total)  # for a query that sees no key
    return Softmax(mean / total, total, highest)


@functools.partial(_softmax.defjvp, symbolic_zeros=True)
def _softmax_jvp(rules: Rules, primals: Sequence[Heads], tangents: Sequence[Heads]) -> Any:
    result = mean, total, highest = _softmax(rules, *primals)
    d_values, d_weights = tangent_of(
        lambda heads: _sums(rules, heads, total, highest), primals, tangents
    )
    d_mean = d_values - mean * d_weights
    return result, Softmax(d_mean, d_weights * total, jnp.zeros_like(highest))


def _sums(rules: Rules, heads: Heads, total: jax.Array, highest: jax.Array) -> Any:
    """Each query's sum of weighted values, and of weights, with the softmax's terms held fixed."""
    # The gradients are sums over blocks, so the arrays are wide until they have been cut.
    wide = heads._replace(query=widen(heads.query), key=widen(heads.key), value=widen(heads.value))

    def from_block(rows: Span, columns: Span) -> tuple[jax.Array, jax.Array]:
        block, dtype = _block_of(wide, rows, columns), heads.query.dtype
        block = block._replace(query=block.query.astype(dtype), key=block.key.astype(dtype))
        weights = jnp.exp(_scores(block, rules, rows, columns) - rows.of(highest))
        weights *= 1 / rows.of(total)
        return _mixed(weights, block, rules, rows, columns), weights.sum(-1, keepdims=True)

    def add_block(so_far: Any, rows: Span, columns: Span) -> Any:
        parts = jax.checkpoint(lambda: from_block(rows, columns), prevent_cse=False)()
        return tuple(map(rows.add_to, so_far, parts))

    return _loop(add_block, _zero_sums(heads.query), heads, rules)


def _zero_sums(query: jax.Array) -> tuple[jax.Array, jax.Array]:
    zeros = jnp.zeros_like(query, widened(query.dtype))
    return zeros, zeros[..., :1]


def _scores(block: Heads, rules: Rules, rows: "Span", columns: "Span") -> jax.Array:
    """A block's logits, with -inf where a key is hidden: `(batch, heads, queries, keys)`."""
    scores = logits_of(block.query, block.key, rules.precision) * rules.scale
    if block.view.bias is not None:
        scores += block.view.bias.astype(scores.dtype)
    queries, keys = rows.indices(axis=2), columns.indices(axis=3)
    window = rules.window if block.view.key_positions is None else None
    shown = both(
        shown_in(block.view, rules.window), shown_by_order(queries, keys, rules.causal, window)
    )
    shown = both(shown, both(rows.owns(queries), columns.owns(keys)))
    return scores if shown is None else jnp.where(shown, scores, -jnp.inf)


def _mixed(
    weights: jax.Array, block: Heads, rules: Rules, rows: "Span", columns: "Span"
) -> jax.Array:
    """The sums of a block's values with these weights, after any dropout."""
    if block.noise is not None:
        shape = *weights.shape[:2], rows.length, columns.length
        weights = block.noise.drop(weights, (0, 0, rows.start, columns.start), shape)
    # In 16 bits, the gradients of a query's scores would no longer add up to 0.
    return weighted_sums(weights, widen(block.value), rules.precision)


# Cut the queries and the keys into spans, and loop over the pairs of them.


class Span(NamedTuple):
    """A run of queries or of keys. The last overlaps the one before it, so nothing is padded."""

    first: jax.Array  # the first index that is its own
    size: int
    length: int  # of all the queries or keys

    @property
    def start(self) -> jax.Array:
        return self.first if self._fits else jnp.minimum(self.first, self.length - self.size)

    @property
    def _fits(self) -> bool:
        return isinstance(self.length, int) and self.length % self.size == 0

    def indices(self, axis: int) -> jax.Array:
        shape = [self.size if each == axis else 1 for each in range(4)]
        return self.start + jax.lax.broadcasted_iota(self.first.dtype, shape, axis)

    def owns(self, indices: jax.Array) -> jax.Array | None:
        return None if self._fits else indices >= self.first

    def of(self, x: jax.Array) -> jax.Array:
        return _take(x, {2: self})

    def replace_in(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(
            x, part, self.start, 2, allow_negative_indices=False
        )

    def add_to(self, x: jax.Array, part: jax.Array) -> jax.Array:
        numbers = jax.lax.ScatterDimensionNumbers((0, 1, 2, 3), (), (2,))
        return jax.lax.scatter_add(x, self.start[None], part, numbers, **_ONE_INDEX)


_ONE_INDEX: dict[str, Any] = {"unique_indices": True, "mode": "promise_in_bounds"}


def _take(x: jax.Array, spans: dict[int, Span]) -> jax.Array:
    """Slice `x` by a gather. XLA adds its gradient in place, but a `dynamic_slice`'s in full."""
    if not (spans := {axis: span for axis, span in spans.items() if x.shape[axis] != 1}):
        return x
    numbers = jax.lax.GatherDimensionNumbers((0, 1, 2, 3), (), tuple(spans))
    sizes = [spans[axis].size if axis in spans else size for axis, size in enumerate(x.shape)]
    starts = jnp.stack([span.start for span in spans.values()])
    return jax.lax.gather(x, starts, numbers, sizes, **_ONE_INDEX)


def _block_of(heads: Heads, rows: Span, columns: Span) -> Heads:
    view = jax.tree.map(lambda x: _take(x, {2: rows, 3: columns}), heads.view)
    key, value = columns.of(heads.key), columns.of(heads.value)
    return Heads(rows.of(heads.query), key, value, view, heads.noise)


def _loop(step: Callable[[Any, Span, Span], Any], carry: Any, heads: Heads, rules: Rules) -> Any:
    """Pass a carry through `step` for each block that may have a visible key."""
    queries, keys, side = heads.query.shape[2], heads.key.shape[2], _side(heads.query)
    height, width = _evened(side, queries), _evened(side, keys)
    rows, columns = -(-queries // height), -(-keys // width)
    height, width = jax.core.min_dim(height, queries), jax.core.min_dim(width, keys)
    if isinstance(rows * columns, int):
        tops, lefts = np.mgrid[:queries:height, :keys:width].reshape(2, -1).astype("int32")
        is_seen = (lefts < tops + height) | (not rules.causal)
        if rules.window is not None and heads.view.key_positions is None:
            is_seen &= np.maximum(tops - lefts - width, lefts - tops - height) + 1 < rules.window
        firsts = tops[is_seen], lefts[is_seen]
        passes = Fraction(queries * keys, height * width)  # FLOPs are those of whole scores
    else:
        row, column = jnp.divmod(jnp.arange(rows * columns, dtype="int32"), columns)
        firsts, passes = (row * height, column * width), None

    def visit(carry: Any, first: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return step(carry, Span(first[0], height, queries), Span(first[1], width, keys)), None

    # Tied to the arrays, or an outer `scan` would store every block's mask to lift it out.
    firsts, _ = jax.lax.optimization_barrier((firsts, jax.lax.stop_gradient(heads)))
    with lean_scope(passes):
        return jax.lax.scan(visit, carry, firsts)[0]


def _side(query: jax.Array) -> int:
    """The most queries or keys in a block. A CPU's cache wants few, and a GPU's cores many."""
    heads, mesh = query.shape[0] * query.shape[1], jax.typeof(query).sharding.mesh
    if jax.default_backend() == "cpu" or not isinstance(heads, int):
        return _SHORTEST_SIDE
    devices = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
    side = math.isqrt(_SCORES_FOR_A_GPU * devices // max(heads, 1))
    return min(max(side, _SHORTEST_SIDE), _LONGEST_SIDE)


def _evened(side: int, length: int) -> int:
    """The least multiple of 16 that covers the length in as few spans as `side` does."""
    return -(-length // (16 * -(-length // side))) * 16 if isinstance(length, int) else side
