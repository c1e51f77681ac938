"""The objective of penalised logistic regression, and its derivatives.

With K classes the unknowns are K - 1 contrasts, of shape `(K - 1, coordinates)`.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.typing import DTypeLike

from jaxrisk._numerics.blocks import Weights, holds_for_rows
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, einsum, is_stable, solve, solve_if_stable
from jaxrisk._pytree import pytree, replace

EXPLICIT = 1024  # The most unknowns for which a Hessian of several contrasts is formed.
_FEW = 16  # Up to so many classes, sums over them are written out.
LEAST_CURVATURE = 1e-26  # It keeps a basis alive where every row is fitted perfectly.


def contrasts(classes: int) -> np.ndarray:
    """`(classes, classes - 1)`, scaled so that the penalty on contrasts is scikit-learn's on coefficients."""
    return np.array([[-0.5], [0.5]]) if classes == 2 else scipy.linalg.helmert(classes).T


def damping_of(dtype: DTypeLike) -> float:
    """What keeps a Hessian with rounding errors positive definite, for each contrast."""
    return float(jnp.finfo(dtype).eps) ** 0.82


def lifted(u: jax.Array) -> jax.Array:
    """From contrasts to classes. For two, the one contrast serves."""
    return u if len(u) == 1 else dot(contrasts(len(u) + 1).astype(u.dtype), u)


def _lowered(values: jax.Array) -> jax.Array:
    return values if len(values) == 1 else dot(contrasts(len(values)).T.astype(values.dtype), values)


