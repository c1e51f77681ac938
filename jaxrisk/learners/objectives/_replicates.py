"""The replicates of a convex objective, which start from the fit on all rows.

They work in coordinates `u`, with `theta = centre + basis @ u`, in which the Hessian on all rows is the identity. A
table of the rows' Hessians there gives each replicate its own by one product, and BFGS steps correct that.

Along a direction that a replicate's rows do not determine, it would stay where its test rows had put it. So it counts
as exact only if its curvature has collapsed in none.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import any_in_batch, repeated
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.linalg import dot, eigh, is_stable, probe, solve_if_stable
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree
from jaxrisk.learners.objectives._solver import DENSE, Function, Objective, hessian_of, least_gain, minimised, size_of

WHITENED = 512  # The most parameters whose Hessian on all rows is formed.
_TABLE = 2**24  # The most numbers in the rows' Hessians.
_STEPS = 30  # A replicate that needs more is better off from scratch.
_FLAT = 1e-5  # The share of the usual curvature under which a direction counts as undetermined.


def _basis(hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also whether no direction is flat. A parameter that nothing depends on gets a column of 0."""
    diagonal = jnp.diagonal(hessian)
    unit = jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0)
    values, vectors = eigh(unit[:, None] * hessian * unit + jnp.diag(diagonal == 0))
    return unit[:, None] * vectors * lax.rsqrt(jnp.maximum(values, _FLAT / 10)), values.min() > _FLAT / 10


@pytree
class SharedMinimum:
    """None of it has a derivative."""

    centre: jax.Array
    size: jax.Array  # Of the objective there.
    is_shareable: jax.Array
    basis: jax.Array | None = None
    of_rows: jax.Array | None = None  # (n, parameters**2): each row's Hessian in that basis,
    of_rest: jax.Array | None = None  # and that of the penalty.

    @staticmethod
    def of(
        f: Objective, row_losses: Function, weight: jax.Array, centre: jax.Array, converged: jax.Array
    ) -> "SharedMinimum":
        count = len(centre)
        size = size_of(f(centre)[1])
        if count > WHITENED:
            return lax.stop_gradient(SharedMinimum(centre, size, converged))
        if count > DENSE or len(weight) * count**2 > _TABLE:
            product = jax.linearize(jax.grad(lambda theta: f(theta)[0]), centre)[1]
            basis, is_regular = _basis(lax.map(product, jnp.eye(count, dtype=centre.dtype), batch_size=16))
            return lax.stop_gradient(SharedMinimum(centre, size, converged & is_regular, basis))
        hessian = hessian_of(jax.linearize(jax.grad(lambda theta: f(theta)[0]), centre)[1], centre)
        basis, is_regular = _basis(hessian)
        table = jax.jacfwd(jax.jacfwd(lambda u: row_losses(centre + dot(basis, u))))(0 * centre).reshape(
            len(weight), -1
        )
        table = jnp.where((weight[:, None] > 0) | jnp.isfinite(table), table, 0)
        rest = jnp.eye(count, dtype=centre.dtype) - dot(weight, table).reshape(count, count)
        return lax.stop_gradient(SharedMinimum(centre, size, converged & is_regular, basis, table, rest))

    def _theta(self, u: jax.Array) -> jax.Array:
        return self.centre + (u if self.basis is None else dot(self.basis, u))

    def _by_secants(self, slope: Function, hessian: jax.Array) -> tuple[jax.Array, jax.Array]:
        identity = jnp.eye(len(hessian), dtype=hessian.dtype)
        inverse, is_curved = solve_if_stable(hessian, identity, STABLE)
        least = 5 * least_gain(self.size)  # The last step is taken too, and leaves a hundredth of its gain.

        def step(state: Tree) -> Tree:
            u, move, old, inverse, is_going, _, iteration = state
            gradient = slope(u)
            change = gradient - old
            secant_curvature = dot(move, change)
            mapped = dot(inverse, change)
            unit = jnp.where(secant_curvature > 0, move / secant_curvature, 0)
            half = jnp.outer((secant_curvature + dot(change, mapped)) / 2 * unit - mapped, unit)
            inverse += half + half.T
            move = jnp.where(is_going, -dot(inverse, gradient), 0)
            gain = jnp.abs(dot(gradient, move))
            return u + move, move, gradient, inverse, is_going & (gain > least), gain <= least, iteration + 1

        # The first step is taken apart from the others, since a whole batch shares its predictions.
        zero = jnp.zeros_like(self.centre)
        first = step((zero, zero, zero, inverse, is_curved & self.is_shareable, is_curved, jnp.int32(0)))
        u, _, _, inverse, _, converged, _ = repeated(lambda s: any_in_batch(s[4]) & (s[6] < _STEPS), step, first, 2)
        return u, converged & is_curved & (STABLE * jnp.diagonal(inverse).max() < 1)

    def _by_products(self, f: Objective, steps: int) -> tuple[jax.Array, jax.Array]:
        u, converged, _ = minimised(f, jnp.zeros_like(self.centre), jnp.where(self.is_shareable, steps, 0))
        product: Callable = jax.linearize(jax.grad(lambda u: f(u)[0]), u)[1]
        if self.basis is not None:
            unused = ~self.basis.any(axis=0)
            return u, converged & is_stable(lambda step: product(step) + unused * step, u, None, STABLE)
        usual = ratio(dot(probe(u), product(probe(u))), dot(probe(u), probe(u)))
        return u, converged & is_stable(lambda step: product(step) / usual, u, None, _FLAT, steps=1000)

    def solution(self, f: Objective, weight: jax.Array, steps: int) -> tuple[jax.Array, jax.Array]:
        """The minimum of a replicate's objective, and whether it is exact."""
        if self.of_rows is None or self.of_rest is None:
            u, exact = self._by_products(lambda u: f(self._theta(u)), steps)
        else:
            hessian = self.of_rest + dot(weight, self.of_rows).reshape(self.of_rest.shape)
            u, exact = self._by_secants(jax.grad(lambda u: f(self._theta(u))[0]), hessian)
        exact &= self.is_shareable
        return self._theta(jnp.where(exact, u, 0)), exact
