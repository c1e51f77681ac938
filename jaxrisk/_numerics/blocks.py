"""Walking many rows in blocks. Under `vmap` the replicates lie inside a block, whose arrays stay in the cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree

_NUMBERS = 2**18, 2**26  # In a block's largest array: on CPU, and on an accelerator, which has to be filled.
_LEAST, _MOST = 256, 1024  # Rows in a block on CPU.


def block_rows(width: int) -> int:
    """For rows that each make `width` numbers."""
    return min(max(_NUMBERS[0] // width, _LEAST), _MOST) if on_cpu() else max(_NUMBERS[1] // width, _LEAST)


def summed(fn: Callable[..., Tree], *arrays: Tree, width: int) -> Tree:
    """The sum of `fn(*blocks)` over blocks of the arrays' last axis."""
    n, size = jax.tree.leaves(arrays)[0].shape[-1], block_rows(width)
    if n <= 2 * size:
        return fn(*arrays)

    @jax.checkpoint
    def add(total: Tree, start: jax.Array) -> tuple[Tree, None]:
        blocks = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, start, size, -1, allow_negative_indices=False), arrays
        )
        return jax.tree.map(jnp.add, total, fn(*blocks)), None

    first = (n - 1) % size + 1
    return lax.scan(add, fn(*jax.tree.map(lambda a: a[..., :first], arrays)), jnp.arange(first, n, size))[0]
