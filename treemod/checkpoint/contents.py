"""What `load` reads from, be it files or a mapping: entries by name."""

from pathlib import Path
from typing import NamedTuple, Protocol

from treemod.checkpoint.format import Form, HostArray
from treemod.core.wording import brief, listing, printable


class Entry(Protocol):
    @property
    def form(self) -> Form:
        """Raises if the entry's dtype cannot be read, so ask only of one that is wanted."""
        ...

    def describe(self) -> str:
        """The dtype and shape, even of an array that cannot be read."""
        ...

    def read(self) -> HostArray:
        """The array, in memory of its own."""
        ...


class Contents(NamedTuple):
    title: str  # for messages
    entries: dict[str, Entry]
    aliases: dict[str, Entry]  # the other names of entries that were shared when they were saved
    metadata: dict[str, str]
    foreign: bool  # whether something other than `save` made them
    folder: Path | None  # that of the files; None for a mapping
    prefix: str = ""  # what has been taken off every name

    @property
    def is_file(self) -> bool:
        return self.folder is not None

    @property
    def noun(self) -> str:
        return "file" if self.is_file else "mapping"

    def beneath(self, prefix: str) -> "Contents":
        """Only what is at or beneath a name, as seen from there."""
        if not isinstance(prefix, str):
            raise TypeError(f"`prefix` is a name, such as 'model', not {brief(prefix)}.")
        if not (prefix := prefix.removesuffix(".")):
            return self
        entries, aliases = (
            {n[len(prefix) + 1 :]: e for n, e in each.items() if f"{n}.".startswith(f"{prefix}.")}
            for each in (self.entries, self.aliases)
        )
        if not entries and not aliases:
            depth = prefix.count(".") + 1
            starts = dict.fromkeys(".".join(name.split(".")[:depth]) for name in self.entries)
            raise ValueError(
                f"`prefix={prefix!r}` matches no entry of {self.title}. Give one of the names that "
                f"it has, or no prefix: {listing(map(repr, starts)) or 'it is empty'}."
            )
        return self._replace(entries=entries, aliases=aliases, prefix=f"{prefix}.")


def unreadable(title: str, name: str, dtype: object) -> ValueError:
    return ValueError(
        f"Cannot read {title}: {name!r} has the dtype {printable(str(dtype))}, which treemod does "
        "not read. Convert it with the library that made it, or have `rename` give None to skip it."
    )
