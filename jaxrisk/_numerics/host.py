"""Summaries that run in NumPy when their inputs are concrete, so that a new length compiles nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import ModuleType
from typing import Any, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from jaxrisk._numerics.caching import Jitted
from jaxrisk._numerics.compiling import awaited, under_trace
from jaxrisk._pytree import is_key, is_traced

P = ParamSpec("P")
T = TypeVar("T")


class NeedsJax(ValueError, TypeError):
    """Also a `TypeError`, as JAX's own errors of this kind are."""


def namespace(*values: object) -> ModuleType:
    """`jax.numpy` if any of the values is JAX's, else `numpy`."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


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


def on_host(fn: Callable[P, T], static_argnums: int | tuple[int, ...] = ()) -> Callable[P, T]:
    """Run `fn`, which is written against `namespace`, in NumPy; under a trace, in JAX. It gives JAX arrays."""
    jitted = Jitted(fn, static_argnums)

    @wraps(fn)
    def call(*args: Any) -> Any:
        args = awaited(args)
        if under_trace(args):
            return jitted(*args)
        with np.errstate(all="ignore"):
            return jax.device_put(cast(Any, fn)(*to_host(args)))

    return cast(Callable[P, T], call)
