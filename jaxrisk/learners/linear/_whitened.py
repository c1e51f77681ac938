"""Replicates in the coordinates of the fit on all rows, which start from its solution.

Those coordinates keep their digits only for a replicate whose curvature has not collapsed in any direction. So that is
checked, and it also makes a small step prove a small error.
"""

from typing import Literal

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import holds_for_rows
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.gram import Gram
from jaxrisk._numerics.linalg import dot, is_stable, solve_if_stable
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.span import stability_floor
from jaxrisk._pytree import Number, Tree, pytree, replace, static
from jaxrisk.learners.linear import _objective
from jaxrisk.learners.linear._design import Whitened
from jaxrisk.learners.linear._family import Family
from jaxrisk.learners.linear._features import Features
from jaxrisk.learners.linear._objective import Objective, hessian_times, least_gain, size_of
from jaxrisk.learners.linear._plain import Coordinates, Minimum
from jaxrisk.learners.linear._regression import Regression, Solution
from jaxrisk.learners.linear._smooth import Conjugate, Newton, Rule, Secant, minimise, solved

Method = Literal["closed form", "newton", "conjugate", "secant"]

_STEPS = {"newton": 25, "conjugate": 100, "secant": 50}  # A replicate that needs more is better off from scratch.
# If the penalty is this share of every feature's curvature, a direction that a replicate has lost still shows in
# its gradient, or else moves the mean loss by less than 0.002.
_FIRM = 3e-4
_SHRUNK = 1e-3  # A replicate whose objective is a smaller share of the all-rows one lacks a wild row.


def _hessian_diagonal(objective: Objective[Whitened], eta: jax.Array, squares: jax.Array) -> jax.Array:
    """Along the features, and along the basis."""
    design = objective.design
    penalty = xp.concatenate([design.strength, dot(design.strength, design.coefs.rows**2)])
    return dot(objective.weight * objective.family.derivatives(eta)[1].of_rows, squares) + penalty


