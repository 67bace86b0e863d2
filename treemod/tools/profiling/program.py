"""Read the operations of a compiled program, and their labels, from its text."""

import collections
import re

from treemod.tools.profiling.labels import LABEL

_COMPUTATION = re.compile(r"(?:ENTRY )?%([^ ]+) .*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%([^ ]+) = .*? ([a-z][a-z\-]*)\((.*)")
_NAME = re.compile(r"%([\w.\-]+)")
_CONTROL = "while", "conditional", "call"  # their events span those of the operations inside
_COLLECTIVES = "all-", "collective-", "reduce-scatter"  # theirs include waiting for other devices


class Program:
    """The operations of a compiled program, from its text."""

    def __init__(self, text: str) -> None:
        self.control: set[str] = set()
        self.collectives: set[str] = set()
        self._labels: dict[str, int] = {}
        self._readers: dict[str, list[str]] = collections.defaultdict(list)
        self._operands: dict[str, list[str]] = {}
        self.callers: dict[str, str] = {}  # the operation that runs each one, if any
        self.name = text.split(None, 2)[1].rstrip(",")  # from `HloModule name, ...`
        bodies: dict[str, list[str]] = {}
        body: list[str] = []
        for line in text.splitlines():  # whatever a line names has come before it
            if match := _COMPUTATION.match(line):
                body = bodies[match[1]] = []
            elif match := _INSTRUCTION.match(line):
                name, kind, rest = match.groups()
                body.append(name)
                named = _NAME.findall(rest)
                self._operands[name] = [each for each in named if each in self._operands]
                for operand in self._operands[name]:
                    self._readers[operand].append(name)
                inside = [each for called in named for each in bodies.get(called, ())]
                self.callers |= dict.fromkeys(inside, name)
                if kind in _CONTROL:
                    self.control.add(name)
                elif kind.startswith(_COLLECTIVES):
                    self.collectives.add(name)
                origin = rest.partition(";")[0]  # `;` joins the names of merged operations
                # XLA names a transpose that it adds after the operand, but the reader needs it.
                is_added = kind != "opt-barrier" and "/optimization_barrier" in origin
                if not is_added and (labels := LABEL.findall(origin)):
                    self._labels[name] = int(labels[-1])
                elif kind == "fusion" and (known := [e for e in inside if e in self._labels]):
                    self._labels[name] = self._labels[known[-1]]

    def label(self, operation: str) -> int | None:
        """None if it has none, or is a collective that XLA has merged for several modules."""
        operands = self._operands[operation] if operation in self.collectives else ()
        return None if len({*map(self._nearest, operands)}) > 1 else self._nearest(operation)

    def _nearest(self, operation: str) -> int | None:
        """An operation that XLA made, such as a copy, belongs to its reader, or to its operand."""
        for links in (self._readers, self._operands):
            near, seen = [operation], {operation}
            for each in near:
                if each in self._labels:
                    return self._labels[each]
                near += (other for other in links.get(each, ()) if other not in seen)
                seen.update(links.get(each, ()))
        return self._nearest(self.callers[operation]) if operation in self.callers else None
