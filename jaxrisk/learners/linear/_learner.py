"""The one linear learner: it minimises a family's weighted loss plus a penalty, with a free intercept."""

from typing import cast

import jax

from jaxrisk._backends import xp
from jaxrisk._numerics.branching import when
from jaxrisk._pytree import Flag, Tree, replace
from jaxrisk.learners._base import BaseLearner
from jaxrisk.learners._model import Linear, predict_linear
from jaxrisk.learners._protocol import Fit, Shared, Stepper, Tags, Unshared, plain_fit
from jaxrisk.learners._sample import Sample
from jaxrisk.learners.linear._family import Family, Penalty
from jaxrisk.learners.linear._mapped import SharedGram, SharedRows, own_columns
from jaxrisk.learners.linear._one_step import LeftOut
from jaxrisk.learners.linear._plain import Minimum
from jaxrisk.learners.linear._regression import Regression, Solution
from jaxrisk.learners.linear._route import route
from jaxrisk.learners.linear._sparse import SharedSparse, sparse_solution
from jaxrisk.learners.linear._whitened import Method, SharedBasis

State = SharedBasis | SharedGram | SharedRows | SharedSparse | Unshared


class LinearLearner(BaseLearner):
    """A subclass is a `@pytree` of its hyperparameters, and says what `_family` and `_penalty` they make."""

    _tags = Tags(
        follows_lineage=True,
        shares_without_y=True,
        fits_unshared=True,
        ignores_constants=True,
        predicts_affinely=True,
        runs_in_numpy=True,
    )

    def _family(self, sample: Sample) -> Family:
        raise NotImplementedError

    def _penalty(self, sample: Sample) -> Penalty:
        raise NotImplementedError

    def _predict(self, model: Linear, x: Tree) -> jax.Array:
        return predict_linear(model, x)

    def _shrinks(self, sample: Sample) -> Flag:
        strengths = jax.tree.leaves(self._penalty(sample))
        return sum(xp.sum(strength) for strength in strengths) > 0

    def _regression(self, sample: Sample, family: Family | None = None) -> Regression:
        """A shared `family` has the units that it found on all rows."""
        return Regression.of(family or self._family(sample), self._penalty(sample), sample)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        regression = self._regression(sample)
        if regression.penalty.l1 is None:
            return regression.fit(Minimum.of(regression).solution(), sample)
        return regression.fit(sparse_solution(regression, route(regression, can_share=False), None), sample)

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        regression = self._regression(sample)
        chosen = route(regression, can_share=True)
        family = None if sample.outer.shuffles_y else regression.family
        if chosen == "plain":
            return Shared()
        if chosen == "own columns" or (regression.penalty.l1 is not None and sample.feature_map is not None):
            return Shared(Unshared())
        if chosen in ("active set", "proximal"):
            return Shared(SharedSparse.of(family, regression, chosen))
        if chosen not in ("shared gram", "dual"):
            basis, solution = SharedBasis.of(regression, cast(Method, chosen))
            return Shared(basis, regression.fit(solution, sample))
        state = (SharedRows if chosen == "dual" else SharedGram).of(family, regression.sample)
        if family is None or sample.outer.is_short:
            return Shared(state)
        solution = state.solution(regression)
        fit = regression.fit(solution, sample)
        all_rows = when(~fit.exact, lambda: plain_fit(self, key, sample), fit._replace(exact=None))
        if not family.is_quadratic:  # Without a sound fit here, each replicate starts as this one did.
            cold = 0 * solution.eta if family.start is None else family.start
            state = replace(state, start=xp.stop_gradient(xp.where(fit.exact, solution.eta, cold)))
        return Shared(state, all_rows)

    def _unshared_solution(self, regression: Regression) -> Solution:
        chosen = route(regression, can_share=False)
        if chosen == "plain":
            return Minimum.of(regression).solution()
        if chosen == "dual":
            return SharedRows.of(None, regression.sample, for_one=True).solution(regression)
        if chosen == "own columns":
            return own_columns(regression)
        return sparse_solution(regression, chosen, None, is_plain=False)

    def _fit_replicate(self, state: State, key: jax.Array, sample: Sample) -> Fit:
        if isinstance(state, Unshared):
            regression = self._regression(sample)
            return regression.fit(self._unshared_solution(regression), sample)
        regression = self._regression(sample, state.family)
        return regression.fit(state.solution(regression), sample)

    def _one_step(self, key: jax.Array, sample: Sample) -> tuple[Fit, Stepper] | None:
        regression = self._regression(sample)
        if not regression.family.is_by_rows:
            return None
        sparse = None
        if regression.penalty.l1 is not None:
            sparse = sparse_solution(regression, route(regression, can_share=False), None)
        penalties = self._penalty(sample), self._penalty(replace(sample, weight=2 * sample.weight))
        is_proportional = xp.any(xp.stack(jax.tree.leaves(jax.tree.map(lambda a, b: xp.any(a != b), *penalties))))
        stepper = LeftOut.of(regression, sparse, is_proportional)
        return stepper.all_rows(), stepper

    def _degrees_of_freedom(self, sample: Sample) -> jax.Array:
        """Of a smooth fit."""
        return Minimum.of(self._regression(sample)).degrees_of_freedom()
