"""Read an amount of memory."""

import math
import numbers
import re

from treemod.core.wording import brief

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)


def parse_memory(memory: object) -> int:
    """A number of bytes, or text with a unit: a GB is 10**9 bytes, and a GiB is 2**30."""
    count = math.nan
    if isinstance(memory, numbers.Real) and not isinstance(memory, bool):
        count = float(memory)
    elif isinstance(memory, str) and (size := _SIZE.fullmatch(memory)):
        power = "kmgtp".index(size[2].lower()) + 1 if size[2] else 0
        count = float(size[1]) * (1024 if size[3] else 1000) ** power
    if not 1 <= count < math.inf:
        raise (ValueError if isinstance(memory, str | numbers.Real) else TypeError)(
            f"Cannot read `memory={brief(memory)}`. Give what one device has: a positive number of "
            "bytes, or text such as '80GB', '40 GiB' or '512 MB'."
        )
    return round(count)
