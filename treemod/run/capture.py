"""`capture`: the outputs of modules inside a model."""

from collections.abc import Callable, Collection
from typing import Any

from treemod.core.paths import Role, Site, join, walk
from treemod.core.storage import Node, flags_of, holds_modules
from treemod.core.wording import brief
from treemod.edit.selectors import Match, Selector, any_of, check_globs, match
from treemod.placement.meta import is_meta
from treemod.run.arguments import on_shapes
from treemod.run.hooks import Collector
from treemod.run.inputs import resolve_method
from treemod.run.scope import Call, current_scope, describe, open_run_of, path_of, within
from treemod.run.tags import tag_in_place, tagged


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

    Examples:
        >>> x = np.ones(4, "float32")
        >>> model = tm.nn.Sequential(tm.nn.Linear(3), tm.nn.Linear(2), device="meta").init(0, x)
        >>> output, seen = tm.capture(model, tm.nn.Linear)(x)
        >>> {path: [each.shape for each in outputs] for path, outputs in seen.items()}
        {'0': [(3,)], '1': [(2,)]}
    """
    if not isinstance(model, Node):
        raise TypeError(f"`capture` takes a module, not {brief(model)}.")
    method = resolve_method(model, "__call__")
    sites, chosen = walk(model), any_of([selector])
    check_globs(chosen, sites)
    paths = [s.path for s in sites if s.role is Role.MODULE and match(chosen, s) is Match.NAMED]
    if not paths:
        raise ValueError(
            f"{brief(selector)} selects no module in {type(model).__name__}. `capture` takes a "
            "module class, or a glob that matches modules."
        )

    def run(model: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = Site(path_of(model), model)
        seen: dict[str, list[Any]] = {join(start.path, path): [] for path in paths}
        # Equal selections have equal tags, so a `jit` inside the model is traced only once.
        tag = flags_of(model).tag  # there is one inside `init`, `tabulate` or another capture
        hook = _Capture(frozenset(seen) if tag is None else tag.run, seen)

        def call(model: Node) -> Any:
            hooks = (*current_scope().hooks, hook)
            return within(lambda: method(model, *args, **kwargs), hooks=hooks)

        output = call(model) if tag is not None else _with_tags(start, hook.tag, call)
        for path, value in hook.values:
            seen[path].append(value)
        found = output, dict(zip(paths, seen.values(), strict=True))
        return found if tag is not None else _without_tags(found)

    def captured(*args: Any, **kwargs: Any) -> Any:
        if current_scope().call is None and is_meta(model, args, kwargs):
            return on_shapes(run, model, args, kwargs)
        return run(model, args, kwargs)

    return captured


class _Capture(Collector):
    def __init__(self, tag: object, paths: Collection[str]) -> None:
        super().__init__(tag)
        self._paths = paths

    def exit(self, call: Call, output: Any) -> Any:
        if not self.sees(call) or call.path not in self._paths:
            return output
        if not self.can_collect():
            raise RuntimeError(
                f"Cannot capture {describe(call.module)}: it is called inside a transform (vmap, "
                "scan, cond, jit, checkpoint) that values cannot leave. Capture a module outside "
                "that transform, or use `tm.nn.Scan` or `tm.nn.Remat`, which pass values out."
            )
        self.values.append((call.path, output))
        return output


def _with_tags(start: Site, tag: object, f: Callable[[Node], Any]) -> Any:
    if open_run_of(start.value) is None:
        return f(tagged(start.value, tag, start.path))
    try:  # `apply` knows its private copy by identity, and must get the updates
        tag_in_place(start, tag)
        return f(start.value)
    finally:
        tag_in_place(start, None)


def _without_tags(found: tuple[Any, dict[str, list[Any]]]) -> tuple[Any, dict[str, list[Any]]]:
    def plain(value: Any) -> Any:
        return tagged(value, None) if holds_modules(value) else value

    return plain(found[0]), {path: list(map(plain, each)) for path, each in found[1].items()}
