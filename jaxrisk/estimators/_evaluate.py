"""The risk of one fitted model, from rows that it has never seen."""

from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import deviation, ratio, safe_sqrt
from jaxrisk._pytree import Number, Tree, is_traced, pytree
from jaxrisk._report import Report
from jaxrisk.data._arrays import host_array, is_array_like, is_text
from jaxrisk.data._labels import Ids, Target, identifiers
from jaxrisk.data._options import fraction
from jaxrisk.engine._replicate import replicate
from jaxrisk.engine._run import Run, running
from jaxrisk.engine._tally import Output
from jaxrisk.estimators._moments import Moments
from jaxrisk.learners._model import labels_of, portable, unwrapped
from jaxrisk.learners._protocol import BaseLearner, checked_learner, checked_sample, predictions
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans._random import shuffled
from jaxrisk.plans._units import Units, dense
from jaxrisk.resampling._intervals import Interval, t_interval
from jaxrisk.resampling._problem import Losses, LossFunction, checked_measures, reported

_PARTS = 200  # A score's jackknife deletes one unit at a time up to this many, and beyond it one part.


def _clopper_pearson(rate: ArrayLike, trials: ArrayLike, level: ArrayLike) -> np.ndarray:
    """The exact binomial limits, along a new last axis."""
    dtype = np.asarray(rate).dtype
    rate, trials, level = (np.asarray(a, float) for a in (rate, trials, level))
    wrong, right = rate * trials, (1 - rate) * trials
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
    """The result of `evaluate`."""

    risk: jax.Array
    standard_error: jax.Array
    units: jax.Array  # The rows, or groups, of positive weight.
    _freedom: jax.Array
    _trials: jax.Array | None  # For 0-1 loss: the size of the binomial sample, or 0 if it is not one.

    _title = "Risk on fresh rows"
    _shown = ("risk", "standard_error", "units")
    _checks = ("risk_not_finite", "few_rows", "constant_rows")

    def interval(self, level: float = 0.95) -> Interval:
        """For the risk of this fitted model: exact binomial for 0-1 loss, and otherwise Student's t."""
        low, high = t_interval(self.risk, self.standard_error, self._freedom, fraction(level, "level"))
        if self._trials is None:
            return Interval(low, high)
        exact = _binomial_interval(self.risk, self._trials, level)
        return Interval(
            *(jnp.where(self._trials > 0, e, jnp.clip(t, 0, 1)) for e, t in zip(exact, (low, high), strict=True))
        )


@compiled
def _of_loss(loss: Loss, prediction: Tree, y: Tree, weight: jax.Array, groups: Ids) -> Evaluation:
    moments = Moments.of(loss(prediction, y), weight / weight.max(), None if groups is None else dense(groups))
    trials = None
    if loss._traits.binary:
        alike = jnp.all((weight == 0) | (weight == weight.max())) & (moments.units == jnp.sum(weight > 0))
        # With no error at all, t would give 0 ± 0. The units' effective number then stands in for the rows.
        trials = jnp.where(alike | (moments.mean == 0) | (moments.mean == 1), ratio(moments.w**2, moments.ww), 0)
    return Evaluation(moments.mean, safe_sqrt(moments.variance), moments.units.astype(int), moments.units - 1, trials)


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
    score: Score, prediction: Tree, y: Tree, weight: jax.Array, deleted: jax.Array, units: jax.Array
) -> Evaluation:
    parts, value = jnp.minimum(units, _PARTS).astype(deleted.dtype), score(prediction, y, weight)
    error = deviation(deleted - value, jnp.arange(len(deleted)) < parts) * (parts - 1) / jnp.sqrt(parts)
    return Evaluation(value, error, units, parts - 1, None)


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
    return _of_score(measure, prediction, y, weight, deleted, units)


class _Options(TypedDict, total=False):
    groups: Ids
    weight: ArrayLike | None
    run: Run


def _coding(target: Target, model: Tree, y: Tree) -> Target:
    """Fresh rows may lack a label, so their coding must come from the model and never from `y`."""
    labels = labels_of(model) or target.labels
    if labels is None and target.classes is not None:
        labels = tuple(range(target.classes))
    if labels is None and target.own and is_array_like(y) and not is_traced(y) and is_text(host_array(y, "y")):
        raise ValueError("y holds text, but the model carries no labels. Fit it with jaxrisk.fit, or code y.")
    return target._replace(labels=labels)


@overload
def evaluate(
    learner: BaseLearner, model: Tree, x: Tree, y: Tree, *, loss: LossFunction, **options: Unpack[_Options]
) -> Evaluation: ...
@overload
def evaluate(
    learner: BaseLearner, model: Tree, x: Tree, y: Tree, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, Evaluation]: ...
def evaluate(
    learner: BaseLearner,
    model: Tree,
    x: Tree,
    y: Tree,
    *,
    loss: LossFunction | Losses,
    groups: Ids = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Evaluation | dict[Any, Evaluation]:
    """A fitted model's mean loss on fresh rows, with its standard error, as an `Evaluation`.

    Args:
        x, y: `n` rows that played no part in fitting or choosing the model. Labels are coded as in its fit.
        loss: a loss, a `Score` (its standard error is a jackknife's), or a dict of them.
        groups: `(n,)` ids of rows that belong together. The variance is then taken over groups.
        weight: `(n,)` importance weights for the losses.

    >>> from jaxrisk import learners, losses
    >>> majority = learners.constant(classes=2)
    >>> model = majority.fit(jax.random.key(0), [0, 0, 0], ["no", "yes", "yes"])
    >>> result = evaluate(majority, model, [0] * 35, ["yes"] * 35, loss=losses.zero_one)
    >>> float(result.risk), round(float(result.interval().high), 3)
    (0.0, 0.1)
    """
    target = _coding(checked_learner(learner)._target, model, y)
    sample, groups = checked_sample(target, x, y, weight)[0], identifiers(groups, "groups")
    if groups is not None and len(groups) != len(sample.weight):
        raise ValueError(
            f"groups has {len(groups)} entries but the data has {len(sample.weight)} rows. Give one for each row."
        )
    measures, model = checked_measures(loss, target), portable(unwrapped(model))
    prediction, data = predictions(learner, model, sample.x), (sample.y, sample.weight, groups)
    with running(run, "evaluate", predictions=prediction, data=data, loss=measures) as run:
        results = [evaluated(measure, prediction, sample.y, sample.weight, groups, run) for measure in measures]
    return reported(loss, results)
