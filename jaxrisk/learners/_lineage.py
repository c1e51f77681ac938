"""How linear steps made a replicate's features from columns that all replicates share."""

from typing import NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import anchor, nonzero, subtract
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import pytree, replace, static
from jaxrisk.data._columns import Column, Columns

_WIDEST = 256  # With more shared columns, their products cost more than a replicate's own.


class Scaling(NamedTuple):
    """The features equal `(source - shift) / scale`."""

    source: jax.Array  # The same in every replicate.
    shift: jax.Array
    scale: jax.Array

    def then(self, shift: jax.Array, scale: jax.Array) -> "Scaling":
        return Scaling(self.source, self.shift + shift * self.scale, self.scale * scale)

    def of_rows(self, order: jax.Array) -> "Scaling":
        return self._replace(source=self.source[order])

    def of_features(self, places: np.ndarray) -> "Scaling":
        return Scaling(*(part[..., places] for part in self))


def _width(column: Column) -> int:
    return (len(column.levels) if column.is_category else 1) + (column.missing is not False)


@pytree
class FeatureMap:
    """The features equal `source @ matrix + offset`, where they are not missing.

    Each column of the table has a block of the source: its values, or a mark for each of its levels, and then a mark
    for the rows that lack it. Filling those in, or any function of a category, only changes `matrix`.
    """

    source: jax.Array  # The same in every replicate. Values are centred, and none is larger than 1.
    origin: jax.Array  # What was subtracted from each of its columns, in their present units.
    matrix: jax.Array
    offset: jax.Array
    redundant: jax.Array  # Each row combines features into a constant on the training rows, as all dummies of a column.
    blocks: tuple[range | None, ...] = static()  # Of each feature; None once it draws on several.

    @staticmethod
    def suits(columns: Columns, rows: int) -> bool:
        return sum(map(_width, columns)) <= min(_WIDEST, rows)

    @staticmethod
    def of(x: jax.Array, columns: Columns, weight: jax.Array) -> "FeatureMap":
        """Whose features are `x` itself."""
        widths = np.array(list(map(_width, columns)))
        ends = np.cumsum(widths)
        owner = np.repeat(np.arange(len(columns)), widths)
        codes = np.concatenate([np.append(c.codes if c.is_category else 0, 0)[: _width(c)] for c in columns])
        is_category = np.array([c.is_category for c in columns])
        marks_missing = np.zeros(len(owner), bool)
        marks_missing[ends - 1] = [column.missing is not False for column in columns]
        is_value = ~marks_missing & ~is_category[owner]
        missing = xp.isnan(x)
        mean = xp.nan_to_num(weighted_mean(x.T, weight * ~missing.T))
        origin = anchor(xp.where(missing, mean, x), weight) * ~is_category
        values = subtract(xp.where(missing, origin, x), origin)
        unit = nonzero(xp.stop_gradient(xp.abs(values).max(axis=0)))
        marks = xp.where(marks_missing, missing[:, owner], x[:, owner] == codes.astype(x.dtype))
        source = xp.where(is_value, (values / unit)[:, owner], marks)
        matrix = xp.where(is_value, unit[owner], codes)[:, None] * (owner[:, None] == np.arange(len(columns)))
        blocks = tuple(map(range, (ends - widths).tolist(), ends.tolist()))
        return FeatureMap(source, (origin / unit)[owner] * is_value, matrix, origin, matrix[:0], blocks)

    def then(self, shift: jax.Array, scale: jax.Array) -> "FeatureMap":
        offset = (self.offset - shift) / scale
        return replace(self, matrix=self.matrix / scale, offset=offset, redundant=self.redundant * scale)

    def of_rows(self, order: jax.Array) -> "FeatureMap":
        return replace(self, source=self.source[order])

    def of_features(self, places: np.ndarray) -> "FeatureMap":
        parts = {name: getattr(self, name)[..., places] for name in ("matrix", "offset", "redundant")}
        return replace(self, **parts, blocks=tuple(self.blocks[place] for place in places))

    def after(self, scaling: Scaling | None) -> "FeatureMap":
        """From the features of a scaling's source to its own."""
        return self if scaling is None else self.then(scaling.shift, scaling.scale)


Lineage = Scaling | FeatureMap | None
