"""Run the benchmark on whatever device JAX finds: `python examples/benchmarks/run.py [row or group ...]`.

Each row gets a new process, so that its compile time and peak memory are its own.
"""

import json
import re
import statistics
import subprocess
import sys

COMMAND = [sys.executable, __file__, "--here"]


def here(name=None):
    """Run one row, or list them by group. The parent leaves JAX alone, since it would claim a GPU's memory."""
    import bootstraps
    import everyday
    import growth
    import methods
    import models
    import networks
    import own
    import scale
    import speed

    groups = {
        "small": {row.__name__: row for row in speed.ROWS},
        "everyday": everyday.ROWS,
        "models": models.ROWS,
        "methods": methods.ROWS | networks.ROWS,
        "own": own.ROWS,
        "bootstraps": bootstraps.ROWS,
        "large": scale.ROWS,
        "growth": growth.ROWS,
    }
    if name is None:
        print(json.dumps({group: list(rows) for group, rows in groups.items()}))
    else:
        next(rows[name] for rows in groups.values() if name in rows)()


def ratios(name):
    text = subprocess.check_output([*COMMAND, name], text=True)
    print(text, end="", flush=True)
    return [float(ratio) for ratio in re.findall(r"us a replicate, ([\d.]+)x", text)]


def summarise(title, found):
    if len(found) > 1:
        mean = statistics.geometric_mean(found)
        print(f"== {title}, {len(found)} ratios: geometric mean {mean:.1f}x, from {min(found)}x to {max(found)}x")


def main(names):
    groups, everything = json.loads(subprocess.check_output(COMMAND)), []
    if unknown := set(names).difference(groups, *groups.values()):
        sys.exit(f"There is no row {unknown.pop()}. The groups and their rows are {groups}.")
    for group, rows in groups.items():
        found = [ratio for row in rows if not names or {group, row} & set(names) for ratio in ratios(row)]
        summarise(group, found)
        everything += found
    if not names:
        summarise("all rows", everything)


if __name__ == "__main__":
    here(*sys.argv[2:]) if sys.argv[1:2] == ["--here"] else main(sys.argv[1:])
