"""Plans that draw with replacement, and test on what was not drawn."""

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, assign, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._random import below, bits, stream_of
from jaxrisk.plans._units import Units


@custom_vmap
def _histogram(values: jax.Array) -> jax.Array:
    """Row by row, how often each of `0..n-1` occurs among `n` values. A batch stays one flat scatter."""
    rows, n = values.shape
    slots = values + n * jnp.arange(rows, dtype=jnp.int32)[:, None]
    counts = jnp.zeros(rows * n, jnp.uint8 if are_many(n) else jnp.int32)  # Bytes stay in the cache for longer.

    def added() -> jax.Array:
        return counts.at[slots].add(1, mode="promise_in_bounds", wrap_negative_indices=False)

    # The branch is always taken. On CPU it keeps XLA from drawing the values inside the scatter's scalar loop.
    return (jax.lax.cond(slots[0, 0] >= 0, added, lambda: counts) if on_cpu() else added()).reshape(rows, n)


@_histogram.def_vmap
def _histograms(size: int, batched: Tree, values: jax.Array) -> tuple[jax.Array, bool]:
    if values.size >= 2**31:
        return jax.lax.map(_histogram, values), True
    return _histogram(values.reshape(-1, values.shape[-1])).reshape(values.shape), True


def counted(drawn: jax.Array, units: Units) -> tuple[jax.Array, jax.Array]:
    """The split in which the first `units.total` entries of `drawn` are the units that train."""
    n = len(drawn)
    # Spare draws go to the last slot, which is no unit's when there are any.
    counts = _histogram((drawn if units.plain else jnp.where(jnp.arange(n) < units.total, drawn, n - 1))[None])[0]
    counts = counts if units.plain else counts[units.position]
    # The chance of 256 draws of one unit is below 1e-500. Unless `test` is floating, XLA branches on each row.
    return counts.astype(jnp.uint8), (counts == 0).astype(float)


@pytree
class Bootstrap(Plan):
    """Draw as many rows as there are, with replacement, and test on those that were not drawn.

    Args:
        replicates: the number of samples.
        strata: `(n,)` classes, each of which keeps its size.
        groups: `(n,)` ids of rows that belong together. Whole groups are then drawn.

    References:
        Efron (1979), "Bootstrap methods: another look at the jackknife".

    >>> Bootstrap(3).splits(jax.random.key(0), 10).train.sum(axis=1).tolist()
    [10.0, 10.0, 10.0]
    """

    replicates: int = static()
    strata: Ids = None
    groups: Ids = None

    _independent = True
    _is_bootstrap = True
    _count_field = "replicates"

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"))
        self._code_ids()

    def _count(self, n: int) -> int:
        return self.replicates

    def _train_units(self, units: int) -> set[int]:
        if units < 2:
            raise self._too_few(units, "at least 2 to draw from")
        return {units}

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        n = len(units.rank)
        start = units.start
        size = units.size
        if jnp.ndim(size):  # Draw number j comes from the stratum of unit j.
            unit = units.position if units.active is None else jnp.where(units.active, units.position, n)
            start, size = (jnp.zeros(n, jnp.int32).at[unit].set(v, mode="drop") for v in (start, size))
        return start + below(bits(stream_of(seed, replicate), jnp.arange(n)), size)

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return counted(self._drawn(seed, units, replicate), units)


@pytree
class BlockBootstrap(Plan):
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

    _takes_groups = False
    _independent = True
    _is_bootstrap = True
    _count_field = "replicates"

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"), length=whole_number(self.length, "length"))

    @property
    def _gap(self) -> int:
        return 0

    def _count(self, n: int) -> int:
        return self.replicates

    def _train_units(self, units: int) -> set[int]:
        if units <= self.length:
            raise self._too_few(units, f"more rows than length={self.length}")
        return {units}

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        block, step = jnp.divmod(jnp.arange(len(units.rank), dtype=jnp.int32), self.length)
        return (below(bits(stream_of(seed, replicate), block), units.total) + step) % units.total

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return counted(self._drawn(seed, units, replicate), units)
