"""Keep the fields that `init` creates, whichever copy of a module they were assigned on."""

from typing import Any

from treemod.core.paths import Site
from treemod.core.spec import Layout
from treemod.core.storage import Node, Sealed, flags_of, storage, store, with_fields
from treemod.core.vocabulary import MISSING


def tagged_path(module: Node) -> str:
    tag = flags_of(module).tag
    assert tag is not None
    return tag.path


class Ledger:
    """The modules of one pass by path, and the fields created for them.

    An inner transform calls a rebuilt copy of a module, whose treedef must not change under its
    feet. So a field is first only written down here, where every copy can read it, and is
    committed to the pass's own module once no inner transform is running.
    """

    def __init__(self) -> None:
        self.sites: dict[str, Site] = {}
        self.uncommitted: dict[str, dict[str, Sealed]] = {}
        self._committed: dict[str, dict[str, Sealed]] = {}
        self._outdated: dict[str, set[Layout]] = {}  # of copies made before a commit

    def write(self, path: str, name: str, value: Sealed) -> None:
        self.uncommitted.setdefault(path, {})[name] = value

    def read(self, module: Node, name: str) -> Any:
        """A field that this copy of a module has not been given; MISSING if there is none."""
        return self._lacking(module).get(name, (False, MISSING))[1]

    def _lacking(self, module: Node) -> dict[str, Sealed]:
        path = tagged_path(module)
        lacking = self.uncommitted.get(path, {})
        if storage(module)[1].layout in self._outdated.get(path, ()):
            return self._committed[path] | lacking
        return lacking

    def caught_up(self, module: Node) -> Node:
        """A copy of a module with the fields that it lacks."""
        return with_fields(module, self._lacking(module))

    def commit(self, path: str) -> None:
        module = self.sites[path].value
        before = storage(module)[1].layout
        store(module, storage(self.caught_up(module)))
        self._committed.setdefault(path, {}).update(self.uncommitted.pop(path))
        outdated = self._outdated.setdefault(path, set())
        outdated.add(before)
        outdated.discard(storage(module)[1].layout)

    def commit_all(self) -> None:
        for path in list(self.uncommitted):
            self.commit(path)

    def forget(self, path: str) -> None:
        """Start afresh at a path, because another module has been put there."""
        for table in (self.uncommitted, self._committed, self._outdated):
            table.pop(path, None)
