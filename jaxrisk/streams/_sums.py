"""Tables of running sums that do not drift in float32, and whose update costs no more than its batch."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.ordered import fetched
from jaxrisk._pytree import pytree

_DENSE = 8  # Up to so many cells for each term, one pass over the table is quicker than fetching the terms' cells.


def _carried(high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Their rounded sum, and exactly what the rounding has left (Knuth's two-sum)."""
    total = high + low
    high, low, fixed = lax.stop_gradient((high, low, total))
    part = fixed - high
    return total, jnp.where(jnp.isfinite(fixed), (high - (fixed - part)) + (low - part), 0)


@pytree
class Sums:
    """Each sum is `high + low`. New terms go to `low`, which is small enough to keep their digits."""

    high: jax.Array  # (cells, columns)
    low: jax.Array

    @staticmethod
    def zeros(cells: int, columns: int) -> "Sums":
        return Sums(jnp.zeros((cells, columns)), jnp.zeros((cells, columns)))

    @property
    def value(self) -> jax.Array:
        return self.high + self.low

    def added(self, cells: jax.Array, terms: jax.Array) -> "Sums":
        """With each row of `terms` added to the cell that `cells` names."""
        options = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        low = self.low.at[cells].add(terms, **options)  # type: ignore[arg-type]
        if len(low) <= _DENSE * len(cells):
            return Sums(*_carried(self.high, low))
        # A cell that is named twice is given the same value twice.
        new = _carried(fetched(self.high, cells), fetched(low, cells))
        return Sums(*(table.at[cells].set(part, **options) for table, part in zip((self.high, low), new, strict=True)))  # type: ignore[arg-type]

    def rotated(self, cells: jax.Array) -> "Sums":
        return Sums(jnp.roll(self.high, cells, 0), jnp.roll(self.low, cells, 0))

    def merged(self, other: "Sums") -> "Sums":
        high, rest = _carried(self.high, other.high)
        return Sums(*_carried(high, rest + self.low + other.low))
