"""The plans beyond the ordinary bootstrap, against closed forms, and wherever they are taken."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor

import jaxrisk
from jaxrisk import Run, learners, losses, plans, statistics
from tests.helpers import KEY, near, regression

X, Y = regression(48)
GROUPS, STRATA = np.arange(48) // 4, np.arange(48) // 16


def exponential(key, n):
    return jax.random.exponential(key, (n,)) * jax.random.bernoulli(jax.random.fold_in(key, 1), 0.8, (n,))


PLANS = {
    "bayesian": plans.Bayesian,
    "poisson": plans.Poisson,
    "poisson in strata": lambda count: plans.Poisson(count, STRATA, GROUPS),
    "stationary": lambda count: plans.Stationary(count, 3.5),
    "two levels": lambda count: plans.Bootstrap(count, groups=GROUPS, within=True),
    "own": lambda count: plans.from_weights(exponential, count),
}


def test_bayesian_weights_are_dirichlet():
    train, test = map(np.asarray, plans.Bayesian(4000).splits(KEY, 12))
    assert scipy.stats.kstest(train[:, 5] / 12, scipy.stats.beta(1, 11).cdf).pvalue > 0.01
    assert train.min() > 0 and not test.any()
    error = jaxrisk.bootstrap(KEY, statistics.mean, Y, plan=plans.Bayesian(20_000)).standard_error
    assert error == near(Y.std() / 49**0.5, rel=0.015)


def test_poisson_counts_are_independent():
    train, test = map(np.asarray, plans.Poisson(4000).splits(KEY, 50))
    counts = np.bincount(np.minimum(train, 6).astype(int).ravel())
    chances = np.r_[scipy.stats.poisson(1).pmf(range(6)), scipy.stats.poisson(1).sf(5)]
    assert scipy.stats.chisquare(counts, chances * train.size).pvalue > 0.01
    assert train.sum(axis=1).var() == near(50, rel=0.07) and np.array_equal(test, train == 0)
    assert plans.Poisson(200).splits(KEY, 2).train.sum(axis=1).min() > 0


@pytest.mark.parametrize("plan", [plans.Bayesian, plans.Poisson])
def test_a_group_has_one_weight_and_a_stratum_keeps_its_total(plan):
    groups = np.repeat(np.arange(9), [1, 2, 3, 4, 1, 2, 3, 4, 5])
    train = np.asarray(plan(200, groups // 5, groups).splits(KEY, 25).train)
    of_groups = train[:, np.unique(groups, return_index=True)[1]]
    assert_array_equal(train, of_groups[:, groups])
    assert_allclose([of_groups[:, :5].sum(axis=1), of_groups[:, 5:].sum(axis=1)], [[5] * 200, [4] * 200], rtol=1e-5)


def test_the_stationary_bootstrap_has_the_variance_of_politis_and_romano():
    series = np.convolve(np.random.default_rng(0).normal(size=204), np.ones(5), "valid")
    centred, lags = series - series.mean(), np.arange(1, 200)
    circular = np.array([centred @ np.roll(centred, lag) for lag in lags]) / 200
    variance = (centred.var() + 2 * np.sum((1 - lags / 200) * (1 - 1 / 7.5) ** lags * circular)) / 200
    plan = plans.Stationary(20_000, 7.5)
    assert jaxrisk.bootstrap(KEY, statistics.mean, series, plan=plan).standard_error == near(variance**0.5, rel=0.015)
    rows = jaxrisk.bootstrap(KEY, lambda rows: rows, np.arange(200), plan=plans.Stationary(200, 7.5), weighted=False)
    assert np.mean(np.diff(rows.distribution) % 200 != 1) == near(1 / 7.5, rel=0.04)


def test_two_levels_add_the_variances_between_and_within_groups():
    plan, table = plans.Bootstrap(20_000, groups=GROUPS, within=True), Y.reshape(12, 4)
    expected = (table.mean(axis=1).var() / 12 + table.var(axis=1).mean() / 48) ** 0.5
    by_weights = jaxrisk.bootstrap(KEY, statistics.mean, Y, plan=plan)
    assert by_weights.standard_error == near(expected, rel=0.015)
    by_rows = jaxrisk.bootstrap(KEY, jnp.mean, Y, plan=plan, weighted=False)
    assert_allclose(by_rows.distribution, by_weights.distribution, atol=1e-5)


def test_two_levels_draw_whole_unequal_groups_and_test_only_the_others():
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(5), sizes := np.array([1, 2, 3, 4, 30])))
    train, test = map(np.asarray, plans.Bootstrap(2000, groups=groups, within=True).splits(KEY, 40))
    copies = np.asarray(plans.Bootstrap(2000, groups=groups).splits(KEY, 40).train)
    assert_array_equal((train @ np.eye(5)[groups] / sizes)[:, groups], copies)
    assert_array_equal(test, copies == 0)
    assert_allclose(train.mean(axis=0), 1, atol=0.12)


def test_the_wild_bootstrap_gives_whites_standard_errors():
    design = sm.add_constant(X)
    fit = sm.OLS(Y * (1 + X[:, 0] ** 2), design).fit(cov_type="HC0")

    def coefficients(data, weight):
        design, fitted, residual = data
        return jaxrisk.solve(design.T @ design, design.T @ (fitted + (weight - 1) * residual))

    signs = plans.from_weights(lambda key, n: 2 * jax.random.bernoulli(key, shape=(n,)), 20_000)
    result = jaxrisk.bootstrap(KEY, coefficients, (design, fit.fittedvalues, fit.resid), plan=signs)
    assert_allclose(result.estimate, fit.params, atol=1e-5)
    assert_allclose(result.standard_error, fit.bse, rtol=0.02)
    assert_allclose(pickle.loads(pickle.dumps(result)).interval(), result.interval())


@pytest.mark.parametrize("make", PLANS.values(), ids=list(PLANS))
def test_a_replicate_depends_on_the_key_and_its_number_alone(make, tmp_path):
    train = np.asarray(make(300).splits(KEY, 48).train)

    def means(count, **options):
        return jaxrisk.bootstrap(KEY, statistics.mean, Y, plan=make(count), **options)

    means(100, run=Run(checkpoint=tmp_path / "run"))
    for run in (Run(checkpoint=tmp_path / "run"), Run(7, devices=jax.devices())):
        assert_allclose(means(300, run=run).distribution, train @ Y / train.sum(axis=1), atol=1e-5)
    assert means(300, tolerance=1.0).used == 200


@pytest.mark.parametrize("make", PLANS.values(), ids=list(PLANS))
def test_learners_train_with_the_plans_weights(make):
    weight = 1.0 + np.arange(48) % 3
    train = np.asarray(make(4).splits(KEY, 48).train, float)
    expected = np.mean([Ridge().fit(X, Y, sample_weight=weight * each).predict(X) for each in train], axis=0)
    for learner in (learners.ridge(), Ridge()):
        found = jaxrisk.stability(KEY, learner, X, Y, loss=losses.squared, plan=make(4), weight=weight, run=Run(jobs=1))
        assert_allclose(found.mean, expected, atol=1e-4)


def test_a_network_takes_bayesian_weights_as_weights_and_not_as_copies():
    line = learners.gradient_descent(
        lambda key, x: jnp.zeros(3), lambda w, x: x @ w, loss=losses.squared, optimizer=optax.sgd(0.2), epochs=200
    )
    train = np.asarray(plans.Bayesian(2).splits(KEY, 48).train, float)
    expected = np.mean([sm.WLS(Y, X, each).fit().fittedvalues for each in train], axis=0)
    found = jaxrisk.stability(KEY, line, X, Y, loss=losses.squared, plan=plans.Bayesian(2))
    assert_allclose(found.mean, expected, atol=1e-3)


@pytest.mark.parametrize("plan", [plans.Bayesian(4), plans.Poisson(4), plans.Bootstrap(4, groups=GROUPS, within=True)])
def test_inside_a_learner_no_plan_reaches_a_test_row(plan):
    weight, learner = np.arange(48) % 5 > 0, learners.bagged(learners.ridge(), plan)
    one, other = (jaxrisk.fit(KEY, learner, X, np.where(weight, Y, wild), weight=weight).coef for wild in (0, 1e3))
    assert_allclose(one, other, atol=1e-5)
    assert np.ptp(one, axis=0).min() > 0


def test_the_bootstrap_estimates_of_risk_agree_across_plans():
    def risk(plan):
        result = jaxrisk.bootstrap_risk(KEY, learners.ridge(), *regression(200), loss=losses.squared, plan=plan)
        return result.out_of_bag, result.corrected

    for plan in (plans.Poisson(2000), plans.Stationary(2000, 2)):
        assert_allclose(risk(plan), risk(plans.Bootstrap(2000)), rtol=0.01)


def test_statistics_of_the_order_take_the_plans_weights():
    train = plans.Bayesian(50).splits(KEY, 48).train
    for statistic in (statistics.median, statistics.trimmed_mean()):
        result = jaxrisk.bootstrap(KEY, statistic, Y, plan=plans.Bayesian(50))
        assert_allclose(result.distribution, jax.vmap(statistic, (None, 0))(Y, train), atol=1e-6)


def test_a_simultaneous_band_is_sidaks_for_independent_entries_and_no_wider_for_equal_ones():
    data = np.random.default_rng(0).normal(size=(2000, 8))
    for columns, z in ((data, scipy.stats.norm.ppf((1 + 0.9 ** (1 / 8)) / 2)), (data[:, [0] * 8], 1.645)):
        result = jaxrisk.bootstrap(KEY, statistics.mean, {"a": columns[:, :3], "b": columns[:, 3:]})
        for high in (result.interval(0.9, simultaneous=True).high, jax.jit(band)(result).high):
            assert_allclose((high["b"] - result.estimate["b"]) / result.standard_error["b"], z, rtol=0.02)


def band(result):
    return result.interval(0.9, simultaneous=True)


def of_mean(plan, **options):
    return jaxrisk.bootstrap(KEY, options.pop("statistic", statistics.mean), Y, plan=plan, **options)


def of_risk(method, plan, learner=None):
    return method(KEY, learner or learners.ridge(), X, Y, loss=losses.squared, plan=plan)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: of_risk(jaxrisk.cross_validate, plans.Bayesian(5)), "none to test on"),
        (lambda: of_risk(jaxrisk.validate, plans.Bayesian(5)), "none to test on"),
        (lambda: learners.EarlyStopping(plans.Bayesian(5)), "none to test on"),
        (
            lambda: jaxrisk.tuned({"a": learners.ridge()}, loss=losses.squared, plan=plans.Bayesian(5)),
            "none to test on",
        ),
        (lambda: of_risk(jaxrisk.validate, PLANS["two levels"](5)), "one level"),
        (lambda: of_risk(jaxrisk.stability, plans.Bayesian(2), KNeighborsRegressor()), "the plan must draw rows"),
        (lambda: of_mean(plans.Poisson(5), statistic=jnp.mean, weighted=False), "plans that draw weights"),
        (lambda: of_mean(plans.Bayesian(5)).interval(method="bca"), "posterior"),
        (lambda: of_mean(plans.Stationary(5, 3)).interval(method="studentized"), "independent rows"),
        (lambda: of_mean(PLANS["two levels"](5)).interval(method="bca"), "within them"),
        (lambda: of_mean(plans.Bootstrap(5)).interval(method="bca", simultaneous=True), 'widens the "normal"'),
        (lambda: of_mean(plans.from_weights(lambda key, n: jax.random.normal(key, (n,)), 5)), "0 or more"),
        (lambda: of_mean(plans.from_weights(lambda key, n: exponential(key, 3), 5)), r"shape \(48,\)"),
        (lambda: of_mean(plans.from_weights(lambda key, n: np.ones(n), 5)), "ignores its key"),
        (lambda: of_risk(jaxrisk.validate, PLANS["own"](5)), "assumes a bootstrap's weights"),
        (
            lambda: of_risk(jaxrisk.cross_validate, plans.from_weights(lambda k, n: 1 + exponential(k, n), 5)),
            "none to test",
        ),
        (lambda: plans.Bootstrap(5, within=True), "needs groups"),
        (lambda: plans.Stationary(5, 0.5), "1 or more"),
        (lambda: plans.Poisson(5, strata=Y), "looks like a quantity"),
    ],
)
def test_a_plan_is_refused_with_the_reason_where_it_makes_no_sense(call, message):
    with pytest.raises(ValueError, match=message):
        call()
