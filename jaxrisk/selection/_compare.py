"""Two learners on the same splits: t tests that allow for their overlap, or for the order of the rows in time."""

from functools import partial
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS, warn_or_raise
from jaxrisk._numerics.compiling import awaited, compiled
from jaxrisk._numerics.host import is_small, namespace, on_host, once
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._numerics.modes import public
from jaxrisk._numerics.ordered import running_sum
from jaxrisk._pytree import Count, Number, Tree, pytree, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Key, OnFailure, random_key
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validated
from jaxrisk.learners._base import LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.plans._plan import Splitter, keys
from jaxrisk.plans._units import dense, runs
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, t_interval, two_sided
from jaxrisk.resampling._moments import Moments, unit_sums
from jaxrisk.resampling._overlap import (
    ALLOWANCE,
    SPLIT_TEST,
    Estimate,
    corrected_t,
    difference_t,
    overlapping_t,
    tested_for_trained,
    with_splits,
)
from jaxrisk.resampling._problem import Losses, LossFunction, Options, checked_problem
from jaxrisk.resampling._reporting import captioned, reported

_LEAST_PASSES = 5  # Fewer say too little about how unstable the learners are.
# Splits that cannot show that count as so many, which is few enough for the most unstable learners.
_BLIND_ALLOWANCE = 14
_MEMORIES = 20  # A window of so many times a series' memory misses a twentieth of its variance.


@pytree
class Comparison(Report):
    """The result of `compare`.

    Attributes:
        difference: the risk of `a` less that of `b`. Negative favours `a` for a loss, and `b` for a score such as AUC.
        standard_error: of that difference.
        p_value: two-sided. It is 1 if the learners agree on every split.
        a: the first learner's `CrossValidation`.
        b: the second one's.
        monte_carlo_error: the deviation of `difference` over keys.
    """

    difference: jax.Array
    standard_error: jax.Array
    p_value: jax.Array
    a: CrossValidation
    b: CrossValidation
    _degrees_of_freedom: jax.Array
    monte_carlo_error: jax.Array | None = None
    _span: jax.Array | float = np.inf  # Of the loss's range.
    _caption: Caption = static(default=Caption())

    _title = "Comparison (a − b)"
    _shown = ("difference", "standard_error", "p_value", "monte_carlo_error")
    _checks = ("few_pairs",)

    @property
    def failed(self) -> jax.Array:
        """The number of fits whose loss is not finite."""
        return self.a.failed + self.b.failed

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval for the difference of the learners' average risks, on as many rows as a split trains on.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        limits = t_interval(self.difference, self.standard_error, self._degrees_of_freedom, level)
        return Interval(*(jnp.clip(limit, -self._span, self._span) for limit in limits))

    def _notes(self) -> list[str]:
        sides = {"a": self.a, "b": self.b}
        return [f"{name}: {note}" for name, side in sides.items() for note in side._notes()] + super()._notes()


@once(lambda score, y, *_: is_small(y))
def _class_degrees_of_freedom(score: Measure, y: Tree, weight: jax.Array, groups: Ids) -> jax.Array:
    return _shapes.of_score(score, y, weight, groups)[1]


def _result(found: Estimate, most: Number, span: Number, a: CrossValidation, b: CrossValidation) -> Comparison:
    """`most` caps the degrees of freedom."""
    xp = namespace(a.risk, b.risk)
    valid = xp.where(xp.isfinite(a.risk + b.risk), 1, np.nan)
    degrees_of_freedom = xp.minimum(found.degrees_of_freedom, most)
    difference, error, noise = (value * valid for value in found[:3])
    return Comparison(
        difference, error, two_sided(difference, error, degrees_of_freedom), a, b, degrees_of_freedom, noise, span
    )


def _gaps(a: CrossValidation, b: CrossValidation) -> tuple[jax.Array, jax.Array]:
    """Those of the splits along the last axis, and which have a value."""
    gaps = (a.replicates.test - b.replicates.test).T
    return gaps, namespace(gaps).isfinite(gaps)


