"""One way to predict, whatever the learner."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrisk._numerics.modes import public
from jaxrisk._pytree import Tree, is_traced
from jaxrisk.data._labels import Target
from jaxrisk.data._options import one_of
from jaxrisk.data._schema import Labels
from jaxrisk.learners import _boundary
from jaxrisk.learners._base import LearnerLike
from jaxrisk.learners._fit import checked_learner
from jaxrisk.learners._horizon import at_horizon, check_follow_up, checked_horizon
from jaxrisk.learners._model import schema_of
from jaxrisk.losses._probabilities import are_probabilities


def _has_scores(prediction: Tree) -> bool:
    shape: tuple[int, ...] = getattr(prediction, "shape", ())
    return len(shape) > 1 and shape[-1] > 1 and jnp.issubdtype(prediction.dtype, jnp.floating)


def _probabilities(scores: Tree, target: Target) -> jax.Array:
    if target.margins:
        raise ValueError('The learner gives margins, as svm does, which are no probabilities. Use kind="labels".')
    if not _has_scores(scores):
        raise ValueError('kind="probabilities" needs a learner that predicts logits of shape (rows, classes).')
    if target.own:
        return jnp.where(are_probabilities(scores), scores, jax.nn.softmax(scores))
    return jax.nn.softmax(scores)


def _labels(prediction: Tree, labels: Labels | None) -> Any:
    if _has_scores(prediction):
        if not is_traced(prediction) and np.isnan(prediction).any():
            raise ValueError("Some scores are NaN, so they have no highest class. Did the fit fail?")
        codes = jnp.argmax(prediction[..., : labels and len(labels)], axis=-1)
    elif hasattr(prediction, "dtype") and prediction.dtype.kind in "biu":
        codes = prediction
    else:
        raise ValueError('kind="labels" needs a learner that predicts labels, or scores of shape (rows, classes).')
    if labels is None:
        return codes
    table = np.array(labels)
    if not is_traced(codes):
        return table[np.asarray(codes, int)]
    if table.dtype.kind not in "biuf" or np.any(table.astype(jax.dtypes.canonicalize_dtype(table.dtype)) != table):
        raise ValueError(f"JAX cannot hold the labels {labels}. Ask for them outside jit, vmap and grad.")
    return jnp.asarray(table)[codes.astype(int)]


@public
def predict(
    learner: LearnerLike,
    model: Tree,
    x: Tree,
    *,
    kind: Literal["probabilities", "labels"] | None = None,
    horizon: float | Sequence[float] | None = None,
) -> Tree:
    """A fitted model's predictions for new rows.

    Args:
        learner: the learner that was fitted: one of `jaxrisk.learners`, a `Learner` or a scikit-learn estimator.
        model: what `fit` gave, or the `.model` of a result.
        x: rows with the columns of the fit. Named columns are matched by name.
        kind: for a classifier, "probabilities" or "labels". None gives what the losses take: values, or for a
            classifier its logits or margins.
        horizon: for `cox`, a time. It then gives the chance of the event by that time, and for several times a column
            for each. A time past the follow-up is refused, and under a trace gives NaN.

    Returns:
        One for each row. Probabilities and scores have a column for each class, in the order of the model's `.labels`.
        Labels are those of `y`, in a NumPy array.

    >>> from jaxrisk import learners
    >>> learner = learners.knn(1, classes=2)
    >>> model = learner.fit(0, [1.0, 9.0], ["ill", "well"])
    >>> predict(learner, model, [8.0, 2.0], kind="labels").tolist()
    ['well', 'ill']
    """
    learner = checked_learner(learner)
    target = learner._target
    if horizon is not None:
        one_of(kind, "With horizon=, kind", (None, "probabilities"))
        horizon = checked_horizon(horizon, several=True)
        log_hazard = _boundary.predict(at_horizon(learner, horizon), model, x)
        check_follow_up(log_hazard, horizon)
        return -jnp.expm1(-jnp.exp(log_hazard))
    if one_of(kind, "kind", (None, "probabilities", "labels")) and not (target.classifies or target.own):
        remedy = "For a risk, pass horizon=" if target.outcome == "survival" else "It may need classes="
        raise ValueError(f"kind={kind!r} is for classifiers, but the learner predicts values. {remedy}.")
    prediction = _boundary.predict(learner, model, x, decides=kind == "labels")
    if kind == "labels":
        return _labels(prediction, schema_of(model).labels or target.labels)
    return prediction if kind is None else _probabilities(prediction, target)
