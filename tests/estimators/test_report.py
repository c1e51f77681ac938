"""Coefficients, a second cohort and subgroups."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.linear_model import Lasso, LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.nonparametric.smoothers_lowess import lowess

import jaxrisk
from jaxrisk import Run, learners, losses, plans
from jaxrisk.learners import one_hot, pipeline, standardize
from tests.helpers import KEY, near

RNG, N = np.random.default_rng(0), 240
X = pd.DataFrame({"age": RNG.normal(60, 10, N), "dose": RNG.normal(2, 0.5, N), "site": RNG.choice(list("abc"), N)})
VALUES = (X.age / 10 + X.dose * (X.site == "b") + RNG.normal(size=N)).to_numpy()
ILL, NUMBERS, PLAN = (VALUES > 6.5).astype(int), X[["age", "dose"]], plans.Bootstrap(12)
COUNTS = np.asarray(PLAN.splits(KEY, N).train, int)
LINE, LOGIT = learners.ridge(0.0), learners.logistic(np.inf)


def coefficients(learner, x=X, y=VALUES, **options):
    loss = losses.brier if learner._target.classifies else losses.squared
    return jaxrisk.validate(KEY, learner, x, y, plan=PLAN, loss=loss, **options).coefficients


def assert_table(table, fit):
    """`fit(rows)` gives the coefficients in the table's order."""
    refits = np.array([fit(np.repeat(np.arange(N), counts)) for counts in COUNTS])
    error = refits.std(axis=0, ddof=1)
    expected = [fit(np.arange(N)), error, *np.quantile(refits, [0.025, 0.975], axis=0)]
    assert_allclose(
        np.array([table.estimate, table.standard_error, table.low, table.high]) / error, expected / error, atol=0.01
    )
    return refits


def by_formula(formula, y=VALUES, kind=smf.ols, **options):
    return lambda rows: kind(f"y ~ {formula}", X.assign(y=y).iloc[rows]).fit(**options).params


def test_odds_ratios_are_in_the_tables_units_and_against_the_first_level():
    table, fit = coefficients(learners.tabular(LOGIT), y=ILL), by_formula("age + dose + site", ILL, smf.logit, disp=0)
    assert table.name == ("(intercept)", "age", "dose", "site=b", "site=c")
    refits = assert_table(table, lambda rows: fit(rows).iloc[[0, 3, 4, 1, 2]])
    ratios = pd.DataFrame(pickle.loads(pickle.dumps(table)).exp().to_dict())
    assert list(ratios) == ["name", "estimate", "standard_error", "low", "high", "selected"]
    assert_allclose(ratios.standard_error[1:], np.exp(refits).std(axis=0, ddof=1)[1:], rtol=0.01)
    assert "site=a" in repr(table) and "shrunk" not in repr(table)


def test_steps_that_have_no_column_to_work_on_change_no_coefficient():
    assert_table(coefficients(learners.tabular(LINE), NUMBERS), by_formula("age + dose"))
    assert_table(coefficients(learners.tabular(LINE), X[["site"]]), by_formula("site"))


@pytest.mark.parametrize("drop_first", [False, True])
def test_products_of_standardised_columns_are_multiplied_out(drop_first):
    steps = standardize(), one_hot(drop_first=drop_first), learners.interactions("dose", ["age", "site"])
    table = coefficients(pipeline(*steps, LINE))
    assert table.name[3:] == ("site=b", "site=c", "age*dose", "dose*site=b", "dose*site=c")
    order = ["Intercept", "age", "dose", "site[T.b]", "site[T.c]", "age:dose", "dose:site[T.b]", "dose:site[T.c]"]
    assert_table(table, lambda rows: by_formula("age * dose + dose * site")(rows)[order])


def test_powers_and_components_come_back_to_the_columns():
    table = coefficients(pipeline(standardize(), learners.polynomial(), learners.pca(5), LINE), NUMBERS)
    assert table.name == ("(intercept)", "age", "dose", "age^2", "age*dose", "dose^2")
    assert_table(table, by_formula("age + dose + I(age**2) + I(age * dose) + I(dose**2)"))


def test_a_lasso_says_how_often_it_selects_and_that_it_shrinks():
    table = coefficients(learners.lasso(0.07), NUMBERS.to_numpy())
    refits = np.array([Lasso(0.07, tol=1e-9).fit(NUMBERS, VALUES, counts).coef_ for counts in COUNTS])
    assert_allclose(table.selected[1:], np.mean(refits != 0, axis=0))
    assert 0 < table.selected[2] < 1 and "shrunk" in repr(table)
    screened = coefficients(pipeline(learners.select_features(1), LINE), NUMBERS)
    assert screened.selected.tolist() == [1, 1, 0]


