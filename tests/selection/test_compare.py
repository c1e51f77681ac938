import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.stats
import statsmodels.api as sm
from sklearn.dummy import DummyRegressor

import jaxrisk
from jaxrisk import RiskWarning, compare, learners, losses, plans
from tests.helpers import KEY, regression, sklearn_fits
from tests.selection.parts import column

GROUPS = np.arange(40) % 5


def test_matches_the_corrected_t_formula_over_groups():
    x, y = regression()
    result = compare(KEY, learners.constant(), column(0), x, y, loss=losses.squared, groups=GROUPS, repeats=25)
    splits = plans.MonteCarlo(25, groups=GROUPS).splits(KEY, 40)
    gaps = [
        np.average((fit.predict(x) - y) ** 2 - (x[:, 0] - y) ** 2, weights=test)
        for fit, test in zip(sklearn_fits(DummyRegressor(), x, y, splits), splits.test, strict=True)
    ]
    mean, error = np.mean(gaps), np.std(gaps, ddof=1) * np.sqrt(1 / 25 + 1 / 4)
    np.testing.assert_allclose(result.difference, mean, rtol=1e-4)
    np.testing.assert_allclose(result.interval(0.9), scipy.stats.t.interval(0.9, 24, mean, error), rtol=1e-3)
    np.testing.assert_allclose(result.p_value, 2 * scipy.stats.t.sf(abs(mean) / error, 24), rtol=1e-3)


def test_by_default_it_takes_passes_of_ten_folds_and_hardly_depends_on_the_key():
    x, y = regression()
    results = [compare(key, learners.constant(), column(0), x, y, loss=losses.squared) for key in range(20)]
    splits = plans.KFold(10, 20).splits(KEY, 40)
    gaps = [
        np.average((fit.predict(x) - y) ** 2 - (x[:, 0] - y) ** 2, weights=test)
        for fit, test in zip(sklearn_fits(DummyRegressor(), x, y, splits), np.asarray(splits.test), strict=True)
    ]
    passes = np.reshape(gaps, (20, 10))
    error = np.sqrt(passes.var(axis=1, ddof=1).mean() / 10 + 4 * passes.mean(axis=1).var(ddof=1))
    np.testing.assert_allclose(results[0].interval(), scipy.stats.t.interval(0.95, 39, np.mean(gaps), error), rtol=1e-3)
    spread = np.std([result.difference for result in results], ddof=1)
    np.testing.assert_allclose(np.mean([result.monte_carlo_error for result in results]), spread, rtol=0.5)
    assert spread < error / 4


def test_no_spread():
    x, y = regression()
    same = compare(KEY, learners.constant(), learners.constant(), x, y, loss=losses.squared, groups=GROUPS)
    assert (same.difference, same.p_value, *same.interval()) == (0, 1, 0, 0)
    apart = compare(KEY, column(0), column(0, 2.0), 1 + 0 * x, 0 * y, loss=losses.squared, groups=GROUPS)
    assert (apart.difference, apart.p_value) == (-3, 0)


def test_a_failure_is_not_hidden():
    with pytest.warns(RiskWarning, match="200 of 200"):
        result = compare(KEY, column(0), column(0, np.nan), *regression(), loss=losses.squared, groups=GROUPS)
    assert np.isnan([result.difference, result.p_value]).all()
    assert result.failed == 200


def _slope(j, key, x, y, weight):
    return weight @ (x[:, j] * y) / (weight @ x[:, j] ** 2) * (jnp.arange(2) == j)


@pytest.mark.slow
def test_size_and_power():
    a, b = (jaxrisk.Learner(jax.tree_util.Partial(_slope, j), lambda m, x: x @ m) for j in (0, 1))
    rng = np.random.default_rng(0)
    x, error = rng.normal(size=(1000, 60, 2)), rng.normal(size=(1000, 60))

    @jax.jit
    def rejected(coef):
        def p_value(key, x, y):
            return compare(key, a, b, x, y, loss=losses.squared).p_value

        return jnp.mean(
            jax.lax.map(lambda data: p_value(*data), (jax.random.split(KEY, 1000), x, x @ coef + error)) < 0.05
        )

    size, power = rejected(np.array([0.5, 0.5])), rejected(np.array([1.0, 0.0]))
    assert size < 0.07  # 0.05 and three standard errors of this simulation.
    assert power > 0.7


