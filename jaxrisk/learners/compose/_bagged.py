"""The average of one learner's fits to resamples (Breiman 1996)."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxrisk import plans
from jaxrisk._diagnostics import HEALTHY, flags
from jaxrisk._pytree import Tree, pytree, replace, row_count
from jaxrisk.data._labels import Target
from jaxrisk.learners._boundary import checked_learner
from jaxrisk.learners._protocol import BaseLearner, Fit, LearnerLike, Sample, exact_fit, prepared
from jaxrisk.learners._responses import average
from jaxrisk.plans._inner import inner_plan
from jaxrisk.plans._plan import Splitter, keys

_BATCH = 10


@pytree
class Bagged(BaseLearner):
    learner: BaseLearner
    plan: plans.Plan

    _follows_affine = _follows_mixing = _shares_without_y = True

    @property
    def _target(self) -> Target:
        return self.learner._target

    @property
    def _members(self) -> list[BaseLearner]:
        return [self.learner]

    def _average(self, predictions: Tree) -> Tree:
        if any(leaf.dtype.kind != "f" for leaf in jax.tree.leaves(predictions)):
            raise ValueError("To be averaged, classifiers must predict scores of shape (rows, classes), not labels.")
        count, target = row_count(predictions), self._target
        return average(jnp.full(count, 1 / count), predictions, target.classifies and not target.margins)

    def _prepare(self, key: jax.Array, sample: Sample) -> Tree:
        return prepared(self.learner, key, sample)

    def _train(self, state: Tree, key: jax.Array, sample: Sample) -> Fit:
        n, (plan_key, fit_key, *_) = len(sample.weight), keys(key)
        plan = inner_plan(self.plan, n, sample.groups, sample.gap, sample.periods)
        splitter, count = Splitter.of(plan, plan_key, n, sample.weight > 0), plan._count(n)

        def member(number: jax.Array) -> tuple[Tree, Tree, dict[str, jax.Array]]:
            part = replace(sample.resampled(splitter(number).train), factors=None)
            fit = exact_fit(self.learner, state, jax.random.fold_in(fit_key, number), part)
            return fit.model, fit.prediction, flags(fit.info)

        size = max(size for size in range(1, _BATCH + 1) if count % size == 0)
        models, predictions, found = lax.map(member, jnp.arange(count, dtype=jnp.int32), batch_size=size)
        info = {name: values.all() if HEALTHY[name] else values.any() for name, values in found.items()}
        return Fit(models, self._average(predictions), info)

    def _predict(self, model: Tree, x: Tree) -> Tree:
        return self._average(lax.map(lambda member: self.learner._predict(member, x), model))


def bagged(learner: LearnerLike, plan: plans.Plan = plans.Bootstrap(25)) -> BaseLearner:
    """Fit `learner` to each of a plan's samples of the training rows, and average the predictions.

    Args:
        learner: any learner. The class scores of a built-in classifier are averaged as probabilities; whatever a
            `Learner` predicts is averaged as it is.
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
    return Bagged(checked_learner(learner), plan)
