"""Neighbours after each replicate has scaled the features in its own way.

Each row has one shortlist for all replicates: its nearest rows under fixed scales. A replicate shrinks no distance
by more than it shrinks some feature, so it can prove that no other row is nearer. A row without that proof is
searched for anew.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import any_in_batch
from jaxrisk._numerics.conditioning import anchor, least_square
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.places import place_in, with_places
from jaxrisk._pytree import pytree
from jaxrisk.learners._lineage import Scaling
from jaxrisk.learners.kernel._kernels import in_blocks
from jaxrisk.learners.kernel._search import nearest

_TABLE_SIZE = 2**26  # The most differences between features that are stored.
_STEADY = 0.3  # A feature whose variance has a larger relative error, as a rare one's does, is left out of the proof.
_BLOCK = 64
_SEARCHES = 8  # Rows that are searched for at once.
_TIED = 1e-6  # Squared distances that differ by less than this share are equal but for rounding.


def _length(k: int) -> int:
    return 8 * k + 24


class _Lists(NamedTuple):
    places: jax.Array  # (length, rows), each list in the order of the data.
    squares: jax.Array  # (features, length * rows): their squared differences from the list's own row.
    beyond: jax.Array  # A squared distance within which a list is complete.

    def nearest(self, stretch: jax.Array, shrinkage: jax.Array, offset: jax.Array, k: int) -> tuple[jax.Array, ...]:
        """The `k` nearest on each list, and whether they are the nearest of all. An `offset` removes test rows."""
        length = len(self.places)
        distance = dot(stretch, self.squares).reshape(self.places.shape)
        keys = with_places(distance + offset[self.places], axis=0)

        def following(last: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            least = jnp.min(jnp.where(keys > last, keys, jnp.inf), axis=0)
            return least, least

        found = lax.scan(following, jnp.zeros_like(keys[0]), length=k + 1)[1]
        slots = place_in(found, length)
        distance = jnp.take_along_axis(distance, slots, 0, mode="clip")
        gaps = jnp.abs(distance[1:] - distance[:-1])
        blur = 4 * length * jnp.finfo(keys.dtype).eps
        ordered = jnp.all((gaps >= blur * distance[1:]) | (gaps <= _TIED * distance[1:]), axis=0)
        proven = ordered & (found[k - 1] < shrinkage * self.beyond)
        return jnp.take_along_axis(self.places, slots[:k], 0, mode="clip"), proven


@pytree
class Shortlist:
    rows: jax.Array  # The source less its anchor.
    lists: _Lists  # Stacked, for blocks of rows that stay in the cache.
    metric: jax.Array  # What each squared difference counts for in `beyond`.
    least_square: jax.Array

    @staticmethod
    def of(scaling: Scaling, weight: jax.Array, k: int) -> "Shortlist | None":
        (source, shift, scale), weight = lax.stop_gradient((scaling, weight))
        n = len(source)
        length = _length(k)
        if length > n // 2 or length * source.size > _TABLE_SIZE:
            return None
        x = (source - shift) / scale
        mass = weight / weight.sum()
        error = jnp.sqrt(jnp.maximum(dot(mass, x**4) - 1, 0) * dot(mass, mass))
        metric = jnp.where((error < _STEADY) & x.any(axis=0), 1 / (1 + 1.5 * error), 0)
        x *= jnp.sqrt(metric)
        distance, places = in_blocks(lambda queries: nearest(queries, x, jnp.ones(n, bool), length), x, x)
        # Less what the rounding of `x` may have added.
        reach = jnp.sqrt(distance[:, -1]) - 8 * jnp.finfo(x.dtype).eps * jnp.linalg.norm(x, axis=1)
        beyond = 0.999 * jnp.maximum(reach, 0) ** 2
        rows = source - anchor(source, weight)
        places = lax.sort(places, is_stable=False)
        size = _BLOCK if on_cpu() else n

        def lists(some: jax.Array) -> _Lists:
            squares = ((source[places[some].T] - source[some]) ** 2).reshape(length * size, -1).T
            return _Lists(places[some].T, squares, beyond[some])

        blocks = jnp.minimum(jnp.arange(n + -n % size), n - 1).reshape(-1, size)
        return Shortlist(rows, lax.map(lists, blocks), metric / scale**2, least_square(rows))

    def serves(self, scale: jax.Array) -> jax.Array:
        return jnp.all(scale**2 >= self.least_square)

    def nearest(self, scale: jax.Array, trains: jax.Array, k: int) -> jax.Array:
        """Each row's `k` nearest among those that train, of shape `(k, n)`, if the features are divided by `scale`."""
        stretch = lax.stop_gradient(scale) ** -2
        shrinkage = jnp.minimum(jnp.min(ratio(stretch, self.metric, np.inf)), 1e6)
        offset = jnp.where(trains, jnp.finfo(scale.dtype).tiny, jnp.finfo(scale.dtype).max / 2)
        found = lax.map(lambda lists: lists.nearest(stretch, shrinkage, offset, k), self.lists)
        places, proven = (
            jnp.moveaxis(part, 0, -2).reshape(*part.shape[1:-1], -1)[..., : len(trains)] for part in found
        )

        def searched(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            places, left = state
            some = lax.top_k(left, _SEARCHES if on_cpu() else len(left) // 8)[1]
            found = nearest(self.rows[some], self.rows, trains, k, stretch)[1]
            return places.at[:, some].set(found.T), left.at[some].set(0)

        left = (self.serves(scale) & ~proven).astype(scale.dtype)
        return lax.while_loop(lambda state: any_in_batch(state[1].max() > 0), searched, (places, left))[0]
