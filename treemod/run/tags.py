"""Tag or stamp modules with their paths, which then survive being rebuilt by JAX's transforms."""

from collections.abc import Callable
from typing import TypeVar

from treemod.core.paths import Site, module_sites
from treemod.core.spec import Flags, Stamp, Tag
from treemod.core.storage import flags_of, map_flags, modules_in, set_flags
from treemod.edit.leaves import clone

T = TypeVar("T")


def tagged(tree: T, run: object) -> T:
    """A private copy of a tree, tagged for `run`."""
    return _flagged(tree, lambda flags, path: flags._replace(tag=Tag(run, path)))


def stamped(tree: T, stamp: Stamp) -> T:
    """A private copy of a tree, with this stamp and its own path on each module."""
    return _flagged(tree, lambda flags, path: flags._replace(stamp=stamp._replace(path=path)))


def unstamped(tree: T) -> T:
    """A result, without the stamps of a run that has ended."""
    has_stamps = any(flags_of(module).stamp for module in modules_in(tree))
    return map_flags(lambda flags: flags._replace(stamp=None), tree) if has_stamps else tree


def _flagged(tree: T, f: Callable[[Flags, str], Flags]) -> T:
    private = clone(tree)
    for site in module_sites(Site("", private)):
        set_flags(site.value, f(flags_of(site.value), site.path))
    return private
