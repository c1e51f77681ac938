"""One tree of fixed depth, for the gradients and curvatures of a loss.

A row that goes right at level `l` adds `2**l` to the number of its leaf.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._numerics.branching import in_turn, unfused
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._numerics.ordered import fetched
from jaxrisk._numerics.scalar_loops import entry
from jaxrisk._pytree import Number
from jaxrisk.learners.trees._bins import Bins, Splits
from jaxrisk.learners.trees._depth_first import by_nodes
from jaxrisk.learners.trees._growth import Search, by_levels, goes_left, width_at

_LONGEST_SUM = 1024
_NEAR_THE_ROOT = 3  # Levels.


class Tree(NamedTuple):
    splits: Splits  # Those of level `l` lie from `2**l - 1` on.
    values: jax.Array  # Of the leaves.


def _sums_by_leaf(values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
    """In stretches of rows, since one long sum in float32 would drift."""
    stretches = -(-len(leaf) // _LONGEST_SUM)
    stretch = jnp.arange(len(leaf), dtype=leaf.dtype) // _LONGEST_SUM
    sums = jnp.zeros(stretches * leaves, values.dtype).at[stretch * leaves + leaf].add(values, mode="promise_in_bounds")
    return sums.reshape(stretches, leaves).sum(axis=0)


def _leaves(splits: Splits, columns: jax.Array) -> jax.Array:
    """Each row's leaf. Near the root, a pass over one column for each node is quicker than fetching row by row."""

    def past_node(place: jax.Array, leaf: jax.Array) -> jax.Array:
        width = width_at(place + 1)
        split = splits.of(place)
        goes_right = (leaf == place + 1 - width) & ~split.sends_left(entry(columns, split.feature))
        return jnp.where(goes_right, leaf + width, leaf)

    def past_level(level: jax.Array, leaf: jax.Array) -> jax.Array:
        width = 1 << level
        return jnp.where(goes_left(columns, leaf + (width - 1), splits), leaf, leaf + width)

    depth = len(splits.feature).bit_length()
    near = min(depth, _NEAR_THE_ROOT)
    leaf = lax.fori_loop(np.int32(0), np.int32(2**near - 1), past_node, jnp.zeros(columns.shape[1], jnp.int32))
    return lax.fori_loop(np.int32(near), np.int32(depth), past_level, leaf)


def _searched(search: Search, depth: int) -> tuple[Splits, jax.Array]:
    """The splits, and each row's leaf."""
    splits = search.splits((by_nodes if on_cpu() else by_levels)(search, depth)[1:])
    return splits, _leaves(splits, search.bins.columns)


def grown(bins: Bins, terms: jax.Array, depth: int, alpha: Number, min_child_weight: Number) -> tuple[Tree, jax.Array]:
    """The tree for weighted gradients and curvatures `(2, n)`, and its value for each row.

    Only the leaves' values have a derivative.
    """
    limits = jnp.finfo(terms.dtype)
    noise = 4 * limits.eps * terms[1].sum()  # Sums that were found by subtracting are only this exact.
    least = lax.stop_gradient(jnp.maximum(min_child_weight - jnp.minimum(noise, 1e-3), noise + limits.tiny))
    search = lax.stop_gradient(Search(bins, terms, jnp.asarray(alpha, terms.dtype), least))
    splits, leaf = in_turn(partial(_searched, depth=depth))(search)
    gradient, curvature = (_sums_by_leaf(each, leaf, 2**depth) for each in terms)
    values = jnp.where(curvature >= least, -ratio(gradient, curvature + alpha, 0), 0)
    values = unfused(lambda: values, leaf)  # Or XLA would add up the stretches again for each row.
    return Tree(splits, values), fetched(values, leaf)


def leaf_values(tree: Tree, columns: jax.Array) -> jax.Array:
    """For each row of the features, which are given transposed."""
    return fetched(tree.values, _leaves(tree.splits, columns))
