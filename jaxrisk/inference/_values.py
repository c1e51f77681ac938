"""What `integrate` and `bootstrap` have in common: their values are whole trees of numbers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Tree
from jaxrisk._report import Columns
from jaxrisk.data._arrays import float_type

T = TypeVar("T")


def floats(values: Tree, name: str) -> Tree:
    """What a user's function returned, in the run's floating type."""
    leaves = jax.tree.leaves(values)
    if not leaves or any(map(jnp.iscomplexobj, leaves)):
        raise ValueError(f"{name} must return real numbers: one, an array, or a tree of them. Got {values!r}.")
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, float_type()), values)


def not_finite(values: Tree) -> jax.Array:
    return jnp.stack([~jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(values)]).any()


def leafwise(interval: Callable[..., T], tree: Tree, *others: Tree) -> T:
    """One interval whose limits are trees, from an interval for each leaf."""
    return jax.tree.transpose(jax.tree.structure(tree), None, jax.tree.map(interval, tree, *others))


def table(result: Any) -> Columns:
    """A row for each leaf of each shown field."""
    rows = {
        name + jax.tree_util.keystr(path): leaf
        for name in result._shown
        for path, leaf in jax.tree.leaves_with_path(getattr(result, name))
    }
    return {"quantity": list(rows), "value": list(rows.values())}
