"""The checked inputs of a method that refits learners."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import announce
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk.data._arrays import weights
from jaxrisk.data._labels import Labels, Target
from jaxrisk.data._options import one_of
from jaxrisk.engine._run import Run
from jaxrisk.learners._protocol import Sample, checked_sample
from jaxrisk.losses._measure import Measure, as_measure
from jaxrisk.plans._plan import Plan, checked_plan

LossFunction = Callable[..., jax.Array]  # One of `jaxrisk.losses`, a user's function of rows, or a `Score`.
Losses = Mapping[Any, LossFunction]


class Options(TypedDict, total=False):
    """The arguments that such methods have in common, for their overloads."""

    weight: ArrayLike | None
    test_weight: ArrayLike | None
    on_failure: str
    run: Run


class PlanOptions(Options, total=False):
    plan: Plan
    keep: str | Iterable[str]
    tolerance: ArrayLike | None


@pytree
class Problem:
    """All but the learner, of which there may be several."""

    sample: Sample
    test_weight: jax.Array
    measures: tuple[Measure, ...]
    plan: Plan
    sizes: tuple[int, ...] | None = static(default=None)  # `Sample.sizes` of the replicates.
    keeps_predictions: bool = static(default=False)
    keeps_models: bool = static(default=False)
    drop: bool = static(default=False)  # Failed replicates are left out of the estimate.
    inner: bool = static(default=False)  # The plan splits only the rows of positive weight.

    @staticmethod
    def inside(sample: Sample, measure: Measure, plan: Plan) -> "Problem":
        """Resampling within one fit's own training rows."""
        plan = checked_plan(plan, len(sample.weight))
        return Problem(replace(sample, sizes=None, whole=False), sample.weight, (measure,), plan, inner=True)

    @property
    def count(self) -> int:
        """The plan's number of replicates."""
        return self.plan._count(len(self.test_weight))

    def for_fitting(self) -> "Problem":
        """Without the measures and the count, so that new ones compile no solver."""
        return replace(self, measures=(), plan=self.plan._uncounted(), keeps_predictions=False, drop=False)

    def parts(self) -> dict[str, Tree]:
        """By the names that a checkpoint's refusal uses."""
        return {
            "data": (self.sample.x, self.sample.y),
            "weights": (self.sample.weight, self.test_weight),
            "loss": self.measures,
            "plan": self.plan._uncounted(),
            "keep": (self.keeps_predictions, self.keeps_models),
            "on_failure": self.drop,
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
    if target.margins and any(measure._traits.takes == "logits" for measure in measures):
        raise ValueError(
            "log_loss and brier need logits, but svm gives margins, which are no probabilities. "
            "Use losses.hinge, zero_one or auc."
        )
    single_rows = isinstance(plan, plans.LeaveOneOut) and plan.groups is None
    if single_rows and any(measure._traits.needs_several_rows for measure in measures):
        raise ValueError(
            "A score of a whole sample, such as AUC or R², is undefined on the single test row of leave-one-out. "
            "Use plans.KFold (with strata for classes), or a loss for each row."
        )
    return measures


def checked_problem(
    target: Target,
    x: Tree,
    y: Tree,
    loss: LossFunction | Losses,
    plan: Plan,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    keep: str | Iterable[str] = (),
    on_failure: str = "nan",
) -> tuple[Problem, Labels | None]:
    """An entry point's arguments, checked, and the labels behind the class codes."""
    sample, labels = checked_sample(target, x, y, weight)
    n = len(sample.weight)
    plan = checked_plan(plan, n)
    keep = [one_of(name, "keep", ("predictions", "models")) for name in ([keep] if isinstance(keep, str) else keep)]
    problem = Problem(
        sample,
        sample.weight if test_weight is None else weights(test_weight, "test_weight", n),
        checked_measures(loss, target, plan),
        plan,
        plan._sizes(n) if weight is None else None,
        "predictions" in keep,
        "models" in keep,
        drops_failures(on_failure),
    )
    return problem, labels


def drops_failures(on_failure: str) -> bool:
    return one_of(on_failure, "on_failure", ("nan", "drop")) == "drop"


def check_tolerance(tolerance: ArrayLike | None, plan: Plan) -> None:
    if tolerance is not None and not plan._independent:
        raise ValueError(
            f"tolerance needs independent replicates: MonteCarlo or a bootstrap, not {type(plan).__name__}."
        )


R = TypeVar("R", bound=Report)


def reported(loss: LossFunction | Losses, results: Sequence[R]) -> R | dict[Any, R]:
    """One result for each measure, with their warnings given, in the shape of the user's `loss` argument."""
    announce(results, results[0]._checks)
    return dict(zip(loss, results, strict=True)) if isinstance(loss, Mapping) else results[0]
