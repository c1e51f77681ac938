"""The lasso and the elastic net, on centred columns of unit variance."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import (
    Rounding,
    anchor,
    centred,
    compressed,
    least_square,
    lengths,
    nonzero,
    subtract,
)
from jaxrisk._numerics.gram import Gram, plain_gram
from jaxrisk._numerics.linalg import dot
from jaxrisk._numerics.masked import ratio, safe_sqrt
from jaxrisk._numerics.span import Span
from jaxrisk._pytree import Tree, pytree, take
from jaxrisk.data._arrays import columns
from jaxrisk.data._options import hyperparameter
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import BaseLearner, Fit, Sample
from jaxrisk.learners._responses import target_array
from jaxrisk.learners.linear._features import (
    checked_strength,
    gaussian_likelihood,
    is_wide,
    linear_model,
    residual_spread,
)
from jaxrisk.learners.linear._lasso_pivots import pivoted
from jaxrisk.learners.linear._lasso_solver import Features, Solution, Tall, Wide, differentiable, quick


@pytree
class _State:
    origin: jax.Array
    rows: jax.Array  # The features and the targets, less the origin.
    products: Gram | jax.Array  # Of wide rows, only the squares.
    least_square: jax.Array


def _side_by_side(sample: Sample) -> jax.Array:
    return jnp.concatenate([sample.source, columns(target_array(sample.y))], axis=1)


def _for_targets(fn: Callable[..., Tree], features: Features, *stacks: jax.Array) -> Tree:
    """On CPU, an axis of length 1 makes the solver's small sums many times slower."""
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], fn(features, *(stack[0] for stack in stacks)))
    return jax.vmap(partial(fn, features))(*stacks)


