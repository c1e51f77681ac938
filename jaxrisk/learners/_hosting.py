"""What passes between compiled programs and scikit-learn estimators: the user's rows as bytes, and models by number."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxrisk._numerics.compiling import under_trace
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk._workers import ALL_ROWS, NOT_IN_TRACE, Workers, check_workers, held, needed_workers
from jaxrisk.data._arrays import host_array, single_column
from jaxrisk.data._frames import in_memory
from jaxrisk.data._schema import Labels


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


@pytree
class HostData:
    """The part of a sample that host estimators read."""

    rows: jax.Array  # The pickle of the user's `x` (None if no estimator takes it), `y` and weights, and the labels.
    workers: jax.Array
    replicate: jax.Array
    classes: int | None = static()
    keeps_models: bool = static(default=True)
    shuffle: jax.Array | None = None  # (2, n): for each row, the rows whose target and whose weight it takes.

    @staticmethod
    def of(x: Any, y: Any, weight: Any, labels: Labels | None) -> "HostData":
        if under_trace([value for value in (y, weight) if isinstance(value, jax.Array)]):
            raise ValueError(NOT_IN_TRACE)
        y = single_column(host_array(y, "y", exact=True))
        weight = None if weight is None else single_column(host_array(weight, "weight")).astype(float)
        y = y.astype(float) if labels is None else y
        pickled = pickle.dumps((x, y, weight, labels), protocol=5)
        step = 1 << max(len(pickled).bit_length() - 4, 0)  # Rounded up, so that like data shares a compiled program.
        rows: Any = np.frombuffer(pickled + bytes(-len(pickled) % step), np.uint8)
        return HostData(rows, *np.array([needed_workers().number, ALL_ROWS], np.int32), classes=labels and len(labels))  # type: ignore[arg-type,misc]

    def for_this_call(self) -> "HostData":
        return replace(self, workers=np.int32(needed_workers().number))


@pytree
class Ticket:
    """Stands for a fitted estimator. Number 0 stands for none."""

    number: jax.Array
    outputs: tuple[int, ...] = static()  # The shape of one row's prediction.
    moved: tuple[jax.Array, jax.Array] | None = None  # It is to predict as if this column had these rows' values.


class Unfitted:
    """In a model, in the place of an estimator that lost a selection or failed."""

    def __repr__(self) -> str:
        return "Unfitted()"


class Lent(NamedTuple):
    """A fitted estimator that is to predict."""

    estimator: Any
    x: Any
    labels: Labels | None
    workers: Workers


def _is_ticket(node: object) -> bool:
    return isinstance(node, Ticket)


def with_moved_column(model: Tree, column: jax.Array, rows: jax.Array) -> Tree:
    def marked(ticket: Ticket) -> Ticket:
        lead = ticket.number.shape
        return replace(ticket, moved=(jnp.broadcast_to(column, lead), jnp.broadcast_to(rows, (*lead, len(rows)))))

    return jax.tree.map(lambda node: marked(node) if _is_ticket(node) else node, model, is_leaf=_is_ticket)


def claimed(model: Tree) -> Tree:
    """With estimators for tickets. A stack of tickets becomes an array of objects."""
    if not any(map(_is_ticket, jax.tree.leaves(model, _is_ticket))):
        return model

    def claim(ticket: Ticket) -> Any:
        estimators = np.empty(np.shape(ticket.number), object)
        for index, number in np.ndenumerate(np.asarray(ticket.number)):
            estimators[index] = Unfitted() if held(number) is None else held(number).estimator
        return estimators[()] if estimators.ndim == 0 else estimators

    model = jax.tree.map(lambda node: claim(node) if _is_ticket(node) else node, model, is_leaf=_is_ticket)
    check_workers()
    return model


def lent(model: Tree, x: Any, labels: Labels | None, outputs: tuple[int, ...]) -> Tree:
    """With tickets for estimators, each of which is to predict for the rows `x`."""
    workers = needed_workers()

    def number(estimator: Any) -> int:
        return 0 if isinstance(estimator, Unfitted) else workers.hold(Lent(estimator, x, labels, workers))

    def lend(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype == object:
            return Ticket(np.vectorize(number, [np.int32])(leaf), outputs)
        return Ticket(np.int32(number(leaf)), outputs) if is_estimator(leaf) or isinstance(leaf, Unfitted) else leaf  # type: ignore[arg-type]

    return jax.tree.map(lend, model)
