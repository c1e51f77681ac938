"""What steps have in common: they choose some columns, make others in their place, and pass the rest on."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, is_traced, pytree, replace, static
from jaxrisk.data._arrays import columns as as_matrix
from jaxrisk.data._columns import Column, Columns, places_of
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._lineage import FeatureMap
from jaxrisk.learners._printing import Term
from jaxrisk.learners._protocol import Effect, Fit, Fitter, Shared, Tags
from jaxrisk.learners._sample import Sample

Chosen = Hashable | Iterable[Hashable] | None  # Names or positions of columns.
STEP_TAGS = Tags(shares_without_y=True, is_always_exact=True, learns_from_y=False)


def checked_columns(columns: Any) -> tuple[Hashable, ...] | None:
    if columns is None:
        return None
    several = isinstance(columns, Iterable) and not isinstance(columns, str | bytes) and not is_traced(columns)
    given = [entry.item() if hasattr(entry, "item") else entry for entry in (columns if several else [columns])]
    if any(isinstance(entry, bool | float | slice) or not isinstance(entry, Hashable) for entry in given):
        raise ValueError(f"columns must list names or positions of columns, but it is {columns!r}.")
    return tuple(given)


def _named_apart(made: Sequence[Columns], given: Columns, chosen: Sequence[int]) -> Iterator[Column]:
    """Each has the name of a column that it replaces, or a new one: the product "a*b" may meet a column "a*b"."""
    taken = {column.name for column in given}
    merged = [given[place].name for place, group in zip(chosen, made, strict=True) if not group]
    for place, group in zip(chosen, made, strict=True):
        replaced = Counter([given[place].name, *merged] if group else [])
        for column in group:
            name = column.name
            copies = itertools.count(2)
            replaced[name] -= 1
            while name in taken and replaced[column.name] < 0:
                name = f"{column.name} ({next(copies)})"
            taken.add(name)
            yield column._replace(name=name)


class Arrangement(NamedTuple):
    """Which columns a step takes, and where those that it makes go. Arrays have their columns along the last axis."""

    given: Columns
    chosen: tuple[int, ...]
    order: tuple[int, ...]  # Of the result's columns, among the given ones followed by those made.
    columns: Columns  # Of the result.

    @staticmethod
    def of(given: Columns, chosen: Sequence[int], made: Sequence[Columns]) -> "Arrangement":
        """Each chosen column gives its place to its entry of `made`."""
        ends = len(given) + np.cumsum([0, *map(len, made)])
        new = {place: range(start, end) for place, start, end in zip(chosen, ends, ends[1:], strict=False)}
        order = tuple(source for place in range(len(given)) for source in new.get(place, [place]))
        taken = [given[place] for place in chosen]
        lasting: Any = {column.name: {"position": column.position, "parent": column.parent} for column in taken}
        fresh = _named_apart(made, given, chosen)
        every = given + tuple(column._replace(**lasting.get(column.name, {"position": None})) for column in fresh)
        return Arrangement(given, tuple(chosen), order, tuple(every[source] for source in order))

    @property
    def taken(self) -> Columns:
        return tuple(self.given[place] for place in self.chosen)

    def matrix(self, x: Tree) -> jax.Array:
        matrix = as_matrix(x)
        if matrix.shape[1] != len(self.given):
            raise ValueError(f"x has {matrix.shape[1]} columns, but the model was fitted on {len(self.given)}.")
        return matrix

    def picked(self, values: jax.Array) -> jax.Array:
        return values if len(self.chosen) == len(self.given) else values[..., np.array(self.chosen, int)]

    def arranged(self, values: jax.Array, made: jax.Array) -> jax.Array:
        if len(self.chosen) == len(self.given):
            return made
        return xp.concatenate([values, made], axis=-1)[..., np.array(self.order, int)]

    def mixed(
        self, feature_map: FeatureMap, matrix: jax.Array, offset: jax.Array, blocks: Iterable[range | None]
    ) -> FeatureMap:
        """`feature_map` with the made columns, which these parts describe, in place of the chosen ones."""
        every = (*feature_map.blocks, *blocks)
        intact = ~self.picked(feature_map.redundant).any(axis=1, keepdims=True)
        return replace(
            feature_map,
            matrix=self.arranged(feature_map.matrix, matrix),
            offset=self.arranged(feature_map.offset, offset),
            redundant=self.arranged(feature_map.redundant * intact, xp.zeros((len(intact), len(offset)), offset.dtype)),
            blocks=tuple(every[source] for source in self.order),
        )


@pytree
class StepModel:
    """The model of a step."""

    _arrangement: Arrangement = static(repr=False)

    @property
    def names(self) -> tuple[Hashable, ...]:
        """Of the columns that the step passes on."""
        return tuple(column.name for column in self._arrangement.columns)

    def _terms(self, given: list[Term]) -> list[Term]:
        arrangement = self._arrangement
        of_scaled = any(given[place].is_scaled for place in arrangement.chosen)
        return [
            given[source] if source < len(given) else Term(column.name, of_scaled=of_scaled)
            for source, column in zip(arrangement.order, arrangement.columns, strict=True)
        ]


@pytree
class Step(BaseLearner):
    """By default it is fixed: its shared work is its result."""

    columns: tuple[Hashable, ...] | None = static(default=None, kw_only=True)
    spared: tuple[Hashable, ...] = static(default=(), kw_only=True, repr=False)  # What a later learner needs unchanged.

    _name = "the step"
    _tags = STEP_TAGS

    @property
    def _target(self) -> Target:
        return Target(picks_columns=True, reads_columns=True)

    def _bind(self, later: Sequence[Fitter]) -> BaseLearner:
        return replace(self, spared=later[-1]._spared)

    def _applies_to(self, column: Column) -> bool:
        """Whether it takes this column if the user names none."""
        return not column.is_category

    def _made(self, chosen: Columns) -> list[Columns]:
        """The columns that take the place of each of these. It refuses those that it cannot take."""
        raise NotImplementedError

    def _arrange(self, columns: Columns) -> Arrangement:
        if self.columns is None:
            chosen = [place for place, column in enumerate(columns) if self._applies_to(column)]
        else:
            chosen = places_of(self.columns, columns, self._name)
        spared = places_of(self.spared, columns, "The learner")
        chosen = [place for place in chosen if place not in spared]
        return Arrangement.of(columns, chosen, self._made(tuple(columns[place] for place in chosen)) if chosen else [])

    def _passes_on(self, columns: Columns) -> Columns:
        return self._arrange(columns).columns

    def _effect(self, sample: Sample) -> Effect:
        return "fixed" if sample.lineage is None else "general"

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        fit = self._fit(key, sample)
        return Shared(fit, fit)

    def _fit_replicate(self, state: Any, key: jax.Array, sample: Sample) -> Fit:
        return state


def can_map(sample: Sample) -> bool:
    return sample.feature_map is not None or FeatureMap.suits(sample.described, len(sample.weight))


def first_map(sample: Sample) -> FeatureMap | None:
    """For the state of a linear step, if it is the first that does more than shift and scale."""
    return (
        None
        if sample.feature_map or not can_map(sample)
        else FeatureMap.of(sample.source, sample.described, sample.weight)
    )


def map_of(first: FeatureMap | None, sample: Sample) -> FeatureMap | None:
    """That of the features which such a step gets."""
    return sample.feature_map or (first and first.after(sample.scaling))
