"""`capture`: the outputs of modules inside a model."""

from collections.abc import Callable
from typing import Any

from treemod.core.paths import Role, walk
from treemod.core.selectors import Match, Selector, any_of, check_globs, match
from treemod.core.storage import Node
from treemod.core.wording import brief
from treemod.placement.meta import abstractly, is_meta
from treemod.run.frames import new_run, tagged, untagged
from treemod.run.inputs import resolve_method
from treemod.run.listening import Listener
from treemod.run.state import holds_modules


def capture(model: Any, selector: Selector) -> Callable[..., tuple[Any, dict[str, list[Any]]]]:
    """A function that calls `model`, and also returns what the selected modules returned.

    `output, seen = tm.capture(model, "blocks.*")(x)` gives, for each selected path, a list with one
    output for each call. It works under `jit` and `grad`, and through `nn.Scan` and `nn.Remat`.
    This is a plain call, so a model that updates state must be in `eval()` mode.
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
        seen: dict[str, list[Any]] = {path: [] for path in paths}
        listener = Listener(new_run(), _plain, seen.__contains__, insists=True)
        with listener.listening():
            output = call(tagged(model, listener.run), *args, **kwargs)
        for heard, value in listener.probed:
            seen[heard.path].append(value)
        return _plain(output), seen

    def captured(*args: Any, **kwargs: Any) -> Any:
        if is_meta((model, args, kwargs)):
            return abstractly(run, model, args, kwargs)
        return run(model, args, kwargs)

    return captured


def _plain(output: Any) -> Any:
    return untagged(output) if holds_modules(output) else output
