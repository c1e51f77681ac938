"""Two ways to minimise `u' correlation u / 2 - cross' u + penalty' |u|`: a quick one, and one that keeps its digits.

Every fit starts from 0. A lasso can have many solutions, and a start at the all-rows fit would let the test
rows choose among them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.conditioning import PRECISE, STABLE, Rounding
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import at_root, dot, inverse_root, solve_if_stable

_STEPS = 2_000, 50_000  # The least and the most that the quick way is given, at 200 for each feature.
_TOLERANCE = 4  # On the optimality conditions, in units of the rounding error of a gradient.
_PIVOTS = 20  # For each coefficient that can be non-zero.


class Solution(NamedTuple):
    u: jax.Array
    converged: jax.Array
    imprecise: jax.Array


class Correlation(NamedTuple):
    """The features' correlation matrix: `matrix` itself, or for wide data `matrix' diag(mass) matrix`."""

    matrix: jax.Array
    mass: jax.Array | None

    def times(self, u: jax.Array) -> jax.Array:
        if self.mass is None:
            return jnp.sum(self.matrix * u[:, None], axis=0)
        return dot(self.mass * dot(self.matrix, u), self.matrix)

    def lipschitz(self) -> jax.Array:
        """A bound on the largest eigenvalue: the fourth root of the sum of all fourth powers."""
        square = self.matrix
        if self.mass is not None:
            rows = jnp.sqrt(self.mass)[:, None] * self.matrix
            square = dot(rows, rows.T)
        return jnp.maximum(jnp.sum(dot(square, square) ** 2) ** 0.25, 1)

    def varies(self) -> jax.Array:
        return (jnp.diagonal(self.matrix) if self.mass is None else dot(self.mass, jnp.abs(self.matrix))) > 0

    def solve(self, among: jax.Array, b: jax.Array, floor: jax.Array, copies: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`solve_if_stable` among some features. If `copies` are allowed, only the first of each counts."""
        place: slice | jax.Array = slice(None)
        matrix, few = self.matrix, among.sum() <= len(self.matrix)
        if self.mass is not None:
            place = jnp.argsort(~among)[: len(matrix)]
            matrix, among = plain_gram(matrix[:, place], self.mass), among[place]
        repeats = jnp.triu(jnp.abs(matrix) > 1 - _TOLERANCE * jnp.finfo(matrix.dtype).eps, 1) & among[:, None]
        among &= ~(copies & repeats.any(axis=0))
        matrix = jnp.where(among & among[:, None], matrix, jnp.eye(len(among)))
        x, stable = solve_if_stable(matrix, (among * b[place])[:, None], floor)
        return jnp.zeros_like(b).at[place].set(x[:, 0]), few & stable


class _Descent(NamedTuple):
    u: jax.Array
    extrapolated: jax.Array
    age: jax.Array  # Steps since the momentum was last dropped.
    excess: jax.Array
    steps: jax.Array


def proximal(correlation: Correlation, cross: jax.Array, penalty: jax.Array) -> Solution:
    """FISTA with restarts, until the optimality conditions hold to rounding.

    That settles the solution only if the features in it, and those whose penalty rounding hides, are not collinear.
    """
    lipschitz, tolerance = correlation.lipschitz(), _TOLERANCE * jnp.finfo(cross.dtype).eps
    steps = np.clip(200 * len(cross), *_STEPS)

    def step(state: _Descent) -> _Descent:
        moved = state.extrapolated + (cross - correlation.times(state.extrapolated)) / lipschitz
        u = moved - jnp.clip(moved, -penalty / lipschitz, penalty / lipschitz)
        age = jnp.where(jnp.sum((state.extrapolated - u) * (u - state.u)) > 0, 0, state.age + 1)
        excess = jnp.max(lipschitz * (jnp.abs(u - state.extrapolated) - tolerance / 4 * jnp.abs(u))) - tolerance
        return _Descent(u, u + age / (age + 3) * (u - state.u), age, excess, state.steps + 1)

    zero, one = jnp.zeros_like(cross), jnp.ones_like(cross[0])
    last = lax.while_loop(
        lambda s: (s.excess > 0) & (s.steps < steps), step, _Descent(zero, zero, 0 * one, one, jnp.int32(0))
    )
    u, error = last.u, tolerance * (1 + lipschitz * jnp.abs(last.u).max() / 4)
    weak = correlation.varies() & (PRECISE * penalty < error)
    slope = cross - correlation.times(u)
    residual = jnp.sqrt(jnp.maximum(1 - jnp.sum(u * (slope + cross)), 10 * error))
    floor = jnp.maximum(STABLE, error / (PRECISE * residual))
    copies = ~weak.any() & (residual > 0.1)
    newton, settled = correlation.solve(weak | (u != 0), slope - penalty * jnp.sign(u), floor, copies)
    u = jnp.where(jnp.all(jnp.sign(u + newton) == jnp.sign(u)), u + newton, u)
    return Solution(u, (last.excess <= 0) & settled, jnp.array(False))


def _moved(u: jax.Array, sign: jax.Array, step: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Go `most` times `step`, or until a coefficient reaches 0 and leaves. Also whether one did."""
    reach = jnp.where(sign * step < 0, jnp.maximum(-u / step, 0), jnp.inf)
    leaves = (jnp.arange(len(u)) == jnp.argmin(reach)) & (reach < most)
    return jnp.where(leaves, 0, u + jnp.minimum(reach.min(), most) * step), jnp.where(leaves, 0, sign), leaves.any()


class _Split(NamedTuple):
    """Each column as a combination of the active ones, and a remainder that is 0 if it is within the resolution."""

    root: jax.Array  # Of the inverse of the active columns' Gram matrix.
    combination: jax.Array
    rest: jax.Array
    error: jax.Array  # The length of the rounding errors that a column and its combination bring.

    @staticmethod
    def of(rows: jax.Array, resolution: jax.Array, place: jax.Array, used: jax.Array) -> "_Split":
        active = rows[:, place] * used
        root = inverse_root(jnp.concatenate([active, jnp.diag(~used)])) * used
        inverse = dot(root, dot(active, root).T)
        combination = dot(inverse, rows)
        combination += dot(inverse, rows - dot(active, combination))  # A second pass restores the lost digits.
        rest = rows - dot(active, combination)
        limit = jnp.sqrt(resolution**2 + dot(resolution[place] ** 2, combination**2))
        free = jnp.linalg.norm(rest, axis=0) > limit
        # The target and the dependent columns decide which feature leaves, so they get a wider margin.
        return _Split(root, combination, rest * free, limit * jnp.where(free.at[-1].set(False), 0.1, 0.5))


def pivoted(rows: jax.Array, rounding: Rounding, penalty: jax.Array) -> Solution:
    """The active-set method of Osborne, Presnell and Turlach (2000), on `rows` whose last column is the target.

    A dependent column has no remainder, so even a penalty far below rounding decides between collinear features.
    """
    d, slots = len(penalty), min(len(rows), len(penalty))
    penalty = jnp.maximum(penalty, 1e-30)  # Without one, take the limit of a vanishing penalty.

    def pivot(state: tuple[Solution, jax.Array, jax.Array]) -> tuple[Solution, jax.Array, jax.Array]:
        (u, _, _), sign, steps = state
        place = jnp.argsort(sign == 0)[:slots]
        root, raw, rest, error = _Split.of(rows, rounding.resolution, place, sign[place] != 0)
        length, sensitivity = jnp.linalg.norm(rest, axis=0), jnp.linalg.norm(root, axis=1)
        # Rounding errors must not decide which features enter and leave, or the same one would do both for ever.
        free, doubt = length > 0, sensitivity[:, None] * error
        combination = raw * (jnp.abs(raw) > doubt)

        # Go to the best point with these signs, unless a coefficient leaves on the way.
        push = (penalty * sign)[place]
        shrinkage = dot(root, dot(push, root))
        goal, best = (zero.at[place].set(part[:, d] - shrinkage) for part in (combination, raw))
        u, sign, blocked = _moved(u, sign, goal - u, jnp.ones_like(u[0]))

        # From there, bring in the feature whose slope most exceeds its penalty.
        slope = (dot(rest[:, d], rest) + dot(push, combination))[:d]
        slack = free * (error * length[d] + free[d] * error[d] * length)
        slack = (slack + dot(jnp.abs(push), doubt * (free | (combination != 0))))[:d] + 1e-4 * penalty
        excess = jnp.where(sign == 0, jnp.abs(slope) - penalty, -1)
        new = jnp.argmax(excess - slack)
        enters, toward = ~blocked & (excess > slack)[new], jnp.sign(slope[new])
        step = toward * zero.at[place].set(-combination[:, new]).at[new].set(1)
        entered = _moved(u, sign.at[new].set(toward), step, excess[new] / length[new] ** 2)

        drops = jnp.any(~free[:d] & (sign == 0) & (rounding.noise[:d] > 0))
        imprecise = (jnp.max(rounding.noise[place] * sensitivity) > PRECISE) | (drops & rounding.vanishing[:d].any())
        u, sign = jnp.where(enters, entered[0], jnp.where(blocked, u, best)), jnp.where(enters, entered[1], sign)
        return Solution(u, ~blocked & ~enters & jnp.isfinite(u).all(), imprecise), sign, steps + 1

    zero, no = jnp.zeros_like(penalty), jnp.array(False)
    return lax.while_loop(
        lambda s: ~s[0].converged & (s[2] < _PIVOTS * (slots + 1)) & jnp.isfinite(s[0].u).all(),
        pivot,
        (Solution(zero, no, no), zero, jnp.int32(0)),
    )[0]


def _stationarity(step: jax.Array, args: tuple[Correlation, jax.Array, jax.Array, jax.Array]) -> jax.Array:
    correlation, cross, penalty, u = args
    gradient = correlation.times(u + (u != 0) * step) - cross + penalty * jnp.sign(u)
    # The trace of damping keeps the derivative finite when active features are collinear.
    return jnp.where(u != 0, gradient + 4 * jnp.finfo(u.dtype).eps * step, step)


def differentiable(correlation: Correlation, cross: jax.Array, penalty: jax.Array, u: jax.Array) -> jax.Array:
    """A solution, with the derivative that it has while the active features and their signs stay fixed."""
    # The root has to be batched whenever its derivative is, which a constant 0 would not be.
    return u + (u != 0) * at_root(_stationarity, 0 * u, (correlation, cross, penalty, u), None)
