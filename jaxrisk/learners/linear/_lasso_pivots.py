"""The lasso's solver of last resort, which works on the rows themselves and keeps its digits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import NOISIEST, PRECISE, Rounding
from jaxrisk._numerics.linalg import dot, inverse_root
from jaxrisk.learners.linear._lasso_solver import Solution

_PIVOTS = 20  # For each coefficient that can be non-zero.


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
        noise = 2 * jnp.linalg.norm(rounding.noise[:d] * best)  # Scaling and compressing the rows rounded them again.
        imprecise |= noise > NOISIEST * jnp.maximum(length[d], 0.01)
        u, sign = jnp.where(enters, entered[0], jnp.where(blocked, u, best)), jnp.where(enters, entered[1], sign)
        return Solution(u, ~blocked & ~enters & jnp.isfinite(u).all(), imprecise), sign, steps + 1

    zero, no = jnp.zeros_like(penalty), jnp.array(False)
    return lax.while_loop(
        lambda s: ~s[0].converged & (s[2] < _PIVOTS * (slots + 1)) & jnp.isfinite(s[0].u).all(),
        pivot,
        (Solution(zero, no, no), zero, jnp.int32(0)),
    )[0]
