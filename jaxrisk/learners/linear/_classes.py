"""The families of logistic regression: `loss = -log(softmax(eta)[y])`. With two classes, `eta` is their difference."""

from collections.abc import Callable
from functools import reduce

import jax
import numpy as np
import scipy.linalg

from jaxrisk._backends import xp
from jaxrisk._numerics.conditioning import STABLE
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, einsum, solve_if_stable
from jaxrisk._numerics.masked import sum_of_few
from jaxrisk._pytree import Flag, pytree, replace, static
from jaxrisk.learners._model import Linear
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import LEAST_CURVATURE, Curvature, Family


def _present(sample: Sample, classes: int) -> jax.Array:
    def counts(weight: jax.Array, y: jax.Array) -> jax.Array:
        return dot(weight, xp.one_hot(y, classes, dtype=weight.dtype))

    return xp.stop_gradient(sample.weights).summed(counts, sample.y) > 0


def _helmert(classes: int) -> np.ndarray:
    """Orthonormal contrasts, so that the penalty on them is scikit-learn's on the classes' coefficients."""
    return scipy.linalg.helmert(classes).T


def _largest(values: jax.Array) -> jax.Array:
    return reduce(xp.maximum, values) if len(values) <= 16 else values.max(axis=0)


@pytree
class _OfClasses(Family):
    present: jax.Array  # The classes that have training rows. The others score far below them.

    least_residual = 1.0

    @property
    def is_trivial(self) -> jax.Array:
        return self.present.sum() < 2

    @property
    def _floor(self) -> jax.Array:
        return as_prediction(self.present.astype(float), len(self.present))


@pytree
class Binomial(_OfClasses):
    @staticmethod
    def of(sample: Sample) -> "Binomial":
        """A replicate that lacks a class has no minimum, so it is fitted from scratch and then counts its own."""
        return Binomial(sample.y, _present(sample, 2))

    def loss(self, eta: jax.Array) -> jax.Array:
        return xp.softplus((1 - 2 * self.y.astype(eta.dtype)) * eta[0])

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        sign = 1 - 2 * self.y.astype(eta.dtype)
        wrong = 1 / (1 + xp.exp(xp.minimum(-sign * eta, 80)))  # It keeps its digits when it is small.
        return sign * wrong, Curvature(xp.maximum(wrong * (1 - wrong), LEAST_CURVATURE)[0])

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        sides = xp.array([-0.5, 0.5]) * self.present.all()
        return model.mapped(lambda part: part * sides, self._floor), linear * sides + self._floor


@pytree
class _Softmax(Curvature):
    """`diag(p) - p p'` for each row, in forms that do not subtract nearly equal numbers when a class is nearly sure."""

    probability: jax.Array
    is_class: jax.Array

    def _centred(self, change: jax.Array) -> jax.Array:
        change -= sum_of_few(self.is_class * change)
        return change - sum_of_few(self.probability * change)

    def times(self, change: jax.Array) -> jax.Array:
        return self.probability * self._centred(change)

    def along(self, change: jax.Array) -> jax.Array:
        return sum_of_few(self.probability * (change - sum_of_few(self.probability * change)) ** 2)

    def blocks(self, gram: Callable[[jax.Array], jax.Array], weight: jax.Array) -> jax.Array:
        """In contrasts. Each pair of classes adds curvature to the difference of their scores."""
        classes = len(self.probability)
        first, second = np.triu_indices(classes, 1)
        grams = xp.vmap(gram)(weight * self.probability[first] * self.probability[second])
        differences = _helmert(classes)[first] - _helmert(classes)[second]
        return einsum("pkl,pij->klij", (differences[:, :, None] * differences[:, None]).astype(grams.dtype), grams)


@pytree
class Multinomial(_OfClasses):
    in_contrasts: bool = static()  # An L1 penalty is on each class's own coefficients.

    @staticmethod
    def of(sample: Sample, classes: int, in_contrasts: bool) -> "Multinomial":
        return Multinomial(sample.y, xp.ones(classes, bool), in_contrasts)

    def bound_to(self, sample: Sample) -> tuple["Multinomial", Sample]:
        return replace(self, present=_present(sample, self.outputs)), sample

    @property
    def outputs(self) -> int:
        return len(self.present)

    @property
    def contrasts(self) -> np.ndarray | None:
        return _helmert(self.outputs) if self.in_contrasts else None

    @property
    def flat_levels(self) -> jax.Array:
        return plain_gram(xp.asarray(_helmert(self.outputs), float), ~self.present)

    def _competing(self, eta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Also each row's own class."""
        return xp.where(self.present[:, None], eta, -1e30), self.y == xp.arange(self.outputs)[:, None]

    def loss(self, eta: jax.Array) -> jax.Array:
        eta, is_class = self._competing(eta)
        behind = xp.where(is_class, -xp.inf, eta - sum_of_few(is_class * eta))
        most = _largest(behind)
        return xp.softplus(most + xp.log(sum_of_few(xp.exp(behind - most))))

    def derivatives(self, eta: jax.Array) -> tuple[jax.Array, Curvature]:
        eta, is_class = self._competing(eta)
        odds = xp.exp(eta - xp.stop_gradient(_largest(eta)))
        wrong = sum_of_few(xp.where(is_class, 0, odds))
        slope = xp.where(is_class, -wrong, odds) * (1 / sum_of_few(odds))
        mean_variance = sum_of_few(xp.abs(slope * (1 - xp.abs(slope)))) / (self.outputs - 1)
        return slope, _Softmax(mean_variance, slope + is_class, is_class)

    def holds_levels(self, eta: jax.Array, weight: jax.Array) -> Flag:
        """Whether the intercepts, which no penalty holds, have curvature of one size in all directions."""
        slope, _ = self.derivatives(eta)
        probability = slope + self._competing(eta)[1]
        pairs = dot(weight * probability, probability.T) * ~xp.eye(self.outputs, dtype=bool)
        own = pairs.sum(axis=0)
        pinned = own.max() * (xp.diag(~self.present) + 1 / self.outputs)  # Absent classes, and a shift of all scores.
        return solve_if_stable(xp.diag(own) - pairs + pinned, own[:, None], STABLE)[1]

    def presented(self, model: Linear, linear: jax.Array, sample: Sample) -> tuple[Linear, jax.Array]:
        """An absent class follows the mean of the others. Without an L1 penalty, that mean is 0."""

        def by_class(values: jax.Array) -> jax.Array:
            mean = dot(values, self.present / self.present.sum(dtype=values.dtype))[..., None]
            return xp.where(self.present, values, mean) - (mean if self.in_contrasts else 0)

        return model.mapped(by_class, self._floor), by_class(linear) + self._floor
