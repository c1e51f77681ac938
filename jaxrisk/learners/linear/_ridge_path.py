"""Leave-one-out for many ridge penalties, from one decomposition.

In a basis that whitens the problem of the weakest penalty, one rotation makes the data's Gram matrix and the
penalty's both diagonal. Unlike the singular vectors of the features themselves, it does not suffer from their units.
"""

import jax
import jax.numpy as jnp

from jaxrisk._numerics.conditioning import PRECISE, anchor
from jaxrisk._numerics.gram import plain_gram
from jaxrisk._numerics.linalg import dot, svd
from jaxrisk._numerics.span import stability_floor
from jaxrisk.data._arrays import columns
from jaxrisk.learners._model import Linear
from jaxrisk.learners._protocol import Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners._smoother import Path
from jaxrisk.learners.linear._basis import Basis
from jaxrisk.learners.linear._features import COARSEST, Features

_COUPLING = 2000  # In units of precision: what rounding may leave off the diagonal, next to what is on it.


def ridge_path(alphas: jax.Array, sample: Sample) -> Path:
    y, weight = columns(target_array(sample.y)), sample.weight
    weakest = jnp.min(jnp.where(alphas > 0, alphas, jnp.maximum(alphas.max(), 1)))
    features, y_origin = Features.of(sample, weakest), anchor(y, weight)
    basis, y = Basis.of(features.x, weight, features.strength, features.span), y - y_origin
    turn = svd(basis.coefs[1:])[0]
    turn = dot(turn, svd(dot(turn.T, basis.coefs[1:]))[0])  # A second pass gets the digits of the small values.
    turn = jax.scipy.linalg.block_diag(1, turn).astype(y.dtype)
    design, coefs = dot(basis.design(features.x, weight), turn), dot(turn.T, basis.coefs)
    data = plain_gram(design, weight)
    matrices = data + alphas[:, None, None] * dot(coefs, coefs.T)
    diagonals = jnp.diagonal(matrices, axis1=1, axis2=2)
    coupled = matrices**2 > (_COUPLING * jnp.finfo(y.dtype).eps) ** 2 * diagonals[:, None] * diagonals[:, :, None]

    sums, squares = dot(y.T * weight, design), design.T**2
    u = sums / diagonals[:, None]  # (penalties, targets, coordinates)
    residual = y.T - dot(u, design.T)
    leverage = weight * dot(1 / diagonals, squares)
    held_out = residual / (1 - leverage)[:, None]
    # Without row i, the coordinates move by `design[i] * weight[i] * held_out[i] / diagonals`.
    cross = weight * dot((sums - u * jnp.diagonal(data)) / diagonals[:, None], design.T)
    square = weight**2 * dot(jnp.diagonal(data) / diagonals**2, squares) - weight
    errors = dot(residual**2, weight)
    training = errors[..., None] + held_out * (2 * cross + held_out * square[:, None])

    def model(u: jax.Array, errors: jax.Array) -> tuple[Linear, jax.Array]:
        coef, intercept = basis.model(dot(u, turn.T))
        spread = jnp.sqrt(jnp.maximum(errors, COARSEST**2 * dot(weight, y**2)) / weight.sum())
        return features.model(sample, coef, intercept + y_origin, spread, sample.y.shape[1:], shared=False)

    models, coarse = jax.vmap(model)(u, errors)
    floor = stability_floor(basis.error)
    exact = (coupled.sum() == diagonals.size) & (diagonals.min() > floor) & (leverage.max() < 1 - floor)
    exact &= (basis.error <= PRECISE) & ~coarse.any() & jnp.isfinite(training.sum())
    return Path(held_out.transpose(0, 2, 1), jnp.maximum(training, 0).mean(axis=1), models, exact)
