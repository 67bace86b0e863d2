"""What a tree is: kinds, fields, specs, storage, containers, and the walk over it.

treemod shares the names below with treeo. No other file imports treeo.
"""

from typing import NoReturn

import jax
import treeo
from treeo import MISSING, Hashable, KindMixin, MutabilityError, Tree, field

__all__ = ["MISSING", "Hashable", "KindMixin", "MutabilityError", "Nothing", "Tree", "field"]


@jax.tree_util.register_pytree_node_class
class Nothing(treeo.Nothing):
    """Stands in for a leaf that was filtered out, or that has no gradient. It has no leaves.

    Examples:
        >>> tm.nn.Linear(3, features_in=4).init(0).filter("kernel").bias
        Nothing
    """

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "Cannot compute with `Nothing`, which stands in for a leaf that was filtered out, or "
            "that has no gradient. Map over the same leaves of each tree, and merge the result: "
            "`model.merge(jax.tree.map(f, model.trainable_parameters(), grads))`."
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __neg__ = __abs__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse
