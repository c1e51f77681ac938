"""A learner of rates, for a table in which one column says how long or how much each row was exposed."""

from typing import NamedTuple

import jax

from jaxrisk._backends import xp
from jaxrisk._pytree import Tree, pytree, replace
from jaxrisk.data._columns import Column, require_numbers
from jaxrisk.learners._model import Rates
from jaxrisk.learners._protocol import Fit, Stepper, one_step
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._beside import BesideColumn, split


def _positive(exposure: jax.Array) -> jax.Array:
    """NaN where it is not, which a trace cannot refuse."""
    return xp.where(exposure > 0, exposure, xp.nan)


class _SteppedRates(NamedTuple):
    stepper: Stepper
    like: Rates

    def without(self, row: jax.Array) -> tuple[Rates, jax.Array]:
        linear, exact = self.stepper.without(row)
        return replace(self.like, _linear=linear), exact


@pytree
class Exposed(BesideColumn):
    _argument = "exposure"

    def _check(self, column: Column) -> None:
        require_numbers([column], "exposure")

    def _told(self, sample: Sample, values: jax.Array) -> Sample:
        return sample.knowing(exposure=_positive(values))

    def _completed(self, fit: Fit, sample: Sample) -> Fit:
        place = self._place(sample.described)
        exposure = _positive(split(sample.x, place)[1])
        return fit._replace(model=Rates(fit.model, place), prediction=fit.prediction * exposure)

    def _predict(self, model: Rates, x: Tree) -> jax.Array:
        features, exposure = split(x, model._place)
        return self.learner._predict(model._linear, features) * _positive(exposure)

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper]:
        fit, stepper = one_step(self.learner, key, self._without_column(sample))  # type: ignore[misc]
        fit = self._completed(fit, sample)
        return fit, _SteppedRates(stepper, fit.model)
