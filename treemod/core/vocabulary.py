"""The field vocabulary shared with treeo; no other file imports it."""

from treeo import MISSING, Hashable, KindMixin, MutabilityError, Nothing, Tree, field

__all__ = ["MISSING", "Hashable", "KindMixin", "MutabilityError", "Nothing", "Tree", "field"]
