import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, log_softmax, softmax
from sklearn import metrics
from statsmodels.stats.contingency_tables import mcnemar

import jaxrisk
from jaxrisk import assess, learners, losses
from tests.helpers import KEY, classification, regression

X, Y = regression(200)
LABELS = classification(200)[1]
FIRST, SECOND = Y + X[:, 0], Y + 1.2 * X[:, 1]


def test_it_is_evaluate_of_the_same_predictions():
    learner, loss = learners.lda(), {"auc": losses.auc, "brier": losses.brier}
    model, names = learner.fit(KEY, X, np.where(LABELS, "ill", "well")), np.where(LABELS, "ill", "well")
    expected = jaxrisk.evaluate(learner, model, X, names, loss=loss)
    for name, result in assess(np.asarray(learner.predict(model, X)), pd.Series(names), loss=loss).items():
        assert_allclose([result.risk, *result.interval()], [expected[name].risk, *expected[name].interval()], 1e-5)


def test_two_sets_of_losses_get_the_paired_t_test():
    result = assess(FIRST, Y, loss=losses.absolute, versus=SECOND)
    expected = stats.ttest_rel(abs(FIRST - Y), abs(SECOND - Y))
    assert_allclose(
        [result.p_value, *result.interval(0.9)], [expected.pvalue, *expected.confidence_interval(0.9)], 1e-3
    )
    assert_allclose([result.a.risk, result.b.risk], [abs(X[:, 0]).mean(), 1.2 * abs(X[:, 1]).mean()], 1e-5)


def test_groups_and_weights_give_the_clustered_error():
    groups, weight = np.arange(200) % 17, 1.0 + np.arange(200) % 3
    result = assess(FIRST, Y, loss=losses.absolute, versus=SECOND, groups=groups, weight=weight)
    fit = sm.WLS(abs(FIRST - Y) - abs(SECOND - Y), np.ones(200), weight).fit(
        cov_type="cluster", cov_kwds={"groups": groups}
    )
    assert_allclose([result.difference, result.standard_error], [fit.params[0], fit.bse[0]], 1e-3)


def test_two_aucs_get_the_error_of_delong():
    def placements(score):
        wins = score[LABELS == 1, None] > score[LABELS == 0]
        return wins.mean(axis=1), wins.mean(axis=0)

    gaps = [a - b for a, b in zip(placements(FIRST), placements(SECOND), strict=True)]
    result = assess(FIRST, LABELS, loss=losses.auc, versus=SECOND)
    assert_allclose(
        result.difference, metrics.roc_auc_score(LABELS, FIRST) - metrics.roc_auc_score(LABELS, SECOND), 1e-4
    )
    assert_allclose(result.standard_error, sum(gap.var(ddof=1) / len(gap) for gap in gaps) ** 0.5, 0.03)


def test_probabilities_in_their_usual_forms():
    chance, y = stats.norm.cdf(FIRST).round(1), np.where(LABELS, "yes", "no")
    both, expected = np.c_[1 - chance, chance], metrics.log_loss(y, chance)
    with np.errstate(divide="ignore"):
        forms = chance, both, np.log(both), pd.DataFrame({"yes": chance, "no": 1 - chance})
    assert_allclose([assess(form, y, loss=losses.log_loss).risk for form in forms], expected, 1e-5)
    found = assess(chance, LABELS, loss={"brier": losses.brier, "squared": losses.squared})
    assert_allclose([result.risk for result in found.values()], metrics.brier_score_loss(LABELS, chance), 1e-5)


def test_a_class_that_the_rows_lack_shifts_no_column():
    chances, y = np.array([[0.1, 0.7, 0.2], [0.1, 0.2, 0.7], [0.5, 0.2, 0.3]]), ["b", "c", "c"]
    assert_allclose(assess(pd.DataFrame(chances, columns=list("abc")), y, loss=losses.zero_one).risk, 1 / 3)
    with pytest.raises(ValueError, match="unclear which is which"):
        assess(chances, y, loss=losses.zero_one)


def test_survival_is_checked():
    with pytest.raises(ValueError, match="second column of y is the event"):
        assess(FIRST, np.c_[np.exp(Y), 1 + LABELS], loss=losses.concordance)


def test_rows_that_do_not_line_up():
    with pytest.raises(ValueError, match="versus has 9 rows"):
        assess(FIRST, Y, loss=losses.absolute, versus=SECOND[:9])
    with pytest.raises(ValueError, match="indexes of prediction and y differ"):
        assess(pd.Series(FIRST).sample(frac=1, random_state=0), pd.Series(Y), loss=losses.absolute)


def test_the_bound_is_maurer_and_pontils():
    errors, log = abs(FIRST - Y), np.log(2 / 0.1)
    expected = errors.mean() + np.sqrt(2 * errors.var(ddof=1) * log / 200) + 7 * 5 * log / (3 * 199)
    assert_allclose(assess(FIRST, Y, loss=losses.absolute).bound(0.9, maximum=5), expected, 1e-5)
    flawless = assess(np.eye(2)[LABELS] * 3, LABELS, loss=losses.zero_one)
    assert_allclose(flawless.bound(), 7 * np.log(40) / (3 * 199), 1e-5)


