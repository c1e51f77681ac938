"""A bootstrap of the whole optimism correction (Noma et al. 2021).

With `size` samples at each stage, fit `b` belongs to outer sample `b // (size + 1)`. Outer sample 0 is the data
itself. The first fit of each is on that sample, and the others are on samples of it.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, safe_sqrt, weighted_mean
from jaxrisk._pytree import Number
from jaxrisk.plans._bootstrap import Bootstrap, counted
from jaxrisk.plans._plan import Split, Splitter
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._overlap import Estimate
from jaxrisk.resampling._scoring import Scores

SIZE = 200


def draw(splitter: Splitter, size: jax.Array, b: jax.Array) -> Draw:
    """The fit trains on the inner sample, and is tested on the outer one."""
    (outer, inner), plan, units = jnp.divmod(b, size + 1), cast(Bootstrap, splitter.plan), splitter.units
    places = jnp.arange(len(units.rank))
    first = jnp.where(outer > 0, plan._drawn(splitter.seed, units, b - inner), places)
    second = first[jnp.where(inner > 0, plan._drawn(splitter.seed, units, b), places)]
    return Draw(b, Split(counted(second, units)[0], counted(first, units)[0]))


def estimate(scores: Scores, size: int) -> tuple[Estimate, jax.Array]:
    """Also the corrected value of each outer sample, NaN where there is none."""
    xp, gaps = namespace(scores.test), scores.test - scores.train
    gaps, present, apparent = (part.reshape(-1, size + 1) for part in (gaps, scores.has_value(gaps), scores.train))
    corrected = xp.where(present[:, 0], apparent[:, 0], np.nan) + weighted_mean(gaps[:, 1:], present[:, 1:])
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
