"""The family of least squares: `loss = (eta - y)**2 / 2` for each column of `y`."""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import anchor, lengths, nonzero
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import sum_of_few
from jaxrisk._pytree import Number, pytree
from jaxrisk.data._arrays import columns
from jaxrisk.learners._model import Linear
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Curvature, Family, Penalty
from jaxrisk.learners.linear._features import COARSEST


@pytree
class Gaussian(Family):
    origin: jax.Array
    spread: jax.Array

    is_quadratic = True
    least_residual = COARSEST

    @staticmethod
    def of(sample: Sample) -> "Gaussian":
        y = columns(target_array(sample.y))
        origin = anchor(y, sample.weight)
        spread = xp.stop_gradient(lengths(y - origin, sample.weight / sample.weight.sum()))
        return Gaussian((y - origin) / nonzero(spread), origin, spread)

    def loss(self, eta: jax.Array) -> jax.Array:
        return sum_of_few((eta - self.y.T) ** 2) / 2

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        return eta - self.y.T, Curvature(xp.ones((), eta.dtype))

    @property
    def level(self) -> jax.Array:
        return self.origin

    @property
    def unit(self) -> jax.Array:
        return nonzero(self.spread)

    @property
    def outputs(self) -> int:
        return self.y.shape[1]

    def in_own_units(self, penalty: Penalty) -> Penalty:
        """Each target is a fit of its own, whose loss has the square of its unit."""
        return penalty if penalty.l1 is None else penalty._replace(l1=penalty.l1 / self.unit[:, None])

    def is_coarse(self, model: Linear, spread: Number) -> jax.Array:
        return super().is_coarse(model, spread * xp.sign(self.spread))  # A constant `y` is predicted exactly.

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        shape = sample.y.shape[1:]
        return model.mapped(lambda part: part.reshape(part.shape[:-1] + shape)), linear.reshape(-1, *shape)


def gaussian_likelihood(prediction: jax.Array, sample: Sample, parameters: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a fitted variance for each target, which counts as one more parameter."""
    rows = sample.weight.sum()
    variance = dot(sample.weight, (columns(sample.y) - columns(prediction)) ** 2) / rows
    return -rows / 2 * xp.sum(xp.log(2 * xp.pi * variance) + 1), parameters + len(variance)
