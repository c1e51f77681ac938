"""Train on the past, test on what follows."""

from typing import Any

import jax
import numpy as np

from jaxrisk._pytree import Count, assign, is_traced, pytree, static
from jaxrisk.data._arrays import host_array
from jaxrisk.data._frames import declared_order
from jaxrisk.data._labels import Ids, identifiers
from jaxrisk.data._options import whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._units import Units


@pytree
class TimeSeries(Plan):
    """A backtest, for rows in time order: train on the past, and test on the stretch that follows.

    Args:
        folds: the number of stretches. They have `n // (folds + 1)` rows each, and end with the last row.
        gap: the rows between the end of training and a stretch.
        window: the most rows to train on; by default all earlier ones.
        groups: for panel data, the rows' periods, as numbers, dates or an ordered categorical. Those then give the
            order and stay whole, and all counts are of periods.

    References:
        Tashman (2000), "Out-of-sample tests of forecasting accuracy".

    >>> TimeSeries(2, gap=1).splits(jax.random.key(0), 6).train.sum(axis=1).tolist()
    [1.0, 3.0]
    """

    folds: int = static(default=5)
    gap: int = static(default=0)
    window: int | None = static(default=None)
    groups: Ids = None

    _takes_groups = False

    def __post_init__(self) -> None:
        window = None if self.window is None else whole_number(self.window, "window")
        assign(self, folds=whole_number(self.folds, "folds"), gap=whole_number(self.gap, "gap", 0), window=window)
        given = self.groups
        self._code_ids()
        if given is None or is_traced(given):
            return
        periods = host_array(given, "groups").ravel().tolist()
        if declared := declared_order(given):
            rank = {period: place for place, period in enumerate(declared)}
            assign(self, groups=identifiers([rank[period] for period in periods], "groups"))
        elif isinstance(periods[0], str) and (np.diff(np.unique(self.groups, return_index=True)[1]) < 0).any():
            raise ValueError(
                "The periods in groups are text, whose sorted order is not the order in which they first appear. "
                "Pass them as numbers, dates or an ordered categorical."
            )

    @property
    def _gap(self) -> int:
        return self.gap

    def _count(self, n: int) -> int:
        return self.folds

    def _test_start(self, units: Count, fold: Count) -> Any:
        return units - (self.folds - fold) * (units // (self.folds + 1))

    def _train_units(self, units: int) -> set[int]:
        if units <= self.folds or self._test_start(units, 0) <= self.gap:
            raise self._too_few(units, f"rows to train on before {self.folds} folds and a gap of {self.gap}")
        return {min(self._test_start(units, fold) - self.gap, self.window or units) for fold in range(self.folds)}

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        start, stop = (self._test_start(units.total, fold) for fold in (replicate, replicate + 1))
        age = start - self.gap - units.rank
        # Inside a learner, the gap may leave an early fold nothing to train on. It then tests nothing.
        test = (start <= units.rank) & (units.rank < stop) & (start > self.gap)
        return (age > 0) & (age <= (self.window or units.total)), test
