"""Turn an array on the host into a leaf like the one that it replaces, in the right place."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from treemod.checkpoint.format import HostArray, category
from treemod.core.arrays import DType
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.spec import Flags
from treemod.core.storage import flags_of
from treemod.placement.declared import declared_device, destination, inherited, is_meta_device
from treemod.placement.devices import Target, is_abstract, simplest
from treemod.placement.dtypes import overflowed
from treemod.placement.sharding import Partitioning
from treemod.run.sampling import aligned_empty
from treemod.run.scope import describe


def redeclared(tree: Any, device: Target | None) -> Any:
    """`tree`, declaring `device` if one is given, else whatever it would if it were not meta."""
    sites = walk(tree)
    flags: dict[Site, Flags] = {}
    for site in sites:
        if site.role is not Role.MODULE:
            continue
        old = flags_of(site.value)
        if device is not None:
            flags[site] = old._replace(device=device, own_device=site.owner is None)
        elif isinstance(old.device, Partitioning) and old.device.meta:
            if is_abstract(old.device):
                raise ValueError(
                    f"Cannot load into {describe(site.value, site.path)}: its mesh is abstract, "
                    "and has no devices. `shard` it over a real mesh, or give `device`."
                )
            flags[site] = old._replace(device=Partitioning(old.device.mesh, old.device.rules))
        elif is_meta_device(old.device):
            flags[site] = old._replace(device=None, own_device=False)
            if site.owner is not None:
                parent = flags.get(site.owner) or flags_of(site.owner.value)
                flags[site] = flags[site]._replace(device=inherited(flags[site], parent).device)
    return rebuild(sites, flags=flags)


def stays_on_host(site: Site, device: Target | None) -> bool:
    """Python numbers do, and NumPy arrays unless their module is being moved."""
    if isinstance(site.value, np.ndarray):
        return device is None or site.owner is None
    return not isinstance(site.value, jax.Array | jax.ShapeDtypeStruct)


def with_own_memory(array: HostArray, dtype: DType, scratch: HostArray | None = None) -> HostArray:
    """`array` in `dtype`, in memory that JAX can adopt: `scratch` itself, if it is all of that."""
    if scratch is not None and array.dtype == dtype and array.flags.c_contiguous:
        is_whole = array.nbytes == scratch.nbytes
        if is_whole and array.ctypes.data == scratch.ctypes.data:
            return array
    result = aligned_empty(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(result, array, casting="unsafe")
    if _overflowed(array, result):
        raise OverflowError(f"{array.dtype}, with values that {dtype} cannot hold")
    return result


def _overflowed(before: HostArray, after: HostArray) -> bool:
    if before.dtype == after.dtype or not before.size:
        return False
    if category(after.dtype) is np.integer:
        limits = jnp.iinfo(after.dtype)
        return int(before.min()) < limits.min or int(before.max()) > limits.max
    return not np.isfinite(after).all() and bool(overflowed(before, after))


def as_leaf(array: HostArray, site: Site, device: Target | None) -> Any:
    """The new value of `site`, which takes over the memory of `array`."""
    like = site.value
    if stays_on_host(site, device):
        if isinstance(like, np.ndarray | np.generic):
            return array if isinstance(like, np.ndarray) else array[()]
        return array.item()
    target = target_of(site, device)
    is_weak = getattr(like, "weak_type", False) and not array.shape  # as `jnp.asarray(0)` is
    if is_weak and jnp.result_type(array.item()) == array.dtype:
        return jax.device_put(array.item(), target)
    if isinstance(target, Sharding):  # each device, and each process, takes only its own parts
        leaf = jax.make_array_from_callback(array.shape, target, array.__getitem__, array.dtype)
    elif target is None and isinstance(like, jax.Array):
        with jax.default_device(next(iter(like.sharding.device_set))):
            leaf = jax.device_put(array)
    else:
        leaf = jax.device_put(array, target)
    jax.block_until_ready(leaf)  # or the whole model could queue up in host memory
    dtype = site.value.dtype
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=dtype) if is_key else leaf


def target_of(site: Site, device: Target | None) -> Target | None:
    """Where a leaf is to be committed. None leaves it uncommitted, as `init` would."""
    like = site.value
    if device is not None:
        return destination(device, site, like.shape)
    if isinstance(like, jax.Array):
        return simplest(like.sharding) if like.committed else None
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        # `jax.eval_shape` knows a mesh only by its axes.
        mesh = jax.sharding.get_mesh()
        is_current = not mesh.empty and mesh.abstract_mesh == sharding.mesh
        sharding = NamedSharding(mesh, sharding.spec) if is_current else None
    return sharding or destination(declared_device(site), site, like.shape)
