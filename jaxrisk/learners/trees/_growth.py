"""The search for one tree's splits, level by level (Chen and Guestrin 2016).

With `G` and `H` the sums of the rows' gradients and curvatures, a node takes the split that most increases

    G_left**2 / (H_left + alpha) + G_right**2 / (H_right + alpha)

Of two siblings, only the one with fewer rows gets a histogram. The other's sums are their parent's less those. So a
level costs a pass over at most half of the rows, and a search in each pair of siblings that is still growing.

Node `k` of level `l` has the number `2**l + k`. The root is the right child of a node 0, whose left child is itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import most_in_batch, unfused
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.ordered import fetched, running_sum
from jaxrisk._numerics.scatter import added_at
from jaxrisk._pytree import Count, Tree, pytree, static
from jaxrisk.learners.trees._bins import Bins, Splits

_CHUNK_ROWS = 32, 512  # On CPU, so many rows are added at once, at least and at most.


class _Pairs(NamedTuple):
    """What the search has found in each pair of siblings, the smaller first. A tree's pairs take slots in turn."""

    left: jax.Array  # (slots, 2, 2, splits): the gradients and curvatures on the left of each split.
    best: jax.Array  # (slots, 2): a place among the splits, or -1 if none gains.


class _Level(NamedTuple):
    node: jax.Array  # Of each row.
    # By the number of a node:
    splits: Splits
    totals: jax.Array  # (nodes, 2), and 0 unless its parent was split.
    home: jax.Array  # Twice its slot, plus 1 if it is the larger sibling.
    # By slot:
    histograms: jax.Array
    pairs: _Pairs
    used: jax.Array  # The slots so far, which are equally many in a whole batch.


def _in_chunks(step: Callable[[Tree, Count, int], Tree], state: Tree, count: jax.Array, most: int, size: int) -> Tree:
    """The last of `state = step(state, first, size)`, over `count` things of at `most` so many.

    An accelerator takes them all at once, since it would wait for the host at every turn.
    """
    if not on_cpu():
        return step(state, 0, most)
    turns = lax.div(count + (size - 1), np.int32(size))
    return lax.fori_loop(np.int32(0), turns, lambda turn, state: step(state, turn * size, size), state)


def _listed(flags: jax.Array, room: int) -> tuple[jax.Array, jax.Array]:
    """The places of those that are true, and then -1; and the most that any member of the batch has."""
    counts = (running_sum(flags.astype(float)) if len(flags) <= 2**24 else jnp.cumsum(flags)).astype(jnp.int32)
    places = jnp.arange(1, len(flags) + 1, dtype=jnp.int32)
    found = added_at(jnp.zeros(room + 1, jnp.int32), jnp.where(flags, counts - 1, room), places)
    return found[:room] - 1, most_in_batch(counts[-1])


