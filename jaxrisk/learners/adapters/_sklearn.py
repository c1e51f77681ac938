"""Fitting a scikit-learn estimator to some rows, and its predictions as arrays. This runs on the workers.

It imports neither JAX nor the rest of this package, and travels by value, so a worker never loads them.
"""

import inspect
import pickle
import traceback
from typing import Any

import numpy as np

_FLOOR = np.finfo(float).eps  # Of probabilities, as in scikit-learn's log loss.
_MOST_COPIES = 20  # Whole weights up to this mean are written out.


def last_step(estimator: Any) -> Any:
    return last_step(estimator.steps[-1][1]) if hasattr(estimator, "steps") else estimator


def takes_codes(estimator: Any) -> bool:
    """XGBoost takes no labels but 0, 1, ..., also inside a search or a pipeline."""
    parts = [estimator, *estimator.get_params().values()]
    return any(type(part).__module__.startswith("xgboost") for part in parts)


def _weighted(estimator: Any, weight: np.ndarray) -> dict[str, np.ndarray]:
    """The arguments of `fit` that hand on the weights, in a pipeline to every step that takes them."""
    if hasattr(estimator, "steps"):
        named = [(name, step) for name, step in estimator.steps if step not in (None, "passthrough")]
        taking = [
            (name, step) for name, step in named[:-1] if "sample_weight" in inspect.signature(step.fit).parameters
        ]
        return {f"{name}__{key}": weight for name, step in [*taking, named[-1]] for key in _weighted(step, weight)}
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind == p.VAR_KEYWORD for p in parameters):
        raise ValueError(f"{type(estimator).__name__} takes no sample_weight, so weight= must be small whole numbers.")
    return {"sample_weight": weight}


def predicted(estimator: Any, x: Any, labels: tuple[Any, ...] | None) -> np.ndarray:
    """Values, or a score for each label: the log of its probability, or else a margin."""
    if labels is None:
        return np.asarray(estimator.predict(x), float)
    own = np.asarray(estimator.classes_).tolist()
    places = own if takes_codes(estimator) else [labels.index(label) for label in own]
    if hasattr(estimator, "predict_proba"):
        found, absent = np.log(np.maximum(np.asarray(estimator.predict_proba(x), float), _FLOOR)), np.log(_FLOOR)
    else:
        if hasattr(estimator, "decision_function"):
            found = np.asarray(estimator.decision_function(x), float)
        else:
            found = 1.0 * (np.asarray(estimator.predict(x))[:, None] == np.asarray(estimator.classes_))
        found = found[:, None] * [-0.5, 0.5] if found.ndim == 1 else found
        absent = found.min() - 1
    scores = np.full((len(found), len(labels)), absent)
    scores[:, places] = found[:, : len(places)]
    return scores


def _fitted(estimator: Any, x: Any, y: np.ndarray, counts: np.ndarray, weight: np.ndarray | None, seed: int) -> Any:
    from sklearn.utils import _safe_indexing

    unset = [name for name, value in estimator.get_params().items() if name.endswith("random_state") and value is None]
    estimator.set_params(**{name: (seed + place) % 2**31 for place, name in enumerate(unset)})
    if weight is not None and not (weight % 1).any() and weight.mean() <= _MOST_COPIES:
        counts, weight = counts * weight.astype(int), None
    rows = np.repeat(np.arange(len(y)), counts)
    estimator.fit(_safe_indexing(x, rows), y[rows], **({} if weight is None else _weighted(estimator, weight[rows])))
    return estimator


def fit_each(
    blank: bytes, data: np.ndarray, config: dict[str, Any], keep: bool, members: list[tuple[Any, ...]]
) -> list[Any]:
    """For each member, an exception, or its predictions for all rows and, if it is to be kept, the estimator.

    A member is a replicate's weights, its seed, and perhaps a shuffle of targets and weights, and features of its own.
    """
    import sklearn

    (x, targets, weights, labels), results = pickle.loads(data.data), list[Any]()
    if labels is not None and takes_codes(pickle.loads(blank)):
        codes = {label: code for code, label in enumerate(labels)}
        targets = np.array([codes[label] for label in targets.tolist()])
    for product, seed, shuffle, features in members:
        moved = [slice(None)] * 2 if shuffle is None else shuffle
        y, weight = targets[moved[0]], None if weights is None else weights[moved[1]]
        counts = np.rint(product / (1 if weight is None else np.where(weight > 0, weight, 1))).astype(int)
        rows = x if features is None else features.astype(float)
        try:
            with sklearn.config_context(**config):
                estimator = _fitted(pickle.loads(blank), rows, y, counts, weight, int(seed))
                prediction = predicted(estimator, rows, labels)
            results.append(
                (
                    prediction.reshape(y.shape) if labels is None else prediction,
                    estimator if keep else None,
                    counts.max() > 1,
                )
            )
        except Exception as error:
            error.add_note("".join(["In the estimator:\n", *traceback.format_tb(error.__traceback__)[1:]]).rstrip())
            results.append(error)
    return results
