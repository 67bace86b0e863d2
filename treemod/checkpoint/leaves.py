"""What saving and loading both ask of a tree's leaves."""

import itertools
from collections.abc import Iterable

from treemod.checkpoint.format import Form, form_of
from treemod.core.paths import Role, Site, join, relative
from treemod.core.recipe import Initializer
from treemod.core.wording import brief
from treemod.core.wrappers import Stacking
from treemod.run.tracing import is_tracer


def is_waiting(site: Site) -> bool:
    """Whether `init` has yet to put an array here."""
    return site.role is Role.UNSET or type(site.value) is Initializer


def by_path(sites: Iterable[Site], verb: str) -> dict[str, Site]:
    """The leaves among `sites`, which must have distinct paths."""
    leaves: dict[str, Site] = {}
    for site in sites:
        if site.role is Role.LEAF and leaves.setdefault(site.path, site) is not site:
            raise ValueError(
                f"Cannot {verb} this tree: two leaves have the path {site.path!r}, so one would "
                "get the other's value. Rename a key; a dot in one reads as a level of nesting."
            )
    return leaves


def checked_form(site: Site, verb: str) -> Form:
    start = f"Cannot {verb} {site.path!r}" if site.path else f"Cannot {verb} this tree"
    if is_tracer(site.value):
        raise TypeError(
            f"{start}: it is traced by a JAX transform, such as `jit`. Call `tm.{verb}` outside."
        )
    if (form := form_of(site.value)) is None:
        raise TypeError(
            f"{start}: it is {brief(site.value)}, and a checkpoint holds only arrays of numbers, "
            "keys, and Python numbers of up to 64 bits. Keep other values in a file of their own."
        )
    return form


def stacks_above(site: Site) -> list[Site]:
    """The children of `Scan`s that a leaf is in, outermost first. Each gives it a leading axis."""
    stacks: list[Site] = []
    owner = site.owner
    while owner is not None:
        if owner.parent is not None and isinstance(owner.parent.value, Stacking):
            stacks.insert(0, owner)
        owner = owner.owner
    return stacks


def slices_of(site: Site) -> dict[str, tuple[int, ...]]:
    """The index of each slice of a stacked leaf, by the path that it would have in a list.

    Slice 3 of `layers.block.kernel` is `layers.3.kernel`. A leaf outside any `Scan` has none.
    """
    stacks = stacks_above(site)
    scans = [stack.parent for stack in stacks if stack.parent]
    slices: dict[str, tuple[int, ...]] = {}
    for index in itertools.product(*(range(scan.value.n) for scan in scans)) if scans else ():
        path = site.path
        for scan, stack, position in reversed([*zip(scans, stacks, index, strict=True)]):
            path = join(join(scan.path, position), relative(path, stack.path))
        slices[path] = index
    return slices
