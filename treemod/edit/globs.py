"""Globs over dotted paths, and what to say when one matches nothing."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from treemod.core.paths import Site, join
from treemod.core.wording import closest, listing, suggestion

# Consecutive parts that every matching path has somewhere. Every path has the empty anchor.
Anchor: TypeAlias = tuple[str, ...]

_WILDCARDS = frozenset("*?[")


def is_literal(glob: str) -> bool:
    return _WILDCARDS.isdisjoint(glob)


def anchor_of(glob: str) -> Anchor:
    """A glob's longest run of parts without wildcards; of several, the last."""
    runs = itertools.groupby(glob.split(".") if glob else (), is_literal)
    return max(reversed([tuple(run) for literal, run in runs if literal]), key=len, default=())


class Index:
    """Finds the few of many selectors that could match a path, given the anchors of each."""

    def __init__(self, anchors: Iterable[Iterable[Anchor]]) -> None:
        self._positions: dict[Anchor, list[int]] = {}
        for position, alternatives in enumerate(anchors):
            for anchor in alternatives:
                self._positions.setdefault(anchor, []).append(position)
        self._always = self._positions.pop((), [])
        self._lengths = set(map(len, self._positions))

    def candidates(self, path: str) -> list[int]:
        """The positions of the selectors that have an anchor in `path`, in order."""
        parts, found = tuple(path.split(".")), []
        for length in self._lengths:
            for start in range(len(parts) - length + 1):
                found += self._positions.get(parts[start : start + length], ())
        return sorted({*found, *self._always}) if found else self._always


@functools.lru_cache(maxsize=4096)
def pattern(glob: str) -> re.Pattern[str]:
    """A regular expression that matches as much of the start of a `dotted` path as it can."""
    parts = re.sub(r"(?<![^.])\*\*(\.\*\*)+(?![^.])", "**", glob).split(".") if glob else []
    return re.compile("".join(map(_translated, parts)))


def dotted(path: str) -> str:
    """A path with a dot after every part."""
    return f"{path}." if path else ""


def _translated(part: str) -> str:
    if part == "**":
        return r"(?:[^.]*\.)*"
    wild = re.sub(r"\*+|\?|\[!?[\w-]+\]|.", _wildcard, part, flags=re.DOTALL)
    # A key that itself has brackets in it is still reached by its own path.
    return rf"(?:{wild}|{re.escape(part)})\." if "[" in part else rf"{wild}\."


def _wildcard(found: re.Match[str]) -> str:
    text = found.group()
    if text[0] in "*?":
        return "[^.]*" if text[0] == "*" else "[^.]"
    if len(text) == 1:
        return re.escape(text)
    ranges = re.findall(r"(\w)(?:-(\w))?", text)
    members = "".join(f"{low}-{max(low, high)}" for low, high in ranges) or "-"
    return f"[^.{members}]" if text[1] == "!" else f"[{members}]"


def _matches_any(glob: str, sites: Sequence[Site]) -> bool:
    match = pattern(glob).match
    return any(match(dotted(site.path)) for site in sites)


def first_unmatched(globs: Iterable[str], sites: Sequence[Site]) -> str | None:
    """The first glob that matches none of `sites`."""
    paths = {site.path for site in sites}
    left = [glob for glob in dict.fromkeys(globs) if not (is_literal(glob) and glob in paths)]
    index, unmatched = Index([anchor_of(glob)] for glob in left), dict(enumerate(left))
    for site in sites:
        if not unmatched:
            break
        for i in index.candidates(site.path):
            if i in unmatched and pattern(unmatched[i]).match(dotted(site.path)):
                del unmatched[i]
    return next(iter(unmatched.values()), None)


def _named_by(glob: str, sites: Sequence[Site]) -> list[Site]:
    match = pattern(glob).fullmatch
    return [site for site in sites if match(dotted(site.path))]


def no_match(glob: str, sites: Sequence[Site]) -> ValueError:
    """The error for a glob that matches nothing, with the nearest that would."""
    parts = glob.split(".")
    starts = [".".join(parts[: i + 1]) for i in range(len(parts))]
    wrong = bisect.bisect(starts, False, key=lambda start: not _matches_any(start, sites))
    start, rest = ".".join(parts[:wrong]), ".".join(parts[wrong + 1 :])
    above = set(_named_by(start, sites))
    keys = list(dict.fromkeys(str(site.key) for site in sites if site.parent in above))
    if deeper := [site.path for site in _named_by(f"**.{glob}", sites)]:
        hint = f" A glob starts at the root: '**.{glob}' would match {listing(deeper, 3)}."
    else:
        near = [join(join(start, key), rest) for key in closest(parts[wrong], keys)]
        hint = suggestion(near or closest(glob, (site.path for site in sites[1:])))
    place = repr(start) if start else "The top level"
    return ValueError(
        f"{glob!r} matches no path in {type(sites[0].value).__name__}.{hint} "
        f"{place} has {listing(keys) or 'nothing beneath it'}."
    )
