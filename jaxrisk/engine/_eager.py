"""Driving the compiled loop from outside a trace: in stretches, so that a bar can move and Ctrl-C can land.

On CPU, XLA gains little from a second core within one cache-sized batch. So each core gets a lane: its own
totals and every `lanes`-th batch. That is fixed in advance, so the clock never changes a result.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from jaxrisk._numerics.compiling import OPTIONS, compiled
from jaxrisk._pytree import Tree
from jaxrisk.engine._batch import Output, Program, Tally, Totals, add_batch, finish, mesh_of, start
from jaxrisk.engine._until import Until, looks

_STRETCH = 0.2  # Seconds.


@jax.jit(static_argnums=(0, 1), donate_argnums=3, compiler_options=OPTIONS)
def _advance(program: Program, lanes: int, context: Tree, totals: Totals, first: jax.Array, stop: jax.Array) -> Totals:
    def body(state: tuple[Totals, jax.Array]) -> tuple[Totals, jax.Array]:
        return add_batch(program, context, *state, stop), state[1] + lanes * program.size

    return lax.while_loop(lambda state: state[1] < stop, body, (totals, first))[0]


@partial(compiled, static_argnums=0)
def _merged(program: Program, lanes: list[Totals]) -> Tally:
    def filled(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(a) if jnp.issubdtype(a.dtype, jnp.inexact) else a == 0, b, a)

    def merge(a: Tally, b: Tally) -> Tally:
        sums, buckets = jax.tree.map(jnp.add, a[:2], b[:2])
        return Tally(sums, buckets, jax.tree.map(filled, a.kept, b.kept), jnp.maximum(a.used, b.used))

    return reduce(merge, [finish(program, totals) for totals in lanes])


def _placed(program: Program, totals: Totals) -> Totals:
    """As the loop returns them, or its second stretch would compile again."""
    if not program.devices:
        return jax.device_put(totals)
    everywhere = jax.NamedSharding(mesh_of(program), jax.P())
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, everywhere, a.__getitem__), totals)


def run_eagerly(
    program: Program, lanes: int, context: Tree, shapes: Output, until: Until | None, progress: bool | None
) -> Tally:
    totals = [_placed(program, start(program, shapes, np)) for _ in range(lanes)]
    done, rounds, stride = 0, 1, lanes * program.size
    advance: Any = partial(_advance, program, lanes)
    if lanes > 1:  # Compiled here, because JAX's settings belong to this thread.
        context = jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), context)
        advance = _advance.lower(program, lanes, context, totals[0], np.int32(0), np.int32(0)).compile()

    def run_lane(lane: int, first: int, stop: int) -> Totals:
        first = min(first + lane * program.size, stop)
        return jax.block_until_ready(advance(context, totals[lane], np.int32(first), np.int32(stop)))

    hidden = not (sys.stderr.isatty() or "ipykernel" in sys.modules) if progress is None else not progress
    bar = tqdm(total=program.replicates, unit=" replicates", disable=hidden, delay=0 if progress else 3)
    with bar, ThreadPoolExecutor(lanes) as pool:
        for look in looks(program.replicates, until):
            while done < look:
                stop, began = min(done + rounds * stride, look), time.perf_counter()
                others = [pool.submit(run_lane, lane, done, stop) for lane in range(1, lanes)]
                totals = [run_lane(0, done, stop), *(other.result() for other in others)]
                # Hosts must cut a run alike, so with several of them the clock has no say.
                if jax.process_count() == 1:
                    rounds = max(1, int(_STRETCH * (stop - done) / stride / (time.perf_counter() - began)))
                bar.update(stop - done)
                done = stop
            tally = _merged(program, totals)
            if until is not None and until.reached(context, tally):
                break
    return tally
