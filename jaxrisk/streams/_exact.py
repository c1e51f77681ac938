"""The ledgers that lose nothing: of a loss for each row, of the confusion matrix, and of squared residuals."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.losses._classification import class_scores, usable
from jaxrisk.losses._confusion import marks
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.losses._regression import residuals
from jaxrisk.losses._scores import ClassScore
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._moments import Moments
from jaxrisk.streams._ledger import MOST_PARTS, Census, Ledger, jackknifed, weighted
from jaxrisk.streams._sums import Sums

_PARTS = 256  # For a score. With more, float32 would not resolve what one part moves it by on 1e9 rows.
_PARTS_OF_MANY_CLASSES = 64
_MOST_OFFSET = 1e4  # Of a mean square over the variance that is taken from it.


@pytree
class LossLedger(Ledger):
    sums: Sums  # The weights, and the weighted losses.

    @staticmethod
    def empty() -> "LossLedger":
        return LossLedger(Sums.zeros(MOST_PARTS, 2))

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
        return weighted(weight, jnp.ones_like(weight), cast(Loss, measure)._where(weight > 0, prediction, y))

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        weight, total = self.sums.value.T
        means = ratio(total, weight, 0)
        moments = Moments.of(means, weight / weight.max(), None)
        shape = replace(_shapes.of_losses(measure, means, weight, None), units=census.units)
        risk = ratio(total.sum(), weight.sum())
        trials = None
        if measure._traits.binary:
            trials = jnp.where(census.are_alike | (risk == 0) | (risk == 1), census.units, 0)
        return Evaluation(risk, safe_sqrt(moments.variance), moments.units, moments.units - 1, trials, shape)


@pytree
class ConfusionLedger(Ledger):
    sums: Sums  # For each part and class: the weight that is rightly predicted, belongs to it, and is predicted.
    classes: int = static()

    @staticmethod
    def empty(measure: ClassScore, classes: int) -> "ConfusionLedger":
        classes = 2 if measure._options else classes
        return ConfusionLedger(Sums.zeros((_PARTS if classes <= 100 else _PARTS_OF_MANY_CLASSES) * classes, 3), classes)

    @property
    def parts(self) -> int:
        return len(self.sums.high) // self.classes

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> Tree:
        scores, is_class = class_scores(prediction, y)
        said, actual = (jnp.argmax(m, axis=0) for m in marks(scores, is_class, **cast(ClassScore, measure)._options))
        right = jnp.where(usable(scores, is_class), said == actual, jnp.nan)
        one = jnp.ones_like(weight)
        sides = weighted(weight, right, one, 0 * one), weighted(weight, 0 * one, 0 * one, one)
        return jnp.stack([actual, said], axis=1), jnp.stack(sides, axis=1)

    def added(self, terms: Tree, weight: jax.Array, part: jax.Array) -> "ConfusionLedger":
        codes, values = terms
        cells = (part[:, None] * self.classes + codes) % len(self.sums.high)
        return replace(self, sums=self.sums.added(cells.ravel(), values.reshape(-1, 3)))

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        formula = cast(Any, measure.fn).func.__wrapped__
        sums = self.sums.value.reshape(-1, self.classes, 3)

        def score(sums: jax.Array) -> jax.Array:
            return formula(*sums.T) + 0 * sums.sum()  # A NaN in any class spoils it.

        return jackknifed(measure, score, sums, census, sums[..., 1].sum(axis=0))


def _residual(measure: Measure, prediction: Tree, y: Tree) -> jax.Array:
    residual = residuals(prediction, y)
    if residual.shape[1] > 1:
        raise ValueError(
            f"A Meter takes {measure._traits.name} of one target, but y has {residual.shape[1]}. Map it over the "
            "targets with jax.vmap, or use losses.squared."
        )
    return residual[:, 0]


@pytree
class RmseLedger(Ledger):
    sums: Sums  # The weights, and the weighted squared residuals.

    @staticmethod
    def empty() -> "RmseLedger":
        return RmseLedger(Sums.zeros(_PARTS, 2))

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
        return weighted(weight, jnp.ones_like(weight), _residual(measure, prediction, y) ** 2)

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        return jackknifed(measure, lambda sums: safe_sqrt(ratio(sums[1], sums[0])), self.sums.value, census)


@pytree
class R2Ledger(Ledger):
    """The variance of targets far from 0 needs an origin near them, which the first rows give.

    Meters that are added leaf by leaf, as by `psum`, had different origins. For them the moments about 0 are kept too.
    """

    sums: Sums  # Weighted: 1, the squared residual, and `y` and its square from 0 and then from the origin.
    origin: jax.Array
    origins: jax.Array  # How many have been added up in it.

    @staticmethod
    def empty() -> "R2Ledger":
        return R2Ledger(Sums.zeros(_PARTS, 6), jnp.zeros(()), jnp.zeros(()))

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> Tree:
        return _residual(measure, prediction, y), columns(y)[:, 0]

    def added(self, terms: Tree, weight: jax.Array, part: jax.Array) -> "R2Ledger":
        residual, y = terms
        begins = (self.origins == 0) & jnp.any(weight > 0)
        first = y[jnp.argmax(weight)]  # A constant target then becomes exactly 0.
        origin = jnp.where(begins, jax.lax.stop_gradient(first + weighted_mean(y - first, weight)), self.origin)
        terms = weighted(weight, jnp.ones_like(y), residual**2, y, y**2, y - origin, (y - origin) ** 2)
        return R2Ledger(self.sums.added(part % _PARTS, terms), origin, self.origins + begins)

    def merged(self, other: "R2Ledger") -> "R2Ledger":
        origin = jnp.where(self.origins > 0, self.origin, other.origin)
        shift = other.origin - origin
        weight, *_, first, _ = other.sums.value.T
        moves = jnp.stack([shift * weight, shift * (2 * first + shift * weight)], axis=1)
        moved = Sums(other.sums.high, other.sums.low.at[:, 4:].add(moves))
        return R2Ledger(self.sums.merged(moved), origin, jnp.maximum(self.origins, other.origins))

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        sums = self.sums.value
        totals = sums.sum(axis=0)
        is_from_origin = (self.origins == 1) & (totals[5] <= totals[3])
        sums = jnp.where(is_from_origin, sums[:, np.array([0, 1, 4, 5])], sums[:, :4])

        def variation(sums: jax.Array) -> jax.Array:
            return sums[3] - sums[2] * ratio(sums[2], sums[0], 0)

        totals = sums.sum(axis=0)
        has_digits = totals[3] <= _MOST_OFFSET * variation(totals)
        found = jackknifed(measure, lambda sums: 1 - ratio(sums[1], variation(sums)), sums, census)
        return replace(found, risk=jnp.where(has_digits, found.risk, jnp.nan), _doubts={"meter_offset": ~has_digits})
