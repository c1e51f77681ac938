"""The replicate loop: a scan under a trace, and otherwise a compiled loop that returns now and then."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from jaxrisk._numerics import memory
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.jaxprs import largest_result
from jaxrisk._pytree import Tree, is_traced, pytree, static
from jaxrisk.engine._batch import Output, Program, Tally, Totals, add_batch, finish, one_replicate, start
from jaxrisk.engine._run import Run, batch_size

_FIRST_LOOK = 200  # Replicates before the error is first trusted.
_STRETCH = 0.2  # Seconds between chances for the progress bar and Ctrl-C.


@pytree
class Until:
    """Stop once `0 < error(context, tally) < tolerance` for every entry that varies, and at least one does."""

    error: Callable[[Any, Tally], Tree] = static()
    tolerance: Any


class _Sizing(NamedTuple):
    shapes: Output
    footprint: int
    closes_over_tracers: bool


def _looks(count: int, until: Until | None) -> list[int]:
    """The replicate counts at which a run may end. They do not depend on the batch size."""
    looks, look = [], _FIRST_LOOK
    while until is not None and look < count:
        looks.append(look)
        look = math.ceil(look * 1.5 / 100) * 100
    return [*looks, count]


@jax.jit(static_argnums=0)
def _precise(program: Program, context: Tree, totals: Totals, until: Until) -> jax.Array:
    errors = jnp.concatenate([e.ravel() for e in jax.tree.leaves(until.error(context, finish(program, totals)))])
    return jnp.all(errors < until.tolerance) & jnp.any(errors > 0)


@jax.jit(static_argnums=0, donate_argnums=2)
def _advance(program: Program, context: Tree, totals: Totals, first: jax.Array, stop: jax.Array) -> Totals:
    def body(batch: jax.Array, totals: Totals) -> Totals:
        return add_batch(program, context, totals, first + batch * program.size, stop)

    return lax.fori_loop(0, -((first - stop) // program.size), body, totals)


_finish = jax.jit(finish, static_argnums=0)


def _eager(program: Program, context: Tree, shapes: Output, until: Until | None, progress: bool | None) -> Tally:
    totals, done, batches = start(program, shapes, np), 0, 1
    if program.devices:  # Placed as the loop returns them, or its second stretch would compile again.
        everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(program.devices), ("replicates",)), jax.P())
        totals = jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, everywhere, a.__getitem__), totals)
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    hidden = not watched if progress is None else not progress
    with tqdm(total=program.count, unit=" replicates", disable=hidden, delay=0 if progress else 3) as bar:
        for look in _looks(program.count, until):
            while done < look:
                stop, began = min(done + batches * program.size, look), time.perf_counter()
                totals = _advance(program, context, totals, np.int32(done), np.int32(stop))
                totals.tally.used.block_until_ready()
                # Hosts must cut a run alike, so with several of them the clock has no say.
                if jax.process_count() == 1:
                    pace = math.ceil((stop - done) / program.size) / (time.perf_counter() - began)
                    batches = max(1, int(_STRETCH * pace))
                bar.update(stop - done)
                done = stop
            if until is not None and _precise(program, context, totals, until):
                break
    return _finish(program, totals)


@jax.jit(static_argnums=0)
def _traced(program: Program, context: Tree, until: Until | None) -> Tally:
    shapes = jax.eval_shape(lambda: one_replicate(program.step, context, jnp.int32(0)))
    totals = start(program, shapes, jnp)
    looks = _looks(program.count, until)
    firsts = np.concatenate([np.arange(a, b, program.size) for a, b in zip([0, *looks], looks, strict=False)])
    stops = np.array(looks)[np.searchsorted(looks, firsts, side="right")]
    if len(firsts) == 1:
        return finish(program, add_batch(program, context, totals, jnp.int32(0), jnp.int32(program.count)))

    # Recomputing each batch in the backward pass keeps a gradient's memory at that of one batch.
    @jax.checkpoint
    def body(state: tuple[Totals, jax.Array], span: jax.Array) -> tuple[tuple[Totals, jax.Array], None]:
        totals, running = state
        if until is None:
            return (add_batch(program, context, totals, *span), running), None
        totals = when(running, lambda: add_batch(program, context, totals, *span), totals)
        looking = running & (totals.tally.used == span[1])
        frozen = lax.stop_gradient(totals)
        return (totals, when(looking, lambda: ~_precise(program, context, frozen, until), running)), None

    spans = np.stack([firsts, stops], axis=1).astype(np.int32)
    return finish(program, lax.scan(body, (totals, jnp.array(True)), spans)[0][0])


def _sizing(step: Callable[[Any, jax.Array], Output], context: Tree) -> _Sizing:
    traced = one_replicate.trace(step, context, np.int32(0))
    jaxpr = traced.jaxpr.jaxpr
    index = [False] * (len(jaxpr.invars) - 1) + [True]
    hidden = is_traced(traced.jaxpr.consts) or len(jaxpr.invars) > len(jax.tree.leaves(context)) + 1
    return _Sizing(traced.out_info, max(largest_result(jaxpr, index), 4), hidden)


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
    if not isinstance(run, Run):
        raise ValueError(f"run must be a jaxrisk.Run, such as Run(batch_size=64), but it is {run!r}.")
    shapes, footprint, closes_over_tracers = _sizing(step, context)
    kept = sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(shapes.kept))
    memory.require(2 * count * kept, f"Keeping {kept:,} bytes for each of {count:,} replicates", "Keep less.")
    platform = run.devices[0].platform if run.devices else jax.default_backend()
    size = batch_size(run, count, footprint, buckets, platform) * len(run.devices or [None])
    program = Program(step, count, size, buckets, tuple(run.devices) if run.devices else None)
    # Inside jit even a new constant is a tracer, which tells when all inputs are closed-over arrays.
    if closes_over_tracers or is_traced((context, until, jax.device_put(0))):
        return _traced(program, context, until)
    return _eager(program, context, shapes, until, run.progress)
