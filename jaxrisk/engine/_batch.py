"""One batch of replicates, and how it is added to the running totals."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Tree, by_row, pytree, static


class Output(NamedTuple):
    """What one replicate gives. Each part is a tree of arrays."""

    sums: Tree = ()  # Added up over all replicates.
    buckets: Tree = ()  # Added up within buckets: replicate b falls in bucket b mod G.
    kept: Tree = ()  # Stacked.


class Tally(NamedTuple):
    """The outputs of the first `used` replicates. Past those, `kept` is NaN, or 0 if it is not floating."""

    sums: Tree
    buckets: Tree
    kept: Tree
    used: jax.Array


class Totals(NamedTuple):
    tally: Tally  # With spare room in `kept`, so that a last, partial batch can be written whole.
    lost: Tree  # What rounding has dropped from the sums and the buckets so far.


class Program(NamedTuple):
    """Everything about a run that its compiled code depends on."""

    step: Callable[[Any, jax.Array], Output]
    replicates: int
    size: int  # Replicates in a batch, over all devices.
    buckets: int
    devices: tuple[Any, ...] | None


@pytree
class _KeyData:
    """A random key as plain integers, which can be blanked and merged like any other kept value."""

    data: jax.Array
    impl: Any = static()

    @staticmethod
    def of(leaf: Any) -> Any:
        is_key = jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)
        return _KeyData(jax.random.key_data(leaf), jax.random.key_impl(leaf)) if is_key else leaf


def with_keys(tally: Tally) -> Tally:
    def restored(leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf.data, impl=leaf.impl) if isinstance(leaf, _KeyData) else leaf

    return tally._replace(kept=jax.tree.map(restored, tally.kept, is_leaf=lambda leaf: isinstance(leaf, _KeyData)))


def _blank(dtype: Any) -> Any:
    return np.asarray(np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)


def start(program: Program, shapes: Output, xp: Any) -> Totals:
    """Empty totals, as arrays of `xp`."""

    def zeros(tree: Tree, *lead: int) -> Tree:
        return jax.tree.map(lambda s: xp.zeros((*lead, *s.shape), s.dtype), tree)

    kept = jax.tree.map(lambda s: xp.full((program.replicates + program.size, *s.shape), _blank(s.dtype)), shapes.kept)
    tally = Tally(zeros(shapes.sums), zeros(shapes.buckets, program.buckets), kept, xp.zeros((), np.int32))
    # Buckets are large, and a few hundred terms each add up well enough unaided.
    long = program.replicates > 256 * program.buckets
    return Totals(tally, (zeros(shapes.sums), zeros(shapes.buckets, program.buckets) if long else None))


def finish(program: Program, totals: Totals) -> Tally:
    return totals.tally._replace(kept=jax.tree.map(lambda leaf: leaf[: program.replicates], totals.tally.kept))


@jax.jit(static_argnums=0)
def one_replicate(step: Callable[[Any, jax.Array], Output], context: Tree, index: jax.Array) -> Output:
    """The jit lets sizing and batching share one trace of the user's code."""
    out = step(context, index)
    return out._replace(kept=jax.tree.map(_KeyData.of, out.kept))


def _reduced(program: Program, context: Tree, index: jax.Array, stop: jax.Array) -> Output:
    """Consecutive replicates: those before `stop`, summed, bucketed and stacked."""
    # Padding repeats a real replicate, so that it brings no new NaN into a gradient.
    out = jax.vmap(lambda b: one_replicate(program.step, context, b))(jnp.minimum(index, program.replicates - 1))

    def masked(leaf: jax.Array, fill: Any = 0) -> jax.Array:
        return jnp.where(by_row(index < stop, leaf), leaf, fill)

    def bucketed(leaf: jax.Array) -> jax.Array:
        padding = [(0, -len(leaf) % program.buckets)] + [(0, 0)] * (leaf.ndim - 1)
        layers = jnp.pad(masked(leaf), padding).reshape(-1, program.buckets * leaf[0].size)
        # On CPU this product is several times faster than the sum that it equals.
        total = dot(jnp.ones(len(layers), leaf.dtype), layers).reshape(program.buckets, *leaf.shape[1:])
        # Runs pause only at multiples of 100, so whole layers begin with bucket 0.
        if len(leaf) % program.buckets == 100 % program.buckets == 0:
            return total
        return jnp.roll(total, index[0], axis=0)

    return Output(
        jax.tree.map(lambda leaf: masked(leaf).sum(axis=0, dtype=leaf.dtype), out.sums),
        jax.tree.map(bucketed, out.buckets),
        jax.tree.map(lambda leaf: masked(leaf, _blank(leaf.dtype)), out.kept),
    )


def mesh_of(program: Program) -> Mesh:
    return Mesh(np.array(program.devices), ("replicates",))


def _across_devices(program: Program, context: Tree, index: jax.Array, stop: jax.Array) -> Output:
    def part(context: Tree, index: jax.Array, stop: jax.Array) -> Output:
        out = _reduced(program, context, index, stop)
        kept = lax.all_gather(out.kept, "replicates", tiled=True)
        return Output(lax.psum(out.sums, "replicates"), lax.psum(out.buckets, "replicates"), kept)

    mesh, whole = mesh_of(program), PartitionSpec()
    specs = (whole, PartitionSpec("replicates"), whole)
    # The check of varying axes would reject ordinary scans in users' code.
    return jax.shard_map(part, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)(context, index, stop)


def _added(old: Tree, terms: Tree, lost: Tree) -> tuple[Tree, Tree]:
    """Kahan's summation, unless `lost` is None: a plain float32 sum of 1e7 terms is off by several per cent."""
    if lost is None:
        return jax.tree.map(jnp.add, old, terms), None
    terms = jax.tree.map(jnp.add, terms, lost)
    new = jax.tree.map(jnp.add, old, terms)
    return new, jax.tree.map(lambda t, a, b: jnp.where(jnp.isfinite(b), t - (b - a), 0), terms, old, new)


def add_batch(program: Program, context: Tree, totals: Totals, first: jax.Array, stop: jax.Array) -> Totals:
    """Run the batch that begins with replicate `first`, leaving out those from `stop` on."""
    index = first + jnp.arange(program.size, dtype=jnp.int32)
    out = (_across_devices if program.devices else _reduced)(program, context, index, stop)
    tally = totals.tally
    new, lost = zip(*map(_added, tally[:2], out[:2], totals.lost), strict=True)
    kept = jax.tree.map(lambda all_, new: lax.dynamic_update_slice_in_dim(all_, new, first, 0), tally.kept, out.kept)
    used = jnp.minimum(first + program.size, stop).astype(jnp.int32)
    return Totals(Tally(new[0], new[1], kept, used), lost)
