"""Quick ways to solve a lasso on standardised features, and the check of what they find.

    minimise  u' correlations u / 2 - cross' u + penalty' abs(u)

It is solved once each feature's slope, its covariance with the residuals, is `penalty * sign(u)` or else smaller than
its penalty. That settles `u` only if the features in it are not collinear, so that is checked too.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch, out_of_place, repeated
from jaxrisk._numerics.conditioning import PRECISE, STABLE
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable
from jaxrisk._numerics.places import first_true

_STEPS = 2_000, 50_000  # The least and the most that FISTA is given, at 200 for each feature.
_FEW = 128  # Up to so many features, bringing them in one by one is quicker than FISTA.
_ITERATIONS = 6  # For each coefficient that can be non-zero.
_TOLERANCE = 4  # On the optimality conditions, in units of the rounding error of a gradient.
_REFINED = 3e-5  # The least eigenvalue with which slopes from the rows themselves still refine a solution.


class LassoSolution(NamedTuple):
    u: jax.Array
    converged: jax.Array
    imprecise: jax.Array


class Tall(NamedTuple):
    """Standardised features as their correlations. A target is its correlations with them."""

    matrix: jax.Array
    start: jax.Array | None = None  # If given, the target is the residual of these coefficients, and was exact.

    @property
    def rank(self) -> int:
        """The most that it can be."""
        return len(self.matrix)

    @property
    def varies(self) -> jax.Array:
        return xp.diagonal(self.matrix) > 0

    def slope(self, target: jax.Array, u: jax.Array) -> jax.Array:
        """Each feature's covariance with the residuals."""
        return target - dot(self.matrix, u if self.start is None else u - self.start)

    def squared_error(self, target: jax.Array, u: jax.Array) -> jax.Array:
        if self.start is not None:
            return xp.ones_like(u[0])
        return 1 - xp.sum(u * (self.slope(target, u) + target))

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
        return values - xp.sum(self.mass * values, axis=-1, keepdims=True)

    def _covariances(self, values: jax.Array) -> jax.Array:
        return dot(self.mass * self._centred(values), self.rows) * self.factor

    def slope(self, target: jax.Array, u: jax.Array) -> jax.Array:
        return self._covariances(target - dot(u * self.factor, self.rows.T))

    def squared_error(self, target: jax.Array, u: jax.Array) -> jax.Array:
        return dot(self.mass, self._centred(target - dot(u * self.factor, self.rows.T)) ** 2)

    def column(self, feature: jax.Array) -> jax.Array:
        return self._covariances(self.rows.T[feature] * self.factor[feature])

    def among(self, chosen: jax.Array) -> tuple[jax.Array | slice, jax.Array]:
        place = xp.top_k(chosen.astype(self.mass.dtype), self.rank)[1]
        return place, plain_gram(self._centred(self.rows.T[place] * self.factor[place, None]).T, self.mass)


Correlations = Tall | Wide


def _tolerance(u: jax.Array) -> float:
    return _TOLERANCE * float(xp.finfo(u.dtype).eps)


class Momentum(NamedTuple):
    """The state of FISTA with restarts (Beck and Teboulle 2009; O'Donoghue and Candes 2015)."""

    u: jax.Array
    ahead: jax.Array  # Where the next gradient is taken.
    age: jax.Array  # Steps since the momentum was last dropped.

    @property
    def share(self) -> jax.Array:
        """Of the last move, by which `ahead` lies beyond `u`."""
        return self.age / (self.age + 3)

    def step(self, gradient: jax.Array, penalty: jax.Array, bend: jax.Array) -> "Momentum":
        """`bend` is a bound on the curvature, or one for each unknown."""
        length = 1 / bend
        moved = self.ahead - length * out_of_place(gradient)
        u = moved - xp.clip(moved, -length * penalty, length * penalty)
        age = xp.where(xp.sum(bend * (self.ahead - u) * (u - self.u)) > 0, 0, self.age + 1)
        return Momentum(u, u + self._replace(age=age).share * (u - self.u), age)


def _all_at_once(features: Tall, target: jax.Array, penalty: jax.Array) -> jax.Array:
    """FISTA, until the optimality conditions hold to rounding."""
    # A bound on the largest eigenvalue: the fourth root of the sum of all fourth powers.
    lipschitz = xp.maximum(xp.sum(dot(features.matrix, features.matrix) ** 2) ** 0.25, 1)
    tolerance = _tolerance(target)
    most = np.clip(200 * len(target), *_STEPS)

    def step(state: tuple[Momentum, jax.Array, jax.Array]) -> tuple[Momentum, jax.Array, jax.Array]:
        old, _, steps = state
        new = old.step(-features.slope(target, old.ahead), penalty, lipschitz)
        kkt_residual = xp.max(lipschitz * (xp.abs(new.u - old.ahead) - tolerance / 4 * xp.abs(new.u)))
        return new, kkt_residual, steps + 1

    zero = xp.zeros_like(target)
    first = Momentum(zero, zero, zero[0]), zero[0] + 1, xp.int32(0)
    return repeated(lambda state: (state[1] > tolerance) & (state[2] < most), step, first, stride=32)[0].u


class _Active(NamedTuple):
    """Slots for the features that are in the solution, and for one that is on its way in."""

    place: jax.Array
    coef: jax.Array
    sign: jax.Array  # 0 for a free slot.
    entering: jax.Array  # It marks that one's slot, if there is one.
    inverse: jax.Array  # Of the others' correlations.
    going: jax.Array


