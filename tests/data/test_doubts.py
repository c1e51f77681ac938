"""Input that is plain is read rightly, and input that could mean two things is refused."""

import unicodedata

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, regression

X, Y = regression(60)
RIDGE = learners.ridge()
LEVELS = ["low", "mid", "high"]
CODES = np.repeat([0, 1, 2], [30, 20, 10])
GRADES = pd.Categorical.from_codes(CODES, LEVELS, ordered=True)
ORDERED = {
    "categorical": GRADES,
    "series": pd.Series(GRADES),
    "frame": pd.DataFrame({"grade": GRADES}),
    "enum": pl.Series(list(GRADES), dtype=pl.Enum(LEVELS)),
    "arrow": pa.array(GRADES),
    "arrow-backed": pd.Series(pa.array(GRADES), dtype=pd.ArrowDtype(pa.array(GRADES).type)),
}


def shares(classes, y):
    model = learners.constant(classes).fit(KEY, X, y)
    return dict(zip(model.labels, np.rint(60 * np.exp(model.value)).tolist(), strict=True))


@pytest.mark.parametrize("y", ORDERED.values(), ids=list(ORDERED))
def test_labels_keep_a_declared_order(y):
    for classes in (3, tuple(LEVELS), sorted(LEVELS)):
        assert list(shares(classes, y).items()) == [("low", 30), ("mid", 20), ("high", 10)]
    with pytest.raises(ValueError, match="Make them agree"):
        shares(("mid", "low", "high"), y)


def test_classes_that_were_written_out_keep_their_order():
    text = np.array(GRADES)
    assert list(shares(LEVELS, text).items()) == [("low", 30), ("mid", 20), ("high", 10)]
    assert list(shares(pd.unique(text), text)) == sorted(LEVELS)
    assert list(shares((2, 1, 0), CODES)) == [0, 1, 2]


def test_an_unused_level_keeps_its_code_for_your_own_learner():
    mean = jaxrisk.Learner(lambda key, x, y, weight: weight @ y / weight.sum(), lambda model, x: model + x[:, 0])
    ends = pd.Categorical.from_codes(2 * (CODES > 0), LEVELS, ordered=True)
    assert float(mean.fit(KEY, X, ends)) == pytest.approx(1)
    assert list(shares(2, ends)) == ["low", "high"] and list(shares(3, ends)) == LEVELS


def test_the_positive_class_is_the_later_one_and_a_model_keeps_its_own_order():
    y = pd.Categorical.from_codes(1 * (CODES > 1), ["well", "ill"], ordered=True)
    majority = learners.constant(2)
    result = jaxrisk.evaluate(majority, majority.fit(KEY, X, y), X, y, loss=losses.recall)
    assert result.risk == 0 and "positive class 'ill'" in repr(result)
    of_text = majority.fit(KEY, X, np.array(y))
    assert jaxrisk.evaluate(majority, of_text, X, y, loss=losses.zero_one).risk == pytest.approx(1 / 6)


def test_dummies_and_periods_follow_a_declared_order():
    step = learners.one_hot(drop_first=True)
    for grade in (GRADES, pd.Categorical.from_codes(CODES, [3, 1, 2], ordered=True)):
        expected = pd.get_dummies(pd.DataFrame({"grade": grade}), prefix_sep="=", drop_first=True)
        model = step.fit(KEY, {"grade": grade}, Y)
        assert model.names == tuple(expected)
        assert_allclose(step.predict(model, {"grade": list(grade)}), expected)
    train, test = plans.TimeSeries(2, groups=GRADES[::-1]).splits(KEY, 60)
    assert train.sum(axis=1).tolist() == [30, 50] and test.sum(axis=1).tolist() == [20, 10]


def test_rows_that_were_dropped_apart_are_refused():
    x, y = pd.DataFrame(X), pd.Series(Y)
    with pytest.raises(ValueError, match="row 0 is 1 in one and 0 in the other"):
        RIDGE.fit(KEY, x.drop(0), y.drop(59))
    with pytest.raises(ValueError, match=r"indexes of x\['a'\] and x\['b'\] differ"):
        RIDGE.predict(RIDGE.fit(KEY, {"a": y, "b": y}, Y), {"a": y, "b": y[::-1]})


def test_a_lazy_frame_must_promise_its_order():
    table = pl.LazyFrame({"key": np.arange(60), "a": Y})
    for query in (table.group_by("key").mean(), table.unique("key"), table.join(table.select("key"), on="key")):
        with pytest.raises(ValueError, match="Collect the query once"):
            RIDGE.fit(KEY, query.select("a"), query.select(y="a"))
    query = table.group_by("key", maintain_order=True).mean()
    assert_allclose(learners.ridge(0.0).fit(KEY, query.select("a"), query.select(y="a")).coef, 1, rtol=1e-5)


def test_a_named_index_that_arrow_stored_is_no_feature():
    frame = pd.DataFrame(X, pd.Index(np.argsort(np.argsort(Y)), name="visit"), list("abc"))
    for learner in (learners.ridge(0.0), LinearRegression()):
        model = jaxrisk.fit(KEY, learner, pa.Table.from_pandas(frame), Y)
        found = jaxrisk.evaluate(learner, model, pa.Table.from_pandas(frame), Y, loss=losses.r2).risk
        assert found == pytest.approx(LinearRegression().fit(X, Y).score(X, Y), rel=1e-4)


