"""Move and cast a module: `to`, `shard`, and a constructor's `device=` and `dtype=`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, NamedSharding

from treemod.core.paths import Role, Site, leaf_sites, rebuild, walk
from treemod.core.selectors import any_of, check_globs
from treemod.core.spec import Flags
from treemod.core.storage import ARRAYS, Node, flags_of, is_initialized, map_flags, with_flags
from treemod.core.wording import brief
from treemod.placement.declared import declared_device, destination, is_meta_device
from treemod.placement.devices import (
    as_sharding,
    is_device_like,
    location,
    present_devices,
    resolve_device,
)
from treemod.placement.dtypes import cast, resolve_dtype
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import Plan, make_plan

N = TypeVar("N", bound=Node)
T = TypeVar("T")


def parse_targets(targets: Sequence[Any], device: Any, dtype: Any) -> tuple[Any, Any]:
    """The device and dtype meant by the arguments of `to`; None for one that is not given."""
    devices, dtypes = [device], [dtype]
    for target in targets:
        if isinstance(target, ARRAYS):
            devices.append(location(target))
            dtypes.append(target.dtype)
        elif is_device_like(target) or isinstance(target, jax.sharding.Mesh):
            devices.append(target)
        elif target is not None:
            dtypes.append(_as_dtype(target))
    devices, dtypes = ([v for v in values if v is not None] for values in (devices, dtypes))
    for what, values in (("device", devices), ("dtype", dtypes)):
        if len(values) > 1:
            raise TypeError(f"`to` takes one {what}, but got {brief(values)}.")
    return next(map(resolve_device, devices), None), next(map(resolve_dtype, dtypes), None)


def _as_dtype(target: Any) -> Any:
    try:
        return resolve_dtype(target)
    except (TypeError, ValueError) as error:
        if "is not a dtype" not in str(error):
            raise
        raise type(error)(f"{error} Nor is it a device; present: {present_devices()}.") from None


def move(module: N, device: Any, dtype: Any) -> N:
    """`module` on a resolved device and in a resolved dtype; None leaves either as it is."""
    return _place(module, device, dtype, overrule=True)


def settle(module: N) -> N:
    """Pass a new module's own device and dtype on to its arrays, and to children without any."""
    flags = flags_of(module)
    return _place(module, flags.device, flags.dtype, overrule=False)


def shard(module: N, mesh: Any, rules: Any) -> N:
    meta = is_meta(module) or is_meta_device(flags_of(module).device)
    plan = make_plan(mesh, rules, meta)
    if is_initialized(module):  # else `init` may add the paths that a glob is meant for
        check_rules(plan, module)
    return move(module, plan, None)


def check_rules(plan: Plan, module: Node) -> None:
    if plan.rules:
        check_globs(any_of([selector for selector, _ in plan.rules]), walk(module))


def _place(module: N, device: Any, dtype: Any, overrule: bool) -> N:
    """Children that name their own keep it, unless `overrule` is set and they have arrays."""
    if overrule and isinstance(device, jax.Device) and dtype is None:
        moved = _move_whole(module, device)
        if moved is not None:
            return moved
    sites = walk(module)
    reached: dict[Site | None, tuple[Any, Any]] = {None: (device, dtype)}
    flags: dict[Site, Flags] = {}
    for site in sites:
        if site.role is not Role.MODULE:
            continue
        old, is_root = flags_of(site.value), site.owner is None
        to_device, to_dtype = reached[site.owner]
        names_its_own = not is_root and (old.own_device or old.own_dtype)
        if names_its_own and not (overrule and jax.tree.leaves(site.value)):
            to_device = None if old.own_device else to_device
            to_dtype = None if old.own_dtype else to_dtype
        reached[site] = to_device, to_dtype
        if to_device is not None:
            old = old._replace(device=to_device, own_device=is_root)
        if to_dtype is not None:
            old = old._replace(dtype=to_dtype, own_dtype=is_root)
        flags[site] = old
    declared = rebuild(sites, flags=flags)
    # Rules are matched in the tree as it is now declared.
    by_path = {site.path: targets for site, targets in reached.items() if site}
    sites = walk(declared)
    leaves = [s for s in sites if s.role is Role.LEAF and isinstance(s.value, ARRAYS) and s.owner]
    targets = [by_path[site.owner.path] for site in leaves if site.owner]
    values = [cast(s.value, to, s.kind) for s, (_, to) in zip(leaves, targets, strict=True)]
    placed = put(leaves, values, [to for to, _ in targets])
    return rebuild(sites, dict(zip(leaves, placed, strict=True)))


def _move_whole(module: N, device: Any) -> N | None:
    """The common move, without a walk by path. None if some part needs thought."""
    leaf_types = set(map(type, jax.tree.leaves(module)))
    if not all(issubclass(t, jax.Array) and not issubclass(t, jax.core.Tracer) for t in leaf_types):
        return None
    named: list[Flags] = []

    def declare(flags: Flags) -> Flags:
        named.extend([flags] * flags.own_device)
        return flags._replace(device=device, own_device=False)

    unnamed = with_flags(module, flags_of(module)._replace(own_device=False))
    declared = map_flags(declare, unnamed)
    if named:
        return None
    moved = jax.device_put(declared, device)
    return with_flags(moved, flags_of(moved)._replace(own_device=True))


def put(sites: Sequence[Site], values: Sequence[Any], declared: Sequence[Any]) -> list[Any]:
    """Each value where its declared device sends it, by one batched `jax.device_put`."""
    placed = list(values)
    batch: dict[int, Any] = {}
    for index, (site, value, device) in enumerate(zip(sites, values, declared, strict=True)):
        if device is None:
            continue
        target = destination(device, site, value.shape)
        if is_meta_device(device):
            placed[index] = shape_of(value, target)
        elif isinstance(value, jax.ShapeDtypeStruct):
            raise ValueError(
                f"Cannot move {site.path or 'an array'!r} out of meta: it has a shape but no "
                "values. Either `init` the uninitialized model on a real device, or fill this one "
                "from a checkpoint with `tm.load(model, path, device=...)`."
            )
        elif isinstance(value, jax.core.Tracer):
            placed[index] = constrain(jax.device_put(value, as_sharding(target)), target)
        else:
            batch[index] = target
    moved = jax.device_put([values[index] for index in batch], list(batch.values()))
    for index, value in zip(batch, moved, strict=True):
        # Under `jit`, even a concrete array comes back traced, and a bare device is ignored.
        if isinstance(value, jax.core.Tracer):
            value = constrain(jax.device_put(value, as_sharding(batch[index])), batch[index])
        placed[index] = value
    return placed


def constrain(value: Any, target: Any) -> Any:
    """Hold a tracer to a sharding, which `device_put` under `jit` does not on `Auto` axes."""
    if not isinstance(target, NamedSharding) or not isinstance(value, jax.core.Tracer):
        return value
    if AxisType.Explicit in target.mesh.axis_types:
        return jax.sharding.reshard(value, target)
    return jax.lax.with_sharding_constraint(value, target)


def planned_shardings(tree: Any) -> dict[str, Any]:
    """The sharding that `shard` or `to` declared for each leaf, by path."""
    return {
        site.path: destination(device, site, site.value.shape)
        for site in leaf_sites(tree)
        if isinstance(device := declared_device(site), Plan | NamedSharding)
        and isinstance(site.value, ARRAYS)
    }
