"""Steps that transform `x`: learners whose prediction is the next step's input."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.arrays import float_type
from jaxrisk._inputs.options import whole
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._basis import anchor, less
from jaxrisk.losses._regression import columns


class Scaler(NamedTuple):
    mean: Any
    scale: Any


def centred(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The columns less their means, and the means. A constant column is exactly 0 on the training rows."""
    origin = anchor(x, weight)
    x = less(x, origin)
    shift = dot(weight, x) / weight.sum()
    return x - shift, origin + shift


def scaler(x: jax.Array, weight: jax.Array) -> Scaler:
    deviations, mean = centred(x, weight)
    variance = dot(weight, deviations**2) / weight.sum()
    return Scaler(mean, jnp.sqrt(jnp.where(variance > 0, variance, 1)))


@pytree
class Standardize(BaseLearner):
    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        leaves, structure = jax.tree.flatten(sample.x)
        each = [[v.reshape(leaf.shape[1:]) for v in scaler(columns(leaf), sample.weight)] for leaf in leaves]
        return self._fitted(Scaler(*(jax.tree.unflatten(structure, part) for part in zip(*each, strict=True))), sample)

    def _predict(self, model: Scaler, x: Tree) -> Tree:
        def apply(leaf: jax.Array, mean: jax.Array, scale: jax.Array) -> jax.Array:
            if leaf.shape[1:] != mean.shape:
                raise ValueError(f"The rows of x have shape {leaf.shape[1:]}, but the model's had {mean.shape}.")
            return (leaf.astype(float_type()) - mean) / scale

        return jax.tree.map(apply, x, model.mean, model.scale)


@pytree
class SelectFeatures(BaseLearner):
    k: int = static()
    ranks_classes: int | None = static(default=None)  # The pipeline sets it, before a classifier.

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        x, weight = lax.stop_gradient((sample.features, sample.weight))
        if self.k > x.shape[1]:
            raise ValueError(f"select_features(k={self.k}) asks for more than the {x.shape[1]} features of x.")
        x = centred(x, weight)[0]
        # The F statistic rises with the share of a feature's variance that y explains, so rank by that.
        if self.ranks_classes is None:
            y = centred(columns(sample.y), weight)[0]
        else:
            y = jax.nn.one_hot(sample.y, self.ranks_classes)
        explained = ratio(dot(y.T * weight, x) ** 2, dot(weight, y**2)[:, None], 0).sum(axis=0)
        best = lax.top_k(ratio(explained, dot(weight, x**2), -1), self.k)[1]
        return self._fitted(jnp.sort(best), sample)

    def _predict(self, model: jax.Array, x: Tree) -> jax.Array:
        return columns(x).at[:, model].get(mode="fill")


def standardize() -> BaseLearner:
    """Give each feature mean 0 and variance 1 on the training rows. A constant feature keeps its scale.

    >>> standardize().fit(jax.random.key(0), [[1.0], [5.0]], [0, 1]).scale.tolist()
    [2.0]
    """
    return Standardize()


def select_features(k: int) -> BaseLearner:
    """Keep the `k` best features: by ANOVA F before a built-in classifier, else by correlation with `y`.

    >>> select_features(1).fit(jax.random.key(0), [[5, 1], [3, 2], [4, 3]], [1.0, 2.0, 3.0]).tolist()
    [1]
    """
    return SelectFeatures(whole(k, "k"))
