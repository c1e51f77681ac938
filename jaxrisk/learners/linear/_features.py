"""The features of a linear learner, after a scaling or with more of them than rows; and its model of them."""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import NOISIEST, anchor, subtract
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._numerics.span import Span
from jaxrisk._pytree import Flag, Number, pytree, replace
from jaxrisk.learners._model import Linear
from jaxrisk.learners._sample import Sample

COARSEST = 1e-2  # The share of their spread that a model's predictions may lose to rounding.


def linear_model(sample: Sample, coef: jax.Array, level: jax.Array, origin: jax.Array, spread: Number) -> Linear:
    """The model of `sample.features` that predicts `(sample.source - origin) @ coef + level`."""
    if (scaling := sample.scaling) is not None:
        coef = scaling.scale[:, None] * coef
        origin = (origin - scaling.shift) / scaling.scale
    return Linear.through(origin, level, coef, spread)


def is_coarse(level: Number, spread: Number) -> jax.Array:
    """Whether predictions near this level lose too many digits, next to their spread."""
    return xp.any((xp.finfo(float).eps / 4 * xp.abs(level) > COARSEST * spread) & (spread > 0))


def is_wide(sample: Sample) -> bool:
    return sample.source.shape[1] > sample.source.shape[0]


@pytree
class Features:
    """The matrix for which a basis is found."""

    x: jax.Array  # The source less its anchor, in the last step's units on all rows, and rotated if wide.
    origin: jax.Array
    unit: jax.Array | None
    span: Span
    total: jax.Array  # Of the weights under which the span was found.

    @staticmethod
    def of(sample: Sample, strength: jax.Array) -> "Features":
        source = sample.source
        weight = sample.weight
        origin = anchor(source, weight)
        x = subtract(source, origin)
        unit = None
        if sample.scaling is not None:  # After a rotation, no penalty can carry the scales' derivative.
            unit = sample.scaling.scale if is_wide(sample) else xp.stop_gradient(sample.scaling.scale)
            x /= unit
        span = Span.of(x, weight, strength, source, unit, dot(weight, x) / weight.sum())
        return Features(span.rotated(x), origin, unit, span, weight.sum())

    def without_rows(self) -> "Features":
        """All that replicates need of them, once a design has been made."""
        return replace(self, x=self.x[:1])

    def _stretch(self, sample: Sample) -> jax.Array | None:
        """Dividing a feature by a scale is the same as multiplying its penalty by the square."""
        if sample.scaling is None or self.unit is None or is_wide(sample):
            return None
        return (sample.scaling.scale / self.unit) ** 2

    def penalty(self, sample: Sample, strength: jax.Array) -> jax.Array:
        """On each column of `x`."""
        stretch = self._stretch(sample)
        return xp.broadcast_to(strength, self.x.shape[1:]) if stretch is None else strength * stretch

    def shareable(self, weight: jax.Array) -> Flag:
        """Not if the replicates' units decide the shortest solution, and rows outside the span may feel that."""
        return self.unit is None or ~self.span.unused.any() | xp.all(weight > 0)

    def shortest(self, sample: Sample, coef: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the coefficients and intercepts that fit as these do, the shortest in a replicate's own units."""
        stretch = self._stretch(sample)
        unused = self.span.unused
        if stretch is None:
            return coef, level

        def projected() -> tuple[jax.Array, jax.Array]:
            free = self.span.directions * unused
            excess = dot(free, solve(plain_gram(free, stretch) + xp.diag(~unused), dot(coef * stretch, free).T)).T
            return coef - excess, level + dot(excess, self.x[0])

        return when(unused.any(), projected, (coef, level))

    def of_source(self, coef: jax.Array) -> jax.Array:
        """From coefficients `(outputs, columns)` of `x`."""
        coef = self.span.unrotated(coef.T).T
        return coef if self.unit is None else coef / self.unit

    def is_noisy(self, coef: jax.Array, residual_size: Number) -> jax.Array:
        """Whether these coefficients magnify the rounding of the columns until it shows beside the residuals."""
        return xp.any(xp.norm(self.span.noise * coef, axis=1) / xp.sqrt(self.total) > NOISIEST * residual_size)
