"""How far shared work reaches through steps and wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk._pytree import pytree
from jaxrisk.learners import pipeline, standardize
from jaxrisk.learners._protocol import Fit, Shared, Unshared
from jaxrisk.learners.linear._ridge import Ridge
from tests.helpers import KEY, regression, sklearn_fits

X, Y = regression()
X = X * [1, 30, 0.1] + [0, 100, 1]
PLAN = plans.Bootstrap(12)
RUNS = []


@pytree
class Squares(learners.BaseLearner):
    """A fixed step that notes the rows it has worked on."""

    def _effect(self, sample):
        return "fixed" if sample.lineage is None else "general"

    def _share(self, key, sample):
        fit = self._fit(key, sample)
        return Shared(fit, fit)

    def _fit_replicate(self, state, key, sample):
        return state

    def _fit(self, key, sample):
        jax.debug.callback(lambda weight: RUNS.append(weight), sample.weight)
        return Fit((), self._predict((), sample.x), {})

    def _predict(self, model, x):
        return jnp.concatenate([x, x**2], axis=1)


@pytree
class Telling(Ridge):
    """A ridge that reports which path it took."""

    def _fit(self, key, sample):
        return super()._fit(key, sample)._replace(info={"shared": np.False_})

    def _fit_replicate(self, state, key, sample):
        fit = super()._fit_replicate(state, key, sample)
        return fit._replace(info={"shared": np.bool_(not isinstance(state, Unshared))})


SQUARES = preprocessing.FunctionTransformer(lambda x: np.c_[x, x**2])
SCALER = preprocessing.StandardScaler()


@pytest.mark.parametrize(
    ("ours", "theirs", "shared"),
    [
        ([Squares()], [SQUARES], True),
        ([Squares(), standardize()], [SQUARES, SCALER], True),
        ([standardize(), standardize()], [SCALER], True),
        ([standardize(), Squares()], [SCALER, SQUARES], False),
        ([standardize(), Squares(), standardize()], [SCALER, SQUARES, SCALER], False),
    ],
    ids=["fixed", "fixed linear", "linear linear", "linear fixed", "linear fixed linear"],
)
def test_it_reaches_through_fixed_steps_and_then_linear_ones(ours, theirs, shared):
    learner = pipeline(*ours, Telling(3.0))
    result = jaxrisk.cross_validate(KEY, learner, X, Y, loss=losses.squared, plan=PLAN, keep="models")
    fits = sklearn_fits(make_pipeline(*theirs, linear_model.Ridge(3.0, solver="svd")), X, Y, PLAN.splits(KEY, len(Y)))
    models = [jax.tree.map(lambda leaf, b=b: np.asarray(leaf)[b], result.models) for b in range(12)]
    assert_allclose([learner.predict(model, X) for model in models], [fit.predict(X) for fit in fits], atol=2e-3)
    assert result.replicates.info["shared"].tolist() == [shared] * 12


def test_a_fixed_step_runs_once_for_all_replicates():
    RUNS.clear()
    jaxrisk.cross_validate(KEY, pipeline(Squares(), learners.knn(3)), X, Y, loss=losses.squared, plan=PLAN)
    jax.effects_barrier()
    assert len(RUNS) == 1


@pytest.mark.slow
@pytest.mark.parametrize("steps", [(), (standardize(),)], ids=["alone", "after standardize"])
def test_tuned_keeps_its_candidates_shared_work(steps):
    tuned = jaxrisk.tuned({alpha: Telling(alpha) for alpha in (0.1, 100.0)}, loss=losses.squared)
    result = jaxrisk.cross_validate(KEY, pipeline(*steps, tuned), X, Y, loss=losses.squared, plan=PLAN)
    assert result.replicates.info["shared"].tolist() == [True] * 12
