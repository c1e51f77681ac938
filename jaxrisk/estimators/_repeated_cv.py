"""An interval for the fitted model's risk from passes of ten folds, whose constants come from `interval_coverage.py`.

    variance = of_rows * (1 + 4.5 / sqrt(units)) + 1.5 * of_passes

`of_rows` is the variance that the estimate would have if all folds tested one model. They do not: each row also trains
the models that test the others. The more that matters, the more the passes disagree, which `of_passes` measures.
"""

import math

import jax

from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import safe_sqrt
from jaxrisk._pytree import replace
from jaxrisk.estimators._pooled import is_of_pairs
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._intervals import Shape
from jaxrisk.resampling._overlap import FOLDS, Estimate, Passes
from jaxrisk.resampling._scoring import Scores

_INSTABILITY = 1.5
# A small sample tends to lack the large losses, and then shows too little variance as well as too little risk.
_SMALL_SAMPLE = 4.5


def _is_a_rate(measure: Measure) -> bool:
    """Such as the error rate or AUC. It counts rows or pairs, so no large loss can be missing from the sample."""
    least, most = measure._traits.range
    return not measure._traits.has_gradient and math.isfinite(most - least)


def estimate(measure: Measure, scores: Scores, units: jax.Array) -> Estimate:
    xp = namespace(scores.test)
    passes = Passes.of(scores.test, xp.where(scores.has_value(scores.test), scores.test_mass, 0), FOLDS)
    allowance = 1 if _is_a_rate(measure) else 1 + _SMALL_SAMPLE / units**0.5
    # Passes also differ in which pairs of rows share a fold, and that says nothing about the learner.
    instability = _INSTABILITY / 2 if is_of_pairs(measure) else _INSTABILITY
    error = safe_sqrt(allowance * passes.of_rows + instability * passes.of_passes)
    return passes.estimate(error, units)


def shape_for(measure: Measure, shape: Shape) -> Shape:
    """A rate is skewed only by lying near an end of its range, and the logit scale allows for that already."""
    return replace(shape, skewness=0 * shape.skewness) if _is_a_rate(measure) else shape
