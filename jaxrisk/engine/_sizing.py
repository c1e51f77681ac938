"""How many replicates go in a batch, how many batches in a range, and how many ranges run side by side."""

import math
import os
import sys

import jax

from jaxrisk._numerics import memory
from jaxrisk._numerics.jaxprs import Cost
from jaxrisk.engine._run import Run

_CACHE = 2**19  # Bytes of a batch's largest array on CPU.
_FILL = 2**28  # The same on an accelerator, where launches cost more than cache misses.
_LEAST = 16  # Fewer replicates do not repay reading the shared arrays.
_ALIVE = 8  # About how many arrays of the largest size exist at once.
_CPU_MEMORY = 2**30
_THREADS = 16
_RANGE_WORK = 2**29  # About 50 ms: long enough to repay a return to Python, short enough for Ctrl-C.
_RANGE_BYTES = 2**23  # What a range may hold between its stages.
_RANGE_BATCHES = 256
_PADDING_WORK = 2**27
MANY = 100  # From this count on, the batch size is chosen without regard to it.
# Counts are mostly round numbers, which these sizes divide without padding.
_ROUND = (1, 2, 5, 10, 25, 50, *(digit * 10**power for power in range(2, 9) for digit in (1, 2, 5)))


def _on_cpu(run: Run) -> bool:
    return (run.devices[0].platform if run.devices else jax.default_backend()) == "cpu"


def thread_count(run: Run, costs: list[Cost]) -> int:
    """On CPU, XLA gains little from a second core within one cache-sized batch, so each core gets its own."""
    if run.devices or not _on_cpu(run) or any(stage.calls_out for stage in costs):
        return 1
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    room = _CPU_MEMORY // (_ALIVE * max(4, *(stage.largest for stage in costs)) * (run.batch_size or 1))
    return max(1, min(cores, _THREADS, room))


def batch_size(run: Run, count: int, costs: list[Cost], threads: int, traced: bool) -> int:
    """Over all devices. The first stage decides, so that another loss leaves the size alone if memory allows."""
    devices, largest = len(run.devices or [None]), max(4, *(stage.largest for stage in costs))
    each = -(-count // devices)
    if run.batch_size is not None:
        size = min(-(-run.batch_size // devices), -(-each // threads) if count < MANY else each)
    else:
        aim, limit = (_CACHE, _CPU_MEMORY // threads) if _on_cpu(run) else (_FILL, memory.capacity() // 2)
        size = max(1, min(max(aim // max(costs[0].largest, 4), _LEAST), limit // (_ALIVE * largest)))
        rounded = min(_ROUND, key=lambda round_size: abs(math.log(round_size / size)))
        if not traced and count >= MANY and (each >= 2 * rounded or rounded * costs[0].work <= _PADDING_WORK):
            size = rounded
        else:  # Equal batches waste the least on padding.
            each = -(-each // (threads if count * largest >= 2 * _CACHE else 1))
            size = -(-each // -(-each // size))
    advice = "Use a smaller Run(batch_size=)." if size > 1 else "Use fewer rows or a smaller model."
    memory.require(2 * size * largest, f"A batch of {size:,} replicates", advice)
    return size * devices


def batches_in_range(size: int, work: float, held: int = 0) -> int:
    """If one replicate takes this much `work`, and leaves `held` bytes for the next stage."""
    return max(1, int(min(_RANGE_WORK / (size * work + 1), _RANGE_BYTES / (size * held + 1), _RANGE_BATCHES)))
