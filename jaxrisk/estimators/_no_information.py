"""The no-information rate: a model's loss if targets had nothing to do with features."""

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import centred
from jaxrisk._numerics.jaxprs import depends
from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._pytree import Tree, take
from jaxrisk.data._arrays import columns
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run
from jaxrisk.engine._tally import Output
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans._random import seed_of, shuffled, stream_of

# All pairs up to 8,192 rows. Beyond, this many random ones: an error near 1e-4 of the loss's deviation.
_PAIRS = 2**26
_PERMUTED_ROWS = 2**18  # A score is averaged over about this many rows in all, in 4 to 1,024 permutations.


def _offset(loss: Loss, prediction: Tree, y: Tree, weight: jax.Array, order: jax.Array, b: jax.Array) -> Output:
    """Pair each prediction with the target `b` places on: all `n` offsets give all pairs."""
    other = order[(xp.arange(len(weight)) + b) % len(weight)]
    pairs = weight * weight[other]
    return Output(sums=(weighted_sum(loss._where(pairs > 0, prediction, take(y, other)), pairs), pairs.sum()))


def _permutation(score: Score, prediction: Tree, y: Tree, weight: jax.Array, seed: jax.Array, b: jax.Array) -> Output:
    other = shuffled(stream_of(seed, b), xp.arange(len(weight)), len(weight))
    return Output(kept=score(prediction, take(y, other), weight * weight[other]))


def _ignores_targets(measure: Measure, prediction: Tree, y: Tree) -> bool:
    """As the loss of a density model does. Pairing its rows with other targets then takes no information away."""
    program = jax.make_jaxpr(lambda y: measure(prediction, y))(y).jaxpr
    return not any(depends(program, [True] * len(program.invars)))


def has_closed_form(measure: Measure, labels: ArrayLike | None) -> bool:
    """Whether the measure is a built-in one, whose rate takes no run of its own."""
    traits = measure._traits
    is_by_formula = isinstance(measure, Loss) and (traits.best_at_mean or labels is not None)
    return traits.name is not None and (traits.chance is not None or is_by_formula)


def no_information(
    key: jax.Array, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array, labels: ArrayLike | None
) -> jax.Array:
    """The weighted mean of `loss(prediction[i], y[j])` over all pairs; for a score, over permuted targets.

    `labels` are all the values that `y` can take, if the learner says. It is NaN if the measure ignores `y`.
    """
    n = len(weight)
    weight = weight / weight.mean()
    if measure._traits.chance is not None:
        return xp.full((), measure._traits.chance, weight.dtype)
    if measure._traits.name is None and _ignores_targets(measure, prediction, y):
        return xp.full((), xp.nan, weight.dtype)
    if isinstance(measure, Score):
        count = min(max(_PERMUTED_ROWS // n, 4), 1024)
        scores = replicate(Partial(_permutation, measure, prediction, y, weight, seed_of(key)), count, Run()).kept
        return weighted_mean(scores.T, ~xp.isnan(scores.T))
    if measure._traits.best_at_mean:
        prediction = columns(prediction)
        y = columns(y)
        mean = xp.broadcast_to(centred(y, weight)[1], y.shape)
        return weighted_mean(measure(mean, y) + measure(prediction, mean), weight)
    if measure._traits.of_classes and labels is None and y.ndim == 1 and prediction.ndim < 3:
        if prediction.size == n:  # Predicted labels: the chance that two draws differ.
            order = xp.argsort(y)
            below = xp.append(0, xp.cumsum(weight[order]))
            first, last = (below[xp.searchsorted(y[order], prediction.ravel(), side)] for side in ("left", "right"))
            return 1 - weighted_mean(last - first, weight) / below[-1]
        labels = xp.arange(prediction.shape[1])
    if labels is not None:
        labels = xp.asarray(labels, y.dtype)
        risks = xp.map(
            lambda label: weighted_mean(measure._where(weight > 0, prediction, xp.full_like(y, label)), weight), labels
        )
        return weighted_mean(risks, xp.sum(weight * (y == labels[:, None]), axis=1))
    count = min(n, max(_PAIRS // n, 1))
    order = xp.arange(n) if count == n else shuffled(stream_of(seed_of(key), xp.int32(0)), xp.arange(n), n)
    return ratio(*replicate(Partial(_offset, measure, prediction, y, weight, order), count, Run()).sums)
