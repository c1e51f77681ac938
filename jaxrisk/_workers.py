"""The joblib workers that fit host estimators, and what one public call keeps on the host meanwhile.

A compiled program holds numbers alone. It reaches a call's `Workers`, and a fitted estimator, by number.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from jaxrisk._diagnostics import announce

ALL_ROWS = -1  # In place of a replicate's number.
NOT_IN_TRACE = (
    "A scikit-learn estimator is fitted on the host, so it cannot run under jit, vmap or grad. Make the call outside "
    "them, or use a learner from jaxrisk.learners."
)

_numbers = itertools.count(1)
_held: dict[int, Any] = {}
_scope: ContextVar[list["Workers"]] = ContextVar("scope")


def held(number: int) -> Any:
    return _held.get(number)


class Failure(NamedTuple):
    replicate: int | None  # None if no one fit is to blame.
    estimator: str
    error: Exception

    def __str__(self) -> str:
        where = {None: "", ALL_ROWS: " on all rows"}.get(self.replicate, f" in replicate {self.replicate}")
        return f"{self.estimator} failed{where} with {type(self.error).__name__}: {self.error}"


class Workers:
    """Made and set up in the caller's thread, which has the user's joblib and scikit-learn settings."""

    def __init__(self) -> None:
        import sklearn

        self.config = sklearn.get_config()
        self.count = 1
        self.drops_failures = self.is_closed = False
        self.failures: list[Failure] = []
        self.scores_classes = False  # Some measure takes the class of the highest score for the prediction.
        self.doubts: set[tuple[str, str]] = set()  # Kinds of diagnostic, each with an estimator's name.
        # The rows for which each replicate's estimator is to predict, and the labels. It is then released.
        self.new_rows: tuple[Any, Any] | None = None
        self._own: dict[int, int] = {}  # For each number: the replicate that it belongs to.
        self._lock = threading.Lock()
        self.number = self.hold(self)

    def hold(self, value: Any, replicate: int = ALL_ROWS) -> int:
        """Until the call ends, `held` gives `value` for the number that this returns."""
        if not self.is_closed:
            number = next(_numbers) % (2**31 - 1) + 1
            self._own[number], _held[number] = replicate, value
        return 0 if self.is_closed else number

    def start(self, jobs: int | None) -> int:
        """Returns the number of workers."""
        import joblib

        jobs = jobs or joblib.parallel.get_active_backend()[1] or -1
        self._parallel = joblib.Parallel(jobs, batch_size=1)
        self.count = joblib.effective_n_jobs(jobs)
        return self.count

    def map(self, fn: Callable[..., Any], tasks: list[tuple[Any, ...]]) -> Iterable[Any]:
        """`fn(*task)` for each task. Once the call has ended, as by Ctrl-C, no more are begun."""
        going = itertools.takewhile(lambda _: not self.is_closed, tasks)
        if self.count == 1 or len(tasks) == 1:
            return list(itertools.starmap(fn, going))
        with self._lock:
            return self._parallel((fn, task, {}) for task in going)

    def check(self) -> None:
        """Raise an estimator's exception, which could not pass through the compiled program."""
        for failure in self.failures:
            if failure.replicate in (None, ALL_ROWS):
                raise ValueError(str(failure)) from failure.error
            if not self.drops_failures:
                raise ValueError(f'{failure}\non_failure="drop" leaves such replicates out.') from failure.error

    def release(self, replicates: range) -> None:
        for number, replicate in list(self._own.items()):
            if replicate in replicates:
                del self._own[number], _held[number]

    def close(self) -> None:
        self.is_closed = True
        self.release(range(ALL_ROWS, 2**31))


@contextmanager
def host_scope() -> Iterator[None]:
    """For one public call."""
    token = _scope.set(begun := list[Workers]())
    try:
        yield
        for workers in begun:
            workers.check()
            announce([workers.failures], ["estimator_failed"])
            for kind, name in sorted(workers.doubts):
                announce([name], [kind])
    finally:
        _scope.reset(token)
        for workers in begun:
            workers.close()


def current_workers() -> Workers | None:
    """Those of the public call, if it has met a host estimator."""
    return next(iter(_scope.get([])), None)


def needed_workers() -> Workers:
    if not (begun := _scope.get()):
        begun.append(Workers())
    return begun[0]


def check_workers(done: int = 0) -> None:
    """`done` replicates of the run have been scored."""
    if workers := current_workers():
        workers.check()
        workers.release(range(done if workers.new_rows else 0))
