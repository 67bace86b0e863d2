"""Rewrite text for an output that is not UTF-8. Rich says whether it is."""

from rich.console import Console, ConsoleOptions

from treemod.summary.cells import ABOUT, ARROW, BLOCK, PLUS_MINUS
from treemod.summary.rows import TIMES

_IN_ASCII = str.maketrans({TIMES: "x", ARROW: "->", PLUS_MINUS: "+/-", ABOUT: "~", BLOCK: "#"})


def stdout_options() -> ConsoleOptions:
    return Console().options


def encodable(text: str, options: ConsoleOptions) -> str:
    """Our symbols in ASCII, and an escape for any character of a name that cannot be written."""
    if not options.ascii_only:
        return text
    encoded = text.translate(_IN_ASCII).encode(options.encoding, "backslashreplace")
    return encoded.decode(options.encoding)
