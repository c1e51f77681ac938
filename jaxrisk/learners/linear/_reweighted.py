"""Penalised likelihoods with one output.

The plain path takes damped Newton steps, each in a basis of its own. A replicate starts from the all-rows
predictions, and takes its Hessians from products that the batch shares.
"""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.conditioning import PRECISE, lengths
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import at_root, dot, solve
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.learners._protocol import Fit, Sample
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._features import Features, linear_model
from jaxrisk.learners.linear._newton import SETTLED, newton
from jaxrisk.learners.linear._systems import Coupled, Curvature, Problem, own_part

_ROUNDS = 100
_LEAST_CURVATURE = 1e-20
_FLAT = 1e-4  # In units of one row's weight: a gain below this, from a step that is still long, shows an endless slope.


class Outcome(Protocol):
    """Targets as a pytree, with the convex loss of predictions `z` of shape `(1, n)`."""

    def value(self, z: jax.Array, weight: jax.Array) -> jax.Array: ...

    def derivatives(self, z: jax.Array) -> tuple[jax.Array, Curvature]: ...


def _derivatives(z: jax.Array, outcome: Outcome) -> tuple[jax.Array, Curvature]:
    return outcome.derivatives(z)


@pytree
class _Local:
    """The objective as a function of a step `u` in a basis, away from some coefficients."""

    basis: Basis
    design: jax.Array
    z: jax.Array
    coef: jax.Array
    outcome: Outcome
    weight: jax.Array
    penalty: jax.Array

    def at(self, u: jax.Array) -> jax.Array:
        return self.z + dot(u, self.design.T)

    def value(self, u: jax.Array) -> jax.Array:
        cost = jnp.sum((jnp.sqrt(self.penalty) * (self.coef + dot(u, self.basis.coefs))) ** 2) / 2
        return self.outcome.value(self.at(u), self.weight) + cost

    def pinned(self, curvature: Curvature) -> jax.Array:
        """1 for the coordinates that change nothing. A coupled loss does not feel the intercept."""
        return self.basis.unused.at[0].set(isinstance(curvature, Coupled))


def _gradient(u: jax.Array, local: _Local) -> jax.Array:
    slope, curvature = local.outcome.derivatives(local.at(u))
    shrinkage = dot(local.penalty * (local.coef + dot(u, local.basis.coefs)), local.basis.coefs.T)
    return dot(local.weight * slope, local.design) + shrinkage + local.pinned(curvature) * u


def _hessian(local: _Local, curvature: Curvature) -> jax.Array:
    """The basis makes it the identity, but for a coupling of the rows."""
    eye = jnp.eye(local.design.shape[1], dtype=local.z.dtype)
    if not isinstance(curvature, Coupled):
        return eye
    return (eye - curvature.excess(local.design.T)).at[0, 0].add(1) + 20 * jnp.finfo(eye.dtype).eps * eye


@pytree
class Minimum:
    """The best step `u` in the last basis, which lies round `coef` and `level`. None has a derivative."""

    basis: Basis
    coef: jax.Array
    level: jax.Array  # The prediction at the features' anchor.
    u: jax.Array
    info: dict[str, jax.Array]

    def local(self, x: jax.Array, outcome: Outcome, weight: jax.Array, penalty: jax.Array) -> _Local:
        z = dot(self.coef, x.T) + self.level[:, None]
        return _Local(self.basis, self.basis.design(x, weight), z, self.coef, outcome, weight, penalty)

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        coef, level = self.basis.model(u)
        return self.coef + coef, self.level + level


