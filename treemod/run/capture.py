"""`capture`: the outputs of modules inside a model."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from treemod.core.storage import Node
from treemod.edit.selectors import Selector
from treemod.placement.meta import split_arrays
from treemod.run.binding import bound, unbound
from treemod.run.hooks import Collector
from treemod.run.inputs import Inputs, Method
from treemod.run.scope import Call, describe
from treemod.run.watching import Watch, selected_calls


def capture(
    model: Any, selector: Selector, *, inputs: bool = False, call_method: Method = "__call__"
) -> Callable[..., tuple[Any, dict[str, list[Any]]]]:
    """A function that calls `model`, and also returns what the selected modules returned.

    `output, seen = tm.capture(model, "blocks.*")(x)` gives, for each selected path, a list with one
    output for each call. The paths are in the order of their first calls. It works under `jit` and
    `grad`, and through treemod's own transforms and wrappers.

    The call is a plain one, so a model that updates state must be in `eval()` mode, or be captured
    inside `apply`: in a parent's `__call__`, or in a function given as its `call_method`.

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
        >>> {path: [each.shape for each in outputs] for path, outputs in seen.items()}
        {'0': [(3,)], '1': [(2,)]}
        >>> tm.capture(model, "1", inputs=True)(x)[1]["1"][0][0]
        Inputs(float32[3])
    """
    model, method = unbound("capture", model, call_method)
    names = selected_calls("capture", model, selector)

    def run(model: Node, given: Inputs) -> Any:
        # Equal selections have equal marks, so a `jit` inside the model is traced only once.
        watch = Watch(model, names, mark=frozenset(names))
        hook = _Capture(watch, inputs)

        def with_seen(output: Any) -> tuple[Any, dict[str, list[Any]]]:
            # JAX would sort a plain dict.
            seen = OrderedDict((name, []) for name in (*hook.started, *names))
            for name, value in hook.values:
                seen[name].append(value)
            return output, seen

        return watch.call(method, given, hook, with_seen)

    return bound(model, run)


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
