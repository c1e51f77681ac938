"""What a compiled program calls to have an estimator fitted or predict. An exception is noted, and gives NaN."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import cloudpickle
import jax
import numpy as np
from sklearn import config_context

from jaxrisk._diagnostics import listed
from jaxrisk._host_call import Failure, Held, HostCall, Rows, call_numbered
from jaxrisk.data._arrays import is_missing
from jaxrisk.data._frames import Table, unframed, with_moved_values
from jaxrisk.data._schema import Labels
from jaxrisk.learners.adapters import _inner_splits, _parts, _predictions, _routing, _sklearn
from jaxrisk.learners.adapters._parts import Refusal
from jaxrisk.learners.adapters._predictions import Wanted, predicted
from jaxrisk.learners.adapters._relabelled import Relabelled

# Of one member.
_OWN_AXES = {"replicate": 0, "product": 1, "reweighting": 1, "seed": 0, "units": 1, "shuffle": 2, "features": 2}
_COLUMNS = "_jaxrisk_columns"  # On a fitted estimator: the names of its frame, which it keeps itself only if text.


class _ByValue:
    """The workers' task, which arrives there as a copy that needs no import of this package."""

    def __call__(self, **task: Any) -> Any:
        return _sklearn.fit_each(**task)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        return pickle.loads, (_pickled_task(),)


@cache
def _pickled_task() -> bytes:
    for module in (_inner_splits, _parts, _predictions, _routing, _sklearn):
        cloudpickle.register_pickle_by_value(module)
    return cloudpickle.dumps(_sklearn.fit_each)


