"""Values whose derivative comes from another computation. Where nothing is differentiated, that one is dead code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, by_row


class _WithRule(jax.custom_jvp):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.fun(*args, **options) if xp.in_numpy() else super().__call__(*args, **options)


def with_derivative_rule(nondiff_argnums: tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], jax.custom_jvp]:
    """`jax.custom_jvp` for a function that is written against `xp`."""
    return lambda fn: _WithRule(fn, nondiff_argnums)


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
    if xp.in_numpy():
        return value
    return jax.tree.map(lambda a, b: _first(lax.stop_gradient(a), b) if _has_derivative(a) else a, value, other)


def fixed_unless(matters: jax.Array, tree: Tree) -> Tree:
    """`tree`, with no derivative in the entries along its first axis that do not matter."""

    def fixed(leaf: jax.Array) -> jax.Array:
        return jnp.where(by_row(matters, leaf), leaf, lax.stop_gradient(leaf)) if _has_derivative(leaf) else leaf

    return tree if xp.in_numpy() else jax.tree.map(fixed, tree)


def _unstopped(part: Any) -> Any:
    """A program, or any parameter of one of its operations, with a copy in place of each `stop_gradient`."""
    if isinstance(part, Jaxpr):
        equations = [
            each.replace(primitive=lax.copy_p)
            if each.primitive.name == "stop_gradient"
            else each.replace(params={name: _unstopped(value) for name, value in each.params.items()})
            for each in part.eqns
        ]
        return part.replace(eqns=equations)
    return part.replace(jaxpr=_unstopped(part.jaxpr)) if isinstance(part, ClosedJaxpr) else part


def past_stops(fn: Callable[[], Tree]) -> Tree:
    """`fn()`, with the derivative that it would have if it never called `stop_gradient`."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_unstopped(program))())
