"""Fits by their own normal equations, for when no basis can be shared or none would be repaid.

They are exact if those equations are well conditioned, and rounding does not show beside the residuals.
"""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.conditioning import NOISIEST, anchor, least_square, nonzero, subtract
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Number, Tree, pytree
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._design import Design, Dual, Mapped, OwnGram, floor_for
from jaxrisk.learners.linear._family import Family
from jaxrisk.learners.linear._features import COARSEST
from jaxrisk.learners.linear._objective import SETTLED, Objective
from jaxrisk.learners.linear._regression import Regression, Solution, healthy_info
from jaxrisk.learners.linear._smooth import Newton, minimise, solved

_STEPS = 25


class _Found(NamedTuple):
    u: jax.Array
    eta: jax.Array
    exact: jax.Array


def _by_newton(regression: Regression, design: Design, unknowns: int, start: jax.Array | None) -> _Found:
    family = regression.family
    weight = regression.sample.weight
    objective = Objective(family, design, Weights.of(weight))
    tolerance: Number = SETTLED
    if family.is_quadratic:  # The family's unit may be that of a wild row which this sample lacks.
        tolerance = SETTLED / 10 * xp.sqrt(dot(weight, family.y**2) / weight.sum())
    rule = Newton(family.start if start is None else start, tolerance)
    end = minimise(objective, rule, xp.zeros((regression.unknown_rows, unknowns), weight.dtype), _STEPS)
    return _Found(*solved(objective, rule, end, end.converged), end.converged)


def _on_columns(
    regression: Regression, design: Mapped, squares: jax.Array, start: jax.Array | None
) -> tuple[jax.Array, jax.Array, _Found]:
    """The coefficients and the intercepts. `squares` are the columns' mean squares before they were centred."""
    family = regression.family
    found = _by_newton(regression, design, len(design.penalty), start)
    u = family.lifted(found.u)
    if family.least_residual < COARSEST:  # Beside larger residuals, the design's floor sees to the rounding.
        noise = xp.finfo(u.dtype).eps * xp.sqrt(dot(design.on_columns(u)[:, 1:] ** 2, squares))
        is_clean = xp.all(noise <= NOISIEST * family.residual_size(found.eta, regression.sample.weight))
        found = found._replace(exact=found.exact & is_clean)
    return u[:, 1:], u[:, 0], found


def _scale(sample: Sample) -> Number:
    return 1.0 if sample.scaling is None else sample.scaling.scale


def _penalty_matrix(strength: jax.Array, features: int) -> jax.Array:
    return xp.diag(xp.pad(xp.broadcast_to(strength, (features,)), (1, 0)))


def own_columns(regression: Regression) -> Solution:
    """From the sample alone."""
    family, penalty, sample = regression
    mass = sample.weight / sample.weight.sum()
    first = xp.stop_gradient(sample.source[xp.argmax(mass)])  # Less this, a constant column is exactly 0.
    x = (sample.source - first).T
    shift = xp.stop_gradient(dot(x, mass))
    x -= shift[:, None]
    origin = first + shift
    variance = xp.stop_gradient(dot(x**2, mass))
    underflows = (dot(xp.abs(x), mass) > 0) & (variance < xp.finfo(x.dtype).tiny ** 0.75)
    floor = floor_for(xp.max(xp.where(underflows, xp.inf, ratio(origin**2, variance, 0))))
    gram = OwnGram(xp.pad(x, ((1, 0), (0, 0)), constant_values=1))
    design = Mapped(gram, None, _penalty_matrix(penalty.l2 * _scale(sample) ** 2, len(x)), floor)
    coef, level, (_, eta, exact) = _on_columns(regression, design, variance + origin**2 / 16, None)
    return Solution(coef, level, origin, eta, healthy_info(family, exact), exact)


