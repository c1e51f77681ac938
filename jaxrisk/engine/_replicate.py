"""The engine's two loops: over replicates, which are independent, and over steps, which follow one another."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Traced

from jaxrisk._host_call import check_call
from jaxrisk._numerics import memory
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.compiling import awaited, closes_over_tracers, program_of, shapes_of, tracing, under_trace
from jaxrisk._numerics.host import HOST_SIZE
from jaxrisk._numerics.jaxprs import Cost, cost
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, byte_count, take
from jaxrisk.engine._checkpoint import NO_CHECKPOINT_IN_TRACE, Section
from jaxrisk.engine._driver import Driver, fit_program
from jaxrisk.engine._run import Run, progress_bar
from jaxrisk.engine._scan import scanned
from jaxrisk.engine._sizing import MANY, batch_size, batches_in_range, scores_in_turn, size_until, thread_count
from jaxrisk.engine._stages import BlockScorer, Fitting, Layout, fit_one, score_one
from jaxrisk.engine._tally import Output, Tally, add_range, blanks, host_tally, with_keys, without_keys
from jaxrisk.engine._until import Until, stretches


def _section(run: Run, traces: list[Traced]) -> Section | None:
    return None if run._open is None else run._open.section([traced.jaxpr for traced in traces])


def _is_inside_trace(run: Run, inputs: Tree, traces: list[Traced]) -> bool:
    inside = under_trace(inputs) or any(map(closes_over_tracers, traces))
    if inside and run._open:
        raise ValueError(NO_CHECKPOINT_IN_TRACE)
    return inside


def _keeps_on_host(run: Run, count: int, until: Until | None) -> bool:
    """A long run on an accelerator leaves what it keeps there, unless a checkpoint or a tolerance has to read it."""
    return on_cpu() or count <= HOST_SIZE or until is not None or run._open is not None or bool(run.devices)


def _layout(
    run: Run, count: int, size: int, threads: int, buckets: int, first: Cost, held: int, for_host: bool
) -> Layout:
    """Outside a trace. `first` is the cost of the first stage, which leaves `held` bytes for each replicate."""
    batches = batches_in_range(size, first.work, held)
    batches = min(batches, -(-count // (size * threads))) if count < MANY else batches
    return Layout(size, batches, buckets, tuple(run.devices or ()), for_host)


def replicate(
    score: Callable[..., Output],
    count: int,
    run: Run,
    fitting: Fitting | None = None,
    *,
    buckets: int = 1,
    until: Until | None = None,
    beside: Tree = None,
) -> Tally:
    """The tally of `score(drawn, fit)`, or without `fitting` of `score(b)`, for replicates `b` in `0..count-1`.

    `score` is a callable pytree, as the stages of `fitting` are. Outside a trace the sums are NumPy arrays.
    `beside` holds results of `deferred` functions, which are worked out while the first replicates run.
    """
    if count >= 2**31:
        raise ValueError(f"A run can have 2**31 - 1 replicates, but this one has {count:,}.")
    for_host = _keeps_on_host(run, count, until)
    with tracing():
        traces = [] if fitting is None else [fit_one.trace(shapes_of(fitting), np.int32(0))]
        costs = [cost(trace.jaxpr.jaxpr, len(trace.jaxpr.in_avals) - 1) for trace in traces]
        subject = traces[0].out_info if traces else np.int32(0)
        inside = _is_inside_trace(run, (score, fitting, until), traces)
        if fitting is not None and not inside and until is None and not run.devices:
            # The score stage seldom changes the layout, so the fits can compile while that is traced.
            threads = thread_count(run, costs)
            size = batch_size(run, count, costs, threads, inside)
            layout = _layout(run, count, size, threads, buckets, costs[0], byte_count(subject), for_host)
            fit_program(layout, traces[0], fitting)
        traces.append(score_one.trace(shapes_of(score), subject))
    shapes = traces[-1].out_info
    costs.append(cost(traces[-1].jaxpr.jaxpr, len(traces[-1].jaxpr.in_avals) - len(jax.tree.leaves(subject))))
    kept = byte_count(shapes.kept)
    memory.require(2 * count * kept, f"Keeping {kept:,} bytes for each of {count:,} replicates", "Keep less.")
    inside = inside or _is_inside_trace(run, (), traces[-1:])
    if isinstance(score, BlockScorer) and not inside:  # Under `grad`, fits hold their rows whole after all.
        costs[-1] = costs[-1]._replace(largest=0)
    threads = 1 if inside else thread_count(run, costs)
    size = batch_size(run, count, costs, threads, inside)
    if inside:
        size = size if until is None else size_until(run, size, 0)
        tally = scanned(Layout(size, 1, buckets, tuple(run.devices or ())), count, *awaited((score, fitting, until)))
        return tally._replace(kept=with_keys(tally.kept))

    if threads == 1:  # The replicates may call back into Python, or have an accelerator to themselves.
        awaited(beside)
    in_turn = fitting is not None and scores_in_turn(run, costs[-1])

    @cache
    def driver_of(size: int) -> tuple[Driver, int]:
        """Also the most batches that it is given at once."""
        layout = _layout(
            run, count, size, threads, buckets, costs[0], byte_count(subject) if fitting else kept, for_host
        )
        with tracing():
            driver = Driver(layout, threads, count, traces, score, fitting, in_turn)
        drivers.enter_context(driver.working())
        return driver, min(layout.batches, batches_in_range(size, sum(stage.work for stage in costs)))

    def again(stop: int) -> Tree:
        driver, most = driver_of(size if until is None else size_until(run, size, 0))
        fresh = reduce(add_range, driver.tallies(0, 0, stop, most), host_tally(shapes, stop, buckets))
        check_call(stop)
        return fresh.kept

    tally = host_tally(shapes if for_host else shapes._replace(kept=()), count, buckets)
    on_device = []
    with ExitStack() as drivers:
        if section := _section(run, traces):
            tally = tally._replace(used=section.restore(tally[:2], tally.kept, count, again))
        advance = drivers.enter_context(progress_bar(run, count, tally.used, "replicates"))
        for first, stop in stretches(count, until):
            driver, most = driver_of(size if until is None else size_until(run, size, stop - first))
            for part in driver.tallies(first, tally.used, stop, most, beside):
                check_call(tally.used + int(part.used))
                if not for_host:
                    on_device.append(take(part.kept, slice(int(part.used))))
                tally = add_range(tally, part if for_host else part._replace(kept=()))
                if section:
                    section.save(tally[:2], tally.kept, tally.used)
                advance(int(part.used))
            if until is not None and tally.used == stop and until.reached(tally):
                break
    kept = tally.kept if for_host else jax.tree.map(lambda *parts: jnp.concatenate(parts), *on_device)
    return tally._replace(kept=with_keys(kept), used=np.int32(tally.used))


@jit()
def _one_step(step: Callable[[Tree], tuple[Tree, Tree]], state: Tree) -> tuple[Tree, Tree]:
    state, kept = step(with_keys(state))
    return without_keys(state), kept


@jit(static_argnums=2)
def _all_steps(step: Callable[[Tree], tuple[Tree, Tree]], state: Tree, count: int) -> tuple[Tree, Tree]:
    return lax.scan(jax.checkpoint(lambda state, _: _one_step(step, state)), state, length=count)


def run_steps(step: Callable[[Tree], tuple[Tree, Tree]], state: Tree, count: int, run: Run) -> tuple[Tree, Tree]:
    """Repeat `state, kept = step(state)`. Gives the last state, and all that was kept."""
    state = without_keys(state)
    traced = _one_step.trace(step, state)
    if _is_inside_trace(run, (step, state), [traced]):
        state, kept = _all_steps(step, state, count)
        return with_keys(state), kept

    def take_step(state: Tree, kept: Tree, number: int) -> Tree:
        state, new = program_of(_one_step.trace(step, state), (step, state), _one_step)(step, state)
        for table, entry in zip(jax.tree.leaves(kept), jax.tree.leaves(new), strict=True):
            table[number] = entry
        return state

    def again(stop: int) -> Tree:
        now = state
        fresh = blanks(traced.out_info[1], stop)
        for number in range(stop):
            now = take_step(now, fresh, number)
        return fresh

    kept = blanks(traced.out_info[1], count)
    done = 0
    section = _section(run, [traced])
    if section:
        stored = jax.tree.map(np.array, state)
        done = section.restore(stored, kept, count, again)
        state = stored if done else state
    with progress_bar(run, count, done, "steps") as advance:
        for number in range(done, count):
            state = take_step(state, kept, number)
            if section:
                section.save(state, kept, number + 1)
            advance(1)
    return with_keys(jax.device_put(state)), jax.device_put(kept)
