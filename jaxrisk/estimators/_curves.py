"""The calibration curve and the net benefit, as scores that are vectors on a fixed grid."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, block_rows
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.compiling import awaited
from jaxrisk._numerics.conditioning import nonzero
from jaxrisk._numerics.host import on_host
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.ordered import Sorted, least_reaching, running_sum
from jaxrisk._pytree import pytree, static
from jaxrisk._report import Columns, Report
from jaxrisk.data._arrays import float_type
from jaxrisk.data._options import fraction, one_of
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.losses._measure import Score, Traits
from jaxrisk.resampling._forms import Kind, averageable
from jaxrisk.resampling._intervals import Interval

_THRESHOLDS = np.arange(1, 100) / 100
_LEVELS = tuple(np.linspace(0.02, 0.98, 25).tolist())  # The grid lies at these quantiles of the all-rows predictions.
_SPAN = 2 / 3
_REACH = 1.5  # A window's radius is at least this many times the distance of rows that it must hold.
_FEWEST = 0.05  # A window that holds less than this share of a refit's predictions has been left.
_GLANCE = 7  # One row in so many is mostly enough to show that no window has been left.
_MOST_CURVES = 10
_BINS = 50
_TRAITS = Traits(name="curve", chance=np.nan, normalises=True)


class _Curves(Report):
    corrected: jax.Array
    _estimate: Corrected | Evaluation | None  # Of all points, in one vector.

    @property
    def _is_external(self) -> bool:
        return isinstance(self._estimate, Evaluation)

    def _shaped(self, values: jax.Array) -> jax.Array:
        return values.reshape(self.corrected.shape)

    def interval(self, level: float = 0.95, *, simultaneous: bool = False) -> Interval:
        """The band round the corrected curve, from the same fits.

        Args:
            level: the confidence level, between 0 and 1.
            simultaneous: if True, it holds the whole curve with that chance. Otherwise it holds each point. On a
                second cohort that band is Šidák's, which is cautious.

        Returns:
            Its `.low` and `.high`, shaped like `corrected`.
        """
        if self._estimate is None:
            raise ValueError("This result was stored by an earlier release. Call validate again.")
        if isinstance(self._estimate, Corrected):
            return Interval(*map(self._shaped, self._estimate.interval(level, simultaneous=simultaneous)))
        points = self.corrected.size if one_of(simultaneous, "simultaneous", (False, True)) else 1
        return Interval(*map(self._shaped, self._estimate.interval(fraction(level, "level") ** (1 / points))))

    def _table(self) -> Columns:
        shown = [name for name in self._shown if not (self._is_external and name in ("apparent", "out_of_bag"))]
        table = {name: list(np.asarray(getattr(self, name)).T) for name in shown}
        return {
            "observed" if self._is_external and name == "corrected" else name: column for name, column in table.items()
        }


@pytree
class Calibration(_Curves):
    """The mean of `y` against the prediction. Several classes or targets lie along a first axis.

    A second cohort needs no correction, so there `apparent`, `corrected` and `out_of_bag` are all the observed curve.

    Attributes:
        predicted: the grid: 25 quantiles of the model's predictions.
        apparent: the curve of the fit on all rows, on those rows.
        corrected: the same, corrected by the rule of the report's measures.
        out_of_bag: the curve on the rows that a refit did not see.
        low: the lower limit of the corrected curve, point by point.
        high: the upper one.
    """

    predicted: jax.Array
    apparent: jax.Array
    corrected: jax.Array
    out_of_bag: jax.Array
    low: jax.Array
    high: jax.Array
    _estimate: Corrected | Evaluation | None = None
    _of_chances: bool = static(default=False)
    _histogram: tuple[jax.Array, jax.Array] | None = None  # Of the predictions: the bins' edges, and their shares.

    _title = "Calibration curve"
    _shown = ("predicted", "apparent", "corrected", "out_of_bag", "low", "high")

    @staticmethod
    def _of(layout: tuple[jax.Array, Any], estimate: Corrected | Evaluation, kind: Kind) -> "Calibration":
        grid, histogram = awaited(layout)
        lines = _as_calibration(grid, _lines(estimate), kind)
        fields: tuple[Any, ...] = *lines, estimate, kind == "logits", histogram
        return Calibration(*fields)

    @property
    def mean_error(self) -> jax.Array:
        """The mean gap between `corrected` and `predicted`, whose points each stand for as many rows."""
        return abs(self.corrected - self.predicted).mean(axis=-1)

    @property
    def largest_error(self) -> jax.Array:
        """The largest such gap."""
        return abs(self.corrected - self.predicted).max(axis=-1)

    def _shaped(self, values: jax.Array) -> jax.Array:
        return _Curves._shaped(self, values.clip(0, 1) if self._of_chances else values)


def _lines(estimate: Corrected | Evaluation) -> tuple[jax.Array, ...]:
    if isinstance(estimate, Evaluation):
        return estimate.risk, estimate.risk, estimate.risk, *estimate.interval()
    return estimate.apparent, estimate.corrected, estimate.out_of_bag, estimate.low, estimate.high


@partial(on_host, static_argnums=2)
def _as_calibration(grid: jax.Array, lines: tuple[jax.Array, ...], kind: Kind) -> list[jax.Array]:
    ends = (0, 1) if kind == "logits" else (None, None)
    return [part.reshape(grid.shape[len(grid) == 1 :]).clip(*ends) for part in (grid, *lines)]


@pytree
class NetBenefit(_Curves):
    """The net benefit of treating the rows whose probability reaches a threshold.

    Attributes:
        threshold: the grid, from 0.01 to 0.99.
        apparent: the curve of the fit on all rows, on those rows.
        corrected: the same, corrected by the rule of the report's measures.
        out_of_bag: the curve on the rows that a refit did not see.
        low: the lower limit of the corrected curve, point by point.
        high: the upper one.
        treat_all: the net benefit of treating every row.
        treat_none: zeros.

    References:
        Vickers and Elkin (2006), "Decision curve analysis".
    """

    threshold: jax.Array
    apparent: jax.Array
    corrected: jax.Array
    out_of_bag: jax.Array
    low: jax.Array
    high: jax.Array
    treat_all: jax.Array
    treat_none: jax.Array
    _estimate: Corrected | Evaluation | None = None

    _title = "Net benefit"
    _shown = ("threshold", "apparent", "corrected", "out_of_bag", "low", "high", "treat_all", "treat_none")

    @staticmethod
    def _of(treat_all: jax.Array, estimate: Corrected | Evaluation) -> "NetBenefit":
        threshold, treat_none = jax.device_put([a.astype(float_type()) for a in (_THRESHOLDS, 0 * _THRESHOLDS)])
        fields: tuple[Any, ...] = threshold, *_lines(estimate), awaited(treat_all), treat_none, estimate
        return NetBenefit(*fields)


def _pairs(prediction: jax.Array, y: jax.Array, column: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Predicted and observed values, `(curves, n)`. `column` is the positive one of two classes."""
    if prediction.size == y.size:
        return prediction.reshape(len(y), -1).T, y.reshape(len(y), -1).T.astype(prediction.dtype)
    if column is not None:
        chance = xp.sigmoid((2 * column - 1) * (prediction[:, 1] - prediction[:, 0]))
        return chance[None], (y == column).astype(chance.dtype)[None]
    return averageable(prediction, "logits").T, xp.one_hot(y, prediction.shape[1], dtype=prediction.dtype).T


