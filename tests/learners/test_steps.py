"""Each step against scikit-learn or R, fitted inside the same replicates."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import CubicSpline
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, PolynomialFeatures, StandardScaler

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import impute, one_hot, pca, pipeline, polynomial, ridge, splines, standardize, tabular, transform
from tests.helpers import KEY, load, member, messy_table, sklearn_fits

pytestmark = pytest.mark.filterwarnings("ignore:Found unknown categories", "ignore:Skipping features")

FRAME, Y = messy_table()
NUMBERS, PLAN = ["age", "income", "rooms", "smokes"], plans.Bootstrap(12)
WHOLE = FRAME.fillna({"age": 50.0, "city": "Lima", "rooms": 2})
RIDGE, slow = Ridge(3.0, solver="svd"), pytest.mark.slow


def by_kind(numbers, text):
    steps = make_pipeline(FunctionTransformer(lambda x: x.astype(float)), *numbers), make_pipeline(*text)
    return make_column_transformer((steps[0], NUMBERS), (steps[1], ["city"]), sparse_threshold=0)


def encoder(**options):
    return OneHotEncoder(handle_unknown="ignore", **options)


def usual(strategy="median", add_indicator=False):
    numbers = SimpleImputer(strategy=strategy, add_indicator=add_indicator), StandardScaler()
    return by_kind(numbers, [SimpleImputer(strategy="most_frequent"), encoder()])


def assert_as_sklearn(ours, theirs, x, y=Y, atol=2e-3):
    """Both the losses of the fast path, and what the kept models predict."""
    result = jaxrisk.cross_validate(KEY, ours, x, y, loss=losses.squared, plan=PLAN, keep="models")
    splits = PLAN.splits(KEY, len(y))
    expected = np.stack([fit.predict(x) for fit in sklearn_fits(theirs, x, y, splits)])
    assert_allclose([ours.predict(member(result.models, b), x) for b in range(len(expected))], expected, atol=atol)
    assert_allclose(result.replicates.test, np.average((expected - y) ** 2, 1, splits.test), rtol=atol)


CASES = [
    pytest.param([tabular(ridge(3.0))], [usual(), RIDGE], FRAME, id="tabular"),
    pytest.param([tabular(ridge(3.0))], [usual(), RIDGE], WHOLE, id="no gaps", marks=slow),
    pytest.param([tabular(learners.knn(3))], [usual(), KNeighborsRegressor(3)], FRAME, id="knn", marks=slow),
    pytest.param(
        [impute("most_frequent"), standardize(), one_hot(), ridge(3.0)],
        [usual("most_frequent"), RIDGE],
        FRAME,
        id="mode",
        marks=slow,
    ),
    pytest.param(
        [impute("mean", columns=NUMBERS, indicator=True), one_hot(drop_first=True), standardize(), ridge(3.0)],
        [by_kind([SimpleImputer(add_indicator=True)], [encoder(drop="first")]), StandardScaler(), RIDGE],
        FRAME,
        id="indicator, missing as a level, reference",
    ),
    pytest.param(
        [one_hot(drop_first=True), standardize(), ridge(3.0)],
        [by_kind([], [encoder(drop="first")]), StandardScaler(), RIDGE],
        WHOLE,
        id="one_hot first",
    ),
    pytest.param(
        [one_hot(), standardize(), learners.knn(3)],
        [by_kind([], [encoder()]), StandardScaler(), KNeighborsRegressor(3)],
        WHOLE,
        id="unseen levels before knn",
        marks=slow,
    ),
    pytest.param([tabular(pipeline(pca(3), ridge(3.0)))], [usual(), PCA(3), RIDGE], FRAME, id="pca"),
    pytest.param(
        [impute(), standardize(), polynomial(3), one_hot(), ridge(3.0)],
        [
            make_column_transformer(
                (make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), PolynomialFeatures(3)), NUMBERS[:3]),
                (make_pipeline(SimpleImputer(strategy="most_frequent"), encoder()), ["city"]),
            ),
            RIDGE,
        ],
        FRAME.drop(columns="smokes"),  # scikit-learn would give it powers.
        id="polynomial",
        marks=slow,
    ),
    pytest.param(
        [transform(jnp.log1p), tabular(ridge(3.0))],
        [
            by_kind(
                [FunctionTransformer(np.log1p), SimpleImputer(strategy="median"), StandardScaler()],
                [SimpleImputer(strategy="most_frequent"), encoder()],
            ),
            RIDGE,
        ],
        FRAME,
        id="transform",
        marks=slow,
    ),
]


@pytest.mark.parametrize(("ours", "theirs", "x"), CASES)
def test_steps_are_fitted_inside_each_replicate(ours, theirs, x):
    assert_as_sklearn(pipeline(*ours), make_pipeline(*theirs), x)


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_tabular_logistic(classes):
    y = np.array(["low", "mid", "top"])[np.argsort(np.argsort(Y)) * classes // len(Y)]
    result = jaxrisk.bootstrap_risk(
        KEY, tabular(learners.logistic(classes=classes)), FRAME, y, loss=losses.log_loss, plan=PLAN
    )
    splits, theirs = PLAN.splits(KEY, len(y)), make_pipeline(usual(), LogisticRegression(tol=1e-8, max_iter=999))
    is_class = y[:, None] == np.unique(y)
    table = [-np.log(fit.predict_proba(FRAME)[is_class]) for fit in sklearn_fits(theirs, FRAME, y, splits)]
    assert_allclose(result.replicates.test, np.average(table, 1, splits.test), rtol=1e-3)


def test_a_column_that_a_replicate_never_sees_is_dropped_as_scikit_learn_does():
    x = FRAME.assign(age=np.where(np.arange(len(Y)) == 5, 80.0, np.nan))
    assert (PLAN.splits(KEY, len(Y)).train[:, 5] == 0).any()
    assert_as_sklearn(tabular(ridge(3.0)), make_pipeline(usual(), RIDGE), x)


@pytest.mark.parametrize("strategy", ["median", "mean", "most_frequent"])
def test_fills_on_awkward_columns(strategy):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        x = np.c_[rng.integers(0, 4, (70, 2)), rng.lognormal(0, 4, 70), 1e4 + rng.integers(0, 9, 70)]
        x[rng.random(x.shape) < 0.3], counts = np.nan, rng.poisson(1, 70)
        expected = SimpleImputer(strategy=strategy).fit(np.repeat(x, counts, axis=0)).statistics_
        assert_allclose(impute(strategy).fit(KEY, x, np.zeros(70), counts).fill, expected, rtol=3e-6)


def test_the_median_does_not_depend_on_the_scale_of_light_weights():
    x = np.r_[np.arange(10.0) ** 2, np.nan]
    assert_allclose(impute().fit(KEY, x, np.zeros(11), np.full(11, 1 / 11)).fill, [20.5], rtol=1e-5)


def test_splines_equal_those_of_r():
    """From `Hmisc::rcspline.eval`, which `rms::rcs` calls."""
    x, step = np.array([-3, 0.5, 1, 2.5, 4, 7, 9.5, 30]), splines([0, 2, 5, 9])
    first = [0, 0.0015432099, 0.0123456790, 0.1929012346, 0.7901234568, 4.0123456790, 8.0555555556, 42.2222222222]
    second = [0, 0, 0, 0.0015432099, 0.0987654321, 1.3703703704, 3.2407407407, 19.1851851852]
    assert_allclose(step.predict(step.fit(KEY, x, x), x), np.c_[x, first, second], rtol=1e-5, atol=1e-8)
    x = np.exp(2 * np.sin(np.arange(1, 151)))
    for knots in (
        [0.14829751, 1.00924559, 6.70718053],
        [0.13897485, 0.40051435, 2.45802195, 7.21572444],
        [0.13630868, 0.19067203, 0.37350743, 1.00924559, 2.56338900, 5.36503164, 7.31961674],
    ):
        assert_allclose(splines(len(knots)).fit(KEY, x, x).knots, [knots], rtol=1e-4)


@pytest.mark.slow
def test_splines_take_each_replicates_own_knots_even_if_they_tie():
    """Least squares on natural splines, whose basis SciPy builds in another way."""

    def basis(column, knots):
        spline, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), column.clip(knots[0], knots[-1])
        return spline(inside) + spline(inside, 1) * (column - inside)[:, None]

    def knots_of(values):
        knots = np.unique(np.quantile(values, [0.05, 0.35, 0.65, 0.95]))
        return knots if len(knots) > 2 else knots_of(np.unique(values))

    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(20, 80, 150), np.maximum(rng.normal(size=150), 0)]
    y, splits, expected = np.sin(x[:, 0] / 9) + x[:, 1] ** 2 + rng.normal(size=150) / 3, PLAN.splits(KEY, 150), []
    for counts, test in zip(np.asarray(splits.train, int), splits.test, strict=True):
        knots = [knots_of(np.repeat(column, counts)) for column in x.T]
        design = np.hstack(list(map(basis, x.T, knots)))
        coef = np.linalg.lstsq(np.repeat(design, counts, axis=0), np.repeat(y, counts))[0]
        expected.append(np.average((design @ coef - y) ** 2, weights=test))
    assert len(knots[1]) == 3
    result = jaxrisk.cross_validate(KEY, pipeline(splines(), ridge(0.0)), x, y, loss=losses.squared, plan=PLAN)
    assert_allclose(result.replicates.test, expected, rtol=2e-3)


@pytest.mark.parametrize("rows", [slice(None), slice(12)], ids=["tall", "wide"])
def test_pca_keeps_small_components_of_raw_columns(rows):
    x = load("breast_cancer")[0][rows]
    model, theirs = pca(10).fit(KEY, x, x[:, 0]), PCA(10, svd_solver="full").fit(x)
    assert_allclose(model.components, theirs.components_, atol=3e-3)
    assert_allclose(model.variance * len(x) / (len(x) - 1), theirs.explained_variance_, rtol=2e-3)


def test_components_beyond_the_rank_are_zero():
    x = np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 0, 1, 2], [0, 1, 1, -1]]
    assert_array_equal(np.asarray(pca(4).fit(KEY, x, x[:, 0]).components).any(axis=1), [True, True, False, False])


def test_columns_go_by_name_or_position_and_keep_their_place():
    step = pipeline(
        impute("most_frequent"), one_hot(columns=["rooms", 1]), splines(3, columns="age"), polynomial(columns=[-1])
    )
    model = step.fit(KEY, FRAME, Y)
    cities, rooms = [f"city={c}" for c in sorted(FRAME.city.dropna().unique())], [f"rooms={r}" for r in (1, 2, 3, 4)]
    assert model[-1].names == ("age", "age'", *cities, "income", *rooms, "smokes")


def test_numbers_of_an_array_stay_those_of_the_users_columns():
    x = np.c_[np.arange(12) % 3, np.arange(12.0)]
    assert pipeline(one_hot(columns=0), polynomial(columns=1)).fit(KEY, x, x[:, 1])[-1].names[-2:] == (1, "x1^2")


def test_positions_are_those_in_the_users_table():
    model = pipeline(impute(), one_hot(), splines(3, columns=2)).fit(KEY, FRAME, Y)
    assert [name for name in model[-1].names if name.endswith("'")] == ["income'"]


def test_coefficients_print_by_name():
    lines = repr(tabular(ridge(3.0)).fit(KEY, FRAME, Y)).splitlines()
    printed, theirs = dict(line.split() for line in lines[2:]), make_pipeline(usual(), RIDGE).fit(FRAME, Y)
    rows = pd.DataFrame({"age": 0.0, "city": "Quito", "income": [0.0, 1.0], "rooms": 0.0, "smokes": False})
    at_zero, at_one = theirs.predict(rows)
    assert float(printed["(intercept)"]) + float(printed["city=Quito"]) == pytest.approx(at_zero, abs=1e-3)
    assert float(printed["income"]) == pytest.approx(at_one - at_zero, rel=1e-3)
    x = pd.DataFrame({"noise": np.cos(np.arange(len(Y))), "signal": Y})
    picked = pipeline(standardize(), learners.select_features(1), learners.logistic(0.1)).fit(
        KEY, x, np.where(Y > 0, "yes", "no")
    )
    assert "log odds of 'yes'" in repr(picked) and "signal" in repr(picked) and "noise" not in repr(picked)


@slow
def test_traced_gaps_are_filled_too():
    x, learner = FRAME[NUMBERS].to_numpy(float), pipeline(impute(), standardize(), ridge())

    def risk(x):
        return jaxrisk.cross_validate(KEY, learner, x, Y, loss=losses.squared, plan=PLAN).risk

    value, slope = jax.jit(jax.value_and_grad(risk))(x)
    assert_allclose(value, risk(x), rtol=1e-4)
    assert np.isfinite(slope).all() and not np.asarray(slope)[np.isnan(x)].any() and np.asarray(slope).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pipeline(standardize(), impute(), ridge()), "missing values in 'age', 'rooms'.*standardize.*impute"),
        (lambda: pipeline(impute(), ridge()), "text in 'city'.*one_hot"),
        (lambda: pipeline(one_hot(), ridge()), "missing values in 'age', 'rooms'"),
        (lambda: pipeline(transform(jnp.log), one_hot(), ridge()), "missing values in 'age', 'rooms'"),
        (lambda: pipeline(impute(), splines(columns="city"), ridge()), "text in 'city', which splines"),
        (lambda: pipeline(impute(columns="Age"), ridge()), "column 'Age'.*'age', 'city'"),
        (lambda: pipeline(impute(), standardize(), one_hot(columns="rooms"), ridge()), "levels of 'rooms'.*before"),
        (lambda: tabular(pipeline(pca(20), ridge())), "more components than the 9 columns"),
        (lambda: tabular(pipeline(polynomial(9), ridge())), "48,619 features"),
        (lambda: tabular(pipeline(transform(lambda x: x - x.mean(0)), ridge())), "depends on the other rows"),
        (lambda: tabular(pipeline(transform(np.log), ridge())), "jax.numpy"),
        (lambda: tabular(pipeline(transform(jnp.sum), ridge())), "a row for each row"),
        (lambda: splines([1, 3, 2]), "rising order"),
        (lambda: splines(2), "from 3"),
        (lambda: impute("mode"), "most_frequent"),
        (lambda: impute(columns=[True, False]), "names or positions"),
    ],
)
def test_refusals_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make().fit(KEY, FRAME, Y)


def test_coefficients_print_in_the_tables_units_or_say_that_they_are_not():
    x = {"age": np.array([20.0, 40, 60, 80])}
    printed = dict(line.split() for line in repr(tabular(ridge(0.0)).fit(KEY, x, x["age"])).splitlines()[2:])
    assert printed == {"(intercept)": "0", "age": "1"}
    curved = pipeline(standardize(), polynomial(), ridge()).fit(KEY, x, x["age"])
    assert "'age', 'age^2' are made from standardised columns" in repr(curved)


def test_a_dummy_has_no_power_whether_or_not_it_is_traced():
    x = np.c_[np.linspace(-1, 1, 20), np.arange(20) % 2]
    y, learner = x[:, 0] ** 2 + 3 * x[:, 1], pipeline(polynomial(), ridge(3.0))
    design = np.c_[x, x[:, 0] ** 2, x.prod(axis=1)]
    assert learner.fit(KEY, x, y)[0].names == (0, 1, "x0^2", "x0*x1")

    def fitted(x):
        return learner.predict(learner.fit(KEY, x, y), x)

    for found in (fitted(x), jax.jit(fitted)(x)):
        assert_allclose(found, clone(RIDGE).fit(design, y).predict(design), atol=1e-4)


def test_made_columns_have_names_of_their_own():
    assert one_hot().fit(KEY, {"c": ["a", "missing", None]}, [0, 0, 0]).names == ("c=a", "c=missing", "c=(no value)")
    x = {"a": [1.0, np.nan, 3.0], "a missing": [4, 5, 6]}
    assert impute(indicator=True).fit(KEY, x, [0, 0, 0]).names == ("a", "a missing (2)", "a missing")


def test_splines_of_mostly_zeros_take_knots_among_the_distinct_values():
    x = np.r_[np.zeros(70), np.repeat(np.arange(1.0, 16), 2)]
    weight = np.arange(100) < 96
    expected = np.quantile(np.unique(x[weight]), [0.05, 0.35, 0.65, 0.95])
    assert_allclose(splines().fit(KEY, x, x, weight).knots, [expected], rtol=1e-5)


def test_a_column_of_countless_levels_is_refused_even_by_name():
    with pytest.raises(ValueError, match="20,000 features, and its limit is 10,000"):
        one_hot(columns="id").fit(KEY, {"id": np.arange(20_000) / 2}, np.zeros(20_000))


def test_a_cox_model_prints_hazard_ratios_and_no_intercept():
    x, y = {"age": np.array([20.0, 40, 60, 80])}, [[4, 1], [2, 1], [1, 1], [3, 0]]
    _, heading, line = repr(tabular(learners.cox()).fit(KEY, x, y)).splitlines()
    assert heading.strip() == "log hazard ratio" and line.split()[0] == "age"
