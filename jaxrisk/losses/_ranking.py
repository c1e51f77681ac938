"""Scores that depend on the order of the predictions alone. Those of one prediction share one sort."""

import math
from collections.abc import Callable
from functools import partial

import jax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import unfused
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._numerics.ordered import fetched, running_sum, runs, sorted_and_ranks
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import single_column
from jaxrisk.losses._classification import class_scores, predicted_class
from jaxrisk.losses._measure import Score, Traits
from jaxrisk.losses._scores import OF_CLASSES, ClassScore, checked_column, if_usable
from jaxrisk.losses._survival import strata_of, times_and_events


def log_odds(scores: jax.Array) -> jax.Array:
    """Of each class against the mean of the others. Tiny differences between logits keep their digits."""
    count = scores.shape[1] - 1
    gaps = scores - xp.max(scores, axis=1, keepdims=True)
    is_top = predicted_class(scores)[:, None] == xp.arange(count + 1)
    excess = xp.expm1(gaps)
    others = (xp.sum(excess, axis=1, keepdims=True) - excess) / count
    far_ahead = xp.logsumexp(xp.where(is_top, -xp.inf, gaps), axis=1, keepdims=True) - math.log(count)
    return xp.clip(gaps - xp.where(is_top & (others < -0.5), far_ahead, xp.log1p(others)), -1e30, 1e30)


def _rounding(ordered: jax.Array) -> jax.Array:
    """Up to this gap, neighbouring log odds are equal, as those of votes often are. A chain of gaps stays short."""
    near = xp.clip(xp.nan_to_num(ordered), -20, 20)
    longest = 0.01 * xp.mean(xp.abs(near - near.mean())) / xp.sum(ordered[1:] != ordered[:-1], dtype=near.dtype)
    return xp.minimum(16 * xp.finfo(near.dtype).eps * (1 + xp.abs(near[1:])), longest)


def ranks(score: jax.Array, rounded: bool) -> jax.Array:
    """How many scores lie below each."""
    values, rank = sorted_and_ranks(score)
    if not rounded:
        return rank
    changes = ~(values[1:] - values[:-1] <= _rounding(values)) & (values[1:] != values[:-1])
    return xp.cummax(xp.where(xp.append(True, changes), xp.arange(len(rank)), 0))[rank]


