"""Two learners on the same splits: the corrected t test (Nadeau and Bengio 2003)."""

from typing import Any, Unpack, overload

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import REPLICATE_CHECKS, announce
from jaxrisk._numerics.host import namespace, on_host, stop_gradient
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Count, Tree, pytree
from jaxrisk._report import Report
from jaxrisk.data._labels import Ids, Target
from jaxrisk.data._options import random_key, whole_number
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validated
from jaxrisk.learners._protocol import BaseLearner, checked_learner
from jaxrisk.resampling._intervals import SPLIT_TEST, Interval, corrected_t, t_interval, t_tail
from jaxrisk.resampling._problem import Losses, LossFunction, Options, checked_problem, reported


@pytree
class Comparison(Report):
    """The result of `compare`."""

    difference: jax.Array  # a − b: the mean over splits.
    standard_error: jax.Array
    p_value: jax.Array  # Two-sided.
    a: CrossValidation
    b: CrossValidation
    _freedom: jax.Array

    _title = "Comparison (a − b)"
    _shown = ("difference", "standard_error", "p_value")
    _checks = ("few_pairs",)

    @property
    def failed(self) -> jax.Array:
        return self.a.failed + self.b.failed

    def interval(self, level: float = 0.95) -> Interval:
        """For the difference of the learners' average risks over samples of 0.9 `n` rows."""
        return t_interval(self.difference, self.standard_error, self._freedom, level)

    def _notes(self) -> list[str]:
        sides = {"a": self.a, "b": self.b}
        return [f"{name}: {note}" for name, side in sides.items() for note in side._notes()] + super()._notes()


@on_host
def _paired(units: Count, a: CrossValidation, b: CrossValidation) -> Comparison:
    xp, gaps = namespace(a.risk, b.risk), a.replicates.test - b.replicates.test
    difference, error, freedom = corrected_t(gaps, xp.isfinite(gaps), units)
    valid = xp.where(xp.isfinite(a.risk + b.risk), 1, np.nan)
    difference, error = difference * valid, error * valid
    p_value = xp.where(error == 0, difference == 0, t_tail(stop_gradient(ratio(difference, error, 0)), freedom))
    return Comparison(difference, error, p_value, a, b, freedom)


class _Options(Options, total=False):
    groups: Ids
    strata: Ids
    repeats: int


@overload
def compare(
    key: jax.Array, a: BaseLearner, b: BaseLearner, x: Tree, y: Tree, *, loss: LossFunction, **options: Unpack[_Options]
) -> Comparison: ...
@overload
def compare(
    key: jax.Array, a: BaseLearner, b: BaseLearner, x: Tree, y: Tree, *, loss: Losses, **options: Unpack[_Options]
) -> dict[Any, Comparison]: ...
def compare(
    key: jax.Array,
    a: BaseLearner,
    b: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: LossFunction | Losses,
    groups: Ids = None,
    strata: Ids = None,
    repeats: int = 25,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Comparison | dict[Any, Comparison]:
    """Whether two learners differ in average risk, by the corrected t test, as a `Comparison`.

    Both train on the same `repeats` random splits, which test a tenth of the rows, or of the `groups`. The
    variance of the paired differences is widened for the overlap of the training sets. The other arguments are
    those of `cross_validate`.

    >>> from jaxrisk import learners, losses
    >>> x = np.arange(20.0)
    >>> result = compare(jax.random.key(0), learners.constant(), learners.constant(), x, x, loss=losses.squared)
    >>> float(result.difference), float(result.p_value)
    (0.0, 1.0)
    """
    key, target = random_key(key), Target.common([checked_learner(a, "a")._target, checked_learner(b, "b")._target])
    plan = plans.MonteCarlo(whole_number(repeats, "repeats", 2), SPLIT_TEST, strata, groups)
    problem = checked_problem(target, x, y, loss, plan, weight, test_weight, (), on_failure)[0]
    with running(run, "compare", key=key, learners=(a, b), **problem.parts()) as run:
        # Not as one family: separate runs of one program give a learner exactly no difference from itself.
        each = [cross_validated(key, learner, problem, run) for learner in (a, b)]
    announce(each[0] + each[1], REPLICATE_CHECKS)
    units = plan._unit_count(len(problem.test_weight))
    return reported(loss, [_paired(units, *pair) for pair in zip(*each, strict=True)])
