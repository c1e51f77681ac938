"""Boosting against XGBoost, and bagging against a loop."""

import re

import jax
import numpy as np
import pytest
import scipy.special
import xgboost
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, load, member, regression, sklearn_fits

PLAN, slow = plans.Bootstrap(4), pytest.mark.slow


def coarse_table(n, classes, gaps):
    """Few distinct values, so that both libraries may split between any two."""
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(12, size=(n, 3)), rng.random(n) < 0.4].astype(float)
    x[:, 1][rng.random(n) < gaps] = np.nan
    y = np.sin(x[:, 0]) + np.nan_to_num(x[:, 1], nan=20) * x[:, 3] / 8 + x[:, 2] / 9 + rng.normal(size=n) / 2
    return x, y if classes is None else np.argsort(np.argsort(y)) * classes // n


@pytest.mark.slow
@pytest.mark.parametrize(
    ("classes", "depth", "gaps", "n"),
    [
        (None, 3, 0.15, 600),
        (2, 2, 0, 600),
        pytest.param(3, 2, 0.15, 600, marks=slow),
        pytest.param(None, 6, 0, 3000, marks=slow),
        pytest.param(2, 3, 0.15, 100_000, marks=slow),
    ],
)
def test_boosting_grows_xgboosts_trees(classes, depth, gaps, n):
    (x, y), splits = coarse_table(n, classes, gaps), PLAN.splits(KEY, n)
    ours = learners.boosting(8, depth, 0.3, classes=classes, alpha=2.0, min_child_weight=5.0)
    kind = xgboost.XGBRegressor if classes is None else xgboost.XGBClassifier
    theirs = kind(n_estimators=8, max_depth=depth, learning_rate=0.3, reg_lambda=2.0, min_child_weight=5.0, n_jobs=1)
    loss = losses.squared if classes is None else losses.log_loss
    result = jaxrisk.cross_validate(KEY, ours, x, y, loss=loss, plan=PLAN, keep="models")
    for b, fit in enumerate(sklearn_fits(theirs, x, y, splits)):
        expected = fit.predict(x) if classes is None else np.log(fit.predict_proba(x))
        for model in (member(result.models, b), ours.fit(KEY, x, y, splits.train[b])):
            found = ours.predict(model, x)
            gap = abs((found if classes is None else jax.nn.log_softmax(found)) - expected)
            # Splits that part the training rows alike may part the others differently.
            assert gap[splits.train[b] > 0].max() < 2e-3 and np.mean(gap > 2e-3) < 0.02
        assert_allclose(result.replicates.test[b], np.average(loss(expected, y), weights=splits.test[b]), rtol=0.03)


@slow
def test_quantile_bins_and_subsamples_lose_little_to_xgboost():
    (x, y), plan = load("breast_cancer"), plans.Bootstrap(20)
    ours = jaxrisk.cross_validate(
        KEY, learners.boosting(classes=2, subsample=0.7), x, y, loss=losses.log_loss, plan=plan
    )
    theirs = xgboost.XGBClassifier(max_depth=3, learning_rate=0.1, n_jobs=1)
    fits = zip(np.asarray(plan.splits(KEY, len(y)).train), plan.splits(KEY, len(y)).test, strict=True)
    each = [
        np.average(
            losses.log_loss(
                np.log(theirs.set_params(subsample=0.7).fit(x, y, sample_weight=train).predict_proba(x)), y
            ),
            weights=test,
        )
        for train, test in fits
    ]
    assert_allclose(ours.replicates.test.mean(), np.mean(each), rtol=0.05)


@pytest.mark.slow
def test_early_stopping_returns_the_best_round():
    x, y = coarse_table(300, None, 0.1)
    train, held = np.arange(200), np.arange(200, 300)
    stopping = learners.EarlyStopping(plans.TimeSeries(2), patience=3)
    ours, everyone = learners.boosting(60, 2, 0.5, early_stopping=stopping), np.arange(300)
    result = jaxrisk.cross_validate(
        KEY, ours, x, y, loss=losses.squared, plan=plans.Explicit.from_indices([everyone], [held]), keep="models"
    )
    theirs = xgboost.XGBRegressor(n_estimators=60, max_depth=2, learning_rate=0.5, early_stopping_rounds=3, n_jobs=1)
    theirs.fit(x[train], y[train], eval_set=[(x[held], y[held])], verbose=False)
    info = result.replicates.info
    assert info["best_epoch"][0] == theirs.best_iteration + 1 == info["epochs"][0] - 3 < 50
    assert_allclose(ours.predict(member(result.models, 0), x)[train], theirs.predict(x[train]), atol=1e-3)


