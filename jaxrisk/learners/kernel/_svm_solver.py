"""The dual problem of a two-class support vector machine.

Minimise `a' K a / 2 - sign' a` with `sum(a) = 0` and each `sign * a` between 0 and its `cap`. Row weights only
move the caps, so a row that is absent, or of a third class, has cap 0.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.linalg import at_root, dot, solve
from jaxrisk._numerics.masked import first_true, ratio

_ROUNDS = 40
_STEPS_IN_ROUND = 1000  # At least, and five for each row.
_COARSEST = 1e-2  # Margins with more rounding error than this do not count as a solution.
_ADMM_STEPS = 48  # Later ones each save fewer pair steps than they cost.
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
        return self.sign - dot(a, self.kernel)

    def movable(self, a: jax.Array, slack: jax.Array | float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Which coefficients can rise, and which can fall."""
        return a < self.box[1] - slack, a > self.box[0] + slack

    def bracket(self, a: jax.Array, residual: jax.Array, slack: jax.Array | float = 0.0) -> tuple[jax.Array, jax.Array]:
        """Bounds on the intercept. `a` is optimal when the lower one does not exceed the upper."""
        rises, falls = self.movable(a, slack)
        return jnp.max(jnp.where(rises, residual, -jnp.inf)), jnp.min(jnp.where(falls, residual, jnp.inf))


class _State(NamedTuple):
    a: jax.Array
    residual: jax.Array
    bracket: tuple[jax.Array, jax.Array]
    steps: jax.Array

    @property
    def gap(self) -> jax.Array:
        return self.bracket[0] - self.bracket[1]


def _pair_step(dual: Dual, state: _State) -> _State:
    """Move the pair of coefficients that LIBSVM's second-order rule picks (Fan, Chen and Lin 2005)."""
    a, residual, (top, _), steps = state
    (low, high), (rises, falls) = dual.box, dual.movable(a)
    # Nearly the best will do. An equality could fail, as XLA may round two uses of one value differently.
    i = first_true(rises & (residual >= top - state.gap / 64))
    row, top = dual.kernel[i], residual[i]
    curvature = jnp.maximum(dual.diagonal[i] + dual.diagonal - 2 * row, 1e-12)
    gain = jnp.where(falls & (residual < top), (top - residual) ** 2 / curvature, -1)
    j = first_true(gain >= 0.999 * gain.max())
    up, down = high[i] - a[i], a[j] - low[j]
    length = jnp.clip((top - residual[j]) / curvature[j], 0, jnp.minimum(up, down))
    # A coefficient that reaches its bound must equal it exactly.
    new_i, new_j = jnp.where(length < up, a[i] + length, high[i]), jnp.where(length < down, a[j] - length, low[j])
    index = jnp.arange(len(a))
    a = jnp.where(index == i, new_i, jnp.where(index == j, new_j, a))
    residual -= length * (row - dual.kernel[j])
    return _State(a, residual, dual.bracket(a, residual), steps + 1)


