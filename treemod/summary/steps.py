"""The steps by which a summary's table is tightened until it fits."""

import enum

DEFAULT_WIDTH = 100


class Step(enum.IntEnum):
    """Each step keeps those before it. Columns are left out only when rewording is not enough."""

    FULL = enum.auto()
    NO_BOX = enum.auto()  # also shapes without spaces, and leaves of one shape on one line
    SHORT_DTYPES = enum.auto()
    USUAL_DTYPE_ONCE = enum.auto()
    TREE = enum.auto()
    ONE_CALL_COLUMN = enum.auto()
    ROUNDED_FLOPS = enum.auto()
    ONE_STATE_COLUMN = enum.auto()  # for all the kinds that are not parameters
    WRAP_LONG_LINES = enum.auto()
    NO_OUTPUT_BYTES = enum.auto()
    NO_STATE_COLUMN = enum.auto()
    ONE_STATS_COLUMN = enum.auto()
    WRAP_ALL_LINES = enum.auto()
    MODULE_UNDER_PATH = enum.auto()
    NARROW_TREE = enum.auto()
