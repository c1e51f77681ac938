"""A bootstrap of the whole optimism correction (Noma et al. 2021).

With `size` samples at each stage, fit `b` belongs to outer sample `b // (size + 1)`. Outer sample 0 is the data
itself. The first fit of each is on that sample, and the others are on samples of it.
"""

import math
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, safe_sqrt, weighted_mean
from jaxrisk._pytree import Number
from jaxrisk.engine._tally import Tally
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.plans._bootstrap import Bootstrap, counted
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._overlap import Estimate
from jaxrisk.resampling._scoring import Scores

SIZE = 200
_OUT_OF_BAG = math.exp(-1)


def check_covers(measure: Measure) -> None:
    if measure._traits.name in ("calibration_slope", "calibration_intercept"):
        raise ValueError(
            f"two_stage does not cover a model's {measure._traits.name}: the corrected value hardly varies from sample "
            "to sample, while the model's own does. Leave out method=, or use validate."
        )


def memorises(measure: Measure, size: int, scores: Scores) -> jax.Array:
    """Whether the samples of the data itself show the measure far nearer to its best on their rows than on others."""
    first = namespace(scores.test).arange(len(scores.test)) <= size
    seen = scores.mean(scores.train, first)
    unseen = seen + (scores.mean(scores.test, first) - seen) / _OUT_OF_BAG
    best = math.nan if measure.higher_is_better is None else measure._traits.range[measure.higher_is_better]
    if isinstance(measure, Loss) and math.isinf(best):  # A user's loss states no range, and most end at 0.
        return (seen >= 0) & (seen < 0.3 * unseen)
    return abs(seen - best) < 0.3 * abs(unseen - best)


def draw(splitter: Splitter, size: jax.Array, b: jax.Array) -> Draw:
    """The fit trains on the inner sample, and is tested on the outer one."""
    outer, inner = jnp.divmod(b, size + 1)
    plan = cast(Bootstrap, splitter.plan)
    units = splitter.units
    places = jnp.arange(len(units.rank))
    first = jnp.where(outer > 0, plan._drawn(splitter.seed, units, b - inner), places)
    second = first[jnp.where(inner > 0, plan._drawn(splitter.seed, units, b), places)]
    return Draw(b, Split(counted(second, units)[0], counted(first, units)[0]))


def refuse_memorisers(measures: tuple[Measure, ...], size: int, pilot: Tally) -> None:
    """`pilot` is of the first `size + 1` fits, so that a refusal need not wait for all the others."""
    for measure, scores in zip(measures, pilot.kept.scores, strict=True):
        if np.any(scores.by_entry(partial(memorises, measure, size))):
            raise ValueError(
                "The learner nearly memorises its rows, so the correction for optimism flatters it, and two_stage "
                "does not cover its risk. Leave out method=."
            )


def estimate(measure: Measure, scores: Scores, size: int) -> tuple[Estimate, jax.Array]:
    """Also the corrected value of each outer sample, NaN where there is none."""
    xp = namespace(scores.test)
    gaps = scores.test - scores.train
    gaps, present, apparent = (part.reshape(-1, size + 1) for part in (gaps, scores.has_value(gaps), scores.train))
    corrected = xp.where(present[:, 0], apparent[:, 0], np.nan) + weighted_mean(gaps[:, 1:], present[:, 1:])
    corrected = xp.where(memorises(measure, size, scores), np.nan, corrected)  # Under a trace nothing can be refused.
    noise = deviation(gaps[0, 1:], present[0, 1:]) / safe_sqrt(present[0, 1:].sum(dtype=gaps.dtype))
    return Estimate(corrected[0], deviation(corrected[1:], ~xp.isnan(corrected[1:])), noise), corrected[1:]


def interval(corrected: jax.Array, error: jax.Array, level: Number) -> Interval:
    """The percentiles. They are NaN if the standard error is."""
    xp = namespace(corrected)
    return Interval(
        *(
            xp.nanquantile(corrected, tail, axis=0).astype(error.dtype) + 0 * error
            for tail in ((1 - level) / 2, (1 + level) / 2)
        )
    )
