"""The smooth fit from scratch, which keeps its digits on any features and says what went wrong.

Each round finds a `Basis` in which the Hessian at the present coefficients is the identity, judges the Newton step
there, and descends. A quadratic loss needs one round, whose step is its closed form.
"""

from typing import NamedTuple, cast

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, by_blocks
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.conditioning import PRECISE
from jaxrisk._numerics.gram import Gram, single_gram
from jaxrisk._numerics.linalg import apply_matrix, dot, is_stable, probe, solve, solve_scaled
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.span import Span, is_large
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.learners.linear import _objective
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._design import Whitened
from jaxrisk.learners.linear._family import LEAST_CURVATURE, Family
from jaxrisk.learners.linear._features import Features
from jaxrisk.learners.linear._objective import Objective, hessian_times, least_gain, value
from jaxrisk.learners.linear._regression import Regression, Solution
from jaxrisk.learners.linear._smooth import Conjugate, at_minimum, longest, minimise

_ROUNDS = 40
_STEPS_IN_ROUND = 8
_PROBE_STEPS = 2000
_EXPLICIT = 1024  # The most unknowns for which a coupled Hessian is formed.
_CONDITIONED = 1e-4  # The least eigenvalue of a scaled Hessian that can do without a basis.
_FLAT = 0.8  # The flatness at which steps stall,
_NEARLY_FLAT = 0.25  # and that at which rounding moves `eta` by about 0.01.
_SEPARATED_LOSS = 3e-9  # Where a fit without a minimum stops: the separated rows' loss, about as in statsmodels.


@pytree
class Coordinates:
    """A basis round some coefficients, and the best point `u` found in it. None has a derivative."""

    basis: Basis
    coef: jax.Array
    level: jax.Array  # At the features' anchor.
    inverse: jax.Array | None  # Of the Hessian at u = 0, unless the basis makes that the identity or has to do.
    u: jax.Array
    info: dict[str, jax.Array]

    def objective(self, family: Family, x: jax.Array, weight: jax.Array, strength: jax.Array) -> Objective[Whitened]:
        rows = by_blocks(self.basis.design, x, weight)
        offset = None if family.is_quadratic else _eta(family, self.coef, self.level, x)
        design = Whitened(Gram(rows), offset, Gram(self.basis.coefs.T), self.coef, strength, self.basis.unused)
        return Objective(family, design, Weights.of(weight))

    def model(self, u: jax.Array) -> tuple[jax.Array, jax.Array]:
        coef, level = self.basis.model(u)
        return self.coef + coef, self.level + level


def _eta(family: Family, coef: jax.Array, level: jax.Array, x: jax.Array) -> jax.Array:
    return dot(family.lifted(coef), x.T) + family.lifted(level)[:, None]


def _damping() -> float:
    """What keeps a Hessian with rounding errors positive definite, for each row of `u`."""
    return float(xp.finfo(float).eps) ** 0.82


def _has_inverse(family: Family, u: jax.Array) -> bool:
    return family.is_coupled and u.size <= _EXPLICIT


def _inverse_hessian(objective: Objective[Whitened], curvature: Tree, u: jax.Array) -> jax.Array:
    hessian = objective.design.system(curvature, objective.weight, objective.pins)
    if objective.family.contrasts is not None:  # No coefficient of an absent class has curvature.
        hessian += xp.kron(objective.pins, xp.diag(xp.arange(u.shape[1]) > 0))
    identity = xp.eye(u.size, dtype=u.dtype)
    return solve(hessian + _damping() * len(u) * identity, identity)


def _flatness(objective: Objective[Whitened], u: jax.Array, inverse: jax.Array | None) -> jax.Array:
    """The damping's share of the curvature, in a direction that has far less than the basis expects."""
    if inverse is not None:
        share = _damping() * len(u) * inverse
        weakest = dot(dot(probe(inverse[0]), share), share)
        return xp.norm(dot(weakest, share)) / xp.norm(weakest)
    if not objective.family.is_coupled:
        return xp.zeros((), u.dtype)
    hessian = hessian_times(objective, u, objective.design.offset)
    lacks_class = objective.family.contrasts is not None and xp.any(objective.pins)
    return (xp.logical_not(lacks_class) & ~is_stable(hessian, u, None, _damping(), _PROBE_STEPS)).astype(u.dtype)


