"""The user's say in how replicates are run, and the batch size that follows from it."""

import os
from collections.abc import Sequence
from typing import Any

import jax

from jaxrisk._inputs.options import whole
from jaxrisk._numerics import memory
from jaxrisk._pytree import assign, pytree, static

_CACHE = 2**19  # Bytes of a batch's largest array on CPU.
_FILL = 2**28  # The same on an accelerator, where launches cost more than cache misses.
_LEAST = 16  # Fewer replicates do not repay reading the shared arrays.
_ALIVE = 8  # About how many arrays of the largest size exist at once.
_CPU_MEMORY = 2**30
_LANES = 16


@pytree
class Run:
    """How replicates are run. It changes results by rounding only.

    `batch_size` is the number of replicates in one batch (None: chosen from the sizes and the device).
    `devices` is a list of devices that share each batch. `progress` shows a bar (None: for long runs on a
    terminal or in a notebook).
    """

    batch_size: int | None = static(default=None)
    devices: Sequence[Any] | None = static(default=None)
    progress: bool | None = static(default=None)

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            assign(self, batch_size=whole(self.batch_size, "batch_size"))
        if self.devices is not None:
            devices = tuple(self.devices) if isinstance(self.devices, list | tuple) else ()
            if not devices or not all(isinstance(d, jax.Device) for d in devices) or len({*devices}) < len(devices):
                raise ValueError(f"devices must list distinct devices, as jax.devices() does: got {self.devices!r}.")
            assign(self, devices=devices)


def check_run(run: Any) -> None:
    if not isinstance(run, Run):
        raise ValueError(f"run must be a jaxrisk.Run, such as Run(batch_size=64), but it is {run!r}.")


def _on_cpu(run: Run) -> bool:
    return (run.devices[0].platform if run.devices else jax.default_backend()) == "cpu"


def lane_count(run: Run, count: int, footprint: int, kept: int) -> int:
    """How many batches to run side by side on the CPU's cores. Each has its own copy of what is kept."""
    if run.devices or not _on_cpu(run):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    room = _CPU_MEMORY // (_ALIVE * max(footprint * (run.batch_size or 1), count * kept))
    return max(1, min(cores, _LANES, room, count // (run.batch_size or 1), count * footprint // _CACHE))


def batch_size(run: Run, count: int, footprint: int, lanes: int, multiple: int) -> int:
    """Replicates in a batch, over all devices, if the largest array of one takes `footprint` bytes."""
    devices = len(run.devices or [None])
    count = -(-count // (devices * lanes))
    if run.batch_size is not None:
        size = min(-(-run.batch_size // devices), count)
    else:
        aim, limit = (_CACHE, _CPU_MEMORY // lanes) if _on_cpu(run) else (_FILL, memory.capacity() // 2)
        size = max(1, min(max(aim // footprint, _LEAST), limit // (_ALIVE * footprint)))
        size = -(-count // -(-count // size))  # Equal batches waste the least on padding.
        if multiple <= size < count:
            size = round(size / multiple) * multiple
    advice = "Use a smaller Run(batch_size=)." if size > 1 else "Use fewer rows or a smaller model."
    memory.require(2 * size * footprint, f"A batch of {size:,} replicates", advice)
    return size * devices
