"""Kernel ridge regression."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.options import hyperparameter
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._numerics.masked import ratio, root
from jaxrisk._pytree import Tree, pytree
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._basis import whitening
from jaxrisk.learners._kernels import Expansion, Kernel, training_rows
from jaxrisk.learners._linear import STABLE, Linear, target_array
from jaxrisk.learners._smoother import Smoother
from jaxrisk.losses._regression import columns

_COARSEST = 1e-2  # Fitted values with more rounding error than this share of the targets' size are reported.

Shared = tuple[jax.Array, jax.Array] | None  # The kernel matrix and the rows that overflow.


def _accurate(kernel: jax.Array, dual: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
    """Whether the terms of the fitted values, which cancel when the penalty is weak, leave enough digits."""
    reach = jnp.where(weight > 0, jnp.diagonal(kernel), 0)
    noise = jnp.finfo(y.dtype).eps * jnp.sqrt(dot(weight, reach)) * jnp.sqrt(dot(reach, dual**2))
    return jnp.all(noise <= _COARSEST * jnp.sqrt(dot(weight, y**2)))


@pytree
class KernelRidge(BaseLearner):
    alpha: Any
    kernel: Kernel

    def _predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        return self.kernel.predict(model, x)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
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
        scale = root(weight)
        return scale[:, None] * kernel * scale + jnp.diag(jnp.where(weight > 0, self.alpha, 1)), scale[:, None]

    def _train(self, shared: Shared, key: jax.Array, sample: Sample) -> Fit:
        x, y, weight, shape = sample.features, columns(target_array(sample.y)), sample.weight, sample.y.shape
        zero = jnp.zeros(shape[1:], y.dtype)
        if shared is None:
            transform, right = self._primal(sample)
            coef = dot(transform, dot(right, y))
            return self._fitted(Linear(coef.reshape(-1, *shape[1:]), zero), sample, converged=jnp.isfinite(coef).all())
        kernel, overflows = shared
        matrix, scale = self._system(kernel, weight)
        dual = scale * solve(matrix, scale * y) * jnp.where(jnp.any(overflows & (weight > 0)), jnp.nan, 1)
        model: Expansion | Linear = Expansion(training_rows(x, weight), dual.reshape(shape), zero)
        if self.kernel.name == "linear":
            model = Linear(dot(x.T, dual).reshape(-1, *shape[1:]), zero)
        fitted = jnp.where(overflows, jnp.nan, dot(dual.T, kernel)).T.reshape(shape)
        return Fit(model, fitted, {"converged": _accurate(kernel, dual, y, weight)})

    def _train_all(self, shared: Shared, key: jax.Array, sample: Sample) -> Fit:
        return self._train(shared, key, sample)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._train(self._share(key, sample), key, sample)

    def _leave_one_out(self, shared: Shared, sample: Sample) -> Smoother:
        y, weight = columns(target_array(sample.y)), sample.weight
        if shared is None:
            transform, right = self._primal(sample)
            left = dot(sample.features, transform)
            residual, spare = y - dot(left, dot(right, y)), 1 - jnp.sum(left * right.T, axis=1)
            unstable = ~(spare > STABLE)
            return Smoother(residual, residual / jnp.where(unstable, 1, spare)[:, None], left, right.T, unstable)
        kernel, overflows = shared
        matrix, scale = self._system(kernel, weight)
        eye, trains = jnp.eye(len(y), dtype=y.dtype), scale > 0
        inverse = scale * solve(matrix, eye) * scale.T
        dual = dot(inverse, y)
        # These fits report no `converged`, so lost digits have to show as a failure.
        dual *= jnp.where(_accurate(kernel, dual, y, weight) & ~overflows.any(), 1, jnp.nan)
        # For training rows, these forms subtract no nearly equal numbers.
        softness = ratio(self.alpha, weight[:, None], 0)
        residual = jnp.where(trains, softness * dual, y - dot(kernel, dual))
        held_out = jnp.where(trains, ratio(dual, jnp.diagonal(inverse)[:, None], 0), residual)
        hat = jnp.where(trains, eye - softness * inverse, dot(kernel, inverse))
        return Smoother(residual, held_out, hat, eye, jnp.zeros(len(y), bool))


def kernel_ridge(
    alpha: Any = 1.0, kernel: str = "rbf", gamma: Any = None, *, degree: int = 3, coef0: Any = 1.0
) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + alpha * norm(f)**2` over the kernel's functions, with no intercept.

    `kernel` is "linear", "rbf" or "poly"; `gamma=None` is 1/features. `y` may have several columns. The model
    has `.coef` (linear kernel), or `.dual_coef` for its `.rows`. Leave-one-out takes one fit.

    >>> round(float(kernel_ridge(1.0).fit(jax.random.key(0), [[0], [100]], [4.0, 6.0]).dual_coef[0]), 4)
    2.0
    """
    return KernelRidge(hyperparameter(alpha, "alpha"), Kernel.of(kernel, gamma, degree, coef0))
