"""Products of some columns with others."""

import math
from collections.abc import Hashable

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._columns import Column, Columns, places_of, require_numbers
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Arrangement, Chosen, Step, StepModel, checked_columns

_MOST_PRODUCTS = 10_000


@pytree
class Products(StepModel):
    _pairs: tuple[tuple[int, int], ...] = static(repr=False)  # Places among the given columns.


@pytree
class Interactions(Step):
    a: tuple[Hashable, ...] = static()
    b: tuple[Hashable, ...] = static()

    _name = "interactions"
    _tags = STEP_TAGS._replace(runs_in_numpy=True)

    def _pairs(self, columns: Columns) -> tuple[tuple[int, int], ...]:
        """Each pair once. A column has none with itself, nor a dummy with another of its own column."""
        sides = [places_of(side, columns, self._name) for side in (self.a, self.b)]
        if spared := set(places_of(self.spared, columns, "The learner")) & {*sides[0], *sides[1]}:
            raise ValueError(f"The column {columns[spared.pop()].name!r} is no feature, so it has no interactions.")
        if categories := [columns[place].name for side in sides for place in side if columns[place].is_category]:
            raise ValueError(f"{categories[0]!r} holds categories. Put learners.one_hot() before interactions.")
        require_numbers([columns[place] for side in sides for place in side], self._name)
        if (count := math.prod(map(len, sides))) > _MOST_PRODUCTS:
            raise ValueError(f"interactions would make {count:,} features, and its limit is {_MOST_PRODUCTS:,}.")
        owners = [column.parent or place for place, column in enumerate(columns)]
        pairs: dict[frozenset[int], tuple[int, int]] = {}
        for pair in ((i, j) for i in sides[0] for j in sides[1] if owners[i] != owners[j]):
            pairs.setdefault(frozenset(pair), pair)
        if not pairs:
            raise ValueError("interactions needs two different columns. For a power of one, use polynomial.")
        return tuple(pairs.values())

    def _arrange(self, columns: Columns) -> Arrangement:
        """The products follow the last column."""

        def product(i: int, j: int) -> Column:
            is_binary = columns[i].parent is not None and columns[j].parent is not None
            return Column(f"{columns[i].label}*{columns[j].label}", "binary" if is_binary else "number")

        products = [product(*pair) for pair in self._pairs(columns)]
        return Arrangement.of(columns, [len(columns) - 1], [(columns[-1], *products)])

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        model = Products(self._arrange(sample.described), self._pairs(sample.described))
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: Products, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        first, second = np.transpose(model._pairs)
        return xp.hstack([matrix, matrix[:, first] * matrix[:, second]])


def interactions(a: Chosen, b: Chosen) -> BaseLearner:
    """Add the product of each column in `a` with each in `b`.

    Args:
        a: names or positions of columns. After `one_hot`, a categorical column's name stands for all its dummies.
        b: the same.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on.

    >>> from jaxrisk.learners import one_hot, pipeline
    >>> x = {"age": [30, 40, 50], "sex": ["f", "m", "f"]}
    >>> pipeline(one_hot(drop_first=True), interactions("age", "sex")).fit(0, x)[-1].names
    ('age', 'sex=m', 'age*sex=m')
    """
    first, second = map(checked_columns, (a, b))
    if not first or not second:
        raise ValueError('interactions needs columns on both sides, as in interactions("age", ["sex", "stage"]).')
    return Interactions(first, second)
