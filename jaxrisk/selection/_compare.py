"""Two learners on the same splits: the corrected t test (Nadeau and Bengio 2003)."""

from functools import partial
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import SPLIT_CHECKS, announce
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.host import namespace, on_host, stop_gradient
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Count, Number, Tree, pytree, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import random_key
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validated
from jaxrisk.learners._boundary import checked_learner
from jaxrisk.learners._protocol import LearnerLike
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Interval, t_interval, t_tail
from jaxrisk.resampling._overlap import SPLIT_TEST, corrected_t, with_splits
from jaxrisk.resampling._problem import Losses, LossFunction, Options, checked_problem
from jaxrisk.resampling._reporting import captioned, reported


@pytree
class Comparison(Report):
    """The result of `compare`."""

    difference: jax.Array  # a − b: the mean over splits.
    standard_error: jax.Array
    p_value: jax.Array  # Two-sided.
    a: CrossValidation
    b: CrossValidation
    _freedom: jax.Array
    monte_carlo_error: jax.Array | None = None  # The deviation of `difference` over keys.
    _span: jax.Array | float = np.inf  # Of the loss's range.
    _caption: Caption = static(default=Caption())

    _title = "Comparison (a − b)"
    _shown = ("difference", "standard_error", "p_value", "monte_carlo_error")
    _checks = ("few_pairs",)

    @property
    def failed(self) -> jax.Array:
        return self.a.failed + self.b.failed

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """For the difference of the learners' average risks over samples of 0.9 `n` rows."""
        limits = t_interval(self.difference, self.standard_error, self._freedom, level)
        return Interval(*(jnp.clip(limit, -self._span, self._span) for limit in limits))

    def _notes(self) -> list[str]:
        sides = {"a": self.a, "b": self.b}
        return [f"{name}: {note}" for name, side in sides.items() for note in side._notes()] + super()._notes()


@compiled
def _class_freedom(score: Measure, y: Tree, weight: jax.Array, groups: Ids) -> jax.Array:
    return _shapes.of_score(score, y, weight, groups)[1]


@partial(on_host, static_argnums=0)
def _paired(
    in_passes: bool, units: Count, most: Number, span: Number, a: CrossValidation, b: CrossValidation
) -> Comparison:
    """`most` caps the degrees of freedom."""
    xp, gaps = namespace(a.risk, b.risk), (a.replicates.test - b.replicates.test).T
    found, valid = (
        corrected_t(gaps, xp.isfinite(gaps), xp.maximum(a.undefined, b.undefined), units, in_passes),
        xp.where(xp.isfinite(a.risk + b.risk), 1, np.nan),
    )
    (difference, error, noise), freedom = (value * valid for value in found[:3]), xp.minimum(found.freedom, most)
    p_value = t_tail(stop_gradient(ratio(difference, error, 0)), freedom)
    return Comparison(
        difference, error, xp.where(error == 0, xp.where(difference == 0, 1, 0.0), p_value), a, b, freedom, noise, span
    )


class _Options(Options, total=False):
    groups: Ids
    strata: Ids
    repeats: int | None


@overload
def compare(
    key: jax.Array, a: LearnerLike, b: LearnerLike, x: Tree, y: Tree, *, loss: LossFunction, **options: Unpack[_Options]
) -> Comparison: ...
@overload
def compare(
    key: jax.Array, a: LearnerLike, b: LearnerLike, x: Tree, y: Tree, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, Comparison]: ...
@public
def compare(
    key: jax.Array,
    a: LearnerLike,
    b: LearnerLike,
    x: Tree,
    y: Tree,
    *,
    loss: LossFunction | Losses,
    groups: Ids = None,
    strata: Ids = None,
    repeats: int | None = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Comparison | dict[Any, Comparison]:
    """Whether two learners differ in average risk, by the corrected t test, as a `Comparison`.

    Both train on the same splits, which test a tenth of the rows, or of the `groups`: 20 passes of ten folds, or in
    their place `repeats` random splits, which vary more with the key. The variance of the paired differences is
    widened for the overlap of the training sets. The other arguments are those of `cross_validate`.

    >>> from jaxrisk import learners, losses
    >>> x = np.arange(20.0)
    >>> result = compare(jax.random.key(0), learners.constant(), learners.constant(), x, x, loss=losses.squared)
    >>> float(result.difference), float(result.p_value)
    (0.0, 1.0)
    """
    key, learners = random_key(key), [checked_learner(a, "a"), checked_learner(b, "b")]
    plan = plans.HoldOut(SPLIT_TEST, strata, groups)
    problem, schema = checked_problem(learners, x, y, loss, plan, weight, test_weight, (), on_failure)
    problem, y = with_splits(problem, repeats), problem.sample.y
    with running(run, "compare", key=key, learners=tuple(learners), **problem.parts()) as run:
        # Not as one family: separate runs of one program give a learner exactly no difference from itself.
        each = [cross_validated(key, learner, problem, run) for learner in learners]
    announce(each[0] + each[1], SPLIT_CHECKS)
    units, results = plan._unit_count(len(problem.test_weight)), []
    for measure, *sides in zip(problem.measures, *(captioned(loss, side, schema, y) for side in each), strict=True):
        most = (
            _class_freedom(measure, y, problem.test_weight, plan.groups) if measure._traits.weighs_classes else np.inf
        )
        results.append(_paired(repeats is None, units, most, float(np.ptp(measure._traits.range)), *sides))
    return reported(loss, results, schema, y)
