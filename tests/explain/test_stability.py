import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier

import jaxrisk
from jaxrisk import learners, losses, plans, stability
from tests.helpers import KEY, classification, regression, sklearn_fits

X, Y = regression()
PLAN = plans.Bootstrap(30)


def test_new_rows_against_a_loop():
    at = regression(7, seed=1)[0]
    result = stability(KEY, learners.ridge(), X, 1000 + Y, loss=losses.squared, plan=PLAN, at=at)
    each = np.array([fit.predict(at) for fit in sklearn_fits(Ridge(), X, 1000 + Y, PLAN.splits(KEY, 40))])
    whole = Ridge().fit(X, 1000 + Y).predict(at)
    expected = whole, each.mean(axis=0), each.std(axis=0, ddof=1), abs(each - whole).mean(axis=0)
    assert_allclose([result.prediction, result.mean, result.spread, result.mape], expected, atol=3e-4)
    assert_allclose(result.data_variance, np.var(result.replicates.test, ddof=1), 1e-4)
    assert result.flips is None and np.isnan(result.seed_variance)


def test_a_classifier_is_watched_by_its_probabilities():
    x, y = classification(classes=3)
    result = stability(KEY, learners.knn(1, classes=3), x, y, loss=losses.zero_one, plan=PLAN)
    each = np.array([fit.predict(x) for fit in sklearn_fits(KNeighborsClassifier(1), x, y, PLAN.splits(KEY, 40))])
    assert_allclose(result.flips, np.mean(each != y, axis=0), atol=1e-6)
    assert_allclose(result.mean, np.eye(3)[each].mean(axis=0), atol=1e-5)


def test_the_variance_is_parted_between_data_and_seed():
    def fit(key, x, y, weight):
        return weight @ y / weight.sum() + 0.3 * jax.random.normal(key)

    noisy, plan = jaxrisk.Learner(fit, lambda model, x: jnp.full(len(x), model)), plans.Bootstrap(3000)
    result = stability(KEY, noisy, X, Y, loss=lambda prediction, y: prediction, plan=plan, seeds=4)
    assert_allclose([result.data_variance, result.seed_variance], [Y.var() / 40, 0.09], 0.1)
    by_split = np.reshape(result.replicates.test, (3000, 4))
    assert_allclose(result.seed_variance, by_split.var(axis=1, ddof=1).mean(), 1e-4)


def test_a_failed_fit_is_not_hidden_and_can_be_dropped():
    fussy = jaxrisk.Learner(lambda key, x, y, weight: weight[1] / weight[0], lambda model, x: jnp.full(len(x), model))
    counts = np.asarray(PLAN.splits(KEY, 40).train)
    with pytest.warns(jaxrisk.RiskWarning):
        kept, dropped = (
            stability(KEY, fussy, X, Y, loss=losses.squared, plan=PLAN, on_failure=way) for way in ("nan", "drop")
        )
    counts = counts[counts[:, 0] > 0]
    assert np.isnan(kept.mape).all()
    assert_allclose(dropped.mean, np.mean(counts[:, 1] / counts[:, 0]), 1e-5)
