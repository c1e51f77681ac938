"""A column of 0 and 1 for each category."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._columns import Column, Columns, LevelsUnknown
from jaxrisk.data._options import one_of
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import FeatureMap, Lineage
from jaxrisk.learners._protocol import Effect, Fit, Fitter, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import (
    STEP_TAGS,
    Arrangement,
    Chosen,
    Step,
    StepModel,
    can_map,
    checked_columns,
    first_map,
    map_of,
)

_MOST_LEVELS = 1000  # Of a column that the user has not named.
_MOST_DUMMIES = 10_000


class _Levels(NamedTuple):
    """Those of all chosen columns in turn. A column's gaps are its last level."""

    owner: np.ndarray  # The place among the chosen columns.
    codes: np.ndarray

    @staticmethod
    def of(chosen: Columns) -> "_Levels":
        codes = [np.append(column.codes, [np.nan] * bool(column.missing)) for column in chosen]
        return _Levels(np.repeat(np.arange(len(codes)), list(map(len, codes))), np.concatenate([[], *codes]))

    @property
    def is_first(self) -> np.ndarray:
        return np.diff(self.owner, prepend=-1) > 0

    def marks(self, x: jax.Array) -> jax.Array:
        values = x[..., self.owner]
        return xp.where(np.isnan(self.codes), xp.isnan(values), values == self.codes.astype(x.dtype)).astype(x.dtype)


@pytree
class Encoder(StepModel):
    kept: jax.Array  # For each dummy: whether it can be 1. Not if no training row has its level, or it is dropped.
    _drop_first: bool = static(repr=False)

    def _dummies(self, marks: jax.Array) -> jax.Array:
        levels = _Levels.of(self._arrangement.taken)
        return (marks[..., ~levels.is_first] if self._drop_first else marks) * self.kept


class _SharedLevels(NamedTuple):
    """After a linear step, the first only; else the others."""

    feature_map: FeatureMap | None
    marks: jax.Array | None = None
    all_rows: Fit | None = None


