"""Keeping the features that explain most of `y`."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.conditioning import anchor, centred, least_square, lengths, nonzero, subtract
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._columns import Column, Columns, places_of, require_numbers
from jaxrisk.data._labels import Target
from jaxrisk.data._options import whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit, Fitter, Shared, Tags
from jaxrisk.learners._sample import Sample
from jaxrisk.losses._survival import martingale_residuals

_ALL = -1  # In place of a number of classes: as many as `y` has.
_KEPT = 0.03  # The share of a mean square that a variance must be, if it is found by subtracting.
# The features less their anchor, their squares, the targets, and the `least_square` of features and of targets.
_SharedSums = tuple[jax.Array, ...]


def _normalised(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The training rows, with each column centred and of length 1."""
    x = jnp.where(weight[:, None] > 0, centred(x, weight)[0], 0)
    return x / nonzero(lengths(x, weight))


@pytree
class SelectFeatures(BaseLearner):
    k: int = static()
    ranks_classes: int | None = static(default=None)
    ranks_hazards: bool = static(default=False)
    spared: tuple[Hashable, ...] = static(default=(), repr=False)  # They are passed on too, after the `k` best.

    _tags = Tags(follows_lineage=True, predicts_affinely=True)

    @property
    def _target(self) -> Target:
        return Target(picks_columns=True)

    def _bind(self, later: Sequence[Fitter]) -> BaseLearner:
        target = later[-1]._target
        classes = target.classes or (_ALL if target.classifies else None)
        return replace(
            self, ranks_classes=classes, ranks_hazards=target.outcome == "survival", spared=later[-1]._spared
        )

    def _passes_on(self, columns: Columns) -> Columns:
        spared = tuple(columns[place] for place in places_of(self.spared, columns, "The learner"))
        require_numbers([column for column in columns if column not in spared], "select_features")
        return tuple(Column(f"selected{place + 1}") for place in range(self.k)) + spared

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        if self.ranks_hazards or sample.feature_map is not None:
            return Shared()
        x, y, weight = lax.stop_gradient((sample.source, self._targets(sample), sample.weight))
        x = subtract(x, anchor(x, weight))
        y = subtract(y, anchor(y, weight)) if self.ranks_classes is None else y
        return Shared((x, x**2, y, least_square(x), least_square(y)))

    def _targets(self, sample: Sample) -> jax.Array:
        if self.ranks_hazards:
            return martingale_residuals(sample.y, sample.weight)[:, None]
        classes = sample.facts.host.classes if sample.facts.host and self.ranks_classes == _ALL else self.ranks_classes
        return columns(sample.y) if classes is None else jax.nn.one_hot(sample.y, classes)

    def _explained(self, sample: Sample) -> jax.Array:
        """The share of each feature's variance that `y` explains, with which F rises. -1 for a constant feature."""
        x, y, weight = lax.stop_gradient((sample.features, self._targets(sample), sample.weight))
        x = _normalised(x, weight)
        y = _normalised(y, weight) if self.ranks_classes is None else y
        explained = ratio(dot(y.T * weight, x) ** 2, dot(weight, y**2)[:, None], 0).sum(axis=0)
        return jnp.where(x.any(axis=0), explained, -1)

    def _from_sums(self, state: _SharedSums, weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The same from products that a batch shares, and whether their differences kept enough digits."""
        x, squares, y, least, y_least = state
        mass = lax.stop_gradient(weight / weight.sum())
        mean, square, y_mean, y_square = (dot(mass, values) for values in (x, squares, y, y**2))
        variance = square - mean**2
        y_variance = y_square - (y_mean**2 if self.ranks_classes is None else 0)
        covariance = dot(y.T * mass, x) - y_mean[:, None] * mean
        explained = ratio(ratio(covariance, safe_sqrt(y_variance)[:, None], 0) ** 2, variance, 0).sum(axis=0)
        exact = jnp.all((square >= least) & (variance >= _KEPT * square))
        exact &= jnp.all((y_square >= y_least) & (y_variance >= _KEPT * y_square))
        return jnp.where(square > 0, explained, -1), exact

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: _SharedSums | None, key: jax.Array, sample: Sample) -> Fit:
        spared = np.array(places_of(self.spared, sample.described, "The learner"), np.int32)
        if self.k > (d := sample.source.shape[1] - len(spared)):
            raise ValueError(f"select_features(k={self.k}) asks for more than the {d} features of x.")
        explained, exact = (self._explained(sample), None) if state is None else self._from_sums(state, sample.weight)
        best = jnp.append(jnp.sort(lax.top_k(explained.at[spared].set(-2), self.k)[1]), spared)
        if sample.scaling is None:
            return Fit(best, self._predict(best, sample.x), {}, exact)
        source, shift, scale = sample.scaling  # Only the columns that are kept need be scaled.
        return Fit(best, ((source.T[best] - shift[best, None]) / scale[best, None]).T, {}, exact)

    def _predict(self, model: jax.Array, x: Tree) -> jax.Array:
        return columns(x).at[:, model].get(mode="fill")


def select_features(k: int) -> BaseLearner:
    """Keep the `k` best features: by ANOVA F before a built-in or host classifier, else by correlation with `y`.

    Before `cox`, that is with the martingale residuals of the model without features.

    Args:
        k: their number.

    Returns:
        A step for `pipeline`. Its model is the kept columns' numbers.

    References:
        Ambroise and McLachlan (2002), "Selection bias in gene extraction on the basis of microarray gene-expression
        data".

    >>> select_features(1).fit(jax.random.key(0), [[5, 1], [3, 2], [4, 3]], [1.0, 2.0, 3.0]).tolist()
    [1]
    """
    return SelectFeatures(whole_number(k, "k"))
