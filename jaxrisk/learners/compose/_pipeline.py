"""Steps fitted one after another, inside each replicate."""

from collections.abc import Hashable, Iterator
from functools import reduce
from operator import and_
from typing import Any, NamedTuple, cast

import jax

from jaxrisk._diagnostics import merged
from jaxrisk._pytree import Flag, Tree, pytree, replace
from jaxrisk.data._columns import Columns
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._protocol import (
    Fit,
    Fitter,
    LinearStep,
    Shared,
    Stepper,
    Tags,
    likelihood,
    one_step,
    plain_fit,
    replicate_fit,
    shared_work,
    unshared,
)
from jaxrisk.learners._sample import Sample


def _onward(step: BaseLearner, state: Tree, fit: Fit, sample: Sample) -> Sample:
    """The next step's sample."""
    lineage = cast(LinearStep, step)._lineage(state, fit, sample) if step._effect(sample) == "linear" else None
    columns = step._passes_on(sample.described) if sample.facts.columns or step._target.reads_columns else None
    return replace(sample, x=fit.prediction, lineage=lineage).knowing(columns=columns)


def _joined(fits: list[Fit]) -> Fit:
    flags = [fit.exact for fit in fits if fit.exact is not None]
    info = reduce(merged, (fit.info for fit in fits))
    return Fit(tuple(fit.model for fit in fits), fits[-1].prediction, info, reduce(and_, flags) if flags else None)


class _AfterSteps(NamedTuple):
    models: tuple[Tree, ...]
    stepper: Stepper

    def without(self, row: jax.Array) -> tuple[Tree, jax.Array]:
        model, exact = self.stepper.without(row)
        return (*self.models, model), exact


@pytree
class Pipeline(BaseLearner):
    """Shared work reaches as far as the steps' effects allow: through fixed steps, and then through linear ones."""

    steps: tuple[BaseLearner, ...]

    @property
    def _target(self) -> Target:
        targets = [step._target for step in self.steps]
        of_first: Any = {name: getattr(targets[0], name) for name in ("picks_columns", "reads_rows", "reads_arrays")}
        of_any = {name: any(getattr(target, name) for target in targets) for name in ("reads_columns", "hosted")}
        return targets[-1]._replace(**of_first | of_any)

    @property
    def _tags(self) -> Tags:  # type: ignore[override]
        return Tags(
            follows_lineage=True,
            shares_without_y=True,
            predicts_affinely=all(step._tags.predicts_affinely for step in self.steps),
            # The last learner may leave NumPy for a program of its own.
            runs_in_numpy=all(step._tags.runs_in_numpy for step in self.steps[:-1] or self.steps),
        )

    @property
    def _names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.steps[-1]._names

    @property
    def _last(self) -> Fitter:
        return self.steps[-1]

    @property
    def _spared(self) -> tuple[Hashable, ...]:
        return self.steps[-1]._spared

    def _shrinks(self, sample: Sample) -> Flag | None:
        return self.steps[-1]._shrinks(sample)

    def _keyed(self, key: jax.Array) -> Iterator[tuple[BaseLearner, jax.Array]]:
        for place, step in enumerate(self.steps[:-1]):
            yield step, key if step._tags.runs_in_numpy else jax.random.fold_in(key, place)
        yield self.steps[-1], key

    def _passes_on(self, columns: Columns) -> Columns | None:
        passed = columns if self._target.reads_columns else super()._passes_on(columns)
        for step in self.steps:
            passed = passed and step._passes_on(passed)
        return passed

    def _start(self, sample: Sample) -> Sample:
        """What other candidates have had described must not change what these steps do."""
        return sample if self._target.reads_columns else sample.knowing(columns=None)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        """The states of as many steps as can use one."""
        states: list[Tree] = []
        fits: list[Fit] = []
        sample = self._start(sample)
        for step, step_key in self._keyed(key):
            state, fit = shared_work(step, step_key, sample)
            states.append(state)
            if len(states) == len(self.steps):
                fits += [fit] if fit else []
                break
            if (effect := step._effect(sample)) == "general":
                break
            fits.append(fit or plain_fit(step, step_key, sample))
            sample = _onward(step, state, fits[-1], sample)
            if effect == "linear" and sample.lineage is None:
                break
        if states[-1] is None:  # A step's shared work is only worth its risk of a refit if what follows has some.
            risky = [place for place, step in enumerate(self.steps[: len(states)]) if not step._tags.is_always_exact]
            first = min(risky, default=len(states))
            states[first:] = [None] * (len(states) - first)
        states += map(unshared, self.steps[len(states) :])
        all_rows = _joined(fits) if len(fits) == len(self.steps) else None
        return Shared(states if any(state is not None for state in states) else None, all_rows)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate([None] * len(self.steps), key, sample)

    def _fit_replicate(self, state: list[Tree], key: jax.Array, sample: Sample) -> Fit:
        fits = []
        sample = self._start(sample)
        for (step, step_key), own in zip(self._keyed(key), state, strict=True):
            fits.append(replicate_fit(step, own, step_key, sample))
            if len(fits) < len(self.steps):
                sample = _onward(step, own, fits[-1], sample)
        return _joined(fits)

    def _predict(self, model: tuple[Tree, ...], x: Tree) -> Tree:
        for step, part in zip(self.steps, model, strict=True):
            x = step._predict(part, x)
        return x

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper] | None:
        """The steps stay as they are on all rows."""
        if any(step._tags.learns_from_y for step in self.steps[:-1]):
            raise ValueError(
                "LeaveOneOut(approximate=True) fits the steps once, so one that looks at y, as select_features does, "
                "would leak. Use the exact LeaveOneOut(), or plans.KFold."
            )
        *steps, (last, last_key) = self._keyed(key)
        fits = []
        sample = self._start(sample)
        for step, step_key in steps:
            fits.append(plain_fit(step, step_key, sample))
            sample = _onward(step, None, fits[-1], sample)
        sample = sample.knowing(is_standardized=any(step._tags.standardizes for step, _ in steps))
        if (found := one_step(last, last_key, sample)) is None:
            return None
        return _joined([*fits, found[0]]), _AfterSteps(tuple(fit.model for fit in fits), found[1])

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        if any(step._tags.learns_from_y for step in self.steps[:-1]):
            raise ValueError(
                "A step that looks at y, as select_features does, spends parameters that cannot be counted. "
                "Compare such pipelines with select."
            )
        columns = reduce(
            lambda given, step: given and step._passes_on(given), self.steps[:-1], self._start(sample).facts.columns
        )
        x = Pipeline(self.steps[:-1])._predict(fit.model[:-1], sample.x)
        return likelihood(
            self.steps[-1], fit._replace(model=fit.model[-1]), replace(sample, x=x).knowing(columns=columns)
        )


def _is_host(node: object) -> bool:
    return hasattr(node, "_after_steps")


def _after_steps(step: BaseLearner) -> BaseLearner:
    """With every host estimator in it set to take the matrix of the steps before."""
    marked = jax.tree.map(lambda node: node._after_steps() if _is_host(node) else node, step, is_leaf=_is_host)
    return replace(marked, _names=step._names) if step._names else marked


def pipeline(*steps: LearnerLike) -> BaseLearner:
    """Steps and a last learner, fitted one after another inside each replicate, so that no test row shapes any.

    Args:
        *steps: each one's prediction is the next one's `x`. The last may be a scikit-learn estimator.

    Returns:
        A learner whose model is a tuple with one entry for each step.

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
    flat[1:] = map(_after_steps, flat[1:])
    return Pipeline(tuple(step._bind(flat[place + 1 :] or [step]) for place, step in enumerate(flat)))
