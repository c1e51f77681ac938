"""Walking many rows in blocks. Under `vmap` the replicates lie inside a block, whose arrays stay in the cache."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import lax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, pytree, row_count

_MANY_ROWS = 2**14  # On CPU, a batch's arrays over more rows than this leave the cache.
_NUMBERS = 2**16, 2**26  # In a block's largest shared array: on CPU, and on an accelerator, which has to be filled.
_ROWS = 256, 1024  # The least in a block, and the most on CPU.
_THINNING = 17  # A prime, so that it falls in step with few patterns in the rows' order.


def are_many(rows: int) -> bool:
    """Whether so many rows are better walked in blocks than held whole for each replicate."""
    return rows > _MANY_ROWS and on_cpu()


def block_rows(width: int = 1) -> int:
    """For rows that each make `width` numbers."""
    rows = max(_NUMBERS[not on_cpu()] >> (width - 1).bit_length(), _ROWS[0])
    return min(rows, _ROWS[1]) if on_cpu() else rows


class Block(NamedTuple):
    """Rows from `start` on. The last block overlaps the one before, so that all have one size."""

    start: jax.Array
    fresh: jax.Array  # For each row: whether no earlier block had it.

    def of(self, arrays: Tree, axis: int = 0) -> Tree:
        size = len(self.fresh)
        return jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, self.start, size, axis, allow_negative_indices=False), arrays
        )


def over_blocks(step: Callable[[Tree, Block], Tree], first: Tree, rows: int, size: int) -> Tree:
    """The last of `state = step(state, block)`."""
    size = min(size, rows)

    @jax.checkpoint
    def turn(state: Tree, begin: jax.Array) -> tuple[Tree, None]:
        start = xp.minimum(begin, rows - size)
        return step(state, Block(start, start + xp.arange(size, dtype=start.dtype) >= begin)), None

    return xp.scan(turn, first, xp.arange(0, rows, size, dtype=xp.int32))[0]


def by_blocks(fn: Callable[..., jax.Array], *arrays: Tree) -> jax.Array:
    """`fn(*arrays)` for a function that works row by row. For many rows, only its result is ever whole."""
    n = row_count(arrays)
    if not are_many(n):
        return fn(*arrays)

    def write(result: jax.Array, block: Block) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(result, fn(*block.of(arrays)), block.start, 0)

    return over_blocks(write, xp.zeros_like(jax.eval_shape(fn, *arrays)), n, block_rows())


def holds_for_rows(test: Callable[..., jax.Array], *arrays: Tree) -> jax.Array:
    """`test(*arrays)`, for a test that more rows can only help to pass. Of many rows, a few are tried first."""
    if not are_many(row_count(arrays)):
        return test(*arrays)
    passed = test(*jax.tree.map(lambda a: lax.slice_in_dim(a, 0, None, _THINNING), arrays))
    return when(~passed, lambda: test(*arrays), passed)


@pytree
class Weights:
    """Row weights as a product, such as that of a replicate's counts, a byte each, and the user's weights."""

    factors: tuple[jax.Array, ...]

    @staticmethod
    def of(weight: "jax.Array | Weights") -> "Weights":
        return weight if isinstance(weight, Weights) else Weights((weight,))

    @property
    def whole(self) -> jax.Array:
        return math.prod(self.factors[:-1], start=self.factors[-1])

    def summed(self, fn: Callable[..., Tree], *arrays: Tree, size: int | None = None) -> Tree:
        """`fn(weight, *arrays)`, a weighted sum over rows: by blocks if the rows are many or a `size` is given."""
        n = len(self.factors[0])
        if xp.in_numpy() or (n <= 2 * size if size else not are_many(n)):
            return fn(self.whole, *arrays)

        def add(total: Tree, block: Block) -> Tree:
            return jax.tree.map(xp.add, total, fn(block.of(self).whole * block.fresh, *block.of(arrays)))

        zero = jax.tree.map(xp.zeros_like, jax.eval_shape(lambda: fn(self.whole, *arrays)))
        return over_blocks(add, zero, n, size or block_rows())

    def means(self, *arrays: jax.Array) -> list[jax.Array]:
        total, *sums = self.summed(lambda weight, *blocks: [weight.sum(), *(dot(weight, b) for b in blocks)], *arrays)
        return [part / total for part in sums]
