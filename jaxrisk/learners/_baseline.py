"""The model of `cox`: its coefficients, and the baseline hazard that turns a hazard ratio into a risk."""

from typing import Any

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import is_traced, pytree, static

NO_HAZARD = -1e4  # In place of the logarithm of 0.


@pytree
class Proportional:
    """Its arrays have an entry for each row of the fit: by stratum, and from the latest time to the earliest."""

    _linear: Any  # A `Linear`.
    _times: jax.Array
    _logs: jax.Array  # Of the cumulative hazard by that time, for a prediction of 0.
    _is_present: jax.Array  # The row had weight.
    _ends_tie: jax.Array  # It is the last of a time that has events.
    _strata: jax.Array | None = None  # As the matrix codes them.
    _place: int | None = static(default=None)  # Of the strata among the columns,
    _levels: tuple[Any, ...] | None = static(default=None)  # and their names if they are text.

    @property
    def coef(self) -> jax.Array:
        return self._linear.coef

    @property
    def intercept(self) -> jax.Array:
        return self._linear.intercept

    @property
    def baseline(self) -> dict[str, np.ndarray]:
        """Columns for a frame: each "time" of an event, any "stratum", and the "cumulative_hazard" by then.

        That is for a prediction of 0, and treats ties as the fit did.
        """
        if is_traced(self) or np.ndim(self._times) > 1:
            raise ValueError("baseline is a table of one model, outside jit and vmap. Use jaxrisk.predict(horizon=).")
        strata = np.zeros(len(self._times)) if self._strata is None else np.asarray(self._strata)
        order = np.lexsort((self._times, strata))
        order = order[np.asarray(self._ends_tie)[order]]
        table = {
            "time": np.asarray(self._times)[order],
            "cumulative_hazard": np.exp(np.asarray(self._logs, float)[order]),
        }
        if self._strata is None:
            return table
        return {"stratum": np.array(self._levels)[strata[order].astype(int)] if self._levels else strata[order]} | table

    def _at(self, horizon: float, strata: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """For rows of these strata: the log cumulative hazard by `horizon`, and whether the follow-up was so long."""
        n = len(self._times)
        first: Any = 0
        stop: Any = n
        if strata is not None:
            first, stop = (xp.searchsorted(self._strata, strata, side) for side in ("left", "right"))

        def count(flags: jax.Array) -> jax.Array:
            before = xp.append(0, xp.cumsum(flags))
            return before[stop] - before[first]

        time = xp.asarray(horizon, self._times.dtype)
        place = first + count(self._times > time)
        logs = xp.where(place < stop, self._logs[xp.minimum(place, n - 1)], NO_HAZARD)
        return logs, count((self._times >= time) & self._is_present) > 0
