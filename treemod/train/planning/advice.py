"""Find what would save memory, by editing the step and planning it again."""

import collections
import contextlib
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from treemod.core.paths import Role, Site, leaf_sites, walk
from treemod.core.storage import children_of
from treemod.core.wording import listing
from treemod.edit.selectors import all_of, not_
from treemod.module import Module
from treemod.nn.wrappers import Remat
from treemod.placement.constraints import declared_sharding
from treemod.summary.cells import ABOUT
from treemod.summary.encoding import encodable, stdout_options
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import bytes_text
from treemod.summary.values import printable
from treemod.train.planning import shapes
from treemod.train.planning.answer import verdict
from treemod.train.planning.batches import estimate_for_batch, largest_batch
from treemod.train.planning.estimate import Estimate, estimate
from treemod.train.planning.step import Step

_NUMBERED = re.compile(r"[0-9]+$")


class Suggestion(NamedTuple):
    """One change, made alone.

    Attributes:
        what: The change, in words.
        code: The line that makes it, in terms of `model` and `inputs`.
        saving: An estimate of the bytes that it saves at the peak.
        peak: An estimate of the peak after it.
        fits: As `Plan.fits`, after it.
    """

    what: str
    code: str
    saving: int
    peak: int
    fits: bool | None


class Advice(str):
    """Python code: a comment and a line for each suggestion. `suggestions` has them as data."""

    suggestions: tuple[Suggestion, ...]

    @classmethod
    def _of(cls, lines: list[str], suggestions: list[Suggestion]) -> Self:
        advice = cls("\n".join(lines))
        advice.suggestions = tuple(suggestions)
        return advice

    def __str__(self) -> str:
        return encodable(super().__str__(), stdout_options())

    def __repr__(self) -> str:
        return str(self)


class _Change(NamedTuple):
    what: str
    code: str
    estimate: Estimate


def advise(step: Step, now: Estimate, memory: int | None) -> Advice:
    worthwhile: list[_Change] = []
    remarks: list[str] = []
    for what, changes in {
        "Remat": _remats(step),
        "16-bit floats": _precisions(step),
        "A smaller batch": _batches(step, now, memory),
    }.items():
        try:
            best = min(changes, key=lambda change: change.estimate.peak, default=None)
        except Exception as error:  # the user's code, ties or rules may not allow it
            reason = printable(str(error).partition("\n")[0])
            remarks.append(f"{what} could not be tried. {type(error).__name__}: {reason}")
            continue
        if best is not None and best.estimate.peak < 0.99 * now.peak:
            worthwhile.append(best)
        elif best is not None:
            remarks.append(f"{what} would save less than 1%.")
    lines, suggestions = [], []
    for what, code, after in sorted(worthwhile, key=lambda change: change.estimate.peak):
        suggestion = Suggestion(what, code, now.peak - after.peak, after.peak, after.fits(memory))
        suggestions.append(suggestion)
        lines += *_comment(_promise(suggestion, now, after, memory)), code
    lines += (line for remark in remarks for line in _comment(remark))
    return Advice._of(lines or ["# There is nothing to suggest."], suggestions)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, DEFAULT_WIDTH, initial_indent="# ", subsequent_indent="#   ")


def _promise(suggestion: Suggestion, now: Estimate, after: Estimate, memory: int | None) -> str:
    text = f"{suggestion.what}: saves {ABOUT} {bytes_text(suggestion.saving)}"
    if now.flops and after.flops and after.flops > now.flops:
        text += f" for {after.flops / now.flops - 1:.0%} more FLOPs"
    text += f". Peak {ABOUT} {bytes_text(after.peak)}"
    return f"{text}." if memory is None else f"{text}: {verdict(suggestion.fits)}."


def _edited(step: Step, edit: Callable[[Module], Module]) -> Estimate:
    """The edit is made to the model as the user has it, which may be uninitialized."""
    after = Step.of(step.request._replace(model=edit(step.request.model)))
    if _declared_shardings(after.model) != _declared_shardings(step.model):
        raise ValueError("The rules of `shard` would no longer match. Edit first, and then shard.")
    return estimate(after)


