"""What a meter keeps for one measure: sums for each of a fixed number of parts, among which rows or groups are dealt.

The parts are independent, so their spread gives the standard error, and two ledgers merge by addition.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrisk._numerics.masked import deviation, ratio
from jaxrisk._pytree import Tree, replace
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling import _shapes
from jaxrisk.resampling._intervals import Shape
from jaxrisk.streams._sums import Sums

MOST_PARTS = 1024  # Every ledger's number of parts divides this.
FEWEST_PARTS = 32


class Census(NamedTuple):
    """Of the rows of positive weight that a meter has seen."""

    rows: jax.Array
    weight: jax.Array
    units: jax.Array  # The effective number of independent rows or groups.
    are_alike: jax.Array  # There are no groups, and all weights are equal.


class Ledger:
    sums: Sums

    def terms(self, measure: Measure, prediction: Tree, y: Tree, weight: jax.Array) -> Tree:
        """What `added` needs of a batch, rows first. A row of weight 0 adds nothing, even if it is NaN."""
        raise NotImplementedError

    def added(self, terms: Tree, weight: jax.Array, part: jax.Array) -> Self:
        """`part` is below `MOST_PARTS`."""
        return replace(self, sums=self.sums.added(part % len(self.sums.high), terms))

    @property
    def parts(self) -> int:
        return len(self.sums.high)

    def rotated(self, shift: jax.Array) -> Self:
        """With each part's sums so many parts further on."""
        return replace(self, sums=self.sums.rotated(shift % self.parts * (len(self.sums.high) // self.parts)))

    def merged(self, other: Self) -> Self:
        return jax.tree.map(Sums.merged, self, other, is_leaf=lambda node: isinstance(node, Sums))

    def evaluation(self, measure: Measure, census: Census) -> Evaluation:
        raise NotImplementedError


def weighted(weight: jax.Array, *columns: jax.Array) -> jax.Array:
    """Each column times `weight`, side by side."""
    return jnp.stack([jnp.where(weight == 0, 0, column) * weight for column in columns], axis=1)


def jackknifed(
    measure: Measure,
    score: Callable[[jax.Array], jax.Array],
    sums: jax.Array,
    census: Census,
    classes: jax.Array | None = None,
) -> Evaluation:
    """Of a `score` of sums, by leaving out one part at a time. `classes` is the weight of each, if it weighs them."""
    # Those before a part and those after it. Subtracting from the total would leave a trace of a class that is gone.
    before, after = (jnp.cumsum(side, axis=0) for side in (sums, sums[::-1]))
    nothing = 0 * sums[:1]
    others = jnp.concatenate([nothing, before[:-1]]) + jnp.concatenate([nothing, after[:-1]])[::-1]
    value = score(sums.sum(axis=0))
    is_filled = jnp.any(sums.reshape(len(sums), -1) != 0, axis=1)
    parts = is_filled.sum(dtype=float)
    error = deviation(jax.vmap(score)(others) - value, is_filled) * (parts - 1) / jnp.sqrt(parts)
    if classes is None:
        least, most = jnp.array(measure._traits.range, float)
        shape, degrees_of_freedom = Shape(least, most, 0 * parts, jnp.inf + parts, 0 * parts), parts
    else:
        counts = ratio(classes, census.weight, 0) * census.units
        shape, degrees_of_freedom = _shapes.of_counts(measure, jnp.where(counts > 0, jnp.maximum(counts, 1), 0))
    return Evaluation(value, error, parts, jnp.minimum(parts - 1, degrees_of_freedom), None, shape)
