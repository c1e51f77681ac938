"""What linear learners have in common: the model, wide data, and standardising through the penalty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.arrays import float_type
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.learners._base import Sample
from jaxrisk.learners._basis import anchor, less, row_space
from jaxrisk.learners._preprocessing import scaler
from jaxrisk.losses._regression import columns

# A replicate that keeps less than this share of the all-rows curvature, in some direction, leaves the
# shared basis and gets its own.
STABLE = 3e-3


class Linear(NamedTuple):
    """Predicts `x @ coef + intercept`. `coef` has shape `(features, *outputs)`."""

    coef: jax.Array
    intercept: jax.Array


def predict_linear(model: Linear, x: Tree) -> jax.Array:
    features = columns(x)
    if features.shape[1] != len(model.coef):
        raise ValueError(f"x has {features.shape[1]} features, but the model was fitted on {len(model.coef)}.")
    return jnp.tensordot(features, model.coef, 1, precision=lax.Precision.HIGHEST) + model.intercept


def target_array(y: Tree) -> jax.Array:
    if not isinstance(y, jax.Array):
        raise ValueError("A built-in learner takes y as one array. Put several targets in its columns.")
    return y.astype(float_type())


def gaussian_likelihood(prediction: jax.Array, sample: Sample, freedom: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a fitted variance for each target, which counts as one more parameter."""
    n = sample.weight.sum()
    variance = dot(sample.weight, (columns(sample.y) - columns(prediction)) ** 2) / n
    return -n / 2 * jnp.sum(jnp.log(2 * jnp.pi * variance) + 1), freedom + len(variance)


def is_wide(features: jax.Array, strength: Any) -> bool:
    """Whether to rotate the features into the span of the rows, which one common penalty allows."""
    return features.shape[1] > features.shape[0] and jnp.ndim(strength) == 0


@pytree
class Features:
    """The matrix that a linear solver sees, and the penalty on each of its columns."""

    x: jax.Array  # Less the anchor, and rotated if wide.
    origin: jax.Array
    rotation: jax.Array | None
    strength: jax.Array
    standardized: bool = static()

    @staticmethod
    def of(sample: Sample, strength: Any, standardized: bool) -> "Features":
        x = sample.features
        if jnp.ndim(strength) and jnp.shape(strength) != x.shape[1:]:
            raise ValueError(f"There are {len(strength)} penalties, but x has {x.shape[1]} features.")
        origin = anchor(x, sample.weight)
        x, rotation = less(x, origin), None
        if is_wide(x, strength):
            rotation = row_space(x)
            noise = 10 * jnp.finfo(x.dtype).eps * jnp.linalg.norm(lax.stop_gradient(x), axis=1, keepdims=True)
            x = dot(x, rotation)
            x -= lax.stop_gradient(jnp.where(jnp.abs(x) < noise, x, 0))  # Or it would pass for a feature.
        return Features(x, origin, rotation, jnp.broadcast_to(strength, x.shape[1:]).astype(x.dtype), standardized)

    def penalty(self, weight: jax.Array) -> jax.Array:
        """Standardising a feature is the same as multiplying its penalty by its variance."""
        return self.strength * scaler(self.x, weight).scale ** 2 if self.standardized else self.strength

    def quick_penalty(self, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The same from two matrix products, and whether their difference kept enough digits."""
        if not self.standardized:
            return self.strength, jnp.array(True)
        mean, square = (dot(weight, power) / weight.sum() for power in (self.x, self.x**2))
        variance = square - mean**2
        return self.strength * jnp.where(variance > 0, variance, 1), jnp.all(variance >= STABLE * square)

    def model(self, coef: jax.Array, intercept: jax.Array, outputs: tuple[int, ...]) -> Linear:
        """The model of the user's features, from coefficients `(outputs, columns)` of `self.x`."""
        coef = coef.T if self.rotation is None else dot(self.rotation, coef.T)
        return Linear(coef.reshape(-1, *outputs), (intercept - dot(self.origin, coef)).reshape(outputs))
