"""The user's say in how replicates are run."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import jax

from jaxrisk._host_call import NOT_IN_TRACE, current_call
from jaxrisk._numerics.compiling import under_trace
from jaxrisk._pytree import Tree, assign, pytree, replace, static
from jaxrisk.data._options import whole_number
from jaxrisk.engine._checkpoint import NO_CHECKPOINT_IN_TRACE, Checkpoint, opened

_FITS_FOR_WORKER = 25  # In a batch, at whose end the workers wait for the last.


@pytree
class Run:
    """How replicates are run. It changes results by rounding only.

    Args:
        batch_size: the replicates in one batch; by default chosen from the sizes and the device.
        devices: a list of devices that share each batch.
        progress: whether to show a bar; by default for long runs on a terminal or in a notebook.
        checkpoint: a file in which the run is saved as it goes. The same call resumes from it, and a call with more
            replicates extends it.
        jobs: the number of joblib workers that fit scikit-learn estimators; by default what `joblib.parallel_config`
            says, or else every core.
    """

    batch_size: int | None = static(default=None)
    devices: Sequence[jax.Device] | None = static(default=None)
    progress: bool | None = static(default=None)
    checkpoint: str | os.PathLike[str] | None = static(default=None)
    jobs: int | None = static(default=None)
    _open: Checkpoint | None = static(default=None, init=False, repr=False)  # Within `running`.

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            assign(self, batch_size=whole_number(self.batch_size, "batch_size"))
        if self.jobs is not None and self.jobs != -1:  # As in joblib, that is every core.
            assign(self, jobs=whole_number(self.jobs, "jobs"))
        if self.devices is not None:
            devices = tuple(self.devices) if isinstance(self.devices, list | tuple) else ()
            if not devices or not all(isinstance(d, jax.Device) for d in devices) or len({*devices}) < len(devices):
                raise ValueError(f"devices must list distinct devices, as jax.devices() does: got {self.devices!r}.")
            assign(self, devices=devices)
        if self.checkpoint is not None and not (isinstance(self.checkpoint, str | os.PathLike) and self.checkpoint):
            raise ValueError(f"checkpoint must be the path of a file, but it is {self.checkpoint!r}.")


@contextmanager
def running(run: Run, method: str, **job: Tree) -> Iterator[Run]:
    """An entry point's `run`, checked, with its checkpoint open. `job` names all that the replicates depend on."""
    if not isinstance(run, Run):
        raise ValueError(f"run must be a jaxrisk.Run, such as Run(batch_size=64), but it is {run!r}.")
    if call := current_call():
        if under_trace(job):
            raise ValueError(NOT_IN_TRACE)
        call.start_workers(run.jobs)
        run = replace(run, batch_size=run.batch_size or _FITS_FOR_WORKER * call.workers, devices=None)
        job |= call.data()
    if call and run.checkpoint is not None and job.get("keep", (False, False))[1]:
        raise ValueError(
            'A checkpoint holds arrays alone, so it cannot keep fitted estimators. Leave out keep="models".'
        )
    if run.checkpoint is None:
        yield run
        return
    if under_trace(job):
        raise ValueError(NO_CHECKPOINT_IN_TRACE)
    with opened(Path(run.checkpoint), method, job, call.notes if call else []) as checkpoint:
        yield replace(run, _open=checkpoint)


@contextmanager
def progress_bar(run: Run, total: int, done: int, unit: str) -> Iterator[Callable[[int], object]]:
    """The function that moves it on."""
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not (watched if run.progress is None else run.progress):
        yield lambda count: None
        return
    from tqdm.auto import tqdm  # Like narwhals, it need not be there for `make gpu-check`.

    with tqdm(total=total, initial=done, unit=f" {unit}", delay=0 if run.progress else 3) as bar:
        yield bar.update
