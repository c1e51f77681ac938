"""Work that runs once in a call. When its inputs are concrete it runs in NumPy, and compiles nothing."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxrisk._backends import xp
from jaxrisk._backends.numpy_backend import adopted
from jaxrisk._numerics.blas import one_blas_thread
from jaxrisk._numerics.blocks import are_many
from jaxrisk._numerics.caching import Jitted
from jaxrisk._numerics.compiling import awaited, deferred, shapes_of, under_trace
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, is_key, is_traced

P = ParamSpec("P")
T = TypeVar("T")

_SMALL = 2**17  # On more numbers than this, a warm call would notice that NumPy fuses nothing.
HOST_SIZE = 2**16  # An array of more numbers than this is better summed up on the accelerator that holds it.


class NeedsJax(ValueError, TypeError):
    """Also a `TypeError`, as JAX's own errors of this kind are."""


def namespace(*values: object) -> ModuleType:
    """`jax.numpy` if any of the values is JAX's, else `numpy`."""
    if any(isinstance(value, jax.Array) for value in values):
        return jnp
    return xp if xp.in_numpy() else np


def special(*values: object) -> ModuleType:
    """The special functions that go with `namespace`."""
    return jax.scipy.special if namespace(*values) is jnp else scipy.special


def stop_gradient(value: T) -> T:
    return jax.lax.stop_gradient(value) if is_traced(value) else value


@contextmanager
def needing_jax(what: str, advice: str) -> Iterator[None]:
    """For a block that traces a user's function, which may have been written for NumPy."""
    try:
        yield
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise NeedsJax(
            f"{what} asks for the values of its arrays, as NumPy code does, but it is traced. {advice}"
        ) from error


def to_host(tree: T) -> T:
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, str) or is_key(leaf) else np.asarray(leaf), tree)


def _is_large(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and leaf.size > HOST_SIZE


def on_host(fn: Callable[P, T], static_argnums: int | tuple[int, ...] = ()) -> Callable[P, T]:
    """Run `fn`, which is written against `namespace`, in NumPy. It gives JAX arrays.

    It runs in JAX under a trace, and for an accelerator's large arrays.
    """
    jitted = Jitted(fn, static_argnums)

    @wraps(fn)
    def call(*args: Any) -> Any:
        args = awaited(args)
        if under_trace(args) or (not on_cpu() and any(map(_is_large, jax.tree.leaves(args)))):
            return jitted(*args)
        with np.errstate(all="ignore"):
            return jax.device_put(cast(Any, fn)(*to_host(args)))

    return cast(Callable[P, T], call)


def is_small(data: Tree) -> bool:
    """Whether NumPy is quick on these rows."""
    leaves = jax.tree.leaves(shapes_of(data))
    return sum(math.prod(leaf.shape) for leaf in leaves) <= _SMALL and not are_many(leaves[0].shape[0])


def in_numpy(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)` for a function that is written against `xp`. It gives JAX arrays."""

    def adopt(leaf: Any) -> Any:
        return adopted(np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) else leaf)

    args = jax.tree.map(adopt, awaited(args))
    with xp.using_numpy(), np.errstate(all="ignore"), one_blas_thread():
        leaves, structure = jax.tree.flatten(fn(*args))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | np.generic)]
    for place, array in zip(places, jax.device_put([np.asarray(leaves[place]) for place in places]), strict=True):
        leaves[place] = array
    return jax.tree.unflatten(structure, leaves)


class Once(Generic[P, T]):
    """A function that is written against `xp`: in NumPy if its arguments are concrete and `suit` it, or `deferred`."""

    def __init__(self, fn: Callable[P, T], suit: Callable[..., bool], static_argnums: int | tuple[int, ...]) -> None:
        self._fn = fn
        self._suit = suit
        self._deferred = deferred(fn, static_argnums)

    def begin(self, *args: Any) -> Callable[[], T]:
        """The function that gives the result. A program compiles in the meantime, and NumPy waits for no argument."""
        if not under_trace(args) and self._suit(*args):
            return partial(in_numpy, self._fn, *args)
        result = self._deferred(*args)  # type: ignore[call-arg]
        return lambda: result

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.begin(*args)()


def once(
    suit: Callable[..., bool], static_argnums: int | tuple[int, ...] = ()
) -> Callable[[Callable[P, T]], Once[P, T]]:
    return lambda fn: Once(fn, suit, static_argnums)
