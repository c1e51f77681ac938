"""Frozen dataclasses as pytrees, and small operations on trees of rows."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrisk._backends import xp

T = TypeVar("T")
Tree = Any
Number = float | jax.Array  # This and the next two are known on the host, or else traced.
Count = int | jax.Array
Flag = bool | jax.Array


def static(**options: Any) -> Any:
    """A field that belongs to the tree's structure: a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree.

    Unflattening skips `__init__`, so `__post_init__` sees only what a caller passed, and may check it. A field with a
    default may be added later: older pickles then read the default.
    """
    made: Any = dataclasses.dataclass(frozen=True, eq=False, repr=cls.__repr__ is object.__repr__)(cls)
    fixed = [f.name for f in dataclasses.fields(made) if f.metadata.get("static")]
    leaves = [f.name for f in dataclasses.fields(made) if not f.metadata.get("static")]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in leaves], tuple(getattr(node, name) for name in fixed)

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, structure = flatten(node)
        return list(zip(keys, children, strict=True)), structure

    def unflatten(structure: tuple[Any, ...], children: Any) -> Any:
        node = object.__new__(made)
        vars(node).update(zip(fixed + leaves, (*structure, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(made, flatten_with_keys, unflatten, flatten)
    return made


def assign(node: Any, **fields: Any) -> None:
    """Set fields of a frozen dataclass that is still being built."""
    vars(node).update(fields)


def replace(node: T, **fields: Any) -> T:
    """A copy with some fields changed, without the constructor's checks."""
    copy = object.__new__(type(node))
    assign(copy, **{**vars(node), **fields})
    return copy


def as_partial(fn: Callable[..., Any]) -> Partial:
    """`fn` as a pytree. A `Partial` keeps its arguments as leaves."""
    return fn if isinstance(fn, Partial) else Partial(fn)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def byte_count(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def row_count(tree: Tree) -> int:
    return jax.tree.leaves(tree)[0].shape[0]


def take(tree: Tree, index: Count | slice) -> Tree:
    return jax.tree.map(lambda leaf: xp.asarray(leaf)[index], tree)


def choose(flag: jax.Array, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: xp.where(flag, a, b), yes, no)


def by_row(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value for each row, shaped to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))
