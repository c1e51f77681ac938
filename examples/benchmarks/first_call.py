"""First calls, each in a new process: `python examples/benchmarks/first_call.py [job ...]`.

This tree, the last release and the peer take turns. The peers of `validate` need R with the package rms.
"""

import statistics
import sys
from functools import partial

from release import ROOT, alone, released_tree

TURNS = 3
JOBS = [
    "validate_logistic",
    "validate_cox",
    "cross_validate",
    "bootstrap_risk",
    "risk_interval",
    "select",
    "compare",
    "boosting",
]


def ours(name):
    from first_jobs import JOBS
    from timing import once

    seconds, value = once(JOBS[name]())
    return seconds, float(value)


def peer(name, jobs):
    import first_jobs
    import first_peers
    from joblib.externals.loky import get_reusable_executor

    data = first_jobs.DATA[getattr(first_jobs, name)]()
    found = getattr(first_peers, name)(*data, jobs)
    get_reusable_executor(reuse=True).shutdown()  # Or this process would wait minutes for joblib's idle workers.
    return found


def row(released, name):
    """Prints it, and gives our share of the release's time."""
    sides = {"ours": (ROOT, partial(ours, name)), "release": (released, partial(ours, name))}
    if name == "hypergradient":
        sides["by hand"] = ROOT, partial(ours, "hypergradient_by_hand")
    else:
        counts = (1,) if name.startswith("validate") else (1, 2)
        sides |= {f"peer on {jobs}": (ROOT, partial(peer, name, jobs)) for jobs in counts}
    turns = [{side: alone(*work) for side, work in sides.items()} for _ in range(TURNS)]
    seconds = {side: statistics.median(turn[side][0] for turn in turns) for side in sides}
    shown = "; ".join(f"{side} {seconds[side]:.2f} s ({turns[0][side][1]:.4g})" for side in sides)
    fastest = min(list(seconds.values())[2:])
    share = seconds["ours"] / seconds["release"]
    print(f"{name}: {shown}; {share:.2f} of the release's time, {fastest / seconds['ours']:.2f}x the peer", flush=True)
    return share, fastest / seconds["ours"]


def main(names):
    with released_tree() as released:
        found = {name: row(released, name) for name in names or [*JOBS, "hypergradient"]}
    if ratios := [found[name] for name in JOBS if name in found]:
        share, speed = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"== {len(ratios)} jobs, geometric means: {share:.2f} of the release's time, {speed:.2f}x the peer")


if __name__ == "__main__":
    main(sys.argv[1:])
