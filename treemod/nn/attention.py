"""Multi-head attention, and its key-value cache."""

from collections.abc import Sequence
from typing import Any, Literal, Self, TypeVar

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.arrays import ARRAYS
from treemod.core.kinds import Cache
from treemod.core.storage import fields_of, flags_of
from treemod.core.wording import brief, warn
from treemod.module import Module
from treemod.nn.cache import cache_mask, check_room, write_slots
from treemod.nn.checks import USUAL_DTYPES, ArrayInput, as_array, number_between, positive
from treemod.nn.dot_product import attend, attend_without_dropout, rotate_by_position
from treemod.nn.dropout import Dropout
from treemod.nn.layer import Layer
from treemod.nn.linear import KERNEL_INIT, Linear
from treemod.nn.masks import checked_pairwise, with_finite_padding, with_finite_values
from treemod.nn.resharding import convert_like, full_beside
from treemod.nn.weighted import Init
from treemod.placement.declared import is_meta_device
from treemod.placement.devices import DeviceLike
from treemod.placement.dtypes import FLOAT32, resolve_dtype
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe

T = TypeVar("T")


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
        rotary: Whether to rotate queries and keys by their positions. The two halves of a head
            are paired, as in Hugging Face's Llama.
        rotary_base: The base of the rotations' wavelengths, also known as `rope_theta`.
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

    _added_fields = (("precision", "implementation"), ("cached_padding", "cache_index"))
    _replaceable = ("causal", "rotary", "rotary_base", "implementation")

    def __init__(
        self,
        features_out: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        qkv_features: int | None = None,
        causal: bool = False,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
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
        self.causal, self.rotary = bool(causal), bool(rotary)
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
        self.cached_key = self.cached_value = self.cache_index = self.cached_padding = None

    @property
    def head_dim(self) -> int:
        """The width of one head."""
        return self.qkv_features // self.num_heads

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

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        now, before = fields_of(self), fields_of(old)
        for name in ("causal", "rotary", "rotary_base"):
            if now.get("cached_key") is not None and name in changed and now[name] != before[name]:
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
                With a cache, `keys` is its `max_length`. A query that may see nothing gets zeros.
            bias: Added to the logits; shaped like `mask`. `-inf`, or the lowest float, hides a key
                just as `mask` does.
            positions: For `rotary`, of shape `(length,)` or `(*batch, length)`. By default they
                count from 0, or on from the tokens in the cache.
        """
        inputs = x_q, x_k, x_v = self._checked_inputs(inputs_q, inputs_k, inputs_v)
        cache, index = self.cached_key, self.cache_index
        slots = None if index is None else index + jnp.arange(x_q.shape[-2])
        keys = x_k.shape[-2] if cache is None else cache.shape[-3]
        pairs = (*x_q.shape[:-2], self.num_heads, x_q.shape[-2], keys)
        mask = checked_pairwise(self, "mask", mask, pairs)
        bias = checked_pairwise(self, "bias", bias, pairs)
        is_masked = mask is not None or bias is not None
        if is_masked and slots is None:  # a later call may show a cached token that this one hides
            finite = {id(x): with_finite_padding(x, mask, bias) for x in (x_k, x_v)}
            x_q, x_k, x_v = (finite.get(id(x), x) for x in inputs)
        query = self.query(x_q).reshape(*x_q.shape[:-1], self.num_heads, self.head_dim)
        key = self.key(x_k).reshape(*x_k.shape[:-1], self.num_kv_heads, self.head_dim)
        value = self.value(x_v).reshape(key.shape)
        if self.rotary or positions is not None:
            positions = self._checked_positions(x_q, positions, slots)
            query, key = (rotate_by_position(x, positions, self.rotary_base) for x in (query, key))
        if is_masked or self.causal:
            key, value = with_finite_values(key, value)
        if slots is not None:
            key, value, mask = self._append_to_cache(key, value, slots, mask, bias)
        dropout = self.dropout
        dropping = dropout and dropout.training and not dropout.frozen
        y = (attend if dropping else attend_without_dropout)(
            query,
            key,
            value,
            mask,
            bias,
            causal=self.causal and slots is None,
            dropout=dropout if dropping else None,
            fused=not dropping and self._uses_cudnn(query, key, value),
            precision=self.precision,
        ).reshape(*x_q.shape[:-1], self.qkv_features)
        if slots is not None:  # under a transform, an overflow cannot raise
            y = jnp.where(jax.lax.broadcast_to_rank(slots[:, None] < keys, y.ndim), y, jnp.nan)
        return self.out(y)

    def _uses_cudnn(self, *heads: jax.Array) -> bool:
        if self.implementation != "cudnn":
            return False
        if is_dry_run(self) or is_meta_device(flags_of(self).device):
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
        if (self.causal or self.rotary) and q.shape[-2] != k.shape[-2]:
            raise ValueError(
                f"{describe(self)} is {'causal' if self.causal else 'rotary'}, so its queries and "
                f"keys share positions, but got {q.shape[-2]} and {k.shape[-2]} of them. To decode "
                "step by step, use `with_cache`; for cross-attention, a layer that is neither."
            )
        return [q, k, v]

    def _checked_positions(
        self, x: jax.Array, given: ArrayInput | None, slots: jax.Array | None
    ) -> jax.Array:
        if given is None:
            return jnp.arange(x.shape[-2]) if slots is None else slots
        if not self.rotary:
            raise TypeError(f"{describe(self)} got `positions`, which only `rotary=True` uses.")
        positions, each = as_array(self, given), x.shape[:-1]
        if positions.shape not in (each, each[-1:], (1,) * (len(each) - 1) + each[-1:]):
            raise ValueError(
                f"{describe(self)} expected `positions` of shape {each} or {each[-1:]}, but got "
                f"{positions.shape}."
            )
        return positions

    def _append_to_cache(
        self,
        key: jax.Array,
        value: jax.Array,
        slots: jax.Array,
        mask: jax.Array | None,
        bias: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Add keys and values to the cache. Return all that it holds, and the mask for them."""
        keys, values, index = self.cached_key, self.cached_value, self.cache_index
        assert keys is not None and values is not None and index is not None
        check_room(self, keys, index, key)
        keys, values = write_slots(keys, key, slots), write_slots(values, value, slots)
        self.cached_key, self.cached_value, self.cache_index = keys, values, index + len(slots)
        padding, shape = self.cached_padding, (*keys.shape[:-1], 1)
        if padding is not None and padding.shape == shape:
            self.cached_padding, mask = cache_mask(padding, slots, mask, bias)
        else:  # the keys were put in by hand, or pickled by version 0.1
            if padding is not None:
                warn(
                    f"{describe(self)} has forgotten its padding, because `cached_key` was resized "
                    "without `cached_padding`. Change all of it: `model.map(f, '**.cached_*')`."
                )
            _, mask = cache_mask(jnp.zeros(shape, jnp.uint8), slots, mask, bias)
        return convert_like(key, keys), convert_like(value, values), mask

    def with_cache(
        self, batch: int | Sequence[int], max_length: int, dtype: DTypeLike | None = None
    ) -> Self:
        """A copy with an empty key-value cache, in place of any that it had.

        Each `apply` then adds its tokens to the cache and attends to all so far, whose number is
        `cache_index`. Going past `max_length` raises. Under `jit` or in a `Scan`, where the count
        cannot be seen, the tokens that don't fit give NaN, and the cache stays as it was.

        A token that is hidden as it is added is padding, and stays hidden in later calls.

        Args:
            batch: The size of the batch axis, or the shape of all of them; `()` for none.
            max_length: The number of tokens to make room for.
            dtype: By default that of mixed precision if it is set up, else of the weights.

        Examples:
            >>> attention = tm.nn.MultiHeadAttention(8, 4, causal=True, features_in=8).init(0)
            >>> y, attention = attention.with_cache(2, max_length=5).apply(jnp.ones((2, 3, 8)))
            >>> int(attention.cache_index)
            3
        """
        if not self.causal:
            raise ValueError(
                "Only a causal MultiHeadAttention can have a cache: in this one, earlier tokens "
                "see later ones. Construct it with `causal=True`, or leave it out of the selection."
            )
        sizes = batch if isinstance(batch, Sequence) else [batch]
        batch = [positive(self, "batch", size) for size in sizes]
        kernel = self._first_kernel()
        stack = kernel.shape[:-2]  # inside Scan, every leaf has a leading axis
        heads = (*stack, *batch, positive(self, "max_length", max_length), self.num_kv_heads)
        of_weights = kernel.dtype if kernel.dtype in USUAL_DTYPES else FLOAT32
        dtype = resolve_dtype(
            _or_default(dtype, _or_default(flags_of(self).mixed_dtype, of_weights))
        )
        return self.without_cache().replace(
            cached_key=full_beside(kernel, (*heads, self.head_dim), 0, dtype),
            cached_value=full_beside(kernel, (*heads, self.head_dim), 0, dtype),
            cache_index=full_beside(kernel, stack, 0, jnp.int32),
            cached_padding=full_beside(kernel, (*heads, 1), 0, jnp.uint8),
        )

    def reset_cache(self) -> Self:
        """A copy whose cache, if it has one, is empty again."""
        keys, index = self.cached_key, self.cache_index
        if keys is None or index is None:
            return self
        return self.with_cache(keys.shape[index.ndim : -3], keys.shape[-3], keys.dtype)

    def without_cache(self) -> Self:
        """A copy with no cache, for training, saving or whole sequences."""
        return self.replace(
            cached_key=None, cached_value=None, cache_index=None, cached_padding=None
        )

    def _first_kernel(self) -> Any:
        for layer in self.named_modules().values():
            if isinstance(kernel := fields_of(layer).get("kernel"), ARRAYS):
                return kernel
        raise RuntimeError(
            "This MultiHeadAttention is not initialized. Call `model = model.init(key, inputs)` "
            "before `with_cache`."
        )


def _or_default(value: T | None, default: T) -> T:
    return default if value is None else value
