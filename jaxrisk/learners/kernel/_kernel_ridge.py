"""Kernel ridge regression."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.branching import fall_back
from jaxrisk._numerics.conditioning import PRECISE, lengths
from jaxrisk._numerics.derivatives import with_derivative_of
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import conjugate_gradients, dot, probe, solve
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._numerics.span import Span, cleaned
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import Fit, Shared, Tags
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._smoother import Smoother
from jaxrisk.learners.kernel._kernels import Expansion, Kernel, KernelName, expansion_rows

_FEW = 100  # Up to so many rows, a factorisation for each replicate is quicker than iterating.


class _SharedKernel(NamedTuple):
    kernel: jax.Array
    overflows: jax.Array  # For each row.
    steps: jax.Array  # Those that conjugate gradients are worth: none, if they fail on all rows.


class _System(NamedTuple):
    """`K + alpha / weight`, scaled on both sides by the weights' roots so that a weight may be 0."""

    kernel: jax.Array
    scale: jax.Array
    diagonal: jax.Array

    @staticmethod
    def of(kernel: jax.Array, weight: jax.Array, alpha: jax.Array) -> "_System":
        return _System(kernel, safe_sqrt(weight), jnp.where(weight > 0, alpha, 1))

    def times(self, rows: jax.Array) -> jax.Array:
        return self.scale * dot(self.scale * rows, self.kernel) + self.diagonal * rows

    def factorised(self, rows: jax.Array) -> jax.Array:
        return solve(self.scale[:, None] * self.kernel * self.scale + jnp.diag(self.diagonal), rows.T).T

    def iterated(self, rows: jax.Array, steps: jax.Array) -> jax.Array:
        """A step is one product for a whole batch. A replicate for which `steps` are too few is factorised."""
        fixed = lax.stop_gradient(self)

        def solved(_: object, rows: jax.Array) -> jax.Array:
            solution, converged = conjugate_gradients(fixed.times, rows, steps)
            return fall_back(~converged, solution, _System.factorised, fixed, rows)

        return lax.custom_linear_solve(self.times, rows, solved, symmetric=True)

    def dual(self, targets: jax.Array, steps: jax.Array | None) -> jax.Array:
        """The coefficients for each row of `targets`."""
        rows = self.scale * targets
        return self.scale * (self.factorised(rows) if steps is None else self.iterated(rows, steps))


def _info(solution: jax.Array, accurate: jax.Array) -> dict[str, jax.Array]:
    return {"converged": jnp.isfinite(solution).all(), "imprecise": ~accurate}


