"""Name dtypes, and decide which leaves a cast touches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod.core.arrays import ARRAYS, DType
from treemod.core.kinds import BatchStat, Constant, MetricState, OptState, is_kind
from treemod.core.wording import brief, nearest

FLOAT32 = np.dtype("float32")

_SHORT = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SHORT |= {"f16": "float16", "f32": "float32", "f64": "float64"}  # as JAX prints them

# The first three add up over many steps, and in 16 bits a small update would be rounded away.
_NEVER_CAST = (BatchStat, OptState, MetricState, Constant)

_TO_COMPLEX = "For complex weights, use `model.map(lambda w: w.astype('complex64'), tm.Parameter)`."
_TO_INTEGERS = (
    "Integer weights need scales of their own, or most become 0. To store weights in 8 bits, use "
    "`model.to('float8_e4m3fn')`."
)


def resolve_dtype(dtype: DTypeLike, hint: Callable[[], str] = str) -> DType:
    """The floating dtype that `dtype` spells. If it spells none, `hint` ends the error."""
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
    return not is_kind(kind, _NEVER_CAST)


def cast(value: Any, dtype: DType | None, kind: type | None = None) -> Any:
    """A leaf of this kind in `dtype`, if it is one that casts touch."""
    if dtype is None or not is_floating(value) or not follows_casts(kind) or value.dtype == dtype:
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, dtype, sharding=value.sharding)
    return value.astype(dtype)
