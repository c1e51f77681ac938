"""Ctrl-C during a compiled program, which XLA itself would run to its end."""

import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager

import jax
import numpy as np
from jax import lax

_interrupted = threading.Event()
_PATIENCE = 2  # Seconds. A program that has no `pause` in it then goes on in the background.


def _look(turn: np.ndarray) -> np.ndarray:
    if _interrupted.is_set():
        raise InterruptedError("The computation was stopped by Ctrl-C.")
    return turn


def pause(turn: jax.Array, every: int) -> jax.Array:
    """`turn`, the counter of a loop that may take minutes. Every so many turns, Ctrl-C can end the program here."""
    same = jax.ShapeDtypeStruct((), turn.dtype)
    return lax.cond(
        turn % every == 0, lambda: jax.pure_callback(_look, same, turn, vmap_method="sequential"), lambda: turn
    )


@contextmanager
def interruptible(tasks: Collection[Future]) -> Iterator[None]:
    """For a block that waits for these programs, which other threads run. None outlives it, unless it is stuck."""
    try:
        yield
    except KeyboardInterrupt:
        _interrupted.set()
        raise
    finally:
        try:
            wait([task for task in tasks if not task.cancel()], _PATIENCE if _interrupted.is_set() else None)
        finally:
            _interrupted.clear()
