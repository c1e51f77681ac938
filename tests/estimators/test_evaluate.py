import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import r2_score

import jaxrisk
from jaxrisk import RiskWarning, evaluate, learners, losses
from tests.helpers import KEY, compilations, finite_difference, near, regression, skewed_limits

X, Y = regression()
GROUPS = np.random.default_rng(0).integers(0, 9, 40)
WEIGHT = np.random.default_rng(1).uniform(0.5, 2, 40)
COEF = np.array([0.3, -0.2, 0.5], np.float32)
LINEAR = jaxrisk.Learner(lambda key, x, y, w: COEF, lambda model, x: x @ model)
LOSSES = (Y - X @ COEF) ** 2
MAJORITY = learners.constant(classes=2)


@pytest.fixture(scope="module")
def says_yes():
    return MAJORITY.fit(KEY, [0, 0, 0], ["no", "yes", "yes"])


def with_errors(model, wrong, **options):
    y = ["no"] * wrong + ["yes"] * (40 - wrong)
    return evaluate(MAJORITY, model, X, y, loss=losses.zero_one, **options)


def test_the_interval_of_a_mean_loss():
    result, t = evaluate(LINEAR, COEF, X, Y, loss=losses.squared), stats.t.ppf(0.95, 39)
    assert_allclose([result.risk, result.standard_error], [LOSSES.mean(), stats.sem(LOSSES)], rtol=1e-5)
    expected = skewed_limits(LOSSES.mean(), t * stats.sem(LOSSES), stats.skew(LOSSES) / 40**0.5, t)
    assert_allclose(result.interval(0.9), expected, rtol=1e-4)
    assert_allclose(jax.jit(lambda result: result.interval(0.9))(result), expected, rtol=1e-3)
    assert "standard_error" in repr(result)


def test_without_ends_or_skew_it_is_students():
    y = np.linspace(-1, 3, 40)
    result = evaluate(LINEAR, COEF, X, y, loss=lambda prediction, y: y)
    assert_allclose(result.interval(), stats.ttest_1samp(y, 0).confidence_interval(), rtol=1e-5)


def test_groups_and_weights_give_the_cluster_robust_error():
    result = evaluate(LINEAR, COEF, X, Y, loss=losses.squared, groups=GROUPS, weight=WEIGHT)
    fit = sm.WLS(LOSSES, np.ones(40), WEIGHT).fit(cov_type="cluster", cov_kwds={"groups": GROUPS}, use_t=True)
    t, skewness = stats.t.ppf(0.975, 8), stats.skew(np.bincount(GROUPS, WEIGHT * fit.resid)) / 3
    assert_allclose(result.interval(), skewed_limits(fit.params[0], t * fit.bse[0], skewness, t), rtol=1e-4)
    assert result.units == 9


def intervals(predictions, ys, loss):
    """For each sample, of the model whose prediction is `x`."""
    identity = jaxrisk.Learner(lambda *_: (), lambda model, x: x)
    each = jax.jit(lambda data: jax.lax.map(lambda pair: evaluate(identity, (), *pair, loss=loss).interval(), data))
    return map(np.asarray, each((predictions, ys)))


def test_auc_holds_its_level_and_its_range_with_six_positives():
    y = np.tile(np.arange(200) < 6, (400, 1))
    low, high = intervals(np.random.default_rng(0).normal(size=y.shape) + 1.5 * y, y, losses.auc)
    truth = stats.norm.cdf(1.5 / 2**0.5)
    assert np.mean((low < truth) & (truth < high)) > 0.93 and np.mean(high - low) < 0.5
    assert low.min() >= 0 and high.max() <= 1


def test_a_perfect_score_still_has_an_interval():
    result = evaluate(LINEAR, COEF, X, np.quantile(X @ COEF, 0.85) < X @ COEF, loss=losses.auc)
    assert result.risk == 1 and result.interval().high == 1 and 0.5 < result.interval().low < 0.8


def test_heavy_tails_get_a_wider_interval_and_a_warning():
    noise = np.random.default_rng(0).lognormal(size=(1000, 100)) - np.exp(0.5)
    (low, high), truth = intervals(0 * noise, noise, losses.squared), np.e * (np.e - 1)
    assert np.mean((low < truth) & (truth < high)) > 0.85 and low.min() >= 0  # Student's covers 66%.
    with pytest.warns(RiskWarning, match="heavy tails: one row or group holds 72%"):
        result = evaluate(LINEAR, 0 * COEF, X, np.r_[10.0, np.ones(39)], loss=losses.squared)
    low, high = result.interval()
    assert high - result.risk > 2 * (result.risk - low)


