"""Scores that depend on the order of the predictions alone. Those of one prediction share one sort."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._numerics.ordered import fetched, running_sum, runs
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import single_column
from jaxrisk.losses._classification import class_scores, predicted_class
from jaxrisk.losses._measure import Score, Traits
from jaxrisk.losses._scores import OF_CLASSES, ClassScore, checked_column, if_usable
from jaxrisk.losses._survival import times_and_events


def log_odds(scores: jax.Array) -> jax.Array:
    """Of each class against the mean of the others. Tiny differences between logits keep their digits."""
    count, gaps = scores.shape[1] - 1, scores - jnp.max(scores, axis=1, keepdims=True)
    is_top, excess = predicted_class(scores)[:, None] == jnp.arange(count + 1), jnp.expm1(gaps)
    others = (jnp.sum(excess, axis=1, keepdims=True) - excess) / count
    far_ahead = jax.nn.logsumexp(jnp.where(is_top, -jnp.inf, gaps), axis=1, keepdims=True) - math.log(count)
    return jnp.clip(gaps - jnp.where(is_top & (others < -0.5), far_ahead, jnp.log1p(others)), -1e30, 1e30)


def _rounding(ordered: jax.Array) -> jax.Array:
    """Up to this gap, neighbouring log odds are equal, as those of votes often are. A chain of gaps stays short."""
    near = jnp.clip(jnp.nan_to_num(ordered), -20, 20)
    longest = 0.01 * jnp.mean(jnp.abs(near - near.mean())) / jnp.sum(ordered[1:] != ordered[:-1], dtype=near.dtype)
    return jnp.minimum(16 * jnp.finfo(near.dtype).eps * (1 + jnp.abs(near[1:])), longest)


def ranks(score: jax.Array, rounded: bool) -> jax.Array:
    """How many scores lie below each. On CPU, sorting integers and then searching takes a fifth of an `argsort`."""
    whole = np.dtype(f"i{score.dtype.itemsize}")

    def flipped(bits: jax.Array) -> jax.Array:
        """Floats' bits in the order of their values, and back."""
        return jnp.where(bits < 0, np.iinfo(whole).min - bits, bits)

    keys = flipped(lax.bitcast_convert_type(lax.stop_gradient(score), whole))
    ordered, n = lax.sort(keys, is_stable=False), len(keys)

    def halved(turn: jax.Array, rank: jax.Array) -> jax.Array:
        further = rank + (1 << (n.bit_length() - 1 - turn))
        below = ordered.at[jnp.minimum(further, n) - 1].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return jnp.where(below < keys, further, rank)

    rank = lax.fori_loop(jnp.int32(0), jnp.int32(n.bit_length()), halved, jnp.zeros(n, jnp.int32))
    if not rounded:
        return rank
    values = lax.bitcast_convert_type(flipped(ordered), score.dtype)
    changes = ~(values[1:] - values[:-1] <= _rounding(values)) & (values[1:] != values[:-1])
    return lax.cummax(jnp.where(jnp.append(True, changes), jnp.arange(n), 0))[rank]


