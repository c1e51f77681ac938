"""A linear learner for a table in which one column is no feature, such as an exposure or the strata."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxrisk._pytree import Flag, Tree, pytree, replace, static
from jaxrisk.data._arrays import columns as as_matrix
from jaxrisk.data._columns import Column, Columns, places_of
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit, Shared, Tags, likelihood
from jaxrisk.learners._sample import Sample


def checked_column(column: Any, argument: str) -> Hashable:
    column = column.item() if isinstance(column, np.generic) else column
    if not isinstance(column, str | int) or isinstance(column, bool) or (isinstance(column, int) and column < 0):
        raise ValueError(
            f"{argument} must be the name or the position of a column of x, but it is a {type(column).__name__}. "
            "Put the values in the table, so that new rows bring their own."
        )
    return column


def split(x: Tree, place: Any) -> tuple[jax.Array, jax.Array]:
    """The features, and that column."""
    matrix = as_matrix(x)
    return matrix[:, np.delete(np.arange(matrix.shape[1]), place)], matrix[:, place]


@pytree
class BesideColumn(BaseLearner):
    learner: BaseLearner
    column: Hashable = static()

    _argument = ""  # That names the column.

    def _check(self, column: Column) -> None:
        """Refuse a column that cannot serve."""
        raise NotImplementedError

    def _told(self, sample: Sample, values: jax.Array) -> Sample:
        """With the column's values among its facts."""
        raise NotImplementedError

    def _completed(self, fit: Fit, sample: Sample) -> Fit:
        """From the fit of `learner`."""
        raise NotImplementedError

    @property
    def _tags(self) -> Tags:  # type: ignore[override]
        return self.learner._tags._replace(shares_without_y=False)

    @property
    def _target(self) -> Target:
        return self.learner._target._replace(picks_columns=True, reads_columns=True)

    @property
    def _spared(self) -> tuple[Hashable, ...]:
        return (self.column,)

    def _place(self, columns: Columns) -> int:
        return places_of(self._spared, columns, self._argument)[0]

    def _passes_on(self, columns: Columns) -> None:
        place = self._place(columns)
        self._check(columns[place])
        if len(columns) < 2:
            raise ValueError(f"x has no feature beside the {self._argument}.")
        self.learner._passes_on(columns[:place] + columns[place + 1 :])

    def _without_column(self, sample: Sample) -> Sample:
        place = self._place(sample.described)
        x, values = split(sample.x, place)
        lineage = sample.lineage and sample.lineage.of_features(np.delete(np.arange(x.shape[1] + 1), place))
        return self._told(replace(sample, x=x, lineage=lineage).knowing(columns=None), values)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._completed(self.learner._fit(key, self._without_column(sample)), sample)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        state, all_rows = self.learner._share(key, self._without_column(sample))
        return Shared(state, all_rows and self._completed(all_rows, sample))

    def _fit_replicate(self, state: Any, key: jax.Array, sample: Sample) -> Fit:
        return self._completed(self.learner._fit_replicate(state, key, self._without_column(sample)), sample)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        return likelihood(self.learner, fit, self._without_column(sample))

    def _shrinks(self, sample: Sample) -> Flag | None:
        return self.learner._shrinks(sample)
