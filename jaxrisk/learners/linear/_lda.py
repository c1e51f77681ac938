"""Linear discriminant analysis."""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.blocks import Weights
from jaxrisk._numerics.conditioning import PRECISE, STABLE, anchor, lengths, nonzero, subtract
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot, solve_if_stable
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.span import Span, stability_floor
from jaxrisk._pytree import Number, Tree, pytree, static
from jaxrisk.data._labels import Classes, Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, nan_where, predict_linear
from jaxrisk.learners._protocol import Fit, Shared, Tags
from jaxrisk.learners._responses import as_prediction
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._features import is_coarse, linear_model


def _whitening(residual: jax.Array, weight: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Columns `T` such that `T T'` inverts the scatter on its range, once its diagonal is 1. Also their error."""
    unit = nonzero(lengths(residual, weight))
    zero = xp.zeros((), x.dtype)
    span = Span.of(*xp.stop_gradient((residual / unit, weight, zero, x, unit)))
    transform, error = span.whitening(zero)
    transform = span.unrotated(transform)
    if x.shape[1] >= len(x):  # The range moves with the rows. This term is 0, and carries that derivative.
        rows = xp.sqrt(xp.stop_gradient(weight))[:, None] * residual / unit
        fixed = xp.stop_gradient(rows)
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
        origin = anchor(x, weight)
        mass = member.T * weight
        count = mass.sum(axis=1, keepdims=True)
        # An anchor for each class makes a feature that is constant within classes exactly 0.
        anchors = xp.where(count > 0, xp.map(lambda row: anchor(x, row), mass), origin)
        near = subtract(x, dot(member, anchors))
        shifts = ratio(dot(mass, near), count, 0)
        residual = near - dot(member, shifts)
        transform, error = _whitening(residual, weight, x)
        return _Whitened(
            origin,
            transform,
            dot(x - origin, transform),
            dot(anchors - origin + shifts, transform),
            xp.concatenate([dot(residual, transform), member], axis=1),
            transform.any(axis=0).sum() == xp.sum(dot(weight, xp.abs(residual)) > 0),
            error,
        )

    def fit(self, sample: Sample, gram: jax.Array, floor: jax.Array | None = None, pins: Number = 0) -> Fit:
        """From the weighted Gram matrix of `rows`. It is exact if that kept `floor` of its scale in every direction.

        `pins` is added to the scatter.
        """
        d = self.transform.shape[1]
        count = xp.diagonal(gram)[d:]
        sums = gram[d:, :d]
        unused = ~self.transform.any(axis=0)
        shifts = ratio(sums, count[:, None], 0)
        prior = count / count.sum()
        scatter = gram[:d, :d] - dot(shifts.T, sums) + xp.diag(unused) + pins
        centre = dot(prior, self.means + shifts)
        means = xp.where(count[:, None] > 0, self.means + shifts - centre, 0)
        u, stable = solve_if_stable(scatter / count.sum(), means.T, floor)
        # Scores grow with the squared distance from the centre, and their rounding must not blur two near classes.
        products = dot(means, u)
        squares = xp.diagonal(products)
        apart = squares + squares[:, None] - 2 * products + xp.where(xp.eye(len(count)), xp.inf, 1)
        blurred = xp.any(xp.finfo(u.dtype).eps * squares > 10 * PRECISE * apart)
        intercept = xp.log(xp.where(count > 0, prior, 1)) - squares / 2
        # The slopes average 0, so some class always scores above the least intercept, and an absent one never wins.
        intercept = xp.where(
            count > 0, intercept, intercept.min() + as_prediction(xp.zeros_like(intercept), len(intercept))
        )
        intercept -= dot(centre, u)
        spread = 1 + xp.sqrt(squares.max())
        model = linear_model(sample, dot(self.transform, u), intercept, self.origin, spread)
        if floor is not None:
            stable &= xp.diagonal(scatter).min() >= floor * xp.diagonal(gram)[:d].max()
        # Errors reach a score through both the row and the class mean, and no averaging over rows damps them.
        info = {"imprecise": is_coarse(intercept, spread) | blurred | (self.error > PRECISE / 4)}
        return Fit(model, dot(u.T, self.design.T).T + intercept, info, stable)

    def own_fit(self, sample: Sample) -> Fit:
        """Under the weights for which the data was whitened."""
        fit = self.fit(sample, plain_gram(self.rows, sample.weight))
        return nan_where(~fit.exact, fit._replace(exact=None))


@pytree
class _SharedScatter:
    whitened: _Whitened
    rows: Gram
    differs: jax.Array  # 1 where a feature is not at the origin.
    coefficients: Gram  # Of the directions, of length 1, in which each feature's coefficient grows.

    def pins(self, weights: Weights) -> jax.Array:
        """A feature that is constant in a replicate, as a rare category may be, has its coefficient held at 0."""
        return self.coefficients((weights.summed(dot, self.differs) == 0).astype(self.differs.dtype))


class _LeftOut(NamedTuple):
    """A row's part is taken out of the sums, which is exact."""

    whitened: _Whitened
    gram: jax.Array
    sample: Sample

    def without(self, row: jax.Array) -> tuple[Linear, jax.Array]:
        own = self.whitened.rows[row]
        gram = self.gram - self.sample.weight[row] * xp.outer(own, own)
        fit = self.whitened.fit(self.sample, gram, stability_floor(self.whitened.error))
        keeps_classes = xp.all(xp.diagonal(gram) >= STABLE * xp.diagonal(self.gram))
        return fit.model, fit.exact & self.whitened.complete & keeps_classes


@pytree
class Lda(BaseLearner):
    classes: Target = static()

    # Scaling the features changes no score.
    _tags = Tags(follows_lineage=True, ignores_constants=True, predicts_affinely=True, runs_in_numpy=True)

    @property
    def _target(self) -> Target:
        return self.classes

    def _shrinks(self, sample: Sample) -> bool:
        return False

    def _whitened(self, sample: Sample) -> _Whitened:
        return _Whitened.of(sample.source, xp.one_hot(sample.y, self.classes.classes or 2), sample.weight)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._whitened(sample).own_fit(sample)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        rows, features = sample.source.shape
        if features >= rows or sample.feature_map is not None:
            return Shared()
        whitened = self._whitened(sample)
        differs = (sample.source != whitened.origin).astype(sample.weight.dtype)
        directions = whitened.transform.T / nonzero(lengths(whitened.transform.T))
        state = _SharedScatter(whitened, Gram.of(whitened.rows), differs, Gram.of(directions.T))
        return Shared(state, whitened.own_fit(sample))

    def _fit_replicate(self, state: _SharedScatter, key: jax.Array, sample: Sample) -> Fit:
        whitened = state.whitened
        floor = stability_floor(whitened.error)
        fit = whitened.fit(sample, state.rows(sample.weights), floor, state.pins(sample.weights))
        # Which directions a singular scatter drops depends on the weights, so they cannot be shared.
        return fit._replace(exact=fit.exact & whitened.complete)

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, _LeftOut]:
        whitened = self._whitened(sample)
        return whitened.own_fit(sample), _LeftOut(whitened, plain_gram(whitened.rows, sample.weight), sample)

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
