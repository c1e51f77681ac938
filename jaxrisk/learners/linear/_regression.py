"""What every route is given, and how its solution becomes a fit."""

from typing import NamedTuple

import chex
import jax

from jaxrisk._backends import xp
from jaxrisk._pytree import Flag, Number
from jaxrisk.learners._protocol import Fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._features import linear_model


class Solution(NamedTuple):
    """In the family's units, `eta = coef @ (sample.source - origin).T + level`."""

    coef: jax.Array
    level: jax.Array
    origin: jax.Array
    eta: jax.Array
    info: dict[str, jax.Array]
    exact: jax.Array | None = None
    residual_size: Number = 1.0


class Regression(NamedTuple):
    """A family under a sample's weights, the penalty in the family's units, and the sample in the family's order."""

    family: Family
    penalty: Penalty
    sample: Sample

    @staticmethod
    def of(family: Family, penalty: Penalty, sample: Sample) -> "Regression":
        features = sample.source.shape[1]
        for strength in (part for part in penalty if part is not None):
            if xp.ndim(strength) and xp.shape(strength) != (features,):
                raise ValueError(f"There are {len(strength)} penalties, but x has {features} features.")
        family, sample = family.bound_to(sample)
        typed = (part if part is None else xp.asarray(part, sample.weight.dtype) for part in penalty)
        return Regression(family, family.in_own_units(Penalty(*typed)), sample)

    @property
    def unknown_rows(self) -> int:
        """Of a smooth fit's `u`."""
        contrasts = self.family.contrasts
        return self.family.outputs if contrasts is None else contrasts.shape[1]

    def fit(self, solution: Solution, given: Sample) -> Fit:
        """`given` is the sample in its own order."""
        family = self.family
        coef, level, origin, eta, info, exact, residual_size = solution
        chex.assert_shape(coef, (family.outputs, len(origin)))
        chex.assert_shape(eta, (family.outputs, len(given.weight)))
        spread = residual_size * family.unit
        model = linear_model(self.sample, coef.T * family.unit, level * family.unit + family.level, origin, spread)
        imprecise: Flag = info.get("imprecise", False) | family.is_coarse(model, spread)
        model, prediction = family.presented(model, eta.T * family.unit + family.level, given)
        return Fit(model, prediction, info | {"imprecise": xp.asarray(imprecise)}, exact)


def healthy_info(family: Family, converged: jax.Array) -> dict[str, jax.Array]:
    """Of a smooth fit that has met no trouble. A closed form has no steps to report on."""
    return {} if family.is_quadratic else {"converged": converged, "separated": xp.array(False)}
