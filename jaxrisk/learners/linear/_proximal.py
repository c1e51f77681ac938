"""A step towards the minimum of the sparse objective's parabola, from products with the rows alone.

FISTA (Beck and Teboulle 2009) chooses the features, and a Newton step among those settles their coefficients.
The unknowns `v` have a row for each output: its mean `eta`, then the coefficients of the standardised features.
"""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import any_in_batch, repeated
from jaxrisk._numerics.conditioning import lengths
from jaxrisk._numerics.linalg import conjugate_gradients, dot
from jaxrisk._numerics.masked import count_true, ratio, sum_of_few, weighted_sum
from jaxrisk._pytree import choose, pytree
from jaxrisk.learners.linear._active_set import Momentum
from jaxrisk.learners.linear._family import LEAST_CURVATURE, Curvature
from jaxrisk.learners.linear._parabola import Moments, Proposal, SparseObjective

_PROXIMAL_STEPS = 100
_CALM_STEPS = 6
_EASING = 0.9  # A step allows for this share of the curvature that the last one allowed for,
_CAUTION = 1.3  # or after a miss for this multiple of what that one met.
_CONJUGATE_STEPS = 60
_HALVINGS = 8
# In units of the floating type's precision: what keeps a step finite if active features are collinear,
_DAMPING = 0.03
_GAIN = 100  # and the share of the objective that a last step may promise.


@pytree
class _Parabola:
    """For a unit of weight."""

    rows: jax.Array
    shift: jax.Array
    factor: jax.Array  # The features are `(rows - shift) * factor`.
    mass: jax.Array
    start: jax.Array  # The `v` at which the loss has this value, slope and curvature.
    loss: jax.Array
    slope: jax.Array
    curvature: Curvature
    l1: jax.Array  # For each entry of `v`,
    l2: jax.Array  # and for each of its columns.

    def predict(self, v: jax.Array) -> jax.Array:
        coef = v[:, 1:] * self.factor
        return dot(coef, self.rows.T) + (v[:, 0] - dot(coef, self.shift))[:, None]

    def sums(self, slope: jax.Array) -> jax.Array:
        total = dot(slope, self.mass)[:, None]
        return xp.hstack([total, (dot(slope * self.mass, self.rows) - total * self.shift) * self.factor])

    def slope_at(self, v: jax.Array) -> jax.Array:
        return self.slope + self.curvature.times(self.predict(v - self.start))

    def gradient(self, v: jax.Array) -> jax.Array:
        """Of the smooth part."""
        return self.sums(self.slope_at(v)) + self.l2 * v

    def loss_hessian_times(self, step: jax.Array) -> jax.Array:
        return self.sums(self.curvature.times(self.predict(step)))

    def value(self, v: jax.Array) -> jax.Array:
        change = self.predict(v - self.start)
        rise = weighted_sum(sum_of_few(self.slope * change) + self.curvature.along(change) / 2, self.mass)
        return self.loss + rise + xp.sum(self.l1 * xp.abs(v) + self.l2 * v**2 / 2)


class _Descent(NamedTuple):
    momentum: Momentum
    change: jax.Array  # Of `eta` since the start, at its `u`,
    change_ahead: jax.Array  # and at its `ahead`.
    bend: jax.Array  # The loss's curvature that the next step allows for.
    calm: jax.Array  # Steps since a feature last came or went.
    steps: jax.Array


def _descended(parabola: _Parabola) -> jax.Array:
    """FISTA, until the features in it stay the same.

    Steps lengthen until one meets more curvature than it allowed for, and that one is not taken. So they suit the
    features that move, which on wide data bend the loss far less than all together (Scheinberg, Goldfarb and Bai 2014).
    """

    def advance(now: _Descent) -> _Descent:
        old = now.momentum
        gradient = parabola.sums(parabola.slope + parabola.curvature.times(now.change_ahead)) + parabola.l2 * old.ahead
        new = old.step(gradient, parabola.l1, now.bend + parabola.l2)
        move = new.u - old.ahead
        moved = parabola.predict(move)
        met = ratio(dot(parabola.curvature.along(moved), parabola.mass), xp.sum(move**2), 0)
        change = now.change_ahead + moved
        calm = xp.where(count_true(((new.u == 0) != (old.u == 0)).ravel()) > 0, 0, now.calm + 1)
        bend = xp.maximum(_EASING * now.bend, met)
        taken = _Descent(new, change, change + new.share * (change - now.change), bend, calm, now.steps)
        return choose(met <= now.bend, taken, now._replace(bend=_CAUTION * met))._replace(steps=now.steps + 1)

    zero = xp.zeros_like(parabola.slope * parabola.mass)
    bend = 2 * dot(parabola.curvature.of_rows * xp.ones_like(parabola.mass), parabola.mass) + LEAST_CURVATURE
    first = _Descent(Momentum(parabola.start, parabola.start, 0 * bend), zero, zero, bend, 0 * bend, xp.int32(0))
    return repeated(
        lambda now: any_in_batch(now.calm < _CALM_STEPS) & (now.steps < _PROXIMAL_STEPS), advance, first, stride=8
    ).momentum.u


