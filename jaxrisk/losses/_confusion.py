"""Scores of the predicted classes. With more than two and no positive one, they average over the classes."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._pytree import Number
from jaxrisk.losses._classification import class_scores, predicted_class
from jaxrisk.losses._scores import OF_CLASSES, ClassScore, checked_column, if_usable


def marks(
    scores: jax.Array, is_class: jax.Array, column: int | None = None, threshold: Number | None = None
) -> tuple[jax.Array, jax.Array]:
    """For each class, the rows that are predicted to be of it, and those that are.

    With a `column` or a `threshold` there are two classes: the rest, and the positive one.
    """
    said = predicted_class(scores) == xp.arange(scores.shape[1])[:, None]
    actual = is_class.T
    if column is None and threshold is None:
        return said, actual
    column = checked_column(column, scores.shape[1])
    # A share of votes that equals the threshold reaches it, however the softmax rounds.
    says = said[column] if threshold is None else xp.softmax(scores)[:, column] >= threshold * (1 - 1e-6)
    return xp.stack([~says, says]), xp.stack([~actual[column], actual[column]])


def _of_tallies(formula: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """A score from each class's weight that is rightly predicted, that belongs to it, and that is predicted."""

    @wraps(formula)
    def score(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, **options: Any) -> jax.Array:
        scores, is_class = class_scores(prediction, y)
        said, actual = marks(scores, is_class, **options)
        right, *totals = (xp.sum(xp.where(rows, weight, 0), axis=1) for rows in (said & actual, actual, said))
        return formula(if_usable(right, scores, is_class, weight), *totals)

    return score


@_of_tallies
def _f1(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """F1: the harmonic mean of precision and recall. Higher is better.

    Of two classes, the second is positive. With more, it is the mean over the classes.
    `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN if the positive class is neither present nor predicted.

    References:
        Sokolova and Lapalme (2009), "A systematic analysis of performance measures for classification tasks".

    >>> round(float(f1(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    0.8
    """
    each = ratio(2 * right, actual + said)
    return each[1] if len(each) == 2 else weighted_mean(each, actual + said > 0)


@_of_tallies
def _balanced_accuracy(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """The mean of the classes' recalls. Higher is better.

    `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN with one class.

    References:
        Brodersen et al. (2010), "The balanced accuracy and its posterior distribution".

    >>> round(float(balanced_accuracy(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    0.83
    """
    return xp.where(xp.sum(actual > 0) > 1, weighted_mean(ratio(right, actual), actual > 0), xp.nan)


@_of_tallies
def _precision(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """Precision: the share of the rows predicted positive that are so. Higher is better.

    Of two classes, the second is positive. With more, it is the mean over the classes, and one that is
    never predicted counts 0. `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN if no row is predicted positive.

    References:
        Sokolova and Lapalme (2009), "A systematic analysis of performance measures for classification tasks".

    >>> round(float(precision(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    1.0
    """
    return (
        ratio(right, said)[1]
        if len(right) == 2
        else weighted_mean(ratio(right, said, 0) + 0 * right, actual + said > 0)
    )


@_of_tallies
def _recall(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """Recall, or sensitivity: the share of the positive rows that are predicted so. Higher is better.

    Of two classes, the second is positive. With more, it is the mean over the classes present.
    `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN if no row is positive.

    References:
        Sokolova and Lapalme (2009), "A systematic analysis of performance measures for classification tasks".

    >>> round(float(recall(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    0.67
    """
    return ratio(right, actual)[1] if len(right) == 2 else weighted_mean(ratio(right, actual), actual > 0)


@_of_tallies
def _specificity(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """Specificity: the share of the negative rows that are predicted so. Higher is better.

    Of two classes, the second is positive. With more, it is the mean over the classes present.
    `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN if no row is negative.

    References:
        Sokolova and Lapalme (2009), "A systematic analysis of performance measures for classification tasks".

    >>> round(float(specificity(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    1.0
    """
    if len(right) == 2:
        return ratio(right, actual)[0]
    return weighted_mean(1 - ratio(said - right, actual.sum() - actual), actual + said > 0)


@_of_tallies
def _mcc(right: jax.Array, actual: jax.Array, said: jax.Array) -> jax.Array:
    """Matthews' correlation of the predicted and the true classes. Higher is better.

    `.using(positive=, threshold=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from -1 to 1; 0 for a constant prediction, and NaN with one class.

    References:
        Gorodkin (2004), "Comparing two K-category assignments by a K-category correlation coefficient".

    >>> round(float(mcc(jnp.eye(2)[jnp.array([0, 0, 1, 1])], jnp.array([0, 1, 1, 1]))), 2)
    0.58
    """
    right, actual, said = (part / actual.sum() for part in (right, actual, said))
    others = 1 - np.eye(len(right), dtype=right.dtype)  # Sums over them keep the digits of a rare class.
    spreads = xp.sum(actual * dot(others, actual)) * xp.sum(said * dot(others, said))
    covariance = xp.sum(right * dot(others, actual) - actual * (said - right))
    return xp.where(
        xp.sum(actual > 0) > 1, xp.clip(ratio(covariance, xp.sqrt(spreads), 0), -1, 1) + 0 * right[0], xp.nan
    )


f1 = ClassScore(_f1, True, _traits=OF_CLASSES._replace(name="f1"))
balanced_accuracy = ClassScore(_balanced_accuracy, True, _traits=OF_CLASSES._replace(name="balanced_accuracy"))
precision = ClassScore(_precision, True, _traits=OF_CLASSES._replace(name="precision"))
recall = ClassScore(_recall, True, _traits=OF_CLASSES._replace(name="recall"))
specificity = ClassScore(_specificity, True, _traits=OF_CLASSES._replace(name="specificity"))
mcc = ClassScore(_mcc, True, _traits=OF_CLASSES._replace(name="mcc", range=(-1, 1), chance=0.0))
