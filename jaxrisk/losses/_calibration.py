"""The calibration slope and intercept: how predictions would have to be stretched and shifted to fit best."""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from operator import mul

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch, repeated
from jaxrisk._numerics.conditioning import nonzero
from jaxrisk._numerics.derivatives import with_derivative_rule
from jaxrisk._numerics.masked import any_weighted, ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.ordered import fetched
from jaxrisk._pytree import Tree, replace
from jaxrisk.data._arrays import columns, single_column
from jaxrisk.losses._classification import class_scores
from jaxrisk.losses._efron import Ties
from jaxrisk.losses._measure import Measure, Traits
from jaxrisk.losses._ranking import log_odds
from jaxrisk.losses._regression import residuals
from jaxrisk.losses._scores import ClassScore, checked_column, if_usable
from jaxrisk.losses._survival import Timeline

_STEPS = 60
_SETTLED = 2e-3  # A Newton step this short leaves an error of about its square.

# From a point and some data: the gradient there and Newton's step, each as a number for every unknown.
Point = tuple[jax.Array, ...]
Step = Callable[[Point, Tree], tuple[Point, Point]]


def _largest(point: Iterable[jax.Array]) -> jax.Array:
    return reduce(xp.maximum, map(xp.abs, point))


@with_derivative_rule(nondiff_argnums=(0,))
def _minimum(step: Step, data: Tree, start: Point, exists: jax.Array) -> Point:
    """Of a convex function. A move after which the slope has turned and grown is halved, and none is very long."""

    def advance(state: Tree) -> Tree:
        point, move, descent, iteration = state  # A `descent` of -1 marks the end.
        gradient, newton = step(point, data)
        length = xp.minimum(1, (2 + _largest(point)) / _largest(newton))
        accepted = (sum(map(mul, gradient, move)) <= descent / 2) & xp.isfinite(_largest(newton))
        going = descent >= 0
        new_descent = xp.where(_largest(newton) < _SETTLED, -1, length * xp.abs(sum(map(mul, gradient, newton))))
        change = [xp.where(accepted, length * new, -old / 2) for new, old in zip(newton, move, strict=True)]
        return (
            tuple(xp.where(going, each + more, each) for each, more in zip(point, change, strict=True)),
            tuple(xp.where(accepted, each, -each) for each in change),
            xp.where(accepted & going, new_descent, descent),
            iteration + 1,
        )

    first = start, tuple(map(xp.zeros_like, start)), xp.where(exists, 0, -xp.ones_like(start[0])), xp.int32(0)
    point, _, descent, _ = repeated(lambda s: any_in_batch(s[2] >= 0) & (s[3] < _STEPS), advance, first, stride=3)
    return tuple(xp.where(exists & (descent < 0), each, xp.nan) for each in point)


@_minimum.defjvp
def _minimum_jvp(step: Step, primals: Tree, tangents: Tree) -> tuple[Point, Point]:
    """That of one more Newton step."""
    data, start, _ = primals
    point = _minimum(step, *primals)
    at = tuple(xp.where(xp.isnan(each), first, each) for each, first in zip(point, start, strict=True))
    moves = jax.jvp(lambda data: step(at, data)[1], (data,), tangents[:1])[1]
    return point, tuple(xp.where(xp.isnan(each), 0, move) for each, move in zip(point, moves, strict=True))


