"""Run the benchmark on whatever device JAX finds: `python examples/benchmarks/run.py [row ...]`.

Each row gets a new process, so that its compile time and peak memory are its own.
"""

import subprocess
import sys


def main(names):
    if names[:1] == ["--here"]:
        import scale
        import speed

        rows = {row.__name__: row for row in speed.ROWS} | scale.ROWS
        if names[1:]:
            rows[names[1]]()
        else:
            print(*rows)
        return
    command = [sys.executable, __file__, "--here"]
    for name in names or subprocess.check_output(command, text=True).split():
        subprocess.run([*command, name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
