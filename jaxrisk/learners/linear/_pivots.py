"""The lasso's solver of last resort, which works on the rows themselves and keeps its digits."""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import NOISIEST, PRECISE, Rounding
from jaxrisk._numerics.linalg import dot, inverse_root
from jaxrisk.learners.linear._active_set import LassoSolution

_PIVOTS = 20  # For each coefficient that can be non-zero.


def _moved(u: jax.Array, sign: jax.Array, step: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Go `most` times `step`, or until a coefficient reaches 0 and leaves. Also whether one did."""
    reach = xp.where(sign * step < 0, xp.maximum(-u / step, 0), xp.inf)
    leaves = (xp.arange(len(u)) == xp.argmin(reach)) & (reach < most)
    return xp.where(leaves, 0, u + xp.minimum(reach.min(), most) * step), xp.where(leaves, 0, sign), leaves.any()


class _Split(NamedTuple):
    """Each column as a combination of the active ones, and a remainder that is 0 if it is within the resolution."""

    root: jax.Array  # Of the inverse of the active columns' Gram matrix.
    combination: jax.Array
    rest: jax.Array
    error: jax.Array  # The length of the rounding errors that a column and its combination bring.

    @staticmethod
    def of(rows: jax.Array, resolution: jax.Array, place: jax.Array, used: jax.Array) -> "_Split":
        active = rows[:, place] * used
        root = inverse_root(xp.concatenate([active, xp.diag(~used)])) * used
        inverse = dot(root, dot(active, root).T)
        combination = dot(inverse, rows)
        combination += dot(inverse, rows - dot(active, combination))  # A second pass restores the lost digits.
        rest = rows - dot(active, combination)
        limit = xp.sqrt(resolution**2 + dot(resolution[place] ** 2, combination**2))
        free = xp.norm(rest, axis=0) > limit
        # The target and the dependent columns decide which feature leaves, so they get a wider margin.
        return _Split(root, combination, rest * free, limit * xp.where(free.at[-1].set(False), 0.1, 0.5))


def pivoted(rows: jax.Array, rounding: Rounding, penalty: jax.Array) -> LassoSolution:
    """The active-set method of Osborne, Presnell and Turlach (2000), on `rows` whose last column is the target.

    A dependent column has no remainder, so even a penalty far below rounding decides between collinear features.
    """
    d = len(penalty)
    slots = min(len(rows), len(penalty))
    penalty = xp.maximum(penalty, 1e-30)  # Without one, take the limit of a vanishing penalty.

    def pivot(state: tuple[LassoSolution, jax.Array, jax.Array]) -> tuple[LassoSolution, jax.Array, jax.Array]:
        (u, _, _), sign, steps = state
        place = xp.argsort(sign == 0)[:slots]
        root, raw, rest, error = _Split.of(rows, rounding.resolution, place, sign[place] != 0)
        length = xp.norm(rest, axis=0)
        sensitivity = xp.norm(root, axis=1)
        # Rounding errors must not decide which features enter and leave, or the same one would do both for ever.
        free = length > 0
        doubt = sensitivity[:, None] * error
        combination = raw * (xp.abs(raw) > doubt)

        # Go to the best point with these signs, unless a coefficient leaves on the way.
        push = (penalty * sign)[place]
        shrinkage = dot(root, dot(push, root))
        goal, best = (zero.at[place].set(part[:, d] - shrinkage) for part in (combination, raw))
        u, sign, blocked = _moved(u, sign, goal - u, xp.ones_like(u[0]))

        # From there, bring in the feature whose slope most exceeds its penalty.
        slope = (dot(rest[:, d], rest) + dot(push, combination))[:d]
        slack = free * (error * length[d] + free[d] * error[d] * length)
        slack = (slack + dot(xp.abs(push), doubt * (free | (combination != 0))))[:d] + 1e-4 * penalty
        kkt_residual = xp.where(sign == 0, xp.abs(slope) - penalty, -1)
        new = xp.argmax(kkt_residual - slack)
        enters = ~blocked & (kkt_residual > slack)[new]
        toward = xp.sign(slope[new])
        step = toward * zero.at[place].set(-combination[:, new]).at[new].set(1)
        entered = _moved(u, sign.at[new].set(toward), step, kkt_residual[new] / length[new] ** 2)

        drops = xp.any(~free[:d] & (sign == 0) & (rounding.noise[:d] > 0))
        imprecise = (xp.max(rounding.noise[place] * sensitivity) > PRECISE) | (drops & rounding.vanishing[:d].any())
        noise = 2 * xp.norm(rounding.noise[:d] * best)  # Scaling and compressing the rows rounded them again.
        imprecise |= noise > NOISIEST * xp.maximum(length[d], 0.01)
        u = xp.where(enters, entered[0], xp.where(blocked, u, best))
        sign = xp.where(enters, entered[1], sign)
        return LassoSolution(u, ~blocked & ~enters & xp.isfinite(u).all(), imprecise), sign, steps + 1

    zero = xp.zeros_like(penalty)
    no = xp.array(False)
    return xp.while_loop(
        lambda s: ~s[0].converged & (s[2] < _PIVOTS * (slots + 1)) & xp.isfinite(s[0].u).all(),
        pivot,
        (LassoSolution(zero, no, no), zero, xp.int32(0)),
    )[0]
