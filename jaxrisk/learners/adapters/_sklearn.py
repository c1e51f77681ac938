"""Fitting a scikit-learn estimator to some rows, and its predictions as arrays. This runs on the workers.

It imports neither JAX nor the rest of this package, and travels by value, so a worker never loads them.
"""

import inspect
import pickle
import traceback
from typing import Any

import numpy as np

_FLOOR = np.finfo(float).eps  # Of probabilities, as in scikit-learn's log loss.
_MOST_COPIES = 20  # For an estimator that takes no weights, whole ones up to this mean are written out.


def _inner(estimator: Any) -> Any:
    """The estimator to which a pipeline, a search or a transformer of targets hands its `y`; else None."""
    if hasattr(estimator, "steps"):
        return estimator.steps[-1][1]
    is_search = hasattr(estimator, "refit") and hasattr(estimator, "cv")
    return getattr(estimator, "estimator" if is_search else "regressor", None)


def _takes_codes(estimator: Any) -> bool:
    """XGBoost takes no labels but 0, 1, ..., with none left out."""
    return estimator is not None and (
        type(estimator).__module__.startswith("xgboost") or _takes_codes(_inner(estimator))
    )


def _weight_names(estimator: Any) -> list[str]:
    """The arguments of `fit` that hand on weights: in a pipeline to every step that takes them, if the last does."""
    if hasattr(estimator, "steps"):
        steps = [(name, step) for name, step in estimator.steps if not isinstance(step, str | None)]
        return (
            [f"{name}__{key}" for name, step in steps for key in _weight_names(step)]
            if _weight_names(steps[-1][1])
            else []
        )
    if _inner(estimator) is not None:
        return _weight_names(_inner(estimator))
    parameters = inspect.signature(estimator.fit).parameters.values()
    hands_on = hasattr(estimator, "predict") and any(p.kind == p.VAR_KEYWORD for p in parameters)
    return ["sample_weight"] * (hands_on or any(p.name == "sample_weight" for p in parameters))


def predicted(estimator: Any, x: Any, labels: tuple[Any, ...] | None, classes: Any = None) -> np.ndarray:
    """Values, or a score for each label: the log of its probability, or else a margin.

    `classes` are the labels that the estimator's own stand for, if those are codes.
    """
    if labels is None:
        return np.asarray(estimator.predict(x), float)
    places = [labels.index(label) for label in np.asarray(estimator.classes_ if classes is None else classes).tolist()]
    if hasattr(estimator, "predict_proba"):
        found, absent = np.log(np.maximum(np.asarray(estimator.predict_proba(x), float), _FLOOR)), np.log(_FLOOR)
    else:
        if len(places) > 2 and "ovo" in map(str, estimator.get_params().values()):
            raise ValueError('Its scores are of pairs of classes. Set decision_function_shape="ovr".')
        if hasattr(estimator, "decision_function"):
            found = np.asarray(estimator.decision_function(x), float)
        else:
            found = 1.0 * (np.asarray(estimator.predict(x))[:, None] == np.asarray(estimator.classes_))
        found = found[:, None] * [-0.5, 0.5] if found.ndim == 1 else found
        absent = found.min() - 1
    scores = np.full((len(found), len(labels)), absent)
    scores[:, places] = found[:, : len(places)]
    return scores


def decides_otherwise(
    estimator: Any, x: Any, scores: np.ndarray, labels: tuple[Any, ...] | None, classes: Any = None
) -> bool:
    """Whether `predict` picks classes of a lower score, as it does at a threshold of its own."""
    if labels is None:
        return False
    said = np.ravel(estimator.predict(x))
    said = said if classes is None else np.asarray(classes)[said]
    own = scores[np.arange(len(scores)), [labels.index(label) for label in said.tolist()]]
    return bool(np.mean(own < scores.max(axis=1) - 1e-6) > 0.01)


def _fitted(
    estimator: Any, x: Any, y: np.ndarray, counts: np.ndarray, weight: np.ndarray | None, seed: int, classifies: bool
) -> tuple[Any, Any]:
    """Also the labels of its classes, if it was given their codes."""
    from sklearn.utils import _safe_indexing

    unset = [name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None]
    estimator.set_params(**{name: (seed + place) % 2**31 for place, name in enumerate(unset)})
    names = [] if weight is None else _weight_names(estimator)
    if weight is not None and not names:
        if (weight % 1).any() or weight.mean() > _MOST_COPIES:
            raise ValueError(
                f"{type(estimator).__name__} takes no sample_weight, so weight= must be small whole numbers."
            )
        counts = counts * weight.astype(int)
    rows = np.repeat(np.arange(len(y)), counts)
    classes, targets = (
        np.unique(y[rows], return_inverse=True) if classifies and _takes_codes(estimator) else (None, y[rows])
    )
    estimator.fit(_safe_indexing(x, rows), targets, **{name: np.asarray(weight)[rows] for name in names})
    return estimator, None if classes is None or np.array_equal(classes, range(len(classes))) else classes


def fit_each(
    blank: bytes, data: np.ndarray, config: dict[str, Any], keep: bool, checks: bool, members: list[tuple[Any, ...]]
) -> list[Any]:
    """For each member an exception, or else a dict with its predictions for all rows and what else is to be known.

    A member is a replicate's weights, its seed, and perhaps a shuffle of targets and weights, and features of its own.
    If it `checks`, the first member is also asked for its classes.
    """
    import sklearn

    (x, targets, weights, labels), results = pickle.loads(data.data), list[Any]()
    for product, seed, shuffle, features in members:
        moved = [slice(None)] * 2 if shuffle is None else shuffle
        y, weight = targets[moved[0]], None if weights is None else weights[moved[1]]
        counts = np.rint(product / (1 if weight is None else np.where(weight > 0, weight, 1))).astype(int)
        rows = x if features is None else features.astype(float)
        try:
            with sklearn.config_context(**config):
                estimator, classes = _fitted(
                    pickle.loads(blank), rows, y, counts, weight, int(seed), labels is not None
                )
                scores = predicted(estimator, rows, labels, classes)
                differs = checks and not results and decides_otherwise(estimator, rows, scores, labels, classes)
            found = {
                "prediction": scores.reshape(y.shape) if labels is None else scores,
                "has_copies": counts.max() > 1,
            }
            results.append(found | {"estimator": estimator if keep else None, "classes": classes, "differs": differs})
        except Exception as error:
            error.add_note("".join(["In the estimator:\n", *traceback.format_tb(error.__traceback__)[1:]]).rstrip())
            results.append(error)
    return results
