"""Whether float32 keeps enough of a regression's data, judged against what the features leave unexplained.

Arrival times over a year lose nothing of their spread when rounded to two minutes. Predicted from the departures to
within thirty seconds, their error is then mostly rounding.
"""

from typing import Any

import numpy as np

from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._arrays import float_type, host_array
from jaxrisk.data._frames import Table, unframed
from jaxrisk.data._tables import as_table

_GLANCE = 64  # So many rows show an offset,
_ROWS = 1000  # and so many the size of the residuals.
_COLUMNS = 30
_FAR = 30  # Values this many standard deviations from 0 would gain over a digit by losing their offset.
_SHARE = 0.01  # Of the residuals' variance: what rounding may add to it.


def _some(array: Any, most: int = _ROWS) -> np.ndarray:
    """Evenly spaced rows, as a matrix of float64."""
    rows = np.asarray(array)[:: len(array) // most + 1]
    return rows.reshape(len(rows), -1).astype(float)


def _offsets(matrix: np.ndarray) -> np.ndarray:
    """For each column, its distance from 0 in standard deviations. 0 for a constant."""
    present = np.ma.masked_invalid(matrix) if np.isnan(matrix).any() else matrix
    deviation = np.ma.filled(present.std(axis=0), 0)
    return np.abs(np.ma.filled(present.mean(axis=0), 0)) / np.where(deviation > 0, deviation, np.inf)


def _numbers_of(x: Tree, rows: int) -> np.ndarray | None:
    """The numeric columns of the user's `x` with the largest offsets, before any rounding."""
    if (table := as_table(x, rows)) is None:
        return None
    parts = (
        [np.asarray(unframed(part)) for _, part in table.items()] if isinstance(table, Table) else [np.asarray(table)]
    )
    if not (parts := [_some(part) for part in parts if part.dtype.kind in "biuf"]):
        return None
    matrix = np.concatenate(parts, axis=1)
    return matrix[:, np.argsort(-_offsets(matrix))[:_COLUMNS]]


def _may_be_rounded(features: Tree) -> bool:
    """Whether some column of what float32 made of `x` has a large offset. Small whole numbers lose nothing."""
    if not isinstance(features, np.ndarray):
        return isinstance(features, dict) and any(map(_may_be_rounded, features.values()))
    matrix = _some(features, _GLANCE)
    far = matrix[:, _offsets(matrix) > _FAR]
    return bool(np.any((far != np.round(far)) | (np.abs(far) > 2**24)))


def check_residuals(x: Tree, y: Any, features: Tree, targets: Tree) -> None:
    """Refuse data whose rounding would show in the residuals of least squares. The last two are the first as read."""
    if float_type() == np.float64 or not isinstance(targets, np.ndarray) or is_traced(features):
        return
    if not (np.any(_offsets(_some(targets, _GLANCE)) > _FAR) or _may_be_rounded(features)):
        return
    if (design := _numbers_of(x, len(targets))) is None:
        return
    values = _some(host_array(y, "y"))
    complete = np.isfinite(design).all(axis=1)
    design = design[complete]
    values = values[complete]
    degrees_of_freedom = len(design) - design.shape[1] - 1
    if degrees_of_freedom < _COLUMNS / 3:
        return
    scale = np.where(design.std(axis=0) > 0, design.std(axis=0), np.inf)
    standard = (design - design.mean(axis=0)) / scale
    coef = np.linalg.lstsq(standard, values - values.mean(axis=0), rcond=1e-6)[0]
    residual = np.sum((values - values.mean(axis=0) - standard @ coef) ** 2, axis=0) / degrees_of_freedom
    # A prediction is rounded even if its target is not.
    rounding = np.mean(np.spacing(values.astype(np.float32)).astype(float) ** 2, axis=0) / 12
    rounding += np.var(values.astype(np.float32) - values - (design.astype(np.float32) - design) / scale @ coef, axis=0)
    is_exact = residual < 1e-6 * rounding  # There is no noise to measure.
    for column in np.flatnonzero((rounding > _SHARE * residual) & ~is_exact):
        raise ValueError(
            f"float32 would ruin the residuals: x predicts y to within about {residual[column] ** 0.5:.3g}, and "
            f"rounding their large values adds errors of {rounding[column] ** 0.5:.3g}. Subtract an offset from y and "
            "from such columns of x, or turn on x64."
        )
