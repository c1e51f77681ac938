"""Penalised logistic regression by conjugate gradients, in coordinates where the Hessian is the identity.

A fit from scratch alternates between choosing such coordinates and descending, so it takes Newton steps.
A replicate starts at the all-rows solution, in its coordinates, and needs two matrix products a step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxrisk._numerics.blocks import Weights, by_blocks
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.conditioning import PRECISE, nonzero
from jaxrisk._numerics.linalg import apply_matrix, at_root, dot, is_stable, probe, solve_scaled
from jaxrisk._numerics.span import Span, is_large
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._logistic_objective import (
    EXPLICIT,
    LEAST_CURVATURE,
    Objective,
    damping_of,
    lifted,
    present_classes,
)

_ROUNDS = 40
_STEPS_IN_ROUND = 8
_PROBE_STEPS = 2000
_FREE_MOVE = 15  # Of a logit in one step, whatever its size.
_CONDITIONED = 1e-4  # The least eigenvalue of a scaled Hessian that can do without a basis.
_FLAT, _NEARLY_FLAT = 0.8, 0.25  # Flatness at which steps stall, and at which rounding moves a logit by about 0.01.
_SEPARATED_LOSS = 3e-9  # Where a fit without a minimum stops: the separated rows' loss, about as in statsmodels.


def tolerance(dtype: DTypeLike) -> float:
    """On the squared Newton decrement, relative to the size of the objective."""
    return float(jnp.finfo(dtype).eps) ** 1.3


class _Descent(NamedTuple):
    u: jax.Array
    z: jax.Array
    residual: jax.Array
    gradient: jax.Array
    direction: jax.Array
    decrement: jax.Array
    steps: jax.Array


def _longest(objective: Objective, z: jax.Array, moved: jax.Array) -> jax.Array:
    """The multiple of a step that takes no training row's score much beyond twice its size.

    Rows that are fitted perfectly have no curvature left, so nothing else would hold back a step that moves only them.
    """
    return 1 / jnp.max(jnp.where(objective.weight > 0, jnp.abs(moved) / (_FREE_MOVE + jnp.abs(z)), 0))


def descend(
    objective: Objective, u: jax.Array, inverse: Tree, threshold: jax.Array, steps: int, backtrack: bool
) -> _Descent:
    """Polak-Ribiere steps from `u`, until the squared decrement is below `threshold`.

    A step goes to the minimum of the local parabola. If `backtrack`, it is shortened until the objective falls.
    """

    def step(state: _Descent) -> _Descent:
        u, z, residual, gradient, direction, decrement, done = state
        moved = objective.moved(direction)
        curvature = dot(objective.curvature(residual, moved), jnp.ones_like(objective.design[:, 0]))
        curvature += jnp.sum((jnp.sqrt(objective.penalty) * dot(direction, objective.coefs)) ** 2)
        # A finished fit takes steps of length 0 while the rest of its batch goes on.
        length = jnp.where(decrement > threshold, -jnp.sum(gradient * direction) / curvature, 0)
        if backtrack:
            ceiling = objective.value(u, z) * (1 + 1e-5)
            length = lax.while_loop(
                lambda t: (objective.value(u + t * direction, z + t * moved) > ceiling) & (t > 0),
                lambda t: t / 4,
                jnp.minimum(length, jnp.minimum(_longest(objective, z, moved), 1e6)),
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
    return lax.while_loop(lambda s: any_in_batch(s.decrement > threshold) & (s.steps < steps), step, first)


def quasi_newton(
    objective: Objective, u: jax.Array, inverse: jax.Array | None, threshold: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    """BFGS steps from close to the minimum, which keep nothing for each row. Also the squared decrement at the end."""

    def step(state: Tree) -> Tree:
        point, move, old, inverse, decrement, done = state
        gradient = objective.slope((point + move).reshape(u.shape)).ravel()
        change = gradient - old
        bent, mapped = dot(move, change), dot(inverse, change)
        unit = jnp.where(bent > 0, move / bent, 0)
        half = jnp.outer((bent + dot(change, mapped)) / 2 * unit - mapped, unit)
        inverse += half + half.T
        newton = -dot(inverse, gradient)
        decrement = jnp.abs(dot(gradient, newton))
        return point + move, jnp.where(decrement > threshold, newton, 0), gradient, inverse, decrement, done + 1

    gradient = objective.slope(u).ravel()  # Apart from the rest, since a batch shares the scores at the start.
    inverse = jnp.eye(u.size, dtype=u.dtype) if inverse is None else inverse
    newton = -dot(inverse, gradient)
    decrement = -dot(gradient, newton)
    first = u.ravel(), jnp.where(decrement > threshold, newton, 0), gradient, inverse, decrement, jnp.int32(0)
    end = lax.while_loop(lambda s: any_in_batch(s[4] > threshold) & (s[5] < steps), step, first)
    return end[0].reshape(u.shape), end[4]


def differentiable(objective: Objective, u: jax.Array, inverse: jax.Array | None) -> jax.Array:
    return at_root(_stationarity, u, objective, inverse)


def _stationarity(u: jax.Array, objective: Objective) -> jax.Array:
    return objective.slope(u)


@pytree
class Coordinates:
    """Coordinates around some coefficients, and the best point `u` found in them. None has a derivative."""

    basis: Basis
    coef: jax.Array
    intercept: jax.Array  # At the features' anchor.
    inverse: jax.Array | None
    u: jax.Array
    info: dict[str, jax.Array]

    def objective(self, x: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array) -> Objective:
        logits = dot(lifted(self.coef), x.T) + lifted(self.intercept)[:, None]
        design, weights = by_blocks(self.basis.design, x, weight), Weights.of(weight)
        present = present_classes(y, weights, len(self.u) + 1)
        return Objective(design, logits, self.basis.coefs, self.coef, y, weights, penalty, present)

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        coef, intercept = self.basis.model(u)
        return self.coef + coef, self.intercept + intercept


def _flatness(objective: Objective, basis: Basis, inverse: jax.Array | None) -> jax.Array:
    """The damping's share of the curvature, where some contrast has least in a direction in which others have more."""
    k, damping = len(objective.coef), damping_of(basis.coefs.dtype)
    if inverse is not None:
        share = damping * k * inverse
        weakest = dot(dot(probe(inverse[0]), share), share)
        return jnp.linalg.norm(dot(weakest, share)) / jnp.linalg.norm(weakest)
    if k == 1:
        return jnp.zeros((), basis.coefs.dtype)
    hessian, like = objective.hessian(objective.logits, basis.unused), jnp.tile(basis.unused, (k, 1))
    return (objective.present.all() & ~is_stable(hessian, like, None, damping, _PROBE_STEPS)).astype(like.dtype)


