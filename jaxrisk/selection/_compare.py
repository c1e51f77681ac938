"""Two learners on the same splits: the corrected t test (Nadeau and Bengio 2003)."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._inputs.labels import Target
from jaxrisk._inputs.options import random_key, whole
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import deviation, ratio, weighted_mean
from jaxrisk._pytree import Tree, is_traced, pytree, replace
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._run import Run
from jaxrisk.estimators._cross_validation import CrossValidation, cross_validated
from jaxrisk.estimators._interval import Interval, t_interval, t_tail
from jaxrisk.estimators._problem import Problem, checked_problem, named
from jaxrisk.estimators._replicates import delivered, troubles
from jaxrisk.learners._base import BaseLearner, checked_learner
from jaxrisk.plans._random_split import tested_count
from jaxrisk.plans._units import Units
from jaxrisk.selection._assess import Anyone

_TEST = 0.1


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

    @property
    def failed(self) -> jax.Array:
        return self.a.failed + self.b.failed

    def interval(self, level: float = 0.95) -> Interval:
        """For the difference of the learners' average risks over samples of 0.9 `n` rows."""
        return t_interval(self.difference, self.standard_error, self._freedom, level)

    def _cautions(self) -> list[str]:
        few = jnp.isnan(self.p_value) and not self.failed
        return ["Too few test sets have a value for a comparison. Use strata=, or a loss for each row."] * bool(few)

    def _notes(self) -> list[str]:
        return [f"{name}: {note}" for name in "ab" for note in troubles(vars(self)[name])] + self._cautions()


@compiled
def _paired(problem: Problem, a: CrossValidation, b: CrossValidation) -> Comparison:
    gaps = a.replicates.test - b.replicates.test
    counts = jnp.isfinite(gaps)
    splits, units = counts.sum(), Units.of(len(problem.test_weight), None, problem.plan.groups, None).total
    tested = tested_count(_TEST, units)
    valid = jnp.where(jnp.isfinite(a.risk + b.risk), 1, jnp.nan)
    difference = weighted_mean(gaps, counts) * valid
    error = deviation(gaps, counts) * jnp.sqrt(1 / splits + tested / (units - tested)) * valid
    t = jax.lax.stop_gradient(ratio(difference, error, 0))
    p_value = jnp.where(error == 0, difference == 0, t_tail(t, splits - 1))
    return Comparison(difference, error, p_value, a, b, splits - 1)


def compare(
    key: jax.Array,
    a: BaseLearner,
    b: BaseLearner,
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    groups: Any = None,
    strata: Any = None,
    repeats: int = 25,
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Any:
    """Whether two learners differ in average risk, by the corrected t test, as a `Comparison`.

    Both train on the same `repeats` random splits, which test a tenth of the rows, or of the `groups`. The
    variance of the paired differences is widened for the overlap of the training sets. The other arguments are
    those of `cross_validate`.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> result = compare(jax.random.key(0), learners.constant(), learners.constant(), x, x, loss=losses.squared)
    >>> float(result.difference), float(result.p_value)
    (0.0, 1.0)
    """
    key, target = random_key(key), Target.common([checked_learner(a, "a")._target, checked_learner(b, "b")._target])
    plan = plans.MonteCarlo(whole(repeats, "repeats", 2), _TEST, strata, groups)
    problem = checked_problem(Anyone(target), x, y, loss, plan, weight, test_weight, (), on_failure)[0]
    # Not as one family: separate runs of one program give a learner exactly no difference from itself.
    each = [delivered(cross_validated(key, replace(problem, learner=learner), run), None) for learner in (a, b)]
    results = [_paired(problem, *pair) for pair in zip(*each, strict=True)]
    if not is_traced(results):
        for caution in dict.fromkeys(text for result in results for text in result._cautions()):
            warn(caution)
    return named(loss, results)
