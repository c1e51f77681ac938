"""Times to an event, of which some are censored: `y` has the columns time and event.

For a stratified learner, the boundary adds a third column with each row's stratum.
"""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched, running_sum_within, runs
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import columns

_WIDEST = 30  # Of log hazards in one unit. A derivative divides by the square of their sum, which float32 must hold.


def times_and_events(y: Tree) -> tuple[jax.Array, jax.Array]:
    """An event that is neither 0 nor 1 is NaN."""
    if (matrix := columns(y)).shape[1] not in (2, 3):
        raise ValueError(
            f"y must have two columns, time and event (1, or 0 if censored), but it has {matrix.shape[1]}."
        )
    time, event = matrix.T[:2]
    return time, xp.where((event == 0) | (event == 1), event, xp.nan)


def strata_of(y: Tree) -> jax.Array | None:
    matrix = columns(y)
    return xp.stop_gradient(matrix[:, 2]) if matrix.shape[1] == 3 else None


class Timeline(NamedTuple):
    """The rows from the latest time to the earliest, so that those at risk at any time are the first so many.

    With strata, that holds within each, and they follow one another.
    """

    order: jax.Array
    place: jax.Array  # Of each row in that order.
    event: jax.Array
    last: jax.Array  # The place of the last row with the same time.
    strata: jax.Array | None = None  # Numbered from 0, in that order.

    @staticmethod
    def of(y: Tree, strata: jax.Array | None = None) -> "Timeline":
        time, event = xp.stop_gradient(times_and_events(y))
        strata = strata_of(y) if strata is None else xp.stop_gradient(strata)
        order = xp.argsort(-time) if strata is None else xp.lexsort((-time, strata))
        last = runs(time[order])[1]
        if strata is not None:
            last = xp.minimum(last, runs(strata[order])[1])
            strata = xp.cumsum(xp.append(False, strata[order][1:] != strata[order][:-1]), dtype=xp.int32)
        return Timeline(order, xp.zeros_like(order).at[order].set(xp.arange(len(order))), event[order], last, strata)

    def risk_sets(self, weight: jax.Array) -> "RiskSets":
        weight = fetched(weight, self.order)
        deaths = (
            xp.zeros_like(weight)
            .at[self.last]
            .add(weight * self.event, mode="promise_in_bounds", indices_are_sorted=True)
        )
        return RiskSets(weight, self.event, deaths, self.strata)


class Hazards(NamedTuple):
    """Each row's hazard, in a unit of its own that the sums over rows allow for.

    One unit, the largest hazard, serves as a rule. But if the late rows have hazards that would underflow in it, the
    unit of each row is the largest hazard among those at risk with it.
    """

    shares: jax.Array  # The hazards in those units,
    logs: jax.Array  # and their logarithms.
    units: jax.Array  # As logarithms, which never fall from one row of a stratum to the next.
    strata: jax.Array | None

    def running_sum(self, values: jax.Array, reverse: bool) -> jax.Array:
        def by_rows() -> jax.Array:
            def add(total: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                total = row[0] * total + row[1]
                return total, total

            goes_on = True if self.strata is None else xp.diff(self.strata) == 0
            factors = xp.pad(xp.where(goes_on, xp.exp(-xp.abs(xp.diff(self.units))), 0), (0, 1) if reverse else (1, 0))
            rows = xp.moveaxis(values, -1, 0)
            return xp.moveaxis(xp.scan(add, xp.zeros_like(rows[0]), (factors, rows), reverse=reverse)[1], 0, -1)

        varies = self.units[0] < self.units[-1] if self.strata is None else xp.ptp(self.units) > 0
        return when(varies, by_rows, running_sum_within(values, self.strata, reverse))

    def at_risk(self, values: jax.Array) -> jax.Array:
        """For each row, the sum of `values` times the hazard over the rows up to it, in its unit."""
        return self.running_sum(self.shares * values, reverse=False)

    def exposed_to(self, rates: jax.Array) -> jax.Array:
        """Each row's hazard times the sum of `rates` from it on. A rate is for one unit of its own row."""
        return self.shares * self.running_sum(rates, reverse=True)


class RiskSets(NamedTuple):
    """Breslow's partial likelihood, for log hazards `z` in a timeline's order."""

    weight: jax.Array
    event: jax.Array
    deaths: jax.Array  # The weight of the events at each time, in its last place.
    strata: jax.Array | None

    def highest(self, values: jax.Array) -> jax.Array:
        """For each row, the highest of the values up to it in its stratum."""
        if self.strata is None:
            return xp.cummax(values)
        places = xp.arange(len(values))

        def reach_further(turn: jax.Array, highest: jax.Array) -> jax.Array:
            earlier = xp.maximum(places - (1 << turn), 0)
            return xp.where(self.strata == self.strata[earlier], xp.maximum(highest, highest[earlier]), highest)  # type: ignore[index]

        return xp.fori_loop(0, (len(values) - 1).bit_length(), reach_further, values)

    def hazards(self, z: jax.Array) -> tuple[Hazards, jax.Array]:
        """Also the weighted sum of those at risk."""
        present = xp.stop_gradient(xp.where(self.weight > 0, z, -xp.inf))
        if self.strata is None:
            first = present[first_true(self.weight > 0)]
        else:
            first = xp.stop_gradient(xp.min(xp.where(self.weight > 0, z, xp.inf)))
        largest = xp.broadcast_to(present.max(), z.shape)
        units = when(largest[0] - first > _WIDEST, lambda: xp.maximum(self.highest(present), first), largest)
        logs = z - units
        hazards = Hazards(xp.exp(xp.minimum(logs, 20)), logs, units, self.strata)
        return hazards, hazards.at_risk(self.weight)

    def loss(self, z: jax.Array) -> jax.Array:
        hazards, totals = self.hazards(z)
        events = self.weight * self.event
        of_ties = (self.deaths - events) * (hazards.units - hazards.units[-1])  # Tied rows may differ in their units.
        return xp.sum(self.deaths * xp.log(xp.where(self.deaths > 0, totals, 1)) - events * hazards.logs + of_ties)

    def expected(self, hazards: Hazards, totals: jax.Array) -> jax.Array:
        """Each row's expected number of events."""
        return hazards.exposed_to(ratio(self.deaths, totals, 0))


def martingale_residuals(y: Tree, weight: jax.Array) -> jax.Array:
    """Events less those expected without any feature, as in the log-rank test."""
    timeline = Timeline.of(y)
    sets = timeline.risk_sets(weight)
    return (sets.event - sets.expected(*sets.hazards(0 * weight)))[timeline.place]
