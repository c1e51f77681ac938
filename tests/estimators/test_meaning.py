"""Results say what they measure, and do not take a user's predictions for what they are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import jaxrisk
from jaxrisk import grid, learners, losses, plans, plot
from tests.helpers import KEY, classification, regression

X, TWO = classification()
FRAUD = np.where(np.arange(40) < 4, "fraud", "ok")
NEVER = learners.constant(2)
FOLDS = plans.KFold(2, strata=FRAUD)


def test_f1_names_the_class_that_it_scores():
    loss = {"plain": losses.f1, "fraud": losses.f1.using(positive="fraud")}
    results = jaxrisk.cross_validate(KEY, NEVER, X, FRAUD, loss=loss, plan=FOLDS)
    assert_allclose(
        [results["plain"].risk, results["fraud"].risk], [metrics.f1_score(FRAUD, ["ok"] * 40, pos_label="ok"), 0]
    )
    assert repr(results["plain"]).startswith("Cross-validation: f1 (positive class 'ok')\n")
    assert "f1 (positive class &#x27;fraud&#x27;)" in results["fraud"]._repr_html_()
    assert jax.tree.map(lambda *leaves: jnp.stack(leaves), *results.values()).risk.shape == (2,)
    with pytest.raises(ValueError, match=r"'Fraud' is not among the labels \('fraud', 'ok'\)"):
        jaxrisk.cross_validate(KEY, NEVER, X, FRAUD, loss=losses.f1.using(positive="Fraud"))


def test_a_named_class_reaches_the_loss_inside_a_learner():
    def says(column):
        return jaxrisk.Learner(lambda *_: (), lambda model, x: jnp.eye(2)[jnp.full(len(x), column)])

    candidates = {"ok": says(1), "fraud": says(0)}
    learner = jaxrisk.tuned(candidates, loss=losses.f1.using(positive="fraud"), plan=FOLDS)
    assert learner.fit(KEY, X, FRAUD).chosen == 1


@pytest.mark.slow
def test_using_matches_scikit_learn_for_one_class_of_three():
    x, y = classification(classes=3)
    logits = LogisticRegression().fit(x, y).decision_function(x)
    chance = np.asarray(jax.nn.softmax(logits))[:, 1]
    assert_allclose(losses.auc.using(positive=1)(logits, y), metrics.roc_auc_score(y == 1, chance), rtol=1e-6)
    assert_allclose(losses.f1.using(positive=1)(logits, y), metrics.f1_score(y == 1, logits.argmax(1) == 1), rtol=1e-6)
    ours = losses.balanced_accuracy.using(positive=1, threshold=0.3)(logits, y)
    assert_allclose(ours, metrics.balanced_accuracy_score(y == 1, chance >= 0.3), rtol=1e-6)
    assert_allclose(losses.auc.using(positive=0)(chance, y == 2), metrics.roc_auc_score(y != 2, chance), rtol=1e-6)
    for call, message in [
        (lambda: losses.auc.using(threshold=0.3), "takes no threshold"),
        (lambda: losses.f1.using(threshold=0.3)(logits, y), "pass positive= too"),
        (lambda: losses.f1.using(positive=3)(logits, y), "names no class"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("scale", [1e-20, 1e-5, 1.0, 1e4])
def test_auc_of_many_classes_at_any_scale(scale):
    y = np.arange(30) % 3
    assert losses.auc(scale * np.eye(3)[y], y) == 1
    if scale == 1e-5:  # As under a strong penalty: the classes' shares, and slight slopes.
        assert losses.auc(np.log([0.6, 0.3, 0.1]) + scale * np.eye(3)[y], y) == 1


def test_a_weighted_auc_of_separable_rows_is_exactly_one():
    weights = np.random.default_rng(0).uniform(0.1, 3, (200, 40))
    assert set(jax.vmap(lambda weight: losses.auc(np.arange(40.0), np.arange(40) > 12, weight))(weights).tolist()) == {
        1
    }


@pytest.mark.slow
def test_every_result_and_axis_names_its_loss():
    def miss(prediction, y):
        return abs(prediction - y)

    (x, y), mean, ax = regression(), learners.constant(), lambda: Figure().subplots()
    options, few = {"x": x, "y": y, "loss": miss}, {"plan": plans.Bootstrap(20)}
    bootstrap = jaxrisk.bootstrap_risk(KEY, mean, **options, **few)
    curve, selection = jaxrisk.learning_curve(KEY, mean, **options), jaxrisk.select(KEY, {"a": mean}, **options)
    others = [jaxrisk.evaluate(mean, jnp.zeros(()), **options), jaxrisk.holdout(KEY, {"a": mean}, **options)]
    others += [jaxrisk.compare(KEY, mean, mean, **options), jaxrisk.risk_interval(KEY, mean, repeats=2, **options)]
    for result in (bootstrap, curve, selection, *others):
        assert repr(result).splitlines()[0].endswith(": miss")
    assert plot.estimators(bootstrap, ax=ax()).get_xlabel() == "miss"
    assert plot.estimators({"fresh": others[0], "guess": 1.0}, ax=ax()).get_xlabel() == "miss"
    assert plot.learning_curve(curve, ax=ax()).get_ylabel() == plot.selection(selection, ax=ax()).get_ylabel() == "miss"


SHARES = jaxrisk.Learner(
    lambda key, x, y, weight: weight @ jnp.eye(2)[y] / weight.sum(), lambda model, x: jnp.tile(model, (len(x), 1))
)


def gap_of_means(key, x, y, weight):
    return (weight * (2 * y - 1)) @ x / weight.sum()


def as_logits(model, x):
    return jnp.stack([0 * x[:, 0], x @ model], axis=1)


def validated(learner):
    result = jaxrisk.validate(KEY, learner, X, TWO, loss=losses.brier, plan=plans.Bootstrap(20))
    return result["brier"].corrected, result.calibration.corrected, result.net_benefit.apparent, result.stability.mape


@pytest.mark.parametrize(
    "call",
    [
        validated,
        lambda learner: jaxrisk.select(KEY, {"one": learner}, X, TWO, loss=losses.log_loss).risk,
        lambda learner: jaxrisk.conformal(KEY, learner, X, TWO).errors,
    ],
)
@pytest.mark.slow
def test_probabilities_give_what_their_logits_give(call):
    chances = jaxrisk.Learner(gap_of_means, lambda model, x: jax.nn.softmax(as_logits(model, x)))
    expected = call(jaxrisk.Learner(gap_of_means, as_logits))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), call(chances), expected)


def test_probabilities_are_fine_where_only_their_order_counts():
    plan = plans.KFold(5, shuffle=False)
    ours = jaxrisk.cross_validate(KEY, SHARES, X, TWO, loss=losses.zero_one, plan=plan).risk
    majority = LogisticRegression(C=1e-20)
    assert_allclose(
        ours,
        1
        - cross_val_score(
            majority, 0 * X, TWO, cv=[tuple(map(np.flatnonzero, s)) for s in zip(*plan.splits(KEY, 40), strict=True)]
        ).mean(),
        rtol=1e-6,
    )


@pytest.mark.parametrize("traced", [False, True])
def test_kept_labels_are_voted_on(traced):
    y, plan = 2 * TWO, plans.KFold(2, repeats=7)
    majority = jaxrisk.Learner(lambda key, x, y, w: 2 * (w @ y > w.sum()), lambda model, x: jnp.full(len(x), model))

    def kept(y):
        return jaxrisk.cross_validate(
            KEY, majority, X, y, loss=losses.zero_one, plan=plan, keep="predictions"
        ).predictions

    train, test = map(np.asarray, plan.splits(KEY, 40))
    said = np.where(test > 0, 2 * (train @ y > train.sum(axis=1))[:, None], np.nan)
    expected = stats.mode(said, nan_policy="omit").mode
    assert set(expected) == {0, 2} and (jax.jit(kept) if traced else kept)(y).tolist() == expected.tolist()


@pytest.mark.slow
def test_one_se_takes_the_strongest_penalty_from_either_end_of_a_grid():
    (x, y), options = regression(), {"loss": losses.squared, "rule": "one_se", "plan": plans.KFold(4)}
    for alphas in ([0.01, 1.0, 1e3], [1e3, 1.0, 0.01]):
        candidates = grid(learners.ridge, alpha=alphas)
        assert jaxrisk.select(KEY, candidates, x, y, **options).best == "alpha=1.0"
        assert jaxrisk.tuned(candidates, **options).fit(KEY, x, y).chosen == 1


def test_joined_grids_lose_no_candidate():
    first, second = grid(learners.logistic, C=[0.1, 1.0]), grid(learners.svm, C=[1.0, 10.0])
    for joined in (first | second, dict(first) | second, first | dict(second), first | second | first):
        assert list(joined) == ["C=0.1", "C=1.0", "C=1.0 (2)", "C=10.0"]
        assert list(joined.values()) == [*first.values(), *second.values()]
    first |= second
    assert list(jax.jit(lambda candidates: candidates)(first)) == list(joined)
