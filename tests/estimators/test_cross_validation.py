import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import linear_model, metrics, model_selection

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, classification, compilations, load, near, regression

ECHO = jaxrisk.Learner(lambda key, x, y, weight: (), lambda model, x: x)


def test_rows_are_pooled_not_folds():
    folds = np.split(np.arange(100), [50, 99])
    plan = plans.Explicit.from_indices([np.setdiff1d(np.arange(100), fold) for fold in folds])
    result = jaxrisk.cross_validate(KEY, ECHO, np.arange(100) == 99, np.zeros(100), loss=losses.squared, plan=plan)
    np.testing.assert_allclose([result.risk, result.std], [0.01, np.std([0, 0, 1], ddof=1)], rtol=1e-6)


@pytest.mark.parametrize("argument", ["weight", "test_weight"])
def test_row_weights(argument):
    options = {"loss": losses.squared, "plan": plans.LeaveOneOut(), argument: [9, 1]}
    assert jaxrisk.cross_validate(KEY, ECHO, [0, 1], [0, 0], **options).risk == near(0.1)


def test_every_field_against_scikit_learn_and_one_compilation():
    def run(key, alpha, x, y):
        measures = {"squared": losses.squared, "r2": losses.r2}
        return jaxrisk.cross_validate(key, learners.ridge(alpha), x, y, loss=measures, keep=("predictions",))

    run(jax.random.key(1), 1, *regression(103, seed=1))
    x, y = regression(103)
    with compilations() as seen:
        results = run(KEY, np.float32(5), x, y)
    assert not seen and list(results) == ["squared", "r2"]
    folds = [(np.flatnonzero(a), np.flatnonzero(b)) for a, b in zip(*plans.KFold(10).splits(KEY, 103), strict=True)]
    theirs = model_selection.cross_validate(
        linear_model.Ridge(5), x, y, cv=folds, scoring=["neg_mean_squared_error", "r2"], return_train_score=True
    )
    held_out, result = model_selection.cross_val_predict(linear_model.Ridge(5), x, y, cv=folds), results["squared"]
    np.testing.assert_allclose(result.predictions, held_out, atol=1e-5)
    np.testing.assert_allclose(result.per_row, (held_out - y) ** 2, atol=1e-4)
    np.testing.assert_allclose(result.risk, metrics.mean_squared_error(y, held_out), rtol=1e-5)
    np.testing.assert_allclose(result.replicates.train, -theirs["train_neg_mean_squared_error"], rtol=1e-5)
    np.testing.assert_allclose(result.train_risk, -theirs["train_neg_mean_squared_error"].mean(), rtol=1e-3)
    np.testing.assert_allclose(results["r2"].risk, theirs["test_r2"].mean(), rtol=1e-5)
    np.testing.assert_allclose(results["r2"].std, theirs["test_r2"].std(ddof=1), rtol=1e-4)


