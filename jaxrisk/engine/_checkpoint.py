"""A run's tallies in a file, from which the same call resumes.

Version 1 is a NumPy `.npz` archive followed by its own SHA-256. The entry "header" is JSON: the version, the method,
a digest of each part of the job, and a record for each loop that the call has begun. Entry "i/j" is array j of loop i.
"""

import hashlib
import io
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxrisk._diagnostics import announce
from jaxrisk._pytree import Tree
from jaxrisk._version import __version__
from jaxrisk.engine._fingerprint import Fingerprint

_VERSION = 1
_SECONDS = 2.0  # Between writes, unless writing would then take over a tenth of the time.
NO_CHECKPOINT_IN_TRACE = (
    "Under jit, vmap, grad or disable_jit a run is one scan, which cannot write a checkpoint. "
    "Make the call outside them, or leave out Run(checkpoint=)."
)


class Checkpoint:
    """The file of one call. Opening it reads and checks it; nothing is written until there is progress to save."""

    def __init__(self, path: Path, method: str, job: dict[str, Tree]) -> None:
        parts = {name: Fingerprint(part) for name, part in job.items()}
        self.path, self.has_users_code = path, any(part.has_users_code for part in parts.values())
        digests = {name: part.digest for name, part in parts.items()}
        self.header: dict[str, Any] = {"version": _VERSION, "method": method, "job": digests, "loops": []}
        self.arrays: dict[str, np.ndarray] = {}
        self.begun, self.unsaved, self.due = 0, False, 0.0
        self.found = b""  # The file as the call found it.
        if path.exists():
            self._read()

    def refusal(self, cause: str) -> ValueError:
        if self.due and self.found:  # A loop that matched has been saved, before a later one showed the difference.
            self._replace_file(self.found)
        return ValueError(f"The checkpoint {self.path} {cause}. It was left as it is: delete it, or give another path.")

    def _read(self) -> None:
        if self.path.is_dir():
            raise ValueError(f"checkpoint must be the path of a file, but {self.path} is a directory.")
        content = self.found = self.path.read_bytes()
        if hashlib.sha256(content[:-32]).digest() != content[-32:]:
            raise self.refusal("is damaged, or is no checkpoint of jaxrisk's")
        self.arrays = dict(np.load(io.BytesIO(content[:-32]), allow_pickle=False))
        stored, method = json.loads(str(self.arrays.pop("header"))), self.header["method"]
        if stored["version"] != _VERSION:
            raise self.refusal(f"has format version {stored['version']}, which needs a later jaxrisk")
        if stored["method"] != method:
            raise self.refusal(f"belongs to another job: a call of {stored['method']}, not of {method}")
        if other := [name for name, digest in self.header["job"].items() if stored["job"].get(name) != digest]:
            raise self.refusal(f"belongs to another job, which differs in its {' and '.join(other)}")
        self.header = stored

    def section(self, jaxprs: list[ClosedJaxpr]) -> "Section":
        """The place of the call's next loop, whose stages are these."""
        versions = f"jaxrisk {__version__} and jax {jax.__version__} on {jax.default_backend()}"
        code = Fingerprint(jaxprs).digest if self.has_users_code else None
        loops, number = self.header["loops"], self.begun
        if number == len(loops):
            loops.append({"done": 0, "code": code, "versions": versions})
        elif loops[number]["code"] != code:
            # Another JAX traces the same code to other operations, so then a difference shows nothing.
            if loops[number]["versions"] == versions:
                raise self.refusal("belongs to another job: the code of a learner, loss or other function differs")
            announce([self], ["code_unverified"])
        self.begun += 1
        return Section(self, number)

    def write(self) -> None:
        if not self.unsaved or jax.process_index() != 0:
            return
        began, archive = time.monotonic(), io.BytesIO()
        np.savez(archive, allow_pickle=False, header=json.dumps(self.header), **self.arrays)
        self._replace_file(archive.getbuffer(), hashlib.sha256(archive.getbuffer()).digest())
        self.unsaved, self.due = False, began + max(_SECONDS, 10 * (time.monotonic() - began))

    def _replace_file(self, *content: bytes | memoryview) -> None:
        """In one step, so that a kill at any moment leaves a whole file."""
        scratch = self.path.with_name(f"{self.path.name}.partial")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self.path)


class Section(NamedTuple):
    """One loop's part of a checkpoint: its `state`, and what it has `kept` of each replicate or step so far."""

    checkpoint: Checkpoint
    number: int

    def _entries(self, state: Tree, kept: Tree, done: int) -> dict[str, np.ndarray]:
        arrays = jax.tree.leaves(state) + [table[:done] for table in jax.tree.leaves(kept)]
        return {f"{self.number}/{place}": np.asarray(array) for place, array in enumerate(arrays)}

    def restore(self, state: Tree, kept: Tree, count: int) -> int:
        """Fill these NumPy arrays with what was saved, and return how many of `count` are done."""
        checkpoint = self.checkpoint
        done = checkpoint.header["loops"][self.number]["done"]
        if done > count:
            raise checkpoint.refusal(f"holds a count of {done:,}, and its sums cannot be cut back to {count:,}")
        for name, array in self._entries(state, kept, done).items() if done else ():
            stored = checkpoint.arrays.get(name)
            if stored is None or (stored.shape, stored.itemsize) != (array.shape, array.itemsize):
                raise checkpoint.refusal("belongs to another job, whose results have other shapes or types")
            array[...] = stored.view(array.dtype)  # NumPy stores types such as bfloat16 as plain bytes.
        return done

    def save(self, state: Tree, kept: Tree, done: int) -> None:
        checkpoint = self.checkpoint
        checkpoint.arrays.update(self._entries(state, kept, done))
        checkpoint.header["loops"][self.number]["done"], checkpoint.unsaved = done, True
        if time.monotonic() >= checkpoint.due:
            checkpoint.write()
