"""For estimators whose training sets are parts of a plan's own."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import is_traced, replace
from jaxrisk.estimators._problem import Job, Problem
from jaxrisk.learners._base import Fit
from jaxrisk.plans._plan import Split
from jaxrisk.plans._random import bits, shuffled, uniform
from jaxrisk.plans._units import Units


def subset(stream: jax.Array, units: Units, count: Any) -> jax.Array:
    """The rows of `count` random active units, each stratum giving its share. `count` may be traced."""
    if jnp.ndim(units.size):
        offset, whole = uniform(bits(stream, -1)), count
        first, last = (
            jnp.where(end == units.total, whole, jnp.minimum(jnp.floor(end * (whole / units.total) + offset), whole))
            for end in (units.start, units.start + units.size)
        )
        count = jnp.where(whole == units.total, units.size, last - first)
    chosen = shuffled(stream, units.rank, units.size, units.start) < count
    return chosen if units.active is None else chosen & units.active


def fit_on(job: Job, split: Split, replicate: jax.Array) -> Fit:
    """The fit of a split that the job's plan did not draw."""
    return replace(job, splitter=lambda _: split).fit(replicate)[1]


def with_sizes(problem: Problem, train_units: Callable[[int], Iterable[int]]) -> Problem:
    """`train_units(units)` lists how many units a fit may train on, and raises if there are too few."""
    groups, n = problem.plan.groups, len(problem.test_weight)
    if is_traced(groups):
        return replace(problem, sizes=None)
    rows = np.ones(n, int) if groups is None else np.unique(groups, return_counts=True)[1]
    sizes = tuple(sorted({count * int(rows[0]) for count in train_units(len(rows))}))
    return replace(problem, sizes=sizes if problem.sizes is not None and np.ptp(rows) == 0 else None)
