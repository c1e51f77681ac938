"""The stages of a replicate (draw, fit, score), and how a batch of replicates goes through them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxrisk._numerics.branching import fall_back
from jaxrisk._pytree import Flag, Tree
from jaxrisk.engine._tally import Output, without_keys


class Fitting(Protocol):
    """A pytree with the stages before scoring."""

    def draw(self, replicate: jax.Array) -> Tree: ...

    def fit(self, drawn: Tree) -> tuple[Tree, Flag]:
        """The fit, and whether it is exact."""

    def refit(self, drawn: Tree) -> Tree:
        """The plain path, for a fit that is not."""


class Fitted(NamedTuple):
    drawn: Tree
    fit: Tree
    inexact: jax.Array | None  # None if no replicate can be.


@jax.jit
def fit_one(fitting: Fitting, replicate: jax.Array) -> Fitted:
    """The jit lets sizing and batching share one trace of the user's code."""
    drawn = fitting.draw(replicate)
    fit, exact = fitting.fit(drawn)
    return Fitted(drawn, fit, None if exact is True else jnp.logical_not(exact))


def refit_one(fitting: Fitting, fitted: Fitted) -> Fitted:
    if fitted.inexact is None:
        return fitted
    return fitted._replace(fit=fall_back(fitted.inexact, fitted.fit, type(fitting).refit, fitting, fitted.drawn))


@jax.jit
def score_one(score: Callable[..., Output], subject: Fitted | jax.Array) -> Output:
    output = score(subject.drawn, subject.fit) if isinstance(subject, Fitted) else score(subject)
    return output._replace(kept=without_keys(output.kept))


class Layout(NamedTuple):
    """All that compiled code knows about the size of a run."""

    size: int  # Replicates in a batch, over all devices.
    batches: int  # The most batches in a range.
    buckets: int
    devices: tuple[jax.Device, ...]  # Empty for the default one.

    def numbers(self, first: jax.Array, stop: jax.Array) -> jax.Array:
        """The replicates of a batch. Padding repeats a real one, so that it brings no new NaN into a gradient."""
        return first + jnp.minimum(jnp.arange(self.size, dtype=jnp.int32), stop - first - 1)

    def sharding(self, *axes: str | None) -> jax.NamedSharding:
        return jax.NamedSharding(Mesh(np.array(self.devices), ("replicates",)), jax.P(*axes))

    def sharded(self, tree: Tree, *axes: str | None) -> Tree:
        """Without `axes`, whole on every device."""
        return lax.with_sharding_constraint(tree, self.sharding(*axes)) if self.devices else tree

    def map(self, fn: Callable[[Tree, Tree], Tree], context: Tree, batch: Tree) -> Tree:
        """`fn(context, member)` for all members of a batch at once, each device taking its part."""
        mapped, part = jax.vmap(fn, (None, 0)), jax.P("replicates")
        if self.devices:
            # The check of varying axes would reject ordinary scans in users' code.
            mesh = self.sharding().mesh
            mapped = jax.shard_map(mapped, mesh=mesh, in_specs=(jax.P(), part), out_specs=part, check_vma=False)
        return mapped(context, batch)