@pytest.mark.slow
def test_the_nearest_neighbour_keeps_the_size():
    def on_columns(start):
        def predict(model, x):
            own, y, weight = model
            gaps = jnp.sum((x[:, None, start : start + 3] - own) ** 2, axis=2)
            return y[jnp.argmin(jnp.where(weight > 0, gaps, jnp.inf), axis=1)]

        return jaxrisk.Learner(lambda key, x, y, weight: (x[:, start : start + 3], y, weight), predict)

    a, b = on_columns(0), on_columns(3)
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=(1500, 40))
    data = jax.random.split(KEY, 1500), rng.normal(size=(1500, 40, 6)) + 0.5 * y[..., None], y
    p_values = jax.lax.map(lambda each: compare(each[0], a, b, *each[1:], loss=losses.zero_one).p_value, data)
    assert 0.03 < np.mean(p_values < 0.05) < 0.07


@pytest.mark.slow
def test_a_backtest_of_long_memory_keeps_the_size():
    z = scipy.signal.lfilter([0.19**0.5], [1, -0.9], np.random.default_rng(0).normal(size=(2000, 300, 3)), axis=1)
    data = z[:, 60:, :2], z[:, 60:].sum(axis=2)
    options = {"loss": losses.squared, "plan": plans.TimeSeries(5)}
    p_values = jax.lax.map(lambda each: compare(KEY, column(0), column(1), *each, **options).p_value, data)
    assert 0.025 < np.mean(p_values < 0.05) < 0.07


def test_a_backtest_of_a_score_is_the_t_test_of_its_stretches():
    x, y = regression()
    result = compare(KEY, column(0), column(1), x, y, loss=losses.rmse, plan=plans.TimeSeries(4))
    stretches = np.sqrt(((x[8:, :2].T - y[8:]) ** 2).reshape(2, 4, 8).mean(axis=2))
    np.testing.assert_allclose(result.p_value, scipy.stats.ttest_rel(*stretches).pvalue, rtol=1e-3)


def test_under_a_given_plan_the_overlap_is_that_plans():
    x, y = regression()
    result = compare(KEY, column(0), column(1), x, y, loss=losses.squared, plan=plans.KFold(4, shuffle=False))
    gaps = ((x[:, 0] - y) ** 2 - (x[:, 1] - y) ** 2).reshape(4, 10).mean(axis=1)
    expected = scipy.stats.t.interval(0.95, 3, gaps.mean(), gaps.std(ddof=1) * np.sqrt(1 / 4 + 1 / 3))
    np.testing.assert_allclose(result.interval(), expected, rtol=1e-3)
    with pytest.raises(ValueError, match="to the plan itself"):
        compare(KEY, column(0), column(1), x, y, loss=losses.squared, plan=plans.KFold(4), groups=GROUPS)


def test_one_split_gives_the_paired_t_test():
    x, y = regression()
    result = compare(KEY, column(0), column(1), x, y, loss=losses.squared, plan=plans.HoldOut(0.5))
    test = np.asarray(plans.HoldOut(0.5).splits(KEY, 40).test[0]) > 0
    expected = scipy.stats.ttest_rel((x[test, 0] - y[test]) ** 2, (x[test, 1] - y[test]) ** 2)
    np.testing.assert_allclose(result.p_value, expected.pvalue, rtol=1e-3)


@pytest.mark.parametrize("units", [1, 3])
def test_a_backtest_has_newey_and_wests_variance_over_periods(units):
    x, y = regression(125 * units)
    periods = np.random.default_rng(0).permutation(125 * units) // units if units > 1 else np.arange(125)
    plan = plans.TimeSeries(4, groups=periods if units > 1 else None)
    result = compare(KEY, column(0), column(1), x, y, loss=losses.squared, plan=plan)
    gaps = np.bincount(periods, (x[:, 0] - y) ** 2 - (x[:, 1] - y) ** 2)[25:] / units
    fit = sm.OLS(gaps, np.ones(100)).fit(cov_type="HAC", cov_kwds={"maxlags": 12})
    error = fit.bse[0] / np.sqrt(1 - 0.13 + 0.13**2 / 3)  # For the bias that the mean's own error causes.
    np.testing.assert_allclose(result.interval(), scipy.stats.t.interval(0.95, 1.5 / 0.13, gaps.mean(), error), 1e-3)
