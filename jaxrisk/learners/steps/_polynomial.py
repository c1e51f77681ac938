"""Powers and products of features."""

import math
from collections import Counter
from itertools import combinations_with_replacement

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._options import whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Chosen, Step, StepModel, checked_columns

_MOST_TERMS = 10_000


def _products(chosen: Columns, degree: int, skips_powers: bool = True) -> list[list[tuple[int, ...]]]:
    """For each degree from 2, the columns that each term multiplies. A power of a dummy would be the dummy again."""
    dummies = {place for place, column in enumerate(chosen) if column.kind == "binary" and skips_powers}
    every = (combinations_with_replacement(range(len(chosen)), power) for power in range(2, degree + 1))
    kept = [[term for term in terms if not any(term.count(p) > 1 for p in dummies & {*term})] for terms in every]
    return [terms for terms in kept if terms]


@pytree
class Powers(StepModel):
    # For each chosen column, if their values were not known beforehand: whether it has more than two.
    _has_powers: jax.Array | None
    _degree: int = static(default=0, repr=False)

    @property
    def _products(self) -> list[tuple[int, ...]]:
        return [term for terms in _products(self._arrangement.taken, self._degree) for term in terms]


@pytree
class Polynomial(Step):
    degree: int = static()

    _name = "polynomial"
    _tags = STEP_TAGS._replace(runs_in_numpy=True)

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "polynomial")
        if (count := math.comb(len(chosen) + self.degree, self.degree) - 1) > _MOST_TERMS:
            raise ValueError(
                f"polynomial({self.degree}) would make {count:,} features of {len(chosen)} columns, and its limit is "
                f"{_MOST_TERMS:,}. Choose fewer with columns=, or use a polynomial kernel."
            )

        def product(term: tuple[int, ...]) -> Column:
            factors = [chosen[place].label + f"^{power}" * (power > 1) for place, power in Counter(term).items()]
            return Column("*".join(factors), "binary" if all(chosen[j].kind == "binary" for j in term) else "number")

        own = [Column(column.name, "binary" if column.kind == "binary" else "number") for column in chosen]
        products = [product(term) for terms in _products(chosen, self.degree) for term in terms]
        return [(*own, *products)] + [()] * (len(chosen) - 1)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        has_powers = None
        if any(column.missing is None for column in arrangement.taken):  # As under `jit`.
            x = arrangement.picked(sample.features)
            has_powers = xp.any((x != x.min(axis=0)) & (x != x.max(axis=0)), axis=0)
        model = Powers(arrangement, has_powers, self.degree)
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: StepModel, x: Tree) -> jax.Array:
        arrangement = model._arrangement
        matrix = arrangement.matrix(x)
        made = [chosen := arrangement.picked(matrix)]
        # A model that 0.2.0 stored has every power.
        for terms in _products(arrangement.taken, self.degree, isinstance(model, Powers)):
            factors = np.array(terms).T
            made.append(math.prod(chosen[:, factor] for factor in factors))  # type: ignore[arg-type]
            if isinstance(model, Powers) and model._has_powers is not None:
                made[-1] *= xp.all(model._has_powers[factors[1:]] | (factors[1:] != factors[:-1]), axis=0)
        return arrangement.arranged(matrix, xp.column_stack(made))


def polynomial(degree: int = 2, *, columns: Chosen = None) -> BaseLearner:
    """All products of up to `degree` columns, in scikit-learn's order, without the constant.

    A column of two values, such as a dummy, has no powers.

    Args:
        degree: the most factors in a product.
        columns: names or positions; by default all numbers. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on.

    >>> polynomial().fit(0, {"a": [1, 2, 3], "b": [4, 5, 7]}, [0, 0, 0]).names
    ('a', 'b', 'a^2', 'a*b', 'b^2')
    """
    return Polynomial(whole_number(degree, "degree"), columns=checked_columns(columns))
