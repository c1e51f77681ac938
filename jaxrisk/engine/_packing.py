"""A replicate's many small numbers as one vector. Each array that a loop writes costs a kernel to compile."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree

_SMALL = 128

Packed = tuple[Tree, list[Tree]]  # The vector, and the leaves that are not in it.


def _is_packed(shape: jax.Array | jax.ShapeDtypeStruct, vector: np.dtype) -> bool:
    return 0 < math.prod(shape.shape) <= _SMALL and shape.dtype in (vector, np.dtype(bool))


def packed(tree: Tree) -> Packed:
    dtype = jnp.result_type(float)
    leaves = list(map(jnp.asarray, jax.tree.leaves(tree)))
    small = [leaf.ravel().astype(dtype) for leaf in leaves if _is_packed(leaf, dtype)]
    return jnp.concatenate(small) if small else None, [leaf for leaf in leaves if not _is_packed(leaf, dtype)]


def unpacked(stack: Packed, shapes: Tree) -> Tree:
    """On the host, from what some replicates gave. `shapes` are those of one."""
    vectors, others = stack
    rest = iter(others)
    start = 0

    def next_leaf(shape: jax.ShapeDtypeStruct) -> np.ndarray:
        nonlocal start
        if vectors is None or not _is_packed(shape, vectors.dtype):
            return next(rest)
        start += (size := math.prod(shape.shape))
        values = vectors[:, start - size : start].reshape(-1, *shape.shape)
        return values > 0 if shape.dtype == bool else values

    return jax.tree.map(next_leaf, shapes)
