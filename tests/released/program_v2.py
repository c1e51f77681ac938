"""A user's program for what 0.2.0 added. `program.py` covers the rest, and `record.py` stores what a release gives."""

from importlib.metadata import version

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from jax.tree_util import Partial
from sklearn.linear_model import LogisticRegression, Ridge

import jaxrisk
from jaxrisk import Run, learners, losses, plans, statistics
from tests.released import program
from tests.released.program import FOLDS, GROUPS, KEY, SQUARED, THREE, WEIGHT, X, Y, readings, shrunk

_rng = np.random.RandomState(1)
TWO = np.where(Y + 2 * _rng.normal(size=48) > 0, "yes", "no")  # No sample separates these.
COUNTS = _rng.poisson(np.exp(Y / 3))
SURVIVAL = pd.DataFrame({"time": _rng.exponential(np.exp(-Y / 2)), "event": _rng.uniform(size=48) < 0.7})
GRADES = pd.Categorical.from_codes(THREE, ["low", "mid", "high"], ordered=True)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
TABLE = pd.DataFrame(
    {
        "age": np.where(np.arange(48) % 11 == 5, np.nan, X[:, 1]),
        "dose": X[:, 0],
        "ward": _rng.choice(["heart", "lung", "skin"], 48),
        "stage": pd.Categorical.from_codes(_rng.randint(3, size=48), ["early", "middle", "late"], ordered=True),
    }
)
LOGITS = np.c_[0 * Y, Y]
SAMPLES = plans.Bootstrap(40)

signatures = program.signatures


def mean_error(prediction, y, weight):
    return np.average(abs(prediction - y), weights=weight)


def gap_of_means(samples, weights):
    return statistics.mean(samples[0], weights[0]) - statistics.mean(samples[1], weights[1])


def steps():
    first = learners.impute(indicator=True), learners.splines(3, columns=["age"]), learners.one_hot(drop_first=True)
    return learners.pipeline(*first, learners.ridge())


def products():
    first = learners.transform(program.softsign, columns=["b"]), learners.polynomial(2, columns=["a", "c"])
    return learners.pipeline(*first, learners.pca(2), learners.ridge())


def network():
    stopping = learners.EarlyStopping(patience=2)
    return learners.mlp((3,), learning_rate=0.05, epochs=4, batch_size=16, early_stopping=stopping, history=True)


def start_line(key, x):
    return {"coef": jnp.zeros(x.shape[1])}


def apply_line(params, x):
    return x @ params["coef"]


def line():
    return learners.gradient_descent(start_line, apply_line, optimizer=Partial(optax.sgd, 1e-4), epochs=3, **SQUARED)


def hosts():
    return {"weak": Ridge(1000.0), "strong": Ridge(0.1)}


# Each learner with its data. The program fits it, and stores the model.
LEARNERS = {
    "tabular": (lambda: learners.tabular(learners.logistic()), TABLE, TWO),
    "steps": (steps, TABLE, Y),
    "ordered": (lambda: learners.lda(classes=3), FRAME, GRADES),
    "products": (products, FRAME, Y),
    "elastic_net": (lambda: learners.elastic_net(0.1, 0.3), X, Y),
    "sparse_logistic": (lambda: learners.logistic(l1_ratio=1.0), X, TWO),
    "glm": (lambda: learners.glm("poisson", 0.1), FRAME, COUNTS),
    "cox": (learners.cox, FRAME, SURVIVAL),
    "boosting": (lambda: learners.boosting(3, 2, classes=2, bins=8), FRAME, TWO),
    "bagged": (lambda: learners.bagged(learners.constant(2), plans.Bootstrap(3)), X, TWO),
    "network": (network, FRAME, Y),
    "line": (line, FRAME, Y),
    "host": (Ridge, FRAME, Y),
    "host_after_steps": (lambda: learners.pipeline(learners.standardize(), LogisticRegression()), FRAME, TWO),
}

SCORES = {
    name: getattr(losses, name)
    for name in ("precision", "recall", "specificity", "mcc", "average_precision", "calibration_slope")
} | {"threshold": losses.f1.using(positive="no", threshold=0.3)}
HOST_SCORE = losses.Score(mean_error, False, host=True)
ONE_JOB = {"run": Run(jobs=1)}

