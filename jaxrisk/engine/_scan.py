"""Under `jit`, `vmap` and `grad`: all stages in one scan over batches."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk.engine._stages import Fitted, Fitting, Layout, add_scores, fit_one, no_scores, refit_one
from jaxrisk.engine._tally import Output, Tally, Totals
from jaxrisk.engine._until import Until, stretches


def _fitted(fitting: Fitting, replicate: jax.Array) -> Fitted:
    return refit_one(fitting, fit_one(fitting, replicate))


@jax.jit(static_argnums=(0, 1))
def scanned(
    layout: Layout, count: int, score: Callable[..., Output], fitting: Fitting | None, until: Until | None
) -> Tally:
    def add(totals: Totals, first: jax.Array, stop: jax.Array) -> Totals:
        numbers = layout.numbers(first, stop)
        subjects = numbers if fitting is None else layout.map(_fitted, fitting, numbers)
        return add_scores(layout, totals, score, subjects, first, stop)

    def finished(totals: Totals) -> Tally:
        return totals.tally._replace(kept=jax.tree.map(lambda leaf: leaf[:count], totals.tally.kept))

    # Recomputing each batch in the backward pass keeps a gradient's memory at that of one batch.
    @jax.checkpoint
    def body(state: tuple[Totals, jax.Array], ends: jax.Array) -> tuple[tuple[Totals, jax.Array], None]:
        totals, going = state
        if until is None:
            return (add(totals, *ends), going), None
        totals = when(going, lambda: add(totals, *ends), totals)
        rule, so_far = lax.stop_gradient((until, finished(totals)))
        return (totals, when(going & (totals.tally.used == ends[1]), lambda: ~rule.reached(so_far), going)), None

    batches = [(first, stop) for start, stop in stretches(count, until) for first in range(start, stop, layout.size)]
    one = np.int32(0) if fitting is None else fit_one.eval_shape(fitting, np.int32(0))
    totals = no_scores(layout, score, one, batches[-1][0] + layout.size)
    if len(batches) == 1:
        return layout.sharded(finished(add(totals, jnp.int32(0), jnp.int32(count))))
    return layout.sharded(finished(lax.scan(body, (totals, jnp.array(True)), np.array(batches, np.int32))[0][0]))
