"""A score that was written for NumPy."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.callbacks import call_on_host, shapes_like, widened
from jaxrisk._pytree import Tree, row_count


def _made_up(like: Tree, labels: int, rng: np.random.Generator) -> Tree:
    """Valid as probabilities, logits, amounts or labels."""

    def values(leaf: Any) -> np.ndarray:
        return (
            rng.uniform(0.1, 0.9, leaf.shape)
            if leaf.dtype.kind == "f"
            else rng.integers(labels, size=leaf.shape).astype(leaf.dtype)
        )

    return widened(jax.tree.map(values, like))


def _trial(fn: Callable[..., Any], prediction: Tree, y: Tree) -> np.ndarray:
    """The score of made-up rows, which shows its shape. It refuses a function that ignores the weights."""
    rng, n, first = np.random.default_rng(0), row_count(y), jax.tree.leaves(prediction)[0]
    labels = max(first.shape[-1], 2) if first.ndim > 1 else 2
    data, other = (_made_up((prediction, y), labels, rng) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):
        try:
            value, moved = (np.asarray(fn(*rows, np.ones(n)), float) for rows in (data, other))
            parts = [np.asarray(fn(*data, 1.0 * (np.arange(n) % 2 == half)), float) for half in (0, 1)]
        except Exception:  # It needs real rows. If those fail too, the run says so.
            return np.zeros(())
    if (
        np.isfinite([value, moved]).all()
        and (value != moved).any()
        and all((part == value).all() for part in parts)
        and n > 20
    ):
        raise ValueError(
            "This score ignores weight, so it would score the training rows along with the test rows. Pass it on, "
            "as in sample_weight=weight."
        )
    return value


def host_score(fn: Callable[..., Any], prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    fn, prediction, y = jax.tree.map(jnp.asarray, (fn, prediction, y))
    shape = shapes_like(_trial(_made_up(fn, 2, np.random.default_rng(0)), prediction, y))

    def scored(fn: Callable[..., Any], prediction: Tree, y: Tree, weight: np.ndarray) -> np.ndarray:
        is_usable = weight.any() and not any(np.isnan(leaf[weight > 0]).any() for leaf in jax.tree.leaves(prediction))
        return np.asarray(fn(prediction, y, weight) if is_usable else np.nan, float)

    return call_on_host(scored, shape, fn, prediction, y, weight)
