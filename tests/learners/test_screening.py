import numpy as np
import pytest
from sklearn.feature_selection import SelectKBest, f_classif, f_regression
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, load
from tests.learners import oracles


@pytest.mark.parametrize(("data", "classes", "score"), [("wine", 3, f_classif), ("diabetes", None, f_regression)])
def test_select_features_equals_select_k_best(data, classes, score):
    x, y = load(data)
    weights = oracles.counts(len(y), 8)
    learner = learners.pipeline(learners.select_features(5), learners.constant(classes))
    expected = [SelectKBest(score, k=5).fit(*oracles.repeated(x, y, w)).get_support(True) for w in weights]
    assert np.array_equal(oracles.shared_fits(learner, x, y, weights).model[0], expected)


def test_screening_noise_inside_the_folds_finds_nothing():
    xs, y = np.random.default_rng(0).normal(size=(10, 50, 2000)), np.arange(50) % 2
    learner = learners.pipeline(learners.select_features(100), learners.knn(1, classes=2))
    plan = plans.KFold(5, strata=y)
    honest = [jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.zero_one, plan=plan).risk for x in xs]
    screened_first = SelectKBest(k=100).fit_transform(xs[0], y)
    assert abs(np.mean(honest) - 0.5) < 0.07
    assert cross_val_score(KNeighborsClassifier(1), screened_first, y).mean() > 0.9
