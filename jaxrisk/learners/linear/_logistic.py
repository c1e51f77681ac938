"""Logistic regression, for two classes or many."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.linalg import dot, is_stable, solve
from jaxrisk._pytree import Flag, Tree, is_traced, pytree, replace, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter, share
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample, Unshared, exact_if_whole
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners.linear._features import Features, is_wide, linear_model
from jaxrisk.learners.linear._logistic_objective import Objective, contrasts, derivatives, lifted, present_classes
from jaxrisk.learners.linear._logistic_solver import (
    Coordinates,
    descend,
    differentiable,
    minimise,
    quasi_newton,
    tolerance,
)
from jaxrisk.learners.linear._newton import SETTLED, newton
from jaxrisk.learners.linear._sparse_logistic import SparseLogistic
from jaxrisk.learners.linear._systems import Problem, Products, Rows, Shared, problem_of
from jaxrisk.losses import log_loss

_STEPS = 100  # A replicate that needs more from the warm start is better off in coordinates of its own.
# If the penalty is this share of every feature's curvature, a direction that a replicate has lost still shows in
# its gradient, or else moves the mean log loss by less than 0.002.
_FIRM = 3e-4
_NEWTON_UNKNOWNS = 128  # With more, over several contrasts, a Hessian for each step costs more than the plain path.


def _hessian_diagonal(objective: Objective, z: jax.Array, squares: jax.Array) -> jax.Array:
    """The Hessian's diagonal, along the features and along the basis."""
    penalty = jnp.concatenate([objective.penalty, dot(objective.coefs**2, objective.penalty)])
    return dot(objective.curvature(objective.residual(z)), squares) + penalty


def _by_class(coef: jax.Array, intercept: jax.Array, z: jax.Array, present: jax.Array) -> tuple[jax.Array, ...]:
    """From contrasts. The scores of the classes that are present average 0, and the others' stay far below."""
    present, contrast = present.astype(z.dtype), contrasts(len(present)).astype(z.dtype)
    contrast = present[:, None] * (contrast - dot(present, contrast) / present.sum())
    floor = as_prediction(present, len(present))
    scores = z.T * contrast.T if len(z) == 1 else (present[:, None] * (z - dot(present, z) / present.sum())).T
    return dot(contrast, coef), dot(contrast, intercept) + floor, scores + floor


