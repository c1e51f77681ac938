"""Choosing among candidates by their resampled risks."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrisk import plans
from jaxrisk._diagnostics import CANDIDATE_CHECKS, troubles, warn_or_raise
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.compiling import compiled, under_trace
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, assign, is_traced, pytree, static, take
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.data._options import Kept, Key, OnFailure, random_key
from jaxrisk.data._schema import Schema
from jaxrisk.engine._run import Run, running
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._boundary import fit_sample, stored
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import with_schema
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._smoother import HasPath
from jaxrisk.losses._measure import Score
from jaxrisk.plans._plan import keys
from jaxrisk.resampling._job import within
from jaxrisk.resampling._problem import LossFunction, Problem, checked_problem
from jaxrisk.resampling._reporting import reported
from jaxrisk.resampling._scoring import Replicates
from jaxrisk.selection._assess import (
    Assessment,
    Rule,
    assess_each,
    assess_path,
    checked_criterion,
    checked_rule,
    chosen_by,
    has_path,
)
from jaxrisk.selection._candidates import Candidates, Names, by_name, concrete_index
from jaxrisk.selection._correction import corrected


@pytree
class Selection(Report):
    """The result of `select`.

    It keeps the data, and refits the winner when `model` is first read. Read `best`, `learner` and `model` outside
    `jit`.

    Attributes:
        best_index: the winner's position among the candidates.
        risk: the winner's risk, corrected for having picked it.
        replicates: of shape `(candidates, replicates)`.
    """

    best_index: jax.Array
    risk: jax.Array
    replicates: Replicates
    _risks: jax.Array
    _errors: jax.Array
    _failed: jax.Array
    _undefined: jax.Array
    _key: jax.Array
    _candidates: Candidates
    _sample: Sample
    _key_kind: Any = static()
    _names: Names = static()
    _schema: Schema = static()
    _caption: Caption = static(default=Caption())

    _title = "Selection"
    _checks = ("no_candidate", *CANDIDATE_CHECKS, "uncorrected")

    @property
    def risks(self) -> OrderedDict[Any, Any]:
        """Each candidate's own estimate, by name. The winner's flatters it: report `risk`."""
        return by_name(self._names, self._risks)

    @property
    def standard_errors(self) -> OrderedDict[Any, Any]:
        """By name: the `std/√K` of the one-standard-error rule. Folds are dependent, so it gives no interval."""
        return by_name(self._names, self._errors)

    @property
    def failed(self) -> jax.Array:
        """Replicates whose loss is not finite, over all candidates."""
        return self._failed.sum(axis=-1)

    @property
    def best(self) -> Any:
        """The winner's name."""
        return self._names[concrete_index(self.best_index, "name")]

    @cached_property
    def learner(self) -> BaseLearner:
        """The winner."""
        return self._candidates.member(concrete_index(self.best_index, "learner"))

    @cached_property
    @public
    def model(self) -> Tree:
        """The winner, fitted on all rows with the key that `select` got."""
        key = jax.random.wrap_key_data(self._key, impl=self._key_kind)
        model, info = fit_sample(key, checked_learner(self.learner), self._sample)
        warn_or_raise([info], troubles("winner"))
        return with_schema(model, self._schema)

    def _table(self) -> Columns:
        return {
            "candidate": list(map(str, self._names)),
            "risk": list(self.risks.values()),
            "standard_error": list(self.standard_errors.values()),
        }

    @property
    def _found(self) -> Assessment:
        return Assessment(
            self._risks, self._risks, self._errors, None, None, self.replicates, self._failed, self._undefined
        )

    def _notes(self) -> list[str]:
        verdict = f"{self.best} wins. Corrected for having picked it, the risk is {float(self.risk):.5g}."
        return [verdict, *super()._notes()]


