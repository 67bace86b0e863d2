"""Tell from an equation's name stack which module made it, and in which pass."""

import enum
from collections.abc import Mapping
from typing import NamedTuple

from treemod.run.equations import RECOMPUTED, TRANSPOSED, Names

UPDATE_SCOPE = "treemod_update"

# The paths of the rows for what no module does.
LOSS, OPTIMIZER = "(loss)", "(optimizer)"


class Phase(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    RECOMPUTED = enum.auto()
    UPDATE = enum.auto()


class Origin(NamedTuple):
    path: str
    phase: Phase


class Origins:
    def __init__(self, paths: Mapping[str, str]) -> None:
        """`paths` has the path of the module for each named scope of a call."""
        self._paths = paths

    def of(self, names: Names) -> Origin:
        if names[:1] == (UPDATE_SCOPE,):
            return Origin(OPTIMIZER, Phase.UPDATE)
        path = next((self._paths[name] for name in reversed(names) if name in self._paths), LOSS)
        if names[:1] != (TRANSPOSED,):  # a gradient that the model takes is part of its own work
            return Origin(path, Phase.FORWARD)
        return Origin(path, Phase.RECOMPUTED if RECOMPUTED in names else Phase.BACKWARD)
