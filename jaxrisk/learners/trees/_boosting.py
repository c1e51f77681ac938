"""Gradient boosting of histogram trees, with XGBoost's objective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.branching import in_turn
from jaxrisk._numerics.conditioning import centred, lengths, nonzero
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import is_traced, pytree, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter, share, whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._early_stopping import EarlyStopping, stop_early
from jaxrisk.learners._model import nan_where
from jaxrisk.learners._protocol import Fit, Shared, Tags
from jaxrisk.learners._responses import as_prediction, responses
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.trees._bins import Bins, Ranked
from jaxrisk.learners.trees._tree import Tree, grown, leaf_values
from jaxrisk.losses import log_loss, squared

_DEEPEST = 10
_MOST_BINS = 1024


class Ensemble(NamedTuple):
    """The model of `boosting`: a start, and for each round a tree for each output. Rounds not run have values of 0."""

    start: jax.Array
    trees: Tree


class _Progress(NamedTuple):
    trees: Tree
    z: jax.Array  # (outputs, n)


@pytree
class Boosting(BaseLearner):
    learning_rate: jax.Array
    alpha: jax.Array
    min_child_weight: jax.Array
    subsample: jax.Array | None
    early_stopping: EarlyStopping | None
    trees: int = static()
    depth: int = static()
    bins: int = static()
    classes: Target = static()

    _tags = Tags(shares_without_y=True, takes_missing=True)

    @property
    def _target(self) -> Target:
        return self.classes._replace(picks_columns=True, reads_columns=True)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared(Ranked.of(sample.features))

    def _terms(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """Each row's gradient and curvature, of shape `(outputs, 2, n)`."""
        if self.classes.classes is None:
            return jnp.stack([z - y, jnp.ones_like(z)], axis=1)
        p = jax.nn.sigmoid(z) if len(z) == 1 else jax.nn.softmax(z, axis=0)
        return jnp.stack([p - y, jnp.maximum(p * (1 - p) * min(len(z), 2), 1e-16)], axis=1)

    def _shaped(self, z: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return z.T * jnp.array([-0.5, 0.5]) if self.classes.classes == 2 else z.T.reshape(-1, *shape)

    def _start(self, sample: Sample, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """The best constant; and the targets, their unit and that constant as the trees see them."""
        y = responses(sample, self.classes.classes)
        classes = self.classes.classes
        if classes is None:
            deviations, mean = centred(columns(y), weight)
            unit = nonzero(lax.stop_gradient(lengths(deviations, weight / weight.sum())))
            return mean.reshape(y.shape[1:]), (deviations / unit).T, unit, 0 * mean
        logits = as_prediction(dot(weight, y) / weight.sum(), classes)
        logits = jnp.diff(logits) if classes == 2 else logits - logits.mean()
        return logits, y.T[classes == 2 :], jnp.ones_like(logits), logits

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: Ranked | None, key: jax.Array, sample: Sample) -> Fit:
        return in_turn(Boosting._boosted)(self, state, key, sample)

    def _boosted(self, state: Ranked | None, key: jax.Array, sample: Sample) -> Fit:
        weight = sample.weight
        split_key, rows_key = jax.random.split(key)
        stopping = self.early_stopping
        if stopping is not None:
            weight, held = (part * weight for part in stopping._split(split_key, sample)[1])
        x = sample.features
        bins = Bins.of(state or Ranked.of(x), x, sample.described, weight, self.bins)
        start, y, unit, level = self._start(sample, weight)

        def predicted(z: jax.Array) -> jax.Array:
            return self._shaped(z * unit[:, None] + (start.ravel() - level)[:, None], start.shape)

        def grow(terms: jax.Array) -> tuple[Tree, jax.Array]:
            return grown(bins, terms, self.depth, self.alpha, self.min_child_weight)

        def boost(z: jax.Array, number: jax.Array) -> tuple[jax.Array, Tree]:
            used = weight
            if self.subsample is not None:
                used *= jax.random.uniform(jax.random.fold_in(rows_key, number), weight.shape) < self.subsample
            terms = self._terms(z, y) * used
            trees, values = lax.map(grow, terms) if len(z) > 1 else jax.tree.map(lambda a: a[None], grow(terms[0]))
            return z + self.learning_rate * values, trees._replace(
                values=self.learning_rate * unit[:, None] * trees.values
            )

        def advance(progress: _Progress, number: jax.Array) -> _Progress:
            z, trees = boost(progress.z, number)
            return _Progress(jax.tree.map(lambda all, new: all.at[number].set(new), progress.trees, trees), z)

        def validated(progress: _Progress) -> jax.Array:
            return weighted_mean(
                (squared if self.classes.classes is None else log_loss)(predicted(progress.z), sample.y), held
            )

        z = jnp.broadcast_to(level[:, None], y.shape)
        info = dict[str, Any]()
        if stopping is None:
            z, trees = lax.scan(jax.checkpoint(boost), z, jnp.arange(self.trees))
        else:
            blank = jax.tree.map(lambda s: jnp.zeros((self.trees, *s.shape), s.dtype), jax.eval_shape(boost, z, 0)[1])
            (trees, z), info = stop_early(
                advance, validated, _Progress(blank, z), self.trees, stopping.patience, stopping.min_delta
            )
        return nan_where(~weight.any(), Fit(Ensemble(start, trees), predicted(z), info))

    def _predict(self, model: Ensemble, x: Any) -> jax.Array:
        features = columns(x).T

        def add(z: jax.Array, trees: Tree) -> tuple[jax.Array, None]:
            return z + jax.vmap(leaf_values, (0, None))(trees, features), None

        z = lax.scan(add, jnp.zeros((model.start.size, features.shape[1]), features.dtype), model.trees)[0]
        return self._shaped(z + model.start.reshape(-1, 1), model.start.shape)


def boosting(
    trees: int = 100,
    depth: int = 3,
    learning_rate: ArrayLike = 0.1,
    *,
    classes: Classes | None = None,
    bins: int = 64,
    alpha: ArrayLike = 1.0,
    min_child_weight: ArrayLike = 1.0,
    subsample: ArrayLike = 1.0,
    early_stopping: EarlyStopping | None = None,
) -> BaseLearner:
    """Gradient-boosted trees on squared loss, or with `classes` on log loss. A missing value takes the better side.

    Args:
        trees: the number of rounds. With more than two classes, each round grows a tree for each class.
        depth: of every tree, up to 10.
        learning_rate: the share of each tree's values that is added.
        classes: their number, or their labels; None for regression.
        bins: the most for each feature, up to 1,024. Each fit finds its own, of equal weight, on its training rows.
        alpha: the penalty on squared leaf values, which is XGBoost's `reg_lambda`.
        min_child_weight: the least sum of weighted curvatures in a leaf; for regression, of weights.
        subsample: the chance that a row takes part in a round.
        early_stopping: it watches the loss on held-out rows, and its epochs are rounds.

    Returns:
        A learner that predicts values or logits.

    References:
        - Friedman (2001), "Greedy function approximation: a gradient boosting machine".
        - Chen and Guestrin (2016), "XGBoost: a scalable tree boosting system".

    >>> learner, x = boosting(50, 1, 0.5), [0.0, 1.0, 2.0, float("nan")]
    >>> jnp.round(learner.predict(learner.fit(0, x, [1, 5, 5, 1]), x)).tolist()
    [1.0, 5.0, 5.0, 1.0]
    """
    depth = whole_number(depth, "depth")
    bins = whole_number(bins, "bins", 2)
    subsample = share(subsample, "subsample")
    if depth > _DEEPEST or bins > _MOST_BINS:
        raise ValueError(
            f"boosting takes a depth up to {_DEEPEST} and up to {_MOST_BINS:,} bins, but got {depth} and {bins}. For "
            "more, pass an estimator of XGBoost's, LightGBM's or scikit-learn's in its place."
        )
    if not isinstance(early_stopping, EarlyStopping | None):
        raise ValueError(f"early_stopping must be None or a learners.EarlyStopping, but it is {early_stopping!r}.")
    return Boosting(
        hyperparameter(learning_rate, "learning_rate", positive=True),
        hyperparameter(alpha, "alpha"),
        hyperparameter(min_child_weight, "min_child_weight"),
        None if not is_traced(subsample) and subsample == 1 else hyperparameter(subsample, "subsample", positive=True),
        early_stopping,
        whole_number(trees, "trees"),
        depth,
        bins,
        Target.of(classes),
    )
