"""What one public call keeps on the host for scikit-learn estimators: the user's rows, fitted estimators and workers.

A compiled program holds numbers alone, and its callbacks find the call by its number.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from jaxrisk._diagnostics import warn_or_raise

ALL_ROWS = -1  # In place of a replicate's number.
NOT_IN_TRACE = (
    "A scikit-learn estimator is fitted on the host, so it cannot run under jit, vmap or grad. Make the call outside "
    "them, or use a learner from jaxrisk.learners."
)

_numbers = itertools.count()
_open_calls: dict[int, "HostCall"] = {}
_scope: ContextVar[list["HostCall"]] = ContextVar("scope")


class Rows(NamedTuple):
    """The user's data, as estimators get it."""

    x: Any  # None if they all come after jaxrisk's steps.
    y: np.ndarray
    weight: np.ndarray | None
    labels: tuple[Any, ...] | None


class Held(NamedTuple):
    """A fitted estimator, with the rows for which it may be asked to predict."""

    estimator: Any
    x: Any
    labels: tuple[Any, ...] | None
    replicate: int = ALL_ROWS


class Failure(NamedTuple):
    replicate: int | None  # None if no one fit is to blame.
    estimator: str
    error: Exception

    def __str__(self) -> str:
        where = {None: "", ALL_ROWS: " on all rows"}.get(self.replicate, f" in replicate {self.replicate}")
        return f"{self.estimator} failed{where} with {type(self.error).__name__}: {self.error}"


class HostCall:
    """Made and set up in the caller's thread, which has the user's joblib and scikit-learn settings."""

    def __init__(self) -> None:
        import sklearn

        self.number = next(_numbers) % (2**31 - 1) + 1
        self.config = sklearn.get_config()
        self.rows: list[Rows] = []
        self.held: dict[int, Held] = {}
        self.new_rows: Any = None  # The `x` for which each replicate's estimator is to predict,
        self.releases = False  # and whether it is let go once it has.
        self.picks_classes = False  # Some measure takes the class of the highest score for the prediction.
        self.reads_scores = False  # Something depends on the scores themselves.
        self.drops_failures = False
        self.notes: list[str] = []  # One for each fit that was dropped.
        self.workers = 1
        self._failures: list[Failure] = []
        self._has_ended = False
        self._handles = itertools.count(1)
        self._lock = threading.Lock()

    def hold(self, held: Held) -> int:
        number = next(self._handles)
        self.held[number] = held
        return number

    def data(self) -> dict[str, Any]:
        """What the replicates depend on that no compiled program sees, for a checkpoint to know its job by."""
        found = {"rows": tuple(self.rows[0])} if self.rows else {}
        return found if self.new_rows is None else found | {"new_rows": self.new_rows}

    def fail(self, failure: Failure) -> None:
        """A callback cannot raise, so it leaves its exception for `check`."""
        self._failures.append(failure)
        self._has_ended |= self._is_fatal(failure)

    def _is_fatal(self, failure: Failure) -> bool:
        return failure.replicate in (None, ALL_ROWS) or not self.drops_failures

    def start_workers(self, jobs: int | None) -> None:
        import joblib
        from sklearn.utils.parallel import Parallel

        backend, configured = joblib.parallel.get_active_backend()
        if backend.supports_inner_max_num_threads and backend.inner_max_num_threads is None:
            backend = copy.copy(backend)
            backend.inner_max_num_threads = 1
        jobs = jobs or configured or -1
        self._parallel = Parallel(jobs, backend, batch_size=1)
        self.workers = joblib.effective_n_jobs(jobs)

    def map(self, fn: Callable[..., Any], tasks: Sequence[dict[str, Any]]) -> list[Any]:
        """`fn(**task)` for each task. Once the call has ended, as by Ctrl-C or a failure, no more are begun."""
        import sklearn
        from sklearn.utils.parallel import delayed

        going = itertools.takewhile(lambda _: not self._has_ended, tasks)
        with self._lock, sklearn.config_context(**self.config):
            users_state = np.random.get_state()  # A fit seeds NumPy's global generator, perhaps in this process.
            try:
                if self.workers == 1 or len(tasks) == 1:
                    return [fn(**task) for task in going]
                return self._parallel(delayed(fn)(**task) for task in going)
            finally:
                np.random.set_state(users_state)

    def check(self, done: int = 0) -> None:
        """Raise an estimator's exception, and close the books on the first `done` replicates."""
        for failure in filter(self._is_fatal, self._failures):
            advice = "" if failure.replicate in (None, ALL_ROWS) else '\non_failure="drop" leaves such replicates out.'
            raise ValueError(f"{failure}{advice}") from failure.error
        for failure in [each for each in self._failures if each.replicate is not None and 0 <= each.replicate < done]:
            self._failures.remove(failure)
            self.notes.append(str(failure))
        for number, held in list(self.held.items()):
            if self.releases and 0 <= held.replicate < done:
                del self.held[number]

    def close(self) -> None:
        self._has_ended = True
        self.held.clear()
        del _open_calls[self.number]


@contextmanager
def host_scope() -> Iterator[None]:
    """For one public call."""
    token = _scope.set(begun := list[HostCall]())
    try:
        yield
        for call in begun:
            call.check(2**31)
            warn_or_raise([call.notes], ["estimator_failed"])
    finally:
        _scope.reset(token)
        for call in begun:
            call.close()


def call_numbered(number: int) -> HostCall | None:
    """None if it has ended."""
    return _open_calls.get(number)


def current_call() -> HostCall | None:
    """That of the public call, if it has met a host estimator."""
    return next(iter(_scope.get([])), None)


def needed_call() -> HostCall:
    if not (begun := _scope.get()):
        begun.append(call := HostCall())
        _open_calls[call.number] = call
    return begun[0]


def check_call(done: int = 0) -> None:
    """`done` replicates of the run have been scored."""
    if call := current_call():
        call.check(done)
