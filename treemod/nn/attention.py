"""The multi-head attention layer.

Its arithmetic is in `dot_product.py` and `blocks.py`, its masks in `masks.py`, and its cache in
`cache.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Cache
from treemod.core.storage import fields_of, flags_of
from treemod.module import Module
from treemod.nn import cache
from treemod.nn.attention_checks import (
    check_cross,
    check_settings,
    checked_frequencies,
    checked_inputs,
    checked_norm,
    checked_positions,
)
from treemod.nn.blocks import is_long
from treemod.nn.checks import ArrayInput, number_between, positive
from treemod.nn.dot_product import (
    CUDNN_KERNEL,
    Way,
    attend,
    attend_compiled,
    rotate_by_position,
    usual_frequencies,
)
from treemod.nn.dropout import Dropout, has_noise, noise_of
from treemod.nn.layer import Init, Layer, Settings, assign_options_once, with_values
from treemod.nn.linear import KERNEL_INIT, Linear
from treemod.nn.masks import KeyView, checked_pairwise, with_finite_padding, with_finite_values
from treemod.placement.autocast import compute_dtype
from treemod.placement.declared import is_meta_device
from treemod.placement.devices import DeviceLike
from treemod.run.apply import run_copy
from treemod.run.call import forward
from treemod.run.dropped import unstamped
from treemod.run.keys import KeySource
from treemod.run.runs import is_dry_run, run_for
from treemod.run.scope import current_scope, describe, path_of
from treemod.tracebacks import entry_point

T = TypeVar("T")
_Heads = tuple[jax.Array, jax.Array, jax.Array]  # the queries, the keys and the values

# The settings that the contents of a cache depend on.
_CACHED_FOR = ("causal", "rotary", "rotary_base", "rotary_frequencies", "window", "cross")


class MultiHeadAttention(Layer):
    """Scaled dot-product attention over inputs of shape `(*batch, length, features)`.

    Its projections are the `Linear` children `query`, `key`, `value` and `out`, with the heads
    side by side on their last axis, as in PyTorch.

    It differs from Flax's in four ways. A mask must be boolean and have every axis. A query that
    may see no key gets zeros, not the mean of all values. Dropout draws a mask for each example and
    head. Kernels have the shape `(in, heads * depth)`, not `(in, heads, depth)`.

    `replace` can change `implementation` and `scale`. It can change `causal`, `cross`, `window` and
    the rotary settings while the layer has no cache. Any other setting is refused, since the
    projections were built from it.

    **Long inputs.** With more than 512 queries and keys, or symbolic lengths, it works in blocks,
    so that memory grows linearly with the length.

    - Blocks that `causal` or `window` hide are skipped, except with a cache, a symbolic length, or
      a window between given `positions`.
    - The scores are still formed whole if `Explicit` mesh axes split the length, or if the
      `dropout` child is captured or is a layer of your own. Otherwise a summary shows that child's
      call with an empty array.

    **cuDNN.** The kernel needs a head width that is a multiple of 8 and at most 128, or 256 on
    Hopper and later GPUs. It has not been run on a GPU: the tests lower it for CUDA, and compare
    numbers with a stand-in.

    - A mask or a bias is expanded to `(queries, keys)`, so it costs memory that `causal=True` and
      its `window` do not. A window with `positions` costs the same, and without `causal` so does a
      window or an odd length.
    - The kernel hides a key by adding to its logit, so a NaN stays out only if no query sees its
      token.
    - Under `Stack` or `jax.vmap`, the backward pass of a call with a mask or a bias repeats the
      forward pass.

    Args:
        features_out: The width of the output.
        num_heads: The number of query heads.
        num_kv_heads: The number of key and value heads, if fewer: each serves a run of
            consecutive query heads.
        qkv_features: The width of all query heads together; by default `features_out`.
        causal: Whether each position sees only itself and earlier ones.
        cross: Whether this is cross-attention, which needs a context or a cache that holds one.
        window: Each position sees only those that are less than this far from it. With `causal`,
            that is itself and the `window - 1` before it, as in Mistral.
        scale: Multiplies the logits; by default `1 / sqrt(head_dim)`. T5 has 1.
        query_norm: A module, such as `RMSNorm()`, for each head of queries, before any rotation.
        key_norm: Likewise for the keys. Qwen3 has both norms.
        rotary: Whether to rotate queries and keys by their positions. The two halves of a head
            are paired, as in Hugging Face's Llama.
        rotary_base: The base of the rotations' wavelengths, also known as `rope_theta`.
        rotary_frequencies: The angle for each of a head's `head_dim / 2` pairs at position 1, in
            place of those from `rotary_base`, as in Llama 3. It implies `rotary`.
        dropout_rate: The probability of dropping each attention weight in training. While it is
            dropping, `implementation` is not used.
        features_in: The width of the inputs; by default `init` infers it.
        kv_features_in: The width of the keys' and values' inputs, if it is not `features_in`.
        use_bias: Whether the projections add a bias.
        kernel_init: Draws the kernels.
        out_kernel_init: Draws the kernel of `out`; by default `kernel_init` does.
        bias_init: Draws the biases.
        implementation: `"cudnn"` for NVIDIA's fused kernel, which needs 16 bits and has
            no `jvp` or second derivative. `init`, `tabulate` and meta models do without it.
        precision: The precision of all products outside that kernel, as in `jax.numpy.matmul`.

    Examples:
        Four query heads share one head of keys and values.

        >>> attention = tm.nn.MultiHeadAttention(8, 4, num_kv_heads=1, features_in=8).init(0)
        >>> attention.query.kernel.shape, attention.key.kernel.shape
        ((8, 8), (8, 2))
        >>> attention(jnp.ones((2, 3, 8))).shape
        (2, 3, 8)
    """

    closed_in_flow: ClassVar[bool] = True

    cached_key: jax.Array | None = Cache.node(init=False)
    cached_value: jax.Array | None = Cache.node(init=False)
    cache_index: jax.Array | None = Cache.node(init=False)
    cached_padding: jax.Array | None = Cache.node(init=False)
    cached_shift: jax.Array | None = Cache.node(init=False)

    # None on the class marks an option, which a glob of `at` may not match along with others.
    cross = cast(bool | None, None)
    window = cast(int | None, None)
    scale = cast(float | None, None)
    rotary_frequencies = cast(tuple[float, ...] | None, None)
    query_norm = key_norm = cast(Any, None)
    _added_fields = (
        ("precision", "implementation"),
        ("cached_shift", "cache_index"),
        ("cached_padding", "cache_index"),
        ("window", "out"),
        ("scale", "window"),
        ("rotary_frequencies", "scale"),
        ("query_norm", "rotary_frequencies"),
        ("key_norm", "query_norm"),
        ("cross", "key_norm"),
    )
    _removed_fields = ("_options",)
    __setattr__ = assign_options_once
    _replaceable = (*_CACHED_FOR, "scale", "implementation")
    _copy_counter = "cache_index"  # its shape tells surgery which leading axes a stack added

    def __init__(
        self,
        features_out: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        qkv_features: int | None = None,
        causal: bool = False,
        cross: bool | None = None,
        window: int | None = None,
        scale: float | None = None,
        query_norm: Callable[[jax.Array], jax.Array] | None = None,
        key_norm: Callable[[jax.Array], jax.Array] | None = None,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        rotary_frequencies: Sequence[float] | jax.typing.ArrayLike | None = None,
        dropout_rate: float = 0.0,
        features_in: int | None = None,
        kv_features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Init = KERNEL_INIT,
        out_kernel_init: Init | None = None,
        bias_init: Init = initializers.zeros,
        implementation: Literal["xla", "cudnn"] | None = None,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.features_out = positive(self, "features_out", features_out)
        self.num_heads = positive(self, "num_heads", num_heads)
        self.num_kv_heads = positive(self, "num_kv_heads", _or_default(num_kv_heads, num_heads))
        self.qkv_features = positive(self, "qkv_features", _or_default(qkv_features, features_out))
        self.causal, self.rotary = bool(causal), bool(rotary) or rotary_frequencies is not None
        self.rotary_base = number_between(self, "rotary_base", rotary_base, 1)
        self.implementation, self.precision = implementation, precision
        check_settings(self)

        def linear(width: int, width_in: int | None, init: Init = kernel_init) -> Linear:
            return Linear(
                width,
                features_in=width_in,
                use_bias=use_bias,
                kernel_init=init,
                bias_init=bias_init,
                precision=precision,
            )

        kv_in, kv_out = _or_default(kv_features_in, features_in), self.num_kv_heads * self.head_dim
        self.query = linear(self.qkv_features, features_in)
        self.key = linear(kv_out, kv_in)
        self.value = linear(kv_out, kv_in)
        rate = number_between(self, "dropout_rate", dropout_rate, 0, 1)
        self.dropout = Dropout(rate) if rate else None
        out_init = _or_default(out_kernel_init, kernel_init)
        self.out = linear(features_out, self.qkv_features, out_init)
        for field in cache.FIELDS:
            setattr(self, field, None)
        self.window = None if window is None else positive(self, "window", window)
        self.scale = None if scale is None else number_between(self, "scale", scale, 0)
        self.rotary_frequencies = checked_frequencies(self, rotary_frequencies)
        self.query_norm = checked_norm("query_norm", query_norm)
        self.key_norm = checked_norm("key_norm", key_norm)
        self.cross = True if cross else None
        if cross:
            check_cross(self)

    @property
    def head_dim(self) -> int:
        """The width of one head."""
        return self.qkv_features // self.num_heads

    @property
    def cache_lengths(self) -> jax.Array | None:
        """Each row's number of tokens in the cache, without its padding; None with no cache.

        Learned positions need it. Read from outside a `Scan`, it has a first axis for the copies,
        as `cache_index` has.
        """
        return None if self.cached_key is None else cache.lengths(self)

    @property
    def _has_positions(self) -> bool:
        return self.rotary or self.window is not None

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        if "cross" in settings:
            settings = settings | {"cross": settings["cross"] or None}
        # A new `rotary_base`, or `rotary=False`, ends the use of the old `rotary_frequencies`.
        drops = "rotary_base" in changed or ("rotary" in changed and not settings["rotary"])
        drops = drops and "rotary_frequencies" not in changed
        return settings | {"rotary_frequencies": None} if drops else settings

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        cache.check_edit(old, {name: fields_of(self).get(name) for name in names}, "")
        return super()._after_replace(old, names)

    def _check_edit(self, changes: Mapping[str, Any], path: str) -> None:
        cache.check_edit(self, changes, path)

    def _after_update(self, before: Mapping[str, Any]) -> None:
        cache.check_runs_once(self, before.get("cache_index"))

    def _upgraded(self) -> Self:
        records = cache.missing_records(self)
        return with_values(self, records) if records else self

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        now, before = fields_of(self), fields_of(old)
        for name in changed.intersection(_CACHED_FOR):
            if now.get("cached_key") is not None and now.get(name) != before.get(name):
                raise ValueError(
                    f"Cannot replace {type(self).__name__}.{name} while it has a cache, which was "
                    "made for the old value. Use `without_cache()` first."
                )
        return self

    def __call__(
        self,
        inputs_q: ArrayInput,
        inputs_k: ArrayInput | None = None,
        inputs_v: ArrayInput | None = None,
        *,
        mask: ArrayInput | None = None,
        bias: ArrayInput | None = None,
        positions: ArrayInput | None = None,
    ) -> jax.Array:
        """Attend from `inputs_q` to itself, or to `inputs_k`.

        A hidden key has no effect on an output, even if it holds NaN. NaN or infinity in padding
        that no query sees has no effect on the gradients either, provided that self-attention is
        called with one input and not three.

        Args:
            inputs_q: The queries' input.
            inputs_k: The keys' input, for cross-attention; by default `inputs_q`.
            inputs_v: The values' input; by default `inputs_k`.
            mask: Booleans, True where a query may see a key, with the axes
                `(*batch, heads, queries, keys)`, any of which may be 1, or `(queries, keys)`.
                With a cache, `keys` is all `max_length`; a mask of padding, with one row for each
                example, may cover just this call's tokens. It is combined with `causal`. The shape
                `(queries, keys)` is refused if the batch has as many examples as there are queries,
                since it could then be a row of padding for each example.
            bias: Added to the logits; shaped like `mask`, but with a cache always for all of it.
                `-inf`, or the lowest float, hides a key just as `mask` does.
            positions: For `rotary` and `window`, of shape `(length,)` or `(*batch, length)`. By
                default they count from 0, or on from each row's last token in the cache.
        """
        return self.out(self._before_out(inputs_q, inputs_k, inputs_v, mask, bias, positions))

    @forward
    def attention_weights(
        self,
        inputs_q: ArrayInput,
        inputs_k: ArrayInput | None = None,
        inputs_v: ArrayInput | None = None,
        *,
        mask: ArrayInput | None = None,
        bias: ArrayInput | None = None,
        positions: ArrayInput | None = None,
    ) -> jax.Array:
        """The weights that a call with these arguments would use, before dropout.

        They have the axes `(*batch, heads, queries, keys)`, in float32 at least, and are formed
        without cuDNN. A query that may see no key has zeros. With a cache, `keys` is `max_length`:
        ask the layer from before the call. No state is updated, so this needs no `apply`.

        Examples:
            >>> x = np.ones((2, 4), "float32")
            >>> model = tm.nn.Sequential(mix=tm.nn.MultiHeadAttention(4, 1, causal=True)).init(0, x)
            >>> given, _ = tm.capture(model, "mix", inputs=True)(x)[1]["mix"][0]
            >>> model.mix.attention_weights(*given.args, **given.kwargs).tolist()
            [[[1.0, 0.0], [0.5, 0.5]]]
        """

        def run(layer: Self) -> jax.Array:
            return layer._before_out(inputs_q, inputs_k, inputs_v, mask, bias, positions, True)

        scope, names = current_scope(), {"__call__", "attention_weights"}
        is_inside = scope.call and scope.call.parent and scope.call.parent.module is self
        latest = next(vars(cls) for cls in type(self).__mro__ if names & vars(cls).keys())
        if "attention_weights" not in latest and not is_inside:
            raise TypeError(
                f"{describe(self)} has its own `__call__`, which may change the arguments. Define "
                "`attention_weights` to match, and call `super().attention_weights(...)` in it."
            )
        if run_for(self).creates:  # `init` must make the projections in the layer itself
            return run(self)
        # A copy takes the updates to a cache or a child. With no stamps, it may be dropped.
        keys = scope.keys.forked() if isinstance(scope.keys, KeySource) else None
        return run_copy(unstamped(self), path_of(self), run, keys)[0]

    def _before_out(
        self,
        inputs_q: ArrayInput,
        inputs_k: ArrayInput | None,
        inputs_v: ArrayInput | None,
        mask: ArrayInput | None,
        bias: ArrayInput | None,
        positions: ArrayInput | None,
        only_weights: bool = False,
    ) -> jax.Array:
        """All of a call that comes before `out`, or just as much as gives the weights."""
        inputs = x_q, x_k, x_v = checked_inputs(self, inputs_q, inputs_k, inputs_v)
        has_cache, length = self.cached_key is not None, x_q.shape[-2]
        # A causal layer appends each call's tokens to its cache. Any other stores one context.
        appends, is_stored = has_cache and self.causal, has_cache and not self.causal
        keys = x_k.shape[-2]
        if has_cache:
            keys = cache.checked_room(self, x_q, None if inputs_k is None else x_k)
        pairs, own = (*x_q.shape[:-2], self.num_heads, length, keys), length if appends else keys
        view = KeyView(
            checked_pairwise(self, "mask", mask, pairs, own),
            checked_pairwise(self, "bias", bias, pairs, own),
            checked_positions(self, x_q, positions),
        )
        is_masked = mask is not None or bias is not None
        if has_cache:
            cache.check_view(self, length, view)
        elif is_masked:  # with a cache, a later call may show a token that this one hides
            finite = {id(x): with_finite_padding(x, view.mask, view.bias) for x in (x_k, x_v)}
            x_q, x_k, x_v = (finite.get(id(x), x) for x in inputs)
        slots, causal = None, self.causal and not has_cache
        if appends:
            slots, view = cache.reserve(self, length, view)
        elif self._has_positions:
            places = jnp.arange(length) if positions is None else view.positions
            view = view._replace(positions=places, key_positions=view.positions)

        query = self._heads(self.query(x_q), self.query_norm, self.num_heads, view.positions)
        if is_stored and inputs_k is None:
            key, value, view = cache.stored_context(self, query, view)
        else:
            key = self._heads(self.key(x_k), self.key_norm, self.num_kv_heads, view.positions)
            value = self.value(x_v).reshape(key.shape)
            if slots is not None:
                key, value = cache.append(self, slots, key, value)
            elif is_stored:
                key, value, view = cache.store_context(self, key, value, view)
            elif is_masked or causal or self.window:
                key, value = with_finite_values(key, value)
        y = self._attend((query, key, value), view, causal, only_weights)
        if has_cache:  # under a transform, a cache that is full or empty cannot raise
            fits = self.cache_index != 0 if slots is None else slots[:, None] < jnp.asarray(keys)
            y = jnp.where(jax.lax.broadcast_to_rank(fits, y.ndim), y, jnp.nan)
        return y

    def _heads(self, x: jax.Array, norm: Any, count: int, positions: Any) -> jax.Array:
        """Projected queries or keys, with an axis for the heads, normalized and rotated."""
        x = x.reshape(*x.shape[:-1], count, self.head_dim)
        if norm is not None:
            # A norm of the user's own may promote the heads to the dtype of its weights.
            is_cast = isinstance(norm, Module) and compute_dtype(norm) is not None
            x = norm(x).astype(x.dtype) if is_cast else norm(x)
        if not self.rotary:
            return x
        own = self.rotary_frequencies
        speeds = np.array(own) if own else usual_frequencies(self.head_dim, self.rotary_base)
        return rotate_by_position(x, positions, speeds)

    def _attend(self, heads: _Heads, view: KeyView, causal: bool, only_weights: bool) -> jax.Array:
        dropout = self.dropout
        if only_weights or not (dropout and dropout.training and not dropout.frozen):
            dropout = None
        way = Way.ONLY_WEIGHTS if only_weights else Way.WHOLE
        if way is Way.WHOLE and dropout is None and self._uses_cudnn(*heads):
            way = Way.CUDNN
        elif way is Way.WHOLE and is_long(*heads[:2]) and (dropout is None or has_noise(dropout)):
            way, dropout = Way.BLOCKS, dropout and noise_of(dropout, *heads[:2], view)
        options = {"window": self.window, "scale": self.scale, "precision": self.precision}
        run = attend if callable(dropout) else attend_compiled
        return run(*heads, view, dropout, causal=causal, way=way, **options)

    def _uses_cudnn(self, *heads: jax.Array) -> bool:
        if self.implementation != "cudnn":
            return False
        is_dry = is_dry_run(self) or is_meta_device(flags_of(self).device)
        if is_dry and CUDNN_KERNEL.value is None:
            return False
        if (dtype := jnp.result_type(*heads)).itemsize != 2:
            raise TypeError(
                f"{describe(self)} uses cuDNN, which takes bfloat16 or float16, but it is "
                f"computing in {dtype}. Use `model = model.setup_mixed_precision(True)`. If the "
                "layer has a 16-bit `dtype=` of its own, which that passes over, cast its inputs."
            )
        return True

    @entry_point
    def with_cache(
        self,
        batch: int | Sequence[int],
        max_length: int,
        dtype: DTypeLike | None = None,
        *,
        cross: bool = False,
    ) -> Self:
        """A copy with an empty key-value cache, in place of any that it had.

        Each `apply` then adds its tokens to the cache and attends to all so far, whose number is
        `cache_index`. Going past `max_length` raises. Under `jit` or in a `Scan`, where the count
        cannot be seen, a call that doesn't fit gives NaN, and the cache stays as it was.

        Size the cache for the prompt and all that you will generate, even with a `window`. A
        donated cache is updated in place, in a `Scan` as in a list. The projections may be tied,
        adapted by `LoRA`, or layers of your own.

        **Padding and positions.**

        - A token is padding if the call that adds it hides it from all its queries, by a mask or by
          a bias of -9,500 or less, such as `-1e4`. It stays hidden. Later masks make no padding.
        - Each row's positions go on from its last token that is not padding, so a row that is
          padded on either side goes on as it would alone. But padding that was hidden by a mask or
          a bias for the whole cache takes up positions in the calls that give that argument again,
          as it would in one pass. If a call gives `positions`, those are used instead, and are
          stored as whole numbers.
        - A strictly causal mask hides each call's last token. So a later query that is hidden from
          itself in the same way may still see that token.
        - Build a relative bias, such as T5's or ALiBi, for the call's queries and all the keys of
          the cache.

        **Cross-attention.** A call with a context stores its padding too. Later calls project only
        their queries. A later `mask` or `bias` takes the place of the stored one, so it may show
        more of the context. Reading an empty cache raises, or under `jit` gives NaN.

        On a mesh, a new cache is replicated. Split its batch or heads with a rule for
        `"**.cached_*"` in `shard`. A length that `Explicit` axes split is gathered in each call.

        Args:
            batch: The size of the batch axis, or the shape of all of them; `()` for none.
            max_length: The number of tokens to make room for.
            dtype: By default that of mixed precision if it is set up, else of the projections'
                kernels. If none has a `kernel`, it is the layer's dtype, or else float32.
            cross: Make a cache for cross-attention instead. A call with a context, of `max_length`
                tokens, stores its keys and values; a call without one attends to those. A layer
                that was constructed with `cross=True` always makes this kind.

        Examples:
            >>> attention = tm.nn.MultiHeadAttention(8, 4, causal=True, features_in=8).init(0)
            >>> y, attention = attention.with_cache(2, max_length=5).apply(jnp.ones((2, 3, 8)))
            >>> int(attention.cache_index)
            3
        """
        if cross or self.cross:
            check_cross(self)
        elif not self.causal:
            raise ValueError(
                "Only a causal MultiHeadAttention can add tokens to a cache: in this one, earlier "
                "tokens see later ones. Construct it with `causal=True`, or leave it out of the "
                "selection. For cross-attention, construct it with `cross=True`."
            )
        batch = batch if isinstance(batch, Sequence) else [batch]
        sizes = [positive(self, "batch", n) for n in batch]
        sizes.append(positive(self, "max_length", max_length))
        return self.without_cache().replace(**cache.empty_cache(self, sizes, dtype))

    def reset_cache(self) -> Self:
        """A copy whose cache, if it has one, is empty again, and is split as it was."""
        keys, index = self.cached_key, self.cache_index
        if keys is None or index is None:
            return self
        *batch, room = keys.shape[index.ndim : -2]
        return self.with_cache(batch, room, keys.dtype, cross=not self.causal)

    def without_cache(self) -> Self:
        """A copy with no cache, for training, saving or whole sequences."""
        return self.replace(**dict.fromkeys(cache.FIELDS))


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
