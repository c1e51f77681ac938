"""What a report scores. As a rule that is one view of the data; survival at a horizon adds a second, of two classes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxrisk._numerics.compiling import awaited, shapes_of
from jaxrisk._numerics.host import is_small, once
from jaxrisk._pytree import Tree
from jaxrisk.data._labels import Target
from jaxrisk.data._schema import Schema
from jaxrisk.estimators import _curves, _horizon
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._measures import Asked, named_measures, positive_column, rows_and_events, shown_names
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Measure, Score, for_own_learner
from jaxrisk.plans import Plan
from jaxrisk.resampling._forms import Kind
from jaxrisk.resampling._problem import bound_measures
from jaxrisk.resampling._reporting import captioned
from jaxrisk.resampling._stability import anchored, shown


def positive_last(prediction: jax.Array, column: int | None) -> jax.Array:
    return prediction[:, ::-1] if column == 0 else prediction


class _Model(NamedTuple):
    """What follows from the model's predictions."""

    reference: jax.Array  # Those that refits are compared with,
    shown: jax.Array  # and the same as a `Stability` has them.
    curves: list[tuple[Score, Tree]]  # The calibration with its grid, and the net benefit with that of treating all.


@once(lambda kind, column, is_own, all_rows, y, weight: is_small((y, all_rows.prediction)), (0, 1, 2))
def _model_of(kind: Kind, column: int | None, is_own: bool, all_rows: Fit, y: Tree, weight: jax.Array) -> _Model:
    prediction = anchored(all_rows.prediction, kind, all_rows, weight, is_own)
    reference = positive_last(prediction, column)
    has_curves = _curves.has_curves(kind, prediction, y)
    curves: list[Any] = [_curves.calibration_score(prediction, y, weight, column)] if has_curves else []
    curves += [] if column is None else [_curves.net_benefit_score(y, weight, column)]
    if is_own and kind == "logits":
        curves = [(for_own_learner(score), grid) for score, grid in curves]
    return _Model(reference, shown(reference, kind), curves)


_at_horizon = once(is_small)(_horizon.as_logits)


class View(NamedTuple):
    kind: Kind
    column: int | None  # Of two classes, the positive one.
    all_rows: Fit  # Without its model.
    y: Tree
    weight: jax.Array
    asked: tuple[Measure, ...]
    model: _Model

    @property
    def scored(self) -> tuple[Measure, ...]:
        return *self.asked, *(score for score, _ in self.model.curves)


class Task(NamedTuple):
    """The measures of a report, and what they need to know about the learner."""

    named: dict[Any, Any]
    measures: tuple[Measure, ...]
    kind: Kind
    column: int | None
    target: Target
    schema: Schema
    horizon: float | None

    @staticmethod
    def of(
        loss: Asked,
        kind: Kind,
        prediction: Tree,
        target: Target,
        schema: Schema,
        horizon: float | None,
        plan: Plan | None = None,
    ) -> "Task":
        has_two_classes = kind == "logits" and shapes_of(prediction).shape[1] == 2
        named = named_measures(loss, kind, target.outcome, has_two_classes, horizon)
        measures = bound_measures(named, target, schema, plan)
        if horizon is None and target.outcome == "survival":
            of_risks = [m._traits.name for m in measures if m._traits.of_classes and not _horizon.is_of_times(m)]
            if of_risks:
                raise ValueError(f"For survival, {of_risks[0]} is of the risk by some time. Pass horizon=.")
        column = positive_column(measures) if has_two_classes else None
        return Task(named, measures, kind, column, target, schema, horizon)

    def _view_of(self, measure: Measure) -> int:
        return int(self.horizon is not None and not _horizon.is_of_times(measure))

    def views(self, all_rows: Fit, y: Tree, weight: jax.Array) -> list[View]:
        """Of the rows that have `weight`. The last one has the curves."""
        all_rows = all_rows._replace(model=None)
        parts: list[tuple[Any, ...]] = [(self.kind, self.column, all_rows, y, weight)]
        if self.horizon is not None:
            logits = all_rows._replace(prediction=_at_horizon(all_rows.prediction))
            parts.append(("logits", 1, logits, *_horizon.labelled(self.horizon, y, weight)))
        views = []
        for place, (kind, column, fit, y, weight) in enumerate(parts):
            asked = tuple(measure for measure in self.measures if self._view_of(measure) == place)
            model = _model_of(kind, column, self.target.own, fit, y, weight)
            views.append(View(kind, column, fit, y, weight, asked, model))
        return views

    def in_order(self, found: Sequence[Sequence[Any]]) -> list[Any]:
        """From what each view has for its measures: that for each of the user's, in their order."""
        unused = list(map(iter, found))
        return [next(unused[self._view_of(measure)]) for measure in self.measures]

    def asked(self, found: Sequence[Sequence[Any]], y: Tree) -> tuple[Any, ...]:
        return tuple(captioned(self.named, self.in_order(found), self.schema, y))

    def curves(self, view: View, found: Sequence[Any]) -> dict[str, Any]:
        """From the last view's results."""
        grids = [grid for _, grid in view.model.curves]
        found = found[len(view.asked) :]
        return {
            "calibration": Calibration._of(grids[0], found[0], view.kind) if grids else None,
            "net_benefit": None if view.column is None else NetBenefit._of(grids[1], found[1]),
        }

    def counts(self, view: View, weight: jax.Array) -> dict[str, Any]:
        """From the last view, and the weights before any allowance for censoring."""
        return rows_and_events(awaited(view.y), weight, view.column, view.kind == "hazards")

    @property
    def fields(self) -> dict[str, Any]:
        """Those that both kinds of report have."""
        positive = None if self.column is None else (self.schema.labels or (0, 1))[self.column]
        names = {"_names": tuple(self.named), "_shown_names": shown_names(self.named, self.measures, positive)}
        return names | {"_positive": positive, "horizon": self.horizon}