@pytree
class OneHot(Step):
    drop_first: bool = static()
    unseen_are_harmless: bool = static(default=False)  # What follows ignores a dummy that is 0 in all training rows.

    _name = "one_hot"
    _tags = STEP_TAGS._replace(follows_lineage=True, is_always_exact=False, runs_in_numpy=True)

    def _bind(self, later: Sequence[Fitter]) -> BaseLearner:
        return replace(super()._bind(later), unseen_are_harmless=all(step._tags.ignores_constants for step in later))

    def _applies_to(self, column: Column) -> bool:
        return column.is_category

    def _made(self, chosen: Columns) -> list[Columns]:
        if unknown := [column for column in chosen if not column.levels]:
            raise LevelsUnknown(unknown)
        for column in chosen if self.columns is None else ():
            if column.doubt:
                raise ValueError(column.doubt)
            if len(column.levels) > _MOST_LEVELS:
                raise ValueError(
                    f"The column {column.name!r} has {len(column.levels):,} levels, as an id, a date or free text may, "
                    f"and one_hot would make a feature of each. Drop it, or put target_encode first. Above "
                    f"{_MOST_LEVELS:,} levels, one_hot takes only columns that are named in columns=."
                )
        if (count := sum(len(column.levels) for column in chosen)) > _MOST_DUMMIES:
            raise ValueError(
                f"one_hot would make {count:,} features, and its limit is {_MOST_DUMMIES:,}. Use target_encode."
            )

        def dummies(column: Column) -> Columns:
            gap = "(no value)" if "missing" in column.levels else "missing"
            levels = [*column.levels, *[gap] * bool(column.missing)][self.drop_first :]
            return tuple(
                Column(f"{column.label}={level}", "binary", parent=(column.name, column.position)) for level in levels
            )

        return list(map(dummies, chosen))

    def _effect(self, sample: Sample) -> Effect:
        if sample.lineage is None:
            return "fixed"
        chosen = self._arrange(sample.described).taken
        return "linear" if not chosen or (can_map(sample) and all(c.is_category for c in chosen)) else "general"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        arrangement = self._arrange(sample.described)
        effect = self._effect(sample)
        if not arrangement.chosen or effect == "general":
            return Shared()
        if effect == "linear":
            return Shared(_SharedLevels(first_map(sample)))
        all_rows = self._fit(key, sample)
        marks = _Levels.of(arrangement.taken).marks(arrangement.picked(sample.features))
        return Shared(_SharedLevels(None, marks, all_rows), all_rows)

    def _marks_of_source(self, arrangement: Arrangement, feature_map: FeatureMap) -> jax.Array:
        """The levels that the source's marks stand for, now that gaps may have been filled."""
        is_own = np.zeros((len(feature_map.matrix), len(arrangement.chosen)), bool)
        values = feature_map.matrix + feature_map.offset
        for place, column in zip(arrangement.chosen, arrangement.taken, strict=True):
            is_own[cast(range, feature_map.blocks[place]), arrangement.chosen.index(place)] = True
            values = (
                values.at[cast(range, feature_map.blocks[place])[-1], place].set(xp.nan) if column.missing else values
            )
        levels = _Levels.of(arrangement.taken)
        return levels.marks(arrangement.picked(values)) * is_own[:, levels.owner]

    def _encoder(self, arrangement: Arrangement, counts: jax.Array) -> Encoder:
        levels = _Levels.of(arrangement.taken)
        seen = counts > 0
        if self.drop_first:
            before = xp.cumsum(seen) - seen
            seen = (seen & (before > before[levels.is_first][levels.owner]))[~levels.is_first]
        return Encoder(arrangement, seen, self.drop_first)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: _SharedLevels | None, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        trains = (sample.weight > 0).astype(sample.weight.dtype)
        levels = _Levels.of(arrangement.taken)
        if state is None:
            counts = dot(trains, levels.marks(arrangement.picked(sample.features)))
        elif state.marks is not None:
            counts = dot(trains, state.marks)
        else:
            feature_map = cast(FeatureMap, map_of(state.feature_map, sample))
            counts = dot(dot(trains, feature_map.source), self._marks_of_source(arrangement, feature_map))
        model = self._encoder(arrangement, counts)
        if state is None or state.all_rows is None:
            return Fit(model, self._predict(model, sample.x), {})
        differs = model.kept != state.all_rows.model.kept
        if self.unseen_are_harmless:
            differs &= (counts > 0)[~levels.is_first if self.drop_first else slice(None)]
        return Fit(model, state.all_rows.prediction, {}, ~differs.any())

    def _predict(self, model: Encoder, x: Tree) -> jax.Array:
        arrangement = model._arrangement
        matrix = arrangement.matrix(x)
        if not arrangement.chosen:
            return matrix
        marks = _Levels.of(arrangement.taken).marks(arrangement.picked(matrix))
        return arrangement.arranged(matrix, model._dummies(marks))

    def _lineage(self, state: _SharedLevels | None, fit: Fit, sample: Sample) -> Lineage:
        model = fit.model
        arrangement = fit.model._arrangement
        if not arrangement.chosen:
            return sample.lineage
        if state is None or (feature_map := map_of(state.feature_map, sample)) is None:
            return None
        levels = _Levels.of(arrangement.taken)
        matrix = model._dummies(self._marks_of_source(arrangement, feature_map))
        owner = levels.owner[~levels.is_first] if self.drop_first else levels.owner
        blocks = [feature_map.blocks[arrangement.chosen[place]] for place in owner]
        mixed = arrangement.mixed(feature_map, matrix, xp.zeros(len(owner), matrix.dtype), blocks)
        if self.drop_first:
            return mixed
        sums = (owner == np.arange(len(arrangement.chosen))[:, None]) * model.kept.astype(matrix.dtype)
        sums = arrangement.arranged(xp.zeros((len(sums), len(arrangement.given)), sums.dtype), sums)
        return replace(mixed, redundant=xp.concatenate([mixed.redundant, sums]))


def one_hot(*, columns: Chosen = None, drop_first: bool = False) -> BaseLearner:
    """Replace each column of categories by a column of 0 and 1 for each of its levels.

    Levels are sorted, unless an ordered categorical type declares their order.
    A level that the training rows lack is all zeros. Missing values that reach this step are a level of their own.

    Args:
        columns: names or positions, also of numbers that stand for categories; by default all text and
            categorical columns. The others are passed on.
        drop_first: leave out the first level that the training rows have, as the reference.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on.

    >>> one_hot().fit(0, {"age": [30, 40, 50], "city": ["Oslo", "Bern", "Oslo"]}, [0, 1, 0]).names
    ('age', 'city=Bern', 'city=Oslo')
    """
    return OneHot(one_of(drop_first, "drop_first", (False, True)), columns=checked_columns(columns))
