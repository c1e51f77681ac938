"""The replicate loop."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics import memory
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.compiling import closes_over_tracers, under_trace
from jaxrisk._numerics.jaxprs import calls_out, largest_result
from jaxrisk._pytree import Tree
from jaxrisk.engine._batch import Output, Program, Tally, Totals, add_batch, finish, one_replicate, start, with_keys
from jaxrisk.engine._eager import run_eagerly
from jaxrisk.engine._run import Run, batch_size, check_run, lane_count
from jaxrisk.engine._until import Until, looks


@jax.jit(static_argnums=0)
def _scan(program: Program, context: Tree, until: Until | None) -> Tally:
    totals = start(program, one_replicate.eval_shape(program.step, context, np.int32(0)), jnp)
    ends = looks(program.replicates, until)
    spans = [(first, b) for a, b in zip([0, *ends], ends, strict=False) for first in range(a, b, program.size)]
    if len(spans) == 1:
        return finish(program, add_batch(program, context, totals, jnp.int32(0), jnp.int32(program.replicates)))

    # Recomputing each batch in the backward pass keeps a gradient's memory at that of one batch.
    @jax.checkpoint
    def body(state: tuple[Totals, jax.Array], span: jax.Array) -> tuple[tuple[Totals, jax.Array], None]:
        totals, running = state
        if until is None:
            return (add_batch(program, context, totals, *span), running), None
        totals = when(running, lambda: add_batch(program, context, totals, *span), totals)
        so_far = lax.stop_gradient((context, finish(program, totals)))
        return (totals, when(running & (totals.tally.used == span[1]), lambda: ~until.reached(*so_far), running)), None

    return finish(program, lax.scan(body, (totals, jnp.array(True)), np.array(spans, np.int32))[0][0])


def replicate(
    step: Callable[[Any, jax.Array], Output],
    context: Tree,
    count: int,
    run: Run,
    *,
    buckets: int = 1,
    until: Until | None = None,
) -> Tally:
    """Run `step(context, b)` for `b` in `0..count-1`, a vmapped batch at a time.

    Compiled code is cached on `step`, so make it a module-level function and put all else in `context`.
    """
    check_run(run)
    traced = one_replicate.trace(step, context, np.int32(0))
    shapes, jaxpr = traced.out_info, traced.jaxpr.jaxpr
    footprint = max(largest_result(jaxpr), 4)
    kept = sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(shapes.kept))
    memory.require(2 * count * kept, f"Keeping {kept:,} bytes for each of {count:,} replicates", "Keep less.")
    inside = under_trace((context, until)) or closes_over_tracers(traced)
    lanes = 1 if inside or calls_out(jaxpr) else lane_count(run, count, footprint, kept)
    size = batch_size(run, count, footprint, lanes, buckets)
    program = Program(step, count, size, buckets, tuple(run.devices) if run.devices else None)
    if inside:
        return with_keys(_scan(program, context, until))
    return with_keys(run_eagerly(program, lanes, context, shapes, until, run.progress))
