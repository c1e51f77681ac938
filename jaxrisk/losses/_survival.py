"""Times to an event, of which some are censored: `y` has the columns time and event."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched, running_sum, runs
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import columns


def times_and_events(y: Tree) -> tuple[jax.Array, jax.Array]:
    """An event that is neither 0 nor 1 is NaN."""
    if (matrix := columns(y)).shape[1] != 2:
        raise ValueError(
            f"y must have two columns, time and event (1, or 0 if censored), but it has {matrix.shape[1]}."
        )
    time, event = matrix.T
    return time, jnp.where((event == 0) | (event == 1), event, jnp.nan)


class Timeline(NamedTuple):
    """The rows from the latest time to the earliest, so that those at risk at any time are the first so many."""

    order: jax.Array
    place: jax.Array  # Of each row in that order.
    event: jax.Array
    last: jax.Array  # The place of the last row with the same time.

    @staticmethod
    def of(y: Tree) -> "Timeline":
        time, event = lax.stop_gradient(times_and_events(y))
        order = jnp.argsort(-time)
        return Timeline(
            order, jnp.zeros_like(order).at[order].set(jnp.arange(len(order))), event[order], runs(time[order])[1]
        )

    def risk_sets(self, weight: jax.Array) -> "RiskSets":
        weight = fetched(weight, self.order)
        deaths = (
            jnp.zeros_like(weight)
            .at[self.last]
            .add(weight * self.event, mode="promise_in_bounds", indices_are_sorted=True)
        )
        return RiskSets(weight, self.event, deaths)


class RiskSets(NamedTuple):
    """Breslow's partial likelihood, for log hazards `z` in a timeline's order."""

    weight: jax.Array
    event: jax.Array
    deaths: jax.Array  # The weight of the events at each time, in its last place.

    def hazards(self, z: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Each row's over the largest, its logarithm, and the weighted sum of those at risk."""
        z -= lax.stop_gradient(jnp.max(jnp.where(self.weight > 0, z, -jnp.inf)))
        hazard = jnp.exp(jnp.minimum(z, 20))
        return hazard, z, running_sum(self.weight * hazard)

    def loss(self, z: jax.Array) -> jax.Array:
        _, z, totals = self.hazards(z)
        return jnp.sum(self.deaths * jnp.log(jnp.where(self.deaths > 0, totals, 1)) - self.weight * self.event * z)

    def expected(self, hazard: jax.Array, totals: jax.Array) -> jax.Array:
        """Each row's expected number of events."""
        return hazard * running_sum(ratio(self.deaths, totals, 0), reverse=True)
