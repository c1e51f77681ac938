"""Centring and scaling the features."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxrisk._numerics.conditioning import STABLE, anchor, centred, least_square, lengths, nonzero, subtract
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._pytree import Flag, Tree, pytree
from jaxrisk.data._arrays import float_type
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample


class Scaler(NamedTuple):
    mean: Tree
    scale: Tree


def _shaped_like(x: Tree, values: jax.Array) -> Tree:
    """One value for each column, arranged as a row of `x` is."""
    leaves, structure = jax.tree.flatten(x)
    parts = jnp.split(values, np.cumsum([leaf[0].size for leaf in leaves])[:-1])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape[1:]) for part, leaf in zip(parts, leaves, strict=True)]
    )


@pytree
class Standardize(BaseLearner):
    _effect = "linear"
    _predicts_affinely = True

    def _prepare(self, key: jax.Array, sample: Sample) -> tuple[jax.Array, ...]:
        origin = anchor(sample.features, sample.weight)
        x = subtract(sample.features, origin)
        return origin, x, x**2, least_square(x)

    def _train(self, state: tuple[jax.Array, ...] | None, key: jax.Array, sample: Sample) -> Fit:
        weight, exact = sample.weight, cast(Flag, True)
        if state is None or sample.whole:
            deviations, mean = centred(sample.features, weight)
            scale = lengths(deviations, weight / weight.sum())
        else:  # Two matrix products for a whole batch, whose difference must keep enough digits.
            shift, square = sample.weights.means(*state[1:3])
            mean, variance = state[0] + shift, square - shift**2
            scale, exact = safe_sqrt(variance), jnp.all((square >= state[3]) & (variance >= STABLE * square))
        model = Scaler(_shaped_like(sample.x, mean), _shaped_like(sample.x, nonzero(scale)))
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

    def _affine(self, model: Scaler) -> tuple[jax.Array, jax.Array]:
        return ravel_pytree(model.mean)[0], ravel_pytree(model.scale)[0]


def standardize() -> BaseLearner:
    """Give each feature mean 0 and variance 1 on the training rows. A constant feature keeps its scale.

    >>> standardize().fit(jax.random.key(0), [[1.0], [5.0]], [0, 1]).scale.tolist()
    [2.0]
    """
    return Standardize()
