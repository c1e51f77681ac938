"""Tables with text and gaps, as each library holds them, and text that is not what it seems."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import cross_val_score

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, messy_table

FRAME, Y = messy_table()
CSV = FRAME.to_csv(index=False).encode()
LEARNER = learners.tabular(learners.ridge())


@pytest.fixture(scope="module")
def model():
    return LEARNER.fit(KEY, FRAME, Y)


FORMS = {
    "read_csv": lambda: pd.read_csv(io.BytesIO(CSV)),
    "nullable": lambda: FRAME.convert_dtypes(),
    "arrow-backed": lambda: pd.read_csv(io.BytesIO(CSV), dtype_backend="pyarrow"),
    "categorical": lambda: FRAME.astype(
        {"city": pd.CategoricalDtype(["Quito", "unused", "Oslo", "Lima", "Bern", "Accra"])}
    ),
    "objects": lambda: FRAME.astype(object),
    "polars": lambda: pl.read_csv(CSV),
    "polars categorical": lambda: pl.read_csv(CSV, schema_overrides={"city": pl.Categorical}),
    "lazy": lambda: pl.read_csv(CSV).lazy(),
    "arrow": lambda: pa.csv.read_csv(io.BytesIO(CSV), convert_options=pa.csv.ConvertOptions(strings_can_be_null=True)),
    "arrow dictionary": lambda: pa.Table.from_pandas(FRAME.astype({"city": "category"})),
    "dict of lists": lambda: FRAME.to_dict("list"),
    "array of objects": lambda: FRAME.to_numpy(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=list(FORMS))
def test_every_form_of_a_table_gives_one_model(model, form):
    expected = LEARNER.predict(model, FRAME)
    assert_allclose(LEARNER.predict(LEARNER.fit(KEY, form(), Y), form()), expected, atol=1e-4)
    assert_allclose(LEARNER.predict(model, form()), expected, atol=1e-4)


def test_new_rows_may_be_reordered_and_have_new_gaps_and_levels(model):
    new = pd.DataFrame(
        {"smokes": [True], "rooms": [None], "income": [np.nan], "city": ["Hanoi"], "age": [40], "x": ["?"]}
    )
    (_, scaler, encoder, linear), filled = model, [40, FRAME.income.median(), FRAME.rooms.median(), 1]
    coef = dict(zip(encoder.names, linear.coef, strict=True))
    numbers = (filled - np.delete(scaler.mean, 1)) / np.delete(scaler.scale, 1)
    expected = linear.intercept + numbers @ [coef[name] for name in FRAME.columns.drop("city")]
    assert_allclose(LEARNER.predict(pickle.loads(pickle.dumps(model)), new), [expected], atol=1e-4)
    assert_allclose(
        jaxrisk.evaluate(LEARNER, model, pd.concat([new] * 2), [0, 1], loss=losses.absolute).risk,
        np.abs(expected - np.r_[0, 1]).mean(),
        atol=1e-4,
    )


def test_new_rows_that_do_not_fit_are_refused(model):
    for new, message in [
        (FRAME.drop(columns="city"), "lacks 'city'"),
        (FRAME.assign(city=3), r"x\['city'\] holds numbers"),
        (FRAME.assign(income="high"), r"x\['income'\]\[0\] is 'high'"),
    ]:
        with pytest.raises(ValueError, match=message):
            LEARNER.predict(model, new)
    learner, whole = learners.pipeline(learners.one_hot(), learners.ridge()), FRAME[["city", "income"]]
    with pytest.raises(ValueError, match="missing values in 'income'"):
        learner.predict(learner.fit(KEY, whole, Y), whole.assign(income=np.nan))


def with_cell(value, row=7):
    return [value if place == row else f"{number:.1f}" for place, number in enumerate(FRAME.income)]


@pytest.mark.parametrize(
    ("cells", "offender"),
    [
        (with_cell("#DIV/0!"), r"\[7\] is '#DIV/0!'"),
        (with_cell("about 30"), r"\[7\] is 'about 30'"),
        (with_cell("euro", 0), r"\[0\] is 'euro'"),
        (with_cell("<5"), r"\[7\] is '<5'"),
        ([cell.replace(".", ",") for cell in with_cell("1.5", 0)], r"\[0\] is '1,5'"),
        ([f"${cell}" for cell in with_cell("1.5", 0)], r"\[0\] is '\$1.5'"),
        ([f"{cell} kg" for cell in with_cell("1.5", 0)], r"\[0\] is '1.5 kg'"),
        (["0", "1", "?", "1"] * 30, r"\[2\] is '\?'"),
    ],
)
def test_numbers_that_arrived_as_text_are_refused_with_the_cell(cells, offender):
    for learner in (LEARNER, learners.ridge()):
        with pytest.raises(ValueError, match=r"x\['income'\]" + offender):
            learner.fit(KEY, pd.DataFrame({"income": cells}), Y)


def test_such_a_column_is_taken_if_the_user_says_that_it_holds_categories():
    x = pd.DataFrame({"stage": ["1", "2", "3", "3b"] * 30})
    for step, table in [(learners.one_hot(columns="stage"), x), (learners.one_hot(), x.astype("category"))]:
        assert step.fit(KEY, table, Y).names == ("stage=1", "stage=2", "stage=3", "stage=3b")


def test_bands_are_categories():
    assert learners.one_hot().fit(KEY, {"age": ["<40", "40-60", ">60"] * 40}, Y).names == (
        "age=40-60",
        "age=<40",
        "age=>60",
    )


def test_spans_of_years_are_no_dates():
    assert len(learners.one_hot().fit(KEY, {"built": ["1960-64", "1965-69"] * 60}, Y).names) == 2


def test_categories_of_any_objects_are_known_again():
    x, step = pd.DataFrame({"band": pd.cut(FRAME.income, 3)}), learners.one_hot()
    assert_allclose(np.sort(step.predict(step.fit(KEY, x, Y), x).sum(0)), np.sort(x.band.value_counts()))


def test_numeric_categories_are_encoded():
    x = pd.DataFrame({"dose": pd.Categorical([10, 20, None, 40] * 30)})
    assert LEARNER.fit(KEY, x, Y)[2].names == ("dose=10", "dose=20", "dose=40")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["Oslo", "oslo ", "Bern"] * 40, r"x\['note'\] has values that differ only in case or spaces.*'Oslo', 'oslo '"),
        ([f"2024-03-{day:02}" for day in range(1, 13)] * 10, r"x\['note'\] looks like dates"),
        ([f"patient {chr(65 + i % 26)}{i}" for i in range(120)], r"x\['note'\] has 120 levels in 120 rows"),
    ],
)
def test_doubtful_levels_need_a_categorical_type(cells, message):
    with pytest.raises(ValueError, match=message):
        learners.one_hot().fit(KEY, {"note": cells}, Y)
    assert len(learners.one_hot().fit(KEY, {"note": pd.Categorical(cells)}, Y).names) == len(set(cells))


def test_dates_and_thousands_of_levels_are_refused_by_name():
    days = pd.date_range("2020-01-01", periods=3000)
    for cells, message in [
        (days, r"x\['key'\] holds dates"),
        (days.tz_localize("UTC"), r"x\['key'\] holds.*date"),
        (days.date, r"x\['key'\] holds.*date"),
        ([f"id-{i}x" for i in range(3000)], r"x\['key'\] has 3,000 levels"),
    ]:
        with pytest.raises(ValueError, match=message):
            LEARNER.fit(KEY, pd.DataFrame({"key": cells}), np.zeros(3000))


@pytest.mark.parametrize(("name", "step"), [("age", "impute"), ("city", "one_hot")])
def test_a_learner_without_steps_names_the_one_to_add(name, step):
    with pytest.raises(ValueError, match=f"{name}.*{step}"):
        learners.ridge().fit(KEY, FRAME[[name]].head(2 if name == "city" else None), Y[: 2 if name == "city" else None])


def test_the_baseline_stands_beside_a_learner_of_tables():
    x, y = pd.DataFrame({"ward": list("abca") * 3, "age": [1.0, np.nan, 3.0] * 4}), np.arange(12.0)
    candidates = {"mean": learners.constant(), "ridge": learners.tabular(learners.ridge())}
    result = jaxrisk.select(0, candidates, x, y, loss=losses.squared, plan=jaxrisk.plans.LeaveOneOut())
    assert result.risks["mean"] == pytest.approx(y.var() * (12 / 11) ** 2)


@pytest.mark.parametrize("x", [FRAME, FRAME.to_numpy()], ids=["frame", "array"])
def test_the_baseline_takes_text_and_gaps(x):
    baseline = learners.constant()
    result = jaxrisk.cross_validate(KEY, baseline, x, Y, loss=losses.squared, plan=plans.KFold(5, shuffle=False))
    expected = -cross_val_score(DummyRegressor(), x, Y, scoring="neg_mean_squared_error")
    assert_allclose(result.replicates.test, expected, 1e-5)
    assert_allclose(baseline.predict(baseline.fit(KEY, x, Y + 5), x[:3]), [Y.mean() + 5] * 3, 1e-5)


def test_one_row_as_a_series_is_named(model):
    numbers = FRAME.select_dtypes("number").fillna(0)
    for learner, fitted, x in [
        (LEARNER, model, FRAME),
        (ridge := learners.ridge(), ridge.fit(KEY, numbers, Y), numbers),
    ]:
        with pytest.raises(ValueError, match=r"one row as a series.*x.iloc\[\[0\]\]"):
            learner.predict(fitted, x.iloc[0])


def test_the_model_of_another_learner_is_named(model):
    with pytest.raises(AttributeError, match="Did another learner fit this model"):
        learners.ridge().predict(model, FRAME)
