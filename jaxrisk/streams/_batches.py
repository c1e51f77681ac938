"""One batch as a meter takes it. What a single batch cannot settle is left to the whole stream."""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree, row_count
from jaxrisk.data._arrays import (
    as_array,
    float_type,
    host_array,
    is_array_like,
    is_text,
    numeric,
    place,
    single_column,
    weights,
)
from jaxrisk.data._frames import Table, unframed
from jaxrisk.data._labels import Ids, Target, identifiers, targets
from jaxrisk.data._schema import Schema
from jaxrisk.data._text import normal_form
from jaxrisk.estimators._given import column_labels
from jaxrisk.estimators._kinds import Kind, Verdict, finite_logits, logits_by, verdict_on
from jaxrisk.losses._measure import Measure, Score
from jaxrisk.plans._random import bits
from jaxrisk.streams._ledger import FEWEST_PARTS, MOST_PARTS

_STREAM = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


def _array(value: Any, name: str, counts: Any) -> Any:
    """An array on the device stays there, unread. Of one on the host, only the rows that count are checked."""
    if isinstance(value, jax.Array):
        return single_column(value)
    array = as_array(unframed(Table.of(value)), name, exact=False)
    if counts is not None and len(counts) == len(array):
        stand_ins = np.where(counts, np.arange(len(array)), counts.argmax())
        array = array[stand_ins] if counts.any() else np.zeros_like(array)
    if name == "prediction" and array.dtype.kind == "f" and np.isinf(array).any() and not np.isnan(array).any():
        return single_column(array.astype(float_type()))  # Logits of minus infinity rule a class out.
    return single_column(numeric(array, name, own=True))


def in_order(prediction: Tree, target: Target) -> Tree:
    """A frame's columns in the order of the labels that name them, and predicted labels as their codes."""
    if isinstance(prediction, jax.Array) or not is_array_like(prediction):
        return prediction
    if isinstance(table := Table.of(prediction), Table) and len(table.names) > 1:
        labels = target.labels or tuple(range(len(table.names)))
        named = column_labels(prediction, "prediction", labels) or labels
        return np.asarray(unframed(table), float)[:, [named.index(label) for label in labels]]
    array = np.asarray(unframed(prediction))
    is_label = target.labels is not None and array.ndim == 1 and array.dtype.kind != "f"
    return targets(array, target, Schema())[0] if is_label else prediction


def complement(prediction: Tree) -> np.ndarray | None:
    """1 less a column on the host, before float32 has rounded the probabilities near 1."""
    if isinstance(prediction, jax.Array) or not is_array_like(prediction):
        return None
    array = single_column(np.asarray(unframed(prediction)))
    return (1 - array).astype(float_type()) if array.ndim == 1 and array.dtype == np.float64 else None


def check_codes(y: Tree, prediction: Tree, classes: int | None) -> None:
    """As far as they are on the host."""
    if isinstance(y, np.ndarray) and y.ndim == 1 and hasattr(prediction, "ndim"):
        are_labels = prediction.ndim == 1 and prediction.dtype.kind != "f"
        count = classes or (np.inf if are_labels else 2 if prediction.ndim == 1 else prediction.shape[-1])
        if (bad := (y < 0) | (y >= count) | (y % 1 != 0)).any():
            raise ValueError(
                f"{place('y', bad)} is {y[bad][0]:g}, which is no class code. Name the labels, as in "
                "Meter(classes=(-1, 1)), or if it marks padding give that row a weight of 0."
            )


def arrays_of(value: Tree, name: str, counts: Any) -> Tree:
    return jax.tree.map(lambda leaf: _array(leaf, name, counts), value, is_leaf=is_array_like)


def row_weights(weight: Any) -> Any:
    """Unlike those of a whole sample, they may all be 0."""
    if weight is None or isinstance(weight, jax.Array):
        return None if weight is None else single_column(weight)
    array = single_column(host_array(weight, "weight"))
    return weights(array, "weight", len(array)) if array.any() else np.zeros(array.shape, float_type())


def coded(y: Any, target: Target, counts: Any) -> Tree:
    """Labels as their codes. In place of text, an array on the device holds the codes already."""
    if isinstance(y, jax.Array) and target.labels and np.asarray(target.labels).dtype.kind in "biuf":
        marks = single_column(y)[..., None] == np.asarray(target.labels)
        return jnp.where(marks.any(axis=-1), marks.argmax(axis=-1), -1)
    if target.labels is None or isinstance(y, jax.Array):
        is_on_host = is_array_like(y) and not isinstance(y, jax.Array)
        if is_on_host and any(isinstance(first, str) for first in np.ravel(unframed(y))[:1]):
            raise ValueError("y holds text, and one batch may lack a label. Name them all in Meter(classes=).")
        return arrays_of(y, "y", counts)
    labels = np.asarray(unframed(y), object).ravel()
    if counts is not None and len(counts) == len(labels):
        labels = np.where(counts, labels, np.array(target.labels[0], object))
    return targets(labels, target, Schema())[0]


