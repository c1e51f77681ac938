"""A bound on the traces and compiled programs that the library leaves behind.

JAX keeps them for as long as their function lives, which for a module's function is for ever. Each holds memory and
memory maps, and Linux ends a process that has 65,530 of those. So `jit` gives every shape a function object of its own,
and lets go of the least recently used. That frees nothing of the user's.

What remains belongs to JAX's own functions, such as `jnp.sum`, which the user shares. Only `jax.clear_caches` frees
that, so it is called when much has gathered.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import update_wrapper, wraps
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.stages import Traced, Wrapped

from jaxrisk._backends import xp

# Sizes are counted in traced operations, which memory and maps follow far better than they do the number of programs.
_MOST_KEPT = 60_000  # A dozen calls of `validate`.
_ONE_CALL = 3  # A call that needs more may keep so many times as much, or it would never be warm.
_OVERHEAD = 100  # Of any program, however short.
# JAX's caches are cleared once so many operations have been traced, or so many programs are left over from our calls.
_MOST_TRACED = 1_000_000
_MOST_PROGRAMS = 2_000


def _operations(jaxpr: Jaxpr) -> int:
    return sum(1 + sum(map(_operations, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


@dataclass(eq=False)
class _Entry:
    """A function for one set of shapes, and the size of all that JAX holds for it."""

    jitted: Wrapped
    size: int = 0
    call: int = 0  # The last public call that used it.


@dataclass
class _Counts:
    calls: int = 0  # Calls that overlap, as nested ones do, count as one.
    running: int = 0
    traced: int = 0  # This and the next count from when JAX's caches were last cleared.
    programs: int = 0


_lock = threading.RLock()
_entries: OrderedDict[Hashable, _Entry] = OrderedDict()  # The least recently used comes first.
_owners: WeakKeyDictionary[Jaxpr, Hashable] = WeakKeyDictionary()  # The key of the entry that made each trace.
_counts = _Counts()


def charge(owner: Traced, program: Traced) -> None:
    """Count `program` as kept for as long as the trace `owner` is, and make room for it."""
    size = _OVERHEAD + _operations(program.jaxpr.jaxpr)
    with _lock:
        _counts.traced += size
        if entry := _entries.get(_owners.get(owner.jaxpr.jaxpr)):
            entry.size += size
        kept = sum(entry.size for entry in _entries.values())
        for key, oldest in list(_entries.items()):
            if kept <= _MOST_KEPT * (_ONE_CALL if oldest.call == _counts.calls else 1):
                break
            kept -= _entries.pop(key).size


class Jitted:
    """As `jax.jit(fn)`, for positional arguments."""

    def __init__(self, fn: Callable[..., Any], static_argnums: int | tuple[int, ...], **options: Any) -> None:
        self._fn = fn
        self._static = (static_argnums,) if isinstance(static_argnums, int) else static_argnums
        self._options = options
        self._has_run = False  # Python has run `fn` since this was last looked at, so there may be a new trace.
        update_wrapper(self, fn, updated=())

    def fresh(self) -> Wrapped:
        """A jitted copy that shares nothing, and takes with it all that was traced and compiled for it."""

        @wraps(self._fn)
        def copy(*args: Any) -> Any:
            self._has_run = True
            return self._fn(*args)

        return jax.jit(copy, static_argnums=self._static, **self._options)

    def _entry(self, args: tuple[Any, ...]) -> tuple[Hashable, Wrapped]:
        # JAX tells apart whatever else differs, so this key need not be exact.
        arrays = jax.tree.leaves([arg for place, arg in enumerate(args) if place not in self._static])
        key = self, *(args[place] for place in self._static), *(getattr(array, "shape", ()) for array in arrays)
        with _lock:
            if key not in _entries:
                _entries[key] = _Entry(self.fresh())
            _entries.move_to_end(key)
            _entries[key].call = _counts.calls
            return key, _entries[key].jitted

    def trace(self, *args: Any) -> Traced:
        key, jitted = self._entry(args)
        traced = jitted.trace(*args)
        self._has_run = False
        if traced.jaxpr.jaxpr not in _owners:
            _owners[traced.jaxpr.jaxpr] = key
            charge(traced, traced)
        return traced

    def eval_shape(self, *args: Any) -> Any:
        return self.trace(*args).out_info

    def __call__(self, *args: Any) -> Any:
        if xp.in_numpy():
            return self._fn(*args)
        result = self._entry(args)[1](*args)
        if self._has_run and not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            self.trace(*args)  # JAX has it by now, and it has yet to be counted.
        return result


def jit(static_argnums: int | tuple[int, ...] = (), **options: Any) -> Callable[[Callable[..., Any]], Jitted]:
    """In place of `jax.jit` on any function that outlives a call."""
    return lambda fn: Jitted(fn, static_argnums, **options)


@contextmanager
def counted_call(device: jax.Device) -> Iterator[None]:
    """For one public call. It answers for the programs that it adds, also those of JAX's own functions."""
    before = len(device.client.live_executables())
    with _lock:
        _counts.calls += not _counts.running
        _counts.running += 1
    try:
        yield
    finally:
        alive = len(device.client.live_executables())
        with _lock:
            _counts.running -= 1
            _counts.programs = min(max(_counts.programs + alive - before, 0), alive)
            if _counts.programs > _MOST_PROGRAMS or _counts.traced > _MOST_TRACED:
                jax.clear_caches()
                _entries.clear()
                _counts.traced = _counts.programs = 0