def _improved(objective: Objective, curvature: jax.Array, start: Coordinates) -> Coordinates:
    """One round of descent in fresh coordinates. The fit has converged if these find next to nothing left to do.

    Along a direction that only well-fitted rows determine, the objective is an exponential tail: all but flat, yet
    each Newton step moves their logits by 1. So a small gradient is not enough. The step must be small too.
    Without a penalty such a tail has no end, and the classes are separated.
    """
    basis, zero, inverse = start.basis, start.u, objective.inverse_hessian(start.basis.unused)
    gradient, size = _stationarity(zero, objective), objective.size(zero, objective.logits)
    newton = -apply_matrix(inverse, gradient)
    decrement, moved = -jnp.sum(gradient * newton), objective.moved(newton)
    # The leverages of the rows that determine a direction add up to about 1.
    leverage, motion = (
        curvature * by_blocks(lambda rows: dot(rows**2, jnp.ones_like(rows[0])), objective.design),
        jnp.max(moved**2, axis=0),
    )
    variance, moves = curvature / nonzero(objective.weight), jnp.minimum(motion, 1)
    sliding, flatness = dot(leverage, moves) > 1e-3, _flatness(objective, basis, inverse)
    flat = flatness > _FLAT
    in_tail = dot(leverage, jnp.where(variance < 1e-7, 1, moves * (variance < 1e-2))) > 0.2
    underflows = dot(leverage, variance < 10 * LEAST_CURVATURE) > 0.2

    level = decrement < 100 * tolerance(np.float32) * size
    separated = level & ~objective.penalty.any() & (flat | in_tail)
    converged = separated | (level & flat) | ((decrement < 100 * tolerance(zero.dtype) * size) & ~sliding)
    imprecise = ~separated & ((flatness > _NEARLY_FLAT) | underflows | (basis.error > PRECISE))

    threshold = jnp.where(level & sliding, 1e-3 * decrement, tolerance(zero.dtype) * size)
    steps = _STEPS_IN_ROUND if len(zero) == 1 or inverse is not None else 20 * _STEPS_IN_ROUND
    u = descend(objective, zero, inverse, jnp.where(separated, jnp.inf, threshold), steps, backtrack=True).u
    # Further steps down an endless tail would follow rounding errors, so one long step goes to the place to stop.
    jump = jnp.clip(
        jnp.log(decrement / _SEPARATED_LOSS), 0, jnp.minimum(_longest(objective, objective.logits, moved), 10)
    )
    rise = objective.value(jump * newton, objective.logits + jump * moved) / objective.value(zero, objective.logits)
    u = jnp.where(separated & (rise < 1 + 1e-5) & (dot(leverage, motion) < 100), jump * newton, u)

    several = objective.present.sum() > 1  # One class alone is predicted whatever the coefficients.
    info = {"converged": converged, "separated": separated & several, "imprecise": imprecise & several}
    return replace(start, inverse=inverse, u=jnp.where(jnp.isnan(decrement), jnp.nan, u), info=info)


