"""The lasso, by accelerated proximal gradient steps on centred columns of unit variance.

Every fit starts from 0. A lasso can have many solutions, and a start at the all-rows fit would let the test
rows choose among them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import anchor, centred, subtract
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import at_root, dot
from jaxrisk._pytree import Tree, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners.linear._features import gaussian_likelihood, in_own_units, is_wide

_STEPS = 50_000
_TOLERANCE = 4  # On the optimality conditions, in units of the rounding error of a gradient.


class _Correlation(NamedTuple):
    """The features' correlation matrix: `matrix` itself, or for wide data `matrix' diag(mass) matrix`."""

    matrix: jax.Array
    mass: jax.Array | None

    def times(self, u: jax.Array) -> jax.Array:
        if self.mass is None:
            return jnp.sum(self.matrix * u[:, None], axis=0)
        return dot(self.mass * dot(self.matrix, u), self.matrix)

    def lipschitz(self) -> jax.Array:
        """A bound on the largest eigenvalue: the fourth root of the sum of all fourth powers."""
        square = self.matrix
        if self.mass is not None:
            rows = jnp.sqrt(self.mass)[:, None] * self.matrix
            square = dot(rows, rows.T)
        return jnp.maximum(jnp.sum(dot(square, square) ** 2) ** 0.25, 1)


class _State(NamedTuple):
    u: jax.Array
    extrapolated: jax.Array
    age: jax.Array  # Steps since the momentum was last dropped.
    excess: jax.Array
    steps: jax.Array


def _minimise(
    correlation: _Correlation, cross: jax.Array, penalty: jax.Array, target_deviation: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Minimise `u' correlation u / 2 - cross' u + penalty' |u|` by FISTA with restarts."""
    lipschitz, tolerance = correlation.lipschitz(), _TOLERANCE * jnp.finfo(cross.dtype).eps

    def step(state: _State) -> _State:
        moved = state.extrapolated + (cross - correlation.times(state.extrapolated)) / lipschitz
        u = moved - jnp.clip(moved, -penalty / lipschitz, penalty / lipschitz)
        age = jnp.where(jnp.sum((state.extrapolated - u) * (u - state.u)) > 0, 0, state.age + 1)
        excess = (
            jnp.max(lipschitz * (jnp.abs(u - state.extrapolated) - tolerance / 4 * jnp.abs(u)))
            - tolerance * target_deviation
        )
        return _State(u, u + age / (age + 3) * (u - state.u), age, excess, state.steps + 1)

    zero, one = jnp.zeros_like(cross), jnp.ones_like(target_deviation)
    last = lax.while_loop(
        lambda s: (s.excess > 0) & (s.steps < _STEPS), step, _State(zero, zero, 0 * one, one, jnp.int32(0))
    )
    return last.u, last.excess <= 0


def _stationarity(step: jax.Array, args: tuple[_Correlation, jax.Array, jax.Array, jax.Array]) -> jax.Array:
    correlation, cross, penalty, u = args
    gradient = correlation.times(u + (u != 0) * step) - cross + penalty * jnp.sign(u)
    # The trace of damping keeps the derivative finite when active features are collinear.
    return jnp.where(u != 0, gradient + 4 * jnp.finfo(u.dtype).eps * step, step)


def _solve(
    correlation: _Correlation, cross: jax.Array, penalty: jax.Array, variance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One target's coefficients, differentiable with the active features and their signs held fixed."""
    u, converged = _minimise(*lax.stop_gradient((correlation, cross, penalty, jnp.sqrt(variance))))
    # The root has to be batched whenever its derivative is, which a constant 0 would not be.
    step = at_root(_stationarity, 0 * u, (correlation, cross, penalty, u), None)
    return u + (u != 0) * step, converged


def _side_by_side(sample: Sample) -> jax.Array:
    return jnp.concatenate([sample.source, columns(target_array(sample.y))], axis=1)


def _scale(variance: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.where(variance > 0, variance, 1))


@pytree
class Lasso(BaseLearner):
    alpha: jax.Array

    _follows_affine = True

    def _prepare(self, key: jax.Array, sample: Sample) -> tuple[jax.Array, Gram] | None:
        if is_wide(sample):
            return None
        data = _side_by_side(sample)
        origin = anchor(data, sample.weight)
        return origin, Gram.of(subtract(data, origin))

    def _train(self, state: tuple[jax.Array, Gram] | None, key: jax.Array, sample: Sample) -> Fit:
        d, mass = sample.source.shape[1], sample.weight / sample.weight.sum()
        if state is not None and not sample.whole:
            origin, gram = state
            shift, square = dot(mass, gram.rows), gram(mass)
            covariance = square - shift * shift[:, None]
            # Far from the shared origin, the difference of squares loses digits.
            exact = jnp.all(jnp.diagonal(covariance) >= 0.1 * jnp.diagonal(square))
            return self._from_moments(sample, origin + shift, jnp.where(exact, covariance, 0))._replace(exact=exact)
        data, mean = centred(_side_by_side(sample), sample.weight)
        if not is_wide(sample):
            return self._from_moments(sample, mean, plain_gram(data, mass))
        variance = dot(mass, data**2)
        correlation = _Correlation(data[:, :d] / _scale(variance[:d]), mass)
        return self._solved(sample, mean, variance, correlation, dot(data[:, d:].T * mass, data[:, :d]))

    def _from_moments(self, sample: Sample, mean: jax.Array, covariance: jax.Array) -> Fit:
        d, variance = sample.source.shape[1], jnp.diagonal(covariance)
        scale = _scale(variance[:d])
        correlation = _Correlation(covariance[:d, :d] / scale / scale[:, None], None)
        return self._solved(sample, mean, variance, correlation, covariance[d:, :d])

    def _solved(
        self, sample: Sample, mean: jax.Array, variance: jax.Array, correlation: _Correlation, cross: jax.Array
    ) -> Fit:
        """From the moments of features and targets side by side. `cross` is `(targets, features)`."""
        x, shape, d = sample.source, sample.y.shape, cross.shape[1]
        if jnp.ndim(self.alpha) and len(self.alpha) != d:
            raise ValueError(f"There are {len(self.alpha)} penalties, but x has {d} features.")
        scale = _scale(variance[:d])
        penalty = self.alpha * (1 if sample.affine is None else sample.affine.scale) / scale
        u, converged = jax.vmap(_solve, (None, 0, None, 0))(correlation, cross / scale, penalty, variance[d:])
        coef = u / scale
        intercept = mean[d:] - dot(coef, mean[:d])
        model = in_own_units(Linear(coef.T.reshape(d, *shape[1:]), intercept.reshape(shape[1:])), sample)
        return Fit(model, (dot(coef, x.T).T + intercept).reshape(shape), {"converged": converged.all()})

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        freedom = jnp.count_nonzero(fit.model.coef) + fit.model.intercept.size
        return gaussian_likelihood(fit.prediction, sample, freedom.astype(sample.weight.dtype))


def lasso(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) / (2 * sum(weight)) + sum(alpha * abs(coef))`, with a free intercept.

    `alpha` is a number or one penalty for each feature. Several columns of `y` are fitted one by one. The
    model has `.coef` of shape `(features,)` or `(features, targets)`, and `.intercept`.

    >>> round(float(lasso(1.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    0.5
    """
    return Lasso(hyperparameter(alpha, "alpha", vector=True))
