"""`Foreign`: use a module of Flax, Equinox or Haiku as a child.

adapter.py says what is needed of a library, and linen.py, nnx.py, equinox.py and haiku.py each
provide that. calling.py runs a call, with summing.py under autocast. They load on first use.
"""

from __future__ import annotations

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
    It needs `apply` only for a call that changes state or uses a random key. The object that it was
    given is never changed.

    **Variables.** Always call `init`. It keeps the variables that you gave, and makes the random
    key. With inputs, it also adds a Linen cache or other state that they lack, but never a weight
    or a statistic. A bound Linen module brings its own variables, as NNX and Equinox modules do. An
    NNX module must have all of them when it is wrapped, so call `init_cache` first.

    To allocate nothing, give `device="meta"` for Linen and Haiku, or wrap `nnx.eval_shape(build)`
    or `eqx.filter_eval_shape(build)`. In a `Scan` or a `Stack`, each copy gets its own Linen or
    Haiku weights, but NNX and Equinox weights start equal: build those one by one, and use
    `from_list`.

    The variables are sorted into these fields. Each is a nested dict of bare arrays, or None.

    | field | kind | Linen | NNX | Equinox | Haiku |
    |---|---|---|---|---|---|
    | `params` | `Parameter` | `params` | `Param` | inexact arrays | parameters |
    | `constants` | `Constant` | | bare arrays | other arrays | |
    | `stats` | `BatchStat` | `batch_stats` | `BatchStat` | the state of norms | moving averages |
    | `cache` | `Cache` | `cache` | `Cache` | | |
    | `state` | `ModelState` | other collections | other variables | other state | other state |
    | `losses` | `LossLog` | `*loss` and `*losses`, summed | | | |
    | `streams` | `Rng` | | `RngState` | | |

    Equinox's norms here are `BatchNorm` and `SpectralNorm`. The field `key`, an `Rng`, feeds
    Linen's `dropout` and each other stream that it asks for, NNX's `rngs` argument, Equinox's `key`
    argument, and `hk.next_rng_key()`.

    Paths follow the library's names. Haiku's `mlp/~/linear_0` is `mlp.linear_0`, a dot in a name
    becomes `_`, and a name that is taken gains a `_`. A variable that NNX or Linen shares is stored
    once. Intermediates, and whatever else Linen sows, are not kept, so return what you need. An
    Equinox module is passed its `state`, and the new state is taken out of its result. Give
    `tm.vmap` the `axis_name` of any Equinox `BatchNorm`.

    **Modes.** With only some of its weights frozen, the module goes on training.

    | the module has | it gets |
    |---|---|
    | an argument `train`, `training`, `is_training` or `enable_dropout` | True in training |
    | an argument `deterministic`, `use_running_average` or `inference` | False in training |
    | a Linen or NNX attribute of one of those names | the same, as do modules in its attributes |
    | an argument `key=None` (Equinox) or `rngs=None` (NNX) | a key, only in training |
    | a call of Linen's `has_rng` | True in training but for `params`; False in eval for `dropout` |
    | NNX or Equinox layers | `train()`, `eval()` or `inference_mode`, whatever mode they came in |

    An argument that you pass wins. Pass a flag of another name yourself, as in
    `self.body(x, testing=not self.body.training or self.body.frozen)`.

    In eval, a call that still updates statistics is refused, and so is a draw from Flax's stream
    `dropout`. A draw from Haiku's or Equinox's key, or from NNX's default stream, could be for
    dropout too, so it is refused unless the method is given its mode in an argument. Other streams,
    and keys that you pass, are allowed, as a variational autoencoder needs. Under `jax.vmap`,
    `jax.shard_map` and `jax.pmap`, each row or shard draws its own numbers, as in `Dropout`.

    **Mixed precision.** The weights and all floating inputs are cast, and the library's rules of
    promotion do the rest. Gradients are summed in float32. An Equinox or Haiku module that has
    statistics stays in float32, since its norms would compute in 16 bits. So does a module that
    refuses to write 16 bits into its float32 cache or state, as Flax's attention does. To decode in
    16 bits, cast the cache too, with `model.to("bf16")`.

    **Limits.** Each call is traced, so the module cannot branch in Python on the values of arrays,
    and outside `jit` it is slower than in its own library. Its inner layers get no rows in a
    summary. `pickle` needs every function in the module to be importable, or a constructor's
    default. These are refused:

    - A call that writes a weight, or an attribute that is not a variable. NNX's `WeightNorm` and
      `SpectralNorm` do, so put treemod's around the `Foreign` instead.
    - A Linen variable that holds a tuple, in a collection of your own. Hold a list.
    - A gradient through Flax's float8 layers. They can predict.
    - Under autocast, a gradient through a `custom_vjp` whose backward pass has a 16-bit loop.
    - A random draw under `shard_map` or `pmap` with no `rng=`, if the call has no inputs, or if its
      weights vary along an axis where its inputs do not.

    A module that has only weights also works without this wrapper, in a `Parameter` field. But an
    NNX module needs it if it has other variables, if it sows, or if it uses NNX's transforms, such
    as `nnx.jit`, which write its weights in place.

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

        Equinox's layers take one example, so map them over the batch.

        >>> import equinox as eqx
        >>> net = tm.nn.Foreign(eqx.nn.Dropout(0.5)).init(0)
        >>> rows, net = net.apply(jnp.ones((2, 32)), call_method=lambda net, x: tm.vmap(net)(x))
        >>> np.array_equal(rows[0], rows[1])
        False
    """

    _init_adds_layers = False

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
        adapter, found = _import_library_file(module).adapt(module, variables)
        self._adapter = adapter
        _import_file("adapter").store_given(self, found)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Another method of the wrapped module."""
        adapter = fields_of(self).get("_adapter")
        if adapter is None or name.startswith("_") or adapter.signature(name) is None:
            return type(self).__getattribute__(self, name)  # raises the usual error
        return types.MethodType(passing_on(name), self)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return _import_file("calling").call(self, method, args, kwargs)


def _import_file(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _import_library_file(module: object) -> Any:
    """The file for this module's library. Its `adapt` returns an `Adapter` and the variables."""
    if library := library_of(module):
        return _import_file(library.removeprefix("flax."))
    fix = "For a Haiku module, give `hk.transform(f)`; for a plain function, use `tm.nn.Lambda(f)`."
    if isinstance(module, Module):
        fix = "That is a treemod module, which can be a child as it is."
    elif isinstance(module, type):
        fix = "That is a class: give an instance of it."
    raise TypeError(
        "Foreign wraps a Flax Linen, Flax NNX or Equinox module, or the result of `hk.transform` "
        f"or `hk.transform_with_state`, not {brief(module)}. {fix}"
    )
