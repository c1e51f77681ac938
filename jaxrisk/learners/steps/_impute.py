"""Filling in missing values."""

from typing import Any, Literal, NamedTuple, cast

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import Sorted, Tallied
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._columns import Column, Columns
from jaxrisk.data._options import one_of
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import FeatureMap, Lineage
from jaxrisk.learners._printing import Term
from jaxrisk.learners._protocol import Effect, Fit, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Chosen, Step, StepModel, can_map, checked_columns, first_map, map_of

_FEW_LEVELS = 32


@pytree
class Imputer(StepModel):
    """Each field has an entry for each chosen column."""

    _fill: jax.Array  # For the columns with gaps, and 0 for the others.
    _spare: jax.Array  # For those others, which new rows may lack. Unless the model is kept, it is never computed.
    _is_seen: jax.Array  # Some training row has a value. Otherwise the column is 0 for every row.
    _has_missing: jax.Array  # Some training row lacks one. Otherwise its indicator is 0 for every row.

    @property
    def fill(self) -> jax.Array:
        """What stands in for a missing value. For text, the place of a level among the column's."""
        return self._fill + self._spare

    def _terms(self, given: list[Term]) -> list[Term]:
        """Filling in changes no column's units."""
        known = {column.name: term for column, term in zip(self._arrangement.given, given, strict=True)}
        return [known.get(name, Term(name)) for name in self.names]

    def _with_indicators(self, values: jax.Array, indicators: jax.Array) -> jax.Array:
        """Both have an entry for each chosen column. An indicator that is asked for follows its column."""
        arrangement = self._arrangement
        if len(arrangement.columns) == len(arrangement.given):
            return values
        count = len(arrangement.chosen)
        incomplete = _with_missing(arrangement.taken)
        order = np.insert(np.arange(count), incomplete + 1, count + incomplete)
        return xp.concatenate([values, indicators], axis=-1)[..., order]


class _SharedOrder(NamedTuple):
    feature_map: FeatureMap | None
    ordered: dict[str, Any]  # The columns with gaps, by strategy.


def _means(x: jax.Array, weight: jax.Array) -> jax.Array:
    present = ~xp.isnan(x)
    origin = xp.take_along_axis(x, first_true(present & (weight[:, None] > 0), 0)[None], 0)[0]
    origin = xp.nan_to_num(xp.stop_gradient(origin))  # Less this, a constant column is exactly 0.
    return origin + ratio(dot(weight, xp.where(present, x - origin, 0)), dot(weight, present.astype(x.dtype)), 0)


def _ordered(x: jax.Array, columns: list[Column]) -> Sorted | Tallied:
    is_few = all(column.is_category and len(column.levels) <= _FEW_LEVELS for column in columns)
    return Tallied.of(x, [column.codes for column in columns]) if is_few else Sorted.of(x)


def _placed(parts: list[tuple[np.ndarray, jax.Array]], x: jax.Array) -> jax.Array:
    """For each column, its value among those that go with some places, or 0. A scatter would compile far longer."""
    places = np.concatenate([np.zeros(0, int), *(places for places, _ in parts)])
    order = np.full(x.shape[1], len(places))
    order[places] = np.arange(len(places))
    return xp.concatenate([*(values for _, values in parts), xp.zeros(1, x.dtype)])[order]


def _with_missing(chosen: Columns) -> np.ndarray:
    return np.flatnonzero([column.missing is not False for column in chosen])


