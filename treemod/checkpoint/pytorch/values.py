"""The arrays that `to_torch` writes, on the host."""

import jax

from treemod.checkpoint.format import HostArray, form_of
from treemod.checkpoint.pytorch.places import Place
from treemod.core.arrays import is_tracer
from treemod.core.kinds import Cache, Log, MetricState, Rng, is_kind
from treemod.core.paths import Role, Site
from treemod.core.wording import brief
from treemod.placement.transfers import on_host, require_whole


class Values:
    def __init__(self, sites: list[Site]) -> None:
        self.sites = {site.path: site for site in sites}
        self.fetched: dict[Site, HostArray] = {}

    def has(self, site: Site) -> bool:
        """Whether a place has something to write, or is waiting for it."""
        is_leaf = self._stored(site).role in (Role.LEAF, Role.UNSET)
        return is_leaf and not is_kind(site.kind, (Rng, Cache, Log, MetricState))

    def at(self, place: Place) -> HostArray:
        site = self._stored(place.site)
        if site not in self.fetched:
            self.fetched[site] = on_host(_checked(site))
        return self.fetched[site][*place.position, ...]

    def _stored(self, site: Site) -> Site:
        while site.source in self.sites:
            site = self.sites[site.source]
        return site


def _checked(site: Site) -> object:
    value = site.value
    if site.is_waiting:
        fault = "it is not initialized. Call `model = model.init(key, inputs)` first."
    elif site.role is Role.HOLE:
        fault = "a filter took it out, and its layer's other weights need it. Keep it with them."
    elif isinstance(value, jax.ShapeDtypeStruct):
        fault = "it is meta, a shape without values. `load` or `init` the model on a real device."
    elif is_tracer(value):
        fault = "it is traced by a JAX transform, such as `jit`. Call `tm.to_torch` outside."
    elif (form := form_of(value)) is None or form.key:
        fault = f"it is {brief(value)}, not an array of numbers. Have `rename` give None for it."
    elif isinstance(value, jax.Array) and value.is_deleted():
        fault = "its buffer was donated or deleted. Use what the step returned, not what it took."
    else:
        require_whole(value, "convert", site.path)
        return value
    raise ValueError(f"`to_torch` cannot write {site.path!r}: {fault}")