class _Windows(NamedTuple):
    """Those of the fit on all rows, for one curve or stacked for several."""

    grid: jax.Array
    radius: jax.Array
    predicted: jax.Array  # By that fit, for each row.
    weight: jax.Array
    shares: jax.Array  # Each row's part of the weight in each window.

    def following(self, predicted: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The centres and radii for a refit. A window that its predictions have left moves with its rows.

        Tied or nearly equal predictions make a window far narrower than their move from sample to sample. To leave such
        refits out would keep only those that agree with the model, and the band would be too narrow.
        """
        predicted = xp.stop_gradient(predicted)

        def are_left(stride: int) -> jax.Array:
            is_inside = xp.abs(predicted[::stride] - self.grid[:, None]) < self.radius[:, None]
            return xp.sum(xp.where(is_inside, self.weight[::stride], 0), axis=1) < _FEWEST

        def moved() -> tuple[jax.Array, jax.Array]:
            is_left = are_left(1)
            move = xp.where(self.weight > 0, predicted - self.predicted, 0)
            mean, square = dot(xp.stack([move, move**2]), self.shares.T)
            radius = xp.maximum(self.radius, _REACH * safe_sqrt(square - mean**2))
            return xp.where(is_left, self.grid + mean, self.grid), xp.where(is_left, radius, self.radius)

        return when(are_left(_GLANCE).any(), moved, (self.grid, self.radius))


def _smoothed(
    windows: _Windows, column: jax.Array | None, prediction: jax.Array, y: jax.Array, weight: jax.Array
) -> jax.Array:
    """At each point, a line is fitted with tricube weights, as lowess does without its robustness steps."""

    def of_curve(windows: _Windows, predicted: jax.Array, observed: jax.Array) -> jax.Array:
        centre = windows.grid[len(windows.grid) // 2]
        grid, radius = windows.following(predicted)

        def moments(weight: jax.Array, predicted: jax.Array, observed: jax.Array) -> list[jax.Array]:
            gap = (predicted[:, None] - grid) * (1 / radius)
            near = xp.maximum(1 - xp.abs(gap) ** 3, 0) ** 3
            both = xp.stack([weight, weight * observed])
            return [*dot(both, near), *dot(both, near * gap), dot(weight, near * gap**2)]

        mass, total, first, cross, second = Weights.of(weight).summed(
            moments, predicted, observed - centre, size=block_rows()
        )
        place = ratio(first, mass, 0)
        # Where the predictions hardly vary, the line is flat. Rounding must not tilt it if they lie off the centre.
        spread = xp.maximum(second - place * first, 1e-3 * second) + 1e-5 * mass
        slope = ratio(cross - place * total, spread, 0)
        return centre + ratio(total, mass) - place * slope

    return xp.vmap(of_curve)(windows, *_pairs(prediction, y, column)).ravel()


def _histogram(predicted: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of all curves' predictions together."""
    least, most = (side * xp.max(xp.where(weight > 0, side * predicted, -xp.inf)) for side in (-1, 1))
    bins = xp.clip(xp.nan_to_num(ratio(predicted - least, most - least, 0)) * _BINS, 0, _BINS - 1).astype(xp.int32)
    shares = xp.segment_sum(xp.broadcast_to(weight, bins.shape).ravel(), bins.ravel(), _BINS)
    return least + (most - least) * xp.linspace(0, 1, _BINS + 1), shares / shares.sum()


def calibration_score(prediction: jax.Array, y: jax.Array, weight: jax.Array, column: Any) -> tuple[Score, Any]:
    """The score, and its grid `(curves, points)` with a histogram. A window holds two thirds of the predictions."""
    predicted, weight = xp.stop_gradient((_pairs(prediction, y, column)[0], weight))
    grid = Sorted.of(predicted.T).quantiles(weight, _LEVELS)
    distances = xp.abs(predicted[:, None] - grid[:, :, None])
    radius = least_reaching(distances, weight / weight.mean(), np.floor(_SPAN * len(weight)) * (1 - 1e-6))
    distances = xp.where(weight > 0, distances, xp.inf)
    # A point may lie midway between two tied values, whose rows would then be on the very edge of its window.
    radius = xp.maximum(radius, _REACH * distances.min(axis=-1))
    # If a window holds only equal predictions, as with a small tree, it is kept narrow and the curve is their mean.
    farthest = xp.max(xp.where(distances < 0.999 * radius[..., None], distances, 0), axis=-1)
    narrow = nonzero(1e-2 * xp.ptp(predicted, axis=1, keepdims=True))
    radius = xp.where(farthest > 1e-4 * radius, radius, xp.where(radius > 0, xp.minimum(radius, narrow), narrow))
    inside = (distances < radius[..., None]) * weight
    shares = ratio(inside, inside.sum(axis=-1, keepdims=True), 0)
    windows = _Windows(grid, radius, predicted, xp.broadcast_to(weight / weight.sum(), predicted.shape), shares)
    return Score(Partial(_smoothed, windows, column), None, _traits=_TRAITS), (grid, _histogram(predicted, weight))


def has_curves(kind: Kind, prediction: jax.Array, y: jax.Array) -> bool:
    is_of_y = kind == "logits" or (
        kind == "values" and prediction.size == sum(leaf.size for leaf in jax.tree.leaves(y))
    )
    return is_of_y and prediction.size <= _MOST_CURVES * prediction.shape[0]


def _odds() -> np.ndarray:
    """Made anew each time: JAX would remember an array's float32 form, and use it after x64 is turned on."""
    return _THRESHOLDS / (1 - _THRESHOLDS)


def _net_benefit(column: jax.Array, prediction: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
    (probability,), (positive,) = _pairs(prediction, y, column)
    # A share of votes that equals a threshold reaches it, however the logits round.
    step = xp.minimum(xp.floor(probability * 100 * (1 + 1e-6)), 99) + 100 * positive
    counts = xp.zeros(200, weight.dtype).at[step.astype(xp.int32)].add(weight, mode="clip").reshape(2, 100)
    false, true = running_sum(counts, reverse=True)[:, 1:] / weight.sum()
    return true - false * _odds()


def net_benefit_score(y: jax.Array, weight: jax.Array, column: Any) -> tuple[Score, jax.Array]:
    """The score, and the net benefit of treating all."""
    share = weighted_mean(y == column, weight)
    return Score(Partial(_net_benefit, column), None, _traits=_TRAITS), share - (1 - share) * _odds()
