"""The smooth solver: one loop of Newton-like steps, with a rule for what stands in for the Hessian `H`.

    u <- u - length * inverse(H) @ gradient(u)        until that step is negligible (see `_objective.py`)

    Newton      the fit's own H, formed anew while the predictions still move far
    Conjugate   a fixed H. Polak and Ribiere's directions and the best length on the local parabola make up for it
    Secant      H from the changes of the gradient (BFGS), which needs nothing to be kept for each row

The loop has no derivative. That of the minimum follows from `gradient(u) = 0`.

Nocedal and Wright (2006), "Numerical Optimization", chapters 3, 5 and 6.
"""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch, repeated, when
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.derivatives import with_derivative_of, with_derivative_rule
from jaxrisk._numerics.linalg import apply_matrix, dot, iterate
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Flag, Number, Tree, pytree
from jaxrisk.learners.linear._design import Whitened
from jaxrisk.learners.linear._objective import SETTLED, Objective, largest_move, value

_NEAR = 0.3  # While no `eta` has moved further, no curvature has changed by much over this share.
_FREE_MOVE = 15  # Of `eta` in one damped step, whatever its size.


class Iterate(NamedTuple):
    u: jax.Array
    eta: Tree  # None under a rule that keeps nothing for each row.
    memory: Tree  # What the rule keeps from one step to the next.
    iteration: jax.Array
    converged: jax.Array
    stable: jax.Array


class Step(NamedTuple):
    move: jax.Array
    change: jax.Array | None  # Of `eta`.
    memory: Tree
    is_last: Flag
    stable: Flag = True


class Rule(Protocol):
    def first(self, objective: Any, u: jax.Array) -> tuple[jax.Array | None, Tree]:
        """`eta` and the memory."""

    def step(self, objective: Any, now: Iterate) -> Step: ...

    def response(self, objective: Any, u: jax.Array, gradient: jax.Array) -> jax.Array:
        """The exact Newton step for this gradient, at the minimum `u`."""


def minimise(objective: Objective, rule: Rule, u: jax.Array, steps: int) -> Iterate:
    objective, rule, u = xp.stop_gradient((objective, rule, u))

    def advance(now: Iterate) -> Iterate:
        """A fit that has ended stands still while the rest of its batch goes on."""
        step = rule.step(objective, now)
        going = ~now.converged & now.stable
        return Iterate(
            now.u + xp.where(going, step.move, 0),
            None if now.eta is None else now.eta + xp.where(going, step.change, 0),
            step.memory,
            now.iteration + 1,
            now.converged | (going & step.is_last & step.stable),
            now.stable & (step.stable | ~going),
        )

    eta, memory = rule.first(objective, u)
    first = Iterate(u, eta, memory, xp.int32(0), xp.array(False), xp.array(True))
    return repeated(
        lambda now: any_in_batch(~now.converged & now.stable) & (now.iteration < steps), advance, first, stride=2
    )


@with_derivative_rule()
def at_minimum(objective: Objective, rule: Rule, u: jax.Array) -> jax.Array:
    """`u`, with the derivative of the objective's minimum."""
    return u


@at_minimum.defjvp
def _at_minimum_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    objective, rule, _ = primals
    u = at_minimum(*primals)
    push = jax.jvp(lambda objective: objective.gradient_at(u), (objective,), tangents[:1])[1]
    return u, rule.response(objective, u, push)


def solved(objective: Objective, rule: Rule, end: Iterate, exact: Flag) -> tuple[jax.Array, jax.Array]:
    """`u` and `eta` with their derivatives. A fit that is not `exact` is made 0, so that it spreads no NaN."""
    u = at_minimum(objective, rule, xp.where(exact, end.u, 0))
    if end.eta is None:
        return u, objective.predict(u)
    return u, end.eta if xp.in_numpy() else with_derivative_of(xp.where(exact, end.eta, 0), objective.predict(u))


@pytree
class Newton:
    """No step is damped, so a hard problem fails."""

    start: jax.Array | None = None  # The first step, from u = 0, expands the loss round this `eta`.
    tolerance: Number = SETTLED

    def first(self, objective: Objective, u: jax.Array) -> tuple[jax.Array, Tree]:
        eta = objective.predict(u) if self.start is None else self.start
        system = xp.blank(lambda: self._system(objective, objective.family.derivatives(eta)[1]))
        return eta, (system, xp.array(xp.inf, eta.dtype))

    @staticmethod
    def _system(objective: Objective, curvature: Tree) -> Tree:
        return objective.design.system(curvature, objective.weight, objective.pins)

    def step(self, objective: Objective, now: Iterate) -> Step:
        system, drift = now.memory  # How far any `eta` may have moved since the system was formed.
        is_first = now.iteration == 0
        slope, curvature = objective.family.derivatives(now.eta)
        if self.start is not None:
            slope -= xp.where(is_first, curvature.times(now.eta), 0)
        is_quadratic = objective.family.is_quadratic
        is_stale = is_first if is_quadratic else (drift > _NEAR) & ~now.converged & now.stable
        formed = partial(self._system, objective, curvature)
        system = when(is_stale, formed, system) if xp.in_numpy() or on_cpu() else formed()  # A branch would wait.
        # One step solves a quadratic problem that is well conditioned, and fails another without harm.
        is_direct = is_first & is_quadratic
        floor = xp.maximum(objective.design.floor, is_direct * STABLE)
        move, stable = objective.design.solve(system, objective.gradient(now.u, slope), floor)
        change = objective.predict(now.u + move) - now.eta
        moved = largest_move(change, objective.weight)
        # What a step on a stale system leaves must be small beside the residuals too.
        closeness = 1 if is_quadratic else xp.maximum(objective.family.residual_size(now.eta, objective.weight), 0.01)
        is_last = xp.where(is_first, is_direct & stable, xp.all(moved <= self.tolerance * closeness))
        return Step(move, change, (system, xp.where(is_stale, 0, drift) + moved.max()), is_last, stable | is_direct)

    def response(self, objective: Objective, u: jax.Array, gradient: jax.Array) -> jax.Array:
        system = self._system(objective, objective.family.derivatives(objective.predict(u))[1])
        return objective.design.response(system, objective.weight, gradient)


