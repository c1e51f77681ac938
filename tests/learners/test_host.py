"""Estimators of scikit-learn and XGBoost, against a plain loop over the same samples."""

import gc
import os
import pickle
import subprocess
import sys
import weakref

import jax
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xgboost
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier, VotingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, KFold
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxrisk
from jaxrisk import RiskWarning, Run, learners, losses, plans
from tests.helpers import KEY, classification, messy_table, regression, sklearn_fits

X, Y = regression()
FRAME, VALUES = messy_table()
DIED = np.where(VALUES > 0.5, "yes", "no")
PLAN, HERE, slow = plans.Bootstrap(6), Run(jobs=1), pytest.mark.slow
ENCODER = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]), remainder=SimpleImputer())
FOREST = make_pipeline(ENCODER, RandomForestClassifier(10, random_state=0, class_weight={"no": 1, "yes": 2}))


class Fussy(RegressorMixin, BaseEstimator):
    """It notes the id of its process, and refuses samples that lack a row."""

    def __init__(self, needs=None):
        self.needs = needs

    def fit(self, x, y):
        if self.needs is not None and self.needs not in y:
            raise KeyError("my favourite row")
        self.process_ = os.getpid()
        return self

    def predict(self, x):
        return np.zeros(len(x))


class Respelling(RegressorMixin, BaseEstimator):
    """As LightGBM does, it stores names without spaces and then goes by position."""

    def fit(self, x, y):
        self.feature_names_in_, self.line_ = x.columns.str.replace(" ", "_"), Ridge().fit(x.to_numpy(float), y)
        return self

    def predict(self, x):
        return self.line_.predict(x.to_numpy(float))


def estimate(estimator, x=X, y=Y, loss=losses.squared, plan=PLAN, run=HERE, **options):
    return jaxrisk.cross_validate(KEY, estimator, x, y, loss=loss, plan=plan, run=run, **options)


def looped(estimator, x, y):
    splits = PLAN.splits(KEY, len(y))
    return np.average([(fit.predict(x) - y) ** 2 for fit in sklearn_fits(estimator, x, y, splits)], 1, splits.test)


@pytest.mark.slow
def test_a_forest_on_a_frame_with_text_and_gaps():
    result = jaxrisk.bootstrap_risk(KEY, FOREST, FRAME, DIED, loss=losses.auc, plan=PLAN, keep="models")
    splits = PLAN.splits(KEY, len(DIED))
    each = [fit.predict_proba(FRAME)[:, 1] for fit in sklearn_fits(FOREST, FRAME, DIED, splits)]
    expected = [roc_auc_score(DIED, p.round(9), sample_weight=test) for p, test in zip(each, splits.test, strict=True)]
    assert_allclose(result.replicates.test, expected, rtol=1e-5)
    copy = pickle.loads(pickle.dumps(result))
    assert_array_equal(copy.models[3].predict_proba(FRAME)[:, 1], each[3])
    assert type(copy.model) is type(FOREST) and not hasattr(FOREST, "classes_")
    assert_array_equal(copy.model.predict(FRAME), clone(FOREST).fit(FRAME, DIED).predict(FRAME))


@pytest.mark.parametrize(
    "x",
    [scipy.sparse.coo_array(X), pl.DataFrame(X), pl.DataFrame(X).lazy(), X.tolist(), jax.numpy.asarray(X)],
    ids=type,
)
def test_it_gets_the_users_own_rows(x):
    assert_allclose(estimate(Ridge(tol=1e-8), x).replicates.test, looped(Ridge(), X, Y), rtol=1e-4)


def test_documents():
    documents, y = ["good film", "bad plot", "good fun", "dull and bad"] * 6, [True, False] * 12
    assert estimate(make_pipeline(CountVectorizer(), MultinomialNB()), documents, y, losses.zero_one).risk == 0


def test_xgboost_takes_text_labels_and_gaps():
    x, learner = FRAME.drop(columns="city"), xgboost.XGBClassifier(n_estimators=5, n_jobs=1)
    expected = clone(learner).fit(x, DIED == "yes").predict_proba(x)
    found = jaxrisk.evaluate(learner, jaxrisk.fit(KEY, learner, x, DIED), x[x.columns[::-1]], DIED, loss=losses.brier)
    assert_allclose(found.risk, np.mean((expected[:, 1] - (DIED == "yes")) ** 2), rtol=1e-5)