def _over_classes(operation: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
    """`jnp.add` or `jnp.maximum` along the first axis, which XLA reduces slowly inside a batch."""
    return reduce(operation, values) if len(values) <= _FEW else operation.reduce(values)  # type: ignore[attr-defined]


def _is_class(y: jax.Array, classes: int) -> jax.Array:
    return y == jnp.arange(classes)[:, None]


def residual_of(z: jax.Array, y: jax.Array) -> jax.Array:
    """Each row's derivative by its scores, with full relative precision when it is small."""
    if len(z) == 1:
        sign = 1 - 2 * y.astype(z.dtype)
        return sign / (1 + jnp.exp(jnp.minimum(-sign * z, 80)))
    odds, is_class = jnp.exp(z - lax.stop_gradient(_over_classes(jnp.maximum, z))), _is_class(y, len(z))
    wrong = _over_classes(jnp.add, jnp.where(is_class, 0, odds))
    return jnp.where(is_class, -wrong, odds) * (1 / _over_classes(jnp.add, odds))


def odds_against(z: jax.Array, y: jax.Array) -> jax.Array:
    """Each row's log odds of any class but its own."""
    if len(z) == 1:
        return (1 - 2 * y.astype(z.dtype)) * z[0]
    is_class = _is_class(y, len(z))
    behind = jnp.where(is_class, -jnp.inf, z - _over_classes(jnp.add, is_class * z))
    most = _over_classes(jnp.maximum, behind)
    return most + jnp.log(_over_classes(jnp.add, jnp.exp(behind - most)))


def _curvatures(probability: jax.Array) -> jax.Array:
    """Each row's second derivatives by its contrasts."""
    contrast = jnp.asarray(contrasts(len(probability)), probability.dtype)
    centred = contrast[:, :, None] - dot(contrast.T, probability)
    return _over_classes(jnp.add, probability[:, None, None] * centred[:, :, None] * centred[:, None])


def derivatives(z: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of each row's log loss by its contrasts, if all classes are present."""
    residual = residual_of(lifted(z), y)
    if len(z) == 1:
        return residual, jnp.maximum(jnp.abs(residual) * (1 - jnp.abs(residual)), LEAST_CURVATURE)[None]
    return _lowered(residual), _curvatures(jax.nn.softmax(lifted(z), axis=0))


@pytree
class Objective:
    """The objective as a function of a step `u` away from some coefficients.

    Scores `z` have a row for each class, or for two classes the one row of their difference.
    """

    design: jax.Array
    logits: jax.Array  # Scores at u = 0.
    coefs: jax.Array
    coef: jax.Array
    y: jax.Array
    weights: Weights
    penalty: jax.Array
    present: jax.Array  # The classes that have training rows. Only those compete.

    @property
    def weight(self) -> jax.Array:
        return self.weights.whole

    def _competing(self, z: jax.Array) -> jax.Array:
        return z if len(z) == 1 else jnp.where(self.present[:, None], z, -1e30)

    def moved(self, step: jax.Array) -> jax.Array:
        return einsum("kd,nd->kn", lifted(step), self.design)

    def at(self, u: jax.Array) -> jax.Array:
        return self.logits + self.moved(u)

    def residual(self, z: jax.Array) -> jax.Array:
        return residual_of(self._competing(z), self.y)

    def curvature(self, residual: jax.Array, moved: jax.Array | None = None) -> jax.Array:
        """Each row's weighted second derivative along a change of scores; by default, averaged over contrasts."""
        spread = jnp.abs(residual * (1 - jnp.abs(residual)))
        if moved is None:
            return self.weight * _over_classes(jnp.add, spread) / max(len(residual) - 1, 1)
        if len(residual) == 1:
            return self.weight * spread[0] * moved[0] ** 2
        probability = residual + _is_class(self.y, len(residual))
        mean = _over_classes(jnp.add, probability * moved)
        return self.weight * _over_classes(jnp.add, probability * (moved - mean) ** 2)

    def gradient(self, u: jax.Array, residual: jax.Array) -> jax.Array:
        return _lowered(dot(self.weight * residual, self.design)) + self._shrinkage(self.coef + dot(u, self.coefs))

    def _shrinkage(self, coef: jax.Array) -> jax.Array:
        return dot(self.penalty * coef, self.coefs.T)

    def _over_blocks(self, u: jax.Array, terms: Callable[["Objective", jax.Array], jax.Array]) -> jax.Array:
        """The weighted sum over rows of `terms(objective of a block, its scores)` times the design."""

        def one(weight: jax.Array, design: jax.Array, logits: jax.Array, y: jax.Array) -> jax.Array:
            block = replace(self, design=design, logits=logits.T, y=y)
            return dot(weight * terms(block, block.at(u)), design)

        return _lowered(self.weights.summed(one, self.design, self.logits.T, self.y))

    def slope(self, u: jax.Array) -> jax.Array:
        """The gradient, in one pass over the rows."""
        return self._over_blocks(u, Objective.residual) + self._shrinkage(self.coef + dot(u, self.coefs))

    def is_curved(self, u: jax.Array, unused: jax.Array, inverse: jax.Array | None) -> jax.Array:
        """Whether the Hessian keeps a stable share of the one that has this `inverse`. It goes by blocks too."""

        def test(design: jax.Array, logits: jax.Array, y: jax.Array, weights: Weights) -> jax.Array:
            part = replace(self, design=design, logits=logits.T, y=y, weights=weights)

            def product(step: jax.Array) -> jax.Array:
                change = part._over_blocks(u, lambda block, z: jax.jvp(block.residual, (z,), (block.moved(step),))[1])
                return change + self._shrinkage(dot(step, self.coefs)) + unused * step

            return is_stable(product, u, inverse, STABLE)

        return holds_for_rows(test, self.design, self.logits.T, self.y, self.weights)

    def ties_classes(self, z: jax.Array) -> jax.Array:
        """Whether the intercepts, which no penalty holds, have curvature of one size in all directions."""
        if len(z) == 1:
            return jnp.array(True)
        probability = self.residual(z) + _is_class(self.y, len(z))
        pairs = dot(self.weight * probability, probability.T) * ~jnp.eye(len(z), dtype=bool)
        own = pairs.sum(axis=0)
        pinned = own.max() * (jnp.diag(~self.present) + 1 / len(z))  # Absent classes, and a shift of all scores.
        return solve_if_stable(jnp.diag(own) - pairs + pinned, own[:, None], STABLE)[1]

    def cost(self, u: jax.Array) -> jax.Array:
        return jnp.sum((jnp.sqrt(self.penalty) * (self.coef + dot(u, self.coefs))) ** 2) / 2

    def value(self, u: jax.Array, z: jax.Array) -> jax.Array:
        return dot(self.weight, jax.nn.softplus(odds_against(self._competing(z), self.y))) + self.cost(u)

    def size(self, u: jax.Array, z: jax.Array) -> jax.Array:
        """What the tolerance is relative to. The floor ends a fit whose objective may tend to 0."""
        floor = jnp.where(self.penalty.any() & (self.present.sum() > 1), 0, 1e-6 * self.weight.sum())
        return dot(self.weight, jnp.abs(self.residual(z)).sum(axis=0)) + self.cost(u) + floor

    def hessian(self, z: jax.Array, unused: jax.Array) -> Callable[[jax.Array], jax.Array]:
        """As a product. It is the identity in the `unused` coordinates."""
        slope, linear = jax.linearize(self.residual, z)[1], replace(self, coef=0)
        return lambda step: linear.gradient(step, slope(self.moved(step))) + unused * step

    def inverse_hessian(self, unused: jax.Array) -> jax.Array | None:
        """At u = 0; None where the basis alone makes it the identity, or has to do."""
        k, size = len(self.coef), len(self.coef) * self.design.shape[1]
        if k == 1 or size > EXPLICIT:
            return None
        contrast = jnp.asarray(contrasts(k + 1), self.design.dtype)
        # Each pair of classes adds curvature to the difference of their scores, so no digits cancel.
        probability, (first, second) = jax.nn.softmax(self._competing(self.logits), axis=0), np.triu_indices(k + 1, 1)
        pairs = jax.vmap(Gram(self.design))(self.weight * probability[first] * probability[second])
        blocks = jnp.zeros((k + 1, k + 1, *pairs.shape[1:]), pairs.dtype).at[first, second].set(pairs)
        blocks += blocks.swapaxes(0, 1)
        blocks = jnp.eye(k + 1)[:, :, None, None] * blocks.sum(axis=0) - blocks
        blocks = einsum("ak,bl,abij->klij", contrast, contrast, blocks)
        blocks += jnp.eye(k)[:, :, None, None] * (plain_gram(self.coefs.T, self.penalty) + jnp.diag(unused))
        blocks += plain_gram(contrast, ~self.present)[:, :, None, None] * jnp.eye(len(unused))
        hessian = blocks.transpose(0, 2, 1, 3).reshape(size, size)
        return solve(hessian + damping_of(hessian.dtype) * k * jnp.eye(size), jnp.eye(size))


def present_classes(y: jax.Array, weights: Weights, classes: int) -> jax.Array:
    return lax.stop_gradient(weights).summed(lambda w, y: dot(w, jax.nn.one_hot(y, classes, dtype=w.dtype)), y) > 0
