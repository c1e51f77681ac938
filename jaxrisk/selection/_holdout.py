"""Train, choose and assess on three separate parts."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import CANDIDATE_CHECKS, flags, troubles, warn_or_raise
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import Key, random_key, real_numbers
from jaxrisk.data._schema import Schema
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators._evaluate import Evaluation, evaluated
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._model import with_schema
from jaxrisk.losses._measure import sign
from jaxrisk.plans._plan import Splitter, keys
from jaxrisk.plans._random_split import tested_count
from jaxrisk.plans._units import Units
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.selection._assess import Assessment, assess_each, checked_criterion, winner
from jaxrisk.selection._candidates import Candidates, Names, by_name, concrete_index
from jaxrisk.selection._tuned import Choice, refitted


@pytree
class Holdout(Report):
    """The result of `holdout`.

    Attributes:
        best_index: the winner's position among the candidates.
        parts: for each row: 0 if it trains, 1 if it chooses and 2 if it assesses.
    """

    best_index: jax.Array
    parts: jax.Array
    _evaluation: Evaluation
    _found: Assessment
    _choice: Choice
    _flags: dict[str, jax.Array]
    _candidates: Candidates
    _names: Names = static()
    _schema: Schema = static()
    _caption: Caption = static(default=Caption())

    _flagged = "The winner's refit"
    _title = "Train, choose, assess"
    _checks = ("no_candidate", *CANDIDATE_CHECKS, *troubles("result"))

    @property
    def risk(self) -> jax.Array:
        """The risk of `model`, on the third part."""
        return self._evaluation.risk

    @property
    def standard_error(self) -> jax.Array:
        """That of `risk`."""
        return self._evaluation.standard_error

    def interval(self, level: float = 0.95) -> Interval:
        """The interval for the risk of `model`, as `evaluate` gives it.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        return self._evaluation.interval(level)

    @property
    def risks(self) -> OrderedDict[Any, Any]:
        """By name: each candidate's risk on the second part."""
        return by_name(self._names, self._found.risk)

    @property
    def best(self) -> Any:
        """The winner's name."""
        return self._names[concrete_index(self.best_index, "name")]

    @property
    def learner(self) -> BaseLearner:
        """The winner."""
        return self._candidates.member(concrete_index(self.best_index, "learner"))

    @property
    def model(self) -> Tree:
        """The winner, fitted on the first two parts."""
        return with_schema(self._choice.model, self._schema)

    def _table(self) -> Columns:
        return {"candidate": list(map(str, self._names)), "risk": list(self.risks.values())}

    def _notes(self) -> list[str]:
        verdict = f"{self.best} wins on the second part. On the third, its risk is {float(self.risk):.5g}."
        return [verdict, *super()._notes(), *self._evaluation._notes()]


@pytree
class _FirstTwo(plans.Plan):
    """Trains on part 0 and tests on part 1."""

    parts: jax.Array
    groups: Ids

    def _count(self, n: int) -> int:
        return 1

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.parts == 0, self.parts == 1


@partial(compiled, static_argnums=(2, 3, 4))
def _choosing(
    key: jax.Array, problem: Problem, second: float, sizes: tuple[int, ...] | None, both: tuple[int, ...] | None
) -> Problem:
    """The problem of choosing, in which the third part has no weight."""
    plan = problem.plan
    n = len(problem.test_weight)
    third_key, *_, second_key = keys(key)
    third = Splitter.of(plan, third_key, n)(jnp.int32(0)).test > 0
    chooses = Splitter.of(replace(plan, test=second), second_key, n, ~third)(jnp.int32(0)).test > 0
    parts = (2 * third + chooses).astype(jnp.int32)
    sample = replace(problem.sample, weight=problem.sample.weight * ~third).told(groups=plan.groups, sizes=both)
    return replace(problem, sample=sample, plan=_FirstTwo(parts, plan.groups), sizes=sizes)


@compiled
def _chosen(key: jax.Array, candidates: Candidates, problem: Problem, parts: list[Tree]) -> tuple[Any, ...]:
    found = candidates.joined(parts)
    best = winner(sign(problem.measures[0]) * found.risk, found.standard_error, "best")
    fit = refitted(key, candidates, None, jnp.where(jnp.isfinite(found.risk[best]), best, -1), problem.sample)
    third = problem.test_weight * (cast(_FirstTwo, problem.plan).parts == 2)
    return best, found._replace(per_row=None), fit, third


def _shares(fractions: Any) -> tuple[float, float]:
    """The third part's share of all, and the second's share of the rest."""
    shares = np.zeros(0) if is_traced(fractions) else real_numbers(fractions, "fractions")
    if shares.shape != (3,) or not (shares > 0).all() or not abs(shares.sum() - 1) < 1e-6:
        raise ValueError(f"fractions must be three positive numbers that sum to 1, but it is {fractions!r}.")
    return float(shares[2]), float(shares[1] / shares[:2].sum())


@public
def holdout(
    key: Key,
    candidates: Mapping[Any, LearnerLike],
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    fractions: Sequence[float] = (1 / 3, 1 / 3, 1 / 3),
    groups: Ids = None,
    strata: Ids = None,
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Holdout:
    """Train on one random part, choose on a second, refit the winner on both, and assess it on a third.

    Args:
        key: a JAX key, or an integer seed.
        candidates: a dict of name to learner, such as `grid` makes.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        fractions: the shares of the three parts; with groups, shares of the groups.
        groups: `(n,)` ids of rows that belong together, which no split parts.
        strata: `(n,)` classes or a quantity, of which each part of a split gets its share.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Holdout`, with the `.best` name and its `.model`, and the `.risk` and `.interval(level)` of that model.

    References:
        Hastie, Tibshirani and Friedman (2009), "The Elements of Statistical Learning", chapter 7.

    >>> from jaxrisk import grid, learners, losses
    >>> x = np.arange(20.0)
    >>> result = holdout(jax.random.key(0), grid(learners.ridge, alpha=[1e3, 0.1]), x, 2 * x, loss=losses.squared)
    >>> result.best, np.bincount(result.parts).tolist()
    ('alpha=0.1', [6, 7, 7])
    """
    key = random_key(key)
    stacked, names = Candidates.of(candidates)
    third, second = _shares(fractions)
    plan = plans.HoldOut(third, strata, groups)
    measure = checked_criterion(loss, stacked.target, plan)
    problem, schema = checked_problem(stacked.kinds, x, y, measure, plan, weight, test_weight)
    n = len(problem.test_weight)
    both = problem.sizes
    sizes = None
    if not is_traced(plan.groups):
        units = plan._unit_count(n)
        rest = units - tested_count(third, units)
        if (first := rest - tested_count(second, rest)) < 1:
            raise plan._too_few(units, f"something left to train on after fractions={fractions}")
        sizes = (first * n // units,) if both is not None and both == (rest * n / units,) else None
    with running(run, "holdout", key=key, candidates=stacked, fractions=(second, third), **problem.parts()) as run:
        problem = _choosing(key, problem, second, sizes, both)
        each = assess_each(key, stacked, problem, run)
        best, found, fit, assessed = _chosen(key, stacked, problem, each)
        choice = with_schema(fit.model, Schema())
        evaluation = evaluated(problem.measures[0], fit.prediction, problem.sample.y, assessed, plan.groups, run)
    parts = cast(_FirstTwo, problem.plan).parts
    result = Holdout(best, parts, evaluation, found, choice, flags(fit.info), stacked, names, schema)
    result = reported(loss, [result], schema, problem.sample.y)
    warn_or_raise([evaluation], evaluation._checks)
    return result
