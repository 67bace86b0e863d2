"""What a tree is: kinds, fields, specs, storage, containers, and the walk over it.

treemod shares the names below with treeo. No other file imports treeo.
"""

from typing import NoReturn

from treeo import MISSING, Hashable, KindMixin, MutabilityError, Nothing, Tree, field

__all__ = ["MISSING", "Hashable", "KindMixin", "MutabilityError", "Nothing", "Tree", "field"]


def _refuse_arithmetic(*_: object) -> NoReturn:
    raise TypeError(
        "Cannot compute with `Nothing`, which stands in for a leaf that was filtered out, or that "
        "has no gradient. Map over the same leaves of each tree, and merge the result: "
        "`model.merge(jax.tree.map(f, model.trainable_parameters(), grads))`."
    )


# Python's own error would not give the fix. These go on treeo's class itself, because a subclass
# would have another treedef than the `Nothing`s that users make or have stored.
for _name in "add radd sub rsub mul rmul truediv rtruediv pow rpow neg abs".split():  # noqa: SIM905
    setattr(Nothing, f"__{_name}__", _refuse_arithmetic)
