"""The refusal of a user's predictions that have an entry for each pair of rows."""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp

from jaxrisk._pytree import Tree, row_count


def check_row_wise(predict: Callable[[Tree], Tree], x: Tree, prediction: Tree) -> None:
    """An axis as long as the rows may be an accident, unless it grows with them."""
    shapes = [jnp.shape(leaf)[1:] for leaf in jax.tree.leaves(prediction)]
    if row_count(x) < 2 or not any(length and length % row_count(x) == 0 for shape in shapes for length in shape):
        return
    fewer = shapes
    with suppress(TypeError, ValueError):  # The function is tied to these very rows.
        found = jax.eval_shape(lambda: predict(jax.tree.map(lambda leaf: leaf[1:], x)))
        fewer = [leaf.shape[1:] for leaf in jax.tree.leaves(found)]
    if fewer != shapes:
        raise ValueError(
            "The prediction has an entry for each pair of rows, as the logits of InfoNCE have, so training rows would "
            "enter a test row's loss. Predict each row's embedding, and compare the rows in a losses.Score that "
            "ignores those of weight 0."
        )