def test_splines_on_their_own_knots_have_no_interval_and_the_other_columns_keep_theirs():
    table = coefficients(pipeline(learners.splines(3, columns="age"), LINE), NUMBERS)
    assert np.isnan(table.standard_error).tolist() == [True, True, True, False] and np.isfinite(table.estimate).all()
    assert "knots of its own" in repr(table)
    fixed = coefficients(pipeline(learners.splines([50, 60, 70], columns="age"), standardize(), LINE), NUMBERS)
    assert np.isfinite(fixed.standard_error).all() and fixed.name[2] == "age'"


@pytest.mark.parametrize("values", [("no", "yes"), (False, True), (1, 0)])
def test_a_level_of_two_rows_has_an_estimate_and_no_interval(values):
    x = NUMBERS.assign(rare=np.where(np.arange(N) < 2, *values[::-1]))
    table = jaxrisk.validate(KEY, learners.tabular(LINE), x, VALUES, plan=plans.Bootstrap(60)).coefficients
    assert_allclose(
        table.estimate,
        smf.ols("y ~ age + dose + z", x.assign(y=VALUES, z=1.0 * (x.rare == max(values)))).fit().params,
        2e-3,
    )
    assert np.isnan(table.low[1:]).tolist() == [False, False, True] and "too few rows" in repr(table)


def test_a_level_without_events_has_no_interval():
    x = NUMBERS.assign(site=(np.arange(N) < 60) & (ILL == 0))
    with pytest.warns(jaxrisk.RiskWarning, match="separated"):
        table = coefficients(LOGIT, x, ILL)
    assert np.isnan(table.high[1:]).tolist() == [False, False, True] and "no finite value" in repr(table)


def test_a_column_and_its_copy_in_other_units_are_named():
    table = coefficients(learners.tabular(LINE), NUMBERS.assign(months=12 * X.age))
    assert "cannot tell 'age', 'months' apart" in repr(table) and "'age', 'months' apart" in repr(table.exp())
    assert "apart" not in repr(coefficients(learners.tabular(LINE)))


def test_an_ordinal_model_has_its_thresholds():
    y = np.digitize(VALUES, [6, 7.5])
    table = coefficients(pipeline(standardize(), learners.ordinal(0.0, classes=3)), NUMBERS, y)
    assert table.name == ("age", "dose", "0|1", "1|2")

    def fit(rows):
        model = OrderedModel(y[rows], NUMBERS.to_numpy()[rows], distr="logit")
        found = model.fit(method="newton", disp=0).params
        return np.r_[found[:2], model.transform_threshold_params(found)[1:-1]]

    assert_table(table, fit)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.slow
