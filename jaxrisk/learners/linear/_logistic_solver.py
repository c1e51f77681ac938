"""Penalised logistic regression by conjugate gradients, in coordinates where the Hessian is the identity.

A fit from scratch alternates between choosing such coordinates and descending, so it takes Newton steps.
A replicate starts at the all-rows solution, in its coordinates, and needs two matrix products a step.

With K classes the unknowns are K - 1 contrasts, of shape `(K - 1, coordinates)`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.typing import DTypeLike

from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import anchor
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import apply_matrix, at_root, dot, einsum, solve
from jaxrisk._pytree import pytree
from jaxrisk.learners.linear._basis import Basis

_EXPLICIT = 1024  # The most unknowns for which a Hessian of several contrasts is formed.
_ROUNDS = 40
_STEPS_IN_ROUND = 8


def contrasts(classes: int) -> np.ndarray:
    """`(classes, classes - 1)`, scaled so that the penalty on contrasts is scikit-learn's on coefficients."""
    return np.array([[-0.5], [0.5]]) if classes == 2 else scipy.linalg.helmert(classes).T


def tolerance(dtype: DTypeLike) -> float:
    """On the squared Newton decrement, relative to the size of the objective."""
    return float(jnp.finfo(dtype).eps) ** 1.3


@pytree
class Objective:
    """The objective as a function of a step `u` away from some coefficients."""

    design: jax.Array
    logits: jax.Array  # Contrasts at u = 0.
    coefs: jax.Array
    coef: jax.Array
    y: jax.Array
    weight: jax.Array
    penalty: jax.Array

    def scores(self, z: jax.Array) -> jax.Array:
        return dot(contrasts(len(z) + 1).astype(z.dtype), z)

    def at(self, u: jax.Array) -> jax.Array:
        return self.logits + dot(u, self.design.T)

    def residual(self, z: jax.Array) -> jax.Array:
        """Each row's derivative by its contrasts, with full relative precision when it is small."""
        if len(z) == 1:
            sign = 1 - 2 * self.y.astype(z.dtype)
            return sign / (1 + jnp.exp(jnp.minimum(-sign * z, 80)))
        is_class = self.y == jnp.arange(len(z) + 1)[:, None]
        wrong = jnp.where(is_class, 0, jax.nn.softmax(self.scores(z), axis=0))
        return dot(contrasts(len(z) + 1).T.astype(z.dtype), wrong - is_class * wrong.sum(axis=0))

    def curvature(self, z: jax.Array, residual: jax.Array, direction: jax.Array | None = None) -> jax.Array:
        """Each row's weighted second derivative along `direction`; by default, averaged over contrasts."""
        if len(z) == 1:
            curvature = self.weight * jnp.abs(residual[0]) * (1 - jnp.abs(residual[0]))
            return curvature if direction is None else curvature * direction[0] ** 2
        probability = jax.nn.softmax(self.scores(z), axis=0)
        if direction is None:
            return self.weight * jnp.sum(probability * (1 - probability), axis=0) / len(z)
        moved = self.scores(direction)
        return self.weight * jnp.sum(probability * (moved - jnp.sum(probability * moved, axis=0)) ** 2, axis=0)

    def gradient(self, u: jax.Array, residual: jax.Array) -> jax.Array:
        shrinkage = self.penalty * (self.coef + dot(u, self.coefs))
        return dot(self.weight * residual, self.design) + dot(shrinkage, self.coefs.T)

    def cost(self, u: jax.Array) -> jax.Array:
        return jnp.sum(self.penalty * (self.coef + dot(u, self.coefs)) ** 2) / 2

    def value(self, u: jax.Array, z: jax.Array) -> jax.Array:
        scores = self.scores(z)
        is_class = self.y == jnp.arange(len(scores))[:, None]
        behind = jnp.where(is_class, -jnp.inf, scores - jnp.sum(is_class * scores, axis=0))
        return dot(self.weight, jax.nn.softplus(jax.nn.logsumexp(behind, axis=0))) + self.cost(u)

    def size(self, u: jax.Array, z: jax.Array) -> jax.Array:
        """What the tolerance is relative to. The floor ends a fit of one class, whose objective tends to 0."""
        return dot(self.weight, jnp.abs(self.residual(z)).sum(axis=0)) + self.cost(u) + 1e-6 * self.weight.sum()

    def inverse_hessian(self) -> jax.Array | None:
        """At u = 0; None where the basis alone makes it the identity, or has to do."""
        k, size = len(self.logits), len(self.logits) * self.design.shape[1]
        if k == 1 or size > _EXPLICIT:
            return None
        contrast = contrasts(k + 1).astype(self.design.dtype)
        probability = jax.nn.softmax(self.scores(self.logits), axis=0)
        centred_contrast = contrast[:, :, None] - dot(contrast.T, probability)
        curvatures = einsum("cn,can,cbn->abn", probability * self.weight, centred_contrast, centred_contrast)
        blocks = lax.map(lambda row: dot(row[:, None, :] * self.design.T, self.design), curvatures)
        blocks += jnp.eye(k)[:, :, None, None] * plain_gram(self.coefs.T, self.penalty)
        hessian = blocks.transpose(0, 2, 1, 3).reshape(size, size)
        return solve(hessian + 1e-5 * k * jnp.eye(size), jnp.eye(size))


