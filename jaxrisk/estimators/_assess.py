"""The risk of predictions that exist already, and the paired difference of two sets of them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxrisk._diagnostics import announce
from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, pytree, replace, row_count, static
from jaxrisk._report import Caption, Report
from jaxrisk.data._arrays import weights
from jaxrisk.data._labels import Ids, Target, targets
from jaxrisk.data._rows import check_order, indexes
from jaxrisk.engine._run import Run, running
from jaxrisk.estimators import _given
from jaxrisk.estimators._evaluate import Evaluation, checked_groups, evaluated
from jaxrisk.losses._classification import prediction_flags
from jaxrisk.losses._measure import Loss, Measure, Score
from jaxrisk.resampling._intervals import Interval, t_interval, two_sided
from jaxrisk.resampling._problem import Losses, LossFunction, bound_measures, checked_measures
from jaxrisk.resampling._reporting import captioned, reported


@pytree
class PairedEvaluation(Report):
    """The result of `assess` with `versus`.

    Attributes:
        difference: the risk of `prediction`, less that of `versus`.
        standard_error: of that difference.
        p_value: two-sided, for a difference of 0.
        a: the `Evaluation` of `prediction`.
        b: that of `versus`.
    """

    difference: jax.Array
    standard_error: jax.Array
    p_value: jax.Array
    a: Evaluation
    b: Evaluation
    _freedom: jax.Array
    _caption: Caption = static(default=Caption())

    _title = "Paired difference (prediction − versus)"
    _shown = ("difference", "standard_error", "p_value")

    @property
    def risk(self) -> jax.Array:
        """The risk of `prediction`."""
        return self.a.risk

    @public
    def interval(self, level: float = 0.95) -> Interval:
        """The interval for the difference between the risks of these two fitted models.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            Its `.low` and `.high`.
        """
        return t_interval(self.difference, self.standard_error, self._freedom, level)

    def _notes(self) -> list[str]:
        return [
            f"{name}: {note}"
            for name, side in {"prediction": self.a, "versus": self.b}.items()
            for note in side._notes()
        ]


def _gap(measure: Measure, pair: tuple[Tree, Tree], *rest: Tree) -> jax.Array:
    return measure(pair[0], *rest) - measure(pair[1], *rest)


def _paired(measure: Measure, pair: list[Tree], sides: list[Evaluation], *data: Any) -> PairedEvaluation:
    gap = evaluated(
        Loss(Partial(_gap, measure)) if isinstance(measure, Loss) else Score(Partial(_gap, measure), None), pair, *data
    )
    freedom = jnp.minimum(gap._freedom, sides[0]._freedom)
    return PairedEvaluation(
        gap.risk, gap.standard_error, two_sided(gap.risk, gap.standard_error, freedom), sides[0], sides[1], freedom
    )


@public
def assess(
    prediction: Tree,
    y: Tree,
    *,
    loss: LossFunction | Losses,
    versus: Tree = None,
    groups: Ids = None,
    weight: ArrayLike | None = None,
    run: Run = Run(),
) -> Any:
    """The risk of predictions that exist already, from any source, as `evaluate` gives it for a model.

    With `versus`, it is a paired t test for a loss, and a jackknife for a score, which for AUC agrees with DeLong's
    test.

    Args:
        prediction: one for each row, made without seeing its `y`. For classes, probabilities or logits
            `(rows, classes)`: a frame whose columns are named by the labels, or else in their sorted order. For two
            classes, also the probability of the second; `auc` takes any one number for each row.
        y: the targets or class labels, one for each row.
        loss: a loss, a score, or a dict of them, which gives a dict of results. A score's standard error is a
            jackknife's.
        versus: other predictions for the same rows.
        groups: `(n,)` ids of rows that belong together. The variance is then taken over groups.
        weight: `(n,)` weights of the rows' losses.
        run: the batch size, devices, progress bar, checkpoint and workers.

    Returns:
        An `Evaluation`; with `versus`, a `PairedEvaluation` with `.difference`, `.interval(level)` and `.p_value`.

    References:
        DeLong, DeLong and Clarke-Pearson (1988), "Comparing the areas under two or more correlated receiver operating
        characteristic curves".

    >>> from jaxrisk import losses
    >>> float(assess([1.0, 2.0, 5.0], [1.0, 3.0, 3.0], loss=losses.absolute, versus=[3.0, 5.0, 5.0]).difference)
    -1.0
    """
    given = {"prediction": prediction} | ({} if versus is None else {"versus": versus})
    check_order(indexes(**given, y=y, groups=groups, weight=weight))
    target = _given.target_of(prediction, y, checked_measures(loss, Target()))
    y, schema = targets(y, target)
    n, measures = row_count(y), bound_measures(loss, target, schema)
    forms = [_given.read(value, name, n, target._replace(labels=schema.labels)) for name, value in given.items()]
    pairs = [[form[measure._traits.of_classes] for form in forms] for measure in measures]
    data = y, weights(weight, "weight", n), checked_groups(groups, n)
    with running(run, "assess", predictions=forms, data=data, loss=measures) as run:
        sides = [
            [
                replace(evaluated(m, p, *data, run), _flags=prediction_flags([m], p))
                for m, p in zip(measures, side, strict=True)
            ]
            for side in zip(*pairs, strict=True)
        ]
        if versus is None:
            return reported(loss, sides[0], schema, y)
        each = zip(measures, pairs, *(captioned(loss, side, schema, y) for side in sides), strict=True)
        results = [_paired(measure, pair, both, *data, run) for measure, pair, *both in each]
    announce(sides[0] + sides[1], [kind for kind in Evaluation._checks if kind != "heavy_tails"])
    return reported(loss, results, schema, y)
