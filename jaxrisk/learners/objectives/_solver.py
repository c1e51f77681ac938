"""The minimum of any smooth `f(theta)`, by Levenberg and Marquardt's damped Newton steps.

    theta <- theta - inverse(H + damping * D) @ gradient

`D` is about the diagonal of the Hessian `H`, so the parameters' units do not matter. The damping falls after a step
that lowers `f`, and rises after any other. With few parameters `H` is formed. With more, conjugate gradients solve by
products with it. A fit has converged once an all but undamped step gains next to nothing.

Nocedal and Wright (2006), "Numerical Optimization", chapters 4 and 7.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import any_in_batch, repeated
from jaxrisk._numerics.linalg import dot, iterate, probe, solve_scaled, solve_tangent
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Count, Tree, choose

Function = Callable[[jax.Array], jax.Array]
Objective = Callable[[jax.Array], tuple[jax.Array, jax.Array]]  # Its value, and the terms that it is the sum of.

DENSE = 64  # The most parameters whose Hessian is formed at every step.
_UNDAMPED = 1e-3
_CONJUGATE_STEPS = 250
_TAIL_STEPS = 3


def least_gain(size: jax.Array) -> jax.Array:
    """The squared Newton decrement that is negligible beside an objective of this size."""
    return 100 * float(jnp.finfo(size.dtype).eps) ** 1.3 * size


def _least_damping(theta: jax.Array) -> float:
    return 8 * float(jnp.finfo(theta.dtype).eps)


def hessian_of(product: Function, like: jax.Array) -> jax.Array:
    return jax.vmap(product)(jnp.eye(len(like), dtype=like.dtype))


def _dense_step(
    product: Function, slope: jax.Array, steepness: jax.Array, damping: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Also whether the damped Hessian is positive definite."""
    hessian = hessian_of(product, slope)
    scale = jnp.abs(jnp.diagonal(hessian)) + steepness
    move, is_positive = solve_scaled(hessian + jnp.diag(damping * scale), -slope[:, None], None)
    return move[:, 0], is_positive


