"""Adding values at given places, as one flat operation for a whole batch."""

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxrisk._numerics.branching import unfused
from jaxrisk._pytree import Tree


@custom_vmap
def _added_by_row(table: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    rows, width = table.shape
    starts = width * jnp.arange(rows, dtype=jnp.int32).reshape(-1, *[1] * (places.ndim - 1))
    # Fused with the scatter, these would be worked out one number at a time.
    flat, values = unfused(lambda: (places + starts, jnp.broadcast_to(values, places.shape)), starts + (values == 0))
    added = table.ravel().at[flat.ravel()].add(values.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
    return added.reshape(table.shape)


@_added_by_row.def_vmap
def _added_by_member(size: int, batched: Tree, *arrays: jax.Array) -> tuple[jax.Array, bool]:
    whole = [a if is_own else jnp.broadcast_to(a, (size, *a.shape)) for is_own, a in zip(batched, arrays, strict=True)]
    if whole[0].size >= 2**31:
        return jax.lax.map(lambda member: _added_by_row(*member), whole), True
    return _added_by_row(*(a.reshape(-1, *a.shape[2:]) for a in whole)).reshape(whole[0].shape), True


def added_at(table: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    """`table.at[places].add(values)` for a vector, without a derivative. The places must lie within it."""
    return _added_by_row(table[None], places[None], values[None])[0]
