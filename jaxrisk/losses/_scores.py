"""Weighted scores of a whole sample. Each is NaN where it is undefined."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import columns, single_column
from jaxrisk.losses._classification import class_scores, predicted_class, usable
from jaxrisk.losses._measure import Score, Traits
from jaxrisk.losses._regression import residuals


def _if_usable(value: jax.Array, scores: jax.Array, is_class: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(jnp.all(usable(scores, is_class) | (weight == 0)), value, jnp.nan)


def _binary_auc(score: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    order = jnp.argsort(score)
    score, hits, misses = score[order], (weight * positive)[order], (weight * ~positive)[order]
    changes = score[1:] != score[:-1]
    position = jnp.arange(len(score))
    first = lax.cummax(jnp.where(jnp.append(True, changes), position, 0))
    last = lax.cummin(jnp.where(jnp.append(changes, True), position, len(score)), reverse=True)
    below = jnp.append(0, jnp.cumsum(misses))
    # Averaging over the two ends of a run of equal scores makes a tie count half.
    return ratio(jnp.sum(hits * (below[first] + below[last + 1]) / 2), jnp.sum(hits) * below[-1])


def _auc(prediction: ArrayLike, y: ArrayLike, weight: jax.Array) -> jax.Array:
    prediction = single_column(jnp.asarray(prediction))
    if prediction.ndim == 1:  # Only the order matters, so a logit and a probability agree.
        prediction = jnp.stack([jnp.zeros_like(prediction), prediction], axis=1)
    scores, is_class = class_scores(prediction, y)
    if scores.shape[1] == 2:
        value = _binary_auc(scores[:, 1] - scores[:, 0], is_class[:, 1], weight)
    else:
        # Rounding in the softmax must not split rows whose probabilities are equal, as votes often are.
        log_probability = lax.reduce_precision(jax.nn.log_softmax(scores), exponent_bits=8, mantissa_bits=15)
        value = jnp.mean(jax.vmap(_binary_auc, (1, 1, None))(log_probability, is_class, weight))
    return _if_usable(value, scores, is_class, weight)


def _r2(prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    targets = columns(y).T
    shifted = targets - targets[:, jnp.argmax(weight), None]  # A constant target becomes exactly 0.
    total = weighted_sum((shifted - weighted_mean(shifted, weight)[:, None]) ** 2, weight)
    return jnp.mean(1 - ratio(weighted_sum(residuals(prediction, y).T ** 2, weight), total))


def _tallies(prediction: ArrayLike, y: ArrayLike, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each class, the weight that is rightly predicted, that belongs to it, and that is predicted."""
    scores, is_class = class_scores(prediction, y)
    said = predicted_class(scores) == jnp.arange(scores.shape[1])[:, None]
    right = _if_usable(jnp.sum(weight * (said & is_class.T), axis=1), scores, is_class, weight)
    return right, jnp.sum(weight * is_class.T, axis=1), jnp.sum(weight * said, axis=1)


def _f1(prediction: ArrayLike, y: ArrayLike, weight: jax.Array) -> jax.Array:
    right, actual, said = _tallies(prediction, y, weight)
    each = ratio(2 * right, actual + said)
    return each[1] if len(each) == 2 else weighted_mean(each, actual + said > 0)


def _balanced_accuracy(prediction: ArrayLike, y: ArrayLike, weight: jax.Array) -> jax.Array:
    right, actual, _ = _tallies(prediction, y, weight)
    return jnp.where(jnp.sum(actual > 0) > 1, weighted_mean(ratio(right, actual), actual > 0), jnp.nan)


_OF_RANKS = Traits(takes="class scores", range=(0, 1), has_gradient=False, needs_several_rows=True)

auc = Score(_auc, True, _traits=_OF_RANKS._replace(name="auc", chance=0.5))
r2 = Score(_r2, True, _traits=Traits("r2", "values", (-math.inf, 1), needs_several_rows=True))
f1 = Score(_f1, True, _traits=_OF_RANKS._replace(name="f1"))
balanced_accuracy = Score(_balanced_accuracy, True, _traits=_OF_RANKS._replace(name="balanced_accuracy"))
