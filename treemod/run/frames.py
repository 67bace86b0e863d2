"""Which modules are being called, and so what path each has."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import Any, TypeVar

from treemod.core.paths import Role, Site, join, rebuild, walk, walk_from
from treemod.core.spec import Tag
from treemod.core.storage import Node, flags_of, map_flags, storage

T = TypeVar("T")


class Frame:
    """One module whose method is running."""

    __slots__ = ("_below", "calling", "module", "parent", "path")

    def __init__(self, module: Node, path: str, calling: bool = False) -> None:
        self.module = module
        self.path = path
        self.calling = calling  # in `__call__`, as opposed to having been entered by `apply`
        self.parent = FRAME.get()
        self._below: dict[Any, str | None] = {}

    def find(self, module: Node) -> str | None:
        """The path of a module that is this frame's, or is beneath it."""
        if module is self.module:
            return self.path
        children, spec = storage(self.module)
        if len(children) <= 16:  # a quick look first, which spares most frames a walk
            for name, child in zip(spec.layout.dynamic, children, strict=True):
                if child is module:
                    return join(self.path, name)
        return self._index().get(id(module))

    def find_rebuilt(self, module: Node) -> str | None:
        """The path of the only module here that a transform could have rebuilt into this one."""
        spec = storage(module)[1]
        return self.path if spec is storage(self.module)[1] else self._index().get(spec)

    def _index(self) -> dict[Any, str | None]:
        if not self._below:
            for site in walk_from(Site(self.path, self.module)):
                if site.role is Role.MODULE:
                    spec = storage(site.value)[1]
                    self._below[spec] = None if spec in self._below else site.path
                    self._below.setdefault(id(site.value), site.path)
        return self._below

    def forget(self) -> None:
        """Note that a child has been swapped."""
        self._below = {}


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
