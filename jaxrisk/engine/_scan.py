"""Under `jit`, `vmap` and `grad`: all stages in one scan over batches."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.derivatives import with_derivative_of
from jaxrisk._pytree import Tree
from jaxrisk.engine._stages import Fitted, Fitting, Layout, add_scores, fit_one, no_scores, refit_one
from jaxrisk.engine._tally import Droppable, Output, Tally, Totals
from jaxrisk.engine._until import Until, stretches


class _Known(NamedTuple):
    """What a first pass has found."""

    dropped: jax.Array
    used: jax.Array


def _fitted(fitting: Fitting, replicate: jax.Array) -> Fitted:
    return refit_one(fitting, fit_one(fitting, replicate))


def _pass(
    layout: Layout,
    count: int,
    score: Callable[..., Output],
    fitting: Fitting | None,
    until: Until | None,
    known: _Known | None,
) -> Tally:
    def add(totals: Totals, first: jax.Array, stop: jax.Array) -> Totals:
        numbers = layout.numbers(first, stop)
        matters = None
        if known:
            matters = ~known.dropped[numbers]
            numbers = jnp.where(matters, numbers, jnp.argmin(known.dropped).astype(numbers.dtype))
        subjects = numbers if fitting is None else layout.map(_fitted, fitting, numbers)
        return add_scores(layout, totals, score, subjects, first, stop, matters)

    def finished(totals: Totals) -> Tally:
        return totals.tally._replace(kept=jax.tree.map(lambda leaf: leaf[:count], totals.tally.kept))

    # Recomputing each batch in the backward pass keeps a gradient's memory at that of one batch.
    @jax.checkpoint
    def body(state: tuple[Totals, jax.Array], ends: jax.Array) -> tuple[tuple[Totals, jax.Array], None]:
        totals, going = state
        if until is None:
            return (add(totals, *ends), going), None
        totals = when(going, lambda: add(totals, *ends), totals)
        if known:
            return (totals, ends[1] < known.used), None
        rule, so_far = lax.stop_gradient((until, finished(totals)))
        return (totals, when(going & (totals.tally.used == ends[1]), lambda: ~rule.reached(so_far), going)), None

    batches = [(first, stop) for start, stop in stretches(count, until) for first in range(start, stop, layout.size)]
    one = np.int32(0) if fitting is None else fit_one.eval_shape(fitting, np.int32(0))
    totals = no_scores(layout, score, one, batches[-1][0] + layout.size)
    if len(batches) == 1:
        return finished(add(totals, jnp.int32(0), jnp.int32(count)))
    return finished(lax.scan(body, (totals, jnp.array(True)), np.array(batches, np.int32))[0][0])


def _dropped(kept: Tree) -> list[jax.Array]:
    parts = jax.tree.leaves(kept, is_leaf=lambda node: isinstance(node, Droppable))
    return [part.failed for part in parts if isinstance(part, Droppable) and part.drop]


@jit(static_argnums=(0, 1))
def scanned(
    layout: Layout, count: int, score: Callable[..., Output], fitting: Fitting | None, until: Until | None
) -> Tally:
    """A dropped replicate would spoil the derivative. That comes from a second pass, with a sound one in its place."""
    run = partial(_pass, layout, count, score, fitting, until)
    tally = run(None)
    if dropped := _dropped(tally.kept):
        tally = with_derivative_of(tally, run(_Known(reduce(jnp.logical_and, dropped), tally.used)))
    return layout.sharded(tally)
