"""What the learners that train by epochs have in common: their rows, and their loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import Tree, take
from jaxrisk.learners._early_stopping import EarlyStopping, Info, stop_early
from jaxrisk.learners._epochs import repeat
from jaxrisk.learners._model import is_float, nan_where
from jaxrisk.learners._protocol import Sample
from jaxrisk.plans._random_split import tested_count


class Rows(NamedTuple):
    """The `total` rows of positive weight, in order, then repeats of them at weight 0."""

    numbers: jax.Array
    weight: jax.Array
    total: jax.Array

    @staticmethod
    def of(weight: jax.Array, size: int) -> "Rows":
        ends, place = jnp.cumsum(weight > 0, dtype=jnp.int32), jnp.arange(size, dtype=jnp.int32)
        index = jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
        index = index[place % jnp.maximum(ends[-1], 1)]
        return Rows(index, jnp.where(place < ends[-1], weight[index], 0), ends[-1])


def most_rows(sample: Sample) -> int:
    """A bound on the number of distinct training rows."""
    n = len(sample.weight)
    return n if sample.sizes is None else min(n, max(sample.sizes))


def checked_stopping(stopping: object) -> EarlyStopping | None:
    if stopping is not None and not isinstance(stopping, EarlyStopping):
        raise ValueError(f"early_stopping must be None or learners.EarlyStopping(), but it is {stopping!r}.")
    return stopping


class Schedule(NamedTuple):
    """One replicate's training weights, and how long to train on them."""

    weight: jax.Array
    epochs: int
    stopping: EarlyStopping | None = None
    validation: Tree = None  # x, y and weight.

    @staticmethod
    def of(key: jax.Array, sample: Sample, epochs: int, stopping: EarlyStopping | None) -> "Schedule":
        if stopping is None:
            return Schedule(sample.weight, epochs)
        (plan, split), size = stopping._split(key, sample), most_rows(sample)
        if isinstance(plan, plans.HoldOut) and plan.groups is None:
            size = min(size, tested_count(plan.test, size))
        rows = Rows.of(split.test * sample.weight, size)
        validation = *take((sample.x, sample.y), rows.numbers), rows.weight
        return Schedule(split.train * sample.weight, epochs, stopping, validation)

    def run(
        self,
        epoch: Callable[[tuple[Tree, Tree], jax.Array], tuple[Tree, Tree]],
        loss: Callable[[Tree, Tree, Tree], jax.Array],
        start: tuple[Tree, Tree],
    ) -> tuple[Tree, Info]:
        """The trained model. `epoch` advances a model and its optimizer's state; `loss(model, x, y)` validates."""
        if self.stopping is None:
            model = repeat(epoch, start, self.epochs)[0]
            broken = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(model) if is_float(leaf)]
            info = {"epochs": jnp.int32(self.epochs), "diverged": jnp.stack(broken).any()}
        else:
            x, y, weight = self.validation
            model, info = stop_early(
                epoch,
                lambda model: weighted_mean(loss(model, x, y), weight),
                start,
                self.epochs,
                self.stopping.patience,
                self.stopping.min_delta,
                kept=lambda state: state[0],
            )
        return nan_where(~jnp.any(self.weight > 0), model), info
