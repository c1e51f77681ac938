"""The score stage of a learner's replicates, and the means over replicates that every method takes."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import any_weighted, count_true, deviation, ratio, weighted_mean
from jaxrisk._pytree import Number, Tree, by_row, pytree, replace, static
from jaxrisk.engine._tally import Droppable, Output, Tally
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.plans._plan import Split
from jaxrisk.resampling._job import Draw
from jaxrisk.resampling._problem import Problem

T = TypeVar("T")

# The fields of results that are the same for every entry of a score.
_COMMON = {"prediction", "mean", "spread", "mape", "flips"} | {
    "used",
    "failed",
    "never_tested",
    "model",
    "models",
    "predictions",
    "level",
    "fractions",
    "sizes",
    "_flags",
    "_in_bag",
}


@pytree
class Replicates:
    """One mean loss or score for each replicate, NaN where there is none, and what its fit reported.

    Attributes:
        train: on its training rows.
        test: on its test rows.
        full: on all rows; for the bootstrap only.
        info: by name, such as "converged" or "best_epoch".
    """

    train: jax.Array
    test: jax.Array
    full: jax.Array | None
    info: dict[str, jax.Array]


def _stacked(entries: list[Any]) -> Any:
    xp = namespace(*jax.tree.leaves(entries))
    first = entries[0]
    if not hasattr(first, "replicates"):
        return xp.stack(entries, axis=-1)
    common = {name: value for name, value in vars(first).items() if name in _COMMON}
    own = [
        replace(entry, **dict.fromkeys(common), replicates=replace(entry.replicates, info=None)) for entry in entries
    ]
    whole = jax.tree.map(lambda *leaves: xp.stack(leaves, axis=-1), *own)
    replicates = replace(whole.replicates, info=first.replicates.info)
    return replace(whole, **common, replicates=replicates, undefined=whole.undefined.max(axis=-1))


@pytree
class Scores(Droppable):
    """One measure's values in a replicate. Stacked, the replicates lie along the last axis."""

    train: jax.Array
    test: jax.Array
    full: jax.Array | None
    failed: jax.Array
    # What the two means count for when replicates are pooled: their rows' weight for a loss, and 1 for a score.
    train_mass: jax.Array
    test_mass: jax.Array
    drop: bool = static()

    def by_entry(self, fn: Callable[..., T], *values: jax.Array) -> T:
        """`fn(self, *values)`. For a score that is a vector, its results for each entry, along a last axis."""
        if self.test.ndim == self.failed.ndim:
            return fn(self, *values)

        def of_entry(entry: int) -> T:
            train, test, full, own = jax.tree.map(
                lambda a: a[..., entry] if a.ndim else a, (self.train, self.test, self.full, values)
            )
            return fn(replace(self, train=train, test=test, full=full), *own)

        return _stacked(list(map(of_entry, range(self.test.shape[-1]))))

    def transposed(self) -> "Scores":
        """With the entries of a vector along a first axis, over which the means below broadcast."""
        return replace(self, train=self.train.T, test=self.test.T, full=None if self.full is None else self.full.T)

    def has_value(self, values: jax.Array) -> jax.Array:
        return ~namespace(values).isnan(values) & ~self.failed

    def unless_failed(self, value: jax.Array) -> jax.Array:
        """A failed replicate makes an estimate NaN, unless failures are dropped."""
        # A product, so that the gradient is NaN too.
        return value if self.drop else value * namespace(value).where(count_true(self.failed) > 0, np.nan, 1)

    def mean(self, values: jax.Array, mass: Number = 1) -> jax.Array:
        """Of the replicates that have a value."""
        return self.unless_failed(weighted_mean(values, namespace(values).where(self.has_value(values), mass, 0)))

    @property
    def train_risk(self) -> jax.Array:
        return self.mean(self.train, self.train_mass * (self.test_mass > 0))

    @property
    def std(self) -> jax.Array:
        return self.unless_failed(deviation(self.test, self.has_value(self.test)))

    @property
    def undefined(self) -> jax.Array:
        return (self.test_mass > 0) & ~self.has_value(self.test) & ~self.failed

    def fields(self, tally: Tally, undefined: jax.Array | None = None) -> dict[str, Any]:
        """Those that the results of all such methods have. A method may count the `undefined` in its own way."""
        return {
            "replicates": Replicates(self.train, self.test, self.full, tally.kept.info),
            "used": tally.used,
            "failed": count_true(self.failed.ravel()),
            "undefined": count_true(self.undefined.ravel()) if undefined is None else undefined,
        }


class RowSums(NamedTuple):
    """For each row: how often it was tested times its loss, and how often it was tested."""

    loss: jax.Array
    times: jax.Array

    @staticmethod
    def of(values: jax.Array, times: jax.Array) -> "RowSums":
        return RowSums(jnp.where(times > 0, values, 0) * times, times)


class LossSums(NamedTuple):
    """Over the training rows, the test rows and perhaps all rows: the weighted losses, and the weights."""

    losses: list[jax.Array]
    masses: list[jax.Array]

    def scores(self, drop: bool) -> Scores:
        train, test, *full = map(ratio, self.losses, self.masses)
        failed = ~jnp.isfinite(sum(self.losses))
        return Scores(train, test, full[0] if full else None, failed, self.masses[0], self.masses[1], drop)


