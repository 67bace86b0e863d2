"""treemod: models for JAX as immutable pytrees."""

import typing

from treemod import initializers, nn, old_names  # noqa: F401
from treemod.core import MISSING, Hashable, MutabilityError, Nothing, field
from treemod.core.kinds import (
    BatchStat,
    Buffer,
    Cache,
    Constant,
    Initializer,
    Log,
    LossLog,
    MetricLog,
    MetricState,
    ModelState,
    OptState,
    Parameter,
    Rng,
    State,
    TreePart,
    node,
    static,
)
from treemod.edit.diff import diff
from treemod.edit.selectors import FieldInfo, all_of, not_
from treemod.key_seq import KeySeq
from treemod.module import Module
from treemod.on_use import load_on_use
from treemod.placement.autocast import autocast, cast_operands
from treemod.placement.moving import safe_to
from treemod.run.arguments import Inputs
from treemod.run.call import forward
from treemod.run.keys import next_key, rng_key
from treemod.summary.summary import Summary
from treemod.train.loss_scale import LossScale
from treemod.train.optimizer import Optimizer
from treemod.transforms.capture import capture
from treemod.transforms.grad import grad, value_and_grad
from treemod.transforms.scan import scan
from treemod.transforms.through import through
from treemod.transforms.vmap import vmap

if typing.TYPE_CHECKING:
    from treemod import metrics
    from treemod.checkpoint.loading import load
    from treemod.checkpoint.saving import metadata, save
    from treemod.tools.comparing.compare import compare
    from treemod.tools.generating.generate import generate, stream
    from treemod.tools.planning.plan import Plan, plan
    from treemod.tools.profiling.profile import profile
    from treemod.tools.pytorch import from_torch, to_torch
    from treemod.tools.wiring.flow import flow
    from treemod.train.averaging import moving_average
    from treemod.transforms.intervene import intervene

__version__ = "0.2.0"

__all__ = [
    "MISSING",
    "BatchStat",
    "Buffer",
    "Cache",
    "Constant",
    "FieldInfo",
    "Hashable",
    "Initializer",
    "Inputs",
    "KeySeq",
    "Log",
    "LossLog",
    "LossScale",
    "MetricLog",
    "MetricState",
    "ModelState",
    "Module",
    "MutabilityError",
    "Nothing",
    "OptState",
    "Optimizer",
    "Parameter",
    "Plan",
    "Rng",
    "State",
    "Summary",
    "TreePart",
    "all_of",
    "autocast",
    "capture",
    "cast_operands",
    "compare",
    "diff",
    "field",
    "flow",
    "forward",
    "from_torch",
    "generate",
    "grad",
    "initializers",
    "intervene",
    "load",
    "metadata",
    "metrics",
    "moving_average",
    "next_key",
    "nn",
    "node",
    "not_",
    "plan",
    "profile",
    "rng_key",
    "safe_to",
    "save",
    "scan",
    "static",
    "stream",
    "through",
    "to_torch",
    "value_and_grad",
    "vmap",
]

_ON_USE = {
    "Plan": "tools.planning.plan",
    "compare": "tools.comparing.compare",
    "flow": "tools.wiring.flow",
    "from_torch": "tools.pytorch",
    "generate": "tools.generating.generate",
    "intervene": "transforms.intervene",
    "load": "checkpoint.loading",
    "metadata": "checkpoint.saving",
    "metrics": "metrics",
    "moving_average": "train.averaging",
    "plan": "tools.planning.plan",
    "profile": "tools.profiling.profile",
    "save": "checkpoint.saving",
    "stream": "tools.generating.generate",
    "to_torch": "tools.pytorch",
}
load_on_use(globals(), _ON_USE)
