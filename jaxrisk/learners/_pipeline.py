"""Steps fitted one after another, inside each replicate."""

import jax

from jaxrisk._inputs.labels import Target
from jaxrisk._numerics.linalg import einsum
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.learners._base import BaseLearner, Fit, Sample, checked_learner
from jaxrisk.learners._linear import Linear
from jaxrisk.learners._preprocessing import SelectFeatures, Standardize, scaler


@pytree
class Pipeline(BaseLearner):
    steps: tuple[BaseLearner, ...]

    @property
    def _target(self) -> Target:
        return self.steps[-1]._target

    def _predict(self, model: tuple[Tree, ...], x: Tree) -> Tree:
        for step, part in zip(self.steps, model, strict=True):
            x = step._predict(part, x)
        return x

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        models, info = [], {}
        for index, step in enumerate(self.steps):
            last = index == len(self.steps) - 1
            fitted = step._fit(key if last else jax.random.fold_in(key, index), sample)
            models.append(fitted.model)
            info.update(fitted.info)
            sample = replace(sample, x=fitted.prediction)
        return Fit(tuple(models), sample.x, info)

    def _folded(self, sample: Sample) -> BaseLearner | None:
        """The last step alone, if it can do the standardising itself and so keep its shared work."""
        n, d = sample.features.shape
        first, last = self.steps[0], self.steps[-1]
        if len(self.steps) == 2 and isinstance(first, Standardize) and hasattr(last, "standardized") and d <= n:
            return replace(last, standardized=True)
        return None

    def _unfolded(self, fitted: Fit, key: jax.Array, sample: Sample) -> Fit:
        """The same fit with a model for each step. Unless models are kept, the compiler drops this work."""
        mean, scale = scaler(sample.features, sample.weight)
        coef, intercept = fitted.model
        scaled = Linear(einsum("d,d...->d...", scale, coef), intercept + einsum("d,d...->...", mean, coef))
        return fitted._replace(model=(self.steps[0]._fit(key, sample).model, scaled))

    def _share(self, key: jax.Array, sample: Sample) -> Tree:
        folded = self._folded(sample)
        return None if folded is None else folded._share(key, sample)

    def _train(self, shared: Tree, key: jax.Array, sample: Sample) -> Fit:
        if (folded := self._folded(sample)) is None:
            return self._fit(key, sample)
        return self._unfolded(folded._train(shared, key, sample), key, sample)

    def _train_all(self, shared: Tree, key: jax.Array, sample: Sample) -> Fit:
        if (folded := self._folded(sample)) is None:
            return self._fit(key, sample)
        return self._unfolded(folded._train_all(shared, key, sample), key, sample)

    def _likelihood(self, fitted: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        if not all(isinstance(step, Standardize) for step in self.steps[:-1]):
            raise ValueError("Only standardize may come before a learner whose parameters are to be counted.")
        x = Pipeline(self.steps[:-1])._predict(fitted.model[:-1], sample.x)
        return self.steps[-1]._likelihood(fitted._replace(model=fitted.model[-1]), replace(sample, x=x))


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
    classes = flat[-1]._target.classes
    return Pipeline(tuple(replace(s, ranks_classes=classes) if isinstance(s, SelectFeatures) else s for s in flat))
