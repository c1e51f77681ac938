"""Keeping the features that explain most of `y`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import centred, lengths, nonzero
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Target
from jaxrisk.data._options import whole_number
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample


def _normalised(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The training rows, with each column centred and of length 1."""
    x = jnp.where(weight[:, None] > 0, centred(x, weight)[0], 0)
    return x / nonzero(lengths(x, weight))


@pytree
class SelectFeatures(BaseLearner):
    k: int = static()
    ranks_classes: int | None = static(default=None)

    @property
    def _target(self) -> Target:
        return Target(picks_columns=True)

    def _bind(self, target: Target) -> BaseLearner:
        return replace(self, ranks_classes=target.classes)

    def _train(self, state: None, key: jax.Array, sample: Sample) -> Fit:
        x, weight = lax.stop_gradient((sample.features, sample.weight))
        if self.k > x.shape[1]:
            raise ValueError(f"select_features(k={self.k}) asks for more than the {x.shape[1]} features of x.")
        x = _normalised(x, weight)
        # The F statistic rises with the share of a feature's variance that y explains, so rank by that.
        if self.ranks_classes is None:
            y = _normalised(lax.stop_gradient(columns(sample.y)), weight)
        else:
            y = jax.nn.one_hot(sample.y, self.ranks_classes)
        explained = ratio(dot(y.T * weight, x) ** 2, dot(weight, y**2)[:, None], 0).sum(axis=0)
        best = jnp.sort(lax.top_k(jnp.where(x.any(axis=0), explained, -1), self.k)[1])
        return Fit(best, self._predict(best, sample.x), {})

    def _predict(self, model: jax.Array, x: Tree) -> jax.Array:
        return columns(x).at[:, model].get(mode="fill")


def select_features(k: int) -> BaseLearner:
    """Keep the `k` best features: by ANOVA F before a built-in classifier, else by correlation with `y`.

    >>> select_features(1).fit(jax.random.key(0), [[5, 1], [3, 2], [4, 3]], [1.0, 2.0, 3.0]).tolist()
    [1]
    """
    return SelectFeatures(whole_number(k, "k"))
