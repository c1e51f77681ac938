import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV, KFold

import jaxrisk
from jaxrisk import RiskWarning, grid, learners, losses, plans, select
from jaxrisk.selection._assess import winner
from tests.helpers import KEY, compilations, finite_difference, load, regression
from tests.selection.parts import column, columns, noise

ALPHAS = [1000.0, 100.0, 10.0, 1.0]
FIVE = plans.KFold(5, repeats=2)


def test_grid_names():
    names = list(grid(learners.logistic, C=np.logspace(-1, 0, 3), classes=[2, ("a", "b")]))
    assert names[:3] == ["C=0.1, classes=2", "C=0.1, classes=('a', 'b')", "C=0.316228, classes=2"]
    assert list(grid(learners.ridge, alpha=jnp.array([0.1, 2.0]))) == ["alpha=0.1", "alpha=2.0"]
    assert list(grid(learners.ridge, alpha=np.ones((2, 3)))) == ["alpha=#0", "alpha=#1"]
    assert len(grid(learners.ridge, alpha=[1.0, 1.0 + 1e-9])) == 2


@pytest.mark.parametrize(("values", "cause"), [(1.0, "list of values"), ([], "empty"), ([1, 2, 1], "1 twice")])
def test_grid_refuses(values, cause):
    with pytest.raises(ValueError, match=cause):
        grid(learners.ridge, alpha=values)


@pytest.mark.slow
def test_matches_grid_search_and_compiles_once():
    x, y = (a[:440] for a in load("diabetes", scaled=True))
    folds = KFold(5, shuffle=True, random_state=0)
    theirs = GridSearchCV(Ridge(), {"alpha": ALPHAS}, cv=folds, scoring="neg_mean_squared_error").fit(x, y)
    plan = plans.Explicit.from_splitter(folds, x)
    ours = select(KEY, grid(learners.ridge, alpha=ALPHAS), x, y, loss=losses.squared, plan=plan)
    np.testing.assert_allclose(list(ours.risks.values()), -theirs.cv_results_["mean_test_score"], rtol=1e-5)
    np.testing.assert_allclose(ours.replicates.test[:, 2], -theirs.cv_results_["split2_test_score"], rtol=1e-5)
    errors = theirs.cv_results_["std_test_score"] / np.sqrt(5 - 1)  # Theirs has ddof 0.
    np.testing.assert_allclose(list(ours.standard_errors.values()), errors, rtol=1e-3)
    assert ours.best == f"alpha={theirs.best_params_['alpha']}"
    np.testing.assert_allclose(ours.model.coef, theirs.best_estimator_.coef_, rtol=1e-3)
    assert f"{ours.best} wins" in repr(ours)
    assert ours.to_dict()["candidate"] == list(ours.risks)
    renamed = {f"other {a}": learners.ridge(3 * a) for a in ALPHAS}
    key = jax.random.key(1)
    with compilations() as seen:
        assert select(key, renamed, 2 * x, y, loss=losses.squared, plan=plan).model.coef.shape == (10,)
    assert not seen


def test_unlike_candidates_keep_their_order_and_their_632_plus():
    (x, y), plan, estimator = regression(), plans.Bootstrap(30), jaxrisk.bootstrap_risk
    candidates = {"z": column(0), "mean": learners.constant(), "a": column(2)}
    result = select(KEY, candidates, x, y, loss=losses.squared, plan=plan)
    # A learner that learns nothing has the same risk in and out of the bag.
    alone = {"z": np.mean((x[:, 0] - y) ** 2), "a": np.mean((x[:, 2] - y) ** 2)}
    alone["mean"] = estimator(KEY, candidates["mean"], x, y, loss=losses.squared, plan=plan).risk
    assert list(result.risks) == list(candidates)
    np.testing.assert_allclose(list(result.risks.values()), [alone[name] for name in candidates], rtol=1e-5)
    assert result.learner is candidates[min(alone, key=alone.get)]


def test_leave_one_out_matches_ridge_cv():
    x, y = regression()
    ours = select(KEY, grid(learners.ridge, alpha=ALPHAS), x, y, loss=losses.squared, plan=plans.LeaveOneOut())
    theirs = RidgeCV(ALPHAS, store_cv_results=True).fit(x, y)
    np.testing.assert_allclose(list(ours.risks.values()), theirs.cv_results_.mean(axis=0), rtol=1e-5)


def test_rules():
    risks, errors = jnp.array([jnp.nan, 0.5, 0.33, 0.3, 0.3]), jnp.array([9, 9, 0.0, 0.04, 0.04])
    assert (winner(risks, errors, "best"), winner(risks, errors, "one_se")) == (3, 2)
    x, y = regression()
    x = y[:, None] + x[:, :1] * [2.0, 1.01, 1.0]
    assert select(KEY, columns(3), x, y, loss=losses.squared, plan=FIVE).best == 2
    simple = select(KEY, columns(3), x, y, loss=losses.squared, plan=FIVE, rule="one_se")
    assert simple.best == 1
    np.testing.assert_allclose(simple.risk, simple.risks[1], rtol=1e-3)  # The correction follows the same rule.


def test_one_se_keeps_to_the_list_if_later_candidates_are_merely_worse():
    x, y = regression()
    x = y[:, None] + x[:, :1] * [1.0, 1.01, 1.02]
    assert select(KEY, columns(3), x, y, loss=losses.squared, plan=FIVE, rule="one_se").best == 0


def test_repeats_do_not_shrink_the_standard_error():
    x, y = regression()
    result = select(KEY, columns(3), x, y, loss=losses.squared, plan=FIVE)
    expected = np.std(result.replicates.test, axis=1, ddof=1) / np.sqrt(5)
    np.testing.assert_allclose(list(result.standard_errors.values()), expected, rtol=1e-4)


