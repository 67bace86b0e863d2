"""Globs over dotted paths, and what to say when one matches nothing."""

import bisect
import functools
import re
from collections.abc import Sequence

from treemod.core.paths import Site, join
from treemod.core.wording import closest, listing, suggestion


@functools.lru_cache(maxsize=256)
def pattern(glob: str) -> re.Pattern[str]:
    """Matches the start of a `dotted` path, and all of it if it can."""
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


def matches_any(glob: str, sites: Sequence[Site]) -> bool:
    match = pattern(glob).match
    return any(match(dotted(site.path)) for site in sites)


def _named_by(glob: str, sites: Sequence[Site]) -> list[Site]:
    match = pattern(glob).fullmatch
    return [site for site in sites if match(dotted(site.path))]


def no_match(glob: str, sites: Sequence[Site]) -> ValueError:
    """The error for a glob that matches nothing, with the nearest that would."""
    parts = glob.split(".")
    starts = [".".join(parts[: i + 1]) for i in range(len(parts))]
    wrong = bisect.bisect(starts, False, key=lambda start: not matches_any(start, sites))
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
