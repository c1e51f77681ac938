"""Branches that stay branches under `vmap`, where `lax.cond` would run both sides for everyone."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxrisk._backends import xp
from jaxrisk._numerics.jaxprs import cost
from jaxrisk._numerics.modes import on_cpu
from jaxrisk._pytree import Tree, choose, take

T = TypeVar("T")

_GROUP = 256  # The most members that an accelerator refits at once,
_GROUP_BYTES = 2**26  # and their largest array.


@custom_vmap
def _any(flag: jax.Array) -> jax.Array:
    return jnp.any(flag)


@_any.def_vmap
def _any_batched(size: int, batched: Tree, flag: jax.Array) -> tuple[jax.Array, bool]:
    return _any(flag), False


def any_in_batch(flag: jax.Array) -> jax.Array:
    """Whether `flag` holds for any member of any enclosing `vmap`. The answer is never batched."""
    return xp.any(flag) if xp.in_numpy() else _any(flag)


def in_turn(fn: Callable[..., T]) -> Callable[..., T]:
    """On CPU the members of a `vmap` take turns at `fn`, so that its loops and its cache are each one's own.

    It must close over no array. Its derivative is that of `fn` under a plain `vmap`.
    """
    if xp.in_numpy() or not on_cpu():
        return fn
    traced_once = jax.jit(partial(fn))  # A new function, so that JAX lets go of its traces.
    turns = jax.custom_jvp(sequential_vmap(traced_once))
    turns.defjvp(partial(jax.jvp, traced_once))
    return turns


def when(flag: jax.Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds. It costs nothing if no member of the batch needs it."""
    if xp.in_numpy():
        return compute() if flag else otherwise
    return lax.cond(any_in_batch(flag), lambda: choose(flag, compute(), otherwise), lambda: otherwise)


def repeated(goes_on: Callable[[T], jax.Array], step: Callable[[T], T], state: T, stride: int) -> T:
    """`while_loop`. An accelerator waits for the host at each test, so it takes `stride` steps between two."""
    if xp.in_numpy() or on_cpu():
        return xp.while_loop(goes_on, step, state)

    def guarded(_: jax.Array, state: T) -> T:
        return choose(goes_on(state), step(state), state)

    return lax.while_loop(goes_on, lambda state: lax.fori_loop(0, stride, guarded, state), state)


def unfused(compute: Callable[[], T], counts: jax.Array) -> T:
    """`compute()`, written to memory before anything reads it. `counts` are any that are never negative.

    On CPU, XLA fuses a gather or a transposition with its neighbours into one scalar loop, which can take five times
    as long as the parts. It drops barriers before it fuses, but not a branch that is always taken.
    """
    if xp.in_numpy() or not on_cpu():
        return compute()
    shapes = jax.eval_shape(compute := jax.jit(compute))
    return lax.cond(any_in_batch(counts.ravel()[0] >= 0), compute, lambda: jax.tree.map(jnp.zeros_like, shapes))


def out_of_place(array: jax.Array) -> jax.Array:
    """`array`, for a loop that is about to update all of it.

    On CPU, an update where the array lies may run without vector instructions, and take eight times as long. XLA
    writes it elsewhere if it also reads the first entry.
    """
    return array if xp.in_numpy() or not on_cpu() else array + jnp.minimum(jnp.abs(array.ravel()[0]), 0)


def fall_back(broken: jax.Array, value: T, compute: Callable[..., T], *args: Tree) -> T:
    """`value`, or `compute(*args)` where `broken`: a fast path's way out to the plain one.

    The members of a batch that need it take their turns, singly on CPU, so neither time nor memory is spent
    on the rest. `compute` must close over no array. Reverse mode needs an enclosing `vmap`, as in the engine.
    """

    def one(broken: jax.Array, value: T, args: Tree) -> T:
        return when(broken, lambda: jax.jit(compute)(*args), value)  # The jit saves tracing it twice.

    def many(size: int, batched: Tree, *inputs: Tree) -> tuple[T, Any]:
        def spread(is_batched: bool, leaf: jax.Array) -> jax.Array:
            return leaf if is_batched else jnp.broadcast_to(leaf, (size, *jnp.shape(leaf)))

        def members(places: jax.Array) -> tuple[Tree, ...]:
            return jax.tree.map(lambda b, leaf: leaf[places] if b else leaf, tuple(batched), inputs)

        def one_by_one() -> T:
            return lax.map(jax.checkpoint(lambda place: one(*members(place))), jnp.arange(size))

        def in_groups() -> T:
            """The broken come first, so few groups have any, and few branches wait for the host."""
            largest = cost(jax.jit(compute).trace(*members(jnp.int32(0))[2]).jaxpr.jaxpr).largest
            group = min(max(_GROUP_BYTES // max(largest, 1), 1), _GROUP, size)
            side = math.ceil(math.sqrt(size / group))
            order = jnp.argsort(~flags)
            places = jnp.pad(order, (0, side**2 * group - size), "edge").reshape(side, side, group)

            def of_group(places: jax.Array) -> T:
                return jax.vmap(lambda place: one(*members(place)))(places)

            def of_groups(places: jax.Array) -> T:
                return lax.cond(
                    any_in_batch(flags[places]),
                    lambda: lax.map(jax.checkpoint(of_group), places),
                    lambda: take(values, places),
                )

            return jax.tree.map(
                lambda leaf: leaf.reshape(-1, *leaf.shape[3:])[jnp.argsort(order)], lax.map(of_groups, places)
            )

        flags, values = jax.tree.map(spread, tuple(batched[:2]), inputs[:2])
        values = lax.cond(any_in_batch(flags), one_by_one if on_cpu() else in_groups, lambda: values)
        return values, jax.tree.map(lambda _: True, values)

    batchable = custom_vmap(one)
    batchable.def_vmap(many)
    return batchable(broken, value, args)
