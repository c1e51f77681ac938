"""What a user's model is trained on: a loss of its predictions or an objective of its parameters, and a penalty."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._numerics.host import needing_jax
from jaxrisk._pytree import Tree, row_count
from jaxrisk.data._arrays import float_type
from jaxrisk.data._options import function
from jaxrisk.losses._measure import Loss, as_measure

Function = Callable[..., Tree]


def checked_terms(loss: Any, objective: Any, penalty: Any) -> tuple[Loss | None, Function | None, Function | None]:
    if (loss is None) == (objective is None):
        raise ValueError("Give either loss(prediction, y) or objective(params, x, y, key), and not both.")
    penalty = None if penalty is None else function(penalty, "penalty", "penalty(params)")
    if objective is not None:
        return None, function(objective, "objective", "objective(params, x, y, key)"), penalty
    measure = as_measure(loss)
    if not isinstance(measure, Loss) or not measure._traits.has_gradient:
        raise ValueError(
            "The training loss needs a value and a gradient for each row, such as losses.log_loss or "
            "losses.squared. Give zero_one, or a score, to the estimator's loss= instead."
        )
    return measure, None, penalty


def objective_of_rows(objective: Function, params: Tree, x: Tree, y: Tree, key: jax.Array) -> jax.Array:
    with needing_jax("objective", "Write it with jax.numpy."):
        values = objective(params, x, y, key)
    if getattr(values, "shape", None) != (row_count(x),):
        raise ValueError(
            f"objective must return one number for each row, shape ({row_count(x)},), but returned "
            f"{jax.tree.map(jnp.shape, values)}. Do not average over rows, and give a term without rows as penalty=."
        )
    return jnp.asarray(values, float_type())


def penalty_of(penalty: Function | None, params: Tree) -> jax.Array:
    with needing_jax("penalty", "Write it with jax.numpy."):
        value = 0.0 if penalty is None else penalty(params)
    if jax.tree.map(jnp.shape, value) != ():
        raise ValueError(
            f"penalty must return one number, but returned {jax.tree.map(jnp.shape, value)}. Sum its terms."
        )
    return jnp.asarray(value, float_type())
