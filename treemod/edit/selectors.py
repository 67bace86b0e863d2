"""Selectors: one language for choosing modules and leaves.

A selector is a glob, a module class, a kind, a predicate, or a combination of those. `matcher`
turns it into a function that answers for one site, and `select` asks that about a whole tree.
"""

from __future__ import annotations

import bisect
import dataclasses
import enum
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

from treemod.core import KindMixin, Tree
from treemod.core.kinds import is_kind
from treemod.core.paths import Role, Site, join
from treemod.core.storage import Node
from treemod.core.wording import brief, closest, listing, suggestion
from treemod.tracebacks import entry_point


@dataclasses.dataclass(frozen=True, eq=False)
class FieldInfo:
    """What a predicate is told about one leaf.

    Attributes:
        path: The leaf's dotted path from the root.
        name: The name of the field that holds it.
        kind: Its kind, or `type(None)` if the field has none.
        value: The leaf.
        module: The module that owns it.

    Examples:
        Any function of a `FieldInfo` is a selector. This one picks the matrices.

        >>> layer = tm.nn.Linear(3, features_in=4).init(0)
        >>> list(layer.filter(lambda info: info.value.ndim == 2).state_dict())
        ['kernel']
    """

    path: str
    name: str
    kind: type
    value: Any
    module: Any


class _NoValueYet(Exception):
    """A predicate asked for the value of a field that `init` has yet to set."""


class _UnsetInfo(FieldInfo):
    """The `FieldInfo` of a field that `init` has yet to set. Reading its value raises."""

    def _unknown(self) -> NoReturn:
        raise _NoValueYet

    value: Any = property(_unknown, lambda _self, _value: None)


@dataclasses.dataclass(frozen=True)
class _Combination:
    """What `any_of`, `all_of` and `not_` return."""

    operator: Literal["any_of", "all_of", "not_"]
    parts: tuple[Selector, ...]

    def __repr__(self) -> str:
        return f"{self.operator}({', '.join(map(brief, self.parts))})"

    def __reduce__(self) -> tuple[object, ...]:
        if self.operator == "any_of":
            return tuple, (self.parts,)
        return all_of if self.operator == "all_of" else not_, self.parts

    @functools.cached_property
    def matcher(self) -> Matcher:
        """Built once, so that asking about each site in turn does not index the parts again."""
        return {"any_of": _by_any, "all_of": _by_all, "not_": _by_none}[self.operator](self.parts)


_Predicate: TypeAlias = Callable[[FieldInfo], object]
Selector: TypeAlias = (
    "str | type | _Predicate | _Combination | tuple[Selector, ...] | list[Selector]"
)


@entry_point
def all_of(*selectors: Selector) -> Selector:
    """Select what every one of `selectors` selects.

    Examples:
        >>> model = tm.nn.Sequential(tm.nn.Linear(3), tm.nn.LayerNorm(), device="meta")
        >>> model = model.init(0, np.ones(4))
        >>> list(model.filter(tm.all_of(tm.nn.Linear, "**.bias")).state_dict())
        ['0.bias']
    """
    return _Combination("all_of", _check_selectors(selectors, "all_of"))


@entry_point
def not_(*selectors: Selector) -> Selector:
    """Select what none of `selectors` selects.

    Examples:
        Train only the head.

        >>> model = tm.nn.Sequential(body=tm.nn.Linear(3), head=tm.nn.Linear(2), device="meta")
        >>> model = model.init(0, np.ones(4)).freeze(tm.not_("head"))
        >>> list(model.trainable_parameters().state_dict())
        ['head.kernel', 'head.bias']
    """
    return _Combination("not_", _check_selectors(selectors, "not_"))


def any_of(selectors: Sequence[Selector]) -> Selector:
    """Select what at least one of `selectors` selects."""
    parts = _check_selectors(selectors, "A selection")
    return parts[0] if len(parts) == 1 else _Combination("any_of", parts)


def is_selector(value: object) -> bool:
    known = isinstance(value, str | _Combination | tuple | list) or callable(value)
    return known and not isinstance(value, Node)


