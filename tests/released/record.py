"""Store what the installed jaxrisk makes of `program_v2.py`: `python -m tests.released.record FOLDER`.

Run it once, on a release. A folder that has been committed is never recorded again.
"""

import json
import pickle
import sys
import warnings
from pathlib import Path

from jaxrisk import RiskWarning, Run, plans
from tests.released import program_v2 as program


def write(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    warnings.simplefilter("ignore", RiskWarning)
    outcomes = {name: program.outcome(name) for name in [*program.LEARNERS, *program.RESULTS, *program.EARLIER]}
    # Before anything is read, so that a result which works lazily is stored that way. Each opens by itself.
    stored = {name: pickle.dumps(value) for name, value in outcomes.items()}
    (folder / "outcomes.pickle").write_bytes(pickle.dumps(stored))
    (folder / "parts.pickle").write_bytes(pickle.dumps(program.parts()))
    write(folder / "readings.json", {name: program.read(name, value) for name, value in outcomes.items()})
    write(folder / "signatures.json", program.signatures())
    write(folder / "splits.json", program.splits())
    write(folder / "versions.json", program.versions())
    for name, call in program.CHECKPOINTS.items():
        call(plans.Bootstrap(program.SAVED), Run(checkpoint=folder / f"{name}.ckpt", jobs=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
