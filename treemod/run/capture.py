"""`capture`: the outputs of modules inside a model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from treemod.core.paths import Role, join, walk
from treemod.core.selectors import Match, Selector, any_of, check_globs, match
from treemod.core.spec import Tag
from treemod.core.storage import (
    Node,
    flags_of,
    holds_modules,
    modules_in,
    storage,
    store,
    with_flags,
)
from treemod.core.wording import brief
from treemod.placement.meta import abstractly, is_meta
from treemod.run.frames import FRAME, new_run, path_of, tagged, untagged
from treemod.run.inputs import resolve_method
from treemod.run.listening import Listener
from treemod.run.state import scope_of


def capture(model: Any, selector: Selector) -> Callable[..., tuple[Any, dict[str, list[Any]]]]:
    """A function that calls `model`, and also returns what the selected modules returned.

    `output, seen = tm.capture(model, "blocks.*")(x)` gives, for each selected path, a list with one
    output for each call. It works under `jit` and `grad`, and through `nn.Scan` and `nn.Remat`.

    The call is a plain one, so a model that updates state must be in `eval()` mode, or be captured
    inside `apply`: in a parent's `__call__`, or in a function given as `call_method`.

    Args:
        model: The module to call.
        selector: A module class, a glob or a predicate. Paths start at `model`.

    Raises:
        RuntimeError: From the call, if a selected module runs inside another JAX transform.
    """
    if not isinstance(model, Node):
        raise TypeError(f"`capture` takes a module, not {brief(model)}.")
    call = resolve_method(model, "__call__")
    sites, chosen = walk(model), any_of([selector])
    check_globs(chosen, sites)
    paths = [s.path for s in sites if s.role is Role.MODULE and match(chosen, s) is Match.NAMED]
    if not paths:
        raise ValueError(
            f"{brief(selector)} selects no module in {type(model).__name__}. `capture` takes a "
            "module class, or a glob that matches modules."
        )

    def run(model: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _identified(model) as (private, tag, plain):
            seen: dict[str, list[Any]] = {join(tag.path, path): [] for path in paths}
            listener = Listener(tag.run, lambda _, out: out, seen.__contains__, insists=True)
            with listener.listening():
                output = call(private, *args, **kwargs)
        for heard, value in listener.probed:
            seen[heard.path].append(plain(value))
        return plain(output), dict(zip(paths, seen.values(), strict=True))

    def captured(*args: Any, **kwargs: Any) -> Any:
        if FRAME.get() is None and is_meta((model, args, kwargs)):
            return abstractly(run, model, args, kwargs)
        return run(model, args, kwargs)

    return captured


@contextlib.contextmanager
def _identified(model: Node) -> Iterator[tuple[Node, Tag, Callable[[Any], Any]]]:
    """The model with tags, its own tag, and a function that rids a value of the new tags."""
    if (tag := flags_of(model).tag) is not None:  # inside `init`, `tabulate` or another capture
        yield model, tag, lambda value: value
        return
    tag = Tag(new_run(), path_of(model))
    if scope_of(model) is None:
        yield tagged(model, *tag), tag, _plain
        return
    # `apply` knows its private copy by identity, and must get the updates: tag that very copy.
    for site in walk(model):
        if site.role is Role.MODULE:
            _set_tag(site.value, Tag(tag.run, join(tag.path, site.path)))
    try:
        yield model, tag, _plain
    finally:
        for module in modules_in(model):
            _set_tag(module, None)


def _set_tag(module: Node, tag: Tag | None) -> None:
    store(module, storage(with_flags(module, flags_of(module)._replace(tag=tag))))


def _plain(output: Any) -> Any:
    return untagged(output) if holds_modules(output) else output