@partial(on_host, static_argnums=0)
def _by_passes(folds: int, units: Count, *rest: Any) -> Comparison:
    return _result(difference_t(*_gaps(*rest[-2:]), units, folds), *rest)


@on_host
def _by_random_splits(units: Count, *rest: Any) -> Comparison:
    a, b = rest[-2:]
    undefined = namespace(a.risk).maximum(a.undefined, b.undefined)
    return _result(corrected_t(*_gaps(a, b), undefined, units, in_passes=False), *rest)


@partial(on_host, static_argnums=0)
def _by_any_splits(allowance: int, overlap: jax.Array, *rest: Any) -> Comparison:
    return _result(overlapping_t(*_gaps(*rest[-2:]), overlap, allowance), *rest)


def _window(residuals: jax.Array, units: jax.Array) -> jax.Array:
    """Its length is that of Lazarus, Lewis, Stock and Watson (2018), or up to a third of a series of long memory.

    Bartlett's weights miss a share `memory / length` of the variance of a first-order autoregression.
    """
    residuals = ratio(residuals, jnp.abs(residuals).max(), 0)
    correlation = ratio(jnp.sum(residuals[1:] * residuals[:-1]), jnp.sum(residuals**2), 0)
    memory = 2 * correlation / (1 - correlation**2)
    return jnp.ceil(jnp.maximum(1.3 * jnp.sqrt(units), jnp.minimum(_MEMORIES * memory, units / 3)))


@partial(compiled, static_argnums=0)
def _by_rows(in_time: bool, weight: jax.Array, groups: Ids, *rest: Any) -> Comparison:
    """Diebold and Mariano's test on the rows' differences. If they are `in_time`, with Newey and West's variance.

    The degrees of freedom that go with its window are those of Lazarus, Lewis, Stock and Watson (2018).
    """
    gaps = rest[-2].per_row - rest[-1].per_row
    weight = jnp.where(jnp.isnan(gaps), 0, weight / weight.max())
    unit = None if groups is None else dense(groups)
    moments = Moments.of(gaps, weight, unit)
    if not in_time:
        return _result(
            Estimate(moments.mean, safe_sqrt(moments.variance), jnp.nan * moments.mean, moments.units - 1), *rest
        )
    residuals = unit_sums(jnp.where(weight > 0, weight * (gaps - moments.mean), 0), unit)
    n = len(weight)
    lags = _window(jax.lax.stop_gradient(residuals), moments.units)
    # Bartlett's weights on the autocovariances make the mean square of the sums over all windows of that length.
    sums = running_sum(jnp.pad(residuals, (0, n + 1)))
    earlier = jnp.arange(len(sums)) - lags.astype(int)
    windows = sums - jnp.where(earlier >= 0, sums[earlier], 0)
    share = lags / moments.units
    error = safe_sqrt(jnp.sum(windows**2) / lags / (1 - share + share**2 / 3)) / moments.w
    return _result(Estimate(moments.mean, error, jnp.nan * error, jnp.minimum(1.5 / share, moments.units - 1)), *rest)


@compiled
def _overlap(key: jax.Array, plan: plans.Plan, weight: jax.Array, count: Count) -> jax.Array:
    return tested_for_trained(Splitter.of(plan, keys(key)[0], len(weight)), count)


class _Options(Options, total=False):
    groups: Ids
    strata: Ids
    repeats: int | None
    plan: plans.Plan | None


@overload
def compare(
    key: Key,
    a: LearnerLike,
    b: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    **options: Unpack[_Options],
) -> Comparison: ...
@overload
def compare(
    key: Key, a: LearnerLike, b: LearnerLike, x: Tree, y: Tree = None, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, Comparison]: ...