@pytest.mark.parametrize(("loss", "power"), [(losses.squared, 2), (losses.absolute, 1)])
@pytest.mark.parametrize("wild", [0, 1e4])
def test_leave_one_out_of_ridge_equals_refitting(loss, power, wild):
    (x, y), weight = regression(30), np.random.default_rng(0).random(30)
    x[4, 0] += wild
    result = jaxrisk.cross_validate(KEY, learners.ridge(2), x, y, loss=loss, plan=plans.LeaveOneOut(), weight=weight)
    others = weight * (1 - np.eye(30))
    table = np.array([np.abs(linear_model.Ridge(2).fit(x, y, w).predict(x) - y) ** power for w in others])
    np.testing.assert_allclose(result.per_row, np.diag(table), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(result.replicates.train, (table * others).sum(axis=1) / others.sum(axis=1), rtol=1e-4)


def test_leave_one_out_of_100_000_rows():
    x, y = regression(100_000)
    result = jaxrisk.cross_validate(KEY, learners.ridge(), x, y, loss=losses.squared, plan=plans.LeaveOneOut())
    np.testing.assert_allclose(result.risk, -linear_model.RidgeCV([1.0]).fit(x, y).best_score_, rtol=1e-5)


def test_leave_one_out_misleads_about_votes():
    y, options = np.arange(20) % 2, {"loss": losses.zero_one, "plan": plans.LeaveOneOut()}
    minority = jaxrisk.Learner(lambda key, x, y, w: (w @ y < w.sum() / 2) * 1, lambda m, x: jnp.full(len(x), m))
    assert jaxrisk.cross_validate(KEY, learners.constant(2), y, y, **options).risk == 1
    assert jaxrisk.cross_validate(KEY, minority, y, y, **options).risk == 0
    unmoved = jaxrisk.cross_validate(KEY, learners.constant(2), y, np.arange(20) // 15, **options)
    assert "merely repeats the training error" in str(unmoved)


def test_a_failed_replicate_is_counted_and_never_hidden():
    def fit(key, x, y, weight):
        return jnp.where(weight[0] > 0, weight @ y / weight.sum(), jnp.nan)

    learner, y = jaxrisk.Learner(fit, lambda m, x: jnp.full(len(x), m)), np.arange(5.0)
    options = {"loss": losses.absolute, "plan": plans.LeaveOneOut()}
    with pytest.warns(jaxrisk.RiskWarning, match="1 of 5 replicates") as caught:
        kept = jaxrisk.cross_validate(KEY, learner, y, y, **options)
        dropped = jaxrisk.cross_validate(KEY, learner, y, y, on_failure="drop", **options)
    assert caught[0].filename == __file__
    assert np.isnan(kept.risk) and kept.failed == dropped.failed == 1
    np.testing.assert_allclose(kept.replicates.test, [np.nan, 1.25, 0, 1.25, 2.5])
    assert dropped.risk == 1.25


def test_an_undefined_score_is_skipped_or_refused():
    score, y = np.array([0.1, 0.4, 0.3, 0.2, 0.5, 0.6]), np.array([0, 1, 0, 1, 1, 1])
    options = {"loss": losses.auc, "plan": plans.KFold(3, shuffle=False)}
    with pytest.warns(jaxrisk.RiskWarning, match="1 of 3 replicates were skipped"):
        result = jaxrisk.cross_validate(KEY, ECHO, score, y, **options)
    assert (result.risk, result.undefined, result.failed) == (0.5, 1, 0)
    with pytest.raises(ValueError, match="undefined on every test set"):
        jaxrisk.cross_validate(KEY, ECHO, score, np.sort(y), **options)
    for loss in (losses.auc, losses.r2):
        with pytest.raises(ValueError, match=r"leave-one-out.*KFold"):
            jaxrisk.cross_validate(KEY, ECHO, score, y, loss=loss, plan=plans.LeaveOneOut())


def test_tolerance_stops_on_a_schedule_and_never_at_zero_spread():
    def run(x, tolerance, batch):
        options = {"plan": plans.MonteCarlo(20_000, test=1), "run": jaxrisk.Run(batch), "tolerance": tolerance}
        return jaxrisk.cross_validate(KEY, ECHO, x, np.zeros(1000), loss=losses.absolute, **options)

    x = np.random.default_rng(0).random(1000)
    eager, traced = run(x, 0.01, 64), jax.jit(run, static_argnums=2)(x, 0.01, 77)
    used = int(eager.used)
    assert 500 < used == traced.used < 1500 and eager.risk == near(traced.risk, rel=1e-5)
    assert np.isnan(eager.replicates.test[used:]).all() and np.isnan(traced.replicates.test[used:]).all()
    assert eager.monte_carlo_error == near(np.std(eager.replicates.test[:used], ddof=1) / used**0.5, rel=1e-4)
    rare = run(np.eye(1000)[0], 0.01, 64)
    assert rare.risk > 0 and rare.monte_carlo_error > 0
    with pytest.warns(jaxrisk.RiskWarning, match="did not reach"):
        assert run(np.zeros(1000), 0.01, 64).used == 20_000


def test_a_fit_that_ignores_its_weights_is_refused():
    leaky = jaxrisk.Learner(lambda key, x, y, weight: y.mean(), lambda m, x: jnp.full(len(x), m))
    with pytest.raises(ValueError, match="ignores weight"):
        jaxrisk.cross_validate(KEY, leaky, *regression(), loss=losses.squared)


@pytest.fixture
def impatient_solver(monkeypatch):
    """Compiled programs hold the old limit, or would keep the new one."""
    monkeypatch.setattr("jaxrisk.learners.linear._plain._ROUNDS", 1)
    monkeypatch.setattr("jaxrisk.learners.linear._mapped._STEPS", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.slow
def test_an_unconverged_fit_is_reported(impatient_solver):
    with pytest.warns(jaxrisk.RiskWarning, match="3 of 3 replicates did not converge"):
        result = jaxrisk.cross_validate(
            KEY, learners.logistic(), *classification(33), loss=losses.brier, plan=plans.KFold(3)
        )
    assert not result.replicates.info["converged"].any() and "did not converge" in str(result)


@pytest.mark.slow
def test_float64_agrees_with_scikit_learn_to_many_digits():
    x, y = load("breast_cancer")
    with jax.enable_x64():
        plan = plans.KFold(5, shuffle=False)
        result = jaxrisk.cross_validate(KEY, learners.logistic(), x, y, loss=losses.log_loss, plan=plan)
    theirs = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-13)
    expected = -model_selection.cross_val_score(theirs, x, y, cv=model_selection.KFold(5), scoring="neg_log_loss")
    np.testing.assert_allclose(np.asarray(result.replicates.test), expected, rtol=1e-7)


def test_a_plan_that_tests_nothing_says_so():
    plan = plans.Explicit.from_indices([[0, 1]])
    with pytest.warns(jaxrisk.RiskWarning, match="No replicate has a test row"):
        assert np.isnan(jaxrisk.cross_validate(KEY, ECHO, [0, 1], [0, 0], loss=losses.squared, plan=plan).risk)