def group_ids(groups: Ids) -> Any:
    """As 32-bit words that depend on the id alone, so that a group may span batches."""
    if groups is None:
        return None
    if isinstance(groups, jax.Array):
        ids: Any = single_column(groups)
    else:
        identifiers(groups, "groups")  # It refuses ids that are missing, or that a type has merged.
        ids = single_column(host_array(groups, "groups", exact=True))
        if is_text(ids):
            return np.array([zlib.crc32(str(normal_form(each, False)).encode()) for each in ids], np.uint32)
        if ids.dtype.kind == "f":
            ids = np.where(ids % 1 == 0, ids.astype(np.int64), ids.astype(float).view(np.int64))
        ids = ids.astype(np.int64)
    if jnp.issubdtype(ids.dtype, jnp.floating):
        raise ValueError(f"groups on the device must be integers, but their type is {ids.dtype}.")
    ids = ids.astype(np.int32) if ids.dtype.itemsize < 4 else ids
    return ids.astype(np.uint32) + (ids >> 16 >> 16).astype(np.uint32) * _STREAM[0]


def check_rows(prediction: Tree, **others: Tree) -> None:
    rows = {name: {np.shape(leaf)[:1] for leaf in jax.tree.leaves(tree)} for name, tree in others.items()}
    if not all(np.ndim(leaf) for leaf in jax.tree.leaves(prediction)):
        raise ValueError("prediction must have one entry for each row. For a single row, add an axis of length 1.")
    n = row_count(prediction)
    for name, tree in others.items():
        is_flat = name == "y" or tree is None or tree.ndim == 1
        if rows[name] - {(n,)} or not is_flat:
            raise ValueError(
                f"prediction has {n} rows, but {name} has shape {jax.tree.map(np.shape, tree)}. "
                "To weigh or group single tokens, make each a row."
            )


def parts_of(ids: jax.Array) -> jax.Array:
    """The first ids have a part each, so that a few rows or groups never share one. The others are hashed."""
    return jnp.where(ids < FEWEST_PARTS, ids, bits(jnp.asarray(_STREAM), ids) % MOST_PARTS).astype(jnp.int32)


class ClassBatch(NamedTuple):
    prediction: Any
    complement: jax.Array | None
    counts: jax.Array  # The rows of positive weight.
    follows_logits: jax.Array  # An earlier batch was plainly so, which settles what a short one holds.


def _check_width(width: int, classes: int | None, measures: tuple[Measure, ...]) -> None:
    """A loss for each row takes any number of classes, unless the meter was told one."""
    if width != (classes or 2) and (classes or any(isinstance(measure, Score) for measure in measures)):
        raise ValueError(f"prediction is for {width} classes, but this Meter for {classes or 2}. Set its classes=.")


def _of_codes(codes: jax.Array, classes: int | None, measures: tuple[Measure, ...]) -> jax.Array:
    if needy := [measure._traits.name for measure in measures if not measure._traits.picks_highest]:
        raise ValueError(f'{needy[0]} takes no predicted labels. If these integers are scores, pass kind="values".')
    if classes is None and all(measure._traits.binary for measure in measures):
        return codes.astype(jnp.int32)
    marks = codes[:, None] == jnp.arange(classes or 2)
    return jnp.where(marks.any(axis=1, keepdims=True), marks, jnp.nan)


def as_class_scores(
    batch: ClassBatch, classes: int | None, kind: Kind | None, measures: tuple[Measure, ...]
) -> tuple[jax.Array, jax.Array]:
    """Logits for the `measures`, and the rows that were read as probabilities, were plainly logits, and were in doubt.

    Those in doubt are read as logits, which is right if any other batch is plainly so.
    """
    prediction, complement, counts, follows_logits = batch
    no_votes = jnp.zeros(3)
    only_ranks = all(measure._traits.normalises for measure in measures)
    if not isinstance(prediction, jax.Array):
        raise ValueError(f"{measures[0]._traits.name} takes the scores of the classes as one array, not as a tree.")
    is_column = prediction.ndim == 1
    is_whole = not jnp.issubdtype(prediction.dtype, jnp.floating)
    if is_column and is_whole and kind is None and not only_ranks:
        return _of_codes(prediction, classes, measures), no_votes
    _check_width(2 if is_column else prediction.shape[-1], classes, measures)
    values = finite_logits(prediction.astype(float_type()))
    if not is_column and all(measure._traits.picks_highest for measure in measures):
        return values, no_votes
    kind = "values" if is_column and is_whole and kind is None else kind
    probabilities, logits = verdict_on(jax.lax.stop_gradient(values), counts, kind)
    probabilities &= ~follows_logits
    scores = logits_by(Verdict(probabilities, kind != "probabilities"), values, only_ranks)
    if complement is not None:
        exact = logits_by(Verdict(True, False), jnp.stack([complement, values], axis=1), only_ranks)
        scores = jnp.where(probabilities, exact, scores)
    if kind is not None:
        return scores, no_votes
    logits = (logits | (only_ranks and is_column)) & ~probabilities  # Any one column has an order.
    return scores, jnp.stack([probabilities, logits, ~(probabilities | logits)]) * counts.sum(dtype=float)