def _one_by_one(features: Correlations, target: jax.Array, penalty: jax.Array) -> jax.Array:
    """After Goldfarb and Idnani (1983): the feature whose slope most exceeds its penalty enters, and may oust some."""
    slots = xp.arange(features.rank)

    def spread(state: _Active, coef: jax.Array) -> jax.Array:
        return xp.zeros_like(penalty).at[state.place].add(coef, mode="promise_in_bounds")

    def iteration(state: _Active) -> _Active:
        u = spread(state, state.coef)
        slope = features.slope(target, u)
        kkt_residual = xp.where(u == 0, xp.abs(slope) - penalty, 0)
        # Of copies of a feature the first enters, however their slopes are rounded.
        best = first_true(kkt_residual >= (1 - 1e-4) * kkt_residual.max())
        fresh = ~state.entering.any()
        going = state.going & (~fresh | (kkt_residual.max() > _tolerance(u) * (1 + xp.abs(state.coef).sum()) / 2))
        starts = fresh & going & (slots == first_true(state.sign == 0))
        place = xp.where(starts, best, state.place)
        sign = xp.where(starts, xp.sign(slope[best]), state.sign)
        entering = state.entering | starts
        new = xp.sum(entering * place)
        toward = xp.sum(entering * sign)
        settled = (sign != 0) & ~entering

        # Its coefficient grows while the others keep their slopes, until its own is right or another reaches 0.
        column = features.column(new)[place] * settled
        combination = dot(state.inverse, column) * settled
        rest = 1 - xp.sum(column * combination)
        direction = toward * (entering - combination)
        full = xp.where(rest > 30 * _tolerance(u), (toward * slope[new] - penalty[new]) / rest, xp.inf)
        reach = xp.where(settled & (sign * direction < 0), xp.maximum(-state.coef / direction, 0), xp.inf)
        length = xp.minimum(full, reach.min())
        leaver = xp.argmin(reach)
        going &= xp.isfinite(length) & entering.any()
        blocked = going & (length < full)
        leaves = blocked & (slots == leaver)

        change = xp.where(blocked, state.inverse[leaver], direction)
        factor = xp.where(going, xp.where(blocked, -1 / change[leaver], 1 / rest), 0)
        coef = xp.where(leaves, 0, state.coef + xp.where(going, length, 0) * direction)
        inverse = out_of_place(state.inverse) + (factor * change)[:, None] * change
        return _Active(place, coef, sign * ~leaves, entering & blocked, inverse, going)

    zero = xp.zeros(len(slots), penalty.dtype)
    first = _Active(0 * slots, zero, zero, zero > 0, xp.outer(zero, zero), xp.array(True))
    end = repeated(
        lambda s: any_in_batch(s[1].going) & (s[0] < _ITERATIONS * (len(slots) + 1)),
        lambda s: (s[0] + 1, iteration(s[1])),
        (xp.int32(0), first),
        stride=8,
    )[1]
    kkt_residual = (
        features.slope(target, spread(end, end.coef))[end.place] - penalty[end.place] * end.sign
    ) * end.sign**2
    return spread(end, end.coef + dot(kkt_residual, end.inverse) * end.sign**2)


def _solve_among(
    features: Correlations, chosen: jax.Array, b: jax.Array, floor: jax.Array, copies: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`solve_if_stable` among some features. If `copies` are allowed, only the first of each counts."""
    place, matrix = features.among(chosen)
    few = chosen.sum() <= len(matrix)
    chosen = chosen[place]
    repeats = xp.triu(xp.abs(matrix) > 1 - _tolerance(matrix), 1) & chosen[:, None]
    chosen &= ~(copies & repeats.any(axis=0))
    matrix = xp.where(chosen & chosen[:, None], matrix, xp.eye(len(chosen)))
    x, stable = solve_if_stable(matrix, (chosen * b[place])[:, None], floor)
    return xp.zeros_like(b).at[place].set(x[:, 0]), few & stable


def quick(features: Correlations, target: jax.Array, penalty: jax.Array) -> LassoSolution:
    """It has converged if, after a last Newton step, the optimality conditions hold and settle the solution.

    They do so only if the features in it, and those that rounding might bring in, are not collinear.
    """
    if isinstance(features, Tall) and features.rank > _FEW:
        u = _all_at_once(features, target, penalty)
    else:
        u = _one_by_one(features, target, penalty)
    slope = features.slope(target, u)
    error = _tolerance(u) * (1 + xp.abs(u).sum() / 4)
    weak = features.varies & (PRECISE * penalty < error)
    near = features.varies & (xp.abs(slope) > penalty - 4 * error)
    residual = xp.sqrt(xp.maximum(features.squared_error(target, u), 10 * error))
    share = error / (PRECISE * residual)
    is_refined = isinstance(features, Wide) or features.start is not None
    floor = xp.maximum(_REFINED, share**2) if is_refined else xp.maximum(STABLE, share)
    kkt_residual = xp.where(u != 0, slope - penalty * xp.sign(u), 0)
    step, settled = _solve_among(features, weak | near | (u != 0), kkt_residual, floor, ~weak.any() & (residual > 0.1))
    new = xp.where(xp.sign(u + step) == xp.sign(u), u + step, 0)
    slope = features.slope(target, new)
    kkt_residual = xp.where(new != 0, xp.abs(slope - penalty * xp.sign(new)), xp.abs(slope) - penalty)
    return LassoSolution(new, settled & (kkt_residual.max() <= 4 * error), xp.array(False))
