"""Any smooth loss with an elastic-net penalty, from products with the rows alone.

Proximal steps choose the features, and Newton steps among those settle the coefficients. Every fit starts from 0: a
start at the all-rows fit would let the test rows choose among equal solutions.

The unknowns `u` have a row for each output: its intercept, then the coefficients of the standardised features.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import anchor, least_square, lengths, subtract
from jaxrisk._numerics.linalg import at_root, conjugate_gradients, dot, probe
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Flag, Number, Tree, choose, pytree, static
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Sample
from jaxrisk.learners.linear._features import linear_model

_ROUNDS, _PROXIMAL_STEPS, _CONJUGATE_STEPS, _HALVINGS = 300, 30, 60, 8
# In units of the floating type's precision: what keeps a step finite if active features are collinear,
_DAMPING = 0.03
_GAIN = 100  # and the share of the objective that a last step may promise.

RowLoss = Callable[[jax.Array, Tree], tuple[jax.Array, jax.Array]]  # From `z` and `y`: each row's loss, and its slopes.


class Anchored(NamedTuple):
    """The source less a point among the rows. It is the shared work."""

    origin: jax.Array
    rows: jax.Array
    squares: jax.Array
    least_square: jax.Array

    @staticmethod
    def of(sample: Sample) -> "Anchored":
        origin = anchor(sample.source, sample.weight)
        rows = subtract(sample.source, origin)
        return Anchored(origin, rows, rows**2, least_square(rows))


@pytree
class _Problem:
    rows: jax.Array
    shift: jax.Array
    factor: jax.Array  # The features are `(rows - shift) * factor`.
    mass: jax.Array
    y: Tree
    l1: jax.Array  # For each entry of `u`,
    l2: jax.Array  # and for each of its columns.
    loss: RowLoss = static()

    def predictions(self, u: jax.Array) -> jax.Array:
        coef = u[:, 1:] * self.factor
        return dot(coef, self.rows.T) + (u[:, 0] - dot(coef, self.shift))[:, None]

    def sums(self, slope: jax.Array) -> jax.Array:
        total = dot(slope, self.mass)[:, None]
        return jnp.hstack([total, (dot(slope * self.mass, self.rows) - total * self.shift) * self.factor])

    def gradient(self, u: jax.Array) -> jax.Array:
        """Of the smooth part."""
        return self.sums(self.loss(self.predictions(u), self.y)[1]) + self.l2 * u

    def value(self, u: jax.Array) -> jax.Array:
        losses = jnp.where(self.mass > 0, self.loss(self.predictions(u), self.y)[0], 0)
        return dot(losses, self.mass) + jnp.sum(self.l1 * jnp.abs(u) + self.l2 * u**2 / 2)

    def largest_eigenvalue(self) -> jax.Array:
        """A little above that of the features' correlations."""

        def turn(_: jax.Array, v: jax.Array) -> jax.Array:
            return self.sums(self.predictions(v / jnp.linalg.norm(v)))

        return 1.3 * jnp.maximum(
            jnp.linalg.norm(lax.fori_loop(0, 12, turn, probe(self.l2[None]) + 0 * self.mass[0])), 1
        )


