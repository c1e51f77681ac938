"""Steps fitted one after another, inside each replicate."""

from collections.abc import Iterator
from typing import cast

import jax

from jaxrisk._diagnostics import merged
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.data._labels import Target
from jaxrisk.learners._protocol import (
    Affine,
    BaseLearner,
    Fit,
    LinearStep,
    Sample,
    Unshared,
    checked_learner,
    likelihood,
    plain_fit,
    prepared,
)


def _onward(step: BaseLearner, fit: Fit, sample: Sample) -> Sample:
    """The next step's sample."""
    affine = None
    if step._effect == "linear":
        shift, scale = cast(LinearStep, step)._affine(fit.model)
        affine = Affine(sample.features, shift, scale) if sample.affine is None else sample.affine.then(shift, scale)
    return replace(sample, x=fit.prediction, affine=affine)


@pytree
class Pipeline(BaseLearner):
    """Shared work reaches as far as the steps' effects allow: through fixed steps, and then through linear ones."""

    steps: tuple[BaseLearner, ...]

    _follows_affine = True

    @property
    def _target(self) -> Target:
        return self.steps[-1]._target._replace(picks_columns=self.steps[0]._target.picks_columns)

    @property
    def _predicts_affinely(self) -> bool:  # type: ignore[override]
        return all(step._predicts_affinely for step in self.steps)

    def _keyed(self, key: jax.Array) -> Iterator[tuple[BaseLearner, jax.Array]]:
        yield from ((step, jax.random.fold_in(key, place)) for place, step in enumerate(self.steps[:-1]))
        yield self.steps[-1], key

    def _prepare(self, key: jax.Array, sample: Sample) -> tuple[list[Fit], list[Tree]] | None:
        """The fits of the leading fixed steps, and the states of as many later ones as can use one."""
        fixed: list[Fit] = []
        states: list[Tree] = []
        for place, (step, step_key) in enumerate(self._keyed(key)):
            last = place == len(self.steps) - 1
            if step._effect == "fixed" and sample.affine is None and not last:
                fixed.append(fit := plain_fit(step, step_key, sample))
            else:
                states.append(prepared(step, step_key, sample))
                if step._effect != "linear" or last:
                    break
                fit = step._train(states[-1], step_key, replace(sample, whole=True))
            sample = _onward(step, fit, sample)
        if states[-1] is None:  # A linear step's fast path is only worth its risk of a refit if what follows has one.
            states = [None] * len(states)
        states += [Unshared() if step._takes_unshared else None for step in self.steps[len(fixed) + len(states) :]]
        return (fixed, states) if fixed or any(state is not None for state in states) else None

    def _train(self, state: tuple[list[Fit], list[Tree]] | None, key: jax.Array, sample: Sample) -> Fit:
        fixed, states = state or ([], [])
        info: dict[str, jax.Array] = {}
        models, exact, own_states = [], True, dict(enumerate(states, len(fixed)))
        for place, (step, step_key) in enumerate(self._keyed(key)):
            if place < len(fixed):
                fit = fixed[place]
            elif own_states.get(place) is None and step._follows_affine:
                # The source tells how many digits the features had before they were centred.
                fit = step._train(None, step_key, replace(sample, whole=False))
            elif own_states.get(place) is None:
                fit = plain_fit(step, step_key, sample)
            else:
                fit = step._train(own_states[place], step_key, sample)
                exact &= fit.exact
            models.append(fit.model)
            info = merged(info, fit.info)
            sample = _onward(step, fit, sample)
        return Fit(tuple(models), sample.x, info, exact)

    def _predict(self, model: tuple[Tree, ...], x: Tree) -> Tree:
        for step, part in zip(self.steps, model, strict=True):
            x = step._predict(part, x)
        return x

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        if any(step._effect == "general" for step in self.steps[:-1]):
            raise ValueError("Only standardize may come before a learner whose parameters are to be counted.")
        x = Pipeline(self.steps[:-1])._predict(fit.model[:-1], sample.x)
        return likelihood(self.steps[-1], fit._replace(model=fit.model[-1]), replace(sample, x=x))


def pipeline(*steps: BaseLearner) -> BaseLearner:
    """Each step's prediction is the next step's `x`. The model is a tuple with one entry for each step.

    >>> from jaxrisk.learners import ridge, standardize
    >>> scaler, linear = pipeline(standardize(), ridge(0.0)).fit(jax.random.key(0), [[0], [4]], [0, 2])
    >>> scaler.scale.tolist(), round(float(linear.coef[0]), 4)
    ([2.0], 1.0)
    """
    flat: list[BaseLearner] = []
    for step in steps:
        flat += step.steps if isinstance(step, Pipeline) else [checked_learner(step, "Each step of a pipeline")]
    if not flat:
        raise ValueError("A pipeline needs at least one step.")
    return Pipeline(tuple(step._bind(flat[-1]._target) for step in flat))
