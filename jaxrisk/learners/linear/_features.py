"""What linear learners have in common: their features, after linear steps or with more of them than rows."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import NOISIEST, anchor, lengths, subtract
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, solve
from jaxrisk._numerics.span import Span
from jaxrisk._pytree import Flag, Number, pytree, replace
from jaxrisk.data._arrays import columns
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Sample

COARSEST = 1e-2  # The share of their spread that a model's predictions may lose to rounding.


def gaussian_likelihood(prediction: jax.Array, sample: Sample, freedom: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With a fitted variance for each target, which counts as one more parameter."""
    n = sample.weight.sum()
    variance = dot(sample.weight, (columns(sample.y) - columns(prediction)) ** 2) / n
    return -n / 2 * jnp.sum(jnp.log(2 * jnp.pi * variance) + 1), freedom + len(variance)


def residual_spread(residual: jax.Array, weight: jax.Array, spread: jax.Array) -> jax.Array:
    """What a risk's rounding errors are measured against. Even a perfect fit is allowed some."""
    return jnp.maximum(lengths(residual, weight / weight.sum()), COARSEST * spread)


def linear_model(
    sample: Sample, coef: jax.Array, level: jax.Array, origin: jax.Array, spread: Number, outputs: tuple[int, ...]
) -> tuple[Linear, jax.Array]:
    """The model of `sample.features` that predicts `(sample.source - origin) @ coef + level`.

    Also whether a large `level` costs its predictions too many digits, next to their `spread`.
    """
    if sample.affine is not None:
        coef, origin = sample.affine.scale[:, None] * coef, (origin - sample.affine.shift) / sample.affine.scale
    model = Linear.through(origin, level, coef, spread).mapped(lambda part: part.reshape((*part.shape[:-1], *outputs)))
    return model, jnp.any((jnp.finfo(coef.dtype).eps / 4 * jnp.abs(level) > COARSEST * spread) & (spread > 0))


def is_wide(sample: Sample) -> bool:
    return sample.source.shape[1] > sample.source.shape[0]


def checked_strength(strength: jax.Array, sample: Sample) -> jax.Array:
    """One penalty, or one for each feature."""
    if jnp.ndim(strength) and jnp.shape(strength) != sample.source.shape[1:]:
        raise ValueError(f"There are {len(strength)} penalties, but x has {sample.source.shape[1]} features.")
    return jnp.asarray(strength, sample.source.dtype)


@pytree
class Features:
    """The matrix that a linear solver sees, and the penalty on each of its columns."""

    x: jax.Array  # The source less its anchor, in the last step's units on all rows, and rotated if wide.
    origin: jax.Array
    unit: jax.Array | None
    span: Span
    strength: jax.Array

    @staticmethod
    def of(sample: Sample, strength: jax.Array) -> "Features":
        source, weight, unit = sample.source, sample.weight, None
        origin, strength = anchor(source, weight), checked_strength(strength, sample)
        x = subtract(source, origin)
        if sample.affine is not None:  # After a rotation, no penalty can carry the scales' derivative.
            unit = sample.affine.scale if is_wide(sample) else lax.stop_gradient(sample.affine.scale)
            x /= unit
        span = Span.of(x, weight, strength, source, unit, dot(weight, x) / weight.sum())
        x = span.rotated(x)
        return Features(x, origin, unit, span, jnp.broadcast_to(strength, x.shape[1:]))

    def without_rows(self) -> "Features":
        """All that replicates need of them, once a design has been made."""
        return replace(self, x=self.x[:1])

    def _stretch(self, sample: Sample) -> jax.Array | None:
        """Dividing a feature by a scale is the same as multiplying its penalty by the square."""
        if sample.affine is None or self.unit is None or is_wide(sample):
            return None
        return (sample.affine.scale / self.unit) ** 2

    def penalty(self, sample: Sample) -> jax.Array:
        return self.strength if (stretch := self._stretch(sample)) is None else self.strength * stretch

    def shareable(self, weight: jax.Array) -> Flag:
        """Not if the replicates' units decide the shortest solution, and rows outside the span may feel that."""
        return self.unit is None or ~self.span.unused.any() | jnp.all(weight > 0)

    def _shortest(self, sample: Sample, coef: jax.Array, level: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the coefficients and intercepts that fit as these do, the shortest in a replicate's own units."""
        stretch, unused = self._stretch(sample), self.span.unused
        if stretch is None:
            return coef, level

        def projected() -> tuple[jax.Array, jax.Array]:
            free = self.span.directions * unused
            excess = dot(free, solve(plain_gram(free, stretch) + jnp.diag(~unused), dot(coef * stretch, free).T)).T
            return coef - excess, level + dot(excess, self.x[0])

        return when(unused.any(), projected, (coef, level))

    def model(
        self, sample: Sample, coef: jax.Array, level: jax.Array, spread: Number, outputs: tuple[int, ...], shared: bool
    ) -> tuple[Linear, jax.Array]:
        """`linear_model`, from coefficients `(outputs, columns)` of `self.x`, which a replicate may have `shared`."""
        assert coef.shape == (len(level), self.x.shape[1])

        def converted(coef: jax.Array, level: jax.Array) -> tuple[Linear, jax.Array]:
            coef = self.span.unrotated(coef.T)
            coef = coef if self.unit is None else coef / self.unit[:, None]
            return linear_model(sample, coef, level, self.origin, spread, outputs)

        model, coarse = converted(coef, level)  # The flag does not wait for the projection, which few runs need.
        noise = jnp.linalg.norm(self.span.noise * coef, axis=1) / jnp.sqrt(sample.weight.sum())
        coarse |= jnp.any((noise > NOISIEST * spread) & (spread > 0))
        return converted(*self._shortest(sample, coef, level))[0] if shared else model, coarse
