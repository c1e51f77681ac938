"""The risk of one fitted model, from rows that it has never seen."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._diagnostics import METER_CHECKS, troubles, warn_or_raise
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import on_host
from jaxrisk._numerics.integers import check_integers
from jaxrisk._numerics.masked import deviation, safe_sqrt
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, Tree, is_traced, pytree, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._labels import Ids, Target, identifiers, is_text_column
from jaxrisk.data._options import fraction, hyperparameter
from jaxrisk.data._rows import indexes
from jaxrisk.data._schema import Schema
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import checked_sample, predictions, ready_model
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._hosting import expect
from jaxrisk.learners._model import schema_of
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans._random import shuffled
from jaxrisk.plans._units import Units, dense
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, Shape, t_interval, t_quantile
from jaxrisk.resampling._moments import Moments
from jaxrisk.resampling._problem import Losses, LossFunction, bound_measures
from jaxrisk.resampling._reporting import reported

_PARTS = 200  # A score's jackknife deletes one unit at a time up to this many, and beyond it one part.


def _clopper_pearson(rate: ArrayLike, trials: ArrayLike, level: ArrayLike) -> np.ndarray:
    """The exact binomial limits, along a new last axis."""
    dtype = np.asarray(rate).dtype
    rate, trials, level = (np.asarray(a, float) for a in (rate, trials, level))
    wrong = rate * trials
    right = (1 - rate) * trials
    low = np.where(wrong == 0, 0, scipy.special.betaincinv(wrong, right + 1, (1 - level) / 2))
    high = np.where(right == 0, 1, scipy.special.betaincinv(wrong + 1, right, (1 + level) / 2))
    return np.stack([low, high], axis=-1).astype(dtype)


def _binomial_interval(rate: jax.Array, trials: jax.Array, level: Number) -> Interval:
    if is_traced((rate, trials, level)):
        # On the host, because float32's incomplete beta function has no digits left at a million rows.
        inputs = lax.stop_gradient(jnp.broadcast_arrays(rate, trials, level))
        shape = jax.ShapeDtypeStruct((*inputs[0].shape, 2), rate.dtype)
        limits = jax.pure_callback(_clopper_pearson, shape, *inputs, vmap_method="broadcast_all")
    else:
        limits = _clopper_pearson(rate, trials, level)
    return Interval(limits[..., 0], limits[..., 1])


@pytree
class Evaluation(Report):
    """The result of `evaluate`, `assess` and a `Meter`.

    Attributes:
        risk: the mean loss, or the score.
        standard_error: of `risk`.
        units: the number of rows, or groups, of positive weight.
    """

    risk: jax.Array
    standard_error: jax.Array
    units: jax.Array
    _degrees_of_freedom: jax.Array
    _trials: jax.Array | None  # For 0-1 loss: the size of the binomial sample, or 0 if it is not one.
    _shape: Shape | None = None
    _flags: dict[str, jax.Array] | None = None
    _caption: Caption = static(default=Caption())
    _extremes: jax.Array | None = None  # Of the rows' losses; NaN unless all units have the same weight.
    _doubts: dict[str, jax.Array] | None = None  # By their kinds of diagnostic: why a meter has no value.

    _title = "Risk on fresh rows"
    _shown = ("risk", "standard_error", "units")
    _flagged = "The model"
    _checks = (*METER_CHECKS, "risk_not_finite", "few_rows", "constant_rows", "heavy_tails", *troubles("result"))

    def _row(self) -> dict[str, Any]:
        return super()._row() | self.interval()._asdict()

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval for the risk of this fitted model.

        It keeps to a built-in loss's range, and is exact for 0-1 loss.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.

        References:
            - Clopper and Pearson (1934), "The use of confidence or fiducial limits illustrated in the case of the
              binomial".
            - Hall (1992), "On the removal of skewness by transformation".
        """
        if self._shape is None:  # A pickle of version 1.
            limits = t_interval(self.risk, self.standard_error, self._degrees_of_freedom, level)
            limits = limits if self._trials is None else Interval(*(jnp.clip(limit, 0, 1) for limit in limits))
        else:
            limits = _limits(
                self._shape, self.risk, self.standard_error, self._degrees_of_freedom, fraction(level, "level")
            )
        if self._trials is None:
            return limits
        exact = _binomial_interval(self.risk, self._trials, level)
        return Interval(*(jnp.where(self._trials > 0, e, t) for e, t in zip(exact, limits, strict=True)))

    @public
    def bound(self, level: float = 0.95, maximum: float | None = None) -> jax.Array:
        """A limit that the risk stays below, whatever the distribution of the losses.

        It is the empirical Bernstein bound, for independent rows or groups of equal weight.

        Args:
            level: the least chance that it holds.
            maximum: the most that a row's loss can be, known in advance. A bounded built-in loss has its own.

        Returns:
            The upper limit.

        References:
            Maurer and Pontil (2009), "Empirical Bernstein bounds and sample variance penalization".
        """
        if self._extremes is None or self._shape is None:
            raise ValueError("A bound needs a loss for each row, which scores and old pickles lack. Use .interval().")
        most = self._shape.most if maximum is None else hyperparameter(maximum, "maximum", positive=True)
        warn_or_raise([(self._extremes, most)], ["units_unequal", "loss_unbounded", "loss_out_of_bounds"])
        log = jnp.log(2 / (1 - fraction(level, "level")))
        limit = self.risk + self.standard_error * jnp.sqrt(2 * log) + 7 * most * log / (3 * (self.units - 1))
        return jnp.where(
            (self._extremes[..., 0] >= 0) & (self._extremes[..., 1] <= most), jnp.minimum(limit, most), jnp.nan
        )


