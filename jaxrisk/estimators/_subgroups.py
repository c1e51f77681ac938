"""The same result for each subgroup of the rows, from the same fits."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._numerics.compiling import awaited
from jaxrisk._numerics.host import namespace
from jaxrisk._pytree import is_traced, pytree, replace
from jaxrisk._report import Columns, Results, cell
from jaxrisk.data._labels import Ids, levels_of
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._scoring import Scorer, Scores

_MOST_LEVELS = 100


class Estimate(NamedTuple):
    """A line of a table of subgroups. The limits are NaN if there is no interval."""

    measure: str
    estimate: Any
    low: Any
    high: Any


def estimates_of(result: Any) -> list[Estimate]:
    if not isinstance(result, Results):
        return result._estimates()
    return [line._replace(measure=str(name)) for name, each in result.items() for line in each._estimates()]


def counts_of(result: Any) -> tuple[Any, Any]:
    """Its rows and its events."""
    first = next(iter(result.values())) if isinstance(result, Results) else result
    return first.rows, first.events


@jax.tree_util.register_pytree_with_keys_class
class Subgroups(Results):
    """The `by` of a result: a dict of each level's result, which shows itself as one table."""

    @property
    def _heading(self) -> str:
        return "By subgroup"

    def _table(self) -> Columns:
        lines = [(str(level), *counts_of(each), *line) for level, each in self.items() for line in estimates_of(each)]
        table = dict(
            zip(("level", "rows", "events", *Estimate._fields), map(list, zip(*lines, strict=True)), strict=True)
        )
        return {heading: column for heading, column in table.items() if column[0] is not None}

    def _cell(self, value: object) -> str:
        return "-" if cell(value) == "nan" else cell(value)

    def _notes(self) -> list[str]:
        lines = [(level, line) for level, each in self.items() for line in estimates_of(each)]
        small = [f"{line.measure} in {level}" for level, line in lines if np.isnan(line.estimate).all()]
        has_horizon = getattr(next(iter(self.values())), "horizon", None) is not None
        lack = "too few events, or too short a follow-up" if has_horizon else "too few of a class"
        return [f"There are too few rows, or {lack}, for {', '.join(small)}."] * bool(small)

    def __repr__(self) -> str:
        return super(Results, self).__repr__()


def subgroups(by: Ids, weight: jax.Array) -> dict[Any, np.ndarray]:
    """For each level, the rows that have it. Without `by` there are none."""
    if by is None:
        return {}
    if is_traced(by):
        raise ValueError("by names the subgroups, so it cannot be traced. Close over it.")
    levels, codes = levels_of(by, "by")
    if len(codes) != len(weight):
        raise ValueError(f"by has {len(codes)} entries but the data has {len(weight)} rows. Give one for each row.")
    if len(levels) > _MOST_LEVELS:
        raise ValueError(f"by has {len(levels):,} levels, and its limit is {_MOST_LEVELS}. Cut a quantity into bands.")
    counts = True if is_traced(weight) else np.asarray(weight) > 0
    return {level: codes == code for code, level in enumerate(levels) if np.any(counts & (codes == code))}


def within(weight: jax.Array, rows: np.ndarray) -> jax.Array:
    return (weight if is_traced(weight) else np.asarray(weight)) * rows


def counted(flags: Any, weight: Any) -> jax.Array:
    """Among the rows of positive weight."""
    flags, weight = (flags, weight) if is_traced((flags, weight)) else map(np.asarray, (flags, weight))
    return jax.device_put(namespace(flags, weight).sum(flags & (weight > 0), dtype=np.int32))


@pytree
class LevelScorer:
    """A score stage for all levels at once, which then share what a measure makes of the predictions alone."""

    like: Scorer
    weights: jax.Array
    measures: tuple[Measure, ...]  # Their leaves are stacked.

    @staticmethod
    def of(scorers: Sequence[Scorer]) -> "LevelScorer":
        def stacked(*leaves: Any) -> Any:
            return jax.numpy.stack(leaves) if is_traced(leaves) else np.stack(leaves)

        weights, measures = jax.tree.map(stacked, *awaited([(scorer.weight, scorer.measures) for scorer in scorers]))
        # The engine drops a replicate by the scores of all rows.
        return LevelScorer(replace(scorers[0], measures=(), drop=False, keeps_predictions=False), weights, measures)

    def __call__(self, drawn: Draw, fit: Fit) -> tuple[Scores, ...]:
        def of_level(weight: jax.Array, measures: tuple[Measure, ...]) -> tuple[Scores, ...]:
            return replace(self.like, weight=weight, measures=measures)(drawn, fit).kept.scores

        return jax.vmap(of_level)(self.weights, self.measures)


def scores_of_level(levels: Iterable[Scores], place: int, overall: Iterable[Scores]) -> tuple[Scores, ...]:
    """From what a `LevelScorer` has kept. A replicate that fails on any rows has failed for every level."""
    own = jax.tree.map(lambda leaf: leaf[:, place], tuple(levels))
    return tuple(replace(each, failed=whole.failed, drop=whole.drop) for each, whole in zip(own, overall, strict=True))