class _Descent(NamedTuple):
    u: jax.Array
    z: jax.Array
    residual: jax.Array
    gradient: jax.Array
    direction: jax.Array
    decrement: jax.Array
    steps: jax.Array


def descend(
    objective: Objective, u: jax.Array, inverse: jax.Array | None, size: jax.Array, steps: int, backtrack: bool
) -> tuple[_Descent, jax.Array]:
    """Polak-Ribiere steps from `u`. Returns the end, and the relative decrement at the start.

    A step goes to the minimum of the local parabola. If `backtrack`, it is shortened until the objective falls.
    """
    threshold = tolerance(u.dtype) * size

    def step(state: _Descent) -> _Descent:
        u, z, residual, gradient, direction, decrement, done = state
        moved = dot(direction, objective.design.T)
        curvature = dot(objective.curvature(z, residual, moved), jnp.ones_like(objective.design[:, 0]))
        curvature += jnp.sum(objective.penalty * dot(direction, objective.coefs) ** 2)
        # A finished fit takes steps of length 0 while the rest of its batch goes on.
        length = jnp.where(decrement > threshold, -jnp.sum(gradient * direction) / curvature, 0)
        if backtrack:
            ceiling = objective.value(u, z) * (1 + 1e-5)
            length = lax.while_loop(
                lambda t: (objective.value(u + t * direction, z + t * moved) > ceiling) & (t > 0),
                lambda t: t / 4,
                jnp.minimum(length, 1e6),
            )
        u, z = u + length * direction, z + length * moved
        residual = objective.residual(z)
        new = objective.gradient(u, residual)
        scaled = apply_matrix(inverse, new)
        direction = jnp.maximum(jnp.sum(scaled * (new - gradient)) / decrement, 0) * direction - scaled
        direction = jnp.where(jnp.sum(direction * new) < 0, direction, -scaled)
        return _Descent(u, z, residual, new, direction, jnp.sum(new * scaled), done + 1)

    z = objective.at(u)
    gradient = objective.gradient(u, objective.residual(z))
    scaled = apply_matrix(inverse, gradient)
    first = _Descent(u, z, objective.residual(z), gradient, -scaled, jnp.sum(gradient * scaled), jnp.int32(0))
    last = lax.while_loop(lambda s: any_in_batch(s.decrement > threshold) & (s.steps < steps), step, first)
    return last, first.decrement / size


def differentiable(objective: Objective, u: jax.Array, inverse: jax.Array | None) -> jax.Array:
    return at_root(_stationarity, u, objective, inverse)


def _stationarity(u: jax.Array, objective: Objective) -> jax.Array:
    return objective.gradient(u, objective.residual(objective.at(u)))


@pytree
class Coordinates:
    """Coordinates around some coefficients, and the best point `u` found in them. None has a derivative."""

    basis: Basis
    coef: jax.Array
    intercept: jax.Array  # At the basis's anchor.
    inverse: jax.Array | None
    u: jax.Array
    converged: jax.Array

    def objective(self, x: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array) -> Objective:
        logits = dot(self.coef, (x - self.basis.anchor).T) + self.intercept[:, None]
        return Objective(self.basis.design(x), logits, self.basis.coefs, self.coef, y, weight, penalty)

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        coef, intercept = self.basis.model(u)
        return self.coef + coef, self.intercept + intercept


@jax.jit(static_argnums=4)
def minimise(x: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array, classes: int) -> Coordinates:
    """The fit from scratch. It has converged when fresh coordinates find next to nothing left to do."""
    x, weight, penalty = lax.stop_gradient((x, weight, penalty))
    origin, (k, d) = anchor(x, weight), (classes - 1, x.shape[1])
    zero = jnp.zeros((k, d + 1), x.dtype)

    def one_round(state: tuple[Coordinates, jax.Array]) -> tuple[Coordinates, jax.Array]:
        coef, intercept = state[0].model(state[0].u)
        old = Coordinates(state[0].basis, coef, intercept, None, zero, jnp.array(False)).objective(
            x, y, weight, penalty
        )
        # The floor keeps a basis alive where every row is fitted perfectly.
        curvature = old.curvature(old.logits, old.residual(old.logits)) + 1e-20 * weight
        basis = Basis.of(x, curvature, penalty, origin)
        objective = Coordinates(basis, coef, intercept, None, zero, jnp.array(False)).objective(x, y, weight, penalty)
        inverse, size = objective.inverse_hessian(), objective.size(zero, objective.logits)
        steps = _STEPS_IN_ROUND if k == 1 or inverse is not None else 20 * _STEPS_IN_ROUND
        end, at_start = descend(objective, zero, inverse, size, steps, backtrack=True)
        converged = at_start < 100 * tolerance(x.dtype)
        u = jnp.where(jnp.isnan(at_start), jnp.nan, end.u)
        return Coordinates(basis, coef, intercept, inverse, u, converged), jnp.where(
            jnp.isnan(at_start), _ROUNDS, state[1] + 1
        )

    blank = Basis(origin, jnp.zeros_like(origin), jnp.zeros((), x.dtype), jnp.zeros((d + 1, d), x.dtype))
    inverse = jnp.eye(zero.size, dtype=x.dtype) if k > 1 and zero.size <= _EXPLICIT else None
    first = Coordinates(blank, zero[:, 1:], zero[:, 0], inverse, zero, jnp.array(False))
    return lax.while_loop(lambda s: ~s[0].converged & (s[1] < _ROUNDS), one_round, (first, jnp.int32(0)))[0]