@partial(compiled, static_argnums=0)
def _decided(rule: Rule, key: jax.Array, candidates: Candidates, problem: Problem, parts: list[Tree]) -> Tree:
    found = candidates.joined(parts)
    best = chosen_by(rule, found, problem.measures[0])
    risk = corrected(jax.random.fold_in(keys(key)[3], 1), problem, found, best, rule)
    risk *= jnp.where(jnp.isfinite(found.risk[best]), 1, jnp.nan)
    own = found.risk, found.standard_error, found.failed, found.undefined
    return best, risk, found.replicates, *own, jax.random.key_data(key)


_NO_PATH: Tree = False, None, None


@jit(static_argnums=0)
def _along_path(rule: Rule, key: jax.Array, candidates: Candidates, problem: Problem) -> Tree:
    """Whether it can be trusted, the winner's model, and the decision. As one program, it takes about a millisecond."""
    path = cast(HasPath, candidates.families[0].learners)._path(problem.sample)
    if path is None:
        return _NO_PATH
    decided = _decided(rule, key, candidates, problem, [assess_path(path, problem)])
    return path.exact, take(path.models, decided[0]), decided


@public
def select(
    key: Key,
    candidates: Mapping[Any, LearnerLike],
    x: Tree,
    y: Tree = None,
    *,
    loss: LossFunction,
    plan: plans.Plan = plans.KFold(10),
    rule: Rule = "best",
    weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    on_failure: OnFailure = "nan",
    run: Run = Run(),
) -> Selection:
    """Pick a candidate by its resampled risk, and estimate the risk of that pick.

    Args:
        key: a JAX key, or an integer seed.
        candidates: a dict of name to learner, such as `grid` makes. Those that differ only in penalties, rates and
            other floats train as one batch.
        x: the features: an array, a frame or a tree of them, with `n` rows.
        y: the targets or class labels, one for each row. Without any, your learner and loss get `x` in their place.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        plan: the splits, which all candidates share.
        rule: "best" takes the best risk, and the first of equals. "one_se" takes the simplest candidate within one
            standard error of the best: the first, unless the training risks show that the list starts with the most
            flexible.
        weight: `(n,)` weights of the rows in training.
        test_weight: those of the rows' losses; by default `weight`.
        on_failure: a replicate whose loss is not finite makes the result "nan", or is left out ("drop").
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        A `Selection`, with the `.best` name, its `.model` and its corrected `.risk`. Each of `.risks` is what
        `cross_validate` gives with this key, or under a bootstrap plan `bootstrap_risk`.

    References:
        Tsamardinos, Greasidou and Borboudakis (2018), "Bootstrapping the out-of-sample predictions for efficient and
        accurate cross-validation".

    >>> from jaxrisk import grid, learners, losses
    >>> x = np.arange(20.0)
    >>> select(jax.random.key(0), grid(learners.ridge, alpha=[1e3, 0.1]), x, 2 * x, loss=losses.squared).best
    'alpha=0.1'
    """
    key = random_key(key)
    stacked, names = Candidates.of(candidates)
    measure = checked_criterion(loss, stacked.target, plan)
    rule = checked_rule(rule, plan)
    keep: list[Kept] = ["predictions"] if isinstance(measure, Score) else []
    problem, schema = checked_problem(
        stacked.kinds, x, y, measure, plan, weight, test_weight, keep, on_failure, shows_scores=False
    )
    with running(run, "select", key=key, candidates=stacked, **problem.parts()) as run:
        quick = has_path(stacked, problem) and run.checkpoint is None and not under_trace((key, stacked, problem))
        exact, model, decision = _along_path(rule, key, stacked, problem) if quick else _NO_PATH
        if not exact:
            model = None
            decision = _decided(rule, key, stacked, problem, assess_each(key, stacked, problem, run))
    sample = within(stored(problem.sample), plan)
    result = Selection(*decision, stacked, sample, jax.random.key_impl(key), names, schema)  # type: ignore[call-arg]
    result = reported(loss, [result], schema, problem.sample.y)
    if not is_traced(decision):
        assign(result, learner=checked_learner(candidates[result.best]))
    if model is not None:
        assign(result, model=with_schema(model, schema))
    return result
