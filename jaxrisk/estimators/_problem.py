"""What the estimators that refit a learner have in common: their checked inputs, and one replicate's fit."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk import losses, plans
from jaxrisk._inputs import options
from jaxrisk._inputs.arrays import weights
from jaxrisk._inputs.labels import Labels, Target
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample, checked_learner, checked_sample
from jaxrisk.losses._loss import Loss, Measure, as_measure, is_one_of
from jaxrisk.plans._plan import Plan, Split, Splitter, checked_plan, keys


@pytree
class Problem:
    learner: BaseLearner
    sample: Sample
    test_weight: jax.Array
    measures: tuple[Measure, ...]
    plan: Plan
    sizes: tuple[int, ...] | None = static(default=None)  # `Sample.sizes` of the replicates.
    keep: frozenset[str] = static(default=frozenset())
    drop: bool = static(default=False)  # Failed replicates are left out of the estimate.
    inner: bool = static(default=False)  # The plan splits only the rows of positive weight.

    @staticmethod
    def inside(learner: BaseLearner, sample: Sample, measure: Measure, plan: Plan) -> "Problem":
        """Resampling within one fit's own training rows."""
        plan = checked_plan(plan, len(sample.weight))
        return Problem(learner, replace(sample, sizes=None), sample.weight, (measure,), plan, inner=True)


def check_measure(measure: Measure, target: Target, plan: Plan | None = None) -> None:
    if isinstance(measure, Loss) and measure.needs_logits and target.margins:
        raise ValueError(
            "log_loss and brier need logits, but svm gives margins, which are no probabilities. "
            "Use losses.hinge, zero_one or auc."
        )
    built_in = is_one_of(measure, losses.auc, losses.r2, losses.f1, losses.balanced_accuracy)
    if isinstance(plan, plans.LeaveOneOut) and plan.groups is None and built_in:
        raise ValueError(
            "A score of a whole sample, such as AUC or R², is undefined on the single test row of leave-one-out. "
            "Use plans.KFold (with strata for classes), or a loss for each row."
        )


def checked_problem(
    learner: BaseLearner,
    x: Tree,
    y: Tree,
    loss: Any,
    plan: Plan,
    weight: Any = None,
    test_weight: Any = None,
    keep: Any = (),
    on_failure: str = "nan",
) -> tuple[Problem, Labels | None]:
    """An entry point's arguments, checked, and the labels behind the class codes."""
    target = checked_learner(learner)._target
    sample, labels = checked_sample(target, x, y, weight)
    n = len(sample.weight)
    plan = checked_plan(plan, n)
    measures = tuple(map(as_measure, loss.values() if isinstance(loss, Mapping) else [loss]))
    if not measures:
        raise ValueError("loss is an empty dict. Name at least one loss.")
    for measure in measures:
        check_measure(measure, target, plan)
    keep = [keep] if isinstance(keep, str) else keep
    problem = Problem(
        learner,
        sample,
        sample.weight if test_weight is None else weights(test_weight, "test_weight", n),
        measures,
        plan,
        plan._sizes(n) if weight is None else None,
        frozenset(options.one_of(name, "keep", ("predictions", "models")) for name in keep),
        options.one_of(on_failure, "on_failure", ("nan", "drop")) == "drop",
    )
    return problem, labels


def named(loss: Any, results: Any) -> Any:
    """The results of `Problem.measures`, in the shape of the user's `loss` argument."""
    return dict(zip(loss, results, strict=True)) if isinstance(loss, Mapping) else results[0]


@pytree
class Job:
    """A problem with its splits and its shared work: all that a replicate needs."""

    problem: Problem
    splitter: Splitter
    shared: Tree
    fit_key: jax.Array
    spare_key: jax.Array  # For whatever the summary draws.

    @staticmethod
    def of(key: jax.Array, problem: Problem) -> "Job":
        plan_key, fit_key, shared_key, spare_key = keys(key)
        sample = problem.sample
        active = sample.weight > 0 if problem.inner else None
        splitter = Splitter.of(problem.plan, plan_key, len(sample.weight), active, sample.groups)
        problem = replace(problem, sample=replace(sample, groups=splitter.plan.groups))
        return Job(problem, splitter, problem.learner._share(shared_key, problem.sample), fit_key, spare_key)

    def fit(self, replicate: jax.Array) -> tuple[Split, Fit]:
        problem, split = self.problem, self.splitter(replicate)
        sample = replace(problem.sample, weight=split.train * problem.sample.weight, sizes=problem.sizes)
        return split, problem.learner._train(self.shared, jax.random.fold_in(self.fit_key, replicate), sample)

    def fit_all(self) -> Fit:
        key = jax.random.fold_in(self.fit_key, jnp.uint32(2**32 - 1))
        return self.problem.learner._train_all(self.shared, key, self.problem.sample)
