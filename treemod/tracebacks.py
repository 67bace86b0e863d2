"""Keep treemod's own frames out of the tracebacks that users read, as JAX keeps out its own."""

import functools
import inspect
import re
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

_CALLED_BY_US = ("jax", "contextlib")  # plumbing too, unless the user's code called it

# Errors of JAX and of Python that any entry point may meet, by their own words, and what to add.
_FIXES = {
    re.compile(r"(Array|[Bb]uffer) has been deleted"): (
        "A step deletes the arguments that are donated to it, and any model that shares their "
        "arrays. Go on with what it returned, as in `model = step(model)`, or give it "
        "`model.copy()`."
    ),
    re.compile(r"^Module\.(init|tabulate)\(\) (takes|got an unexpected)"): (
        "If these are inputs of the model, give them as one argument: `(x, y)`, or with keywords "
        "`tm.Inputs(x, mask=mask)`."
    ),
}


def entry_point(f: F) -> F:
    """Decorate a function that users call, so that its exceptions go through `tidy`."""

    @functools.wraps(f)
    def entered(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except Exception as error:
            tidy(error)
            raise

    return cast(F, entered)


def entry_points(cls: C) -> C:
    """Make each public method of a class an `entry_point`. Users never call `rng_init`."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("_") and name != "rng_init":
            setattr(cls, name, entry_point(member))
    return cls


def tidy(error: BaseException) -> None:
    """Shorten the tracebacks of an error and of those that it holds, and add any known fix."""
    if type(error).__module__.partition(".")[0] in ("builtins", "jax", "jaxlib"):
        for words, fix in _FIXES.items():
            if words.search(str(error)) and fix not in getattr(error, "__notes__", ()):
                error.add_note(fix)
    if jax.config.values["jax_traceback_filtering"] == "off":
        return
    # JAX's remark on its own frames would come after the fix.
    notes = getattr(error, "__notes__", [])
    notes[:] = [note for note in notes if "JAX has removed its internal frames" not in note]
    seen: set[int] = set()
    waiting: list[BaseException | None] = [error]
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.with_traceback(_shortened(each.__traceback__, keep_ours=each is error))
            members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            waiting += each.__cause__, each.__context__, *members


def _shortened(entry: TracebackType | None, keep_ours: bool) -> TracebackType | None:
    """Keep the user's frames. If the error arose in our code, `keep_ours` keeps the last of it."""
    kept: list[TracebackType] = []
    last_of_ours = None
    while entry is not None:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package == "treemod":
            last_of_ours = entry
        elif last_of_ours is None or package not in _CALLED_BY_US:
            kept.append(entry)
            last_of_ours = None
        entry = entry.tb_next
    if keep_ours and last_of_ours is not None:
        kept.append(last_of_ours)
    short = None
    for entry in reversed(kept):
        short = TracebackType(short, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return short
