"""The smooth objective, of a family and a design, and the one test of its optimum.

    f(u) = sum(weight * loss(eta)) + sum(l2 * coef**2) / 2

A small gradient proves nothing where the curvature is small too, as along nearly collinear columns. So a fit is optimal
once the Newton step that remains is negligible: it gains next to nothing, or moves no training row's `eta`.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, sum_of_few
from jaxrisk._pytree import Number, Tree, pytree, replace
from jaxrisk.data._arrays import float_type
from jaxrisk.learners.linear._design import Design, Whitened
from jaxrisk.learners.linear._family import Family

D = TypeVar("D", bound=Design)

SETTLED = 1e-3  # The most that a last Newton step may move `eta`. What remains after it is far less.


def least_gain(size: Number, dtype: Tree = None) -> Number:
    """The squared Newton decrement that is negligible beside an objective of this `size_of`."""
    return float(xp.finfo(dtype or float_type()).eps) ** 1.3 * size


def size_of(family: Family, eta: jax.Array, weight: jax.Array) -> jax.Array:
    """How much of the loss is left to fit. It falls with the residuals, whatever constant the loss has."""
    slope, curvature = family.derivatives(eta)
    slopes = dot(weight, sum_of_few(xp.abs(slope)))
    curvatures = dot(weight, curvature.of_rows * xp.ones_like(weight))
    return slopes * xp.minimum(ratio(slopes, curvatures, 1), 1) + 1e-4 * curvatures


def largest_move(change: jax.Array, weight: jax.Array) -> jax.Array:
    """Of a training row, for each output."""
    return xp.max(xp.abs(change) * xp.sign(weight), axis=1)


@pytree
class Objective(Generic[D]):
    family: Family
    design: D
    weights: Weights

    @property
    def weight(self) -> jax.Array:
        return self.weights.whole

    def predict(self, u: jax.Array) -> jax.Array:
        return self.design.predict(self.family.lifted(u))

    @property
    def pins(self) -> jax.Array | None:
        """A penalty on the changes of the intercepts that the loss does not feel, which keeps the Hessian regular."""
        flat = self.family.flat_levels
        return None if flat is None else flat * self.design.level_curvature(self.weight)

    def with_penalty(self, u: jax.Array, sums: jax.Array) -> jax.Array:
        gradient = self.family.lowered(sums) + self.design.shrinkage(u)
        pins = self.pins
        return gradient if pins is None else gradient + xp.pad(dot(pins, u[:, :1]), ((0, 0), (0, u.shape[1] - 1)))

    def gradient(self, u: jax.Array, slope: jax.Array) -> jax.Array:
        return self.with_penalty(u, self.design.sums(self.weight * slope))

    def gradient_at(self, u: jax.Array) -> jax.Array:
        """In one pass over the rows, which goes by blocks if they are many."""
        return self.with_penalty(u, self.summed(lambda part: part.family.derivatives(part.predict(u))[0]))

    def summed(self, slopes: Callable[["Objective"], jax.Array]) -> jax.Array:
        """The design's sums of the weighted `slopes(objective of some rows)`."""

        def of_rows(weight: jax.Array, rows: Tree) -> jax.Array:
            part = self.with_rows(rows)
            return part.design.sums(weight * slopes(part))

        return self.weights.summed(of_rows, self.rows) if self.rows else of_rows(self.weight, None)

    @property
    def rows(self) -> Tree:
        """All that has an entry for each row, along the first axis. None if the rows cannot be taken apart."""
        design = self.design
        if not isinstance(design, Whitened) or not self.family.is_by_rows:
            return None
        return self.family.y, design.gram.rows, None if design.offset is None else design.offset.T

    def with_rows(self, rows: Tree) -> "Objective[D]":
        """Of some of `rows`."""
        if rows is None:
            return self
        y, columns, offset = rows
        gram = replace(self.design.gram, rows=columns, table=None)  # type: ignore[attr-defined]
        design = replace(self.design, gram=gram, offset=None if offset is None else offset.T)
        return replace(self, family=replace(self.family, y=y), design=design)


def value(objective: Objective[Whitened], u: jax.Array, eta: jax.Array) -> jax.Array:
    return objective.family.value(eta, objective.weight) + objective.design.cost(objective.design.coef(u))


def size(objective: Objective[Whitened], u: jax.Array, eta: jax.Array) -> jax.Array:
    """What the tolerance is relative to. The floor ends a fit whose objective may tend to 0."""
    design = objective.design
    has_minimum = design.strength.any() & ~objective.family.is_trivial
    floor = xp.where(has_minimum | objective.family.is_quadratic, 0, 1e-6 * objective.weight.sum())
    return size_of(objective.family, eta, objective.weight) + design.cost(design.coef(u)) + floor


def hessian_times(objective: Objective[Whitened], u: jax.Array, eta: jax.Array | None) -> Callable[..., jax.Array]:
    """The product with the Hessian at `u`. Without its `eta`, that is worked out block by block for each product."""
    linear = replace(objective, design=replace(objective.design, centre=0.0))
    held = None if eta is None else objective.family.derivatives(eta)[1]

    def product(step: jax.Array) -> jax.Array:
        def slopes(part: Objective[Whitened]) -> jax.Array:
            curvature = held or part.family.derivatives(part.predict(u))[1]
            return curvature.times(part.design.moved(part.family.lifted(step)))

        sums = linear.summed(slopes) if held is None else linear.design.sums(linear.weight * slopes(linear))
        return linear.with_penalty(step, sums)

    return product
