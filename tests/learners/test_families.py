"""Further linear families on real tables, against statsmodels and scikit-learn."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, TweedieRegressor
from sklearn.preprocessing import scale
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxrisk
from jaxrisk import learners, losses, plans
from jaxrisk.learners import glm, impute, one_hot, pipeline, standardize
from tests.helpers import KEY, load, member, sklearn_fits

PLAN, slow = plans.Bootstrap(4), pytest.mark.slow
_visits = sm.datasets.randhie.load_pandas().data.iloc[::40]
X, VISITS = _visits[["lncoins", "idp", "lpi", "physlm", "disea", "hlthg"]].to_numpy(), _visits.mdvis.to_numpy(float)
YEARS = np.random.default_rng(0).uniform(0.2, 3, len(X))
TABLE = pd.DataFrame(X, columns=list("abcdef")).assign(years=YEARS)[[*"ab", "years", *"cdef"]]
COUNTS = np.random.default_rng(1).poisson(VISITS * YEARS).astype(float)


def samples(n):
    return [np.repeat(np.arange(n), row) for row in np.asarray(PLAN.splits(KEY, n).train, int)]


def fits(learner, x, y, loss=losses.squared):
    """The predictions of each replicate's model, then those of the one on all rows."""
    result = jaxrisk.bootstrap_risk(KEY, learner, x, y, loss=loss, plan=PLAN, keep="models")
    models = [*(member(result.models, b) for b in range(4)), result.model]
    found = np.stack([learner.predict(model, x) for model in models])
    assert_allclose(result.replicates.full, [np.mean(loss(each, np.asarray(y))) for each in found[:4]], rtol=1e-3)
    return found


@pytest.mark.parametrize("power", [1.5, pytest.param(1.0, marks=slow), pytest.param(2.0, marks=slow)])
def test_tweedie(power):
    y = 1000 * (VISITS + (power == 2))
    theirs = TweedieRegressor(power=power, alpha=0.5, link="log", solver="newton-cholesky", tol=1e-9)
    expected = [fit.predict(X) for fit in sklearn_fits(theirs, X, y, PLAN.splits(KEY, len(y)))]
    assert_allclose(fits(glm("tweedie", 0.5, power=power), X, y)[:4], expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "family"),
    [
        ("poisson", {}, sm.families.Poisson()),
        pytest.param("negative_binomial", {"dispersion": 1.3}, sm.families.NegativeBinomial(alpha=1.3), marks=slow),
    ],
)
def test_exposure_with_its_criteria(name, options, family):
    learner, design = glm(name, 0.0, exposure="years", **options), sm.add_constant(X)
    theirs = [sm.GLM(COUNTS[r], design[r], family, exposure=YEARS[r]).fit() for r in (*samples(len(X)), slice(None))]
    assert_allclose(fits(learner, TABLE, COUNTS), [fit.predict(design, exposure=YEARS) for fit in theirs], rtol=2e-3)
    candidates = {"bare": learner, "scaled": pipeline(learners.standardize(), learner)}
    criteria = jaxrisk.information_criteria(KEY, candidates, TABLE, COUNTS)
    for own in candidates:
        assert_allclose([criteria.aic[own], criteria.bic[own]], [theirs[-1].aic, theirs[-1].bic_llf], atol=0.05)


@slow
def test_steps_leave_the_exposure_alone():
    table = TABLE.assign(b=np.where(TABLE.b > 0, "yes", "no"), c=TABLE.c.mask(np.arange(len(X)) % 9 == 0))
    scaled, coded = [impute(), standardize(), one_hot()], [impute(), one_hot()]
    for steps, further in ((scaled, []), (coded, [learners.select_features(7)])):
        found = fits(pipeline(*steps, *further, glm("poisson", 0.05, exposure="years")), table, COUNTS)[-1]
        features = pipeline(*steps)
        made = features.predict(features.fit(KEY, table.drop(columns="years")), table)
        theirs = sm.GLM(COUNTS, sm.add_constant(np.asarray(made, float)), sm.families.Poisson(), exposure=YEARS)
        expected = theirs.fit_regularized(alpha=np.r_[0, np.full(7, 0.05)], L1_wt=0).predict()
        assert_allclose(found, expected, rtol=5e-3)
    model = pickle.loads(pickle.dumps(learners.tabular(glm(exposure="years")).fit(KEY, table, COUNTS)))
    assert "b=yes" in repr(model) and "years" not in repr(model) and model[-1].coef.shape == (7,)