def _by_products(inverse: jax.Array | None, objective: Objective, u: jax.Array, gradient: jax.Array) -> jax.Array:
    return iterate(lambda step: jax.jvp(objective.gradient_at, (u,), (step,))[1], -gradient, inverse)


def longest(weight: jax.Array, eta: jax.Array, change: jax.Array) -> jax.Array:
    """The multiple of a step that takes no training row's `eta` much beyond twice its size.

    Rows that are fitted perfectly have no curvature left, so nothing else would hold back a step that moves only them.
    """
    return 1 / xp.max(xp.where(weight > 0, xp.abs(change) / (_FREE_MOVE + xp.abs(eta)), 0))


@pytree
class Conjugate:
    """A step costs two products with the rows."""

    inverse: jax.Array | None  # Of the fixed Hessian. None is the identity.
    least_gain: Number
    slack: Number | None = None  # If given, a step is shortened until the objective rises by no more than this.

    def first(self, objective: Objective, u: jax.Array) -> tuple[jax.Array, Tree]:
        return objective.predict(u), (xp.zeros_like(u), xp.zeros_like(u), xp.array(xp.inf, u.dtype))

    def step(self, objective: Objective[Whitened], now: Iterate) -> Step:
        direction, old_gradient, old_gain = now.memory
        design = objective.design
        slope, curvature = objective.family.derivatives(now.eta)
        gradient = objective.gradient(now.u, slope)
        scaled = apply_matrix(self.inverse, gradient)
        gain = xp.sum(gradient * scaled)
        direction = xp.maximum(xp.sum(scaled * (gradient - old_gradient)) / old_gain, 0) * direction - scaled
        direction = xp.where(xp.sum(direction * gradient) < 0, direction, -scaled)
        change = design.moved(objective.family.lifted(direction))
        bend = dot(curvature.along(change) * objective.weight, xp.ones_like(design.gram.rows[:, 0]))
        bend += 2 * design.cost(dot(direction, design.coefs.rows.T))
        is_last = gain <= self.least_gain
        length = xp.where(is_last, 0, -xp.sum(gradient * direction) / xp.abs(bend))
        if self.slack is not None:
            ceiling = value(objective, now.u, now.eta) + self.slack
            length = xp.while_loop(
                lambda t: ~(value(objective, now.u + t * direction, now.eta + t * change) <= ceiling) & (t > 1e-30),
                lambda t: t / 4,
                xp.minimum(length, xp.minimum(longest(objective.weight, now.eta, change), 1e6)),
            )
        return Step(length * direction, length * change, (direction, gradient, gain), is_last, ~xp.isnan(gain))

    def response(self, objective: Objective, u: jax.Array, gradient: jax.Array) -> jax.Array:
        return _by_products(self.inverse, objective, u, gradient)


@pytree
class Secant:
    """For a start that is close to the minimum. A step costs one pass over the rows, which can go by blocks."""

    inverse: jax.Array | None
    least_gain: Number

    def first(self, objective: Objective, u: jax.Array) -> tuple[None, Tree]:
        """The first gradient is taken here, where a batch shares its `eta`."""
        inverse = xp.eye(u.size, dtype=u.dtype) if self.inverse is None else self.inverse
        return None, (xp.zeros(u.size, u.dtype), objective.gradient_at(u).ravel(), inverse)

    def step(self, objective: Objective, now: Iterate) -> Step:
        move, old_gradient, inverse = now.memory
        gradient = xp.cond(now.iteration == 0, lambda: old_gradient, lambda: objective.gradient_at(now.u).ravel())
        change = gradient - old_gradient
        secant_curvature = dot(move, change)
        mapped = dot(inverse, change)
        unit = xp.where(secant_curvature > 0, move / secant_curvature, 0)
        half = xp.outer((secant_curvature + dot(change, mapped)) / 2 * unit - mapped, unit)
        inverse += half + half.T
        move = -dot(inverse, gradient)
        gain = xp.abs(dot(gradient, move))
        # The last step is taken too, and as a rule leaves less than a hundredth of the gain.
        is_last = gain <= 30 * self.least_gain
        return Step(move.reshape(now.u.shape), None, (move, gradient, inverse), is_last, ~xp.isnan(gain))

    def response(self, objective: Objective, u: jax.Array, gradient: jax.Array) -> jax.Array:
        return _by_products(self.inverse, objective, u, gradient)