def test_xgboost_predicts_the_users_labels_whichever_a_sample_lacks():
    y, learner = np.r_[5, 1 + 8 * (X[1:, 0] > 0)], xgboost.XGBClassifier(n_estimators=3, n_jobs=1)
    result = estimate(learner, X, y, losses.zero_one, keep="models")
    assert {len(model.classes_) for model in result.models} == {2, 3}
    wrong = [pickle.loads(pickle.dumps(model)).predict(X) != y for model in result.models]
    assert_allclose(result.replicates.test, np.average(wrong, 1, PLAN.splits(KEY, len(y)).test), rtol=1e-5)
    for model in (jaxrisk.fit(KEY, learner, X, y), VotingClassifier([("trees", learner)], voting="soft").fit(X, y)):
        assert_allclose(
            jaxrisk.evaluate(model, model, X, y, loss=losses.zero_one).risk, 1 - model.score(X, y), atol=1e-6
        )


def test_a_rule_of_the_estimators_own_is_what_measures_of_classes_judge():
    (x, y), eager = classification(classes=2), FixedThresholdClassifier(LogisticRegression(), threshold=0.1)
    splits = PLAN.splits(KEY, len(y))
    wrong = [fit.predict(x) != y for fit in sklearn_fits(eager, x, y, splits)]
    assert_allclose(
        estimate(eager, x, y, losses.zero_one).replicates.test, np.average(wrong, 1, splits.test), rtol=1e-5
    )
    with pytest.raises(ValueError, match="cannot judge both its classes"):
        estimate(eager, x, y, {"error": losses.zero_one, "brier": losses.brier})
    with pytest.raises(ValueError, match="cannot judge both its classes"):
        estimate(learners.bagged(eager, plans.Bootstrap(2)), x, y, losses.zero_one)
    assert_array_equal(jaxrisk.predict(eager.fit(x, y), eager, x, kind="labels"), eager.predict(x))
    found = jaxrisk.evaluate(eager, eager, x, y, loss=losses.precision.using(threshold=0.1))
    assert_allclose(found.risk, y[eager.predict(x) == 1].mean(), rtol=1e-6)
    with pytest.raises(ValueError, match="pairs of classes"):
        estimate(SVC(decision_function_shape="ovo"), *classification(classes=3), losses.zero_one)


def test_names_that_an_estimator_has_respelt_are_matched():
    x = FRAME[["income", "smokes"]].rename(columns={"income": "net income"})
    model = Respelling().fit(x, VALUES)
    found = jaxrisk.evaluate(model, model, x[x.columns[::-1]], VALUES, loss=losses.r2)
    assert_allclose(found.risk, model.score(x, VALUES), rtol=1e-4)
    with pytest.raises(ValueError, match="lacks 'smokes'"):
        jaxrisk.evaluate(model, model, x.rename(columns={"smokes": "drinks"}), VALUES, loss=losses.r2)


def test_columns_whose_names_are_numbers_are_matched():
    x = pd.DataFrame(X[:, :2], columns=[5, 7])
    own = Ridge().fit(x, Y)
    found = jaxrisk.evaluate(Ridge(), jaxrisk.fit(KEY, Ridge(), x, Y), x[[7, 5]], Y, loss=losses.r2)
    assert_allclose(found.risk, own.score(x, Y), rtol=1e-4)
    with pytest.raises(ValueError, match="numbered out of order"):
        jaxrisk.evaluate(own, own, x[[7, 5]], Y, loss=losses.r2)


def test_neither_an_index_nor_row_numbers_become_a_feature():
    frame = pd.DataFrame(X, index=pd.Index(np.argsort(np.argsort(Y)), name="rank")).add_prefix("x")
    assert_allclose(estimate(Ridge(), pa.Table.from_pandas(frame)).replicates.test, looped(Ridge(), X, Y), rtol=1e-4)
    with pytest.raises(ValueError, match="looks like row numbers"):
        estimate(Ridge(), frame.assign(id=frame.index).reset_index(drop=True))


def test_the_estimator_gets_float64_and_cannot_write_to_the_users_rows():
    x = 1.7e9 + np.arange(40.0)[:, None]
    learner = learners.pipeline(make_pipeline(StandardScaler(copy=False), Ridge(1e-9)))
    assert_allclose(
        learner.predict(learner.fit(KEY, x, Y), x), np.polyval(np.polyfit(x[:, 0] - 1.7e9, Y, 1), range(40))
    )
    assert x[1, 0] == 1.7e9 + 1


