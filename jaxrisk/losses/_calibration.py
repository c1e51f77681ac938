"""The calibration slope and intercept: how predictions would have to be stretched and shifted to fit best."""

import math
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import nonzero
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean
from jaxrisk._numerics.ordered import fetched
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import columns, single_column
from jaxrisk.losses._classification import class_scores
from jaxrisk.losses._measure import Traits
from jaxrisk.losses._ranking import log_odds
from jaxrisk.losses._regression import residuals
from jaxrisk.losses._scores import ClassScore, checked_column, if_usable
from jaxrisk.losses._survival import Timeline

_STEPS = 60
_SETTLED = 1e-2  # A Newton step this short leaves an error of about its square, and one more follows.

Step = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # From a point: the gradient there, and Newton's step.


def _minimum(step: Step, start: jax.Array, exists: jax.Array) -> jax.Array:
    """Of a convex function. A move after which the slope has turned and grown is halved, and none is very long."""

    def turn(state: Tree) -> Tree:
        point, move, descent, done, turns = state
        gradient, newton = xp.stop_gradient(step(point + move))
        newton *= xp.minimum(1, (2 + xp.abs(point + move).max()) / xp.abs(newton).max())
        accepted = (xp.sum(gradient * move) <= descent / 2) & xp.isfinite(newton).all()
        point, move = (
            xp.where(accepted & ~done, point + move, point),
            xp.where(done, move, xp.where(accepted, newton, move / 2)),
        )
        descent = xp.where(accepted, -xp.sum(gradient * newton), descent)
        return point, move, descent, done | (accepted & (xp.abs(newton).max() < _SETTLED)), turns + 1

    start = xp.stop_gradient(start)
    first = start, 0 * start, 0 * start[0], ~exists, xp.int32(0)
    point, move, _, done, _ = xp.while_loop(lambda s: any_in_batch(~s[3]) & (s[4] < _STEPS), turn, first)
    point = xp.where(done & exists, point + move, start)
    return xp.where(done & exists, point + step(point)[1], xp.nan)  # The last step carries the derivative.


def _standardised(values: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Also the mean and the deviation, which have no derivative. The deviation of equal values is exactly 0."""
    first = xp.stop_gradient(values[first_true(weight > 0)])
    values = xp.where((weight > 0) | (xp.abs(values) < 1e6), values, first) - first
    mean = xp.stop_gradient(weighted_mean(values, weight))
    spread = xp.stop_gradient(safe_sqrt(weighted_mean((values - mean) ** 2, weight)))
    return (values - mean) / nonzero(spread), first + mean, spread


def _log_ratio(positive: jax.Array, weight: jax.Array) -> jax.Array:
    return xp.log(dot(weight, positive) / dot(weight, 1 - positive))


def _logistic_slope(logit: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    """NaN if the logits separate the classes, which leaves no finite slope."""
    z, _, spread = _standardised(logit, weight)

    def step(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = 1 / (1 + xp.exp(xp.minimum(-point[0] - point[1] * z, 80)))
        excess, curvature = p - positive, p * (1 - p)
        g0, g1, h00, h01, h11 = (
            dot(terms, weight) for terms in (excess, excess * z, curvature, curvature * z, curvature * z**2)
        )
        newton = ratio(xp.stack([h01 * g1 - h11 * g0, h01 * g0 - h00 * g1]), h00 * h11 - h01**2)
        return xp.stack([g0, g1]), newton

    hits, misses = (xp.where((weight > 0) & side, z, xp.nan) for side in (positive > 0, positive == 0))
    overlap = (xp.nanmin(hits) < xp.nanmax(misses)) & (xp.nanmin(misses) < xp.nanmax(hits))
    start = xp.stack([xp.where(overlap, _log_ratio(positive, weight), 0), 0 * spread])
    return _minimum(step, start, overlap)[1] / nonzero(spread)


def _logistic_intercept(logit: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    logit = xp.where((weight > 0) | xp.isfinite(logit), logit, 0)

    def step(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = 1 / (1 + xp.exp(xp.minimum(-point - logit, 80)))
        gradient = dot(p - positive, weight)[None]
        return gradient, -gradient / xp.maximum(dot(p * (1 - p), weight), 1e-20)

    return _minimum(step, 0 * weight[:1], xp.isfinite(_log_ratio(positive, weight)))[0]


def _cox_slope(risk: jax.Array, y: Tree, weight: jax.Array) -> jax.Array:
    timeline = Timeline.of(y)
    sets = timeline.risk_sets(weight)
    z, _, spread = _standardised(fetched(risk, timeline.order), sets.weight)

    def step(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        hazards, totals = sets.hazards(point * z)
        mean, square = ratio(hazards.at_risk(sets.weight * xp.stack([z, z**2])), totals, 0)
        gradient = (dot(sets.deaths, mean) - dot(sets.weight * sets.event, z))[None]
        return gradient, -ratio(gradient, dot(sets.deaths, square - mean**2))

    # Unless some event has a lower risk than a row at risk with it, and some a higher one, no slope is finite.
    fails = (sets.weight > 0) & (sets.event > 0)
    above, below = (
        fetched(xp.cummax(xp.where(sets.weight > 0, side, -xp.inf)), timeline.last) > side
        for side in xp.stop_gradient((z, -z))
    )
    return _minimum(step, 0 * weight[:1], xp.any(fails & above) & xp.any(fails & below))[0] / nonzero(spread)


def _of_classes(
    fn: Callable[..., jax.Array], prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None
) -> jax.Array:
    """`fn(logit, positive, weight)` for the positive class against the rest, or its mean over more than two."""
    scores, is_class = class_scores(prediction, y)
    classes, positives = scores.shape[1], is_class.astype(weight.dtype)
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
    weight, (ours, theirs) = weight / weight.sum(), _widths(prediction, y)
    if ours > theirs or column is not None:
        return _of_classes(_logistic_slope, prediction, y, weight, column)
    if (ours, theirs) == (1, 2):
        return _cox_slope(single_column(xp.asarray(prediction, weight.dtype)), y, weight)

    def least_squares(values: jax.Array, residual: jax.Array) -> jax.Array:
        z, _, spread = _standardised(values, weight)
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
    weight, (ours, theirs) = weight / weight.sum(), _widths(prediction, y)
    if ours > theirs or column is not None:
        return _of_classes(_logistic_intercept, prediction, y, weight, column)
    if (ours, theirs) == (1, 2):
        raise ValueError("A Cox model has no intercept to calibrate. Use losses.calibration_slope.")
    return xp.mean(weighted_mean(residuals(prediction, y).T, weight))


_TRAITS = Traits(takes="logits", needs_several_rows=True, normalises=True)

calibration_slope = ClassScore(_calibration_slope, None, _traits=_TRAITS._replace(name="calibration_slope", chance=0.0))
calibration_intercept = ClassScore(_calibration_intercept, None, _traits=_TRAITS._replace(name="calibration_intercept"))
