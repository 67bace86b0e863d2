"""What one `init` was asked to do."""

from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import jax.core

from treemod.run.keys import Seed
from treemod.run.sampling import Counts


class Options(NamedTuple):
    seed: Seed
    outer: jax.core.Trace  # the trace that `init` began in, where weights are made
    abstract: bool  # whether every new leaf is to be a shape
    init_copy: Callable[..., Any]  # `init` itself, for the copies in a stack
    counts: Counts
    sources: Mapping[str, Any] = {}  # the values of tied leaves, from an earlier try
    updated: Set[str] = frozenset()  # state that every call overwrites, so that none creates it
