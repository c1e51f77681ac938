"""Models that several families return: the linear one, and one that holds labels or other non-array leaves."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Labels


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


def is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def wrapped(model: Tree, labels: Labels | None) -> Model:
    leaves, structure = jax.tree.flatten(model)
    arrays = [leaf if is_array(leaf) else None for leaf in leaves]
    return Model(arrays, tuple(None if is_array(leaf) else leaf for leaf in leaves), structure, labels)


def portable(model: Tree) -> Tree:
    """`model` itself if all its leaves are numbers, else a `Model`."""
    plain = all(is_array(leaf) or isinstance(leaf, int | float) for leaf in jax.tree.leaves(model))
    return model if plain else wrapped(model, None)


def with_labels(model: Tree, labels: Labels | None) -> Tree:
    return model if labels is None or model is None else wrapped(unwrapped(model), labels)


def unwrapped(model: Tree) -> Tree:
    return model.value if isinstance(model, Model) else model


def labels_of(model: Tree) -> Labels | None:
    return model.labels if isinstance(model, Model) else None


class Linear(NamedTuple):
    """Predicts `x @ coef + intercept`. `coef` has shape `(features, *outputs)`."""

    coef: jax.Array
    intercept: jax.Array


def predict_linear(model: Linear, x: Tree) -> jax.Array:
    features = columns(x)
    if features.shape[1] != len(model.coef):
        raise ValueError(f"x has {features.shape[1]} features, but the model was fitted on {len(model.coef)}.")
    return jnp.tensordot(features, model.coef, 1, precision=lax.Precision.HIGHEST) + model.intercept


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def nan_where(flag: jax.Array, tree: Tree) -> Tree:
    """NaN in every floating leaf where `flag` holds, so that the replicate counts as failed."""
    return jax.tree.map(lambda leaf: jnp.where(flag, jnp.nan, leaf) if is_float(leaf) else leaf, tree)
