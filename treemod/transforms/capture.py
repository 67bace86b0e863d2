"""`capture`: the outputs of modules inside a model."""

from __future__ import annotations

import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from treemod.core.paths import Role, Site, join, relative, walk
from treemod.core.spec import Flags, Tag
from treemod.core.storage import Node, flags_of, holds_modules, map_flags
from treemod.core.wording import brief, listing, printable
from treemod.edit.leaves import clone_with_flags
from treemod.edit.selectors import Selector, any_of, check_globs, named_by_each, unmatched_globs
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs, Method, resolve_method
from treemod.run.call import has_forward
from treemod.run.scope import Call, Hook, current_scope, describe, path_of, within
from treemod.tracebacks import entry_point
from treemod.transforms.through import Collector, Effects, InnerCall, bound, call_through, unbound

_WIDTH = 100  # of a printed capture
_PATH_WIDTH = 60  # the most that a path takes of a line that is too long


@entry_point
def capture(
    model: Any, selector: Selector, *, inputs: bool = False, call_method: Method = "__call__"
) -> Callable[..., tuple[Any, dict[str, list[Any]]]]:
    """A function that calls `model`, and also returns what the selected modules returned.

    `output, seen = tm.capture(model, "blocks.*")(x)` gives, for each selected path, a list with one
    output for each call. The paths are in the order of their first calls. It works under `jit` and
    `grad`, and through treemod's own transforms and wrappers. `seen` is an ordered dict, which
    prints as paths and shapes.

    The call is a plain one, so a model that updates state must be in `eval()` mode, or be captured
    inside `apply`: in a parent's `__call__`, or in a function given as its `call_method`.

    Inside treemod's transforms and wrappers there is an entry for each step, example or copy, in
    call order even under `tm.scan(reverse=True)`. Hundreds of entries take seconds to compile. A
    selector that matches no module is an error, and a module that is never called has an empty
    list. It nests with `tm.intervene`: `tm.capture(tm.intervene(model, changes), "head")`.

    Args:
        model: The module to call, or a method of one.
        selector: A module class or a glob. Paths start at `model`. For the calls of a
            `tm.forward` method, end a glob with its name: `"embed.attend"`.
        inputs: Give `(tm.Inputs, output)` for each call.
        call_method: A method's name, or a function of the module and the arguments.

    Raises:
        RuntimeError: From the call, if a selected module runs inside another JAX transform.

    Examples:
        >>> x = np.ones(4, "float32")
        >>> model = tm.nn.Sequential(tm.nn.Linear(3), tm.nn.Linear(2), device="meta").init(0, x)
        >>> output, seen = tm.capture(model, tm.nn.Linear)(x)
        >>> seen
        0: float32[3]
        1: float32[2]
        >>> tm.capture(model, "1", inputs=True)(x)[1]["1"][0][0]
        Inputs(float32[3])

        To capture in training, do it inside `apply`.

        >>> model = tm.nn.Sequential(drop=tm.nn.Dropout(0.5), device="meta").init(0)
        >>> (_, seen), model = model.apply(x, call_method=lambda m, x: tm.capture(m, "drop")(x))
        >>> list(seen)
        ['drop']
    """
    model, method = unbound("capture", model, call_method)
    (names,) = selected_calls("capture", model, [selector])

    def run(model: Node, given: Inputs) -> Any:
        # Equal selections have equal marks, so a `jit` inside the model is traced only once.
        watch = Watch(model, names, mark=frozenset(names))
        hook = _Capture(watch, inputs)

        def with_seen(output: Any) -> tuple[Any, dict[str, list[Any]]]:
            seen = Captured((name, []) for name in (*hook.started, *names))
            for name, value in hook.values:
                seen[name].append(value)
            return output, seen

        return watch.call(method, given, hook, with_seen)

    return bound(model, run)


@jax.tree_util.register_pytree_with_keys_class
class Captured(OrderedDict[str, list[Any]]):
    """The entries of each path. It prints as shapes, and JAX does not sort it as it does a dict."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(path), each) for path, each in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, paths: tuple[str, ...], entries: Iterable[Any]) -> Captured:
        return cls(zip(paths, entries, strict=True))

    def __repr__(self) -> str:
        lines = (_line(printable(str(path)), _entries_text(each)) for path, each in self.items())
        return "\n".join(lines) or "{}"


def _line(path: str, text: str) -> str:
    """A path and its text. If that is too long, cut the path's middle and the text's end."""
    room = max(_WIDTH - len(text) - len(": "), _PATH_WIDTH)
    if len(path) > room:
        half = (room - len("...")) // 2
        path = f"{path[:half]}...{path[-half:]}"
    line = f"{path or '*'}: {text}"
    return line if len(line) <= _WIDTH else line[: _WIDTH - len("...")] + "..."


def _entries_text(entries: Any) -> str:
    if not isinstance(entries, list):  # the user has put something else there
        return _shapes_text(entries)
    runs = [(text, len(list(run))) for text, run in itertools.groupby(map(_shapes_text, entries))]
    return ", ".join(text if n == 1 else f"{n:,} x {text}" for text, n in runs) or "not called"


def _shapes_text(value: Any) -> str:
    """`brief`, but with the shapes in `Inputs`, and in any other pytree that it would only name."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_shapes_text, value))})"
    text = repr(value) if isinstance(value, Inputs) else brief(value)
    if text == type(value).__name__ and not isinstance(value, Node):
        text += f"({listing(map(brief, jax.tree.leaves(value)))})"
    return printable(text)


