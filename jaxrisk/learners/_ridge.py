"""Ridge regression and least squares."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg

from jaxrisk._inputs.options import hyperparameter
from jaxrisk._numerics.branching import repair
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, iterate, solve_if_stable
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._basis import Basis, anchor
from jaxrisk.learners._linear import (
    STABLE,
    Features,
    Linear,
    gaussian_likelihood,
    predict_linear,
    target_array,
)
from jaxrisk.learners._smoother import Smoother
from jaxrisk.losses._regression import columns

_MANY = 64  # With more features, and far more rows still, iterating costs less than a Gram matrix.
_STEPS = 40

Solution = tuple[jax.Array, jax.Array, jax.Array]  # Coefficients, intercepts and fitted values, by target.


@pytree
class _System:
    """The normal equations of some weights, in a basis of their own."""

    basis: Basis
    design: jax.Array
    y: jax.Array  # Less its anchor, `level`.
    level: jax.Array
    penalty: jax.Array
    matrix: jax.Array

    @staticmethod
    def of(features: Features, y: jax.Array, weight: jax.Array) -> "_System":
        penalty, level = features.penalty(weight), anchor(y, weight)
        basis = Basis.of(features.x, weight, penalty, anchor(features.x, weight))
        design = basis.design(features.x)
        matrix = plain_gram(design, weight) + plain_gram(basis.coefs.T, penalty) + jnp.diag(basis.unused)
        return _System(basis, design, y - level, level, penalty, matrix)

    def solution(self, u: jax.Array) -> Solution:
        coef, intercept = self.basis.model(u.T)
        fitted = dot(u.T, self.design.T) + self.level[:, None]
        return coef, intercept + self.level - dot(coef, self.basis.anchor), fitted

    def solve(self, rhs: jax.Array) -> jax.Array:
        u, stable = solve_if_stable(self.matrix, rhs, 0.0)
        return u * jnp.where(stable, 1, jnp.nan)

    def solved(self, weight: jax.Array) -> Solution:
        return self.solution(self.solve(dot(self.design.T, weight[:, None] * self.y)))


def _plain(features: Features, y: jax.Array, weight: jax.Array) -> Solution:
    return _System.of(features, y, weight).solved(weight)


@pytree
class _Shared:
    features: Features
    system: _System
    data: Gram  # Of the design and the targets side by side, so that it holds the right-hand side too.
    penalty: Gram
    squares: jax.Array
    energy: jax.Array

    def eliminated(self, weight: jax.Array, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A replicate's coordinates, and whether the basis suits it."""
        gram, size = self.data(weight), len(self.system.matrix)
        matrix = gram[:size, :size] + self.penalty(penalty) + jnp.diag(self.system.basis.unused)
        return solve_if_stable(matrix, gram[:size, size:], STABLE)

    def iterated(self, weight: jax.Array, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The same without forming the matrix. It is so near the identity that a dozen products solve it."""
        design, coefs, unused = self.system.design, self.system.basis.coefs, self.system.basis.unused

        def product(weight: jax.Array, u: jax.Array) -> jax.Array:
            return dot(dot(u, design.T) * weight, design) + dot(dot(u, coefs) * penalty, coefs.T) + u * unused

        # A direction that the replicate has lost shows in a right-hand side that has some of every direction.
        probe = np.random.default_rng(0).choice([-1, 1], len(coefs)).astype(design.dtype)
        answer = cg(partial(product, weight), probe, tol=1e-3, maxiter=_STEPS)[0]
        stable = lax.stop_gradient(jnp.linalg.norm(product(weight, answer) - probe)) < 2e-3 * len(probe) ** 0.5
        stable &= jnp.abs(lax.stop_gradient(answer)).max() < 1 / STABLE
        rhs = jnp.where(stable, dot(self.system.y.T * weight, design), 0)
        return jax.vmap(partial(iterate, partial(product, weight)))(rhs).T, stable


@pytree
class Ridge(BaseLearner):
    alpha: Any
    standardized: bool = static(default=False)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _as_fit(self, features: Features, sample: Sample, solution: Solution) -> Fit:
        coef, intercept, fitted = solution
        shape = target_array(sample.y).shape
        return Fit(features.model(coef, intercept, shape[1:]), fitted.T.reshape(shape), {})

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        features = Features.of(sample, self.alpha, self.standardized)
        return self._as_fit(features, sample, _plain(features, columns(sample.y), sample.weight))

    def _share(self, key: jax.Array, sample: Sample) -> _Shared:
        features = Features.of(sample, self.alpha, self.standardized)
        system = _System.of(features, columns(sample.y), sample.weight)
        data, squares = Gram.of(jnp.concatenate([system.design, system.y], axis=1)), features.x**2
        energy = dot(sample.weight, squares) + system.penalty
        return _Shared(features, system, data, Gram.of(system.basis.coefs.T), squares, energy)

    def _train_all(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        return self._as_fit(shared.features, sample, shared.system.solved(sample.weight))

    def _train(self, shared: _Shared, key: jax.Array, sample: Sample) -> Fit:
        system, weight = shared.system, sample.weight
        penalty, accurate = shared.features.quick_penalty(weight)
        n, size = system.design.shape
        u, stable = (shared.iterated if _MANY < size < n // 8 else shared.eliminated)(weight, penalty)
        # A wild row can make the shared basis drop a direction, which no pivot would reveal.
        intact = jnp.all(dot(weight, shared.squares) + penalty >= STABLE**2 * shared.energy)
        broken = ~(accurate & stable & intact)
        solution = repair(broken, system.solution(u), _plain, shared.features, columns(sample.y), weight)
        return self._as_fit(shared.features, sample, solution)

    def _leave_one_out(self, shared: _Shared, sample: Sample) -> Smoother | None:
        system = shared.system
        right = dot(system.design, system.solve(jnp.eye(len(system.matrix)))) * sample.weight[:, None]
        spare = 1 - jnp.sum(system.design * right, axis=1)
        residual = system.y - dot(system.design, dot(right.T, system.y))
        unstable = ~(spare > STABLE)
        return Smoother(residual, residual / jnp.where(unstable, 1, spare)[:, None], system.design, right, unstable)

    def _likelihood(self, fitted: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        y = columns(sample.y)
        system = _System.of(Features.of(sample, self.alpha, self.standardized), y, sample.weight)
        trace = jnp.trace(system.solve(plain_gram(system.design, sample.weight)))
        return gaussian_likelihood(fitted.prediction, sample, trace * y.shape[1])


def ridge(alpha: Any = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + sum(alpha * coef**2)`, with a free intercept.

    `alpha` is a number or one penalty for each feature; 0 gives least squares. `y` may have several columns.
    The model has `.coef` of shape `(features,)` or `(features, targets)`, and `.intercept`.

    >>> round(float(ridge(2.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    1.0
    """
    return Ridge(hyperparameter(alpha, "alpha", vector=True))