RESULTS = {
    "assess": lambda: jaxrisk.assess(LOGITS, TWO, loss=SCORES),
    "assess_versus": lambda: jaxrisk.assess(Y / 2, Y, versus=Y / 3, groups=GROUPS, **SQUARED),
    "validate": lambda: jaxrisk.validate(KEY, learners.logistic(), FRAME, TWO, plan=SAMPLES),
    "conformal": lambda: jaxrisk.conformal(KEY, shrunk(1.0), FRAME, Y, plan=FOLDS),
    "conformal_sets": lambda: jaxrisk.conformal(KEY, learners.constant(3), X, GRADES, plan=plans.HoldOut(0.5)),
    "conformal_host": lambda: jaxrisk.conformal(KEY, Ridge(), FRAME, Y, plan=FOLDS, **ONE_JOB),
    "permutation_test": lambda: jaxrisk.permutation_test(KEY, shrunk(1.0), X, Y, permutations=9, **SQUARED),
    "importance": lambda: jaxrisk.importance(KEY, learners.ridge(), FRAME, Y, **SQUARED),
    "stability": lambda: jaxrisk.stability(KEY, shrunk(1.0), X, Y, plan=SAMPLES, **SQUARED),
    "attribution": lambda: jaxrisk.attribution(KEY, shrunk(1.0), X, Y, plan=plans.MonteCarlo(300, 0.3), **SQUARED),
    "confidence_set": lambda: jaxrisk.confidence_set(KEY, jaxrisk.grid(shrunk, factor=[0.0, 1.0]), X, Y + 1, **SQUARED),
    "two_stage": lambda: jaxrisk.risk_interval(KEY, shrunk(1.0), X, Y, method="two_stage", repeats=20, **SQUARED),
    "backtest": lambda: jaxrisk.compare(KEY, shrunk(0.5), shrunk(1.0), X, Y + 3, plan=plans.TimeSeries(4), **SQUARED),
    "two_samples": lambda: jaxrisk.bootstrap(KEY, gap_of_means, (Y[:20], Y[20:]), plan=SAMPLES, paired=False),
    "host_score": lambda: jaxrisk.cross_validate(KEY, shrunk(1.0), X, Y, loss=HOST_SCORE, plan=FOLDS),
    "host_models": lambda: jaxrisk.cross_validate(
        KEY, Ridge(), FRAME, Y, loss=losses.rmse, plan=FOLDS, weight=WEIGHT, keep="models", **ONE_JOB
    ),
    "select_hosts": lambda: jaxrisk.select(KEY, hosts(), FRAME, Y, plan=FOLDS, **SQUARED, **ONE_JOB),
    "holdout_hosts": lambda: jaxrisk.holdout(KEY, hosts(), FRAME, Y, **SQUARED, **ONE_JOB),
    "select_table": lambda: jaxrisk.select(KEY, {"steps": steps()}, TABLE, Y, plan=plans.HoldOut(), **SQUARED),
}
# The first program's results that hold all that any other of their type does. 0.2.0 stores them in another way.
EARLIER = (
    *("cross_validate", "bootstrap_risk", "evaluate", "corrected_t", "learning_curve", "mean", "integrate", "select"),
    *("holdout", "tune", "compare", "information_criteria", "check_learner"),
    *("ridge", "lasso", "knn", "kernel_ridge", "svm", "tuned", "averaged", "gradient_tuned"),
)


# Each takes a plan and a run. A stored checkpoint holds `SAVED` replicates of it.
SAVED = 30
CHECKPOINTS = {
    "table": lambda plan, run: jaxrisk.bootstrap_risk(KEY, steps(), TABLE, Y, plan=plan, run=run, **SQUARED),
    "table_plain": lambda plan, run: jaxrisk.cross_validate(
        KEY, learners.tabular(learners.ridge()), TABLE.drop(columns="stage"), Y, plan=plan, run=run, **SQUARED
    ),
    "assess": lambda plan, run: jaxrisk.assess(LOGITS, TWO, loss=losses.auc, run=run),
    "host": lambda plan, run: jaxrisk.bootstrap_risk(KEY, Ridge(2.0), X, Y, plan=plan, run=run, **SQUARED),
    "host_frame": lambda plan, run: jaxrisk.bootstrap_risk(KEY, Ridge(2.0), FRAME, Y, plan=plan, run=run, **SQUARED),
    "statistic": lambda plan, run: jaxrisk.bootstrap(KEY, statistics.median, Y, plan=plan, run=run),
    "own": lambda plan, run: jaxrisk.bootstrap_risk(KEY, shrunk(0.5), X, Y, plan=plan, run=run, **SQUARED),
    "validate": lambda plan, run: jaxrisk.validate(KEY, learners.logistic(), FRAME, TWO, plan=plan, run=run),
}


def versions():
    return {name: version(name) for name in ("numpy", "pandas", "scikit-learn")}


def every_plan():
    return {
        "TimeSeries groups": plans.TimeSeries(3, gap=1, groups=GROUPS),
        "KFold quantity": plans.KFold(3, strata=Y),
        "KFold text groups": plans.KFold(3, groups=[f"P{group}" for group in GROUPS]),
        "HoldOut ordered strata": plans.HoldOut(0.3, strata=GRADES),
        "Bootstrap ordered strata": plans.Bootstrap(3, strata=GRADES),
    }


def splits():
    return program.splits(every_plan())


def parts():
    made = {name: make() for name, (make, *_) in LEARNERS.items() if "host" not in name}
    others = {name: getattr(losses, name) for name in ("rmse", "poisson_deviance", "concordance")}
    return made | SCORES | others | every_plan() | {"host_score": HOST_SCORE, "run": Run(checkpoint="a", jobs=2)}


def outcome(name):
    if name in EARLIER:
        return program.outcome(name)
    if name in RESULTS:
        return RESULTS[name]()
    make, x, y = LEARNERS[name]
    return jaxrisk.fit(KEY, make(), x, y)


def read(name, value):
    """The readings of an outcome, and what it predicts."""
    if name in EARLIER:
        return program.read(name, value)
    if isinstance(value, jaxrisk.Conformal):
        new = value.sets(X[:4], 0.8) if name == "conformal_sets" else tuple(value.interval(FRAME[:4], 0.8))
        return readings({"errors": value.errors, "labels": value.labels, "new": new})
    found = readings(value)
    if name in LEARNERS:
        make, x, _ = LEARNERS[name]
        predicted = value.predict(x[:4]) if name == "host" else make().predict(value, x[:4])
        readings(predicted, "predict", found)
    if name.endswith("_hosts"):
        readings(value.model.predict(FRAME[:4]), "predict", found)
    return found
