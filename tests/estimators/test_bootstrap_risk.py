import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import linear_model, metrics

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.estimators._bootstrap_risk import e632_plus
from jaxrisk.estimators._no_information import no_information
from jaxrisk.resampling._intervals import t_quantile
from tests.helpers import KEY, classification, compilations, load, near, regression, sklearn_fits

ECHO = jaxrisk.Learner(lambda key, x, y, weight: (), lambda model, x: x)


def test_least_squares_matches_r_ipred():
    plan = plans.Explicit.from_indices(np.random.RandomState(3).randint(0, 442, (100, 442)))
    result = jaxrisk.bootstrap_risk(KEY, learners.ridge(0), *load("diabetes"), loss=losses.squared, plan=plan)
    np.testing.assert_allclose([result.apparent, result.out_of_bag], [2859.6963475868, 3079.1391710528], rtol=1e-5)


@pytest.mark.slow
def test_optimism_matches_r_rms_and_the_monte_carlo_error_is_the_spread_over_keys():
    x, y = load("diabetes")

    def run(key, alpha=0):
        return jaxrisk.bootstrap_risk(key, learners.ridge(alpha), x, y, loss=losses.squared, plan=plans.Bootstrap(2000))

    keys = [jax.random.key(seed) for seed in range(40)]
    run(KEY, 1.0)
    with compilations() as seen:
        results = list(map(run, keys))
    assert not seen
    assert np.mean([r.optimism for r in results]) == near(136.7, abs=6)
    assert np.mean([r.corrected for r in results]) == near(2996.4, abs=6)
    spread = np.std([r.out_of_bag for r in results], ddof=1)
    assert np.mean([r.monte_carlo_error for r in results]) == near(spread, rel=0.3)


def test_every_field_against_the_formulas_with_weights():
    (x, y), plan, rng = regression(30, 8), plans.Bootstrap(20), np.random.default_rng(0)
    weight, test_weight = rng.random(30) + 0.1, rng.random(30)
    result = jaxrisk.bootstrap_risk(
        KEY, learners.ridge(), x, y, loss=losses.absolute, plan=plan, weight=weight, test_weight=test_weight
    )
    train, test = map(np.asarray, plan.splits(KEY, 30))
    table = np.array([np.abs(linear_model.Ridge().fit(x, y, counts * weight).predict(x) - y) for counts in train])
    fitted = linear_model.Ridge().fit(x, y, weight).predict(x)

    def out_of_bag(kept):
        return np.average((table * test)[kept].sum(axis=0) / test[kept].sum(axis=0), weights=test_weight)

    full, in_bag, left_out = (np.average(table, 1, part * test_weight) for part in (np.ones_like(train), train, test))
    e, e1 = np.average(np.abs(fitted - y), weights=test_weight), out_of_bag(slice(None))
    chance = np.average(np.abs(fitted[:, None] - y), weights=np.outer(test_weight, test_weight))
    relative = (e1 - e) / (chance - e)
    share = 0.632 / (1 - 0.368 * relative)
    by_memory = np.clip(((e1 - e) / e1 - 0.25) / 0.45, 0, 1)
    leaning = max(by_memory, (relative - 0.25) / 0.65)
    assert 0 < leaning < 1 and by_memory < 0.6
    expected = {
        "apparent": e,
        "optimism": np.mean(full - in_bag),
        "corrected": (1 - leaning) * (e + np.mean(full - in_bag)) + leaning * e1,
        "out_of_bag_share": leaning,
        "out_of_bag": e1,
        "out_of_bag_optimism": np.mean(left_out - in_bag),
        "no_information": chance,
        "relative_overfitting": relative,
        "e632": 0.368 * e + 0.632 * e1,
        "risk": (1 - share) * e + share * e1,
        "monte_carlo_error": np.std([out_of_bag(np.arange(20) != b) for b in range(20)]) * np.sqrt(19),
    }
    assert {name: float(getattr(result, name)) for name in expected} == pytest.approx(expected, rel=1e-4)
    interval = stats.ttest_1samp(full - in_bag, 0).confidence_interval(0.9)
    np.testing.assert_allclose(result.optimism_interval(0.9), interval, rtol=1e-4)
    frame = pd.DataFrame(result.to_dict()).set_index("quantity")
    assert frame.value["out_of_bag"] == near(e1, rel=1e-4)
    assert f"{result.e632:.5g}" in str(result) and f"<td>{result.e632:.5g}</td>" in result._repr_html_()


