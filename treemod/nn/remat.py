"""Recompute activations in the backward pass. It needs only `through`, which is public."""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from treemod.core.kinds import static
from treemod.module import Module
from treemod.nn.wrapper import Wrapper
from treemod.transforms.through import through


class Remat(Wrapper):
    """Recomputes a module's activations in the backward pass, to save memory.

    Unlike under `Scan` and `Stack`, the module may change its arguments. Its `tm.forward` methods
    can be called on the `Remat`, and are recomputed too.

    Args:
        module: The module to wrap.
        policy: What may be saved after all, as in `jax.checkpoint`.
        prevent_cse: As in `jax.checkpoint`. Inside `Scan` it can be False.

    Examples:
        The output is the same, and each path gains a level.

        >>> x = np.ones(4, "float32")
        >>> model = tm.nn.Remat(tm.nn.Linear(3)).init(0, x)
        >>> np.array_equal(model(x), model.module(x)), list(model.state_dict())
        (True, ['module.kernel', 'module.bias'])
    """

    _init_adds_layers = False
    _wraps = "module"

    module: Any
    policy: Callable[..., bool] | None = static(default=None, replaceable=True)
    prevent_cse: bool = static(default=True, replaceable=True)

    def __post_init__(self) -> None:
        if not isinstance(self.module, Module):
            raise TypeError(
                f"Remat wraps a module, not a {type(self.module).__name__}. For a function, use "
                "`tm.nn.Lambda(f)`; for another library's module, `tm.nn.Foreign(module)`."
            )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return through(self._checkpoint, self.module, call_method=method)(*args, **kwargs)

    def _checkpoint(self, f: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arrays: Any) -> Any:
            if not any(isinstance(array, jax.core.Tracer) for array in arrays):
                return f(*map(jnp.asarray, arrays))  # there will be no backward pass
            return jax.checkpoint(f, policy=self.policy, prevent_cse=self.prevent_cse)(*arrays)

        return run