def _with_rows(histograms: jax.Array, bins: Bins, terms: jax.Array, slot: jax.Array) -> jax.Array:
    """Add the rows that have a `slot`. As one complex number, a gradient and a curvature take one step."""
    n = len(slot)
    size = int(np.clip(n // 16, *_CHUNK_ROWS))
    rows, count = _listed(slot >= 0, n + -n % size)
    values = lax.complex(*terms)

    def add(histograms: jax.Array, first: Count, size: int) -> jax.Array:
        listed = lax.dynamic_slice_in_dim(rows, first, size, allow_negative_indices=False)
        own = jnp.maximum(listed, 0)
        start, value = unfused(lambda: (jnp.maximum(fetched(slot, own), 0), fetched(values, own) * (listed >= 0)), own)
        return added_at(histograms, fetched(bins.cells, own) + start[:, None] * bins.size, value[:, None])

    return _in_chunks(add, histograms, count, n, size)


def _best(bins: Bins, left: jax.Array, total: jax.Array, alpha: jax.Array, least: jax.Array) -> jax.Array:
    """A node's best split, if it gains more than rounding would. Of nearly equal ones, the preferred."""
    right = total[:, None] - left
    eps = jnp.finfo(left.dtype).eps
    worth = left[0] ** 2 / (left[1] + alpha) + right[0] ** 2 / (right[1] + alpha)
    worth = jnp.where(jnp.minimum(left[1], right[1]) >= least, worth, -1)
    most = worth.max()
    gains = most * (1 - 64 * eps) > ratio(total[0] ** 2, total[1] + alpha, 0) + eps**2
    place = jnp.min(jnp.where(worth >= most * (1 - 16 * eps), bins.preference, len(worth) - 1))
    return jnp.where(gains, place, -1).astype(jnp.int32)


def goes_left(columns: jax.Array, node: jax.Array, splits: Splits) -> jax.Array:
    """For each row, under the split of its node."""
    own = Splits(*(fetched(part, node) for part in splits))
    return own.sends_left(jnp.take_along_axis(columns, own.feature[None], 0, mode="promise_in_bounds")[0])


@pytree
class _Search:
    bins: Bins
    terms: jax.Array
    alpha: jax.Array
    least: jax.Array
    nodes: int = static()  # They are numbered below this, and their children below twice as many.

    def _growing(self, now: _Level, width: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The level's parents whose children may be split, then -1; their children, the smaller first; their count."""
        parents = jnp.arange(self.nodes // 2, dtype=jnp.int32)
        siblings = jnp.minimum(jnp.stack([parents + (width >> 1), parents + width], axis=1), self.nodes - 1)
        rows = added_at(jnp.zeros(self.nodes, jnp.int32), now.node, (self.terms[1] > 0).astype(jnp.int32))[siblings]
        siblings = jnp.where((rows[:, 1:] <= rows[:, :1]) | (width == 1), siblings[:, ::-1], siblings)
        grows = (parents >= width >> 1) & (parents < width) & (now.totals[siblings, 1].max(axis=1) >= 2 * self.least)
        parents, count = _listed(grows, max(self.nodes // 4, 1))
        return parents, jnp.where(parents[:, None] >= 0, siblings[parents], self.nodes), count

    def _searched(self, now: _Level, parents: jax.Array, siblings: jax.Array, count: jax.Array) -> _Pairs:
        totals = now.totals.at[siblings].get(mode="fill", fill_value=0)
        homes = now.home[parents]
        histograms = now.histograms.reshape(-1, self.bins.size)

        def search(pairs: _Pairs, first: Count, size: int) -> _Pairs:
            total, home = (lax.dynamic_slice_in_dim(each, first, size) for each in (totals, homes))
            own = lax.dynamic_slice_in_dim(histograms, now.used + first, size)
            smaller = self.bins.left_sums(jnp.stack([own.real, own.imag], axis=1), total[:, 0])
            # Were this read fused with the write below, XLA would copy the whole buffer.
            larger = unfused(lambda: fetched(pairs.left.reshape(-1, *smaller.shape[1:]), home) - smaller, home)
            best = jax.vmap(lambda left, total: _best(self.bins, left, total, self.alpha, self.least))
            found = jnp.stack([best(smaller, total[:, 0]), best(larger, total[:, 1])], axis=1)
            left = pairs.left
            for side, sums in ((1, larger), (0, smaller)):  # In this order, since the first has read the buffer.
                left = lax.dynamic_update_slice(left, sums[:, None], (now.used + first, *map(np.int32, (side, 0, 0))))
            return _Pairs(left, lax.dynamic_update_slice_in_dim(pairs.best, found, now.used + first, 0))

        return _in_chunks(search, now.pairs, count, len(parents), 1)

    def descend(self, level: jax.Array, now: _Level) -> _Level:
        width = 1 << level
        parents, siblings, count = self._growing(now, width)
        slots = now.used + jnp.arange(len(parents), dtype=jnp.int32)
        slot = jnp.full(self.nodes, -1, jnp.int32).at[siblings[:, 0]].set(slots, mode="drop")
        slot = jnp.where(self.terms[1] > 0, fetched(slot, now.node), -1)
        now = now._replace(histograms=_with_rows(now.histograms, self.bins, self.terms, slot))
        pairs = self._searched(now, parents, siblings, count)

        sides = np.arange(2, dtype=np.int32)
        best = pairs.best[slots]
        on_left = pairs.left[slots[:, None], sides, :, self.bins.positions[best]]
        split = jnp.where(best >= 0, siblings, self.nodes)
        splits = (
            old.at[split].set(new[best], mode="drop") for old, new in zip(now.splits, self.bins.splits, strict=True)
        )
        children = jnp.stack([split + width, split + 2 * width])
        now = now._replace(
            splits=Splits(*splits),
            totals=now.totals.at[children].set(jnp.stack([on_left, now.totals[siblings] - on_left]), mode="drop"),
            home=now.home.at[siblings].set(2 * slots[:, None] + sides, mode="drop"),
            pairs=pairs,
            used=now.used + count,
        )
        step = jnp.where(goes_left(self.bins.columns, now.node, now.splits), width, 2 * width)
        return now._replace(node=now.node + step)


def searched(bins: Bins, terms: jax.Array, alpha: jax.Array, least: jax.Array, depth: int) -> tuple[Splits, jax.Array]:
    """The splits, and each row's leaf. A node that is not split sends every row left.

    `terms` are the weighted gradients and curvatures, `(2, n)`, and `least` is the curvature that a leaf needs.
    """
    nodes = 2**depth
    slots = nodes // 2
    search = lax.stop_gradient(_Search(bins, terms, alpha, least, nodes))
    first = _Level(
        jnp.ones(terms.shape[1], jnp.int32),
        Splits(jnp.zeros(nodes, jnp.int32), jnp.full(nodes, jnp.inf, terms.dtype), jnp.ones(nodes, bool)),
        jnp.zeros((nodes, 2), terms.dtype).at[1].set(search.terms.sum(axis=1)),
        jnp.zeros(nodes, jnp.int32),
        jnp.zeros(slots * bins.size, jnp.result_type(terms, 1j)),
        _Pairs(jnp.zeros((slots, 2, 2, len(bins.preference)), terms.dtype), jnp.zeros((slots, 2), jnp.int32)),
        jnp.int32(0),
    )
    end = lax.fori_loop(np.int32(0), np.int32(depth), search.descend, first)
    return Splits(*(part[1:] for part in end.splits)), end.node - nodes