@pytree
class KernelRidge(BaseLearner):
    alpha: jax.Array
    kernel: Kernel

    _tags = Tags(follows_lineage=True, shares_without_y=True)

    def _predict(self, model: Expansion | Linear, x: Tree) -> jax.Array:
        return self.kernel.predict(model, x)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        state = self._kernel_of(sample)
        if state is None or self.kernel.name == "linear":
            return Shared(state)
        return Shared(state, self._fit_replicate(state, key, sample))

    def _kernel_of(self, sample: Sample) -> _SharedKernel | None:
        """A linear kernel of few features is never formed: that would square the condition number."""
        n, d = sample.features.shape
        if sample.lineage is not None or (self.kernel.name == "linear" and d <= n):
            return None
        kernel, overflows = self.kernel.matrix(sample.features)
        system = lax.stop_gradient(_System.of(kernel, sample.weight, self.alpha))
        converges = conjugate_gradients(system.times, (system.scale * probe(system.scale))[None], n // 3)[1]
        return _SharedKernel(kernel, overflows, converges * (n // 3))

    def _primal(self, sample: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The matrix that takes the targets to the linear kernel's coefficients, as two factors, and its error."""
        x = sample.features
        weight = sample.weight
        alpha = jnp.asarray(self.alpha, sample.weight.dtype)
        span = Span.of(x, weight, alpha, x, None)
        transform, error = span.whitening(alpha)
        design = cleaned(dot(span.rotated(x), transform), span.null, weight)
        matrix = plain_gram(design, weight) + plain_gram(transform, alpha) + jnp.diag(span.unused)
        return span.unrotated(transform), solve(matrix, design.T * weight), error

    def _accurate(self, kernel: jax.Array, dual: jax.Array, y: jax.Array, weight: jax.Array) -> jax.Array:
        """Whether the terms of the fitted values, which cancel when the penalty is weak, leave enough digits."""
        eps = jnp.finfo(y.dtype).eps
        mass = weight / weight.sum()
        diagonal = jnp.diagonal(kernel) * (weight > 0)
        degree = self.kernel.degree if self.kernel.name == "poly" else 1  # A power multiplies relative errors.
        noise = degree * eps * jnp.sqrt(dot(mass, diagonal)) * lengths(dual, diagonal)
        residual = lengths(self.alpha * ratio(dual, weight[:, None], 0), mass)
        # A share of the targets' spread stands for the errors on new rows, which a close fit's residuals understate.
        residual += 0.05 * lengths(y - dot(mass, y), mass)
        return jnp.all(noise <= 2 * PRECISE * residual + 100 * eps * lengths(y, mass))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: _SharedKernel | None, key: jax.Array, sample: Sample) -> Fit:
        x = sample.features
        y = columns(target_array(sample.y))
        weight = sample.weight
        shape = sample.y.shape
        zero = jnp.zeros(shape[1:], y.dtype)
        linear = self.kernel.name == "linear"
        if linear and state is None:
            # The mean that `standardize` stores is rounded. Without an intercept, what it leaves would pass for one.
            left = jnp.zeros_like(x[0]) if sample.scaling is None else dot(weight, x) / weight.sum()
            transform, right, error = self._primal(replace(sample, x=x - left))
            coef = dot(transform, dot(right, y))
            plane = Linear(coef.reshape(-1, *shape[1:]), -dot(left, coef).reshape(shape[1:]))
            return Fit(plane, predict_linear(plane, x), _info(coef, error <= PRECISE))
        kernel, overflows = self.kernel.matrix(x) if state is None else state[:2]
        system = _System.of(kernel, weight, self.alpha)
        steps = None if state is None or len(x) <= _FEW else state.steps
        dual = system.dual(y.T, steps)
        if sample.outer.sizes is None:  # A user's weight may be 0, where its root has no derivative.
            fixed, residual = lax.stop_gradient((system, ratio(y.T - dot(dual, kernel), self.alpha, 0)))
            entering = jnp.where(weight > 0, 0, weight) * residual
            dual = with_derivative_of(dual, dual + entering - fixed.dual(dot(entering, fixed.kernel), steps))
        dual = dual.T * jnp.where(jnp.any(overflows & (weight > 0)), jnp.nan, 1)
        fitted = jnp.where(overflows, jnp.nan, dot(dual.T, kernel)).T.reshape(shape)
        accurate = self._accurate(kernel, dual, y, weight)
        if linear:
            plane = Linear(dot(x.T, dual).reshape(-1, *shape[1:]), zero)
            return Fit(plane, fitted, _info(dual, accurate), accurate & ~overflows.any())
        return Fit(
            Expansion(expansion_rows(x, weight, overflows), dual.reshape(shape), zero), fitted, _info(dual, accurate)
        )

    def _smoother(self, sample: Sample) -> Smoother:
        state = self._kernel_of(sample)
        y = columns(target_array(sample.y))
        weight = sample.weight
        if state is None:
            transform, right, error = self._primal(sample)
            smoother = Smoother.of(dot(sample.features, transform), right.T, y, error)
            return replace(smoother, info=_info(right, error <= PRECISE))
        kernel, overflows, _ = state
        system = _System.of(kernel, weight, self.alpha)
        inverse = system.factorised(jnp.diag(system.scale)) * system.scale
        inverse *= jnp.where(overflows.any(), jnp.nan, 1)
        dual = dot(inverse, y)
        smoother = Smoother.of_dual(inverse, dot(kernel, inverse), y, weight, self.alpha)
        accurate = self._accurate(kernel, dual, y, weight)
        exact = jnp.full(len(y), accurate | (self.kernel.name != "linear"))  # Only that kernel has a better way.
        return replace(smoother, exact=exact, info=_info(dual, accurate))


def kernel_ridge(
    alpha: ArrayLike = 1.0,
    kernel: KernelName = "rbf",
    gamma: ArrayLike | None = None,
    *,
    degree: int = 3,
    coef0: ArrayLike = 1.0,
) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + alpha * norm(f)**2` over the kernel's functions, with no intercept.

    `y` may have several columns. Leave-one-out takes one fit.

    Args:
        alpha: the strength of the penalty.
        kernel: "linear", "rbf", "poly", or a positive semi-definite `kernel(a, b)`, which gives the matrix between
            two sets of rows. The values of a `jax.tree_util.Partial` can be differentiated.
        gamma: the scale of the last two; by default 1 / features.
        degree: of "poly".
        coef0: the constant in "poly", 0 or more.

    Returns:
        A learner whose model has `.dual_coef` for its `.rows`, or with the linear kernel `.coef`.

    References:
        Saunders, Gammerman and Vovk (1998), "Ridge regression learning algorithm in dual variables".

    >>> round(float(kernel_ridge(1.0).fit(jax.random.key(0), [[0], [100]], [4.0, 6.0]).dual_coef[0]), 4)
    2.0
    """
    return KernelRidge(hyperparameter(alpha, "alpha"), Kernel.of(kernel, gamma, degree, coef0))