def selected_calls(caller: str, model: Node, selectors: Sequence[Selector]) -> list[list[str]]:
    """For each selector, the names of the calls that it chooses, in definition order.

    A module's path names its `__call__`. A glob that matches no path may name another method.
    """
    sites = walk(model)
    modules = [site for site in sites if site.role is Role.MODULE]
    parts = [list(each) if isinstance(each, tuple | list) else [each] for each in selectors]
    globs: Selector = [part for each in parts for part in each if isinstance(part, str)]
    methods = _method_calls(caller, unmatched_globs(globs, sites), modules)
    names: list[list[str]] = [[] for _ in selectors]
    of_modules: dict[int, Selector] = {}  # what is left of each selector, by its position
    for position, each in enumerate(parts):
        rest = []
        for part in each:
            if isinstance(part, str) and part in methods:
                names[position] += methods[part]
            else:
                rest.append(part)
        if rest or not each:
            of_modules[position] = any_of(rest)
    check_globs(chosen := list(of_modules.values()), sites)
    for position, named in zip(of_modules, named_by_each(chosen, modules), strict=True):
        names[position][:0] = [site.path for site in named]
    if [] in names:
        raise ValueError(
            f"{brief(selectors[names.index([])])} selects no module in {type(model).__name__}. "
            f"`{caller}` takes a module class, or a glob that matches modules."
        )
    return names


def _method_calls(caller: str, globs: list[str], modules: list[Site]) -> dict[str, list[str]]:
    """The names of the calls, for each of these globs that ends with a `tm.forward` method."""
    calls: dict[str, list[str]] = {}
    owners = named_by_each([glob.rpartition(".")[0] for glob in globs], modules)
    for glob, named in zip(globs, owners, strict=True):
        method = glob.rpartition(".")[2]
        having = [site for site in named if method != "__call__" and hasattr(site.value, method)]
        if found := [site for site in having if has_forward(site.value, method)]:
            calls[glob] = [join(site.path, method) for site in found]
        elif having and inspect.ismethod(getattr(having[0].value, method)):
            raise ValueError(
                f"`{caller}` cannot see the calls of {glob!r}. Decorate "
                f"`{type(having[0].value).__name__}.{method}` with `@tm.forward`."
            )
    return calls


class Watch:
    """One call of a model, in which a hook looks out for the calls with these names.

    `capture` and `intervene` both use it. It runs a tagged copy, in which the watched modules have
    `mark` in their tags. That changes their treedefs, so a `jit` inside the model cannot reuse a
    trace that was made without the hook.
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

        def marked(step: InnerCall, model: Node, key: jax.Array | None) -> tuple[Any, Effects]:
            return step(self._marked(model), key, inputs)

        output = call_through(marked, self.model, with_hook, new_trace=False)
        return map_flags(self._unmarked, output) if holds_modules(output) else output

    def _marked(self, model: Node) -> Node:
        owners = self.names | {name.rpartition(".")[0] for name in self.names}

        def marked(flags: Flags, path: str) -> Flags:
            tag = flags.tag or Tag(self.tag, join(self.root, path))
            if path in owners:
                tag = tag._replace(marks=(*tag.marks, self.mark))
            return flags._replace(tag=tag)

        return clone_with_flags(model, marked)

    def _unmarked(self, flags: Flags) -> Flags:
        tag = flags.tag
        if tag is None or (self.outer is None and tag.run == self.tag):
            return flags._replace(tag=None)
        marks = tuple(mark for mark in tag.marks if mark != self.mark)
        return flags._replace(tag=tag._replace(marks=marks))


class _Capture(Collector):
    def __init__(self, watch: Watch, with_inputs: bool) -> None:
        super().__init__()
        self.watch, self.with_inputs = watch, with_inputs
        self.started: dict[str, None] = {}

    def enter(self, call: Call) -> None:
        if (name := self.watch.name_of(call)) is not None:
            self.started[name] = None
            if self.with_inputs:  # with copies of lists and dicts, which the call may change
                arrays, rebuild = split_arrays(Inputs(*call.args, **call.kwargs))
                call.notes[self] = rebuild(arrays)

    def exit(self, call: Call, output: Any) -> Any:
        if (name := self.watch.name_of(call)) is None:
            return output
        if not self.can_collect():
            raise RuntimeError(
                f"Cannot capture {describe(call.module)}: it is called inside a transform (vmap, "
                "scan, cond, jit, checkpoint) that values cannot leave. Capture a module outside "
                "that transform, or use `tm.vmap`, `tm.scan` or `tm.through`, which pass them out."
            )
        value = (call.notes[self], output) if self.with_inputs else output
        self.values.append((name, value))
        return output
