"""What `integrate` and `bootstrap` have in common: their values are whole trees of numbers."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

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


def entry_names(values: Tree, columns: tuple[Any, ...] | None) -> list[str]:
    """For each number in a tree: its keys and places, with the names of `columns` for the places of a last axis."""
    names = []
    for path, leaf in jax.tree.leaves_with_path(values):
        stem = [jax.tree_util.keystr(path, simple=True, separator=".")] * bool(path)
        for index in np.ndindex(leaf.shape):
            is_named = columns is not None and leaf.shape[-1:] == (len(columns),)
            names.append(
                ".".join(
                    map(str, [*stem, *index[:-1], columns[index[-1]]] if columns and is_named else [*stem, *index])
                )
                or "statistic"
            )
    return names
