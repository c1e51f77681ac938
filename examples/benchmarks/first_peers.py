"""What a user would run in place of each first job. Each takes a number of processes, and gives the same answer."""

import subprocess
import tempfile
import time

import joblib
import numpy as np
import peers
from models import column_transformer
from sklearn import linear_model, model_selection
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

LOGISTIC = linear_model.LogisticRegression(solver="newton-cholesky")
PASSES = model_selection.RepeatedKFold(n_splits=10, n_repeats=20, random_state=0)
FOLDS = model_selection.KFold(10, shuffle=True, random_state=0)
RMS = """
suppressMessages(library(rms)); table <- read.csv(commandArgs(TRUE)[1]); began <- Sys.time()
fit <- {}; found <- suppressWarnings(validate(fit, B = 1000))
cat(as.numeric(Sys.time() - began, units = "secs"), found["Dxy", "index.corrected"] / 2 + 0.5)
"""


def timed(work):
    def call(*args):
        began = time.perf_counter()
        value = work(*args)
        return time.perf_counter() - began, value

    return call


def by_rms(model, table):
    """R's own clock, so that its start is not counted. It imputes and scales once, and draws no curves."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        np.savetxt(
            file.name, table, delimiter=",", header=",".join(f"V{j}" for j in range(table.shape[1])), comments=""
        )
        return tuple(map(float, subprocess.check_output(["Rscript", "-e", RMS.format(model), file.name]).split()))


def validate_logistic(x, y, jobs):
    features = column_transformer(x).set_params(**{"pipeline-2__onehotencoder__drop": "first"}).fit_transform(x)
    return by_rms("lrm(V0 ~ ., table, penalty = 1, x = TRUE, y = TRUE)", np.c_[y, features])


def validate_cox(x, y, jobs):
    terms = " + ".join(f"V{2 + j}" for j in range(x.shape[1]))
    return by_rms(f"cph(Surv(V0, V1) ~ {terms}, table, method = 'breslow', x = TRUE, y = TRUE)", np.c_[y, x])


def mean_score(estimator, x, y, scoring, plan, jobs):
    return model_selection.cross_val_score(estimator, x, y, scoring=scoring, cv=plan, n_jobs=jobs).mean()


@timed
def cross_validate(x, y, jobs):
    return -mean_score(
        make_pipeline(StandardScaler(), linear_model.Ridge()), x, y, "neg_mean_squared_error", FOLDS, jobs
    )


@timed
def bootstrap_risk(x, y, jobs):
    estimator = make_pipeline(StandardScaler(), linear_model.Lasso(0.1))
    loop = joblib.delayed(peers.loss_loop)
    parts = (loop("squared", estimator, x, y, 1000 // jobs, np.random.default_rng(seed)) for seed in range(jobs))
    return np.mean(joblib.Parallel(jobs)(parts))


@timed
def risk_interval(x, y, jobs):
    estimator = make_pipeline(StandardScaler(), linear_model.Ridge())
    return -mean_score(estimator, x, y, "neg_mean_squared_error", PASSES, jobs)


@timed
def select(x, y, jobs):
    grid = {"logisticregression__C": np.logspace(-3, 2, 20)}
    estimator = make_pipeline(StandardScaler(), LOGISTIC)
    return (
        -model_selection.GridSearchCV(estimator, grid, scoring="neg_log_loss", cv=FOLDS, n_jobs=jobs)
        .fit(x, y)
        .best_score_
    )


@timed
def compare(x, y, jobs):
    pair = (make_pipeline(column_transformer(x), each) for each in (LOGISTIC, KNeighborsClassifier(15)))
    return np.subtract(*(mean_score(each, x, y, "roc_auc", PASSES, jobs) for each in pair))


@timed
def boosting(x, y, jobs):
    estimator = XGBClassifier(n_estimators=100, max_depth=3, learning_rate=0.1, max_bin=64, n_jobs=jobs)
    return -mean_score(estimator, x, y, "neg_log_loss", FOLDS, 1)
