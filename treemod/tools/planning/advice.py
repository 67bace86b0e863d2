"""Find what would fit, by editing the step and planning it again."""

import collections
import contextlib
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from treemod.core.paths import Site, leaf_sites, module_sites, walk
from treemod.core.storage import children_of
from treemod.core.wording import listing, printable
from treemod.edit.selectors import all_of, not_
from treemod.module import Module
from treemod.nn.remat import Remat
from treemod.placement.declared import declared_sharding
from treemod.summary.display import lines_for_treescope
from treemod.summary.table import ABOUT, DEFAULT_WIDTH, bytes_text
from treemod.summary.text import encodable, stdout_options
from treemod.tools.planning.display import verdict
from treemod.tools.planning.estimate import Estimate, estimate
from treemod.tools.planning.request import cached_batches
from treemod.tools.planning.step import PlannedStep

_NUMBER = re.compile(r"[0-9]+(?=\.|$)")  # at the end of a name in a path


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

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        return lines_for_treescope(self, path)


class _Change(NamedTuple):
    what: str
    code: str
    estimate: Estimate


def advise(step: PlannedStep, now: Estimate, memory: int | None) -> Advice:
    """Try each sort of change, and suggest the best of each that saves at least 1%."""
    worthwhile: list[_Change] = []
    remarks: list[str] = []
    for what, changes in {
        "Remat on the repeated blocks": _try_remats(step),
        "16-bit floats": _try_precisions(step),
        "A smaller batch": _try_batches(step, now, memory),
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
    if step.optimizer is not None and not _has_blocks(step.model):
        remarks.append("Remat needs repeated blocks, of two layers or more, and none were found.")
    lines, suggestions = [], []
    for what, code, after in sorted(worthwhile, key=lambda change: change.estimate.peak):
        suggestion = Suggestion(what, code, now.peak - after.peak, after.peak, after.fits(memory))
        suggestions.append(suggestion)
        lines += *_comment(_describe(suggestion, now, after, memory)), code
    lines += (line for remark in remarks for line in _comment(remark))
    return Advice._of(lines or ["# There is nothing to suggest."], suggestions)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, DEFAULT_WIDTH, initial_indent="# ", subsequent_indent="#   ")


def _describe(suggestion: Suggestion, now: Estimate, after: Estimate, memory: int | None) -> str:
    text = f"{suggestion.what}: saves {ABOUT} {bytes_text(suggestion.saving)}"
    if now.flops and after.flops and after.flops > now.flops:
        text += f" for {after.flops / now.flops - 1:.0%} more FLOPs"
    text += f". Peak {ABOUT} {bytes_text(after.peak)}"
    return f"{text}." if memory is None else f"{text}: {verdict(suggestion.fits)}."


def _estimate_edited(step: PlannedStep, edit: Callable[[Module], Module]) -> Estimate:
    """Estimate the step after an edit to the model as the user gave it, perhaps uninitialized."""
    after = PlannedStep.of(step.request._replace(model=edit(step.request.model)))
    if _declared_shardings(after.model) != _declared_shardings(step.model):
        raise ValueError("The rules of `shard` would no longer match.")
    return estimate(after)


def _declared_shardings(model: Module) -> list[object]:
    return list(map(declared_sharding, leaf_sites(model)))


def _has_blocks(model: Module) -> bool:
    sites = module_sites(Site("", model))
    return any(isinstance(site.value, Remat) for site in sites) or bool(
        _repeated_blocks(sites, set())
    )


def _try_remats(step: PlannedStep) -> Iterator[_Change]:
    """Try `Remat` on the outermost repeated blocks, then on those inside them, and so on."""
    sites, opened = module_sites(Site("", step.model)), set[Site]()
    while step.optimizer is not None and (blocks := _repeated_blocks(sites, opened)):
        try:
            yield _try_remat(step, blocks)
        except Exception:
            if not opened:  # else the blocks around these will do
                raise
        opened.update(blocks)


def _try_remat(step: PlannedStep, blocks: list[Site]) -> _Change:
    def wrapping(blocks: list[Site], what: str) -> _Change:
        selector, code = _selector(step.model, [site.path for site in blocks])
        after = _estimate_edited(step, lambda model: model.at[selector].apply(Remat))
        return _Change(what, f"model = model.at[{code}].apply(tm.nn.Remat)", after)

    classes = dict.fromkeys(type(site.value).__name__ for site in blocks)
    what = f"Recompute each {printable(listing(classes, 2))}"
    try:
        return wrapping(blocks, what)
    except AttributeError:  # the model may read a field of its first block, which Remat hides
        if len(blocks) == 1:
            raise
        return wrapping(blocks[1:], f"{what} but the first")
    except ValueError as error:
        raise ValueError(f"Remat adds `.module` to paths. {error}") from error


