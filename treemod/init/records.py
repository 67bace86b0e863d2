"""What `init` knows of each module: how far it has come, and the fields made for it."""

import enum

from treemod.core.paths import Site
from treemod.core.spec import Layout
from treemod.core.storage import Node, Sealed, fields_of, storage, store, with_fields
from treemod.core.vocabulary import MISSING


class Phase(enum.Enum):
    SEEDING = enum.auto()  # its `rng_init` is running
    WAITING = enum.auto()  # before that, and after it until the module is called
    CREATING = enum.auto()  # `initializing()` has answered True, so it may assign any field
    CALLED = enum.auto()  # its first `__call__` has returned


class Record:
    """One module of the private copy.

    An inner transform calls a rebuilt copy of the module, whose treedef must not change. So a new
    field is first only pending here, where every copy can read it, and is stored in the module
    once no inner transform is running.
    """

    def __init__(self, site: Site, twin: str | None) -> None:
        self.site = site
        self.twin = twin  # another path at which the model held the same object
        self.phase = Phase.WAITING
        self.is_building = False  # whether more fields are about to come, so storing can wait
        self.pending: dict[str, Sealed] = {}
        self.made_in_call: set[str] = set()
        self.used: set[str] = set()  # the state that the call has read or assigned
        self.unplaced: set[str] = set()  # fields that were given arrays, and not Initializers
        self.borrowed: set[str] = set()  # the paths of leaves that came from its constructor
        self._stored: dict[str, Sealed] = {}
        self._outdated: set[Layout] = set()  # of copies that were made before a field was stored

    def lacking(self, module: Node) -> dict[str, Sealed]:
        """The new fields that this copy of the module does not have."""
        layout = storage(module)[1].layout
        if layout in self._outdated:
            return self._stored | self.pending
        if not self.pending:
            return self.pending
        # A copy that has caught up may have been edited since, so its own values stand.
        gained = layout.index.keys() - storage(self.site.value)[1].layout.keys
        return {name: field for name, field in self.pending.items() if name not in gained}

    def caught_up(self, module: Node) -> Node:
        lacking = self.lacking(module)
        return with_fields(module, lacking) if lacking else module

    def field(self, name: str) -> Site:
        """The place of a field, with its latest value."""
        return self.site.child(name, fields_of(self.caught_up(self.site.value)).get(name, MISSING))

    def store_pending(self) -> None:
        module = self.site.value
        self._outdated.add(storage(module)[1].layout)
        store(module, storage(with_fields(module, self.pending)))
        self._outdated.discard(storage(module)[1].layout)
        self._stored |= self.pending
        self.pending = {}
