"""The reduce stage: running totals of what replicates give, on the device and on the host."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Count, Tree, by_row, is_key, pytree, static

_LARGE = 2**16


class Output(NamedTuple):
    """What one replicate gives. Each part is a tree of arrays."""

    sums: Tree = ()  # Added up over all replicates.
    buckets: Tree = ()  # Added up within buckets: replicate b falls in bucket b mod G.
    kept: Tree = ()  # Stacked.


class Outer(NamedTuple):
    """Among `sums`: the outer product of two vectors. A batch adds it as one matrix product."""

    left: jax.Array
    right: jax.Array


class Droppable:
    """Among `kept`: a part that says whether its replicate has `failed`, and whether to `drop` it if so."""

    failed: jax.Array
    drop: bool


class Tally(NamedTuple):
    """The outputs of the first `used` replicates. Past those, `kept` is NaN, or 0 if it is not floating."""

    sums: Tree
    buckets: Tree  # Row r belongs to bucket r mod G: read it through `folded`.
    kept: Tree
    used: Any


class Totals(NamedTuple):
    tally: Tally
    lost: Tree  # What rounding has dropped from the sums and the buckets so far.


@pytree
class _KeyData:
    """A random key as plain integers, which can be blanked and stored like any other kept value."""

    data: jax.Array
    impl: Any = static()


def without_keys(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: _KeyData(jax.random.key_data(a), jax.random.key_impl(a)) if is_key(a) else a, tree)


def with_keys(tree: Tree) -> Tree:
    def restored(leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf.data, impl=leaf.impl) if isinstance(leaf, _KeyData) else leaf

    return jax.tree.map(restored, tree, is_leaf=lambda leaf: isinstance(leaf, _KeyData))


def folded(rows: jax.Array, buckets: int) -> jax.Array:
    """Row `r` added to row `r % buckets`."""
    xp = namespace(rows)
    if len(rows) % buckets:
        rows = xp.pad(rows, [(0, -len(rows) % buckets)] + [(0, 0)] * (rows.ndim - 1))
    if len(rows) == buckets:
        return rows
    layers = rows.reshape(len(rows) // buckets, -1)
    # On CPU, XLA's product is several times faster than the sum that it equals.
    total = layers.sum(axis=0) if xp is np else dot(jnp.ones(len(layers), rows.dtype), layers)
    return total.reshape(buckets, *rows.shape[1:])


def _blank(dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)


def blanks(shapes: Tree, count: int, xp: ModuleType = np) -> Tree:
    return jax.tree.map(lambda s: xp.full((count, *s.shape), _blank(s.dtype)), shapes)


def zeros(shapes: Tree, *lead: int, xp: ModuleType = jnp) -> Tree:
    return jax.tree.map(lambda s: xp.zeros((*lead, *s.shape), s.dtype), shapes)


def _of_sums(plain: Callable[[Any], Any], outer: Callable[[Any, Any], Any], sums: Tree) -> Tree:
    return jax.tree.map(
        lambda term: outer(*term) if isinstance(term, Outer) else plain(term),
        sums,
        is_leaf=lambda node: isinstance(node, Outer),
    )


def _totalled(sums: Tree) -> Tree:
    """The shapes of the totals."""
    return _of_sums(lambda s: s, lambda a, b: jax.ShapeDtypeStruct(a.shape + b.shape, a.dtype), sums)


def _width(size: int, buckets: int) -> int:
    """The rows to which a batch adds. Folding one that does not fill whole rounds of buckets would cost more."""
    return size if size % buckets else buckets


def empty_totals(shapes: Output, room: int, size: int, buckets: int) -> Totals:
    """For `room` replicates, padding included. Spare rows let a batch add to its buckets without wrapping round."""
    rows = zeros(shapes.buckets, min(room, buckets + _width(size, buckets)))
    tally = Tally(zeros(_totalled(shapes.sums)), rows, blanks(shapes.kept, room, jnp), jnp.int32(0))
    # Buckets are large, and a few hundred terms each add up well enough unaided.
    return Totals(tally, (tally.sums, rows if room > 256 * max(size, buckets) else None))


def _added(old: Tree, terms: Tree, lost: Tree) -> tuple[Tree, Tree]:
    """Kahan's summation, unless `lost` is None: a plain float32 sum of 1e7 terms is off by several per cent."""
    if lost is None:
        return jax.tree.map(jnp.add, old, terms), None
    terms = jax.tree.map(jnp.add, terms, lost)
    new = jax.tree.map(jnp.add, old, terms)
    fixed = lax.stop_gradient((terms, old, new))  # Or a gradient would store the totals after every batch.
    return new, jax.tree.map(lambda t, a, b: jnp.where(jnp.isfinite(b), t - (b - a), 0), *fixed)


