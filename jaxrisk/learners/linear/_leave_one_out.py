"""Leave-one-out of ridge regression from one fit, and for many penalties from one decomposition.

In a basis that whitens the problem of the weakest penalty, one rotation makes the data's Gram matrix and the
penalty's both diagonal. Unlike the singular vectors of the features themselves, it does not suffer from their units.
"""

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import PRECISE, STABLE, anchor
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, left_singular_vectors, solve
from jaxrisk._numerics.span import stability_floor
from jaxrisk._pytree import replace
from jaxrisk.data._arrays import columns
from jaxrisk.learners._model import Linear
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._sample import Sample
from jaxrisk.learners._smoother import Path, Smoother
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._family import Curvature
from jaxrisk.learners.linear._features import COARSEST, Features, is_coarse, is_wide, linear_model
from jaxrisk.learners.linear._mapped import SharedRows
from jaxrisk.learners.linear._plain import Minimum
from jaxrisk.learners.linear._regression import Regression

_COUPLING = 2000  # In units of precision: what rounding may leave off the diagonal, next to what is on it.


def _in_basis(regression: Regression, y: jax.Array) -> Smoother:
    _, coordinates, objective, _ = Minimum.of(regression)
    weight = objective.weight
    rows = objective.design.gram.rows
    matrix = plain_gram(rows, weight) + objective.design.penalty_matrix
    right = dot(rows, solve(matrix, xp.eye(len(matrix)))) * weight[:, None]
    return Smoother.of(rows, right, y, coordinates.basis.error)


def ridge_smoother(regression: Regression) -> Smoother:
    family, penalty, sample = regression
    weight = sample.weight
    y = columns(target_array(sample.y)) - family.level
    if not is_wide(sample) or penalty.l2.ndim:
        return _in_basis(regression, y)
    dual = SharedRows.of(None, sample, for_one=True).design(sample, penalty.l2)
    gradient = xp.pad(xp.diag(-weight), ((0, 0), (1, 0)))  # Of targets that are 1 for one row each.
    u, stable = dual.solve(dual.system(Curvature(xp.ones(())), weight, None), gradient, xp.maximum(dual.floor, STABLE))
    hat = dot(u[:, 1:], dual.products) + u[:, :1]
    smoother = Smoother.of_dual(u[:, 1:].T, hat.T, y, weight, penalty.l2)
    left, right = (xp.pad(side, ((0, 0), (0, 1))) for side in (smoother.left, smoother.right))  # As a basis has.
    smoother = replace(smoother, left=left, right=right, info={"imprecise": xp.array(False)})
    return when(~stable, lambda: _in_basis(regression, y), smoother)


def ridge_path(alphas: jax.Array, sample: Sample) -> Path:
    y = columns(target_array(sample.y))
    weight = sample.weight
    weakest = xp.min(xp.where(alphas > 0, alphas, xp.maximum(alphas.max(), 1)))
    features = Features.of(sample, weakest)
    y_origin = anchor(y, weight)
    basis = Basis.of(features.x, weight, features.penalty(sample, weakest), features.span)
    y = y - y_origin
    rotation = left_singular_vectors(basis.coefs[1:])
    # A second pass gets the digits of the small values.
    rotation = dot(rotation, left_singular_vectors(dot(rotation.T, basis.coefs[1:])))
    rotation = xp.block_diag(1, rotation).astype(y.dtype)
    design = dot(basis.design(features.x, weight), rotation)
    coefs = dot(rotation.T, basis.coefs)
    data = plain_gram(design, weight)
    matrices = data + alphas[:, None, None] * dot(coefs, coefs.T)
    diagonals = xp.diagonal(matrices, axis1=1, axis2=2)
    coupled = matrices**2 > (_COUPLING * xp.finfo(y.dtype).eps) ** 2 * diagonals[:, None] * diagonals[:, :, None]

    sums = dot(y.T * weight, design)
    squares = design.T**2
    u = sums / diagonals[:, None]  # (penalties, targets, coordinates)
    residual = y.T - dot(u, design.T)
    leverage = weight * dot(1 / diagonals, squares)
    held_out = residual / (1 - leverage)[:, None]
    # Without row i, the coordinates move by `design[i] * weight[i] * held_out[i] / diagonals`.
    cross = weight * dot((sums - u * xp.diagonal(data)) / diagonals[:, None], design.T)
    square = weight**2 * dot(xp.diagonal(data) / diagonals**2, squares) - weight
    errors = dot(residual**2, weight)
    training = errors[..., None] + held_out * (2 * cross + held_out * square[:, None])

    def model(u: jax.Array, errors: jax.Array) -> tuple[Linear, jax.Array]:
        coef, intercept = basis.model(dot(u, rotation.T))
        spread = xp.sqrt(xp.maximum(errors, COARSEST**2 * dot(weight, y**2)) / weight.sum())
        level = intercept + y_origin
        model = linear_model(sample, features.of_source(coef).T, level, features.origin, spread)
        coarse = is_coarse(level, spread) | features.is_noisy(coef, xp.where(spread > 0, spread, xp.inf))
        return model.mapped(lambda part: part.reshape(part.shape[:-1] + sample.y.shape[1:])), coarse

    models, coarse = xp.vmap(model)(u, errors)
    floor = stability_floor(basis.error)
    exact = (coupled.sum() == diagonals.size) & (diagonals.min() > floor) & (leverage.max() < 1 - floor)
    exact &= (basis.error <= PRECISE) & ~coarse.any() & xp.isfinite(training.sum())
    return Path(held_out.transpose(0, 2, 1), xp.maximum(training, 0).mean(axis=1), models, exact)