def _check_selectors(selectors: Sequence[Selector], caller: str) -> tuple[Selector, ...]:
    """Refuse what is not a selector, and turn each tuple or list into an `any_of`."""
    if not selectors:
        raise TypeError(f"{caller} needs at least one selector.")
    for selector in selectors:
        if not is_selector(selector):
            raise _not_a_selector(selector)
    return tuple(any_of(s) if isinstance(s, tuple | list) else s for s in selectors)


def _not_a_selector(value: object) -> TypeError:
    return TypeError(
        f"{brief(value)} is not a selector. Use a kind (tm.Parameter), a module class "
        "(tm.nn.Linear), a glob ('blocks.*.attn') or a function of tm.FieldInfo."
    )


class Match(enum.IntEnum):
    """What a selector says about one site. `any_of` gives the largest answer of its parts."""

    NO = 0
    SILENT = 1  # no answer, as from a kind or a predicate that is asked about a module
    BENEATH = 2  # selected, since it is inside a module or container that the selector names
    NAMED = 3  # selected itself


_NO, _SILENT, _BENEATH, _NAMED = Match
_NOT_LEAF_LIKE = (Role.MODULE, Role.BRANCH, Role.STATIC)

Matcher: TypeAlias = Callable[[Site], Match]


def select(selectors: Sequence[Selector], sites: Sequence[Site]) -> set[Site]:
    """The sites that are selected whole: the site itself, and every site beneath it.

    So `not_("head")` does not select the root, which contains the head. `sites` is the result of a
    `walk`. A glob that matches nothing is an error, but a class that the tree lacks selects
    nothing.
    """
    selector = any_of(selectors)
    check_globs(selector, sites)
    return select_any(selector, sites)


def select_any(selector: Selector, sites: Sequence[Site]) -> set[Site]:
    """As `select`, but a glob that matches nothing is no error."""
    answer = matcher(selector)
    chosen: set[Site] = set()
    partial: set[Site | None] = set()  # sites with something beneath them that is not chosen
    for site in reversed(sites):
        found = _NO if site in partial else answer(site)
        if found >= _BENEATH:
            chosen.add(site)
        elif found is _NO or site.role is not Role.STATIC:
            partial.add(site.parent)
    return chosen


def check_globs(selector: Selector, sites: Sequence[Site]) -> None:
    """Refuse a glob that matches nothing, and a class that is neither a kind nor a module."""
    if unmatched := unmatched_globs(selector, sites):
        raise no_match_error(unmatched[0], sites)
    for atom in atoms(selector):
        if not isinstance(atom, type) or issubclass(atom, KindMixin | Node | Tree):
            continue
        if not any(is_kind(site.kind, atom) for site in sites):  # treeo lets any class be a kind
            raise _not_a_selector(atom)


def match(selector: Selector, site: Site) -> Match:
    """What a selector says about one site."""
    return matcher(selector)(site)


def matcher(selector: Selector) -> Matcher:
    """The function that gives a selector's `Match` for any site."""
    if isinstance(selector, str):
        return _by_path(selector) if is_literal(selector) else _by_glob(selector)
    if isinstance(selector, tuple | list):
        return matcher(any_of(selector))
    if isinstance(selector, _Combination):
        return selector.matcher
    if isinstance(selector, type):
        return _by_class(selector) if issubclass(selector, Node | Tree) else _by_kind(selector)
    return _by_predicate(selector)


def atoms(selector: Selector) -> Iterator[Selector]:
    """The globs, classes and predicates that a selector is made of."""
    if isinstance(selector, _Combination | tuple | list):
        for part in selector.parts if isinstance(selector, _Combination) else selector:
            yield from atoms(part)
    else:
        yield selector


@functools.lru_cache(maxsize=32)  # many modules then share one selector, and so one matcher
def for_subtree(selector: Selector, classes: frozenset[type]) -> Selector:
    """Rewrite a selector for a subtree that is walked alone, without the modules above it.

    `classes` are the classes of those modules. A selector that names one of them selects all of the
    subtree, so it becomes `"**"`.
    """

    def convert(part: Selector) -> Selector:
        if isinstance(part, _Combination):
            return _Combination(part.operator, tuple(map(convert, part.parts)))
        is_above = isinstance(part, type) and any(part in cls.__mro__ for cls in classes)
        return "**" if is_above else part

    return convert(any_of([selector]))


