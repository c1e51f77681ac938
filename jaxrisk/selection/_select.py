"""Choosing among candidates by their resampled risks."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk import losses, plans
from jaxrisk._inputs.labels import Labels
from jaxrisk._inputs.options import random_key
from jaxrisk._numerics.compiling import compiled
from jaxrisk._pytree import Tree, assign, is_traced, pytree, replace, static
from jaxrisk._report import Report
from jaxrisk._warnings import warn
from jaxrisk.engine._run import Run
from jaxrisk.estimators._problem import Problem
from jaxrisk.estimators._replicates import Replicates
from jaxrisk.learners._base import BaseLearner, Sample, fit_sample
from jaxrisk.learners._model import with_labels
from jaxrisk.losses._loss import Score, is_one_of, sign
from jaxrisk.plans._plan import keys
from jaxrisk.selection._assess import (
    assess,
    checked_criterion,
    checked_rule,
    common_problem,
    troubles,
    winner,
)
from jaxrisk.selection._candidates import Candidates, Names, by_name, concrete_index
from jaxrisk.selection._correction import corrected


@pytree
class Selection(Report):
    """The result of `select`. It keeps the data, and refits the winner when `model` is first read."""

    best_index: jax.Array
    risk: jax.Array  # Corrected for having picked the winner.
    replicates: Replicates  # Of shape (candidates, replicates).
    _risks: jax.Array
    _errors: jax.Array
    _failed: jax.Array
    _undefined: jax.Array
    _key: jax.Array
    _candidates: Candidates
    _sample: Sample
    _key_kind: Any = static()
    _names: Names = static()
    _labels: Labels | None = static()

    _title = "Selection"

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
        return self._candidates.member(concrete_index(self.best_index, "learner"))

    @cached_property
    def model(self) -> Tree:
        """The winner, fitted on all rows with the key that `select` got."""
        key = jax.random.wrap_key_data(self._key, impl=self._key_kind)
        model, info = fit_sample(key, self.learner, self._sample)
        if not is_traced(info) and (not info.get("converged", True) or info.get("diverged", False)):
            warn("The winner's fit on all rows did not converge.")
        return with_labels(model, self._labels)

    def _table(self) -> dict[str, list[Any]]:
        return {
            "candidate": list(map(str, self._names)),
            "risk": list(self.risks.values()),
            "standard_error": list(self.standard_errors.values()),
        }

    def _troubles(self) -> list[str]:
        notes = troubles(self._names, self._risks, self.replicates, self._failed, self._undefined)
        if np.isnan(np.asarray(self.risk)):
            notes.append("Too few rows or groups were tested to correct for the selection. Use plans.KFold.")
        return notes

    def _notes(self) -> list[str]:
        verdict = f"{self.best} wins. Corrected for having picked it, the risk is {float(self.risk):.5g}."
        return [verdict, *self._troubles()]


@partial(compiled, static_argnums=4)
def _decided(key: jax.Array, candidates: Candidates, problem: Problem, parts: Tree, rule: str, run: Run) -> Tree:
    found = candidates.joined(parts or candidates.each(assess, (key, problem), run))
    best = winner(sign(problem.measures[0]) * found.risk, found.standard_error, rule)
    risk = corrected(jax.random.fold_in(keys(key)[3], 1), problem, found, best, rule)
    risk *= jnp.where(jnp.isfinite(found.risk[best]), 1, jnp.nan)
    own = found.risk, found.standard_error, found.failed, found.undefined
    return best, risk, found.replicates, *own, jax.random.key_data(key)


def _in_closed_form(candidates: Candidates, problem: Problem, run: Run) -> bool:
    """Whether each candidate takes a single fit. Then one program is quicker than a loop that can be watched."""
    smoothers = all(type(f.learners)._leave_one_out is not BaseLearner._leave_one_out for f in candidates.families)
    single_rows = isinstance(problem.plan, plans.LeaveOneOut) and problem.plan.groups is None
    unwatched = isinstance(run, Run) and not run.progress
    return smoothers and single_rows and unwatched and is_one_of(problem.measures[0], losses.squared)


def check_any_finite(risks: jax.Array, notes: list[str]) -> None:
    if not np.isfinite(np.asarray(risks)).any():
        raise ValueError(f"No candidate can be chosen. {' '.join(notes)}")


def select(
    key: jax.Array,
    candidates: Mapping[Any, BaseLearner],
    x: Tree,
    y: Tree,
    *,
    loss: Any,
    plan: plans.Plan = plans.KFold(10),
    rule: str = "best",
    weight: Any = None,
    test_weight: Any = None,
    on_failure: str = "nan",
    run: Run = Run(),
) -> Selection:
    """Pick a candidate by its resampled risk, and estimate the risk of that pick, as a `Selection`.

    Each of `.risks` is what `cross_validate` gives with this key, or under a bootstrap plan `bootstrap_risk`.

    Args:
        candidates: a dict of name to learner; see `grid`. Those that differ only in leaves train as one batch.
        rule: "best" takes the best risk, and the first of equals. "one_se" takes the first candidate within
            one standard error of the best, so list them simplest first.

    The other arguments are those of `cross_validate`, but for a dict of losses.

    >>> from jaxrisk import grid, learners, losses
    >>> x = np.arange(20.0)
    >>> select(jax.random.key(0), grid(learners.ridge, alpha=[1e3, 0.1]), x, 2 * x, loss=losses.squared).best
    'alpha=0.1'
    """
    key, (stacked, names) = random_key(key), Candidates.of(candidates)
    measure = checked_criterion(loss, stacked.target, plan)
    rule, keep = checked_rule(rule, plan), ["predictions"] * isinstance(measure, Score)
    problem, labels = common_problem(stacked.target, x, y, measure, plan, weight, test_weight, keep, on_failure)
    parts = None if _in_closed_form(stacked, problem, run) else stacked.each(assess, (key, problem), run)
    decided = _decided(key, stacked, problem, parts, rule, run)
    # The caller may write to a NumPy array before the winner is refitted.
    sample = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, problem.sample)
    sample = replace(sample, groups=plan.groups)
    result = Selection(*decided, stacked, sample, jax.random.key_impl(key), names, labels)  # type: ignore[call-arg]
    if not is_traced(decided):
        notes = result._troubles()
        check_any_finite(result._risks, notes[:-1])
        for note in notes:
            warn(note)
        assign(result, learner=candidates[result.best])
    return result
