"""What saving and loading both ask of a tree's leaves."""

import itertools
from collections.abc import Iterable

from treemod.checkpoint.format import Form, form_of
from treemod.core.arrays import is_tracer
from treemod.core.paths import Role, Site, join, relative
from treemod.core.wording import brief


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


def slices_of(site: Site) -> dict[str, tuple[int, ...]]:
    """The index of each slice of a stacked leaf, by the path that it would have in a list.

    Slice 3 of `layers.block.kernel` is `layers.3.kernel`. A leaf outside any `Scan` has none.
    """
    stacks = site.stacks
    slices: dict[str, tuple[int, ...]] = {}
    for index in itertools.product(*(range(stack.length) for stack in stacks)) if stacks else ():
        path = site.path
        for stack, position in reversed([*zip(stacks, index, strict=True)]):
            wrapper = stack.path.rpartition(".")[0]
            path = join(join(wrapper, position), relative(path, stack.path))
        slices[path] = index
    return slices