@pytree
class Impute(Step):
    strategy: str = static()
    indicator: bool = static()

    _name = "impute"
    _tags = STEP_TAGS._replace(follows_lineage=True, runs_in_numpy=True)

    def _applies_to(self, column: Column) -> bool:
        return True

    def _made(self, chosen: Columns) -> list[Columns]:
        def made(column: Column) -> Columns:
            if column.missing is False:
                return (column,)
            kept = column.is_category or self.strategy == "most_frequent"  # Otherwise the fill may be a new value.
            filled = column._replace(missing=False) if kept else column._replace(missing=False, levels=(), place=None)
            return (filled, Column(f"{column.label} missing", "binary"))[: 1 + self.indicator]

        return list(map(made, chosen))

    def _groups(self, chosen: Columns, gaps: bool) -> dict[str, np.ndarray]:
        """Among the chosen columns with or without gaps, those of each strategy."""
        strategies = np.array(["most_frequent" if column.is_category else self.strategy for column in chosen])
        included = np.array([(column.missing is not False) == gaps for column in chosen], bool)
        return {str(name): np.flatnonzero(included & (strategies == name)) for name in np.unique(strategies[included])}

    def _effect(self, sample: Sample) -> Effect:
        gaps = {column.missing for column in self._arrange(sample.described).taken}
        if gaps <= {False}:
            return "fixed" if sample.lineage is None else "linear"
        return "linear" if can_map(sample) and (sample.lineage is None or None not in gaps) else "general"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        arrangement = self._arrange(sample.described)
        groups = self._groups(arrangement.taken, True)
        x = arrangement.picked(sample.features)
        if not groups or (sample.lineage is not None and self._effect(sample) == "general"):
            return Shared()
        ordered = {
            name: _ordered(x[:, places], [arrangement.taken[p] for p in places])
            for name, places in groups.items()
            if name != "mean"
        }
        state = _SharedOrder(first_map(sample), ordered)
        return Shared(state, self._fit_replicate(state, key, sample))

    def _fills(
        self, x: jax.Array, weight: jax.Array, groups: dict[str, np.ndarray], shared: dict[str, Any]
    ) -> jax.Array:
        parts = []
        for name, places in groups.items():
            if name == "mean":
                found = _means(x[:, places], weight)
            else:
                ordered = shared.get(name) or Sorted.of(x[:, places])
                found = ordered.quantiles(weight, (0.5,))[:, 0] if name == "median" else ordered.modes(weight)
            parts.append((places, found))
        return _placed(parts, x)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: _SharedOrder | None, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        weight = sample.weight
        x = arrangement.picked(sample.features)
        incomplete = _with_missing(arrangement.taken)
        fill = self._fills(x, weight, self._groups(arrangement.taken, True), state.ordered if state else {})
        spare = self._fills(x, weight, self._groups(arrangement.taken, False), {})
        missing = xp.isnan(x[:, incomplete]).astype(x.dtype)
        trains = (weight > 0).astype(x.dtype)
        gaps = _placed([(incomplete, dot(trains, missing))], x)
        model = Imputer(arrangement, fill, spare, gaps < trains.sum(), gaps > 0)
        return Fit(model, self._predict(replace(model, _spare=0), sample.x) if len(incomplete) else sample.features, {})

    def _predict(self, model: Imputer, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        chosen = model._arrangement.picked(matrix)
        filled = xp.where(model._is_seen, xp.where(xp.isnan(chosen), model.fill, chosen), 0)
        return model._arrangement.arranged(
            matrix, model._with_indicators(filled, xp.isnan(chosen) & model._has_missing)
        )

    def _lineage(self, state: _SharedOrder | None, fit: Fit, sample: Sample) -> Lineage:
        model = fit.model
        arrangement = fit.model._arrangement
        if not len(incomplete := _with_missing(arrangement.taken)):
            return sample.lineage
        if state is None or (feature_map := map_of(state.feature_map, sample)) is None:
            return None
        blocks = [feature_map.blocks[place] for place in arrangement.chosen]
        marks_missing = np.zeros((len(feature_map.matrix), len(blocks)), bool)
        marks_missing[[cast(range, blocks[place])[-1] for place in incomplete], incomplete] = True
        offset = arrangement.picked(feature_map.offset)
        matrix = xp.where(marks_missing, model._fill - offset, arrangement.picked(feature_map.matrix))
        matrix = model._with_indicators(matrix * model._is_seen, marks_missing & model._has_missing)
        offset = model._with_indicators(offset * model._is_seen, xp.zeros_like(offset))
        made = [
            block for place, block in enumerate(blocks) for _ in range(1 + (self.indicator and place in incomplete))
        ]
        return arrangement.mixed(feature_map, matrix, offset, made)


def impute(
    strategy: Literal["median", "mean", "most_frequent"] = "median", *, columns: Chosen = None, indicator: bool = False
) -> BaseLearner:
    """Fill in missing values from the training rows. A column in which they have no value becomes 0 for all rows.

    Args:
        strategy: "median", "mean" or "most_frequent". Text and categories always get the most frequent, and of
            equals the first level.
        columns: names or positions; by default all. The others are passed on.
        indicator: after each column with gaps, add one that is 1 where its value was missing.

    Returns:
        A step for `pipeline`. Its model has `.fill`, and the `.names` of the columns that it passes on.

    >>> impute().fit(0, [[1.0], [np.nan], [2.0], [9.0]], [0, 0, 0, 0]).fill.tolist()
    [2.0]
    """
    one_of(strategy, "strategy", ("median", "mean", "most_frequent"))
    return Impute(strategy, one_of(indicator, "indicator", (False, True)), columns=checked_columns(columns))