@pytree
class SharedBasis:
    family: Family
    features: Features
    coordinates: Coordinates
    design: Whitened
    shareable: jax.Array
    method: Method = static()
    with_targets: Gram | None = None  # For the closed form: the design and `y`, whose Gram matrix is both its sides.
    size: Number = 0.0  # Of the all-rows objective.
    differs: jax.Array | None = None  # 1 where a feature is not at its anchor.
    squares: jax.Array | None = None  # Of the features and of the design,
    diagonal: jax.Array | None = None  # and the all-rows Hessian's diagonal along them.

    @staticmethod
    def of(regression: Regression, method: Method) -> tuple["SharedBasis", Solution]:
        """Also the solution on all rows."""
        minimum = Minimum.of(regression)
        features, coordinates, objective, _ = minimum
        family = regression.family
        solution = minimum.solution()
        shareable = xp.asarray(features.shareable(objective.weight))
        if not family.is_quadratic:
            shareable &= solution.info["converged"] & ~solution.info["separated"] & ~solution.info["imprecise"]
        design = replace(objective.design, floor=stability_floor(coordinates.basis.error))
        if method in ("closed form", "newton"):
            design = replace(design, coefs=Gram.of(design.coefs.rows))
        shared = SharedBasis(family, features.without_rows(), coordinates, design, shareable, method)
        if method == "closed form":
            return replace(shared, with_targets=Gram.of(xp.hstack([design.gram.rows, family.y]))), solution
        x, fixed, eta = xp.stop_gradient((features.x, objective, solution.eta))
        if method != "secant" and not family.is_quadratic and features.span.rotation is None:
            shared = replace(shared, differs=(x != 0).astype(x.dtype))
        if method == "newton":
            return replace(shared, design=replace(design, gram=Gram.of(design.gram.rows))), solution
        shared = replace(shared, size=_objective.size(fixed, coordinates.u, eta))
        if method == "conjugate" and not family.is_quadratic:
            squares = xp.concatenate([x, fixed.design.gram.rows], axis=1) ** 2
            shared = replace(shared, squares=squares, diagonal=_hessian_diagonal(fixed, eta, squares))
        return shared, solution

    def _strength(self, regression: Regression) -> jax.Array:
        """A feature that is constant in a replicate, as a rare category may be, has its coefficient held at 0."""
        strength = self.features.penalty(regression.sample, regression.penalty.l2)
        if self.differs is None:
            return strength
        is_constant = dot(xp.stop_gradient(regression.sample.weight), self.differs) == 0
        as_on_all_rows = ratio(xp.ones_like(strength), xp.sum(self.design.coefs.rows**2, axis=1), 0)
        return strength + xp.where(is_constant & ~self.features.span.unused.any(), as_on_all_rows, 0)

    def _is_curved(self, objective: Objective[Whitened], u: jax.Array, eta: jax.Array | None) -> jax.Array:
        """The check of a replicate that never formed its Hessian."""

        def test(rows: Tree, weights: Tree) -> jax.Array:
            part = replace(objective.with_rows(rows), weights=weights)
            return is_stable(hessian_times(part, u, eta), u, self.coordinates.inverse, self.design.floor)

        if eta is None:
            return holds_for_rows(test, objective.rows, objective.weights)
        if self.squares is None or self.diagonal is None:
            return test(None, objective.weights)
        strength = objective.design.strength
        is_firm = xp.all(strength >= _FIRM * self.diagonal[: len(strength)])
        is_firm &= objective.family.holds_levels(eta, objective.weight)
        return xp.cond(
            any_in_batch(self.shareable & ~is_firm),
            lambda: test(None, objective.weights),
            lambda: xp.all(_hessian_diagonal(objective, eta, self.squares) >= STABLE * self.diagonal),
        )

    def _keeps_size(self, objective: Objective[Whitened], u: jax.Array, eta: jax.Array | None) -> jax.Array:
        """Whether the tolerance, which was set on all rows, suits this replicate."""

        def test(rows: Tree, weights: Tree) -> jax.Array:
            part = objective.with_rows(rows)
            own = size_of(part.family, part.predict(u) if eta is None else eta, weights.whole)
            return own + part.design.cost(part.design.coef(u)) >= _SHRUNK * self.size

        return holds_for_rows(test, objective.rows, objective.weights) if eta is None else test(None, objective.weights)

    def _iterated(self, objective: Objective[Whitened]) -> tuple[jax.Array, jax.Array, jax.Array]:
        rule: Rule = Newton()
        if self.method != "newton":
            least = xp.where(self.shareable, least_gain(self.size), xp.inf)
            rule = (Conjugate if self.method == "conjugate" else Secant)(self.coordinates.inverse, least)
        end = minimise(objective, rule, self.coordinates.u, _STEPS[self.method])
        exact = end.converged & self.shareable
        if self.method != "newton":
            fixed = xp.stop_gradient(objective)
            exact &= self._is_curved(fixed, end.u, end.eta) & self._keeps_size(fixed, end.u, end.eta)
        return *solved(objective, rule, end, exact), exact

    def solution(self, regression: Regression) -> Solution:
        family, _, sample = regression
        design = replace(self.design, strength=self._strength(regression))
        if self.with_targets is None:
            u, eta, exact = self._iterated(Objective(family, design, sample.weights))
        else:
            size = len(design.unused)
            gram = self.with_targets(sample.weights)
            u, exact = solve_if_stable(gram[:size, :size] + design.penalty_matrix, gram[:size, size:], design.floor)
            u = u.T
            eta = design.predict(u)
            exact &= self.shareable
        coef, level = self.coordinates.model(u)
        info = dict(self.coordinates.info)
        info["imprecise"] |= self.features.is_noisy(coef, 1.0)
        coef, level = map(family.lifted, self.features.shortest(sample, coef, level))
        return Solution(self.features.of_source(coef), level, self.features.origin, eta, info, exact)
