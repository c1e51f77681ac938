"""The checked inputs of a method that refits learners."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk.data._arrays import weights
from jaxrisk.data._labels import Ids, Target
from jaxrisk.data._options import Kept, OnFailure, one_of
from jaxrisk.data._rows import indexes
from jaxrisk.data._schema import Schema
from jaxrisk.engine._run import Run
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._boundary import check_users_integers, checked_sample, common_target
from jaxrisk.learners._hosting import expect
from jaxrisk.learners._sample import Sample
from jaxrisk.losses import zero_one
from jaxrisk.losses._calibration import with_efron_ties
from jaxrisk.losses._measure import Measure, as_measure, for_own_learner
from jaxrisk.plans._inner import inner_plan
from jaxrisk.plans._plan import Plan, check_test_rows, checked_plan

LossFunction = Callable[..., jax.Array]  # One of `jaxrisk.losses`, a user's function of rows, or a `Score`.
Losses = Mapping[Any, LossFunction]

_FEW_REPLICATES = 25
_TRACED_CLASSES = 100  # Traced labels cannot be counted, so there is room for this many.


class Options(TypedDict, total=False):
    """The arguments that such methods have in common, for their overloads."""

    weight: ArrayLike | None
    test_weight: ArrayLike | None
    on_failure: OnFailure
    run: Run


class PlanOptions(Options, total=False):
    plan: Plan
    keep: Kept | Iterable[Kept]
    tolerance: ArrayLike | None


@pytree
class Problem:
    """All but the learner, of which there may be several."""

    sample: Sample
    test_weight: jax.Array
    measures: tuple[Measure, ...]
    plan: Plan
    sizes: tuple[int, ...] | None = static(default=None)  # `Outer.sizes` of the replicates.
    keeps_predictions: bool = static(default=False)
    keeps_models: bool = static(default=False)
    drop: bool = static(default=False)  # Failed replicates are left out of the estimate.
    inner: bool = static(default=False)  # The plan splits only the rows of positive weight.
    leaves_inexact: bool = static(default=False)  # A fit that is not exact says so in its info, and is not refitted.
    classes: jax.Array | None = None  # If a user's predicted labels are kept: the values of `y`, among which they vote.

    @staticmethod
    def inside(sample: Sample, measure: Measure, plan: Plan) -> "Problem":
        """Resampling within one fit's own training rows."""
        plan = inner_plan(plan, len(sample.weight), sample.outer.groups, sample.outer.gap, sample.outer.periods)
        check_test_rows(plan, len(sample.weight))
        measure = measure._bind(sample.facts.labels)
        return Problem(sample.told(sizes=None), sample.weight, (measure,), plan, inner=True)

    @property
    def count(self) -> int:
        """The plan's number of replicates."""
        return self.plan._count(len(self.test_weight))

    @property
    def is_short(self) -> bool:
        """Independent replicates never are, so that more of them extend a run."""
        return not self.plan._independent and self.count <= _FEW_REPLICATES

    def for_fitting(self) -> "Problem":
        """Without the measures and the count, so that new ones compile no solver."""
        sample = self.sample.told(is_short=self.is_short)
        plan = self.plan._uncounted()
        return replace(self, sample=sample, measures=(), plan=plan, keeps_predictions=False, drop=False, classes=None)

    def parts(self) -> dict[str, Tree]:
        """By the names that a checkpoint's refusal uses."""
        return {
            "data": (self.sample.x, self.sample.y),
            "weights": (self.sample.weight, self.test_weight),
            "loss": self.measures,
            "plan": self.plan._uncounted(),
            "keep": (self.keeps_predictions, self.keeps_models),
            "on_failure": self.drop,
            **({"columns": self.sample.facts.columns} if self.sample.facts.columns else {}),
        }

    def with_sizes(self, train_units: Callable[[int], Iterable[int]]) -> "Problem":
        """For fits on parts of the plan's own training sets. `train_units(units)` lists their sizes, or raises."""
        groups = self.plan.groups
        if is_traced(groups):
            return replace(self, sizes=None)
        rows = np.ones(len(self.test_weight), int) if groups is None else np.unique(groups, return_counts=True)[1]
        sizes = tuple(sorted({count * int(rows[0]) for count in train_units(len(rows))}))
        return replace(self, sizes=sizes if self.sizes is not None and np.ptp(rows) == 0 else None)


