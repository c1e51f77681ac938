"""For estimators whose training sets are parts of a plan's own."""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxrisk._pytree import is_traced, replace
from jaxrisk.estimators._problem import Job, Problem
from jaxrisk.learners._base import Fit
from jaxrisk.plans._plan import Split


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
