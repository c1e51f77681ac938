"""Losses and scores of a numeric prediction. Several targets are averaged."""

import math
from collections.abc import Callable

import jax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.masked import ratio, safe_sqrt, weighted_mean, weighted_sum
from jaxrisk._pytree import Tree
from jaxrisk.data._arrays import columns, single_column
from jaxrisk.data._options import fraction, hyperparameter
from jaxrisk.losses._measure import Loss, Score, Traits


def residuals(prediction: Tree, y: Tree) -> jax.Array:
    """`y - prediction`, of shape `(rows, targets)`."""
    ours, theirs = ([xp.shape(single_column(xp.asarray(a))) for a in jax.tree.leaves(t)] for t in (prediction, y))
    if ours != theirs:
        raise ValueError(
            f"A regression loss needs predictions shaped like y, but they are {ours[0]} and {theirs[0]}. "
            "For class scores use losses.zero_one, log_loss or brier."
        )
    return columns(y) - columns(prediction)


def _squared(prediction: Tree, y: Tree) -> jax.Array:
    """The squared error, which the mean minimises.

    Args:
        prediction: values, shaped like `y`.
        y: the targets, `(rows,)` or `(rows, targets)`. Several are averaged.

    Returns:
        The loss of each row.

    References:
        Gneiting (2011), "Making and evaluating point forecasts".

    >>> squared(jnp.array([1.0, 2.0]), jnp.array([1.0, 5.0])).tolist()
    [0.0, 9.0]
    """
    return xp.mean(residuals(prediction, y) ** 2, axis=1)


def _absolute(prediction: Tree, y: Tree) -> jax.Array:
    """The absolute error, which the median minimises.

    Args:
        prediction: values, shaped like `y`.
        y: the targets, `(rows,)` or `(rows, targets)`. Several are averaged.

    Returns:
        The loss of each row.

    References:
        Gneiting (2011), "Making and evaluating point forecasts".

    >>> absolute(jnp.array([1.0, 2.0]), jnp.array([1.0, 5.0])).tolist()
    [0.0, 3.0]
    """
    return xp.mean(xp.abs(residuals(prediction, y)), axis=1)


def _huber(delta: jax.Array, prediction: Tree, y: Tree) -> jax.Array:
    size = xp.abs(residuals(prediction, y))
    inner = xp.minimum(size, delta)
    return xp.mean(inner * (size - inner / 2), axis=1)


def _pinball(q: jax.Array, prediction: Tree, y: Tree) -> jax.Array:
    residual = residuals(prediction, y)
    return xp.mean(xp.maximum(q * residual, (q - 1) * residual), axis=1)


def _poisson_deviance(prediction: Tree, y: Tree) -> jax.Array:
    """The Poisson deviance, `2 * (y * log(y / prediction) - y + prediction)`.

    Args:
        prediction: the predicted means, shaped like `y`.
        y: counts or rates.

    Returns:
        The loss of each row. It is NaN if a value is negative.

    References:
        Nelder and Wedderburn (1972), "Generalized linear models".

    >>> poisson_deviance(jnp.array([2.0, 1.5]), jnp.array([2.0, 0.0])).tolist()
    [0.0, 3.0]
    """
    residual = residuals(prediction, y)
    y = columns(y)
    mean = columns(prediction)
    # Near the mean, `log1p` keeps the digits that large counts would lose.
    log = xp.log1p(xp.maximum(ratio(xp.where(y > 0, residual, 0), mean, xp.inf), xp.finfo(y.dtype).eps - 1))
    return xp.mean(
        xp.where((y >= 0) & (mean >= 0), 2 * xp.maximum(xp.where(y > 0, y * log, 0) - residual, 0), xp.nan), axis=1
    )


def _r2(prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    """R²: 1 less the ratio of the squared error to the variance of `y`. Higher is better.

    Args:
        prediction: values, shaped like `y`.
        y: the targets, `(rows,)` or `(rows, targets)`. Several are averaged.
        weight: the rows' weights; by default 1.

    Returns:
        The score, 1 at most; NaN if `y` is constant.

    References:
        Kvålseth (1985), "Cautionary note about R²".

    >>> float(r2(jnp.array([1.0, 2.0]), jnp.array([1.0, 5.0])))
    -0.125
    """
    targets = columns(y).T
    shifted = targets - targets[:, xp.argmax(weight), None]  # A constant target becomes exactly 0.
    total = weighted_sum((shifted - weighted_mean(shifted, weight)[:, None]) ** 2, weight)
    return xp.mean(1 - ratio(weighted_sum(residuals(prediction, y).T ** 2, weight), total))


def _rmse(prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    """The root of the mean squared error. Lower is better.

    Args:
        prediction: values, shaped like `y`.
        y: the targets, `(rows,)` or `(rows, targets)`. Several are averaged.
        weight: the rows' weights; by default 1.

    Returns:
        The score, in the units of `y`.

    References:
        Gneiting (2011), "Making and evaluating point forecasts".

    >>> float(rmse(jnp.zeros(2), jnp.array([1.0, 7.0])))
    5.0
    """
    return xp.mean(safe_sqrt(weighted_mean(residuals(prediction, y).T ** 2, weight)))


poisson_deviance = Loss(_poisson_deviance, Traits("poisson_deviance", None, (0, math.inf), best_at_mean=True))
r2 = Score(_r2, True, _traits=Traits("r2", "values", (-math.inf, 1), needs_several_rows=True))
rmse = Score(_rmse, False, _traits=Traits("rmse", "values", (0, math.inf), needs_several_rows=True))
squared = Loss(_squared, Traits("squared", "values", (0, math.inf), quadratic=True, best_at_mean=True))
absolute = Loss(_absolute, Traits("absolute", "values", (0, math.inf)))


def huber(delta: ArrayLike = 1.0) -> Callable[[Tree, Tree], jax.Array]:
    """Half the squared residual up to `delta`, and linear beyond it.

    Args:
        delta: in the units of `y`.

    Returns:
        A loss, `loss(prediction, y)`.

    References:
        Huber (1964), "Robust estimation of a location parameter".

    >>> huber(1.0)(jnp.zeros(2), jnp.array([1.0, 3.0])).tolist()
    [0.5, 2.5]
    """
    return Loss(
        Partial(_huber, hyperparameter(delta, "delta", positive=True)), Traits("huber", "values", (0, math.inf))
    )


def pinball(q: ArrayLike = 0.5) -> Callable[[Tree, Tree], jax.Array]:
    """The loss that a quantile minimises.

    Args:
        q: which quantile, between 0 and 1.

    Returns:
        A loss, `loss(prediction, y)`.

    References:
        Koenker and Bassett (1978), "Regression quantiles".

    >>> pinball(0.75)(jnp.zeros(2), jnp.array([1.0, -1.0])).tolist()
    [0.75, 0.25]
    """
    return Loss(Partial(_pinball, hyperparameter(fraction(q, "q"), "q")), Traits("pinball", "values", (0, math.inf)))
