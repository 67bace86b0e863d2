"""Which modules are being called, and so what path each has."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import TypeVar

from treemod.core.paths import Role, Site, join, rebuild, walk, walk_from
from treemod.core.spec import Tag
from treemod.core.storage import Node, flags_of, map_flags, storage

T = TypeVar("T")


class Frame:
    """One module whose method is running."""

    __slots__ = ("_sites", "calling", "module", "parent", "path", "stale")

    def __init__(self, module: Node, path: str, calling: bool = False) -> None:
        self.module = module
        self.path = path
        self.calling = calling  # in `__call__`, as opposed to having been entered by `apply`
        self.parent = FRAME.get()
        self.stale = True  # whether there may be modules beneath that `_sites` lacks
        self._sites: dict[int, Site] = {}

    def find(self, module: Node) -> str | None:
        """The path of a module that is this frame's, or is beneath it."""
        if module is self.module:
            return self.path
        children, spec = storage(self.module)
        if len(children) <= 16:  # a quick look first, which spares most frames a walk
            for name, child in zip(spec.layout.dynamic, children, strict=True):
                if child is module:
                    return join(self.path, name)
        if id(module) not in self._sites and self.stale:
            self._index()
        site = self._sites.get(id(module))
        return None if site is None else site.path

    def find_rebuilt(self, module: Node) -> str | None:
        """The path of the only module here that a transform could have rebuilt into this one."""
        spec = storage(module)[1]
        paths = [site.path for site in self._sites.values() if storage(site.value)[1] is spec]
        return paths[0] if len(paths) == 1 else None

    def _index(self) -> None:
        sites = walk_from(Site(self.path, self.module))
        self._sites = {id(s.value): s for s in reversed(sites) if s.role is Role.MODULE}
        self.stale = False


FRAME: contextvars.ContextVar[Frame | None] = contextvars.ContextVar("treemod_frame", default=None)


def frames() -> Iterator[Frame]:
    """The running frames, innermost first."""
    frame = FRAME.get()
    while frame is not None:
        yield frame
        frame = frame.parent


@contextlib.contextmanager
def entered(module: Node, path: str) -> Iterator[None]:
    """Run with `module` known to be at `path`."""
    token = FRAME.set(Frame(module, path))
    try:
        yield
    finally:
        FRAME.reset(token)


def path_of(module: Node) -> str:
    """A module's path from the outermost running module; `<Class>` stands for an unknown part."""
    if (tag := flags_of(module).tag) is not None:
        return tag.path
    innermost = FRAME.get()
    if innermost is None:
        return ""
    for frame in frames():
        if (path := frame.find(module)) is not None:
            return path
    path = innermost.find_rebuilt(module)
    return join(innermost.path, f"<{type(module).__name__}>") if path is None else path


def describe(module: Node, path: str | None = None) -> str:
    """`Linear at 'blocks.2.dense'`, to begin an error message."""
    path = path_of(module) if path is None else path
    return f"{type(module).__name__} at {path!r}" if path else type(module).__name__


new_run = itertools.count().__next__


def tagged(tree: T, run: int, path: str = "") -> T:
    """A private copy in which each module knows its path, even after a transform rebuilds it."""
    sites = walk(tree)
    flags = {
        site: flags_of(site.value)._replace(tag=Tag(run, join(path, site.path)))
        for site in sites
        if site.role is Role.MODULE
    }
    return rebuild(sites, flags=flags)


def untagged(tree: T) -> T:
    return map_flags(lambda flags: flags._replace(tag=None), tree)