def test_the_log_loss_of_rare_events_is_no_heavy_tail():
    y, prior = np.arange(200) < 5, learners.constant(2)
    result = evaluate(prior, prior.fit(KEY, y, y), y, y, loss=losses.log_loss)
    assert result.risk == near(stats.bernoulli(0.025).entropy(), 1e-5) and "heavy" not in str(result)


@pytest.mark.parametrize("wrong", [0, 1, 13, 40])
def test_zero_one_is_exact_binomial_in_the_models_coding(says_yes, wrong):
    result = with_errors(says_yes, wrong)
    assert_allclose(result.risk, wrong / 40, rtol=1e-6)
    assert_allclose(result.interval(), stats.binomtest(wrong, 40).proportion_ci(), rtol=1e-5)


def test_exact_interval_under_jit_and_vmap():
    y = (np.arange(40) >= np.array([[0], [7]])).astype(int)
    run = jax.vmap(lambda y: evaluate(MAJORITY, jnp.array([0.0, 1.0]), X, y, loss=losses.zero_one).interval())
    expected = [stats.binomtest(wrong, 40).proportion_ci() for wrong in (0, 7)]
    assert_allclose(np.transpose(jax.jit(run)(y)), expected, rtol=1e-5)


def test_grouped_errors_count_groups_not_rows(says_yes):
    groups = np.arange(40) // 4
    assert_allclose(
        with_errors(says_yes, 0, groups=groups).interval(), stats.binomtest(0, 10).proportion_ci(), rtol=1e-5
    )
    result = with_errors(says_yes, 16, groups=groups)
    assert_allclose(result.standard_error, stats.sem(np.arange(10) < 4), rtol=1e-4)
    assert_allclose(result.interval(), stats.binomtest(4, 10).proportion_ci(), atol=0.08)


def test_rows_of_weight_zero_are_absent(says_yes):
    result = with_errors(says_yes, 13, weight=np.arange(40) >= 10)
    assert_allclose(result.interval(), stats.binomtest(3, 30).proportion_ci(), rtol=1e-5)


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_a_score_gets_the_jackknife(groups):
    result = evaluate(LINEAR, COEF, X, Y, loss={"r2": losses.r2}, groups=groups)["r2"]
    ids = np.arange(40) if groups is None else groups
    deleted = [r2_score(Y[ids != g], X[ids != g] @ COEF) for g in np.unique(ids)]
    assert_allclose(result.risk, r2_score(Y, X @ COEF), rtol=1e-4)
    assert_allclose(result.standard_error, np.std(deleted) * np.sqrt(len(deleted) - 1), rtol=1e-4)


def test_the_jackknife_of_many_rows_ignores_their_order():
    y = np.tile([0.0, 1.0], 1000)
    mean = losses.Score(lambda p, y, w: w @ y / w.sum(), higher_is_better=False)
    result = evaluate(LINEAR, COEF, np.zeros((2000, 3)), y, loss=mean)
    assert_allclose(result.standard_error, stats.sem(y), rtol=0.15)


def test_gradient_and_no_second_compilation():
    def upper(scale):
        return evaluate(LINEAR, scale * COEF, X, Y, loss=losses.squared).standard_error

    assert_allclose(jax.grad(upper)(1.0), finite_difference(upper, 1.0), rtol=1e-2)
    evaluate(LINEAR, COEF, X, Y, loss=losses.squared)
    with compilations() as seen:
        evaluate(LINEAR, COEF + 1, X + 1, Y, loss=losses.squared)
    assert not seen


def test_no_width_is_noted():
    assert "no width" in repr(evaluate(LINEAR, 0 * COEF, X, 0 * Y, loss=losses.squared))


def test_a_nan_prediction_is_warned_of():
    with pytest.warns(RiskWarning, match="not finite"):
        assert np.isnan(evaluate(LINEAR, COEF * np.nan, X, Y, loss=losses.squared).risk)


def test_bad_input(says_yes):
    with pytest.raises(ValueError, match="'maybe', which is not among the labels"):
        evaluate(MAJORITY, says_yes, [0, 0], ["yes", "maybe"], loss=losses.zero_one)
    with pytest.raises(ValueError, match="carries no labels"):
        evaluate(LINEAR, COEF, X, ["a"] * 40, loss=losses.zero_one)
    with pytest.raises(ValueError, match="groups has 2 entries"):
        evaluate(LINEAR, COEF, X, Y, loss=losses.squared, groups=[0, 1])
    with pytest.raises(ValueError, match="level must lie"):
        with_errors(says_yes, 1).interval(95)
