"""How far a corrected value gives way from Harrell's correction to the out-of-bag value.

    corrected = (1 - share) * (apparent + optimism) + share * out_of_bag

Harrell's correction scores each refit on all rows, most of which it has seen. That is right while a row sways its own
prediction only a little, and flatters once it does more. Two ratios show how far things have gone:

    luck   = (out_of_bag - apparent) / (chance - apparent)      1 if all the apparent skill is fitted noise
    memory = (out_of_bag - apparent) / (out_of_bag - perfect)   1 if the training rows are predicted perfectly

The share is 0 until either reaches a quarter, and then rises in a straight line. The ends of those lines were chosen on
simulations like those of `examples/studies/corrected_value.py`.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import count_true, deviation, ratio, safe_sqrt, weighted_mean
from jaxrisk._pytree import Number, replace
from jaxrisk.losses._measure import Measure, Score, sign

IN_BAG = 0.632  # The fraction of many rows that a bootstrap sample holds.
SMALL_STRATA = 0.66  # A sample holds more than this of a stratum with up to six rows or groups.

_BARELY = 0.25
_ALL_LUCK = 0.9
# A score such as AUC is perfect as soon as the training rows are in order. A loss stays some way above its best.
_MEMORISED_RANKS = 0.9
_MEMORISED_LOSSES = 0.7
# An SVM loses more than others by the rows that a sample lacks. Margins have no calibration slope, which is the measure
# that needs a share of exactly 1.
_MOST_FOR_MARGINS = 0.85


Estimates = Any  # A `BootstrapRisk`, whose module imports this one.


class Overfitting(NamedTuple):
    share: jax.Array  # Of `out_of_bag` in the corrected value.
    memorised: jax.Array  # From 0 to 1: how far .632+ flatters too.


def _ramp(value: jax.Array, start: float, end: float) -> jax.Array:
    return namespace(value).clip((value - start) / (end - start), 0, 1)


def finite_or(value: jax.Array, otherwise: Number) -> jax.Array:
    """For use before any arithmetic: a NaN that is masked only afterwards still spoils the gradient."""
    xp = namespace(value, otherwise)
    return xp.where(xp.isfinite(value), value, otherwise)


def blend(share: Number, first: Number, second: Number) -> jax.Array:
    """From `first` at a share of 0 to `second` at 1. The one that has no part in it may be NaN."""
    xp = namespace(share, first, second)
    return (1 - share) * xp.where(share < 1, first, 0) + share * xp.where(share > 0, second, 0)


def spread(values: jax.Array) -> jax.Array:
    """The deviation over the replicates that have a value. They lie along the first axis."""
    return deviation(values.T, namespace(values).isfinite(values.T))


def _luck(result: Estimates, measure: Measure, apparent: jax.Array, gap: jax.Array) -> jax.Array:
    xp = namespace(apparent, gap)
    chance = finite_or(result.no_information, apparent)
    room = chance - apparent
    has_fixed_chance = measure._traits.chance is not None and math.isfinite(measure._traits.chance)
    if measure.higher_is_better is None:
        # A score such as the calibration intercept is the same by chance, and then its room is mere noise.
        least = 0 if has_fixed_chance else 2 * finite_or(spread(result.replicates.test), 0)
        return ratio(gap * xp.sign(room), xp.maximum(abs(room), least), 0)
    has_room = sign(measure) * room > 1e-5 * abs(chance)
    # A penalty can leave the model without any skill while its refits find some. Harrell's value is then below chance.
    is_overdone = has_fixed_chance & (sign(measure) * result.optimism > 1e-5)
    return xp.where(has_room, gap / xp.where(has_room, room, 1), is_overdone)


def _memory_by_curvature(result: Estimates) -> jax.Array:
    """`memory` for a measure whose perfect value is not known.

    A row has on average 0 copies in training if it counts for `test`, 1 for `full` and 2 for `train`. Harrell's
    correction takes the step from 2 to 1 for that from 1 to 0. If one copy is enough to memorise a row, the second step
    is longer, by (0.632 - 0.368) / 0.368 of the first.
    """
    replicates = result.replicates
    xp = namespace(replicates.test)
    steps = replicates.full - replicates.train  # type: ignore[operator]
    bends = replicates.test - replicates.full - steps  # type: ignore[operator]
    present = xp.isfinite(bends.T)
    optimism = finite_or(result.optimism, 0)
    error = ratio(finite_or(spread(bends), 0), safe_sqrt(1.0 * count_true(present)), 0)
    bend = xp.sign(optimism) * finite_or(weighted_mean(bends.T, present), 0) - 2 * error
    # An optimism that is small beside the sampling error does no harm, however it bends.
    step = xp.maximum(abs(optimism), finite_or(spread(steps), 0))
    return ratio(bend, step * (2 * IN_BAG - 1) / (1 - IN_BAG), 0)


def overfitting(result: Estimates, measure: Measure, margins: bool | jax.Array) -> Overfitting:
    """As one measure shows it."""
    xp = namespace(result.apparent, result.out_of_bag)
    apparent = finite_or(result.apparent, finite_or(result.out_of_bag, 0))
    out_of_bag = finite_or(result.out_of_bag, apparent)
    gap = out_of_bag - apparent
    least, most = measure._traits.range
    perfect = {True: most, False: least, None: math.nan}[measure.higher_is_better]
    # An AUC that is perfect out of bag too cannot show that the report's other measures are safe, so it counts as 1.
    memory = ratio(gap, out_of_bag - perfect, 1) if math.isfinite(perfect) else _memory_by_curvature(result)
    is_of_ranks = isinstance(measure, Score) and math.isfinite(most - least)
    by_memory = _ramp(memory, _BARELY, _MEMORISED_RANKS if is_of_ranks else _MEMORISED_LOSSES)
    by_luck = _ramp(_luck(result, measure, apparent, gap), _BARELY, _ALL_LUCK)
    # Counts drawn from a stratum of m vary less than those from many rows, so the optimism lacks 1 / m of its size. For
    # least squares a share of 2 / (m + 1) makes up for it.
    by_strata = _ramp(result._in_bag, SMALL_STRATA, 0.79)
    share = xp.maximum(xp.maximum(by_luck, by_strata), xp.minimum(by_memory, xp.where(margins, _MOST_FOR_MARGINS, 1)))
    return Overfitting(share.astype(gap.dtype), _ramp(by_memory, 0.6, 1))


def with_share(result: Estimates, share: jax.Array) -> Estimates:
    """With its corrected value. Where only one of the two values exists, that one stands alone."""
    xp = namespace(result.apparent, share)
    # The training rows of a flexible learner are separated, and so have no calibration slope.
    lacks_training_value = xp.isnan(result.apparent) | (2 * result._optimism_count < result.used - result.failed)
    share = xp.where(lacks_training_value, 1, share)
    share = xp.where(xp.isnan(result.out_of_bag) | result._model_failed, 0, share)
    return replace(
        result,
        corrected=blend(share, result.apparent + result.optimism, result.out_of_bag),
        out_of_bag_share=share,
        undefined=xp.where(xp.all(share == 1), xp.max(result._lack_test), xp.max(result._lack_any)),
    )


def rule(share: Number) -> str:
    """In words: what the corrected value is."""
    if np.all(share == 0):
        return "apparent + optimism"
    if np.all(share == 1):
        return "out_of_bag"
    if np.ndim(share):
        return "a mix of apparent + optimism and out_of_bag, by out_of_bag_share"
    shown = np.clip(np.round(float(share), 2), 0.01, 0.99)
    return f"{1 - shown:.2f} * (apparent + optimism) + {shown:.2f} * out_of_bag"