def _first_round(
    x: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array, span: Span, classes: int
) -> tuple[jax.Array, jax.Array]:
    """Coefficients and intercepts after a round from zero, where the Hessian follows from the span's triangle.

    It is a preconditioner here, which spares large data a Gram matrix and a design. If it is too ill-conditioned
    for that, they stay zero.
    """
    (n, d), k, shift = x.shape, classes - 1, dot(weight, x) / weight.sum()
    curvature = 1 / 4 if k == 1 else 1 / classes
    hessian = curvature * dot(span.triangle.T, span.triangle) + jnp.diag(penalty)
    hessian = jax.scipy.linalg.block_diag(curvature * weight.sum(), hessian)
    inverse = solve_scaled(hessian, jnp.eye(d + 1, dtype=x.dtype), _CONDITIONED)[0]
    design, weights = jnp.pad(x - shift, ((0, 0), (1, 0)), constant_values=1), Weights.of(weight)
    zero, coefs = jnp.zeros((k, d + 1), x.dtype), jnp.eye(d + 1, d, -1, x.dtype)
    logits, present = jnp.zeros((len(lifted(zero)), n), x.dtype), present_classes(y, weights, classes)
    objective = Objective(design, logits, coefs, zero[:, 1:], y, weights, penalty, present)
    threshold = tolerance(x.dtype) * objective.size(zero, logits)
    u = descend(objective, zero, inverse, threshold, _STEPS_IN_ROUND, backtrack=True).u
    u = jnp.where(jnp.isfinite(u).all(), u, 0)
    return u[:, 1:], u[:, 0] - dot(u[:, 1:], shift)


@jit(static_argnums=5)
def minimise(
    x: jax.Array, y: jax.Array, weight: jax.Array, penalty: jax.Array, span: Span, classes: int
) -> Coordinates:
    """The fit from scratch."""
    x, weight, penalty, span = lax.stop_gradient((x, weight, penalty, span))
    k, d = classes - 1, x.shape[1]
    zero = jnp.zeros((k, d + 1), x.dtype)

    def one_round(state: tuple[Coordinates, jax.Array]) -> tuple[Coordinates, jax.Array]:
        coef, intercept = state[0].model(state[0].u)
        start = replace(state[0], coef=coef, intercept=intercept, u=zero)
        old = start.objective(x, y, weight, penalty)
        curvature = old.curvature(old.residual(old.logits)) + LEAST_CURVATURE * weight
        start = replace(start, basis=Basis.of(x, curvature, penalty, span, reweighted=True))
        end = _improved(start.objective(x, y, weight, penalty), curvature, start)
        return end, jnp.where(jnp.isnan(end.u).any(), _ROUNDS, state[1] + 1)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(Basis.of, x, weight, penalty, span))
    inverse = jnp.eye(zero.size, dtype=x.dtype) if k > 1 and zero.size <= EXPLICIT else None
    info = dict.fromkeys(("converged", "separated", "imprecise"), jnp.array(False))
    start = _first_round(x, y, weight, penalty, span, classes) if is_large(x) else (zero[:, 1:], zero[:, 0])
    first = Coordinates(blank, *start, inverse, zero, info)
    return lax.while_loop(lambda s: ~s[0].info["converged"] & (s[1] < _ROUNDS), one_round, (first, jnp.int32(0)))[0]
