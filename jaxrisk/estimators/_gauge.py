"""The one measure that sets the rule of a `Validation`, so that no value depends on which others were asked for."""

import math

import jax

from jaxrisk import losses
from jaxrisk._numerics.host import namespace, on_host
from jaxrisk._numerics.masked import ratio, weighted_mean
from jaxrisk._pytree import Number, Tree, pytree, replace, static
from jaxrisk.estimators._bootstrap_risk import BootstrapRisk
from jaxrisk.estimators._overfitting import overfitting
from jaxrisk.losses._measure import Measure
from jaxrisk.resampling._forms import Kind


def _is_same(measure: Measure, built_in: Measure) -> bool:
    return measure._traits.name == built_in._traits.name and getattr(measure, "_column", None) is None


def without_baseline(kind: Kind, measure: Measure) -> Measure:
    """A no-information rate that is not fixed can take many permutations. Only the gauge of labels needs one."""
    is_kept = measure._traits.chance is not None or (kind == "labels" and _is_same(measure, losses.zero_one))
    return measure if is_kept else replace(measure, _traits=measure._traits._replace(chance=math.nan))


def _measure_for(kind: Kind, prediction: jax.ShapeDtypeStruct, y: Tree) -> Measure | None:
    rows = prediction.shape[0]
    targets = sum(leaf.size for leaf in jax.tree.leaves(y)) // rows
    if kind in ("logits", "margins"):
        return losses.auc if prediction.ndim == 2 and targets == 1 else None
    if kind == "hazards":
        return losses.concordance if prediction.size == rows and targets in (2, 3) else None
    if kind == "labels":
        return losses.zero_one if prediction.size == rows and targets == 1 else None
    return losses.r2 if prediction.ndim <= 2 and prediction.size == rows * targets else None


@pytree
class Gauge:
    """`measure` is None if a user's learner predicts something that no usual one can score, such as a density."""

    measure: Measure | None
    kind: Kind = static()
    place: int = static()  # Among the measures of the pass. If the user did not ask for it, it comes last.

    @staticmethod
    def of(kind: Kind, prediction: jax.ShapeDtypeStruct, y: Tree, scored: tuple[Measure, ...]) -> "Gauge":
        measure = _measure_for(kind, prediction, y)
        if measure is None:
            return Gauge(None, kind, 0)
        place = next((place for place, each in enumerate(scored) if _is_same(each, measure)), len(scored))
        return Gauge(without_baseline(kind, measure), kind, place)

    def added_to(self, scored: tuple[Measure, ...]) -> tuple[Measure, ...]:
        return (*scored, self.measure) if self.measure is not None and self.place == len(scored) else scored

    def share(
        self, risks: list[BootstrapRisk], asked: int, prediction: jax.Array, y: Tree, weight: jax.Array
    ) -> jax.Array:
        """Of the out-of-bag value. The first `asked` results are the user's, and `prediction` is the model's."""
        own = [risk.out_of_bag_share for risk in risks[:asked]]
        return _share(self, risks[self.place], own, prediction, y, weight)


def _r2_by_chance(prediction: jax.Array, y: Tree, weight: jax.Array) -> jax.Array:
    """Over all pairs of a prediction and a target."""
    xp = namespace(prediction, weight)
    y = xp.concatenate([leaf.reshape(len(weight), -1) for leaf in jax.tree.leaves(y)], axis=1).T
    mean = weighted_mean(y, weight)[:, None]
    errors = weighted_mean((prediction.reshape(len(weight), -1).T - mean) ** 2, weight)
    return -xp.mean(ratio(errors, weighted_mean((y - mean) ** 2, weight)))


@on_host
def _share(
    gauge: Gauge, risk: BootstrapRisk, own: list[Number], prediction: jax.Array, y: Tree, weight: jax.Array
) -> jax.Array:
    """Where the gauge shows nothing, the largest of the measures' `own` shares serves."""
    xp = namespace(*own)
    largest = xp.max(xp.concatenate([xp.ravel(each) for each in own]))
    if gauge.measure is None:
        return largest
    if gauge.kind == "values":
        risk = replace(risk, no_information=_r2_by_chance(prediction, y, weight))
    # A user's learner may predict on another scale than that of `y`, such as log odds. The gauge then finds less than
    # no skill on the very training rows.
    no_skill = 0 if gauge.kind in ("values", "labels") else 0.5
    applies = (risk.apparent > no_skill - 0.01) & ~xp.isnan(risk.out_of_bag)
    return xp.where(applies, overfitting(risk, gauge.measure, gauge.kind == "margins").share, largest)