def minimise(dual: Dual, start: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Sequential minimal optimisation from a feasible start: the solution, whether it is one, and the steps."""
    eps = float(jnp.finfo(start.dtype).eps)
    tolerance, length = eps**0.5 / 2, max(_STEPS_IN_ROUND, 5 * len(start))
    diagonal = jnp.where(dual.cap > 0, dual.diagonal, 0)

    def noise(a: jax.Array) -> jax.Array:
        return 4 * eps * jnp.sqrt(diagonal.max()) * jnp.sqrt(jnp.sum(diagonal * a**2))

    def solved(state: _State) -> jax.Array:
        return state.gap <= 2 * jnp.clip(noise(state.a), tolerance, _COARSEST)

    def fresh(a: jax.Array, steps: jax.Array) -> _State:
        residual = dual.residual(a)
        return _State(a, residual, dual.bracket(a, residual), steps)

    def one_round(outer: tuple[_State, jax.Array]) -> tuple[_State, jax.Array]:
        """Updates let the residuals drift, so each round ends by computing them anew."""
        first, rounds = outer
        last = lax.while_loop(
            lambda s: (s.gap > tolerance) & (s.steps < first.steps + length), lambda s: _pair_step(dual, s), first
        )
        return fresh(last.a, last.steps), rounds + 1

    state, _ = lax.while_loop(
        lambda outer: ~solved(outer[0]) & (outer[1] < _ROUNDS) & ~jnp.isnan(outer[0].gap),
        one_round,
        (fresh(start, jnp.int32(0)), jnp.int32(0)),
    )
    return state.a, solved(state) & (noise(state.a) <= _COARSEST), state.steps


def _centred(u: jax.Array, free: jax.Array) -> jax.Array:
    return jnp.where(free, u - ratio(jnp.sum(jnp.where(free, u, 0)), free.sum(), 0), 0)


def _stationarity(step: jax.Array, args: tuple[Dual, jax.Array, jax.Array]) -> jax.Array:
    dual, a, free = args
    moved = _centred(step, free)
    scale = lax.stop_gradient(jnp.max(jnp.where(free, dual.diagonal, 0)))
    # The second term pins the directions that are not free. The third, those in which the kernel is singular.
    pinned = scale * (step - moved + 4 * jnp.finfo(a.dtype).eps * moved)
    return pinned - _centred(dual.residual(a + moved), free)


def differentiable_solution(dual: Dual, a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The coefficients, intercept and margins of a solution, differentiable with the support held fixed."""
    cap = lax.stop_gradient(dual.cap)
    # A coefficient off its bound by rounding alone must not decide the intercept.
    slack = jnp.minimum(100 * jnp.finfo(a.dtype).eps * jnp.abs(a).max(), cap / 4)
    free = jnp.logical_and(*dual.movable(a, slack))
    pushed = jnp.where(~free & (jnp.abs(a) > cap / 2), dual.sign * (dual.cap - cap), 0)
    moved = a + pushed - free * ratio(pushed.sum(), free.sum(), 0)
    moved += _centred(at_root(_stationarity, 0 * a, (dual, moved, free), None), free)
    sums = dot(moved, dual.kernel)
    residual = dual.sign - sums
    # Without a row on the margin, LIBSVM takes the middle of the bracket. An absent class leaves it open.
    ends = jnp.stack(dual.bracket(a, residual, slack))
    middle = ratio(jnp.sum(jnp.where(jnp.isinf(ends), 0, ends)), jnp.sum(~jnp.isinf(ends)), 0)
    intercept = jnp.where(free.any(), ratio(jnp.sum(jnp.where(free, residual, 0)), free.sum(), 0), middle)
    return moved, intercept, sums + intercept


class Admm(NamedTuple):
    """ADMM for the dual. Its one matrix does not depend on the caps, so a batch's step is one product."""

    matrix: jax.Array
    rho: jax.Array

    @staticmethod
    def of(kernel: jax.Array, a: jax.Array) -> "Admm":
        """`a` is a solution on all rows. The best `rho` is about a margin over a typical coefficient."""
        kernel, rho = lax.stop_gradient(kernel), 0.6 * ratio(jnp.count_nonzero(a), jnp.abs(a).sum(), 1)
        eye = jnp.eye(len(kernel), dtype=kernel.dtype)
        inverse = solve(kernel / rho + eye, eye)
        sums = inverse.sum(axis=0)
        return Admm(inverse - sums * sums[:, None] / sums.sum(), rho)

    def start(self, dual: Dual, a: jax.Array, margin: jax.Array) -> jax.Array:
        """A feasible point near the solution, from the coefficients and margins of a similar problem."""
        low, high = dual.box

        def step(_: jax.Array, point: jax.Array) -> jax.Array:
            inside = jnp.clip(point, low, high)
            target = dot(dual.sign / self.rho + 2 * inside - point, self.matrix)
            return point + _RELAXATION * (target - inside)

        point = lax.fori_loop(0, _ADMM_STEPS, step, a + (dual.sign - margin) / self.rho)
        a = jnp.clip(jnp.where(jnp.isfinite(point).all(), point, 0), low, high)
        # Restore the zero sum with the free coefficients if they can, since each one moved off a bound costs a step.
        excess = a.sum()
        room = jnp.where((low < a) & (a < high), jnp.where(excess > 0, a - low, high - a), 0)
        room = jnp.minimum(room, jnp.abs(excess))
        heavy = jnp.where(a * excess > 0, jnp.abs(a), 0)
        room = jnp.where(room.sum() >= jnp.abs(excess), room, heavy)
        return jnp.clip(a - excess * ratio(room, room.sum(), 0), low, high)
