"""The same search node by node, which suits a CPU: it touches only the rows and the nodes that a tree really has.

A list of the training rows keeps those of each node together. Of two siblings, only the one with fewer rows gets a
histogram, and the other's sums are their parent's less those. So a level costs a pass over at most half of the rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.scalar_loops import entry, with_entry
from jaxrisk.learners.trees._bins import Splits
from jaxrisk.learners.trees._growth import Search, width_at

_CELLS_AT_ONCE = {4: 10, 8: 5}  # By the bytes of a float. With many more, XLA would no longer compile the loop whole.


class _Node(NamedTuple):
    number: jax.Array
    start: jax.Array  # Its rows lie from here to `stop` in `_State.rows`.
    stop: jax.Array
    is_smaller: jax.Array


class _State(NamedTuple):
    places: jax.Array  # What `Search.best` has found, by the number of a node.
    rows: jax.Array  # Two lists end to end, which the levels use in turn.
    # A stack of the nodes that are yet to be searched, with the smaller sibling above the larger:
    top: jax.Array
    nodes: jax.Array
    totals: jax.Array
    left: jax.Array  # The sums on the left of each split. A larger sibling starts with its parent's.


def _parted(
    rows: jax.Array, node: _Node, start: jax.Array, split: Splits, columns: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """With a copy of the node's rows from `start` on, those that go left first; and the place of the others."""

    def move(place: jax.Array, moved: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows, cut = moved
        row = entry(rows, place)
        is_left = split.sends_left(entry(columns, split.feature, row))
        return with_entry(rows, cut + ~is_left * (node.stop - 1 - place), row), cut + is_left

    return lax.fori_loop(node.start, node.stop, move, (rows, start))


def _histogram(cells: jax.Array, values: jax.Array, rows: jax.Array, node: _Node, size: int) -> jax.Array:
    """As one complex number of `values`, a gradient and a curvature take one step."""
    _, turns, at_once = cells.shape

    def add_row(place: jax.Array, histogram: jax.Array) -> jax.Array:
        row = entry(rows, place)
        value = entry(values, row)

        def add_cells(turn: jax.Array, histogram: jax.Array) -> jax.Array:
            for column in range(at_once):
                cell = entry(cells, row, turn, column)
                histogram = with_entry(histogram, cell, entry(histogram, cell) + value)
            return histogram

        return lax.fori_loop(np.uint32(0), np.uint32(turns), add_cells, histogram)

    histogram = lax.fori_loop(node.start, node.stop, add_row, jnp.zeros(size, values.dtype))
    return jnp.stack([histogram.real, histogram.imag])


def _with_children(state: _State, search: Search, node: _Node, place: jax.Array, totals: jax.Array) -> _State:
    """They take their parent's place on the stack."""
    bins = search.bins
    n = len(bins.cells)
    start = (node.start + n) % (2 * n)
    stop = start + node.stop - node.start
    rows, cut = _parted(state.rows, node, start, bins.splits.of(place), bins.columns)
    width = width_at(node.number)
    swaps = cut - start < stop - cut
    left = _Node(node.number + width, start, cut, swaps)
    right = _Node(node.number + 2 * width, cut, stop, ~swaps)

    def pushed(stack: jax.Array, pair: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(stack, jnp.where(swaps, pair[::-1], pair), state.top, 0)

    nodes = pushed(state.nodes, jnp.array([left, right]))
    return state._replace(rows=rows, top=state.top + 1, nodes=nodes, totals=pushed(state.totals, totals))


def by_nodes(search: Search, depth: int) -> jax.Array:
    """`Search.best` for each node, by its number."""
    bins = search.bins
    n, columns = bins.cells.shape
    turns = -(-columns // _CELLS_AT_ONCE[search.terms.itemsize])
    cells = jnp.pad(bins.cells, ((0, 0), (0, -columns % turns)), constant_values=bins.size - 1).reshape(n, turns, -1)
    values = lax.complex(*search.terms)

    def visit(state: _State) -> _State:
        top = state.top
        node = _Node(*entry(state.nodes, top))
        total = entry(state.totals, top)

        def with_own_sums(left: jax.Array) -> jax.Array:
            own = bins.left_sums(_histogram(cells, values, state.rows, node, bins.size), total)
            return with_entry(with_entry(left, top - 1, entry(left, top - 1) - own), top, own)

        def searched() -> tuple[jax.Array, jax.Array]:
            own = entry(left, top)
            place = search.best(own, total)
            on_left = own[:, bins.positions[place]]
            return place, jnp.stack([on_left, total - on_left])

        left = lax.cond(node.is_smaller > 0, with_own_sums, lambda left: left, state.left)
        no_split = np.int32(-1), np.zeros((2, 2), total.dtype)
        place, totals = lax.cond(total[1] >= 2 * search.least, searched, lambda: no_split)
        return lax.cond(
            (place >= 0) & (node.number < 2 ** (depth - 1)) & (totals[:, 1].max() >= 2 * search.least),
            lambda state: _with_children(state, search, node, place, totals),
            lambda state: state._replace(top=top - 1),
            state._replace(places=with_entry(state.places, node.number, place), left=left),
        )

    height = depth + 1  # The root lies at 1, above a sibling that is never searched.
    first = _State(
        places=jnp.full(2**depth, -1, jnp.int32),
        rows=bins.rows,
        top=jnp.int32(1),
        nodes=jnp.tile(jnp.array([1, 0, bins.count, 1], jnp.int32), (height, 1)),
        totals=jnp.tile(search.terms.sum(axis=1), (height, 1)),
        left=jnp.zeros((height, 2, len(bins.preference)), search.terms.dtype),
    )
    return lax.while_loop(lambda state: state.top > 0, visit, first).places
