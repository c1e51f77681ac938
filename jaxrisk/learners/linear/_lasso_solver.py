"""Quick ways to minimise `u' correlation u / 2 - cross' u + penalty' |u|`, and the check of what they find.

Every fit starts from 0. A lasso can have many solutions, and a start at the all-rows fit would let the test
rows choose among them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import PRECISE, STABLE
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import at_root, dot, solve_if_stable
from jaxrisk._numerics.places import first_true

_STEPS = 2_000, 50_000  # The least and the most that FISTA is given, at 200 for each feature.
_FEW = 128  # Up to so many features, bringing them in one by one is quicker than FISTA.
_TURNS = 6  # For each coefficient that can be non-zero.
_TOLERANCE = 4  # On the optimality conditions, in units of the rounding error of a gradient.
_REFINED = 3e-5  # The least eigenvalue with which slopes from the rows themselves still refine a solution.


class Solution(NamedTuple):
    u: jax.Array
    converged: jax.Array
    imprecise: jax.Array


class Tall(NamedTuple):
    """Standardised features as their correlations. A target is its correlations with them."""

    matrix: jax.Array

    @property
    def rank(self) -> int:
        """The most that it can be."""
        return len(self.matrix)

    @property
    def varies(self) -> jax.Array:
        return jnp.diagonal(self.matrix) > 0

    def slope(self, target: jax.Array, u: jax.Array) -> jax.Array:
        """Each feature's covariance with the residuals."""
        return target - dot(self.matrix, u)

    def squared_error(self, target: jax.Array, u: jax.Array) -> jax.Array:
        return 1 - jnp.sum(u * (self.slope(target, u) + target))

    def column(self, feature: jax.Array) -> jax.Array:
        return self.matrix[feature]

    def among(self, chosen: jax.Array) -> tuple[jax.Array | slice, jax.Array]:
        """Some features that include the `chosen` if there is room, and their correlations."""
        return slice(None), self.matrix


class Wide(NamedTuple):
    """Standardised features as `rows * factor` less their means under `mass`. A target is standardised too."""

    rows: jax.Array
    factor: jax.Array
    mass: jax.Array

    @property
    def rank(self) -> int:
        return len(self.rows)

    @property
    def varies(self) -> jax.Array:
        return self.factor > 0

    def _centred(self, values: jax.Array) -> jax.Array:
        return values - jnp.sum(self.mass * values, axis=-1, keepdims=True)

    def _covariances(self, values: jax.Array) -> jax.Array:
        return dot(self.mass * self._centred(values), self.rows) * self.factor

    def slope(self, target: jax.Array, u: jax.Array) -> jax.Array:
        return self._covariances(target - dot(u * self.factor, self.rows.T))

    def squared_error(self, target: jax.Array, u: jax.Array) -> jax.Array:
        return dot(self.mass, self._centred(target - dot(u * self.factor, self.rows.T)) ** 2)

    def column(self, feature: jax.Array) -> jax.Array:
        return self._covariances(self.rows.T[feature] * self.factor[feature])

    def among(self, chosen: jax.Array) -> tuple[jax.Array | slice, jax.Array]:
        place = lax.top_k(chosen.astype(self.mass.dtype), self.rank)[1]
        return place, plain_gram(self._centred(self.rows.T[place] * self.factor[place, None]).T, self.mass)


Features = Tall | Wide


def _tolerance(u: jax.Array) -> float:
    return _TOLERANCE * float(jnp.finfo(u.dtype).eps)


class _Descent(NamedTuple):
    u: jax.Array
    extrapolated: jax.Array
    age: jax.Array  # Steps since the momentum was last dropped.
    excess: jax.Array
    steps: jax.Array


def _proximal(features: Tall, target: jax.Array, penalty: jax.Array) -> jax.Array:
    """FISTA with restarts, until the optimality conditions hold to rounding."""
    # A bound on the largest eigenvalue: the fourth root of the sum of all fourth powers.
    lipschitz = jnp.maximum(jnp.sum(dot(features.matrix, features.matrix) ** 2) ** 0.25, 1)
    tolerance, steps = _tolerance(target), np.clip(200 * len(target), *_STEPS)

    def step(state: _Descent) -> _Descent:
        moved = state.extrapolated + features.slope(target, state.extrapolated) / lipschitz
        u = moved - jnp.clip(moved, -penalty / lipschitz, penalty / lipschitz)
        age = jnp.where(jnp.sum((state.extrapolated - u) * (u - state.u)) > 0, 0, state.age + 1)
        excess = jnp.max(lipschitz * (jnp.abs(u - state.extrapolated) - tolerance / 4 * jnp.abs(u))) - tolerance
        return _Descent(u, u + age / (age + 3) * (u - state.u), age, excess, state.steps + 1)

    zero, one = jnp.zeros_like(target), jnp.ones_like(target[0])
    first = _Descent(zero, zero, 0 * one, one, jnp.int32(0))
    return lax.while_loop(lambda s: (s.excess > 0) & (s.steps < steps), step, first).u


class _Active(NamedTuple):
    """Slots for the features that are in the solution, and for one that is on its way in."""

    place: jax.Array
    coef: jax.Array
    sign: jax.Array  # 0 for a free slot.
    entering: jax.Array  # It marks that one's slot, if there is one.
    inverse: jax.Array  # Of the others' correlations.
    going: jax.Array