def first_matcher(selectors: Sequence[Selector]) -> Callable[[Site], int | None]:
    """The function that gives the position of the first selector to select a site, or None."""
    matchers, index = list(map(matcher, selectors)), GlobIndex(map(_anchors, selectors))
    return lambda site: next(
        (i for i in index.candidates(site.path) if matchers[i](site) >= _BENEATH), None
    )


def named_by_each(selectors: Sequence[Selector], sites: Sequence[Site]) -> list[list[Site]]:
    """For each selector, the sites that it names, without those that are only beneath one."""
    matchers, index = list(map(matcher, selectors)), GlobIndex(map(_anchors, selectors))
    named: list[list[Site]] = [[] for _ in selectors]
    for site in sites:
        for i in index.candidates(site.path):
            if matchers[i](site) is _NAMED:
                named[i].append(site)
    return named


# The matcher for each form of selector.


def _by_path(path: str) -> Matcher:
    start = dotted(path)
    return lambda site: (
        _NAMED if site.path == path else _BENEATH if site.path.startswith(start) else _NO
    )


def _by_glob(glob: str) -> Matcher:
    compiled = pattern(glob)

    def answer(site: Site) -> Match:
        found = compiled.match(dotted(site.path))
        return _NO if found is None else _NAMED if found.end() >= len(site.path) else _BENEATH

    return answer


def _by_class(cls: type) -> Matcher:
    is_instance = _subclass_test(cls)

    def answer(site: Site) -> Match:
        place: Site | None = site
        while place is not None and not is_instance(type(place.value), place):
            place = place.parent
        return _NO if place is None else _NAMED if place is site else _BENEATH

    return answer


def _by_kind(kind: type) -> Matcher:
    has_kind = _subclass_test(kind)

    def answer(site: Site) -> Match:
        if site.role in _NOT_LEAF_LIKE:
            return _SILENT
        return _NAMED if has_kind(site.kind or type(None), site) else _NO

    return answer


def _subclass_test(wanted: type) -> Callable[[type, Site], bool]:
    """A function that tells whether a site's class or kind is a subclass of `wanted`.

    It raises for another class of the same name, as a notebook makes when a cell is run again. The
    selector would miss those modules without a word.
    """
    name, answers = (wanted.__module__, wanted.__qualname__), dict[type, bool]()

    def is_subclass(cls: type, site: Site) -> bool:
        if cls not in answers:
            found = wanted in cls.__mro__
            if not found and name in [(base.__module__, base.__qualname__) for base in cls.__mro__]:
                raise ValueError(
                    f"The class {wanted.__name__} was defined again, as when a notebook's cell is "
                    f"run twice. The {cls.__name__} at {site.path!r} is of another definition than "
                    "the selector, which would miss it. Build the model again, or select by path."
                )
            answers[cls] = found
        return answers[cls]

    return is_subclass


def _by_predicate(predicate: _Predicate) -> Matcher:
    def answer(site: Site) -> Match:
        if site.role in _NOT_LEAF_LIKE or site.role is Role.HOLE:
            return _SILENT
        cls = _UnsetInfo if site.role is Role.UNSET else FieldInfo
        module = site.owner and site.owner.value
        try:
            chosen = predicate(
                cls(site.path, site.field, site.kind or type(None), site.value, module)
            )
        except _NoValueYet:
            return _SILENT
        return _NAMED if chosen else _NO

    return answer


def _by_any(selectors: Sequence[Selector]) -> Matcher:
    selectors = list(_alternatives(selectors))
    parts, index = list(map(matcher, selectors)), GlobIndex(map(_anchors, selectors))

    def answer(site: Site) -> Match:
        best = _NO
        for i in index.candidates(site.path):
            if (best := max(best, parts[i](site))) is _NAMED:
                break
        return best

    return answer


def _alternatives(selectors: Sequence[Selector]) -> Iterator[Selector]:
    """`selectors`, with each nested `any_of` replaced by its parts."""
    for selector in selectors:
        if isinstance(selector, _Combination) and selector.operator == "any_of":
            yield from _alternatives(selector.parts)
        else:
            yield selector


def _by_none(selectors: Sequence[Selector]) -> Matcher:
    opposites = _NAMED, _SILENT, _NO, _NO  # of NO, SILENT, BENEATH and NAMED
    any_part = _by_any(selectors)
    return lambda site: opposites[any_part(site)]


