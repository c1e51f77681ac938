"""How many replicates go in a batch, how many batches in a range, and how many ranges run side by side."""

import math

import numpy as np

from jaxrisk._numerics import memory
from jaxrisk._numerics.compiling import CORES
from jaxrisk._numerics.jaxprs import Cost
from jaxrisk._numerics.modes import on_cpu
from jaxrisk.engine._run import Run

_CACHE = 2**17, 2**19  # Bytes of a batch's largest array on CPU: the least that is aimed for, and the most.
_LEAST = 10, 100  # The same for the replicates in a batch of large arrays.
_LANES = 25  # Small steps, as those of a solve, run side by side over a batch. So many fill the vector registers.
_FILL = 2**28  # Bytes on an accelerator, where launches cost more than cache misses.
_ALIVE = 8  # About how many arrays of the largest size exist at once.
_CPU_MEMORY = 2**30
_THREADS = 16
_RANGE_WORK = 2**30  # At most 0.1 s: long enough to repay a return to Python, short enough for Ctrl-C.
_RANGE_BYTES = 2**25  # What a range may hold between its stages.
_RANGE_BATCHES = 256
_FIRST_SIZE = 200
_GROWTH = 25
_PADDING_WORK = 2**28
MANY = 100  # From this count on, the batch size is chosen without regard to it, unless padding would be costly.
# Counts are mostly round numbers, which these sizes divide without padding.
_ROUND = (1, 2, 5, 10, 25, 50, *(size * 10**power for power in range(7) for size in (100, 250, 500)))


def _on_cpu(run: Run) -> bool:
    return run.devices[0].platform == "cpu" if run.devices else on_cpu()


def thread_count(run: Run, costs: list[Cost]) -> int:
    """On CPU, XLA gains little from a second core within one cache-sized batch, so each core gets its own."""
    if run.devices or not _on_cpu(run) or any(stage.calls_out for stage in costs):
        return 1
    room = _CPU_MEMORY // (_ALIVE * max(4, *(stage.largest for stage in costs)) * (run.batch_size or 1))
    return max(1, min(CORES, _THREADS, room))


def _aim(run: Run, stage: Cost, many: bool) -> int:
    """A small batch stays in the cache, and a large one repays its launch and reading what replicates share."""
    each = max(stage.largest, 4)
    shared = stage.shared if many else math.inf
    if not _on_cpu(run):
        return max(_FILL // each, 25)
    in_cache = max(np.clip(shared, *_CACHE) / each, min(_LANES, _CACHE[1] / each))
    return int(max(in_cache, np.clip(shared / each, *_LEAST)))


def batch_size(run: Run, count: int, costs: list[Cost], threads: int, traced: bool) -> int:
    """Over all devices. The first stage decides, so that another loss leaves the size alone if memory allows."""
    devices = len(run.devices or [None])
    largest = max(4, *(stage.largest for stage in costs))
    each = -(-count // devices)
    many = count >= MANY and not traced
    if run.batch_size is not None:
        size = min(-(-run.batch_size // devices), -(-each // threads) if count < MANY else each)
    else:
        limit = _CPU_MEMORY // threads if _on_cpu(run) else memory.capacity() // 2
        most = max(1, limit // (_ALIVE * largest))
        size = min(_aim(run, costs[0], many), most)
        rounded = min(_ROUND, key=lambda round_size: abs(math.log(round_size / size)))
        padding = -each % (rounded * threads)
        if many and max(size, rounded) < most and (8 * padding <= each or padding * costs[0].work <= _PADDING_WORK):
            size = rounded
        else:  # Equal batches waste the least.
            each = -(-each // (threads if count * largest >= 2 * _CACHE[1] else 1))
            size = -(-each // -(-each // size))
    advice = "Use a smaller Run(batch_size=)." if size > 1 else "Use fewer rows or a smaller model."
    memory.require(2 * size * largest, f"A batch of {size:,} replicates", advice)
    return size * devices


def scores_in_turn(run: Run, score: Cost) -> bool:
    """Whether one replicate's scoring fills the cache by itself. It has little to share with others."""
    return _on_cpu(run) and not run.devices and not score.calls_out and score.largest >= _CACHE[0]


def size_until(run: Run, size: int, stretch: int) -> int:
    """The batch size for a `stretch` of replicates after which the run may end.

    An accelerator's usual batch would do far more than is asked. Each size is compiled, so they grow in long steps.
    """
    if _on_cpu(run) or run.batch_size is not None:
        return size
    steps = max(0, math.floor(math.log(max(stretch, 1) / _FIRST_SIZE, _GROWTH)))
    return min(size, _FIRST_SIZE * _GROWTH**steps * len(run.devices or [None]))


def batches_in_range(size: int, work: float, held: int = 0) -> int:
    """If one replicate takes this much `work`, and leaves `held` bytes for the next stage."""
    return max(1, int(min(_RANGE_WORK / (size * work + 1), _RANGE_BYTES / (size * held + 1), _RANGE_BATCHES)))
