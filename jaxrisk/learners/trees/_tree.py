"""One tree of fixed depth, grown level by level on the gradients and curvatures of a loss (Chen and Guestrin 2016).

A row that goes right at level `l` adds `2**l` to the number of its node.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import unfused
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import fetched
from jaxrisk._numerics.places import first_true
from jaxrisk._pytree import Number
from jaxrisk.learners.trees._bins import Bins, Splits

_FEW = 8  # Up to so many nodes, every row meets every node. That is quicker than fetching its own.


class Tree(NamedTuple):
    splits: Splits  # Those of level `l` lie from `2**l - 1` on.
    values: jax.Array  # Of the leaves.


def _descended(columns: jax.Array, node: jax.Array, splits: Splits) -> jax.Array:
    nodes = len(splits.feature)
    if nodes <= _FEW:
        each = Splits(*(part[:, None] for part in splits)).sends_left(fetched(columns, splits.feature))
        goes_left = sum(each[k] & (node == k) for k in range(nodes)) > 0
    else:
        own = Splits(*(fetched(part, node) for part in splits))
        goes_left = own.sends_left(jnp.take_along_axis(columns, own.feature[None], 0, mode="promise_in_bounds")[0])
    return jnp.where(goes_left, node, node + nodes)


def _sums(terms: jax.Array, node: jax.Array, nodes: int) -> jax.Array:
    if nodes <= 2 * _FEW:
        return dot(terms, (node == jnp.arange(nodes)[:, None]).astype(terms.dtype).T)
    return jnp.zeros((2, nodes), terms.dtype).at[:, node].add(terms, mode="promise_in_bounds")


def _best(left: jax.Array, total: jax.Array, alpha: Number, least: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each node's best split, and whether it gains more than rounding would. Of nearly equal ones, the first."""
    right = total[..., None] - left
    eps = jnp.finfo(left.dtype).eps
    worth = left[0] ** 2 / (left[1] + alpha) + right[0] ** 2 / (right[1] + alpha)
    worth = jnp.where((left[1] >= least) & (right[1] >= least), worth, -1)
    most = worth.max(axis=1)
    gains = most * (1 - 64 * eps) > ratio(total[0] ** 2, total[1] + alpha, 0) + eps**2
    return first_true(worth >= (most * (1 - 16 * eps))[:, None]), gains


def grown(bins: Bins, terms: jax.Array, depth: int, alpha: Number, min_child_weight: Number) -> tuple[Tree, jax.Array]:
    """The tree for weighted gradients and curvatures `(2, n)`, and its value for each row.

    Only the leaves' values have a derivative.
    """
    fixed, penalty = lax.stop_gradient((terms, alpha))
    # Sums that were found by subtracting are only this exact.
    noise = 4 * jnp.finfo(terms.dtype).eps * fixed[1].sum()
    least = jnp.maximum(
        lax.stop_gradient(min_child_weight) - jnp.minimum(noise, 1e-3), noise + jnp.finfo(terms.dtype).tiny
    )
    node = jnp.zeros(terms.shape[1], jnp.int32)
    totals = _sums(fixed, jnp.zeros(terms.shape[1]), 1)
    levels = []
    left = bins.left_sums(fixed, node, totals)
    for level in range(depth):
        if level:  # A right child's sums are its parent's less its sibling's.
            totals = _sums(fixed, node, 2**level)
            first = bins.left_sums(fixed, node, totals[:, : 2 ** (level - 1)])
            left = jnp.concatenate([first, left - first], axis=1)
        levels.append(bins.split(*_best(left, totals, penalty, least)))
        node = _descended(bins.columns, node, levels[-1])
    gradient, curvature = _sums(terms, node, 2**depth)
    values = jnp.where(curvature >= least, -ratio(gradient, curvature + alpha, 0), 0)
    return Tree(jax.tree.map(lambda *parts: jnp.concatenate(parts), *levels), values), unfused(
        lambda: fetched(values, node), node
    )


def leaf_values(tree: Tree, columns: jax.Array) -> jax.Array:
    """For each row of the features, which are given transposed."""
    node = jnp.zeros(columns.shape[1], jnp.int32)
    for level in range(len(tree.values).bit_length() - 1):
        node = _descended(columns, node, Splits(*(part[2**level - 1 : 2 ** (level + 1) - 1] for part in tree.splits)))
    return fetched(tree.values, node)
