"""Selection as a learner."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk import plans
from jaxrisk._diagnostics import HEALTHY
from jaxrisk._numerics.branching import when
from jaxrisk._pytree import Flag, Tree, pytree, replace, static
from jaxrisk.data._labels import Target
from jaxrisk.data._schema import Schema
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._model import described, nan_where
from jaxrisk.learners._protocol import Fit, Shared, Tags, exact_fit
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._problem import LossFunction, Problem
from jaxrisk.selection._assess import FIVE_FOLDS, Rule, assess_inside, checked_criterion, checked_rule, chosen_by
from jaxrisk.selection._candidates import Candidates, Family, States, check_alike, concrete_index


@pytree
class Choice:
    """The model of `tuned`."""

    chosen: jax.Array  # The winner's index among the candidates; -1 if none had a finite risk.
    _models: tuple[Tree, ...]  # One for each family: zeros for all but the winner's.
    _places: tuple[tuple[int, ...], ...] = static()
    _names: tuple[str, ...] | None = static(default=None)  # Of the candidates, once the user has the model.

    _holds_winner = True  # In a `Model`, its `.model` remembers the columns too.

    @property
    def model(self) -> Tree:
        """The winner's own model."""
        place = concrete_index(self.chosen, "model") if len(self._models) > 1 else 0
        return next(m for m, places in zip(self._models, self._places, strict=True) if max(place, 0) in places)

    @property
    def _verdict(self) -> str:
        if (place := int(self.chosen)) < 0:
            return "Tuned model: no candidate had a finite risk"
        return f"Tuned model: {self._names[place] if self._names else f'candidate {place}'} wins"

    def __repr__(self) -> str:
        return described(self, Schema()) or f"Choice(chosen={self.chosen!r})"


def _of_winner(
    candidates: Candidates, chosen: jax.Array, fn: Callable[[int, Family, jax.Array], Tree]
) -> tuple[tuple[jax.Array, ...], tuple[Tree, ...]]:
    """For each family: whether it holds the winner, and `fn(its place, family, winner's index)` if so, else zeros."""

    def of_family(place: int, family: Family) -> tuple[jax.Array, Tree]:
        wins, index = family.find(jnp.maximum(chosen, 0))
        if len(candidates.families) == 1:
            return wins, fn(place, family, index)
        compute = jax.jit(lambda: fn(place, family, index))  # One trace serves the shapes and the branch.
        return wins, when(wins, compute, jax.tree.map(jnp.zeros_like, compute.eval_shape()))

    wins, values = zip(*(of_family(*entry) for entry in enumerate(candidates.families)), strict=True)
    return wins, values


def _winning(wins: tuple[jax.Array, ...], values: list[Tree]) -> Tree:
    def pick(*leaves: jax.Array) -> jax.Array:
        leaf = leaves[0]
        for flag, other in zip(wins[1:], leaves[1:], strict=True):
            leaf = jnp.where(flag, other, leaf)
        return leaf

    check_alike(values)
    return jax.tree.map(pick, *values)


def refitted(key: jax.Array, candidates: Candidates, states: States, chosen: jax.Array, sample: Sample) -> Fit:
    """The fit of one candidate, whose index may be traced."""

    def fit_member(place: int, family: Family, index: jax.Array) -> Fit:
        state = states and family.pick(states[place], index)
        learner = family.member(index)
        # A whole batch takes this branch if one member does. The host fits only those that have weights.
        own = replace(sample, weight=sample.weight * family.find(chosen)[0]) if learner._target.hosted else sample
        return exact_fit(learner, state, key, own)

    wins, fits = _of_winner(candidates, chosen, fit_member)
    infos = [HEALTHY | fit.info for fit in fits]
    names = {name for fit in fits for name in fit.info if all(name in info for info in infos)}
    info = _winning(wins, [{name: jnp.asarray(info[name]) for name in names} for info in infos])
    model = Choice(chosen, tuple(fit.model for fit in fits), tuple(f.places for f in candidates.families))
    prediction = nan_where(chosen < 0, _winning(wins, [fit.prediction for fit in fits]))
    return Fit(model, prediction, info | {"chosen": chosen})


@pytree
class Tuned(BaseLearner):
    candidates: Candidates
    measure: Measure
    plan: plans.Plan
    rule: Rule = static()

    _tags = Tags(follows_lineage=True, shares_without_y=True)

    @property
    def _target(self) -> Target:
        return self.candidates.target

    @property
    def _members(self) -> list[BaseLearner]:
        return self.candidates.kinds

    def _shrinks(self, sample: Sample) -> Flag | None:
        """The winners of different families have no coefficients in common."""
        (family, *others) = self.candidates.families
        return (
            None
            if others or (first := self.candidates.kinds[0]._shrinks(sample)) is None
            else first | (len(family) > 1)
        )

    def _predict(self, model: Choice, x: Tree) -> Tree:
        wins, predictions = _of_winner(
            self.candidates, model.chosen, lambda place, family, i: family.member(i)._predict(model._models[place], x)
        )
        return nan_where(model.chosen < 0, _winning(wins, list(predictions)))

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared(self.candidates.shared_work(key, sample))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: States, key: jax.Array, sample: Sample) -> Fit:
        # The choice is constant almost everywhere, so derivatives come from the refit alone.
        problem = Problem.inside(sample, self.measure, self.plan)
        found = assess_inside(jax.random.fold_in(key, 1), *lax.stop_gradient((self.candidates, state, problem)))
        usable = jnp.isfinite(found.risk)
        chosen = jnp.where(usable.any(), chosen_by(self.rule, found, self.measure), -1)
        fitted = refitted(key, self.candidates, state, chosen, sample)
        return fitted._replace(info=fitted.info | {"failed_candidates": jnp.sum(~usable)})


def tuned(
    candidates: Mapping[Any, LearnerLike], *, loss: LossFunction, plan: plans.Plan = FIVE_FOLDS, rule: Rule = "best"
) -> BaseLearner:
    """A learner that selects a candidate on its training rows, and refits it on them.

    Resampling it is nested resampling: the risk is that of the whole procedure.

    Args:
        candidates: a dict of name to learner, such as `grid` makes.
        loss: a loss or a score, such as those in `jaxrisk.losses`.
        plan: splits the training rows again. It keeps copies of a row together, and takes the outer plan's groups if it
            has none. If the outer plan is in time order, the default is `TimeSeries(5)`.
        rule: "best" or "one_se", as for `select`.

    Returns:
        A learner whose model has `.chosen`, the winner's index, and `.model`. Each replicate's info has "chosen" and
        "failed_candidates", the number of those without a finite risk.

    References:
        Varma and Simon (2006), "Bias in error estimation when using cross-validation for model selection".

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> learner = tuned({"mean": learners.constant(), "nearest": learners.knn(1)}, loss=losses.squared)
    >>> int(learner.fit(jax.random.key(0), x, 2 * x).chosen)
    1
    """
    stacked, names = Candidates.of(candidates)
    learner = Tuned(stacked, checked_criterion(loss, stacked.target, plan), plan, checked_rule(rule, plan))
    return replace(learner, _names=tuple(map(str, names)))
