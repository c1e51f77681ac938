"""The units that a plan moves (rows, or whole groups), lined up stratum by stratum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.host import namespace
from jaxrisk._pytree import pytree, static
from jaxrisk.data._labels import Ids


def dense(*ids: jax.Array) -> jax.Array:
    """Codes 0, 1, ... for the distinct combinations of `ids`. The last one varies slowest."""
    order = xp.lexsort(ids)
    changes = xp.stack([column[order][1:] != column[order][:-1] for column in ids]).any(axis=0)
    codes = xp.append(0, xp.cumsum(changes)).astype(xp.int32)
    return xp.zeros_like(codes).at[order].set(codes)


def runs(ids: jax.Array) -> jax.Array:
    """Codes 0, 1, ... for the stretches of equal `ids`."""
    own = namespace(ids)
    return own.cumsum(own.append(False, ids[1:] != ids[:-1]), dtype=np.int32)


def _commonest(strata: jax.Array, group: jax.Array) -> jax.Array:
    """For each group code, the stratum that most of its rows have."""
    n = len(group)
    pair = dense(strata, group)
    votes = jnp.bincount(pair, length=n)[pair]
    wins = votes == jax.ops.segment_max(votes, group, n)[group]
    return jnp.minimum(jax.ops.segment_min(jnp.where(wins, strata, n), group, n), n - 1)


def _with_minorities(strata: jax.Array, group: jax.Array, parts: int) -> jax.Array:
    """`_commonest`, split further by the classes that are the commonest in no group, or nothing would balance those.

    Groups line up by the rarest such class that they hold, and by its number of rows. Each run of `parts` groups is
    a stratum, so each part gets one of them. Equal groups stay in one stratum, where they can trade places.
    """
    n = len(group)
    commonest = _commonest(strata, group)
    leads = jnp.zeros(n, bool).at[commonest[group]].set(True)
    rarity = dense(strata, jnp.bincount(strata, length=n)[strata])
    minority = jnp.minimum(jax.ops.segment_min(jnp.where(leads[strata], n, rarity), group, n), n)
    rows = jax.ops.segment_sum((rarity == minority[group]).astype(jnp.int32), group, n)
    kind = dense(-rows, commonest, minority)
    sizes = jnp.bincount(kind, length=n)
    stop = jnp.cumsum(sizes)[kind]
    return dense((stop - 1) // parts, (stop - sizes[kind]) // parts, commonest, minority)


@pytree
class Units:
    """For each row: its unit is number `rank` among the `size` units of a stratum that begins at `start`.

    Every count may be traced. Without strata or groups, `start`, `size` and `total` are scalars.
    """

    rank: jax.Array
    start: Any
    size: Any
    total: Any
    active: jax.Array | None  # Rows that take part; None for all.
    plain: bool = static()  # Row i is unit i, and all rows form one stratum.

    @staticmethod
    def of(n: int, strata: Ids, groups: Ids, active: jax.Array | None, parts: int | None = None) -> "Units":
        """`parts` is the number of test sets among which the units will be dealt, if they will."""
        unit = jnp.arange(n, dtype=jnp.int32) if groups is None else dense(jnp.asarray(groups))
        if strata is None and groups is None and active is None:
            return Units(unit, 0, n, n, None, True)
        present = jnp.zeros(n, jnp.int32).at[unit].max(1 if active is None else active.astype(jnp.int32))
        total = jnp.sum(present, dtype=jnp.int32)
        if strata is None:
            return Units(jnp.maximum(jnp.cumsum(present) - 1, 0)[unit], 0, total, total, active, False)
        stratum = dense(jnp.asarray(strata))
        if groups is not None:
            stratum = _commonest(stratum, unit) if parts is None else _with_minorities(stratum, unit, parts)
        order = jnp.argsort(stratum)
        position = jnp.zeros(n, jnp.int32).at[order].set(jnp.cumsum(present[order]) - 1)
        sizes = jax.ops.segment_sum(present, stratum, n)
        start = (jnp.cumsum(sizes) - sizes)[stratum]
        return Units(jnp.maximum(position - start, 0)[unit], start[unit], sizes[stratum][unit], total, active, False)

    @property
    def position(self) -> jax.Array:
        """Each row's unit, numbered `0..total-1`."""
        return self.start + self.rank
