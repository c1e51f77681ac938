import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.inspection import permutation_importance
from sklearn.linear_model import Ridge

from jaxrisk import Learner, importance, learners, losses, plans
from tests.helpers import KEY, messy_table, regression, sklearn_fits

X, Y = regression(100)
PLAN = plans.KFold(5, repeats=2)


def test_dropping_is_a_refit_without_the_column():
    def risks(x, splits=PLAN.splits(KEY, 100)):
        fits = zip(sklearn_fits(Ridge(), x, Y, splits), np.asarray(splits.test), strict=True)
        return np.array([np.average((fit.predict(x) - Y) ** 2, weights=test) for fit, test in fits])

    frame = pd.DataFrame(X, columns=["b", "<a>", "c"])
    result = importance(KEY, learners.ridge(), frame, Y, loss=losses.squared, plan=PLAN, method="drop")
    gaps = np.array([risks(np.delete(X, column, axis=1)) - risks(X) for column in range(3)])
    limits = stats.t.interval(0.9, 9, gaps.mean(axis=1), gaps.std(axis=1, ddof=1) * (1 / 10 + 1 / 4) ** 0.5)
    assert list(result.importance) == ["b", "<a>", "c"] and "&lt;a&gt;" in result._repr_html_()
    assert_allclose(list(result.importance.values()), gaps.mean(axis=1), atol=1e-4)
    assert_allclose([list(side.values()) for side in result.interval(0.9)], limits, atol=1e-3)


def test_shuffling_agrees_with_scikit_learn_and_counts_a_lower_score_as_worse():
    test, count = np.arange(100) >= 50, 2000
    plan = plans.Explicit.from_indices([np.flatnonzero(~test)] * count, [np.flatnonzero(test)] * count)
    result = importance(KEY, learners.ridge(), X, Y, loss=losses.r2, plan=plan)
    expected = permutation_importance(Ridge().fit(X[~test], Y[~test]), X[test], Y[test], n_repeats=200, random_state=0)
    gaps = np.array(list(result.importance.values())) - expected.importances_mean
    assert np.all(abs(gaps) < 4 * expected.importances_std / 200**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["permute", "drop"])
def test_a_column_of_text_is_one_feature(method):
    frame, y = messy_table(400)
    result = importance(KEY, learners.tabular(learners.ridge()), frame, y, loss=losses.squared, method=method)
    matters = {name: bool(low > 0) for name, low in result.interval().low.items()}
    assert matters == {"age": True, "city": True, "income": True, "rooms": True, "smokes": False}


@pytest.mark.parametrize("folds", [10, 5])
def test_a_column_that_is_constant_within_groups_has_its_whole_importance(folds):
    """If y is the column and the model knows it, a shuffle costs twice its variance."""
    groups = np.arange(100) % 10
    x = X[groups]
    echo = Learner(lambda *_: (), lambda model, x: x[:, 0])
    result = importance(KEY, echo, x, x[:, 0], loss=losses.squared, plan=plans.KFold(folds, 20, groups=groups))
    assert_allclose(result.importance[0], 2 * x[:, 0].var(), rtol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "shap"}, "method must be"),
        ({"plan": plans.LeaveOneOut()}, "One test row cannot be shuffled"),
        ({"loss": losses.calibration_slope}, "better"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        importance(KEY, learners.ridge(), X, Y, **{"loss": losses.squared} | options)