@pytree
class _State:
    features: Features
    coordinates: Coordinates
    objective: Objective
    threshold: jax.Array
    shareable: jax.Array
    squares: jax.Array | None = None  # Of the features and of the design. None if the rows are many.
    diagonal: jax.Array | None = None  # Of the all-rows Hessian.

    def solve(self, objective: Objective) -> tuple[jax.Array, jax.Array]:
        """A replicate's minimum, from a start at the all-rows one, and whether it was found."""
        start, fixed, squares, diagonal = self.coordinates, lax.stop_gradient(objective), self.squares, self.diagonal
        threshold = jnp.where(self.shareable, self.threshold, jnp.inf)
        # A small gradient proves a small error only if the replicate's curvature has not collapsed.
        if squares is None or diagonal is None:
            u, decrement = quasi_newton(fixed, start.u, start.inverse, threshold, _STEPS // 2)
            curved = fixed.is_curved(u, start.basis.unused, start.inverse)
        else:
            u, z, *_, decrement, _ = descend(fixed, start.u, start.inverse, threshold, _STEPS, backtrack=False)
            firm = jnp.all(fixed.penalty >= _FIRM * diagonal[: len(fixed.penalty)]) & fixed.ties_classes(z)
            curved = lax.cond(
                any_in_batch(self.shareable & ~firm),
                lambda: is_stable(fixed.hessian(z, start.basis.unused), u, start.inverse, STABLE),
                lambda: jnp.all(_hessian_diagonal(fixed, z, squares) >= STABLE * diagonal),
            )
        exact = curved & (decrement <= self.threshold) & self.shareable
        return jnp.where(exact, u, start.u), exact


@pytree
class Logistic(BaseLearner):
    C: jax.Array
    classes: Target = static()

    _follows_affine = _follows_mixing = _shares_without_y = _ignores_constants = True
    _predicts_affinely = True
    _takes_unshared = True

    @property
    def _target(self) -> Target:
        return self.classes

    def _minimised(self, sample: Sample) -> tuple[Features, Coordinates, Objective]:
        features = Features.of(sample, 1 / self.C)
        data = features.x, sample.y, sample.weight, features.penalty(sample)
        coordinates = minimise(*data, features.span, self._count)
        return features, coordinates, coordinates.objective(*data)

    @property
    def _count(self) -> int:
        return self.classes.classes or 2

    def _has_many_contrasts(self, sample: Sample) -> bool:
        return self._count > 2 and (is_wide(sample) or (self._count - 1) * sample.source.shape[1] > _NEWTON_UNKNOWNS)

    def _newton(self, shared: Shared | None, sample: Sample) -> tuple[Problem, tuple[jax.Array, ...]]:
        problem = problem_of(shared, sample, sample.y.astype(sample.weight.dtype), 1 / self.C)
        start = jnp.zeros((self._count - 1, len(sample.y))) if shared is None or shared.start is None else shared.start
        return problem, newton(derivatives, problem, start, jnp.asarray(SETTLED, start.dtype))

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | Shared | Unshared | None:
        by_newton = sample.mixing is not None or sample.y_varies
        if by_newton and self._has_many_contrasts(sample):
            return None
        if by_newton or (is_wide(sample) and self._count == 2):
            shared = Rows.of(sample) if sample.mixing is None and is_wide(sample) else Products.of(sample)
            if shared is None or sample.y_varies:
                return shared or Unshared()
            return replace(shared, start=lax.stop_gradient(self._newton(shared, sample)[1][1]))
        if is_wide(sample) and sample.affine is not None:
            return None
        features, coordinates, objective = self._minimised(sample)
        x, fixed = lax.stop_gradient((features.x, objective))
        threshold, info = tolerance(x.dtype) * fixed.size(coordinates.u, fixed.logits), coordinates.info
        shareable = info["converged"] & ~info["separated"] & ~info["imprecise"] & features.shareable(sample.weight)
        state = _State(features.without_rows(), coordinates, objective, threshold, shareable)
        if are_many(len(x)) and coordinates.u.size**2 < len(x) * 32:  # BFGS keeps a matrix of that size.
            return state
        squares = jnp.concatenate([x, fixed.design], axis=1) ** 2
        return replace(state, squares=squares, diagonal=_hessian_diagonal(fixed, fixed.logits, squares))

    def _by_newton(self, shared: Shared | None, sample: Sample) -> Fit:
        sample = shared.mixed(sample) if isinstance(shared, Products) else sample
        problem, (u, z, exact) = self._newton(shared, sample)
        coef, intercept, scores = _by_class(problem.coef(u), u[:, 0], lifted(z), jnp.ones(self._count, bool))
        model, coarse = linear_model(sample, coef.T, intercept, problem.origin, 1.0, (self._count,))
        return Fit(model, scores, {"converged": exact, "separated": jnp.array(False), "imprecise": coarse}, exact)

    def _train(self, state: _State | Shared | Unshared | None, key: jax.Array, sample: Sample) -> Fit:
        if isinstance(state, Unshared) and self._has_many_contrasts(sample):
            state = None
        if isinstance(state, Shared | Unshared):
            return exact_if_whole(
                self, self._by_newton(state if isinstance(state, Shared) else None, sample), key, sample
            )
        features, coordinates, objective = (
            self._minimised(sample) if state is None else (state.features, state.coordinates, state.objective)
        )
        u, exact, classes = coordinates.u, cast(Flag, True), len(coordinates.u) + 1
        if state is not None and not sample.whole:
            present = present_classes(sample.y, sample.weights, classes) if classes > 2 else objective.present
            objective = replace(objective, weights=sample.weights, penalty=features.penalty(sample), present=present)
            u, exact = state.solve(objective)
        u = differentiable(objective, u, coordinates.inverse)
        coef, intercept, scores = _by_class(*coordinates.model(u), objective.at(u), objective.present)
        model, coarse = features.model(sample, coef, intercept, 1.0, (classes,), exact is not True)
        return Fit(model, scores, coordinates.info | {"imprecise": coordinates.info["imprecise"] | coarse}, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        _, coordinates, penalised = self._minimised(sample)

        def hessian(objective: Objective) -> jax.Array:
            slope = jax.jacfwd(objective.slope)
            return slope(differentiable(penalised, coordinates.u, coordinates.inverse)).reshape(coordinates.u.size, -1)

        unused = jnp.diag(jnp.tile(coordinates.basis.unused, len(coordinates.u)))
        freedom = jnp.trace(solve(hessian(penalised) + unused, hessian(replace(penalised, penalty=0.0))))
        return -dot(sample.weight, log_loss(fit.prediction, sample.y)), freedom


def logistic(C: ArrayLike = 1.0, classes: Classes = 2, l1_ratio: ArrayLike = 0.0) -> BaseLearner:
    """Minimise `C * sum(weight * log_loss) + l1_ratio * sum(abs(coef)) + (1 - l1_ratio) * sum(coef**2) / 2`.

    Args:
        C: the inverse strength of the penalty, which spares the intercepts; `inf` has none.
        classes: their number, or their labels.
        l1_ratio: from 0 to 1. Above 0, some coefficients become exactly 0.

    Returns:
        A learner that predicts logits. Its model has `.coef` of shape `(features, classes)` and `.intercept`. With two
        classes, the difference of the two columns is scikit-learn's one.

    References:
        Cox (1958), "The regression analysis of binary sequences".

    >>> x, y = [[0], [1], [2], [3]], ["no", "no", "yes", "yes"]
    >>> model = logistic().fit(jax.random.key(0), x, y)
    >>> model.labels[int(logistic().predict(model, [[2.5]]).argmax())]
    'yes'
    """
    C, l1_ratio, target = (
        hyperparameter(C, "C", positive=True),
        share(l1_ratio, "l1_ratio"),
        Target.of_classifier(classes),
    )
    if (not is_traced(l1_ratio) and l1_ratio == 0) or (not is_traced(C) and float(C) == jnp.inf):
        return Logistic(C, target)
    return SparseLogistic(C, l1_ratio, target)
