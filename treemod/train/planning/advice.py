"""Find what would save memory, by editing the step and planning it again."""

import collections
import functools
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from treemod.core.paths import Role, Site, leaf_sites, walk
from treemod.core.storage import children_of
from treemod.edit.selectors import Selector, all_of, not_
from treemod.module import Module
from treemod.nn.wrappers import Remat
from treemod.placement.constraints import declared_sharding
from treemod.summary.cells import ABOUT
from treemod.summary.encoding import encodable, stdout_options
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import bytes_text
from treemod.summary.values import printable
from treemod.train.planning import shapes
from treemod.train.planning.batches import estimate_for_batch, largest_batch
from treemod.train.planning.estimate import Estimate, estimate
from treemod.train.planning.step import Step
from treemod.train.planning.tables import verdict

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
    estimate: Callable[[], Estimate]


def advise(step: Step, now: Estimate, memory: int | None) -> Advice:
    suggestions: list[tuple[Suggestion, str]] = []
    remarks: list[str] = []
    for alternatives in (_remats(step), _precisions(step), _batches(step, now, memory)):
        found, failure = [], None
        for change in alternatives:
            try:
                found.append((change.estimate(), change))
            except Exception as error:  # the user's code, ties or rules may rely on the old paths
                reason = printable(str(error).partition("\n")[0])
                failure = failure or f"{change.what}: would fail. {type(error).__name__}: {reason}"
        if not found:
            remarks += [failure] if failure else []
            continue
        after, change = min(found, key=lambda pair: pair[0].peak)
        if after.peak >= 0.99 * now.peak:
            remarks.append(f"{change.what}: would save under 1%.")
            continue
        suggestion = Suggestion(
            change.what, change.code, now.peak - after.peak, after.peak, after.fits(memory)
        )
        suggestions.append((suggestion, _promise(suggestion, now, after, memory)))
    suggestions.sort(key=lambda pair: pair[0].peak)
    lines = [line for each, promise in suggestions for line in (*_comment(promise), each.code)]
    for remark in remarks or ([] if lines else ["There is nothing to suggest."]):
        lines += _comment(remark)
    return Advice._of(lines, [suggestion for suggestion, _ in suggestions])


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
    for blocks in filter(None, (outer, _repeated(sites, set(outer)))):
        paths = [site.path for site in blocks]
        what = f"Recompute {printable(_glob(paths[0]))} in the backward pass"
        # A model may read a field of its first block, which a wrapper would hide.
        for chosen in filter(None, (paths, paths[1:])):
            selector, code = _selector(step.model, chosen)
            edit = functools.partial(_with_remat, selector)
            yield _Change(
                what,
                f"model = model.at[{code}].apply(tm.nn.Remat)",
                functools.partial(_edited, step, edit),
            )


def _with_remat(selector: Selector, model: Module) -> Module:
    return model.at[selector].apply(Remat)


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
        yield _Change(what, code, lambda: _edited(step, lambda model: model.to("bfloat16")))
    elif not step.model.use_mixed_precision:
        what, code = "Compute in bfloat16", "model = model.setup_mixed_precision(True)"
        yield _Change(what, code, lambda: _edited(step, Module.setup_mixed_precision))


def _batches(step: Step, now: Estimate, memory: int | None) -> Iterator[_Change]:
    """The largest batch that fits if this one may not, or else half of it."""
    batch = step.batch
    if batch is None or shapes.cached_batches(walk(step.model), batch.size):
        return  # a cache is made for its batch, by code that only the user knows
    size = batch.size // batch.parts // 2 * batch.parts
    if memory is not None and now.parts.bounds[1] > memory:
        size = largest_batch(step, now, memory) or size
    if size:
        code = f"inputs = jax.tree.map(lambda x: {step.request.cut.format(size=size)}, inputs)"
        yield _Change(f"Use a batch of {size}", code, lambda: estimate_for_batch(step, size))