class _Votes(NamedTuple):
    """Predicted labels have no mean. For each row and class: how often it was predicted, and the labels' sum."""

    times: jax.Array
    total: jax.Array

    @staticmethod
    def of(labels: jax.Array, classes: jax.Array, times: jax.Array) -> "_Votes":
        labels = labels.astype(times.dtype)
        classes = classes.astype(times.dtype)
        place = jnp.minimum(jnp.searchsorted(classes, labels), len(classes) - 1)
        votes = jax.nn.one_hot(place, len(classes), dtype=times.dtype) * by_row(times, labels)[..., None]
        return _Votes(votes, votes * labels[..., None])

    def winners(self) -> jax.Array:
        xp = namespace(*self)
        times, total = (xp.take_along_axis(a, self.times.argmax(axis=-1)[..., None], -1)[..., 0] for a in self)
        return xp.round(ratio(total, times))


class Kept(NamedTuple):
    scores: tuple[Scores, ...]  # For each measure.
    info: dict[str, jax.Array]
    model: Tree = None
    extra: Tree = None


class Sums(NamedTuple):
    rows: tuple[RowSums | None, ...]  # For each measure; None for a score.
    tested: jax.Array | None  # None if a loss's `times` say the same.
    held_out: Tree  # If predictions are kept: their sums or `_Votes`, and how often each row was tested.
    extra: Tree = None

    def fields(self, weight: jax.Array) -> dict[str, Any]:
        """Those of the results that report on single rows."""
        held_out = self.held_out
        tested = next(filter(None, self.rows)).times if self.tested is None else self.tested

        def combined(terms: Any) -> jax.Array:
            return terms.winners() if isinstance(terms, _Votes) else ratio(terms, by_row(held_out[1], terms))

        predictions = held_out and jax.tree.map(combined, held_out[0], is_leaf=lambda node: isinstance(node, _Votes))
        return {"never_tested": count_true((tested == 0) & (weight > 0)), "predictions": predictions}


def _finite_rows(prediction: Tree) -> jax.Array:
    leaves = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(prediction)]
    return reduce(jnp.logical_and, (jnp.isfinite(leaf).all(axis=1) for leaf in leaves))


@pytree
class Scorer:
    """The score stage."""

    measures: tuple[Measure, ...]
    y: Tree
    weight: jax.Array
    drop: bool = static()
    keeps_predictions: bool = static()
    full: bool = static()  # For the bootstrap: also score each fit on all rows, and sum rows' losses in buckets.
    classes: jax.Array | None

    @staticmethod
    def of(problem: Problem, full: bool = False) -> "Scorer":
        y = problem.sample.y
        weight = problem.test_weight
        return Scorer(problem.measures, y, weight, problem.drop, problem.keeps_predictions, full, problem.classes)

    def loss_sums(self, loss: Loss, prediction: Tree, split: Split) -> tuple[LossSums, jax.Array]:
        """Also each row's loss."""
        weight = self.weight
        matters = weight > 0 if self.full else (split.train + split.test) * weight > 0
        values = loss._where(matters, prediction, self.y)
        values = jnp.where(matters | jnp.isfinite(values), values, 0)
        parts = [split.train * weight, split.test * weight] + [weight] * self.full
        return LossSums([jnp.sum(part * values) for part in parts], [part.sum() for part in parts]), values

    def _of_loss(self, loss: Loss, prediction: Tree, split: Split) -> tuple[Scores, RowSums]:
        sums, values = self.loss_sums(loss, prediction, split)
        scores = sums.scores(self.drop)
        return scores, RowSums.of(values, split.test * ~scores.failed if self.drop else split.test)

    def _of_score(self, score: Score, prediction: Tree, split: Split) -> tuple[Scores, None]:
        parts = jnp.stack([split.train * self.weight, split.test * self.weight] + [self.weight] * self.full)
        has_rows = parts.sum(axis=1) > 0
        # As a batch, the parts share whatever the score makes of the prediction alone, such as its order.
        values = jax.vmap(lambda weight: score(prediction, self.y, weight))(parts)
        values = jnp.where(by_row(has_rows, values), values, jnp.nan)
        train, test, *full = values
        failed = any_weighted(~_finite_rows(prediction), parts).any()
        if not score._traits.is_finite:
            failed |= jnp.isinf(values).any()
        mass = has_rows[1].astype(test.dtype)
        return Scores(train, test, full[0] if full else None, failed, mass, mass, self.drop), None

    def _held_out(self, prediction: jax.Array, times: jax.Array) -> Tree:
        if self.classes is not None and prediction.dtype.kind in "biu" and prediction.size == len(times):
            return _Votes.of(prediction, self.classes, times)
        return jnp.where(by_row(times, prediction) > 0, prediction, 0).astype(times.dtype) * by_row(times, prediction)

    def __call__(self, drawn: Draw, fit: Fit) -> Output:
        split = drawn.split
        prediction = fit.prediction
        held_out = None
        each = [
            self._of_loss(m, prediction, split) if isinstance(m, Loss) else self._of_score(m, prediction, split)
            for m in self.measures
        ]
        if self.keeps_predictions:
            times = split.test * _finite_rows(prediction) if self.drop else split.test
            held_out = jax.tree.map(lambda leaf: self._held_out(leaf, times), prediction), times
        scores, rows = zip(*each, strict=True)
        tested = None if any(rows) and not self.drop else split.test
        return self.output(Sums(rows, tested, held_out), Kept(scores, fit.info, fit.model))

    def output(self, sums: Sums, kept: Tree) -> Output:
        return Output(sums._replace(rows=()), sums.rows, kept) if self.full else Output(sums, kept=kept)
