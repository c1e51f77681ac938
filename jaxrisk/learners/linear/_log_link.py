"""The families whose mean is `exposure * exp(eta)`. Each loss is half a deviance, less what `eta` does not change."""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, pytree
from jaxrisk.learners._model import Linear, nan_where
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Curvature, Family


def _exp(eta: jax.Array) -> jax.Array:
    """It stays finite for a wild row of weight 0."""
    return xp.exp(xp.minimum(eta, 50))


@pytree
class LogLink(Family):
    """`y` is a pair: the targets in units of their mean, and the logarithm of each row's share of the usual exposure.

    A subclass gives `_loss` and `_derivatives`, by the logarithm of the mean in those units.
    """

    mean: jax.Array
    usual_exposure: jax.Array
    shape: Tree  # The power or the dispersion, if the family has one.

    @classmethod
    def of(cls, sample: Sample, exposure: jax.Array | None, shape: Tree) -> Family:
        y = target_array(sample.y)
        if y.ndim != 1:
            raise ValueError(f"glm takes one column of y, but it has shape {y.shape}.")
        mass = xp.stop_gradient(sample.weight / sample.weight.sum())
        mean = xp.stop_gradient(dot(mass, y))
        usual = xp.ones_like(mean) if exposure is None else xp.stop_gradient(dot(mass, exposure))
        offset = None if exposure is None else xp.log(exposure / usual)
        return cls((y / xp.where(mean > 0, mean, 1), offset), mean, usual, shape)

    def _loss(self, log_mean: jax.Array, y: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _derivatives(self, log_mean: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        raise NotImplementedError

    def is_outside(self, y: jax.Array) -> jax.Array:
        return y < 0

    def _log_mean(self, eta: jax.Array) -> jax.Array:
        return eta[0] if self.y[1] is None else eta[0] + self.y[1]

    def loss(self, eta: jax.Array) -> jax.Array:
        return self._loss(self._log_mean(eta), self.y[0])

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        slope, curvature = self._derivatives(self._log_mean(eta), self.y[0])
        return slope[None], Curvature(curvature)

    @property
    def _unit_of_y(self) -> jax.Array:
        return xp.where(self.mean > 0, self.mean, 1)

    @property
    def level(self) -> jax.Array:
        """Counts that are all 0 have the least mean that the type holds."""
        return xp.log(xp.maximum(self.mean, xp.finfo(self.mean.dtype).tiny)) - xp.log(self.usual_exposure)

    @property
    def start(self) -> jax.Array:
        y, offset = xp.stop_gradient(self.y)
        return xp.log((1 + (y if offset is None else y * _exp(-offset))) / 2)[None]

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        """The prediction is for a unit of exposure. Traced targets could not be checked on the host."""
        is_invalid = xp.any((sample.weight > 0) & self.is_outside(sample.y))
        return nan_where(is_invalid, super().presented(model, xp.exp(linear), sample))


@pytree
class Poisson(LogLink):
    def _loss(self, log_mean: jax.Array, y: jax.Array) -> jax.Array:
        return xp.exp(log_mean) - y * log_mean

    def _derivatives(self, log_mean: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean = _exp(log_mean)
        return mean - y, mean

    @property
    def loss_unit(self) -> jax.Array:
        return self._unit_of_y


@pytree
class Gamma(LogLink):
    def _loss(self, log_mean: jax.Array, y: jax.Array) -> jax.Array:
        return log_mean + y * xp.exp(-log_mean)

    def _derivatives(self, log_mean: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        share = y * _exp(-log_mean)
        return 1 - share, share

    def is_outside(self, y: jax.Array) -> jax.Array:
        return y <= 0


def _grown(rate: jax.Array, time: jax.Array) -> jax.Array:
    """`(exp(rate * time) - 1) / rate`, and its limit at a rate of 0."""
    return xp.where(rate == 0, time, xp.expm1(rate * time) / xp.where(rate == 0, 1, rate))


@pytree
class Tweedie(LogLink):
    """The variance goes with `mean**shape`."""

    def _loss(self, log_mean: jax.Array, y: jax.Array) -> jax.Array:
        return _grown(2 - self.shape, log_mean) - y * _grown(1 - self.shape, log_mean)

    def _derivatives(self, log_mean: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        rising = _exp((2 - self.shape) * log_mean)
        falling = y * _exp((1 - self.shape) * log_mean)
        return rising - falling, (2 - self.shape) * rising + (self.shape - 1) * falling

    @property
    def loss_unit(self) -> jax.Array:
        return self._unit_of_y ** (2 - self.shape)

    def is_outside(self, y: jax.Array) -> jax.Array:
        return (y < 0) | ((y == 0) & (self.shape >= 2)) | (self.shape < 1) | (self.shape > 2)


@pytree
class NegativeBinomial(LogLink):
    """The variance is `mean + shape * mean**2`."""

    @property
    def _excess(self) -> jax.Array:
        return self.shape * self._unit_of_y

    def _loss(self, log_mean: jax.Array, y: jax.Array) -> jax.Array:
        """In a form whose terms do not cancel when the excess is large."""
        log_excess = xp.log(self._excess)
        rising = xp.softplus(log_mean + log_excess) / self._excess
        return (1 + self._excess) * (rising + y * xp.softplus(-log_mean - log_excess))

    def _derivatives(self, log_mean: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        mean = _exp(log_mean)
        inflation = 1 + self._excess * mean
        factor = (1 + self._excess) / inflation
        return factor * (mean - y), factor * (mean / inflation) * (1 + self._excess * y)

    @property
    def loss_unit(self) -> jax.Array:
        return self._unit_of_y / (1 + self._excess)
