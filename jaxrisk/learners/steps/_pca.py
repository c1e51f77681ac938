"""Principal components."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import PRECISE, STABLE, centred, compressed, least_square, nonzero
from jaxrisk._numerics.gram import Gram
from jaxrisk._numerics.linalg import dot, eigh, left_singular_vectors
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._options import whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import FeatureMap, Lineage
from jaxrisk.learners._protocol import Effect, Fit, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Chosen, Step, StepModel, can_map, checked_columns, first_map, map_of

_APART = 1e-4  # Of the largest variance: how far apart a covariance matrix must put two components to tell them apart.


@pytree
class Components(StepModel):
    mean: jax.Array
    components: jax.Array  # (k, chosen columns), each of length 1, or 0 if the training rows have too few directions.
    variance: jax.Array  # Along each, with the number of rows for a divisor.


class _Spectrum(NamedTuple):
    """Falling eigenvalues, and their vectors as columns."""

    values: jax.Array
    vectors: jax.Array


@jax.custom_jvp
def _differentiable(spectrum: _Spectrum, left: jax.Array, right: jax.Array) -> _Spectrum:
    """That of `left.T @ right`, which may lack the eigenvalues that are 0."""
    return spectrum


@_differentiable.defjvp
def _differentiable_jvp(primals: Tree, tangents: Tree) -> tuple[_Spectrum, _Spectrum]:
    values, vectors = spectrum = _differentiable(*primals)
    moved = jax.jvp(lambda left, right: dot(left.T, dot(right, vectors)), primals[1:], tangents[1:])[1]
    inner = dot(vectors.T, moved)
    least = jnp.finfo(values.dtype).eps ** 2 * values[0]

    def inverse(gap: jax.Array) -> jax.Array:
        return ratio(jnp.ones_like(gap), jnp.where(jnp.abs(gap) > least, gap, 0), 0)

    turned = dot(vectors, inner * inverse(values - values[:, None]))
    if vectors.shape[1] < len(vectors):
        turned += (moved - dot(vectors, inner)) * inverse(values)
    return spectrum, _Spectrum(jnp.diagonal(inner), turned)


class _SharedProducts(NamedTuple):
    feature_map: FeatureMap | None
    products: Gram
    least_square: jax.Array


@pytree
class Pca(Step):
    k: int = static()

    _name = "pca"
    _tags = STEP_TAGS._replace(follows_lineage=True, is_always_exact=False, ignores_constants=True)

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "pca")
        if self.k > len(chosen):
            raise ValueError(f"pca({self.k}) asks for more components than the {len(chosen)} columns that it gets.")
        return [tuple(Column(f"PC{j + 1}") for j in range(self.k))] + [()] * (len(chosen) - 1)

    def _passes_on(self, columns: Columns) -> Columns:
        if not self._arrange(columns).chosen:
            raise ValueError("pca gets no column of numbers. Put learners.one_hot() before it.")
        return super()._passes_on(columns)

    def _effect(self, sample: Sample) -> Effect:
        return "linear" if can_map(sample) else "general"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        first = first_map(sample)
        if (feature_map := map_of(first, sample)) is None:
            return Shared()
        return Shared(_SharedProducts(first, Gram.of(feature_map.source), least_square(feature_map.source)))

    def _of_rows(self, x: jax.Array, mass: jax.Array) -> tuple[jax.Array, jax.Array, _Spectrum, jax.Array]:
        """The mean, a unit, the spectrum in that unit, and whether rounding has blurred a component."""
        x, mean = centred(x, mass)
        x = jnp.where((mass[:, None] > 0) | (jnp.abs(x) < jnp.finfo(x.dtype).max ** 0.25), x, 0)
        unit = nonzero(lax.stop_gradient(jnp.abs(x * (mass[:, None] > 0)).max()))
        x /= unit
        rows = compressed(jnp.sqrt(lax.stop_gradient(mass))[:, None] * x)
        rows = jnp.pad(rows, ((0, max(self.k - len(rows), 0)), (0, 0)))
        # With the longest columns first, the small components keep their digits whatever the columns' units.
        order = jnp.argsort(-(norms := jnp.linalg.norm(rows, axis=0)))
        vectors = jnp.zeros((x.shape[1], len(rows)), x.dtype).at[order].set(left_singular_vectors(rows[:, order].T))
        sizes = jnp.linalg.norm(dot(rows, vectors), axis=0)
        noise = jnp.finfo(x.dtype).eps * (dot(norms, jnp.abs(vectors)) + jnp.finfo(x.dtype).eps * norms.max())
        real = sizes > 10 * noise
        spectrum = _differentiable(_Spectrum(sizes**2 * real, vectors * real), mass[:, None] * x, x)
        return mean, unit, spectrum, jnp.any((real & (noise > PRECISE * sizes))[: self.k])

    def _of_products(
        self, state: _SharedProducts, matrix: jax.Array, source: jax.Array, mass: jax.Array
    ) -> tuple[jax.Array, jax.Array, _Spectrum, jax.Array]:
        """The same for `source @ matrix`, but last whether the covariances had enough digits."""
        unit = nonzero(lax.stop_gradient(jnp.abs(matrix).max()))
        products = state.products(mass)
        mean = dot(dot(mass, source), matrix)
        matrix = matrix / unit
        covariance = dot(matrix.T, dot(products, matrix)) - jnp.outer(mean / unit, mean / unit)
        values, vectors = eigh(covariance)
        values = values[::-1]
        vectors = vectors[:, ::-1]
        top = jnp.max(dot(jnp.diagonal(products), matrix**2))
        top = jnp.maximum(top, values[0])
        gaps = -jnp.diff(values, append=0.0)[: self.k]
        exact = (
            (values[self.k - 1] > STABLE * top) & (gaps.min() > _APART * top) & (top > jnp.finfo(top.dtype).tiny ** 0.5)
        )
        spectrum = _differentiable(_Spectrum(values, vectors), covariance, jnp.eye(len(values), dtype=values.dtype))
        return mean, unit, spectrum, exact & jnp.all(jnp.diagonal(products) >= state.least_square)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: _SharedProducts | None, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        mass = sample.weight / sample.weight.sum()
        exact = None
        imprecise = jnp.array(False)
        if state is None:
            mean, unit, (values, vectors), imprecise = self._of_rows(arrangement.picked(sample.features), mass)
        else:
            feature_map = cast(FeatureMap, map_of(state.feature_map, sample))
            found = self._of_products(state, arrangement.picked(feature_map.matrix), feature_map.source, mass)
            mean, unit, (values, vectors), exact = found
            mean += arrangement.picked(feature_map.offset)
        vectors = vectors[:, : self.k]
        # The largest entry is positive, and of nearly equal ones the first.
        largest = jnp.argmax(jnp.abs(vectors) >= (1 - 1e-4) * jnp.abs(vectors).max(axis=0), axis=0)
        vectors *= jnp.sign(jnp.take_along_axis(vectors, largest[None], 0))
        model = Components(arrangement, mean, vectors.T, values[: self.k] * unit**2)
        return Fit(model, self._predict(model, sample.x), {"imprecise": imprecise}, exact)

    def _predict(self, model: Components, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        return model._arrangement.arranged(
            matrix, dot(model._arrangement.picked(matrix) - model.mean, model.components.T)
        )

    def _lineage(self, state: _SharedProducts | None, fit: Fit, sample: Sample) -> Lineage:
        if state is None or (feature_map := map_of(state.feature_map, sample)) is None:
            return None
        arrangement = fit.model._arrangement
        turn = fit.model.components.T
        offset = dot(arrangement.picked(feature_map.offset) - fit.model.mean, turn)
        return arrangement.mixed(
            feature_map, dot(arrangement.picked(feature_map.matrix), turn), offset, [None] * self.k
        )


def pca(k: int, *, columns: Chosen = None) -> BaseLearner:
    """Replace some columns by their first `k` principal components on the training rows, centred but not scaled.

    Args:
        k: the number of components.
        columns: names or positions; by default all numbers. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has `.mean`, `.components`, their `.variance`, and the `.names` of the columns
        that it passes on.

    References:
        Hotelling (1933), "Analysis of a complex of statistical variables into principal components".

    >>> model = pca(1).fit(0, [[0, 0], [3, 4], [6, 8]], [0, 0, 0])
    >>> [round(float(entry), 3) for entry in model.components[0]]
    [0.6, 0.8]
    """
    return Pca(whole_number(k, "k"), columns=checked_columns(columns))