def _repeated_blocks(sites: list[Site], opened: set[Site]) -> list[Site]:
    """The outermost modules that are stacked, or have children and a sibling of their class.

    Those that are `opened` give way to any such modules inside them.
    """
    sizes = collections.Counter((site.parent, type(site.value)) for site in sites)
    closed = {site for site in sites if isinstance(site.value, Remat)}
    chosen = []
    for site in sites[1:]:
        has_twin = sizes[site.parent, type(site.value)] > 1 and children_of(site.value)
        if site.owner in closed:
            closed.add(site)
        elif (site.starts_stack or has_twin) and site not in closed and site not in opened:
            closed.add(site)
            chosen.append(site)
    return chosen


def _selector(model: Module, paths: list[str]) -> tuple[Any, str]:
    """Return a selector for exactly these paths, and its code. The shortest one is chosen."""

    def listed(items: tuple[str, ...]) -> str:
        return ", ".join(map(ascii, items))

    exact = tuple(paths)
    if any("[" in path for path in paths):  # it would be a wildcard in a glob
        return exact, listed(exact)
    globs = tuple(dict.fromkeys(_NUMBER.sub("*", path) for path in paths))
    others = tuple(path for path in model.at[globs].get() if path not in exact)
    ways: list[tuple[Any, str]] = [(exact, listed(exact))]
    if others:
        either = listed(globs) if len(globs) == 1 else f"({listed(globs)})"
        code = f"tm.all_of({either}, tm.not_({listed(others)}))"
        ways.append((all_of(globs, not_(*others)), code))
    else:
        ways.append((globs, listed(globs)))
    return min(ways, key=lambda way: len(way[1]))


def _try_precisions(step: PlannedStep) -> Iterator[_Change]:
    if step.model.dtype.itemsize <= 2:
        return
    if step.optimizer is None:
        what, code = "Store the weights in bfloat16", "model = model.to('bfloat16')"
        yield _Change(what, code, _estimate_edited(step, lambda model: model.to("bfloat16")))
    elif not step.model.use_mixed_precision:
        what, code = "Compute in bfloat16", "model = model.setup_mixed_precision(True)"
        yield _Change(what, code, _estimate_edited(step, Module.setup_mixed_precision))


def _try_batches(step: PlannedStep, now: Estimate, memory: int | None) -> Iterator[_Change]:
    """Try the largest batch that fits if this one may not, and otherwise half of this one."""
    batch = step.batch
    if batch is None or cached_batches(walk(step.model), batch.size):
        return  # a cache is made for its batch, by code that only the user knows
    size = batch.size // batch.parts // 2 * batch.parts
    if memory is not None and now.bounds[1] > memory:
        size = largest_batch(step, now, memory) or size
    if size:
        code = step.request.code_to_resize.format(size=size)
        yield _Change(f"Use a batch of {size}", code, _estimate_for_batch(step, size))


def largest_batch(step: PlannedStep, known: Estimate, memory: int) -> int:
    """Search for the largest batch that fits, given the estimate for the step's own batch.

    If the step refuses some sizes, as one with microbatches does, try coarser multiples.
    """
    assert step.batch is not None
    size, parts = step.batch.size, step.batch.parts
    *finer, coarsest = [unit for unit in range(parts, size + 1, parts) if size % unit == 0]
    for unit in finer:
        with contextlib.suppress(Exception):
            return _largest_multiple(step, unit, known, memory)
    return _largest_multiple(step, coarsest, known, memory)


def _largest_multiple(step: PlannedStep, unit: int, known: Estimate, memory: int) -> int:
    """Search among the multiples of `unit`.

    The peak is nearly linear in the batch, so each guess is on the line through the last two.
    """
    assert step.batch is not None
    fits, fails = 0, math.inf  # in units: the most that is known to fit, and the least known not to
    before = 0, known.parts.optimizer_state
    count, need = step.batch.size // unit, known.bounds[1]
    while True:
        fits, fails = (count, fails) if need <= memory else (fits, count)
        if fails - fits == 1:
            return fits * unit
        slope = (need - before[1]) / (count - before[0])
        guess = count + (memory - need) / slope if slope > 0 else math.inf
        if not fits <= guess <= fails:
            guess = (fits + fails) / 2
        before = count, need
        count = max(fits + 1, int(min(guess, fails - 1, 64 * count)))
        need = _estimate_for_batch(step, count * unit).bounds[1]


def _estimate_for_batch(step: PlannedStep, size: int) -> Estimate:
    try:
        return estimate(step.with_batch(size))
    except Exception as error:
        error.add_note(f"That was while planning for a batch of {size}, which the step must take.")
        raise
