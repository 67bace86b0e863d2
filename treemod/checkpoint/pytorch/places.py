"""A model's places as PyTorch counts them: a stack is a list, and a wrapper adds no level."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treemod import nn
from treemod.checkpoint.leaves import slices_of
from treemod.core.paths import Site, join
from treemod.run.scope import describe

# What becomes of the level that a wrapper adds to a path. None leaves it out.
_Levels = Mapping[tuple[type, str], str | None]
_SAME_WEIGHTS: _Levels = dict.fromkeys(
    [(nn.Tied, "module"), (nn.Remat, "module"), (nn.LoRA, "base")]
)
_TORCH: _Levels = {**_SAME_WEIGHTS, (nn.Parametrized, "layer"): None}
_PEFT: _Levels = {**_TORCH, (nn.LoRA, "base"): "base_layer"}


class Place(NamedTuple):
    """A site, or one copy of a site that is in a stack."""

    site: Site
    path: str  # as `load` takes it
    position: tuple[int, ...]  # of the copy
    names: tuple[str, ...]  # the ways to spell the path, with the one to write first
    own_names: tuple[str, ...]  # those that can stand for the leaf as it is stored

    @property
    def stacked(self) -> int:
        """The number of leading axes that stacks give its arrays."""
        return len(self.site.stacks) - len(self.position)

    @property
    def layer(self) -> Any:
        """The nearest module above."""
        return self.site.owner.value if self.site.owner else None

    def beside(self, name: str) -> str:
        """The path of another field of this leaf's layer."""
        return self.path.removesuffix(self.site.local_path) + name

    def named(self, *names: str) -> list[str]:
        """The spellings of this leaf, if its layer had these names for it."""
        return [own.removesuffix(self.site.local_path) + new for own in self.names for new in names]

    def beneath(self, name: str) -> list[str]:
        return [join(own, name) for own in self.names]

    def described(self) -> str:
        """The layer of this leaf, for an error."""
        owner = self.site.owner
        return describe(owner.value, owner.path) if owner else repr(self.path)


def places_of(sites: list[Site], peft_model: bool) -> dict[str, Place]:
    """By path, in the order that they would have if each stack were a list."""
    order = {site.path: position for position, site in enumerate(sites)}

    def in_list(place: Place) -> list[int]:
        copies = zip(place.site.stacks, place.position, strict=False)
        return [*(n for stack, i in copies for n in (order[stack.path], i)), order[place.site.path]]

    places = []
    for site in sites:
        for path, position in {site.path: (), **slices_of(site)}.items():
            own = (_spelled(site, path, _SAME_WEIGHTS), path)
            theirs = [_spelled(site, path, levels) for levels in (_PEFT, _TORCH)[not peft_model :]]
            places.append(Place(site, path, position, tuple(dict.fromkeys((*theirs, *own))), own))
    return {place.path: place for place in sorted(places, key=in_list)}


def _spelled(site: Site, path: str, levels: _Levels) -> str:
    parts = path.split(".")
    while (parent := site.parent) is not None:
        for (cls, key), name in levels.items():
            if site.key == key and isinstance(parent.value, cls):
                depth = site.path.count(".")
                parts[depth : depth + 1] = [name] if name else []
        site = parent
    return ".".join(parts)


def is_within(path: str, root: str) -> bool:
    return not root or f"{path}.".startswith(f"{root}.")