@pytest.mark.parametrize("name", ["Unnamed: 0.1", "index", "rownames", "X", "id", "patient_id", "PassengerId"])
def test_row_numbers_are_no_feature(name):
    for learner in (RIDGE, learners.tabular(RIDGE)):
        with pytest.raises(ValueError, match=rf"x\['{name}'\] looks like row numbers"):
            learner.fit(KEY, pd.DataFrame({"a": X[:, 0], name: np.arange(1, 61)}), Y)


def test_features_that_only_share_the_name_or_the_values_of_row_numbers_are_taken():
    x = pd.DataFrame({"index": X[:, 0], "day": np.arange(60), "ward_id": np.arange(60) % 7})
    assert_allclose(learners.ridge(0.0).fit(KEY, x, Y).coef, LinearRegression().fit(x, Y).coef_, rtol=1e-3)


def test_ids_and_labels_in_two_spellings_are_refused():
    ids = ["P7", "p7 ", "P8"] * 20
    for call in (lambda ids: plans.KFold(2, groups=ids), lambda ids: plans.KFold(2, strata=ids)):
        with pytest.raises(ValueError, match=r"'P7', 'p7 '.*categorical type"):
            call(ids)
    assert len(plans.LeaveOneOut(groups=pd.Categorical(ids)).splits(KEY, 60).test) == 3
    with pytest.raises(ValueError, match="'Yes ', 'yes'"):
        shares(3, ["yes", "Yes ", "no"] * 20)
    with pytest.raises(ValueError, match=r"y\[1\] is blank"):
        shares(3, ["yes", "", "no"] * 20)
    step = learners.one_hot()
    with pytest.raises(ValueError, match="'p8', 'P8'"):
        step.predict(step.fit(KEY, {"id": ["P7", "P8"] * 30}, Y), {"id": ["p8"]})


@pytest.mark.parametrize("y", [["yes"] * 60, np.zeros(60, int), np.ones(60, bool)])
def test_one_label_is_no_classification(y):
    with pytest.raises(ValueError, match="two or more labels"):
        jaxrisk.cross_validate(KEY, learners.logistic(), X, y, loss=losses.log_loss)


@pytest.mark.parametrize("variant", [unicodedata.normalize("NFD", "Zürich"), "\uff3aürich"])
def test_text_that_only_unicode_tells_apart_is_one_level(variant):
    clean = ["Zürich", "m²"] * 30
    mixed = [variant, *clean[1:]]
    step = learners.one_hot()
    for fitted, new in ((mixed, clean), (clean, mixed)):
        model = step.fit(KEY, {"city": fitted}, Y)
        assert model.names == ("city=Zürich", "city=m²")
        assert_allclose(step.predict(model, {"city": new}), pd.get_dummies(clean))
    assert shares(2, mixed) == {"Zürich": 30, "m²": 30}
    assert len(plans.LeaveOneOut(groups=mixed).splits(KEY, 60).test) == 2


def test_levels_of_mixed_types_are_known_without_the_text():
    step = learners.one_hot()
    model = step.fit(KEY, {"children": pd.Categorical([1, 2, "3+"] * 20)}, Y)
    for new in (pd.Categorical([2, 1]), [2, 1], [2.0, 1.0]):
        assert step.predict(model, {"children": new}).tolist() == [[0, 1, 0], [1, 0, 0]]


def test_strata_of_single_rows_are_refused_where_they_would_stop_the_shuffling():
    rare = [f"class {i if i < 15 else 99}" for i in range(60)]
    assert plans.KFold(3, strata=rare).splits(KEY, 60).test.sum(axis=1).tolist() == [20] * 3
    for make, strata in ((plans.Bootstrap, rare), (plans.KFold, [f"row {i}" for i in range(60)])):
        with pytest.raises(ValueError, match="stratum of one row"):
            make(3, strata=strata)


def test_absurd_numbers_of_classes_are_refused():
    with pytest.raises(ValueError, match="up to 10,000 classes"):
        learners.logistic(classes=10**6)
    with pytest.raises(ValueError, match="3 labels in 60 rows"):
        learners.logistic(classes=5000).fit(KEY, X, CODES)


@pytest.mark.parametrize(
    "learner", [RIDGE, learners.tabular(RIDGE), LinearRegression()], ids=["ridge", "tabular", "host"]
)
def test_rounding_is_judged_against_the_residuals(learner):
    rng = np.random.default_rng(0)
    departure = 1.7e9 + rng.uniform(0, 3e7, 60).round()
    delay = 3600 + 30 * rng.normal(size=60)
    for x in (departure[:, None], pd.DataFrame({"departure": departure.astype(int)})):
        with pytest.raises(ValueError, match=r"float32 would ruin the residuals.*Subtract an offset"):
            jaxrisk.fit(KEY, learner, x, departure + delay)
    jaxrisk.fit(KEY, learner, departure[:, None], departure + 1e4 * delay)
