"""A run's tallies in a file, from which the same call resumes.

Version 1 is a NumPy `.npz` archive followed by its own SHA-256. The entry "header" is JSON: the version, the method,
a digest of each part of the job, a record for each loop that the call has begun, and the notes for its warnings. Entry
"i/j" is array j of loop i.

Where digests cannot vouch for a loop, its first replicates are computed again and compared with the stored ones.
"""

import hashlib
import io
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxrisk._numerics.jaxprs import cost
from jaxrisk._pytree import Tree
from jaxrisk._version import __version__
from jaxrisk.engine._fingerprint import Fingerprint, of_part
from jaxrisk.engine._lock import sole_writer

_VERSION = 1
_SECONDS = 2.0  # Between writes, unless writing would then take over a tenth of the time.
_REPLAYED = 10
_OTHER_CODE = "belongs to another job: the code of a learner, loss or other function differs"
NO_CHECKPOINT_IN_TRACE = (
    "Under jit, vmap, grad or disable_jit a run is one scan, which cannot write a checkpoint. "
    "Make the call outside them, or leave out Run(checkpoint=)."
)


class Checkpoint:
    """The file of one call. Opening it reads and checks it; nothing is written until there is progress to save."""

    def __init__(self, path: Path, method: str, job: dict[str, Tree], notes: list[str]) -> None:
        """`notes` is the call's own list. It gets those that were stored, and is stored as it grows."""
        parts = {name: of_part(name, part) for name, part in job.items()}
        self.path = path
        self.notes = notes
        self.has_users_code = any(part.has_users_code for part in parts.values())
        self.is_known = not self.has_users_code  # Equal digests show that the stored job is this one.
        self.doubt = f"{_OTHER_CODE}, for its first results come out otherwise now"
        self.header: dict[str, Any] = {
            "version": _VERSION,
            "method": method,
            "job": {name: part.digest for name, part in parts.items()},
            "by_content": True,
            "loops": [],
            "notes": notes,
        }
        self.arrays: dict[str, np.ndarray] = {}
        self.begun = 0
        self.unsaved = False
        self.due = 0.0
        self.found = b""  # The file as the call found it.
        if path.exists():
            self._read(job)

    def refusal(self, cause: str) -> ValueError:
        if self.due and self.found:  # A loop that matched has been saved, before a later one showed the difference.
            self._replace_file(self.found)
        return ValueError(f"The checkpoint {self.path} {cause}. It was left as it is: delete it, or give another path.")

    def _read(self, job: dict[str, Tree]) -> None:
        content = self.found = self.path.read_bytes()
        if hashlib.sha256(content[:-32]).digest() != content[-32:]:
            raise self.refusal("is damaged, or is no checkpoint of jaxrisk's")
        self.arrays = dict(np.load(io.BytesIO(content[:-32]), allow_pickle=False))
        stored = json.loads(str(self.arrays.pop("header")))
        method = self.header["method"]
        if stored["version"] != _VERSION:
            raise self.refusal(f"has format version {stored['version']}, which needs a later jaxrisk")
        if stored["method"] != method:
            raise self.refusal(f"belongs to another job: a call of {stored['method']}, not of {method}")
        digests = self.header["job"]
        if not stored.get("by_content"):
            parts = {name: of_part(name, part, by_content=False) for name, part in job.items()}
            digests = {name: part.digest for name, part in parts.items()}
            self.is_known = not any(part.has_users_code for part in parts.values())
        other = [name for name, digest in digests.items() if stored["job"].get(name) != digest]
        # 0.2.0 coded ordered levels, and the predictions of `assess`, in another way. There the results must tell.
        is_recoded = method == "assess" or ("columns" in other and set(other) <= {"data", "columns"})
        if other:
            self.is_known = False
            self.doubt = f"belongs to another job, which differs in its {' and '.join(other)}"
            if stored.get("by_content") or not is_recoded:
                raise self.refusal(self.doubt)
        self.header["loops"] = stored["loops"]
        self.notes.extend(stored.get("notes", ()))

    def section(self, jaxprs: list[ClosedJaxpr]) -> "Section":
        """The place of the call's next loop, whose stages are these."""
        versions = f"jaxrisk {__version__}, jax {jax.__version__}, {jax.default_backend()}"
        code = Fingerprint(jaxprs).digest if self.has_users_code else None
        loops = self.header["loops"]
        number = self.begun
        if number == len(loops):
            loops.append({"done": 0, "code": code, "versions": versions})
        # Other versions trace the same code to other operations, and may have corrected a result.
        is_older = loops[number]["versions"] != versions
        if loops[number]["code"] != code and not is_older:
            raise self.refusal(_OTHER_CODE)
        calls_python = self.has_users_code and any(cost(jaxpr.jaxpr).work == math.inf for jaxpr in jaxprs)
        loops[number] |= {"code": code, "versions": versions}
        self.begun += 1
        return Section(self, number, is_older, is_older or calls_python)

    def forget(self, first: int) -> None:
        """Drop the loops from this one on, since the later ones may rest on it."""
        self.header["loops"][first:] = [self.header["loops"][first] | {"done": 0}]
        self.arrays = {name: array for name, array in self.arrays.items() if int(name.partition("/")[0]) < first}

    def write(self) -> None:
        if not self.unsaved or jax.process_index() != 0:
            return
        began = time.monotonic()
        archive = io.BytesIO()
        np.savez(archive, allow_pickle=False, header=json.dumps(self.header), **self.arrays)
        self._replace_file(archive.getbuffer(), hashlib.sha256(archive.getbuffer()).digest())
        self.unsaved = False
        self.due = began + max(_SECONDS, 10 * (time.monotonic() - began))

    def _replace_file(self, *content: bytes | memoryview) -> None:
        """In one step, so that a kill at any moment leaves a whole file."""
        scratch = self.path.with_name(f"{self.path.name}.partial")
        with scratch.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(self.path)


