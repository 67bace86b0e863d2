"""Multi-head attention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.arrays import is_tracer
from treemod.core.kinds import Cache
from treemod.core.storage import fields_of, flags_of
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn import cache
from treemod.nn.checks import ArrayInput, as_array, number_between, positive
from treemod.nn.dot_product import (
    CUDNN_KERNEL,
    attend,
    attend_without_dropout,
    rotate_by_position,
    usual_frequencies,
)
from treemod.nn.dropout import Dropout
from treemod.nn.layer import Init, Layer, Settings, with_values
from treemod.nn.linear import KERNEL_INIT, Linear
from treemod.nn.masks import (
    KeyView,
    checked_pairwise,
    with_finite_padding,
    with_finite_values,
    within_window,
)
from treemod.placement.autocast import compute_dtype
from treemod.placement.declared import is_meta_device
from treemod.placement.devices import DeviceLike
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe

T = TypeVar("T")

# The settings that the contents of a cache depend on.
_CACHED_FOR = ("causal", "rotary", "rotary_base", "rotary_frequencies", "window", "cross")


class MultiHeadAttention(Layer):
    """Scaled dot-product attention over inputs of shape `(*batch, length, features)`.

    Its projections are the `Linear` children `query`, `key`, `value` and `out`, with the heads
    side by side on their last axis, as in PyTorch.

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
        scale: Multiplies the logits; by default `1 / sqrt(head_dim)`.
        query_norm: A module, such as `RMSNorm()`, for each head of queries, before any rotation.
        key_norm: Likewise for the keys.
        rotary: Whether to rotate queries and keys by their positions. The two halves of a head
            are paired, as in Hugging Face's Llama.
        rotary_base: The base of the rotations' wavelengths, also known as `rope_theta`.
        rotary_frequencies: The angle for each of a head's `head_dim / 2` pairs at position 1, in
            place of those from `rotary_base`, as in Llama 3. It implies `rotary`.
        dropout_rate: The probability of dropping each attention weight in training. While it is
            dropping, the layer forms the weights in full and `implementation` is not used.
        features_in: The width of the inputs; by default `init` infers it.
        kv_features_in: The width of the keys' and values' inputs, if it is not `features_in`.
        use_bias: Whether the projections add a bias.
        kernel_init: Draws the kernels.
        out_kernel_init: Draws the kernel of `out`; by default `kernel_init` does.
        bias_init: Draws the biases.
        implementation: `"cudnn"` for NVIDIA's fused kernel, which needs 16 bits and never forms
            the weights in full. `init`, `tabulate` and meta models do without it.
        precision: The precision of all products outside that kernel, as in `jax.numpy.matmul`.

    Examples:
        Four query heads share one head of keys and values.

        >>> attention = tm.nn.MultiHeadAttention(8, 4, num_kv_heads=1, features_in=8).init(0)
        >>> attention.query.kernel.shape, attention.key.kernel.shape
        ((8, 8), (8, 2))
        >>> attention(jnp.ones((2, 3, 8))).shape
        (2, 3, 8)
    """

    cached_key: jax.Array | None = Cache.node(init=False)
    cached_value: jax.Array | None = Cache.node(init=False)
    cache_index: jax.Array | None = Cache.node(init=False)
    cached_padding: jax.Array | None = Cache.node(init=False)
    cached_shift: jax.Array | None = Cache.node(init=False)

    cross = cast(bool | None, None)
    window = cast(int | None, None)
    scale = cast(float | None, None)
    rotary_frequencies = cast(tuple[float, ...] | None, None)
    query_norm = key_norm = cast(Any, None)
    _optional_settings = (
        "window",
        "scale",
        "rotary_frequencies",
        "query_norm",
        "key_norm",
        "cross",
    )
    _added_fields = (
        ("precision", "implementation"),
        ("cached_shift", "cache_index"),
        ("cached_padding", "cache_index"),
    )
    _replaceable = (*_CACHED_FOR, "scale", "implementation")
    _copy_counter = "cache_index"  # `fitted_to_stack` reads this

    def __init__(
        self,
        features_out: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        qkv_features: int | None = None,
        causal: bool = False,
        cross: bool = False,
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
        self._check_settings()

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
        self._store_optional(
            window=None if window is None else positive(self, "window", window),
            scale=None if scale is None else number_between(self, "scale", scale, 0),
            rotary_frequencies=self._checked_frequencies(rotary_frequencies),
            query_norm=_checked_norm("query_norm", query_norm),
            key_norm=_checked_norm("key_norm", key_norm),
            cross=bool(cross) or None,
        )
        if cross:
            self._check_cross()

    @property
    def head_dim(self) -> int:
        """The width of one head."""
        return self.qkv_features // self.num_heads

    @property
    def cache_lengths(self) -> jax.Array | None:
        """Each row's number of tokens in the cache, without its padding; None with no cache."""
        return None if self.cached_key is None else cache.lengths(self)

    @property
    def _has_positions(self) -> bool:
        return self.rotary or self._option("window") is not None

    def _checked_frequencies(self, given: Any) -> tuple[float, ...] | None:
        if given is None:
            return None
        if not is_tracer(given) and np.shape(given) == (self.head_dim // 2,):
            array = np.asarray(given)
            if jnp.issubdtype(array.dtype, jnp.number) and np.isfinite(array).all():
                return tuple(map(float, array))
        raise ValueError(
            f"MultiHeadAttention needs {self.head_dim // 2} finite numbers for "
            f"`rotary_frequencies`, one for each pair of a head's features, not {brief(given)}. "
            "They are a setting, so compute them with NumPy."
        )

    def _check_settings(self) -> None:
        if self.implementation not in (None, "xla", "cudnn"):
            raise ValueError(
                f"MultiHeadAttention has no `implementation` {brief(self.implementation)}. Use "
                "'cudnn' for flash attention on an NVIDIA GPU, or leave it out."
            )
        if self.qkv_features % self.num_heads:
            raise ValueError(
                f"MultiHeadAttention cannot split {self.qkv_features} features into "
                f"{self.num_heads} heads. The width comes first, then `num_heads`, which must "
                "divide it (or `qkv_features`, if given)."
            )
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"MultiHeadAttention cannot share {self.num_kv_heads} key heads among "
                f"{self.num_heads} query heads. `num_kv_heads` must divide `num_heads`."
            )
        if self.rotary and self.head_dim % 2:
            raise ValueError(
                "MultiHeadAttention rotates features in pairs, so `rotary` needs heads of even "
                f"width, not {self.head_dim}. Change `num_heads` or `qkv_features`."
            )

    def _check_cross(self) -> None:
        if self.causal or self._has_positions:
            raise ValueError(
                "`cross=True` is for cross-attention, but this MultiHeadAttention is causal, is "
                "rotary or has a window. Leave out `cross`, or give it only to cross-attention."
            )

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        if "cross" in settings:
            settings = settings | {"cross": settings["cross"] or None}
        drops = "rotary_base" in changed or ("rotary" in changed and not settings["rotary"])
        drops = drops and "rotary_frequencies" in self._options
        return settings | {"rotary_frequencies": None} if drops else settings

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        cache.check_edit(old, {name: fields_of(self).get(name) for name in names}, "")
        return super()._after_replace(old, names)

    def _check_edit(self, changes: Mapping[str, Any], path: str) -> None:
        cache.check_edit(self, changes, path)

    def _after_update(self, before: Mapping[str, Any]) -> None:
        cache.check_visit(self, before.get("cache_index"))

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

        Args:
            inputs_q: The queries' input.
            inputs_k: The keys' input, for cross-attention; by default `inputs_q`.
            inputs_v: The values' input; by default `inputs_k`.
            mask: Booleans, True where a query may see a key, with the axes
                `(*batch, heads, queries, keys)`, any of which may be 1, or `(queries, keys)`.
                With a cache, `keys` is all `max_length`; a mask of padding, with one row for each
                example, may cover just this call's tokens. A query that sees nothing gets zeros.
            bias: Added to the logits; shaped like `mask`, but with a cache always for all of it.
                `-inf`, or the lowest float, hides a key just as `mask` does.
            positions: For `rotary` and `window`, of shape `(length,)` or `(*batch, length)`. By
                default they count from 0, or on from each row's last token in the cache.
        """
        inputs = x_q, x_k, x_v = self._checked_inputs(inputs_q, inputs_k, inputs_v)
        has_cache, length = self.cached_key is not None, x_q.shape[-2]
        appends, is_stored = has_cache and self.causal, has_cache and not self.causal
        keys = x_k.shape[-2]
        if has_cache:
            keys = cache.checked_room(self, x_q, None if inputs_k is None else x_k)
        pairs, own = (*x_q.shape[:-2], self.num_heads, length, keys), length if appends else keys
        view = KeyView(
            checked_pairwise(self, "mask", mask, pairs, own),
            checked_pairwise(self, "bias", bias, pairs, own),
            self._checked_positions(x_q, positions),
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
            is_banded = causal and positions is None  # so a window needs no mask
            view = view._replace(positions=places, key_positions=None if is_banded else places)

        query = self._heads(self.query(x_q), "query_norm", self.num_heads, view.positions)
        if is_stored and inputs_k is None:
            key, value, view = cache.stored_context(self, query, view)
        else:
            key = self._heads(self.key(x_k), "key_norm", self.num_kv_heads, view.positions)
            value = self.value(x_v).reshape(key.shape)
            if slots is not None:
                key, value = cache.append(self, slots, key, value)
            elif is_stored:
                key, value, view = cache.store_context(self, key, value, view)
            elif is_masked or causal or self._option("window"):
                key, value = with_finite_values(key, value)
        y = self._attend(query, key, value, view, causal)
        if has_cache:  # under a transform, a cache that is full or empty cannot raise
            fits = self.cache_index != 0 if slots is None else slots[:, None] < jnp.asarray(keys)
            y = jnp.where(jax.lax.broadcast_to_rank(fits, y.ndim), y, jnp.nan)
        return self.out(y)

    def _heads(self, x: jax.Array, norm_name: str, count: int, positions: Any) -> jax.Array:
        """Projected queries or keys, with an axis for the heads, normalized and rotated."""
        x = x.reshape(*x.shape[:-1], count, self.head_dim)
        if (norm := self._option(norm_name)) is not None:
            # A norm of the user's own may promote the heads to the dtype of its weights.
            is_cast = isinstance(norm, Module) and compute_dtype(norm) is not None
            x = norm(x).astype(x.dtype) if is_cast else norm(x)
        if not self.rotary:
            return x
        own = self._option("rotary_frequencies")
        speeds = np.array(own) if own else usual_frequencies(self.head_dim, self.rotary_base)
        return rotate_by_position(x, positions, speeds)

    def _attend(
        self, query: jax.Array, key: jax.Array, value: jax.Array, view: KeyView, causal: bool
    ) -> jax.Array:
        mask, dropout, window = view.mask, self.dropout, self._option("window")
        if window and view.key_positions is not None:
            places = view.positions, view.key_positions
            mask, window = within_window(mask, *places, window=window, rank=query.ndim), None
        dropping = dropout and dropout.training and not dropout.frozen
        return (attend if dropping else attend_without_dropout)(
            query,
            key,
            value,
            mask,
            view.bias,
            causal=causal,
            window=window,
            scale=self._option("scale"),
            dropout=dropout if dropping else None,
            fused=not dropping and self._uses_cudnn(query, key, value),
            precision=self.precision,
        ).reshape(*query.shape[:-2], self.qkv_features)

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

    def _checked_inputs(
        self, inputs_q: ArrayInput, inputs_k: ArrayInput | None, inputs_v: ArrayInput | None
    ) -> list[jax.Array]:
        if inputs_k is None and inputs_v is not None:
            raise TypeError(
                f"{describe(self)} got `inputs_v` without `inputs_k`. For cross-attention, call "
                "`attention(x, context)`."
            )
        if inputs_k is None and self._option("cross") and self.cached_key is None:
            raise TypeError(
                f"{describe(self)} is cross-attention, so it needs a context: `attention(x, "
                "context)`. To pass that only in the first call, use `with_cache`."
            )
        if inputs_k is not None and as_array(self, inputs_k).dtype == bool:
            raise TypeError(
                f"{describe(self)} got booleans for `inputs_k`. Pass a mask by name: `mask=...`."
            )
        inputs_k = _or_default(inputs_k, inputs_q)
        inputs_v = _or_default(inputs_v, inputs_k)
        arrays = {id(x): as_array(self, x, min_rank=2) for x in (inputs_q, inputs_k, inputs_v)}
        q, k, v = (arrays[id(x)] for x in (inputs_q, inputs_k, inputs_v))  # one input stays one
        if q.shape[:-2] != k.shape[:-2] or k.shape[:-1] != v.shape[:-1]:
            raise ValueError(
                f"{describe(self)} needs the same batch axes in all its inputs, and as many values "
                f"as keys, but got the shapes {q.shape}, {k.shape} and {v.shape}."
            )
        if (self.causal or self._has_positions) and q.shape[-2] != k.shape[-2]:
            what = "is causal" if self.causal else "is rotary" if self.rotary else "has a window"
            raise ValueError(
                f"{describe(self)} {what}, so its queries and keys share positions, but got "
                f"{q.shape[-2]} and {k.shape[-2]} of them. To decode step by step, use "
                "`with_cache`; for cross-attention, a layer without that setting."
            )
        return [q, k, v]

    def _checked_positions(self, x: jax.Array, given: ArrayInput | None) -> jax.Array | None:
        if given is None:
            return None
        if not self._has_positions:
            raise TypeError(
                f"{describe(self)} got `positions`, which only `rotary=True` and `window` use."
            )
        positions, each = as_array(self, given), x.shape[:-1]
        if positions.shape not in (each, each[-1:], (1,) * (len(each) - 1) + each[-1:]):
            raise ValueError(
                f"{describe(self)} expected `positions` of shape {each} or {each[-1:]}, but got "
                f"{positions.shape}."
            )
        if self._option("window") and not jnp.issubdtype(positions.dtype, jnp.integer):
            raise TypeError(
                f"{describe(self)} measures its window in `positions`, so it needs integers, not "
                f"{brief(positions)}. To stretch the rotations, use `rotary_frequencies`."
            )
        return positions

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

        A token that is hidden as it is added is padding, and stays hidden in later calls. Each
        row's positions go on from its last token that is not padding.

        Args:
            batch: The size of the batch axis, or the shape of all of them; `()` for none.
            max_length: The number of tokens to make room for.
            dtype: By default that of mixed precision if it is set up, else of the weights.
            cross: Make a cache for cross-attention instead. A call with a context, of `max_length`
                tokens, stores its keys and values; a call without one attends to those. A layer
                that was constructed with `cross=True` always makes this kind.

        Examples:
            >>> attention = tm.nn.MultiHeadAttention(8, 4, causal=True, features_in=8).init(0)
            >>> y, attention = attention.with_cache(2, max_length=5).apply(jnp.ones((2, 3, 8)))
            >>> int(attention.cache_index)
            3
        """
        if cross or self._option("cross"):
            self._check_cross()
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
        cross = {} if self.causal else {"cross": True}  # a subclass's method may not take it
        return self.with_cache(batch, room, keys.dtype, **cross)

    def without_cache(self) -> Self:
        """A copy with no cache, for training, saving or whole sequences."""
        return self.replace(**dict.fromkeys(cache.FIELDS))


def _checked_norm(name: str, norm: T) -> T:
    if isinstance(norm, type) or not (norm is None or callable(norm)):
        raise TypeError(
            f"MultiHeadAttention needs a module for `{name}`, such as `tm.nn.RMSNorm()`, not "
            f"{brief(norm)}."
        )
    return norm


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