def written(tree: Tree, parts: Tree, row: Count) -> Tree:
    return jax.tree.map(lambda leaf, part: lax.dynamic_update_slice_in_dim(leaf, part, row, 0), tree, parts)


def add_batch(
    totals: Totals, batch: Output, size: int, buckets: int, first: jax.Array, stop: jax.Array, blanks_rest: bool
) -> Totals:
    """Add a batch that begins at place `first` of the totals, leaving out the places from `stop` on."""
    chex.assert_tree_shape_prefix(batch, (size,))
    tally, lost = totals
    real = jnp.arange(size) < stop - first
    row = first % buckets
    width = _width(size, buckets)

    def masked(leaf: jax.Array, fill: ArrayLike = 0) -> jax.Array:
        return jnp.where(by_row(real, leaf), leaf, fill)

    terms = _of_sums(lambda a: masked(a).sum(axis=0, dtype=a.dtype), lambda a, b: dot(masked(a).T, b), batch.sums)
    sums, lost_sums = _added(tally.sums, terms, lost[0])
    old, old_lost = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, row, width), (tally.buckets, lost[1]))
    new = _added(old, jax.tree.map(lambda leaf: folded(masked(leaf), width), batch.buckets), old_lost)
    rows, lost_rows = written((tally.buckets, lost[1]), new, row)
    kept = jax.tree.map(lambda leaf: masked(leaf, _blank(leaf.dtype)), batch.kept) if blanks_rest else batch.kept
    kept = written(tally.kept, kept, first)
    return Totals(Tally(sums, rows, kept, first + jnp.minimum(size, stop - first)), (lost_sums, lost_rows))


def add_block(tally: Tally, part: Output, start: jax.Array, first: jax.Array, stop: jax.Array) -> Tally:
    """Add a batch's sums and buckets for the rows of the data from `start` on. Its places are as in `add_batch`."""

    def added(total: jax.Array, terms: jax.Array) -> jax.Array:
        places = first + jnp.arange(len(terms), dtype=jnp.int32)
        table = jnp.atleast_2d(total)
        member = (places % len(table) == jnp.arange(len(table))[:, None]) & (places < stop)
        new = lax.dynamic_slice_in_dim(table, start, terms.shape[1], 1) + dot(member.astype(terms.dtype), terms)
        return lax.dynamic_update_slice_in_dim(table, new, start, 1).reshape(total.shape)

    sums, buckets = jax.tree.map(added, tally[:2], part[:2])
    return tally._replace(sums=sums, buckets=buckets)


def host_tally(shapes: Output, count: int, buckets: int) -> Tally:
    """An empty tally in NumPy. Its sums have 64 bits, but for buckets that are large and get few terms."""

    def wide(tree: Tree, *lead: int) -> Tree:
        return jax.tree.map(lambda s: np.zeros((*lead, *s.shape), np.result_type(s.dtype, np.int64)), tree)

    large = any(leaf.size > _LARGE for leaf in jax.tree.leaves(shapes.buckets))
    rows = zeros(shapes.buckets, buckets, xp=np) if large else wide(shapes.buckets, buckets)
    return Tally(wide(_totalled(shapes.sums)), rows, blanks(shapes.kept, count), 0)


def add_range(tally: Tally, part: Tally) -> Tally:
    """Add, in place, the tally of the replicates that come next."""
    first = tally.used
    stop = tally.used + int(part.used)

    def add_buckets(total: np.ndarray, rows: np.ndarray) -> None:
        row = first % len(total)
        rows = rows[: stop - first]
        while width := min(len(rows), len(total) - row):
            total[row : row + width] += rows[:width]
            row = 0
            rows = rows[width:]

    jax.tree.map(lambda total, term: np.add(total, term, out=total), tally.sums, part.sums)
    jax.tree.map(add_buckets, tally.buckets, part.buckets)
    jax.tree.map(lambda kept, new: np.copyto(kept[first:stop], new[: stop - first]), tally.kept, part.kept)
    return tally._replace(used=stop)
