"""The normal equations of one replicate, for when no basis can be shared: in three forms, for `newton`.

That is so after a step that gives each replicate other features or mixes shared ones, and with more features than
rows, where a replicate loses most directions.

The unknowns `u` have a row for each output, which begins with its prediction at the `origin`.
"""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.conditioning import PRECISE, anchor, least_square, subtract
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_scaled
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Number, Tree, pytree, replace
from jaxrisk.data._columns import Column
from jaxrisk.learners._lineage import Mixing
from jaxrisk.learners._protocol import Sample
from jaxrisk.learners.linear._features import is_wide
from jaxrisk.losses._survival import Hazards

_FLOOR = 3e-5  # With less curvature than this share of the diagonal, steps are too rough to be trusted.


class Coupled(NamedTuple):
    """The curvature of a loss that compares each row with a weighted mean of the rows up to it, as Cox's does."""

    own: jax.Array  # (1, 1, n)
    hazards: Hazards  # Each row's share in those means.
    totals: jax.Array  # The running sum of the weighted shares.
    counts: jax.Array  # How often each mean is compared with.
    weight: jax.Array

    def _means(self, values: jax.Array) -> jax.Array:
        return ratio(self.hazards.at_risk(self.weight * values), self.totals, 0)

    def times(self, change: jax.Array) -> jax.Array:
        return self.own[0] * change - self.hazards.exposed_to(ratio(self.counts, self.totals, 0) * self._means(change))

    def excess(self, columns: jax.Array) -> jax.Array:
        """By which the Gram matrix under `own` exceeds the Hessian, for `columns` of shape `(k, n)`."""
        return plain_gram(self._means(columns).T, self.counts)


# Second derivatives by the predictions, for a unit of weight: a number for a quadratic loss, else an array of
# shape `(outputs, outputs, n)`.
Curvature = jax.Array | Coupled


def own_part(curvature: Curvature) -> jax.Array:
    return curvature.own if isinstance(curvature, Coupled) else curvature


def _floor(offset: jax.Array) -> jax.Array:
    """For features whose squared size is `offset` times their variance, and whose stored values are rounded."""
    return lax.stop_gradient(jnp.maximum(_FLOOR, offset * (jnp.finfo(offset.dtype).eps / PRECISE) ** 2))


