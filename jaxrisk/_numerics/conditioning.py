"""Centring and scaling that keep their digits in float32, and the limits on how many may be lost."""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, are_many
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.linalg import dot, qr_triangle
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Number

# A replicate that keeps less than this fraction of the all-rows curvature, in some direction, has lost too many
# digits in coordinates that were chosen for all rows.
STABLE = 3e-3
# A fit is imprecise if, in some direction, rounding moves its data by more than this share of their spread.
PRECISE = 2e-3
# It is also imprecise if its coefficients magnify the rounding of the columns to more than this share of its residuals.
NOISIEST = 0.02
_SOME = 512


@jit()
def anchor(x: jax.Array, weight: jax.Array) -> jax.Array:
    """For each column, the training value nearest to its mean.

    Subtracting it makes a constant column exactly 0, and unlike the mean it stays with the bulk of the rows
    when one is wild.
    """
    x, weight = xp.stop_gradient((x, weight))
    if are_many(len(x)):  # The first training row of each stretch will do.
        stretches = weight[: len(x) - len(x) % _SOME].reshape(_SOME, -1)
        some = first_true(stretches > 0) + stretches.shape[1] * xp.arange(_SOME)
        some = xp.append(some, first_true(weight > 0))
        x = x[some]
        weight = weight[some]
    mean = dot(weight, x) / weight.sum()
    trains = weight[:, None] > 0
    distance = xp.where(trains, xp.abs(x - mean), xp.inf)
    # XLA may round two uses of one value differently, so nearly the nearest will do.
    near = 1.001 * distance.min(axis=0) + xp.finfo(x.dtype).eps * xp.abs(mean)
    return xp.take_along_axis(x, first_true(trains & ~(distance > near), 0)[None], 0)[0]


def subtract(x: jax.Array, origin: jax.Array) -> jax.Array:
    """`x - origin`, and exactly 0 for the anchor's equals, even if XLA fuses it with the product that made `x`."""
    difference = x - origin
    return zeroed(difference, xp.abs(difference) < xp.finfo(difference.dtype).eps / 2 * xp.abs(origin))


def zeroed(values: jax.Array, noise: jax.Array) -> jax.Array:
    """`values` with 0 where they are mere `noise`, and their derivative everywhere."""
    return values - xp.stop_gradient(xp.where(noise, values, 0))


def centred(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns less their means, and the means. A constant column is exactly 0 on the training rows."""
    origin = anchor(x, weight)
    x = subtract(x, origin)
    shift = dot(weight, x) / weight.sum()
    return x - shift, origin + shift


def nonzero(scale: jax.Array) -> jax.Array:
    """A scale to divide by: 1 in place of 0."""
    return xp.where(scale > 0, scale, 1)


def lengths(x: jax.Array, weight: jax.Array | None = None) -> jax.Array:
    """The root of each column's weighted sum of squares, even if the squares would overflow or underflow."""
    size = xp.stop_gradient(xp.abs(x if weight is None else xp.where(weight[:, None] > 0, x, 0)))
    unit = nonzero(size.max(axis=0))
    squares = (x / unit) ** 2
    if weight is None:
        return unit * safe_sqrt(squares.sum(axis=0))
    return unit * safe_sqrt(dot(weight, xp.minimum(squares, xp.finfo(x.dtype).max)))


def least_square(x: jax.Array) -> jax.Array:
    """For each column, what a mean of its squares must reach, so that those that underflow do not matter.

    It is 0 if none underflows, and NaN, which nothing reaches, if a sum might overflow.
    """
    size = xp.abs(xp.stop_gradient(x))
    most = float(xp.finfo(x.dtype).max) ** 0.375
    least = xp.any((size > 0) & (size <= 1 / most), axis=0) * xp.asarray(most**-2, x.dtype)
    return xp.where(xp.all(size < most, axis=0), least, xp.nan)


def compressed(rows: jax.Array) -> jax.Array:
    """No more rows than columns, with the same Gram matrix. It has no derivative."""
    half = len(rows) // 2
    rows = xp.stop_gradient(rows)
    if len(rows) <= rows.shape[1]:
        return rows
    # Long sums of equal terms round the same way each time, which costs 0/1 columns up to 70 units of precision.
    # Turning each pair of rows by an angle of its own brings that down to 3.
    angle = xp.arange(half, dtype=rows.dtype)[:, None]
    first = rows[:half]
    second = rows[half : 2 * half]
    cos = xp.cos(angle)
    sin = xp.sin(angle)
    return qr_triangle(xp.concatenate([cos * first + sin * second, cos * second - sin * first, rows[2 * half :]]))


class Rounding(NamedTuple):
    """For each column, what the floating type costs it."""

    noise: jax.Array  # The length of its rounding errors.
    resolution: jax.Array  # If other columns leave no more of it than this, it depends on them.
    vanishing: jax.Array  # Whether it holds values so large, as codes for "missing" can be, that others are lost.

    @staticmethod
    def of(source: jax.Array, weight: jax.Array, unit: Number, norm: jax.Array) -> "Rounding":
        """For columns of length `norm` that are `source / unit` less a shift."""
        source, weight, unit, norm = xp.stop_gradient((source, weight, unit, norm))
        eps = xp.finfo(source.dtype).eps
        root = xp.sqrt(weight.sum())

        def sums(weight: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            size = xp.abs(rows)
            # Centring leaves the errors of the stored values as they are. Whole numbers have none.
            rounded = xp.where((size != xp.round(size)) | (size > 2 / eps), size, 0)
            return dot(weight, rounded), dot(weight, xp.sign(size) * ((size < 20 * eps * norm * unit / root) - 0.25))

        rounded, lost = Weights.of(weight).summed(sums, source)
        # The input boundary refuses to round more coarsely than this, so a coarser column is the user's own.
        noise = xp.clip(eps / 4 * rounded / root / unit, eps * norm, PRECISE / 4 * norm)
        # What drowns in the errors of a large offset may be real, as the cube of a year is. So it is not dropped.
        return Rounding(noise, 5 * xp.minimum(noise, 2 * eps * norm), lost > 0)