def _at_ranks(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    """The weight of the negative rows at each rank, and that of the positive ones."""
    places = rank + len(rank) * positive.astype(rank.dtype)
    sums = xp.zeros(2 * len(rank), weight.dtype)
    return sums.at[places].add(weight, mode="promise_in_bounds", wrap_negative_indices=False).reshape(2, -1)


def _one_auc(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    misses, hits = _at_ranks(rank, positive, weight)
    # Counted from above, so that separable rows have no pair out of order and give exactly 1 however sums round.
    above = running_sum(misses, reverse=True)
    return xp.maximum(1 - ratio(xp.sum(hits * (above - misses / 2)), xp.sum(hits) * xp.sum(misses)), 0)


def _one_average_precision(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    misses, hits = _at_ranks(rank, positive, weight)
    precisions = ratio(running_sum(hits, reverse=True), running_sum(hits + misses, reverse=True), 0)
    return xp.where(xp.any(~positive & (weight > 0)), xp.minimum(weighted_mean(precisions, hits), 1), xp.nan)


def _by_ranks(
    of_one: Callable[..., jax.Array], prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None
) -> jax.Array:
    """`of_one(rank, positive, weight)` for the positive class, or its mean over all of more than two."""
    prediction = single_column(xp.asarray(prediction))
    if prediction.ndim == 1:  # The positive class's score. Only the order matters, so a logit and a probability agree.
        sides = [xp.zeros_like(prediction), prediction]
        prediction = xp.stack(sides[::-1] if column == 0 else sides, axis=1)
    scores, is_class = class_scores(prediction, y)
    chosen = slice(None) if column is None else slice(checked_column(column, scores.shape[1]), column + 1)
    if scores.shape[1] == 2:
        rank = ranks(scores[:, 1] - scores[:, 0], False)
        value = (
            of_one(len(rank) - 1 - rank, is_class[:, 0], weight)
            if column == 0
            else of_one(rank, is_class[:, 1], weight)
        )
    else:
        rank = xp.vmap(partial(ranks, rounded=True), 1)(log_odds(scores)[:, chosen])
        value = xp.mean(xp.vmap(of_one, (0, 1, None))(rank, is_class[:, chosen], weight))
    return if_usable(value, scores, is_class, weight)


def _auc(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None) -> jax.Array:
    """The area under the ROC curve: the chance that a positive row outranks a negative one. Ties count half.

    Of two classes, the second is positive. With more, it is the mean of each against the rest.
    `.using(positive=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1 and 0.5 by chance; NaN if a class is missing. It has no gradient.

    References:
        Hanley and McNeil (1982), "The meaning and use of the area under a receiver operating characteristic (ROC)
        curve".

    >>> round(float(auc(jnp.arange(4.0)[:, None] * jnp.array([0, 1]), jnp.array([0, 1, 0, 1]))), 2)
    0.75
    """
    return _by_ranks(_one_auc, prediction, y, weight, column)


def _average_precision(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None) -> jax.Array:
    """The precision at the rank of each positive row, averaged over those rows. Higher is better.

    Of two classes, the second is positive. With more, it is the mean of each against the rest.
    `.using(positive=)` scores one class against the rest.

    Args:
        prediction: class scores, `(rows, classes)`.
        y: class codes, from 0. The methods code your labels.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1; NaN if a class is missing. It has no gradient.

    References:
        Manning, Raghavan and Schütze (2008), "Introduction to Information Retrieval", chapter 8.

    >>> round(float(average_precision(jnp.arange(4.0)[:, None] * jnp.array([0, 1]), jnp.array([0, 1, 0, 1]))), 2)
    0.83
    """
    return _by_ranks(_one_average_precision, prediction, y, weight, column)


def _outranked(rank: jax.Array, weight: jax.Array, first: jax.Array, limit: jax.Array) -> jax.Array:
    """For each row: the weight from place `first` to before `limit` that has a lower rank. Equal ones count half.

    From the highest bit of the ranks down, the rows are parted by that bit and keep their order otherwise (a wavelet
    matrix). Those that are before a row's limit and share its bits so far then lie side by side, from `start` to `end`.
    """
    if (n := len(rank)) > 2**24:
        raise ValueError(f"concordance takes up to {2**24:,} rows, but there are {n:,}.")

    def before(values: jax.Array) -> jax.Array:
        return unfused(lambda: running_sum(values) - values, limit)

    # One more row makes room for the end of all, and further ones fill the blocks of a running sum.
    rank, weight, first, limit = (xp.pad(part, (0, 64 - n % 64)) for part in (rank, weight, first, limit))

    def part(state: Tree, bit: jax.Array) -> tuple[Tree, None]:
        ranks, weights, start, end, found = state
        is_low = ranks & bit == 0
        asks = rank & bit != 0
        lows = before(is_low.astype(weight.dtype)).astype(xp.int32)
        sums = before(weights * is_low)
        total = lows[-1] + is_low[-1]
        found += xp.where(asks, fetched(sums, end) - fetched(sums, start), 0)
        start, end = (xp.where(asks, total + edge - fetched(lows, edge), fetched(lows, edge)) for edge in (start, end))
        places = xp.arange(len(rank), dtype=xp.int32)
        places = (
            xp.zeros_like(places)
            .at[xp.where(is_low, lows, total + places - lows)]
            .set(places, mode="promise_in_bounds", wrap_negative_indices=False)
        )
        return (fetched(ranks, places), fetched(weights, places), start, end, found), None

    bits = 1 << xp.arange(n.bit_length(), dtype=xp.int32)[::-1]
    _, weights, start, end, found = xp.scan(part, (rank, weight, first, limit, 0 * weight), bits)[0]
    return (found + (fetched(before(weights), end) - fetched(before(weights), start)) / 2)[:n]


def _concordance(prediction: ArrayLike, y: Tree, weight: jax.Array) -> jax.Array:
    """Harrell's C: the share of comparable pairs in which the row that failed first has the higher prediction.

    Equal predictions count half. A row censored at the time of an event outlasts it, and two events at one time are not
    compared.

    Args:
        prediction: a risk for each row, such as the log hazard ratio of `cox`.
        y: two columns: the time, and 1 for an event or 0 for a censored row. With a third, rows are compared only
            within its strata.
        weight: the rows' weights; by default 1.

    Returns:
        The score, from 0 to 1 and 0.5 by chance; NaN without a comparable pair.

    References:
        Harrell et al. (1982), "Evaluating the yield of medical tests".

    >>> float(concordance(jnp.array([2.0, 1.0, 3.0]), jnp.array([[5, 1], [8, 0], [9, 1]])))
    0.5
    """
    time, event = times_and_events(y)
    risk = single_column(xp.asarray(prediction, weight.dtype))
    if risk.shape != time.shape:
        raise ValueError(f"concordance takes one risk for each of {len(time)} rows, but got shape {risk.shape}.")
    # From the latest time to the earliest, and censored rows first: an event is then compared with the rows before it.
    strata = strata_of(y)
    order = xp.lexsort(xp.stop_gradient((event, -time) if strata is None else (event, -time, strata)))
    limit = runs(xp.where(event[order] == 1, time[order], xp.nan))[0]  # Events at one time are not comparable.
    first = 0 * limit if strata is None else runs(strata[order])[0]
    limit = xp.maximum(limit, first)
    weights = fetched(weight, order)
    asks = fetched(xp.where(weight > 0, weight * event, 0), order)
    found = _outranked(fetched(ranks(risk, False), order), weights, first, limit)
    before = running_sum(weights) - weights
    compared = fetched(before, limit) - (0 if strata is None else fetched(before, first))
    value = ratio(xp.sum(asks * found), xp.sum(asks * compared))
    return xp.where(xp.any(xp.isnan(risk) & (weight > 0)), xp.nan, xp.clip(value, 0, 1))


auc = ClassScore(_auc, True, _traits=OF_CLASSES._replace(name="auc", normalises=True, chance=0.5))
average_precision = ClassScore(
    _average_precision, True, _traits=OF_CLASSES._replace(name="average_precision", normalises=True)
)
concordance = Score(
    _concordance,
    True,
    _traits=Traits("concordance", None, (0, 1), has_gradient=False, needs_several_rows=True, chance=0.5),
)
