"""The candidates that cannot be told from the best (Hansen, Lunde and Nason 2011)."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import CANDIDATE_CHECKS
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Count, Tree, is_traced, pytree, static
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Key, OnFailure, fraction, random_key
from jaxrisk.engine._run import Run, running
from jaxrisk.learners._base import LearnerLike
from jaxrisk.losses._measure import sign
from jaxrisk.plans._plan import keys
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._overlap import SPLIT_TEST, difference_t, with_splits
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.selection._assess import Assessment, assess_each, checked_criterion
from jaxrisk.selection._candidates import Candidates, Names, by_name

_DRAWS = 10_000


@pytree
class ConfidenceSet(Report):
    """The result of `confidence_set`.

    Attributes:
        level: of `members`.
    """

    level: jax.Array
    _p_values: jax.Array
    _found: Assessment
    _names: Names = static()
    _caption: Caption = static(default=Caption())

    _title = "Confidence set"
    _checks = ("no_candidate", *(kind for kind in CANDIDATE_CHECKS if kind != "candidates_undefined"))

    @property
    def p_values(self) -> OrderedDict[Any, Any]:
        """By name: a candidate is a member at every level above 1 less this. The best has 1."""
        return by_name(self._names, self._p_values)

    @property
    def risks(self) -> OrderedDict[Any, Any]:
        """By name: each candidate's mean risk over the splits."""
        return by_name(self._names, self._found.risk)

    @property
    def members(self) -> list[Any]:
        """The names of those that may be the best, in the order given."""
        if is_traced(self._p_values) or np.ndim(self._p_values) > 1:
            raise ValueError("Under jit or vmap there is no single list of members. Compare p_values with 1 - level.")
        return [name for name, p_value in self.p_values.items() if p_value > 1 - self.level]

    def _table(self) -> Columns:
        return {
            "candidate": list(map(str, self._names)),
            "risk": list(self.risks.values()),
            "p_value": list(self.p_values.values()),
        }

    def _notes(self) -> list[str]:
        return [
            f"At {100 * float(self.level):.4g}%, the best is among: {', '.join(map(str, self.members))}.",
            *super()._notes(),
        ]


@compiled
def _tested(key: jax.Array, candidates: Candidates, problem: Problem, units: Count, parts: list[Tree]) -> Tree:
    """The worst leaves, one at a time. Its test is the largest t of any pair that is left, against simulated ones."""
    found = lax.stop_gradient(candidates.joined(parts))
    measure = problem.measures[0]
    usable = jnp.isfinite(found.risk)
    values = sign(measure) * found.replicates.test
    present = jnp.all(jnp.isfinite(values) | ~usable[:, None], axis=0)
    values = jnp.where(usable[:, None] & present, values, 0)
    pairs = lax.map(lambda own: difference_t(own - values, jnp.broadcast_to(present, values.shape), units), values)
    t = jnp.where(pairs.standard_error > 0, ratio(pairs.centre, pairs.standard_error, 0), jnp.sign(pairs.centre) * 1e30)
    t = jnp.where(usable, jnp.where(usable[:, None], t, jnp.inf), 0)

    def leave(left: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        excess = jnp.where(left, jnp.max(jnp.where(left, t, 0), axis=1), -1)
        return left.at[jnp.argmax(excess)].set(False), (jnp.argmax(excess), excess.max())

    order, observed = lax.scan(leave, jnp.ones(len(t), bool), length=len(t))[1]
    # Normal errors with the correlations of the splits' values, over a scale as uncertain as a t statistic's.
    degrees_of_freedom = jnp.minimum(
        pairs.degrees_of_freedom.max(),
        _shapes.of_score(measure, problem.sample.y, problem.test_weight, problem.plan.groups)[1],
    )
    normal, scale = jax.random.split(keys(key)[3])
    centred = (values - (values.sum(axis=1) / present.sum())[:, None]) * present
    errors = dot(centred, jax.random.normal(normal, (len(present), _DRAWS)))
    errors /= jnp.sqrt(jax.random.chisquare(scale, degrees_of_freedom, (_DRAWS,)) / degrees_of_freedom)

    def join(state: tuple[jax.Array, jax.Array], step: tuple[jax.Array, jax.Array]) -> tuple[Tree, jax.Array]:
        left, largest = state
        new, statistic = step
        lengths = jnp.linalg.norm(centred[new] - centred, axis=1) * left * usable[new]
        largest = jnp.maximum(largest, ratio(jnp.abs(errors[new] - errors), lengths[:, None], 0).max(axis=0))
        return (left.at[new].set(usable[new]), largest), jnp.mean(largest >= statistic, dtype=values.dtype)

    p_values = lax.scan(join, (jnp.zeros(len(t), bool), 0 * errors[0]), (order, observed), reverse=True)[1]
    return jnp.zeros_like(p_values).at[order].set(lax.cummax(p_values)), found._replace(per_row=None)


@public
def confidence_set(
    key: Key,
    candidates: Mapping[Any, LearnerLike],
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    level: float = 0.95,
    groups: Ids = None,
    strata: Ids = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> ConfidenceSet:
    """The candidates that cannot be told from the best.

    It is one statement about all of them at once. The splits and the variance of each pair's difference are those of
    `compare`.

    Args:
        key: a JAX key, or an integer seed.
        candidates: a dict of name to learner, such as `grid` makes.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        level: the least chance that the candidate with the best average risk is among them.
        groups: `(n,)` ids of rows that belong together, which no split parts.
        strata: `(n,)` classes or a quantity, of which each part of a split gets its share.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `ConfidenceSet`, with the names of its `.members`, and `.p_values` and `.risks` by name.

    References:
        Hansen, Lunde and Nason (2011), "The model confidence set".

    >>> from jaxrisk import grid, learners, losses
    >>> x = np.arange(40.0)
    >>> confidence_set(0, grid(learners.ridge, alpha=[0.1, 10, 1e5]), x, x + np.cos(x), loss=losses.squared).members
    ['alpha=0.1', 'alpha=10']
    """
    key = random_key(key)
    stacked, names = Candidates.of(candidates)
    level = fraction(level, "level")
    plan = plans.HoldOut(SPLIT_TEST, strata, groups)
    measure = checked_criterion(loss, stacked.target, plan)
    problem, schema = checked_problem(stacked.kinds, x, y, measure, plan, weight, test_weight, (), on_failure)
    problem = with_splits(problem, None)
    with running(run, "confidence_set", key=key, candidates=stacked, **problem.parts()) as run:
        parts = assess_each(key, stacked, problem, run)
    p_values, found = _tested(key, stacked, problem, plan._unit_count(len(problem.test_weight)), parts)
    return reported(loss, [ConfidenceSet(jnp.asarray(level), p_values, found, names)], schema, problem.sample.y)
