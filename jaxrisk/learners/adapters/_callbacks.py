"""What a compiled program calls to have an estimator fitted or predict. An exception is noted, and gives NaN."""

import pickle
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxrisk._workers import Failure, Workers, held
from jaxrisk.data._frames import Table, with_moved_values
from jaxrisk.learners._hosting import Lent
from jaxrisk.learners.adapters import _sklearn
from jaxrisk.learners.adapters._relabelled import Relabelled

_OWN_AXES = 0, 1, 0, 2, 2  # Of a member's replicate, weights, seed, shuffle and features.


@cache
def _fit_each() -> Any:
    """The workers' task, as a copy that is pickled by value."""
    import cloudpickle

    cloudpickle.register_pickle_by_value(_sklearn)
    return _ByValue(cloudpickle.dumps(_sklearn.fit_each))


class _ByValue:
    def __init__(self, pickled: bytes) -> None:
        self.pickled = pickled

    def __call__(self, *args: Any) -> Any:
        return _sklearn.fit_each(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


def _parts(members: list[Any], workers: int) -> list[list[Any]]:
    """Long parts first, which repay sending the data, and single members last, so that all workers end together."""
    parts, done = [], 0
    while done < len(members):
        parts.append(members[done : done + max((len(members) - done) // (2 * workers), 1)])
        done += len(parts[-1])
    return parts


def _lined_up(x: Any, estimator: Any) -> Any:
    """A frame's columns in the order of the estimator's fit. LightGBM stores a name's spaces as underscores."""
    names, table = getattr(estimator, "feature_names_in_", None), Table.of(x)
    if names is None or not isinstance(table, Table) or table.is_numbered or names[0] == "Column_0":
        return x
    given = {str(name).replace(" ", "_"): name for name in table.names} | {name: name for name in table.names}
    chosen = list(table.select([given.get(name, name) for name in names], "x").names)
    return x if tuple(chosen) == table.names else x.select(chosen) if hasattr(type(x), "select") else x[chosen]


def _members(
    parts: tuple[Any, ...],
) -> tuple[tuple[int, ...], dict[Any, tuple[tuple[Any, ...], list[tuple[int, ...]]]]]:
    """The batch's shape, and each distinct member with its places. Padding repeats a member, which is fitted once.

    Each array has leading axes for the enclosing `vmap`s, of length 1 if it is shared.
    """
    given = [(part, part.ndim - own) for part, own in zip(parts, _OWN_AXES, strict=True) if part is not None]
    lead = np.broadcast_shapes(*(part.shape[:axes] for part, axes in given))
    found: dict[Any, tuple[tuple[Any, ...], list[tuple[int, ...]]]] = {}
    for index in np.ndindex(lead):
        own = [np.broadcast_to(part, lead + part.shape[axes:])[index] for part, axes in given]
        if own[1].any():  # The others have lost a selection.
            member = iter(own)
            entry = tuple(None if part is None else next(member) for part in parts), list[tuple[int, ...]]()
            found.setdefault(tuple(part.tobytes() for part in own), entry)[1].append(index)
    return lead, found


@dataclass(frozen=True)
class Fits:
    """A batch of fits is one call, which shares them out among the workers."""

    name: str
    blank: bytes
    outputs: tuple[int, ...]
    keep: bool
    splits_rows: bool
    is_structured: bool  # The plan has groups, or follows time.

    def _results(self, workers: Workers, data: np.ndarray, members: list[tuple[Any, ...]]) -> list[Any]:
        common = self.blank, data, workers.config, self.keep
        tasks = [
            (*common, workers.scores_classes and not place, part)
            for place, part in enumerate(_parts(members, workers.count))
        ]
        try:
            return [result for part in workers.map(_fit_each(), tasks) for result in part]
        except Exception as error:  # A worker died, or a result could not be pickled.
            workers.failures.append(Failure(None, self.name, error))
            return []

    def _ticket(self, workers: Workers, replicate: int, result: dict[str, Any]) -> int:
        doubts = (
            {"splits_copies": result["has_copies"], "splits_groups": self.is_structured} if self.splits_rows else {}
        )
        doubts["decides_otherwise"] = result["differs"]
        workers.doubts |= {(kind, self.name) for kind, is_found in doubts.items() if is_found}
        estimator, (x, labels) = result["estimator"], workers.new_rows or (None, None)
        estimator = estimator if result["classes"] is None else Relabelled(estimator, result["classes"])
        return workers.hold(Lent(estimator, x, labels, workers), replicate) if self.keep else 0

    def __call__(self, *arrays: Any) -> tuple[np.ndarray, np.ndarray]:
        data, number, *parts = jax.tree.map(np.asarray, arrays)
        (lead, distinct), workers, weights = _members(tuple(parts)), held(int(number.flat[0])), parts[1]
        found, tickets = (
            np.full((*lead, weights.shape[-1], *self.outputs), np.nan, weights.dtype),
            np.zeros(lead, np.int32),
        )
        results = (
            self._results(workers, data.ravel(), [member[1:] for member, _ in distinct.values()])
            if workers and distinct
            else []
        )
        for ((replicate, *_), places), result in zip(distinct.values(), results, strict=False):
            if isinstance(result, Exception):
                workers.failures.append(Failure(int(replicate), self.name, result))
                continue
            ticket = self._ticket(workers, int(replicate), result)
            for place in places:
                found[place], tickets[place] = result["prediction"], ticket
        return found, tickets


def predictions(name: str, shape: jax.ShapeDtypeStruct, number: Any, moved: Any, features: Any) -> np.ndarray:
    """Of the estimator with this number, for the rows that it was lent with, or else for the `features` of steps."""
    if (loan := held(int(number))) is not None:
        estimator, x, labels, workers = loan
        try:
            x = with_moved_values(x, int(moved[0]), np.asarray(moved[1])) if moved and features is None else x
            x = _lined_up(x, estimator) if features is None else np.asarray(features, float)
            scores = _sklearn.predicted(estimator, x, labels)
            if workers.scores_classes and not moved and _sklearn.decides_otherwise(estimator, x, scores, labels):
                workers.doubts.add(("decides_otherwise", name))
            return scores.reshape(shape.shape).astype(shape.dtype)
        except Exception as error:
            workers.failures.append(Failure(None, name, error))
    return np.full(shape.shape, np.nan, shape.dtype)
