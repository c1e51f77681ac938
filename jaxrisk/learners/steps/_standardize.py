"""Centring and scaling the features."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxrisk._diagnostics import entries
from jaxrisk._numerics.conditioning import STABLE, anchor, centred, least_square, lengths, nonzero, subtract
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._pytree import Flag, Tree, pytree
from jaxrisk.data._arrays import float_type
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._labels import Target
from jaxrisk.learners._lineage import Affine, Lineage
from jaxrisk.learners._printing import Term
from jaxrisk.learners._protocol import BaseLearner, Effect, Fit, Sample
from jaxrisk.learners.steps._step import Chosen, Step, checked_columns


class Scaler(NamedTuple):
    mean: Tree
    scale: Tree

    def _terms(self, given: list[Term]) -> list[Term]:
        means, scales = (entries(part).tolist() for part in self)
        return [
            term._replace(shift=term.shift + mean * term.scale, scale=term.scale * scale)
            for term, mean, scale in zip(given, means, scales, strict=True)
        ]


def _shaped_like(x: Tree, values: jax.Array) -> Tree:
    """One value for each column, arranged as a row of `x` is."""
    leaves, structure = jax.tree.flatten(x)
    parts = jnp.split(values, np.cumsum([leaf[0].size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
    )


@pytree
class Standardize(Step):
    """By itself it takes any tree of arrays, which the boundary need not describe."""

    _name = "standardize"
    _follows_mixing = _predicts_affinely = _ignores_constants = True
    _is_always_exact = False

    @property
    def _target(self) -> Target:
        return Target() if self.columns is None else super()._target

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "standardize")
        return [(Column(c.name, "binary" if c.kind == "binary" else "number", c.gaps and None),) for c in chosen]

    def _effect(self, sample: Sample) -> Effect:
        return "linear"

    def _prepare(self, key: jax.Array, sample: Sample) -> tuple[jax.Array, ...] | None:
        arrangement = self._arrange(sample.described)
        if sample.mixing is not None:
            if any(sample.mixing.blocks[place] is None for place in arrangement.chosen):
                return None
            return sample.mixing.source**2, least_square(sample.mixing.source)
        origin = anchor(arrangement.picked(sample.features), sample.weight)
        x = subtract(arrangement.picked(sample.features), origin)
        return origin, x, x**2, least_square(x)

    def _train(self, state: tuple[jax.Array, ...] | None, key: jax.Array, sample: Sample) -> Fit:
        arrangement, weight, exact = self._arrange(sample.described), sample.weight, cast(Flag, True)
        if state is None or sample.whole:
            deviations, mean = centred(arrangement.picked(sample.features), weight)
            scale = lengths(deviations, weight / weight.sum())
        elif sample.mixing is not None:  # In any row, only one column of a feature's block is not 0.
            means, squares = sample.weights.means(sample.mixing.source, state[0])
            matrix = arrangement.picked(sample.mixing.matrix)
            unit = nonzero(lax.stop_gradient(lengths(matrix, squares)))
            shift, square = dot(means, matrix / unit), lengths(matrix / unit, squares) ** 2
            mean, scale = arrangement.picked(sample.mixing.offset) + unit * shift, unit * safe_sqrt(square - shift**2)
            exact = jnp.all(squares >= state[1]) & jnp.all(square - shift**2 >= STABLE * square)
        else:  # Two matrix products for a whole batch, whose difference must keep enough digits.
            shift, square = sample.weights.means(*state[1:3])
            mean, variance = state[0] + shift, square - shift**2
            scale, exact = safe_sqrt(variance), jnp.all((square >= state[3]) & (variance >= STABLE * square))
        zero = jnp.zeros(len(arrangement.given), mean.dtype)
        mean, scale = arrangement.arranged(zero, mean), nonzero(arrangement.arranged(zero, scale))
        model = Scaler(_shaped_like(sample.x, mean), _shaped_like(sample.x, scale))
        return Fit(model, self._predict(model, sample.x), {}, exact)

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
        mean, scale = (ravel_pytree(part)[0] for part in fit.model)
        return Affine(sample.features, mean, scale) if sample.lineage is None else sample.lineage.then(mean, scale)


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
