"""A score that was written for NumPy."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.callbacks import call_on_host, shapes_like, widened
from jaxrisk._pytree import Tree, row_count

_MOST_COPIES = 20


def _made_up(like: Tree, labels: int, as_logits: bool = False) -> Tree:
    """Valid as probabilities, amounts or labels, or else as the logs of probabilities."""
    rng = np.random.default_rng(0)

    def values(leaf: Any) -> np.ndarray:
        if leaf.dtype.kind != "f":
            return np.resize(np.arange(labels), leaf.shape).astype(leaf.dtype)
        shares = rng.uniform(0.1, 0.9, leaf.shape)
        return np.log(shares / shares.sum(axis=-1, keepdims=True)) if as_logits else shares

    return widened(jax.tree.map(values, like))


def _trial(
    fn: Callable[..., Any], prediction: Tree, y: Tree, weight: np.ndarray | None = None, rows: Any = slice(None)
) -> np.ndarray:
    """The score of made-up rows, which shows its shape."""
    first = jax.tree.leaves(prediction)[0]
    n = row_count(y)
    labels = max(first.shape[-1], 2) if first.ndim > 1 else 2
    weight = np.ones(n) if weight is None else weight
    for as_logits in (True, False):
        # It may need real rows. If those fail too, the run says so.
        with warnings.catch_warnings(action="ignore"), suppress(Exception):
            data = _made_up(prediction, labels, as_logits), _made_up(y, labels), weight
            return np.asarray(_made_up(fn, 2)(*jax.tree.map(lambda leaf: leaf[rows], data)), float)
    return np.zeros(())


def _forgets_weights(fn: Callable[..., Any], prediction: Tree, y: Tree) -> bool:
    """Whether writing rows out moves the score of made-up ones, while weighting them alike does not."""
    counts = np.random.default_rng(0).choice([1, 2, 5], row_count(y))
    plain = _trial(fn, prediction, y)
    weighted = _trial(fn, prediction, y, weight=counts.astype(float))
    written_out = _trial(fn, prediction, y, rows=np.repeat(np.arange(len(counts)), counts))
    return np.array_equal(plain, weighted) and not np.allclose(plain, written_out, equal_nan=True)


def _scored(forgets: bool, fn: Callable[..., Any], prediction: Tree, y: Tree, weight: np.ndarray) -> np.ndarray:
    """Rows of weight 0 are left out and small whole weights written out, so that `fn` cannot forget them."""
    if forgets and (weight % 1).any():  # Equal weights of any size leave a plan's counts.
        weight = np.round(weight / weight[weight > 0].min(), 5)
    are_counts = not (weight % 1).any() and weight.mean() <= _MOST_COPIES
    if forgets and not are_counts:
        raise ValueError(
            "This Score ignores its third argument, so it cannot take the rows' weights into account. Pass them on, as "
            "in sample_weight=weight."
        )
    rows = np.repeat(np.arange(len(weight)), weight.astype(int) if are_counts else weight > 0)
    prediction, y, weight = jax.tree.map(lambda leaf: leaf[rows], (prediction, y, weight))
    if not len(rows) or any(np.isnan(leaf).any() for leaf in jax.tree.leaves(prediction)):
        return np.array(np.nan)
    return np.asarray(fn(prediction, y, np.ones_like(weight) if are_counts else weight), float)


def host_score(fn: Callable[..., Any], prediction: Tree, y: Tree, weight: jax.Array) -> jax.Array:
    fn, prediction, y = jax.tree.map(jnp.asarray, (fn, prediction, y))
    scored = partial(_scored, _forgets_weights(fn, prediction, y))
    return call_on_host(scored, shapes_like(_trial(fn, prediction, y)), fn, prediction, y, weight)
