"""The stages of a replicate (draw, fit, score), and how a batch of replicates goes through them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxrisk._numerics.blocks import Block, block_rows, over_blocks
from jaxrisk._numerics.branching import fall_back, in_turn
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.derivatives import fixed_unless
from jaxrisk._pytree import Tree
from jaxrisk.engine._packing import packed
from jaxrisk.engine._tally import Output, Tally, Totals, add_batch, add_block, empty_totals, without_keys, zeros

_FEW_BATCHES = 64  # The sums of so short a range need no compensation.


class Fitting(Protocol):
    """A pytree with the stages before scoring."""

    def draw(self, replicate: jax.Array) -> Tree: ...

    def fit(self, drawn: Tree) -> tuple[Tree, jax.Array | None]:
        """The fit, and whether it is exact; None if it always is."""

    def refit(self, drawn: Tree) -> Tree:
        """The plain path, for a fit that is not."""

    @property
    def numpy_refits(self) -> int:
        """How many of a run's refits are quicker in NumPy than a program is to compile. 0 unless they can run there."""


class BlockScorer:
    """A score stage that walks many rows in blocks, so that no batch of replicates holds a number for each."""

    @property
    def rows(self) -> int:
        raise NotImplementedError

    def block(self, block: Block, drawn: Tree, fit: Tree) -> Output:
        """`sums` and `buckets` have one entry for each row of the block. `kept` is added up over the blocks."""
        raise NotImplementedError

    def finish(self, sums: Tree, drawn: Tree, fit: Tree) -> Tree:
        """What is kept of a replicate, from those sums."""
        raise NotImplementedError

    def __call__(self, drawn: Tree, fit: Tree) -> Output:
        output = self.block(Block(jnp.int32(0), jnp.ones(self.rows, bool)), drawn, fit)
        return output._replace(kept=self.finish(output.kept, drawn, fit))


class Fitted(NamedTuple):
    drawn: Tree
    fit: Tree
    inexact: jax.Array | None  # None if no replicate can be.


@jit()
def fit_one(fitting: Fitting, replicate: jax.Array) -> Fitted:
    """The jit lets sizing and batching share one trace of the user's code."""
    drawn = fitting.draw(replicate)
    fit, exact = fitting.fit(drawn)
    return Fitted(drawn, fit, None if exact is None else jnp.logical_not(exact))


def refit_one(fitting: Fitting, fitted: Fitted) -> Fitted:
    if fitted.inexact is None:
        return fitted
    return fitted._replace(fit=fall_back(fitted.inexact, fitted.fit, type(fitting).refit, fitting, fitted.drawn))


@jit()
def score_one(score: Callable[..., Output], subject: Fitted | jax.Array) -> Output:
    output = score(subject.drawn, subject.fit) if isinstance(subject, Fitted) else score(subject)
    return output._replace(kept=without_keys(output.kept))


class Layout(NamedTuple):
    """All that compiled code knows about the size of a run."""

    size: int  # Replicates in a batch, over all devices.
    batches: int  # The most batches in a range.
    buckets: int
    devices: tuple[jax.Device, ...]  # Empty for the default one.
    for_host: bool = False  # The host reads the tally: what is kept is `packed`, and is not blanked past its end.
    in_turn: bool = False  # The members of a batch are mapped one after another.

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
        mapped = jax.vmap(in_turn(fn) if self.in_turn else fn, (None, 0))
        part = jax.P("replicates")
        if self.devices:
            # The check of varying axes would reject ordinary scans in users' code.
            mesh = self.sharding().mesh
            mapped = jax.shard_map(mapped, mesh=mesh, in_specs=(jax.P(), part), out_specs=part, check_vma=False)
        return mapped(context, batch)


def _block_of(context: tuple[BlockScorer, Block], fitted: Fitted) -> Output:
    return context[0].block(context[1], fitted.drawn, fitted.fit)


def _finished(scorer: BlockScorer, member: tuple[Tree, Fitted]) -> Output:
    return Output(kept=without_keys(scorer.finish(member[0], *member[1][:2])))


def add_scores(
    layout: Layout,
    totals: Totals,
    score: Callable[..., Output],
    subjects: Tree,
    first: jax.Array,
    stop: jax.Array,
    matters: jax.Array | None = None,
) -> Totals:
    """Score a batch, and add it as `add_batch` does. If `matters` is given, only those members have a derivative."""

    def add(totals: Totals, batch: Output, buckets: int) -> Totals:
        kept = jax.vmap(packed, axis_size=layout.size)(batch.kept) if layout.for_host else batch.kept
        return add_batch(totals, batch._replace(kept=kept), layout.size, buckets, first, stop, not layout.for_host)

    def mapped(*arguments: Tree) -> Output:
        return layout.map(*arguments) if matters is None else fixed_unless(matters, layout.map(*arguments))

    if not isinstance(score, BlockScorer):
        return add(totals, mapped(score_one, score, subjects), layout.buckets)

    def step(state: tuple[Tally, Tree], block: Block) -> tuple[Tally, Tree]:
        part = mapped(_block_of, (score, block), subjects)
        return add_block(state[0], part, block.start, first, stop), jax.tree.map(jnp.add, state[1], part.kept)

    size = block_rows()
    shapes = jax.eval_shape(lambda: layout.map(_block_of, (score, Block(first, jnp.ones(size, bool))), subjects).kept)
    tally, sums = over_blocks(step, (totals.tally, zeros(shapes)), score.rows, size)
    rest = Totals(tally._replace(sums=(), buckets=()), ((), ()))
    rest = add(rest, mapped(_finished, score, (sums, subjects)), 1)
    return totals._replace(tally=rest.tally._replace(sums=tally.sums, buckets=tally.buckets))


def no_scores(layout: Layout, score: Callable[..., Output], subject: Tree, room: int) -> Totals:
    """Totals with `room` for so many replicates, each of which is like `subject`."""
    shapes = score_one.eval_shape(score, subject)
    if layout.for_host:
        shapes = shapes._replace(kept=jax.eval_shape(packed, shapes.kept))
    totals = empty_totals(shapes, room, layout.size, layout.buckets)
    if layout.for_host and layout.batches <= _FEW_BATCHES:
        totals = totals._replace(lost=(None, None))
    if isinstance(score, BlockScorer):  # It has too few replicates to need compensation, and no use for spare rows.
        return Totals(totals.tally._replace(buckets=zeros(shapes.buckets, layout.buckets)), None)
    return totals
