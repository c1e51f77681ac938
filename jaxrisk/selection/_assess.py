"""Every candidate's resampled risk on the same splits, and the rules that pick one."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk import plans
from jaxrisk._inputs.labels import Labels, Target
from jaxrisk._inputs.options import one_of
from jaxrisk._numerics.masked import deviation
from jaxrisk._pytree import Tree, by_row, pytree, replace, static
from jaxrisk.engine._run import Run
from jaxrisk.estimators._bootstrap_risk import bootstrapped
from jaxrisk.estimators._cross_validation import cross_validated
from jaxrisk.estimators._problem import Problem, check_measure, checked_problem
from jaxrisk.estimators._replicates import Replicates
from jaxrisk.learners._base import BaseLearner
from jaxrisk.losses._loss import Measure, as_measure, sign
from jaxrisk.plans._random_split import tested_count
from jaxrisk.plans._units import Units
from jaxrisk.selection._candidates import Candidates, Names

HEALTHY = {"converged": True, "diverged": False}  # What is assumed of a learner that does not say.


class Assessment(NamedTuple):
    """What selection needs of one candidate's result."""

    risk: jax.Array
    held_out: jax.Array  # The risk again, or under a bootstrap plan the out-of-bag risk.
    standard_error: jax.Array
    per_row: jax.Array | None
    predictions: Tree
    replicates: Replicates
    failed: jax.Array
    undefined: jax.Array

    def known(self, table: Tree) -> tuple[Tree, jax.Array]:
        """A table of all candidates by rows with 0 for what is missing, and the rows that were tested."""
        usable = jnp.isfinite(self.risk)[:, None]
        finite = [jnp.isfinite(leaf).reshape(*leaf.shape[:2], -1).all(axis=2) for leaf in jax.tree.leaves(table)]
        tested = jnp.all(jnp.stack(finite) | ~usable, axis=(0, 1))
        return jax.tree.map(lambda leaf: jnp.where(by_row(usable & tested, leaf), leaf, 0), table), tested


@pytree
class Anyone(BaseLearner):
    """Holds the candidates' place in a problem."""

    classes: Target = static()


def common_problem(target: Target, x: Tree, y: Tree, loss: Any, *more: Any) -> tuple[Problem, Labels | None]:
    """`checked_problem` for one loss and several learners."""
    return checked_problem(Anyone(target), x, y, as_measure(loss), *more)


def inner_problem(target: Target, sample: Any, measure: Measure, plan: plans.Plan) -> Problem:
    return Problem.inside(Anyone(target), sample, measure, plan)


def checked_criterion(loss: Any, target: Target, plan: Any) -> Measure:
    """A loss or score that can choose among learners of this target."""
    if not isinstance(plan, plans.Plan):
        raise ValueError(f"plan must come from jaxrisk.plans, such as plans.KFold(5), but it is {plan!r}.")
    measure = as_measure(loss)
    check_measure(measure, target, plan)
    sign(measure)
    return measure


def checked_rule(rule: str, plan: plans.Plan) -> str:
    single = not isinstance(plan, plans.LeaveOneOut) and plan._count(0) == 1
    if one_of(rule, "rule", ("best", "one_se")) == "one_se" and single:
        raise ValueError('rule="one_se" needs the spread of several replicates. Use plans.KFold, or rule="best".')
    return rule


def estimated(key: jax.Array, problem: Problem, run: Run) -> Any:
    """The result of the estimator that suits the plan."""
    return (bootstrapped if problem.plan._is_bootstrap else cross_validated)(key, problem, run)[0]


def _folds(problem: Problem) -> Any:
    """How many of the plan's test sets the data holds. Further replicates reuse rows, and add no evidence."""
    plan, weight = problem.plan, problem.sample.weight
    if isinstance(plan, plans.MonteCarlo):
        groups = problem.sample.groups if plan.groups is None else plan.groups
        units = Units.of(len(weight), None, groups, weight > 0 if problem.inner else None).total
        return units / tested_count(plan.test, units)
    return plan.folds if isinstance(plan, plans.KFold) else math.e if plan._is_bootstrap else math.inf


@jax.jit
def _assessment(problem: Problem, result: Any) -> Assessment:
    test, info = result.replicates.test, result.replicates.info
    counts = jnp.isfinite(test)
    flags = {name: jnp.broadcast_to(info.get(name, value), test.shape) for name, value in HEALTHY.items()}
    return Assessment(
        result.risk,
        result.out_of_bag if problem.plan._is_bootstrap else result.risk,
        deviation(test, counts) / jnp.sqrt(jnp.minimum(counts.sum(), _folds(problem))),
        result.per_row,
        result.predictions,
        replace(result.replicates, info=flags),
        result.failed,
        result.undefined,
    )


def assess(learner: BaseLearner, context: tuple[jax.Array, Problem], run: Run) -> Assessment:
    key, problem = context
    return _assessment(problem, estimated(key, replace(problem, learner=learner), run))


def assess_all(key: jax.Array, candidates: Candidates, problem: Problem) -> Assessment:
    """For use inside a learner."""
    return candidates.joined(candidates.each(assess, (key, problem), Run(), singly=True))


def winner(risks: jax.Array, errors: jax.Array, rule: str) -> jax.Array:
    """The first candidate that the rule accepts, where lower is better. One without a risk cannot win."""
    risks = jnp.where(jnp.isfinite(risks), risks, jnp.inf)
    best = jnp.argmin(risks)
    if rule == "one_se":
        near = risks <= risks[best] + jnp.nan_to_num(errors[best])
        best = jnp.argmax(near | (jnp.arange(len(risks)) == best))
    return best.astype(jnp.int32)


def troubles(names: Names, risks: Any, replicates: Replicates, failed: Any, undefined: Any) -> list[str]:
    """What went wrong with which candidates of a concrete result, a sentence each."""
    flags = {
        "Replicates gave a loss that is not finite (too few training rows? a learning rate too high?)": failed,
        "There is no finite risk, and so no chance to win,": ~np.isfinite(np.asarray(risks)),
        "Replicates where the score is undefined (one class? use strata=) were skipped": undefined,
        "Replicates did not converge (standardise the features, or use a stronger penalty)": ~np.asarray(
            replicates.info["converged"]
        ).all(axis=-1),
        "Replicates diverged in training (lower the learning rate)": np.asarray(replicates.info["diverged"]).any(
            axis=-1
        ),
    }
    if np.ndim(risks) != 1:
        return []
    notes = []
    for text, flag in flags.items():
        if hit := [repr(names[place]) for place in np.flatnonzero(np.asarray(flag))]:
            listed = ", ".join(hit[:5]) + (", ..." if len(hit) > 5 else "")
            notes.append(f"{text} for {len(hit)} of {len(names)} candidates: {listed}.")
    return notes
