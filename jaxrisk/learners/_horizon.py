"""A learner of survival, set to predict the logarithm of the cumulative hazard by some time."""

from typing import Any

import jax
import numpy as np

from jaxrisk._pytree import is_traced, replace
from jaxrisk.data._options import real_numbers
from jaxrisk.learners._base import BaseLearner


def checked_horizon(horizon: Any, several: bool = False) -> Any:
    times = None if is_traced(horizon) else real_numbers(horizon, "horizon")
    if times is None or times.ndim > several or not times.size or not (np.isfinite(times) & (times >= 0)).all():
        raise ValueError(f"horizon must be a time in the units of y, as a Python number from 0 up, not {horizon!r}.")
    return tuple(times.tolist()) if times.ndim else times.item()


def _has_hazard(node: object) -> bool:
    return hasattr(type(node), "_at_horizon")


def at_horizon(learner: BaseLearner, horizon: float | tuple[float, ...]) -> BaseLearner:
    if learner._target.own or not any(map(_has_hazard, jax.tree.leaves(learner, _has_hazard))):
        raise ValueError("horizon= needs a baseline hazard, so the learner must be cox, or have one as its last step.")
    timed = jax.tree.map(
        lambda node: node._at_horizon(horizon) if _has_hazard(node) else node, learner, is_leaf=_has_hazard
    )
    return _with_names_of(learner, timed)


def _with_names_of(old: Any, new: Any) -> Any:
    """The names of candidates stay on the host, so a mapped learner lacks them."""
    if hasattr(old, "steps") and isinstance(old.steps, tuple):
        return replace(new, steps=(*new.steps[:-1], _with_names_of(old.steps[-1], new.steps[-1])))
    return replace(new, _names=old._names) if old._names else new


def check_follow_up(log_hazard: Any, horizon: Any) -> None:
    if (
        not is_traced(log_hazard)
        and (is_unknown := np.isnan(log_hazard).reshape(len(log_hazard), -1).any(axis=1)).any()
    ):
        raise ValueError(
            f"The model says nothing about row {is_unknown.argmax()} at horizon={np.max(horizon):g}. That is past the "
            "follow-up of the rows that it was fitted on. With strata, only those of the row's own count, and a new "
            "stratum has none."
        )