def _proximal(problem: _Problem, u: jax.Array, length: jax.Array) -> jax.Array:
    """FISTA with restarts."""

    def step(_: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        old, ahead, age = state
        moved = ahead - length * problem.gradient(ahead)
        new = moved - jnp.clip(moved, -length * problem.l1, length * problem.l1)
        age = jnp.where(jnp.sum((ahead - new) * (new - old) / length) > 0, 0, age + 1)
        return new, new + age / (age + 3) * (new - old), age

    return lax.fori_loop(0, _PROXIMAL_STEPS, step, (u, u, 0 * u[0, 0]))[0]


def _is_free(problem: _Problem, u: jax.Array) -> jax.Array:
    return (u != 0) | (problem.l1 == 0)


def _newton(problem: _Problem, u: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step among the features that are in. Those whose signs it would change leave.

    Also the share of the objective that the full step promised to gain.
    """
    free, eps = _is_free(problem, u), jnp.finfo(u.dtype).eps
    gradient, hessian = jax.linearize(problem.gradient, u)
    excess = free * (gradient + problem.l1 * jnp.sign(u))

    def product(row: jax.Array) -> jax.Array:
        return (free * hessian(row.reshape(u.shape))).reshape(1, -1) + _DAMPING * eps * row

    slack = 1e-3 / (10 * eps)
    step = conjugate_gradients(product, -excess.reshape(1, -1), _CONJUGATE_STEPS, slack=slack)[0].reshape(u.shape)
    reach = jnp.where((u * step < 0) & (problem.l1 > 0), -u / step, jnp.inf)

    def tried(turn: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The last trial goes just as far as the first sign that changes, which cannot fail on a quadratic."""
        length = jnp.where(turn < _HALVINGS, 0.5**turn, jnp.minimum(reach.min(), 1))
        trial = jnp.where(reach <= length, 0, u + length * step)
        value = problem.value(trial)
        return choose(value < best[1], (trial, value * (1 - 8 * eps)), best)

    value = problem.value(u)
    best = lax.fori_loop(0, _HALVINGS + 1, tried, (u, value * (1 + 8 * eps)))[0]
    return best, -jnp.sum(excess * step) / (2 * (value + 1e3 * eps))


def _minimised(problem: _Problem, curvature: float) -> tuple[jax.Array, jax.Array]:
    """`curvature` is the most that a row's loss has. Also whether the optimality conditions hold to rounding."""
    length, eps = 1 / (curvature * problem.largest_eigenvalue() + problem.l2), jnp.finfo(problem.mass.dtype).eps

    def tolerance(u: jax.Array) -> jax.Array:
        """The rounding of the slopes themselves, and what that of the predictions adds."""
        slope = problem.loss(problem.predictions(u), problem.y)[1]
        spread = lengths(slope.T, problem.mass).max()
        return eps * (
            20 * spread + 2 * jnp.minimum(curvature, spread + (curvature == 1)) * (1 + jnp.abs(u).sum(axis=1).max())
        )

    def one_round(state: Tree) -> Tree:
        old, done, rounds = state
        u = _proximal(problem, old, length)
        u, gain = _newton(problem, u)
        gradient = problem.gradient(u)
        excess = jnp.where(u != 0, jnp.abs(gradient + problem.l1 * jnp.sign(u)), jnp.abs(gradient) - problem.l1)
        return jnp.where(done, old, u), done | ((excess.max() <= tolerance(u)) & (gain < _GAIN * eps)), rounds + 1

    first = jnp.zeros_like(problem.l1), jnp.array(False), jnp.int32(0)
    return lax.while_loop(
        lambda s: any_in_batch(~s[1] & jnp.isfinite(s[0]).all()) & (s[2] < _ROUNDS), one_round, first
    )[:2]


def _stationarity(step: jax.Array, args: tuple[_Problem, jax.Array]) -> jax.Array:
    problem, u = args
    free = _is_free(problem, u)
    gradient = problem.gradient(u + free * step) + problem.l1 * jnp.sign(u)
    # The trace of damping keeps the derivative finite when active features are collinear.
    return jnp.where(free, gradient + 4 * jnp.finfo(u.dtype).eps * step, step)


class SparseFit(NamedTuple):
    model: Linear  # With an axis for the outputs.
    z: jax.Array  # (outputs, n)
    info: dict[str, jax.Array]
    exact: Flag


def sparse_fit(
    shared: Anchored | None,
    sample: Sample,
    loss: RowLoss,
    y: Tree,
    outputs: int,
    curvature: float,
    l1: Number,
    l2: Number,
) -> SparseFit:
    """Minimise the weighted mean of `loss`, plus `sum(l1 * abs(coef) + l2 * coef**2 / 2)`, with free intercepts."""
    mass, is_plain = sample.weight / sample.weight.sum(), shared is None or sample.whole
    origin, rows, squares, least = shared or Anchored.of(sample)
    shift, square = dot(mass, rows), dot(mass, squares)
    # Far from the shared origin, the difference of squares loses digits.
    exact: Flag = is_plain or jnp.all((square >= least) & (square - shift**2 >= 0.1 * square))
    scale = lax.stop_gradient(lengths(rows - shift, mass) if is_plain else safe_sqrt(square - shift**2))
    factor = ratio(jnp.ones_like(scale), scale, 0)
    unit = factor if sample.affine is None else factor * sample.affine.scale
    l1 = jnp.pad(jnp.broadcast_to(jnp.where(scale > 0, l1 * unit, 1), (outputs, len(unit))), ((0, 0), (1, 0)))
    l2 = jnp.pad(l2 * unit * unit, (1, 0))
    problem = _Problem(rows, lax.stop_gradient(shift), factor, mass, y, l1, l2, loss)
    u, converged = _minimised(lax.stop_gradient(problem), curvature)
    u += _is_free(problem, u) * at_root(_stationarity, 0 * u, (problem, u), None)
    coef = u[:, 1:] * factor
    model, coarse = linear_model(sample, coef.T, u[:, 0] - dot(coef, problem.shift), origin, 1.0, (outputs,))
    return SparseFit(model, problem.predictions(u), {"converged": converged, "imprecise": coarse}, exact)