@pytree
class _Problem:
    """A sample's features and targets, side by side and standardised.

    A squared penalty counts as a row for each feature, in which it alone is not 0. Those add to the `scale`.
    """

    rows: jax.Array  # In their own units, less the `origin`.
    origin: jax.Array
    shift: jax.Array  # From there to the mean.
    scale: jax.Array
    features: Features
    targets: jax.Array
    ridge: jax.Array | None  # The squared penalty on each standardised column.

    @staticmethod
    def _with_ridge(scale: jax.Array, ridge: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        if ridge is None:
            return scale, None
        scale = lengths(jnp.stack([scale, safe_sqrt(ridge)]))
        return scale, ridge / nonzero(scale) / nonzero(scale)

    @staticmethod
    def of(sample: Sample, ridge: jax.Array | None) -> "_Problem":
        data, d, mass = _side_by_side(sample), sample.source.shape[1], sample.weight / sample.weight.sum()
        origin = anchor(data, mass)
        rows = subtract(data, origin)
        shift = dot(mass, rows)
        scale, ridge = _Problem._with_ridge(lengths(rows - shift, mass), ridge)
        x, y = jnp.split((rows - shift) / nonzero(scale), [d], axis=1)
        if is_wide(sample) and ridge is None:
            return _Problem(rows, origin, shift, scale, Wide(x, jnp.sign(scale[:d]), mass), y.T, None)
        matrix = plain_gram(x, mass) + (0 if ridge is None else jnp.diag(ridge[:d]))
        return _Problem(rows, origin, shift, scale, Tall(matrix), dot(y.T * mass, x), ridge)

    @staticmethod
    def shared(state: _State, sample: Sample, ridge: jax.Array | None) -> tuple["_Problem", jax.Array]:
        """From the shared products, and whether those kept enough digits."""
        rows, d, mass = state.rows, sample.source.shape[1], sample.weight / sample.weight.sum()
        if isinstance(state.products, Gram):
            total, sums = sample.weights.summed(lambda weight, block: (weight.sum(), dot(weight, block)), rows)
            shift, products = sums / total, state.products(sample.weights) / total
            square = jnp.diagonal(products)
        else:
            shift, square = dot(mass, rows), dot(mass, state.products)
        # Far from the shared origin, the difference of squares loses digits.
        exact = jnp.all((square >= state.least_square) & (square - shift**2 >= 0.1 * square))
        scale, ridge = _Problem._with_ridge(safe_sqrt(jnp.where(exact, square - shift**2, 0)), ridge)
        factor = ratio(jnp.ones_like(scale), scale, 0)
        if not isinstance(state.products, Gram):
            parts = Wide(rows[:, :d], factor[:d], mass), ((rows[:, d:] - shift[d:]) * factor[d:]).T
            return _Problem(rows, state.origin, shift, scale, *parts, None), exact
        matrix = jnp.where(exact, products - shift * shift[:, None], 0) * factor * factor[:, None]
        matrix += 0 if ridge is None else jnp.diag(ridge)
        return _Problem(rows, state.origin, shift, scale, Tall(matrix[:d, :d]), matrix[d:, :d], ridge), exact

    def pivoted(self, sample: Sample, penalty: jax.Array) -> Solution:
        d, mass, unit = penalty.shape[1], sample.weight / sample.weight.sum(), nonzero(self.scale)
        rows = jnp.sqrt(mass)[:, None] * (self.rows - self.shift) / unit
        rows = compressed(rows if self.ridge is None else jnp.concatenate([rows, jnp.diag(jnp.sqrt(self.ridge))]))
        rounding = Rounding.of(_side_by_side(sample), mass, unit, jnp.sign(self.scale))

        def one(target: tuple[jax.Array, jax.Array]) -> Solution:
            place = jnp.append(jnp.arange(d), d + target[0])
            return pivoted(rows[:, place], take(rounding, place), target[1])

        return lax.map(one, (jnp.arange(len(penalty)), penalty))


@pytree
class Lasso(BaseLearner):
    alpha: jax.Array

    _follows_affine = _ignores_constants = True
    _predicts_affinely = True
    _takes_unshared = True

    def _penalties(self, sample: Sample) -> tuple[jax.Array, jax.Array | None]:
        """On the absolute coefficients, and on their squares if there is one."""
        return checked_strength(self.alpha, sample), None

    def _prepare(self, key: jax.Array, sample: Sample) -> Tree:
        data = _side_by_side(sample)
        origin = anchor(data, sample.weight)
        rows = subtract(data, origin)
        by_rows = is_wide(sample) and self._penalties(sample)[1] is None
        return _State(origin, rows, rows**2 if by_rows else Gram.of(rows), least_square(rows))

    def _train(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        shape, d = sample.y.shape, sample.source.shape[1]
        (alpha, ridge), stretch = self._penalties(sample), jnp.ones(d) if sample.affine is None else sample.affine.scale
        if ridge is not None:
            ridge = jnp.pad(ridge * stretch**2, (0, columns(sample.y).shape[1]))
        plain = state is None or sample.whole
        shares = isinstance(state, _State) and not plain
        problem, exact = (
            _Problem.shared(cast(_State, state), sample, ridge) if shares else (_Problem.of(sample, ridge), True)
        )
        x_unit, y_unit = jnp.split(nonzero(problem.scale), [d])
        penalty = alpha * (stretch / x_unit) / y_unit[:, None]
        fixed, data, rates = lax.stop_gradient((problem, sample, penalty))
        found = _for_targets(quick, fixed.features, fixed.targets, rates)
        if plain:
            found = when(~found.converged.all(), lambda: fixed.pivoted(data, rates), found)
        else:
            exact &= found.converged.all()
        u = _for_targets(differentiable, problem.features, problem.targets, penalty, found.u)
        coef = u * y_unit[:, None] / x_unit
        level = problem.origin[d:] + (problem.shift[d:] - dot(coef, problem.shift[:d]))
        fitted, spread = dot(coef, problem.rows[:, :d].T).T + level, problem.scale[d:]
        if plain:
            spread = residual_spread(columns(sample.y) - fitted, sample.weight, spread)
        model, coarse = linear_model(sample, coef.T, level, problem.origin[:d], spread, shape[1:])
        info = {"converged": found.converged.all(), "imprecise": found.imprecise.any() | coarse}
        return Fit(model, fitted.reshape(shape), info, exact)

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        """Active features count by their rank (Tibshirani and Taylor 2012), since copies may share a coefficient."""
        source, weight = lax.stop_gradient((sample.source, sample.weight))
        x = centred(source, weight)[0]

        def rank(active: jax.Array) -> jax.Array:
            return jnp.sum(~Span.of(x * active, weight, jnp.zeros((), x.dtype), source * active, None).null)

        freedom = lax.map(rank, columns(fit.model.coef).T != 0).sum() + fit.model.intercept.size
        return gaussian_likelihood(fit.prediction, sample, freedom.astype(sample.weight.dtype))


def lasso(alpha: ArrayLike | Sequence[float] = 1.0) -> BaseLearner:
    """Minimise `sum(weight * residual**2) / (2 * sum(weight)) + sum(alpha * abs(coef))`, with a free intercept.

    Several columns of `y` are fitted one by one.

    Args:
        alpha: a number or one penalty for each feature.

    Returns:
        A learner whose model has `.coef`, of shape `(features,)` or `(features, targets)`, and `.intercept`.

    References:
        Tibshirani (1996), "Regression shrinkage and selection via the lasso".

    >>> round(float(lasso(1.0).fit(jax.random.key(0), [[0], [1], [2]], [1, 3, 5]).coef[0]), 4)
    0.5
    """
    return Lasso(hyperparameter(alpha, "alpha", vector=True))
