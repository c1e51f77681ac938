"""Stopping once an estimate is precise enough."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.engine._batch import Tally

_FIRST_LOOK = 200  # Replicates before the error is first trusted.


@pytree
class Until:
    """Stop once every entry of `error(context, tally)` is below `tolerance`, and not all are 0."""

    error: Callable[[Any, Tally], Tree] = static()
    tolerance: Any

    @jax.jit
    def reached(self, context: Tree, tally: Tally) -> jax.Array:
        errors = jnp.concatenate([e.ravel() for e in jax.tree.leaves(self.error(context, tally))])
        return jnp.all(errors < self.tolerance) & jnp.any(errors > 0)


def looks(count: int, until: Until | None) -> list[int]:
    """The replicate counts at which a run may end. They do not depend on the batch size."""
    counts, look = [], _FIRST_LOOK
    while until is not None and look < count:
        counts.append(look)
        look = math.ceil(look * 1.5 / 100) * 100
    return [*counts, count]