@on_host
def _limits(shape: Shape, risk: jax.Array, error: jax.Array, degrees_of_freedom: jax.Array, level: Number) -> Interval:
    return shape.interval(risk, error, t_quantile(level, degrees_of_freedom), level)


@compiled
def _of_loss(loss: Loss, prediction: Tree, y: Tree, weight: jax.Array, groups: Ids) -> Evaluation:
    values = loss._where(weight > 0, prediction, y)
    unit = None if groups is None else dense(groups)
    trials = None
    moments = Moments.of(values, weight / weight.max(), unit)
    shape = _shapes.of_losses(loss, values, weight, unit)
    if loss._traits.binary:
        alike = jnp.all((weight == 0) | (weight == weight.max())) & (moments.units == jnp.sum(weight > 0, dtype=float))
        # With no error at all, t would give 0 ± 0. The units' effective number then stands in for the rows.
        trials = jnp.where(alike | (moments.mean == 0) | (moments.mean == 1), shape.units, 0)
    error = safe_sqrt(moments.variance)
    extremes = jnp.stack([side * jnp.max(jnp.where(weight > 0, side * values, -jnp.inf)) for side in (-1, 1)])
    extremes = jnp.where(shape.units > (1 - 1e-4) * moments.units, extremes, jnp.nan)
    return Evaluation(
        moments.mean, error, moments.units.astype(int), moments.units - 1, trials, shape, _extremes=extremes
    )


@compiled
def _parts(weight: jax.Array, groups: Ids) -> tuple[jax.Array, jax.Array]:
    """Each row's part for the jackknife, and the number of units."""
    units = Units.of(len(weight), None, groups, weight > 0)
    # Shuffled, so that no pattern in the order of the rows lines up with the parts.
    return shuffled(jnp.zeros(2, jnp.uint32), units.rank, units.total) % _PARTS, units.total


def _without_part(score: Score, prediction: Tree, y: Tree, weight: jax.Array, part: jax.Array, b: jax.Array) -> Output:
    return Output(kept=score(prediction, y, weight * (part != b)))


@compiled
def _of_score(
    score: Score, prediction: Tree, y: Tree, weight: jax.Array, groups: Ids, deleted: jax.Array, units: jax.Array
) -> Evaluation:
    parts = jnp.minimum(units, _PARTS).astype(deleted.dtype)
    value = score(prediction, y, weight)
    error = (
        deviation((deleted - value).T, jnp.arange(len(deleted), dtype=float) < parts) * (parts - 1) / jnp.sqrt(parts)
    )
    shape, degrees_of_freedom = _shapes.of_score(score, y, weight, groups)
    return Evaluation(value, error, units, jnp.minimum(parts - 1, degrees_of_freedom), None, shape)


def evaluated(
    measure: Measure, prediction: Tree, y: Tree, weight: jax.Array, groups: Ids = None, run: Run = Run()
) -> Evaluation:
    """`evaluate` behind the input boundary. Rows of weight 0 are absent; `groups` are integers or None."""
    if isinstance(measure, Loss):
        return _of_loss(measure, prediction, y, weight, groups)
    part, units = _parts(weight, groups)
    deleted = replicate(
        Partial(_without_part, measure, prediction, y, weight, part), min(len(weight), _PARTS), run
    ).kept
    return _of_score(measure, prediction, y, weight, groups, deleted, units)


