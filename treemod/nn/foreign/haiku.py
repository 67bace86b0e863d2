"""Adapt Haiku, whose module is a function, with its variables in dicts by module and name."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from treemod.core.wording import brief
from treemod.nn.foreign.adapter import Adapter, Address, Request, Variable, signature_of

_AVERAGE = {"average", "counter", "hidden"}  # the state of `hk.ExponentialMovingAverage`


def adapt(module: Any, variables: Any) -> tuple[Adapter, list[Variable] | None]:
    # Keep the user's function: the closures of `hk.transform` neither pickle nor compare equal.
    function = getattr(module.init, "_original_fn", None)
    if function is None or getattr(module.apply, "_original_fn", None) is not function:
        raise TypeError(
            f"This {type(module).__name__} was put together by hand. Give Foreign the result of "
            "`hk.transform(f)` or `hk.transform_with_state(f)` as it is."
        )
    if variables is None:
        return Haiku(function), None
    pair = variables if isinstance(variables, tuple) else (variables, {})
    if len(pair) != 2 or not all(map(_is_by_module, pair)):
        raise TypeError(
            "The variables of a Haiku function are `params` or `(params, state)`, as its `init` "
            f"gives, not {brief(variables, depth=2)}."
        )
    return Haiku(function), _variables(*pair)


def _is_by_module(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(v, Mapping) for v in value.values())


def _variables(params: Any, state: Any) -> list[Variable]:
    return [
        Variable((side, module, name), _field(side, values), (*_path(module), name), value)
        for side, by_module in (("params", params), ("state", state))
        for module, values in sorted(by_module.items())
        for name, value in sorted(values.items())
    ]


def _field(side: str, values: Mapping[str, Any]) -> str:
    """The field for a module's variables. Freezing stops `stats`, so only averages go there."""
    return "stats" if side == "state" and values.keys() == _AVERAGE else side


def _path(module: str) -> list[str]:
    """`mlp/~/linear_0` is `mlp.linear_0`, and `vae/~encode/linear` is `vae.encode.linear`."""
    return [name.removeprefix("~") for name in module.split("/") if name != "~"]


@dataclasses.dataclass(frozen=True, repr=False)
class Haiku(Adapter):
    function: Callable[..., Any] = dataclasses.field(compare=False)
    widens_statistics = False
    makes_variables = True

    def signature(self, method: str) -> inspect.Signature | None:
        return signature_of(self.function) if method == "__call__" else None

    def _transformed(self, request: Request) -> Any:
        """The arguments go in a closure, since `apply` has keywords of its own."""
        return hk.transform_with_state(lambda: self.function(*request.args, **request.kwargs))

    def init(self, key: jax.Array, request: Request) -> list[Variable]:
        params, state = self._transformed(request).init(key)
        # Haiku starts a moving average at its value for these inputs, which may be only shapes.
        # The first step overwrites it, so it starts as in any other BatchNorm.
        for module, values in state.items():
            if values.keys() == _AVERAGE:
                start = 1 if module.endswith("/var_ema") else 0
                values["average"] = jnp.full(
                    values["average"].shape, start, values["average"].dtype
                )
        return _variables(params, state)

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        given: dict[Any, Any] = {"params": {}, "state": {}}
        for (field, module, name), value in values.items():
            given[field].setdefault(module, {})[name] = value
        output, state = self._transformed(request).apply(given["params"], given["state"], key)
        return output, _variables({}, state)
