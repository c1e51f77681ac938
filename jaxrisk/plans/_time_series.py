"""Train on the past, test on what follows."""

from dataclasses import field
from typing import Any

import jax

from jaxrisk._pytree import Count, assign, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._units import Units


@pytree
class TimeSeries(Plan):
    """For rows in time order: the last `folds` stretches of `n // (folds + 1)` rows are tested in turn.

    Training ends `gap` rows before each stretch and takes at most the last `window` rows.

    >>> TimeSeries(2, gap=1).splits(jax.random.key(0), 6).train.sum(axis=1).tolist()
    [1.0, 3.0]
    """

    folds: int = static(default=5)
    gap: int = static(default=0)
    window: int | None = static(default=None)
    groups: Ids = field(
        default=None, init=False, repr=False
    )  # Of an inner plan: in time order, and counted as rows are.

    _takes_groups = False

    def __post_init__(self) -> None:
        window = None if self.window is None else whole_number(self.window, "window")
        assign(self, folds=whole_number(self.folds, "folds"), gap=whole_number(self.gap, "gap", 0), window=window)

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
