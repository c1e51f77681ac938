"""AUC and average precision, from histograms of the log odds of the positive and of the negative rows.

A bin is the leading bits of a float, so bins reach over all scales. The next bits give a row's place in its bin. The
mean and variance of those places say how the two classes are ordered there: exactly for ties and for a single pair, and
otherwise as two normal distributions would be. If too much rests on that guess, there is no result.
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
from jaxrisk.streams._ledger import FEWEST_PARTS, Census, Ledger, jackknifed, weighted
from jaxrisk.streams._sums import Sums

_PARTS = FEWEST_PARTS
# For each of a float32's exponents: how many of the next bits make a bin. Log odds from 1/4 to 8 get the most.
_OCTAVES_AWAY = np.maximum(abs(np.arange(256) - 127) - 2, 0)
_BITS = np.select([far >= _OCTAVES_AWAY for far in (0, 1, 3, 5, 9, 19)], [10, 9, 8, 7, 6, 4], 2).astype(np.int32)
_STARTS = np.cumsum([0, *2**_BITS], dtype=np.int32)
_SIDE = int(_STARTS[-1])  # Bins on each side of 0.
_BINS = 2 * _SIDE
_PLACE_BITS = 6
_PLACES = 2**_PLACE_BITS
_TIED = 0.05  # A variance of the places that is no more than rounding.
# How far apart the best and the worst order within the bins may put the score. On real scores, the guess is then good
# to 0.001.
_MOST_DOUBT = {"auc": 0.03, "average_precision": 0.02}


def _located(score: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The bin, the place in it, and a digit of the bits beyond, which tells ties from near ties."""
    bits = lax.bitcast_convert_type(jnp.abs(score).astype(jnp.float32), jnp.int32)
    exponent = (bits >> 23) & 255
    fraction = bits & (2**23 - 1)
    steps = jnp.asarray(_STARTS)[exponent] * _PLACES + (fraction >> (23 - _PLACE_BITS - jnp.asarray(_BITS)[exponent]))
    position = _SIDE * _PLACES + jnp.where(score < 0, ~steps, steps)
    # The last three bits may differ by rounding alone.
    digit = ((fraction >> 3) + 23 * (fraction >> 9) + 11 * (fraction >> 15)) % _PLACES
    return position // _PLACES, position % _PLACES, digit


class _Order(NamedTuple):
    """Within each bin of each curve."""

    above: jax.Array  # The share of the negative rows that a positive one outranks. A tie counts half for AUC,
    passed: jax.Array  # and not at all for average precision.
    reached: jax.Array  # The share of the other positive rows that it does not outrank.
    is_guess: jax.Array

    @staticmethod
    def of(weight: jax.Array, moments: jax.Array) -> "_Order":
        place, square, *digit = (ratio(column, weight, 0) for column in jnp.moveaxis(moments, -1, 0))
        variance = jnp.maximum(square - place**2, 0)
        gap = jnp.where((weight > 0).all(axis=1), place[:, 1] - place[:, 0], 0)
        is_tied = gap**2 + variance.sum(axis=1) < _TIED
        above = jnp.where(is_tied, 0.5, ndtr(gap / jnp.sqrt(variance.sum(axis=1) + 1e-6)))
        mean, square = (ratio((weight * each).sum(axis=1), weight.sum(axis=1), 0) for each in digit)
        is_guess = jnp.where(is_tied, square - mean**2 > 0.5, variance.sum(axis=1) >= _TIED)
        return _Order(above, above * ~is_tied, jnp.where(variance[:, 1] < _TIED, 1, 0.5), is_guess)

    def at_most(self, end: int) -> "_Order":
        """With 1 or 0 for what is guessed."""
        above, passed, reached = (jnp.where(self.is_guess, end, part) for part in self[:3])
        return _Order(above, passed, reached, self.is_guess)


def _higher(weight: jax.Array) -> jax.Array:
    """For each bin, the weight in all those above it."""
    return jnp.pad(running_sum(weight, reverse=True)[..., 1:], ((0, 0), (0, 1)))


def _auc(order: _Order, row: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
    negative, positive = (ratio(side, side.sum(axis=1, keepdims=True)) for side in (negative, positive))
    return jnp.maximum(1 - jnp.sum(positive * (_higher(negative) + (1 - order.above) * negative), axis=1), 0)


def _average_precision(order: _Order, row: jax.Array, negative: jax.Array, positive: jax.Array) -> jax.Array:
    """`row` is the mean weight of one. A bin's positive rows count as the one in their middle."""
    own = jnp.minimum(row, positive)
    hits = _higher(positive) + own + order.reached * (positive - own)
    misses = _higher(negative) + (1 - order.passed) * negative
    precision = jnp.minimum(weighted_mean(ratio(hits, hits + misses, 0), positive), 1)
    return jnp.where(negative.sum(axis=1) > 0, precision, jnp.nan)


@pytree
class RankLedger(Ledger):
    """It has one curve, or with more than two classes and no positive one a curve for each."""

    sums: Sums  # The weight in each part, curve, side and bin.
    moments: Sums  # For each curve, side and bin: the weighted place and digit, each with its square.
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
        bins, places, digits = _located(odds)
        cells = (2 * jnp.arange(self.curves) + is_class[:, chosen]) * _BINS + bins
        return cells, places, digits, jnp.where(usable(scores, is_class) | (weight == 0), weight, jnp.nan)

    def added(self, terms: Tree, weight: jax.Array, part: jax.Array) -> "RankLedger":
        cells, places, digits, weight = terms
        weight = jnp.repeat(weight, self.curves)
        in_parts = (part % _PARTS)[:, None] * len(self.moments.high) + cells
        moments = weighted(weight, *(each.ravel() for each in (places, places**2, digits, digits**2)))
        return replace(
            self,
            sums=self.sums.added(in_parts.ravel(), weight[:, None]),
            moments=self.moments.added(cells.ravel(), moments),
        )

    @property
    def parts(self) -> int:
        return _PARTS

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        sums = self.sums.value.reshape(_PARTS, self.curves, 2, _BINS)
        total = sums.sum(axis=0)
        order = _Order.of(total, self.moments.value.reshape(*total.shape, 4))
        formula = _auc if measure._traits.name == "auc" else _average_precision

        def score(sums: jax.Array, order: _Order = order) -> jax.Array:
            return formula(order, census.weight / census.rows, sums[:, 0], sums[:, 1]).mean() + 0 * sums.sum()

        sides = total.sum(axis=-1)
        found = jackknifed(measure, score, sums, census, sides[0] if self.curves == 1 else sides[:, 1])
        doubt = score(total, order.at_most(1)) - score(total, order.at_most(0))
        is_coarse = doubt > _MOST_DOUBT[cast(str, measure._traits.name)]
        return replace(found, risk=jnp.where(is_coarse, jnp.nan, found.risk), _doubts={"meter_coarse": is_coarse})
