import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from statsmodels.stats.contingency_tables import mcnemar

from jaxrisk import assess
from tests.helpers import near

RNG = np.random.default_rng(0)
OURS, THEIRS = RNG.beta(5, 1, (2, 60))
RIGHT, ALSO = RNG.random((2, 60)) < [[0.8], [0.6]]


@pytest.mark.parametrize("right", [0, 49, 50])
def test_scores_of_zero_and_one_get_the_exact_interval(right):
    scores, exact = np.arange(50) < right, scipy.stats.binomtest(right, 50).proportion_ci()
    for given in (scores, pd.Series(scores * 1.0), scores.astype(int).tolist()):
        assert_allclose(assess(given).interval(), exact, atol=1e-6)
    assert_allclose(jax.jit(assess)(scores * 1.0).interval(), exact, atol=1e-6)


def test_paired_scores_get_mcnemars_test_or_the_t_test_also_under_jit():
    for call in (assess, jax.jit(assess)):
        assert call(RIGHT, versus=ALSO).p_value == near(mcnemar(pd.crosstab(RIGHT, ALSO)).pvalue, rel=1e-5)
        found, expected = call(9 * OURS, versus=9 * THEIRS), scipy.stats.ttest_rel(9 * OURS, 9 * THEIRS)
        assert_allclose([found.p_value, *found.interval()], [expected.pvalue, *expected.confidence_interval()], 1e-4)
        assert found.a.interval().low < 9 * OURS.mean() < found.a.interval().high


def test_the_variance_is_taken_over_groups():
    groups = np.arange(60) // 4
    fit = sm.OLS(OURS - THEIRS, np.ones(60)).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    assert_allclose(assess(OURS, versus=THEIRS, groups=groups).interval(), fit.conf_int()[0], rtol=1e-4)
    assert assess(np.arange(60) > 0, groups=groups).interval().high <= 1


def test_intervals_keep_within_the_bounds():
    scores = np.r_[[10.0] * 19, 3.5]
    assert (
        scipy.stats.ttest_1samp(scores, 0).confidence_interval().high
        > 10
        >= assess(scores, bounds=(1, 10)).interval().high
    )
    assert assess([1, 1, 1], versus=[0, 0, 0]).interval().high == 1
    assert assess(10 - scores, bounds=(0, None), weight=np.ones(20), groups=np.arange(20) // 10).interval().low >= 0
    assert np.isnan(jax.jit(lambda scores: assess(scores, bounds=(0, 1)))(scores).risk)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (0, 0.9)}, r"outside bounds=\(0, 0.9\)"),
        ({"bounds": (1, 0)}, "the least and the most"),
        ({"versus": THEIRS[:9]}, "versus has 9 rows"),
        ({"versus": np.c_[THEIRS, THEIRS]}, "one score for each row"),
        ({"y": THEIRS}, "both y and loss"),
        ({"kind": "logits"}, "kind= is for predictions"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        assess(OURS, **options)
