"""The no-information rate: a model's loss if targets had nothing to do with features."""

import jax
import jax.numpy as jnp

from jaxrisk import losses
from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._pytree import Tree, take
from jaxrisk.engine._batch import Output
from jaxrisk.engine._loop import replicate
from jaxrisk.engine._run import Run
from jaxrisk.losses._loss import Loss, Measure, Score, is_one_of
from jaxrisk.losses._regression import columns
from jaxrisk.plans._random import seed_of, shuffled, stream_of

# All pairs up to 8,192 rows. Beyond, this many random ones: an error near 1e-4 of the loss's deviation.
_PAIRS = 2**26
_PERMUTED_ROWS = 2**18  # A score is averaged over about this many rows in all, in 4 to 1,024 permutations.


def _offset(context: tuple[Loss, Tree, Tree, jax.Array, jax.Array], b: jax.Array) -> Output:
    """Pair each prediction with the target `b` places on: all `n` offsets give all pairs."""
    loss, prediction, y, weight, order = context
    other = order[(jnp.arange(len(weight)) + b) % len(weight)]
    pairs = weight * weight[other]
    return Output(sums=(weighted_sum(loss(prediction, take(y, other)), pairs), pairs.sum()))


def _permutation(context: tuple[Score, Tree, Tree, jax.Array, jax.Array], b: jax.Array) -> Output:
    score, prediction, y, weight, seed = context
    other = shuffled(stream_of(seed, b), jnp.arange(len(weight)), len(weight))
    return Output(kept=score(prediction, take(y, other), weight * weight[other]))


def no_information(
    key: jax.Array, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array, classes: int | None
) -> jax.Array:
    """The weighted mean of `loss(prediction[i], y[j])` over all pairs; for a score, over permuted targets."""
    n, weight = len(weight), weight / weight.mean()
    if isinstance(measure, Score):
        if is_one_of(measure, losses.auc):
            return jnp.full((), 0.5, weight.dtype)
        count = min(max(_PERMUTED_ROWS // n, 4), 1024)
        scores = replicate(_permutation, (measure, prediction, y, weight, seed_of(key)), count, Run()).kept
        return weighted_mean(scores, ~jnp.isnan(scores))
    if is_one_of(measure, losses.squared):
        sides = [columns(prediction).T, columns(y).T]
        means = [weighted_mean(side, weight) for side in sides]
        spreads = [weighted_mean((side - mean[:, None]) ** 2, weight) for side, mean in zip(sides, means, strict=True)]
        return jnp.mean(spreads[0] + spreads[1] + (means[0] - means[1]) ** 2)
    if measure.of_labels and classes is None:
        if prediction.size == n:  # Predicted labels: the chance that two draws differ.
            order = jnp.argsort(y)
            below = jnp.append(0, jnp.cumsum(weight[order]))
            first, last = (below[jnp.searchsorted(y[order], prediction.ravel(), side)] for side in ("left", "right"))
            return 1 - weighted_mean(last - first, weight) / below[-1]
        classes = prediction.shape[1]
    if classes is not None:
        labels = jnp.arange(classes).astype(y.dtype)
        risks = jax.lax.map(lambda label: weighted_mean(measure(prediction, jnp.full_like(y, label)), weight), labels)
        return weighted_mean(risks, jnp.sum(weight * (y == labels[:, None]), axis=1))
    count = min(n, max(_PAIRS // n, 1))
    order = jnp.arange(n) if count == n else shuffled(stream_of(seed_of(key), jnp.int32(0)), jnp.arange(n), n)
    return ratio(*replicate(_offset, (measure, prediction, y, weight, order), count, Run()).sums)
