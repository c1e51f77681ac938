"""Plans in which every row is tested exactly once in each pass."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import assign, is_traced, pytree, static
from jaxrisk.data._labels import Ids
from jaxrisk.data._options import one_of, whole_number
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._random import shuffled, stream_of
from jaxrisk.plans._units import Units


@pytree
class KFold(Plan):
    """Cut the rows into parts of nearly equal size, and test each once.

    With both strata and groups, a group counts towards the stratum that most of its rows have. A class that leads in no
    group is shared out by its number of rows.

    Args:
        folds: the number of parts.
        repeats: the number of passes, each with other parts.
        shuffle: if False, the parts follow the order of the rows.
        strata: `(n,)` classes or a quantity. Each test set gets its share of each class, or of each bin of the
            quantity.
        groups: `(n,)` ids of rows that belong together. They stay whole, and sizes count groups.

    References:
        Geisser (1975), "The predictive sample reuse method with applications".

    >>> KFold(3).splits(jax.random.key(0), 7).test.sum(axis=1).tolist()
    [3.0, 2.0, 2.0]
    """

    folds: int = static(default=10)
    repeats: int = static(default=1)
    shuffle: bool = static(default=True)
    strata: Ids = None
    groups: Ids = None
    _is_default: bool = static(default=False, init=False, repr=False)

    _count_field = "repeats"

    def __post_init__(self) -> None:
        assign(self, folds=whole_number(self.folds, "folds", 2), repeats=whole_number(self.repeats, "repeats"))
        if self.repeats > 1 and not self.shuffle:
            raise ValueError("With shuffle=False all repeats would be the same. Shuffle, or set repeats=1.")
        assign(self, _is_default=False)
        self._code_ids()

    @property
    def _parts(self) -> int:
        return self.folds

    def _count(self, n: int) -> int:
        return self.folds * self.repeats

    def _train_units(self, units: int) -> set[int]:
        if units < self.folds:
            raise self._too_few(units, f"something to test in each of {self.folds} folds")
        return {units - units // self.folds, units + -units // self.folds}

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        test = self._tests(seed, units, *jnp.divmod(replicate, self.folds))
        return ~test, test

    def _tests(self, seed: jax.Array, units: Units, repeat: jax.Array, fold: jax.Array) -> jax.Array:
        """The rows of a fold, or for a column of folds those of each."""
        rank = shuffled(stream_of(seed, repeat), units.rank, units.size, units.start) if self.shuffle else units.rank

        def before(fold: jax.Array) -> jax.Array:
            """How many of a stratum's units the earlier folds get, if all units are dealt out in turn."""
            ends = units.start, units.start + units.size
            first, last = (end // self.folds * fold + jnp.minimum(end % self.folds, fold) for end in ends)
            return last - first

        return (before(fold) <= rank) & (rank < before(fold + 1))


@pytree
class LeaveOneOut(Plan):
    """Test each row alone. For bare `ridge` and `kernel_ridge`, that takes one fit.

    Args:
        groups: `(n,)` ids of rows that belong together. Each group is then tested alone.
        approximate: take one Newton step from the fit on all rows, and refit only the rows whose step is large. It
            serves the linear learners and a convex `minimize`, in time and memory that are linear in the rows.

    References:
        - Stone (1974), "Cross-validatory choice and assessment of statistical predictions".
        - Rad and Maleki (2020), "A scalable estimate of the out-of-sample prediction error via approximate
          leave-one-out cross-validation".

    >>> LeaveOneOut(groups=["b", "a", "b"]).splits(jax.random.key(0), 3).test.tolist()
    [[0.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    """

    groups: Ids = None
    approximate: bool = static(default=False, kw_only=True)
    # Traced groups cannot be counted, so they get a replicate for each row, and the spare ones test nothing.
    _group_count: int | None = static(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if one_of(self.approximate, "approximate", (False, True)) and self.groups is not None:
            raise ValueError("approximate=True leaves out single rows. For groups, use the exact LeaveOneOut.")
        self._code_ids()
        known = self.groups is not None and not is_traced(self.groups)
        assign(self, _group_count=int(np.max(self.groups)) + 1 if known else None)

    def _count(self, n: int) -> int:
        return self._group_count or n

    def _train_units(self, units: int) -> set[int]:
        if units < 2:
            raise self._too_few(units, "one to test and one to train on")
        return {units - 1}

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        test = units.position == replicate
        return ~test, test
