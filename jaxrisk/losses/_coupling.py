"""An experiment that shows whether a user's loss or score reads rows that it must not.

A measure is handed all rows, and weights then pick out the test rows. If a row's loss depends on the others, as a
contrastive loss does, training rows enter the test loss. So the function is tried on made-up rows, of which some are
then changed. That needs no real data, and so works alike under `jit`.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.jaxprs import cost
from jaxrisk._pytree import Tree, is_key, is_traced

_QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0}
_passed: deque[int] = deque(maxlen=256)  # Hashes of traces. One call traces a measure several times.


def _made_up(rng: np.random.Generator, like: Any, level: int | None = None) -> np.ndarray:
    """Valid as probabilities, amounts or labels. Values of `level` 0 are lower than those of level 1."""
    upper = rng.integers(2, size=like.shape) if level is None else np.full(like.shape, level)
    if not jnp.issubdtype(like.dtype, jnp.floating):
        return upper.astype(like.dtype)
    values = 0.5 * upper + rng.uniform(0.05, 0.45, like.shape)
    return np.where(upper * rng.random(like.shape) > 0.7, 1, values).astype(like.dtype)  # Some are the label 1.0.


def _experiments(like: Tree, rows: int) -> Iterator[tuple[np.ndarray, list[Tree]]]:
    """The rows that stay, and two sets of data that differ in all the others."""
    rng = np.random.default_rng(0)
    start, *others = (jax.tree.map(lambda leaf, k=level: _made_up(rng, leaf, k), like) for level in (None, 0, 1))

    def mixed(stays: np.ndarray, other: Tree) -> Tree:
        return jax.tree.map(lambda a, b: np.where(stays, a.T, b.T).T if a.shape[:1] == (rows,) else a, start, other)

    for stays in (np.arange(rows) % 2 == 1, np.arange(rows) < rows // 2):
        yield stays, [mixed(stays, other) for other in others]


def reads_other_rows(fn: Callable[..., jax.Array], prediction: Tree, y: Tree, rows: int, weighted: bool) -> bool:
    """Whether a row's loss depends on other rows; if `weighted`, a score on the targets of rows of weight 0.

    A score may well read the prediction of any row, as when it knows them all to be equal.
    """
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)), (prediction, y))
    weight = jax.ShapeDtypeStruct((rows,), jnp.result_type(float))
    traced = jax.make_jaxpr(lambda data, weight: jnp.asarray(fn(*data, *[weight] * weighted), float))(like, weight)
    name = hash(str(traced.jaxpr))
    calls_python = cost(traced.jaxpr).work == math.inf  # Which may count its calls, or raise on such rows.
    if rows < 2 or name in _passed or calls_python or any(map(is_key, jax.tree.leaves(like))):
        return False

    def experiment(data: Tree, weight: jax.Array) -> jax.Array:
        rng = np.random.default_rng(1)
        constants = [
            c if not is_traced(c) else jnp.zeros(c.shape, c.dtype) if is_key(c) else _made_up(rng, c)
            for c in traced.consts
        ]
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves((data, weight)))[0]

    # Compiled ahead of time, it runs at once even inside the caller's trace.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        program = jax.jit(experiment).lower(like, weight).compile(_QUICK)
        for stays, versions in _experiments(like, rows):
            versions = [(versions[0][0], y) for _, y in versions] if weighted else versions
            first, second = (np.asarray(program(data, stays.astype(weight.dtype))) for data in versions)
            first, second = (first, second) if weighted else (first[stays], second[stays])
            known = np.isfinite(first) & np.isfinite(second)
            if np.any(np.abs(first[known] - second[known]) > 1e-4 * np.abs(first[known]).max(initial=0) + 1e-7):
                return True
    _passed.append(name)
    return False
