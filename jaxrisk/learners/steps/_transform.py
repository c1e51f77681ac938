"""A user's function of each row, as a step."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.host import needing_jax
from jaxrisk._pytree import Tree, is_traced, pytree
from jaxrisk.data._arrays import columns as as_matrix
from jaxrisk.data._arrays import float_type
from jaxrisk.data._columns import Column, Columns, require_numbers
from jaxrisk.data._options import function
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.steps._step import Chosen, Step, StepModel, checked_columns

_TRIAL_ROWS = 13


@pytree
class Transform(Step):
    fn: Callable[[jax.Array], Tree]

    _name = "transform"

    def _applied(self, x: jax.Array) -> jax.Array:
        with needing_jax("transform's function", "Write it with jax.numpy, or apply it to the table beforehand."):
            result = self.fn(x)
        if any(jnp.shape(leaf)[:1] != x.shape[:1] for leaf in jax.tree.leaves(result)):
            raise ValueError(
                f"transform's function must give a row for each row, but of shape {x.shape} it made "
                f"{jax.tree.map(jnp.shape, result)}."
            )
        return as_matrix(result)

    def _gaps(self, chosen: Columns) -> list[bool]:
        """For each column that the function makes, whether these columns' gaps reach it, as a trial shows."""
        rows = np.random.default_rng(0).uniform(0.1, 0.9, (_TRIAL_ROWS, len(chosen))).astype(float_type())
        with_gaps = np.where([bool(column.missing) for column in chosen], np.nan, rows)
        width = jax.eval_shape(self._applied, rows).shape[1]
        with jax.ensure_compile_time_eval():
            results = [self._applied(jnp.asarray(part)) for part in (rows, rows[::-2], with_gaps)]
        if is_traced(results):
            return [False] * width
        whole, part, incomplete = map(np.asarray, results)
        if not np.allclose(whole[::-2], part, 1e-3, 1e-6, equal_nan=True):
            raise ValueError(
                "What transform's function makes of a row depends on the other rows, so test rows would leak into "
                "training. Use a step that is fitted, such as standardize(), or a jaxrisk.Learner as the step."
            )
        return (np.isnan(incomplete) & ~np.isnan(whole)).any(axis=0).tolist()

    def _made(self, chosen: Columns) -> list[Columns]:
        require_numbers(chosen, "transform", takes_missing=True)
        gaps = [found or None for found in self._gaps(chosen)]  # The function may make new ones.
        if len(gaps) == len(chosen):
            kinds = ["binary" if column.kind == "binary" else "number" for column in chosen]
            return [(Column(column.name, *rest),) for column, *rest in zip(chosen, kinds, gaps, strict=True)]  # type: ignore[arg-type]
        made = tuple(
            Column(f"f({chosen[0].label}{', ...' * (len(chosen) > 1)})[{j}]", missing=g) for j, g in enumerate(gaps)
        )
        return [made] + [()] * (len(chosen) - 1)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        model = StepModel(self._arrange(sample.described))
        return Fit(model, self._predict(model, sample.x), {})

    def _predict(self, model: StepModel, x: Tree) -> jax.Array:
        matrix = model._arrangement.matrix(x)
        arrangement = model._arrangement
        return arrangement.arranged(matrix, self._applied(arrangement.picked(matrix))) if arrangement.chosen else matrix


def transform(fn: Callable[[jax.Array], Tree], *, columns: Chosen = None) -> BaseLearner:
    """Replace some columns by a function of each row, such as `jnp.log1p`.

    Args:
        fn: written with `jax.numpy`. It takes the matrix of the chosen columns, in the table's order, and gives a row
            for each row. If that has as many columns, they keep their names. One that mixes rows is refused.
        columns: names or positions; by default all numbers. The others are passed on.

    Returns:
        A step for `pipeline`. Its model has the `.names` of the columns that it passes on.

    >>> step, x = transform(jnp.sqrt, columns="area"), {"area": [4.0, 9.0], "rooms": [1, 2]}
    >>> step.predict(step.fit(0, x, [0, 0]), x).tolist()
    [[2.0, 1.0], [3.0, 2.0]]
    """
    return Transform(function(fn, "fn", "jnp.log1p"), columns=checked_columns(columns))
