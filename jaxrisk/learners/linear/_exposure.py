"""A learner of rates, for a table in which one column says how long or how much each row was exposed."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, pytree, replace, static
from jaxrisk.data._arrays import columns as as_matrix
from jaxrisk.data._columns import Columns, places_of, require_numbers
from jaxrisk.data._labels import Target
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Rates
from jaxrisk.learners._protocol import Fit, Shared, Stepper, Tags, likelihood, one_step
from jaxrisk.learners._sample import Sample


def _split(x: Tree, place: int) -> tuple[jax.Array, jax.Array]:
    """The features, and the exposure. That is NaN if it is not positive, which a trace cannot refuse."""
    matrix = as_matrix(x)
    exposure = matrix[:, place]
    return matrix[:, np.delete(np.arange(matrix.shape[1]), place)], xp.where(exposure > 0, exposure, xp.nan)


class _SteppedRates(NamedTuple):
    stepper: Stepper
    like: Rates

    def without(self, row: jax.Array) -> tuple[Rates, jax.Array]:
        linear, exact = self.stepper.without(row)
        return replace(self.like, _linear=linear), exact


@pytree
class Exposed(BaseLearner):
    learner: BaseLearner
    column: Hashable = static()

    @staticmethod
    def of(learner: BaseLearner, column: Any) -> "Exposed":
        column = column.item() if isinstance(column, np.generic) else column
        if not isinstance(column, str | int) or isinstance(column, bool) or (isinstance(column, int) and column < 0):
            raise ValueError(
                f"exposure must be the name or the position of a column of x, but it is a {type(column).__name__}. "
                "Put the values in the table, so that new rows bring their own."
            )
        return Exposed(learner, column)

    @property
    def _tags(self) -> Tags:  # type: ignore[override]
        return self.learner._tags._replace(shares_without_y=False)

    @property
    def _target(self) -> Target:
        return self.learner._target._replace(picks_columns=True, reads_columns=True)

    @property
    def _spared(self) -> tuple[Hashable, ...]:
        return (self.column,)

    def _place(self, columns: Columns) -> int:
        return places_of(self._spared, columns, "exposure")[0]

    def _passes_on(self, columns: Columns) -> None:
        place = self._place(columns)
        require_numbers(columns[place : place + 1], "exposure")
        if len(columns) < 2:
            raise ValueError("x has no feature beside the exposure.")
        self.learner._passes_on(columns[:place] + columns[place + 1 :])

    def _without_exposure(self, sample: Sample) -> Sample:
        place = self._place(sample.described)
        x, exposure = _split(sample.x, place)
        others = np.delete(np.arange(x.shape[1] + 1), place)
        lineage = sample.lineage and sample.lineage.of_features(others)
        return replace(sample, x=x, lineage=lineage).knowing(columns=None, exposure=exposure)

    def _counted(self, fit: Fit, sample: Sample) -> Fit:
        place = self._place(sample.described)
        return fit._replace(model=Rates(fit.model, place), prediction=fit.prediction * _split(sample.x, place)[1])

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._counted(self.learner._fit(key, self._without_exposure(sample)), sample)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        state, all_rows = self.learner._share(key, self._without_exposure(sample))
        return Shared(state, all_rows and self._counted(all_rows, sample))

    def _fit_replicate(self, state: Any, key: jax.Array, sample: Sample) -> Fit:
        return self._counted(self.learner._fit_replicate(state, key, self._without_exposure(sample)), sample)

    def _predict(self, model: Rates, x: Tree) -> jax.Array:
        features, exposure = _split(x, model._place)
        return self.learner._predict(model._linear, features) * exposure

    def _likelihood(self, fit: Fit, sample: Sample) -> tuple[jax.Array, jax.Array]:
        return likelihood(self.learner, fit, self._without_exposure(sample))

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper]:
        fit, stepper = one_step(self.learner, key, self._without_exposure(sample))  # type: ignore[misc]
        fit = self._counted(fit, sample)
        return fit, _SteppedRates(stepper, fit.model)
