"""Ridge regression and least squares."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.blocks import Weights, are_many, by_blocks, holds_for_rows
from jaxrisk._numerics.branching import any_in_batch, when
from jaxrisk._numerics.conditioning import PRECISE, STABLE, anchor, lengths, nonzero
from jaxrisk._numerics.gram import Gram, plain_gram, single_gram
from jaxrisk._numerics.linalg import dot, is_stable, iterate, solve, solve_if_stable
from jaxrisk._numerics.span import stability_floor
from jaxrisk._pytree import Flag, Tree, pytree, replace
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample, Unshared, exact_if_whole
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._smoother import Path, Smoother
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._features import (
    Features,
    checked_strength,
    gaussian_likelihood,
    is_wide,
    linear_model,
    residual_spread,
)
from jaxrisk.learners.linear._newton import newton
from jaxrisk.learners.linear._ridge_path import ridge_path
from jaxrisk.learners.linear._systems import Dual, Products, Rows, Shared, problem_of

_MANY = 64  # With more features, and far more rows still, iterating costs less than a Gram matrix.
_SOME, _EVEN = 16, 1e-3  # So it does with this many, if the rows are many and none has more leverage than this.
_SETTLED = 1e-4  # Of the targets' spread: the most that a last step of refinement may move a fitted value.

Solution = tuple[jax.Array, jax.Array, jax.Array]  # Coefficients, intercepts and fitted values, by target.


@pytree
class _System:
    """The normal equations of some weights, in a basis of their own."""

    basis: Basis
    rows: jax.Array  # The design, then the targets less their anchor, `y_origin`.
    y_origin: jax.Array
    y_spread: jax.Array
    matrix: jax.Array
    sums: jax.Array  # The right-hand side.

    @staticmethod
    def of(features: Features, sample: Sample) -> "_System":
        y, weight = columns(sample.y), sample.weight
        penalty, y_origin = features.penalty(sample), anchor(y, weight)
        basis = Basis.of(features.x, weight, penalty, features.span)
        rows = by_blocks(lambda x, w, y: jnp.hstack([basis.design(x, w), y - y_origin]), features.x, weight, y)
        gram, size = single_gram(rows, weight), len(basis.coefs)
        matrix = gram[:size, :size] + plain_gram(basis.coefs.T, penalty) + jnp.diag(basis.unused)
        return _System(basis, rows, y_origin, lengths(y - y_origin, weight / weight.sum()), matrix, gram[:size, size:])

    @property
    def design(self) -> jax.Array:
        return self.rows[:, : len(self.matrix)]

    @property
    def y(self) -> jax.Array:
        return self.rows[:, len(self.matrix) :]

    def leverage(self, weight: jax.Array) -> jax.Array:
        """As the basis makes the matrix the identity."""
        in_design = (jnp.arange(self.rows.shape[1]) < len(self.matrix)).astype(weight.dtype)
        return weight * by_blocks(lambda rows: dot((rows * in_design) ** 2, in_design), self.rows)

    def smoother(self, weight: jax.Array) -> Smoother:
        right = dot(self.design, solve(self.matrix, jnp.eye(len(self.matrix)))) * weight[:, None]
        return Smoother.of(self.design, right, self.y, self.basis.error)

    def solution(self, u: jax.Array) -> Solution:
        coef, intercept = self.basis.model(u.T)
        fitted = dot(jnp.pad(u.T, ((0, 0), (0, u.shape[1]))), self.rows.T)  # Or the design would be copied.
        return coef, intercept + self.y_origin, fitted + self.y_origin[:, None]


@pytree
class _State:
    features: Features
    system: _System
    table: jax.Array | None  # Of the system's rows, so that their Gram matrix holds the right-hand side too.
    penalty: Gram
    floor: jax.Array
    shareable: Flag
    start: jax.Array  # The all-rows solution, without a derivative.
    even: jax.Array | None  # Whether all leverages are small. None if the sizes alone decide how to solve.

    def solve(self, weights: Weights, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A replicate's coordinates, and whether the basis suits it."""
        n, size = self.system.design.shape
        if self.even is not None:
            u, stable = lax.cond(any_in_batch(~self.even), self.eliminated, self.iterated, weights, penalty)
        else:
            u, stable = (self.iterated if _MANY < size < n // 8 else self.eliminated)(weights, penalty)
        return u, stable & self.shareable

    def eliminated(self, weights: Weights, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        gram, size = Gram(self.system.rows, self.table)(weights), len(self.system.matrix)
        matrix = gram[:size, :size] + self.penalty(penalty) + jnp.diag(self.system.basis.unused)
        return solve_if_stable(matrix, gram[:size, size:], self.floor)

    def iterated(self, weights: Weights, penalty: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Without forming the matrix. It is so near the identity that a few products lead from the all-rows fit."""
        rows, basis, start = self.system.rows, self.system.basis, self.start
        size, targets = start.shape

        def product(rows: jax.Array, weights: Weights, penalty: jax.Array, u: jax.Array) -> jax.Array:
            """Entries of `u` past the coordinates multiply the targets."""
            whole = jnp.pad(u, (0, size + targets - len(u)))
            fitted = weights.summed(lambda weight, block: dot(dot(whole, block.T) * weight, block), rows)[:size]
            return fitted + dot(dot(u[:size], basis.coefs) * penalty, basis.coefs.T) + u[:size] * basis.unused

        def curved(rows: jax.Array, weights: Weights) -> jax.Array:
            return is_stable(
                partial(product, *lax.stop_gradient((rows, weights, penalty))), start[:, 0], None, self.floor
            )

        def solved(start: jax.Array, target: jax.Array) -> jax.Array:
            rhs = jnp.where(stable, product(rows, weights, penalty, jnp.concatenate([-start, target])), 0)
            slack = jnp.clip(jnp.linalg.norm(start) / nonzero(jnp.linalg.norm(lax.stop_gradient(rhs))), 1, 100)
            return start + iterate(partial(product, rows, weights, penalty), rhs, slack=slack)

        stable = holds_for_rows(curved, rows, weights)
        return jax.vmap(solved)(start.T, jnp.eye(targets, dtype=start.dtype)).T, stable


def _derivatives(z: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    return z - y, jnp.ones((), z.dtype)


@pytree
class Ridge(BaseLearner):
    alpha: jax.Array

    _follows_affine = _follows_mixing = _shares_without_y = _ignores_constants = True
    _predicts_affinely = True
    _takes_unshared = True

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | Shared | Unshared | None:
        if sample.mixing is not None or (sample.y_varies and not (is_wide(sample) and jnp.ndim(self.alpha) == 0)):
            return Products.of(sample) or Unshared()
        if is_wide(sample) and jnp.ndim(self.alpha) == 0:
            return Rows.of(sample)
        if is_wide(sample) and sample.affine is not None:
            return None
        features = Features.of(sample, self.alpha)
        system = _System.of(features, sample)
        table, penalty = Gram.of(system.rows).table, Gram.of(system.basis.coefs.T)
        floor, shareable = stability_floor(system.basis.error), features.shareable(sample.weight)
        start = lax.stop_gradient(solve(system.matrix, system.sums))
        undecided = are_many(len(sample.weight)) and _SOME < len(start) <= _MANY
        even = system.leverage(sample.weight).max() < _EVEN if undecided else None
        return _State(features.without_rows(), system, table, penalty, floor, shareable, start, even)

    def _by_newton(self, shared: Shared | None, sample: Sample) -> Fit:
        sample = shared.mixed(sample) if isinstance(shared, Products) else sample
        y, shape = columns(target_array(sample.y)), sample.y.shape
        y_origin = lax.stop_gradient(y[jnp.argmax(sample.weight)])
        y = y - y_origin
        problem = problem_of(shared, sample, y.T, checked_strength(self.alpha, sample))
        spread = lengths(y, sample.weight / sample.weight.sum())
        u, z, exact = newton(_derivatives, problem, jnp.zeros_like(y.T), lax.stop_gradient(_SETTLED * spread[:, None]))
        spread = residual_spread(y - z.T, sample.weight, spread) if sample.whole else spread
        model, coarse = linear_model(sample, problem.coef(u).T, u[:, 0] + y_origin, problem.origin, spread, shape[1:])
        return Fit(model, (z.T + y_origin).reshape(shape), {"imprecise": coarse}, exact)

    def _train(self, state: _State | Shared | Unshared | None, key: jax.Array, sample: Sample) -> Fit:
        if isinstance(state, Shared | Unshared):
            return exact_if_whole(
                self, self._by_newton(state if isinstance(state, Shared) else None, sample), key, sample
            )
        shape, exact = target_array(sample.y).shape, cast(Flag, True)
        features = Features.of(sample, self.alpha) if state is None else state.features
        system = _System.of(features, sample) if state is None else state.system
        spread = system.y_spread
        if state is None or sample.whole:
            coef, intercept, fitted = system.solution(solve(system.matrix, system.sums))
            spread = residual_spread(columns(sample.y) - fitted.T, sample.weight, spread)
        else:
            u, exact = state.solve(sample.weights, features.penalty(sample))
            coef, intercept, fitted = system.solution(u)
        model, coarse = features.model(sample, coef, intercept, spread, shape[1:], exact is not True)
        return Fit(model, fitted.T.reshape(shape), {"imprecise": coarse | (system.basis.error > PRECISE)}, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _smoother(self, state: _State | Rows, sample: Sample) -> Smoother:
        if isinstance(state, _State):
            return state.system.smoother(sample.weight)
        y, weight = columns(target_array(sample.y)), sample.weight
        dual = cast(Dual, problem_of(state, sample, y.T, self.alpha))
        excess = jnp.pad(jnp.diag(-weight), ((0, 0), (1, 0)))  # Of targets that are 1 for one row each.
        u, stable = dual.step(dual.system(jnp.ones_like(weight)), excess, jnp.maximum(dual.floor, STABLE))
        hat = dot(u[:, 1:], dual.products) + u[:, :1]
        smoother = Smoother.of_dual(u[:, 1:].T, hat.T, y - anchor(y, weight), weight, self.alpha)
        left, right = (jnp.pad(side, ((0, 0), (0, 1))) for side in (smoother.left, smoother.right))  # As a basis has.
        smoother = replace(smoother, left=left, right=right, info={"imprecise": jnp.array(False)})
        return when(~stable, lambda: _System.of(Features.of(sample, self.alpha), sample).smoother(weight), smoother)

    def _path(self, sample: Sample) -> Path | None:
        return None if jnp.ndim(self.alpha) > 1 or is_wide(sample) else ridge_path(self.alpha, sample)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        system = _System.of(Features.of(sample, self.alpha), sample)
        trace = jnp.trace(solve(system.matrix, plain_gram(system.design, sample.weight)))
        return gaussian_likelihood(fit.prediction, sample, trace * system.y.shape[1])


def ridge(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) + sum(alpha * coef**2)`, with a free intercept.

    Args:
        alpha: a number or one penalty for each feature; 0 gives least squares.

    Returns:
        A learner whose model has `.coef`, of shape `(features,)` or `(features, targets)`, and `.intercept`.

    References:
        Hoerl and Kennard (1970), "Ridge regression: biased estimation for nonorthogonal problems".

    >>> round(float(ridge(2.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    1.0
    """
    return Ridge(hyperparameter(alpha, "alpha", vector=True))
