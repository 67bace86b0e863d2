"""Keep old pickles opening, though the files and classes that they name have moved.

A pickle finds a class or a function by importing its file and looking up its name. This is the
only file that knows what those were called in earlier releases.
"""

import importlib
import importlib.abc
import importlib.machinery
import pkgutil
import sys
from types import ModuleType
from typing import Any

# Each old file that defined something that users store, and the file that defines it now.
_MOVED = {
    "checkpoint.pytorch": "tools.pytorch",
    "checkpoint.pytorch.reading": "tools.pytorch.reading",
    "checkpoint.pytorch.writing": "tools.pytorch.writing",
    "checks.constructors": "define.classes",
    "comparing.compare": "tools.comparing.compare",
    "comparing.comparison": "tools.comparing.comparison",
    "comparing.rows": "tools.comparing.rows",
    "core.constructors": "define.classes",
    "core.diff": "edit.diff",
    "core.initializer": "core.kinds",
    "core.recipe": "core.kinds",
    "core.selectors": "edit.selectors",
    "gradients": "transforms.grad",
    "loss_scale": "train.loss_scale",
    "nn.foreign.storing": "nn.foreign.adapter",
    "nn.mlp": "nn.linear",
    "nn.weighted": "nn.layer",
    "nn.wrappers": "nn",
    "optimizer": "train.optimizer",
    "placement.portable": "pickling",
    "placement.safe_to": "placement.moving",
    "run.axes": "transforms.vmap",
    "run.capture": "transforms.capture",
    "run.distributions": "init.sampling",
    "run.inputs": "run.arguments",
    "run.intervene": "transforms.intervene",
    "run.scan": "transforms.scan",
    "run.through": "transforms.through",
    "run.transforms": "transforms.through",
    "run.vmap": "transforms.vmap",
    "run.watching": "transforms.capture",
    "train.gradients": "transforms.grad",
    "train.metrics": "metrics",
    "train.planning.advice": "tools.planning.advice",
    "train.planning.batch": "tools.planning.request",
    "train.planning.compiling": "tools.planning.step",
    "train.planning.estimate": "tools.planning.estimate",
    "train.planning.origins": "tools.planning.graph",
    "train.planning.plan": "tools.planning.plan",
    "train.planning.request": "tools.planning.request",
    "train.planning.rows": "tools.planning.estimate",
    "train.planning.step": "tools.planning.step",
}

# What has another name now, or has left the rest of its file.
_RENAMED = {
    "comparing.rows:Row": "tools.comparing.rows:ComparisonRow",
    "run.distributions:Constant": "init.sampling:Filled",
    "run.through:_Function": "transforms.through:_ChildFunction",
    "run.transforms:Step": "transforms.through:InnerCall",
    "summary.rows:Call": "summary.rows:RowCall",
    "train.planning.origins:Phase": "tools.planning.graph:Pass",
    "train.planning.request:Request": "tools.planning.request:PlanRequest",
    "train.planning.rows:Row": "tools.planning.estimate:PlanRow",
    "train.planning.step:Step": "tools.planning.step:PlannedStep",
    "optimizer:_Transformation": "train.transformation:Transformation",
}

# The other old files, by folder. They open empty. cloudpickle imports a file for any function that
# mentions the parts of its name, as one that uses `tm.nn` and `self.masks` does.
_GONE = {
    "checkpoint": """atomic contents folders leaves other_formats placing progress reading renaming
        report tensors""",
    "checkpoint.pytorch": "attention entry layers layouts parametrized places recurrent values",
    "checks": "classes foreign_modules hidden_modules values",
    "comparing": "calls findings gaps matching ours pairing pytorch",
    "core": """classes edits freezing globs hiding on_use pickling sealing surgery vocabulary
        wrappers""",
    "edit": "aliases freezing globs",
    "init": "evaluate options programs records stacks",
    "nn": "attending compiling cudnn precision resharding slots windows",
    "placement": "clashes constraints holding pickling",
    "run": """access binding construction copies crossing equations frames hooks init jaxprs
        lazy ledger listening loops outcome recipes sampling seeding stacking state tags
        threefry totals tracing""",
    "summary": """amounts arguments caption encoding fitting folding forward markdown markup places
        steps""",
    "train": "dataflow state",
    "train.planning": """answer flatten fusion graph html layers rewriting schedule
        search shapes sizes splits timeline""",
}


class _OldFiles(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Python asks this for a file of treemod after it has failed to find it on disk."""

    def find_spec(self, fullname: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, old = fullname.partition(".")
        folder, _dot, file = old.rpartition(".")
        is_old = old in _MOVED or old in _GONE or file in _GONE.get(folder, "").split()
        if package != "treemod" or not is_old:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=old in _GONE)

    def exec_module(self, module: ModuleType) -> None:
        _add_old_names(module)


def _add_old_names(module: ModuleType) -> None:
    file = module.__name__.removeprefix("treemod.")

    def look_up(name: str) -> object:
        if new := _RENAMED.get(f"{file}:{name}"):
            return pkgutil.resolve_name(f"treemod.{new}")
        if file in _MOVED and not name.startswith("__"):
            return pkgutil.resolve_name(f"treemod.{_MOVED[file]}:{name}")
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = look_up


sys.meta_path.append(_OldFiles())
for _file in {old.partition(":")[0] for old in _RENAMED} - _MOVED.keys():  # these still exist
    _add_old_names(importlib.import_module(f"treemod.{_file}"))