@public
def compare(
    key: Key,
    a: LearnerLike,
    b: LearnerLike,
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction | Losses,
    groups: Ids = None,
    strata: Ids = None,
    repeats: int | None = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
    plan: plans.Plan | None = None,
) -> Comparison | dict[Any, Comparison]:
    """Whether two learners differ in average risk, by a paired t test.

    Both train on the same 20 passes of ten folds. The variance of the paired differences is widened for the overlap of
    the training sets, by more the more the passes disagree.

    Args:
        key: a JAX key, or an integer seed.
        a: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        b: the other.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss, a score, or a dict of them, which gives a dict of results from the same fits.
        groups: `(n,)` ids of rows that belong together, which no split parts.
        strata: `(n,)` classes or a quantity, of which each part of a split gets its share.
        repeats: take this many random splits in place of the folds, and Nadeau and Bengio's corrected t test. Its
            answer varies more with the key, and it is too bold for unstable learners.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.
        plan: splits of your own, in place of `groups`, `strata` and `repeats`. For a backtest such as `TimeSeries`, the
            test is Diebold and Mariano's on the rows' differences; for a score, it is on those of the folds. A single
            split compares the two fitted models, not the learners.

    Returns:
        A `Comparison`, with `.difference`, `.interval(level)` and `.p_value`.

    References:
        - Nadeau and Bengio (2003), "Inference for the generalization error".
        - Diebold and Mariano (1995), "Comparing predictive accuracy".

    >>> from jaxrisk import learners, losses
    >>> x = np.arange(20.0)
    >>> result = compare(jax.random.key(0), learners.constant(), learners.constant(), x, x, loss=losses.squared)
    >>> float(result.difference), float(result.p_value)
    (0.0, 1.0)
    """
    key = random_key(key)
    learners = [checked_learner(a, "a"), checked_learner(b, "b")]
    if (is_given := plan is not None) and any(option is not None for option in (groups, strata, repeats)):
        raise ValueError("With plan=, give groups, strata and repeats to the plan itself.")
    plan = plans.HoldOut(SPLIT_TEST, strata, groups) if plan is None else plan
    problem, schema = checked_problem(learners, x, y, loss, plan, weight, test_weight, (), on_failure)
    y = problem.sample.y
    weight = problem.test_weight
    problem = problem if is_given else with_splits(problem, repeats)
    in_time = plan._gap is not None and not plan._is_bootstrap
    if problem.count == 1 and not all(isinstance(measure, Loss) for measure in problem.measures):
        raise ValueError("One split gives one value of a score. Use more, or pass both predictions to assess(versus=).")
    with running(run, "compare", key=key, learners=tuple(learners), **problem.parts()) as run:
        # Not as one family: separate runs of one program give a learner exactly no difference from itself.
        each = [cross_validated(key, learner, problem, run) for learner in learners]
    warn_or_raise(each[0] + each[1], SPLIT_CHECKS)
    units = plan._unit_count(len(weight))
    results = []
    groups = (
        runs(plan.groups) if in_time and isinstance(plan, plans.Explicit) and plan.groups is not None else plan.groups
    )
    for measure, *sides in zip(problem.measures, *(captioned(loss, side, schema, y) for side in each), strict=True):
        most = (
            awaited(_class_degrees_of_freedom(measure, y, problem.test_weight, plan.groups))
            if measure._traits.weighs_classes
            else np.inf
        )
        rest = most, float(np.ptp(measure._traits.range)), *sides
        if isinstance(measure, Loss) and (in_time or problem.count == 1):
            results.append(_by_rows(in_time, weight, groups, *rest))
        elif isinstance(problem.plan, plans.KFold) and problem.plan.repeats >= _LEAST_PASSES:
            results.append(_by_passes(problem.plan.folds, units, *rest))
        elif isinstance(plan, plans.TimeSeries):  # No two stretches both train each other's models, so none covary.
            results.append(_by_any_splits(ALLOWANCE, jnp.zeros(()), *rest))
        elif is_given:
            allowance = ALLOWANCE if plan._is_bootstrap else _BLIND_ALLOWANCE
            results.append(_by_any_splits(allowance, _overlap(key, plan, weight, problem.count), *rest))
        else:
            results.append(_by_random_splits(units, *rest))
    return reported(loss, results, schema, y)
