"""Predictions as other programs give them: probabilities, their logarithms, and columns named by class."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrisk._diagnostics import listed
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._arrays import float_type, is_array_like, rows_of, single_column
from jaxrisk.data._frames import Table, unframed
from jaxrisk.data._labels import Target
from jaxrisk.data._schema import Labels
from jaxrisk.losses._measure import Measure

_FLOOR = np.finfo(float).eps  # Of probabilities, as in scikit-learn's log loss.


def _known(value: Any) -> np.ndarray | None:
    """An array or a frame, outside a trace."""
    if not is_array_like(value) or is_traced(value):
        return None
    floats = table.floats() if isinstance(table := Table.of(value), Table) else None
    return single_column(np.asarray(unframed(value)) if floats is None else floats)


def _labels(prediction: Tree, y: np.ndarray, classes: int) -> Labels | None:
    """Those of the columns, if `y` alone does not tell."""
    found, table = set(y.tolist()), Table.of(prediction)
    if isinstance(table, Table) and found <= set(table.names):
        return tuple(sorted(table.names))  # type: ignore[type-var]
    if len(found) < classes and not found <= set(range(classes)):
        raise ValueError(
            f"prediction has {classes} columns, but y holds only {listed(sorted(found))}, so it is unclear which is "
            "which. Name them, as in pandas.DataFrame(prediction, columns=model.classes_)."
        )
    return None


def target_of(prediction: Tree, y: Tree, measures: Sequence[Measure]) -> Target:
    """Labels are coded if there is a score for each class, or one number for a row and measures of classes."""
    shape = np.shape(prediction)[1:] if is_array_like(prediction) else None
    values, traits = None if np.ndim(y) > 1 else _known(y), [measure._traits for measure in measures]
    if shape is None or not is_array_like(y):
        return Target(own=True)
    if len(shape) == 1 and shape[0] > 1 and np.shape(y)[1:] in ((), (1,)):
        return Target(shape[0], None if values is None else _labels(prediction, values, shape[0]))
    if (
        shape in ((), (1,))
        and np.shape(y)[1:] == (2,)
        and any(t.name in ("concordance", "calibration_slope") for t in traits)
    ):
        return Target(outcome="survival")
    is_chance = values is not None and len(set(values.tolist())) <= 2 and _are_chances(_known(prediction))
    of_classes = all(t.weighs_classes for t in traits) or (is_chance and any(t.of_classes for t in traits))
    return Target(2) if shape in ((), (1,)) and of_classes else Target(own=True)


def _are_chances(values: np.ndarray | None) -> bool:
    if values is None or values.dtype.kind != "f" or not np.all((values >= 0) & (values <= 1)):
        return False
    return values.ndim == 1 or np.allclose(values.sum(axis=-1), 1, atol=1e-2)


def read(prediction: Tree, name: str, n: int, target: Target) -> tuple[Tree, Tree]:
    """As it is, and as the built-in measures of classes take it."""
    if target.labels and isinstance(table := Table.of(prediction), Table) and set(table.names) == set(target.labels):
        prediction = table.select(target.labels, name)
    values = _known(prediction) if target.classes else None
    if values is not None and values.dtype.kind == "f":
        prediction = np.where(np.isneginf(values), np.log(_FLOOR), values)
    given = jax.tree.map(single_column, rows_of(prediction, name, n, own=True))
    if values is None or not _are_chances(values):
        return given, given
    chances = np.c_[1 - values, values] if values.ndim == 1 else values
    return given, np.log(np.maximum(chances, _FLOOR, dtype=float)).astype(float_type())
