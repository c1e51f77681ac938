import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.svm import LinearSVC

import jaxrisk
from jaxrisk import learners, losses, predict
from tests.helpers import KEY, classification, regression

X, CODES = classification(classes=3)
LEVELS = ["low", "mid", "high"]
TEXT = np.array(LEVELS)[CODES]
LDA = learners.lda(3)


@pytest.mark.parametrize("learner", [LDA, LinearDiscriminantAnalysis()], ids=["built-in", "host"])
def test_probabilities_and_labels_are_scikit_learns(learner):
    theirs = LinearDiscriminantAnalysis().fit(X, TEXT)
    for y, order in ((TEXT, [0, 1, 2]), (pd.Categorical(TEXT, LEVELS, ordered=True), [1, 2, 0])):
        model = jaxrisk.fit(KEY, learner, X, y)
        assert_allclose(predict(learner, model, X, kind="probabilities"), theirs.predict_proba(X)[:, order], atol=1e-4)
        assert_array_equal(predict(learner, model, X, kind="labels"), theirs.predict(X))
        assert_array_equal(np.array(model.labels if y is not TEXT else theirs.classes_), theirs.classes_[order])


def test_numeric_labels_pass_through_jit_and_text_is_refused_there():
    labels = jax.jit(lambda model, x: predict(LDA, model, x, kind="labels"))
    expected = LinearDiscriminantAnalysis().fit(X, 10 * CODES).predict(X)
    assert_array_equal(labels(LDA.fit(KEY, X, 10 * CODES), X), expected)
    with pytest.raises(ValueError, match="outside jit"):
        labels(LDA.fit(KEY, X, TEXT), X)


def test_your_own_classifier():
    shares = jaxrisk.Learner(
        lambda key, x, y, weight: jnp.log(weight @ jax.nn.one_hot(y, 2)), lambda model, x: jnp.tile(model, (len(x), 1))
    )
    model = shares.fit(KEY, np.zeros(4), ["ill", "well", "well", "well"])
    assert_allclose(predict(shares, model, [0.0], kind="probabilities"), [[0.25, 0.75]], 1e-6)
    assert predict(shares, model, [0.0], kind="labels").tolist() == ["well"]


def test_what_a_learner_cannot_give_is_refused():
    with pytest.raises(ValueError, match="margins"):
        predict(LinearSVC(), LinearSVC().fit(X, TEXT), X, kind="probabilities")
    with pytest.raises(ValueError, match="for classifiers"):
        predict(learners.ridge(), learners.ridge().fit(KEY, X, CODES), X, kind="labels")


def test_a_tuned_model_prints_its_winner():
    x, y = regression()
    frame = pd.DataFrame(x, columns=list("abc"))
    for names in (("<none>", "strong"), ("first", "second")):
        grid = dict(zip(names, (learners.ridge(0.0), learners.ridge(1e4)), strict=True))
        model = learners.pipeline(learners.standardize(), jaxrisk.tuned(grid, loss=losses.squared)).fit(KEY, frame, y)
        verdict, _, _, _, *rows = repr(pickle.loads(pickle.dumps(model))).splitlines()
        assert verdict == f"Tuned model: {names[0]} wins"
        assert_allclose([float(row.split()[1]) for row in rows], np.linalg.lstsq(np.c_[x, 0 * y + 1], y)[0][:3], 1e-3)
