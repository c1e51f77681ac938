"""This tree beside a release, in one run: `python examples/benchmarks/release.py [row ...]`.

Each side has a process of its own, and they take turns, so that a slow minute of the machine hits both.
JAX is imported in those processes only.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

RELEASE = "3e74352"
ROOT = Path(__file__).resolve().parents[2]
PROCESSES = 5  # For each figure about first calls.


def enter(tree, settings):
    sys.path.insert(0, str(tree))
    os.environ.update(settings)


def process(tree, **settings):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), enter, (tree, settings))


def alone(tree, work, **settings):
    with process(tree, **settings) as pool:
        return pool.submit(work).result()


def first_calls(only_first=False):
    """Seconds for a first bootstrap; then, less a warm call's, for another count and for another loss."""
    from jobs import losses, standardized_logistic
    from timing import once, warm

    job = standardized_logistic()
    times = [once(partial(job, 1000))[0]]
    for change in [] if only_first else [(3000,), (1000, losses.log_loss)]:
        first, later, _ = warm(partial(job, *change), 3)
        times.append(max(first - later, 0))
    return times


@cache
def call_of(name):
    from jobs import JOBS

    return JOBS[name]()


def timed(name):
    from timing import once, peak_megabytes

    return once(call_of(name))[0], peak_megabytes()


def job_names():
    from jobs import JOBS

    return list(JOBS)


def compile_rows(trees):
    runs = [[alone(tree, first_calls) for tree in trees] for _ in range(PROCESSES)]
    old, new = ([statistics.median(column) for column in zip(*side, strict=True)] for side in zip(*runs, strict=True))
    print(f"first call: {new[0]:.2f} s against {old[0]:.2f} s, {new[0] / old[0]:.2f} of the time")
    for place, name in ((1, "new count"), (2, "new loss")):
        print(f"{name}: {new[place] / new[0]:.1%} of a first call against {old[place] / old[0]:.1%}")
    cached = []
    for tree in trees:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            times = [alone(tree, partial(first_calls, True), **settings)[0] for _ in range(1 + PROCESSES)]
        cached.append(statistics.median(times[1:]))
    print(f"first call from the persistent cache: {cached[1]:.2f} s against {cached[0]:.2f} s")


def warm_row(trees, name):
    with process(trees[0]) as old, process(trees[1]) as new:
        turns = [[side.submit(timed, name).result() for side in (old, new)]]
        while len(turns) < 4 or (len(turns) < 200 and sum(turn[0][0] for turn in turns[1:]) < 4):
            turns.append([side.submit(timed, name).result() for side in (old, new)])
    ((old_first, _), (new_first, _)), ((_, old_peak), (_, new_peak)) = turns[0], turns[-1]
    ratio = statistics.median(ours / theirs for (theirs, _), (ours, _) in turns[1:])
    print(
        f"{name}: warm {statistics.median(turn[1][0] for turn in turns[1:]):.4f} s, {ratio:.2f} of the time; "
        f"first call {new_first:.1f} s against {old_first:.1f} s; peak {new_peak:,.0f} MB against {old_peak:,.0f} MB"
    )


@contextmanager
def released_tree():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "jaxrisk"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        yield folder


def main(names):
    with released_tree() as released:
        for name in names or ["compile", *alone(ROOT, job_names)]:
            compile_rows([released, ROOT]) if name == "compile" else warm_row([released, ROOT], name)
            sys.stdout.flush()


if __name__ == "__main__":
    main(sys.argv[1:])
