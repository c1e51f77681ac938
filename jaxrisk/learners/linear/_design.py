"""Designs: how the unknowns `u` of a smooth fit reach the features.

`u` has a row for each output, which begins with the intercept's entry. Every design gives

    predict(u)                 eta
    gradient(u, slope)         of the penalised objective, from the weighted slopes of the rows
    system(curvature, ...)     what `solve` needs to turn a gradient into a Newton step

Normal equations square the condition number, so they only give steps. Gradients come from the rows themselves.
"""

from functools import partial
from typing import Protocol

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import PRECISE
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable, solve_scaled, solve_tangent
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Number, Tree, pytree
from jaxrisk.learners.linear._family import Curvature

_FLOOR = 3e-5  # With less curvature than this share of the diagonal, steps are too rough to be trusted.


def floor_for(offset: jax.Array) -> jax.Array:
    """That share for features whose squared size is `offset` times their variance, and whose values are rounded."""
    return xp.stop_gradient(xp.maximum(_FLOOR, offset * (xp.finfo(offset.dtype).eps / PRECISE) ** 2))


class Design(Protocol):
    @property
    def floor(self) -> Number:
        """The least share of its scale that a system must keep in every direction."""

    def predict(self, u: jax.Array) -> jax.Array: ...

    def sums(self, slope: jax.Array) -> jax.Array:
        """The loss's part of the gradient."""

    def shrinkage(self, u: jax.Array) -> jax.Array:
        """The penalty's part."""

    def level_curvature(self, weight: jax.Array) -> Number:
        """The size of the intercept's entry in the Hessian."""

    def system(self, curvature: Curvature, weight: jax.Array, pins: jax.Array | None) -> Tree:
        """`pins`, of shape `(k, k)`, is added to the intercepts' entries."""

    def solve(self, system: Tree, gradient: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
        """The step that takes the gradient to 0, and whether the system was stable."""

    def response(self, system: Tree, weight: jax.Array, gradient: jax.Array) -> jax.Array:
        """That step for a derivative, which must be linear in the gradient as far as JAX can see."""


def _as_matrix(blocks: jax.Array, penalty: jax.Array, pins: jax.Array | None) -> jax.Array:
    outputs, _, size, _ = blocks.shape
    blocks += np.eye(outputs, dtype=bool)[:, :, None, None] * penalty
    if pins is not None:
        blocks += pins[:, :, None, None] * (np.arange(size**2) == 0).reshape(size, size)
    return blocks.swapaxes(1, 2).reshape(outputs * size, -1)


def _as_columns(gradient: jax.Array, matrix: jax.Array) -> jax.Array:
    """One right-hand side, or one for each output if they share the matrix."""
    return -gradient.reshape(-1, len(matrix)).T


@pytree
class Whitened:
    """Columns in a `Basis`, round some coefficients. The Hessian there is the identity, and a replicate's near it."""

    gram: Gram
    offset: jax.Array | None  # `eta` at u = 0.
    coefs: Gram  # Its rows take `u` to the coefficients of the features,
    centre: Number  # which are these at u = 0.
    strength: jax.Array
    unused: jax.Array
    floor: Number = 0.0

    def moved(self, step: jax.Array) -> jax.Array:
        return dot(step, self.gram.rows.T)

    def predict(self, u: jax.Array) -> jax.Array:
        return self.moved(u) if self.offset is None else self.offset + self.moved(u)

    def sums(self, slope: jax.Array) -> jax.Array:
        return dot(slope, self.gram.rows)

    def coef(self, u: jax.Array) -> jax.Array:
        return self.centre + dot(u, self.coefs.rows.T)

    def cost(self, coef: jax.Array) -> jax.Array:
        return xp.sum((xp.sqrt(self.strength) * coef) ** 2) / 2

    def shrinkage(self, u: jax.Array) -> jax.Array:
        return dot(self.strength * self.coef(u), self.coefs.rows) + self.unused * u

    @property
    def penalty_matrix(self) -> jax.Array:
        """Without a table, a strength of 0 also cancels rows whose products would overflow."""
        gram = partial(plain_gram, self.coefs.rows) if self.coefs.table is None else self.coefs
        return gram(self.strength) + xp.diag(self.unused)

    def level_curvature(self, weight: jax.Array) -> Number:
        return 1.0

    def system(self, curvature: Curvature, weight: jax.Array, pins: jax.Array | None) -> jax.Array:
        blocks = curvature.blocks(self.gram, weight) - curvature.coupling(self.gram.rows.T)
        return _as_matrix(blocks, self.penalty_matrix, pins)

    def solve(self, system: jax.Array, gradient: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
        step, stable = solve_if_stable(system, _as_columns(gradient, system), floor)
        return step.T.reshape(gradient.shape), stable

    def response(self, system: jax.Array, weight: jax.Array, gradient: jax.Array) -> jax.Array:
        return solve_tangent(system, _as_columns(gradient, system)).T.reshape(gradient.shape)


@pytree
class OwnGram:
    """As `Gram`, of columns that only one replicate has. A batch is quicker with the rows along the last axis."""

    columns: jax.Array

    @property
    def rows(self) -> jax.Array:
        return self.columns.T

    def __call__(self, weight: jax.Array) -> jax.Array:
        return dot(self.columns * weight, self.columns.T)


@pytree
class Mapped:
    """Ones and the features, as some columns times a matrix. A batch shares every product with shared columns."""

    gram: Gram | OwnGram
    matrix: jax.Array | None  # None if the features are those columns.
    penalty: jax.Array  # A matrix.
    floor: Number

    def on_columns(self, u: jax.Array) -> jax.Array:
        return u if self.matrix is None else dot(u, self.matrix.T)

    def predict(self, u: jax.Array) -> jax.Array:
        return dot(self.on_columns(u), self.gram.rows.T)

    def sums(self, slope: jax.Array) -> jax.Array:
        sums = dot(slope, self.gram.rows)
        return sums if self.matrix is None else dot(sums, self.matrix)

    def shrinkage(self, u: jax.Array) -> jax.Array:
        return dot(u, self.penalty)

    def level_curvature(self, weight: jax.Array) -> Number:
        return xp.stop_gradient(weight.sum()) / 4

    def system(self, curvature: Curvature, weight: jax.Array, pins: jax.Array | None) -> tuple[jax.Array, Number]:
        """The matrix, and by what factor its rounding errors exceed the usual."""
        grams = curvature.blocks(self.gram, weight)
        blocks = grams - curvature.coupling(self.gram.rows.T)
        if self.matrix is not None:
            blocks = dot(self.matrix.T, dot(blocks, self.matrix))
        matrix = _as_matrix(blocks, self.penalty, pins)
        if self.matrix is None and type(curvature) is Curvature:
            return matrix, 1.0
        # An entry that is a small difference of large terms has lost digits to them.
        sizes = xp.stack([xp.diagonal(grams[k, k]) for k in range(len(grams))])
        sizes = sizes if self.matrix is None else dot(sizes, self.matrix**2)
        return matrix, xp.maximum(xp.stop_gradient(ratio(sizes.ravel(), xp.diagonal(matrix), 0)).max(), 1)

    def solve(
        self, system: tuple[jax.Array, Number], gradient: jax.Array, floor: Number
    ) -> tuple[jax.Array, jax.Array]:
        matrix, factor = system
        step, stable = solve_scaled(matrix, _as_columns(gradient, matrix), floor * factor)
        return step.T.reshape(gradient.shape), stable

    def response(self, system: tuple[jax.Array, Number], weight: jax.Array, gradient: jax.Array) -> jax.Array:
        return solve_tangent(system[0], _as_columns(gradient, system[0])).T.reshape(gradient.shape)


@pytree
class Dual:
    """For more features than rows: the coefficients are a combination `a` of the rows, and `u` is `(intercept, a)`.

    In place of a gradient it has the conditions of the optimum: `sum(a) = 0` and `strength * a + weight * slope = 0`.
    """

    x: jax.Array
    stretch: jax.Array  # The inverse square of each feature's scale.
    products: jax.Array  # Between the rows.
    strength: jax.Array
    floor: Number

    def coef(self, u: jax.Array) -> jax.Array:
        return dot(u[:, 1:], self.x) * self.stretch

    def predict(self, u: jax.Array) -> jax.Array:
        return dot(self.coef(u), self.x.T) + u[:, :1]

    def sums(self, slope: jax.Array) -> jax.Array:
        return xp.pad(slope, ((0, 0), (1, 0)))

    def shrinkage(self, u: jax.Array) -> jax.Array:
        return xp.column_stack([u[:, 1:].sum(axis=1), self.strength * u[:, 1:]])

    def level_curvature(self, weight: jax.Array) -> Number:
        return 1.0

    def system(self, curvature: Curvature, weight: jax.Array, pins: jax.Array | None) -> tuple[jax.Array, ...]:
        root = safe_sqrt(weight * curvature.of_rows)
        # As `a` sums to 0, a constant added to the products only moves the intercept. It keeps the matrix regular.
        constant = dot(root, xp.diagonal(self.products)) / root.sum() / len(root)
        return root[:, None] * (self.products + constant) * root + xp.diag(self.strength * (root > 0)), root, constant

    @staticmethod
    def _with_intercept(step: jax.Array, per_level: jax.Array, total: jax.Array, constant: jax.Array) -> jax.Array:
        """`step` is that of `a` at a fixed intercept, and each unit of intercept takes `per_level` from it.

        The intercept moves until `a`, whose sum is now `total`, sums to 0.
        """
        level = ratio(step.sum(axis=1) + total, per_level.sum(), 0)
        return xp.column_stack([level - constant * total, step - level[:, None] * per_level])

    def solve(self, system: tuple[jax.Array, ...], gradient: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
        matrix, root, constant = system
        solved, stable = solve_scaled(matrix, xp.column_stack([ratio(-gradient[:, 1:], root, 0).T, root]), floor)
        return self._with_intercept(root * solved[:, :-1].T, root * solved[:, -1], gradient[:, 0], constant), stable

    def response(self, system: tuple[jax.Array, ...], weight: jax.Array, gradient: jax.Array) -> jax.Array:
        """In a derivative, rows of weight 0 have a gradient too."""
        matrix, root, constant = system
        absent = xp.where(weight == 0, -ratio(gradient[:, 1:], self.strength, 0), 0)
        rhs = ratio(-gradient[:, 1:], root, 0) - root * dot(absent, self.products)
        step, per_level = (root * solve_tangent(matrix, side.T).T for side in (rhs, root[None]))
        total = gradient[:, 0] + absent.sum(axis=1)
        return self._with_intercept(step, per_level[0], total, constant).at[:, 1:].add(absent)
