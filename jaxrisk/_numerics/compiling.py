"""Compiling in the background, so that the programs of one call compile side by side while the next is traced."""

import gc
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar, cast
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr
from jax.stages import Traced

from jaxrisk._backends import numpy_backend, xp
from jaxrisk._numerics import memory
from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.caching import Jitted, charge
from jaxrisk._numerics.interrupts import interruptible
from jaxrisk._numerics.jaxprs import calls_any, cost
from jaxrisk._numerics.modes import current_device
from jaxrisk._pytree import Tree, byte_count, is_traced

P = ParamSpec("P")
T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

# Each of these cuts the time to compile for CPU by an eighth or more, and the code runs as fast.
_CPU_OPTIONS: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": CORES, "xla_backend_optimization_level": 2}
# So does this, which later jaxlibs lack. But it slows a scatter over many rows, one of complex numbers, and erf.
_SPECIAL = {"complex", "erf", "erfc"}
_FEW_ROWS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
# This cuts a further quarter, but a gather can take ten times as long. So it is for little `work` that is done once.
_QUICK = {"xla_backend_optimization_level": 1}
_LITTLE_WORK = 2**27
_UNOPTIMISED = {"xla_backend_optimization_level": 0}  # It compiles in a quarter of the time, and runs slowly.
_HARDLY_ANY_WORK = 2**19
_FOLDED = 64  # The most numbers in a constant that XLA may work on while it compiles.
_MUCH_WORK = 2**32  # Some tenths of a second.

_compiler = ThreadPoolExecutor(thread_name_prefix="jaxrisk-compiler")
_programs: WeakKeyDictionary[Jaxpr, dict[tuple, "Program"]] = WeakKeyDictionary()  # They go when JAX drops the trace.


@contextmanager
def tracing() -> Iterator[None]:
    """Tracing makes so many objects that Python's collector would take an eighth of its time. That can wait."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Program:
    """A compiled function, or one that soon will be. Any thread may call it, with the arguments that are not static."""

    def __init__(self, traced: Traced, placed: bool, runs_once: bool) -> None:
        memory.require(byte_count(traced.out_info), "The result", "Use a smaller model, or fewer rows.")
        work = cost(traced.jaxpr.jaxpr).work if runs_once else math.inf
        self.is_long = work > _MUCH_WORK
        options = _CPU_OPTIONS | (_UNOPTIMISED if work < _HARDLY_ANY_WORK else _QUICK if work < _LITTLE_WORK else {})
        has_many_rows = any(are_many(length) for aval in traced.jaxpr.in_avals for length in aval.shape)
        if not has_many_rows and (runs_once or not calls_any(traced.jaxpr.jaxpr, _SPECIAL)):
            options |= _FEW_ROWS
        # Lowered here, because JAX's settings belong to this thread.
        self.executable = _compiler.submit(
            traced.lower().compile, options if current_device().platform == "cpu" else None
        )
        # Only the compiler knows where it will put the results of arguments that are tied to devices.
        self.shapes = (self.executable.result() if placed else traced).out_info

    def __call__(self, *args: Tree) -> Tree:
        return self.executable.result()(*args)

    def run_once(self, *args: Tree) -> Tree:
        """A long program runs in another thread, so that this one can hear Ctrl-C."""
        if not self.is_long:
            return self(*args)
        args = as_arguments(args)  # Here, since whether x64 is on may differ in that thread.
        task = _compiler.submit(lambda: jax.block_until_ready(self(*args)))
        with interruptible([task]):
            return task.result()


class _Pending:
    """An array that a program will give once it is compiled."""

    def __init__(self, shape: jax.ShapeDtypeStruct, results: Callable[[], list[jax.Array]], index: int) -> None:
        self.shape = shape
        self.results = results
        self.index = index


def shapes_of(tree: Tree) -> Tree:
    """`tree` in a form that can be traced without waiting for the compiler."""
    return jax.tree.map(lambda leaf: leaf.shape if isinstance(leaf, _Pending) else leaf, tree)


def _is_owed(tree: Tree) -> bool:
    return any(isinstance(leaf, _Pending) for leaf in jax.tree.leaves(tree))


def as_arguments(tree: T) -> T:
    """With NumPy's arrays as JAX's, which is what `jit` makes of its arguments."""
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if isinstance(leaf, np.ndarray | np.generic) else leaf, tree)


def plain_arrays(tree: T) -> T:
    """With NumPy's own arrays for those that `xp` has made."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if isinstance(leaf, numpy_backend.Array) else leaf, tree)