def test_tiny_probabilities_keep_their_order_and_zero_has_a_finite_loss():
    x, y = load_digits(return_X_y=True)
    model = GaussianNB().fit(x[:700], y[:700])
    probabilities = model.predict_proba(x[700:])
    found = jaxrisk.evaluate(model, model, x[700:], y[700:], loss=losses.auc.using(positive=8))
    assert_allclose(found.risk, roc_auc_score(y[700:] == 8, probabilities[:, 8]), atol=5e-4)
    for each, tolerance in ((model, 1e-3), (DecisionTreeClassifier(random_state=0).fit(x[:700], y[:700]), 1e-5)):
        found = jaxrisk.evaluate(each, each, x[700:], y[700:], loss=losses.log_loss)
        assert_allclose(found.risk, log_loss(y[700:], each.predict_proba(x[700:])), rtol=tolerance)


def test_a_model_that_the_user_fitted_is_evaluated():
    model = clone(FOREST).fit(FRAME[:60], DIED[:60])
    found = jaxrisk.evaluate(model, model, FRAME[60:], DIED[60:], loss=losses.zero_one)
    assert_allclose(found.risk, 1 - model.score(FRAME[60:], DIED[60:]), rtol=1e-6)


def test_a_class_that_a_sample_lacks_keeps_its_column():
    y = np.r_[0, 1 + np.arange(len(Y) - 1) % 2]
    result = estimate(DecisionTreeClassifier(random_state=0), X, y, losses.zero_one)
    splits = PLAN.splits(KEY, len(y))
    wrong = [fit.predict(X) != y for fit in sklearn_fits(DecisionTreeClassifier(random_state=0), X, y, splits)]
    assert (splits.train[:, 0] == 0).any()
    assert_allclose(result.replicates.test, np.average(wrong, 1, splits.test), rtol=1e-5)


def test_margins_are_not_taken_for_logits():
    x, y = classification()
    splits = PLAN.splits(KEY, len(y))
    hinges = [
        np.maximum(1 - (2 * y - 1) * fit.decision_function(x), 0) for fit in sklearn_fits(LinearSVC(), x, y, splits)
    ]
    assert_allclose(
        estimate(LinearSVC(), x, y, losses.hinge).replicates.test, np.average(hinges, 1, splits.test), rtol=1e-4
    )
    swapping = GridSearchCV(Pipeline([("model", LogisticRegression())]), {"model": [LinearSVC()]})
    for estimator in (LinearSVC(), swapping, xgboost.XGBClassifier(objective="binary:logitraw")):
        with pytest.raises(ValueError, match="margins"):
            estimate(estimator, x, y, losses.log_loss)


def test_weights_and_several_targets():
    y, weight = np.c_[Y, Y**2], np.linspace(0.2, 3, len(Y))
    ours = learners.pipeline(learners.standardize(), learners.ridge())
    found = estimate(TransformedTargetRegressor(make_pipeline(StandardScaler(), Ridge())), y=y, weight=weight)
    assert_allclose(found.replicates.test, estimate(ours, y=y, weight=weight).replicates.test, rtol=1e-4)
    counts, tree = weight.round().astype(int), DecisionTreeRegressor(min_samples_leaf=5, random_state=0)
    assert_array_equal(jaxrisk.fit(KEY, tree, X, Y, counts + 1).predict(X), tree.fit(X, Y, counts + 1).predict(X))
    assert jaxrisk.fit(KEY, KNeighborsRegressor(), X, Y, counts).n_samples_fit_ == counts.sum()
    with pytest.raises(ValueError, match="KNeighborsRegressor takes no sample_weight"):
        estimate(KNeighborsRegressor(), weight=weight)


def test_the_key_seeds_an_estimator_that_has_no_seed():
    tree = DecisionTreeRegressor(splitter="random")
    seeds = [
        [model.random_state for model in estimate(tree, keep="models", run=run).models]
        for run in (HERE, Run(2, jobs=1))
    ]
    assert seeds[0] == seeds[1] and len(set(seeds[0])) == 6


