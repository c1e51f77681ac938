"""Every candidate's resampled risk on the same splits, and the rules that pick one."""

import math
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from jaxrisk import plans
from jaxrisk._backends import xp
from jaxrisk._diagnostics import HEALTHY, flag
from jaxrisk._numerics.compiling import awaited, under_trace
from jaxrisk._numerics.host import is_small, once
from jaxrisk._numerics.masked import deviation, ratio, weighted_mean
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Flag, Number, Tree, by_row, is_traced, replace
from jaxrisk.data._labels import Target
from jaxrisk.data._options import one_of
from jaxrisk.engine._run import Run
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk, bootstrapped
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validated, summary
from jaxrisk.estimators._leave_one_out import as_scored, takes_one_fit
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import runs_in_numpy
from jaxrisk.learners._smoother import HasPath, Path
from jaxrisk.losses._measure import Measure, as_measure, sign
from jaxrisk.plans._inner import as_default
from jaxrisk.plans._plan import check_test_rows
from jaxrisk.plans._random_split import tested_count
from jaxrisk.plans._units import Units
from jaxrisk.resampling._left_out import Errors
from jaxrisk.resampling._problem import LossFunction, Problem, checked_measures
from jaxrisk.resampling._scoring import Replicates
from jaxrisk.selection._candidates import Candidates, Family, States

Rule = Literal["best", "one_se"]

_FEW_MEMBERS = 32  # Each costs a warm call some milliseconds, and a family costs the first some seconds.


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
    is_exact: Flag = True  # See `Problem.leaves_inexact`.

    def known(self, table: Tree) -> tuple[Tree, jax.Array]:
        """A table of all candidates by rows with 0 for what is missing, and the rows that were tested."""
        usable = xp.isfinite(self.risk)[:, None]
        finite = [xp.isfinite(leaf).reshape(*leaf.shape[:2], -1).all(axis=2) for leaf in jax.tree.leaves(table)]
        tested = xp.all(xp.stack(finite) | ~usable, axis=(0, 1))
        return jax.tree.map(lambda leaf: xp.where(by_row(usable & tested, leaf), leaf, 0), table), tested


FIVE_FOLDS = as_default(plans.KFold(5))  # For learners that resample within their training rows.


def checked_criterion(loss: LossFunction, target: Target, plan: plans.Plan) -> Measure:
    """A loss or score that can choose among learners of this target."""
    if not isinstance(plan, plans.Plan):
        raise ValueError(f"plan must come from jaxrisk.plans, such as plans.KFold(5), but it is {plan!r}.")
    check_test_rows(plan)
    (measure,) = checked_measures(as_measure(loss), target, plan)
    sign(measure)
    return measure


def checked_rule(rule: Rule, plan: plans.Plan) -> Rule:
    single = not isinstance(plan, plans.LeaveOneOut) and plan._count(0) == 1
    if one_of(rule, "rule", ("best", "one_se")) == "one_se" and single:
        raise ValueError('rule="one_se" needs the spread of several replicates. Use plans.KFold, or rule="best".')
    return rule


def estimated(
    key: jax.Array, learner: BaseLearner, problem: Problem, run: Run, state: Tree = None
) -> BootstrapRisk | CrossValidation:
    """The result of the estimator that suits the plan."""
    (result,) = (bootstrapped if problem.plan._is_bootstrap else cross_validated)(
        key, learner, problem, run, state=state
    )
    if result.risk.ndim:
        raise ValueError(f"To choose among learners a score must be one number, but it has shape {result.risk.shape}.")
    return result


def _folds(problem: Problem) -> Number:
    """How many of the plan's test sets the data holds. Further replicates reuse rows, and add no evidence."""
    plan = problem.plan
    weight = problem.sample.weight
    if isinstance(plan, plans.MonteCarlo):
        units = len(weight)
        if problem.inner or plan.groups is not None:
            units = Units.of(units, None, plan.groups, weight > 0 if problem.inner else None).total
        return units / tested_count(plan.test, units)
    return plan.folds if isinstance(plan, plans.KFold) else math.e if plan._independent else math.inf


@once(lambda problem, result: problem.plan.groups is None and is_small(problem.test_weight))
def _assessment(problem: Problem, result: BootstrapRisk | CrossValidation) -> Assessment:
    test = result.replicates.test
    info = result.replicates.info
    present = xp.isfinite(test)
    flags = {name: xp.broadcast_to(flag(info, name), test.shape) for name in HEALTHY}
    return Assessment(
        result.risk,
        result.out_of_bag if isinstance(result, BootstrapRisk) else result.risk,
        deviation(test, present) / xp.sqrt(xp.minimum(present.sum(), _folds(problem))),
        result.per_row,
        result.predictions,
        replace(result.replicates, info=flags),
        result.failed,
        result.undefined,
        xp.all(xp.asarray(info.get("exact", True))),
    )