@jit()
def _minimise(features: Features, outcome: Outcome, weight: jax.Array, penalty: jax.Array) -> Minimum:
    features, outcome, weight, penalty = lax.stop_gradient((features, outcome, weight, penalty))
    x, eps, unit = features.x, jnp.finfo(weight.dtype).eps, weight.sum() / jnp.sum(weight > 0)
    zero = jnp.zeros((1, x.shape[1] + 1), x.dtype)

    def one_round(state: tuple[Minimum, jax.Array]) -> tuple[Minimum, jax.Array]:
        coef, level = state[0].model(state[0].u)
        curvature = outcome.derivatives(dot(coef, x.T) + level[:, None])[1]
        rows = weight * (own_part(curvature).ravel() + _LEAST_CURVATURE)
        start = replace(
            state[0], basis=Basis.of(x, rows, penalty, features.span, reweighted=True), coef=coef, level=level
        )
        local = start.local(x, outcome, weight, penalty)
        gradient = _gradient(zero, local)
        step = -solve(_hessian(local, curvature), gradient.T).T
        # The leverages of the rows that determine a direction add up to about 1.
        moves = jnp.minimum(dot(step, local.design.T)[0] ** 2, 1)
        motion = dot(rows, jnp.where(rows > 0, jnp.sum(local.design**2, axis=1) * moves, 0))
        separated = ~penalty.any() & (-jnp.sum(gradient * step) < _FLAT * unit) & (motion > 0.05)
        ceiling = local.value(zero) + 100 * eps * (jnp.abs(local.value(zero)) + weight.sum())
        length = lax.while_loop(
            lambda t: ~(local.value(t * step) <= ceiling) & (t > 1e-12), lambda t: t / 2, jnp.ones_like(unit)
        )
        info = {
            "converged": separated | (motion < 100 * eps),
            "separated": separated,
            "imprecise": ~separated & (start.basis.error > PRECISE),
        }
        stuck = ~(length > 1e-12)
        return replace(start, u=jnp.where(stuck, 0, length * step), info=info), jnp.where(stuck, _ROUNDS, state[1] + 1)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(Basis.of, x, weight, penalty, features.span))
    info = dict.fromkeys(("converged", "separated", "imprecise"), jnp.array(False))
    first = Minimum(blank, zero[:, 1:], zero[:, 0], zero, info)
    return lax.while_loop(lambda s: ~s[0].info["converged"] & (s[1] < _ROUNDS), one_round, (first, jnp.int32(0)))[0]


def _residual_size(outcome: Outcome, z: jax.Array, weight: jax.Array) -> jax.Array:
    """On the scale of `z`. Counts near a million leave a thousandth, and even a perfect fit is allowed some."""
    slope, curvature = outcome.derivatives(lax.stop_gradient(z))
    sizes = lengths(jnp.stack([slope.ravel(), own_part(curvature).ravel()], axis=1), weight)
    return jnp.clip(ratio(sizes[0], sizes[1], 1), 1e-4, 1)


def reweighted_fit(sample: Sample, outcome: Outcome, strength: jax.Array) -> Fit:
    """The `Linear` model that minimises the outcome's loss plus `sum(strength * coef**2) / 2`."""
    features = Features.of(sample, strength)
    data = outcome, sample.weight, features.penalty(sample)
    minimum = _minimise(features, *data)
    local = minimum.local(features.x, *data)
    u = at_root(_gradient, minimum.u, local, None)
    coef, level = minimum.model(u)
    z = local.at(u)
    model, coarse = features.model(sample, coef, level, _residual_size(outcome, z, sample.weight), (), shared=False)
    return Fit(model, z[0], minimum.info | {"imprecise": minimum.info["imprecise"] | coarse})


def newton_fit(sample: Sample, problem: Problem, start: jax.Array) -> Fit:
    """The same from the normal equations, whose `y` is the outcome. It is not exact if those fail."""
    u, z, exact = newton(_derivatives, problem, start, jnp.asarray(SETTLED, start.dtype))
    model, coarse = linear_model(sample, problem.coef(u).T, u[:, 0], problem.origin, 1.0, ())
    return Fit(model, z[0], {"converged": exact, "separated": jnp.array(False), "imprecise": coarse}, exact)


def freedom(sample: Sample, outcome: Outcome, strength: jax.Array) -> jax.Array:
    """The effective number of parameters of that fit."""
    features = Features.of(sample, strength)
    data: Tree = outcome, sample.weight, features.penalty(sample)
    minimum = _minimise(features, *data)
    local = minimum.local(features.x, *data)
    curvature = outcome.derivatives(local.at(minimum.u))[1]
    idle = plain_gram(local.basis.coefs.T, local.penalty) + jnp.diag(local.pinned(curvature))
    return len(idle) - jnp.trace(solve(_hessian(local, curvature), idle))
