"""Name dtypes, decide which leaves a cast touches, and refuse a cast that overflows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod.core.arrays import ARRAYS, DType, is_tracer
from treemod.core.kinds import (
    BatchStat,
    Buffer,
    Cache,
    Constant,
    MetricState,
    OptState,
    Parameter,
    is_kind,
)
from treemod.core.paths import Site
from treemod.core.wording import brief, nearest

FLOAT32, BFLOAT16 = np.dtype("float32"), np.dtype(jnp.bfloat16)

_SHORT = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SHORT |= {"f16": "float16", "f32": "float32", "f64": "float64"}  # as JAX prints them

# A cast does not even widen these.
_NEVER_CAST = (BatchStat, OptState, MetricState, Constant)

_TO_COMPLEX = "For complex weights, use `model.map(lambda w: w.astype('complex64'), tm.Parameter)`."
_TO_INTEGERS = (
    "Integer weights need scales of their own, or most become 0. To store weights in 8 bits, use "
    "`model.to('float8_e4m3fn')`."
)


def resolve_dtype(dtype: DTypeLike, hint: Callable[[], str] = str) -> DType:
    """The floating dtype that `dtype` spells. If it spells none, `hint()` is added to the error.

    Any spelling of NumPy's or JAX's works, such as "half", and so do "bf16", "fp16" and "fp32".
    float64 needs JAX's x64 mode. Integers are refused, since they mean nothing without scales.
    """
    if dtype is float:  # JAX reads `float` as its default floating dtype
        return np.dtype(jax.dtypes.canonicalize_dtype(float))
    text = dtype.strip().lower() if isinstance(dtype, str) else None
    try:
        resolved = np.dtype(dtype if text is None else _SHORT.get(text, text))
    except (TypeError, ValueError, SyntaxError):
        names = ["bfloat16", "float16", "float32", "float64", "half", "bf16", "fp16", "fp32"]
        error = TypeError if text is None else ValueError
        raise error(
            f"{brief(dtype)} is not a dtype.{nearest(text or '', names)} "
            f"The usual ones are {', '.join(names)}.{hint()}"
        ) from None
    if not jnp.issubdtype(resolved, jnp.floating) or resolved.itemsize > 8:
        raise ValueError(
            f"A module's dtype is a floating one, such as float32 or bfloat16, not {resolved}. "
            + (_TO_COMPLEX if resolved.kind == "c" else _TO_INTEGERS)
        )
    if resolved == np.float64 and jax.dtypes.canonicalize_dtype(resolved) != resolved:
        raise ValueError(
            "float64 needs JAX's x64 mode, without which arrays would stay float32. Call "
            "`jax.config.update('jax_enable_x64', True)` first, or use float32."
        )
    return np.dtype(resolved.type)  # in this machine's byte order


def is_floating(value: object) -> bool:
    return isinstance(value, ARRAYS) and jnp.issubdtype(value.dtype, jnp.floating)


def widened(dtype: DType) -> DType:
    """float32 in place of a narrower floating dtype; any other as it is."""
    return FLOAT32 if dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating) else dtype


def follows_casts(kind: type | None) -> bool:
    """Whether a cast may narrow a leaf of this kind.

    Other state and logs may be running sums, which stop growing in 16 bits. A cast only widens
    those, and leaves a `Constant`, `BatchStat`, `OptState` or `MetricState` alone altogether.
    """
    return is_kind(kind, (Parameter, Cache, Buffer)) and not is_kind(kind, Constant)


def _is_changed_by_cast(value: Any, dtype: DType | None, kind: type | None) -> bool:
    if dtype is None or not is_floating(value) or value.dtype == dtype:
        return False
    widens = dtype.itemsize > max(value.dtype.itemsize, 2)
    return follows_casts(kind) or (widens and not is_kind(kind, _NEVER_CAST))


def cast(value: Any, dtype: DType | None, kind: type | None = Parameter) -> Any:
    """A leaf in `dtype`, if casts apply to its kind. It is not checked for overflow."""
    if not _is_changed_by_cast(value, dtype, kind):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=value.sharding)
    return value.astype(dtype)


def cast_leaves(sites: Sequence[Site], dtypes: Sequence[DType | None]) -> list[Any]:
    """The value of each site in its dtype. Raises if one overflows.

    A traced value cannot be checked, so it becomes infinite or NaN, as with `astype`.
    """
    values, overflows = [], []
    for site, dtype in zip(sites, dtypes, strict=True):
        value, overflow = _cast_and_check(site.value, dtype, site.kind)
        values.append(value)
        overflows.append(overflow)
    # The host waits once, after every cast has been started.
    for site, value, overflow in zip(sites, values, jax.device_get(overflows), strict=True):
        if overflow:
            limit = float(jnp.finfo(value.dtype).max)
            raise OverflowError(
                f"Cannot cast {repr(site.path) if site.path else 'an array'} to {value.dtype}: it "
                f"has values beyond {limit:g}, which would become infinite or NaN. Use bfloat16, "
                f"or clip them first with `x.clip(-{limit:g}, {limit:g})`. Casts leave a field "
                "alone that is declared with `tm.Constant.node()`."
            )
    return values


def cast_array(array: Any, dtype: DType | None, path: str) -> Any:
    """`cast_leaves` for one array, whatever its kind."""
    site = Site(path, array)
    site.kind = Parameter
    return cast_leaves([site], [dtype])[0]


def _cast_and_check(value: Any, dtype: DType | None, kind: type | None) -> tuple[Any, Any]:
    """The cast value, and whether it overflowed; None if that was not checked."""
    can_overflow = dtype is not None and dtype.itemsize < 4 and dtype != BFLOAT16
    is_concrete = not is_tracer(value) and type(value) is not jax.ShapeDtypeStruct
    if not can_overflow or not is_concrete or not _is_changed_by_cast(value, dtype, kind):
        return cast(value, dtype, kind), None
    if isinstance(value, jax.Array):
        with jax.ensure_compile_time_eval():  # a trace, such as that of `init`, may be open
            return _cast_on_device(value, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = cast(value, dtype)
    return narrow, overflowed(value, narrow)


@functools.partial(jax.jit, static_argnums=1)
def _cast_on_device(value: jax.Array, dtype: DType) -> tuple[jax.Array, jax.Array]:
    """Cast and check in one program, so that this compiles no more often than `astype` would."""
    narrow = jax.lax.optimization_barrier(value.astype(dtype))  # or XLA may test the wide values
    return narrow, overflowed(value, narrow, jnp)


def overflowed(before: Any, after: Any, xp: Any = np) -> Any:
    """Whether a cast made a number infinite or NaN, or an infinity NaN. `xp` is `np` or `jnp`."""
    return xp.where(
        xp.isfinite(before), ~xp.isfinite(after), xp.isinf(before) & xp.isnan(after)
    ).any()
