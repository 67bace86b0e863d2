"""The errors for a module that assigns a field, or is called, where it may not."""

from treemod.core import MutabilityError
from treemod.core.fields import schema_of
from treemod.core.kinds import Cache, Log, is_kind
from treemod.core.storage import Node, flags_of, waiting_fields
from treemod.core.tracing import is_differentiated
from treemod.edit.surgery import SET_BY
from treemod.run.scope import current_scope, describe, open_runs

IN_A_TRANSFORM = (
    "inside a transform (vmap, scan, cond, jit, checkpoint, grad) that `apply` is outside of"
)
ON_A_COPY = "on a copy that `apply` will not return (a transform, a map, `copy` or a stack made it)"


class NeedsPlainCall(MutabilityError):
    """In `init`, a module assigned an array inside a transform. `call_through` retries outside."""


def immutable_error(module: Node, name: str) -> MutabilityError:
    fix = SET_BY.get(name) or (
        f"`model = model.replace({name}=...)` or `model.at[path].set(...)`. For a method that "
        "updates state, use `output, model = model.apply(..., call_method=name)`"
    )
    return MutabilityError(
        f"Cannot assign {name!r}: a {type(module).__name__} is immutable once constructed. "
        f"Use {fix}."
    )


def plain_call_error(module: Node, name: str) -> MutabilityError:
    if is_kind(schema_of(type(module)).kinds.get(name), Log):
        other_fix = ", or assign the log under `if self.applying:`"
    elif _eval_helps(module, name):
        other_fix = ", or `model.eval()(x)` to predict"
    else:
        other_fix = "; for another method, add `call_method=name`"
    return MutabilityError(
        f"{describe(module)} tried to update {name!r} in a plain call, where the new value would "
        f"be lost.\nUse `output, model = model.apply(x)` to keep it{other_fix}."
    )


def lost_update_error(module: Node, name: str, where: str) -> MutabilityError:
    if is_kind(schema_of(type(module)).kinds.get(name), Log):
        other_fix = " To do without the log, use `child.copy().apply(x)[0]`."
    else:
        other_fix = " Or use `model.eval()`." if _eval_helps(module, name) else ""
    fix = (
        "In place of JAX's transform, use `tm.scan`, `tm.vmap` or `tm.through`, which bring the "
        "child's updates out. Or call `output, child = child.apply(x)` there, bring `child` out as "
        "a result, and assign it back."
    )
    if where == IN_A_TRANSFORM and is_differentiated():
        fix = (
            "Call `output, child = self.child.apply(x)` there, return `child` beside the result, "
            "and assign it back: `grads, self.child = jax.grad(f, has_aux=True)(x)`."
        )
    return MutabilityError(
        f"{describe(module)} tried to update {name!r} {where}, so the new value would be lost.\n"
        f"{fix}{other_fix}"
    )


def _eval_helps(module: Node, name: str) -> bool:
    """Whether the update follows a look at `self.training`. A cache fills in either mode."""
    call, kind = current_scope().call, schema_of(type(module)).kinds.get(name)
    asked = call is not None and call.module is module and call.asked_for_mode
    return asked and flags_of(module).training and not is_kind(kind, Cache)


def diverged_copy_error(original: Node, name: str) -> MutabilityError:
    return MutabilityError(
        f"An edited copy of {describe(original)} tried to update {name!r}, but the two hold "
        "different values for it, so one would be lost.\nMake the edit just before the call, and "
        "leave state and logs out of it, as in `child.map(f, tm.Parameter)(x)`."
    )


def updated_twice_error(module: Node, name: str) -> MutabilityError:
    return MutabilityError(
        f"{describe(module)} reached a wrapper such as `Remat` twice, and each copy updated "
        f"{name!r}, so one value would be lost.\nGive it to the wrapper once, and make both calls "
        "inside the wrapped module."
    )


def not_initialized_error(module: Node) -> RuntimeError:
    why = ""
    if waiting := waiting_fields(module):
        why = f": {', '.join(map(repr, waiting))} {'is' if len(waiting) == 1 else 'are'} not set"
    if any(run.creates for run in open_runs()):
        fix = (
            "It is not part of the model being initialized. Assign it to a field, and call that: "
            "`self.layer = layer`, then `self.layer(x)`."
        )
    else:
        fix = (
            "Call `model = model.init(key, inputs)`, and keep the result. A layer that infers its "
            "shapes needs inputs that reach it."
        )
    return RuntimeError(f"{describe(module)} is not initialized{why}. {fix}")
