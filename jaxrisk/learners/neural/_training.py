"""What the learners that train by epochs have in common: their validation rows, and their loop."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrisk import plans
from jaxrisk._numerics.masked import weighted_mean
from jaxrisk._pytree import Tree, take
from jaxrisk.data._options import whole_number
from jaxrisk.learners._early_stopping import EarlyStopping, stop_early
from jaxrisk.learners._epochs import Info, blank_history, recorded, repeat
from jaxrisk.learners._model import is_float, nan_where
from jaxrisk.learners._rows import Rows
from jaxrisk.learners._sample import Sample
from jaxrisk.plans._random_split import tested_count

State = tuple[Tree, Tree]  # A model, and its optimizer's state.
_MOST_EPOCHS = 10**7


def checked_stopping(stopping: object) -> EarlyStopping | None:
    if stopping is not None and not isinstance(stopping, EarlyStopping):
        raise ValueError(f"early_stopping must be None or learners.EarlyStopping(), but it is {stopping!r}.")
    return stopping


def checked_epochs(epochs: int, stopping: EarlyStopping | None, history: bool) -> int:
    """With early stopping it is only a cap, and epochs that are not run cost nothing unless they are recorded."""
    return whole_number(epochs, "epochs", most=_MOST_EPOCHS if stopping is None or history else 2**31 - 1)


class Schedule(NamedTuple):
    """One replicate's training weights, and how long to train on them."""

    sample: Sample
    weight: jax.Array
    epochs: int
    stopping: EarlyStopping | None = None
    validation: Tree = None  # x, y and weight.

    @staticmethod
    def of(key: jax.Array, sample: Sample, epochs: int, stopping: EarlyStopping | None) -> "Schedule":
        if stopping is None:
            return Schedule(sample, sample.weight, epochs)
        plan, split = stopping._split(key, sample)
        n = len(sample.weight)
        size = min(n, max(sample.outer.sizes or [n]))
        if isinstance(plan, plans.HoldOut) and plan.groups is None:
            size = min(size, tested_count(plan.test, size))
        rows = Rows.of(split.test * sample.weight, size)
        validation = *take((sample.x, sample.y), rows.numbers), rows.weight
        return Schedule(sample, split.train * sample.weight, epochs, stopping, validation)

    def run(
        self,
        epoch: Callable[[State, jax.Array], State],
        loss: Callable[[Tree, Tree, Tree], jax.Array],
        start: State,
        history: bool,
    ) -> tuple[Tree, Info]:
        """The trained model. `loss(model, x, y)` validates, and gives the `history`."""

        def watched(model: Tree) -> Info:
            return (
                {"train_loss": weighted_mean(loss(model, self.sample.x, self.sample.y), self.weight)} if history else {}
            )

        def validated(model: Tree) -> jax.Array:
            x, y, weight = self.validation
            return weighted_mean(loss(model, x, y), weight)

        def advance(old: tuple[State, Info], number: jax.Array) -> tuple[State, Info]:
            state = epoch(old[0], number)
            return state, recorded(old[1], number, watched(state[0]))

        if self.stopping is None:
            blank = blank_history(jax.eval_shape(watched, start[0]), self.epochs)
            (model, _), info = repeat(advance, (start, blank), self.epochs)
            broken = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(model) if is_float(leaf)]
            info |= {"epochs": jnp.int32(self.epochs), "diverged": jnp.stack(broken).any()}
            info |= {"validation_loss": blank["train_loss"]} if history else {}
        else:
            rule = self.epochs, self.stopping.patience, self.stopping.min_delta
            model, info = stop_early(epoch, validated, start, *rule, lambda s: s[0], watched if history else None)
        return nan_where(~jnp.any(self.weight > 0), model), info
