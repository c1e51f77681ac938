"""A user's program that touches everything public. `record.py` stores what a release makes of it."""

import inspect
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

import jaxrisk
from jaxrisk import learners, losses, plans, plot, statistics

KEY = jax.random.key(7)
_rng = np.random.RandomState(0)  # The one generator whose stream NumPy has frozen.
X = _rng.normal(size=(48, 3)) * [1, 10, 0.1] + [0, 50, 1]
Y = (X - X.mean(axis=0)) @ [1, 0.1, -5] + _rng.normal(size=48)
TWO, THREE = np.where(Y > 0, "yes", "no"), np.digitize(Y, [-0.7, 0.7])
WEIGHT, GROUPS = _rng.uniform(0.5, 2, 48), np.arange(48) // 3
SGD = optax.sgd(0.05)


def weighted_mean(factor, key, x, y, weight):
    return factor * (weight @ y) / weight.sum()


def row_median(key, x, y):
    return jnp.median(y)


def repeat_model(model, x):
    return jnp.full(len(x), model)


def softsign(z):
    return z / (1 + abs(z))


def shrunk(factor):
    return jaxrisk.Learner(Partial(weighted_mean, factor), repeat_model)


def worst_error(prediction, y, weight):
    return jnp.max(jnp.where(weight > 0, jnp.abs(prediction - y), 0))


def scaled(last):
    return learners.pipeline(learners.standardize(), last)


def line():
    options = {"loss": losses.squared, "optimizer": SGD, "epochs": 9, "batch_size": 16}
    stopping = learners.EarlyStopping(plans.HoldOut(0.25), patience=2)
    return learners.gradient_descent(lambda key, x: 0.0, lambda a, x: a * x[:, 0], early_stopping=stopping, **options)


def ridges():
    return jaxrisk.grid(learners.ridge, alpha=[100.0, 0.1])


def means():
    return {"none": shrunk(0.0), "half": shrunk(0.5), "mean": learners.constant()}


REGRESSION = {"huber": losses.huber(0.5), "pinball": losses.pinball(0.2), "absolute": losses.absolute, "r2": losses.r2}
CLASSIFICATION = {
    name: getattr(losses, name) for name in ("zero_one", "log_loss", "brier", "hinge", "auc", "f1", "balanced_accuracy")
}
SQUARED, FOLDS = {"loss": losses.squared}, plans.KFold(4)

# Each learner with its target. The program fits it, and stores the model.
LEARNERS = {
    "constant": (lambda: learners.constant(classes=2), TWO),
    "ridge": (lambda: scaled(learners.ridge(alpha=2.0)), Y),
    "lasso": (lambda: learners.lasso(alpha=0.1), Y),
    "logistic": (lambda: learners.logistic(C=0.5, classes=3), THREE),
    "lda": (lambda: learners.lda(classes=("no", "yes")), TWO),
    "knn": (lambda: learners.pipeline(learners.select_features(k=2), learners.knn(k=3, classes=2)), TWO),
    "kernel_ridge": (lambda: learners.kernel_ridge(alpha=0.5, kernel="rbf", gamma=0.01), Y),
    "svm": (lambda: learners.svm(C=2.0, kernel="rbf", gamma=0.01, classes=2), TWO),
    "mlp": (lambda: scaled(learners.mlp((4,), classes=2, learning_rate=0.05, epochs=5, batch_size=16)), TWO),
    "gradient_descent": (line, Y),
    "from_rows": (lambda: jaxrisk.Learner.from_rows(row_median, repeat_model), Y),
    "tuned": (lambda: jaxrisk.tuned(means(), plan=FOLDS, **SQUARED), Y + 3),
    "averaged": (lambda: jaxrisk.averaged(means(), weights=[1, 2, 3]), Y + 3),
    "gradient_tuned": (lambda: jaxrisk.gradient_tuned(shrunk, 0.0, optimizer=SGD, steps=3, **SQUARED), Y + 3),
}

