"""An evaluation that a training loop carries."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._diagnostics import warn_or_raise
from jaxrisk._numerics.caching import jit
from jaxrisk._numerics.compiling import compiled
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, assign, is_traced, pytree, replace, row_count, static, take
from jaxrisk._report import Results
from jaxrisk.data._arrays import is_array_like
from jaxrisk.data._labels import Classes, Ids, Target
from jaxrisk.data._options import one_of
from jaxrisk.data._rows import check_order, indexes
from jaxrisk.data._schema import Schema
from jaxrisk.estimators._evaluate import Evaluation
from jaxrisk.estimators._given import by_name
from jaxrisk.estimators._kinds import KINDS, Kind
from jaxrisk.losses._measure import Loss, Measure
from jaxrisk.losses._scores import ClassScore
from jaxrisk.resampling._problem import Losses, LossFunction, checked_measures
from jaxrisk.resampling._reporting import captioned, name_of
from jaxrisk.streams import _batches
from jaxrisk.streams._exact import ConfusionLedger, LossLedger, R2Ledger, RmseLedger
from jaxrisk.streams._histograms import RankLedger
from jaxrisk.streams._ledger import MOST_PARTS, Census, Ledger
from jaxrisk.streams._sums import Sums

_CHUNK = 1024  # So many rows may go to one sum before its rounding is made good.


def _ledger(measure: Measure, name: str, classes: int) -> Ledger:
    if isinstance(measure, Loss):
        return LossLedger.empty()
    if isinstance(measure, ClassScore) and measure._traits.weighs_classes:
        return (RankLedger if measure._traits.normalises else ConfusionLedger).empty(measure, classes)
    if measure._traits.name in ("r2", "rmse"):
        return (R2Ledger if measure._traits.name == "r2" else RmseLedger).empty()
    raise ValueError(
        f"A Meter cannot take {name}, which needs all rows at once. It takes any loss for each row, the scores of the "
        "confusion matrix, rmse, r2, auc and average_precision. Keep the predictions, and use assess."
    )


class Settings(NamedTuple):
    """What a meter measures. It has no leaves, since adding meters would add those too. So it compares by value."""

    measures: tuple[Measure, ...]
    names: tuple[Any, ...] | None  # If they came as a dict.
    target: Target
    kind: Kind | None

    @property
    def described(self) -> tuple[Any, ...]:
        """Without the functions themselves, of which a pickle makes new ones."""
        measures = [(name_of(m), getattr(m, "_column", None)) for m in self.measures]
        values = [np.asarray(leaf, float).tobytes() for leaf in jax.tree.leaves(self.measures)]
        return *measures, *values, *self[1:]

    def __hash__(self) -> int:
        return hash(self[1:])

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Settings)
            and jax.tree.flatten(self.measures)[1:] == jax.tree.flatten(other.measures)[1:]
            and self.described == other.described
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


@pytree
class Meter:
    """The risk of predictions that come in batches, with its interval, from a state of fixed size.

    It is a pytree of arrays: a `scan` can carry it, `jax.lax.psum` merges it across devices, and it pickles. Losses and
    most scores equal those of `assess` on all rows at once. `auc` and `average_precision` are within 0.001 of them.

    Args:
        loss: any loss for each row, a score of the confusion matrix, `rmse`, `r2`, `auc` or `average_precision`. Or a
            dict of them.
        classes: for a score of classes, their number; by default 2. Or their labels, in the order of the predictions'
            columns, if `y` holds labels in place of the codes 0, 1, ...
        kind: what predictions for classes are, as for `assess`. Saying so spares each update a look at them.

    >>> from jaxrisk import losses
    >>> meter = Meter(losses.absolute)
    >>> for prediction, y in [([1.0, 2.0], [1.0, 3.0]), ([5.0], [3.0])]:
    ...     meter = meter.update(prediction, y)
    >>> float(meter.result().risk)
    1.0
    """

    _settings: Settings = static()
    _ledgers: tuple[Ledger, ...]
    _census: Sums  # For each part: the rows, their weights and squared weights, and the rows that came with a group.
    _votes: jax.Array  # See `as_class_scores`.
    _seen: jax.Array  # Rows of positive weight, modulo 2**32. It numbers those that have no group.

    def __init__(
        self, loss: LossFunction | Losses, *, classes: Classes | None = None, kind: Kind | None = None
    ) -> None:
        target = Target.of(classes)
        labels = target.labels or tuple(range(target.classes or 0)) or None
        measures = tuple(measure._bind(labels) for measure in checked_measures(loss, Target()))
        if is_traced(measures):
            raise ValueError("The settings of a Meter's loss cannot be traced. Write a loss that closes over them.")
        of_logits = [name_of(measure) for measure in measures if measure._traits.takes == "logits"]
        if one_of(kind, "kind", KINDS) == "values" and of_logits:
            raise ValueError(f'{of_logits[0]} needs probabilities or logits, which kind="values" rules out.')
        names = tuple(loss) if isinstance(loss, Mapping) else None
        ledgers = tuple(
            _ledger(measure, name_of(measure, name), target.classes or 2)
            for measure, name in zip(measures, names or [None], strict=True)
        )
        assign(self, _settings=Settings(measures, names, target, kind), _ledgers=ledgers)
        assign(self, _census=Sums.zeros(MOST_PARTS, 4), _votes=jnp.zeros(3), _seen=jnp.zeros((), jnp.uint32))

    def __repr__(self) -> str:
        return f"Meter({', '.join(map(str, self._settings.names or map(name_of, self._settings.measures)))})"

    @public
    def update(self, prediction: Tree, y: Tree, *, weight: ArrayLike | None = None, groups: Ids = None) -> "Meter":
        """The meter after one more batch.

        Args:
            prediction: one for each row. For classes, probabilities or logits `(rows, classes)`; for two, also those of
                the second alone. Integers are predicted codes.
            y: the targets or the class labels. A JAX array cannot hold text, so there it has the labels' codes.
            weight: `(rows,)` weights. Give padding rows 0: they count for nothing, even if they are NaN.
            groups: `(rows,)` ids of rows that belong together. A group may span batches. In a JAX array, integers.

        Returns:
            A new `Meter`. This one stays as it was.
        """
        check_order(indexes(prediction=prediction, y=y, weight=weight, groups=groups))
        weight = _batches.row_weights(weight)
        is_on_host = not all(
            isinstance(leaf, jax.Array) for leaf in jax.tree.leaves({0: prediction, 1: y}, is_array_like)
        )
        counts = np.asarray(weight) > 0 if is_on_host and weight is not None and not is_traced(weight) else None
        measures, _, target, _ = self._settings
        of_classes = any(measure._traits.of_classes for measure in measures)
        prediction = _batches.in_order(prediction, target) if of_classes else by_name(prediction, "prediction", y)
        complement = _batches.complement(prediction) if of_classes else None
        prediction = _batches.arrays_of(prediction, "prediction", counts)
        y = _batches.coded(y, target, counts)
        groups = _batches.group_ids(groups)
        _batches.check_rows(prediction, y=y, weight=weight, groups=groups)
        if of_classes and target.labels is None:
            _batches.check_codes(y, prediction, target.classes)
        return _updated(self, prediction, complement, y, weight, groups) if row_count(prediction) else self

    @public
    def merge(self, other: "Meter") -> "Meter":
        """The meter of both streams.

        Args:
            other: a `Meter` of the same losses, which has seen other rows. They may be of the same groups.

        Returns:
            A new `Meter`.
        """
        if not isinstance(other, Meter) or other._settings.described != self._settings.described:
            raise ValueError(f"{self!r} merges only with a Meter of the same losses and settings, but got {other!r}.")
        return _merged(self, replace(other, _settings=self._settings))

    @public
    def result(self) -> Any:
        """The risk on all rows so far.

        Returns:
            An `Evaluation`, or a dict of them for a dict of losses. With groups, its `units` are the parts that they
            were dealt into.
        """
        if jnp.ndim(self._seen):  # A stack of meters, out of vmap.
            return jax.vmap(Meter.result)(self)
        measures, names, target, _ = self._settings
        named: Any = dict(zip(names, measures, strict=True)) if names else measures[0]
        labels = target.labels or tuple(range(target.classes or 2))
        results = captioned(named, _evaluations(self), Schema(labels), None)
        warn_or_raise(results, Evaluation._checks)
        return Results(zip(names, results, strict=True)) if names else results[0]


@jit()
def _updated(
    meter: Meter,
    prediction: Tree,
    complement: jax.Array | None,
    y: Tree,
    weight: jax.Array | None,
    groups: jax.Array | None,
) -> Meter:
    measures, _, target, kind = meter._settings
    n = row_count(prediction)
    weight = jnp.ones(n) if weight is None else jnp.where(weight >= 0, weight.astype(float), jnp.nan)
    counts = weight != 0
    y = jax.tree.map(lambda leaf: leaf.astype(jnp.int32) if leaf.dtype == bool else leaf, y)
    scores = prediction
    votes: Any = 0
    if of_classes := tuple(measure for measure in measures if measure._traits.of_classes):
        batch = _batches.ClassBatch(prediction, complement, counts, meter._votes[1] > 0)
        scores, votes = _batches.as_class_scores(batch, target.classes, kind, of_classes)
    terms = [
        ledger.terms(measure, scores if measure._traits.of_classes else prediction, y, weight)
        for measure, ledger in zip(measures, meter._ledgers, strict=True)
    ]
    numbers = jnp.cumsum(counts, dtype=jnp.uint32)
    part = _batches.parts_of(meter._seen + numbers - 1 if groups is None else groups)

    def add(meter: Meter, rows: Tree) -> Meter:
        terms, weight, part = rows
        ledgers = tuple(ledger.added(own, weight, part) for ledger, own in zip(meter._ledgers, terms, strict=True))
        one = (weight != 0).astype(float)
        census = jnp.stack([one, weight, weight**2, one * (groups is not None)], axis=1)
        return replace(meter, _ledgers=ledgers, _census=meter._census.added(part, lax.stop_gradient(census)))

    # The odd rows go first. Under `shard_map`, that also makes the loop's carry vary over the devices.
    first = (n - 1) % _CHUNK + 1
    meter = add(meter, take((terms, weight, part), slice(first)))
    if first < n:
        chunks = jax.tree.map(lambda a: a[first:].reshape(-1, _CHUNK, *a.shape[1:]), (terms, weight, part))
        meter = lax.scan(lambda meter, rows: (add(meter, rows), None), meter, chunks)[0]
    return replace(meter, _votes=meter._votes + votes, _seen=meter._seen + numbers[-1])


@jit()
def _merged(a: Meter, b: Meter) -> Meter:
    """Every new meter fills the same parts first, so the rows of `b` move on. Groups have to stay in theirs."""
    shift = jnp.where(b._census.high[:, 3].any(), 0, _batches.parts_of(a._seen))
    return replace(
        a,
        _ledgers=tuple(ours.merged(theirs.rotated(shift)) for ours, theirs in zip(a._ledgers, b._ledgers, strict=True)),
        _census=a._census.merged(b._census.rotated(shift)),
        _votes=a._votes + b._votes,
        _seen=a._seen + b._seen,
    )


def _groups_in(weight: jax.Array) -> jax.Array:
    """Their effective number, from the parts' weights. Once parts hold several, it shows in how unequal those are."""
    share = weight / weight.sum()
    is_crowded = jnp.mean(weight == 0) < 0.25
    return 1 / jnp.sum((share - is_crowded / MOST_PARTS) ** 2)


