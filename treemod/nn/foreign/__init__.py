"""`Foreign`: a module of another library, as a child. The other files load on first use."""

import importlib
import types
from typing import Any

import jax
from numpy.typing import DTypeLike

from treemod.core.kinds import BatchStat, Cache, Constant, LossLog, ModelState, Parameter, Rng
from treemod.core.storage import fields_of
from treemod.core.wording import brief
from treemod.define.hidden_modules import library_of
from treemod.module import Module
from treemod.placement.devices import DeviceLike
from treemod.run.call import passing_on


class Foreign(Module):
    """A Flax Linen, Flax NNX or Equinox module, or a transformed Haiku function, as a child.

    Call it, or any of its other methods, with the inputs alone: its variables, its random keys and
    an argument such as `train` or `is_training` are filled in. Frozen, it acts as in `eval()` mode.
    The object that it was given is never changed.

    Args:
        module: What to wrap. Linen and Haiku make their variables in `init`, from the inputs.
        variables: Those that you have already, as the library made them: Linen's dict of
            collections, Haiku's `params` or `(params, state)`, or an `eqx.nn.State`.

    Examples:
        >>> import flax.linen as linen
        >>> x = np.ones((8, 4), "float32")
        >>> norm = tm.nn.Foreign(linen.BatchNorm(momentum=0.5)).init(0, x)
        >>> list(norm.state_dict())
        ['params.bias', 'params.scale', 'stats.mean', 'stats.var', 'key']
        >>> y, norm = norm.apply(x)
        >>> norm.stats["mean"].tolist()
        [0.5, 0.5, 0.5, 0.5]
    """

    params: Any = Parameter.node(init=False)
    constants: Any = Constant.node(default=None, init=False)
    stats: Any = BatchStat.node(default=None, init=False)
    cache: Any = Cache.node(default=None, init=False)
    state: Any = ModelState.node(default=None, init=False)
    losses: Any = LossLog.node(default=None, init=False)
    streams: Any = Rng.node(default=None, init=False)
    key: jax.Array = Rng.node(init=False)

    def __init__(
        self,
        module: Any,
        variables: Any = None,
        *,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        adapter, found = _file_for(module).adapt(module, variables)
        self._adapter = adapter
        _file("storing").store_given(self, found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Another method of the wrapped module."""
        adapter = fields_of(self).get("_adapter")
        if adapter is None or name.startswith("_") or adapter.signature(name) is None:
            return type(self).__getattribute__(self, name)  # raises the usual error
        return types.MethodType(passing_on(name), self)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return _file("calling").call(self, method, args, kwargs)


def _file(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _file_for(module: object) -> Any:
    if library := library_of(module):
        return _file(library.removeprefix("flax."))
    fix = "For a Haiku module, give `hk.transform(f)`; for a plain function, use `tm.nn.Lambda(f)`."
    if isinstance(module, Module):
        fix = "That is a treemod module, which can be a child as it is."
    elif isinstance(module, type):
        fix = "That is a class: give an instance of it."
    raise TypeError(
        "Foreign wraps a Flax Linen, Flax NNX or Equinox module, or the result of `hk.transform` "
        f"or `hk.transform_with_state`, not {brief(module)}. {fix}"
    )
