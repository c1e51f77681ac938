"""Penalised logistic regression by conjugate gradients, in coordinates where the Hessian is the identity.

A fit from scratch alternates between choosing such coordinates and descending, so it takes Newton steps.
A replicate starts at the all-rows solution, in its coordinates, and needs two matrix products a step.

With K classes the unknowns are K - 1 contrasts, of shape `(K - 1, coordinates)`.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from jax.typing import DTypeLike

from jaxrisk._numerics.blocks import Weights, by_blocks, holds_for_rows
from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import PRECISE, STABLE, nonzero
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import apply_matrix, at_root, dot, einsum, is_stable, probe, solve, solve_scaled
from jaxrisk._numerics.span import Span, is_large
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.learners.linear._basis import Basis

_EXPLICIT = 1024  # The most unknowns for which a Hessian of several contrasts is formed.
_FEW = 16  # Up to so many classes, sums over them are written out.
_ROUNDS = 40
_STEPS_IN_ROUND = 8
_PROBE_STEPS = 2000
_CONDITIONED = 1e-4  # The least eigenvalue of a scaled Hessian that can do without a basis.
_LEAST_CURVATURE = 1e-26  # It keeps a basis alive where every row is fitted perfectly.
_SEPARATED_LOSS = 3e-9  # Where a fit without a minimum stops: the separated rows' loss, about as in statsmodels.


def contrasts(classes: int) -> np.ndarray:
    """`(classes, classes - 1)`, scaled so that the penalty on contrasts is scikit-learn's on coefficients."""
    return np.array([[-0.5], [0.5]]) if classes == 2 else scipy.linalg.helmert(classes).T


def tolerance(dtype: DTypeLike) -> float:
    """On the squared Newton decrement, relative to the size of the objective."""
    return float(jnp.finfo(dtype).eps) ** 1.3


def _damping(dtype: DTypeLike) -> float:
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


def _residual(z: jax.Array, y: jax.Array) -> jax.Array:
    """Each row's derivative by its scores, with full relative precision when it is small."""
    if len(z) == 1:
        sign = 1 - 2 * y.astype(z.dtype)
        return sign / (1 + jnp.exp(jnp.minimum(-sign * z, 80)))
    odds, is_class = jnp.exp(z - lax.stop_gradient(_over_classes(jnp.maximum, z))), _is_class(y, len(z))
    wrong = _over_classes(jnp.add, jnp.where(is_class, 0, odds))
    return jnp.where(is_class, -wrong, odds) * (1 / _over_classes(jnp.add, odds))


def _odds_against(z: jax.Array, y: jax.Array) -> jax.Array:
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
    residual = _residual(lifted(z), y)
    if len(z) == 1:
        return residual, jnp.maximum(jnp.abs(residual) * (1 - jnp.abs(residual)), _LEAST_CURVATURE)[None]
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
        return _residual(self._competing(z), self.y)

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

    def cost(self, u: jax.Array) -> jax.Array:
        return jnp.sum((jnp.sqrt(self.penalty) * (self.coef + dot(u, self.coefs))) ** 2) / 2

    def value(self, u: jax.Array, z: jax.Array) -> jax.Array:
        return dot(self.weight, jax.nn.softplus(_odds_against(self._competing(z), self.y))) + self.cost(u)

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
        if k == 1 or size > _EXPLICIT:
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
        return solve(hessian + _damping(hessian.dtype) * k * jnp.eye(size), jnp.eye(size))


class _Descent(NamedTuple):
    u: jax.Array
    z: jax.Array
    residual: jax.Array
    gradient: jax.Array
    direction: jax.Array
    decrement: jax.Array
    steps: jax.Array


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


def present_classes(y: jax.Array, weights: Weights, classes: int) -> jax.Array:
    return lax.stop_gradient(weights).summed(lambda w, y: dot(w, jax.nn.one_hot(y, classes, dtype=w.dtype)), y) > 0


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


def _is_flat(objective: Objective, basis: Basis, inverse: jax.Array | None) -> jax.Array:
    """Whether some contrast has next to no curvature in a direction in which others have."""
    k, damping = len(objective.coef), _damping(basis.coefs.dtype)
    if inverse is not None:
        share = damping * k * inverse  # Its eigenvalues are the damping's shares of the curvature.
        weakest = dot(dot(probe(inverse[0]), share), share)
        return jnp.linalg.norm(dot(weakest, share)) > 0.8 * jnp.linalg.norm(weakest)
    if k == 1:
        return jnp.array(False)
    hessian, like = objective.hessian(objective.logits, basis.unused), jnp.tile(basis.unused, (k, 1))
    return objective.present.all() & ~is_stable(hessian, like, None, damping, _PROBE_STEPS)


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
    sliding, flat = dot(leverage, moves) > 1e-3, _is_flat(objective, basis, inverse)
    in_tail = dot(leverage, jnp.where(variance < 1e-7, 1, moves * (variance < 1e-2))) > 0.2
    underflows = dot(leverage, variance < 10 * _LEAST_CURVATURE) > 0.2

    level = decrement < 100 * tolerance(np.float32) * size
    separated = level & ~objective.penalty.any() & (flat | in_tail)
    converged = separated | (level & flat) | ((decrement < 100 * tolerance(zero.dtype) * size) & ~sliding)
    imprecise = ~separated & (flat | underflows | (basis.error > PRECISE))

    threshold = jnp.where(level & sliding, 1e-3 * decrement, tolerance(zero.dtype) * size)
    steps = _STEPS_IN_ROUND if len(zero) == 1 or inverse is not None else 20 * _STEPS_IN_ROUND
    u = descend(objective, zero, inverse, jnp.where(separated, jnp.inf, threshold), steps, backtrack=True).u
    # Further steps down an endless tail would follow rounding errors, so one long step goes to the place to stop.
    jump = jnp.clip(jnp.log(decrement / _SEPARATED_LOSS), 0, 10)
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


@jax.jit(static_argnums=5)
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
        curvature = old.curvature(old.residual(old.logits)) + _LEAST_CURVATURE * weight
        start = replace(start, basis=Basis.of(x, curvature, penalty, span, reweighted=True))
        end = _improved(start.objective(x, y, weight, penalty), curvature, start)
        return end, jnp.where(jnp.isnan(end.u).any(), _ROUNDS, state[1] + 1)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(Basis.of, x, weight, penalty, span))
    inverse = jnp.eye(zero.size, dtype=x.dtype) if k > 1 and zero.size <= _EXPLICIT else None
    info = dict.fromkeys(("converged", "separated", "imprecise"), jnp.array(False))
    start = _first_round(x, y, weight, penalty, span, classes) if is_large(x) else (zero[:, 1:], zero[:, 0])
    first = Coordinates(blank, *start, inverse, zero, info)
    return lax.while_loop(lambda s: ~s[0].info["converged"] & (s[1] < _ROUNDS), one_round, (first, jnp.int32(0)))[0]
