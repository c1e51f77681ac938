"""Estimators inside estimators, against scikit-learn's `cross_validate` on the same splits."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import (
    AdaBoostRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    StackingClassifier,
    StackingRegressor,
    VotingRegressor,
)
from sklearn.linear_model import LassoCV, LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import get_scorer, pairwise_distances
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    LeaveOneGroupOut,
    ShuffleSplit,
    TimeSeriesSplit,
    TunedThresholdClassifierCV,
    cross_validate,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier

import jaxrisk
from jaxrisk import Run, losses, plans
from tests.helpers import KEY

N = 60
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(N, 3)) * [1, 10, 0.1]
Y = X[:, 0] + RANDOM.normal(size=N)
CLASSES = np.where(Y > 0, "up", "down")
WEIGHT = RANDOM.lognormal(size=N)
GROUPS = np.arange(N) % 12
ALPHAS = [0.01, 1, 3, 10, 30, 100, 1e4]

FOLDS = plans.KFold(2)
SAMPLES = plans.Bootstrap(2)
BY_GROUP = plans.KFold(2, groups=GROUPS)
FORWARD = plans.TimeSeries(2, gap=1)
SCORING = {losses.squared: "neg_mean_squared_error", losses.log_loss: "neg_log_loss", losses.zero_one: "accuracy"}


class MixinLast(BaseEstimator, ClassifierMixin):
    """In this order, scikit-learn's tags do not say that it classifies."""

    def fit(self, x, y):
        self.model_ = LogisticRegression().fit(x, y)
        self.classes_ = self.model_.classes_
        return self

    def predict(self, x):
        return self.model_.predict(x)

    def predict_proba(self, x):
        return self.model_.predict_proba(x)


class Spy(RegressorMixin, BaseEstimator):
    """Its first feature numbers the rows. It notes those that it trained on, with those that it is then asked about."""

    seen = []  # noqa: RUF012

    def __init__(self, level=0.0):
        self.level = level

    def fit(self, x, y):
        self.rows_ = x[:, 0].astype(int)
        return self

    def predict(self, x):
        Spy.seen.append((self.rows_, x[:, 0].astype(int)))
        return np.full(len(x), self.level)


def ours(estimator, x=X, y=Y, loss=losses.squared, plan=FOLDS, **options):
    return jaxrisk.cross_validate(KEY, estimator, x, y, loss=loss, plan=plan, run=Run(jobs=1), **options)


def indices(plan):
    splits = plan.splits(KEY, N)
    return [
        (np.repeat(np.arange(N), np.asarray(train, int)), np.flatnonzero(test))
        for train, test in zip(splits.train, splits.test, strict=True)
    ]


def theirs(estimator, x=X, y=Y, loss=losses.squared, plan=FOLDS, **params):
    scorer = get_scorer(SCORING[loss])
    if "sample_weight" in params:
        scorer.set_score_request(sample_weight=True)
    found = cross_validate(estimator, x, y, cv=indices(plan), scoring=scorer, params=params, error_score="raise")
    return (loss is losses.zero_one) - found["test_score"]


def tree():
    return DecisionTreeClassifier(max_depth=2, random_state=0)


PLAIN = {
    "stack with its defaults": (StackingClassifier([("a", LogisticRegression()), ("b", tree())]), losses.log_loss),
    "tuned threshold": (TunedThresholdClassifierCV(LogisticRegression(), scoring="recall_macro"), losses.zero_one),
}


@pytest.mark.parametrize("name", PLAIN)
def test_under_plain_folds_a_classifier_is_left_as_it_is(name):
    estimator, loss = PLAIN[name]
    assert_allclose(ours(estimator, X, CLASSES, loss).replicates.test, theirs(estimator, X, CLASSES, loss), rtol=1e-5)


@pytest.mark.slow
def test_the_study_of_all_estimators_on_one_that_has_several_targets():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "studies" / "host_estimators.py"))["main"]
    assert main(["MultiTaskLasso"]) == {"equal": 3}


