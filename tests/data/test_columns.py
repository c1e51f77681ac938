"""A model remembers its columns, and still serves where the bare model did."""

import pickle
from collections import OrderedDict

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

import jaxrisk
from jaxrisk import learners, losses, plans
from tests.helpers import KEY, regression

X, Y = regression()
FRAME = pd.DataFrame(X, columns=["weight", "age", "dose"])
TURNED = FRAME[["dose", "weight", "age"]]
RIDGE = learners.ridge()
EXPECTED = Ridge().fit(X, Y).predict(X)


def columns_of(frame):
    return {name: np.asarray(frame[name]) for name in frame}


FORMS = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.DataFrame(columns_of(frame)),
    "lazy": lambda frame: pl.LazyFrame(columns_of(frame)),
    "arrow": lambda frame: pa.table(columns_of(frame)),
    "records": lambda frame: frame.to_records(index=False),
    "dict": columns_of,
    "ordered dict": lambda frame: OrderedDict(columns_of(frame)),
}


@pytest.mark.parametrize("fitted", FORMS)
def test_columns_go_by_name_from_any_form_to_any_other(fitted):
    model = pickle.loads(pickle.dumps(RIDGE.fit(KEY, FORMS[fitted](FRAME), Y)))
    for form in FORMS.values():
        assert_allclose(RIDGE.predict(model, form(TURNED.assign(note=1.0))), EXPECTED, atol=1e-5)
        with pytest.raises(ValueError, match="'age'"):
            RIDGE.predict(model, form(FRAME.rename(columns={"age": "Age"})))


def test_what_has_no_names_goes_by_position():
    model = RIDGE.fit(KEY, FRAME, Y)
    for x in (X, pd.DataFrame(X), TURNED.assign(city="Oslo")):
        assert_allclose(RIDGE.predict(model, x), EXPECTED, atol=1e-5)
    assert_allclose(jax.jit(RIDGE.predict)(model, columns_of(TURNED)), EXPECTED, atol=1e-5)
    assert_allclose(RIDGE.predict(RIDGE.fit(KEY, pd.DataFrame(X), Y), pd.DataFrame(X)[[2, 0, 1]]), EXPECTED, atol=1e-5)
    assert type(RIDGE.fit(KEY, X, Y)).__name__ == "Linear"


def test_a_table_inside_a_tree():
    model = RIDGE.fit(KEY, {"table": FRAME[["weight", "age"]], "other": X[:, 2]}, Y)
    assert_allclose(RIDGE.predict(model, {"table": TURNED, "other": X[:, 2]}), EXPECTED, atol=1e-5)


def test_columns_of_one_name_cannot_be_matched():
    model = RIDGE.fit(KEY, FRAME.set_axis(list("aab"), axis=1), Y)
    assert_allclose(RIDGE.predict(model, FRAME.set_axis(list("aab"), axis=1)), EXPECTED, atol=1e-5)
    with pytest.raises(ValueError, match="several columns are named 'a'"):
        RIDGE.predict(model, FRAME.set_axis(list("aba"), axis=1))


def test_evaluate_lines_up_x_and_y():
    y = pd.DataFrame({"up": Y, "down": -3 * Y})
    result = jaxrisk.evaluate(RIDGE, RIDGE.fit(KEY, FRAME, y), TURNED, y[["down", "up"]], loss=losses.squared)
    assert_allclose(result.risk, 5 * np.mean((Y - EXPECTED) ** 2), rtol=1e-5)


@pytest.mark.slow
def test_every_model_that_a_result_holds_remembers():
    options, one = {"loss": losses.squared}, {"ridge": RIDGE}
    result = jaxrisk.bootstrap_risk(KEY, RIDGE, FRAME, Y, plan=plans.Bootstrap(3), keep="models", **options)
    models = [result.model, jax.tree.map(lambda leaf: leaf[0], result.models)]
    models += [choose(KEY, one, FRAME, Y, **options).model for choose in (jaxrisk.select, jaxrisk.holdout)]
    for model in models:
        assert_allclose(RIDGE.predict(model, TURNED), X @ model.coef + model.intercept, atol=1e-5)


