"""The average of one learner's fits to resamples (Breiman 1996)."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk import plans
from jaxrisk._diagnostics import HEALTHY, flags
from jaxrisk._pytree import Flag, Tree, pytree, row_count
from jaxrisk.data._labels import Target
from jaxrisk.learners._averaging import as_noted, average_of_own, noted, scores_classes
from jaxrisk.learners._base import BaseLearner, LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._model import unwrapped, wrapped
from jaxrisk.learners._protocol import Fit, Shared, Tags, exact_fit, shared_work
from jaxrisk.learners._responses import average
from jaxrisk.learners._sample import Sample
from jaxrisk.plans._inner import inner_plan
from jaxrisk.plans._plan import Splitter, keys

_BATCH = 10
_MOST_MEMBERS = 100_000


@pytree
class Bagged(BaseLearner):
    learner: BaseLearner
    plan: plans.Plan

    _tags = Tags(follows_lineage=True, shares_without_y=True, averages_scores=True)

    @property
    def _target(self) -> Target:
        return self.learner._target

    @property
    def _members(self) -> list[BaseLearner]:
        return [self.learner]

    @property
    def _of_logits(self) -> bool:
        """As far as the learner says."""
        return (self._target.classifies or self._target.logits) and not self._target.margins

    def _average(self, predictions: Tree, of_logits: Flag) -> Tree:
        if any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(predictions)):
            raise ValueError("To be averaged, classifiers must predict scores of shape (rows, classes), not labels.")
        weights = jnp.full(row_count(predictions), 1 / row_count(predictions))
        return (average_of_own if self._target.own else average)(weights, predictions, of_logits)  # type: ignore[arg-type]

    def _share(self, key: jax.Array, sample: Sample) -> Shared:
        return Shared(shared_work(self.learner, key, sample).state)

    def _fit(self, key: jax.Array, sample: Sample) -> Fit:
        return self._fit_replicate(None, key, sample)

    def _fit_replicate(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        n = len(sample.weight)
        plan_key, fit_key, *_ = keys(key)
        plan = inner_plan(self.plan, n, sample.outer.groups, sample.outer.gap, sample.outer.periods)
        splitter = Splitter.of(plan, plan_key, n, sample.weight > 0)
        count = plan._count(n)

        def member(number: jax.Array) -> tuple[Tree, Tree, dict[str, jax.Array]]:
            part = sample.drawn(plan, splitter(number).train)
            fit = exact_fit(self.learner, state, jax.random.fold_in(fit_key, number), part)
            return fit.model, fit.prediction, flags(fit.info)

        size = max(size for size in range(1, _BATCH + 1) if count % size == 0)
        models, predictions, found = lax.map(member, jnp.arange(count, dtype=jnp.int32), batch_size=size)
        info = {name: values.all() if HEALTHY[name] else values.any() for name, values in found.items()}
        of_logits = self._of_logits or (self._target.own and scores_classes(predictions, sample))
        return Fit(noted(models, of_logits, count), self._average(predictions, of_logits), info)

    def _predict(self, model: Tree, x: Tree) -> Tree:
        models, of_logits = as_noted(model, self._of_logits)
        # Wrapped, since a module may have leaves that are no arrays.
        each = lax.map(lambda member: self.learner._predict(unwrapped(member), x), wrapped(unwrapped(models), None))
        return self._average(each, of_logits)


def bagged(learner: LearnerLike, plan: plans.Plan = plans.Bootstrap(25)) -> BaseLearner:
    """Fit `learner` to each of a plan's samples of the training rows, and average the predictions.

    Args:
        learner: any learner. A classifier's logits are averaged as probabilities. Your own learner counts as one if
            it trains on `log_loss` or `brier`, or predicts a column for each class that `y` names.
        plan: it keeps copies of a row together, and takes the outer plan's groups if it has none.

    Returns:
        A learner whose model is that of `learner`, stacked along a first axis.

    References:
        Breiman (1996), "Bagging predictors".

    >>> from jaxrisk.learners import ridge
    >>> bagged(ridge(), plans.Bootstrap(5)).fit(0, [0.0, 1.0, 2.0, 3.0], [0.0, 1.0, 2.0, 4.0]).coef.shape
    (5, 1)
    """
    if not isinstance(plan, plans.Plan) or isinstance(plan, plans.LeaveOneOut):
        raise ValueError(f"plan must draw samples, as plans.Bootstrap(25) does, but it is {plan!r}.")
    if plan._count_field and (count := plan._count(0)) > _MOST_MEMBERS:
        raise ValueError(f"bagged takes up to {_MOST_MEMBERS:,} samples, but the plan has {count:,}.")
    return Bagged(checked_learner(learner), plan)
