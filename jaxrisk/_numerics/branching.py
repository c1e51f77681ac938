"""Branches that stay branches under `vmap`, where `lax.cond` would run both sides for everyone."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from jaxrisk._pytree import Tree, choose

T = TypeVar("T")


@custom_vmap
def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any member of any enclosing `vmap`. The answer is never batched."""
    return jnp.any(flag)


@any_in_batch.def_vmap
def _any_in_batch_batched(size: int, batched: Tree, flag: jax.Array) -> tuple[jax.Array, bool]:
    return any_in_batch(flag), False


def when(flag: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds. It costs nothing if no member of the batch needs it."""
    return lax.cond(any_in_batch(flag), lambda: choose(flag, compute(), otherwise), lambda: otherwise)


def fall_back(broken: jax.Array, value: T, compute: Callable[..., T], *args: Tree) -> T:
    """`value`, or `compute(*args)` where `broken`: a fast path's way out to the plain one.

    The members of a batch that need it take their turns, so neither time nor memory is spent on the rest.
    `compute` must close over no array. Reverse mode needs an enclosing `vmap`, as the engine provides.
    """

    def one(broken: jax.Array, value: T, args: Tree) -> T:
        return when(broken, lambda: jax.jit(compute)(*args), value)  # The jit saves tracing it twice.

    def many(size: int, batched: Tree, *inputs: Tree) -> tuple[T, Any]:
        def spread(is_batched: bool, leaf: jax.Array) -> jax.Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

        @jax.checkpoint
        def member(index: jax.Array) -> T:
            return one(*jax.tree.map(lambda b, leaf: leaf[index] if b else leaf, tuple(batched), inputs))

        values = jax.tree.map(spread, batched[1], inputs[1])
        values = lax.cond(any_in_batch(inputs[0]), lambda: lax.map(member, jnp.arange(size)), lambda: values)
        return values, jax.tree.map(lambda _: True, values)

    batchable = custom_vmap(one)
    batchable.def_vmap(many)
    return batchable(broken, value, args)