def _standardised(values: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Also the deviation, which has no derivative. That of equal values is exactly 0. The weights sum to 1."""
    top = xp.stop_gradient(xp.max(xp.where(weight > 0, values, -xp.inf)))
    values = xp.where((weight > 0) | (xp.abs(values) < 1e6), values - top, 0)
    values -= xp.stop_gradient(xp.sum(values * weight))
    spread = xp.stop_gradient(safe_sqrt(xp.sum(values**2 * weight)))
    return values / nonzero(spread), spread


def _logistic_step(point: Point, data: Tree) -> tuple[Point, Point]:
    z, positive, weight = data
    p = 1 / (1 + xp.exp(xp.minimum(-point[0] - point[1] * z, 80)))
    residual = weight * (p - positive)
    curvature = weight * p * (1 - p)
    g0, g1, h00, h01, h11 = map(xp.sum, (residual, residual * z, curvature, curvature * z, curvature * z * z))
    determinant = h00 * h11 - h01**2
    return (g0, g1), (ratio(h01 * g1 - h11 * g0, determinant), ratio(h01 * g0 - h00 * g1, determinant))


def _logistic_slope(logit: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    """NaN if the logits separate the classes, which leaves no finite slope."""
    z, spread = _standardised(logit, weight)
    signs = xp.array([1, -1, 1, -1], z.dtype)[:, None]
    is_of_side = (weight > 0) & (positive == xp.array([1, 1, 0, 0], z.dtype)[:, None])
    ends = xp.max(xp.where(is_of_side, signs * xp.stop_gradient(logit), -xp.inf), axis=1)
    overlap = (ends[0] > -ends[3]) & (ends[2] > -ends[1])  # Each class's highest logit exceeds the other's lowest.
    share = xp.stop_gradient(xp.sum(weight * positive))
    start = xp.where(overlap, xp.log(share / xp.maximum(1 - share, 1e-7)), 0), 0 * spread
    return _minimum(_logistic_step, (z, positive, weight), start, overlap)[1] / nonzero(spread)


def _intercept_step(point: Point, data: Tree) -> tuple[Point, Point]:
    logit, positive, weight = data
    p = 1 / (1 + xp.exp(xp.minimum(-point[0] - logit, 80)))
    gradient = xp.sum(weight * (p - positive))
    return (gradient,), (-gradient / xp.maximum(xp.sum(weight * p * (1 - p)), 1e-20),)


def _logistic_intercept(logit: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    logit = xp.where(xp.isfinite(logit), logit, xp.where(logit > 0, 1e30, -1e30))  # `if_usable` looks for NaN.
    has_both = (xp.sum(weight * positive) > 0) & (xp.sum(weight * (1 - positive)) > 0)
    return _minimum(_intercept_step, (logit, positive, weight), (xp.zeros((), weight.dtype),), has_both)[0]


def _cox_step(point: Point, data: Tree) -> tuple[Point, Point]:
    """`last` is the timeline's, for Efron's ties; or None for Breslow's."""
    z, sets, last = data
    hazards, totals = sets.hazards(point[0] * z)
    powers = sets.weight * xp.stack([z, z**2])
    means = ratio(hazards.at_risk(powers), totals, 0)
    if last is None:
        first, second = sets.deaths * means
        squares = sets.deaths * means[0] ** 2
    else:
        ties = Ties.of(sets, last, hazards, totals)
        own = ties.means(powers)
        gaps = means - own
        first, second = sets.deaths * own + ties.sums.first * gaps
        squares = own[0] * (first + ties.sums.first * gaps[0]) + ties.sums.second * gaps[0] ** 2
    gradient = xp.sum(first - sets.weight * sets.event * z)
    return (gradient,), (-ratio(gradient, xp.sum(second - squares)),)


def _cox_slope(risk: jax.Array, y: Tree, weight: jax.Array, efron: bool = False) -> jax.Array:
    timeline = Timeline.of(y)
    sets = timeline.risk_sets(weight)
    z, spread = _standardised(fetched(risk, timeline.order), sets.weight / xp.sum(weight))
    # Unless some event has a lower risk than a row at risk with it, and some a higher one, no slope is finite.
    fails = sets.weight * (sets.event > 0)
    above, below = (
        fetched(sets.highest(xp.where(sets.weight > 0, side, -xp.inf)), timeline.last) > side
        for side in xp.stop_gradient((z, -z))
    )
    exists = any_weighted(above, fails) & any_weighted(below, fails)
    return _minimum(_cox_step, (z, sets, timeline.last if efron else None), (0 * spread,), exists)[0] / nonzero(spread)


def _of_classes(
    fn: Callable[..., jax.Array], prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None
) -> jax.Array:
    """`fn(logit, positive, weight)` for the positive class against the rest, or its mean over more than two."""
    scores, is_class = class_scores(prediction, y)
    classes = scores.shape[1]
    positives = is_class.astype(weight.dtype)
    if classes == 2:
        column = checked_column(column, classes)
        value = fn(scores[:, column] - scores[:, 1 - column], positives[:, column], weight)
    else:
        chosen = slice(None) if column is None else slice(checked_column(column, classes), column + 1)
        logits = log_odds(scores) - math.log(classes - 1)
        value = xp.mean(xp.vmap(fn, (1, 1, None))(logits[:, chosen], positives[:, chosen], weight))
    return if_usable(value, scores, is_class, weight)


def _widths(prediction: Tree, y: Tree) -> tuple[int, int]:
    return columns(prediction).shape[1], columns(y).shape[1]


def _calibration_slope(prediction: Tree, y: Tree, weight: jax.Array, column: int | None = None) -> jax.Array:
    """The slope of `y` on the prediction. It is ideally 1, and less if predictions are too extreme.

    For logits it comes from a logistic regression on the log odds, for values from least squares, and for survival from
    a Cox regression. With more than two classes it is the mean of each against the rest. It has no better direction, so
    it cannot choose among learners.

    Args:
        prediction: logits `(rows, classes)`, or a value for each row.
        y: class codes, values, or a time and an event for each row.
        weight: the rows' weights; by default 1.

    Returns:
        The slope; NaN with one class, or if the predictions are constant or separate the classes.

    References:
        Cox (1958), "Two further applications of a model for binary regression".

    >>> round(float(calibration_slope(jnp.array([0.0, 4.0]), jnp.array([1.0, 3.0]))), 2)
    0.5
    """
    weight = weight / weight.sum()
    ours, theirs = _widths(prediction, y)
    if ours > theirs or column is not None:
        return _of_classes(_logistic_slope, prediction, y, weight, column)
    if ours == 1 and theirs in (2, 3):
        return _cox_slope(single_column(xp.asarray(prediction, weight.dtype)), y, weight)

    def least_squares(values: jax.Array, residual: jax.Array) -> jax.Array:
        z, spread = _standardised(values, weight)
        z -= weighted_mean(z, weight)
        return 1 + ratio(
            weighted_mean(z * (residual - weighted_mean(residual, weight)), weight),
            spread * weighted_mean(z**2, weight),
        )

    return xp.mean(xp.vmap(least_squares, 1)(columns(prediction), residuals(prediction, y)))


def _calibration_intercept(prediction: Tree, y: Tree, weight: jax.Array, column: int | None = None) -> jax.Array:
    """Calibration in the large. It is ideally 0, and positive if predictions are too low.

    For logits it is the intercept of a logistic regression with the log odds as an offset, and for values the mean
    residual. It has no better direction, so it cannot choose among learners.

    Args:
        prediction: logits `(rows, classes)`, or a value for each row.
        y: class codes, or values.
        weight: the rows' weights; by default 1.

    Returns:
        The intercept; NaN with one class.

    References:
        Cox (1958), "Two further applications of a model for binary regression".

    >>> float(calibration_intercept(jnp.array([0.0, 2.0]), jnp.array([1.0, 3.0])))
    1.0
    """
    weight = weight / weight.sum()
    ours, theirs = _widths(prediction, y)
    if ours > theirs or column is not None:
        return _of_classes(_logistic_intercept, prediction, y, weight, column)
    if ours == 1 and theirs in (2, 3):
        raise ValueError("A Cox model has no intercept to calibrate. Use losses.calibration_slope.")
    return xp.mean(weighted_mean(residuals(prediction, y).T, weight))


_TRAITS = Traits(takes="logits", needs_several_rows=True, normalises=True)

calibration_slope = ClassScore(_calibration_slope, None, _traits=_TRAITS._replace(name="calibration_slope", chance=0.0))
calibration_intercept = ClassScore(_calibration_intercept, None, _traits=_TRAITS._replace(name="calibration_intercept"))


def _efron_slope(prediction: jax.Array, y: Tree, weight: jax.Array) -> jax.Array:
    return _cox_slope(single_column(prediction), y, weight, efron=True)


def with_efron_ties(measure: Measure) -> Measure:
    """A model's slope on its own rows is 1 only if both treat ties alike."""
    return replace(measure, fn=Partial(_efron_slope)) if measure._traits.name == "calibration_slope" else measure
