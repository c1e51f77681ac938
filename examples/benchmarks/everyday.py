"""Everyday work: pipelines, scores, many classes and wide data, each beside a scikit-learn loop."""

from functools import partial
from typing import NamedTuple

import peers
import skglm
from jobs import load, out_of_bag, simulated
from sklearn import datasets, discriminant_analysis, feature_selection, kernel_ridge, linear_model, neighbors, svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from speed import LOGISTIC, loops
from timing import report, warm

from jaxrisk import learners, losses
from jaxrisk.learners import pipeline, standardize

CANCER, DIABETES, DIGITS = (
    partial(datasets.load_breast_cancer, return_X_y=True),
    partial(load, "diabetes"),
    partial(load, "digits"),
)
TALL, WIDE = partial(simulated, "logistic", 5000, 20), partial(simulated, "ridge", 100, 2000)
RIDGE = {"cholesky": linear_model.Ridge(solver="cholesky")}
SVC = {"SVC": svm.SVC(gamma="auto")}
KNN = {a: neighbors.KNeighborsClassifier(algorithm=a) for a in ("brute", "kd_tree")}
LDA = {s: discriminant_analysis.LinearDiscriminantAnalysis(s) for s in ("svd", "lsqr")}


def scaled(estimators, *steps):
    return {name: make_pipeline(StandardScaler(), *steps, each) for name, each in estimators.items()}


def lassos(alpha):
    return {
        "coordinates": linear_model.Lasso(alpha),
        "LARS": linear_model.LassoLars(alpha),
        "skglm": skglm.Lasso(alpha),
    }


class Row(NamedTuple):
    learner: learners.BaseLearner
    estimators: dict
    data: object
    count: int
    auc: bool = False

    def call(self):
        return partial(out_of_bag, self.learner, *self.data(), self.count, losses.auc if self.auc else None)

    def run(self, name):
        timing, loop = warm(self.call(), 3), peers.sklearn_auc_loop if self.auc else peers.sklearn_loop
        report(name, self.count, timing, loops(self.estimators, *self.data(), loop))


WORK = {
    "auc": Row(pipeline(standardize(), learners.logistic()), scaled(LOGISTIC), CANCER, 1000, auc=True),
    "auc_5000": Row(pipeline(standardize(), learners.logistic()), scaled(LOGISTIC), TALL, 1000, auc=True),
    "scaled_knn": Row(pipeline(standardize(), learners.knn(5, 2)), scaled(KNN), CANCER, 1000),
    "scaled_svm": Row(pipeline(standardize(), learners.svm()), scaled(SVC), CANCER, 1000),
    "screened_logistic": Row(
        pipeline(standardize(), learners.select_features(10), learners.logistic()),
        scaled(LOGISTIC, feature_selection.SelectKBest(k=10)),
        CANCER,
        1000,
    ),
    "lasso": Row(learners.lasso(0.1), lassos(0.1), DIABETES, 1000),
    "kernel_ridge": Row(
        learners.kernel_ridge(), {"KernelRidge": kernel_ridge.KernelRidge(kernel="rbf")}, DIABETES, 1000
    ),
    "digits_lda": Row(learners.lda(10), LDA, DIGITS, 1000),
    "digits_logistic": Row(learners.logistic(classes=10), LOGISTIC, DIGITS, 200),
    "digits_svm": Row(learners.svm(classes=10), SVC, DIGITS, 100),
    "wide_ridge": Row(learners.ridge(), RIDGE, WIDE, 1000),
    "wide_scaled_ridge": Row(pipeline(standardize(), learners.ridge()), scaled(RIDGE), WIDE, 1000),
    "wide_lasso": Row(learners.lasso(0.2), lassos(0.2), WIDE, 200),
    "wide_logistic": Row(
        learners.logistic(),
        {name: LOGISTIC[name] for name in ("lbfgs", "newton-cg")},
        partial(simulated, "logistic", 100, 2000),
        1000,
    ),
    "svm_5000": Row(learners.svm(), SVC, TALL, 100),
}
ROWS = {name: partial(row.run, name) for name, row in WORK.items()}
