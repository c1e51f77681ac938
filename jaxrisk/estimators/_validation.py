"""The result of `validate`."""

from typing import Any

import jax
import numpy as np

from jaxrisk._diagnostics import SPLIT_CHECKS, sentences, troubles
from jaxrisk._numerics.modes import lenient
from jaxrisk._pytree import Flag, Number, Tree, is_traced, pytree, static
from jaxrisk._report import Columns
from jaxrisk.estimators._coefficients import Coefficients, Refits, coefficients_of
from jaxrisk.estimators._corrected import Corrected
from jaxrisk.estimators._curves import Calibration, NetBenefit
from jaxrisk.estimators._measures import Measures
from jaxrisk.estimators._overfitting import rule
from jaxrisk.estimators._subgroups import Estimate, Subgroups
from jaxrisk.resampling._stability import Stability

# One measure without a value must not cost the others, so the report itself names those.
FIT_CHECKS = (*(kind for kind in SPLIT_CHECKS if "undefined" not in kind), *troubles("result"), "model_failed")


@pytree
class Validation(Measures):
    """The result of `validate`. `result[name]` is one measure's `Corrected`.

    Attributes:
        calibration: a `Calibration`; None for margins, hazards without a horizon, or over ten classes or targets.
        net_benefit: a `NetBenefit` for the logits of two classes or at a horizon, or else None.
        stability: a `Stability`, whose variance is that of the first measure.
        model: the fit on all rows.
        level: of the intervals.
        out_of_bag_share: from 0 to 1: how far every corrected value, curve and interval has given way from Harrell's
            correction to the out-of-bag value. It is 0 for a model that barely overfits.
        rows: the number of rows of positive weight.
        events: of those, the number in the positive one of two classes, or with an event (by the horizon). Else None.
        by: with `by=`, a `Subgroups` that holds each level's `Validation`.
        horizon: the time for which the risks are, if any.
    """

    calibration: Calibration | None
    net_benefit: NetBenefit | None
    stability: Stability
    model: Tree
    level: jax.Array
    _measures: tuple[Corrected, ...]
    _names: tuple[Any, ...] = static()
    _shown_names: tuple[str, ...] = static()
    _positive: Any = static()  # Of two classes: the label that the curves are for.
    out_of_bag_share: Number = 0.0
    rows: jax.Array | None = None
    events: jax.Array | None = None
    by: Subgroups | None = None
    horizon: float | None = static(default=None)
    _refits: jax.Array | None = None  # For a linear model: the `numbers_of` each,
    _width: int = static(default=0)  # the columns of `x`,
    _classes: int = static(default=0)  # the classes of `y`,
    _is_shrunk: Flag = False  # and whether it has a penalty.

    _title = "Validation by the bootstrap"
    _checks = ("measures_undefined",)

    @property
    def used(self) -> jax.Array:
        """The number of bootstrap samples."""
        return self.stability.used

    @property
    def failed(self) -> jax.Array:
        """The number of samples whose first measure is not finite."""
        return self.stability.failed

    @property
    @lenient()
    def coefficients(self) -> Coefficients | None:
        """A `Coefficients`, from the same refits. None unless the steps and the linear model are built-in ones."""
        if self._refits is None:
            return None
        if np.ndim(self.level):  # A stack of results, out of vmap.
            return jax.vmap(lambda result: result.coefficients)(self)
        separated = self._measures[0].replicates.info.get("separated", np.zeros(1))
        refits = Refits(self._refits, self._is_shrunk, (separated != 0).mean())
        return coefficients_of(self.model, refits, self._width, self._classes, self.level, self._positive)

    @property
    def _heading(self) -> str:
        if is_traced(self.level) or np.ndim(self.level):
            return self._title
        return f"{self._title}: {int(self.used):,} samples, {100 * float(self.level):.4g}% intervals{self._subject}"

    def _table(self) -> Columns:
        fields = ("apparent", "optimism", "corrected", "low", "high", "out_of_bag")
        return {"measure": list(self._shown_names)} | {f: [getattr(m, f) for m in self._measures] for f in fields}

    def _estimates(self) -> list[Estimate]:
        each = zip(self._shown_names, self._measures, strict=True)
        return [Estimate(name, measure.corrected, measure.low, measure.high) for name, measure in each]

    @property
    def _rule(self) -> str:
        share = self.out_of_bag_share
        others = [
            f" For {name}, which lacks one of the two, it is {rule(measure.out_of_bag_share)}."
            for name, measure in zip(self._shown_names, self._measures, strict=True)
            if np.any(measure.out_of_bag_share != share) and np.isfinite(measure.corrected).any()
        ]
        reason = ", since the optimism alone would flatter this model" if np.any(share > 0) else ""
        return f"The corrected values are {rule(share)}{reason}.{''.join(others)}"

    def _notes(self) -> list[str]:
        found = [self._rule]
        found += [sentence for measure in self._measures for sentence in sentences(measure._risk, FIT_CHECKS)]
        found += [sentence for measure in self._measures for sentence in sentences(measure, measure._checks)]
        return list(dict.fromkeys(found + super()._notes()))