@pytree
class SharedGram:
    """What replicates share if their features are a linear map of the same columns, or those columns scaled."""

    family: Family | None  # None if each replicate has other targets.
    gram: Gram  # Of ones and those columns, which are centred and no larger than 1.
    least_square: jax.Array
    origin: Tree  # Of the source, and its unit. Both are None after a feature map, which has its own.
    unit: Tree
    redundancy: Tree  # After a map: the penalty on each redundant combination of its features.
    start: jax.Array | None = None  # An `eta` near that of any replicate.

    @staticmethod
    def of(family: Family | None, sample: Sample) -> "SharedGram":
        origin = unit = redundancy = None
        if sample.feature_map is None:
            origin = anchor(sample.source, sample.weight)
            columns = subtract(sample.source, origin)
            unit = nonzero(xp.stop_gradient(xp.abs(columns).max(axis=0)))
            columns /= unit
        else:
            columns = sample.feature_map.source
            # The best or shortest coefficients are orthogonal to a redundant combination, so a penalty on it changes
            # nothing but the condition number.
            squares = dot(dot(sample.weight, columns**2), sample.feature_map.matrix**2)
            sizes = ratio(sample.feature_map.redundant**2, squares, 0).sum(axis=1)
            redundancy = xp.stop_gradient(ratio(xp.ones_like(sizes), 4 * sizes, 0))
        gram = Gram.of(xp.pad(columns, ((0, 0), (1, 0)), constant_values=1))
        return SharedGram(family, gram, least_square(columns), origin, unit, redundancy)

    def solution(self, regression: Regression) -> Solution:
        family, penalty, sample = regression
        weight = sample.weight
        feature_map = sample.feature_map
        squares = xp.stop_gradient(dot(weight, self.gram.rows[:, 1:] ** 2) / weight.sum())
        if feature_map is None:
            offsets = (self.origin / self.unit) ** 2
            matrix = None
            penalties = _penalty_matrix(penalty.l2 * (_scale(sample) / self.unit) ** 2, len(squares))
        else:
            offsets = feature_map.origin**2
            matrix = xp.pad(feature_map.matrix, (1, 0)) + xp.outer(
                *(xp.arange(1 + n) == 0 for n in feature_map.matrix.shape)
            )
            penalties = _penalty_matrix(penalty.l2, len(feature_map.offset))
            if penalty.l2.ndim == 0:
                penalties += xp.pad(plain_gram(feature_map.redundant, self.redundancy), (1, 0))
        floor = floor_for(xp.max(xp.where(squares >= self.least_square, ratio(offsets, squares, 0), xp.inf)))
        design = Mapped(self.gram, matrix, penalties, floor)
        coef, level, (_, eta, exact) = _on_columns(regression, design, squares + offsets / 16, self.start)
        if feature_map is None:
            return Solution(coef / self.unit, level, self.origin, eta, healthy_info(family, exact), exact)
        return Solution(coef, level, feature_map.offset, eta, healthy_info(family, exact), exact)


@pytree
class SharedRows:
    """What the replicates of wide data share. A basis would not do, since each loses most of its directions."""

    family: Family | None
    origin: jax.Array
    x: jax.Array  # The source less its origin.
    products: jax.Array | Gram  # Between rows. After a scaling they depend on the scales.
    start: jax.Array | None = None

    @staticmethod
    def of(family: Family | None, sample: Sample, for_one: bool = False) -> "SharedRows":
        origin = anchor(sample.source, sample.weight)
        x = subtract(sample.source, origin)
        if sample.scaling is None or for_one:
            return SharedRows(family, origin, x, dot(x * _scale(sample) ** -2, x.T))
        return SharedRows(family, origin, x, Gram.of(x.T))

    def design(self, sample: Sample, strength: jax.Array) -> Dual:
        stretch = xp.ones_like(self.origin) * _scale(sample) ** -2
        products = self.products(stretch) if isinstance(self.products, Gram) else self.products
        spread = dot(sample.weight, xp.diagonal(products)) / sample.weight.sum()
        offset = xp.where(spread > xp.finfo(spread.dtype).tiny ** 0.75, dot(self.origin**2, stretch) / spread, xp.inf)
        return Dual(self.x, stretch, products, strength, floor_for(offset))

    def solution(self, regression: Regression) -> Solution:
        design = self.design(regression.sample, regression.penalty.l2)
        u, eta, exact = _by_newton(regression, design, 1 + len(self.x), self.start)
        return Solution(design.coef(u), u[:, 0], self.origin, eta, healthy_info(regression.family, exact), exact)
