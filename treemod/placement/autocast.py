"""Mixed precision: store weights in float32, and compute with them in 16 bits.

One context holds the dtype to compute in. `tm.autocast` sets it, and so does each call of a module
that has had `setup_mixed_precision`. Layers read it when they cast the operands of a product.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding
from numpy.typing import DTypeLike

from treemod.core.arrays import DType
from treemod.core.paths import Site, pass_down, rebuild, walk
from treemod.core.storage import Node, flags_of, storage
from treemod.core.wording import warn
from treemod.placement.declared import device_of
from treemod.placement.devices import (
    META,
    Device,
    Location,
    default_device,
    device_name,
    platform_of,
)
from treemod.placement.dtypes import BFLOAT16, cast, resolve_dtype

N = TypeVar("N", bound=Node)

# The name of the dtype, or None. It is part of jit's cache key, so each value gets its own trace.
CONTEXT = jax.make_user_context(None)

UNCHANGED = contextlib.nullcontext()  # a context that leaves the precision as it is


def autocast(dtype: DTypeLike | None = "bfloat16") -> contextlib.AbstractContextManager[None]:
    """A context in which the products of layers, and `cast_operands`, use `dtype`.

    Stored weights and their gradients keep their dtype. `autocast(None)` turns it off again. If the
    default device cannot compute in `dtype`, it warns and changes nothing. A function that was
    jitted outside the context is traced again inside it.

    | what | here, and after `setup_mixed_precision` |
    |---|---|
    | weights and inputs of `tm.nn`'s matrix and convolution layers, and of `Foreign` | cast |
    | any other parameter, buffer or input | left alone |
    | state | cast back to its own dtype as it is assigned |
    | what `Embed` looks up | the table's dtype, so a residual stream stays float32, as in PyTorch |
    | the arithmetic of norms, of attention's softmax and of recurrent steps | float32 |

    A module and all beneath it are exempt if its class sets `autocast = False`, or if it was
    constructed with its own `dtype=`. That holds in `__call__` and in `tm.forward` methods. So the
    context passes over a whole model that was constructed with `dtype=`, though that model's own
    `setup_mixed_precision` works. `to(dtype)` exempts nothing.

    Even without autocast, JAX multiplies float32 matrices in TF32, with 10 bits of mantissa, on
    NVIDIA's GPUs from Ampere on, and in bfloat16 on a TPU. Outputs then differ from a CPU's from
    about the third digit. For full float32, use `jax.default_matmul_precision("highest")`, or a
    layer's `precision="highest"`.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4).init(0)
        >>> with tm.autocast("bf16"):
        ...     y = layer(np.ones(4, "float32"))
        >>> y.dtype.name, layer.kernel.dtype.name
        ('bfloat16', 'float32')
    """
    return casting_to(None if dtype is None else _usable_or_warn(dtype, default_device()))


def cast_operands(*arrays: Any) -> tuple[Any, ...]:
    """The operands of a product, in the dtype of autocast. Outside autocast, they are unchanged.

    Only floating arrays are cast. Leave out a weight that is broadcast, such as a bias: its
    gradient is a sum, which in bfloat16 stops growing after 256 equal terms.

    For the same reason, to train weights that are stored in 16 bits, widen them before you
    broadcast them. The layers of `tm.nn` add up in float32 either way. Over 16,384 positions, or
    2,048 recurrent steps, their outputs and gradients are tested to be within 2% of float32's.

    Examples:
        >>> class Project(tm.Module):
        ...     w: jax.Array = tm.Parameter.node()
        ...     def __call__(self, x):
        ...         x, w = tm.cast_operands(x, self.w)
        ...         return x @ w
        >>> model, x = Project(jnp.ones((4, 2))).init(0), jnp.ones(4)
        >>> model(x).dtype.name, model.setup_mixed_precision()(x).dtype.name
        ('float32', 'bfloat16')
    """
    name = CONTEXT.value
    return arrays if name is None else tuple(cast(array, np.dtype(name)) for array in arrays)


def set_mixed_precision(module: N, switches: Mapping[str, bool], dtype: DTypeLike | None) -> N:
    """Turn mixed precision on if all `switches` are True. Their keys name them in the error."""
    for name, switch in switches.items():
        if not isinstance(switch, bool | np.bool_):
            raise TypeError(
                f"`{name}` is True or False, not {switch!r}. Give a dtype second: "
                "`setup_mixed_precision(True, 'float16')`."
            )
    dtype = resolve_dtype(BFLOAT16 if dtype is None else dtype)
    chosen = _usable_or_warn(dtype, device_of(module)) if all(switches.values()) else None

    def dtype_for(site: Site, above: DType | None) -> DType | None:
        if site.owner is None and not is_exempt(type(site.value)):
            return above  # the method was called on this module, which overrules its `dtype=`
        return mixed_dtype_beneath(site.value, above)

    # Every module is marked, so that calling a child directly computes as its parent would.
    sites = walk(module)
    dtypes = pass_down(sites, chosen, dtype_for)
    flags = {s: flags_of(s.value)._replace(mixed_dtype=to) for s, to in dtypes.items() if s}
    return rebuild(sites, flags=flags)


def mixed_dtype_beneath(child: Node, parents: DType | None) -> DType | None:
    """The mixed-precision dtype that a child takes from its parent."""
    return None if is_exempt(type(child)) or flags_of(child).keeps_precision else parents


def precision_of(module: Node) -> contextlib.AbstractContextManager[None]:
    """The context in which a module's methods, and so its children, run."""
    flags = storage(module)[1].flags
    if flags.mixed_dtype is None and CONTEXT.value is None:
        return UNCHANGED
    if is_exempt(type(module)) or (flags.keeps_precision and flags.mixed_dtype is None):
        return casting_to(None)
    return UNCHANGED if flags.mixed_dtype is None else casting_to(flags.mixed_dtype)


