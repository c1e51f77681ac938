"""The estimators inside a scikit-learn estimator, and what can be told of them before a fit."""

import inspect
from collections.abc import Iterator
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, clone, is_classifier, is_regressor
from sklearn.model_selection import ParameterGrid

_MOST_CHOICES = 256  # Of a search's grid that are looked at beforehand. Each fit is looked at too.


class Refusal(BaseException):
    """The call cannot be done rightly. It is no `Exception`, which a search would take for one bad candidate."""


def is_a(part: Any, *names: str) -> bool:
    """By name, since a worker should not import every family of estimators to ask."""
    return any(kind.__name__ in names for kind in type(part).__mro__)


def settings(part: Any) -> dict[str, Any]:
    return part.get_params(deep=False)


def takes_argument(fn: Any, name: str) -> bool:
    return name in inspect.signature(fn).parameters


def estimators_in(value: Any) -> list[Any]:
    if hasattr(type(value), "get_params") and hasattr(type(value), "fit"):
        return [value]
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
    entries = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [estimator for entry in entries for estimator in estimators_in(entry)]


def members(part: Any) -> list[Any]:
    """The estimators that it fits itself, with the candidates of its grid."""
    return [] if is_a(part, "FrozenEstimator") else estimators_in(settings(part))


def parts(estimator: Any) -> list[Any]:
    """Itself, and its members at any depth."""
    return [estimator, *(part for member in members(estimator) for part in parts(member))]


def grids(part: Any) -> list[dict[str, Any]]:
    """Those of a search; none for any other estimator."""
    own = settings(part)
    found = own.get("param_grid", own.get("param_distributions", []))
    return [found] if isinstance(found, dict) else list(found)


def _is_choice(values: Any) -> bool:
    """Whether a grid's entry may change what kind of estimator is fitted, as numbers do not."""
    is_listed = isinstance(values, list | tuple | np.ndarray)
    return is_listed and any(isinstance(value, bool) or not isinstance(value, Number) for value in values)


def finals(estimator: Any) -> Iterator[Any]:
    """The estimators that may come to give its predictions: a pipeline's last step, and each candidate of a search."""
    if is_a(estimator, "Pipeline"):
        yield from finals(estimator.steps[-1][1])
    elif hasattr(estimator, "best_estimator_"):
        yield from finals(estimator.best_estimator_)
    elif hasattr(estimator, "get_params") and grids(estimator):
        for grid in grids(estimator):
            choices = ParameterGrid({name: values for name, values in grid.items() if _is_choice(values)})
            for choice in islice(choices, _MOST_CHOICES):
                yield from finals(clone(estimator.estimator).set_params(**clone(choice, safe=False)))
    else:
        yield estimator


def classifies(final: Any) -> bool:
    """The tags miss a classifier whose mixin comes after `BaseEstimator`, or that has none."""
    if is_classifier(final) or isinstance(final, ClassifierMixin):
        return True
    return hasattr(final, "predict_proba") and not is_regressor(final) and not is_a(final, "DensityMixin")


def has_raw_scores(final: Any) -> bool:
    """With these objectives XGBoost's `predict_proba` gives no probabilities."""
    return getattr(final, "objective", None) in ("binary:logitraw", "binary:hinge")


def takes_codes(estimator: Any) -> bool:
    """XGBoost takes no labels but 0, 1, ..., with none left out. Most ensembles code them anyway."""
    for final in finals(estimator):
        hands_on = is_a(final, "CalibratedClassifierCV", "BaseThresholdClassifier") and final.estimator is not None
        if is_a(final, "XGBModel") or (hands_on and takes_codes(final.estimator)):
            return True
    return False


def picks_columns(estimator: Any) -> bool:
    """Whether it may leave some columns of a frame unread. Nothing is known of a user's own code."""

    def picks(part: Any) -> bool:
        if is_a(part, "ColumnTransformer"):
            return "drop" in (part.remainder, *(transformer for _, transformer, _ in part.transformers))
        is_known = type(part).__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
        return not is_known or is_a(part, "FunctionTransformer", "FrozenEstimator")

    return any(map(picks, parts(estimator)))


def completed(estimator: Any) -> Any:
    """An unfitted clone that names the default last estimator of a stack, which shows what the stack can do."""
    blank = clone(estimator)
    for part in parts(blank):
        if is_a(part, "StackingClassifier", "StackingRegressor") and part.final_estimator is None:
            from sklearn.linear_model import LogisticRegression, RidgeCV

            part.final_estimator = LogisticRegression() if is_classifier(part) else RidgeCV()
    return blank


def seed_all(estimator: Any, seed: int) -> None:
    """Give a seed to all that has none: the estimator's parts, the candidates of its grids, and its splitters."""
    unset = [name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None]
    estimator.set_params(**{name: (seed + place) % 2**31 for place, name in enumerate(unset)})
    for place, part in enumerate(parts(estimator), len(unset)):
        own = settings(part)
        if own.get("random_state", 0) is None:
            part.set_params(random_state=(seed + place) % 2**31)
        if getattr(own.get("cv"), "random_state", 0) is None and getattr(own["cv"], "shuffle", True):
            own["cv"].random_state = (seed + place) % 2**31
    np.random.seed(seed)  # For what has no such parameter, such as `TargetEncoder` or `mutual_info_classif`.
