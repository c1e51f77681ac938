"""The family of any convex loss `fn(eta, y)` of each row, with derivatives by autodiff."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._numerics.ordered import flipped, ordered_bits
from jaxrisk._pytree import pytree
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Curvature, Family
from jaxrisk.losses._measure import Loss

_HUGE = 1e18  # In place of an overflow: a weight of 0 cancels it, and any other makes the fit fail.
# Where a loss is straight, as Huber's is far out, its step is taken as if it bent by this share of its slope.
_LEAST_BEND = 1e-3


def _least_reaching(rises: Callable[[jax.Array], jax.Array], low: float, high: float) -> jax.Array:
    """The least float from `low` to `high` at which a rising function is not negative, by bisection of its bits."""

    def as_float(bits: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(flipped(bits), jnp.result_type(float))

    def halved(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] >> 1) + (ends[1] >> 1) + (ends[0] & ends[1] & 1)
        value = rises(as_float(middle))
        reached = jnp.where(jnp.isnan(value), middle > 0, value >= 0)  # An overflow lies beyond, on its own side.
        return jnp.where(reached, ends[0], middle + 1), jnp.where(reached, middle, ends[1])

    first, last = ordered_bits(jnp.array([low, high], float))
    return as_float(lax.fori_loop(0, 8 * first.dtype.itemsize, halved, (first, last))[1])


def _slope(fn: Callable[..., jax.Array], linear: jax.Array, y: jax.Array) -> jax.Array:
    return jax.grad(lambda linear: fn(linear, y).sum())(linear)


@pytree
class OwnFamily(Family):
    fn: Callable[..., jax.Array]
    best_constant: jax.Array
    spread: jax.Array  # Over so long a stretch round that constant, the mean slope changes by a row's usual one.
    usual_slope: jax.Array

    @staticmethod
    def of(fn: Callable[..., jax.Array], sample: Sample) -> "OwnFamily":
        y = target_array(sample.y)
        Loss(fn)(jnp.zeros_like(sample.weight), y)  # It refuses another shape, and rows that depend on each other.
        fixed_fn, fixed_y, weight = lax.stop_gradient((fn, y, sample.weight))

        def slopes(constant: jax.Array) -> jax.Array:
            return _slope(fixed_fn, jnp.full_like(weight, constant), fixed_y)

        level = _least_reaching(lambda constant: weighted_mean(slopes(constant), weight), -1e30, 1e30)
        usual = weighted_mean(jnp.abs(slopes(level)), weight)

        def excess(reach: jax.Array) -> jax.Array:
            return weighted_mean(slopes(level + reach) - slopes(level - reach), weight) - usual

        spread = _least_reaching(excess, 1e-30, 1e30)
        return OwnFamily(y, fn, level, jnp.where(usual > 0, spread, 1), jnp.where(usual > 0, usual, 1))

    @property
    def level(self) -> jax.Array:
        return self.best_constant

    @property
    def unit(self) -> jax.Array:
        return self.spread

    @property
    def loss_unit(self) -> jax.Array:
        return self.spread * self.usual_slope

    def loss(self, eta: jax.Array) -> jax.Array:
        return self.fn(self.level + self.unit * eta[0], self.y) / self.loss_unit

    def _derivatives(self, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        def slope(eta: jax.Array) -> jax.Array:
            return _slope(self.fn, self.level + self.unit * eta, self.y) / self.usual_slope

        found = jax.jvp(slope, (eta[0],), (jnp.ones_like(eta[0]),))
        return jax.tree.map(lambda part: jnp.nan_to_num(part, nan=_HUGE, posinf=_HUGE, neginf=-_HUGE), found)

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        slope, second = self._derivatives(eta)
        return slope[None], Curvature(jnp.maximum(second, _LEAST_BEND * jnp.abs(slope)))

    def is_convex(self, eta: jax.Array, weight: jax.Array) -> jax.Array:
        slope, second = self._derivatives(lax.stop_gradient(eta))
        return ~jnp.any((weight > 0) & (second < -np.sqrt(jnp.finfo(second.dtype).eps) * (1 + jnp.abs(slope))))
