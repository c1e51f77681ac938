"""The risk of predictions that exist already, and the paired difference of two sets of them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._diagnostics import warn_or_raise
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Caption, Report, Results
from jaxrisk.data._arrays import weights
from jaxrisk.data._labels import Ids, Target
from jaxrisk.data._options import one_of
from jaxrisk.data._rows import check_order, indexes
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators import _existing, _given
from jaxrisk.estimators._evaluate import Evaluation, checked_groups, evaluated
from jaxrisk.estimators._kinds import KINDS, Kind
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans._units import dense
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, t_interval, two_sided
from jaxrisk.resampling._moments import unit_sums
from jaxrisk.resampling._problem import Losses, LossFunction, checked_measures
from jaxrisk.resampling._reporting import captioned


@pytree
class PairedEvaluation(Report):
    """The result of `assess` with `versus`.

    Attributes:
        difference: the risk of `prediction`, less that of `versus`.
        standard_error: of that difference.
        p_value: two-sided, for a difference of 0.
        a: the `Evaluation` of `prediction`.
        b: that of `versus`.
    """

    difference: jax.Array
    standard_error: jax.Array
    p_value: jax.Array
    a: Evaluation
    b: Evaluation
    _degrees_of_freedom: jax.Array
    _caption: Caption = static(default=Caption())
    _step: jax.Array | None = None  # For a measure of predicted classes: about what one row moves it by.

    _title = "Paired difference (prediction − versus)"
    _shown = ("difference", "standard_error", "p_value")

    @property
    def risk(self) -> jax.Array:
        """The risk of `prediction`."""
        return self.a.risk

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval for the difference between the risks of these two fitted models.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        low, high = t_interval(self.difference, self._widened_error, self._degrees_of_freedom, level)
        holds_zero = self.p_value > 1 - level  # The exact test is a little more cautious than these limits.
        limits = jnp.where(holds_zero, jnp.minimum(low, 0), low), jnp.where(holds_zero, jnp.maximum(high, 0), high)
        span = jnp.inf if self.a._shape is None else self.a._shape.most - self.a._shape.least
        return Interval(*(jnp.clip(limit, -span, span) for limit in limits))

    @property
    def _widened_error(self) -> jax.Array:
        """As if the predictions differed on two more rows, one each way, since a few such rows vary too little."""
        return self.standard_error if self._step is None else jnp.sqrt(self.standard_error**2 + 2 * self._step**2)

    def _row(self) -> dict[str, Any]:
        return super()._row() | self.interval()._asdict()

    def _notes(self) -> list[str]:
        return [
            f"{name}: {note}"
            for name, side in {"prediction": self.a, "versus": self.b}.items()
            for note in side._notes()
        ]


def _gap(measure: Measure, pair: tuple[Tree, Tree], *rest: Tree) -> jax.Array:
    return measure(pair[0], *rest) - measure(pair[1], *rest)


@compiled
def _disagreements(gap: Any, pair: list[Tree], y: Tree, weight: jax.Array, groups: Ids) -> tuple[jax.Array, jax.Array]:
    """The rows on which only the first errs, and those on which only the second does.

    With weights or groups, they are the counts of equal rows whose difference would have the same mean and variance.
    """
    gaps = unit_sums(jnp.where(weight > 0, gap(pair, y), 0) * weight, None if groups is None else dense(groups))
    unit = ratio(jnp.sum(gaps**2), jnp.abs(gaps).sum(), 1)
    return jnp.maximum(gaps, 0).sum() / unit, jnp.maximum(-gaps, 0).sum() / unit


def _sign_test(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """The two-sided p-value of these counts under an even chance."""
    few = np.minimum(first, second, dtype=float)
    many = np.maximum(first, second, dtype=float)
    tail = np.where(many == 0, 1, scipy.special.betainc(many, few + 1, 0.5))
    return np.minimum(2 * tail, 1).astype(np.asarray(first).dtype)


def _mcnemar(counts: tuple[jax.Array, jax.Array]) -> jax.Array:
    if not is_traced(counts):
        return jnp.asarray(_sign_test(*counts))
    # On the host, because float32's incomplete beta function has no digits left at large counts.
    shape = jax.ShapeDtypeStruct((), counts[0].dtype)
    return jax.pure_callback(_sign_test, shape, *lax.stop_gradient(counts), vmap_method="broadcast_all")


def _paired(reading: _given.Reading, sides: list[Evaluation], weight: jax.Array, groups: Ids, run: Run) -> Any:
    measure, pair, y, _ = reading
    traits = measure._traits
    difference = Loss(Partial(_gap, measure)) if isinstance(measure, Loss) else Score(Partial(_gap, measure), None)
    gap = evaluated(difference, pair, y, weight, groups, run)
    degrees_of_freedom = jnp.minimum(gap._degrees_of_freedom, sides[0]._degrees_of_freedom)
    result = PairedEvaluation(gap.risk, gap.standard_error, gap.risk, sides[0], sides[1], degrees_of_freedom)
    if traits.binary:
        p_value = _mcnemar(_disagreements(difference, pair, y, weight, groups))
        return replace(result, p_value=p_value, _step=jnp.sum(weight**2) / jnp.sum(weight) ** 2)
    if traits.weighs_classes and not traits.normalises:
        result = replace(result, _step=2 / _shapes.of_score(measure, y, weight, None)[0].units)
    return replace(result, p_value=two_sided(gap.risk, result._widened_error, degrees_of_freedom))


def _assessed(reading: _given.Reading, key: Any, weight: jax.Array, groups: Ids, run: Run) -> Any:
    """The result for one measure, whose name in a dict is `key`."""

    def named(result: Any) -> Any:
        return captioned({key: reading.measure}, [result], reading.schema, reading.y)[0]

    sides = [named(evaluated(reading.measure, each, reading.y, weight, groups, run)) for each in reading.predictions]
    return sides[0] if len(sides) == 1 else named(_paired(reading, sides, weight, groups, run))


def _either(flag: jax.Array, yes: Any, no: Any) -> Any:
    """A part that only `yes` has, such as the trials of an exact interval, is 0 in `no`, which switches it off."""

    def part(a: jax.Array | None, b: jax.Array | None) -> jax.Array | None:
        return None if a is None else jnp.where(flag, a, 0 if b is None else b)

    return jax.tree.map(part, yes, no, is_leaf=lambda node: node is None)


@public
def assess(
    prediction: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses | None = None,
    versus: Tree = None,
    groups: Ids = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
    kind: Kind | None = None,
    bounds: _existing.Bounds | None = None,
) -> Any:
    """The risk of predictions that exist already, from any source, as `evaluate` gives it for a model.

    With `versus`, it is McNemar's exact test for `zero_one`, a paired t test for another loss, and a jackknife for a
    score, which for AUC agrees with DeLong's test.

    Without `y` and `loss`, `prediction` holds each row's score itself, and `.risk` is their mean. Scores of 0 and 1 get
    the exact interval and test.

    Args:
        prediction: one for each row, made without seeing its `y`. For classes, probabilities or logits
            `(rows, classes)`: a frame whose columns are named by the labels, or an array in the labels' order. For
            two classes, also the probability or the log odds of the second; `auc` takes any one number for each row.
        y: the targets or class labels, one for each row.
        loss: a loss, a score, or a dict of them, which gives a dict of results. A score's standard error is a
            jackknife's.
        versus: other predictions for the same rows.
        groups: `(n,)` ids of rows that belong together. The variance is then taken over groups.
        weight: `(n,)` weights of the rows' losses.
        run: the batch size, devices, progress bar, checkpoint and workers.
        kind: what the predictions are: "probabilities", "logits", or "values" for any that are neither. None reads what
            is plain and refuses what is in doubt, which under `jit` gives NaN. Your own loss gets them as they are.
        bounds: for scores that exist already, the least and the most that one can be. Intervals keep within them.

    Returns:
        An `Evaluation`; with `versus`, a `PairedEvaluation` with `.difference`, `.interval(level)` and `.p_value`.

    References:
        - DeLong, DeLong and Clarke-Pearson (1988), "Comparing the areas under two or more correlated receiver operating
          characteristic curves".
        - McNemar (1947), "Note on the sampling error of the difference between correlated proportions or percentages".

    >>> from jaxrisk import losses
    >>> float(assess([1.0, 2.0, 5.0], [1.0, 3.0, 3.0], loss=losses.absolute, versus=[3.0, 5.0, 5.0]).difference)
    -1.0
    >>> round(float(assess([1] * 49 + [0]).interval().high), 4)
    0.9995
    """
    given = {"prediction": prediction} | ({} if versus is None else {"versus": versus})
    check_order(indexes(**given, y=y, groups=groups, weight=weight))
    kind = one_of(kind, "kind", KINDS)
    if (y is None) != (loss is None):
        raise ValueError("Pass both y and loss, or neither if prediction holds each row's score already.")
    if (bounds if loss is not None else kind) is not None:
        raise ValueError("kind= is for predictions, with y and loss, and bounds= for scores, without them.")
    n = _given.rows_in(prediction if y is None else y)
    row_weights = weights(weight, "weight", n)
    groups = checked_groups(groups, n)
    readings: dict[Any, list[_given.Reading]] = {}
    if loss is None:
        readings[None], is_binary = _existing.readings(given, bounds, row_weights)
        measures = [readings[None][0].measure]
    else:
        measures = list(checked_measures(loss, Target()))
        for key, measure in zip(loss if isinstance(loss, Mapping) else [None], measures, strict=True):
            readings[key] = _given.readings(given, y, measure, row_weights > 0, kind)
    job = {
        "predictions": [(r.predictions, r.y) for each in readings.values() for r in each],
        "loss": measures,
    }
    with running(run, "assess", data=(row_weights, groups), **job) as run:
        found = {key: [_assessed(r, key, row_weights, groups, run) for r in each] for key, each in readings.items()}
    results = Results(
        (key, each[0] if len(each) == 1 else _either(is_binary if y is None else _given.has_two_values(y), *each))
        for key, each in found.items()
    )
    if versus is None:
        warn_or_raise(list(results.values()), Evaluation._checks)
    else:
        sides = [side for result in results.values() for side in (result.a, result.b)]
        warn_or_raise(sides, [check for check in Evaluation._checks if check != "heavy_tails"])
    return results if isinstance(loss, Mapping) else results[None]
