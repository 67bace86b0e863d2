"""A progress bar for long loads, where someone is there to see it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from time import monotonic

_QUIET = 1.0  # seconds before the bar first shows
_REDRAW = 0.1
_WIDTH = 24


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes read.

    The bar is one line, redrawn after a carriage return. A notebook understands that as a terminal
    does, whereas Rich's bar would need ipywidgets there.
    """
    stream = sys.stderr
    in_notebook = type(stream).__module__.startswith("ipykernel")
    watched = total > 0 and (in_notebook or getattr(stream, "isatty", bool)())
    done, due, shown = 0, monotonic() + _QUIET, False

    def draw(end: str) -> None:
        bar = ("#" * (_WIDTH * done // total)).ljust(_WIDTH, "-")
        line = f"Loading [{bar}] {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
        print(f"\r{line}", end=end, file=stream, flush=True)

    def advance(count: int) -> None:
        nonlocal done, due, shown
        done += count
        if watched and monotonic() >= due:
            due, shown = monotonic() + _REDRAW, True
            draw("")

    try:
        yield advance
    finally:
        if shown:
            draw("\n")
