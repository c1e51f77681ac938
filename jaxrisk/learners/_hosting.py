"""What stands for the host's objects in a compiled program: a link to the user's rows, and handles of estimators."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxrisk._host_call import ALL_ROWS, NOT_IN_TRACE, Held, Rows, check_call, needed_call
from jaxrisk._numerics.compiling import under_trace
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import host_array, single_column
from jaxrisk.data._frames import in_memory
from jaxrisk.data._labels import Target
from jaxrisk.data._schema import Labels
from jaxrisk.losses._measure import Measure


def is_estimator(value: object) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "get_params") and hasattr(type(value), "fit")


def own_rows(x: Any, rows: int | None) -> tuple[Any, int]:
    """`x` as an estimator gets it, and its length."""
    if under_trace(x if isinstance(x, jax.Array) else None):
        raise ValueError(NOT_IN_TRACE)
    x = x.tocsr() if scipy.sparse.issparse(x) else np.asarray(x) if isinstance(x, jax.Array) else in_memory(x)
    if isinstance(x, Mapping | str) or not (getattr(x, "shape", None) or isinstance(x, list | tuple)):
        raise ValueError(f"A scikit-learn estimator takes x as a frame, an array or a list, not as {type(x).__name__}.")
    length = len(x) if isinstance(x, list | tuple) else x.shape[0]
    if rows is not None and length != rows:
        raise ValueError(f"x has {length} rows but y has {rows}. Rows come first in both.")
    return x, length


def users_rows(x: Any, y: Any, weight: Any, labels: Labels | None, codes: Any) -> Rows:
    """With the user's own labels, and numbers in float64. `codes` is `y` as compiled programs have it."""
    if under_trace([value for value in (y, weight) if isinstance(value, jax.Array)]):
        raise ValueError(NOT_IN_TRACE)
    y = single_column(host_array(y, "y", exact=True))
    if labels is not None and not set(y.tolist()) <= set(labels):  # One label has several spellings.
        y = np.array(labels, object)[codes]
    weight = None if weight is None else single_column(host_array(weight, "weight")).astype(float)
    return Rows(x, y.astype(float) if labels is None else y, weight, labels)


@pytree
class HostLink:
    """The part of a sample by which an estimator's fit finds the user's rows, and what the method has done to them."""

    call: Any
    rows: Any  # Their place among those of the call.
    replicate: Any
    classes: int | None = static()
    keeps_models: bool = static(default=True)
    shuffle: jax.Array | None = None  # (2, n): for each row, the rows whose target and whose weight it takes.
    constant: Any = None  # A column that is to have one value in all rows.

    @staticmethod
    def to(rows: Rows) -> "HostLink":
        call = needed_call()
        call.rows.append(rows)
        classes = None if rows.labels is None else len(rows.labels)
        return HostLink(np.int32(call.number), np.int32(len(call.rows) - 1), np.int32(ALL_ROWS), classes)

    def stored(self) -> "StoredRows":
        return StoredRows(pickle.dumps(tuple(needed_call().rows[int(self.rows)])))


@pytree
class StoredRows:
    """In the place of a link, in a result that refits after its call has ended. The user cannot write to this copy."""

    pickled: bytes = static(repr=False)

    def linked(self) -> HostLink:
        return HostLink.to(Rows(*pickle.loads(self.pickled)))


@pytree
class EstimatorHandle:
    """Stands for a fitted estimator. Number 0 stands for none."""

    call: Any
    number: Any
    outputs: tuple[int, ...] = static()  # The shape of one row's prediction.
    moved: tuple[jax.Array, jax.Array] | None = None  # It is to predict as if this column had these rows' values.


@dataclass(frozen=True)
class Unfitted:
    """In a model, in the place of an estimator that lost a selection or failed."""


def _is_handle(node: object) -> bool:
    return isinstance(node, EstimatorHandle)


def expect(
    target: Target, measures: Iterable[Measure] = (), *, shows_scores: bool = False, drops_failures: bool = False
) -> None:
    """Tell the call's estimators, if it has any, whether they are judged by their classes, their scores or both."""
    if not target.hosted:
        return
    call = needed_call()
    call.reads_scores |= shows_scores
    call.drops_failures |= drops_failures
    for traits in (measure._traits for measure in measures):
        call.picks_classes |= traits.picks_highest
        call.reads_scores |= not traits.picks_highest


def with_moved_column(model: Tree, column: jax.Array, rows: jax.Array) -> Tree:
    def marked(handle: EstimatorHandle) -> EstimatorHandle:
        lead = handle.number.shape
        return replace(handle, moved=(jnp.broadcast_to(column, lead), jnp.broadcast_to(rows, (*lead, len(rows)))))

    return jax.tree.map(lambda node: marked(node) if _is_handle(node) else node, model, is_leaf=_is_handle)


def claimed(model: Tree) -> Tree:
    """With estimators for handles. A stack of handles becomes an array of objects."""
    if not any(map(_is_handle, jax.tree.leaves(model, _is_handle))):
        return model
    held = needed_call().held

    def claim(handle: EstimatorHandle) -> Any:
        estimators = np.empty(np.shape(handle.number), object)
        for index, number in np.ndenumerate(np.asarray(handle.number)):
            estimators[index] = held[number].estimator if number in held else Unfitted()
        return estimators[()] if estimators.ndim == 0 else estimators

    model = jax.tree.map(lambda node: claim(node) if _is_handle(node) else node, model, is_leaf=_is_handle)
    check_call()
    return model


def lent(model: Tree, x: Any, labels: Labels | None, outputs: tuple[int, ...]) -> Tree:
    """With handles for estimators, each of which is to predict for the rows `x`."""
    call = needed_call()

    def number(estimator: Any) -> int:
        return 0 if isinstance(estimator, Unfitted) else call.hold(Held(estimator, x, labels))

    def lend(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            numbers = np.vectorize(number, [np.int32])(leaf)
        elif is_estimator(leaf) or isinstance(leaf, Unfitted):
            numbers = np.int32(number(leaf))
        else:
            return leaf
        return EstimatorHandle(np.full_like(numbers, call.number), numbers, outputs)

    return jax.tree.map(lend, model)