def test_a_classifier_whose_tags_do_not_say_so():
    expected = theirs(LogisticRegression(), X, CLASSES, losses.log_loss)
    assert_allclose(ours(MixinLast(), X, CLASSES, losses.log_loss).replicates.test, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "x"),
    [(SVR(kernel="precomputed"), X @ X.T / 100), (KNeighborsRegressor(metric="precomputed"), pairwise_distances(X))],
    ids=["kernel", "distance"],
)
def test_a_precomputed_matrix_is_sliced_both_ways(estimator, x):
    result = ours(estimator, x, plan=SAMPLES, keep="models")
    assert_allclose(result.replicates.test, theirs(estimator, x, plan=SAMPLES), rtol=1e-5)
    model, test = pickle.loads(pickle.dumps(result.models[0])), indices(SAMPLES)[0][1]
    assert_allclose(np.mean((model.predict(x[test]) - Y[test]) ** 2), result.replicates.test[0], rtol=1e-5)


def requesting(estimator):
    estimator.set_fit_request(sample_weight=True)
    return estimator.set_score_request(sample_weight=True) if hasattr(estimator, "predict") else estimator


# Each is given the function that marks the parts which are to get weights.
WEIGHTED = {
    "search over a pipeline": lambda w: GridSearchCV(
        make_pipeline(w(StandardScaler()), w(Ridge())), {"ridge__alpha": ALPHAS}, cv=2
    ),
    "search that fills a placeholder": lambda w: GridSearchCV(
        Pipeline([("scale", "passthrough"), ("model", w(Ridge(30)))]), {"scale": [w(StandardScaler())]}, cv=2
    ),
    "column transformer": lambda w: make_pipeline(
        make_column_transformer((w(StandardScaler()), [0]), remainder=w(StandardScaler())), w(Ridge(30))
    ),
    "vote of transformed targets": lambda w: VotingRegressor(
        [("a", TransformedTargetRegressor(make_pipeline(w(StandardScaler()), w(Ridge(30))))), ("b", w(SVR()))]
    ),
    "one against the rest": lambda w: OneVsRestClassifier(w(LogisticRegression())),
    "calibrated pipeline": lambda w: w(CalibratedClassifierCV(make_pipeline(w(StandardScaler()), w(SVC())), cv=2)),
}


@pytest.mark.parametrize("name", WEIGHTED)
def test_weights_reach_every_part_and_every_inner_score(name):
    estimator = WEIGHTED[name](lambda part: part)
    y, loss = (CLASSES, losses.log_loss) if sklearn.base.is_classifier(estimator) else (Y, losses.squared)
    found = ours(estimator, X, y, loss, weight=WEIGHT).replicates.test
    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(found, theirs(WEIGHTED[name](requesting), X, y, loss, sample_weight=WEIGHT), rtol=1e-5)
        assert_array_equal(ours(estimator, X, y, loss, weight=WEIGHT).replicates.test, found)


def test_weights_reach_a_model_that_cannot_route():
    boost = AdaBoostRegressor(n_estimators=3, random_state=0)
    scaled = StandardScaler().fit(X, sample_weight=WEIGHT).transform(X)
    model = jaxrisk.fit(KEY, make_pipeline(StandardScaler(), boost), X, Y, WEIGHT)
    assert_allclose(model.predict(X), clone(boost).fit(scaled, Y, WEIGHT).predict(scaled))
    assert type(model[-1]) is AdaBoostRegressor


@pytest.mark.parametrize("cv", [GroupKFold(3), 3], ids=["asks for them", "does not"])
def test_a_search_gets_the_plans_groups(cv):
    def search(cv):
        return make_pipeline(StandardScaler(), GridSearchCV(Ridge(), {"alpha": ALPHAS}, cv=cv))

    result = ours(search(cv), plan=BY_GROUP, keep="models")
    with sklearn.config_context(enable_metadata_routing=True):
        assert_allclose(result.replicates.test, theirs(search(GroupKFold(3)), plan=BY_GROUP, groups=GROUPS), rtol=1e-5)
    kept = pickle.loads(pickle.dumps(result.models[0]))[-1]
    assert type(kept) is GridSearchCV and repr(kept.cv) == repr(cv)


def test_folds_give_way_to_time_order():
    expected = theirs(LassoCV(cv=TimeSeriesSplit(3, gap=1)), plan=FORWARD)
    assert_allclose(ours(LassoCV(cv=3), plan=FORWARD).replicates.test, expected, rtol=1e-5)


