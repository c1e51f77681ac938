"""Powers and products of features."""

import math
from collections import Counter
from itertools import combinations_with_replacement

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._options import whole_number
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners.steps._step import Chosen, Step, StepModel, checked_columns

_MOST_TERMS = 10_000


@pytree
class Polynomial(Step):
    degree: int = static()

    _name = "polynomial"

    def _terms(self, count: int) -> list[list[tuple[int, ...]]]:
        """For each degree from 2, the columns that each term multiplies."""
        return [list(combinations_with_replacement(range(count), power)) for power in range(2, self.degree + 1)]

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
        products = [product(term) for terms in self._terms(len(chosen)) for term in terms]
        return [(*own, *products)] + [()] * (len(chosen) - 1)

    def _train(self, state: jax.Array | None, key: jax.Array, sample: Sample) -> Fit:
        model = StepModel(self._arrange(sample.described))
        return Fit(model, self._predict(model, sample.x) if state is None else state, {})

    def _predict(self, model: StepModel, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        chosen = model._arrangement.picked(matrix)
        products = [
            math.prod(chosen[:, f] for f in np.array(terms).T) for terms in self._terms(chosen.shape[1]) if terms
        ]
        return model._arrangement.arranged(matrix, jnp.column_stack([chosen, *products]))


def polynomial(degree: int = 2, *, columns: Chosen = None) -> BaseLearner:
    """All products of up to `degree` columns, in scikit-learn's order, without the constant.

    Args:
        degree: the most factors in a product.
        columns: names or positions; by default all numbers. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on.

    >>> polynomial().fit(0, {"a": [1, 2, 3], "b": [4, 5, 7]}, [0, 0, 0]).names
    ('a', 'b', 'a^2', 'a*b', 'b^2')
    """
    return Polynomial(whole_number(degree, "degree"), columns=checked_columns(columns))