def _one_by_one(features: Features, target: jax.Array, penalty: jax.Array) -> jax.Array:
    """After Goldfarb and Idnani (1983): the feature whose slope most exceeds its penalty enters, and may oust some."""
    slots = jnp.arange(features.rank)

    def spread(state: _Active, coef: jax.Array) -> jax.Array:
        return jnp.zeros_like(penalty).at[state.place].add(coef, mode="promise_in_bounds")

    def turn(state: _Active) -> _Active:
        u = spread(state, state.coef)
        slope = features.slope(target, u)
        excess = jnp.where(u == 0, jnp.abs(slope) - penalty, 0)
        # Of copies of a feature the first enters, however their slopes are rounded.
        best, fresh = first_true(excess >= (1 - 1e-4) * excess.max()), ~state.entering.any()
        going = state.going & (~fresh | (excess.max() > _tolerance(u) * (1 + jnp.abs(state.coef).sum()) / 2))
        starts = fresh & going & (slots == first_true(state.sign == 0))
        place, sign = jnp.where(starts, best, state.place), jnp.where(starts, jnp.sign(slope[best]), state.sign)
        entering = state.entering | starts
        new, toward, settled = jnp.sum(entering * place), jnp.sum(entering * sign), (sign != 0) & ~entering

        # Its coefficient grows while the others keep their slopes, until its own is right or another reaches 0.
        column = features.column(new)[place] * settled
        combination = dot(state.inverse, column) * settled
        rest, direction = 1 - jnp.sum(column * combination), toward * (entering - combination)
        full = jnp.where(rest > 30 * _tolerance(u), (toward * slope[new] - penalty[new]) / rest, jnp.inf)
        reach = jnp.where(settled & (sign * direction < 0), jnp.maximum(-state.coef / direction, 0), jnp.inf)
        length, leaver = jnp.minimum(full, reach.min()), jnp.argmin(reach)
        going &= jnp.isfinite(length) & entering.any()
        blocked = going & (length < full)
        leaves = blocked & (slots == leaver)

        change = jnp.where(blocked, state.inverse[leaver], direction)
        factor = jnp.where(going, jnp.where(blocked, -1 / change[leaver], 1 / rest), 0)
        coef = jnp.where(leaves, 0, state.coef + jnp.where(going, length, 0) * direction)
        inverse = state.inverse + (factor * change)[:, None] * change
        return _Active(place, coef, sign * ~leaves, entering & blocked, inverse, going)

    zero = jnp.zeros(len(slots), penalty.dtype)
    first = _Active(0 * slots, zero, zero, zero > 0, jnp.outer(zero, zero), jnp.array(True))
    end = lax.while_loop(
        lambda s: any_in_batch(s[1].going) & (s[0] < _TURNS * (len(slots) + 1)),
        lambda s: (s[0] + 1, turn(s[1])),
        (jnp.int32(0), first),
    )[1]
    excess = (features.slope(target, spread(end, end.coef))[end.place] - penalty[end.place] * end.sign) * end.sign**2
    return spread(end, end.coef + dot(excess, end.inverse) * end.sign**2)


def _solve_among(
    features: Features, chosen: jax.Array, b: jax.Array, floor: jax.Array, copies: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`solve_if_stable` among some features. If `copies` are allowed, only the first of each counts."""
    place, matrix = features.among(chosen)
    few, chosen = chosen.sum() <= len(matrix), chosen[place]
    repeats = jnp.triu(jnp.abs(matrix) > 1 - _tolerance(matrix), 1) & chosen[:, None]
    chosen &= ~(copies & repeats.any(axis=0))
    matrix = jnp.where(chosen & chosen[:, None], matrix, jnp.eye(len(chosen)))
    x, stable = solve_if_stable(matrix, (chosen * b[place])[:, None], floor)
    return jnp.zeros_like(b).at[place].set(x[:, 0]), few & stable


def quick(features: Features, target: jax.Array, penalty: jax.Array) -> Solution:
    """It has converged if, after a last Newton step, the optimality conditions hold and settle the solution.

    They do so only if the features in it, and those that rounding might bring in, are not collinear.
    """
    if isinstance(features, Tall) and features.rank > _FEW:
        u = _proximal(features, target, penalty)
    else:
        u = _one_by_one(features, target, penalty)
    slope, error = features.slope(target, u), _tolerance(u) * (1 + jnp.abs(u).sum() / 4)
    weak = features.varies & (PRECISE * penalty < error)
    near = features.varies & (jnp.abs(slope) > penalty - 4 * error)
    residual = jnp.sqrt(jnp.maximum(features.squared_error(target, u), 10 * error))
    share = error / (PRECISE * residual)
    floor = jnp.maximum(STABLE, share) if isinstance(features, Tall) else jnp.maximum(_REFINED, share**2)
    excess = jnp.where(u != 0, slope - penalty * jnp.sign(u), 0)
    step, settled = _solve_among(features, weak | near | (u != 0), excess, floor, ~weak.any() & (residual > 0.1))
    new = jnp.where(jnp.sign(u + step) == jnp.sign(u), u + step, 0)
    slope = features.slope(target, new)
    excess = jnp.where(new != 0, jnp.abs(slope - penalty * jnp.sign(new)), jnp.abs(slope) - penalty)
    return Solution(new, settled & (excess.max() <= 4 * error), jnp.array(False))


def _stationarity(step: jax.Array, args: tuple[Features, jax.Array, jax.Array, jax.Array]) -> jax.Array:
    features, target, penalty, u = args
    gradient = penalty * jnp.sign(u) - features.slope(target, u + (u != 0) * step)
    # The trace of damping keeps the derivative finite when active features are collinear.
    return jnp.where(u != 0, gradient + 4 * jnp.finfo(u.dtype).eps * step, step)


def differentiable(features: Features, target: jax.Array, penalty: jax.Array, u: jax.Array) -> jax.Array:
    """A solution, with the derivative that it has while the active features and their signs stay fixed."""
    # The root has to be batched whenever its derivative is, which a constant 0 would not be.
    return u + (u != 0) * at_root(_stationarity, 0 * u, (features, target, penalty, u), None)