def test_classes_are_compared_with_the_first_also_when_y_is_traced(classes):
    learner, y = learners.logistic(classes=classes), np.digitize(VALUES, [6, 7.5][: classes - 1])
    traced, plain = jax.jit(lambda y: coefficients(learner, NUMBERS, y))(y), coefficients(learner, NUMBERS, y)
    assert traced.name == plain.name
    assert_allclose([traced.estimate, traced.high], [plain.estimate, plain.high], rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("n", [25, 99])
def test_there_may_be_as_many_rows_as_a_curve_has_points(n):
    result = jaxrisk.validate(KEY, learners.logistic(), NUMBERS[:n], ILL[:n], plan=PLAN, loss=losses.brier)
    assert n in (result.calibration.corrected.size, result.net_benefit.corrected.size)
    chance = LogisticRegression(tol=1e-9).fit(NUMBERS[:n], ILL[:n]).predict_proba(NUMBERS[:n])[:, 1]
    assert result.net_benefit.apparent[49] == near(np.mean((chance >= 0.5) * (2 * ILL[:n] - 1)))


def test_a_second_cohort_that_names_its_levels_otherwise_is_warned_of():
    learner = learners.tabular(LOGIT)
    model = jaxrisk.fit(KEY, learner, X[:90], ILL[:90])
    with pytest.warns(jaxrisk.RiskWarning, match=f"'site' in {(X.site[90:] == 'b').sum()} rows"):
        jaxrisk.validate_external(learner, model, X[90:].replace("b", "second"), ILL[90:], loss=losses.brier)


@pytest.mark.slow
def test_coefficients_are_the_same_under_jit_and_absent_without_a_linear_model():
    x, learner = NUMBERS.to_numpy(), pipeline(standardize(), LINE)
    assert_allclose(jax.jit(lambda x: coefficients(learner, x).high)(x), coefficients(learner, x).high, rtol=1e-3)
    assert coefficients(learners.knn(), x) is None


@pytest.mark.parametrize("learner", [LOGIT, LogisticRegression(C=1e6, tol=1e-8)], ids=["ours", "host"])
def test_a_second_cohort_gets_the_measures_and_curves(learner):
    labels = np.where(ILL, "yes", "no")
    model = jaxrisk.fit(KEY, learner, NUMBERS[:90], labels[:90])
    x, y = NUMBERS[90:], ILL[90:]
    found = jaxrisk.validate_external(learner, model, x, labels[90:], by=X.site[90:])
    chance = np.asarray(jaxrisk.predict(learner, model, x, kind="probabilities"))[:, 1]
    slope = smf.logit("y ~ z", pd.DataFrame({"y": y, "z": np.log(chance / (1 - chance))})).fit(disp=0).params["z"]
    expected = [metrics.roc_auc_score(y, chance), metrics.brier_score_loss(y, chance), slope]
    assert_allclose([found[name].risk for name in ("auc", "brier", "calibration_slope")], expected, rtol=1e-3)
    assert_allclose(found["auc"].interval(), jaxrisk.assess(chance, y, loss=losses.auc).interval(), rtol=1e-5)
    curve = found.calibration
    smooth = lowess(y, chance, it=0, xvals=np.asarray(curve.predicted, float))
    assert_allclose(curve.corrected, smooth.clip(0, 1), atol=0.01)
    assert (curve.interval(simultaneous=True).low <= curve.low).all()
    assert found.net_benefit.corrected[19] == near(np.mean((chance >= 0.2) * (y - (1 - y) / 4)), rel=1e-5)
    rows = (X.site[90:] == "b").to_numpy()
    site = pickle.loads(pickle.dumps(found)).by["b"]
    assert site["auc"].risk == near(metrics.roc_auc_score(y[rows], chance[rows]))
    assert (site.rows, site.events) == (rows.sum(), y[rows].sum())


def test_a_subgroup_is_validated_as_by_weights_and_a_tiny_one_costs_the_others_nothing():
    by = pd.Categorical(np.where(np.arange(N) == 0, "tiny", X.site), ["tiny", "c", "b", "a", "none"], ordered=True)
    options = {"plan": PLAN, "loss": [losses.auc, losses.brier]}
    result = jaxrisk.validate(KEY, LOGIT, NUMBERS, ILL, by=pd.Series(by), **options)
    assert list(result.by) == ["tiny", "c", "b", "a"]
    for found, rows in ((result, np.ones(N)), (result.by["c"], by == "c")):
        alone = jaxrisk.validate(KEY, LOGIT, NUMBERS, ILL, test_weight=rows, **options)
        for name in alone:
            fields = ("apparent", "optimism", "out_of_bag")
            assert_allclose(*([getattr(each[name], field) for field in fields] for each in (found, alone)), atol=1e-5)
        assert_allclose(found.calibration.apparent, alone.calibration.apparent, atol=1e-5)
        assert found.rows == rows.sum() == len(found.stability.mape)
    assert np.isnan(result.by["tiny"]["auc"].corrected) and "auc in tiny" in repr(result.by)
    assert list(result.by.to_dict()) == ["level", "rows", "events", "measure", "estimate", "low", "high"]


@pytest.mark.parametrize("learner", [LOGIT, LogisticRegression(C=1e6, tol=1e-8)], ids=["ours", "host"])
def test_internal_external_validation_gives_each_centre_the_interval_of_its_model(learner):
    options = {"plan": plans.LeaveOneOut(groups=X.site), "by": X.site, "run": Run(jobs=1)}
    result = jaxrisk.cross_validate(
        KEY, learner, NUMBERS, ILL, loss={"auc": losses.auc, "brier": losses.brier}, **options
    )
    for site in "abc":
        rows = (X.site == site).to_numpy()
        chance = LogisticRegression(C=1e6, tol=1e-8).fit(NUMBERS[~rows], ILL[~rows]).predict_proba(NUMBERS[rows])
        for name, found in result.by[site].items():
            expected = jaxrisk.assess(chance, ILL[rows], loss=getattr(losses, name))
            assert_allclose([found.risk, *found.interval()], [expected.risk, *expected.interval()], rtol=2e-3)
            assert (found.rows, found.events) == (rows.sum(), ILL[rows].sum())


@pytest.mark.parametrize("plan", [plans.KFold(4), plans.LeaveOneOut()])
@pytest.mark.slow
def test_a_subgroups_cross_validated_loss_is_that_of_its_rows(plan):
    def by_site(y):
        return jaxrisk.cross_validate(KEY, LINE, NUMBERS, y, loss=losses.squared, plan=plan, by=X.site)

    result, rows = by_site(VALUES), (X.site == "b").to_numpy()
    assert_allclose(result.by["b"].per_row, result.per_row[rows], rtol=1e-5)
    assert_allclose(
        [result.by["b"].risk, jax.jit(by_site)(VALUES).by["b"].risk], result.per_row[rows].mean(), rtol=1e-4
    )
    with pytest.raises(ValueError, match="no interval"):
        result.interval()


def test_a_quantity_is_no_subgroup():
    with pytest.raises(ValueError, match="Cut a quantity"):
        jaxrisk.validate(KEY, LINE, NUMBERS, VALUES, by=X.age)