def test_the_targets_units_do_not_matter():
    (x, y), learner = coarse_table(200, None, 0.1), learners.boosting(5, 2)
    expected = learner.predict(learner.fit(KEY, x, y), x)
    for scale in (1e-20, 1e20):
        assert_allclose(learner.predict(learner.fit(KEY, x, scale * y), x) / scale, expected, atol=1e-4)


def test_a_column_that_is_mostly_one_value_can_be_split_next_to_it():
    x = np.r_[np.zeros(400), np.arange(1.0, 101)]
    learner = learners.boosting(1, 1, 1.0, bins=5, alpha=0.0)
    assert_allclose(learner.predict(learner.fit(KEY, x, 1.0 * (x > 0)), [0.0, 1.0, 50.0]), [0, 1, 1], atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_ties_waste_no_bins(sign):
    values = np.r_[1:101, np.zeros(7900)]
    learner = learners.boosting()
    found = learner.predict(learner.fit(KEY, sign * values, values), sign * values)
    assert r2_score(values, found) > 0.9995


def test_a_common_value_among_rare_ones_has_a_bin_to_itself():
    x = np.r_[np.linspace(-1, 1, 334), np.full(500, 0.1234)]
    learner = learners.boosting(1, 2, 1.0, bins=8, alpha=0.0)
    assert_allclose(learner.predict(learner.fit(KEY, x, 1.0 * (x == 0.1234)), x), x == 0.1234, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_rows_that_do_not_train_move_no_edge(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(size=300), rng.poisson(0.3, 300) * rng.random(300), rng.random(300) < 0.5]
    y, weight = x.sum(axis=1) + rng.normal(size=300), rng.poisson(size=300) * rng.uniform(0.5, 2, 300)
    other = np.where(weight[:, None] > 0, x, np.where(rng.random(x.shape) < 0.1, np.nan, 3 * rng.normal(size=x.shape)))
    learner = learners.boosting(5, 4, bins=8)
    before, after = (learner.predict(learner.fit(KEY, table, y, weight), x) for table in (x, other))
    assert_allclose(after, before, atol=1e-6)
    assert np.ptp(before) > 0.5


@pytest.mark.internals
@pytest.mark.parametrize("x64", [False, True])
def test_the_loops_over_rows_compile_whole(x64):
    """Otherwise a fit takes twenty times as long."""
    x, y = regression(3000, 20)
    x[::7, 0] = np.nan
    learner = learners.boosting(2, 3, 1.0)
    with jax.enable_x64(x64):
        fit = jax.jit(lambda x, y: learner.predict(learner.fit(KEY, x, y), x)).lower(x, y).compile()
        assert r2_score(y, fit(x, y)) > 0.3
    computations = re.findall(r"^%(\S+) .*?\{\n(.*?)^\}", fit.as_text(), re.DOTALL | re.MULTILINE)
    whole = set(re.findall(r'to_apply=%([^,]+), frontend_attributes=\{xla_cpu_small_call="true"', fit.as_text()))
    in_search = [body for name, body in computations if name in whole and "_searched)/while/body/cond" in body]
    assert len(in_search) >= 3
    # Of the loops over rows, one holds the complex histogram and the other the columns. Both read the list of rows.
    over_rows = [body for body in in_search if "u32[6000]" in body]
    assert any(re.search(r"c(64|128)\[", body) for body in over_rows)
    assert any("[20,3000]" in body for body in over_rows)


def test_text_and_great_depth_are_refused():
    with pytest.raises(ValueError, match=r"text in 'city'.*one_hot"):
        learners.boosting().fit(KEY, {"city": ["a", "b"]}, [0.0, 1.0])
    with pytest.raises(ValueError, match=r"depth up to 10.*XGBoost"):
        learners.boosting(depth=30)


def test_bagging_averages_the_fits_of_its_samples():
    x, y = regression()
    learner, plan = learners.bagged(learners.ridge(3.0), plans.Bootstrap(12)), plans.Bootstrap(12)
    expected = np.mean([fit.predict(x) for fit in sklearn_fits(Ridge(3.0), x, y, plan.splits(KEY, len(y)))], axis=0)
    assert_allclose(learner.predict(learner.fit(KEY, x, y), x), expected, atol=1e-4)


def test_bagging_averages_probabilities():
    (x, y), one = load("wine", scaled=True), learners.knn(1, classes=3)
    learner = learners.bagged(one, plans.MonteCarlo(5, test=0.9))
    model = learner.fit(KEY, x, y)
    votes = np.mean([scipy.special.softmax(one.predict(member(model.value, b), x), 1) for b in range(5)], axis=0)
    assert_allclose(np.exp(learner.predict(model, x)), votes, atol=1e-5)
    assert np.mean(votes.max(1) < 0.9) > 0.05
