"""Newton's method on a replicate's own normal equations.

They square the condition number, so they only give the steps. Whether a fit is optimal is judged on the rows.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import any_in_batch, when
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._pytree import Tree, choose
from jaxrisk.learners.linear._systems import Coupled, Curvature, Problem

_STEPS = 25
_NEAR = (
    0.3  # While no prediction has moved further, no curvature has changed by much over this share: a system is kept.
)
SETTLED = 1e-3  # The most that a last step may move a logit or a logarithm. What remains is far less.

# From predictions `(outputs, n)` and `y`: each row's derivative, and its second one.
Derivatives = Callable[[jax.Array, Tree], tuple[jax.Array, Curvature]]


class _Descent(NamedTuple):
    u: jax.Array
    z: jax.Array  # Its predictions.
    done: jax.Array
    stable: jax.Array
    system: Tree
    drift: jax.Array  # How far any prediction may have moved since the system was formed.


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def newton(derivatives: Derivatives, problem: Problem, start: jax.Array, tolerance: jax.Array) -> tuple[jax.Array, ...]:
    """The minimum, its predictions, and whether a last step moved none of those by more than `tolerance`.

    The first step expands the loss around the predictions `start`. No step is damped, so a hard problem fails.
    """

    def step(turn: jax.Array, state: _Descent) -> _Descent:
        around = jnp.where(turn == 0, start, state.z)
        slope, curvature = derivatives(around, problem.y)
        # One step solves a quadratic problem that is well conditioned, and fails another without harm.
        is_quadratic = jnp.array(not isinstance(curvature, Coupled) and curvature.ndim == 0)
        direct, gap = (turn == 0) & is_quadratic, state.z - around
        if isinstance(curvature, Coupled):
            slope += curvature.times(gap)
        else:
            slope += curvature * gap if curvature.ndim == 0 else jnp.sum(curvature * gap, axis=1)
        floor = jnp.maximum(problem.floor, direct * STABLE)
        is_stale = (turn == 0) | ((state.drift > _NEAR) & ~state.done & state.stable & ~is_quadratic)
        system = when(is_stale, lambda: problem.system(curvature), state.system)
        move, stable = problem.step(system, problem.conditions(state.u, slope), floor)
        z = problem.predictions(state.u + move)
        moved = jnp.max(jnp.abs(z - around) * jnp.sign(problem.weight), axis=1, keepdims=True)
        small, drift = jnp.all(moved <= tolerance) & (turn > 0), jnp.where(is_stale, 0, state.drift) + moved.max()
        new = _Descent(state.u + move, z, stable & (small | direct), stable | direct, system, drift)
        return choose(state.done | ~state.stable, state, new)

    zero, no = jnp.zeros((len(start), problem.size), start.dtype), jnp.array(False)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: problem.system(derivatives(start, problem.y)[1])))
    end = lax.while_loop(
        lambda s: any_in_batch(~s[1].done & s[1].stable) & (s[0] < _STEPS),
        lambda s: (s[0] + 1, step(*s)),
        (jnp.int32(0), _Descent(zero, jnp.zeros_like(start), no, ~no, blank, zero[0, 0])),
    )[1]
    return jnp.where(end.done, end.u, 0), jnp.where(end.done, end.z, 0), end.done


@newton.defjvp
def _newton_jvp(derivatives: Derivatives, primals: tuple, tangents: tuple) -> tuple:
    problem, (u, z, exact) = primals[0], newton(derivatives, *primals)

    def conditions(problem: Problem) -> jax.Array:
        return problem.conditions(u, derivatives(problem.predictions(u), problem.y)[0])

    excess = jax.jvp(conditions, primals[:1], tangents[:1])[1]
    move = problem.response(derivatives(z, problem.y)[1], excess)
    moved = jax.jvp(type(problem).predictions, (problem, u), (tangents[0], move))[1]
    return (u, z, exact), (move, moved, jnp.zeros((), jax.dtypes.float0))
