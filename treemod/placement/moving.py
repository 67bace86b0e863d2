"""Move and cast: `to`, `safe_to`, `shard`, and a constructor's `device=` and `dtype=`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from numpy.typing import DTypeLike

from treemod.core.arrays import ARRAYS, DType
from treemod.core.containers import Container
from treemod.core.paths import Role, Site, join, pass_down, rebuild, walk
from treemod.core.spec import Flags
from treemod.core.storage import Node, flags_of, is_initialized, map_flags, with_flags
from treemod.core.wording import brief
from treemod.define.values import with_identities
from treemod.edit.selectors import any_of, check_globs
from treemod.placement.declared import Declared, constrain, destination, is_meta_device
from treemod.placement.devices import (
    META,
    Device,
    DeviceLike,
    Location,
    as_sharding,
    is_device_like,
    location,
    present_devices,
    resolve_device,
)
from treemod.placement.dtypes import cast_array, cast_leaves, is_floating, resolve_dtype
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import Partitioning, Rules, make_partitioning
from treemod.placement.transfers import transfer_all
from treemod.tracebacks import entry_point

T = TypeVar("T")
N = TypeVar("N", bound=Node)
_Declarations = tuple[Declared | None, DType | None]


def move(module: N, device: Declared | None, dtype: DType | None) -> N:
    """`module` on a resolved device and in a resolved dtype; None leaves either as it is.

    Moves use `jax.device_put`, so an array that already has the target's place and dtype is shared
    with the original. Inside `jax.jit`, a move takes effect only if no argument is placed
    elsewhere, and otherwise JAX raises. A sharding is given to every array, whereas `shard` chooses
    one for each.

    `init` and a cast give the same weights in either order, except that `init` makes LoRA's
    adapters and WeightNorm's scales in float32.
    """
    if device == META and isinstance(declared := flags_of(module).device, Partitioning):
        device = dataclasses.replace(declared, meta=True)  # keep the rules, so `load` still shards
    if isinstance(device, Device) and dtype is None and jax.process_count() == 1:
        moved = _move_at_once(module, device)
        if moved is not None:
            return moved
    return _place(module, device, dtype, overrule=True)


def pass_on_declarations(module: N) -> N:
    """Apply a constructor's `device=` and `dtype=` to its arrays and to children that name none."""
    flags = flags_of(module)
    return with_identities(module, _place(module, flags.device, flags.dtype, overrule=False))


def shard(module: N, mesh: Mesh | AbstractMesh, rules: Rules | None) -> N:
    """Declare how a module is split over a mesh, and move the arrays that it has.

    `Partitioning` chooses each array's sharding. `Optimizer.update` then holds the weights to their
    shardings, and `apply` the statistics and keys, so a step compiles once.

    Before `init`, nothing moves. `init` then makes each array of more than about four million
    elements in parts: each device draws its own, and needs about three times that part as scratch
    space. Smaller arrays are drawn on the host and cut there. An array that a constructor computes
    without an `Initializer` starts whole, on the default device. Weights that are made in the same
    way, with one shape, dtype and sharding, share one compilation, and each `Scan` has its own.
    """
    meta = is_meta(module) or is_meta_device(flags_of(module).device)
    partitioning = make_partitioning(mesh, rules, meta)
    if is_initialized(module):  # else `init` may add the paths that a glob is meant for
        check_rules(partitioning, module)
    return move(module, partitioning, None)


def check_rules(partitioning: Partitioning, module: Node) -> None:
    """Refuse a rule whose glob matches nothing in the module."""
    if partitioning.rules:
        check_globs(any_of([selector for selector, _ in partitioning.rules]), walk(module))


@entry_point
def safe_to(obj: Any, device: Any = None, dtype: Any = None) -> Any:
    """Move and cast whatever can be, and pass the rest through.

    `obj` may be a module, an array or any nest of them. Only floating arrays are cast, and a cast
    that overflows is refused, as in `Module.to`. An array that needs no change is shared
    with the original. This is also a method of every module.

    Another library's object that has a `to` method is called as `obj.to(device=device,
    dtype=dtype)`, with those of the two that you gave, spelt as you gave them.

    Examples:
        >>> batch = {"x": np.ones(2, "float32"), "y": np.array([0, 1], "int32"), "split": "train"}
        >>> batch = tm.safe_to(batch, "cpu", "bf16")
        >>> batch["x"].dtype.name, batch["y"].dtype.name, batch["split"]
        ('bfloat16', 'int32', 'train')
    """
    return _safe_to(obj, device, dtype, "")


def _safe_to(obj: Any, device: Any, dtype: Any, path: str) -> Any:
    if isinstance(obj, (Node, *ARRAYS)):
        to_device = None if device is None else resolve_device(device)
        to_dtype = None if dtype is None else resolve_dtype(dtype)
        if isinstance(obj, Node):
            return move(obj, to_device, to_dtype)
        if isinstance(obj, np.ndarray) and obj.dtype.kind in "MOSUm":  # dates, objects, text
            return obj
        return put([Site(path, obj)], [cast_array(obj, to_dtype, path)], [to_device])[0]
    if callable(getattr(obj, "to", None)) and not isinstance(obj, type):
        given = {k: v for k, v in {"device": device, "dtype": dtype}.items() if v is not None}
        moved = obj.to(**given) if given else None
        return obj if moved is None else moved  # a `to` that works in place returns None
    if isinstance(obj, dict) and not isinstance(obj, Container):  # JAX would sort its keys
        moved = obj.copy()
        moved.update({k: _safe_to(item, device, dtype, join(path, k)) for k, item in obj.items()})
        return moved
    if jax.tree_util.all_leaves([obj]):
        return obj

    def move_child(keys: jax.tree_util.KeyPath, child: Any) -> Any:
        return _safe_to(child, device, dtype, join(path, jax.tree_util.keystr(keys, simple=True)))

    return jax.tree.map_with_path(move_child, obj, is_leaf=lambda x: x is not obj)


