"""The search for one tree's splits (Chen and Guestrin 2016).

With `G` and `H` the sums of the rows' gradients and curvatures, a node takes the split that most increases

    G_left**2 / (H_left + alpha) + G_right**2 / (H_right + alpha)

Node `k` of level `l` has the number `2**l + k`. Its left child's is `2**l` more, and its right child's twice that.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import flipped, ordered_bits
from jaxrisk.learners.trees._bins import Bins, Splits

_STRETCHES = 8


def _largest(values: jax.Array) -> jax.Array:
    """Of integers: on CPU, floats take five times as long. Merging stretches of them first halves the time."""
    size = -(-len(values) // _STRETCHES)
    starts = np.minimum(size * np.arange(_STRETCHES), len(values) - size)
    return reduce(lax.max, [values[start : start + size] for start in starts]).max()


class Search(NamedTuple):
    bins: Bins
    terms: jax.Array  # The rows' weighted gradients and curvatures, (2, n).
    alpha: jax.Array
    least: jax.Array  # The curvature that a leaf needs.

    def best(self, left: jax.Array, total: jax.Array) -> jax.Array:
        """The place of a node's best split, or -1 if none gains more than rounding would. Of equals, the preferred."""
        right = total[:, None] - left
        eps = jnp.finfo(left.dtype).eps
        worth = left[0] ** 2 / (left[1] + self.alpha) + right[0] ** 2 / (right[1] + self.alpha)
        worth = jnp.where(jnp.minimum(left[1], right[1]) >= self.least, worth, -1)
        most = lax.bitcast_convert_type(flipped(_largest(ordered_bits(worth))), worth.dtype)
        gains = most * (1 - 64 * eps) > ratio(total[0] ** 2, total[1] + self.alpha, 0) + eps**2
        place = -_largest(-jnp.where(worth >= most * (1 - 16 * eps), self.bins.preference, len(worth) - 1))
        return jnp.where(gains, place, -1)

    def splits(self, places: jax.Array) -> Splits:
        """Those that `best` has found. A node that is not split sends every row left."""
        own = self.bins.splits.of(jnp.maximum(places, 0))
        return Splits(
            jnp.where(places < 0, 0, own.feature),
            jnp.where(places < 0, jnp.inf, own.threshold),
            (places < 0) | own.missing_left,
        )


def width_at(number: jax.Array) -> jax.Array:
    """How many nodes the level of this one has."""
    return 1 << (31 - lax.clz(number.astype(jnp.int32)))


def goes_left(columns: jax.Array, node: jax.Array, splits: Splits) -> jax.Array:
    """For each row, under the split of its node."""
    own = splits.of(node)
    return own.sends_left(jnp.take_along_axis(columns, own.feature[None], 0, mode="promise_in_bounds")[0])


def by_levels(search: Search, depth: int) -> jax.Array:
    """`best` for each node, by its number. All nodes of a level are searched at once, which suits an accelerator."""
    bins = search.bins
    widest = 2 ** (depth - 1)
    terms = search.terms.T

    def descend(level: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        places, node = state
        width = 1 << level
        totals = jnp.zeros((widest, 2), terms.dtype).at[node].add(terms)
        histograms = jnp.zeros((widest, bins.size, 2), terms.dtype).at[node[:, None], bins.cells].add(terms[:, None])
        best = jax.vmap(search.best)(bins.left_sums(histograms.mT, totals), totals)
        node = jnp.where(goes_left(bins.columns, node, search.splits(best)), node, node + width)
        return lax.dynamic_update_slice_in_dim(places, best, width, 0), node  # The next level writes over the excess.

    first = jnp.zeros(2 * widest, jnp.int32), jnp.zeros(len(terms), jnp.int32)
    return lax.fori_loop(np.int32(0), np.int32(depth), descend, first)[0]
