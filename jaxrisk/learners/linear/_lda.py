"""Linear discriminant analysis."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.conditioning import STABLE, anchor, subtract, whitening
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable, svd
from jaxrisk._numerics.masked import ratio
from jaxrisk._pytree import Flag, Tree, pytree, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners.linear._features import in_own_units

Solution = tuple[Linear, jax.Array]  # The model, and the scores of all rows.


def _whitening(residual: jax.Array, weight: jax.Array) -> jax.Array:
    """Columns `T` such that `T T'` inverts the scatter, after scaling its diagonal to 1, on its range."""
    n, d = residual.shape
    sqrt_weight = jnp.sqrt(lax.stop_gradient(weight))[:, None]
    if d < n:
        return whitening(sqrt_weight * lax.stop_gradient(residual), jnp.zeros(d, residual.dtype), shortest=False)
    energy = dot(weight, residual**2)
    unit = (energy > 0) * lax.rsqrt(jnp.where(energy > 0, energy, 1))
    rows = sqrt_weight * residual * unit
    left, values, right = svd(rows)
    inverse = ratio(values > 30 * jnp.finfo(values.dtype).eps * values[0], values, 0)
    # The range moves with the rows. This term is 0, and carries that derivative.
    rotation = dot((rows - lax.stop_gradient(rows)).T, left * inverse)
    return unit[:, None] * (right.T + rotation) * inverse


@pytree
class _Whitened:
    """The data in coordinates where, under some weights, the scatter within classes is the identity."""

    origin: jax.Array
    transform: jax.Array
    design: jax.Array
    means: jax.Array
    rows: jax.Array  # Each row's residual from its class mean, then its one-hot class.
    complete: jax.Array  # Whether every feature that varies within classes adds a direction.

    @staticmethod
    def of(x: jax.Array, member: jax.Array, weight: jax.Array) -> "_Whitened":
        origin, mass = anchor(x, weight), member.T * weight
        count = mass.sum(axis=1, keepdims=True)
        # An anchor for each class makes a feature that is constant within classes exactly 0.
        anchors = jnp.where(count > 0, lax.map(lambda row: anchor(x, row), mass), origin)
        near = subtract(x, dot(member, anchors))
        shifts = ratio(dot(mass, near), count, 0)
        residual = near - dot(member, shifts)
        transform = _whitening(residual, weight)
        return _Whitened(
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
        intercept = jnp.log(jnp.where(count > 0, prior, 1)) - jnp.sum(means.T * u, axis=0) / 2
        # The slopes average 0, so some class always scores above the least intercept, and an absent one never wins.
        intercept = jnp.where(
            count > 0, intercept, intercept.min() + as_prediction(jnp.zeros_like(intercept), len(intercept))
        )
        intercept -= dot(centre, u)
        coef = dot(self.transform, u)
        stable &= jnp.diagonal(scatter).min() >= floor * jnp.diagonal(gram)[:d].max()
        return (Linear(coef, intercept - dot(self.origin, coef)), dot(u.T, self.design.T).T + intercept), stable

    def solved(self, weight: jax.Array) -> Solution:
        solution, stable = self.solution(plain_gram(self.rows, weight), 0.0)
        return jax.tree.map(lambda leaf: leaf * jnp.where(stable, 1, jnp.nan), solution)


@pytree
class Lda(BaseLearner):
    classes: Target = static()

    _follows_affine = True  # Scaling the features changes no score.

    @property
    def _target(self) -> Target:
        return self.classes

    def _whitened(self, sample: Sample) -> _Whitened:
        return _Whitened.of(sample.source, jax.nn.one_hot(sample.y, self.classes.classes or 2), sample.weight)

    def _prepare(self, key: jax.Array, sample: Sample) -> tuple[_Whitened, Gram] | None:
        n, d = sample.source.shape
        if d >= n:
            return None
        whitened = self._whitened(sample)
        return whitened, Gram.of(whitened.rows)

    def _train(self, state: tuple[_Whitened, Gram] | None, key: jax.Array, sample: Sample) -> Fit:
        whitened, exact = self._whitened(sample) if state is None else state[0], cast(Flag, True)
        if state is None or sample.whole:
            model, scores = whitened.solved(sample.weight)
        else:
            (model, scores), stable = whitened.solution(state[1](sample.weight), STABLE)
            # Which directions a singular scatter drops depends on the weights, so they cannot be shared.
            exact = stable & whitened.complete
        return Fit(in_own_units(model, sample), scores, {}, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)


def lda(classes: Classes = 2) -> BaseLearner:
    """Gaussian classes with one covariance, and the class shares for priors. Scores are logits.

    Directions with no variance within classes are ignored. The model has `.coef` of shape
    `(features, classes)` and `.intercept`.

    >>> model = lda().fit(jax.random.key(0), [[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> int(lda().predict(model, [[3]]).argmax())
    1
    """
    return Lda(Target.of(classes or 0))
