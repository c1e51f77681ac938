"""Models that hold more than arrays: class labels, or the non-array leaves of a library's module."""

from typing import Any

import jax
import numpy as np

from jaxrisk._inputs.labels import Labels
from jaxrisk._pytree import Tree, pytree, static


@pytree
class Model:
    """A fitted model that can pass through `jit` and `vmap`. `.value` is the bare one.

    Its attributes and items can be read straight from here. `labels[k]` is the label of score column `k`.
    """

    _arrays: list[Any]
    _others: tuple[Any, ...] = static()
    _structure: Any = static()
    labels: Labels | None = static()

    @property
    def value(self) -> Tree:
        leaves = [other if array is None else array for array, other in zip(self._arrays, self._others, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __getitem__(self, item: Any) -> Any:
        return self.value[item]

    def __repr__(self) -> str:
        return f"Model({self.value!r}, labels={self.labels!r})"


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _wrapped(model: Tree, labels: Labels | None) -> Model:
    leaves, structure = jax.tree.flatten(model)
    arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
    return Model(arrays, tuple(None if _is_array(leaf) else leaf for leaf in leaves), structure, labels)


def portable(model: Tree) -> Tree:
    """`model` itself if all its leaves are numbers, else a `Model`."""
    plain = all(_is_array(leaf) or isinstance(leaf, int | float) for leaf in jax.tree.leaves(model))
    return model if plain else _wrapped(model, None)


def with_labels(model: Tree, labels: Labels | None) -> Tree:
    return model if labels is None or model is None else _wrapped(unwrapped(model), labels)


def unwrapped(model: Tree) -> Tree:
    return model.value if isinstance(model, Model) else model


def labels_of(model: Tree) -> Labels | None:
    return model.labels if isinstance(model, Model) else None
