"""Survival at a horizon, as a problem of two classes (Graf et al. 1999; Uno et al. 2007).

A row has the label 1 if its event came by the horizon, and 0 if it was followed that long without one. A row that was
censored before has none. The others make up for it: each is weighted by the inverse of the Kaplan-Meier chance of still
being followed just before its own time, or the horizon if that is earlier.
"""

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.host import is_small, once
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._arrays import float_type
from jaxrisk.losses._measure import Measure
from jaxrisk.losses._survival import times_and_events


def is_of_times(measure: Measure) -> bool:
    """Whether it keeps to the times themselves. Every other measure takes the two classes."""
    return measure._traits.name in ("concordance", "calibration_slope")


def as_logits(log_hazard: jax.Array) -> jax.Array:
    """Of the risk `1 - exp(-hazard)`."""
    hazard = xp.exp(xp.clip(log_hazard, -60, 4))
    return xp.stack([xp.zeros_like(hazard), xp.log(xp.expm1(hazard))], axis=1)


def check_horizon(y: Tree, weight: jax.Array, horizon: float) -> None:
    if is_traced((y, weight)):
        return
    time, event, *strata = np.asarray(y, float_type())[np.asarray(weight) > 0].T
    horizon = time.dtype.type(horizon)
    is_free = (time > horizon) | ((time == horizon) & (event == 0))
    stratum = strata[0] if strata else 0 * time
    if len(short := np.setdiff1d(stratum, stratum[is_free])):
        end = time[stratum == short[0]].max()
        which = f" of the stratum of row {np.flatnonzero(np.asarray(weight) > 0)[np.argmax(stratum == short[0])]}"
        raise ValueError(
            f"horizon={horizon:g} is past the follow-up{which * len(strata)}, which ends at {end:g}: no "
            "row is known to be free of the event then. Choose an earlier time, in the units of y."
        )
    if not np.any((time <= horizon) & (event == 1)):
        raise ValueError(f"No row has its event by horizon={horizon:g}. Choose a later time, in the units of y.")


@once(lambda horizon, y, weight: is_small(y), 0)
def labelled(horizon: float, y: Tree, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The labels, and the weights. Those are 0 for all rows if none is followed for long enough."""
    time, event = times_and_events(y)
    horizon = xp.asarray(horizon, time.dtype)
    label = (time <= horizon) & (event == 1)
    is_lost = (time < horizon) & (event == 0)
    # At one time, events come first. Those who are lost then are lost one after another, which has the same product.
    order = xp.lexsort(xp.stop_gradient((-event, time)))
    own = weight[order]
    followed = xp.cumsum(own[::-1])[::-1]
    chance = xp.exp(xp.cumsum(xp.log1p(-xp.minimum(ratio(own * is_lost[order], followed, 0), 1 - 1e-7))))
    inverse = xp.zeros_like(chance).at[order].set(1 / chance)
    is_known = xp.any((weight > 0) & (time >= horizon)) | ~xp.any((weight > 0) & is_lost)
    return label.astype(xp.int32), xp.where(is_lost | ~is_known, 0, weight * inverse)
