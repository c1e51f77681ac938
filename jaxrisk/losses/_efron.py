"""Efron's (1977) allowance for tied events, in closed form, so that a tie may hold any weight.

`d` tied events hold a share `r` of the hazard at risk. The `l`-th of them meets `1 - r * l / d` of that hazard. With
`a = d / r` and `q = 1 / (1 - l / a)`, the sums over `l = 0, ..., d - 1` are

    sum(-log q) = lgamma(a + 1) - lgamma(a - d + 1) - d * log(a)
    sum(q)      = a * (digamma(a + 1) - digamma(a - d + 1))
    sum(q**2)   = a**2 * (trigamma(a - d + 1) - trigamma(a + 1))

In float32 those differences have no digits left once `a` is large. So each is Stirling's series, subtracted term by
term, after a few steps of the recurrence have moved its argument to where the series holds.
"""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched, running_sum_within
from jaxrisk.losses._survival import Hazards, RiskSets

_STEPS = 3


class TieSums(NamedTuple):
    """A tie that weighs 1 or less is a single event, for which they are 0, `d` and `d`."""

    logs: jax.Array
    first: jax.Array
    second: jax.Array

    @staticmethod
    def of(deaths: jax.Array, share: jax.Array) -> "TieSums":
        is_tie = deaths > 1
        d = xp.where(is_tie, deaths, 2)
        share = xp.where(share > 1, 1, xp.maximum(share, 1e-7))
        a = d / share
        b = a * (1 - share)
        logs = first = second = 0 * a
        for step in range(1, _STEPS + 1):
            low = 1 / (b + step)
            high = 1 / (a + step)
            logs -= xp.log1p(d * low)
            first += d * (a * high) * low
            second += d * (a * high) * (a * low) * (low + high)
        low = 1 / (b + _STEPS + 1)
        high = 1 / (a + _STEPS + 1)
        gap = d * (a * high) * low  # This is a * (low - high).
        log = xp.log1p(d * low)
        logs += (1 / low - 0.5) * log - d + d * xp.log1p((_STEPS + 1) / a)
        logs += (high - low) / 12 - (high**3 - low**3) / 360 + (high**5 - low**5) / 1260
        first += a * log + gap / 2 + gap * (low + high) / 12 - a * ((low**4 - high**4) / 120 - (low**6 - high**6) / 252)
        second += a * gap * (1 + (low + high) / 2 + (low**2 + low * high + high**2) / 6)
        second -= a * (a * (low**5 - high**5)) / 30
        return TieSums(xp.where(is_tie, logs, 0), xp.where(is_tie, first, deaths), xp.where(is_tie, second, deaths))


class Ties(NamedTuple):
    """For rows in a timeline's order. What belongs to a tie stands in its last place."""

    last: jax.Array
    shares: jax.Array  # Of each event in the hazard of its tie, for a unit of weight.
    sums: TieSums

    @staticmethod
    def of(sets: RiskSets, last: jax.Array, hazards: Hazards, totals: jax.Array) -> "Ties":
        own = sets.event * xp.exp(xp.minimum(hazards.logs + (hazards.units - fetched(hazards.units, last)), 20))
        tied = running_sum_within(sets.weight * own, last)
        shares = xp.minimum(own / xp.maximum(fetched(tied, last), 1e-18), 1e9)
        return Ties(last, shares, TieSums.of(sets.deaths, ratio(tied, totals, 1)))

    def means(self, weighted: jax.Array) -> jax.Array:
        """Over each tie's events, by their hazards."""
        return running_sum_within(self.shares * weighted, self.last)
