"""Logistic regression, for two classes or many."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.linalg import dot, is_stable, solve
from jaxrisk._pytree import Flag, Tree, pytree, replace, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners.linear._features import Features, is_wide
from jaxrisk.learners.linear._logistic_solver import (
    Coordinates,
    Objective,
    contrasts,
    descend,
    differentiable,
    minimise,
    present_classes,
    tolerance,
)
from jaxrisk.losses import log_loss

_STEPS = 100  # A replicate that needs more from the warm start is better off in coordinates of its own.
# If the penalty is this share of every feature's curvature, a direction that a replicate has lost still shows in
# its gradient, or else moves the mean log loss by less than 0.002.
_FIRM = 3e-4


def _hessian_diagonal(objective: Objective, z: jax.Array, squares: jax.Array) -> jax.Array:
    """The Hessian's diagonal, along the features and along the basis."""
    penalty = jnp.concatenate([objective.penalty, dot(objective.coefs**2, objective.penalty)])
    return dot(objective.curvature(z, objective.residual(z)), squares) + penalty


@pytree
class _State:
    features: Features
    coordinates: Coordinates
    objective: Objective
    threshold: jax.Array
    squares: jax.Array
    diagonal: jax.Array  # Of the all-rows Hessian.
    shareable: jax.Array

    def solve(self, objective: Objective) -> tuple[jax.Array, jax.Array]:
        """A replicate's minimum, from a start at the all-rows one, and whether it was found."""
        start, fixed = self.coordinates, lax.stop_gradient(objective)
        threshold = jnp.where(self.shareable, self.threshold, jnp.inf)
        end = descend(fixed, start.u, start.inverse, threshold, _STEPS, backtrack=False)
        # A small gradient proves a small error only if the replicate's curvature has not collapsed.
        curved = lax.cond(
            any_in_batch(self.shareable & jnp.any(fixed.penalty < _FIRM * self.diagonal[: len(fixed.penalty)])),
            lambda: is_stable(fixed.hessian(end.z, start.basis.unused), end.u, start.inverse, STABLE),
            lambda: jnp.all(_hessian_diagonal(fixed, end.z, self.squares) >= STABLE * self.diagonal),
        )
        exact = curved & (end.decrement <= self.threshold) & self.shareable
        return jnp.where(exact, end.u, start.u), exact


@pytree
class Logistic(BaseLearner):
    C: jax.Array
    classes: Target = static()

    _follows_affine = True

    @property
    def _target(self) -> Target:
        return self.classes

    def _minimised(self, sample: Sample) -> tuple[Features, Coordinates, Objective]:
        features = Features.of(sample, 1 / self.C)
        data = features.x, sample.y, sample.weight, features.penalty(sample)
        coordinates = minimise(*data, features.span, self.classes.classes or 2)
        return features, coordinates, coordinates.objective(*data)

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | None:
        if sample.affine is not None and is_wide(sample):
            return None
        features, coordinates, objective = self._minimised(sample)
        x, fixed = lax.stop_gradient((features.x, objective))
        squares = jnp.concatenate([x, fixed.design], axis=1) ** 2
        threshold = tolerance(x.dtype) * fixed.size(coordinates.u, fixed.logits)
        diagonal, info = _hessian_diagonal(fixed, fixed.logits, squares), coordinates.info
        shareable = info["converged"] & ~info["separated"] & ~info["imprecise"] & features.shareable(sample.weight)
        return _State(features, coordinates, objective, threshold, squares, diagonal, shareable)

    def _train(self, state: _State | None, key: jax.Array, sample: Sample) -> Fit:
        features, coordinates, objective = (
            self._minimised(sample) if state is None else (state.features, state.coordinates, state.objective)
        )
        u, exact, classes = coordinates.u, cast(Flag, True), len(coordinates.u) + 1
        if state is not None and not sample.whole:
            present = present_classes(sample.y, sample.weight, classes) if classes > 2 else objective.present
            objective = replace(objective, weight=sample.weight, penalty=features.penalty(sample), present=present)
            u, exact = state.solve(objective)
        u = differentiable(objective, u, coordinates.inverse)
        (coef, intercept), z = coordinates.model(u), objective.at(u)
        # The scores of the classes that are present average 0, and the others' stay far below.
        present, contrast = objective.present.astype(z.dtype), contrasts(classes).astype(z.dtype)
        contrast = present[:, None] * (contrast - dot(present, contrast) / present.sum())
        floor = as_prediction(present, classes)
        scores = (z.T * contrast.T if classes == 2 else dot(z.T, contrast.T)) + floor
        coef, intercept = dot(contrast, coef), dot(contrast, intercept) + floor
        model, coarse = features.model(sample, coef, intercept, 1.0, (classes,), exact is not True)
        return Fit(model, scores, coordinates.info | {"imprecise": coordinates.info["imprecise"] | coarse}, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        _, coordinates, penalised = self._minimised(sample)

        def hessian(objective: Objective) -> jax.Array:
            slope = jax.jacfwd(lambda u: objective.gradient(u, objective.residual(objective.at(u))))
            return slope(differentiable(penalised, coordinates.u, coordinates.inverse)).reshape(coordinates.u.size, -1)

        unused = jnp.diag(jnp.tile(coordinates.basis.unused, len(coordinates.u)))
        freedom = jnp.trace(solve(hessian(penalised) + unused, hessian(replace(penalised, penalty=0.0))))
        return -dot(sample.weight, log_loss(fit.prediction, sample.y)), freedom


def logistic(C: ArrayLike = 1.0, classes: Classes = 2) -> BaseLearner:
    """Minimise `C * sum(weight * log_loss) + sum(coef**2) / 2`, with free intercepts; `C=inf` has no penalty.

    The model has `.coef` of shape `(features, classes)` and `.intercept`. With two classes, the difference of
    the two columns is scikit-learn's one.

    >>> x, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> model = logistic().fit(jax.random.key(0), x, y)
    >>> model.labels[int(logistic().predict(model, [[2.5]]).argmax())]
    'yes'
    """
    return Logistic(hyperparameter(C, "C", positive=True), Target.of_classifier(classes))
