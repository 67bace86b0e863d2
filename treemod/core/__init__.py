"""What a tree is: kinds, fields, specs, storage, containers, and the walk over it.

treemod shares the names below with treeo. No other file imports treeo.
"""

from treeo import MISSING, Hashable, KindMixin, MutabilityError, Nothing, Tree, field

__all__ = ["MISSING", "Hashable", "KindMixin", "MutabilityError", "Nothing", "Tree", "field"]
