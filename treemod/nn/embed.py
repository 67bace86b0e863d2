"""The embedding layer, which looks up a vector for each id."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Initializer, Parameter
from treemod.core.storage import fields_of
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.arithmetic import compiled, dense, on_mesh_of, read_operand, widen
from treemod.nn.checks import (
    ArrayInput,
    as_array,
    check_width,
    checked_weight,
    concrete_values,
    is_float8,
    positive,
)
from treemod.nn.layer import Init, Layer, with_values
from treemod.nn.packed import Packed, packed_product, unpack
from treemod.placement.autocast import autocast_input
from treemod.placement.devices import DeviceLike
from treemod.placement.dtypes import widened
from treemod.placement.explicit import product_sharding
from treemod.run.call import forward
from treemod.run.scope import describe

EMBEDDING_INIT = initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Embed(Layer):
    """Looks up a vector for each integer id.

    An id outside `range(num_embeddings)`, a negative one too, raises `IndexError`. Under a JAX
    transform its value cannot be seen, and its vector is NaN. Flax gives NaN for an id that is too
    large, and a row from the end for a negative one. Under autocast, the vectors keep the table's
    dtype.

    Args:
        num_embeddings: The number of ids.
        features: The width of each vector.
        embedding_init: Draws the table, of shape `(num_embeddings, features)`.

    Examples:
        >>> embed = tm.nn.Embed(10, 4).init(0)
        >>> vectors = embed(jnp.array([3, 1]))
        >>> vectors.shape
        (2, 4)
        >>> embed.attend(vectors).shape  # logits, from the same table
        (2, 10)
    """

    embedding: jax.Array = Parameter.node(init=False)

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        embedding_init: Init = EMBEDDING_INIT,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.num_embeddings = positive(self, "num_embeddings", num_embeddings)
        self.features = positive(self, "features", features)
        self.embedding = Initializer(embedding_init, (self.num_embeddings, self.features))

    def _with_matching_weights(self, old: Module, changed: frozenset[str]) -> Self:
        before, after = ((each.num_embeddings, each.features) for each in (cast(Embed, old), self))
        table = fields_of(self).get("embedding")
        if not isinstance(table, Initializer) or table.shape != before:
            return self
        return with_values(self, {"embedding": Initializer(table.f, after, table.dtype)})

    def _checked(self, table: jax.Array, x: jax.Array | None = None) -> jax.Array:
        return checked_weight(self, "embedding", table, (self.num_embeddings, self.features), x)

    def __call__(self, ids: ArrayInput) -> jax.Array:
        array = as_array(self, ids, min_rank=0)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(
                f"{describe(self)} takes integer ids, not {brief(array)}. Convert them with "
                "`.astype(int)`, or multiply one-hot rows by `embed.embedding`."
            )
        if (values := concrete_values(ids)) is not None:
            outside = values[(values < 0) | (values >= self.num_embeddings)]
            if outside.size:
                raise IndexError(
                    f"{describe(self)} has the ids 0 to {self.num_embeddings - 1}, but got "
                    f"{outside[0]}. Replace padding with a real id, or raise `num_embeddings`."
                )
        return look_up(self._checked(self.embedding), array)

    @forward
    def attend(self, query: ArrayInput) -> jax.Array:
        """`query @ embedding.T`: the logits of an output head that shares this table."""
        query = as_array(self, query)
        check_width(self, query, self.features)
        table = self._checked(read_operand(self, "embedding"), query)
        return _logits(autocast_input(self, query), table)


@compiled
def look_up(table: jax.Array | Packed, ids: jax.Array) -> jax.Array:
    if ids.dtype.itemsize < 4:  # too narrow to be compared with the table's length
        ids = ids.astype(jnp.int32)
    if isinstance(table, Packed):
        rows = unpack(jax.tree.map(lambda part: _rows(on_mesh_of(ids, part), ids), table))
        return rows if is_float8(table) else rows.astype(table.dtype)
    table = on_mesh_of(ids, table)
    return (_narrow_rows if widened(table.dtype) != table.dtype else _rows)(table, ids)


def _rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    mesh = jax.typeof(ids).sharding.mesh  # under `vmap`, ids may be split without showing it
    unsplit = jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None
    return table.at[ids].get(
        mode="fill",  # with NaN
        wrap_negative_indices=False,
        out_sharding=product_sharding(ids, table, ids.ndim) or unsplit,
    )


@jax.custom_jvp
def _narrow_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Only the derivative widens the table, to sum the gradient of a repeated id in float32."""
    rows = _rows(table, ids)
    return rows if rows.dtype.itemsize > 1 else widen(rows)  # nothing can be added to 8 bits


@_narrow_rows.defjvp
def _narrow_rows_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    (table, ids), rows = primals, _narrow_rows(*primals)
    _, tangent = jax.jvp(lambda wide: _rows(wide, ids), [widen(table)], [widen(tangents[0])])
    return rows, tangent.astype(rows.dtype)


@compiled
def _logits(query: jax.Array, table: jax.Array | Packed) -> jax.Array:
    if isinstance(table, Packed):
        return packed_product(query, table, None)
    return dense(query, table, None, None, axis=1)
