"""Scores of a whole sample against scikit-learn and statsmodels; vectors of them; and those written for NumPy."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, regression

N = 150


def scored(classes, seed):
    """Logits with many ties, their labels, and weights of which a third are 0."""
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, N, p=np.arange(classes, 0, -1) / sum(range(classes + 1)))
    logits = np.round(rng.normal(size=(N, classes)) + np.eye(classes)[y]) + np.arange(classes) / 64
    return logits.astype(np.float32), y, rng.poisson(1, N) * rng.uniform(0.5, 2, N)


@pytest.mark.parametrize("classes", [2, 4])
def test_scores_of_classes(classes):
    names = ["precision", "recall", "specificity", "mcc", "average_precision"]
    ours = jax.jit(lambda *args: [getattr(losses, name)(*args) for name in names])
    for seed in range(10):
        logits, y, weight = scored(classes, seed)
        said, options = logits.argmax(1), {"sample_weight": weight, "average": "binary" if classes == 2 else "macro"}
        table = metrics.multilabel_confusion_matrix(y, said, sample_weight=weight)[classes == 2 :]
        p = scipy.special.softmax(logits.astype(float), 1).round(6)
        expected = [
            metrics.precision_score(y, said, **options),
            metrics.recall_score(y, said, **options),
            np.mean(table[:, 0, 0] / table[:, 0].sum(1)),
            metrics.matthews_corrcoef(y, said, sample_weight=weight),
            metrics.average_precision_score(y, p[:, 1] if classes == 2 else p, sample_weight=weight),
        ]
        assert_allclose(ours(logits, y, weight), expected, rtol=2e-5)


@pytest.mark.slow
def test_a_positive_class_and_a_threshold():
    logits, y, weight = scored(2, 0)
    p = scipy.special.softmax(logits.astype(float), 1).round(6)[:, 0]
    for ours, theirs in [(losses.precision, metrics.precision_score), (losses.mcc, metrics.matthews_corrcoef)]:
        assert_allclose(
            ours.using(0, 0.8)(logits, y, weight), theirs(y == 0, p >= 0.8, sample_weight=weight), rtol=1e-5
        )
    expected = metrics.average_precision_score(y == 0, p, sample_weight=weight)
    assert_allclose(losses.average_precision.using(positive=0)(logits, y, weight), expected, rtol=1e-5)


def test_scores_where_they_are_undefined():
    never, y = np.tile([1.0, 0.0], (4, 1)), np.array([0, 1, 0, 1])
    assert np.isnan(losses.precision(never, y)) and losses.recall(never, y) == losses.mcc(never, y) == 0
    for score in (losses.average_precision, losses.mcc, losses.calibration_slope, losses.calibration_intercept):
        assert np.isnan(score(never + np.arange(4)[:, None] * [0, 1], y, y))
    assert np.isnan(losses.calibration_slope(np.c_[0 * y, y], y)), "separated classes have no finite slope"


@pytest.mark.parametrize("stretch", [1.0, 0.01, 30.0])
def test_calibration_of_two_classes(stretch):
    ours = jax.jit(lambda *args: [losses.calibration_slope(*args), losses.calibration_intercept(*args)])
    for seed in range(8):
        logits, y, weight = scored(2, seed)
        logits = (logits + np.random.default_rng(seed).normal(size=logits.shape) + np.array([0, seed])) * stretch
        z = logits[:, 1] - logits[:, 0]
        slope, intercept = ours(logits, y, weight)
        assert_allclose(
            slope, sm.GLM(y, sm.add_constant(z), sm.families.Binomial(), var_weights=weight).fit().params[1], rtol=1e-4
        )
        assert abs(np.average(scipy.special.expit(z + float(intercept)) - y, weights=weight)) < 1e-5


@pytest.mark.slow
def test_the_slopes_derivative_is_that_of_its_regression():
    logits, y, weight = scored(2, 0)
    slope, change = jax.value_and_grad(lambda stretch: losses.calibration_slope(stretch * logits, y, weight))(1.0)
    assert_allclose(change, -slope, rtol=1e-3)


@pytest.mark.slow
def test_scores_of_values():
    rng = np.random.default_rng(0)
    mean, weight = rng.lognormal(1, 3, N), rng.poisson(1, N)
    y = rng.poisson(mean)
    assert_allclose(
        losses.rmse(mean, y, weight), metrics.root_mean_squared_error(y, mean, sample_weight=weight), rtol=1e-4
    )
    assert_allclose(
        losses.poisson_deviance(mean, y), sm.families.Poisson().resid_dev(y, mean) ** 2, rtol=1e-3, atol=1e-4
    )
    assert_allclose(
        losses.calibration_slope(mean, 3 * y, weight), np.polyfit(mean, 3 * y, 1, w=weight**0.5)[0], rtol=1e-4
    )
    assert_allclose(
        losses.calibration_intercept(mean, 3 * y, weight), np.average(3 * y - mean, weights=weight), rtol=1e-4
    )
    assert_allclose(losses.poisson_deviance(np.array([0.0, 0, -1]), np.array([0, 1, 1])), [0, np.inf, np.nan])


@pytest.mark.parametrize("times", [3, 40, 10**6])
def test_scores_of_survival(times):
    ours = jax.jit(lambda *args: [losses.concordance(*args), losses.calibration_slope(*args)])
    for seed in range(5):
        rng = np.random.default_rng(seed)
        time, event, counts = rng.integers(times, size=N), rng.random(N) < 0.6, rng.poisson(1, N)
        risk = np.round(rng.normal(size=N) - 2 * time / times, 1)
        earlier = (time[:, None] < time) | ((time[:, None] == time) & ~event)
        pairs, rows = earlier * (event * counts)[:, None] * counts, np.repeat(np.arange(N), counts)
        expected = np.average((1 + np.sign(risk[:, None] - risk)) / 2, weights=pairs)
        slope = sm.PHReg(time[rows], risk[rows], event[rows]).fit().params[0]
        assert_allclose(ours(risk, np.c_[time, event], counts), [expected, slope], rtol=1e-4)


def test_log_loss_of_tokens_and_of_probabilities():
    rng = np.random.default_rng(0)
    logits, tokens, shares = rng.normal(size=(6, 4, 3)), rng.integers(3, size=(6, 4)), rng.dirichlet([1, 1, 1], (6, 4))
    surprise = -scipy.special.log_softmax(logits, -1)
    assert_allclose(losses.log_loss(logits, tokens), (surprise * np.eye(3)[tokens]).sum(-1).mean(1), rtol=1e-5)
    assert_allclose(losses.log_loss(logits, shares), (surprise * shares).sum(-1).mean(1), rtol=1e-5)
    assert_allclose(losses.log_loss(logits[:, 0], shares[:, 0]), (surprise * shares).sum(-1)[:, 0], rtol=1e-5)
    assert np.isnan(losses.log_loss(logits[:, 0], 2 * shares[:, 0])).all()


def test_scores_of_one_prediction_share_one_sort():
    logits, y, weight = scored(2, 0)
    scores = losses.auc, losses.average_precision, losses.average_precision.using(positive=0)
    program = (
        jax.jit(lambda z: [score(z, y, w) for score in scores for w in (weight, weight == 0)]).lower(logits).compile()
    )
    assert len(re.findall(r" sort\(", program.as_text())) == 1


X, Y = regression(60)
RIDGE = learners.ridge()
PARTS = {"rmse": losses.rmse, "bias": losses.Score(lambda p, y, w: abs(w @ (y - p)) / w.sum(), False)}
BOTH = losses.Score(lambda *args: jnp.stack([part(*args) for part in PARTS.values()]), False)
METHODS = {
    "cross_validate": (
        lambda loss: jaxrisk.cross_validate(KEY, RIDGE, X, Y, loss=loss, plan=plans.MonteCarlo(9)),
        "risk std monte_carlo_error",
    ),
    "bootstrap_risk": (
        lambda loss: jaxrisk.bootstrap_risk(KEY, RIDGE, X, Y, loss=loss, plan=plans.Bootstrap(9)),
        "corrected e632_plus",
    ),
    "learning_curve": (lambda loss: jaxrisk.learning_curve(KEY, RIDGE, X, Y, loss=loss), "risk train_risk"),
    "risk_interval": (
        lambda loss: jaxrisk.risk_interval(KEY, RIDGE, X, Y, loss=loss, repeats=4),
        "estimate standard_error",
    ),
    "compare": (lambda loss: jaxrisk.compare(KEY, RIDGE, learners.constant(), X, Y, loss=loss), "difference p_value"),
    "evaluate": (lambda loss: jaxrisk.evaluate(RIDGE, RIDGE.fit(KEY, X, Y), X, Y, loss=loss), "risk standard_error"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "bootstrap_risk")) for name in METHODS]
)
def test_a_vector_gives_what_its_entries_give(name):
    method, fields = METHODS[name]
    results = method({"both": BOTH, **PARTS})
    for field in fields.split():
        expected = np.stack([getattr(results[part], field) for part in PARTS], axis=-1)
        assert_allclose(getattr(results["both"], field), expected, rtol=1e-4)
    assert "[" in repr(results["both"]) and results["both"].to_dict()


def test_a_vector_cannot_choose():
    with pytest.raises(ValueError, match=r"one number.*\(2,\)"):
        jaxrisk.select(KEY, {"a": RIDGE}, X, Y, loss=BOTH)


def numpy_auc(logits, y, weight):
    return metrics.roc_auc_score(y, logits[:, 1] - logits[:, 0], sample_weight=weight)


@pytest.mark.slow
def test_a_numpy_score_runs_on_the_host():
    x, y = classification(60)
    curve = losses.Score(lambda *args: [numpy_auc(*args), 1 - numpy_auc(*args)], None, host=True)
    unweighted = losses.Score(lambda logits, y, weight: numpy_auc(logits, y, None), True, host=True)
    scores = {"host": unweighted, "vector": curve, "ours": losses.auc}
    results = jaxrisk.cross_validate(KEY, learners.lda(), x, y, loss=scores, plan=plans.Bootstrap(7, strata=y))
    assert_allclose(results["host"].replicates.test, results["ours"].replicates.test, rtol=1e-5)
    assert_allclose(results["host"].replicates.train, results["ours"].replicates.train, rtol=1e-5)
    assert_allclose(results["vector"].risk, [results["ours"].risk, 1 - results["ours"].risk], atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (losses.Score(numpy_auc, True), "host=True"),
        (lambda logits, y: np.abs(logits[:, 1] - y), "host=True"),
    ],
)
def test_numpy_code_gets_a_message_that_says_what_to_do(loss, message):
    with pytest.raises(ValueError, match=message):
        jaxrisk.cross_validate(KEY, learners.constant(2), *classification(60), loss=loss)


def test_a_numpy_statistic_runs_on_the_host():
    plan = plans.Bootstrap(200)
    result = jaxrisk.bootstrap(KEY, scipy.stats.skew, Y, plan=plan, weighted=False, host=True)
    counts = np.asarray(plan.splits(KEY, len(Y)).train, int)
    assert_allclose(result.distribution, [scipy.stats.skew(np.repeat(Y, row)) for row in counts], atol=1e-5)
    low, high = pickle.loads(pickle.dumps(result)).interval(0.8)
    assert low < scipy.stats.skew(Y) < high
    result = jaxrisk.bootstrap(KEY, lambda data, weight: {"mean": np.average(data, 0, weight)}, X, plan=plan, host=True)
    assert_allclose(result.distribution["mean"], counts @ X / len(X), atol=1e-5)
    with pytest.raises(ValueError, match="host=True"):
        jaxrisk.bootstrap(KEY, scipy.stats.skew, Y, weighted=False)
    with pytest.raises(ValueError, match="ignores weight"):
        jaxrisk.bootstrap(KEY, lambda data, weight: np.median(data), Y, plan=plan, host=True)