def assess(key: jax.Array, problem: Problem, learner: BaseLearner, state: Tree, run: Run) -> Assessment:
    return awaited(
        _assessment(
            replace(problem, sample=replace(problem.sample, x=None)), estimated(key, learner, problem, run, state)
        )
    )


def _is_short(family: Family, problem: Problem) -> bool:
    """Whether its members are better run one by one, with the short programs of a single learner."""
    is_quick = runs_in_numpy(family.learners, problem.sample) and family.learners._last._tags.runs_in_numpy
    return len(family) == 1 or (is_quick and len(family) <= _FEW_MEMBERS and problem.is_short)


def assess_each(key: jax.Array, candidates: Candidates, problem: Problem, run: Run) -> list[Assessment]:
    """The parts for `Candidates.joined`.

    A family is one traced program, in which the plain fit would be compiled whether or not any replicate needs it. So
    it goes without, and a member that turns out to have needed it is assessed again by itself.
    """
    one = Partial(assess, key, problem)
    if under_trace((key, candidates, problem)):
        return candidates.each(one, run)
    if all(_is_short(family, problem) for family in candidates.families):
        return candidates.each(one, run, one_by_one=True)
    parts = candidates.each(one, run, of_members=Partial(assess, key, replace(problem, leaves_inexact=True)))
    if is_traced(parts):  # A user's function has closed over a tracer.
        return candidates.each(one, run)
    for family, part in zip(candidates.families, parts, strict=True):
        for index in np.flatnonzero(~np.asarray(part.is_exact)).tolist():
            again = one(family.on_host(index), None, replace(run, progress=False))
            for stack, leaf in zip(jax.tree.leaves(part), jax.tree.leaves(again), strict=True):
                stack[index] = leaf
    return parts


def has_path(candidates: Candidates, problem: Problem) -> bool:
    """Whether one decomposition may give every candidate's leave-one-out risk."""
    family, *others = candidates.families
    squared = problem.measures[0]._traits.quadratic and problem.test_weight is problem.sample.weight
    stacked = not others and len(family) > 1 and isinstance(family.learners, HasPath)
    return stacked and squared and takes_one_fit(family.learners, problem)


def assess_path(path: Path, problem: Problem) -> Assessment:
    def one(held_out: jax.Array, training_sums: jax.Array) -> Assessment:
        tally = as_scored(problem, Errors(None, [xp.mean(held_out**2, axis=1)], [training_sums], {}))
        return _assessment(problem, summary(problem.plan, problem.test_weight, tally)[0])

    return xp.vmap(one)(path.held_out, path.training_sums)


def assess_inside(key: jax.Array, candidates: Candidates, states: States, problem: Problem) -> Assessment:
    """For use inside a learner, where `states` are the candidates' shared work."""
    # On CPU the batch of outer replicates is full already, and members would wait for the slowest to converge.
    members = Run(batch_size=1 if on_cpu() else None)
    return candidates.joined(candidates.each(Partial(assess, key, problem), Run(), states, members))


def winner(risks: jax.Array, errors: jax.Array, rule: Rule, complexity: Number = 0) -> jax.Array:
    """The candidate that the rule picks, where lower is better, and the first of equals. It must have a risk."""
    risks = xp.where(xp.isfinite(risks), risks, xp.inf)
    best = xp.argmin(risks)
    if rule == "one_se":
        near = (risks <= risks[best] + xp.nan_to_num(errors[best])) | (xp.arange(len(risks)) == best)
        best = xp.argmin(xp.where(near, complexity, xp.inf))
    return best.astype(xp.int32)


def complexity(found: Assessment, measure: Measure) -> jax.Array:
    """A number for each candidate that is lowest for the simplest: its place in the list, as a rule.

    But a list may start with the most flexible, as rising ridge penalties do. The first then fits its training rows
    better than the last does, and also overfits them by more. There the simplest is the one that fits them worst.
    """
    usable = xp.isfinite(found.risk)
    first = xp.argmax(usable)
    last = len(usable) - 1 - xp.argmax(usable[::-1])
    train = sign(measure) * weighted_mean(found.replicates.train, xp.isfinite(found.replicates.train))
    held_out = sign(measure) * found.held_out
    best = min(sign(measure) * end for end in measure._traits.range)
    overfit = ratio(held_out - train, xp.abs(held_out - (best if math.isfinite(best) else 0)), 0)
    # The slack is for rounding.
    is_reversed = (train[last] - train[first] > 1e-6 * xp.abs(train[last])) & (overfit[first] - overfit[last] > 1e-5)
    return xp.where(is_reversed, -xp.nan_to_num(train), xp.arange(len(usable)))


def chosen_by(rule: Rule, found: Assessment, measure: Measure) -> jax.Array:
    return winner(sign(measure) * found.risk, found.standard_error, rule, complexity(found, measure))
