"""The minibatches that a replicate's sample would have if it were written out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrisk._numerics.masked import ratio
from jaxrisk.learners._rows import Rows, copies
from jaxrisk.learners.neural._training import Schedule
from jaxrisk.plans._random import seed_of, shuffled, stream_of


class Batch(NamedTuple):
    rows: jax.Array
    weight: jax.Array  # Each row's share in the step's loss.


class Batches(NamedTuple):
    """Shapes are fixed, so a batch is filled up with rows of weight 0. Drawn at random, they bias no statistic."""

    rows: Rows
    absent: jax.Array | None  # For each row of the data: its weight if that is 0, and else a constant 0.
    seed: jax.Array
    width: int
    steps: int  # The most that any replicate takes in an epoch.
    fewest: int  # No replicate has fewer rows.

    @staticmethod
    def of(key: jax.Array, schedule: Schedule, batch_size: int | None) -> "Batches":
        sample = schedule.sample
        weight = schedule.weight
        n = len(schedule.weight)
        # A bootstrap of unequal groups may draw more rows than there are. Spare steps cost nothing, but spare rows do.
        size = max(sample.outer.sizes or [2 * n if sample.outer.given is not None and (batch_size or n) < n else n])
        rows = Rows.of(weight, size, copies(sample, weight))
        width = min(batch_size or size, size)
        # Relative to the mean over all rows: a batch's own mean would cancel the weights of a small batch.
        scale = ratio(rows.total.astype(weight.dtype), weight.sum(), 0)
        absent = None if sample.outer.sizes else jnp.where(weight > 0, 0, weight) * scale
        fewest = 0 if schedule.stopping else min(sample.outer.sizes or [0])
        return Batches(
            rows._replace(weight=rows.weight * scale), absent, seed_of(key), width, -(-size // width), fewest
        )

    @property
    def _count(self) -> jax.Array:
        return jnp.maximum(self.rows.total, 1)

    @property
    def needed(self) -> jax.Array:
        """This replicate's steps."""
        return -(-self._count // self.width)

    @property
    def all_needed(self) -> bool:
        return self.fewest > (self.steps - 1) * self.width

    def _shuffled(self, epoch: jax.Array, place: jax.Array) -> jax.Array:
        return shuffled(stream_of(self.seed, epoch), place % self._count, self._count)

    def whole(self, epoch: jax.Array) -> Batch:
        """All rows as one batch."""
        rows = self.rows.numbers
        place = jnp.arange(len(self.rows.numbers), dtype=jnp.int32)
        if self.fewest < len(rows):
            rows = jnp.where(place < self._count, rows, rows[self._shuffled(epoch, place)])
        return Batch(rows, self.rows.weight / self._count)

    def of_epoch(self, epoch: jax.Array) -> Batch:
        """Stacked."""
        place = jnp.arange(self.steps * self.width, dtype=jnp.int32).reshape(self.steps, self.width)
        order = self._shuffled(epoch, place)
        real = place < self._count
        weight = jnp.where(real, self.rows.weight[order], 0) / jnp.maximum(real.sum(axis=1, keepdims=True), 1)
        return Batch(self.rows.numbers[order], weight)

    def absent_at(self, epoch: jax.Array, step: jax.Array | int) -> Batch | None:
        """The share of the rows of weight 0 in a step. Successive steps take turns at the parts of the data."""
        if self.absent is None:
            return None
        n = len(self.absent)
        parts = -(-n // self.width)
        rows = (epoch * self.needed + step) % parts + parts * jnp.arange(-(-n // parts))
        return Batch(rows % n, jnp.where(rows < n, self.absent[rows % n], 0) * parts / self._count)
