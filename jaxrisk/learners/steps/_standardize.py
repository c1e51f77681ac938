"""Centring and scaling the features."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._diagnostics import entries
from jaxrisk._numerics.conditioning import STABLE, anchor, centred, least_square, lengths, nonzero, subtract
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._pytree import Number, Tree, pytree
from jaxrisk.data._arrays import float_type
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import Lineage, Scaling
from jaxrisk.learners._printing import Term
from jaxrisk.learners._protocol import Effect, Fit, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Chosen, Step, checked_columns


class Scaler(NamedTuple):
    mean: Tree
    scale: Tree

    def _terms(self, given: list[Term]) -> list[Term]:
        means, scales = (entries(part).tolist() for part in self)
        return [
            term._replace(shift=term.shift + mean * term.scale, scale=term.scale * scale)
            for term, mean, scale in zip(given, means, scales, strict=True)
        ]


class _SharedColumns(NamedTuple):
    """Columns whose weighted means give a replicate's: the features less an origin, or the source of their map."""

    origin: jax.Array | None
    rows: jax.Array
    squares: jax.Array
    least_square: jax.Array


def _shaped_like(x: Tree, values: jax.Array) -> Tree:
    """One value for each column, arranged as a row of `x` is."""
    leaves, structure = jax.tree.flatten(x)
    parts = xp.split(values, np.cumsum([leaf[0].size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
    )


@pytree
class Standardize(Step):
    """By itself it takes any tree of arrays, which the boundary need not describe."""

    _name = "standardize"
    _tags = STEP_TAGS._replace(
        follows_lineage=True,
        is_always_exact=False,
        ignores_constants=True,
        predicts_affinely=True,
        runs_in_numpy=True,
        standardizes=True,
    )

    @property
    def _target(self) -> Target:
        return Target() if self.columns is None else super()._target

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "standardize")
        return [(Column(c.name, "binary" if c.kind == "binary" else "number", c.missing and None),) for c in chosen]

    def _effect(self, sample: Sample) -> Effect:
        return "linear"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        arrangement = self._arrange(sample.described)
        if sample.lineage is None:
            origin = anchor(arrangement.picked(sample.features), sample.weight)
            rows = subtract(arrangement.picked(sample.features), origin)
            return Shared(_SharedColumns(origin, rows, rows**2, least_square(rows)))
        if sample.feature_map is None or any(sample.feature_map.blocks[place] is None for place in arrangement.chosen):
            return Shared()
        rows = sample.feature_map.source
        return Shared(_SharedColumns(None, rows, rows**2, least_square(rows)))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        deviations, mean = centred(arrangement.picked(sample.features), sample.weight)
        return self._with(mean, lengths(deviations, sample.weight / sample.weight.sum()), sample)

    def _fit_replicate(self, state: _SharedColumns, key: jax.Array, sample: Sample) -> Fit:
        """Two matrix products for a whole batch, whose difference must keep enough digits."""
        shift, square = sample.weights.means(state.rows, state.squares)
        exact = xp.all(square >= state.least_square)
        origin: Tree = state.origin
        unit: Number = 1
        if sample.feature_map is not None:  # In any row, only one column of a feature's block is not 0.
            arrangement = self._arrange(sample.described)
            matrix = arrangement.picked(sample.feature_map.matrix)
            origin = arrangement.picked(sample.feature_map.offset)
            unit = nonzero(xp.stop_gradient(xp.abs(matrix).max(axis=0)))
            shift = dot(shift, matrix / unit)
            square = dot(square, (matrix / unit) ** 2)
            exact &= xp.all((square == 0) | (square > xp.finfo(square.dtype).tiny ** 0.5))
        variance = square - shift**2
        fit = self._with(origin + unit * shift, unit * safe_sqrt(variance), sample)
        return fit._replace(exact=exact & xp.all(variance >= STABLE * square))

    def _with(self, mean: jax.Array, scale: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        zero = xp.zeros(len(arrangement.given), mean.dtype)
        mean = arrangement.arranged(zero, mean)
        scale = nonzero(arrangement.arranged(zero, scale))
        model = Scaler(_shaped_like(sample.x, mean), _shaped_like(sample.x, scale))
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: Scaler, x: Tree) -> Tree:
        def apply(leaf: jax.Array, mean: jax.Array, scale: jax.Array) -> jax.Array:
            if leaf.shape[1:] != mean.shape:
                raise ValueError(f"The rows of x have shape {leaf.shape[1:]}, but the model's had {mean.shape}.")
            return (leaf.astype(float_type()) - mean) / scale

        given, fitted = (str(jax.tree.structure(tree)) for tree in (x, model.mean))
        if given != fitted:
            raise ValueError(f"x is arranged as {given}, but the model was fitted on {fitted}. Pass it in that form.")
        return jax.tree.map(apply, x, model.mean, model.scale)

    def _lineage(self, state: Tree, fit: Fit, sample: Sample) -> Lineage:
        mean, scale = (xp.concatenate(list(map(xp.ravel, jax.tree.leaves(part)))) for part in fit.model)
        return Scaling(sample.features, mean, scale) if sample.lineage is None else sample.lineage.then(mean, scale)


def standardize(*, columns: Chosen = None) -> BaseLearner:
    """Give each feature mean 0 and variance 1 on the training rows. A constant feature keeps its scale.

    Args:
        columns: names or positions; by default all numbers. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has a `.mean` and a `.scale` for every column: 0 and 1 for those passed on.

    >>> standardize().fit(jax.random.key(0), [[1.0], [5.0]], [0, 1]).scale.tolist()
    [2.0]
    """
    return Standardize(columns=checked_columns(columns))
