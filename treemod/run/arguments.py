"""The method and arguments of a call, and how they pass through a JAX transform."""

import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from treemod.core.storage import Node, fields_of
from treemod.core.wording import brief, nearest
from treemod.placement.meta import split_arrays
from treemod.run.mutation import MutableParts
from treemod.tracebacks import entry_point

# A method's name, or a function of the module and the arguments.
Method = str | Callable[..., Any]

_WRONG_ARGUMENTS = re.compile(r"\(\) (got|missing|takes) .*argument")  # in Python's own words
_UNPACKED = (
    "A dict of inputs becomes keyword arguments, and a tuple becomes several arguments. To pass "
    "either as one argument, write `tm.Inputs(batch)`."
)


@jax.tree_util.register_pytree_node_class
class Inputs:
    """Positional and keyword arguments together, for `init` and `tabulate`.

    Examples:
        A bare dict would be taken for keyword arguments. Here it is the first argument.

        >>> class Tower(tm.Module):
        ...     head: tm.Module
        ...     def __call__(self, batch, *, key):
        ...         return self.head(batch[key])
        >>> inputs = tm.Inputs({"image": np.ones(4)}, key="image")
        >>> Tower(tm.nn.Linear(3)).init(0, inputs).head.kernel.shape
        (4, 3)
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        return (self.args, tuple(self.kwargs.values())), tuple(self.kwargs)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], parts: tuple[Any, ...]) -> "Inputs":
        return cls(*parts[0], **dict(zip(names, parts[1], strict=True)))

    def __repr__(self) -> str:
        return f"Inputs({arguments_text(self.args, self.kwargs)})"


def as_inputs(inputs: Any) -> Inputs:
    """A plain tuple is `*args`, a dict is `**kwargs`, and anything else is one argument."""
    if isinstance(inputs, Inputs):
        return inputs
    if type(inputs) is tuple:
        return Inputs(*inputs)
    if not isinstance(inputs, dict):
        return Inputs(inputs)
    if not all(isinstance(name, str) for name in inputs):
        raise TypeError(
            "A dict of inputs stands for keyword arguments, so its keys must be strings. To pass "
            "the dict as one argument, write `tm.Inputs(batch)`."
        )
    return Inputs(**inputs)


def note_unpacking(error: Exception, inputs: Inputs) -> None:
    """If a function refused its arguments, say how a dict or a tuple of inputs became several."""
    *_, (caller, _) = traceback.walk_tb(error.__traceback__)
    is_our_call = str(caller.f_globals.get("__name__")).startswith("treemod.")
    is_refused = is_our_call and type(error) is TypeError and _WRONG_ARGUMENTS.search(str(error))
    is_several = inputs.kwargs or len(inputs.args) > 1
    if is_refused and is_several and _UNPACKED not in getattr(error, "__notes__", ()):
        error.add_note(_UNPACKED)


def arguments_text(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    return ", ".join([*map(brief, args), *(f"{k}={brief(v)}" for k, v in kwargs.items())])


def resolve_method(module: Node, method: Any) -> Callable[..., Any]:
    """A `call_method` as a function `f(module, *args, **kwargs)`, which may be given a copy."""
    cls = type(module)
    if isinstance(getattr(method, "__self__", None), Node) or isinstance(method, Node):
        raise TypeError(
            "`call_method` is bound to one module, so the copy that is run would never be used. "
            "Give a method's name, or a function such as `lambda model, x: model.encoder(x)`."
        )
    if callable(method):
        return method
    if not isinstance(method, str):
        fix = " To give several inputs, put them in a tuple: `model.init(key, (x, y))`."
        raise TypeError(
            f"`call_method` is a method's name or a function of the module, not {brief(method)}."
            + (fix if split_arrays(method)[0] else "")
        )
    if method == "__call__" and not callable(module):
        raise TypeError(
            f"{cls.__name__} is not callable, so it takes no inputs. Define `__call__`, or name "
            "another method with `call_method=`."
        )
    if not hasattr(module, method):
        public = [name for name in dir(module) if not name.startswith("_")]
        own = [name for name in public if callable(_peek(module, name))]
        raise AttributeError(
            f"{cls.__name__} has no method {method!r} for `call_method`.{nearest(method, own)}"
        )
    if not callable(getattr(module, method)):
        raise TypeError(
            f"`call_method` is {method!r}, but {cls.__name__}.{method} is not callable."
        )
    return lambda module, /, *args, **kwargs: getattr(module, method)(*args, **kwargs)


def _peek(module: Node, name: str) -> Any:
    """An attribute, without running it if it is a property."""
    return fields_of(module).get(name, getattr(type(module), name, None))


class OnArrays:
    """`f` as a function from the arrays of its arguments to those of its result.

    A JAX transform takes only arrays, so the other arguments are closed over. `f` gets copies of
    any lists and dicts, and `result` repeats on the originals what it changed in those.
    """

    def __init__(
        self, f: Callable[..., Any], rebuild_args: Callable[[Iterable[Any]], Any], name: str = "f"
    ) -> None:
        self._f, self._rebuild_args = f, rebuild_args
        self.__name__ = self.__qualname__ = name  # which transforms expect of a function

    def __call__(self, *arrays: Any) -> list[Any]:
        args = self._rebuild_args(arrays)
        watched = MutableParts(args)
        output = self._f(*args)
        changed = {n: watched.branches[n] for n in watched.changed()}
        outputs, self._rebuild_result = split_arrays((output, changed))
        return outputs

    def result(self, outputs: Iterable[Any], args: tuple[Any, ...]) -> Any:
        """What `f(*args)` gives, from what this function gave under the transform."""
        output, changed = self._rebuild_result(outputs)
        if changed:
            originals = MutableParts(args)
            for position, branch in changed.items():
                originals.copy_from(position, branch)
        return output


def on_arrays(transform: Callable[..., Any], f: Callable[..., Any], *args: Any) -> Any:
    """`transform(f, *args)`, with only the arrays of the arguments and result shown to it."""
    arrays, rebuild_args = split_arrays(args)
    flat = OnArrays(f, rebuild_args)
    return flat.result(transform(flat, *arrays), args)


@entry_point
def on_shapes(f: Callable[..., Any], *args: Any) -> Any:
    """The shapes that `f(*args)` gives, without computing anything."""
    return on_arrays(jax.eval_shape, f, *args)


def check_unchanged(shared: MutableParts, who: str) -> None:
    """Refuse a change to arguments that all the steps, copies or examples of a transform get."""
    if shared.changed():
        shared.undo()
        raise ValueError(
            f"{who} changed a list or dict among its arguments, but it is traced once for all its "
            "calls. Return the value as part of the output, or take each call's with `tm.capture`."
        )
