"""Store what the installed jaxrisk makes of `program.py`: `python -m tests.released.record FOLDER`.

Run it once, on a release. A folder that has been committed is never recorded again.
"""

import json
import pickle
import sys
from pathlib import Path

from tests.released import program


def write(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(folder):
    outcomes = {name: program.outcome(name) for name in [*program.LEARNERS, *program.RESULTS]}
    # Before anything is read, so that a result which works lazily is stored that way.
    (folder / "outcomes.pickle").write_bytes(pickle.dumps(outcomes))
    (folder / "parts.pickle").write_bytes(pickle.dumps(program.parts()))
    write(folder / "readings.json", {name: program.read(name, value) for name, value in outcomes.items()})
    write(folder / "signatures.json", program.signatures())
    write(folder / "splits.json", program.splits())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
