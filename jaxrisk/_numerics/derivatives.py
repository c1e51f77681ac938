"""Values whose derivative comes from another computation. Where nothing is differentiated, that one is dead code."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._pytree import Tree, by_row


def _has_derivative(leaf: Tree) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


@jax.custom_jvp
def _first(value: jax.Array, other: jax.Array) -> jax.Array:
    return value


@_first.defjvp
def _first_jvp(values: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    return _first(*values), tangents[1]


def with_derivative_of(value: Tree, other: Tree) -> Tree:
    """For a `value` whose own derivative would lack a term, or meet a NaN that plays no part in it."""
    return jax.tree.map(lambda a, b: _first(lax.stop_gradient(a), b) if _has_derivative(a) else a, value, other)


def fixed_unless(matters: jax.Array, tree: Tree) -> Tree:
    """`tree`, with no derivative in the entries along its first axis that do not matter."""

    def fixed(leaf: jax.Array) -> jax.Array:
        return jnp.where(by_row(matters, leaf), leaf, lax.stop_gradient(leaf)) if _has_derivative(leaf) else leaf

    return jax.tree.map(fixed, tree)