@jit()
def _predict_and_score(
    data: tuple[Tree, Tree], learner: BaseLearner, model: Tree, measures: tuple[Measure, ...]
) -> Tree:
    return [measure(predictions(learner, model, data[0]), data[1]) for measure in measures]


class _Options(TypedDict, total=False):
    groups: Ids
    weight: ArrayLike | None
    run: Run


def checked_groups(groups: Ids, n: int) -> Ids:
    if (groups := identifiers(groups, "groups")) is not None and len(groups) != n:
        raise ValueError(f"groups has {len(groups)} entries but the data has {n} rows. Give one for each row.")
    return groups


def _coding(target: Target, model: Tree, y: Tree) -> Target:
    """Fresh rows may lack a label, so their coding must come from the model and never from `y`."""
    labels = schema_of(model).labels or target.labels
    if labels is None and target.classes is not None:
        labels = tuple(range(target.classes))
    if labels is None and target.counts_classes:
        raise ValueError(f"The model must be a fitted classifier, or come from jaxrisk.fit, but it is {model!r}.")
    if labels is None and target.own and schema_of(model).y is None and y is not None and is_text_column(y):
        raise ValueError("y holds text, but the model carries no labels. Fit it with jaxrisk.fit, or code y.")
    return target._replace(labels=labels)


class FreshRows(NamedTuple):
    """Checked, and lined up with a fitted model."""

    learner: BaseLearner
    model: Tree
    x: Tree  # As the user gave it.
    target: Target
    sample: Sample
    schema: Schema
    groups: Ids

    def measures(self, loss: LossFunction | Losses) -> tuple[Measure, ...]:
        return bound_measures(loss, self.target, self.schema)

    def predictions(self, measures: tuple[Measure, ...], shows_scores: bool = False) -> Tree:
        expect(self.target, shows_scores=shows_scores)
        model = ready_model(self.learner, self.model, self.x, self.schema)
        if self.target.own or any(measure._traits.name is None for measure in measures):
            check_integers(_predict_and_score, (self.sample.x, self.sample.y), self.learner, model, measures)
        return predictions(self.learner, model, self.sample.x)


def fresh_rows(
    learner: BaseLearner, model: Tree, x: Tree, y: Tree, groups: Ids, weight: Any, others: Mapping[str, np.ndarray] = {}
) -> FreshRows:
    """`others` are the pandas indexes of the call's further arguments."""
    target = _coding(learner._target, model, y)
    sample, schema = checked_sample(
        [learner], x, y, weight, schema_of(model), {**indexes(groups=groups), **others}, target
    )
    return FreshRows(learner, model, x, target, sample, schema, checked_groups(groups, len(sample.weight)))


@overload
def evaluate(
    learner: LearnerLike, model: Tree, x: Tree, y: Tree = None, *, loss: LossFunction, **options: Unpack[_Options]
) -> Evaluation: ...
@overload
def evaluate(
    learner: LearnerLike, model: Tree, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, Evaluation]: ...
@public
def evaluate(
    learner: LearnerLike,
    model: Tree,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    groups: Ids = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Evaluation | dict[Any, Evaluation]:
    """A fitted model's mean loss on fresh rows, with its standard error.

    The rows must have played no part in fitting or choosing the model. Labels and named columns are lined up with those
    of its fit.

    Args:
        learner: the learner that was fitted.
        model: what `fit` gave, or the `.model` of a result.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results. A score's standard error is a
            jackknife's.
        groups: `(n,)` ids of rows that belong together. The variance is then taken over groups.
        weight: `(n,)` weights of the rows' losses.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `Evaluation`, with `.risk`, `.interval(level)` and `.bound(level)`.

    References:
        Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", chapter 7.

    >>> from jaxrisk import learners, losses
    >>> majority = learners.constant(classes=2)
    >>> model = majority.fit(jax.random.key(0), [0, 0, 0], ["no", "yes", "yes"])
    >>> result = evaluate(majority, model, [0] * 35, ["yes"] * 35, loss=losses.zero_one)
    >>> float(result.risk), round(float(result.interval().high), 3)
    (0.0, 0.1)
    """
    rows = fresh_rows(checked_learner(learner), model, x, y, groups, weight)
    *_, sample, schema, groups = rows
    measures = rows.measures(loss)
    prediction = rows.predictions(measures)
    data = (sample.y, sample.weight, groups)
    with running(run, "evaluate", predictions=prediction, data=data, loss=measures) as run:
        results = [evaluated(measure, prediction, sample.y, sample.weight, groups, run) for measure in measures]
    return reported(loss, results, schema, sample.y)