@contextmanager
def opened(path: Path, method: str, job: dict[str, Tree], notes: list[str]) -> Iterator[Checkpoint]:
    if path.is_dir():
        raise ValueError(f"checkpoint must be the path of a file, but {path} is a directory.")
    with sole_writer(path) if jax.process_index() == 0 else nullcontext():
        yield (checkpoint := Checkpoint(path, method, job, notes))
        checkpoint.write()


def _agree(stored: list[np.ndarray], again: list[np.ndarray]) -> bool:
    """To three digits. Beside floats, integers are such things as a solver's steps, which rounding may change."""
    pairs = [pair for pair in zip(stored, again, strict=True) if pair[0].size]
    pairs = [pair for pair in pairs if jnp.issubdtype(pair[0].dtype, jnp.inexact)] or pairs
    tables = [np.nan_to_num(np.array(pair).astype(complex), posinf=0, neginf=0) for pair in pairs]
    sizes = [np.abs(old).mean() for old, _ in tables]
    noise = 1e-5 * min(max(sizes, default=0), 1)  # Of what is 0 but for rounding.
    return all(np.abs(new - old).mean() <= 1e-3 * size + noise for (old, new), size in zip(tables, sizes, strict=True))


class Section(NamedTuple):
    """One loop's part of a checkpoint: its `state`, and what it has `kept` of each replicate or step so far."""

    checkpoint: Checkpoint
    number: int
    is_older: bool  # Other versions wrote it.
    is_doubted: bool

    def _entries(self, state: Tree, kept: Tree, done: int) -> dict[str, np.ndarray]:
        arrays = jax.tree.leaves(state) + [table[:done] for table in jax.tree.leaves(kept)]
        return {f"{self.number}/{place}": np.asarray(array) for place, array in enumerate(arrays)}

    def _add_later_arrays(self, state: Tree, kept: Tree, done: int) -> None:
        """0.2.0 kept linear models without an anchor. They get one at the origin, where they predict the intercept.

        Nor did its `validate` keep coefficients. Those are NaN, by which `validate` knows to find them.
        """
        arrays = self.checkpoint.arrays
        first = f"{self.number}/"
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path((state, kept))]
        old_paths = [
            path for path in paths if not path.endswith((".anchor.point", ".anchor.prediction", ".coefficients"))
        ]
        if len(old_paths) != sum(name.startswith(first) for name in arrays):
            return
        old = {path: arrays[f"{first}{place}"] for place, path in enumerate(old_paths)}
        for path, (name, like) in zip(paths, self._entries(state, kept, done).items(), strict=True):
            source = path.replace(".anchor.prediction", ".intercept")
            arrays[name] = old[source] if source in old else np.full_like(like, 0 if ".anchor" in path else np.nan)

    def _stored(self, wanted: dict[str, np.ndarray]) -> list[np.ndarray] | None:
        """None unless they have the shapes and types of those."""
        stored = {name: array for name, array in self.checkpoint.arrays.items() if name.startswith(f"{self.number}/")}
        forms = [{name: (a.shape, a.itemsize) for name, a in arrays.items()} for arrays in (stored, wanted)]
        # NumPy stores types such as bfloat16 as plain bytes.
        return [stored[name].view(array.dtype) for name, array in wanted.items()] if forms[0] == forms[1] else None

    def _holds(self, kept: list[np.ndarray], done: int, again: Callable[[int], Tree]) -> bool:
        """Whether the loop, as it is now, gives what was kept of it."""
        checkpoint = self.checkpoint
        count = min(done, _REPLAYED)
        if not kept:
            return False
        notes = list(checkpoint.notes)
        fresh = jax.tree.leaves_with_path(again(count))
        was_kept = not (jax.tree_util.keystr(fresh[-1][0]) == ".coefficients" and np.isnan(kept[-1][:count]).all())
        compared = slice(None if was_kept else -1)
        holds = _agree([table[:count] for table in kept[compared]], [leaf for _, leaf in fresh[compared]])
        checkpoint.notes[:] = notes  # They have those of these replicates already.
        if not holds and not checkpoint.is_known:
            raise checkpoint.refusal(checkpoint.doubt)
        return holds

    def restore(self, state: Tree, kept: Tree, count: int, again: Callable[[int], Tree]) -> int:
        """Fill these NumPy arrays with what was saved, and return how many of `count` are done.

        `again(m)` computes what is kept of the first `m`. If this job's stored results are outdated, none are done.
        """
        checkpoint = self.checkpoint
        done = checkpoint.header["loops"][self.number]["done"]
        if not done:
            return 0
        if done > count:
            raise checkpoint.refusal(f"holds a count of {done:,}, and its sums cannot be cut back to {count:,}")
        if self.is_older:
            self._add_later_arrays(state, kept, done)
        wanted = self._entries(state, kept, done)
        stored = self._stored(wanted)
        if stored is None and not self.is_older:
            raise checkpoint.refusal("belongs to another job, whose results have other shapes or types")
        first_kept = len(jax.tree.leaves(state))
        if stored is None or (self.is_doubted and not self._holds(stored[first_kept:], done, again)):
            checkpoint.forget(self.number)
            return 0
        for array, values in zip(wanted.values(), stored, strict=True):
            array[...] = values
        return done

    def save(self, state: Tree, kept: Tree, done: int) -> None:
        checkpoint = self.checkpoint
        checkpoint.arrays.update(self._entries(state, kept, done))
        checkpoint.header["loops"][self.number]["done"] = done
        checkpoint.unsaved = True
        if time.monotonic() >= checkpoint.due:
            checkpoint.write()
