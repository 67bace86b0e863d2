"""Which modules are being called, and so what path each has."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from typing import TypeVar

from treemod.core.paths import Role, Site, join, rebuild, walk, walk_from
from treemod.core.spec import Spec, Tag
from treemod.core.storage import Node, flags_of, map_flags, storage
from treemod.run.tracing import trace_state

T = TypeVar("T")


class Frame:
    """One module whose method is running."""

    __slots__ = ("_by_spec", "_sites", "calling", "module", "parent", "path", "trace")

    def __init__(self, module: Node, path: str, calling: bool = False) -> None:
        self.module = module
        self.path = path
        self.calling = calling  # in `__call__`, as opposed to having been entered by `apply`
        self.parent = FRAME.get()
        self.trace = trace_state()
        self._sites: dict[int, Site] = {}  # the modules beneath, once one has been looked for
        self._by_spec: dict[Spec, set[str]] = {}

    def find(self, module: Node) -> str | None:
        """The path of a module that is this frame's, or is beneath it."""
        if module is self.module:
            return self.path
        children, spec = storage(self.module)
        if len(children) <= 16:  # a quick look first, which spares most frames a walk
            for name, child in zip(spec.layout.dynamic, children, strict=True):
                if child is module:
                    return join(self.path, name)
        if id(self.module) not in self._sites:
            self.learn(walk_from(Site(self.path, self.module)))
        site = self._sites.get(id(module))
        return None if site is None else site.path

    def find_rebuilt(self, module: Node) -> str | None:
        """The path of the only module here that a transform could have rebuilt into this one."""
        paths = self._by_spec.get(storage(module)[1], ())
        return next(iter(paths)) if len(paths) == 1 else None

    def learn(self, sites: list[Site]) -> None:
        """Note the paths of some modules."""
        for site in reversed(sites):
            if site.role is Role.MODULE:
                self._sites[id(site.value)] = site
                self._by_spec.setdefault(storage(site.value)[1], set()).add(site.path)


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
