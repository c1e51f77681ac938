"""A loop over epochs that each replicate leaves when it likes, and that reverse mode can afford."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.branching import when
from jaxrisk._pytree import Tree
from jaxrisk.learners._model import is_array, wrapped

T = TypeVar("T")
Info = dict[str, jax.Array]


def as_carry(tree: Tree, numbers: tuple[type, ...] = (int, float)) -> Tree:
    """`tree` in a form that a scan can carry; `unwrapped` gives it back.

    One of these `numbers` in a dict, list or tuple is a value, as in `{"bias": 0.0}`. Inside another object it is a
    setting, such as a module's dropout rate, and stays as it is.
    """
    tree = jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if type(leaf) in numbers else leaf,
        tree,
        is_leaf=lambda node: not isinstance(node, dict | list | tuple),
    )
    return tree if all(map(is_array, jax.tree.leaves(tree))) else wrapped(tree, None)


def blank_history(like: Info, epochs: int) -> Info:
    return {name: jnp.full(epochs, jnp.nan, value.dtype) for name, value in like.items()}


def recorded(history: Info, epoch: jax.Array, values: Info) -> Info:
    return {name: history[name].at[epoch].set(lax.stop_gradient(value)) for name, value in values.items()}


def repeat(
    step: Callable[[T, jax.Array], T], state: T, epochs: int, running: Callable[[T], Any] = lambda state: True
) -> T:
    """`state = step(state, epoch)` for each epoch, as long as `running(state)`.

    Epochs come in blocks of about their square root. A finished batch then skips a block at a time, and a
    gradient stores one state for each block and for each epoch of one block.
    """
    width = math.isqrt(epochs - 1) + 1

    def masked_scan(body: Callable[[T, jax.Array], T], state: T, starts: jax.Array) -> T:
        # The checkpoint goes round the branch too, or the data would be stored for each turn.
        @jax.checkpoint
        def turn(state: T, epoch: jax.Array) -> tuple[T, None]:
            return when(running(state) & (epoch < epochs), lambda: body(state, epoch), state), None

        return lax.scan(turn, state, starts)[0]

    def block(state: T, first: jax.Array) -> T:
        return masked_scan(step, state, first + jnp.arange(width, dtype=jnp.int32))

    return masked_scan(block, state, jnp.arange(0, epochs, width, dtype=jnp.int32))
