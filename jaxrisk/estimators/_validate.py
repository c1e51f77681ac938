"""The whole validation of a model, from one pass of the bootstrap (Harrell, Lee and Mark 1996)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import losses, plans
from jaxrisk._diagnostics import SPLIT_CHECKS, sentences, troubles, warn_or_raise
from jaxrisk._numerics import memory
from jaxrisk._numerics.compiling import shapes_of
from jaxrisk._numerics.host import is_small, on_host, once
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, Tree, is_traced, pytree, replace, static
from jaxrisk._report import Columns, Report
from jaxrisk.data._options import Key, OnFailure, fraction, random_key
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output, Tally
from jaxrisk.estimators import _curves
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk, bootstrap_pass, check_samples
from jaxrisk.estimators._corrected import Corrected, between_strata, corrected
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._gauge import Gauge, without_baseline
from jaxrisk.estimators._overfitting import rule, with_share
from jaxrisk.learners._base import LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Measure, Score, as_measure, for_own_learner
from jaxrisk.losses._scores import ClassScore
from jaxrisk.resampling._forms import Kind, kind_of
from jaxrisk.resampling._job import Draw, job_and_fit
from jaxrisk.resampling._problem import Losses, LossFunction, bound_measures, checked_problem
from jaxrisk.resampling._reporting import captioned, name_of
from jaxrisk.resampling._scoring import Scorer
from jaxrisk.resampling._stability import PredictionChanges, Stability, anchored, shown, summarised

_USUAL = {
    "two classes": "auc brier log_loss calibration_slope calibration_intercept",
    "logits": "auc zero_one brier log_loss calibration_slope",
    "margins": "auc zero_one hinge",
    "labels": "zero_one",
    "values": "r2 rmse absolute calibration_slope calibration_intercept",
    "counts": "poisson_deviance r2 rmse calibration_slope calibration_intercept",
    "hazards": "concordance calibration_slope",
}
_REPLICATE_BYTES = 3_000  # Two classes have 124 points of curves, on three sets of rows, and a summary copies them.
# One measure without a value must not cost the others, so the report itself names those.
_FIT_CHECKS = (*(kind for kind in SPLIT_CHECKS if "undefined" not in kind), *troubles("result"), "model_failed")


@pytree
class Validation(Report):
    """The result of `validate`. `result[name]` is one measure's `Corrected`.

    Attributes:
        calibration: a `Calibration`; None for margins, hazards, or more than ten classes or targets.
        net_benefit: a `NetBenefit` for the logits of two classes, or else None.
        stability: a `Stability`, whose variance is that of the first measure.
        model: the fit on all rows.
        level: of the intervals.
        out_of_bag_share: from 0 to 1: how far every corrected value, curve and interval has given way from Harrell's
            correction to the out-of-bag value. It is 0 for a model that barely overfits.
    """

    calibration: Calibration | None
    net_benefit: NetBenefit | None
    stability: Stability
    model: Tree
    level: jax.Array
    _measures: tuple[Corrected, ...]
    _names: tuple[Any, ...] = static()
    _shown_names: tuple[str, ...] = static()
    _positive: Any = static()  # Of two classes: the label that the curves are for.
    out_of_bag_share: Number = 0.0

    _title = "Validation by the bootstrap"
    _checks = ("measures_undefined",)

    def __getitem__(self, name: Any) -> Corrected:
        if name not in self._names:
            raise KeyError(f"There is no measure {name!r}, but {', '.join(map(repr, self._names))}.")
        return self._measures[self._names.index(name)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def keys(self) -> tuple[Any, ...]:
        """The measures' names."""
        return self._names

    def items(self) -> Iterator[tuple[Any, Corrected]]:
        """Each measure's name and its `Corrected`."""
        return zip(self._names, self._measures, strict=True)

    @property
    def used(self) -> jax.Array:
        """The number of bootstrap samples."""
        return self.stability.used

    @property
    def failed(self) -> jax.Array:
        """The number of samples whose first measure is not finite."""
        return self.stability.failed

    @property
    def _heading(self) -> str:
        if is_traced(self.level) or np.ndim(self.level):
            return self._title
        positive = "" if self._positive is None else f", positive class {self._positive!r}"
        return f"{self._title}: {int(self.used):,} samples, {100 * float(self.level):.4g}% intervals{positive}"

    def _table(self) -> Columns:
        fields = ("apparent", "optimism", "corrected", "low", "high", "out_of_bag")
        return {"measure": list(self._shown_names)} | {f: [getattr(m, f) for m in self._measures] for f in fields}

    def _cell(self, value: object) -> str:
        is_number = isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0
        return f"{np.asarray(value):z.3f}" if is_number and self._is_moderate else super()._cell(value)

    @property
    def _is_moderate(self) -> bool:
        """Whether three decimals show every measure."""
        return all(
            not np.any((np.abs(m.out_of_bag) > 1e5) | ((m._shape.least == 0) & (m.out_of_bag < 0.01)))
            for m in self._measures
        )

    @property
    def _rule(self) -> str:
        share = self.out_of_bag_share
        others = [
            f" For {name}, which lacks one of the two, it is {rule(measure.out_of_bag_share)}."
            for name, measure in zip(self._shown_names, self._measures, strict=True)
            if np.any(measure.out_of_bag_share != share) and np.isfinite(measure.corrected).any()
        ]
        reason = ", since the optimism alone would flatter this model" if np.any(share > 0) else ""
        return f"The corrected values are {rule(share)}{reason}.{''.join(others)}"

    def _notes(self) -> list[str]:
        found = [self._rule]
        found += [sentence for measure in self._measures for sentence in sentences(measure._risk, _FIT_CHECKS)]
        found += [sentence for measure in self._measures for sentence in sentences(measure, measure._checks)]
        return list(dict.fromkeys(found + super()._notes()))


