"""Tag or stamp modules with their paths, which then survive being rebuilt by JAX's transforms."""

from typing import TypeVar

from treemod.core.paths import Site, module_sites
from treemod.core.spec import Stamp, Tag
from treemod.core.storage import flags_of, set_flags
from treemod.edit.leaves import clone

T = TypeVar("T")


def tagged(tree: T, run: object) -> T:
    """A private copy of a tree, tagged for `run`."""
    private = clone(tree)
    for site in module_sites(Site("", private)):
        set_flags(site.value, flags_of(site.value)._replace(tag=Tag(run, site.path)))
    return private


def stamped(tree: T, run: object) -> T:
    """A private copy of a tree, stamped as the argument of a loss."""
    private = clone(tree)
    for site in module_sites(Site("", private)):
        set_flags(site.value, flags_of(site.value)._replace(stamp=Stamp("loss", run, site.path)))
    return private