RESULTS = {
    "cross_validate": lambda: jaxrisk.cross_validate(
        KEY,
        learners.ridge(),
        X,
        Y,
        loss=REGRESSION,
        plan=plans.KFold(4, 2),
        weight=WEIGHT,
        keep=("predictions", "models"),
    ),
    "leave_one_out": lambda: jaxrisk.cross_validate(KEY, learners.ridge(), X, Y, plan=plans.LeaveOneOut(), **SQUARED),
    "tolerance": lambda: jaxrisk.cross_validate(
        KEY, shrunk(1.0), X, Y, plan=plans.MonteCarlo(600), tolerance=0.12, run=jaxrisk.Run(batch_size=64), **SQUARED
    ),
    "bootstrap_risk": lambda: jaxrisk.bootstrap_risk(
        KEY, scaled(learners.logistic()), X, TWO, loss=CLASSIFICATION, plan=plans.Bootstrap(130)
    ),
    "few_replicates": lambda: jaxrisk.bootstrap_risk(
        KEY, shrunk(1.0), X, Y, loss=losses.absolute, plan=plans.Bootstrap(70), test_weight=WEIGHT
    ),
    "evaluate": lambda: jaxrisk.evaluate(
        shrunk(1.0), 0.5, X, Y, loss={"a": losses.squared, "b": losses.Score(worst_error, False)}, groups=GROUPS
    ),
    "evaluate_labels": lambda: jaxrisk.evaluate(learners.constant(3), jnp.arange(3.0), X, THREE, loss=losses.zero_one),
    **{
        method: lambda method=method: jaxrisk.risk_interval(KEY, shrunk(1.0), X, Y, method=method, repeats=6, **SQUARED)
        for method in ("nested_cv", "conservative_z", "corrected_t")
    },
    "learning_curve": lambda: jaxrisk.learning_curve(KEY, shrunk(1.0), X, Y, fractions=[0.3, 1], plan=FOLDS, **SQUARED),
    "mean": lambda: jaxrisk.bootstrap(KEY, statistics.mean, Y, plan=plans.Bootstrap(199)),
    "median": lambda: jaxrisk.bootstrap(KEY, statistics.median, X, plan=plans.Bootstrap(199)),
    "integrate": lambda: jaxrisk.integrate(KEY, jnp.square, jax.random.normal, draws=500),
    "resample": lambda: jaxrisk.resample(KEY, lambda key, s: s.test @ Y + jax.random.uniform(key), 48, plan=FOLDS),
    "select": lambda: jaxrisk.select(KEY, ridges(), X, Y, plan=FOLDS, rule="one_se", **SQUARED),
    "select_tuned": lambda: jaxrisk.select(KEY, {"t": LEARNERS["tuned"][0]()}, X, Y, plan=plans.HoldOut(), **SQUARED),
    "holdout": lambda: jaxrisk.holdout(KEY, means(), X, Y + 3, **SQUARED),
    "tune": lambda: jaxrisk.tune(KEY, shrunk, 0.0, X, Y + 3, optimizer=SGD, steps=4, **SQUARED),
    "compare": lambda: jaxrisk.compare(KEY, shrunk(0.5), shrunk(1.0), X, Y + 3, groups=GROUPS, repeats=10, **SQUARED),
    "information_criteria": lambda: jaxrisk.information_criteria(KEY, ridges(), X, Y, penalty=lambda k, n: 3 * k),
    "check_learner": lambda: jaxrisk.check_learner(shrunk(1.0), X, Y),
    "early_stop": lambda: learners.early_stop(lambda s: s + 1, lambda s: (s - 3) ** 2, 0.0, epochs=9, patience=2),
    "solve": lambda: jaxrisk.solve(np.cov(X.T), np.ones(3)),
    "statistics": lambda: [statistics.variance(X), statistics.correlation((X[:, 0], Y)), statistics.quantile(0.3)(Y)],
}

PLANS = {
    "HoldOut": lambda **ids: plans.HoldOut(0.3, **ids),
    "MonteCarlo": lambda **ids: plans.MonteCarlo(3, 0.2, **ids),
    "KFold": lambda **ids: plans.KFold(3, 2, **ids),
    "Bootstrap": lambda **ids: plans.Bootstrap(3, **ids),
}
IDS = {"": {}, " strata": {"strata": THREE}, " groups": {"groups": GROUPS}, " both": {"strata": TWO, "groups": GROUPS}}