def test_a_failed_candidate_loses_and_is_reported():
    y = np.zeros(40)
    x = np.sqrt([0.1, 0.2, 0.3]) + y[:, None]
    candidates = {"nan": column(0, np.nan), "second": column(1), "third": column(2)}
    with pytest.warns(RiskWarning, match="1 of 3 candidates: 'nan'"):
        result = select(KEY, candidates, x, y, loss=losses.squared, plan=FIVE)
    np.testing.assert_allclose(list(result.risks.values()), [np.nan, 0.2, 0.3], rtol=1e-5)
    assert (result.best, result.failed) == ("second", 10)
    np.testing.assert_allclose(result.risk, 0.2, rtol=1e-5)
    with pytest.raises(ValueError, match="No candidate can be chosen"):
        select(KEY, {i: column(i, np.nan) for i in range(3)}, x, y, loss=losses.squared, plan=FIVE)


def _wrong(prediction, y):
    return (prediction > 0) != y


@pytest.mark.parametrize(("loss", "copies"), [(_wrong, 4), (losses.auc, 1)])
def test_on_noise_only_the_corrected_risk_is_honest(loss, copies):
    """With copies, resampling rows in place of groups would leave most of the winner's luck in."""
    groups = np.repeat(np.arange(100 // copies), copies)

    def trial(data):
        x, y = (a[groups] for a in data)
        plan = plans.KFold(5, groups=groups if copies > 1 else None)
        result = select(KEY, columns(20), x, y, loss=loss, plan=plan)
        return jnp.stack(list(result.risks.values()))[result.best_index], result.risk

    own, corrected = jax.lax.map(trial, noise(16 if loss is losses.auc else 100, 100, 20))
    assert np.mean(own) > 0.58 if loss is losses.auc else np.mean(own) < 0.42
    assert abs(np.mean(corrected) - 0.5) < 0.03


def test_correction_matches_a_plain_loop():
    x, y = regression(40, 3)
    x, rng = y[:, None] + x, np.random.default_rng(0)
    table, scores = (x - y[:, None]) ** 2, []
    for counts in rng.multinomial(40, np.full(40, 1 / 40), 20_000):
        scores.append(table[counts == 0, np.argmin(counts @ table)].mean())
    result = select(KEY, columns(3), x, y, loss=losses.squared, plan=FIVE)
    assert np.mean(scores) - table.mean(axis=0).min() > 0.09
    np.testing.assert_allclose(result.risk, np.mean(scores), atol=0.03)


def test_jit_and_grad():
    x, y = regression()

    def run(scale):
        candidates = grid(Partial(column, 0), scale=scale * jnp.array([0.0, 1.0, 9.0]))
        result = select(KEY, candidates, x + y[:, None], y, loss=losses.squared, plan=FIVE)
        return result.risks["scale=#1"], result

    (_, result), slope = jax.jit(jax.value_and_grad(run, has_aux=True))(0.5)
    expected = finite_difference(lambda s: np.mean((s * (x[:, 0] + y) - y) ** 2), 0.5)
    np.testing.assert_allclose(slope, expected, rtol=1e-3)
    assert result.best == "scale=#1"
    np.testing.assert_allclose(result.learner.predict(result.model, x), 0.5 * x[:, 0], rtol=1e-6)
    with pytest.raises(ValueError, match="no single winner"):
        jax.jit(lambda result: result.model)(result)


@pytest.mark.slow
@pytest.mark.parametrize("run", [jaxrisk.Run(batch_size=2), "devices"])
def test_the_run_changes_nothing(run):
    x, y = regression()
    run = jaxrisk.Run(devices=jax.devices()) if run == "devices" else run
    candidates = grid(learners.ridge, alpha=ALPHAS)
    plain, other = (select(KEY, candidates, x, y, loss=losses.squared, plan=FIVE, run=r) for r in (jaxrisk.Run(), run))
    np.testing.assert_allclose([other.risk, *other.risks.values()], [plain.risk, *plain.risks.values()], rtol=1e-5)
    np.testing.assert_allclose(other.model.coef, Ridge(ALPHAS[plain.best_index]).fit(x, y).coef_, rtol=1e-4)


def test_the_refit_ignores_later_writes_to_the_data():
    x, y = (a.astype(np.float32) for a in regression())
    result, mean = select(KEY, {"mean": learners.constant()}, x, y, loss=losses.squared, plan=FIVE), y.mean()
    y += 5
    np.testing.assert_allclose(result.model, mean, rtol=1e-5)
    assert result.risk == result.risks["mean"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"candidates": [learners.ridge()]}, "dict of name to learner"),
        ({"candidates": {"a": learners.ridge}}, r"candidates\['a'\] must be a learner"),
        ({"candidates": {"a": learners.ridge(), "b": learners.logistic()}}, "disagree on classes"),
        ({"rule": "simplest"}, "rule must be one of"),
        ({"rule": "one_se", "plan": plans.HoldOut()}, "several replicates"),
        ({"loss": losses.Score(lambda p, y, w: w.sum(), higher_is_better=None)}, "no better direction"),
        ({"loss": {"a": losses.squared}}, "one function"),
        ({"plan": 5}, "jaxrisk.plans"),
        ({"run": 5}, "jaxrisk.Run"),
    ],
)
def test_bad_input(change, cause):
    x, y = regression()
    with pytest.raises(ValueError, match=cause):
        select(KEY, **{"candidates": columns(3), "x": x, "y": y, "loss": losses.squared, **change})