def _declared_shardings(model: Module) -> list[object]:
    return list(map(declared_sharding, leaf_sites(model)))


def _remats(step: Step) -> Iterator[_Change]:
    """For the outermost repeated blocks, and for those that are repeated inside them."""
    if step.optimizer is None:
        return
    sites = [site for site in walk(step.model) if site.role is Role.MODULE]
    outer = _repeated(sites, set())
    if outer:
        yield _remat(step, [site.path for site in outer])
    if inner := _repeated(sites, set(outer)):
        with contextlib.suppress(Exception):  # the outer blocks will do
            yield _remat(step, [site.path for site in inner])


def _remat(step: Step, paths: list[str]) -> _Change:
    def wrapping(paths: list[str], what: str) -> _Change:
        selector, code = _selector(step.model, paths)
        after = _edited(step, lambda model: model.at[selector].apply(Remat))
        return _Change(what, f"model = model.at[{code}].apply(tm.nn.Remat)", after)

    what = f"Recompute {printable(listing(dict.fromkeys(map(_glob, paths)), 2))}"
    try:
        return wrapping(paths, what)
    except AttributeError:  # the model may read a field of its first block, which Remat hides
        if len(paths) == 1:
            raise
        return wrapping(paths[1:], f"{what}, but for the first")


def _repeated(sites: list[Site], opened: set[Site]) -> list[Site]:
    """The outermost modules that are stacked, or numbered beside others of their class.

    Those that are `opened` give way to any such modules inside them.
    """

    def family(site: Site) -> object:
        return site.parent, type(site.value), _NUMBERED.sub("*", str(site.key))

    sizes = collections.Counter(map(family, sites))
    closed = {site for site in sites if isinstance(site.value, Remat)}
    chosen = []
    for site in sites[1:]:
        is_block = site.starts_stack or (sizes[family(site)] > 1 and children_of(site.value))
        if site.owner in closed:
            closed.add(site)
        elif is_block and site not in closed and site not in opened:
            closed.add(site)
            chosen.append(site)
    return chosen


def _glob(path: str) -> str:
    return ".".join(_NUMBERED.sub("*", part) for part in path.split("."))


def _selector(model: Module, paths: list[str]) -> tuple[Any, str]:
    """A selector for exactly these paths, and the shorter of two ways to write it."""

    def listed(items: list[str]) -> str:
        return ", ".join(map(ascii, items))

    globs = list(dict.fromkeys(map(_glob, paths)))
    matched = model.at[tuple(globs)].get()
    ways: list[tuple[Any, str]] = [(tuple(paths), listed(paths))]
    if not (others := [path for path in matched if path not in set(paths)]):
        ways.append((tuple(globs), listed(globs)))
    elif matched.keys() >= set(paths):
        either = listed(globs) if len(globs) == 1 else f"({listed(globs)})"
        ways.append(
            (all_of(tuple(globs), not_(*others)), f"tm.all_of({either}, tm.not_({listed(others)}))")
        )
    return min(ways, key=lambda way: len(way[1]))


def _precisions(step: Step) -> Iterator[_Change]:
    if step.model.dtype.itemsize <= 2:
        return
    if step.optimizer is None:
        what, code = "Store the weights in bfloat16", "model = model.to('bfloat16')"
        yield _Change(what, code, _edited(step, lambda model: model.to("bfloat16")))
    elif not step.model.use_mixed_precision:
        what, code = "Compute in bfloat16", "model = model.setup_mixed_precision(True)"
        yield _Change(what, code, _edited(step, Module.setup_mixed_precision))


def _batches(step: Step, now: Estimate, memory: int | None) -> Iterator[_Change]:
    """The largest batch that fits if this one may not, or else half of it."""
    batch = step.batch
    if batch is None or shapes.cached_batches(walk(step.model), batch.size):
        return  # a cache is made for its batch, by code that only the user knows
    size = batch.size // batch.parts // 2 * batch.parts
    if memory is not None and now.bounds[1] > memory:
        size = largest_batch(step, now, memory) or size
    if size:
        code = f"inputs = jax.tree.map(lambda x: {step.request.cut.format(size=size)}, inputs)"
        yield _Change(f"Use a batch of {size}", code, estimate_for_batch(step, size))
