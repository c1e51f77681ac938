"""Outside a trace: a program for each stage, run over ranges of replicates whose ends are run-time values.

Threads work on the ranges, and the host adds them up in order. The cuts are fixed in advance, so neither the clock
nor an interruption changes a result.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from operator import itemgetter
from typing import Any, cast
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.stages import Traced

from jaxrisk._numerics.blas import one_blas_thread
from jaxrisk._numerics.caching import Jitted, jit
from jaxrisk._numerics.compiling import Program, awaited, is_sharded, program_of, shapes_of
from jaxrisk._numerics.host import in_numpy, to_host
from jaxrisk._numerics.interrupts import interruptible
from jaxrisk._numerics.modes import current_device, lenient
from jaxrisk._pytree import Tree, is_key
from jaxrisk.engine._packing import unpacked
from jaxrisk.engine._stages import Fitted, Fitting, Layout, add_scores, fit_one, no_scores, refit_one
from jaxrisk.engine._tally import Output, Tally, Totals, folded, written, zeros


def _over_batches(layout: Layout, ends: jax.Array, body: Callable[[jax.Array, Tree], Tree], start: Tree) -> Tree:
    if layout.batches == 1:
        return body(jnp.int32(0), start)
    return lax.fori_loop(jnp.int32(0), lax.div(ends[1] - ends[0] - 1, np.int32(layout.size)) + 1, body, start)


def _read(fitted: Fitted, batch: jax.Array) -> Fitted:
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, batch, keepdims=False), fitted)


def _store(fitted: Fitted, batch: jax.Array, new: Fitted) -> Fitted:
    return written(fitted, jax.tree.map(lambda leaf: leaf[None], new), batch)


@jit(static_argnums=0, donate_argnums=3)
def _fit_range(layout: Layout, fitting: Fitting, ends: jax.Array, donated: Fitted | None) -> Fitted:
    """The fits are written over `donated`: on CPU, fresh memory for each range costs as much as a ridge fit."""

    def body(batch: jax.Array, fitted: Fitted) -> Fitted:
        first = ends[0] + batch * layout.size
        new = layout.map(fit_one, fitting, layout.numbers(first, ends[1]))
        if new.inexact is not None:
            new = new._replace(inexact=new.inexact & (jnp.arange(layout.size) < ends[1] - first))
        return _store(fitted, batch, new)

    buffer = donated or zeros(fit_one.eval_shape(fitting, np.int32(0)), layout.batches, layout.size)
    return _placed(layout, _over_batches(layout, ends, body, buffer))


@jit(static_argnums=0, donate_argnums=3)
def _refit_range(layout: Layout, fitting: Fitting, ends: jax.Array, fitted: Fitted) -> Fitted:
    def body(batch: jax.Array, fitted: Fitted) -> Fitted:
        return _store(fitted, batch, layout.map(refit_one, fitting, _read(fitted, batch)))

    return _placed(layout, _over_batches(layout, ends, body, fitted))


def _refitted_in_numpy(fitting: Fitting, fitted: Fitted, places: np.ndarray) -> Fitted:
    """The same for the replicates at these `places`, which are too few to repay a program."""

    def refitted(fitting: Fitting, drawn: Tree, fits: Tree) -> Tree:
        fits = jax.tree.map(np.array, fits)
        for place in map(tuple, places):
            fit = fitting.refit(jax.tree.map(itemgetter(place), drawn))
            for stack, leaf in zip(jax.tree.leaves(fits), jax.tree.leaves(fit), strict=True):
                stack[place] = leaf
        return fits

    return fitted._replace(fit=in_numpy(refitted, fitting, fitted.drawn, fitted.fit))


def _placed(layout: Layout, fitted: Fitted) -> Fitted:
    """Each device keeps its own fits, and every host can see which are inexact."""
    drawn, fit = layout.sharded(fitted[:2], None, "replicates")
    return Fitted(drawn, fit, layout.sharded(fitted.inexact))


@jit(static_argnums=0)
def _score_range(layout: Layout, score: Callable[..., Output], ends: jax.Array, fitted: Fitted | None) -> Tally:
    size = layout.size

    def body(batch: jax.Array, totals: Totals) -> Totals:
        subjects = layout.numbers(ends[0] + batch * size, ends[1]) if fitted is None else _read(fitted, batch)
        return add_scores(layout, totals, score, subjects, batch * size, ends[1] - ends[0])

    one = np.int32(0) if fitted is None else jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0, 0], fitted))
    empty = no_scores(layout, score, one, layout.batches * size)
    tally = _over_batches(layout, ends, body, empty).tally
    if size > layout.buckets:  # Or the host would get the spare rows, of which a batch may leave one for each member.
        tally = tally._replace(buckets=jax.tree.map(lambda rows: folded(rows, layout.buckets), tally.buckets))
    return layout.sharded(tally)


@jit(static_argnums=0)
def _on_every_device(layout: Layout, tree: Tree) -> Tree:
    return layout.sharded(tree)


_shared_pool = cache(ThreadPoolExecutor)  # Starting threads would take a tenth of a short run.
_donated: WeakKeyDictionary[Program, list[Fitted | None]] = WeakKeyDictionary()


def _donated_fits(fit_range: Program) -> list[Fitted | None]:
    """Fits that have been scored, for the next range to write over. Those of the latest program outlive its run."""
    if fit_range not in _donated:
        _donated.clear()
    return _donated.setdefault(fit_range, [])


def _program(layout: Layout, stage: Jitted, one: Traced, context: Tree, fitted: Fitted | None) -> Program:
    return program_of(one, (shapes_of(context), np.zeros(2, np.int32), fitted), stage, layout)


def fit_program(layout: Layout, one: Traced, fitting: Fitting) -> tuple[Program, Fitted | None]:
    """It starts to compile. Also the shapes of the buffer that it writes its fits over, if it takes one."""
    has_keys = any(map(is_key, jax.tree.leaves(one.out_info)))  # NumPy cannot hold them.
    reuses = layout.batches > 1 and not has_keys and not is_sharded(shapes_of(fitting))
    lead = layout.batches, layout.size
    buffer = (
        jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(lead + leaf.shape, leaf.dtype), one.out_info) if reuses else None
    )
    return _program(layout, _fit_range, one, fitting, buffer), buffer


class Driver:
    """The programs of a run, and the threads that call them. `traces` are those of one replicate's stages."""

    def __init__(
        self,
        layout: Layout,
        threads: int,
        count: int,
        traces: list[Traced],
        score: Callable[..., Output],
        fitting: Fitting | None,
        scores_in_turn: bool = False,
    ) -> None:
        self.device = current_device()
        self.has_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self.share_for_numpy = 0 if fitting is None or layout.devices else fitting.numpy_refits / count
        if layout.devices:
            score, fitting = _on_every_device(layout, awaited((score, fitting)))
        self.layout = layout
        self.threads = threads
        self.traces = traces
        self.fitted = None
        if fitting is not None:
            self.fit_range, self.buffer = fit_program(layout, traces[0], fitting)
            self.fitted = self.fit_range.shapes
            self.donated = _donated_fits(self.fit_range)
        self.kept_shapes = traces[-1].out_info.kept
        scoring = layout._replace(in_turn=scores_in_turn)
        self.score_range = _program(scoring, _score_range, traces[-1], score, self.fitted)
        stages = awaited((score, fitting))
        self.score, self.fitting = jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), stages)
        # Only the caller's thread can trace, so a thread that meets an inexact fit asks it for the plain path.
        self.refit_wanted: Future[None] = Future()
        self.refit_range: Future[Program] = Future()
        # A lone thread may be calling back into Python, which may start a run of its own.
        self.pool = _shared_pool(threads) if threads > 1 else ThreadPoolExecutor(1)
        self.tasks = deque[Future[Tally]]()

    def _scored(self, ends: np.ndarray, fitted: Fitted | None) -> Tally:
        tally = self.score_range(self.score, ends, fitted)
        kept = unpacked(to_host(tally.kept), self.kept_shapes) if self.layout.for_host else tally.kept
        return to_host(tally._replace(kept=()))._replace(kept=kept)

    @lenient()
    def _tally_of(self, ends: np.ndarray) -> Tally:
        if self.fitting is None:
            return self._scored(ends, None)
        try:
            buffer = self.donated.pop()
        except IndexError:
            with jax.enable_x64(), jax.default_device(self.device):  # The caller's settings do not reach this thread.
                buffer = jax.device_put(zeros(self.buffer, xp=np))
        fitted = self.fit_range(self.fitting, ends, buffer)
        inexact = np.argwhere(() if fitted.inexact is None else np.asarray(fitted.inexact))
        inexact = inexact[inexact[:, 0] * self.layout.size + inexact[:, -1] < ends[1] - ends[0]]
        if 0 < len(inexact) <= self.share_for_numpy * (ends[1] - ends[0]):
            with jax.enable_x64(self.has_x64), jax.default_device(self.device):
                fitted = _refitted_in_numpy(self.fitting, fitted, inexact)
        elif len(inexact):
            with suppress(InvalidStateError):
                self.refit_wanted.set_result(None)
            fitted = self.refit_range.result()(self.fitting, ends, fitted)
        tally = self._scored(ends, fitted)
        self.donated.append(buffer and fitted)
        return tally

    def _next(self, beside: Tree) -> Tally:
        awaited(beside)
        if not self.refit_range.done():
            wait([self.tasks[0], cast(Any, self.refit_wanted)], return_when=FIRST_COMPLETED)
            if self.refit_wanted.done():
                self.refit_range.set_result(
                    _program(self.layout, _refit_range, self.traces[0], self.fitting, self.fitted)
                )
        self.tasks[0].result()  # Until it is done, it stays among those to call off.
        return self.tasks.popleft().result()

    def tallies(self, first: int, done: int, stop: int, most: int, beside: Tree = None) -> Iterator[Tally]:
        """Those of the ranges from `done` to `stop`, each of at most `most` batches, cut as if from `first`."""
        batches = -((first - stop) // self.layout.size)
        ranges = self.threads * -(-batches // (most * self.threads))
        length = self.layout.size * -(-batches // ranges)
        tasks = self.tasks
        for start in range(done - (done - first) % length, stop, length) if done < stop else ():
            ends = np.array([max(start, done), min(start + length, stop)], np.int32)
            tasks.append(self.pool.submit(self._tally_of, ends))
            if len(tasks) > 2 * self.threads:
                yield self._next(beside)
        while tasks:
            yield self._next(beside)

    @contextmanager
    def working(self) -> Iterator[None]:
        """However the block ends, the ranges that are left are called off."""
        with one_blas_thread() if self.threads > 1 else nullcontext(), interruptible(self.tasks):
            try:
                yield
            finally:
                self.refit_range.cancel()
