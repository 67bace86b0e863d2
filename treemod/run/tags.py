"""Tag modules with their paths, which then survive being rebuilt by JAX's transforms."""

from typing import TypeVar

from treemod.core.paths import Site, module_sites
from treemod.core.spec import Tag
from treemod.core.storage import flags_of, set_flags
from treemod.edit.leaves import clone

T = TypeVar("T")


def tag_in_place(start: Site, run: object | None) -> None:
    """Tag each module of a private copy for `run`. None takes the tags off."""
    for site in module_sites(start):
        tag = None if run is None else Tag(run, site.path)
        set_flags(site.value, flags_of(site.value)._replace(tag=tag))


def tagged(tree: T, run: object | None, path: str = "") -> T:
    """A private copy of a tree, tagged for `run`."""
    private = clone(tree)
    tag_in_place(Site(path, private), run)
    return private
