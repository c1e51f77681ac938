"""The dual problem of a two-class support vector machine.

Minimise `a' K a / 2 - sign' a` with `sum(a) = 0` and each `sign * a` between 0 and its `cap`. Row weights only
move the caps, so a row that is absent, or of a third class, has cap 0.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import any_in_batch, out_of_place, repeated
from jaxrisk._numerics.derivatives import with_derivative_of
from jaxrisk._numerics.linalg import at_root, dot, inverted
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.places import place_in, with_places
from jaxrisk._pytree import Number

_ROUNDS = 40
_STEPS_IN_ROUND = 1000  # At least, and five for each row.
_COARSEST = 1e-2  # Margins with more rounding error than this do not count as a solution.
_AIM = 0.2  # Actual noise is about this share of its bound. Early rounds that were cut short aim for that.
_ADMM_STEPS = 48  # Later ones each save fewer pair steps than they cost.
_SETTLED = 3e-3  # The length of a move of all margins at which it ends sooner.
_RELAXATION = 1.9


class Dual(NamedTuple):
    kernel: jax.Array
    diagonal: jax.Array
    sign: jax.Array
    cap: jax.Array

    @property
    def box(self) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(self.sign * self.cap, 0), jnp.maximum(self.sign * self.cap, 0)

    def residual(self, a: jax.Array) -> jax.Array:
        """For each row, the intercept that would put it on its margin."""
        return self.sign - dot(self.kernel, a)

    def movable(self, a: jax.Array, slack: jax.Array | float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Which coefficients can rise, and which can fall."""
        return a < self.box[1] - slack, a > self.box[0] + slack

    def bracket(self, a: jax.Array, residual: jax.Array, slack: jax.Array | float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Bounds on the intercept. `a` is optimal when the lower one does not exceed the upper."""
        rises, falls = self.movable(a, slack)
        return jnp.max(jnp.where(rises, residual, -jnp.inf)), jnp.min(jnp.where(falls, residual, jnp.inf))


class _Pairs(NamedTuple):
    a: jax.Array
    residual: jax.Array
    going: jax.Array
    steps: jax.Array


def _at(values: jax.Array, place: jax.Array) -> jax.Array:
    return values.at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _pair_step(dual: Dual, tolerance: float, state: _Pairs) -> _Pairs:
    """Move the pair of coefficients that LIBSVM's second-order rule picks (Fan, Chen and Lin 2005), if there is one."""
    a, residual, going, steps = state
    low, high = dual.box
    most = jnp.finfo(a.dtype).max
    # Shifted off 0, where the last bits would be lost.
    i = place_in(with_places(jnp.where(a < high, residual + 1e-30, -most)).max(), len(a))
    row = _at(dual.kernel, i)
    top = _at(residual, i)
    own = _at(dual.diagonal, i)
    gain = jnp.minimum((top - residual) ** 2 / jnp.maximum(own + dual.diagonal - 2 * row, 1e-12), most)
    best = with_places(jnp.where((a > low) & (top - residual > tolerance), gain, -1)).max()
    j = place_in(best, len(a))
    a_i, a_j = (_at(a, i), _at(a, j))
    curvature = jnp.maximum(own + _at(dual.diagonal, j) - 2 * _at(row, j), 1e-12)
    up = _at(high, i) - a_i
    down = a_j - _at(low, j)
    going &= (best >= 0) & (up > 0)
    length = jnp.where(going, jnp.minimum((top - _at(residual, j)) / curvature, jnp.minimum(up, down)), 0)
    # A coefficient that reaches its bound must equal it exactly.
    new_i = jnp.where(going & (length == up), _at(high, i), a_i + length)
    new_j = jnp.where(going & (length == down), _at(low, j), a_j - length)
    a = a.at[jnp.stack([i, j])].set(jnp.stack([new_i, new_j]), mode="promise_in_bounds", wrap_negative_indices=False)
    return _Pairs(a, out_of_place(residual) - length * (row - _at(dual.kernel, j)), going, steps + going)


def minimise(dual: Dual, start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sequential minimal optimisation from a feasible start: the solution, whether it is one, and the steps."""
    eps = float(jnp.finfo(start.dtype).eps)
    tolerance = eps**0.5 / 2
    length = max(_STEPS_IN_ROUND, 5 * len(start))
    diagonal = jnp.where(dual.cap > 0, dual.diagonal, 0)

    def noise(a: jax.Array) -> jax.Array:
        return 4 * eps * jnp.sqrt(diagonal.max()) * jnp.sqrt(jnp.sum(diagonal * a**2))

    def is_open(a: jax.Array, residual: jax.Array, share: Number) -> jax.Array:
        """Whether the optimality conditions fail by more than a `share` of the bound on their noise."""
        top, bottom = dual.bracket(a, residual)
        return top - bottom > 2 * jnp.clip(share * noise(a), tolerance, _COARSEST)

    def fresh(a: jax.Array, steps: jax.Array, ambitious: jax.Array) -> _Pairs:
        """With the intercept taken out of the residuals, the last bits of those that matter are very small."""
        residual = dual.residual(a)
        top, bottom = dual.bracket(a, residual)
        going = is_open(a, residual, jnp.where(ambitious, _AIM, 1))
        return _Pairs(a, residual - jnp.where(going, (top + bottom) / 2, 0), going, steps)

    def while_going(step: Callable[[_Pairs], _Pairs], first: _Pairs, turns: int, stride: int) -> _Pairs:
        def counted(state: tuple[_Pairs, jax.Array]) -> tuple[_Pairs, jax.Array]:
            return step(state[0]), state[1] + 1

        return repeated(lambda s: any_in_batch(s[0].going) & (s[1] < turns), counted, (first, jnp.int32(0)), stride)[0]

    def one_round(state: _Pairs) -> _Pairs:
        """Updates let the residuals drift, so each round ends by computing them anew."""
        state = while_going(partial(_pair_step, dual, tolerance), state, length, stride=32)
        return fresh(state.a, state.steps, state.going & (state.steps < _ROUNDS // 2 * length))

    a, residual, _, steps = while_going(one_round, fresh(start, jnp.int32(0), jnp.array(True)), _ROUNDS, stride=1)
    return a, ~is_open(a, residual, 1) & (noise(a) <= _COARSEST) & ~jnp.isnan(residual).any(), steps


def _centred(u: jax.Array, free: jax.Array) -> jax.Array:
    return jnp.where(free, u - ratio(jnp.sum(jnp.where(free, u, 0)), free.sum(), 0), 0)


def _stationarity(step: jax.Array, args: tuple[Dual, jax.Array, jax.Array]) -> jax.Array:
    dual, a, free = args
    moved = _centred(step, free)
    scale = lax.stop_gradient(jnp.max(jnp.where(free, dual.diagonal, 0)))
    # The second term pins the directions that are not free. The third, those in which the kernel is singular.
    pinned = scale * (step - moved + 4 * jnp.finfo(a.dtype).eps * moved)
    return pinned - _centred(dual.residual(a + moved), free)


def differentiable_solution(dual: Dual, solution: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The coefficients, intercept and margins of a solution, differentiable with the support held fixed."""
    cap = lax.stop_gradient(dual.cap)
    # A coefficient off its bound by rounding alone must not decide the intercept.
    slack = jnp.minimum(100 * jnp.finfo(cap.dtype).eps * jnp.abs(solution).max(), cap / 4)
    free = jnp.logical_and(*dual.movable(solution, slack))

    def with_margins(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        sums = dot(dual.kernel, a)
        residual = dual.sign - sums
        # Without a row on the margin, LIBSVM takes the middle of the bracket. An absent class leaves it open.
        ends = jnp.stack(dual.bracket(solution, residual, slack))
        middle = ratio(jnp.sum(jnp.where(jnp.isinf(ends), 0, ends)), jnp.sum(~jnp.isinf(ends)), 0)
        intercept = jnp.where(free.any(), ratio(jnp.sum(jnp.where(free, residual, 0)), free.sum(), 0), middle)
        return a, intercept, sums + intercept

    # A row of weight 0 that lies inside the margin would come in at its cap.
    capped = jnp.where(cap > 0, ~free & (jnp.abs(solution) > cap / 2), dual.sign * with_margins(solution)[2] < 1)
    pushed = jnp.where(capped, dual.sign * (dual.cap - cap), 0)
    moved = with_derivative_of(solution, solution + pushed - free * ratio(pushed.sum(), free.sum(), 0))
    return with_margins(moved + _centred(at_root(_stationarity, 0 * solution, (dual, moved, free), None), free))


class Admm(NamedTuple):
    """ADMM for the dual. Its one matrix does not depend on the caps, so a batch's step is one product."""

    matrix: jax.Array
    rho: jax.Array

    @staticmethod
    def of(kernel: jax.Array, a: jax.Array) -> "Admm":
        """`a` is a solution on all rows. The best `rho` is about a margin over a typical coefficient."""
        kernel = lax.stop_gradient(kernel)
        rho = 0.6 * ratio(jnp.count_nonzero(a), jnp.abs(a).sum(), 1)
        eye = jnp.eye(len(kernel), dtype=kernel.dtype)
        inverse = inverted(kernel / rho + eye)
        sums = inverse.sum(axis=0)
        return Admm(inverse - sums * sums[:, None] / sums.sum(), rho)

    def start(self, dual: Dual, a: jax.Array, margin: jax.Array) -> jax.Array:
        """A feasible point near the solution, from the coefficients and margins of a similar problem."""
        low, high = dual.box

        def step(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            inside = jnp.clip(state[0], low, high)
            move = dot(self.matrix, dual.sign / self.rho + 2 * inside - state[0]) - inside
            return state[0] + _RELAXATION * move, move, state[2] + 1

        first = a + (dual.sign - margin) / self.rho, jnp.ones_like(a) / self.rho, jnp.int32(0)
        point = repeated(
            lambda s: any_in_batch(dot(s[1], s[1]) * self.rho**2 > _SETTLED**2) & (s[2] < _ADMM_STEPS), step, first, 8
        )[0]
        a = jnp.clip(jnp.where(jnp.isfinite(point).all(), point, 0), low, high)
        # Restore the zero sum with the free coefficients if they can, since each one moved off a bound costs a step.
        excess = a.sum()
        room = jnp.where((low < a) & (a < high), jnp.where(excess > 0, a - low, high - a), 0)
        room = jnp.minimum(room, jnp.abs(excess))
        heavy = jnp.where(a * excess > 0, jnp.abs(a), 0)
        room = jnp.where(room.sum() >= jnp.abs(excess), room, heavy)
        return jnp.clip(a - excess * ratio(room, room.sum(), 0), low, high)
