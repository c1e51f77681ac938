"""The steps that multiply columns and encode categories by their targets."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import TargetEncoder

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import interactions, one_hot, pipeline, standardize, target_encode
from tests.helpers import KEY, near

TABLE = pd.DataFrame({"age": [30.0, 40, 50, 60], "sex": list("fmfm"), "stage": list("aabc")})


def test_a_categorical_columns_name_stands_for_its_dummies():
    learner = pipeline(one_hot(), standardize(columns="stage"), interactions(["age", "sex"], ["sex", "stage"]))
    model = learner.fit(KEY, TABLE)
    assert_allclose(model[1].scale, [1, 1, 1, 0.5, 0.433, 0.433], rtol=1e-3)
    found = pd.DataFrame(np.asarray(learner.predict(model, TABLE)), columns=model[2].names)
    assert len(found.columns) == 6 + 5 + 6
    for name in found.columns[6:]:
        assert_allclose(found[name], found[name.split("*")].prod(axis=1), rtol=1e-6)


@pytest.mark.parametrize(("sides", "message"), [(("age", "sex"), "one_hot"), (("age", "age"), "polynomial")])
def test_interactions_that_make_no_sense_are_refused(sides, message):
    with pytest.raises(ValueError, match=message):
        interactions(*sides).fit(KEY, TABLE)


def levels(rows, count, effect, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(count, size=rows)
    y = effect * rng.normal(size=count)[codes] + rng.normal(size=rows)
    return pd.DataFrame({"zip": np.char.add("z", codes.astype(str))}), y


@pytest.mark.parametrize("kind", ["text", "numbers"])
def test_the_encodings_are_scikit_learns_at_the_smoothing_that_the_variances_give(kind):
    x, y = levels(6000, 600, 0.5)
    x = x if kind == "text" else x.assign(zip=x.zip.str[1:].astype(int) * 3)
    step = target_encode(columns="zip")
    model = step.fit(KEY, x, y)
    (smoothing,) = map(float, model.smoothing[0])
    assert smoothing == near(1 / 0.5**2, rel=0.2)
    new = pd.concat([x[:50], pd.DataFrame({"zip": ["new" if kind == "text" else 1]})], ignore_index=True)
    assert_allclose(step.predict(model, new), TargetEncoder(smooth=smoothing).fit(x, y).transform(new), atol=1e-5)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_column_of_noise_gains_nothing_under_the_bootstrap(grouped):
    x, y = levels(1200, 300, 0.0)
    groups = np.arange(1200) // 3 if grouped else None
    rows = 3 * groups if grouped else slice(None)  # A group is three copies of one row.
    learner = pipeline(target_encode(), standardize(), learners.logistic())
    x, y = x.iloc[rows].reset_index(drop=True), y[rows] > 0
    found = jaxrisk.validate(KEY, learner, x, y, loss=losses.auc, plan=plans.Bootstrap(30, groups=groups))["auc"]
    assert abs(found.out_of_bag - 0.5) < 0.05 and abs(found.corrected - 0.5) < 0.06
    assert np.mean(found.replicates.train) < 0.6  # Encoded by their own targets, they would reach 0.85.


def test_a_real_effect_is_found_for_three_classes():
    x, y = levels(3000, 100, 2.0)
    learner = pipeline(target_encode(), learners.logistic(100.0, classes=3))
    result = jaxrisk.cross_validate(KEY, learner, x, np.digitize(y, [-1, 1]), loss=losses.zero_one, plan=plans.KFold(3))
    assert result.risk < 0.35
