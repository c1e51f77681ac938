"""A measure corrected for optimism, and its interval from the same replicates."""

import math
from functools import partial

import jax
import numpy as np

from jaxrisk._numerics.host import namespace, on_host, special
from jaxrisk._numerics.masked import deviation
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Number, pytree, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._options import fraction
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._intervals import Interval
from jaxrisk.resampling._scoring import Replicates

Range = tuple[float, float]


@partial(on_host, static_argnums=0)
def limits(ends: Range, level: Number, apparent: jax.Array, corrected: jax.Array, replicates: Replicates) -> Interval:
    xp = namespace(apparent)
    gaps, test = (replicates.full - replicates.train).T, replicates.test.T  # type: ignore[operator]
    error = xp.maximum(deviation(gaps, xp.isfinite(gaps)), 0.76 * deviation(test, xp.isfinite(test)))
    margin = -special(apparent).ndtri((1 - level) / 2) * error
    return Interval(corrected - margin, corrected + margin)


def memorises(best: float, seen: jax.Array, unseen: jax.Array) -> jax.Array:
    """Whether a measure on training rows is far nearer to its best value than on others."""
    return abs(seen - best) < 0.3 * abs(unseen - best)


def best_value(measure: Measure) -> float:
    return math.nan if measure.higher_is_better is None else measure._traits.range[measure.higher_is_better]


@pytree
class Corrected(Report):
    """One measure of a `Validation`."""

    apparent: jax.Array  # The fit on all rows, scored on them.
    optimism: jax.Array  # The mean of `replicates.full - replicates.train`.
    corrected: jax.Array  # Their sum.
    out_of_bag: jax.Array
    low: jax.Array
    high: jax.Array
    _risk: BootstrapRisk
    _range: Range = static()
    _best: float | None = static()

    _title = "Corrected for optimism"
    _shown = ("apparent", "optimism", "corrected", "low", "high", "out_of_bag")

    @staticmethod
    def of(risk: BootstrapRisk, measure: Measure, level: Number) -> "Corrected":
        ends, best = measure._traits.range, best_value(measure)
        low, high = limits(ends, level, risk.apparent, risk.corrected, risk.replicates)
        return Corrected(
            risk.apparent,
            risk.optimism,
            risk.corrected,
            risk.out_of_bag,
            low,
            high,
            risk,
            ends,
            best if math.isfinite(best) else None,
        )

    @property
    def replicates(self) -> Replicates:
        return self._risk.replicates

    @property
    def _caption(self) -> Caption:  # type: ignore[override]
        return self._risk._caption

    @property
    def _memorises(self) -> bool:
        return self._best is not None and bool(np.any(memorises(self._best, self.apparent, self.out_of_bag)))

    @property
    def _curve(self) -> tuple[jax.Array, ...]:
        return self.apparent, self.corrected, self.out_of_bag, self.low, self.high

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """For the value that the model fitted on all rows has on new ones."""
        return limits(self._range, fraction(level, "level"), self.apparent, self.corrected, self.replicates)