def test_an_exposure_that_is_none_is_refused():
    with pytest.raises(ValueError, match="'years' is 0 in row 3"):
        glm(exposure="years").fit(KEY, TABLE.assign(years=1.0 * (np.arange(len(X)) != 3)), COUNTS)
    with pytest.raises(ValueError, match="column 'months'"):
        glm(exposure="months").fit(KEY, TABLE, COUNTS)
    with pytest.raises(ValueError, match="name or the position of a column"):
        glm(exposure=YEARS)
    with pytest.raises(ValueError, match="power is for the family 'tweedie'"):
        glm("poisson", power=1.5)


@slow
def test_an_l1_penalty():
    x = scale(X)
    model = glm("poisson", 0.3, l1_ratio=0.8).fit(KEY, x, VISITS)
    theirs = sm.GLM(VISITS, sm.add_constant(x), sm.families.Poisson())
    expected = theirs.fit_regularized(alpha=np.r_[0, np.full(6, 0.3)], L1_wt=0.8, cnvrg_tol=1e-10, maxiter=500).params
    assert_allclose(np.r_[model.intercept, model.coef], expected, atol=1e-3)
    assert np.array_equal(model.coef == 0, expected[1:] == 0) and (expected == 0).any()
    assert_allclose(
        np.log(fits(glm("poisson", 0.3, l1_ratio=0.8), x, VISITS)[-1]), sm.add_constant(x) @ expected, atol=3e-3
    )


def test_logistic_with_a_penalty_for_each_feature():
    x, y = load("breast_cancer", scaled=True)
    C = np.logspace(-3, 1, 30)
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(x * C**0.5, y)
    assert_allclose(np.diff(learners.logistic(C).fit(KEY, x, y).coef).ravel(), theirs.coef_[0] * C**0.5, atol=2e-3)


def test_ordinal():
    votes = sm.datasets.anes96.load_pandas().data.iloc[:400]
    x, y = votes[["selfLR", "age", "educ", "income"]].to_numpy() + np.array([0, 1900, 0, 0]), votes.PID.to_numpy(int)
    found, centred = fits(learners.ordinal(classes=7), x, y, losses.log_loss), scale(x)
    for logits, rows in zip(found, [*samples(400), slice(None)], strict=True):
        fit = OrderedModel(y[rows], centred[rows], distr="logit").fit(method="newton", disp=0)
        assert_allclose(np.exp(logits), fit.predict(centred), atol=5e-4)
    model = learners.ordinal(classes=7).fit(KEY, x, y)
    assert_allclose(jax.nn.sigmoid(model.thresholds - x[0] @ model.coef), np.exp(found[-1, 0]).cumsum()[:-1], atol=1e-3)


@slow
@pytest.mark.parametrize("absent", [0, 1, 3])
def test_ordinal_without_one_of_its_classes(absent):
    y = np.minimum(VISITS, 3).astype(int)
    keeps = y != absent
    learner = learners.ordinal(classes=4)
    chances = np.exp(learner.predict(learner.fit(KEY, X, y, keeps), X))
    fit = OrderedModel(y[keeps], X[keeps], distr="logit").fit(method="newton", disp=0)
    assert_allclose(chances, np.insert(fit.predict(X), absent, 0, axis=1), atol=5e-4)


def test_ordinal_does_not_guess_the_order_of_text():
    y = np.array(["low", "mid", "high"])[np.minimum(VISITS, 2).astype(int)]
    for classes in (3, np.unique(y)):
        with pytest.raises(ValueError, match="with no order"):
            learners.ordinal(classes=classes).fit(KEY, X, y)