@pytest.mark.parametrize(
    ("options", "maximum", "message"),
    [
        ({}, None, "no upper limit"),
        ({}, 1.0, "losses from 0 to 1"),
        ({"weight": 1.0 + np.arange(200)}, 5.0, "equal weight"),
        ({"loss": losses.r2}, 1.0, "loss for each row"),
    ],
)
def test_a_bound_that_would_not_hold_is_refused(options, maximum, message):
    with pytest.raises(ValueError, match=message):
        assess(FIRST, Y, **{"loss": losses.absolute} | options).bound(maximum=maximum)


LOGITS = np.c_[X, -X[:, :2]] + 2 * np.eye(5)[FIVE := np.arange(200) % 5]
CHANCES = softmax(LOGITS, axis=1)


def eager_and_traced(prediction, y, loss, **options):
    def risk(prediction, y):
        return assess(prediction, y, loss=loss, **options).risk

    return [risk(prediction, y), jax.jit(risk)(prediction, y)]


@pytest.mark.slow
def test_what_is_plain_is_read_alike_under_jit():
    for form in (CHANCES, LOGITS, np.log(CHANCES), jnp.asarray(CHANCES, jnp.bfloat16)):
        assert_allclose(eager_and_traced(form, FIVE, losses.log_loss), metrics.log_loss(FIVE, CHANCES), 1e-3)
    slope = sm.Logit(LABELS, sm.add_constant(FIRST)).fit(disp=0).params[1]
    for form in (FIRST, expit(FIRST)):
        assert_allclose(eager_and_traced(form, LABELS, losses.log_loss), metrics.log_loss(LABELS, expit(FIRST)), 1e-4)
        assert_allclose(eager_and_traced(form, LABELS, losses.calibration_slope), slope, 1e-3)
    assert_allclose(eager_and_traced(FIRST, Y, losses.calibration_slope), np.polyfit(FIRST, Y, 1)[0], 1e-4)


@pytest.mark.parametrize(
    "prediction",
    [CHANCES.round(1), 100 * CHANCES, np.where(CHANCES.max() == CHANCES, 1.02, CHANCES), expit(LOGITS)],
    ids=["rounded", "percent", "over 1", "sigmoids"],
)
def test_what_is_in_doubt_is_refused_and_is_nan_under_jit(prediction):
    with pytest.raises(ValueError, match="kind="):
        assess(prediction, FIVE, loss=losses.log_loss)
    assert np.isnan(jax.jit(lambda p: assess(p, FIVE, loss=losses.log_loss).risk)(prediction))
    assert_allclose(assess(prediction, FIVE, loss=losses.zero_one).risk, np.mean(prediction.argmax(1) != FIVE))
    found = assess(prediction, FIVE, loss=losses.log_loss, kind="logits").risk
    assert_allclose(found, -log_softmax(prediction, axis=1)[np.arange(200), FIVE].mean(), 1e-5)


def test_a_declared_kind_is_taken_at_its_word_if_it_can_be():
    rounded = CHANCES.round(1).clip(0.01)
    found = assess(rounded, FIVE, loss=losses.log_loss, kind="probabilities").risk
    assert_allclose(found, metrics.log_loss(FIVE, rounded / rounded.sum(axis=1, keepdims=True)), 1e-5)
    slope = assess(expit(FIRST), LABELS, loss=losses.calibration_slope, kind="values").risk
    assert_allclose(slope, np.polyfit(expit(FIRST), LABELS, 1)[0], 1e-4)
    for prediction, kind in ((100 * expit(FIRST), None), (100 * expit(FIRST), "probabilities"), (FIRST, "values")):
        with pytest.raises(ValueError, match="kind="):
            assess(prediction, LABELS, loss=losses.brier, kind=kind)


def test_rows_of_weight_0_do_not_decide_the_kind():
    weight = np.arange(200) > 0
    found = assess(np.where(weight[:, None], CHANCES, -9), FIVE, loss=losses.log_loss, weight=weight).risk
    assert_allclose(found, metrics.log_loss(FIVE[1:], CHANCES[1:]), 1e-5)


def test_tiny_probabilities_keep_their_order():
    for chance in (np.exp(-300 + 20 * FIRST), 1 - np.exp(FIRST - 25)):
        for form in (chance, np.c_[1 - chance, chance]):
            assert_allclose(assess(form, LABELS, loss=losses.auc).risk, metrics.roc_auc_score(LABELS, chance), 1e-4)


