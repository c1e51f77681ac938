"""Bootstraps of rows in time order, which draw runs of neighbours."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.branching import unfused
from jaxrisk._numerics.ordered import BLOCK, running_sum
from jaxrisk._pytree import assign, pytree, static
from jaxrisk.data._options import whole_number
from jaxrisk.plans._bootstrap import Drawing
from jaxrisk.plans._random import below, bits, stream_of
from jaxrisk.plans._units import Units


class _OfRuns(Drawing):
    length: float

    _takes_groups = False
    _without_influence = "a jackknife assumes independent rows"

    @property
    def _gap(self) -> int:
        return 0

    def _train_units(self, units: int) -> set[int]:
        if units <= self.length:
            raise self._too_few(units, f"more rows than length={self.length:g}")
        return {units}


@pytree
class BlockBootstrap(_OfRuns):
    """For rows in time order: runs of `length` rows, drawn until there are `n`.

    Runs wrap round from the last row to the first, so that every row has the same chance.

    Args:
        replicates: the number of samples.
        length: of a run. It should exceed the memory of the series.

    References:
        Politis and Romano (1992), "A circular block-resampling procedure for stationary data".

    >>> BlockBootstrap(2, length=4).splits(jax.random.key(0), 10).train.sum(axis=1).tolist()
    [10.0, 10.0]
    """

    replicates: int = static()
    length: int = static()

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"), length=whole_number(self.length, "length"))

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        block, step = jnp.divmod(jnp.arange(len(units.rank), dtype=jnp.int32), self.length)
        return (below(bits(stream_of(seed, replicate), block), units.total) + step) % units.total


@pytree
class Stationary(_OfRuns):
    """For rows in time order: runs of random length, drawn until there are `n` rows.

    After each row a run ends with a chance of `1 / length`. The result depends less on that choice than with
    `BlockBootstrap`. Runs wrap round from the last row to the first.

    Args:
        replicates: the number of samples.
        length: the mean length of a run, which need not be whole. It should exceed the memory of the series.

    References:
        Politis and Romano (1994), "The stationary bootstrap".

    >>> Stationary(2, length=4).splits(jax.random.key(0), 10).train.sum(axis=1).tolist()
    [10.0, 10.0]
    """

    replicates: int = static()
    length: float = static()

    def __post_init__(self) -> None:
        length = self.length.item() if isinstance(self.length, np.ndarray) and self.length.ndim == 0 else self.length
        if not isinstance(length, numbers.Real) or not length >= 1:
            raise ValueError(f"length must be a number of 1 or more, but it is {self.length!r}.")
        assign(self, replicates=whole_number(self.replicates, "replicates"), length=float(length))

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        stream = stream_of(seed, replicate)
        n = len(units.rank)
        total = n if units.plain else units.total
        place = jnp.arange(n + -n % BLOCK, dtype=jnp.int32)  # Fused with padding, the hash would run one row at a time.
        begins = bits(stream, ~place) <= np.uint32(2**32 / self.length - 1)
        run = (running_sum(begins.astype(float)) if n <= 2**24 else jnp.cumsum(begins)).astype(jnp.int32)

        def rows() -> jax.Array:
            # A run that is shifted by a uniform amount starts at a uniform row, wherever it lies in the sample.
            shifted = place + below(bits(stream, run), total)
            return jnp.where(shifted < total, shifted, shifted - total)

        return unfused(rows, replicate)[:n]
