import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

import jaxrisk
from jaxrisk import assess, learners, losses
from tests.helpers import KEY, classification, regression

X, Y = regression(200)
LABELS = classification(200)[1]
FIRST, SECOND = Y + X[:, 0], Y + 1.2 * X[:, 1]


def test_it_is_evaluate_of_the_same_predictions():
    learner, loss = learners.lda(), {"auc": losses.auc, "brier": losses.brier}
    model, names = learner.fit(KEY, X, np.where(LABELS, "ill", "well")), np.where(LABELS, "ill", "well")
    expected = jaxrisk.evaluate(learner, model, X, names, loss=loss)
    for name, result in assess(np.asarray(learner.predict(model, X)), pd.Series(names), loss=loss).items():
        assert_allclose([result.risk, *result.interval()], [expected[name].risk, *expected[name].interval()], 1e-5)


def test_two_sets_of_losses_get_the_paired_t_test():
    result = assess(FIRST, Y, loss=losses.absolute, versus=SECOND)
    expected = stats.ttest_rel(abs(FIRST - Y), abs(SECOND - Y))
    assert_allclose(
        [result.p_value, *result.interval(0.9)], [expected.pvalue, *expected.confidence_interval(0.9)], 1e-3
    )
    assert_allclose([result.a.risk, result.b.risk], [abs(X[:, 0]).mean(), 1.2 * abs(X[:, 1]).mean()], 1e-5)


def test_groups_and_weights_give_the_clustered_error():
    groups, weight = np.arange(200) % 17, 1.0 + np.arange(200) % 3
    result = assess(FIRST, Y, loss=losses.absolute, versus=SECOND, groups=groups, weight=weight)
    fit = sm.WLS(abs(FIRST - Y) - abs(SECOND - Y), np.ones(200), weight).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    assert_allclose([result.difference, result.standard_error], [fit.params[0], fit.bse[0]], 1e-3)


def test_two_aucs_get_the_error_of_delong():
    def placements(score):
        wins = score[LABELS == 1, None] > score[LABELS == 0]
        return wins.mean(axis=1), wins.mean(axis=0)

    gaps = [a - b for a, b in zip(placements(FIRST), placements(SECOND), strict=True)]
    result = assess(FIRST, LABELS, loss=losses.auc, versus=SECOND)
    assert_allclose(
        result.difference, metrics.roc_auc_score(LABELS, FIRST) - metrics.roc_auc_score(LABELS, SECOND), 1e-4
    )
    assert_allclose(result.standard_error, sum(gap.var(ddof=1) / len(gap) for gap in gaps) ** 0.5, 0.03)


def test_probabilities_in_their_usual_forms():
    chance, y = stats.norm.cdf(FIRST).round(1), np.where(LABELS, "yes", "no")
    both, expected = np.c_[1 - chance, chance], metrics.log_loss(y, chance)
    with np.errstate(divide="ignore"):
        forms = chance, both, np.log(both), pd.DataFrame({"yes": chance, "no": 1 - chance})
    assert_allclose([assess(form, y, loss=losses.log_loss).risk for form in forms], expected, 1e-5)
    found = assess(chance, LABELS, loss={"brier": losses.brier, "squared": losses.squared})
    assert_allclose([result.risk for result in found.values()], metrics.brier_score_loss(LABELS, chance), 1e-5)


def test_a_class_that_the_rows_lack_shifts_no_column():
    chances, y = np.array([[0.1, 0.7, 0.2], [0.1, 0.2, 0.7], [0.5, 0.2, 0.3]]), ["b", "c", "c"]
    assert_allclose(assess(pd.DataFrame(chances, columns=list("abc")), y, loss=losses.zero_one).risk, 1 / 3)
    with pytest.raises(ValueError, match="unclear which is which"):
        assess(chances, y, loss=losses.zero_one)


def test_survival_is_checked():
    with pytest.raises(ValueError, match="second column of y is the event"):
        assess(FIRST, np.c_[np.exp(Y), 1 + LABELS], loss=losses.concordance)


def test_rows_that_do_not_line_up():
    with pytest.raises(ValueError, match="versus has 9 rows"):
        assess(FIRST, Y, loss=losses.absolute, versus=SECOND[:9])
    with pytest.warns(jaxrisk.RiskWarning, match="different orders"):
        assess(pd.Series(FIRST).sample(frac=1, random_state=0), pd.Series(Y), loss=losses.absolute)


def test_the_bound_is_maurer_and_pontils():
    errors, log = abs(FIRST - Y), np.log(2 / 0.1)
    expected = errors.mean() + np.sqrt(2 * errors.var(ddof=1) * log / 200) + 7 * 5 * log / (3 * 199)
    assert_allclose(assess(FIRST, Y, loss=losses.absolute).bound(0.9, maximum=5), expected, 1e-5)
    flawless = assess(np.eye(2)[LABELS] * 3, LABELS, loss=losses.zero_one)
    assert_allclose(flawless.bound(), 7 * np.log(40) / (3 * 199), 1e-5)


@pytest.mark.parametrize(
    ("options", "maximum", "message"),
    [
        ({}, None, "no upper limit"),
        ({}, 1.0, "losses from 0 to 1"),
        ({"weight": 1.0 + np.arange(200)}, 5.0, "equal weight"),
        ({"loss": losses.r2}, 1.0, "loss for each row"),
    ],
)
def test_a_bound_that_would_not_hold_is_refused(options, maximum, message):
    with pytest.raises(ValueError, match=message):
        assess(FIRST, Y, **{"loss": losses.absolute} | options).bound(maximum=maximum)