def _excluded(selector: Selector) -> tuple[Selector, ...]:
    """The parts of a `not_`, and nothing for any other selector."""
    if isinstance(selector, _Combination) and selector.operator == "not_":
        return selector.parts
    return ()


def _by_all(selectors: Sequence[Selector]) -> Matcher:
    parts: list[Matcher] = []
    # `not_(a), not_(b)` becomes `not_(a, b)`, which looks its paths up in one index.
    for are_negations, run in itertools.groupby(selectors, lambda part: bool(_excluded(part))):
        if are_negations:
            parts.append(_by_none([inner for part in run for inner in _excluded(part)]))
        else:
            parts += map(matcher, run)

    def answer(site: Site) -> Match:
        best, worst = _NO, _NAMED
        for part in parts:
            if (found := part(site)) is _NO:
                return _NO  # a later predicate is not called, so it may rely on the parts before it
            best, worst = max(best, found), min(worst, found)
        return best if worst >= _BENEATH else worst

    return answer


# Globs over dotted paths, and what to say when one matches nothing.


# An anchor is a run of parts that a path must contain to match: ('attn', 'q') for '**.attn.q.*'.
# With many globs, each path is tried only against those whose anchor it contains. Every path
# contains the empty anchor.
Anchor: TypeAlias = tuple[str, ...]

_WILDCARDS = frozenset("*?[")


def is_literal(glob: str) -> bool:
    return _WILDCARDS.isdisjoint(glob)


def anchor_of(glob: str) -> Anchor:
    """A glob's longest run of parts without wildcards; of several, the last."""
    runs = itertools.groupby(glob.split(".") if glob else (), is_literal)
    return max(reversed([tuple(run) for literal, run in runs if literal]), key=len, default=())


def _anchors(selector: Selector) -> set[Anchor]:
    """Anchors of which a path must contain at least one, or the selector answers `NO`."""
    if isinstance(selector, str):
        return {anchor_of(selector)}
    if isinstance(selector, tuple | list):
        return {anchor for part in selector for anchor in _anchors(part)}
    if not isinstance(selector, _Combination) or selector.operator == "not_":
        return {()}
    if selector.operator == "any_of":
        return _anchors(selector.parts)
    return max(map(_anchors, selector.parts), key=lambda anchors: min(map(len, anchors)))


class GlobIndex:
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
    return re.compile("".join(map(_part_to_regex, parts)))


def dotted(path: str) -> str:
    """A path with a dot after every part, which is the form that `pattern` matches."""
    return f"{path}." if path else ""


def _part_to_regex(part: str) -> str:
    if part == "**":
        return r"(?:[^.]*\.)*"
    wild = re.sub(r"\*+|\?|\[!?[\w-]+\]|.", _token_to_regex, part, flags=re.DOTALL)
    # A key that itself has brackets in it is still reached by its own path.
    return rf"(?:{wild}|{re.escape(part)})\." if "[" in part else rf"{wild}\."


def _token_to_regex(found: re.Match[str]) -> str:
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


def unmatched_globs(selector: Selector, sites: Sequence[Site]) -> list[str]:
    """The globs in a selector that match none of `sites`."""
    globs = [atom for atom in atoms(selector) if isinstance(atom, str)]
    paths = {site.path for site in sites} if globs else ()
    left = [glob for glob in dict.fromkeys(globs) if not (is_literal(glob) and glob in paths)]
    index, unmatched = GlobIndex([anchor_of(glob)] for glob in left), dict(enumerate(left))
    for site in sites:
        if not unmatched:
            break
        for i in index.candidates(site.path):
            if i in unmatched and pattern(unmatched[i]).match(dotted(site.path)):
                del unmatched[i]
    return list(unmatched.values())


def _named_by(glob: str, sites: Sequence[Site]) -> list[Site]:
    """The sites whose whole path matches a glob, without those that are only beneath a match."""
    match = pattern(glob).fullmatch
    return [site for site in sites if match(dotted(site.path))]


def no_match_error(glob: str, sites: Sequence[Site]) -> ValueError:
    """The error for a glob that matches nothing. It suggests a similar glob that would match."""
    parts = glob.split(".")
    starts = [".".join(parts[: i + 1]) for i in range(len(parts))]
    # Find the first part of the glob at which it stops matching.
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