def _slack(objective: Objective[Whitened], u: jax.Array, eta: jax.Array, size: jax.Array) -> jax.Array:
    """By which rounding may seem to raise the objective."""
    return 1e-5 * (xp.abs(value(objective, u, eta)) + size)


def _improved(objective: Objective[Whitened], start: Coordinates) -> Coordinates:
    """One round in fresh coordinates. The fit has converged if these find next to nothing left to do.

    Along a direction that only well-fitted rows determine, the objective is an exponential tail: all but flat, yet
    each Newton step moves their `eta` by 1. So a small gain is not enough. The step must be small too.
    Without a penalty such a tail has no end, and the rows are separated.
    """
    family = objective.family
    design = objective.design
    weight = objective.weight
    zero = start.u
    eta = cast(jax.Array, design.offset)
    slope, curvature = family.derivatives(eta)
    inverse = _inverse_hessian(objective, curvature, zero) if _has_inverse(family, zero) else None
    gradient = objective.gradient(zero, slope)
    newton = -apply_matrix(inverse, gradient)
    gain = -xp.sum(gradient * newton)
    change = design.moved(family.lifted(newton))
    size = _objective.size(objective, zero, eta)

    # The leverages of the rows that determine a direction add up to about 1.
    variance = curvature.of_rows + LEAST_CURVATURE
    leverage = weight * variance * by_blocks(lambda rows: dot(rows**2, xp.ones_like(rows[0])), design.gram.rows)
    motion = xp.max(change**2, axis=0)
    moves = xp.minimum(motion, 1)
    slides = dot(leverage, moves) > 1e-3
    is_slight = xp.minimum(variance, ratio(gain, dot(weight, motion), 1)) < 1e-2
    in_tail = dot(leverage, xp.where(variance < 1e-7, 1, moves * is_slight)) > 0.2
    underflows = dot(leverage, variance < 10 * LEAST_CURVATURE) > 0.2
    flatness = _flatness(objective, zero, inverse)

    is_level = gain < 100 * least_gain(size, np.float32)
    separated = is_level & ~design.strength.any() & ((flatness > _FLAT) | in_tail)
    converged = separated | (is_level & (flatness > _FLAT)) | ((gain < 100 * least_gain(size)) & ~slides)
    imprecise = ~separated & ((flatness > _NEARLY_FLAT) | underflows | (start.basis.error > PRECISE))

    least = xp.where(separated, xp.inf, xp.where(is_level & slides, 1e-3 * gain, least_gain(size)))
    steps = 20 * _STEPS_IN_ROUND if family.is_coupled and inverse is None else _STEPS_IN_ROUND
    slack = _slack(objective, zero, eta, size)
    u = minimise(objective, Conjugate(inverse, least, slack), zero, steps).u
    # Further steps down an endless tail would follow rounding errors, so one long step goes to the place to stop.
    jump = xp.clip(xp.log(gain / _SEPARATED_LOSS), 0, xp.minimum(longest(weight, eta, change), 10))
    falls = value(objective, jump * newton, eta + jump * change) < value(objective, zero, eta) + slack
    u = xp.where(separated & falls & (dot(leverage, motion) < 100), jump * newton, u)

    matters = ~family.is_trivial
    info = {"converged": converged, "separated": separated & matters, "imprecise": imprecise & matters}
    return replace(start, inverse=inverse, u=xp.where(xp.isnan(gain), xp.nan, u), info=info)


