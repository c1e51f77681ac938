"""Selection as a learner."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk import plans
from jaxrisk._inputs.labels import Target
from jaxrisk._numerics.branching import when
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.losses._loss import Measure, sign
from jaxrisk.selection._assess import (
    HEALTHY,
    assess_all,
    checked_criterion,
    checked_rule,
    inner_problem,
    winner,
)
from jaxrisk.selection._candidates import Candidates, Family, check_alike, concrete_index


@pytree
class Choice:
    """The model of `tuned`."""

    chosen: jax.Array  # The winner's index among the candidates; -1 if none had a finite risk.
    _models: tuple[Tree, ...]  # One for each family: zeros for all but the winner's.
    _places: tuple[tuple[int, ...], ...] = static()

    @property
    def model(self) -> Tree:
        """The winner's own model."""
        place = concrete_index(self.chosen, "model") if len(self._models) > 1 else 0
        return next(m for m, places in zip(self._models, self._places, strict=True) if max(place, 0) in places)


def _of_winner(
    candidates: Candidates, chosen: jax.Array, fn: Callable[..., Tree], *extras: Any
) -> list[tuple[jax.Array, Tree]]:
    """For each family: whether it holds the winner, and `fn(winner, *extra)` if so, else zeros."""

    def of_family(family: Family, *extra: Tree) -> tuple[jax.Array, Tree]:
        wins, learner = family.find(jnp.maximum(chosen, 0))
        if len(candidates.families) == 1:
            return wins, fn(learner, *extra)
        compute = jax.jit(lambda: fn(learner, *extra))  # One trace serves the shapes and the branch.
        return wins, when(wins, compute, jax.tree.map(jnp.zeros_like, compute.eval_shape()))

    return list(map(of_family, candidates.families, *extras))


def _winning(wins: tuple[jax.Array, ...], values: list[Tree]) -> Tree:
    def pick(*leaves: jax.Array) -> jax.Array:
        leaf = leaves[0]
        for flag, other in zip(wins[1:], leaves[1:], strict=True):
            leaf = jnp.where(flag, other, leaf)
        return leaf

    check_alike(values)
    return jax.tree.map(pick, *values)


def unless(broken: jax.Array, prediction: Tree) -> Tree:
    """NaN in place of the predictions of a procedure that failed, so that it is counted."""
    return jax.tree.map(
        lambda p: jnp.where(broken, jnp.nan, p) if jnp.issubdtype(p.dtype, jnp.floating) else p, prediction
    )


def refitted(key: jax.Array, candidates: Candidates, chosen: jax.Array, sample: Sample) -> Fit:
    """The fit of one candidate, whose index may be traced."""
    wins, fits = zip(*_of_winner(candidates, chosen, lambda learner: learner._fit(key, sample)), strict=True)
    infos = [HEALTHY | fit.info for fit in fits]
    names = {name for fit in fits for name in fit.info if all(name in info for info in infos)}
    info = _winning(wins, [{name: jnp.asarray(info[name]) for name in names} for info in infos])
    model = Choice(chosen, tuple(fit.model for fit in fits), tuple(f.places for f in candidates.families))
    prediction = unless(chosen < 0, _winning(wins, [fit.prediction for fit in fits]))
    return Fit(model, prediction, info | {"chosen": chosen})


@pytree
class Tuned(BaseLearner):
    candidates: Candidates
    measure: Measure
    plan: plans.Plan
    rule: str = static()

    @property
    def _target(self) -> Target:
        return self.candidates.target

    def _predict(self, model: Choice, x: Tree) -> Tree:
        each = _of_winner(self.candidates, model.chosen, lambda learner, m: learner._predict(m, x), model._models)
        wins, predictions = zip(*each, strict=True)
        return unless(model.chosen < 0, _winning(wins, list(predictions)))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._train(None, key, sample)

    def _share(self, key: jax.Array, sample: Sample) -> Tree:
        candidates, sample = lax.stop_gradient((self.candidates, sample))
        return candidates.share(key, sample)

    def _train(self, shared: Tree, key: jax.Array, sample: Sample) -> Fit:
        # The choice is constant almost everywhere, so derivatives come from the refit alone.
        problem = inner_problem(self._target, sample, self.measure, self.plan)
        found = assess_all(jax.random.fold_in(key, 1), *lax.stop_gradient((self.candidates.sharing(shared), problem)))
        usable = jnp.isfinite(found.risk)
        chosen = jnp.where(usable.any(), winner(sign(self.measure) * found.risk, found.standard_error, self.rule), -1)
        fitted = refitted(key, self.candidates, chosen, sample)
        return fitted._replace(info=fitted.info | {"failed_candidates": jnp.sum(~usable)})


def tuned(
    candidates: Mapping[Any, BaseLearner], *, loss: Any, plan: plans.Plan = plans.KFold(5), rule: str = "best"
) -> BaseLearner:
    """A learner that selects a candidate on its training rows, and refits it on them.

    Resampling it is nested resampling: the risk is that of the whole procedure. `plan` keeps copies of a row
    together, and takes the outer plan's groups if it has none. The model has `.chosen`, the winner's index, and
    `.model`. Each replicate's info has "chosen" and "failed_candidates", those without a finite risk.

    >>> from jaxrisk import learners, losses
    >>> x = jnp.arange(20.0)
    >>> learner = tuned({"mean": learners.constant(), "nearest": learners.knn(1)}, loss=losses.squared)
    >>> int(learner.fit(jax.random.key(0), x, 2 * x).chosen)
    1
    """
    stacked = Candidates.of(candidates)[0]
    return Tuned(stacked, checked_criterion(loss, stacked.target, plan), plan, checked_rule(rule, plan))
