"""How the time of a call grows when one of its sizes grows tenfold."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jobs import best_risk, cross_validated, simulated
from timing import KEY, warm

import jaxrisk
from jaxrisk import learners, losses, plans

REGRESSORS = "ridge", "lasso", "kernel_ridge"


def learner_of(name, classes=2):
    if name in REGRESSORS:
        return learners.lasso(0.05) if name == "lasso" else getattr(learners, name)()
    return learners.mlp((32,), classes=classes, epochs=5) if name == "mlp" else getattr(learners, name)(classes=classes)


def clusters(rows, features, classes):
    """Classes of equal size that overlap."""
    rng, y = np.random.default_rng(0), np.arange(rows) % classes
    centres = rng.standard_normal((classes, features), np.float32) * 2 / features**0.5
    return centres[y] + rng.standard_normal((rows, features), np.float32), y


def bootstrap(name, rows=1000, features=10, classes=2, replicates=200, groups=None, strata=None, loss=None):
    x, y = simulated("ridge", rows, features) if name in REGRESSORS else clusters(rows, features, classes)
    loss = loss or (losses.squared if name in REGRESSORS else losses.zero_one)
    plan = plans.Bootstrap(replicates, *(count and np.arange(rows) % count for count in (strata, groups)))
    return lambda: jaxrisk.bootstrap_risk(KEY, learner_of(name, classes), x, y, loss=loss, plan=plan).risk


def folds(rows=10_000, groups=None):
    plan = plans.KFold(10, groups=groups and np.arange(rows) % groups)
    return cross_validated(learners.ridge(), *simulated("ridge", rows, 10), losses.squared, plan)


def left_out(loss=losses.squared, rows=10_000, groups=None):
    plan = plans.LeaveOneOut(groups=groups and np.arange(rows) % groups)
    return cross_validated(learners.ridge(), *simulated("ridge", rows, 10), loss, plan)


def grid(name, plan, candidates):
    values = {"C" if name in ("logistic", "svm") else "alpha": np.logspace(-2, 1, candidates)}
    x, y = simulated("ridge" if name in REGRESSORS else "logistic", 500, 10)
    loss = losses.squared if name in REGRESSORS else losses.zero_one
    return partial(best_risk, jaxrisk.grid(getattr(learners, name), **values), x, y, plan, loss)


class Growth(NamedTuple):
    name: str
    job: Callable  # It takes the size as a keyword, and gives the call to time.
    size: int
    needed: int  # The growth of the arithmetic in the usual algorithm, once the size dominates.


def of_learners(size, needed, **sizes):
    return [Growth(name, partial(bootstrap, name, **sizes), size, each) for name, each in needed.items()]


GROWTHS = {
    "rows": [
        *of_learners(2000, {"ridge": 10, "lasso": 10, "logistic": 10, "lda": 10, "mlp": 10}),
        *of_learners(400, {"knn": 100, "svm": 100, "kernel_ridge": 1000}),
        Growth("logistic with auc", partial(bootstrap, "logistic", loss=losses.auc), 2000, 13),
        Growth("ten folds", folds, 20_000, 10),
        Growth("leave-one-out", left_out, 10_000, 10),
        *(Growth("leave-one-out with absolute", partial(left_out, losses.absolute), n, 10) for n in (1000, 10_000)),
    ],
    "features": [
        *of_learners(20, {"ridge": 100, "lasso": 100, "logistic": 10, "lda": 100, "mlp": 10}, rows=2000),
        *of_learners(20, {"knn": 10, "svm": 10, "kernel_ridge": 10}),
        *(
            Growth(f"{name} on 100 rows", partial(bootstrap, name, rows=100), 1000, 10)
            for name in ("ridge", "lasso", "logistic")
        ),
    ],
    "classes": of_learners(4, {"logistic": 10, "lda": 10, "knn": 10, "svm": 13, "mlp": 10}, replicates=100),
    "groups": [
        Growth("bootstrap", partial(bootstrap, "ridge", rows=10_000), 200, 1),
        Growth("ten folds", folds, 200, 1),
        Growth("leave one group out", left_out, 50, 10),
    ],
    "strata": [Growth("bootstrap", partial(bootstrap, "ridge", rows=10_000), 20, 1)],
    "candidates": [
        *(Growth(name, partial(grid, name, plans.KFold(10)), 10, 10) for name in ("ridge", "lasso", "logistic", "svm")),
        Growth("ridge by leave-one-out", partial(grid, "ridge", plans.LeaveOneOut()), 50, 10),
    ],
    "replicates": of_learners(1000, {"ridge": 10, "logistic": 10, "knn": 10, "svm": 10}, rows=500),
}


def measure(axis):
    for name, job, size, needed in GROWTHS[axis]:
        small, large = (warm(job(**{axis: each}), 3)[1] for each in (size, 10 * size))
        print(
            f"{size:,} to {10 * size:,} {axis}, {name}: {small * 1e3:,.1f} ms to {large * 1e3:,.1f} ms, "
            f"{large / small:.1f} times as long; the arithmetic grows {needed} times",
            flush=True,
        )


ROWS = {f"more_{axis}": partial(measure, axis) for axis in GROWTHS}
