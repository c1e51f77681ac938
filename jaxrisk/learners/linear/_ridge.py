"""Ridge regression and least squares."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import STABLE, anchor
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, iterate, solve_if_stable
from jaxrisk._pytree import Flag, Tree, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._smoother import Smoother
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._features import Features, gaussian_likelihood, is_wide

_MANY = 64  # With more features, and far more rows still, iterating costs less than a Gram matrix.
_STEPS = 40

Solution = tuple[jax.Array, jax.Array, jax.Array]  # Coefficients, intercepts and fitted values, by target.


@pytree
class _System:
    """The normal equations of some weights, in a basis of their own."""

    basis: Basis
    design: jax.Array
    y: jax.Array  # Less its anchor, `y_origin`.
    y_origin: jax.Array
    penalty: jax.Array
    matrix: jax.Array

    @staticmethod
    def of(features: Features, sample: Sample) -> "_System":
        y, weight = columns(sample.y), sample.weight
        penalty, y_origin = features.penalty(sample), anchor(y, weight)
        basis = Basis.of(features.x, weight, penalty, anchor(features.x, weight))
        design = basis.design(features.x)
        matrix = plain_gram(design, weight) + plain_gram(basis.coefs.T, penalty) + jnp.diag(basis.unused)
        return _System(basis, design, y - y_origin, y_origin, penalty, matrix)

    def solution(self, u: jax.Array) -> Solution:
        coef, intercept = self.basis.model(u.T)
        fitted = dot(u.T, self.design.T) + self.y_origin[:, None]
        return coef, intercept + self.y_origin - dot(coef, self.basis.anchor), fitted

    def solve(self, rhs: jax.Array) -> jax.Array:
        u, stable = solve_if_stable(self.matrix, rhs, 0.0)
        return u * jnp.where(stable, 1, jnp.nan)


@pytree
class _State:
    features: Features
    system: _System
    data: Gram  # Of the design and the targets side by side, so that it holds the right-hand side too.
    penalty: Gram
    squares: jax.Array
    column_squares: jax.Array

    def solve(self, weight: jax.Array, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A replicate's coordinates, and whether the basis suits it."""
        n, size = self.system.design.shape
        u, stable = (self.iterated if _MANY < size < n // 8 else self.eliminated)(weight, penalty)
        # A wild row can make the shared basis drop a direction, which no pivot would reveal.
        return u, stable & jnp.all(dot(weight, self.squares) + penalty >= STABLE**2 * self.column_squares)

    def eliminated(self, weight: jax.Array, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        gram, size = self.data(weight), len(self.system.matrix)
        matrix = gram[:size, :size] + self.penalty(penalty) + jnp.diag(self.system.basis.unused)
        return solve_if_stable(matrix, gram[:size, size:], STABLE)

    def iterated(self, weight: jax.Array, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Without forming the matrix. It is so near the identity that a dozen products solve it."""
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
    alpha: jax.Array

    _follows_affine = True

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | None:
        if sample.affine is not None and is_wide(sample):
            return None
        features = Features.of(sample, self.alpha)
        system = _System.of(features, sample)
        data, squares = Gram.of(jnp.concatenate([system.design, system.y], axis=1)), features.x**2
        column_squares = dot(sample.weight, squares) + system.penalty
        return _State(features, system, data, Gram.of(system.basis.coefs.T), squares, column_squares)

    def _train(self, state: _State | None, key: jax.Array, sample: Sample) -> Fit:
        shape, exact = target_array(sample.y).shape, cast(Flag, True)
        features = Features.of(sample, self.alpha) if state is None else state.features
        system = _System.of(features, sample) if state is None else state.system
        if state is None or sample.whole:
            u = system.solve(dot(system.design.T, sample.weight[:, None] * system.y))
        else:
            u, exact = state.solve(sample.weight, features.penalty(sample))
        coef, intercept, fitted = system.solution(u)
        return Fit(features.model(sample, coef, intercept, shape[1:]), fitted.T.reshape(shape), {}, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _smoother(self, state: _State, sample: Sample) -> Smoother:
        system = state.system
        right = dot(system.design, system.solve(jnp.eye(len(system.matrix)))) * sample.weight[:, None]
        return Smoother.of(system.design, right, system.y)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        system = _System.of(Features.of(sample, self.alpha), sample)
        trace = jnp.trace(system.solve(plain_gram(system.design, sample.weight)))
        return gaussian_likelihood(fit.prediction, sample, trace * system.y.shape[1])


def ridge(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + sum(alpha * coef**2)`, with a free intercept.

    `alpha` is a number or one penalty for each feature; 0 gives least squares. `y` may have several columns.
    The model has `.coef` of shape `(features,)` or `(features, targets)`, and `.intercept`.

    >>> round(float(ridge(2.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    1.0
    """
    return Ridge(hyperparameter(alpha, "alpha", vector=True))