def _positive_last(prediction: jax.Array, column: int | None) -> jax.Array:
    return prediction[:, ::-1] if column == 0 else prediction


@pytree
class _StabilityScorer:
    """The score stage, which also adds up the gaps to the all-rows predictions."""

    scorer: Scorer
    reference: jax.Array
    kind: Kind = static()
    column: int | None = static()
    is_own: bool = static()

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        output = self.scorer(drawn, fit)
        prediction = _positive_last(
            anchored(fit.prediction, self.kind, fit, self.scorer.weight, self.is_own), self.column
        )
        gaps = PredictionChanges.of(prediction, self.reference, self.kind, ~output.kept.scores[0].failed)
        return output._replace(sums=output.sums._replace(extra=gaps))


class _Model(NamedTuple):
    """What refits are compared with."""

    reference: jax.Array  # The predictions of the fit on all rows,
    shown: jax.Array  # and those as a `Stability` has them.
    curves: list[
        tuple[Score, jax.Array]
    ]  # The calibration with its grid, and the net benefit with that of treating all.


@once(lambda kind, column, is_own, all_rows, y, weight: is_small((y, all_rows.prediction)), (0, 1, 2))
def _model_of(kind: Kind, column: int | None, is_own: bool, all_rows: Fit, y: Tree, weight: jax.Array) -> _Model:
    prediction = anchored(all_rows.prediction, kind, all_rows, weight, is_own)
    reference = _positive_last(prediction, column)
    curves = (
        [_curves.calibration_score(prediction, y, weight, column)] if _curves.has_curves(kind, prediction, y) else []
    )
    curves += [] if column is None else [_curves.net_benefit_score(y, weight, column)]
    if is_own and kind == "logits":
        curves = [(for_own_learner(score), grid) for score, grid in curves]
    return _Model(reference, shown(reference, kind), curves)


@on_host
def _with_share(risks: list[BootstrapRisk], share: jax.Array) -> list[BootstrapRisk]:
    return [with_share(risk, share) for risk in risks]


@on_host
def _stability(reference: jax.Array, tally: Tally) -> Stability:
    return tally.kept.scores[0].by_entry(lambda scores: summarised(reference, tally.sums.extra, scores, 1, tally))


def _named(loss: LossFunction | Losses | Sequence[LossFunction]) -> dict[Any, LossFunction]:
    if isinstance(loss, Mapping):
        return dict(loss)
    listed: Any = list(loss) if isinstance(loss, list | tuple) else [loss]
    named = {name_of(as_measure(each)): each for each in listed}
    if len(named) < len(listed):
        raise ValueError("Two of the measures have the same name. Pass a dict, which names them.")
    return named


def _usual(kind: Kind, outcome: str, has_two_classes: bool) -> list[LossFunction]:
    task = "two classes" if has_two_classes else "counts" if outcome == "counts" else kind
    return [getattr(losses, name) for name in _USUAL[task].split()]


def _positive_column(measures: Sequence[Measure]) -> int:
    """The first class, if every score of classes names it."""
    return 0 if {m._column for m in measures if isinstance(m, ClassScore)} == {0} else 1


def _other_class(measure: Measure, positive: Any) -> str:
    own = getattr(measure, "_positive", None)
    return "" if own in (None, positive) else f" of {own!r}"