def _conjugate_step(
    product: Function, slope: jax.Array, steepness: jax.Array, damping: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The same with a multiple of the identity for `D`. It ends early where the curvature is negative."""
    square = dot(slope, slope)
    shift = damping * (ratio(jnp.abs(dot(slope, product(slope))), square, 0) + steepness.mean())

    def step(state: Tree) -> Tree:
        move, residual, direction, _, done = state
        bent = product(direction) + shift * direction
        is_positive = dot(direction, bent) > 0
        length = jnp.where(is_positive, dot(residual, residual) / dot(direction, bent), 0)
        new = residual - length * bent
        return (
            move + length * direction,
            new,
            new + dot(new, new) / dot(residual, residual) * direction,
            is_positive,
            done + 1,
        )

    def goes_on(state: Tree) -> jax.Array:
        return state[3] & (dot(state[1], state[1]) > 1e-4 * square) & (state[4] < _CONJUGATE_STEPS)

    end = repeated(goes_on, step, (0 * slope, -slope, -slope, jnp.array(True), jnp.int32(0)), stride=8)
    return end[0], end[3]


def size_of(terms: jax.Array) -> jax.Array:
    return lax.stop_gradient(jnp.abs(terms).sum(axis=-1))


def _steepness(f: Objective, theta: jax.Array, size: jax.Array) -> jax.Array:
    """Each parameter's squared slopes over a usual term, which has the units of a curvature."""
    terms, linear = jax.linearize(lambda theta: f(theta)[1], theta)
    if len(theta) <= DENSE:
        squares = jnp.sum(jax.vmap(linear)(jnp.eye(len(theta), dtype=theta.dtype)) ** 2, axis=1)
    else:
        squares = jnp.full_like(theta, jnp.sum(linear(probe(theta)) ** 2) / len(theta))
    return ratio(len(terms) * squares, size, 0)


class _Iterate(NamedTuple):
    theta: jax.Array
    value: jax.Array
    size: jax.Array
    slope: jax.Array
    steepness: jax.Array  # A part of `D` that fades, for where `f` is straight.
    damping: jax.Array
    tail: jax.Array  # The steps in a row that gained next to nothing, and yet left a third of the slope.
    converged: jax.Array
    is_going: jax.Array


class Minimum(NamedTuple):
    theta: jax.Array
    converged: jax.Array
    began_finite: jax.Array


def minimised(f: Objective, start: jax.Array, steps: Count) -> Minimum:
    """Without a derivative. A fit that slides down an exponential tail, as for separated classes, has not converged."""

    @jax.jit
    def evaluated(theta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        (value, terms), slope = jax.value_and_grad(f, has_aux=True)(theta)
        return value, size_of(terms), slope

    value, size, slope = evaluated(start)
    floor = 100 * jnp.finfo(start.dtype).eps * size  # For a fit that leaves no loss at all.
    is_finite = jnp.isfinite(value) & jnp.isfinite(slope).all()
    propose = _dense_step if len(start) <= DENSE else _conjugate_step

    def advance(state: tuple[_Iterate, jax.Array]) -> tuple[_Iterate, jax.Array]:
        now, iteration = state
        product = jax.linearize(lambda theta: evaluated(theta)[2], now.theta)[1]
        move, is_positive = propose(product, now.slope, now.steepness, now.damping)
        gain = -dot(now.slope, move)
        value, size, slope = evaluated(now.theta + move)
        rounding = 10 * jnp.finfo(start.dtype).eps * now.size
        falls = (value <= now.value - gain / 100 + rounding) & jnp.isfinite(slope).all() & (is_positive | (gain > 0))
        is_level = is_positive & (now.damping <= _UNDAMPED) & (gain <= least_gain(now.size + floor))
        slides = is_level & (jnp.abs(-dot(slope, move) / gain - 0.37) < 0.1)
        tail = jnp.where(slides, now.tail + 1, 0)
        converged = is_level & ~slides
        damping = jnp.where(falls & is_positive, now.damping / 10, 5 * jnp.maximum(now.damping, _UNDAMPED / 50))
        steepness = jnp.maximum(ratio(slope**2, size, 0), now.steepness / 2)
        point = choose(falls, (now.theta + move, value, size, slope, steepness), now[:5])
        is_going = ~converged & (tail < _TAIL_STEPS) & (damping < 1e20)
        new = _Iterate(*point, jnp.maximum(damping, _least_damping(start)), tail, converged, is_going)
        return choose(now.is_going, new, now), iteration + 1

    point = start, value, size, slope, _steepness(f, start, size)
    first = _Iterate(*point, jnp.full_like(value, _UNDAMPED), jnp.int32(0), jnp.array(False), is_finite)
    end = lax.while_loop(lambda s: any_in_batch(s[0].is_going) & (s[1] < steps), advance, (first, jnp.int32(0)))[0]
    return Minimum(end.theta, end.converged, is_finite)


def newton_step(product: Function, slope: jax.Array) -> jax.Array:
    """`inverse(H) @ slope`, in a form that can be differentiated and transposed. It stays finite if `H` is singular."""
    if len(slope) > DENSE:
        return iterate(product, slope)
    hessian = hessian_of(product, slope)
    damped = hessian + jnp.diag(_least_damping(slope) * jnp.abs(lax.stop_gradient(jnp.diagonal(hessian))))
    return solve_tangent(damped, slope[:, None])[:, 0]


def with_implicit_derivative(
    f: Objective, solve: Callable[[], tuple[jax.Array, jax.Array]], like: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`solve()`, which gives the minimum of `f` and a vector of floats. The first gets the derivative of a minimum."""
    slope = jax.grad(lambda theta: f(theta)[0])
    return lax.custom_root(slope, like, lambda *_: solve(), newton_step, has_aux=True)