@compiled
def _evaluations(meter: Meter) -> list[Evaluation]:
    parts = meter._census.value
    rows, weight, squares, grouped = parts.sum(axis=0)
    units = weight * ratio(weight, squares)
    are_alike = (grouped == 0) & (units > (1 - 1e-6) * rows)
    units = jnp.where(are_alike, rows, jnp.where(grouped == 0, units, jnp.minimum(units, _groups_in(parts[:, 1]))))
    census = Census(rows, weight, units, are_alike)
    count = jnp.where(rows < 2.0**31, meter._seen.astype(jnp.int32), 2**31 - 1)
    probabilities, logits, doubtful = meter._votes > 0
    is_unclear = jnp.where(probabilities, logits | doubtful, doubtful & ~logits)

    def of(measure: Measure, ledger: Ledger) -> Evaluation:
        found = ledger.evaluation(measure, census)
        unclear = is_unclear & measure._traits.of_classes
        return replace(
            found,
            risk=jnp.where(unclear, jnp.nan, found.risk),
            units=jnp.where(grouped == 0, count, found.units.astype(jnp.int32)),
            _doubts={"meter_empty": rows == 0, "meter_unclear": unclear, **(found._doubts or {})},
        )

    return list(map(of, meter._settings.measures, meter._ledgers))
