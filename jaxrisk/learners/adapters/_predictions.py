"""A fitted estimator's predictions as arrays: values, or a score for each label."""

from typing import Any, Literal, NamedTuple

import numpy as np
from sklearn.base import is_regressor

from jaxrisk.learners.adapters._parts import Refusal, finals, has_raw_scores

_FLOOR = np.log(np.finfo(float).eps)  # Of a probability's logarithm, as in scikit-learn's log loss.
_BAND = 0.1  # Smaller probabilities keep their order within this much above the floor.
_MOST_DISPUTED = 0.02  # Of the rows outside the commonest class. So few are close calls, and no rule of its own.


class Wanted(NamedTuple):
    """What is asked of an estimator."""

    labels: tuple[Any, ...] | None  # None for values.
    margins: bool
    judged_by: Literal["scores", "classes", "both"]


def _logits(probabilities: np.ndarray) -> np.ndarray:
    """Logarithms. A probability of 0 gets the floor, and tiny ones rise from there, without ties."""
    with np.errstate(divide="ignore"):
        logs = np.log(np.maximum(probabilities, 0))
    return np.maximum(logs, _FLOOR + _BAND * _FLOOR / np.minimum(logs, _FLOOR))


def _probabilities(estimator: Any, x: Any) -> np.ndarray:
    found = np.asarray(estimator.predict_proba(x), float) if hasattr(estimator, "predict_proba") else None
    if found is None or found.ndim != 2 or (np.abs(found - 0.5) > 0.5 + 1e-4).any():
        raise Refusal(
            "It gives scores that are no probabilities, though it has predict_proba before it is fitted. "
            "Put it in a CalibratedClassifierCV."
        )
    return found


def _margins(estimator: Any, x: Any) -> np.ndarray:
    if hasattr(estimator, "decision_function"):
        if len(estimator.classes_) > 2 and "ovo" in map(str, estimator.get_params().values()):
            raise Refusal('Its scores are of pairs of classes. Set decision_function_shape="ovr".')
        found = np.asarray(estimator.decision_function(x), float)
    elif any(map(has_raw_scores, finals(estimator))):
        found = np.asarray(estimator.predict_proba(x), float)[:, 1]
    elif hasattr(estimator, "predict_proba"):
        found = _logits(_probabilities(estimator, x))
    else:
        found = 1.0 * (np.asarray(estimator.predict(x))[:, None] == np.asarray(estimator.classes_))
    return found[:, None] * [-0.5, 0.5] if found.ndim == 1 else found


def _decided(scores: np.ndarray, said: np.ndarray, wanted: Wanted) -> np.ndarray:
    """Scores that are highest for the classes that `predict` has `said`, as far as no other measure is misled.

    The two differ at ties, and if the estimator has a rule of its own, such as a tuned threshold.
    """
    rows = np.arange(len(scores))
    highest = scores.astype(np.float32).argmax(axis=1)
    top = scores[rows, highest]
    step = 1e-6 * (1 + np.abs(top))
    raised = said != highest
    # An SVM votes among several classes, and only its margins break a tie of votes.
    if wanted.judged_by == "both" and not (wanted.margins and scores.shape[1] > 2):
        disputed = scores[rows, said] < top - step
        if disputed.sum() > _MOST_DISPUTED * (len(rows) - np.bincount(said).max()):
            raise Refusal(
                "Its predict method does not pick the class of the highest score, so one call cannot judge both its "
                "classes (zero_one, f1, ...) and its scores (auc, log_loss, curves, averages, kept predictions). "
                "Ask for the two kinds in separate calls, or give a threshold to the measure, as in "
                "losses.recall.using(threshold=0.2)."
            )
        raised &= ~disputed
    scores[raised, said[raised]] = (top + step)[raised]
    return scores


def predicted(estimator: Any, x: Any, wanted: Wanted, classes: Any = None) -> np.ndarray:
    """`classes` are the labels that the estimator's own stand for, if those are codes."""
    if wanted.labels is None:
        if hasattr(estimator, "classes_") and not is_regressor(estimator):
            raise Refusal("It has classes_, but does not say that it is a classifier. Let it inherit ClassifierMixin.")
        return np.asarray(estimator.predict(x), float)
    column = {label: place for place, label in enumerate(wanted.labels)}
    places = [column[label] for label in np.asarray(estimator.classes_ if classes is None else classes).tolist()]
    found = _margins(estimator, x) if wanted.margins else _logits(_probabilities(estimator, x))
    scores = np.full((len(found), len(column)), found.min() - 1 if wanted.margins else _FLOOR)
    scores[:, places] = found[:, : len(places)]
    if wanted.judged_by == "scores" or np.isnan(scores).any():
        return scores
    said = np.ravel(estimator.predict(x))
    said = said if classes is None else np.asarray(classes)[said]
    return _decided(scores, np.array([column[label] for label in said.tolist()]), wanted)
