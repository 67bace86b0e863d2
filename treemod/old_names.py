"""The files of earlier releases, under their old names, because pickles name them."""

import sys

from treemod import nn
from treemod.checks import constructors
from treemod.core import initializer
from treemod.edit import diff, selectors
from treemod.train import gradients, loss_scale, optimizer

_MOVED = {
    "treemod.core.constructors": constructors,
    "treemod.core.diff": diff,
    "treemod.core.recipe": initializer,
    "treemod.core.selectors": selectors,
    "treemod.gradients": gradients,
    "treemod.loss_scale": loss_scale,
    "treemod.nn.wrappers": nn,
    "treemod.optimizer": optimizer,
}

for _name, _module in _MOVED.items():
    _package, _, _file = _name.rpartition(".")
    sys.modules[_name] = _module
    setattr(sys.modules[_package], _file, _module)
