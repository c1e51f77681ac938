"""What linear learners have in common: their features, after linear steps or with more of them than rows."""

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import anchor, row_space, subtract
from jaxrisk._numerics.linalg import dot, einsum
from jaxrisk._pytree import by_row, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Sample


def gaussian_likelihood(prediction: jax.Array, sample: Sample, freedom: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a fitted variance for each target, which counts as one more parameter."""
    n = sample.weight.sum()
    variance = dot(sample.weight, (columns(sample.y) - columns(prediction)) ** 2) / n
    return -n / 2 * jnp.sum(jnp.log(2 * jnp.pi * variance) + 1), freedom + len(variance)


def in_own_units(model: Linear, sample: Sample) -> Linear:
    """The model of `sample.features`, from that of `sample.source`."""
    if sample.affine is None:
        return model
    coef = by_row(sample.affine.scale, model.coef) * model.coef
    return Linear(coef, model.intercept + einsum("d,d...->...", sample.affine.shift, model.coef))


def is_wide(sample: Sample) -> bool:
    return sample.source.shape[1] > sample.source.shape[0]


@pytree
class Features:
    """The matrix that a linear solver sees, and the penalty on each of its columns."""

    x: jax.Array  # The source less its anchor, in the last step's units on all rows, and rotated if wide.
    origin: jax.Array
    unit: jax.Array | None
    rotation: jax.Array | None
    strength: jax.Array

    @staticmethod
    def of(sample: Sample, strength: jax.Array) -> "Features":
        x, unit, rotation = sample.source, None, None
        if jnp.ndim(strength) and jnp.shape(strength) != x.shape[1:]:
            raise ValueError(f"There are {len(strength)} penalties, but x has {x.shape[1]} features.")
        origin = anchor(x, sample.weight)
        x = subtract(x, origin)
        if sample.affine is not None:
            unit = lax.stop_gradient(sample.affine.scale)
            x /= unit
        elif is_wide(sample) and jnp.ndim(strength) == 0:  # One common penalty allows a turn into the rows' span.
            rotation = row_space(x)
            noise = 10 * jnp.finfo(x.dtype).eps * jnp.linalg.norm(lax.stop_gradient(x), axis=1, keepdims=True)
            x = dot(x, rotation)
            x -= lax.stop_gradient(jnp.where(jnp.abs(x) < noise, x, 0))  # Or it would pass for a feature.
        return Features(x, origin, unit, rotation, jnp.broadcast_to(strength, x.shape[1:]).astype(x.dtype))

    def penalty(self, sample: Sample) -> jax.Array:
        """Dividing a feature by a scale is the same as multiplying its penalty by the square."""
        if sample.affine is None or self.unit is None:
            return self.strength
        return self.strength * (sample.affine.scale / self.unit) ** 2

    def model(self, sample: Sample, coef: jax.Array, intercept: jax.Array, outputs: tuple[int, ...]) -> Linear:
        """The model of the sample's features, from coefficients `(outputs, columns)` of `self.x`."""
        chex.assert_shape(coef, (len(intercept), self.x.shape[1]))
        coef = coef if self.unit is None else coef / self.unit
        coef = coef.T if self.rotation is None else dot(self.rotation, coef.T)
        model = Linear(coef.reshape(-1, *outputs), (intercept - dot(self.origin, coef)).reshape(outputs))
        return in_own_units(model, sample)