def _move(matrix: jax.Array, excess: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
    move, stable = solve_scaled(matrix, -excess.reshape(-1, len(matrix)).T, floor)
    return move.T.reshape(excess.shape), stable


class Primal(NamedTuple):
    """One unknown for each feature."""

    origin: jax.Array
    design: jax.Array  # (1 + features, n): ones, then the centred features.
    penalty: jax.Array
    y: Tree
    weight: jax.Array
    floor: jax.Array

    @staticmethod
    def of(sample: Sample, y: Tree, strength: jax.Array) -> "Primal":
        mass = sample.weight / sample.weight.sum()
        first = lax.stop_gradient(sample.source[jnp.argmax(mass)])  # Less this, a constant column is exactly 0.
        x = (sample.source - first).T
        shift = lax.stop_gradient(dot(x, mass))
        x, origin = x - shift[:, None], first + shift
        penalty = strength * (jnp.ones_like(origin) if sample.affine is None else sample.affine.scale**2)
        variance, vanishes = dot(x**2, mass), dot(jnp.abs(x), mass) > 0
        vanishes &= variance < jnp.finfo(x.dtype).tiny ** 0.75
        floor = _floor(jnp.max(jnp.where(vanishes, jnp.inf, ratio(origin**2, variance, 0))))
        return Primal(
            origin, jnp.pad(x, ((1, 0), (0, 0)), constant_values=1), jnp.pad(penalty, (1, 0)), y, sample.weight, floor
        )

    @property
    def size(self) -> int:
        return len(self.design)

    def coef(self, u: jax.Array) -> jax.Array:
        return u[:, 1:]

    def predictions(self, u: jax.Array) -> jax.Array:
        return dot(u, self.design)

    def conditions(self, u: jax.Array, slope: jax.Array) -> jax.Array:
        return dot(self.weight * slope, self.design.T) + self.penalty * u

    def system(self, curvature: Curvature) -> jax.Array:
        outputs = len(own) if jnp.ndim(own := own_part(curvature)) else 1
        weighted = (self.weight * own).reshape(outputs, 1, outputs, -1) * self.design[:, None]
        matrix = dot(weighted.reshape(-1, len(self.weight)), self.design.T).reshape(outputs * self.size, -1)
        matrix += jnp.diag(jnp.tile(self.penalty, outputs))
        return matrix - curvature.excess(self.design) if isinstance(curvature, Coupled) else matrix

    def step(self, system: jax.Array, excess: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
        """The move that takes conditions at `excess` to 0, and whether the system was stable."""
        return _move(system, excess, floor)

    def response(self, curvature: Curvature, excess: jax.Array) -> jax.Array:
        return self.step(self.system(curvature), excess, 0.0)[0]


@pytree
class Products:
    """What replicates share if their features mix the same columns."""

    gram: Gram  # Of ones and those columns.
    least_square: jax.Array
    mixing: Mixing | None  # Of the source, unless steps have mixed it.
    start: jax.Array | None = None  # Predictions near those of any replicate.

    @staticmethod
    def of(sample: Sample, start: jax.Array | None = None) -> "Products | None":
        """None if the columns are too many."""
        numbers, own = tuple(map(Column, range(sample.source.shape[1]))), None
        if (mixing := sample.mixing) is None:
            if not Mixing.suits(numbers, len(sample.weight)):
                return None
            mixing = own = Mixing.of(sample.source, numbers, sample.weight)
        gram = Gram.of(jnp.pad(mixing.source, ((0, 0), (1, 0)), constant_values=1))
        return Products(gram, least_square(mixing.source), own, lax.stop_gradient(start))

    def mixed(self, sample: Sample) -> Sample:
        return sample if self.mixing is None else replace(sample, mixing=self.mixing.after(sample.affine), affine=None)


class Mixed(NamedTuple):
    """One unknown for each feature. The features are never formed, so a batch shares every product with the rows."""

    origin: jax.Array
    gram: Gram
    turn: jax.Array  # From the shared columns to ones and the features less their origin.
    penalty: jax.Array  # A matrix.
    y: Tree
    weight: jax.Array
    floor: jax.Array

    @staticmethod
    def of(products: Products, mixing: Mixing, weight: jax.Array, y: Tree, strength: jax.Array) -> "Mixed":
        squares = lax.stop_gradient(dot(weight, mixing.source**2) / weight.sum())
        floor = _floor(
            jnp.max(jnp.where(squares >= products.least_square, ratio(mixing.origin**2, squares, 0), jnp.inf))
        )
        penalty = jnp.diag(jnp.broadcast_to(strength, mixing.offset.shape))
        if strength.ndim == 0:
            # The best or shortest coefficients are orthogonal to a redundant combination, so a penalty on it changes
            # nothing but the condition number.
            size = ratio(mixing.redundant**2, dot(squares, mixing.matrix**2), 0).sum(axis=1)
            penalty += plain_gram(mixing.redundant, lax.stop_gradient(ratio(weight.sum() / 4, size, 0)))
        turn = jnp.pad(mixing.matrix, (1, 0)).at[0, 0].set(1)
        return Mixed(mixing.offset, products.gram, turn, jnp.pad(penalty, (1, 0)), y, weight, floor)

    @property
    def size(self) -> int:
        return len(self.penalty)

    def coef(self, u: jax.Array) -> jax.Array:
        return u[:, 1:]

    def predictions(self, u: jax.Array) -> jax.Array:
        return dot(dot(u, self.turn.T), self.gram.rows.T)

    def conditions(self, u: jax.Array, slope: jax.Array) -> jax.Array:
        return dot(dot(self.weight * slope, self.gram.rows), self.turn) + dot(u, self.penalty)

    def system(self, curvature: Curvature) -> tuple[jax.Array, jax.Array]:
        """The matrix, and by what factor its rounding errors exceed the usual."""
        outputs = len(own) if jnp.ndim(own := own_part(curvature)) else 1
        weights, pairs = (self.weight * own).reshape(outputs, outputs, -1), np.triu_indices(outputs)
        grams = jax.vmap(self.gram)(weights[pairs]) if outputs > 1 else self.gram(weights[0, 0])[None]
        place = np.zeros((outputs, outputs), int)
        place[pairs] = np.arange(len(grams))
        hessians = grams - curvature.excess(self.gram.rows.T) if isinstance(curvature, Coupled) else grams
        blocks = dot(self.turn.T, dot(hessians, self.turn))[np.maximum(place, place.T)]
        matrix = (blocks + np.eye(outputs, dtype=bool)[:, :, None, None] * self.penalty).swapaxes(1, 2)
        matrix = matrix.reshape(outputs * self.size, -1)
        # A feature that is a small difference of shared columns has lost digits to them.
        sizes = dot(jnp.diagonal(grams[np.diagonal(place)], axis1=1, axis2=2), self.turn**2).ravel()
        return matrix, jnp.maximum(lax.stop_gradient(ratio(sizes, jnp.diagonal(matrix), 0)).max(), 1)

    def step(
        self, system: tuple[jax.Array, jax.Array], excess: jax.Array, floor: Number
    ) -> tuple[jax.Array, jax.Array]:
        return _move(system[0], excess, floor * system[1])

    def response(self, curvature: Curvature, excess: jax.Array) -> jax.Array:
        return self.step(self.system(curvature), excess, 0.0)[0]


@pytree
class Rows:
    """What the replicates of wide data share."""

    origin: jax.Array
    x: jax.Array  # The source less its origin.
    products: jax.Array | Gram  # Between rows. After linear steps they depend on the scales.
    start: jax.Array | None = None  # Predictions near those of any replicate.

    @staticmethod
    def of(sample: Sample, shared: bool = True) -> "Rows":
        origin = anchor(sample.source, sample.weight)
        x = subtract(sample.source, origin)
        if sample.affine is None:
            return Rows(origin, x, dot(x, x.T))
        return Rows(origin, x, Gram.of(x.T) if shared else dot(x * sample.affine.scale**-2, x.T))


class Dual(NamedTuple):
    """Coefficients as a combination `a` of the rows: optimal if `penalty * a + weight * slope` and `sum(a)` are 0."""

    origin: jax.Array
    x: jax.Array
    stretch: jax.Array  # The inverse square of each feature's scale.
    products: jax.Array
    penalty: jax.Array
    y: Tree
    weight: jax.Array
    floor: jax.Array

    @staticmethod
    def of(rows: Rows, sample: Sample, y: Tree, strength: jax.Array) -> "Dual":
        stretch = jnp.ones_like(rows.origin) if sample.affine is None else sample.affine.scale**-2
        products = rows.products(stretch) if isinstance(rows.products, Gram) else rows.products
        spread = dot(sample.weight, jnp.diagonal(products)) / sample.weight.sum()
        floor = _floor(
            jnp.where(spread > jnp.finfo(spread.dtype).tiny ** 0.75, dot(rows.origin**2, stretch) / spread, jnp.inf)
        )
        return Dual(rows.origin, rows.x, stretch, products, strength, y, sample.weight, floor)

    @property
    def size(self) -> int:
        return 1 + len(self.x)

    def coef(self, u: jax.Array) -> jax.Array:
        return dot(u[:, 1:], self.x) * self.stretch

    def predictions(self, u: jax.Array) -> jax.Array:
        return dot(self.coef(u), self.x.T) + u[:, :1]

    def conditions(self, u: jax.Array, slope: jax.Array) -> jax.Array:
        return jnp.column_stack([u[:, 1:].sum(axis=1), self.penalty * u[:, 1:] + self.weight * slope])

    def system(self, curvature: Curvature) -> tuple[jax.Array, jax.Array, jax.Array]:
        root = safe_sqrt(self.weight * jnp.ravel(own_part(curvature)))
        # As `a` sums to 0, a constant added to the products only moves the level. It keeps the matrix regular.
        constant = dot(root, jnp.diagonal(self.products)) / root.sum() / len(root)
        return root[:, None] * (self.products + constant) * root + jnp.diag(self.penalty * (root > 0)), root, constant

    @staticmethod
    def _levelled(free: jax.Array, pushed: jax.Array, total: jax.Array, constant: jax.Array) -> jax.Array:
        """The `free` move of `a`, less what the level that takes away its `total` has `pushed`."""
        level = ratio(free.sum(axis=1) + total, pushed.sum(), 0)
        return jnp.column_stack([level - constant * total, free - level[:, None] * pushed])

    def step(self, system: tuple[jax.Array, ...], excess: jax.Array, floor: Number) -> tuple[jax.Array, jax.Array]:
        """As `Primal.step`, but outputs must share their curvature."""
        matrix, root, constant = system
        solved, stable = solve_scaled(matrix, jnp.column_stack([ratio(-excess[:, 1:], root, 0).T, root]), floor)
        return self._levelled(root * solved[:, :-1].T, root * solved[:, -1], excess[:, 0], constant), stable

    def response(self, curvature: Curvature, excess: jax.Array) -> jax.Array:
        """A step that JAX sees to be linear in `excess`, which in a derivative rows of weight 0 have too."""
        matrix, root, constant = self.system(curvature)
        absent = jnp.where(self.weight == 0, -ratio(excess[:, 1:], self.penalty, 0), 0)
        rhs = ratio(-excess[:, 1:], root, 0) - root * dot(absent, self.products)
        free, pushed = (root * solve_scaled(matrix, side.T, 0.0)[0].T for side in (rhs, root[None]))
        return self._levelled(free, pushed[0], excess[:, 0] + absent.sum(axis=1), constant).at[:, 1:].add(absent)


Problem = Primal | Mixed | Dual
Shared = Rows | Products


def problem_of(shared: Shared | None, sample: Sample, y: Tree, strength: jax.Array) -> Problem:
    """Without `shared` work, from the sample alone."""
    strength = jnp.asarray(strength, sample.weight.dtype)
    if isinstance(shared, Products):
        return Mixed.of(shared, cast(Mixing, sample.mixing), sample.weight, y, strength)
    if is_wide(sample) and strength.ndim == 0:
        return Dual.of(shared or Rows.of(sample, shared=False), sample, y, strength)
    return Primal.of(sample, y, strength)
