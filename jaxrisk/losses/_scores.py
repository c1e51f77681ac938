"""Weighted scores of a whole sample. Each is NaN where it is undefined."""

import math
from collections.abc import Hashable
from dataclasses import field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.masked import ratio, weighted_mean, weighted_sum
from jaxrisk._pytree import Number, Tree, is_traced, pytree, replace, static
from jaxrisk.data._arrays import columns, single_column
from jaxrisk.data._options import fraction, hyperparameter
from jaxrisk.data._schema import Labels
from jaxrisk.losses._classification import class_scores, predicted_class, usable
from jaxrisk.losses._measure import Score, Traits
from jaxrisk.losses._regression import residuals


def _if_usable(value: jax.Array, scores: jax.Array, is_class: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(jnp.all(usable(scores, is_class) | (weight == 0)), value, jnp.nan)


def _log_odds(scores: jax.Array) -> jax.Array:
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


def _ranks(score: jax.Array, rounded: bool) -> jax.Array:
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


def _binary_auc(rank: jax.Array, positive: jax.Array, weight: jax.Array) -> jax.Array:
    hits, misses = jnp.where(positive, weight, 0), jnp.where(positive, 0, weight)
    tied = jnp.zeros_like(misses).at[rank].add(misses, mode="promise_in_bounds", wrap_negative_indices=False)
    beaten = (jnp.cumsum(tied) - tied / 2).at[rank].get(mode="promise_in_bounds", wrap_negative_indices=False)
    value = ratio(jnp.sum(hits * beaten), jnp.sum(hits) * jnp.sum(misses))
    # Sums of weights round, and separable rows must give exactly 1.
    separable = jnp.min(jnp.where(hits > 0, rank, len(rank))) > jnp.max(jnp.where(misses > 0, rank, -1))
    return jnp.where(separable & ~jnp.isnan(value), 1, jnp.minimum(value, 1))


def _column_aucs(scores: jax.Array, is_class: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.vmap(lambda score, positive: _binary_auc(_ranks(score, True), positive, weight), 1)(scores, is_class)


def _checked_column(column: int | None, classes: int) -> int:
    if column is None and classes > 2:
        raise ValueError(f"With {classes} classes, a threshold needs the class that it is for: pass positive= too.")
    if column is not None and column >= classes:
        raise ValueError(f"positive={column} names no class: the scores are of classes 0 to {classes - 1}.")
    return 1 if column is None else column


def _auc(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None) -> jax.Array:
    prediction = single_column(jnp.asarray(prediction))
    if prediction.ndim == 1:  # The positive class's score. Only the order matters, so a logit and a probability agree.
        sides = [jnp.zeros_like(prediction), prediction]
        prediction = jnp.stack(sides[::-1] if column == 0 else sides, axis=1)
    scores, is_class = class_scores(prediction, y)
    chosen = slice(None) if column is None else slice(_checked_column(column, scores.shape[1]), column + 1)
    if scores.shape[1] == 2:
        value = _binary_auc(_ranks(scores[:, 1] - scores[:, 0], False), is_class[:, 1], weight)
    else:
        value = jnp.mean(_column_aucs(_log_odds(scores)[:, chosen], is_class[:, chosen], weight))
    return _if_usable(value, scores, is_class, weight)


def _r2(prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    targets = columns(y).T
    shifted = targets - targets[:, jnp.argmax(weight), None]  # A constant target becomes exactly 0.
    total = weighted_sum((shifted - weighted_mean(shifted, weight)[:, None]) ** 2, weight)
    return jnp.mean(1 - ratio(weighted_sum(residuals(prediction, y).T ** 2, weight), total))


def _tallies(
    prediction: ArrayLike, y: ArrayLike, weight: jax.Array, column: int | None = None, threshold: Number | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each class, the weight that is rightly predicted, that belongs to it, and that is predicted.

    With a `column` or a `threshold` there are two classes: the rest, and the positive one.
    """
    scores, is_class = class_scores(prediction, y)
    said, actual = predicted_class(scores) == jnp.arange(scores.shape[1])[:, None], is_class.T
    if column is not None or threshold is not None:
        column = _checked_column(column, scores.shape[1])
        # A share of votes that equals the threshold reaches it, however the softmax rounds.
        says = said[column] if threshold is None else jax.nn.softmax(scores)[:, column] >= threshold * (1 - 1e-6)
        said, actual = jnp.stack([~says, says]), jnp.stack([~actual[column], actual[column]])
    right, belongs, predicted = (jnp.sum(jnp.where(rows, weight, 0), axis=1) for rows in (said & actual, actual, said))
    return _if_usable(right, scores, is_class, weight), belongs, predicted


def _f1(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, **options: Any) -> jax.Array:
    right, actual, said = _tallies(prediction, y, weight, **options)
    each = ratio(2 * right, actual + said)
    return each[1] if len(each) == 2 else weighted_mean(each, actual + said > 0)


def _balanced_accuracy(prediction: ArrayLike, y: ArrayLike, weight: jax.Array, **options: Any) -> jax.Array:
    right, actual, _ = _tallies(prediction, y, weight, **options)
    return jnp.where(jnp.sum(actual > 0) > 1, weighted_mean(ratio(right, actual), actual > 0), jnp.nan)


@pytree
class ClassScore(Score):
    """A score of class scores. Of two classes the second in sorted order is positive, unless `using` names one."""

    _positive: Hashable = static(default=None, kw_only=True)  # A label,
    _column: int | None = static(default=None, kw_only=True)  # and its code once the labels are known.
    _threshold: Number | None = field(default=None, kw_only=True)

    def using(self, positive: Any = None, threshold: ArrayLike | None = None) -> "ClassScore":
        """This score for one class against the rest.

        Args:
            positive: the label of that class.
            threshold: a row is predicted positive if its probability reaches this; by default, if that class has
                the highest score. `auc` has no threshold.

        >>> scores, y = jnp.log(jnp.array([[0.8, 0.2], [0.6, 0.4]])), jnp.array([0, 1])
        >>> float(f1(scores, y)), float(f1.using(threshold=0.3)(scores, y))
        (0.0, 1.0)
        """
        score = self
        if positive is not None:
            if np.ndim(positive) or is_traced(positive):
                raise ValueError(f"positive must be one concrete label, but it is {positive!r}.")
            score = replace(score, _positive=np.asarray(positive).item(), _column=None)
        if threshold is not None:
            if self._traits.normalises:
                raise ValueError(f"{self._traits.name} ranks the rows, so it takes no threshold.")
            threshold = hyperparameter(fraction(threshold, "threshold"), "threshold")
            score = replace(score, _threshold=threshold, _traits=self._traits._replace(takes="logits"))
        return score

    def _bind(self, labels: Labels | None) -> "ClassScore":
        positive: Any = self._positive
        if positive is None:
            return self
        if labels is None and isinstance(positive, int | float) and positive >= 0 and positive % 1 == 0:
            return replace(self, _column=int(positive))
        if positive not in (labels or ()):
            raise ValueError(f"positive={positive!r} is not among the labels {labels or '0, 1, ...'}.")
        return replace(self, _column=(labels or ()).index(positive))

    def _describe(self, labels: Labels | None) -> str:
        """What follows the name in a caption."""
        positive = labels[1] if self._positive is None and labels and len(labels) == 2 else self._positive
        parts = [] if positive is None else [f"positive class {positive!r}"]
        if self._threshold is not None and not is_traced(self._threshold):
            parts.append(f"threshold {self._threshold:g}")
        return f" ({', '.join(parts)})" if parts else ""

    def __call__(self, prediction: Tree, y: Tree, weight: ArrayLike | None = None) -> jax.Array:
        column = self._bind(None)._column if self._column is None else self._column
        options = {
            name: value for name, value in (("column", column), ("threshold", self._threshold)) if value is not None
        }
        return Score.__call__(replace(self, fn=partial(self.fn, **options)), prediction, y, weight)


_OF_RANKS = Traits(takes="class scores", range=(0, 1), has_gradient=False, needs_several_rows=True)

auc = ClassScore(_auc, True, _traits=_OF_RANKS._replace(name="auc", normalises=True, chance=0.5))
r2 = Score(_r2, True, _traits=Traits("r2", "values", (-math.inf, 1), needs_several_rows=True))
f1 = ClassScore(_f1, True, _traits=_OF_RANKS._replace(name="f1"))
balanced_accuracy = ClassScore(_balanced_accuracy, True, _traits=_OF_RANKS._replace(name="balanced_accuracy"))
