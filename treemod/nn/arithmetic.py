"""Helpers for the arithmetic of layers: compile it, and give its arrays their dtypes and shardings.

A layer's `__call__` checks its input and reads its weights in plain Python, where an error can name
the layer. It hands the arrays to a `compiled` function, which never sees the layer.

Products run in the dtype of autocast, and sums and statistics in float32. Whatever repeats a value,
such as a broadcast or a lookup, is a sum in the backward pass. In bfloat16 a sum stops growing
after 256 equal terms, so a value is cast to float32 before it is repeated.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import JAX_OPTIONS, is_tracer
from treemod.core.fields import schema_of
from treemod.core.kinds import Parameter, is_kind
from treemod.module import Module
from treemod.placement.autocast import compute_dtype
from treemod.placement.devices import location
from treemod.placement.dtypes import BFLOAT16, widened
from treemod.placement.explicit import explicit_spec, product
from treemod.run.attributes import read

P = ParamSpec("P")
R = TypeVar("R")

# In newer versions of JAX, True waits until lowering, and leaves a nested `jit` in each jaxpr.
_WHILE_TRACING: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)


def compiled(f: Callable[P, R], *, inline: bool = True) -> Callable[P, R]:
    """`f` under `jax.jit`, with its keyword-only parameters static.

    An eager call is then one dispatch, and all layers with the same shapes and static arguments
    share one trace and one compilation. Inlined, it leaves only its own equations in an outer
    trace. Pass real numbers by position, so that a schedule does not compile at each step.
    """
    return cast(
        Callable[P, R],
        jax.jit(
            f,
            static_argnames=inspect.getfullargspec(f).kwonlyargs,
            inline=inline and _WHILE_TRACING,
        ),
    )


def read_operand(layer: Module, name: str) -> Any:
    """A field of a layer. Autocast casts a parameter, and does so before it is gathered."""
    dtype = compute_dtype(layer)
    if dtype is None or not is_kind(schema_of(type(layer)).kinds.get(name), Parameter):
        return getattr(layer, name)
    return read(layer, name, dtype)


def at_least_float32(x: jax.Array) -> jax.Array:
    """`x` in float32, unless its own dtype is wider."""
    if jnp.issubdtype(x.dtype, jnp.inexact) and x.dtype.itemsize >= 4:
        return x
    return x.astype(jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    """`x` in float32 if it has a narrower floating dtype. Integers stay as they are."""
    return x.astype(widened(x.dtype))


def to_input_dtype(y: jax.Array, like: jax.Array) -> jax.Array:
    """A result back in the dtype of the input, if that was a floating one."""
    return y.astype(like.dtype) if jnp.issubdtype(like.dtype, jnp.floating) else y


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    if bias is None:
        return y
    total = widen(y) + jax.lax.broadcast_to_rank(widen(bias), y.ndim)
    return total.astype(jnp.result_type(y, bias))


def current_precision(precision: jax.lax.PrecisionLike) -> jax.lax.PrecisionLike:
    """The precision or else JAX's default, whose context may end before a derivative is traced."""
    return JAX_OPTIONS.jax_default_matmul_precision if precision is None else precision


def tangent_of(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """`jax.jvp`'s tangent, where some may be symbolic zeros. No array is kept for their sake."""
    leaves, treedef = jax.tree.flatten(primals)
    changes = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if type(x) is not SymbolicZero}

    def of_moved(moved: dict[int, jax.Array]) -> Any:
        return f(*treedef.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves)))

    return jax.jvp(of_moved, ({i: leaves[i] for i in changes},), (changes,))[1]


def is_on_one_cpu(*arrays: jax.Array) -> bool:
    """Whether to choose the form of an operation that XLA's CPU compiler runs fastest."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    return all(mesh.empty for mesh in meshes) and jax.default_backend() == "cpu"


def has_few_rows(x: jax.Array) -> bool:
    """As in decoding, where most of a product's time goes to reading its other operand."""
    return isinstance(rows := math.prod(x.shape[:-1]), int) and rows <= 32


def dense(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    precision: jax.lax.PrecisionLike,
    axis: int = 0,
) -> jax.Array:
    """`x @ kernel + bias`, over the last axis of `x` and this `axis` of the kernel.

    With several batch axes, a CPU transposes the output's gradient in memory to get the kernel's.
    So they are merged, but not on a mesh, where that would gather an array split along the second.
    """
    if x.ndim > 2 and is_on_one_cpu(x, kernel):
        y = dense(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), kernel, bias, precision, axis)
        return y.reshape(*x.shape[:-1], y.shape[-1])
    if x.dtype == kernel.dtype == BFLOAT16 and has_few_rows(x) and is_on_one_cpu(x, kernel):
        return add_bias(_bfloat16_product(x, kernel, axis, current_precision(precision)), bias)
    return add_bias(product(x, kernel.T if axis else kernel, precision), bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _bfloat16_product(x: jax.Array, kernel: jax.Array, axis: int, precision: Any) -> jax.Array:
    """Unless it is asked for a float32 result, a CPU first copies the kernel to float32."""
    y = jnp.tensordot(x, kernel, (-1, axis), precision=precision, preferred_element_type="float32")
    return y.astype(x.dtype)


@functools.partial(_bfloat16_product.defjvp, symbolic_zeros=True)
def _bfloat16_product_jvp(
    axis: int, precision: Any, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    plain = functools.partial(jnp.tensordot, axes=(-1, axis), precision=precision)
    return plain(*primals), tangent_of(plain, primals, tangents)


def on_mesh_of(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The weight, replicated over the mesh of a sharded input. JAX needs that for its gradient."""
    if any(explicit_spec(x)) and not any(explicit_spec(weight)):
        return jax.sharding.reshard(weight, jax.typeof(x).sharding.update(spec=PartitionSpec()))
    return weight


def convert_like(like: jax.Array, x: jax.Array) -> jax.Array:
    """`x` with the dtype and the `Explicit` sharding of `like`, which has the same rank."""
    if (spec := explicit_spec(like)) != explicit_spec(x):
        mesh = jax.typeof(like if any(spec) else x).sharding.mesh
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))
    return x.astype(like.dtype)


def zeros_in_place_of(old: Any, dtype: jax.typing.DTypeLike) -> jax.Array | jax.ShapeDtypeStruct:
    """Zeros of an array's shape, with the same device or sharding."""
    if isinstance(old, jax.ShapeDtypeStruct):
        return old.update(dtype=dtype)
    if is_tracer(old):  # on `Auto` axes, only an operation on the array passes its sharding on
        return jnp.where(False, old, jnp.zeros_like(old)).astype(dtype)
    return jnp.zeros(
        old.shape, dtype, device=old.sharding if getattr(old, "committed", 0) else None
    )


def full_beside(
    weight: Any, shape: tuple[int, ...], value: float, dtype: jax.typing.DTypeLike
) -> jax.Array | jax.ShapeDtypeStruct:
    """A constant array on the device or the mesh of a weight; for a meta weight, only its shape."""
    if isinstance(weight, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, dtype)
    if weight is None or (place := location(weight)) is None or not weight.committed:
        return jnp.full(shape, value, dtype)
    if isinstance(place, NamedSharding):
        place = place.update(spec=PartitionSpec())
    return jnp.full(shape, value, dtype, device=place)