def test_the_key_also_fixes_what_has_no_seed_to_set_and_leaves_numpys_generator_alone():
    x = np.c_[np.arange(len(Y)) % 4]
    encoding = make_pipeline(TargetEncoder(target_type="continuous"), Ridge())
    search = GridSearchCV(encoding, {"ridge__alpha": [0.1, 1.0]}, cv=KFold(2, shuffle=True))
    found = []
    for seed in (1, 2):
        np.random.seed(seed)
        found.append(jaxrisk.fit(KEY, search, x, Y).cv_results_["mean_test_score"])
        assert np.random.random() == np.random.RandomState(seed).random()
    assert_array_equal(*found)


def test_estimators_that_differ_only_in_a_closure_are_told_apart():
    for power in (1, 2):
        estimator = make_pipeline(FunctionTransformer(lambda x, power=power: x**power), Ridge())
        assert_allclose(estimate(estimator).replicates.test, looped(estimator, X, Y), rtol=1e-4)


@pytest.mark.slow
def test_after_jax_steps():
    theirs, ours = learners.tabular(Ridge(3.0)), learners.tabular(learners.ridge(3.0))
    assert_allclose(
        estimate(theirs, FRAME, VALUES).replicates.test, estimate(ours, FRAME, VALUES).replicates.test, rtol=1e-3
    )
    assert_allclose(*(each.predict(each.fit(KEY, FRAME, VALUES), FRAME[::-1]) for each in (theirs, ours)), atol=1e-3)
    with pytest.raises(ValueError, match="text in 'city'"):
        estimate(learners.pipeline(learners.impute(), Ridge()), FRAME, VALUES)


@pytest.mark.slow
def test_select_beside_jax_learners():
    candidates = jaxrisk.grid(Ridge, alpha=[1e3, 1.0]) | {"mean": learners.constant()}
    result = jaxrisk.select(KEY, candidates, X, Y, loss=losses.squared, run=HERE)
    expected = estimate(learners.ridge(1e3), plan=plans.KFold(10)).risk
    assert_allclose(result.risks["alpha=1000.0"], expected, rtol=1e-4)
    assert result.learner.alpha == 1 and type(clone(result.learner)) is Ridge
    assert_allclose(pickle.loads(pickle.dumps(result)).model.coef_, Ridge().fit(X, Y).coef_)
    assert_allclose(result.learner.predict(result.model, -X), Ridge().fit(X, Y).predict(-X))


def ridges(make):
    return {"strong": make(30.0), "mean": learners.constant(), "weak": make(0.1)}


