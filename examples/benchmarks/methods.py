"""Validation, permutation tests, attribution and the two-stage interval."""

from functools import partial

import numpy as np
import pandas as pd
import peers
from jobs import load
from models import encoded, table
from sklearn import linear_model
from speed import LOGISTIC
from timing import KEY, beside, once, peak_megabytes, report, warm

import jaxrisk
from jaxrisk import learners, losses, plans


def diabetic():
    return encoded(*table("MASS", "Pima.te", "type"))


def insured():
    return encoded(*table("AER", "HealthInsurance", "insurance"))


def classes(data):
    x, y = data()
    return x, (y == y.max()).astype(int)


def validate(name, data):
    x, y = classes(data)
    timing = warm(lambda: jaxrisk.validate(KEY, learners.logistic(), x, y)["auc"].out_of_bag, 3)

    def loop(by_hand):
        return peers.on_all_cores({k: partial(peers.validation_loop, e, by_hand, x, y) for k, e in LOGISTIC.items()})

    report(name, 1000, timing, loop(False))
    beside("with the measures written in NumPy", timing[1] / 1000, loop(True)[1])


def validate_horizon(name):
    x, y = encoded(*table("survival", "rotterdam", ["dtime", "death"], "pid", "rtime", "recur"))
    timing = warm(lambda: jaxrisk.validate(KEY, learners.cox(), x, 1.0 * y, horizon=1826)["auc"].out_of_bag, 3)

    def loop(fits):
        return peers.on_all_cores({k: partial(peers.horizon_loop, fit, 1826, x, y) for k, fit in fits.items()}, 4.0)

    report(name, 1000, timing, loop({"scikit-survival": peers.sksurv_cox, "statsmodels": peers.statsmodels_cox}))
    beside("with the fits written in NumPy", timing[1] / 1000, loop({"NumPy": peers.numpy_cox})[1])


def many_levels(name):
    """Of 3,000 levels, each has eight rows on average."""
    rng = np.random.default_rng(0)
    level, age = rng.integers(0, 3000, 24_000), rng.normal(size=24_000)
    x, y = (
        pd.DataFrame({"shop": pd.Categorical(level), "age": age}),
        rng.normal(size=3000)[level] + age + rng.normal(size=24_000),
    )
    learner = learners.pipeline(learners.target_encode(), learners.ridge())
    first, seconds, risk = warm(lambda: jaxrisk.cross_validate(KEY, learner, x, y, loss=losses.squared).risk, 3)
    whole, _ = once(lambda: jaxrisk.validate(KEY, learner, x, y)["r2"].corrected)
    print(
        f"{name}: ten folds in {first:.1f} s, then {seconds:.2f} s; risk {risk:.3f}; a first validate in {whole:.0f} s"
    )


def permutation(name, learner, estimators, loss, data):
    """A replicate is a permutation, of five fits."""
    x, y = data()

    def score():
        null = jaxrisk.permutation_test(KEY, learner, x, y, loss=loss, plan=plans.KFold(5, shuffle=False)).null.mean()
        return 1 - null if loss is losses.zero_one else null

    timing = warm(score, 3)
    report(
        name,
        1000,
        timing,
        peers.on_all_cores({k: partial(peers.permutation_loop, e, x, y) for k, e in estimators.items()}, 4.0),
    )


def attribution(name):
    x, y = load("breast_cancer")
    timing = warm(
        lambda: jaxrisk.attribution(KEY, learners.logistic(), x, y, loss=losses.log_loss).memorization.mean(), 3
    )
    report(
        name,
        10_000,
        timing,
        peers.on_all_cores({k: partial(peers.attribution_loop, e, x, y) for k, e in LOGISTIC.items()}),
    )


def two_stage(name):
    x, y = classes(diabetic)

    def interval(repeats):
        return jaxrisk.risk_interval(
            KEY, learners.logistic(), x, y, loss=losses.auc, method="two_stage", repeats=repeats
        )

    first, seconds, _ = warm(partial(interval, None), 1)
    whole, result = once(partial(interval, 1000))
    print(
        f"{name}: 200 x 200 fits in {seconds:.1f} s, compile {first - seconds:.1f} s; 1,000 x 1,000 in {whole:.0f} s, "
        f"peak {peak_megabytes():,.0f} MB; AUC from {result.low:.4f} to {result.high:.4f}"
    )


WORK = {
    "validate_332": (validate, diabetic),
    "validate_8802": (validate, insured),
    "validate_horizon": (validate_horizon,),
    "many_levels": (many_levels,),
    "permutation_logistic": (
        permutation,
        learners.logistic(),
        LOGISTIC,
        losses.zero_one,
        partial(load, "breast_cancer"),
    ),
    "permutation_ridge": (
        permutation,
        learners.ridge(),
        {"Ridge": linear_model.Ridge()},
        losses.r2,
        partial(load, "diabetes"),
    ),
    "attribution": (attribution,),
    "two_stage": (two_stage,),
}
ROWS = {name: partial(row, name, *arguments) for name, (row, *arguments) in WORK.items()}