def test_ridges_leave_one_out_leaves_out_all_copies():
    models = ours(RidgeCV(ALPHAS), plan=SAMPLES, keep="models").models
    for model, (train, _) in zip(models, indices(SAMPLES), strict=True):
        search = GridSearchCV(Ridge(), {"alpha": ALPHAS}, cv=LeaveOneGroupOut(), scoring="neg_mean_squared_error")
        counts = np.unique(train, return_counts=True)[1]
        results = search.fit(X[train], Y[train], groups=train).cv_results_
        scores = np.array([results[f"split{k}_test_score"] for k in range(len(counts))])
        assert_allclose(model.best_score_, np.mean(counts[:, None] * scores, axis=0).max())


def searched(cv):
    return GridSearchCV(Spy(), {"level": [0.0, 1.0]}, cv=cv, scoring="neg_mean_squared_error")


NESTED = StackingRegressor([("search", make_pipeline("passthrough", searched(KFold(2, shuffle=True))))], cv=2)


@pytest.mark.parametrize(
    ("estimator", "plan"),
    [
        (NESTED, SAMPLES),
        (NESTED, plans.Bootstrap(2, groups=GROUPS)),
        (GridSearchCV(searched(ShuffleSplit(1)), {"estimator__level": [0.0]}, cv=KFold(2, shuffle=True)), FORWARD),
        (searched(2), plans.TimeSeries(2, groups=GROUPS)),
    ],
    ids=["copies", "groups", "time", "periods"],
)
def test_no_split_at_any_depth_parts_what_belongs_together(estimator, plan):
    Spy.seen.clear()
    ours(estimator, np.arange(N, dtype=float)[:, None], plan=plan)
    unit = np.arange(N) if plan.groups is None else GROUPS
    inner = [(unit[train], unit[test]) for train, test in Spy.seen if not np.array_equal(test, range(N))]
    assert len(inner) >= 8
    for train, test in inner:
        assert not set(train) & set(test)
        assert not isinstance(plan, plans.TimeSeries) or train.max() + plan.gap < test.min()


def test_a_target_encoder_does_not_encode_a_row_by_its_copies():
    """Each row is a category of its own, which only its own target could tell anything about."""
    encoding = make_pipeline(TargetEncoder(smooth=0.0), Ridge(1e-6))
    models = ours(encoding, np.arange(N)[:, None], plan=SAMPLES, keep="models").models
    assert max(model[-1].coef_[0] for model in models) < 0  # Encoded by its copies, it is near 1.


@pytest.mark.parametrize(
    ("booster", "rows"),
    [
        (HistGradientBoostingRegressor(max_iter=40, max_leaf_nodes=63, min_samples_leaf=2), 10_001),
        (GradientBoostingRegressor(n_estimators=40, n_iter_no_change=5, max_depth=8), 300),
    ],
    ids=["by default above 10,000 rows", "with a split that cannot be set"],
)
def test_boosting_on_noise_stops_early_in_spite_of_copies(booster, rows):
    x, y = np.split(np.random.default_rng(1).normal(size=(rows, 4)), [3], axis=1)
    for model in ours(booster, x, y, plan=SAMPLES, keep="models").models:
        assert (model.n_iter_ if hasattr(model, "n_iter_") else model.n_estimators_) < 20


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (GradientBoostingRegressor(n_iter_no_change=2), {"plan": BY_GROUP}, "cannot keep the plan's groups"),
        (NESTED, {"plan": FORWARD}, "cannot keep the plan's order in time"),
        (AdaBoostRegressor(LassoCV()), {"plan": SAMPLES}, "cannot keep the copies of a row"),
        (searched([(np.arange(9), np.arange(9, 20))]), {"plan": SAMPLES}, "lists rows by position"),
        (searched(GroupKFold(2)), {"plan": SAMPLES}, "the plan has none"),
        (
            GridSearchCV(GradientBoostingRegressor(n_estimators=2), {"n_iter_no_change": [None, 2]}, cv=2),
            {"plan": BY_GROUP, "on_failure": "drop"},
            "holds out rows at random",
        ),
        (
            GridSearchCV(Ridge(), {"alpha": ALPHAS}, scoring=lambda model, x, y: model.score(x, y)),
            {"weight": WEIGHT},
            "The scoring of GridSearchCV takes no sample_weight",
        ),
    ],
    ids=["stopping", "stack", "no routing", "positions", "no groups", "one candidate", "scorer"],
)
def test_what_cannot_be_made_right_is_refused(estimator, options, message):
    with pytest.raises(ValueError, match=message):
        ours(estimator, **options)
