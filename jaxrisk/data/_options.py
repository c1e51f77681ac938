"""Checks of scalar arguments."""

import numbers
from collections.abc import Collection, Hashable
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxrisk._pytree import as_partial, is_traced

# By the argument's name. A larger value is a slip, which would cost days or all the memory there is before it showed.
_MOST = {
    "repeats": 10**7,
    "permutations": 10**7,
    "seeds": 10**4,
    "steps": 10**6,
    "trees": 10**6,
    "hidden": 10**6,
    "knots": 100,
    "degree": 100,
    "jobs": 10**4,
}

Key = jax.Array | int  # A JAX key, or a seed.
OnFailure = Literal["nan", "drop"]
Kept = Literal["predictions", "models"]


def whole_number(value: Any, name: str, least: int = 1, most: int = 2**31 - 1) -> int:
    """A count, which fixes shapes and so cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} fixes the shape of the program, so it cannot be traced. Pass a Python int.")
    number = value.item() if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0 else value
    most = min(most, _MOST.get(name, most))
    if not isinstance(number, numbers.Real) or not least <= cast(float, number) <= most or number % 1:
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, but it is {value!r}.")
    return int(float(number))


def real_numbers(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers, but it is {value!r}.") from error


def hyperparameter(value: Any, name: str, *, positive: bool = False, vector: bool = False) -> Any:
    """A continuous setting as a leaf of one type, so that `1`, `1.0` and an array compile alike."""
    array = jnp.asarray(value, float) if is_traced(value) else real_numbers(value, name)
    if array.ndim > vector:
        raise ValueError(f"{name} must be a number, but has shape {array.shape}. To try several, use grid.")
    if not is_traced(array) and not np.all(array > 0 if positive else array >= 0):
        raise ValueError(f"{name} must be {'positive' if positive else '0 or more'}, but it is {value!r}.")
    return array


def fraction(value: Any, name: str) -> Any:
    """A number strictly between 0 and 1."""
    if not is_traced(value) and (
        isinstance(value, str) or real_numbers(value, name).ndim or value is None or not 0 < value < 1
    ):
        raise ValueError(f"{name} must lie between 0 and 1, as in 0.95, but it is {value!r}.")
    return value


def share(value: Any, name: str) -> Any:
    """A hyperparameter from 0 to 1, both included."""
    if not is_traced(array := hyperparameter(value, name)) and array > 1:
        raise ValueError(f"{name} must lie from 0 to 1, but it is {value!r}.")
    return array


def one_of(value: Any, name: str, allowed: Collection[Any]) -> Any:
    if not isinstance(value, Hashable) or value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but it is {value!r}.")
    return value


def function(value: Any, name: str, example: str) -> Partial:
    """A user's function as a pytree."""
    if not callable(value):
        raise ValueError(f"{name} must be a function, such as {example}, but it is {value!r}.")
    return as_partial(value)


def random_key(key: Any) -> jax.Array:
    """One typed key, from either kind of JAX key or from a seed."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool) and abs(int(key)) < 2**63:
        return jax.random.key(key)
    dtype = getattr(key, "dtype", None)
    shape = getattr(key, "shape", None)
    if dtype is not None and shape == () and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype == np.uint32 and shape in ((2,), (4,)):
        by_default = jax.eval_shape(jax.random.PRNGKey, 0).shape == shape
        return jax.random.wrap_key_data(key, impl=None if by_default else "rbg" if shape == (4,) else "threefry2x32")
    raise ValueError(
        f"The first argument must be one JAX key, such as jax.random.key(0), or an integer seed, but it is {key!r}."
    )
