"""Logistic regression, for two classes or many."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.labels import Target
from jaxrisk._inputs.options import hyperparameter
from jaxrisk._numerics.branching import repair
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._linear import STABLE, Features, Linear, predict_linear
from jaxrisk.learners._logistic_solver import (
    Chart,
    Objective,
    contrasts,
    descend,
    differentiable,
    minimise,
    tolerance,
)
from jaxrisk.losses import log_loss

_STEPS = 100  # A replicate that needs more from the warm start is better off in coordinates of its own.

Solution = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # Coefficients, intercepts, logits, converged.


def _solution(chart: Chart, objective: Objective, u: jax.Array, converged: jax.Array) -> Solution:
    u = differentiable(objective, u, chart.inverse)
    coef, intercept = chart.model(u)
    return coef, intercept - dot(coef, chart.basis.anchor), objective.at(u), converged


def _bends(objective: Objective, z: jax.Array, squares: jax.Array) -> jax.Array:
    """The Hessian's diagonal, along the features and along the basis."""
    penalty = jnp.concatenate([objective.penalty, dot(objective.coefs**2, objective.penalty)])
    return dot(objective.bend(z, objective.residual(z)), squares) + penalty


@pytree
class _Shared:
    features: Features
    chart: Chart
    objective: Objective
    size: jax.Array
    squares: jax.Array
    bends: jax.Array


@pytree
class Logistic(BaseLearner):
    C: Any
    classes: Target = static()
    standardized: bool = static(default=False)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _minimised(self, features: Features, y: jax.Array, weight: jax.Array) -> tuple[Chart, Objective]:
        penalty = features.penalty(weight)
        chart = minimise(features.x, y, weight, penalty, self.classes.classes or 2)
        return chart, chart.objective(features.x, y, weight, penalty)

    def _plain(self, features: Features, y: jax.Array, weight: jax.Array) -> Solution:
        chart, objective = self._minimised(features, y, weight)
        return _solution(chart, objective, chart.u, chart.converged)

    def _as_fit(self, features: Features, solution: Solution) -> Fit:
        coef, intercept, z, converged = solution
        turn = contrasts(len(z) + 1).astype(z.dtype)
        scores = z.T * turn.T if len(z) == 1 else dot(z.T, turn.T)
        model = features.model(dot(turn, coef), dot(turn, intercept), (len(turn),))
        return Fit(model, scores, {"converged": converged})

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        features = Features.of(sample, 1 / self.C, self.standardized)
        return self._as_fit(features, self._plain(features, sample.y, sample.weight))

    def _share(self, key: jax.Array, sample: Sample) -> _Shared:
        features = Features.of(sample, 1 / self.C, self.standardized)
        chart, objective = self._minimised(features, sample.y, sample.weight)
        x, fixed = lax.stop_gradient((features.x, objective))
        squares = jnp.concatenate([x, fixed.design], axis=1) ** 2
        size = fixed.size(chart.u, fixed.logits)
        return _Shared(features, chart, objective, size, squares, _bends(fixed, fixed.logits, squares))

    def _train_all(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        chart = shared.chart
        return self._as_fit(shared.features, _solution(chart, shared.objective, chart.u, chart.converged))

    def _train(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        chart = shared.chart
        penalty, accurate = shared.features.quick_penalty(sample.weight)
        objective = replace(shared.objective, weight=sample.weight, penalty=penalty)
        fixed = lax.stop_gradient(objective)
        end = descend(fixed, chart.u, chart.inverse, shared.size, _STEPS, careful=False)[0]
        # A small gradient proves a small error only if the replicate's curvature has not collapsed.
        curved = jnp.all(_bends(fixed, end.z, shared.squares) >= STABLE * shared.bends)
        good = accurate & curved & (end.decrement <= tolerance(end.u.dtype) * shared.size) & chart.converged
        quick = _solution(chart, objective, jnp.where(good, end.u, chart.u), good)
        solution = repair(~good, quick, Logistic._plain, self, shared.features, sample.y, sample.weight)
        return self._as_fit(shared.features, solution)

    def _likelihood(self, fitted: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        chart, objective = self._minimised(Features.of(sample, 1 / self.C, self.standardized), sample.y, sample.weight)

        def hessian(objective: Objective) -> jax.Array:
            slope = jax.jacfwd(lambda u: objective.gradient(u, objective.residual(objective.at(u))))
            return slope(differentiable(penalised, chart.u, chart.inverse)).reshape(chart.u.size, -1)

        penalised, unused = objective, jnp.diag(jnp.tile(chart.basis.unused, len(chart.u)))
        freedom = jnp.trace(solve(hessian(objective) + unused, hessian(replace(objective, penalty=0.0))))
        return -dot(sample.weight, log_loss(fitted.prediction, sample.y)), freedom


def logistic(C: Any = 1.0, classes: Any = 2) -> BaseLearner:
    """Minimise `C * sum(weight * log_loss) + sum(coef**2) / 2`, with free intercepts; `C=inf` has no penalty.

    The model has `.coef` of shape `(features, classes)` and `.intercept`. With two classes, the difference of
    the two columns is scikit-learn's one.

    >>> x, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> model = logistic().fit(jax.random.key(0), x, y)
    >>> model.labels[int(logistic().predict(model, [[2.5]]).argmax())]
    'yes'
    """
    return Logistic(hyperparameter(C, "C", positive=True), Target.of(classes or 0))
