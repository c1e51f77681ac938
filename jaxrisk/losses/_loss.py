"""The two kinds of measure, and what the estimators may assume about each."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrisk._inputs.arrays import float_type
from jaxrisk._pytree import Tree, as_partial, assign, pytree, row_count, static


@pytree
class Loss:
    """A loss for each row. Users pass bare functions; built-in losses say more about themselves."""

    fn: Callable[..., jax.Array]
    of_labels: bool = static(default=False)
    needs_logits: bool = static(default=False)
    has_gradient: bool = static(default=True)

    higher_is_better = False

    def __post_init__(self) -> None:
        assign(self, fn=as_partial(self.fn))

    def __call__(self, prediction: Tree, y: Tree) -> jax.Array:
        values = jnp.asarray(self.fn(prediction, y), float_type())
        rows = row_count(y) if hasattr(jax.tree.leaves(y)[0], "shape") else len(y)
        if values.shape != (rows,):
            raise ValueError(
                f"loss must return one number for each row, shape ({rows},), but returned {values.shape}. "
                "Do not average over rows, and mind that (n,) - (n, 1) is (n, n). For a score of a whole "
                "sample, use losses.Score."
            )
        return values


@pytree
class Score:
    """A score of a whole sample: `fn(prediction, y, weight)` gives one number, NaN where undefined.

    `fn` sees all rows and must ignore those of weight 0. `higher_is_better=None` is for scores with no
    better direction, such as a calibration slope, which allow neither selection nor .632+.

    >>> worst = Score(lambda p, y, w: jnp.max(jnp.where(w > 0, abs(p - y), 0)), higher_is_better=False)
    >>> float(worst(jnp.array([1.0, 5.0]), jnp.array([0.0, 0.0]), jnp.array([1.0, 0.0])))
    1.0
    """

    fn: Callable[..., jax.Array]
    higher_is_better: bool | None = static()
    _has_gradient: bool = static(default=True, kw_only=True)

    def __post_init__(self) -> None:
        assign(self, fn=as_partial(self.fn))

    def __call__(self, prediction: Tree, y: Tree, weight: Any = None) -> jax.Array:
        weight = jnp.ones(row_count(y)) if weight is None else jnp.asarray(weight, float_type())
        value = jnp.asarray(self.fn(prediction, y, weight), float_type())
        if value.shape != ():
            raise ValueError(f"A Score must return one number for the sample, but returned shape {value.shape}.")
        return value


Measure = Loss | Score


def as_measure(loss: Any) -> Measure:
    if isinstance(loss, Loss | Score):
        return loss
    if not callable(loss):
        raise ValueError(f"loss must be one function, such as losses.squared, or a Score, but it is {loss!r}.")
    return Loss(loss)


def is_one_of(measure: Measure, *known: Measure) -> bool:
    """Whether it is one of some built-in measures. Identity would not survive a `jit`."""
    return jax.tree.structure(measure) in map(jax.tree.structure, known)


def sign(measure: Measure) -> int:
    """The factor that makes lower better."""
    if measure.higher_is_better is None:
        raise ValueError("A Score with higher_is_better=None has no better direction, so it cannot choose.")
    return -1 if measure.higher_is_better else 1
