"""Restricted cubic splines (Harrell, Regression Modeling Strategies)."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._numerics.conditioning import nonzero
from jaxrisk._numerics.masked import ratio
from jaxrisk._numerics.ordered import Sorted
from jaxrisk._pytree import Tree, is_traced, pytree, static
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._options import real_numbers, whole_number
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Effect, Fit, Shared
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import STEP_TAGS, Chosen, Step, StepModel, checked_columns


@pytree
class Knots(StepModel):
    knots: jax.Array  # (chosen columns, knots)


def _terms(x: jax.Array, knots: jax.Array) -> jax.Array:
    """Of one column: itself, then a curve for each knot but the last two. That of a repeated knot is 0."""
    span = nonzero(knots[-1] - knots[0])
    place = (x[:, None] - knots[0]) / span
    knots = (knots - knots[0]) / span
    own = knots[:-2]
    last = knots[-1]
    before = xp.max(xp.where(knots < last, knots, 0))
    inside = xp.minimum(place, last)
    cubic = xp.maximum(inside - own, 0) ** 3 - xp.maximum(inside - before, 0) ** 3 * ratio(last - own, last - before, 0)
    # Beyond the last knot, the cubes would cancel each other's digits.
    curves = cubic + 3 * (last - own) * (before - own) * xp.maximum(place - last, 0)
    return xp.column_stack([x, span * curves * ((own < before) & (xp.diff(own, prepend=-1.0) > 0))])


@pytree
class Splines(Step):
    count: int = static()
    places: jax.Array | None

    _name = "splines"
    _tags = STEP_TAGS._replace(runs_in_numpy=True)

    def _applies_to(self, column: Column) -> bool:
        return column.kind == "number"

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "splines")
        return [(Column(c.name), *(Column(c.label + "'" * j) for j in range(1, self.count - 1))) for c in chosen]

    def _effect(self, sample: Sample) -> Effect:
        return "general" if self.places is None else super()._effect(sample)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        if self.places is not None:
            return super()._share(key, sample)
        return Shared(Sorted.of(self._arrange(sample.described).picked(sample.features)))

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        arrangement = self._arrange(sample.described)
        if self.places is None:
            return self._fit_replicate(Sorted.of(arrangement.picked(sample.features)), key, sample)
        model = Knots(arrangement, xp.tile(xp.asarray(self.places, sample.weight.dtype), (len(arrangement.chosen), 1)))
        return Fit(model, self._predict(model, sample.x), {})

    def _fit_replicate(self, state: Sorted | Fit, key: jax.Array, sample: Sample) -> Fit:
        if isinstance(state, Fit):
            return state
        arrangement = self._arrange(sample.described)
        outer = 0.1 if self.count == 3 else 0.05 if self.count < 7 else 0.025
        levels = tuple(np.linspace(outer, 1 - outer, self.count).tolist())
        knots = state.quantiles(sample.weight, levels)
        is_tied = xp.sum(knots[:, 1:] != knots[:, :-1], axis=1, keepdims=True) < 2  # There would be no curve.
        knots = when(
            is_tied.any(), lambda: xp.where(is_tied, state.distinct_quantiles(sample.weight, levels), knots), knots
        )
        model = Knots(arrangement, knots)
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: Knots, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        terms = xp.vmap(_terms, (1, 0), 1)(model._arrangement.picked(matrix), model.knots)
        return model._arrangement.arranged(matrix, terms.reshape(len(matrix), -1))


def splines(knots: int | ArrayLike | Sequence[float] = 4, *, columns: Chosen = None) -> BaseLearner:
    """Follow each column by curves, whose linear model is cubic between the knots and straight outside them.

    The `knots - 2` curves are those of R's `rms::rcs`, in the column's own units.

    Args:
        knots: three or more places, or their number. They are then equally spaced quantiles of the training rows: from
            10% to 90% for three, from 5% to 95% for four to six, and from 2.5% to 97.5% for more. If ties leave fewer
            than three, they are those quantiles of the distinct values.
        columns: names or positions; by default all numbers with more than two values. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has `.knots`, and the `.names` of the columns that it passes on.

    References:
        Harrell (2015), "Regression Modeling Strategies".

    >>> model = splines(3).fit(0, {"age": np.arange(11.0)}, np.zeros(11))
    >>> model.names, np.round(model.knots).tolist()
    (('age', "age'"), [[1.0, 5.0, 9.0]])
    """
    places = xp.asarray(knots, float) if is_traced(knots) else real_numbers(knots, "knots")
    if places.ndim == 0:
        return Splines(whole_number(knots, "knots", 3), None, columns=checked_columns(columns))
    if (
        places.ndim > 1
        or len(places) < 3
        or not (is_traced(places) or np.all(np.isfinite(places[1:]) & (np.diff(places) > 0)))
    ):
        raise ValueError(f"knots must be a count, or three or more places in rising order, but it is {knots!r}.")
    return Splines(len(places), xp.asarray(places), columns=checked_columns(columns))