@pytest.mark.parametrize("width", [2, 4])
def test_select_features_knows_the_number_of_columns(width):
    screened = learners.pipeline(learners.select_features(2), RIDGE)
    for learner in (screened, jaxrisk.averaged({"only": screened}, weights=[1])):
        with pytest.raises(ValueError, match=f"x has {width} columns, but the model was fitted on 3"):
            learner.predict(learner.fit(KEY, X, Y), np.ones((5, width)))


def test_a_model_of_a_table_stands_in_for_the_bare_one():
    own = jaxrisk.Learner(lambda key, x, y, weight: (weight * y) @ x, lambda model, x: x @ model)
    coef, bare = own.fit(KEY, FRAME, Y), Y @ X
    assert_allclose(own.predict(coef, TURNED), X @ bare, rtol=1e-4)
    for use in (lambda c: X @ c, lambda c: jnp.asarray(X) @ c, lambda c: 1 - 2 * abs(-c) ** 2, jnp.sum, list, len):
        assert_allclose(use(coef), use(bare), rtol=1e-4)
    assert f"{learners.constant().fit(KEY, FRAME, Y):.3f}" == f"{Y.mean():.3f}"
    scaler, linear = model = learners.pipeline(learners.standardize(), RIDGE).fit(KEY, FRAME, Y)
    assert isinstance(model, tuple) and isinstance(model, jaxrisk.Model)
    assert_allclose(linear.intercept + scaler.mean, Y.mean() + X.mean(axis=0), atol=1e-5)


def test_flax_takes_it_for_its_parameters():
    layer = nn.Dense(1, use_bias=False)
    own = jaxrisk.Learner(lambda key, x, y, weight: {"kernel": (weight @ x)[:, None]}, lambda model, x: x)
    assert_allclose(layer.apply({"params": own.fit(KEY, FRAME, Y)}, X)[:, 0], X @ X.sum(axis=0), rtol=1e-3)


def test_arrow_batches_go_by_name_and_a_stored_index_is_no_feature():
    stored = pa.Table.from_pandas(FRAME.set_axis(np.argsort(np.argsort(Y))))
    assert stored.num_columns == 4
    for table in (stored, stored.to_batches()[0], pl.from_arrow(stored)):
        model = RIDGE.fit(KEY, table, Y)
        assert_allclose(RIDGE.predict(model, pa.RecordBatch.from_pandas(TURNED)), EXPECTED, atol=1e-4)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
def test_row_numbers_saved_to_a_csv_file_are_refused(read_csv, tmp_path):
    FRAME.to_csv(tmp_path / "table.csv")
    with pytest.raises(ValueError, match="looks like row numbers"):
        RIDGE.fit(KEY, read_csv(tmp_path / "table.csv"), Y)


def test_the_winner_inside_a_tuned_model_remembers_the_columns():
    model = jaxrisk.tuned({"only": RIDGE}, loss=losses.squared).fit(KEY, FRAME, Y)
    assert_allclose(RIDGE.predict(model.model, TURNED), EXPECTED, atol=1e-4)


def test_an_array_for_a_model_of_a_dict():
    scaled, data = learners.pipeline(learners.standardize(), RIDGE), dict(FRAME.items())
    with pytest.raises(ValueError, match=r"need names.*'age', 'dose', 'weight'"):
        RIDGE.predict(RIDGE.fit(KEY, data, Y), X)
    with pytest.raises(ValueError, match="arranged as"):
        scaled.predict(scaled.fit(KEY, FRAME, Y), tuple(data.values()))


def test_an_index_may_have_gaps():
    index = pd.Index([pd.NA, *map(str, range(39))], dtype="string")
    model = RIDGE.fit(KEY, FRAME.set_axis(index), pd.Series(Y, index))
    assert_allclose(RIDGE.predict(model, X), EXPECTED, atol=1e-4)
