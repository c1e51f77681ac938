"""Steps fitted one after another, inside each replicate."""

from collections.abc import Iterator
from typing import Any, cast

import jax

from jaxrisk._diagnostics import merged
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.data._columns import Columns
from jaxrisk.data._labels import Target
from jaxrisk.learners._boundary import checked_learner
from jaxrisk.learners._lineage import Mixing
from jaxrisk.learners._protocol import (
    BaseLearner,
    Fit,
    LearnerLike,
    LinearStep,
    Sample,
    likelihood,
    plain_fit,
    prepared,
    unshared,
)


def _onward(step: BaseLearner, state: Tree, fit: Fit, sample: Sample) -> Sample:
    """The next step's sample."""
    lineage = cast(LinearStep, step)._lineage(state, fit, sample) if step._effect(sample) == "linear" else None
    affine, mixing = (None, lineage) if isinstance(lineage, Mixing) else (lineage, None)
    columns = step._passes_on(sample.described) if sample.columns or step._target.reads_columns else None
    return replace(sample, x=fit.prediction, affine=affine, mixing=mixing, columns=columns)


@pytree
class Pipeline(BaseLearner):
    """Shared work reaches as far as the steps' effects allow: through fixed steps, and then through linear ones."""

    steps: tuple[BaseLearner, ...]

    _follows_affine = _follows_mixing = _shares_without_y = True

    @property
    def _target(self) -> Target:
        targets = [step._target for step in self.steps]
        of_first: Any = {name: getattr(targets[0], name) for name in ("picks_columns", "reads_rows", "reads_arrays")}
        of_any = {name: any(getattr(target, name) for target in targets) for name in ("reads_columns", "hosted")}
        return targets[-1]._replace(**of_first | of_any)

    @property
    def _predicts_affinely(self) -> bool:  # type: ignore[override]
        return all(step._predicts_affinely for step in self.steps)

    @property
    def _names(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return self.steps[-1]._names

    def _keyed(self, key: jax.Array) -> Iterator[tuple[BaseLearner, jax.Array]]:
        yield from ((step, jax.random.fold_in(key, place)) for place, step in enumerate(self.steps[:-1]))
        yield self.steps[-1], key

    def _passes_on(self, columns: Columns) -> Columns | None:
        passed = columns if self._target.reads_columns else super()._passes_on(columns)
        for step in self.steps:
            passed = passed and step._passes_on(passed)
        return passed

    def _start(self, sample: Sample) -> Sample:
        """What other candidates have had described must not change what these steps do."""
        return sample if self._target.reads_columns else replace(sample, columns=None)

    def _prepare(self, key: jax.Array, sample: Sample) -> list[Tree] | None:
        """The states of as many steps as can use one."""
        states, sample = list[Tree](), self._start(sample)
        for step, step_key in self._keyed(key):
            states.append(prepared(step, step_key, sample))
            if (effect := step._effect(sample)) == "general" or len(states) == len(self.steps):
                break
            sample = _onward(step, states[-1], step._train(states[-1], step_key, replace(sample, whole=True)), sample)
            if effect == "linear" and sample.lineage is None:
                break
        if states[-1] is None:  # A step's fast path is only worth its risk of a refit if what follows has one.
            safe = next(p for p, step in enumerate(self.steps) if p == len(states) - 1 or not step._is_always_exact)
            states[safe:] = [None] * (len(states) - safe)
        states += map(unshared, self.steps[len(states) :])
        return states if any(state is not None for state in states) else None

    def _train(self, state: list[Tree] | None, key: jax.Array, sample: Sample) -> Fit:
        info: dict[str, jax.Array] = {}
        models, exact, sample = [], True, self._start(sample)
        for (step, step_key), own in zip(self._keyed(key), state or [None] * len(self.steps), strict=True):
            if own is not None:
                fit = step._train(own, step_key, sample)
                exact &= fit.exact
            elif step._follows_affine:  # The source tells how many digits the features had before they were centred.
                fit = step._train(None, step_key, replace(sample, mixing=None, whole=False))
            else:
                fit = plain_fit(step, step_key, sample)
            models.append(fit.model)
            info = merged(info, fit.info)
            if len(models) < len(self.steps):
                sample = _onward(step, own, fit, sample)
        return Fit(tuple(models), fit.prediction, info, exact)

    def _predict(self, model: tuple[Tree, ...], x: Tree) -> Tree:
        for step, part in zip(self.steps, model, strict=True):
            x = step._predict(part, x)
        return x

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        if any(step._learns_from_y for step in self.steps[:-1]):
            raise ValueError(
                "A step that looks at y, as select_features does, spends parameters that cannot be counted. "
                "Compare such pipelines with select."
            )
        x = Pipeline(self.steps[:-1])._predict(fit.model[:-1], sample.x)
        return likelihood(self.steps[-1], fit._replace(model=fit.model[-1]), replace(sample, x=x))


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