@pytest.mark.slow
def test_scores_and_class_losses_from_one_pass():
    (x, y), plan = classification(50, 8), plans.Bootstrap(12)
    slope = losses.Score(lambda p, y, w: w @ (p[:, 1] * y) / w.sum(), higher_is_better=None)
    measures = {"auc": losses.auc, "log": losses.log_loss, "balanced": losses.balanced_accuracy, "slope": slope}
    results = jaxrisk.bootstrap_risk(KEY, learners.logistic(), x, y, loss=measures, plan=plan)
    theirs, splits = linear_model.LogisticRegression(tol=1e-9), plan.splits(KEY, 50)
    table = [
        [metrics.roc_auc_score(y, fit.decision_function(x), sample_weight=w) for w in (None, train, test)]
        for fit, train, test in zip(sklearn_fits(theirs, x, y, splits), *map(np.asarray, splits), strict=True)
    ]
    (full, in_bag, e1), auc = np.mean(table, axis=0), results["auc"]
    e = metrics.roc_auc_score(y, theirs.fit(x, y).decision_function(x))
    share = 0.632 / (1 - 0.368 * (e - e1) / (e - 0.5))
    np.testing.assert_allclose([auc.optimism, auc.e632_plus], [full - in_bag, (1 - share) * e + share * e1], rtol=1e-4)
    assert results["log"].no_information == near(-theirs.predict_log_proba(x)[:, y].mean(), rel=1e-4)
    assert results["balanced"].no_information == near(0.5, abs=0.01)
    assert np.isnan(results["slope"].e632_plus) and results["slope"].risk == results["slope"].corrected


def test_632_plus_in_every_regime():
    apparent, out_of_bag = np.array([0.1, 0, 0.3, 0.4]), np.array([0.3, 0.6, 0.2, 0.7])
    np.testing.assert_allclose(
        jax.jit(e632_plus)(apparent, out_of_bag, 0.5)[0], [0.2549, 0.5632, 0.2368, 0.6264], atol=1e-4
    )


def test_the_monte_carlo_error_of_many_rows_is_the_jackknife():
    y, plan = np.random.default_rng(0).lognormal(size=9000), plans.Bootstrap(20)
    train, test = map(np.asarray, plan.splits(KEY, len(y)))
    errors = test * np.abs((train @ y / len(y))[:, None] - y)

    def out_of_bag(which):
        times = test[which].sum(axis=0)
        return np.mean(errors[which].sum(axis=0)[times > 0] / times[times > 0])

    result = jaxrisk.bootstrap_risk(KEY, learners.constant(), y, y, loss=losses.absolute, plan=plan)
    jackknife = np.std([out_of_bag(np.arange(20) != b) for b in range(20)]) * np.sqrt(19)
    assert result.monte_carlo_error == near(jackknife, rel=1e-3)


def test_rows_never_left_out_are_counted_not_scored():
    y = np.arange(100) % 3 + 5
    result = jaxrisk.bootstrap_risk(KEY, ECHO, y, y, loss=losses.zero_one, plan=plans.Bootstrap(2))
    assert result.out_of_bag == 0 and 28 < result.never_tested < 52 and "never out of bag" in str(result)
    assert np.isnan(result.per_row).sum() == result.never_tested
    assert result.no_information == near(np.mean(y[:, None] != y))