def _at_ranks(rank: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.zeros_like(weight).at[rank].add(weight, mode="promise_in_bounds", wrap_negative_indices=False)


def _one_auc(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    hits, misses = jnp.where(positive, weight, 0), jnp.where(positive, 0, weight)
    tied = _at_ranks(rank, misses)
    value = ratio(jnp.sum(hits * fetched(running_sum(tied) - tied / 2, rank)), jnp.sum(hits) * jnp.sum(misses))
    # Sums of weights round, and separable rows must give exactly 1.
    separable = jnp.min(jnp.where(hits > 0, rank, len(rank))) > jnp.max(jnp.where(misses > 0, rank, -1))
    return jnp.where(separable & ~jnp.isnan(value), 1, jnp.minimum(value, 1))


def _one_average_precision(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    hits, everyone = _at_ranks(rank, jnp.where(positive, weight, 0)), _at_ranks(rank, weight)
    precisions = ratio(running_sum(hits, reverse=True), running_sum(everyone, reverse=True), 0)
    return jnp.where(jnp.any(~positive & (weight > 0)), jnp.minimum(weighted_mean(precisions, hits), 1), jnp.nan)


def _by_ranks(
    of_one: Callable[..., jax.Array], prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None
) -> jax.Array:
    """`of_one(rank, positive, weight)` for the positive class, or its mean over all of more than two."""
    prediction = single_column(jnp.asarray(prediction))
    if prediction.ndim == 1:  # The positive class's score. Only the order matters, so a logit and a probability agree.
        sides = [jnp.zeros_like(prediction), prediction]
        prediction = jnp.stack(sides[::-1] if column == 0 else sides, axis=1)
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
        rank = jax.vmap(partial(ranks, rounded=True), 1)(log_odds(scores)[:, chosen])
        value = jnp.mean(jax.vmap(of_one, (0, 1, None))(rank, is_class[:, chosen], weight))
    return if_usable(value, scores, is_class, weight)


def _auc(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None) -> jax.Array:
    return _by_ranks(_one_auc, prediction, y, weight, column)


def _average_precision(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None) -> jax.Array:
    return _by_ranks(_one_average_precision, prediction, y, weight, column)


def _outranked(rank: jax.Array, weight: jax.Array, asks: jax.Array) -> jax.Array:
    """The sum over rows of `asks` times the weight of the earlier rows of lower rank, with equal ranks counting half.

    Within a block all pairs are compared, and earlier blocks are tallied by rank. It takes about `n**1.5` steps.
    """
    n, size = len(rank), min(2 * math.isqrt(len(rank)) + 1, 2048)
    is_earlier = np.tri(size, k=-1, dtype=bool)

    def add(tied: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        rank, weight, asks = block
        pairs = jnp.where(is_earlier, jnp.sign(rank[:, None] - rank) + 1, 0).astype(weight.dtype)
        below = fetched(running_sum(tied) - tied / 2, rank) + jnp.sum(pairs * weight, axis=1) / 2
        return tied.at[rank].add(weight, mode="promise_in_bounds"), jnp.sum(asks * below)

    blocks = tuple(jnp.pad(part, (0, -n % size)).reshape(-1, size) for part in (rank, weight, asks))
    return lax.scan(add, jnp.zeros_like(weight), blocks)[1].sum()


def _concordance(prediction: ArrayLike, y: Tree, weight: jax.Array) -> jax.Array:
    (time, event), risk = times_and_events(y), single_column(jnp.asarray(prediction, weight.dtype))
    if risk.shape != time.shape:
        raise ValueError(f"concordance takes one risk for each of {len(time)} rows, but got shape {risk.shape}.")
    # From the latest time to the earliest, and censored rows first: an event is then compared with the rows before it.
    order = jnp.lexsort(lax.stop_gradient((event, -time)))
    first, last = runs(jnp.where(event[order] == 1, time[order], jnp.nan))
    # Events at one time are not comparable. Taken in both orders, each such pair counts half, which is then removed.
    both = jnp.stack([order, order[first + last - jnp.arange(len(order))]])
    rank, asks = ranks(risk, False), jnp.where(weight > 0, weight * event, 0)
    found = jax.vmap(lambda rows: _outranked(*(fetched(part, rows) for part in (rank, weight, asks))))(both).mean()
    weights, asks = fetched(weight, order), fetched(asks, order)
    before = running_sum(weights) - weights
    comparable = fetched(before, first)
    value = ratio(found - jnp.sum(asks * (before - comparable)) / 2, jnp.sum(asks * comparable))
    return jnp.where(jnp.any(jnp.isnan(risk) & (weight > 0)), jnp.nan, jnp.clip(value, 0, 1))


auc = ClassScore(_auc, True, _traits=OF_CLASSES._replace(name="auc", normalises=True, chance=0.5))
average_precision = ClassScore(
    _average_precision, True, _traits=OF_CLASSES._replace(name="average_precision", normalises=True)
)
concordance = Score(
    _concordance,
    True,
    _traits=Traits("concordance", None, (0, 1), has_gradient=False, needs_several_rows=True, chance=0.5),
)
