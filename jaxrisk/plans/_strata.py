"""Strata as users give them: classes, or a quantity that has to be cut into bins."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.modes import public
from jaxrisk._pytree import is_traced
from jaxrisk.data._arrays import host_array
from jaxrisk.data._frames import is_categorical
from jaxrisk.data._labels import Ids, identifiers

_FEW = 10  # Up to this many distinct values are always classes. It is also the most bins.
_ROWS_IN_BIN = 20
# Numbers are a quantity if over this fraction of the rows have a value that no other row or group has.
_LONELY = {"f": 0.1, "i": 0.5, "u": 0.5}


@public
def checked_strata(strata: Ids, groups: Any, bins: bool) -> Any:
    """Codes of the strata. A quantity gives bins of equal counts, or without `bins` is refused if it is concrete."""
    codes = identifiers(strata, "strata")
    if codes is None or (groups is not None and len(groups) != len(codes)):
        return codes
    traced = is_traced((codes, groups))
    n = len(codes)
    if not is_traced(codes) and codes.max() < _FEW:
        return codes
    xp: Any = jnp if traced else np
    unit = np.arange(n, dtype=np.int32) if groups is None else groups
    order = xp.lexsort((unit, codes))
    values = xp.asarray(codes)[order]
    unit = xp.asarray(unit)[order]
    first, stop = (xp.searchsorted(values, codes, side) for side in ("left", "right"))
    lonely = xp.mean(unit[first] == unit[stop - 1], dtype=float)
    kind = (
        codes.dtype.kind
        if is_traced(codes)
        else "O"
        if is_categorical(strata)
        else host_array(strata, "strata").dtype.kind
    )
    is_quantity = (lonely > _LONELY.get(kind, 1)) & (xp.sum(values[1:] != values[:-1]) >= _FEW)
    binned = (first + stop) * min(max(n // _ROWS_IN_BIN, 2), _FEW) // (2 * n)
    if traced:
        return jnp.where(is_quantity, binned, first)
    # A bootstrap draws such a row every time. Other plans deal it out, which does no harm until most are alone.
    if not is_quantity and lonely > (0.5 if bins else 0.1):
        raise ValueError(
            f"{lonely:.0%} of the rows are in a stratum of one row or group, which a plan cannot shuffle. Merge small "
            "strata. If these are ids, pass them as groups=."
        )
    if is_quantity and not bins:
        raise ValueError(
            f"strata looks like a quantity: it has {codes.max() + 1} values in {n} rows. A bootstrap within such "
            "strata would hardly vary. Leave strata out, or give the classes that the sampling really fixed."
        )
    return binned.astype(np.int32) if is_quantity else codes
