"""Hold arrays to their shardings through a step, so that the step compiles once."""

from collections.abc import Hashable
from typing import Any, TypeVar

import jax
import jax.core
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import flags_of
from treemod.placement.declared import declared_device, sharding_for
from treemod.placement.devices import Target
from treemod.placement.explicit import axis_names, explicit_spec
from treemod.placement.sharding import Partitioning, rules_root
from treemod.placement.transfers import transfer

T = TypeVar("T")


def constrain(value: Any, target: Target | None) -> Any:
    """`value` on a device or sharding. None, or one device under a trace, leaves it as it is."""
    if not isinstance(value, jax.core.Tracer):
        there = target is None or (getattr(value, "committed", False) and value.sharding == target)
        return value if there else transfer(value, target)
    if not isinstance(target, NamedSharding) or jax.sharding.get_abstract_mesh().manual_axes:
        return value  # inside `shard_map`, a value is one device's part
    # Under `jit`, `device_put` is ignored on `Auto` axes.
    if target.mesh.explicit_axes:
        value = jax.sharding.reshard(value, _along(target, target.mesh.explicit_axes))
    if target.mesh.auto_axes:
        value = jax.lax.with_sharding_constraint(value, _along(target, target.mesh.auto_axes))
    return value


def _along(sharding: NamedSharding, axes: tuple[Hashable, ...]) -> NamedSharding:
    spec = (tuple(n for n in axis_names(entry) if n in axes) or None for entry in sharding.spec)
    return sharding.update(spec=PartitionSpec(*spec))


def sharded_like(new: Any, old: Any) -> Any:
    """The new value of a piece of state, split as the old one is, as far as that can be seen."""
    if not isinstance(old, jax.Array):
        return new
    if not isinstance(old, jax.core.Tracer) and not isinstance(new, jax.core.Tracer):
        return constrain(new, old.sharding) if old.committed else new
    if explicit_spec(new) == explicit_spec(old):
        return new
    mesh = jax.typeof(old if any(explicit_spec(old)) else new).sharding.mesh
    return jax.sharding.reshard(new, NamedSharding(mesh, PartitionSpec(*explicit_spec(old))))


def declared_sharding(site: Site) -> NamedSharding | None:
    """The sharding that `shard` or `to` declared for a leaf.

    None too in a part taken out of a sharded model, whose paths no longer fit the rules.
    """
    device = declared_device(site)
    if (
        isinstance(device, Partitioning | NamedSharding)
        and flags_of(rules_root(site).value).own_device
    ):
        return sharding_for(device, site, jax.numpy.shape(site.value))
    return None


def with_state_sharded(module: T) -> T:
    """A module whose traced state is held to its declared sharding.

    On `Auto` axes a tracer does not show its sharding, and the compiler is free to choose another.
    """
    sites = walk(module)
    return rebuild(
        sites,
        {
            site: constrain(site.value, target)
            for site in sites
            if site.role is Role.LEAF
            and is_kind(site.kind, (State, Log))
            and isinstance(site.value, jax.core.Tracer)
            and (target := declared_sharding(site)) is not None
        },
    )
