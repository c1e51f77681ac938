"""Ordinal regression with proportional odds: `P(y <= k) = sigmoid(thresholds[k] - x @ coef)`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import anchor, subtract
from jaxrisk._numerics.linalg import dot
from jaxrisk._pytree import Flag, Tree, pytree, static
from jaxrisk.data._arrays import columns
from jaxrisk.data._labels import Classes, Target
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.objectives._learner import ObjectiveLearner

FAR = 1e4  # The threshold below the lowest class that has rows, and above the highest.


class Ordered(NamedTuple):
    """The model of `ordinal`. Counted from `origin`, a column with a large offset costs no digits."""

    coef: jax.Array
    origin: jax.Array
    cuts: jax.Array  # Between the classes, for `(x - origin) @ coef`. Those round a class without rows are equal.

    @property
    def thresholds(self) -> jax.Array:
        return self.cuts + jnp.sum(self.origin * self.coef, axis=-1, keepdims=True)

    def bounds(self) -> tuple[jax.Array, jax.Array]:
        """Of each class."""
        return jnp.append(-FAR, self.cuts), jnp.append(self.cuts, FAR)

    def linear(self, x: Tree) -> jax.Array:
        return dot(subtract(columns(x), self.origin), self.coef)


def _log_chance(lower: jax.Array, upper: jax.Array, eta: jax.Array) -> jax.Array:
    """`log(sigmoid(upper - eta) - sigmoid(lower - eta))`, in a form that keeps its digits in both tails."""
    return -jax.nn.softplus(eta - upper) - jax.nn.softplus(lower - eta) + jnp.log(-jnp.expm1(lower - upper))


@pytree
class _Thresholds:
    """`theta` holds a cut above each class but the last, then the coefficients."""

    alpha: jax.Array
    origin: jax.Array
    counts: jax.Array

    @property
    def start(self) -> jax.Array:
        below = jnp.cumsum(self.counts)[:-1]
        above = jnp.cumsum(self.counts[::-1])[-2::-1]
        return jnp.append(jnp.where(below * above > 0, jnp.log(below / above), 0), 0 * self.origin)

    def model(self, theta: jax.Array) -> Ordered:
        cuts, coef = jnp.split(theta, [len(self.counts) - 1])
        places = jnp.arange(len(self.counts))
        last_present = lax.cummax(jnp.where(self.counts > 0, places, -1))
        cuts = jnp.where(last_present[:-1] < 0, -FAR, cuts[last_present[:-1]])
        return Ordered(coef, self.origin, jnp.where(last_present[:-1] == last_present[-1], FAR, cuts))

    def row_losses(self, theta: jax.Array, x: Tree, y: jax.Array) -> jax.Array:
        model = self.model(theta)
        lower, upper = model.bounds()
        # As a product, picking each row's own cuts has a quick derivative.
        marks = jax.nn.one_hot(y, len(self.counts), dtype=theta.dtype)
        return -_log_chance(dot(marks, lower), dot(marks, upper), model.linear(x))

    def penalty(self, theta: jax.Array) -> jax.Array:
        return jnp.sum(self.alpha * self.model(theta).coef ** 2) / 2

    def suits(self, y: jax.Array, weight: jax.Array) -> Flag:
        return jnp.all((dot(weight, jax.nn.one_hot(y, len(self.counts))) > 0) == (self.counts > 0))


@pytree
class Ordinal(ObjectiveLearner):
    alpha: jax.Array
    classes: Target = static()

    convex = True
    steps = 100

    def _shrinks(self, sample: Sample) -> Flag:
        return xp.sum(self.alpha) > 0

    @property
    def _target(self) -> Target:
        return self.classes._replace(outcome="ordered")

    def _form(self, key: jax.Array, sample: Sample) -> _Thresholds:
        features = sample.features.shape[1]
        if jnp.ndim(self.alpha) and len(self.alpha) != features:
            raise ValueError(f"There are {len(self.alpha)} penalties, but x has {features} features.")
        counts = dot(lax.stop_gradient(sample.weight), jax.nn.one_hot(sample.y, self.classes.classes or 2))
        return _Thresholds(self.alpha, anchor(sample.features, sample.weight), counts)

    def _predict(self, model: Ordered, x: Tree) -> jax.Array:
        if columns(x).shape[1] != len(model.coef):
            raise ValueError(f"x has {columns(x).shape[1]} features, but the model was fitted on {len(model.coef)}.")
        lower, upper = model.bounds()
        is_absent = lower == upper
        logs = _log_chance(lower, jnp.where(is_absent, lower + 1, upper), model.linear(x)[:, None])
        return jnp.where(is_absent, as_prediction(jnp.zeros_like(lower), len(lower)), logs)


def ordinal(alpha: ArrayLike | Sequence[float] = 0.0, *, classes: Classes) -> BaseLearner:
    """Proportional odds: minimise `sum(weight * log_loss) + sum(alpha * coef**2) / 2`, for classes that have an order.

    Args:
        alpha: a number or one penalty for each feature; 0 gives maximum likelihood.
        classes: their number, or their labels from the lowest to the highest. Text needs an order: from these labels,
            or from an ordered categorical `y`.

    Returns:
        A learner that predicts logits. Its model has `.coef` and `.thresholds`, and the chance of class `k` or a lower
        one is `sigmoid(thresholds[k] - x @ coef)`.

    References:
        McCullagh (1980), "Regression models for ordinal data".

    >>> y = ["mild", "mild", "severe", "none", "mild", "none", "severe", "severe"]
    >>> model = ordinal(classes=("none", "mild", "severe")).fit(0, [0, 1, 2, 1, 3, 0, 3, 1], y)
    >>> round(float(model.coef[0]), 2)
    0.93
    """
    target = Target.of_classifier(classes)
    if target.labels and isinstance(target.labels[0], str) and not isinstance(classes, tuple | list):
        target = target._replace(labels=None)  # The order of a set or an array may be an accident, so `y` must give it.
    return Ordinal(hyperparameter(alpha, "alpha", vector=True), target)
