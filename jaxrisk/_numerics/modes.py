"""JAX's own modes and placements, which a public call settles before its work begins."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import jax
import numpy as np

from jaxrisk._host_call import host_scope
from jaxrisk._numerics.caching import counted_call
from jaxrisk._pytree import Tree, is_key

P = ParamSpec("P")
T = TypeVar("T")


def current_device() -> jax.Device:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    """Whether sizes are chosen for a cache. Otherwise they are chosen to fill an accelerator."""
    return current_device().platform == "cpu"


@contextmanager
def lenient() -> Iterator[None]:
    """Without the checks that forbid what the library does on purpose.

    It mixes counts with floats, broadcasts, takes NumPy arrays, has NaN stand for "no value", and gives candidates
    the same key.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
    ):
        yield


def _is_on_mesh(leaf: object) -> bool:
    """Whether it is a tracer whose type names a mesh."""
    return isinstance(leaf, jax.core.Tracer) and not jax.typeof(leaf).sharding.mesh.empty


def _is_committed(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed


def _released(leaf: Any) -> Any:
    """Whole, since any replicate may need any row, and free to meet arrays from other devices."""
    if _is_on_mesh(leaf) and any(jax.typeof(leaf).sharding.spec):
        return jax.sharding.reshard(leaf, jax.NamedSharding(jax.typeof(leaf).sharding.mesh, jax.P()))
    if not _is_committed(leaf) or not leaf.is_fully_addressable:
        return leaf
    if is_key(leaf):
        return jax.random.wrap_key_data(_released(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
    return jax.device_put(np.asarray(leaf))


def _leaves(argument: Tree) -> list[Any]:
    """Without walking data in Python's own types, or sorting names that may be of any type."""
    found = jax.tree.leaves(
        argument, lambda node: isinstance(node, dict) or (isinstance(node, list) and len(node) > 1000)
    )
    return [leaf for node in found for leaf in (_leaves(tuple(node.values())) if isinstance(node, dict) else [node])]


def _settled(argument: Tree) -> Tree:
    if not any(_is_committed(leaf) or _is_on_mesh(leaf) for leaf in _leaves(argument)):
        return argument
    if type(argument) is dict:  # JAX would sort it, and the order of candidates matters.
        return {name: _settled(value) for name, value in argument.items()}
    return jax.tree.map(_released, argument)


def public(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn` as users call it: lenient, and on the device of its largest committed array if there is one."""

    @wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves = [leaf for leaf in _leaves((args, kwargs)) if not isinstance(leaf, np.ndarray)]
        with lenient(), host_scope(), ExitStack() as modes:
            if committed := list(filter(_is_committed, leaves)):
                devices = max(committed, key=lambda leaf: leaf.size).sharding.addressable_devices
                modes.enter_context(jax.default_device(min(devices, key=lambda device: device.id)))
            if jax.sharding.get_abstract_mesh().empty and (on_mesh := list(filter(_is_on_mesh, leaves))):
                modes.enter_context(jax.sharding.use_abstract_mesh(jax.typeof(on_mesh[0]).sharding.mesh))
            modes.enter_context(counted_call(current_device()))
            if committed or any(map(_is_on_mesh, leaves)):
                args = tuple(map(_settled, args))
                kwargs = _settled(kwargs)
            return cast(Any, fn)(*args, **kwargs)

    return cast(Callable[P, T], call)
