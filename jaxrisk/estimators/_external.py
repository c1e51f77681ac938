"""A fitted model on a second cohort, with the measures and curves of `validate`."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._diagnostics import warn_or_raise
from jaxrisk._numerics.compiling import awaited
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Columns
from jaxrisk.data._labels import Ids
from jaxrisk.data._rows import indexes
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._evaluate import Evaluation, FreshRows, evaluated, fresh_rows
from jaxrisk.estimators._horizon import check_horizon
from jaxrisk.estimators._measures import Asked, Measures, named_measures
from jaxrisk.estimators._subgroups import Estimate, Subgroups, subgroups, within
from jaxrisk.estimators._views import Task
from jaxrisk.learners._base import LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._horizon import at_horizon, check_follow_up, checked_horizon
from jaxrisk.learners._protocol import Fit
from jaxrisk.resampling._forms import kind_of_predictions


@pytree
class ExternalValidation(Measures):
    """The result of `validate_external`. `result[name]` is one measure's `Evaluation`.

    Attributes:
        calibration: a `Calibration`; None for margins, hazards without a horizon, or over ten classes or targets.
        net_benefit: a `NetBenefit` for the logits of two classes or at a horizon, or else None.
        rows: the number of rows of positive weight.
        events: of those, the number in the positive one of two classes, or with an event (by the horizon). Else None.
        by: with `by=`, a `Subgroups` that holds each level's `ExternalValidation`.
        horizon: the time for which the risks are, if any.
    """

    calibration: Calibration | None
    net_benefit: NetBenefit | None
    rows: jax.Array
    events: jax.Array | None
    _measures: tuple[Evaluation, ...]
    _names: tuple[Any, ...] = static()
    _shown_names: tuple[str, ...] = static()
    _positive: Any = static()
    horizon: float | None = static()
    by: Subgroups | None = None
    _labels: tuple[Any, ...] | None = static(default=None)

    _title = "External validation"

    @property
    def _heading(self) -> str:
        if is_traced(self.rows) or np.ndim(self.rows):
            return self._title
        events = "" if self.events is None else f", {int(self.events):,} events"
        return f"{self._title}: {int(self.rows):,} rows{events}, 95% intervals{self._subject}"

    def _estimates(self) -> list[Estimate]:
        each = zip(self._shown_names, self._measures, strict=True)
        return [Estimate(name, measure.risk, *measure.interval()) for name, measure in each]

    def _table(self) -> Columns:
        return dict(zip(Estimate._fields, map(list, zip(*self._estimates(), strict=True)), strict=True))

    def _notes(self) -> list[str]:
        each = zip(self._shown_names, self._measures, strict=True)
        return [f"{name}: {note}" for name, measure in each for note in measure._notes()]


def _unseen(cohort: FreshRows) -> str:
    """Each column of text that has levels which the fit lacked, with the number of those rows."""
    columns = {place: column for place, column in enumerate(cohort.sample.facts.columns or ()) if column.kind == "text"}
    if not columns or is_traced(cohort.sample.x):
        return ""
    counts = (np.asarray(cohort.sample.x)[:, list(columns)] < 0).sum(axis=0)
    each = zip(columns.values(), counts, strict=True)
    return ", ".join(f"{column.name!r} in {count:,} rows" for column, count in each if count)


@public
def validate_external(
    learner: LearnerLike,
    model: Tree,
    x: Tree,
    y: Tree = None,
    *,
    loss: Asked = None,
    groups: Ids = None,
    by: Ids = None,
    horizon: float | None = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
) -> ExternalValidation:
    """How a fitted model does on a second cohort: the measures and curves of `validate`, each with its interval.

    The rows must have played no part in fitting or choosing the model, so nothing needs correcting.

    Args:
        learner: the learner that was fitted.
        model: what `fit` gave, or the `.model` of a result.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a measure, a list or a dict of them. None takes the usual ones for the task.
        groups: `(n,)` ids of rows that belong together. The variance is then taken over groups.
        by: `(n,)` levels, such as centres. `result.by[level]` is then the result for that subgroup.
        horizon: for `cox`, a time. The risk by then gets the measures and curves of two classes.
        weight: `(n,)` weights of the rows' losses.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `ExternalValidation`. `result[name]` is an `Evaluation`; it also has `.calibration` and `.net_benefit`.

    References:
        Steyerberg and Harrell (2016), "Prediction models need appropriate internal, internal-external, and external
        validation".

    >>> from jaxrisk import learners, losses
    >>> line = learners.ridge(0.0)
    >>> model = line.fit(0, [0.0, 1.0], [0.0, 1.0])
    >>> x = np.arange(40.0)
    >>> result = validate_external(line, model, x, 2 * x + np.sin(x), loss=losses.calibration_slope)
    >>> round(float(result["calibration_slope"].risk), 1)
    2.0
    """
    learner = checked_learner(learner)
    horizon = None if horizon is None else checked_horizon(horizon)
    learner = learner if horizon is None else at_horizon(learner, horizon)
    cohort = fresh_rows(learner, model, x, y, groups, weight, indexes(by=by))
    y = cohort.sample.y
    weight = cohort.sample.weight
    levels = subgroups(by, weight)
    # The usual measures depend on the predictions, and a host estimator's predictions on the measures.
    asked = () if loss is None else cohort.measures(named_measures(loss, "values", "", False, None))
    prediction = cohort.predictions(asked, shows_scores=True)
    if horizon is not None:
        check_horizon(y, weight, horizon)
        check_follow_up(prediction, horizon)
    kind = kind_of_predictions(cohort.target, prediction, y)
    task = Task.of(loss, kind, prediction, cohort.target, cohort.schema, horizon)

    def result(weight: jax.Array, run: Run) -> ExternalValidation:
        views = task.views(Fit(None, prediction, {}), y, weight)
        found = [
            [evaluated(m, *awaited((v.all_rows.prediction, v.y, v.weight)), cohort.groups, run) for m in v.scored]
            for v in views
        ]
        return ExternalValidation(
            **task.curves(views[-1], found[-1]),
            **task.counts(views[-1], weight),
            _measures=task.asked(found, y),
            **task.fields,
            _labels=cohort.schema.labels,
        )

    job = {"predictions": prediction, "data": (y, weight, cohort.groups, levels), "loss": (task.measures, horizon)}
    with running(run, "validate_external", **job) as run:
        whole = result(weight, run)
        parts = Subgroups((level, result(within(weight, rows), run)) for level, rows in levels.items())
    warn_or_raise([_unseen(cohort)], ["levels_unseen"])
    warn_or_raise(whole._measures, Evaluation._checks)
    return replace(whole, by=parts or None)