def _shares(members: list[Any], workers: int) -> list[list[Any]]:
    """Long ones first, which repay sending the data, and single members last, so that all workers end together."""
    shares = []
    done = 0
    while done < len(members):
        shares.append(members[done : done + max((len(members) - done) // (2 * workers), 1)])
        done += len(shares[-1])
    return shares


def _distinct(batch: dict[str, Any]) -> tuple[tuple[int, ...], list[tuple[dict[str, Any], list[tuple[int, ...]]]]]:
    """The batch's shape, and each distinct member with its places. Padding repeats a member, which is fitted once.

    Each array has leading axes for the enclosing `vmap`s, of length 1 if it is shared.
    """
    axes = {name: part.ndim - _OWN_AXES[name] for name, part in batch.items() if part is not None}
    lead = np.broadcast_shapes(*(batch[name].shape[:count] for name, count in axes.items()))
    whole = {name: np.broadcast_to(batch[name], lead + batch[name].shape[count:]) for name, count in axes.items()}
    found: dict[tuple[bytes, ...], tuple[dict[str, Any], list[tuple[int, ...]]]] = {}
    for index in np.ndindex(lead):
        own = {name: part[index] for name, part in whole.items()}
        if own["product"].any():  # The others have lost a selection.
            content = tuple(part.tobytes() for part in own.values())
            found.setdefault(content, (dict.fromkeys(batch) | own, []))[1].append(index)
    return lead, list(found.values())


def _held_constant(x: Any, column: int) -> Any:
    """With the column's first value that is not missing in all rows."""
    values = np.asarray(unframed(x), object)
    values = values.reshape(len(values), -1)[:, column]
    first = next((row for row, value in enumerate(values) if not is_missing(value)), 0)
    return with_moved_values(x, column, np.full(len(values), first))


def _wanted(call: HostCall, labels: Labels | None, margins: bool) -> Wanted:
    return Wanted(labels, margins, "scores" if not call.picks_classes else "both" if call.reads_scores else "classes")


def _lined_up(x: Any, estimator: Any) -> Any:
    """A frame's columns in the order of the estimator's fit. LightGBM stores a name's spaces as underscores."""
    table = Table.of(x)
    if not isinstance(table, Table):
        return x
    names = getattr(estimator, "feature_names_in_", getattr(estimator, _COLUMNS, None))
    if names is None or names[0] == "Column_0":
        if all(isinstance(name, int) for name in table.names) and list(table.names) != sorted(table.names):  # type: ignore[type-var]
            raise Refusal(
                f"The columns of x are numbered out of order ({listed(table.names)}), and the estimator has not kept "
                "the names of its own. Fit it with jaxrisk.fit, or pass an array if the positions are right."
            )
        return x
    is_numbered = table.is_numbered or tuple(names) == tuple(range(len(names)))
    if is_numbered and not set(names) <= set(table.names):
        return x
    given = {str(name).replace(" ", "_"): name for name in table.names} | {name: name for name in table.names}
    chosen = list(table.select([given.get(name, name) for name in names], "x").names)
    return x if tuple(chosen) == table.names else x.select(chosen) if hasattr(type(x), "select") else x[chosen]


@dataclass(frozen=True)
class Fits:
    """A batch of fits is one callback, which shares them out among the workers."""

    name: str
    blank: bytes
    margins: bool
    outputs: tuple[int, ...]
    keep: bool
    has_groups: bool
    gap: int | None

    def _results(self, call: HostCall, rows: Rows, members: list[dict[str, Any]]) -> list[dict[str, Any]]:
        shares = _shares(members, call.workers)
        common = {
            "blank": self.blank,
            "data": rows[:3],
            "asked": tuple(_wanted(call, rows.labels, self.margins)),
            "plan": (self.has_groups, self.gap),
            "keep": self.keep,
            "is_one_of_many": call.workers > 1 and len(shares) > 1,
        }
        try:
            found = call.map(_ByValue(), [common | {"members": share} for share in shares])
        except Exception as error:  # A worker died, or a result could not be pickled.
            call.fail(Failure(None, self.name, error))
            return []
        return [result for share in found for result in share]

    def _held(self, call: HostCall, rows: Rows, replicate: int, result: dict[str, Any]) -> int:
        estimator = result["estimator"]
        if isinstance(table := Table.of(rows.x), Table) and not hasattr(estimator, "feature_names_in_"):
            setattr(estimator, _COLUMNS, table.names)
        if result["classes"] is not None:
            estimator = Relabelled(estimator, result["classes"])
        return call.hold(Held(estimator, call.new_rows, rows.labels, replicate))

    def __call__(self, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        (number, place, constant), batch = jax.tree.map(np.asarray, arguments)
        lead, distinct = _distinct(batch)
        product = batch["product"]
        found = np.full((*lead, product.shape[-1], *self.outputs), np.nan, product.dtype)
        handles = np.zeros(lead, np.int32)
        call = call_numbered(int(number.flat[0]))
        if call is None or not distinct:
            return found, handles
        rows = call.rows[place.flat[0]]
        if batch["features"] is not None:
            rows = rows._replace(x=None)
        elif constant is not None:
            rows = rows._replace(x=_held_constant(rows.x, int(constant.flat[0])))
        replicates = [int(member.pop("replicate")) for member, _ in distinct]
        results = self._results(call, rows, [member for member, _ in distinct])
        for replicate, (_, places), result in zip(replicates, distinct, results, strict=False):
            if "refusal" in result:
                call.fail(Failure(None, self.name, ValueError(result["refusal"])))
            elif "error" in result:
                call.fail(Failure(replicate, self.name, result["error"]))
            else:
                handle = self._held(call, rows, replicate, result) if self.keep else 0
                for index in places:
                    found[index] = result["prediction"]
                    handles[index] = handle
        return found, handles


def held_predictions(call: HostCall, name: str, margins: bool, held: Held, moved: Any, features: Any) -> Any:
    """For the rows that an estimator is held with, or else for the `features` of steps. None if it fails."""
    try:
        if features is not None:
            x = np.asarray(features, float)
        else:
            x = with_moved_values(held.x, int(moved[0]), np.asarray(moved[1])) if moved else held.x
            x = _sklearn.to_predict(held.estimator, _lined_up(x, held.estimator))
        with config_context(**call.config):
            return predicted(held.estimator, x, _wanted(call, held.labels, margins))
    except Refusal as refusal:
        call.fail(Failure(None, name, ValueError(str(refusal))))
    except Exception as error:
        call.fail(Failure(None, name, error))
    return None


@dataclass(frozen=True)
class Predictions:
    """The callback by which the estimator of a handle predicts."""

    name: str
    margins: bool
    shape: jax.ShapeDtypeStruct

    def __call__(self, call_number: Any, number: Any, moved: Any, features: Any) -> np.ndarray:
        call = call_numbered(int(call_number))
        if call is not None and (held := call.held.get(int(number))) is not None:
            found = held_predictions(call, self.name, self.margins, held, moved, features)
            if found is not None and found.size == self.shape.size:
                return found.reshape(self.shape.shape).astype(self.shape.dtype)
            if found is not None:
                error = ValueError(f"It predicts shape {found.shape}, but y has shape {self.shape.shape}.")
                call.fail(Failure(None, self.name, error))
        return np.full(self.shape.shape, np.nan, self.shape.dtype)
