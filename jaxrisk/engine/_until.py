"""Stopping once an estimate is precise enough."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._pytree import Tree
from jaxrisk.data._options import hyperparameter
from jaxrisk.engine._tally import Tally

_FIRST_LOOK = 200  # Replicates before the error is first trusted.


class Until(NamedTuple):
    """Stop once every entry of `error(tally)` is below `tolerance`, and not all are 0."""

    error: Callable[[Tally], Tree]  # A callable pytree, written against `namespace`.
    tolerance: ArrayLike

    @staticmethod
    def of(error: Callable[[Tally], Tree], tolerance: ArrayLike | None) -> "Until | None":
        return None if tolerance is None else Until(error, hyperparameter(tolerance, "tolerance", positive=True))

    @on_host
    def reached(self, tally: Tally) -> jax.Array:
        xp = namespace(tally.used)
        errors = xp.concatenate([xp.ravel(error) for error in jax.tree.leaves(self.error(tally))])
        return xp.all(errors < self.tolerance) & xp.any(errors > 0)


def stretches(count: int, until: Until | None) -> list[tuple[int, int]]:
    """The ranges of replicates after which a run may end. They do not depend on the batch size."""
    ends = [0]
    look = _FIRST_LOOK
    while until is not None and look < count:
        ends.append(look)
        look = math.ceil(look * 1.5 / 100) * 100
    return list(zip(ends, [*ends[1:], count], strict=True))
