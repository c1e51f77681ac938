"""Scores that exist already, one for each row, as the readings of a loss that passes them on."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._arrays import float_type, is_array_like, place, rows_of, single_column
from jaxrisk.data._options import real_numbers
from jaxrisk.data._schema import Schema
from jaxrisk.estimators._given import Reading
from jaxrisk.losses._measure import Loss, Traits

Bounds = tuple[float | None, float | None]


def _itself(score: jax.Array, y: Tree) -> jax.Array:
    return score


def _checked_bounds(bounds: Any) -> tuple[float, float]:
    if bounds is None:
        return -math.inf, math.inf
    if not is_traced(bounds) and np.shape(bounds) == (2,):
        ends = [side * math.inf if end is None else end for side, end in zip((-1, 1), bounds, strict=True)]
        least, most = real_numbers(ends, "bounds").tolist()
        if least < most:
            return least, most
    raise ValueError(f"bounds must be the least and the most that a score can be, as in (0, 1), but it is {bounds!r}.")


def _checked_scores(value: Any, name: str, rows: int | None, least: float, most: float) -> Any:
    scores = single_column(rows_of(value, name, rows, "prediction")) if is_array_like(value) else None
    if scores is None or scores.ndim != 1:
        raise ValueError(
            f"Without y and loss, {name} must be one score for each row. Flatten several for each example, and name "
            "the examples in groups=."
        )
    scores = scores.astype(float_type())
    ends = np.array([least, most], float_type())
    slack = 1e-6 * np.abs(ends[np.isfinite(ends)]).max(initial=0)
    is_outside = (scores < ends[0] - slack) | (scores > ends[1] + slack)
    if is_traced(scores):
        return jnp.where(is_outside, jnp.nan, jnp.clip(scores, *ends))
    if is_outside.any():
        raise ValueError(
            f"{place(name, is_outside)} is {scores[is_outside][0]:g}, outside bounds=({least:g}, {most:g})."
        )
    return scores.clip(*ends)


def readings(given: dict[str, Any], bounds: Bounds | None, weight: Any) -> tuple[list[Reading], Any]:
    """Also whether all scores are 0 or 1. If only a trace can tell, there is a reading for either case."""
    least, most = _checked_bounds(bounds)
    scores = [_checked_scores(value, name, len(weight), least, most) for name, value in given.items()]
    y = np.zeros(len(weight), float_type())
    general = Reading(Loss(_itself, Traits("score", range=(least, most))), scores, y, Schema())
    if bounds is not None and (least, most) != (0, 1):
        return [general], False
    binary = general._replace(measure=Loss(_itself, Traits("score", range=(0, 1), binary=True)))
    xp: Any = jnp if is_traced((scores, weight)) else np
    is_binary = xp.all(xp.stack([(each == 0) | (each == 1) | (weight == 0) for each in scores]))
    return [binary, general] if is_traced(is_binary) else [binary if is_binary else general], is_binary