def _place(module: N, device: Declared | None, dtype: DType | None, overrule: bool) -> N:
    """Declare a device and a dtype in every module, and cast and move the arrays to match.

    A child that named its own keeps it. With `overrule`, as in `to`, it keeps it only while it has
    no arrays.
    """
    flags: dict[Site, Flags] = {}

    def declare(site: Site, above: _Declarations) -> _Declarations:
        new, is_root = flags_of(site.value), site.owner is None
        to_device, to_dtype = above
        names_its_own = not is_root and (new.own_device or new.own_dtype)
        if names_its_own and not (overrule and jax.tree.leaves(site.value)):
            to_device = None if new.own_device else to_device
            to_dtype = None if new.own_dtype else to_dtype
        if to_device is not None:
            new = new._replace(device=to_device, own_device=is_root)
        if to_dtype is not None:
            new = new._replace(dtype=to_dtype, own_dtype=is_root)
        flags[site] = new
        if isinstance(to_device, Partitioning):  # `rules_root` must see the new flags
            site.value = with_flags(site.value, new)
        return to_device, to_dtype

    sites = walk(module)
    reached = pass_down(sites, (device, dtype), declare)
    leaves = [site for site in sites if site.role is Role.LEAF and isinstance(site.value, ARRAYS)]
    values = cast_leaves(leaves, [reached[site.owner][1] for site in leaves])
    placed = put(leaves, values, [reached[site.owner][0] for site in leaves])
    return rebuild(sites, dict(zip(leaves, placed, strict=True)), flags)


def _move_at_once(module: N, device: Device) -> N | None:
    """Move a module with one `jax.device_put`, or return None if `_place` is needed.

    This is the common case, in which every leaf is a JAX array and no child names its own device.
    The walk by path in `_place` would add a third to its cost.
    """
    leaf_types = set(map(type, jax.tree.leaves(module)))
    if not all(issubclass(leaf_type, jax.Array) for leaf_type in leaf_types):
        return None
    seen: list[Flags] = []

    def declare(flags: Flags) -> Flags:
        seen.append(flags)
        return flags._replace(device=device, own_device=False)

    declared = map_flags(declare, with_flags(module, flags_of(module)._replace(own_device=False)))
    if any(flags.own_device for flags in seen):
        return None
    moved = jax.device_put(declared, as_sharding(device))
    return with_flags(moved, flags_of(moved)._replace(own_device=True))


def put(
    sites: Sequence[Site],
    values: Sequence[Any],
    declared: Sequence[Declared | None],
    compare: bool = True,
) -> list[Any]:
    """Each value on the device that is declared for its site. `compare` is as in `transfer_all`."""
    placed = list(values)
    batch: dict[int, jax.sharding.Sharding] = {}
    for index, (site, value, device) in enumerate(zip(sites, values, declared, strict=True)):
        if device is None:
            continue
        if isinstance(device, Partitioning) and site.value is not value:
            site = copy.copy(site)  # predicates see the cast value
            site.value = value
        target = destination(device, site, value.shape)
        if is_meta_device(device):
            placed[index] = shape_of(value, target)
        elif type(value) is jax.ShapeDtypeStruct:
            raise ValueError(
                f"Cannot move {repr(site.path) if site.path else 'an array'} out of meta: it has a "
                "shape but no values. Either `init` the uninitialized model on a real device, or "
                "fill this one from a checkpoint with `tm.load(model, path, device=...)`."
            )
        elif target is not None:
            batch[index] = as_sharding(target)  # under `jit`, a bare device would be ignored
    paths = [sites[index].path for index in batch]
    moved = transfer_all([values[index] for index in batch], list(batch.values()), paths, compare)
    for (index, target), value in zip(batch.items(), moved, strict=True):
        placed[index] = constrain(value, target) if isinstance(value, jax.core.Tracer) else value
    return placed


# The arguments of `to`.


def parse_targets(
    targets: Sequence[Any], device: DeviceLike | None, dtype: DTypeLike | None
) -> tuple[Location | None, DType | None]:
    """The device and dtype meant by the arguments of `to`; None for one that is not given.

    An array gives its device, and its dtype only if that is floating.
    """
    devices: list[DeviceLike | None] = [device]
    dtypes: list[DTypeLike | None] = [dtype]
    for target in targets:
        if isinstance(target, ARRAYS):
            devices.append(location(target))
            dtypes.append(target.dtype if is_floating(target) else None)
        elif _names_a_place(target):
            devices.append(target)
        elif target is not None:
            dtypes.append(resolve_dtype(target, _nor_a_device))
    device, dtype = _at_most_one("device", devices), _at_most_one("dtype", dtypes)
    return (
        None if device is None else resolve_device(device),
        None if dtype is None else resolve_dtype(dtype),
    )


def _names_a_place(target: object) -> bool:
    """True for a mesh too, so that `resolve_device` can point to `shard`."""
    return is_device_like(target) or isinstance(target, Mesh | AbstractMesh)


def _at_most_one(what: str, values: Sequence[T | None]) -> T | None:
    given = [value for value in values if value is not None]
    if len(given) > 1:
        raise TypeError(f"`to` takes one {what}, but got {brief(given)}.")
    return given[0] if given else None


def _nor_a_device() -> str:
    return f" Nor is it a device. Present: {present_devices()}."