def checked_measures(loss: LossFunction | Losses, target: Target, plan: Plan | None = None) -> tuple[Measure, ...]:
    measures = tuple(map(as_measure, loss.values() if isinstance(loss, Mapping) else [loss]))
    if not measures:
        raise ValueError("loss is an empty dict. Name at least one loss.")
    if target.margins and (of_logits := [m._traits.name for m in measures if m._traits.takes == "logits"]):
        raise ValueError(
            f"{of_logits[0]} needs logits, but the learner gives margins, as svm does, which are no probabilities. "
            "Use losses.hinge, zero_one or auc."
        )
    single_rows = isinstance(plan, plans.LeaveOneOut) and plan.groups is None
    if single_rows and any(measure._traits.needs_several_rows for measure in measures):
        raise ValueError(
            "A score of a whole sample, such as AUC or R², is undefined on the single test row of leave-one-out. "
            "Use plans.KFold (with strata for classes), or a loss for each row."
        )
    measures = tuple(map(with_efron_ties, measures)) if target.efron else measures
    return tuple(map(for_own_learner, measures)) if target.own else measures


def bound_measures(
    loss: LossFunction | Losses, target: Target, schema: Schema, plan: Plan | None = None
) -> tuple[Measure, ...]:
    """`checked_measures`, for the labels of this data. Traced labels are their own codes."""
    labels = schema.labels or tuple(range(target.classes or 0)) or None
    measures = tuple(measure._bind(labels) for measure in checked_measures(loss, target, plan))
    expect(target, measures)
    return measures


def _classes(y: Tree) -> Any:
    """The sorted values of `y`, unless it is plainly a quantity."""
    if getattr(y, "ndim", None) != 1:
        return None
    if is_traced(y):
        return jnp.unique(y, size=min(len(y), _TRACED_CLASSES), fill_value=y.max())
    values = np.unique(y)
    return None if len(values) > max(len(y) // 2, 2) or (values % 1).any() else values


def checked_problem(
    learners: Sequence[BaseLearner],
    x: Tree,
    y: Tree,
    loss: LossFunction | Losses | None,
    plan: Plan,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    keep: Kept | Iterable[Kept] = (),
    on_failure: OnFailure = "nan",
    shows_scores: bool | None = None,
    needs_test_rows: bool = True,
    by: Ids = None,
) -> tuple[Problem, Schema]:
    """An entry point's arguments, checked, and what its models are to remember of the data.

    A method `shows_scores` if its result holds more of the predictions than the losses: by default if it keeps them,
    or has no `loss` yet.
    """
    target = common_target(learners)
    others = indexes(test_weight=test_weight, by=by) | getattr(plan, "_indexes", {})
    sample, schema = checked_sample(learners, x, y, weight, others=others)
    n = len(sample.weight)
    plan = checked_plan(plan, n)
    if needs_test_rows:
        check_test_rows(plan, n)
    keep = () if keep is None else keep if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    keep = [one_of(name, "keep", ("predictions", "models")) for name in keep]
    problem = Problem(
        sample,
        sample.weight if test_weight is None else weights(test_weight, "test_weight", n),
        (zero_one._bind(schema.labels),) if loss is None else bound_measures(loss, target, schema, plan),
        plan,
        plan._sizes(n) if weight is None else None,
        "predictions" in keep,
        "models" in keep,
        drops_failures(on_failure),
        classes=_classes(sample.y) if target.own and "predictions" in keep else None,
    )
    shows_scores = loss is None or "predictions" in keep if shows_scores is None else shows_scores
    expect(target, shows_scores=shows_scores, drops_failures=problem.drop)
    check_users_integers(learners, sample, problem.measures)
    return problem, schema


def drops_failures(on_failure: OnFailure) -> bool:
    return one_of(on_failure, "on_failure", ("nan", "drop")) == "drop"


def check_tolerance(tolerance: ArrayLike | None, plan: Plan) -> None:
    if tolerance is not None and not plan._independent:
        raise ValueError(
            f"tolerance needs independent replicates: MonteCarlo or a bootstrap, not {type(plan).__name__}."
        )
