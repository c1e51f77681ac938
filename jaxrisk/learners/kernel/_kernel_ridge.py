"""Kernel ridge regression."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.conditioning import whitening
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Tree, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._smoother import Smoother
from jaxrisk.learners.kernel._kernels import Expansion, Kernel, training_rows

_COARSEST = 1e-2  # Fitted values with more rounding error than this share of the targets' size are reported.

_State = tuple[jax.Array, jax.Array] | None  # The kernel matrix and the rows that overflow.


def _accurate(kernel: jax.Array, dual: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
    """Whether the terms of the fitted values, which cancel when the penalty is weak, leave enough digits."""
    diagonal = jnp.where(weight > 0, jnp.diagonal(kernel), 0)
    noise = jnp.finfo(y.dtype).eps * jnp.sqrt(dot(weight, diagonal)) * jnp.sqrt(dot(diagonal, dual**2))
    return jnp.all(noise <= _COARSEST * jnp.sqrt(dot(weight, y**2)))


@pytree
class KernelRidge(BaseLearner):
    alpha: jax.Array
    kernel: Kernel

    def _predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        return self.kernel.predict(model, x)

    def _prepare(self, key: jax.Array, sample: Sample) -> _State:
        """A linear kernel of few features is never formed: that would square the condition number."""
        n, d = sample.features.shape
        return None if self.kernel.name == "linear" and d <= n else self.kernel.matrix(sample.features)

    def _primal(self, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """The matrix that takes the targets to the linear kernel's coefficients, as two factors."""
        x, weight = sample.features, sample.weight
        penalty = jnp.full(x.shape[1], self.alpha, x.dtype)
        transform = whitening(lax.stop_gradient(jnp.sqrt(weight)[:, None] * x), penalty)
        design = dot(x, transform)
        matrix = plain_gram(design, weight) + plain_gram(transform, penalty) + jnp.diag(~transform.any(axis=0))
        return transform, solve(matrix, design.T * weight)

    def _system(self, kernel: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`K + alpha / weight`, scaled on both sides by the weights' roots so that a weight may be 0."""
        scale = safe_sqrt(weight)
        return scale[:, None] * kernel * scale + jnp.diag(jnp.where(weight > 0, self.alpha, 1)), scale[:, None]

    def _train(self, state: _State, key: jax.Array, sample: Sample) -> Fit:
        x, y, weight, shape = sample.features, columns(target_array(sample.y)), sample.weight, sample.y.shape
        zero, state = jnp.zeros(shape[1:], y.dtype), state or self._prepare(key, sample)
        if state is None:
            transform, right = self._primal(sample)
            coef = dot(transform, dot(right, y))
            linear = Linear(coef.reshape(-1, *shape[1:]), zero)
            return Fit(linear, predict_linear(linear, x), {"converged": jnp.isfinite(coef).all()})
        kernel, overflows = state
        matrix, scale = self._system(kernel, weight)
        dual = scale * solve(matrix, scale * y) * jnp.where(jnp.any(overflows & (weight > 0)), jnp.nan, 1)
        model: Expansion | Linear = Expansion(training_rows(x, weight), dual.reshape(shape), zero)
        if self.kernel.name == "linear":
            model = Linear(dot(x.T, dual).reshape(-1, *shape[1:]), zero)
        fitted = jnp.where(overflows, jnp.nan, dot(dual.T, kernel)).T.reshape(shape)
        return Fit(model, fitted, {"converged": _accurate(kernel, dual, y, weight)})

    def _smoother(self, state: _State, sample: Sample) -> Smoother:
        y, weight = columns(target_array(sample.y)), sample.weight
        if state is None:
            transform, right = self._primal(sample)
            return Smoother.of(dot(sample.features, transform), right.T, y)
        kernel, overflows = state
        matrix, scale = self._system(kernel, weight)
        eye, trains = jnp.eye(len(y), dtype=y.dtype), scale > 0
        inverse = scale * solve(matrix, eye) * scale.T
        dual = dot(inverse, y)
        # These fits report no `converged`, so lost digits have to show as a failure.
        dual *= jnp.where(_accurate(kernel, dual, y, weight) & ~overflows.any(), 1, jnp.nan)
        # For training rows, these forms subtract no nearly equal numbers.
        row_penalty = ratio(self.alpha, weight[:, None], 0)
        residual = jnp.where(trains, row_penalty * dual, y - dot(kernel, dual))
        held_out = jnp.where(trains, ratio(dual, jnp.diagonal(inverse)[:, None], 0), residual)
        hat = jnp.where(trains, eye - row_penalty * inverse, dot(kernel, inverse))
        return Smoother(residual, held_out, hat, eye, jnp.ones(len(y), bool))


def kernel_ridge(
    alpha: ArrayLike = 1.0,
    kernel: str = "rbf",
    gamma: ArrayLike | None = None,
    *,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + alpha * norm(f)**2` over the kernel's functions, with no intercept.

    `kernel` is "linear", "rbf" or "poly"; `gamma=None` is 1/features. `y` may have several columns. The model
    has `.coef` (linear kernel), or `.dual_coef` for its `.rows`. Leave-one-out takes one fit.

    >>> round(float(kernel_ridge(1.0).fit(jax.random.key(0), [[0], [100]], [4.0, 6.0]).dual_coef[0]), 4)
    2.0
    """
    return KernelRidge(hyperparameter(alpha, "alpha"), Kernel.of(kernel, gamma, degree, coef0))
