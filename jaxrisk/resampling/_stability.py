"""How far the replicates' predictions lie from those of the fit on all rows (Riley and Collins 2023)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._backends import xp
from jaxrisk._diagnostics import SPLIT_CHECKS
from jaxrisk._numerics.host import namespace
from jaxrisk._numerics.masked import deviation, ratio, safe_sqrt, weighted_mean
from jaxrisk._pytree import pytree, static
from jaxrisk._report import Caption, Columns, Report
from jaxrisk.engine._tally import Tally
from jaxrisk.learners._protocol import Fit
from jaxrisk.losses._classification import predicted_class
from jaxrisk.losses._probabilities import as_logits
from jaxrisk.resampling._forms import Kind, averageable
from jaxrisk.resampling._scoring import Replicates, Scores


@pytree
class Stability(Report):
    """The result of `stability`. The first five fields have an entry for each row.

    A classifier's predictions are probabilities, or else margins; of two classes, those of the second.

    Attributes:
        prediction: of the fit on all rows.
        mean: of the replicates' predictions.
        spread: their deviation, ddof 1.
        mape: their mean absolute gap to `prediction`; with several classes or targets, averaged over those.
        flips: the share of replicates that predict another class; None without classes.
        data_variance: the part of the variance of a replicate's test risk that comes from its rows.
        seed_variance: the part that comes from its key. With one seed it is NaN, and `data_variance` holds both.
        replicates: the seeds of one split lie side by side.
        used: the number of replicates that ran.
        failed: of those, the number whose loss is not finite.
        undefined: the number in which a score is undefined, and which it skips.
    """

    prediction: jax.Array
    mean: jax.Array
    spread: jax.Array
    mape: jax.Array
    flips: jax.Array | None
    data_variance: jax.Array
    seed_variance: jax.Array
    replicates: Replicates
    used: jax.Array
    failed: jax.Array
    undefined: jax.Array
    _caption: Caption = static(default=Caption())

    _title = "Stability"
    _checks = tuple(kind for kind in SPLIT_CHECKS if kind != "nothing_tested")  # Its main fields need no test rows.

    def _table(self) -> Columns:
        rows = {"mean mape": self.mape.mean(), "largest mape": self.mape.max()}
        rows |= {} if self.flips is None else {"mean flips": self.flips.mean()}
        rows |= {name: getattr(self, name) for name in ("data_variance", "seed_variance", "used")}
        return {"quantity": list(rows), "value": list(rows.values())}


def anchored(prediction: jax.Array, kind: Kind, fit: Fit, weight: jax.Array, is_own: bool = True) -> jax.Array:
    """A user's own class scores as logits. A log hazard has no level, so it is counted from the fit's mean."""
    if kind == "logits" and is_own:
        return as_logits(prediction)
    return prediction - weighted_mean(fit.prediction.ravel(), weight) if kind == "hazards" else prediction


def shown(prediction: jax.Array, kind: Kind) -> jax.Array:
    if kind in ("logits", "margins") and prediction.shape[1] == 2:
        margin = prediction[:, 1] - prediction[:, 0]
        return xp.sigmoid(margin) if kind == "logits" else margin
    return averageable(prediction, kind)


class PredictionChanges(NamedTuple):
    """One replicate's terms, or their sums."""

    fits: jax.Array
    gap: jax.Array
    square: jax.Array
    size: jax.Array
    flips: jax.Array | None

    @staticmethod
    def of(prediction: jax.Array, reference: jax.Array, kind: Kind, counts: jax.Array) -> "PredictionChanges":
        """A replicate that has failed no longer `counts`."""
        gap = jnp.where(counts, shown(prediction, kind) - shown(reference, kind), 0)
        flips = None
        if kind in ("logits", "margins", "labels"):
            flips = (
                gap != 0 if kind == "labels" else counts & (predicted_class(prediction) != predicted_class(reference))
            )
        return PredictionChanges(
            counts.astype(gap.dtype), gap, gap**2, jnp.abs(gap), None if flips is None else flips.astype(gap.dtype)
        )


def summarised(reference: jax.Array, gaps: PredictionChanges, scores: Scores, seeds: int, tally: Tally) -> Stability:
    """`reference` is what `shown` makes of the all-rows predictions."""
    xp = namespace(scores.test)
    count, gap, square, size, flips = gaps
    risks, present = (part.reshape(-1, seeds) for part in (scores.test, scores.has_value(scores.test)))
    within = weighted_mean(
        xp.where(present.sum(axis=1) > 1, deviation(risks, present), 0) ** 2, xp.maximum(present.sum(axis=1) - 1, 0)
    )
    between = deviation(weighted_mean(risks, present), present.any(axis=1)) ** 2
    by_row = (
        reference + gap / count,
        safe_sqrt(ratio(square - gap**2 / count, count - 1)),
        size.reshape(len(size), -1).mean(axis=1) / count,
    )
    mean, spread, mape = map(scores.unless_failed, by_row)
    return Stability(
        reference,
        mean,
        spread,
        mape,
        flips=None if flips is None else scores.unless_failed(flips / count),
        data_variance=scores.unless_failed(xp.maximum(between - (within / seeds if seeds > 1 else 0), 0)),
        seed_variance=scores.unless_failed(within) if seeds > 1 else np.nan * between,
        **scores.fields(tally),
    )
