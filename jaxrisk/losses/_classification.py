"""Losses of class scores `(rows, classes)` against codes `0..classes-1`."""

import math
from collections.abc import Callable
from functools import reduce

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.masked import weighted_mean, weighted_sum
from jaxrisk.data._arrays import float_type, single_column
from jaxrisk.losses._measure import Loss, Traits

_FEW = 8  # XLA reduces a short last axis slowly, so up to this many classes are compared column by column.


def class_scores(prediction: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The scores, and a matrix that marks each row's class. A label out of range marks none."""
    scores = xp.asarray(prediction)
    y = single_column(xp.asarray(y))
    if scores.ndim != 2 or scores.shape[1] < 2:
        raise ValueError(
            f"This loss takes scores of shape (rows, classes), but got {scores.shape}: one number a row could "
            "be a logit or a probability. For a logit z return xp.stack([0 * z, z], axis=1); for a probability "
            "p, xp.log(xp.stack([1 - p, p], axis=1)). A built-in learner needs classes=."
        )
    if y.shape != scores.shape[:1]:
        raise ValueError(f"y must be one label for each of {len(scores)} rows, not one-hot: got {y.shape}.")
    return scores.astype(float_type()), y[:, None] == xp.arange(scores.shape[1])


def predicted_class(scores: jax.Array) -> jax.Array:
    """The first class with the highest score."""
    if scores.shape[1] > _FEW:
        return xp.argmax(scores, axis=1)
    best = xp.zeros(len(scores), xp.int32)
    top = scores[:, 0]
    for k in range(1, scores.shape[1]):
        best = xp.where(scores[:, k] > top, k, best)
        top = xp.maximum(top, scores[:, k])
    return best


def usable(scores: jax.Array, is_class: jax.Array) -> jax.Array:
    """Rows with a label in range and no NaN score."""
    top = reduce(xp.maximum, scores.T) if scores.shape[1] <= _FEW else xp.max(scores, axis=1)
    return is_class.any(axis=1) & (top > -xp.inf)


def _has_tokens(prediction: jax.Array, y: jax.Array) -> bool:
    fits = y.size * prediction.shape[-1] == prediction.size if prediction.ndim > 2 else False
    return fits and (y.ndim == 1 or y.shape == prediction.shape[:-1])


def _mean_over_tokens(loss: Callable[..., jax.Array], prediction: jax.Array, y: jax.Array) -> jax.Array:
    """Of several labels for each row, the negative ones are padding."""
    values = loss(prediction.reshape(y.size, -1), y.ravel()).reshape(len(y), -1)
    labels = y.reshape(len(y), -1)
    return weighted_mean(values, labels >= 0)


def _zero_one(prediction: ArrayLike, y: ArrayLike) -> jax.Array:
    """The error rate: 1 if the class of the highest score is wrong. The first of equal scores wins.

    For sequences, pass scores `(rows, ..., classes)` and labels `(rows, ...)`. A row's loss is then the mean over its
    labels, of which the negative ones are padding.

    Args:
        prediction: class scores `(rows, classes)`, or integer labels.
        y: class codes, from 0. The methods code your labels in their declared order, or else sorted.

    Returns:
        The loss of each row. It has no gradient.

    References:
        Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", chapter 7.

    >>> zero_one(jnp.array([[2.0, 1.0], [2.0, 1.0]]), jnp.array([0, 1])).tolist()
    [0.0, 1.0]
    """
    if _has_tokens(prediction := xp.asarray(prediction), y := xp.asarray(y)):
        return _mean_over_tokens(_zero_one, prediction, y)
    prediction = single_column(prediction)
    y = single_column(y)
    if prediction.ndim == y.ndim == 1 and not xp.issubdtype(prediction.dtype, xp.floating):
        return xp.where(y == xp.round(y.astype(float)), prediction != y, xp.nan)
    scores, is_class = class_scores(prediction, y)
    return xp.where(usable(scores, is_class), predicted_class(scores) != y, xp.nan)


def _log_loss(prediction: ArrayLike, y: ArrayLike) -> jax.Array:
    """The cross-entropy: minus the logarithm of the probability of a row's class.

    For sequences, pass scores `(rows, ..., classes)` and labels `(rows, ...)`. A row's loss is then the mean over its
    labels, of which the negative ones are padding.

    Args:
        prediction: logits, `(rows, classes)`.
        y: class codes from 0, or soft labels: probabilities shaped like `prediction`.

    Returns:
        The loss of each row.

    References:
        Gneiting and Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".

    >>> round(float(log_loss(jnp.zeros((1, 2)), jnp.array([1]))[0]), 3)
    0.693
    """
    prediction = xp.asarray(prediction)
    y = xp.asarray(y)
    if prediction.ndim > 1 and y.shape == prediction.shape and y.shape[-1] > 1:  # The targets are probabilities.
        values = -weighted_sum(xp.log_softmax(prediction.astype(float_type())), y)
        valid = xp.all(y >= 0, axis=-1) & (xp.abs(y.sum(axis=-1, dtype=float) - 1) < 1e-2)
        return xp.where(valid, values, xp.nan).reshape(len(y), -1).mean(axis=1)
    if _has_tokens(prediction, y):
        return _mean_over_tokens(_log_loss, prediction, y)
    scores, is_class = class_scores(prediction, y)
    if scores.shape[1] == 2:
        values = xp.softplus(xp.where(is_class[:, 1], -1, 1) * (scores[:, 1] - scores[:, 0]))
    else:
        values = -xp.sum(xp.where(is_class, xp.log_softmax(scores), 0), axis=1)
    return xp.where(usable(scores, is_class), values, xp.nan)


def _brier(prediction: ArrayLike, y: ArrayLike) -> jax.Array:
    """The Brier score: the squared error of the probabilities, summed over the classes and for two of them halved.

    Args:
        prediction: logits, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels in their declared order, or else sorted.

    Returns:
        The loss of each row.

    References:
        Brier (1950), "Verification of forecasts expressed in terms of probability".

    >>> brier(jnp.zeros((1, 2)), jnp.array([1])).tolist()
    [0.25]
    """
    scores, is_class = class_scores(prediction, y)
    if scores.shape[1] == 2:
        values = (xp.sigmoid(scores[:, 1] - scores[:, 0]) - is_class[:, 1]) ** 2
    else:
        values = xp.sum((xp.softmax(scores) - is_class) ** 2, axis=1)
    return xp.where(usable(scores, is_class), values, xp.nan)


def _hinge(prediction: ArrayLike, y: ArrayLike) -> jax.Array:
    """How far the margin of a row's class over the best other one falls short of 1.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels in their declared order, or else sorted.

    Returns:
        The loss of each row.

    References:
        Crammer and Singer (2001), "On the algorithmic implementation of multiclass kernel-based vector machines".

    >>> hinge(jnp.zeros((1, 2)), jnp.array([1])).tolist()
    [1.0]
    """
    scores, is_class = class_scores(prediction, y)
    margin = xp.sum(xp.where(is_class, scores, 0), axis=1) - xp.max(xp.where(is_class, -xp.inf, scores), 1)
    return xp.where(usable(scores, is_class), xp.maximum(1 - margin, 0), xp.nan)


zero_one = Loss(_zero_one, Traits("zero_one", "class scores", (0, 1), has_gradient=False, binary=True))
log_loss = Loss(_log_loss, Traits("log_loss", "logits", (0, math.inf)))
brier = Loss(_brier, Traits("brier", "logits", (0, 2), (0, 1)))
hinge = Loss(_hinge, Traits("hinge", "class scores", (0, math.inf)))
