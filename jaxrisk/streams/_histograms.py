"""AUC and average precision, from histograms of the log odds of the positive and of the negative rows.

A bin is the leading bits of a float, so its width is a 256th of its distance from 0 at any scale. The next bits give a
row's place in its bin. The mean and variance of those places say how the two classes are ordered there: exactly for
ties and for a single pair, and otherwise as two normal distributions would be.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr

from jaxrisk._numerics import memory
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._numerics.ordered import running_sum
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.losses._classification import class_scores, usable
from jaxrisk.losses._measure import Measure
from jaxrisk.losses._ranking import log_odds
from jaxrisk.losses._scores import ClassScore, checked_column
from jaxrisk.streams._ledger import Census, Ledger, jackknifed, weighted
from jaxrisk.streams._sums import Sums

_PARTS = 32
_NEAR_ZERO = np.float32(2.0**-12)  # Below this, bins are equally wide.
_SIDE = 24 * 256  # Bins on each side of 0, which reach 4,096.
_BINS = 2 * _SIDE
_PLACES = 64
_TIED = 0.05  # A variance of the places that is no more than rounding.
# The share of the pairs that may lie in one bin without being tied, and in a bin at an end, whose rows have no places.
_MOST_UNRESOLVED = 0.25
_MOST_BEYOND = 0.001


def _located(score: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bin, the place in it, and some of the last bits, which tell ties from near ties."""
    size = jnp.abs(score).astype(jnp.float32)
    steps = (lax.bitcast_convert_type(size + _NEAR_ZERO, jnp.int32) - _NEAR_ZERO.view(np.int32)) >> 9
    steps = jnp.clip(steps, 0, _SIDE * _PLACES - 1)
    position = _SIDE * _PLACES + jnp.where(score < 0, ~steps, steps)
    return position // _PLACES, position % _PLACES, (lax.bitcast_convert_type(size, jnp.int32) >> 4) % _PLACES


class _Order(NamedTuple):
    """Within each bin of each curve."""

    above: jax.Array  # The chance that a positive row outranks a negative one. A tie counts half.
    is_tied: jax.Array  # All its rows are,
    has_tied_positives: jax.Array  # or its positive ones.
    varies: jax.Array  # Its scores differ by more than rounding, perhaps too little to have different places.

    @staticmethod
    def of(weight: jax.Array, moments: jax.Array) -> "_Order":
        place, square, *last = (ratio(column, weight, 0) for column in jnp.moveaxis(moments, -1, 0))
        variance = jnp.maximum(square - place**2, 0)
        gap = jnp.where((weight > 0).all(axis=1), place[:, 1] - place[:, 0], 0)
        is_tied = gap**2 + variance.sum(axis=1) < _TIED
        above = jnp.where(is_tied, 0.5, ndtr(gap / jnp.sqrt(variance.sum(axis=1) + 1e-6)))
        mean, square = (ratio((weight * each).sum(axis=1), weight.sum(axis=1), 0) for each in last)
        return _Order(above, is_tied, variance[:, 1] < _TIED, ~is_tied | (square - mean**2 > 1))


def _higher(weight: jax.Array) -> jax.Array:
    """For each bin, the weight in all those above it."""
    return jnp.pad(running_sum(weight, reverse=True)[..., 1:], ((0, 0), (0, 1)))


def _auc(order: _Order, row: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
    negative, positive = (ratio(side, side.sum(axis=1, keepdims=True)) for side in (negative, positive))
    return jnp.maximum(1 - jnp.sum(positive * (_higher(negative) + (1 - order.above) * negative), axis=1), 0)


def _average_precision(order: _Order, row: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
    """`row` is the mean weight of one. Unless they are tied, a bin's positive rows count as the one in their middle."""
    hits = _higher(positive) + jnp.where(
        order.has_tied_positives, positive, jnp.minimum((positive + row) / 2, positive)
    )
    misses = _higher(negative) + jnp.where(order.is_tied, 1, 1 - order.above) * negative
    precision = jnp.minimum(weighted_mean(ratio(hits, hits + misses, 0), positive), 1)
    return jnp.where(negative.sum(axis=1) > 0, precision, jnp.nan)


@pytree
class RankLedger(Ledger):
    """It has one curve, or with more than two classes and no positive one a curve for each."""

    sums: Sums  # The weight in each part, curve, side and bin.
    moments: Sums  # For each curve, side and bin: the weighted place and last bits, each with its square.
    curves: int = static()

    @staticmethod
    def empty(measure: ClassScore, classes: int) -> "RankLedger":
        curves = 1 if classes == 2 or measure._options else classes
        cells = curves * 2 * _BINS
        what = f"A Meter of {measure._traits.name} for {classes:,} classes"
        memory.require(32 * (_PARTS + 4) * cells, what, "Name one class, with .using(positive=).")
        return RankLedger(Sums.zeros(_PARTS * cells, 1), Sums.zeros(cells, 4), curves)

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> Tree:
        scores, is_class = class_scores(lax.stop_gradient(prediction), y)
        classes = scores.shape[1]
        first = 0 if self.curves > 1 else checked_column(cast(ClassScore, measure)._options.get("column"), classes)
        chosen = slice(first, first + self.curves)
        odds = (scores - scores[:, ::-1] if classes == 2 else log_odds(scores))[:, chosen]
        bins, places, last = _located(odds)
        cells = (2 * jnp.arange(self.curves) + is_class[:, chosen]) * _BINS + bins
        return cells, places, last, jnp.where(usable(scores, is_class) | (weight == 0), weight, jnp.nan)

    def added(self, terms: Tree, weight: jax.Array, part: jax.Array) -> "RankLedger":
        cells, places, last, weight = terms
        weight = jnp.repeat(weight, self.curves)
        in_parts = (part % _PARTS)[:, None] * len(self.moments.high) + cells
        moments = weighted(weight, *(each.ravel() for each in (places, places**2, last, last**2)))
        return replace(
            self,
            sums=self.sums.added(in_parts.ravel(), weight[:, None]),
            moments=self.moments.added(cells.ravel(), moments),
        )

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        sums = self.sums.value.reshape(_PARTS, self.curves, 2, _BINS)
        total = sums.sum(axis=0)
        order = _Order.of(total, self.moments.value.reshape(*total.shape, 4))
        formula = _auc if measure._traits.name == "auc" else _average_precision

        def score(sums: jax.Array) -> jax.Array:
            return formula(order, census.weight / census.rows, sums[:, 0], sums[:, 1]).mean() + 0 * sums.sum()

        sides = total.sum(axis=-1)
        found = jackknifed(measure, score, sums, census, sides[0] if self.curves == 1 else sides[:, 1])
        unresolved = order.varies * ratio(total, sides[..., None], 0).prod(axis=1)
        beyond = unresolved[:, 0] + unresolved[:, -1]
        is_coarse = jnp.any((unresolved.sum(axis=1) > _MOST_UNRESOLVED) | (beyond > _MOST_BEYOND))
        return replace(found, risk=jnp.where(is_coarse, jnp.nan, found.risk), _doubts={"meter_coarse": is_coarse})