def _first_round(
    family: Family, x: jax.Array, weight: jax.Array, strength: jax.Array, span: Span, zero: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Coefficients and intercepts after a round from 0, where the Hessian follows from the span's triangle.

    It is a preconditioner here, which spares large data a Gram matrix and a design. If it is too ill-conditioned
    for that, they stay 0.
    """
    rows, features = x.shape
    shift = dot(weight, x) / weight.sum()
    eta = xp.zeros((family.outputs, rows), x.dtype)
    curvature = dot(weight, family.derivatives(eta)[1].of_rows) / weight.sum()
    hessian = curvature * dot(span.triangle.T, span.triangle) + xp.diag(strength)
    hessian = xp.block_diag(curvature * weight.sum(), hessian)
    inverse = solve_scaled(hessian, xp.eye(features + 1, dtype=x.dtype), _CONDITIONED)[0]
    columns = Gram(xp.pad(x - shift, ((0, 0), (1, 0)), constant_values=1))
    design = Whitened(columns, None, Gram(xp.eye(features, features + 1, 1, x.dtype)), 0.0, strength, zero[0])
    objective = Objective(family, design, Weights.of(weight))
    size = _objective.size(objective, zero, eta)
    u = minimise(
        objective, Conjugate(inverse, least_gain(size), _slack(objective, zero, eta, size)), zero, _STEPS_IN_ROUND
    ).u
    u = xp.where(xp.isfinite(u).all(), u, 0)
    return u[:, 1:], u[:, 0] - dot(u[:, 1:], shift)


@jit()
def _in_rounds(
    family: Family, x: jax.Array, weight: jax.Array, strength: jax.Array, span: Span, zero: jax.Array
) -> Coordinates:
    family, x, weight, strength, span = xp.stop_gradient((family, x, weight, strength, span))

    def one_round(state: tuple[Coordinates, jax.Array, jax.Array, jax.Array]) -> Tree:
        last, coef, level, rounds = state
        curvature = family.derivatives(_eta(family, coef, level, x))[1]
        basis = Basis.of(x, weight * (curvature.of_rows + LEAST_CURVATURE), strength, span, reweighted=True)
        start = replace(last, basis=basis, coef=coef, level=level, u=zero)
        end = _improved(start.objective(family, x, weight, strength), start)
        return end, *end.model(end.u), xp.where(xp.isnan(end.u).any(), _ROUNDS, rounds + 1)

    start = _first_round(family, x, weight, strength, span, zero) if is_large(x) else (zero[:, 1:], zero[:, 0])
    inverse = xp.eye(zero.size, dtype=x.dtype) if _has_inverse(family, zero) else None
    info = dict.fromkeys(("converged", "separated", "imprecise"), xp.array(False))
    first = Coordinates(Basis.blank(x), *start, inverse, zero, info)
    return xp.while_loop(
        lambda state: ~state[0].info["converged"] & (state[-1] < _ROUNDS), one_round, (first, *start, xp.int32(0))
    )[0]


class Minimum(NamedTuple):
    """A fit from scratch, with all that replicates could use of it."""

    features: Features
    coordinates: Coordinates
    objective: Objective[Whitened]
    u: jax.Array  # With its derivative.

    @staticmethod
    def of(regression: Regression) -> "Minimum":
        family, penalty, sample = regression
        features = Features.of(sample, penalty.l2)
        data = family, features.x, sample.weight, features.penalty(sample, penalty.l2)
        zero = xp.zeros((regression.unknown_rows, 1 + features.x.shape[1]), sample.weight.dtype)
        if not family.is_quadratic:
            coordinates = _in_rounds(*data, features.span, zero)
            objective = coordinates.objective(*data)
            u = at_minimum(objective, Conjugate(coordinates.inverse, 0.0), coordinates.u)
            return Minimum(features, coordinates, objective, u)
        basis = Basis.of(*data[1:], features.span)
        coordinates = Coordinates(basis, zero[:, 1:], zero[:, 0], None, zero, {"imprecise": basis.error > PRECISE})
        objective = coordinates.objective(*data)
        design = objective.design
        matrix = single_gram(design.gram.rows, sample.weight) + design.penalty_matrix
        u = solve(matrix, design.sums(sample.weight * family.y.T).T).T
        return Minimum(features, replace(coordinates, u=xp.stop_gradient(u)), objective, u)

    def solution(self) -> Solution:
        family = self.objective.family
        weight = self.objective.weight
        coef, level = map(family.lifted, self.coordinates.model(self.u))
        eta = self.objective.predict(self.u)
        residual_size = family.residual_size(eta, weight)
        info = dict(self.coordinates.info)
        info["imprecise"] |= self.features.is_noisy(coef, residual_size) & ~family.is_trivial
        if "converged" in info:
            info["converged"] &= family.is_convex(eta, weight)
        return Solution(self.features.of_source(coef), level, self.features.origin, eta, info, None, residual_size)

    def degrees_of_freedom(self) -> jax.Array:
        """The effective number of parameters: the trace of the data's share of the Hessian."""
        objective = self.objective
        design = objective.design
        curvature = objective.family.derivatives(objective.predict(self.u))[1]
        bare = replace(design, strength=0 * design.strength, unused=0 * design.unused)
        of_data = bare.system(curvature, objective.weight, None)
        shares = solve(design.system(curvature, objective.weight, objective.pins), of_data)
        return xp.trace(shares) * (self.u.size // len(shares))
