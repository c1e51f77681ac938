"""Linear discriminant analysis."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.conditioning import PRECISE, anchor, lengths, nonzero, subtract
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.span import Span, stability_floor
from jaxrisk._pytree import Number, Tree, pytree, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners.linear._features import linear_model


def _whitening(residual: jax.Array, weight: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Columns `T` such that `T T'` inverts the scatter on its range, once its diagonal is 1. Also their error."""
    unit, zero = nonzero(lengths(residual, weight)), jnp.zeros((), x.dtype)
    span = Span.of(*lax.stop_gradient((residual / unit, weight, zero, x, unit)))
    transform, error = span.whitening(zero)
    transform = span.unrotated(transform)
    if x.shape[1] >= len(x):  # The range moves with the rows. This term is 0, and carries that derivative.
        rows = jnp.sqrt(lax.stop_gradient(weight))[:, None] * residual / unit
        fixed = lax.stop_gradient(rows)
        transform += dot((rows - fixed).T, dot(dot(fixed, transform), dot(transform.T, transform)))
    return transform / unit[:, None], error


@pytree
class _Whitened:
    """The data in coordinates where, under some weights, the scatter within classes is the identity."""

    origin: jax.Array
    transform: jax.Array
    design: jax.Array
    means: jax.Array
    rows: jax.Array  # Each row's residual from its class mean, then its one-hot class.
    complete: jax.Array  # Whether every feature that varies within classes adds a direction.
    error: jax.Array

    @staticmethod
    def of(x: jax.Array, member: jax.Array, weight: jax.Array) -> "_Whitened":
        origin, mass = anchor(x, weight), member.T * weight
        count = mass.sum(axis=1, keepdims=True)
        # An anchor for each class makes a feature that is constant within classes exactly 0.
        anchors = jnp.where(count > 0, lax.map(lambda row: anchor(x, row), mass), origin)
        near = subtract(x, dot(member, anchors))
        shifts = ratio(dot(mass, near), count, 0)
        residual = near - dot(member, shifts)
        transform, error = _whitening(residual, weight, x)
        return _Whitened(
            origin,
            transform,
            dot(x - origin, transform),
            dot(anchors - origin + shifts, transform),
            jnp.concatenate([dot(residual, transform), member], axis=1),
            transform.any(axis=0).sum() == jnp.sum(dot(weight, jnp.abs(residual)) > 0),
            error,
        )

    def fit(self, sample: Sample, gram: jax.Array, floor: jax.Array | None = None, pins: Number = 0) -> Fit:
        """From the weighted Gram matrix of `rows`. It is exact if that kept `floor` of its scale in every direction.

        `pins` is added to the scatter.
        """
        d = self.transform.shape[1]
        count, sums, unused = jnp.diagonal(gram)[d:], gram[d:, :d], ~self.transform.any(axis=0)
        shifts, prior = ratio(sums, count[:, None], 0), count / count.sum()
        scatter = gram[:d, :d] - dot(shifts.T, sums) + jnp.diag(unused) + pins
        centre = dot(prior, self.means + shifts)
        means = jnp.where(count[:, None] > 0, self.means + shifts - centre, 0)
        u, stable = solve_if_stable(scatter / count.sum(), means.T, floor)
        # Scores grow with the squared distance from the centre, and their rounding must not blur two near classes.
        products = dot(means, u)
        squares = jnp.diagonal(products)
        apart = squares + squares[:, None] - 2 * products + jnp.where(jnp.eye(len(count)), jnp.inf, 1)
        blurred = jnp.any(jnp.finfo(u.dtype).eps * squares > 10 * PRECISE * apart)
        intercept = jnp.log(jnp.where(count > 0, prior, 1)) - squares / 2
        # The slopes average 0, so some class always scores above the least intercept, and an absent one never wins.
        intercept = jnp.where(
            count > 0, intercept, intercept.min() + as_prediction(jnp.zeros_like(intercept), len(intercept))
        )
        intercept -= dot(centre, u)
        spread = 1 + jnp.sqrt(squares.max())
        model, coarse = linear_model(sample, dot(self.transform, u), intercept, self.origin, spread, count.shape)
        if floor is not None:
            stable &= jnp.diagonal(scatter).min() >= floor * jnp.diagonal(gram)[:d].max()
        # Errors reach a score through both the row and the class mean, and no averaging over rows damps them.
        info = {"imprecise": coarse | blurred | (self.error > PRECISE / 4)}
        return Fit(model, dot(u.T, self.design.T).T + intercept, info, stable)


@pytree
class _State:
    whitened: _Whitened
    rows: Gram
    differs: jax.Array  # 1 where a feature is not at the origin.
    coefficients: Gram  # Of the directions, of length 1, in which each feature's coefficient grows.

    def pins(self, weights: Weights) -> jax.Array:
        """A feature that is constant in a replicate, as a rare category may be, has its coefficient held at 0."""
        return self.coefficients((weights.summed(dot, self.differs) == 0).astype(self.differs.dtype))


@pytree
class Lda(BaseLearner):
    classes: Target = static()

    _follows_affine = True  # Scaling the features changes no score.
    _predicts_affinely = _ignores_constants = True

    @property
    def _target(self) -> Target:
        return self.classes

    def _whitened(self, sample: Sample) -> _Whitened:
        return _Whitened.of(sample.source, jax.nn.one_hot(sample.y, self.classes.classes or 2), sample.weight)

    def _prepare(self, key: jax.Array, sample: Sample) -> _State | None:
        n, d = sample.source.shape
        if d >= n:
            return None
        whitened = self._whitened(sample)
        differs, directions = (sample.source != whitened.origin).astype(sample.weight.dtype), whitened.transform.T
        return _State(whitened, Gram.of(whitened.rows), differs, Gram.of((directions / nonzero(lengths(directions))).T))

    def _train(self, state: _State | None, key: jax.Array, sample: Sample) -> Fit:
        whitened = self._whitened(sample) if state is None else state.whitened
        if state is None or sample.whole:
            fit = whitened.fit(sample, plain_gram(whitened.rows, sample.weight))
            return Fit(*nan_where(~fit.exact, fit[:3]))
        fit = whitened.fit(
            sample, state.rows(sample.weights), stability_floor(whitened.error), state.pins(sample.weights)
        )
        # Which directions a singular scatter drops depends on the weights, so they cannot be shared.
        return fit._replace(exact=fit.exact & whitened.complete)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)


def lda(classes: Classes = 2) -> BaseLearner:
    """Linear discriminant analysis: Gaussian classes with one covariance, and the class shares for priors.

    Directions with no variance within classes are ignored.

    Args:
        classes: their number, or their labels.

    Returns:
        A learner that predicts logits. Its model has `.coef` of shape `(features, classes)` and `.intercept`.

    References:
        Fisher (1936), "The use of multiple measurements in taxonomic problems".

    >>> model = lda().fit(jax.random.key(0), [[0], [1], [4], [5]], [0, 0, 1, 1])
    >>> int(lda().predict(model, [[3]]).argmax())
    1
    """
    return Lda(Target.of_classifier(classes))
