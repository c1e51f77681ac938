"""The directions in which weighted rows vary, and coordinates that whiten them, whatever the columns' scales.

This is the complete orthogonal decomposition of Hough and Vavasis (1997). Each column is judged against its own
rounding error, so the noise of a large column never passes for a feature next to a small one.
"""

from collections.abc import Callable

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights, block_rows
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import PRECISE, STABLE, Rounding, compressed, least_square, lengths, nonzero, zeroed
from jaxrisk._numerics.derivatives import with_derivative_rule
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import cholesky, dot, inverse_root, qr_orthonormal, qr_triangle, solve_if_stable
from jaxrisk._pytree import Number, pytree

_LARGE = 2**26  # Rows times features times a hundred more: a QR factorisation of some ten milliseconds.
_REGULAR = 1e-4  # The least eigenvalue of correlations whose rounding errors do not matter to a basis.
_FREE = 1e-12  # What the coefficient of an unpenalised column adds to a solution's length, next to a penalised one's.


def is_large(x: jax.Array) -> bool:
    """Whether the rows are so many that more code to compile is repaid by fewer passes over them."""
    n, d = x.shape
    return n >= 2 * d and n * d * (d + 100) >= _LARGE


def _triangle(
    x: jax.Array, shift: Number, weight: jax.Array, factorise: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, jax.Array | None]:
    """A triangle with the weighted Gram matrix of `x - shift`, and whether its columns are surely independent.

    If so, the Gram matrix itself is accurate enough, and for large data several times quicker to get.
    """
    x, shift, weight = xp.stop_gradient((x, shift, weight))

    def by_rows() -> jax.Array:
        return factorise(xp.sqrt(weight)[:, None] * (x - shift))

    if not is_large(x):
        return by_rows(), None

    def sums(weight: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return plain_gram(rows - shift, weight), dot(weight, xp.abs(rows - shift))

    gram, sizes = Weights.of(weight).summed(sums, x, size=block_rows(x.shape[1] // 4 + 1))
    norm = xp.sqrt(xp.diagonal(gram))
    correlation = gram / nonzero(norm) / nonzero(norm)[:, None] + xp.diag(sizes == 0)
    regular = xp.all(least_square(norm) == 0) & solve_if_stable(correlation, correlation[:, :1], _REGULAR)[1]
    return when(~regular, by_rows, cholesky(correlation).T * norm), regular


def _directions(rows: jax.Array, resolution: jax.Array, metric: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`count` orthonormal columns, in units of `metric`, and which of them lie outside the span of the rows.

    Gram-Schmidt steps take the longest remainder first, and drop a column once nothing but its noise is left.
    """
    norm = nonzero(lengths(rows))
    size = norm / metric
    steps = min(rows.shape)

    def step(k: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        rest, variance, multipliers, turn = state
        energy = xp.sum(rest**2, axis=0)
        alive = (energy > variance) & (turn == steps)
        pivot = xp.argmax(xp.where(alive, xp.sqrt(energy) * size, -1))
        share = xp.where(alive, dot(rest[:, pivot], rest) / energy[pivot], 0)
        return (
            rest - rest[:, pivot, None] * share,
            xp.where(alive, variance + share**2 * variance[pivot], xp.inf),
            multipliers.at[k].set(share * size / size[pivot]),
            xp.where(alive & (xp.arange(len(turn)) == pivot), k, turn),
        )

    start = rows / norm, (resolution / norm) ** 2, xp.zeros((count, len(norm)), rows.dtype), xp.full(len(norm), steps)
    _, _, multipliers, turn = xp.fori_loop(0, steps, step, start)
    # With the pivots on the diagonal, reflections keep the digits of the small entries too.
    order = xp.argsort(turn)
    directions = xp.zeros_like(multipliers.T).at[order].set(qr_orthonormal(multipliers.T[order]))
    return directions, ~multipliers.any(axis=1)


@with_derivative_rule(nondiff_argnums=(2,))
def _row_space(rows: jax.Array, resolution: jax.Array, standardized: bool) -> jax.Array:
    """Orthonormal columns that span the rows of a wide matrix. Its derivative follows the span."""
    if standardized:  # Columns of one size need no pivoting, which is slower.
        return qr_orthonormal(rows.T)
    directions, null = _directions(rows, resolution, xp.ones_like(resolution), len(rows))
    return directions * ~null


@_row_space.defjvp
def _row_space_jvp(standardized: bool, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    span = _row_space(*primals, standardized)
    turned = dot(primals[0], span)
    unit = xp.ones(len(turned), span.dtype) if standardized else nonzero(lengths(xp.stop_gradient(turned)))
    scaled = xp.stop_gradient(turned) / unit
    ones = xp.ones_like(unit)
    directions, null = _directions(
        scaled, 30 * xp.finfo(span.dtype).eps * lengths(scaled).max() * ones, ones, len(ones)
    )
    directions *= ~null
    root = dot(directions, inverse_root(xp.concatenate([dot(scaled, directions), xp.diag(null)])))
    moved = dot(tangents[0].T, dot(dot(scaled, root), root.T / unit))  # With the pseudo-inverse of the turned rows.
    return span, moved - dot(span, dot(span.T, moved))


@pytree
class Span:
    """Directions for the coefficients of some rows. Only `rotation` has a derivative."""

    rotation: jax.Array | None  # It takes wide rows to as many columns as there are rows. The rest is about those.
    triangle: jax.Array  # It has the rows' Gram matrix.
    noise: jax.Array
    directions: jax.Array  # Orthogonal under the penalty, or without one in the columns' own units.
    null: jax.Array  # The directions in which the rows do not vary. They come first.
    unused: jax.Array  # Those of them that no penalty pins down either. The shortest solution avoids them.
    doubt: jax.Array  # The error that a fit may owe to a dependency that is only seeming.

    @staticmethod
    def of(
        x: jax.Array,
        weight: jax.Array,
        penalty: jax.Array,
        source: jax.Array,
        unit: jax.Array | None,
        shift: Number = 0,
    ) -> "Span":
        """Of `x - shift`. `x` is `source` less an origin, and standardised if there is a `unit`.

        `penalty` is a number or a row.
        """
        penalty = xp.stop_gradient(penalty)
        rotation = None
        triangle, regular = _triangle(x, shift, weight, compressed)
        norm = lengths(triangle)
        noise, resolution, vanishing = Rounding.of(source, weight, 1 if unit is None else unit, norm)
        doubt = xp.max(xp.where(vanishing, noise / xp.maximum(xp.sqrt(penalty), noise), 0))
        if x.shape[1] > len(x) and xp.ndim(penalty) == 0:  # One common penalty allows a turn into the rows' span.
            rows = xp.sqrt(xp.stop_gradient(weight))[:, None] * (x - shift)
            rotation = _row_space(rows, resolution, unit is not None)
            turn = xp.stop_gradient(rotation)
            triangle = dot(triangle, turn)
            noise = lengths(noise[:, None] * turn)
            # Without pivoting, every column's errors reach every direction.
            resolution = lengths(resolution[:, None] * (turn if unit is None else xp.full_like(turn, 0.3)))
        penalised = xp.broadcast_to(penalty > 0, noise.shape)
        metric = xp.where(penalised, xp.sqrt(penalty / nonzero(xp.max(penalty))), xp.where(penalised.any(), _FREE, 1))

        def found() -> tuple[jax.Array, jax.Array]:
            directions, null = _directions(triangle, resolution, metric, len(noise))
            return directions[:, ::-1], null[::-1]

        directions, null = (
            found() if regular is None else when(~regular, found, (xp.diag(xp.ones_like(norm)), norm == 0))
        )
        unused = null & (dot(penalised, directions**2) < STABLE**2)
        doubt *= xp.sum(~null) < xp.sum(norm > 0)
        return Span(rotation, triangle, noise, directions / metric[:, None], null, unused, doubt)

    def rotated(self, x: jax.Array) -> jax.Array:
        return x if self.rotation is None else dot(x, self.rotation)

    def unrotated(self, coef: jax.Array) -> jax.Array:
        return coef if self.rotation is None else dot(self.rotation, coef)

    def whitening(
        self, penalty: jax.Array, reweighted: tuple[jax.Array, jax.Array, jax.Array] | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """`T` with `T' (rows' rows + diag(penalty)) T = I` but for `unused` columns of 0, and the noise in `rows T`.

        `reweighted` are the same rows, rotated, with another shift and other weights.
        The `null` columns of `T` stay null.
        """
        triangle = self.triangle
        noise = self.noise
        if reweighted is not None:
            triangle = _triangle(*reweighted, qr_triangle)[0]
            noise *= lengths(triangle) / nonzero(lengths(self.triangle))
        directions = self.directions * ~self.unused
        root = xp.sqrt(xp.stop_gradient(penalty))
        stacked = xp.concatenate([(root * directions.T).T, dot(triangle, directions) * ~self.null])
        norm = nonzero(lengths(stacked))
        damping = xp.where(self.unused, 1, xp.finfo(noise.dtype).eps)
        transform = dot(directions / norm, inverse_root(xp.concatenate([stacked / norm, xp.diag(damping)])))
        transform *= ~self.unused
        return transform, xp.maximum(xp.abs(noise[:, None] * transform * ~self.null).max(), self.doubt)


def cleaned(design: jax.Array, null: jax.Array, weight: jax.Array) -> jax.Array:
    """Whitened rows, without the noise that a weak penalty magnifies in the `null` directions."""
    return zeroed(design, null & (weight[:, None] > 0))


def stability_floor(error: jax.Array) -> jax.Array:
    """The share of the all-rows curvature that a replicate must keep, in coordinates with so much noise."""
    return xp.clip((error / (3 * PRECISE)) ** 2, STABLE, 0.1)