@public
def validate(
    key: Key,
    learner: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses | Sequence[LossFunction] | None = None,
    plan: plans.Plan = plans.Bootstrap(1000),
    level: float = 0.95,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> Validation:
    """Fit a model, and say how well it will do: each measure corrected for overfitting and with an interval.

    A model that barely overfits gets Harrell's correction, `apparent + optimism`. That flatters any other, so the more
    it overfits, the further all values give way to the out-of-bag ones. The printed table says how far.

    Put every step that looks at the data inside the learner, tuning too: only what is refitted is corrected for.

    Args:
        key: a JAX key, or an integer seed.
        learner: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a measure, a list or a dict of them. None takes the usual ones for the task: for two classes `auc`,
            `brier`, `log_loss`, `calibration_slope` and `calibration_intercept`.
        plan: a `Bootstrap` or `Poisson`, which may have groups and strata; a `BlockBootstrap` or `Stationary`; or
            bootstrap samples of your own.
        level: of the intervals, which are for the value that the fitted model has on new rows.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Validation`. `result[name]` has `.apparent`, `.optimism`, `.corrected`, `.out_of_bag`, `.low` and `.high`. It
        also has the corrected `.calibration` and `.net_benefit` curves, the `.stability` and the `.model`.

    References:
        - Harrell, Lee and Mark (1996), "Multivariable prognostic models".
        - Vickers and Elkin (2006), "Decision curve analysis".
        - Riley and Collins (2023), "Stability of clinical prediction models developed using statistical or machine
          learning methods".

    >>> from jaxrisk import learners
    >>> x = np.arange(60.0)
    >>> result = validate(0, learners.ridge(), x, x + 9 * np.sin(x), plan=plans.Bootstrap(200))
    >>> bool(result["r2"].low < result["r2"].corrected < result["r2"].apparent)
    True
    """
    key = random_key(key)
    learner = checked_learner(learner)
    level = fraction(level, "level")
    problem, schema = checked_problem([learner], x, y, None, plan, weight, test_weight, (), on_failure)
    check_samples(plan, "validate")
    memory.require(
        _REPLICATE_BYTES * problem.count, f"Keeping the curves of {problem.count:,} replicates", "Use fewer."
    )
    kind = kind_of(learner, problem)
    y = problem.sample.y
    weight = problem.test_weight
    job, all_rows = job_and_fit(key, learner, problem.for_fitting())
    shape = shapes_of(all_rows.prediction)
    has_two_classes = kind == "logits" and shape.shape[1] == 2
    named = _named(_usual(kind, learner._target.outcome, has_two_classes) if loss is None else loss)
    measures = bound_measures(named, learner._target, schema, plan)
    column = _positive_column(measures) if has_two_classes else None

    is_own = learner._target.own
    reference, shown_reference, curves = _model_of(kind, column, is_own, all_rows._replace(model=None), y, weight)
    scored = (*(without_baseline(kind, measure) for measure in measures), *(score for score, _ in curves))
    gauge = Gauge.of(kind, shape, y, scored)
    problem = replace(problem, measures=gauge.added_to(scored))
    with running(run, "validate", key=key, learner=learner, **problem.parts() | {"loss": measures}) as run:
        score = _StabilityScorer(Scorer.of(problem, full=True), reference, kind, column, is_own)
        risks, tally = bootstrap_pass(job, all_rows, problem, run, score)
        problem = replace(problem, measures=scored)
        between = between_strata(job, all_rows, problem, run)

    count = len(named)
    model = with_schema(risks[0].model, schema)
    risks = [replace(risk, model=None) for risk in risks]
    share = gauge.share(risks, count, reference, y, weight)
    risks = _with_share(risks[: len(scored)], share)
    risks[:count] = captioned(named, risks[:count], schema, y)
    found = corrected(risks, between, problem, level)
    calibration = None
    net_benefit = None
    grids = [grid for _, grid in curves]
    if curves:
        calibration = Calibration._of(grids[0], found[count], kind)
    if has_two_classes:
        net_benefit = NetBenefit._of(grids[-1], found[-1])
    stability = replace(_stability(shown_reference, tally), _caption=risks[0]._caption)
    positive = None if column is None else (schema.labels or (0, 1))[column]
    kept = tuple(found[:count])
    labels = tuple(f"{name}{_other_class(m, positive)}" for name, m in zip(named, measures, strict=True))
    result = Validation(
        calibration, net_benefit, stability, model, jax.device_put(level), kept, tuple(named), labels, positive, share
    )
    warn_or_raise(risks[:count], _FIT_CHECKS)
    warn_or_raise(result._measures, Corrected._checks)
    warn_or_raise([result], result._checks)
    return result