def _newton(parabola: _Parabola, v: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step among the features that are in. Those whose signs it would change leave.

    Also the share of the objective that the full step promised to gain.
    """
    is_free = (v != 0) | (parabola.l1 == 0)
    eps = xp.finfo(v.dtype).eps
    kkt_residual = is_free * (parabola.gradient(v) + parabola.l1 * xp.sign(v))

    def product(row: jax.Array) -> jax.Array:
        step = row.reshape(v.shape)
        return (is_free * (parabola.loss_hessian_times(step) + parabola.l2 * step)).reshape(
            1, -1
        ) + _DAMPING * eps * row

    slack = 1e-3 / (10 * eps)
    step = conjugate_gradients(product, -kkt_residual.reshape(1, -1), _CONJUGATE_STEPS, slack=slack)[0].reshape(v.shape)
    reach = xp.where((v * step < 0) & (parabola.l1 > 0), -v / step, xp.inf)

    def tried(halvings: jax.Array, best: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The last trial goes just as far as the first sign that changes, which cannot fail."""
        length = xp.where(halvings < _HALVINGS, 0.5**halvings, xp.minimum(reach.min(), 1))
        trial = xp.where(reach <= length, 0, v + length * step)
        value = parabola.value(trial)
        return choose(value < best[1], (trial, value - 8 * eps * xp.abs(value)), best)

    value = parabola.value(v)
    best = xp.fori_loop(0, _HALVINGS + 1, tried, (v, value + 8 * eps * xp.abs(value)))[0]
    return best, -xp.sum(kkt_residual * step) / (2 * (xp.abs(value) + 1e3 * eps))


def proximal_step(objective: SparseObjective, u: jax.Array, eta: jax.Array) -> Proposal:
    rows = objective.rows
    sums = objective.sums
    weight = objective.weights.whole
    total = weight.sum()
    mass = weight / total
    if sums is None:
        shift, scale, kept_digits = Moments.of(rows, mass)
    else:
        shift, scale, kept_digits = Moments.from_sums(dot(mass, rows), dot(mass, sums.products), sums.least_square)
    factor = ratio(xp.ones_like(scale), scale, 0)
    l1 = xp.pad(xp.where(scale > 0, objective.l1 / total * factor, 1), ((0, 0), (1, 0)))
    l2 = xp.pad(0 * factor if objective.l2 is None else objective.l2 / total * factor * factor, (1, 0))
    start = xp.column_stack([u[:, 0] + dot(u[:, 1:], shift), u[:, 1:] * scale])
    slope, curvature = objective.family.derivatives(eta)
    loss = objective.family.value(eta, weight) / total
    parabola = _Parabola(rows, shift, factor, mass, start, loss, slope, curvature, l1, l2)

    v, gain = _newton(parabola, _descended(parabola))

    slope = parabola.slope_at(v)
    gradient = parabola.sums(slope) + l2 * v
    kkt_residual = xp.where(v != 0, xp.abs(gradient + l1 * xp.sign(v)), xp.abs(gradient) - l1)
    # The rounding of the slopes themselves, and what that of the predictions adds.
    eps = xp.finfo(v.dtype).eps
    magnitude = 1 + xp.abs(v).sum(axis=1).max()
    rounding = 20 * lengths(slope.T, mass).max() + 4 * xp.sum(mass * curvature.of_rows) * magnitude
    solved = (kkt_residual.max() <= eps * rounding) & (gain < _GAIN * eps)
    coef = v[:, 1:] * factor
    return Proposal(
        xp.column_stack([v[:, 0] - dot(coef, shift), coef]), solved, xp.array(False), kept_digits, magnitude
    )
