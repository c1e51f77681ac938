"""Splits that the user brings."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import is_traced, pytree, replace, static
from jaxrisk.data._labels import Ids
from jaxrisk.plans._plan import Plan
from jaxrisk.plans._units import Units, runs


def _padded(lists: Iterable[Any], name: str) -> tuple[Any, list[int]]:
    """Index arrays as the rows of one matrix, filled up with -1, and their lengths."""
    if not isinstance(lists, Iterable):
        raise ValueError(f"{name} must be a list with an array of row numbers for each replicate, but it is {lists!r}.")
    rows = []
    for b, entry in enumerate(lists):
        row = entry if is_traced(entry) else np.asarray(entry)
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise ValueError(
                f"{name}[{b}] must be an array of row numbers, but has type {row.dtype} and shape {row.shape}. "
                "Pass a list with one such array for each replicate; np.flatnonzero converts a mask."
            )
        if not is_traced(row) and row.size and not 0 <= row.min() <= row.max() < 2**31:
            raise ValueError(f"{name}[{b}] holds {row.min()}..{row.max()}. Row numbers count up from 0.")
        rows.append(row.astype(np.int32))
    if not rows:
        raise ValueError(f"{name} holds no replicates.")
    lengths = [len(row) for row in rows]
    xp: Any = jnp if is_traced(rows) else np
    width = max(*lengths, 1)
    return xp.stack([xp.pad(row, (0, width - len(row)), constant_values=-1) for row in rows]), lengths


def _time_gap(train: Any, test: Any, groups: Any) -> int | None:
    """If training moves on from split to split, and always ends before testing begins: the fewest rows between.

    With concrete `groups`, it counts their stretches.
    """
    if is_traced((train, test)) or np.ptp(last := train.max(axis=1)) == 0:
        return None
    if test is None:
        from_start = (len(np.unique(rows[rows >= 0])) == end + 1 for rows, end in zip(train, last, strict=True))
        return 0 if all(from_start) else None
    first = np.where(test < 0, np.iinfo(test.dtype).max, test).min(axis=1)
    if np.any(first <= last):
        return None
    if groups is not None and not is_traced(groups):
        first, last = (runs(groups).take(rows, mode="clip") for rows in (first, last))
    return max(int(np.min(first - last)) - 1, 0)


@pytree
class Explicit(Plan):
    """Given splits. Make one with `from_indices` or `from_splitter`."""

    _train: Any
    _test: Any
    _lengths: tuple[int, ...] = static()
    groups: Ids = None
    _gap: int | None = static(default=None)

    _takes_groups = False

    @staticmethod
    def from_indices(train: Iterable[Any], test: Iterable[Any] | None = None, groups: Ids = None) -> "Explicit":
        """A plan of the given rows.

        Args:
            train: an array of row numbers for each replicate. Repeats count.
            test: the same; by default the rows that are not in `train`.
            groups: `(n,)` ids that the splits keep whole. Plans inside a learner then keep them whole too.

        Returns:
            The plan.

        >>> Explicit.from_indices([[0, 0, 2]]).splits(jax.random.key(0), 4).test.tolist()
        [[0.0, 1.0, 0.0, 1.0]]
        """
        trains, lengths = _padded(train, "train")
        if 0 in lengths:
            raise ValueError(f"train[{lengths.index(0)}] is empty. Every replicate needs rows to train on.")
        tests = None if test is None else _padded(test, "test")[0]
        if tests is not None and len(tests) != len(trains):
            raise ValueError(f"train has {len(trains)} replicates but test has {len(tests)}.")
        plan = Explicit(trains, tests, tuple(sorted(set(lengths))), groups)
        plan._code_ids()
        return replace(plan, _gap=_time_gap(trains, tests, plan.groups))

    @staticmethod
    def from_splitter(splitter: Any, x: Any, y: Any = None, groups: Ids = None) -> "Explicit":
        """A plan of the splits that a scikit-learn splitter yields.

        Args:
            splitter: anything with `split(x, y, groups)`.
            x: passed on to it.
            y: likewise.
            groups: likewise. Plans inside a learner keep them whole.

        Returns:
            The plan.
        """
        if isinstance(splitter, str) or not hasattr(splitter, "split"):
            raise ValueError(f"splitter must have a split method, as scikit-learn's KFold() does: got {splitter!r}.")
        splits = list(splitter.split(x, y, groups))
        return Explicit.from_indices([train for train, _ in splits], [test for _, test in splits], groups)

    @property
    def _draws_samples(self) -> bool:
        return True

    def _count(self, n: int) -> int:
        return len(self._train)

    def _sizes(self, n: int) -> tuple[int, ...]:
        for name, rows in (("train", self._train), ("test", self._test)):
            if rows is not None and not is_traced(rows) and np.max(np.asarray(rows)) >= n:
                raise ValueError(f"The plan's {name} indices reach {np.max(rows)}, but the data has {n} rows.")
        return self._lengths

    def _draw(self, seed: jax.Array, units: Units, replicate: jax.Array) -> tuple[jax.Array, jax.Array]:
        def counts(table: jax.Array) -> jax.Array:
            zeros = jnp.zeros_like(units.rank)
            return zeros.at[table[replicate]].add(1, mode="drop", wrap_negative_indices=False)

        train = counts(self._train)
        return train, train == 0 if self._test is None else counts(self._test)
