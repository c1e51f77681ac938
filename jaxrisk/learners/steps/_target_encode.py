"""Each category as the shrunk mean target of its rows (Micci-Barreca 2001).

    encoding = (sum of the level's targets + m * mean target) / (the level's rows + m)

`m` is the variance within levels over that between them, which a one-way analysis of variance estimates. Copies of a
row tell no more than one does, so a level's rows are counted as `sum(weight)**2 / sum(weight**2)`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk import plans
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns as as_matrix
from jaxrisk.data._columns import Column, Columns, LevelsUnknown
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Effect, Fit, Fitter, Shared, Tags
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import Chosen, Step, StepModel, checked_columns
from jaxrisk.losses._survival import martingale_residuals
from jaxrisk.plans._inner import as_default, inner_plan
from jaxrisk.plans._plan import Splitter

_FOLDS = as_default(plans.KFold(5))
_LEAST_BETWEEN = 0.01  # Of the targets' variance. At 0, an encoding would be constant.


@pytree
class Encodings(StepModel):
    """`encodings` and `smoothing` have an entry for each chosen column."""

    mean: jax.Array  # Of each target, which is also the encoding of a level without rows.
    encodings: tuple[jax.Array, ...]  # For each level, then for a missing value and for an unseen level.
    smoothing: tuple[jax.Array, ...]


def _places(values: jax.Array, column: Column) -> jax.Array:
    """Among the encodings."""
    count = len(column.levels)
    if column.kind == "text":
        known = jnp.where(values >= 0, values, count + 1)
    else:
        order = np.argsort(column.codes)
        codes = jnp.asarray(column.codes[order], values.dtype)
        nearest = jnp.minimum(jnp.searchsorted(codes, values), count - 1)
        known = jnp.where(codes[nearest] == values, jnp.asarray(order)[nearest], count + 1)
    return jnp.where(jnp.isnan(values), count, known).astype(jnp.int32)


class _Sums(NamedTuple):
    """For each level."""

    weight: jax.Array
    squares: jax.Array  # Of the weights.
    targets: jax.Array  # Weighted, and less their mean over all levels.

    @staticmethod
    def of(places: jax.Array, levels: int, weight: jax.Array, targets: jax.Array) -> "_Sums":
        terms = jnp.column_stack([weight, weight**2, weight[:, None] * targets])
        sums = jax.ops.segment_sum(terms, places, levels)
        return _Sums(sums[:, :1], sums[:, 1:2], sums[:, 2:])

    def smoothing(self, variance: jax.Array) -> jax.Array:
        total = self.weight.sum()
        explained = ratio(ratio(self.targets**2, self.weight, 0).sum(axis=0) / total, variance, 0)
        by_chance = ratio(self.squares, self.weight, 0).sum() / total
        between = jnp.clip((explained - by_chance) / jnp.maximum(1 - by_chance, 1e-3), _LEAST_BETWEEN, 1)
        return (1 - between) / between

    def shrunk(self, smoothing: jax.Array) -> jax.Array:
        return ratio(self.targets, self.weight + smoothing * ratio(self.squares, self.weight, 0), 0)


@pytree
class TargetEncode(Step):
    labels: tuple[object, ...] | None = static(default=None)  # Of the last learner, if it has more than two classes.
    of_hazards: bool = static(default=False)

    _name = "target_encode"
    _tags = Tags()

    def _bind(self, later: Sequence[Fitter]) -> BaseLearner:
        target = later[-1]._target
        labels = target.labels or tuple(range(target.classes or 0))
        bound = super()._bind(later)
        return replace(bound, labels=labels if len(labels) > 2 else None, of_hazards=target.outcome == "survival")

    def _applies_to(self, column: Column) -> bool:
        return column.is_category

    def _made(self, chosen: Columns) -> list[Columns]:
        if unknown := [column for column in chosen if not column.levels]:
            raise LevelsUnknown(unknown, self._name)
        if self.columns is None and (doubts := [column.doubt for column in chosen if column.doubt]):
            raise ValueError(doubts[0])
        if self.labels is None:
            return [(Column(column.name),) for column in chosen]
        return [tuple(Column(f"{column.label}[{label}]") for label in self.labels) for column in chosen]

    def _effect(self, sample: Sample) -> Effect:
        return "general"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared()

    def _targets(self, sample: Sample) -> jax.Array:
        if self.of_hazards:
            return martingale_residuals(sample.y, sample.weight)[:, None]
        if self.labels is not None:
            return jax.nn.one_hot(sample.y, len(self.labels))
        targets = as_matrix(sample.y)
        if (
            targets.shape[1] > 1
            or len(sample.facts.labels or ()) > 2
            or (getattr(sample.facts.host, "classes", 0) or 0) > 2
        ):
            raise ValueError(
                "target_encode takes one target. With more than two classes, the last learner must be a built-in one, "
                "which says how many there are."
            )
        return targets

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        """A training row is encoded by the other folds, or the next learner would read its own target there."""
        arrangement = self._arrange(sample.described)
        matrix = sample.features
        weight = sample.weight
        n = len(weight)
        targets = self._targets(sample)
        mean = weighted_mean(targets.T, weight)
        targets = jnp.where(weight[:, None] > 0, targets - mean, 0)
        variance = weighted_mean(targets.T**2, weight)
        if not arrangement.chosen:
            return Fit(Encodings(arrangement, mean, (), ()), matrix, {})
        plan = inner_plan(_FOLDS, n, sample.outer.groups, sample.outer.gap, sample.outer.periods)
        folds = jax.vmap(Splitter.of(plan, key, n, weight > 0))(jnp.arange(plan._count(n)))

        def of_column(values: jax.Array, column: Column) -> tuple[jax.Array, ...]:
            places = _places(values, column)
            levels = len(column.levels) + 2
            sums = _Sums.of(places, levels, weight, targets)
            smoothing = sums.smoothing(variance)
            shrunk = sums.shrunk(smoothing)

            def add(crossed: jax.Array, fold: Tree) -> tuple[jax.Array, None]:
                others = _Sums.of(places, levels, weight * fold.train, targets).shrunk(smoothing)
                return jnp.where(fold.test[:, None] > 0, others[places], crossed), None

            crossed = lax.scan(add, jnp.where(weight[:, None] > 0, 0, shrunk[places]), folds)[0]
            return mean + shrunk, smoothing, mean + crossed

        encodings, smoothing, made = zip(*map(of_column, arrangement.picked(matrix).T, arrangement.taken), strict=True)
        return Fit(
            Encodings(arrangement, mean, encodings, smoothing), arrangement.arranged(matrix, jnp.hstack(made)), {}
        )

    def _predict(self, model: Encodings, x: Tree) -> jax.Array:
        arrangement = model._arrangement
        matrix = arrangement.matrix(x)
        each = zip(model.encodings, arrangement.picked(matrix).T, arrangement.taken, strict=True)
        made = [jnp.asarray(table)[_places(values, column)] for table, values, column in each]
        return arrangement.arranged(matrix, jnp.hstack(made)) if made else matrix


def target_encode(*, columns: Chosen = None) -> BaseLearner:
    """Replace each column of categories by the mean target of its level, shrunk towards the mean of all.

    It suits columns with too many levels for `one_hot`. The next learner trains on encodings from five inner folds,
    which keep copies, groups and time order, so a column of noise gains it nothing. The scores of training rows, such
    as an apparent one, are of those encodings too. A missing value is a level, and an unseen one gets the mean of all.

    An encoding is `(sum of the level's targets + m * mean of all) / (its rows + m)`. The smoothing `m` is the variance
    within levels over that between them.

    Before a classifier of more than two classes there is a column for each. Before `cox`, the target is the martingale
    residual of the model without features.

    Args:
        columns: names or positions, also of numbers that stand for categories; by default all text and
            categorical columns. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on, and for each chosen one the
        `.encodings` of its sorted levels and the `.smoothing`, in rows.

    References:
        Micci-Barreca (2001), "A preprocessing scheme for high-cardinality categorical attributes in classification and
        prediction problems".

    >>> step = target_encode()
    >>> model = step.fit(0, {"city": ["Oslo", "Bern"] * 5}, [1.0, 3.0] * 5)
    >>> step.predict(model, {"city": ["Bern", "Rome"]}).round(2).tolist()
    [[3.0], [2.0]]
    """
    return TargetEncode(columns=checked_columns(columns))
