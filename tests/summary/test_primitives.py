"""Each primitive that treemod lists by name is one that a supported JAX has."""

import contextlib
import importlib
import sys

import jax
from jax.extend.core import Primitive

from treemod.core import jaxprs as equations
from treemod.summary import flops
from treemod.tools.planning import fusion, graph

LISTED = frozenset().union(
    equations.CONTAINERS,
    flops._PRODUCTS,
    flops._OPAQUE,
    flops._UNLISTED,
    fusion._VIEWS,
    fusion._CHEAP,
    fusion._DEAR,
    graph.PRODUCTS,
) - {graph.BARRIER, graph.READ_STEP, graph.REORDER, graph.WRITE_STEP}

OLDEST, NEWEST = (0, 10, 2), (0, 12, 2)
# A run sees one JAX, so these say what the other has, and a run with that one checks them.
ONLY_IN_OLDEST = {"call", "closed_call", "reduced_vary_cast_p", "vary_unreduced_cast_p"}
ONLY_IN_NEWEST = set(
    """acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 one_minus_square polynomial
    random_gamma_grad random_poisson raw_bits reduced_vary_cast relayout sinpi tanpi unreduced_pmax
    unreduced_pmin vary_unreduced_cast xla_metadata_value
    """.split()  # noqa: SIM905
)


def test_every_listed_primitive_exists():
    for name in ("checkify", "custom_partitioning", "scheduling_groups", "xla_metadata"):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(f"jax.experimental.{name}")
    modules = [module for name, module in sys.modules.items() if name.startswith("jax.")]
    members = [member for module in modules for member in vars(module).values()]
    known = {member.name for member in members if isinstance(member, Primitive)}
    elsewhere = {OLDEST: ONLY_IN_NEWEST, NEWEST: ONLY_IN_OLDEST}
    assert ONLY_IN_OLDEST.isdisjoint(ONLY_IN_NEWEST)
    assert LISTED - known <= elsewhere.get(jax.__version_info__, ONLY_IN_OLDEST | ONLY_IN_NEWEST)
