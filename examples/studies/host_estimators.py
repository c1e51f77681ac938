"""Every classifier and regressor of scikit-learn, through `jaxrisk.cross_validate` and through scikit-learn's own."""

import inspect
import sys
import warnings
from collections import Counter

import numpy as np
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, log_loss, mean_squared_error, zero_one_loss
from sklearn.model_selection import cross_validate
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import all_estimators, get_tags

import jaxrisk
from jaxrisk import losses, plans

ROWS, TOLERANCE = 90, 1e-4
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0, 1, (ROWS, 4))
SIGNAL = X @ [2, 1, 0, 0] + RANDOM.normal(0, 0.3, ROWS)
WEIGHT = RANDOM.uniform(0.5, 2, ROWS)
SETTINGS = {
    "folds": (plans.KFold(3), None),
    "weights": (plans.KFold(3), WEIGHT),
    "bootstrap": (plans.Bootstrap(3), None),
}

# Where the defaults do not suit so small a table, or take long.
CHANGES = {
    "n_estimators": 10,
    "n_components": 1,
    "max_iter": 100,
    "radius": 2.0,
    "min_categories": 2,
    "random_state": 0,
}
OWN_CHANGES = {"OrthogonalMatchingPursuitCV": {"max_iter": 4}, "IsotonicRegression": {"out_of_bounds": "clip"}}
MULTILABEL = "ClassifierChain", "MultiOutputClassifier"  # jaxrisk takes one label for each row.


def made(name, kind):
    """With its defaults, and with a linear model and a tree where it needs estimators."""
    classifies = name in dict(all_estimators("classifier"))
    linear = LogisticRegression() if classifies else Ridge()
    tree = (DecisionTreeClassifier if classifies else DecisionTreeRegressor)(max_depth=2, random_state=0)
    parameters = inspect.signature(kind).parameters
    given = {key: value for key, value in CHANGES.items() if key in parameters}
    if "estimators" in parameters:
        given["estimators"] = [("linear", linear), ("tree", tree)]
    elif "estimator" in parameters and (
        parameters["estimator"].default is not None or "Chain" in name or "Self" in name
    ):
        given["estimator"] = linear
    return kind(**given | OWN_CHANGES.get(name, {}))


def task(estimator):
    """`x` and `y` of a shape that it takes."""
    tags = get_tags(estimator)
    x = X[:, :1] if tags.input_tags.one_d_array else X
    y = np.exp(SIGNAL / 2)
    if is_classifier(estimator):
        classes = 3 if tags.classifier_tags.multi_class else 2
        y = 10 + np.argsort(np.argsort(SIGNAL)) * classes // ROWS
    return x, y if tags.target_tags.single_output else np.c_[y, y[::-1]]


def measure(estimator, setting):
    """Ours, and scikit-learn's with the method whose output it takes."""
    if not is_classifier(estimator):
        return losses.squared, mean_squared_error, "predict"
    if setting == "folds" or not hasattr(estimator, "predict_proba"):
        return losses.zero_one, zero_one_loss, "predict"
    return losses.log_loss, log_loss, "predict_proba"


def requesting_weights(wrapper):
    """Most wrappers hand weights on only by metadata routing."""
    wrapper = clone(wrapper)
    wrapper.estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
    if isinstance(getattr(wrapper, "scoring", None), str):
        wrapper.scoring = get_scorer(wrapper.scoring).set_score_request(sample_weight=True)
    return wrapper


def by_scikit_learn(estimator, x, y, setting):
    plan, weight = SETTINGS[setting]
    splits = plan.splits(0, ROWS)
    trains = [np.repeat(np.arange(ROWS), np.asarray(counts, int)) for counts in splits.train]
    tests = list(map(np.flatnonzero, np.asarray(splits.test)))
    params = {} if weight is None else {"sample_weight": weight}
    options = {"params": params, "scoring": lambda *_: 0, "return_estimator": True, "error_score": "raise"}
    routes = weight is not None and getattr(estimator, "estimator", None) is not None
    with sklearn.config_context(enable_metadata_routing=routes):
        estimator = requesting_weights(estimator) if routes else estimator
        fits = cross_validate(estimator, x, y, cv=list(zip(trains, tests, strict=True)), **options)["estimator"]
    _, metric, method = measure(estimator, setting)
    return [
        metric(y[test], getattr(fit, method)(x[test]), sample_weight=None if weight is None else weight[test])
        for fit, test in zip(fits, tests, strict=True)
    ]


def by_jaxrisk(estimator, x, y, setting):
    plan, weight = SETTINGS[setting]
    options = {"loss": measure(estimator, setting)[0], "plan": plan, "weight": weight, "run": jaxrisk.Run(jobs=1)}
    return jaxrisk.cross_validate(0, estimator, x, y, **options).replicates.test


def attempt(compute, *arguments):
    try:
        return np.asarray(compute(*arguments))
    except (ValueError, TypeError):
        return None


def verdict(estimator, setting):
    ours, theirs = (attempt(compute, estimator, *task(estimator), setting) for compute in (by_jaxrisk, by_scikit_learn))
    if ours is None:
        return "both refuse" if theirs is None else "only scikit-learn runs"
    if theirs is None:
        return "only jaxrisk runs"
    if np.allclose(ours, theirs, rtol=TOLERANCE, atol=0):
        return "equal"
    return "other inner splits" if setting == "bootstrap" and "cv" in estimator.get_params() else "differs"


def main(names=()):
    kinds = {name: kind for name, kind in all_estimators(["classifier", "regressor"]) if name not in MULTILABEL}
    with warnings.catch_warnings(action="ignore"):
        estimators = [made(name, kinds[name]) for name in names or kinds]
    print(f"scikit-learn {sklearn.__version__}: {len(estimators)} estimators")
    counts = Counter()
    for setting in SETTINGS:
        with warnings.catch_warnings(action="ignore"):
            found = {type(estimator).__name__: verdict(estimator, setting) for estimator in estimators}
        for outcome, count in Counter(found.values()).most_common():
            counts[outcome] += count
            which = "" if outcome == "equal" else ", ".join(name for name in found if found[name] == outcome)
            print(f"| {setting} | {outcome} | {count} | {which} |", flush=True)
    return counts


if __name__ == "__main__":
    main(sys.argv[1:])