@pytest.mark.parametrize(
    ("columns", "labels"),
    [(["1", "0"], [0, 1]), (["p_yes", "p_no"], ["no", "yes"]), (["p10", "p1"], [1, 10]), (["not ill", "ill"], None)],
)
def test_columns_go_by_the_labels_that_they_name(columns, labels):
    frame = pd.DataFrame(np.c_[expit(FIRST), expit(-FIRST)], columns=columns)
    found = assess(frame, np.array(labels or columns[::-1])[LABELS], loss=losses.log_loss).risk
    assert_allclose(found, metrics.log_loss(LABELS, expit(FIRST)), 1e-5)


def test_columns_that_could_be_for_either_class_are_refused():
    chance, y = expit(FIRST), np.where(LABELS, "fraud", "ok")
    with pytest.raises(ValueError, match="which is for which"):
        assess(pd.DataFrame({"p_yes": chance, "p_no": 1 - chance}), LABELS, loss=losses.auc)
    for prediction, loss in ((pd.Series(chance, name="p_fraud"), losses.auc), (chance, losses.f1.using("fraud"))):
        with pytest.raises(ValueError, match="for 'fraud' or for 'ok'"):
            assess(prediction, y, loss=loss)


def test_unnamed_columns_follow_a_declared_order_unless_they_plainly_do_not():
    y = pd.Categorical.from_codes(FIVE, list("edabc"), ordered=True)
    assert_allclose(assess(CHANCES, y, loss=losses.log_loss).risk, metrics.log_loss(FIVE, CHANCES), 1e-5)
    with pytest.raises(ValueError, match="fits the sorted order"):
        assess(CHANCES[:, np.argsort(y.categories)], y, loss=losses.log_loss)


def test_tables_of_targets_go_by_name_and_keep_their_digits():
    found = assess(pd.DataFrame({"b": SECOND, "a": FIRST}), pd.DataFrame({"a": Y, "b": -Y}), loss=losses.squared).risk
    assert_allclose(found, metrics.mean_squared_error(np.c_[Y, -Y], np.c_[FIRST, SECOND]), 1e-5)
    times = 1.7e9 + 1e5 * Y
    assert_allclose(assess(times + 30 * X[:, 0], times, loss=losses.squared).risk, 900 * np.mean(X[:, 0] ** 2), 1e-3)
    survival = pd.DataFrame({"time": np.exp(-Y), "event": X[:, 2] > 0})
    risks = [assess(FIRST, y, loss=losses.concordance).risk for y in (survival, survival.to_records(index=False))]
    assert risks[0] == risks[1] > 0.7


@pytest.mark.parametrize(("first", "second"), [(4, 0), (6, 0), (3, 11), (0, 0), (40, 60)])
def test_two_error_rates_get_mcnemars_exact_test(first, second):
    def paired(a, b):
        return assess(a, LABELS, loss=losses.zero_one, versus=b)

    rows = np.arange(200)
    both = LABELS ^ (rows < first), LABELS ^ (rows >= 200 - second)
    expected, result = mcnemar([[0, first], [second, 0]]).pvalue, paired(*both)
    assert_allclose([result.p_value, jax.jit(paired)(*both).p_value], expected, 1e-4)
    low, high = result.interval()
    assert (low > 0 or high < 0) == (expected < 0.05) and low < high


def test_few_disagreements_are_no_evidence_for_a_score_or_with_groups():
    flipped = LABELS ^ (np.cumsum(LABELS) <= 4) & LABELS
    assert assess(1.0 * flipped, LABELS, loss=losses.recall, versus=1.0 * LABELS).p_value > 0.05
    in_pairs = assess(
        LABELS ^ (np.arange(200) < 8), LABELS, loss=losses.zero_one, versus=LABELS, groups=np.arange(200) // 2
    )
    assert in_pairs.p_value == pytest.approx(0.125)


def test_several_measures_print_as_one_table_with_intervals():
    results = assess(FIRST, Y, loss={"<b>": losses.absolute, "squared": losses.squared})
    table = pd.DataFrame(results.to_dict()).set_index("measure")
    assert_allclose(table.loc["squared", ["low", "high"]], results["squared"].interval())
    assert "standard_error" in repr(results) and "&lt;b&gt;" in results._repr_html_()
    assert isinstance(results, dict) and list(jax.jit(lambda results: results)(results)) == ["<b>", "squared"]


@pytest.mark.parametrize("labels", [[1, 2], [1.0, 2.0], ["no", "yes"], list("abcde")], ids=str)
def test_predicted_labels_are_scored_as_labels(labels):
    y = np.array(labels)[FIVE % len(labels)]
    for said in (np.array(labels)[LOGITS.argmax(1) % len(labels)], np.full(200, labels[0])):
        found = assess(said, y, loss={"error": losses.zero_one, "recall": losses.recall})
        recall = metrics.recall_score(y, said, average=None)
        assert_allclose(found["error"].risk, np.mean(said != y), 1e-6)
        assert_allclose(found["recall"].risk, recall[1] if len(labels) == 2 else recall.mean(), 1e-5)