def awaited(tree: T) -> T:
    """`tree` with the arrays that `deferred` functions still owe."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return as_arguments(tree)
    return jax.tree.map(lambda leaf: leaf.results()[leaf.index] if isinstance(leaf, _Pending) else leaf, tree)


def under_trace(tree: Tree) -> bool:
    """Whether the caller decides what is compiled: by `jit`, `vmap` or `grad`, or by `jax.disable_jit`."""
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return True
    # Inside jit the result of any operation is a tracer, even of this cheapest one on a constant.
    return is_traced((tree, checkpoint_name(np.int32(0), "probe")))


def opaque(tree: T) -> T:
    """Under a trace, with its large constants hidden from XLA, which would take minutes to sort one as it compiles."""

    def hidden(leaf: Any) -> Any:
        is_large = isinstance(leaf, jax.Array | np.ndarray) and not is_traced(leaf) and leaf.size > _FOLDED
        return jax.lax.optimization_barrier(leaf) if is_large else leaf

    return jax.tree.map(hidden, tree)


def closes_over_tracers(traced: Any) -> bool:
    """Whether a traced function reads tracers that are none of its arguments."""
    return is_traced(traced.jaxpr.consts) or len(traced.jaxpr.in_avals) > traced.in_tree.num_leaves


def _placement(leaf: Any) -> jax.sharding.Sharding | None:
    tied = isinstance(leaf, jax.ShapeDtypeStruct) or (isinstance(leaf, jax.Array) and leaf.committed)
    return leaf.sharding if tied else None


def is_sharded(tree: Tree) -> bool:
    return any(isinstance(_placement(leaf), jax.NamedSharding) for leaf in jax.tree.leaves(tree))


def program_of(traced: Traced, args: Tree, outer: Jitted | None = None, *fixed: Hashable) -> Program:
    """The program of a function that was traced with `args`. It starts to compile if it is new.

    Or that of the jitted loop `outer(*fixed, *args)`, which is built round the traced function and known by it.
    """
    placements = tuple(map(_placement, jax.tree.leaves(args)))
    known = _programs.setdefault(traced.jaxpr.jaxpr, {})
    name = (outer, fixed, placements, current_device())
    if name not in known:
        whole = outer.fresh().trace(*fixed, *args) if outer else traced
        known[name] = Program(whole, any(placements), not outer)
        if outer:
            charge(traced, whole)
    return known[name]


def deferred(fn: Callable[P, T], static_argnums: int | tuple[int, ...] = ()) -> Callable[P, T]:
    """`jax.jit` for a function that runs once in a call. While it compiles, its results only stand for arrays.

    They can be handed to the engine and to `deferred`, `compiled` and `on_host` functions, or be `awaited`. A long
    program is not run until then, so that the engine can run it beside the replicates.
    """
    jitted = Jitted(fn, static_argnums)
    fixed = np.ravel(static_argnums)

    @wraps(fn)
    @xp.using_numpy(False)
    def call(*args: Any) -> Any:
        args = plain_arrays(args)
        abstract = shapes_of(args)
        if under_trace(args) or closes_over_tracers(traced := jitted.trace(*abstract)):
            return jitted(*(arg if place in fixed else opaque(awaited(arg)) for place, arg in enumerate(args)))
        program = program_of(traced, abstract)
        args = tuple(arg for place, arg in enumerate(args) if place not in fixed)
        if program.executable.done() and not program.is_long and not _is_owed(args):
            return program.run_once(*args)
        results = cache(lambda: jax.tree.leaves(program.run_once(*awaited(args))))
        shapes, structure = jax.tree.flatten(program.shapes)
        return jax.tree.unflatten(structure, [_Pending(shape, results, index) for index, shape in enumerate(shapes)])

    return cast(Callable[P, T], call)


def compiled(fn: Callable[P, T], static_argnums: int | tuple[int, ...] = ()) -> Callable[P, T]:
    """The same for results that are needed at once."""
    start = deferred(fn, static_argnums)
    return wraps(fn)(lambda *args, **kwargs: awaited(start(*args, **kwargs)))