METHODS = {
    "tuned": lambda make: estimate(jaxrisk.tuned(ridges(make), loss=losses.squared)).replicates.test,
    "tuned, new rows": lambda make: (learner := jaxrisk.tuned(ridges(make), loss=losses.squared)).predict(
        learner.fit(KEY, X, Y), -X[:7]
    ),
    "averaged": lambda make: estimate(jaxrisk.averaged(ridges(make), loss=losses.squared)).risk,
    "bagged": lambda make: (learner := learners.bagged(make(1.0), plans.Bootstrap(3))).predict(
        learner.fit(KEY, X, Y), -X
    ),
    "compare": lambda make: (
        jaxrisk.compare(KEY, make(9.0), learners.constant(), X, Y, loss=losses.squared, run=HERE).difference
    ),
    "holdout": lambda make: jaxrisk.holdout(KEY, ridges(make), X, Y, loss=losses.squared, run=HERE).risk,
    "learning_curve": lambda make: jaxrisk.learning_curve(KEY, make(1.0), X, Y, loss=losses.squared, run=HERE).risk,
    "risk_interval": lambda make: (
        jaxrisk.risk_interval(KEY, make(1.0), X, Y, loss=losses.squared, repeats=3, run=HERE).high
    ),
    "leave one out": lambda make: estimate(make(1.0), plan=plans.LeaveOneOut()).per_row,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_gives_what_it_gives_for_the_same_jax_learner(name):
    assert_allclose(METHODS[name](Ridge), METHODS[name](learners.ridge), rtol=2e-3, atol=1e-4)


@slow
def test_classifiers_of_both_kinds_are_compared_on_one_table():
    theirs = learners.tabular(LogisticRegression(tol=1e-8))
    options = {"loss": losses.log_loss, "repeats": 5, "run": HERE}
    assert (
        abs(jaxrisk.compare(KEY, theirs, learners.tabular(learners.logistic()), FRAME, DIED, **options).difference)
        < 1e-4
    )
    result = jaxrisk.compare(KEY, FOREST, learners.tabular(learners.logistic()), FRAME, DIED, **options)
    assert result.a.train_risk < result.b.train_risk < result.b.risk


def test_an_exception_names_its_replicate():
    lacking = np.flatnonzero(PLAN.splits(KEY, len(Y)).train[:, 0] == 0)
    with pytest.raises(
        ValueError, match=f"Fussy failed in replicate {lacking[0]} with KeyError: 'my favourite"
    ) as caught:
        estimate(Fussy(Y[0]))
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.warns(RiskWarning) as warned:
        result = estimate(Fussy(Y[0]), on_failure="drop")
    assert f"{len(lacking)} fits raised" in str(warned[-1].message)
    assert_array_equal(np.flatnonzero(np.isnan(result.replicates.test)), lacking)
    assert np.isfinite(result.risk)
    with pytest.raises(ValueError, match="Fussy failed on all rows"):
        jaxrisk.bootstrap_risk(KEY, Fussy(1e9), X, Y, loss=losses.squared, on_failure="drop", run=HERE)


def test_a_checkpoint_spares_the_fits_that_are_done(tmp_path, monkeypatch):
    run, fits = Run(jobs=1, checkpoint=tmp_path / "run"), []
    estimate(Ridge(), plan=plans.Bootstrap(4), run=run)
    original = Ridge.fit
    monkeypatch.setattr(Ridge, "fit", lambda *args: fits.append(1) or original(*args))
    result = estimate(Ridge(), run=run)
    assert len(fits) == 2
    assert_allclose(result.replicates.test, looped(Ridge(), X, Y), rtol=1e-4)
    for other in [{"estimator": Ridge(2.0)}, {"estimator": Ridge(), "x": X[::-1]}]:
        with pytest.raises(ValueError, match="another job"):
            estimate(**other, run=run)


def test_fitted_estimators_are_not_kept_behind_the_users_back():
    model = weakref.ref(jaxrisk.bootstrap_risk(KEY, Ridge(), X, Y, loss=losses.squared, plan=PLAN, run=HERE).model)
    gc.collect()
    assert model() is None


def test_refusals():
    for call, message in [
        (lambda: jax.jit(lambda: estimate(Ridge()).risk)(), "cannot run under jit"),
        (lambda: jax.grad(lambda x: estimate(Ridge(), x).risk)(X), "cannot run under jit"),
        (lambda: jax.vmap(lambda key: jaxrisk.fit(key, Ridge(), X, Y))(jax.random.split(KEY)), "cannot run under jit"),
        (lambda: estimate(StandardScaler()), "does not predict"),
        (lambda: estimate(Ridge), "must be a learner"),
        (lambda: estimate(Ridge(), X[1:]), "39 rows but y has 40"),
        (lambda: estimate(LogisticRegression()), "no fractions"),
        (lambda: jaxrisk.tune(KEY, lambda p: Ridge(), 0.0, X, Y, loss=losses.squared), "no gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@slow
def test_workers_are_other_processes_that_never_load_jax_and_scikit_learn_is_optional():
    program = """
import os, sys, warnings, jaxrisk, numpy as np, threadpoolctl
assert "sklearn" not in sys.modules and "joblib" not in sys.modules
from sklearn.dummy import DummyRegressor
class Telling(DummyRegressor):
    def fit(self, x, y):
        warnings.warn("The caller's filters should silence this.")
        threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        self.told_ = os.getpid(), "jax" in sys.modules or threads > 1
        return super().fit(x, y)
warnings.simplefilter("ignore")
os.environ["OMP_NUM_THREADS"] = "2"
options = {"loss": jaxrisk.losses.squared, "keep": "models", "run": jaxrisk.Run(jobs=2)}
result = jaxrisk.cross_validate(0, Telling(), np.zeros((20, 1)), np.arange(20.0), **options)
assert all(model.told_[0] != os.getpid() and not model.told_[1] for model in result.models)
print(len(result.models))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "10\n" and "silence" not in done.stderr


@slow
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_a_dask_cluster_takes_the_fits():
    from dask.distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with Client(**options) as client, joblib.parallel_config(backend="dask"):
        processes = set(client.run(os.getpid).values())
        models = estimate(Fussy(), keep="models", run=Run()).models
        result = estimate(Ridge(), run=Run(batch_size=4))
    assert {model.process_ for model in models} <= processes
    assert_allclose(result.replicates.test, looped(Ridge(), X, Y), rtol=1e-4)
