"""The threads of the BLAS library behind JAX's factorisations on CPU."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  JAX calls SciPy's LAPACK, which must be loaded to be found.
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limit = ExitStack()
_runs = set[object]()


@cache
def _libraries() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For a block of small factorisations or of busy cores, in which a threaded QR takes up to twenty times as long.

    The setting belongs to the process, so of blocks that overlap, the last to end restores it.
    """
    with _lock:
        if not _runs:
            _limit.enter_context(_libraries().limit(limits=1))
        _runs.add(run := object())
    try:
        yield
    finally:
        with _lock:
            _runs.remove(run)
            if not _runs:
                _limit.close()
