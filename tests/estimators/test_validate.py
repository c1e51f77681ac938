"""`validate`, against a loop of statsmodels fits over the same samples."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

import jaxrisk
from jaxrisk import RiskWarning, learners, losses, plans, validate
from tests.helpers import KEY, classification, load, regression

N, PLAN, PLAIN = 150, plans.Bootstrap(20), learners.logistic(C=1e6)
X, DIED = classification(N, seed=3)
SAMPLES = [np.repeat(np.arange(N), counts) for counts in np.asarray(PLAN.splits(KEY, N).train, int)]
FIELDS = ("apparent", "optimism", "corrected")


def corrected(predict, measure, y):
    """`predict(rows)` fits to those rows and predicts all. `measure(prediction, y)` may give a vector."""
    gaps = [measure(p := predict(rows), y) - measure(p[rows], y[rows]) for rows in SAMPLES]
    apparent = measure(predict(np.arange(N)), y)
    return apparent, np.mean(gaps, axis=0), apparent + np.mean(gaps, axis=0)


def logits(rows):
    return sm.add_constant(X) @ sm.Logit(DIED[rows], sm.add_constant(X[rows])).fit(disp=0).params


@pytest.fixture(scope="module")
def two_classes():
    return validate(KEY, PLAIN, X, np.where(DIED, "yes", "no"), plan=PLAN)


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("auc", lambda z, y: metrics.roc_auc_score(y, z)),
        ("brier", lambda z, y: metrics.brier_score_loss(y, expit(z))),
        ("log_loss", lambda z, y: metrics.log_loss(y, expit(z))),
        ("calibration_slope", lambda z, y: sm.Logit(y, sm.add_constant(z)).fit(disp=0).params[1]),
        ("calibration_intercept", lambda z, y: sm.Logit(y, np.ones(len(y)), offset=z).fit(disp=0).params[0]),
    ],
)
def test_the_usual_measures_of_two_classes(two_classes, name, measure):
    found = two_classes[name]
    assert_allclose([getattr(found, field) for field in FIELDS], corrected(logits, measure, DIED), atol=2e-4)
    assert found.low < found.corrected < found.high
    assert found.interval(0.95) == (found.low, found.high) and found.interval(0.5).low > found.low


def test_the_calibration_curve_is_lowess_corrected_point_by_point(two_classes):
    curve, whole = two_classes.calibration, expit(logits(np.arange(N)))
    grid = np.asarray(curve.predicted, float)
    assert_allclose(curve.apparent, sm.nonparametric.lowess(DIED, whole, it=0, xvals=grid).clip(0, 1), atol=2e-3)
    radii = np.sort(abs(whole - grid[:, None]))[:, 2 * N // 3 - 1]

    def local_lines(z, y):
        gaps = (expit(z) - grid[:, None]) / radii[:, None]
        return np.array([np.polyfit(gap, y, 1, w=np.maximum(1 - abs(gap) ** 3, 0) ** 1.5)[1] for gap in gaps])

    assert_allclose(curve.corrected, corrected(logits, local_lines, DIED)[2].clip(0, 1), atol=2e-3)
    assert np.all((curve.low <= curve.corrected) & (curve.corrected <= curve.high))


@pytest.mark.slow
def test_thousands_of_rows_are_scored_by_blocks_and_one_replicate_at_a_time():
    (x, y), plan = classification(5003, seed=1), plans.Bootstrap(6)
    x, y = x[np.argsort(x[:, 0])], y[np.argsort(x[:, 0])]
    result = validate(KEY, PLAIN, x, y, plan=plan)
    grid = np.asarray(result.calibration.predicted, float)

    def chances(weight):
        return LogisticRegression(C=1e6, tol=1e-9).fit(x, y, sample_weight=weight).predict_proba(x)[:, 1]

    radii = np.sort(abs(chances(None) - grid[:, None]))[:, 2 * len(y) // 3 - 1]

    def measures(chance, rows):
        gaps = (chance[rows] - grid[:, None]) / radii[:, None]
        curve = [np.polyfit(gap, y[rows], 1, w=np.maximum(1 - abs(gap) ** 3, 0) ** 1.5)[1] for gap in gaps]
        return np.r_[metrics.roc_auc_score(y[rows], chance[rows]), curve]

    expected = np.mean([measures(chances(w), w == 0) for w in np.asarray(plan.splits(KEY, len(y)).train)], axis=0)
    assert_allclose(result["auc"].out_of_bag, expected[0], atol=1e-5)
    assert_allclose(result.calibration.out_of_bag, expected[1:].clip(0, 1), atol=5e-4)


@pytest.mark.slow
def test_rounding_does_not_tilt_the_curve_at_tied_predictions():
    rng = np.random.default_rng(0)
    x = 1.0 * (rng.random((10_000, 2)) < [0.3, 0.08])
    y = 1 * (rng.random(10_000) < 0.008 + 0.3 * x[:, 1])
    found = validate(KEY, learners.logistic(), x, y, plan=PLAN).calibration.corrected
    with jax.enable_x64():
        assert_allclose(found, validate(KEY, learners.logistic(), x, y, plan=PLAN).calibration.corrected, atol=1e-4)


def test_net_benefit(two_classes):
    curve, t = two_classes.net_benefit, np.arange(1, 100) / 100

    def benefit(z, y):
        treated = expit(z) >= t[:, None]
        return (treated @ y - treated @ (1 - y) * t / (1 - t)) / len(y)

    assert_allclose([curve.threshold, curve.treat_all], [t, benefit(np.full(N, 99), DIED)], atol=1e-4)
    assert_allclose(curve.corrected, corrected(logits, benefit, DIED)[2], atol=1e-3)


def test_stability_and_the_model(two_classes):
    whole, each = expit(logits(np.arange(N))), expit([logits(rows) for rows in SAMPLES])
    assert_allclose(two_classes.stability.mape, abs(each - whole).mean(axis=0), atol=1e-4)
    assert_allclose(two_classes.stability.flips, np.mean((each > 0.5) != (whole > 0.5), axis=0), atol=1e-6)
    assert_allclose(expit(np.diff(PLAIN.predict(two_classes.model, X))[:, 0]), whole, atol=1e-4)


def test_it_prints_exports_and_pickles(two_classes):
    heading, columns, auc, *_ = repr(two_classes).splitlines()
    assert heading == "Validation by the bootstrap: 20 samples, 95% intervals, positive class 'yes'"
    assert columns.split() == ["measure", "apparent", "optimism", "corrected", "low", "high", "out_of_bag"]
    assert auc.split()[:2] == ["auc", f"{metrics.roc_auc_score(DIED, logits(np.arange(N))):.3f}"]
    frame = pd.DataFrame(pickle.loads(pickle.dumps(two_classes)).to_dict()).set_index("measure")
    assert list(frame.index) == list(two_classes) and frame.low["brier"] == two_classes["brier"].low
    assert pd.DataFrame(two_classes.calibration.to_dict()).shape == (25, 6)
    assert "&#x27;yes&#x27;" in two_classes._repr_html_()
    with pytest.raises(KeyError, match="no measure 'AUC', but 'auc'"):
        two_classes["AUC"]


def test_the_curves_follow_the_positive_class_of_a_measure(two_classes):
    other = validate(KEY, PLAIN, X, np.where(DIED, "yes", "no"), loss=losses.auc.using(positive="no"), plan=PLAN)
    assert_allclose(other.calibration.corrected, 1 - two_classes.calibration.corrected[::-1], atol=0.02)
    assert_allclose(other.stability.prediction, 1 - two_classes.stability.prediction, atol=1e-5)
    assert "positive class 'no'" in repr(other)


@pytest.mark.slow
def test_strata_do_not_hide_that_the_share_of_events_is_unsure():
    y, plan = 1.0 * (np.arange(400) < 40), plans.Bootstrap(20, strata=np.arange(400) < 40)
    result = validate(KEY, learners.constant(), y, y, loss=losses.calibration_intercept, plan=plan)
    assert 1 <= result["calibration_intercept"].high / (1.96 * (0.1 * 0.9 / 400) ** 0.5) < 1.4


@pytest.mark.slow
def test_regression():
    x, y = regression(N)
    result = validate(KEY, learners.ridge(0.0), x, 1000 + y, plan=PLAN)
    measures = {
        "r2": lambda p, y: metrics.r2_score(y, p),
        "rmse": lambda p, y: metrics.root_mean_squared_error(y, p),
        "absolute": lambda p, y: metrics.mean_absolute_error(y, p),
        "calibration_slope": lambda p, y: np.polyfit(p, y, 1)[0],
        "calibration_intercept": lambda p, y: np.mean(y - p),
    }
    assert list(result) == list(measures) and result.net_benefit is None and result.stability.flips is None
    for name, measure in measures.items():
        expected = corrected(lambda rows: LinearRegression().fit(x[rows], y[rows]).predict(x), measure, y)
        assert_allclose([getattr(result[name], field) for field in FIELDS], expected, atol=3e-4)
    smooth = sm.nonparametric.lowess(
        y, LinearRegression().fit(x, y).predict(x), it=0, xvals=np.asarray(result.calibration.predicted, float) - 1000
    )
    assert_allclose(result.calibration.apparent - 1000, smooth, atol=5e-3)


@pytest.mark.slow
def test_three_classes():
    x, y = classification(N, classes=3)
    result = validate(KEY, learners.logistic(classes=3), x, y, plan=PLAN)

    def chances(rows):
        return LogisticRegression(tol=1e-8).fit(x[rows], y[rows]).predict_proba(x)

    assert_allclose(result["log_loss"].corrected, corrected(chances, lambda p, y: metrics.log_loss(y, p), y)[2], 1e-3)
    expected = corrected(chances, lambda p, y: metrics.roc_auc_score(y, p, multi_class="ovr"), y)[2]
    assert_allclose(result["auc"].corrected, expected, 1e-3)
    grid = np.asarray(result.calibration.predicted[2], float)
    smooth = sm.nonparametric.lowess(y == 2, chances(np.arange(N))[:, 2], it=0, xvals=grid)
    assert_allclose(result.calibration.apparent[2], smooth.clip(0, 1), atol=3e-3)


@pytest.mark.slow
def test_survival():
    rng = np.random.default_rng(0)
    y = np.c_[rng.exponential(np.exp(-X[:, 0])), rng.random(N) < 0.7]

    def cox(x, y):
        return sm.PHReg(y[:, 0], x, y[:, 1], ties="breslow").fit().params

    def concordance(risk, y):
        earlier = (y[:, :1] < y[:, 0]) & (y[:, 1:] == 1)
        return np.mean((risk[:, None] > risk)[earlier])

    result, centred = validate(KEY, learners.cox(), X + 100, y, plan=PLAN), X - X.mean(axis=0)
    gaps = [centred @ (cox(X[rows], y[rows]) - cox(X, y)) for rows in SAMPLES]
    assert_allclose(result.stability.mape, np.abs(gaps).mean(axis=0), atol=1e-3)
    for name, measure in {"concordance": concordance, "calibration_slope": lambda p, y: cox(p[:, None], y)[0]}.items():
        expected = corrected(lambda rows: X @ cox(X[rows], y[rows]), measure, y)
        assert_allclose([getattr(result[name], field) for field in FIELDS], expected, atol=1e-3)


@pytest.mark.slow
def test_a_class_that_is_separated_costs_only_the_slope():
    with pytest.warns(RiskWarning, match="left out of it: calibration_slope in 20"):
        result = validate(KEY, learners.logistic(classes=3), *load("iris"), plan=PLAN)
    assert np.isnan(result["calibration_slope"].corrected) and 0.95 < result["auc"].low < result["auc"].high <= 1


def out_of_bag(predict, measure, y):
    others = [np.setdiff1d(np.arange(N), rows) for rows in SAMPLES]
    return np.mean([measure(predict(rows)[out], y[out]) for rows, out in zip(SAMPLES, others, strict=True)])


def auc(z, y):
    return metrics.roc_auc_score(y, z)


def slope(z, y):
    return sm.Logit(y, sm.add_constant(z)).fit(disp=0).params[1]


def test_a_model_that_barely_overfits_keeps_harrells_value(two_classes):
    assert two_classes.out_of_bag_share == 0 and "are apparent + optimism." in repr(two_classes)
    assert all(measure.corrected == measure.apparent + measure.optimism for _, measure in two_classes.items())


def test_one_share_serves_all_measures_and_curves_whichever_are_asked_for():
    y = (np.random.default_rng(2).logistic(size=N) < 0.3 * X[:, 0]).astype(int)

    def fitted(rows):
        return sm.add_constant(X) @ sm.Logit(y[rows], sm.add_constant(X[rows])).fit(disp=0).params

    apparent, unseen = corrected(fitted, auc, y)[0], out_of_bag(fitted, auc, y)
    share = ((apparent - unseen) / (apparent - 0.5) - 0.25) / 0.65
    result = validate(KEY, PLAIN, X, np.where(y, "yes", "no"), plan=PLAN)
    assert 0.2 < share < 0.8 and f"{share:.2f} * out_of_bag" in repr(result)
    for name, measure in {"auc": auc, "calibration_slope": slope}.items():
        expected = (1 - share) * corrected(fitted, measure, y)[2] + share * out_of_bag(fitted, measure, y)
        assert_allclose(result[name].corrected, expected, atol=2e-3)

    def benefit(z, y):
        return np.mean((z >= 0) * (2 * y - 1))

    expected = (1 - share) * corrected(fitted, benefit, y)[2] + share * out_of_bag(fitted, benefit, y)
    assert_allclose(result.net_benefit.corrected[49], expected, atol=1e-3)
    alone = validate(KEY, PLAIN, X, np.where(y, "yes", "no"), loss=losses.calibration_slope, plan=PLAN)
    assert list(alone) == ["calibration_slope"]
    assert_allclose(*(r["calibration_slope"].to_dict()["value"] for r in (alone, result)), atol=1e-5)


def test_a_learner_that_memorises_noise_has_no_skill_and_a_slope_of_0():
    y = np.arange(N) % 2
    result = validate(KEY, learners.knn(1, classes=2), X, y, plan=PLAN)
    expected = out_of_bag(lambda rows: KNeighborsClassifier(1).fit(X[rows], y[rows]).predict(X), auc, y)
    found = result["auc"]
    assert_allclose(found.corrected, expected, atol=1e-5)
    assert found.low < 0.5 < found.high < 0.8 < found.apparent + found.optimism
    found = result["calibration_slope"]  # The training rows are separated.
    assert np.isnan(found.apparent) and -0.1 < found.low < 0 < found.high < 0.1
    assert_allclose(result.calibration.corrected, 0.5, atol=0.1)
    assert_allclose(result.net_benefit.corrected[49], 0, atol=0.1)
    assert "The corrected values are out_of_bag" in repr(result)


def test_memorised_log_odds_are_not_judged_as_if_they_were_values():
    def nearest(model, x):
        rows, y, weight = model
        return 20.0 * y[jnp.argmin(jnp.where(weight > 0, abs(x[:, :1] - rows), jnp.inf), axis=1)] - 10

    own = jaxrisk.Learner(lambda key, x, y, weight: (x[:, 0], y, weight), nearest)
    assert abs(validate(KEY, own, X, np.arange(N) % 2, loss=losses.auc, plan=PLAN)["auc"].corrected - 0.5) < 0.1


@pytest.mark.parametrize("first", [120, 75])
def test_the_band_of_tied_predictions_is_that_of_their_share_of_events(first):
    group = np.arange(N) >= first
    y = np.arange(N) % np.where(group, 2, 5) == 0
    curve = validate(KEY, PLAIN, 0 * X + group[:, None], np.where(y, "yes", "no"), plan=PLAN).calibration
    assert np.isfinite(curve.low).all()
    for point, side in ((0, False), (-1, True)):
        gaps = [y[group == side].mean() - y[rows][group[rows] == side].mean() for rows in SAMPLES]
        error = np.hypot(np.std(gaps, ddof=1), 2 / 3 * np.mean(gaps))
        assert_allclose(curve.apparent[point], y[group == side].mean(), atol=1e-4)
        assert_allclose(curve.high[point] - curve.low[point], 2 * stats.t.ppf(0.975, N - 1) * error, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"plan": plans.KFold(5)}, "validate needs plans.Bootstrap"),
        ({"level": 95}, "level must lie"),
        ({"loss": [losses.auc, losses.auc]}, "same name"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        validate(KEY, PLAIN, X, DIED, **options)


def test_two_stages_are_a_bootstrap_of_the_corrected_value():
    """For the mean of y, the optimism is twice the variance over n, in each outer sample too."""
    y = np.random.default_rng(0).normal(size=20)
    result = jaxrisk.risk_interval(KEY, learners.constant(), y, y, loss=losses.squared, method="two_stage", repeats=600)
    outer = np.random.default_rng(1).choice(y, (50_000, 20)).var(axis=1) * (1 + 2 / 20)
    assert result.used == 601**2
    assert_allclose(result.estimate, y.var() * (1 + 2 / 20), atol=3 * result.monte_carlo_error)
    assert_allclose([result.low, result.high], np.quantile(outer, [0.025, 0.975]), rtol=0.08)
    assert_allclose(result.interval(0.5), np.quantile(outer, [0.25, 0.75]), rtol=0.04)


def test_two_stages_draw_whole_groups():
    y, options = np.random.default_rng(0).normal(size=20), {"method": "two_stage", "repeats": 30}
    rows = jaxrisk.risk_interval(KEY, learners.constant(), y, y, loss=losses.squared, **options)
    y, groups = np.repeat(y, 3), np.repeat(np.arange(20), 3)
    copied = jaxrisk.risk_interval(KEY, learners.constant(), y, y, loss=losses.squared, groups=groups, **options)
    assert_allclose([copied.low, copied.high], [rows.low, rows.high], rtol=1e-4)


def test_a_curves_simultaneous_band_lies_between_its_points_intervals_and_bonferronis():
    result = jaxrisk.validate(KEY, learners.logistic(), *classification(300), plan=plans.Bootstrap(200))
    curve = result.calibration
    assert_allclose(curve.interval(), (curve.low, curve.high), atol=1e-6)
    assert_allclose(result.net_benefit.interval().high, result.net_benefit.high, atol=1e-6)
    band, widest = curve.interval(simultaneous=True), curve.interval(1 - 0.05 / 25)
    assert widest.low[12] < band.low[12] < curve.low[12] and curve.high[12] < band.high[12] < widest.high[12]
    assert band.low.min() >= 0 and band.high.max() <= 1
