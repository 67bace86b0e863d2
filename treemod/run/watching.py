"""Call a model with a hook on some of its calls: what `capture` and `intervene` share."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax

from treemod.core.paths import Role, Site, join, module_sites, relative, walk
from treemod.core.spec import Flags, Tag
from treemod.core.storage import Node, flags_of, holds_modules, map_flags, set_flags
from treemod.core.wording import brief
from treemod.edit.leaves import clone
from treemod.edit.selectors import Match, Selector, any_of, check_globs, matcher, unmatched_glob
from treemod.run.call import has_forward
from treemod.run.inputs import Inputs, Method, resolve_method
from treemod.run.scope import Call, Hook, current_scope, path_of, within
from treemod.run.transforms import Effects, Step, call_through


def selected_calls(caller: str, model: Node, selector: Selector) -> list[str]:
    """The names of the calls that a selector chooses, in definition order.

    A module's path names its `__call__`. A glob that matches no path may name another method.
    """
    sites, names = walk(model), []
    modules = [site for site in sites if site.role is Role.MODULE]
    parts = list(selector) if isinstance(selector, tuple | list) else [selector]
    for glob in [part for part in parts if isinstance(part, str)]:
        start, _, method = glob.rpartition(".")
        if method == "__call__" or not unmatched_glob(glob, sites):
            continue
        having = [site for site in _named(start, modules) if hasattr(site.value, method)]
        found = [site for site in having if has_forward(site.value, method)]
        if having and not found and inspect.ismethod(getattr(having[0].value, method)):
            raise ValueError(
                f"`{caller}` cannot see the calls of {glob!r}. Decorate "
                f"`{type(having[0].value).__name__}.{method}` with `@tm.forward`."
            )
        if found:
            names += [join(site.path, method) for site in found]
            parts.remove(glob)
    if parts or not names:
        check_globs(chosen := any_of(parts), sites)
        names = [site.path for site in _named(chosen, modules)] + names
    if not names:
        raise ValueError(
            f"{brief(selector)} selects no module in {type(model).__name__}. `{caller}` takes a "
            "module class, or a glob that matches modules."
        )
    return names


def _named(selector: Selector, modules: list[Site]) -> list[Site]:
    answer = matcher(selector)
    return [site for site in modules if answer(site) is Match.NAMED]


class Watch:
    """One call of a model, in which a hook looks out for the calls with these names.

    It runs a tagged copy, and the watched modules have `mark` in their tags. So a `jit` inside the
    model that calls one is traced for each mark, and cannot skip the hook.
    """

    def __init__(self, model: Node, names: Iterable[str], mark: Hashable) -> None:
        self.model, self.root = model, path_of(model)
        self.names, self.mark = frozenset(names), mark
        self.outer = flags_of(model).tag  # inside `init`, `tabulate` or another watch
        self.tag = mark if self.outer is None else self.outer.run

    def path_of(self, call: Call) -> str:
        return relative(call.path, self.root)

    def name_of(self, call: Call) -> str | None:
        """The name by which a call was selected, if it was."""
        tag, path = flags_of(call.module).tag, self.path_of(call)
        if tag is None or tag.run != self.tag or join(self.root, path) != call.path:
            return None
        if (method := join(path, call.name)) in self.names:
            return method
        is_main = call.name == "__call__" or not callable(call.module)
        return path if is_main and path in self.names else None

    def call(
        self,
        method: Method,
        inputs: Inputs,
        hook: Hook,
        finish: Callable[[Any], Any] = lambda output: output,
    ) -> Any:
        """Call the model with the hook, and give `finish` of its output."""
        function = resolve_method(self.model, method)

        def with_hook(model: Node, /, *args: Any, **kwargs: Any) -> Any:
            hooks = (*current_scope().hooks, hook)
            return finish(within(lambda: function(model, *args, **kwargs), hooks=hooks))

        def marked(step: Step, model: Node, key: jax.Array | None) -> tuple[Any, Effects]:
            return step(self._marked(model), key, inputs)

        output = call_through(marked, self.model, with_hook, new_trace=False)
        return map_flags(self._unmarked, output) if holds_modules(output) else output

    def _marked(self, model: Node) -> Node:
        model = clone(model)
        owners = self.names | {name.rpartition(".")[0] for name in self.names}
        for site in module_sites(Site("", model)):
            flags = flags_of(site.value)
            tag = flags.tag or Tag(self.tag, join(self.root, site.path))
            if site.path in owners:
                tag = tag._replace(marks=(*tag.marks, self.mark))
            set_flags(site.value, flags._replace(tag=tag))
        return model

    def _unmarked(self, flags: Flags) -> Flags:
        tag = flags.tag
        if tag is None or (self.outer is None and tag.run == self.tag):
            return flags._replace(tag=None)
        marks = tuple(mark for mark in tag.marks if mark != self.mark)
        return flags._replace(tag=tag._replace(marks=marks))
