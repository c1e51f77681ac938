"""The sparse objective, and the exact minimum of its parabola: a weighted lasso on standardised features."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import STABLE, Rounding, compressed, least_square, lengths, nonzero
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Tree, pytree, take
from jaxrisk.learners.linear._active_set import Correlations, LassoSolution, Tall, Wide, quick
from jaxrisk.learners.linear._family import Family
from jaxrisk.learners.linear._pivots import pivoted

_LONGEST = 1e3  # Of a row's working residual. More curvature than it has only shortens a step.


class Sums(NamedTuple):
    """What gives a batch the moments of the shared rows."""

    products: Gram | jax.Array  # Or only their squares.
    least_square: jax.Array


@pytree
class SparseObjective:
    """The unknowns `u` have a row for each output: its intercept, then the coefficients of `rows`."""

    family: Family
    rows: jax.Array
    weights: Weights
    l1: jax.Array  # For each coefficient,
    l2: jax.Array | None  # and for each feature.
    sums: Sums | None  # If the rows are shared.
    stored: jax.Array | None  # In a plain fit: the features as they were rounded, before they were centred.

    def predict(self, u: jax.Array) -> jax.Array:
        return dot(u[:, 1:], self.rows.T) + u[:, :1]

    def cost(self, u: jax.Array) -> jax.Array:
        cost = xp.sum(self.l1 * xp.abs(u[:, 1:]))
        return cost if self.l2 is None else cost + xp.sum((xp.sqrt(self.l2) * u[:, 1:]) ** 2) / 2

    def value(self, u: jax.Array, eta: jax.Array) -> jax.Array:
        return self.family.value(eta, self.weights.whole) + self.cost(u)

    def gradient(self, u: jax.Array) -> jax.Array:
        """In the coefficients that are not 0."""
        slope = self.weights.whole * self.family.derivatives(self.predict(u))[0]
        shrinkage = self.l1 * xp.sign(u[:, 1:]) + (0 if self.l2 is None else self.l2 * u[:, 1:])
        return xp.column_stack([slope.sum(axis=1), dot(slope, self.rows) + shrinkage])


class Proposal(NamedTuple):
    u: jax.Array
    solved: jax.Array  # It minimises the parabola, to rounding.
    imprecise: jax.Array
    kept_digits: jax.Array  # The moments did, which came from the shared sums.
    magnitude: jax.Array  # The sum of the sizes of the terms of `eta`, whose rounding errors add up.


class Moments(NamedTuple):
    """Of some columns under weights that sum to 1."""

    mean: jax.Array
    deviation: jax.Array
    kept_digits: jax.Array

    @staticmethod
    def of(columns: jax.Array, mass: jax.Array) -> "Moments":
        mean = dot(mass, columns)
        return Moments(mean, lengths(columns - mean, mass), xp.array(True))

    @staticmethod
    def from_sums(mean: jax.Array, square: jax.Array, least: jax.Array, share: float = 0.1) -> "Moments":
        """Far from the shared origin, the difference of squares loses digits."""
        kept_digits = xp.all((square >= least) & (square - mean**2 >= share * square))
        return Moments(mean, safe_sqrt(xp.where(kept_digits, square - mean**2, 0)), kept_digits)


class _Lasso(NamedTuple):
    """Features and targets, standardised. A squared penalty counts as a row for each feature, and adds to its scale."""

    x: Moments
    y: Moments
    total: jax.Array  # Of the weights.
    ridge: jax.Array | None  # The squared penalty on each standardised feature.
    correlations: Correlations
    targets: jax.Array  # As those take them.

    @staticmethod
    def of(objective: SparseObjective, weights: Weights, y: jax.Array) -> "_Lasso":
        rows = objective.rows
        sums = objective.sums
        mass = weights.whole / weights.whole.sum()
        products = None
        if sums is None:
            total = weights.whole.sum()
            of_x = Moments.of(rows, mass)
            of_y = Moments.of(y, mass)
        else:

            def sums_of(weight: jax.Array, rows: jax.Array, y: jax.Array) -> Tree:
                return weight.sum(), dot(weight, rows), dot(weight, y), dot(weight, y**2), dot(weight * y.T, rows)

            total, *others = weights.summed(sums_of, rows, y)
            mean, y_mean, y_square, cross = (part / total for part in others)
            products = sums.products(weights) / total if isinstance(sums.products, Gram) else None
            square = dot(mass, sums.products) if products is None else xp.diagonal(products)
            if objective.family.is_quadratic:
                of_x = Moments.from_sums(mean, square, sums.least_square)
                of_y = Moments.from_sums(y_mean, y_square, least_square(y))
            else:  # The next step makes up for the errors of this one.
                of_x = Moments.from_sums(mean, square, sums.least_square, STABLE)
                of_y = Moments(y_mean, y_square, xp.array(True))
        if not objective.family.is_quadratic:
            of_y = of_y._replace(deviation=xp.ones_like(of_y.mean))
        ridge = None
        if objective.l2 is not None:
            of_x = of_x._replace(deviation=lengths(xp.stack([of_x.deviation, safe_sqrt(objective.l2 / total)])))
            ridge = objective.l2 / total / nonzero(of_x.deviation) / nonzero(of_x.deviation)
        x_factor, y_factor = (ratio(xp.ones_like(each.mean), each.deviation, 0) for each in (of_x, of_y))
        targets = ((y - of_y.mean) * y_factor).T
        if ridge is None and rows.shape[1] > len(rows):
            wide = Wide(rows, x_factor, mass)
            if sums is None:
                wide = Wide((rows - of_x.mean) * x_factor, xp.sign(x_factor), mass)
            return _Lasso(of_x, of_y, total, None, wide, targets)
        if products is None:
            standardised = (rows - of_x.mean) * x_factor
            matrix = plain_gram(standardised, mass)
            targets = dot(targets * mass, standardised)
        else:
            matrix = xp.where(of_x.kept_digits, products - xp.outer(mean, mean), 0) * x_factor * x_factor[:, None]
            targets = (cross - xp.outer(y_mean, mean)) * x_factor * y_factor[:, None]
        return _Lasso(of_x, of_y, total, ridge, Tall(matrix if ridge is None else matrix + xp.diag(ridge)), targets)

    def pivoted(self, objective: SparseObjective, mass: jax.Array, y: jax.Array, penalty: jax.Array) -> LassoSolution:
        """`y` are the whole targets, less their means."""
        features = penalty.shape[1]
        deviation = xp.concatenate([self.x.deviation, lengths(y, mass)])
        unit = nonzero(deviation)
        rows = xp.sqrt(mass)[:, None] * xp.hstack([objective.rows - self.x.mean, y]) / unit
        if self.ridge is not None:
            rows = xp.concatenate([rows, xp.pad(xp.diag(xp.sqrt(self.ridge)), ((0, 0), (0, y.shape[1])))])
        rows = compressed(rows)
        rounding = Rounding.of(xp.hstack([objective.stored, y]), mass, unit, xp.sign(deviation))
        stretches = unit[features:] / nonzero(self.y.deviation)

        def of_target(target: jax.Array) -> LassoSolution:
            place = xp.append(xp.arange(features), features + target)
            found = pivoted(rows[:, place], take(rounding, place), penalty[target] / stretches[target])
            return found._replace(u=found.u * stretches[target])

        return xp.map(of_target, xp.arange(len(penalty)))


def _for_targets(fn: Callable[..., Tree], *stacks: jax.Array) -> Tree:
    """On CPU, an axis of length 1 makes the solver's small sums many times slower."""
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(*(stack[0] for stack in stacks)))
    return xp.vmap(fn)(*stacks)


