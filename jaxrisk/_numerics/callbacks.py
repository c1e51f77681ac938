"""A user's NumPy function inside a compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree


def widened(tree: Tree) -> Tree:
    """In NumPy's own types, which code that was written for it counts on."""
    return jax.tree.map(lambda a: np.asarray(a, {"f": float, "i": int}.get(np.asarray(a).dtype.kind)), tree)


def shapes_like(values: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(np.shape(leaf), jnp.result_type(float)), values)


def call_on_host(fn: Callable[..., Tree], shapes: Tree, *args: Tree) -> Tree:
    """`fn(*args)`, whose results have these `shapes`. A batch returns to Python once, and its members take turns."""
    ranks = jax.tree.map(jnp.ndim, args)

    def for_batch(*args: Any) -> Tree:
        args = widened(args)
        pairs = zip(jax.tree.leaves(args), jax.tree.leaves(ranks), strict=True)
        lead = np.broadcast_shapes(*(a.shape[: a.ndim - rank] for a, rank in pairs))
        results = jax.tree.map(lambda shape: np.empty(lead + shape.shape, shape.dtype), shapes)
        args = jax.tree.map(lambda a, rank: np.broadcast_to(a, lead + a.shape[a.ndim - rank :]), args, ranks)
        for index in np.ndindex(lead):
            # Copies, since the function may write to them.
            values = fn(*jax.tree.map(lambda a, index=index: a[index].copy(), args))
            jax.tree.map(lambda table, value, index=index: table.__setitem__(index, value), results, values)
        return results

    return jax.pure_callback(for_batch, shapes, *args, vmap_method="expand_dims")
