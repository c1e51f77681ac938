"""A family: the targets, and their convex loss as a function of the linear predictor `eta`, of shape `(outputs, n)`.

Solvers see a family in units of its own, in which a change of 1 in `eta` is large and a row's loss is about 1:

    linear predictor = level + unit * eta        loss = loss_unit * self.loss(eta)

So one set of tolerances serves every family.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, sum_of_few, weighted_sum
from jaxrisk._pytree import Flag, Number, Tree, pytree
from jaxrisk.learners._model import Linear
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._features import is_coarse

LEAST_CURVATURE = 1e-26  # It keeps a basis alive where every row is fitted perfectly.


@pytree
class Curvature:
    """Second derivatives by `eta`, for a unit of weight. Here each row has one number, which all outputs share."""

    of_rows: jax.Array  # In a subclass: the mean of a row's diagonal. A quadratic loss has one number for all rows.

    def times(self, change: jax.Array) -> jax.Array:
        return self.of_rows * change

    def along(self, change: jax.Array) -> jax.Array:
        """Each row's second derivative in this direction."""
        return sum_of_few(change * self.times(change))

    def blocks(self, gram: Callable[[jax.Array], jax.Array], weight: jax.Array) -> jax.Array:
        """The Hessian by some columns' coefficients, `(k, k, columns, columns)`, from their weighted Gram matrices."""
        return gram(weight * self.of_rows)[None, None]

    def coupling(self, columns: jax.Array) -> Number:
        """What those blocks overstate, if a row's loss depends on other rows. `columns` has shape `(columns, n)`."""
        return 0


class Penalty(NamedTuple):
    """`sum(l2 * coef**2) / 2 + sum(l1 * abs(coef))`, beside the weighted sum of the losses. It spares the intercept."""

    l2: Any  # An array. None only beside an `l1`.
    l1: Any = None


@pytree
class Family:
    """A new one needs `loss` and `derivatives`. The rest serves a loss of each row alone, with one output."""

    y: Tree  # With the rows along the first axis.

    is_quadratic = False
    is_by_rows = True  # A row's loss depends on its own `eta` alone.
    least_residual = 1e-4  # A closer fit is not expected to keep the digits of its residuals.

    def loss(self, eta: jax.Array) -> jax.Array:
        """Of each row."""
        raise NotImplementedError

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        """By `eta`. They stay finite for a wild row of weight 0."""
        raise NotImplementedError

    def value(self, eta: jax.Array, weight: jax.Array) -> jax.Array:
        return weighted_sum(self.loss(eta), weight)

    @property
    def level(self) -> Number:
        return 0.0

    @property
    def unit(self) -> Number:
        return 1.0

    @property
    def loss_unit(self) -> Number:
        return 1.0

    def in_own_units(self, penalty: Penalty) -> Penalty:
        factor = self.unit / self.loss_unit
        l2 = None if penalty.l2 is None else penalty.l2 * factor * self.unit
        return Penalty(l2, None if penalty.l1 is None else penalty.l1 * factor)

    @property
    def outputs(self) -> int:
        return 1

    @property
    def contrasts(self) -> np.ndarray | None:
        """`(outputs, k)`, if the smooth solver is to find only so many rows of coefficients."""
        return None

    def lifted(self, u: jax.Array) -> jax.Array:
        """With a row for each output."""
        return u if self.contrasts is None else dot(self.contrasts.astype(u.dtype), u)

    def lowered(self, sums: jax.Array) -> jax.Array:
        """A gradient by those rows, as one by the contrasts."""
        return sums if self.contrasts is None else dot(self.contrasts.T.astype(sums.dtype), sums)

    @property
    def is_coupled(self) -> bool:
        """Whether the Hessian is more than one weighted Gram matrix of the features."""
        return not self.is_by_rows or self.contrasts is not None

    @property
    def flat_levels(self) -> jax.Array | None:
        """`(k, k)`: a sum of outer products of the changes of the intercepts that leave the loss as it is."""
        return None

    @property
    def is_trivial(self) -> Flag:
        """Whether the predictions are the same whatever the coefficients, as when one class is all there is."""
        return xp.array(False)

    @property
    def start(self) -> jax.Array | None:
        """An `eta` from which undamped Newton steps converge as a rule. None is 0."""
        return None

    def bound_to(self, sample: Sample) -> tuple["Family", Sample]:
        """The family under these weights, and the sample with its rows in the family's order."""
        return self, sample

    def holds_levels(self, eta: jax.Array, weight: jax.Array) -> Flag:
        """Whether the mean curvature of the rows vouches for that of every intercept."""
        return self.is_by_rows

    def residual_size(self, eta: jax.Array, weight: jax.Array) -> Number:
        """On the scale of `eta`: what its rounding errors are measured against. Counts near a million leave 0.001."""
        if self.least_residual == 1:
            return 1.0
        slope, curvature = self.derivatives(xp.stop_gradient(eta))
        size = ratio(dot(xp.abs(slope), weight), dot(curvature.of_rows * xp.ones_like(weight), weight), 1)
        return xp.clip(size, self.least_residual, 1)

    def is_convex(self, eta: jax.Array, weight: jax.Array) -> Flag:
        """As far as the training rows show."""
        return True

    def is_coarse(self, model: Linear, spread: Number) -> jax.Array:
        """Whether predictions that vary by `spread` lose too many digits to their size."""
        return is_coarse(self.level, spread)

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        """The model and the predictions as users get them. Both come with a last axis of outputs."""
        return model.mapped(lambda part: part[..., 0]), linear[:, 0]
