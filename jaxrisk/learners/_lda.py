"""Linear discriminant analysis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._inputs.labels import Target
from jaxrisk._numerics.branching import repair
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable, svd
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Tree, pytree, static
from jaxrisk.learners._base import BaseLearner, Fit, Sample
from jaxrisk.learners._basis import anchor, less, whitening
from jaxrisk.learners._constant import as_prediction
from jaxrisk.learners._linear import STABLE, Linear, predict_linear

Solution = tuple[Linear, jax.Array]  # The model, and the scores of all rows.


def _whitened(residual: jax.Array, weight: jax.Array) -> jax.Array:
    """Columns `T` such that `T T'` inverts the scatter, after scaling its diagonal to 1, on its range."""
    n, d = residual.shape
    root = jnp.sqrt(lax.stop_gradient(weight))[:, None]
    if d < n:
        return whitening(root * lax.stop_gradient(residual), jnp.zeros(d, residual.dtype), shortest=False)
    energy = dot(weight, residual**2)
    unit = (energy > 0) * lax.rsqrt(jnp.where(energy > 0, energy, 1))
    rows = root * residual * unit
    left, values, right = svd(rows)
    inverse = ratio(values > 30 * jnp.finfo(values.dtype).eps * values[0], values, 0)
    # The range moves with the rows. This term is 0, and carries that derivative.
    turn = dot((rows - lax.stop_gradient(rows)).T, left * inverse)
    return unit[:, None] * (right.T + turn) * inverse


@pytree
class _Frame:
    """The data in coordinates where, under some weights, the scatter within classes is the identity."""

    origin: jax.Array
    transform: jax.Array
    design: jax.Array
    means: jax.Array
    rows: jax.Array  # Each row's residual from its class mean, then its one-hot class.
    complete: jax.Array  # Whether every feature that varies within classes adds a direction.

    @staticmethod
    def of(x: jax.Array, member: jax.Array, weight: jax.Array) -> "_Frame":
        origin, mass = anchor(x, weight), member.T * weight
        count = mass.sum(axis=1, keepdims=True)
        # An anchor for each class makes a feature that is constant within classes exactly 0.
        anchors = jnp.where(count > 0, lax.map(lambda row: anchor(x, row), mass), origin)
        near = less(x, dot(member, anchors))
        shifts = ratio(dot(mass, near), count, 0)
        residual = near - dot(member, shifts)
        transform = _whitened(residual, weight)
        return _Frame(
            origin,
            transform,
            dot(x - origin, transform),
            dot(anchors - origin + shifts, transform),
            jnp.concatenate([dot(residual, transform), member], axis=1),
            transform.any(axis=0).sum() == jnp.sum(dot(weight, residual**2) > 0),
        )

    def solution(self, gram: jax.Array, floor: float) -> tuple[Solution, jax.Array]:
        """From the weighted Gram matrix of `rows`. Also whether it kept `floor` of its scale in every direction."""
        d = self.transform.shape[1]
        count, sums, unused = jnp.diagonal(gram)[d:], gram[d:, :d], ~self.transform.any(axis=0)
        shifts, prior = ratio(sums, count[:, None], 0), count / count.sum()
        scatter = gram[:d, :d] - dot(shifts.T, sums) + jnp.diag(unused)
        centre = dot(prior, self.means + shifts)
        means = jnp.where(count[:, None] > 0, self.means + shifts - centre, 0)
        u, stable = solve_if_stable(scatter / count.sum(), means.T, floor)
        level = jnp.log(jnp.where(count > 0, prior, 1)) - jnp.sum(means.T * u, axis=0) / 2
        # The slopes average 0, so some class always scores above the least level, and an absent one never wins.
        level = jnp.where(count > 0, level, level.min() + as_prediction(jnp.zeros_like(level), len(level)))
        level -= dot(centre, u)
        coef = dot(self.transform, u)
        stable &= jnp.diagonal(scatter).min() >= floor * jnp.diagonal(gram)[:d].max()
        return (Linear(coef, level - dot(self.origin, coef)), dot(u.T, self.design.T).T + level), stable

    def solved(self, weight: jax.Array) -> Solution:
        solution, stable = self.solution(plain_gram(self.rows, weight), 0.0)
        return jax.tree.map(lambda leaf: leaf * jnp.where(stable, 1, jnp.nan), solution)


def _plain(x: jax.Array, member: jax.Array, weight: jax.Array) -> Solution:
    return _Frame.of(x, member, weight).solved(weight)


@pytree
class Lda(BaseLearner):
    classes: Target = static()
    standardized: bool = static(default=False)  # Standardising changes no score, so a pipeline may skip it.

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _data(self, sample: Sample) -> tuple[jax.Array, jax.Array, jax.Array]:
        return sample.features, jax.nn.one_hot(sample.y, self.classes.classes or 2), sample.weight

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return Fit(*_plain(*self._data(sample)), {})

    def _share(self, key: jax.Array, sample: Sample) -> tuple[_Frame, Gram] | None:
        n, d = sample.features.shape
        if d >= n:
            return None
        frame = _Frame.of(*self._data(sample))
        return frame, Gram.of(frame.rows)

    def _train_all(self, shared: tuple[_Frame, Gram] | None, key: jax.Array, sample: Sample) -> Fit:
        return self._fit(key, sample) if shared is None else Fit(*shared[0].solved(sample.weight), {})

    def _train(self, shared: tuple[_Frame, Gram] | None, key: jax.Array, sample: Sample) -> Fit:
        if shared is None:
            return self._fit(key, sample)
        frame, gram = shared
        quick, stable = frame.solution(gram(sample.weight), STABLE)
        # Which directions a singular scatter drops depends on the weights, so they cannot be shared.
        return Fit(*repair(~(stable & frame.complete), quick, _plain, *self._data(sample)), {})


def lda(classes: Any = 2) -> BaseLearner:
    """Gaussian classes with one covariance, and the class shares for priors. Scores are logits.

    Directions with no variance within classes are ignored. The model has `.coef` of shape
    `(features, classes)` and `.intercept`.

    >>> model = lda().fit(jax.random.key(0), [[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> int(lda().predict(model, [[3]]).argmax())
    1
    """
    return Lda(Target.of(classes or 0))