def test_few_groups_leave_some_replicates_without_test_rows():
    plan = plans.Bootstrap(25, groups=np.arange(40) // 10)
    result = jaxrisk.bootstrap_risk(KEY, learners.constant(), *regression(), loss=losses.squared, plan=plan)
    assert np.isnan(result.replicates.test).any() and result.failed == result.undefined == 0
    assert np.isfinite([result.risk, result.out_of_bag_optimism, result.monte_carlo_error]).all()
    assert result.e632 == near(0.75**4 * result.apparent + (1 - 0.75**4) * result.out_of_bag)


def test_strata_of_two_rows_do_not_halve_the_correction():
    """Least squares with p coefficients on n rows: the risk exceeds the apparent one by about 2 p / n of the noise."""
    rng, plan = np.random.default_rng(0), plans.Bootstrap(200, strata=np.arange(600) // 2)
    x = rng.normal(size=(600, 19))
    result = jaxrisk.bootstrap_risk(
        KEY, learners.ridge(0), x, x.sum(axis=1) + rng.normal(size=600), loss=losses.squared, plan=plan
    )
    expected = 2 * 20 / 580 * result.apparent
    assert result.optimism == near(expected / 2, rel=0.15)
    np.testing.assert_allclose(np.array([result.corrected, result.risk]) - result.apparent, expected, rtol=0.15)


def kernel_density(width):
    """It predicts each row's log density."""

    def predict(model, x):
        rows, weight = model
        return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(x[:, None], rows, width), axis=1, b=weight / weight.sum())

    return jaxrisk.Learner(lambda key, x, y, weight: (x, weight), predict)


def test_a_loss_that_ignores_y_has_no_no_information_rate_but_a_risk_with_a_gradient():
    x, new = np.random.default_rng(0).normal(size=(2, 300)).astype(np.float32)

    def estimate(width):
        return jaxrisk.bootstrap_risk(KEY, kernel_density(width), x, x, loss=lambda p, y: -p, plan=plans.Bootstrap(40))

    both = jax.jit(jax.value_and_grad(lambda width: ((r := estimate(width)).risk, r), has_aux=True))
    (risk, result), slope = both(0.4)
    assert np.isnan([result.no_information, result.relative_overfitting, result.e632_plus]).all()
    assert risk == near(result.apparent + result.optimism) and np.isfinite(slope)
    assert risk == near(-stats.gaussian_kde(x, 0.4 / x.std()).logpdf(new).mean(), abs=0.1)
    (risk, result), slope = both(0.005)  # Now each row makes its own peak.
    assert risk == near(result.out_of_bag, rel=0.05) and result.apparent + result.optimism < risk / 2
    assert slope == near((both(0.00505)[0][0] - both(0.00495)[0][0]) / 1e-4, rel=0.01)


def test_the_nearest_neighbour_is_not_flattered_where_632_plus_does():
    """With labels of which a share q is flipped, its error is 2 q (1 - q)."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = (x > 0) ^ (rng.permutation(1000) < 150)
    result = jaxrisk.bootstrap_risk(KEY, learners.knn(1, 2), x, y, loss=losses.zero_one, plan=plans.Bootstrap(20))
    assert result.risk == result.corrected == near(2 * 0.15 * 0.85, abs=0.02)
    assert result.e632_plus < 0.22 and "it is corrected. Here corrected is out_of_bag" in str(result)


def test_a_majority_vote_does_not_overfit_and_tolerance_stops_it():
    y = np.arange(41) < 19
    result = jaxrisk.bootstrap_risk(
        KEY, learners.constant(2), y, y, loss=losses.zero_one, plan=plans.Bootstrap(50_000), tolerance=0.001
    )
    assert result.out_of_bag > result.apparent == near(19 / 41)
    assert result.relative_overfitting == 0 and result.e632_plus == near(result.e632)
    assert 200 < result.used < 50_000 and 0.0005 < result.monte_carlo_error < 0.001


def test_memorising_is_corrected_for_and_100_000_rows_are_no_trouble():
    memory = jaxrisk.Learner(lambda key, x, y, weight: jnp.where(weight > 0, y, 0), lambda model, x: model[x])
    y = np.random.default_rng(0).random(100_000)
    result = jaxrisk.bootstrap_risk(KEY, memory, np.arange(100_000), y, loss=losses.absolute, plan=plans.Bootstrap(20))
    assert result.no_information == near(1 / 3, abs=0.002) and result.corrected == result.out_of_bag


def test_no_information_of_squared_loss_is_the_mean_over_pairs():
    prediction, y, weight = np.random.default_rng(0).random((3, 25))
    ours = jax.jit(no_information)(KEY, losses.squared, prediction, y + 1, weight, None)
    assert ours == near(np.average((prediction[:, None] - y - 1) ** 2, weights=np.outer(weight, weight)), 1e-5)


def test_students_quantile_under_a_trace():
    freedom = np.array([1.0, 2, 9, 99, 100, 1e4, 1e8])
    for level in (0.5, 0.95, 0.999):
        np.testing.assert_allclose(
            jax.jit(t_quantile)(level, freedom), stats.t.ppf((1 + level) / 2, freedom), rtol=3e-4
        )
