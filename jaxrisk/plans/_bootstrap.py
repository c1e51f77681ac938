"""Plans that draw with replacement, and test on what was not drawn."""

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Count, Tree, assign, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import one_of, whole_number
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


class Drawing(Plan):
    """A plan that lists the units which it draws."""

    replicates: int

    _independent = True
    _count_field = "replicates"

    @property
    def _is_bootstrap(self) -> bool:
        return True

    @property
    def _draws_samples(self) -> bool:
        return True

    def _count(self, n: int) -> int:
        return self.replicates

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        """A unit for each of `n` places, of which the first `units.total` count."""
        raise NotImplementedError

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        return counted(self._drawn(seed, units, replicate), units)

    def _rows(self, seed: jax.Array, units: Units, replicate: jax.Array, members: jax.Array) -> jax.Array:
        """The drawn rows in a table like `members`, which lists those of each unit."""
        return members[self._drawn(seed, units, replicate)[: len(members)]]


def _within(seed: jax.Array, replicate: jax.Array, places: jax.Array, size: Count) -> jax.Array:
    """Which of a group's `size` rows each place of a sample takes. The groups were drawn with counters from 0 up."""
    return below(bits(stream_of(seed, replicate), ~places), size)


@pytree
class Bootstrap(Drawing):
    """Draw as many rows as there are, with replacement, and test on those that were not drawn.

    Args:
        replicates: the number of samples.
        strata: `(n,)` classes, each of which keeps its size.
        groups: `(n,)` ids of rows that belong together. Whole groups are then drawn.
        within: each drawn copy of a group then draws anew from that group's rows, as for seeds within tasks. Only the
            groups that were not drawn are tested.

    References:
        - Efron (1979), "Bootstrap methods: another look at the jackknife".
        - Davison and Hinkley (1997), "Bootstrap Methods and their Application", chapter 3.

    >>> Bootstrap(3).splits(jax.random.key(0), 10).train.sum(axis=1).tolist()
    [10.0, 10.0, 10.0]
    """

    replicates: int = static()
    strata: Ids = None
    groups: Ids = None
    within: bool = static(default=False)

    def __post_init__(self) -> None:
        assign(self, replicates=whole_number(self.replicates, "replicates"))
        assign(self, within=bool(one_of(self.within, "within", (False, True))))
        if self.within and self.groups is None:
            raise ValueError("within=True draws groups and then their rows, so it needs groups=.")
        self._code_ids()

    @property
    def _is_bootstrap(self) -> bool:
        return not self.within

    @property
    def _without_influence(self) -> str | None:  # type: ignore[override]
        return "a jackknife of the groups leaves out the draws within them" if self.within else None

    def _train_units(self, units: int) -> set[int]:
        if units < 2:
            raise self._too_few(units, "at least 2 to draw from")
        return {units}

    def _drawn(self, seed: jax.Array, units: Units, replicate: jax.Array) -> jax.Array:
        n = len(units.rank)
        start, size = (0, n) if units.plain else (units.start, units.size)  # Constants spare half the products.
        if jnp.ndim(size):  # Draw number j comes from the stratum of unit j.
            unit = units.position if units.active is None else jnp.where(units.active, units.position, n)
            start, size = (jnp.zeros(n, jnp.int32).at[unit].set(v, mode="drop") for v in (start, size))
        return start + below(bits(stream_of(seed, replicate), jnp.arange(n)), size)

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        drawn = self._drawn(seed, units, replicate)
        copies, test = counted(drawn, units)
        return self._counts_within(seed, units, replicate, drawn) if self.within else copies, test

    def _rows(self, seed: jax.Array, units: Units, replicate: jax.Array, members: jax.Array) -> jax.Array:
        rows = Drawing._rows(self, seed, units, replicate, members)
        if not self.within:
            return rows
        places = jnp.arange(rows.size, dtype=jnp.int32).reshape(rows.shape)
        return jnp.take_along_axis(rows, _within(seed, replicate, places, rows.shape[1]), axis=1)

    def _counts_within(self, seed: jax.Array, units: Units, replicate: jax.Array, drawn: jax.Array) -> jax.Array:
        """The drawn groups lie end to end. Unequal ones may fill more than `n` places, so these go `n` at a time."""
        n = len(drawn)
        unit = units.position if units.active is None else jnp.where(units.active, units.position, n)
        rows = jnp.argsort(unit)
        sizes = jnp.zeros(n, jnp.int32).at[unit].add(1, mode="drop")
        starts = jnp.cumsum(sizes) - sizes
        lengths = jnp.where(jnp.arange(n) < units.total, sizes[drawn], 0)
        ends = jnp.cumsum(lengths)

        def add(turn: jax.Array, counts: jax.Array) -> jax.Array:
            places = turn * n + jnp.arange(n, dtype=jnp.int32)
            group = drawn[jnp.searchsorted(ends, places, "right")]
            row = rows[starts[group] + _within(seed, replicate, places, sizes[group])]
            return counts.at[row].add(places < ends[-1])

        return jax.lax.fori_loop(0, -(-ends[-1] // n), add, jnp.zeros(n, jnp.int32))