def active_set_step(objective: SparseObjective, u: jax.Array, eta: jax.Array) -> Proposal:
    """For outputs that share their curvature. Only a loss that is not quadratic has a `u` other than 0."""
    is_quadratic = objective.family.is_quadratic
    weights = objective.weights
    residual = objective.family.y
    if not is_quadratic:
        slope, curvature = objective.family.derivatives(eta)
        steepness = xp.maximum(curvature.of_rows, xp.abs(slope[0]) / _LONGEST)
        weights = Weights.of(weights.whole * steepness)
        residual = ratio(-slope, steepness, 0).T
    lasso = _Lasso.of(objective, weights, residual)
    x_unit = nonzero(lasso.x.deviation)
    y_unit = nonzero(lasso.y.deviation)[:, None]
    penalty = objective.l1 / lasso.total / x_unit / y_unit
    correlations = lasso.correlations
    targets = lasso.targets
    if not is_quadratic:
        start = u[0, 1:] * lasso.x.deviation
        correlations = cast(Tall, correlations)._replace(start=start)  # Only a lasso has no `l2`.
        targets -= 0 if lasso.ridge is None else lasso.ridge * start
    found = _for_targets(partial(quick, correlations), targets, penalty)
    if objective.stored is not None:

        def from_rows() -> LassoSolution:
            whole = residual - lasso.y.mean + dot(objective.rows - lasso.x.mean, u[:, 1:].T)
            return lasso.pivoted(objective, weights.whole / lasso.total, whole, penalty)

        found = when(~found.converged.all(), from_rows, found)
    coef = found.u * y_unit / x_unit
    level = u[:, 0] + lasso.y.mean - dot(coef - u[:, 1:], lasso.x.mean)
    kept_digits = lasso.x.kept_digits & lasso.y.kept_digits
    magnitude = xp.abs(found.u).sum() + xp.abs(level).sum()
    return Proposal(
        xp.column_stack([level, coef]), found.converged.all(), found.imprecise.any(), kept_digits, magnitude
    )