def every_plan():
    return {name + variant: make(**ids) for name, make in PLANS.items() for variant, ids in IDS.items()} | {
        "KFold in order": plans.KFold(5, shuffle=False),
        "LeaveOneOut groups": plans.LeaveOneOut(GROUPS // 4),
        "BlockBootstrap": plans.BlockBootstrap(3, length=5),
        "TimeSeries": plans.TimeSeries(3, gap=2, window=20),
        "Explicit": plans.Explicit.from_indices([[0, 0, 5], [47, 1]]),
    }


def parts():
    """Whatever else a stored result can hold: learners, losses, plans and settings. Optimizers never pickled."""
    made = {name: make() for name, (make, _) in LEARNERS.items() if "gradient" not in name and name != "mlp"}
    made["mlp"] = learners.mlp(activation=softsign, early_stopping=learners.EarlyStopping())
    own = {"score": losses.Score(worst_error, False), "run": jaxrisk.Run(4), "quantile": statistics.quantile(0.3)}
    return made | REGRESSION | CLASSIFICATION | SQUARED | every_plan() | own


def splits(named=None):
    """For each plan, a line of digits for each replicate: the training weights, then the test weights."""
    return {
        name: [" ".join("".join(f"{w:.0f}" for w in part) for part in split) for split in np.stack(each, axis=1)]
        for name, plan in (named or every_plan()).items()
        for each in [plan.splits(KEY, 48)]
    }


def signatures():
    """Every public name, with the name, kind and default of each parameter that it takes."""

    def parameters(member):
        if not (inspect.isfunction(member) or inspect.isclass(member)) or member in (
            jaxrisk.RiskWarning,
            jaxrisk.Subgroups,
        ):
            return []
        return [
            [p.name, p.kind.name, None if p.default is p.empty else getattr(p.default, "__name__", repr(p.default))]
            for p in inspect.signature(member).parameters.values()
            if not p.name.startswith("_")
        ]

    found = {}
    for module in (jaxrisk, learners, losses, plans, plot, statistics):
        for name in module.__all__:
            member = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(member)
            for method, function in inspect.getmembers(member, inspect.isfunction) if inspect.isclass(member) else []:
                if not method.startswith("_"):
                    found[f"{module.__name__}.{name}.{method}"] = parameters(function)
    return found


VALIDATION = ("calibration", "net_benefit", "stability", "model", "level")


def readings(value, path="", found=None):
    """All that a user can read from a result or a model, as plain values by path."""
    found = {} if found is None else found
    if isinstance(value, learners.BaseLearner):
        found[path] = "a learner"
    elif hasattr(type(value), "get_params"):
        readings({"class": type(value).__name__, "coef": getattr(value, "coef_", None)}, path, found)
    elif value is None or isinstance(value, str):
        found[path] = value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        readings(value.tolist(), path, found)
    elif isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        found[path] = {"type": str(np.asarray(value).dtype), "values": np.asarray(value).tolist()}
    elif isinstance(value, Mapping) or type(value) in (list, tuple):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            readings(part, f"{path}[{name}]", found)
        if isinstance(value, jaxrisk.Validation):
            readings({name: getattr(value, name) for name in VALIDATION}, path, found)
    else:
        had_interval = type(value).__name__ not in ("RiskInterval", "CrossValidation", "Calibration", "NetBenefit")
        for name in dir(value):
            if name in ("interval", "optimism_interval") and had_interval:
                readings(getattr(value, name)(0.9), f"{path}.{name}", found)
            elif name == "to_dict":
                readings(value.to_dict(), f"{path}.{name}", found)
            elif not name.startswith("_") and not inspect.isroutine(getattr(value, name)):
                readings(getattr(value, name), f"{path}.{name}", found)
    return found


def outcome(name):
    if name in RESULTS:
        return RESULTS[name]()
    make, y = LEARNERS[name]
    return jaxrisk.fit(KEY, make(), X, y)


def read(name, value):
    """The readings of an outcome; for a model, its predictions too."""
    found = readings(value)
    return readings(LEARNERS[name][0]().predict(value, X[:4]), "predict", found) if name in LEARNERS else found