def casting_to(dtype: DType | None) -> contextlib.AbstractContextManager[None]:
    """`autocast` for a resolved dtype, without asking whether the device can compute in it."""
    return CONTEXT(None if dtype is None else dtype.name)


def compute_dtype(module: Node) -> DType | None:
    """The dtype that autocast asks of a module's products; None if it is off for that module."""
    name = CONTEXT.value
    if name is None or is_exempt(type(module)) or flags_of(module).keeps_precision:
        return None
    return np.dtype(name)


def is_exempt(cls: type) -> bool:
    return getattr(cls, "autocast", True) is False


def autocast_input(module: Node, x: Any) -> Any:
    """The input of a product or a convolution, in the dtype of its weights under autocast."""
    return x if CONTEXT.value is None else cast(x, compute_dtype(module))


def can_compute(device: Location, dtype: DType) -> bool:
    """Whether a device, or the devices of a sharding, can multiply matrices in a dtype."""
    if dtype.itemsize != 2:
        return dtype.itemsize > 2  # JAX does not promote 8-bit floats, so layers cannot mix them
    if device == META:
        return True
    one: Device = next(iter(device.device_set)) if isinstance(device, Sharding) else device
    if platform_of(one) == "tpu":
        return dtype == BFLOAT16
    # NVIDIA's GPUs have bfloat16 from compute capability 8.0 (Ampere).
    capability = getattr(one, "compute_capability", "8") if platform_of(one) == "cuda" else 8
    return dtype != BFLOAT16 or float(capability) >= 8


def _usable_or_warn(dtype: DTypeLike, device: Location) -> DType | None:
    resolved = resolve_dtype(dtype)
    if can_compute(device, resolved):
        return resolved
    warn(
        f"{device_name(device)} cannot compute in {resolved}, so mixed precision is off and the "
        "model stays in float32."
    )
    return None
